"""The rows of ratios.csv that depend on quality, and quality.csv with the figures behind them."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from benchmarks.speed.pipelines import CONTROLNET, STOCK, T2I_ADAPTER
from benchmarks.speed.quality import search
from benchmarks.speed.quality.contestants import AdapterContestant, Contestant, PeerContestant
from benchmarks.speed.quality.experiment import PLACED, Experiment
from benchmarks.speed.results import Measurement, Ratio, ResultStore
from benchmarks.speed.workload import measure_interleaved

ATTENTION = "attention"  # the variant that release 0.2.0 called `placed`
TARGET_ERROR = 0.02
TIMING_ROUND_COUNT = 3
GENERATION_TARGETS = {CONTROLNET: 2, T2I_ADAPTER: None, STOCK: 1.5}


class Run(NamedTuple):
    """One training run. `seconds` are its set-up and steps, at the speed of the interleaved timing."""

    contestant: Contestant
    step_count: int
    seconds: float

    def measure_quality(self, *, is_tuning: bool = False) -> Measurement:
        return self.contestant.measure_quality(self.step_count, is_tuning=is_tuning)


class TrainingTime(NamedTuple):
    seconds: float
    is_reached: bool  # if false, reaching TARGET_ERROR takes more than `seconds`


def compare_at_equal_quality(
    directory: Path, store: ResultStore, budgets: Sequence[float], tuning_budget: float
) -> Iterator[Ratio]:
    """Train every contestant on the experiment in `directory`, for each of the sorted `budgets`."""
    experiment = Experiment(directory)
    adapters = [AdapterContestant(name, experiment, store) for name in (PLACED, ATTENTION)]
    controls = [
        search.tune_learning_rate(name, experiment, store, tuning_budget)
        for name in (CONTROLNET, T2I_ADAPTER)
    ]
    runs = {entry.name: plan_runs(entry, controls[0], budgets) for entry in (*adapters, *controls)}
    controls = [search.tune_accuracy(peer, runs[peer.name][-1].step_count) for peer in controls]
    runs |= {peer.name: [run._replace(contestant=peer) for run in runs[peer.name]] for peer in controls}
    yield from compare_training(runs)
    table = [describe_run(run) for name in runs for run in runs[name]]

    ours, peers = runs[PLACED][-1], []
    our_scores = ours.measure_quality(is_tuning=True)
    for peer in controls:
        run = runs[peer.name][-1]
        peers.append(run._replace(contestant=search.tune_speed(peer, run.step_count, our_scores)))
    if "kid" in our_scores:
        peers.append(
            Run(search.tune_speed(search.create_peer(STOCK, experiment, store), 0, our_scores), 0, 0)
        )
    rates = measure_generation_rates([ours, *peers], store)
    table += [describe_run(run) | {"images_per_second": rates[run.contestant.name]} for run in (ours, *peers)]
    pd.DataFrame(table).round(4).to_csv(store.directory / "quality.csv", index=False)
    for run in peers:
        name = run.contestant.name
        criteria = ["error"] * (name != STOCK) + ["KID"] * ("kid" in our_scores)
        yield Ratio(
            f"generate at equal {' and '.join(criteria)}",
            f"tuned {name} pipeline",
            rates[PLACED] / rates[name],
            GENERATION_TARGETS[name],
            "" if search.matches_quality(run.contestant, run.step_count, our_scores) else "lower",
        )


def plan_runs(contestant: Contestant, reference: Contestant, budgets: Sequence[float]) -> list[Run]:
    """Return the runs of `contestant` whose steps take `budgets`, on the clock of `reference`."""
    costs, unit_seconds = contestant.measure_relative_costs(reference), reference.measure_step_seconds()
    step_seconds, setup_seconds = unit_seconds * costs["step"], unit_seconds * costs["setup"]
    step_counts = (max(round(budget / step_seconds), 2) for budget in budgets)
    return [Run(contestant, count, setup_seconds + count * step_seconds) for count in step_counts]


def compare_training(runs: dict[str, list[Run]]) -> Iterator[Ratio]:
    for has_preparation in (True, False):
        times = {name: measure_time_to_target(runs[name], has_preparation) for name in runs}
        work = f"train to error {TARGET_ERROR}, {'with' if has_preparation else 'without'} preparation"
        for peer, time, target in (
            (
                f"tuned {CONTROLNET} or {T2I_ADAPTER}, the faster",
                select_faster(times[CONTROLNET], times[T2I_ADAPTER]),
                2,
            ),
            (f"0.2.0's placed ({ATTENTION})", times[ATTENTION], 5),
        ):
            ratio, bound = divide_times(time, times[PLACED])
            yield Ratio(work, peer, ratio, target if has_preparation else None, bound)


def measure_time_to_target(runs: Sequence[Run], has_preparation: bool) -> TrainingTime:
    """Return the time of the first of `runs` that reaches TARGET_ERROR, or else of the last."""
    reached = [run for run in runs if run.measure_quality()["error"] <= TARGET_ERROR]
    run = reached[0] if reached else runs[-1]
    preparation_seconds = run.contestant.measure_preparation() if has_preparation else 0
    return TrainingTime(preparation_seconds + run.seconds, bool(reached))


def select_faster(*times: TrainingTime) -> TrainingTime:
    """Return the shortest of the `times` that reached the target, or the lowest bound if none did."""
    return min([time for time in times if time.is_reached] or times)


def divide_times(theirs: TrainingTime, ours: TrainingTime) -> tuple[float, str]:
    """Return the `ratio` and `bound` of a `Ratio`."""
    if not (theirs.is_reached or ours.is_reached):
        return math.nan, ""
    bound = "lower" if not theirs.is_reached else "" if ours.is_reached else "upper"
    return theirs.seconds / ours.seconds, bound


def measure_generation_rates(runs: Sequence[Run], store: ResultStore) -> Measurement:
    """Return images a second by contestant, from interleaved timings of one batch."""
    experiment = runs[0].contestant.experiment
    samples = experiment.list_samples(experiment.settings.generate.batch, is_tuning=True)

    def measure_rates() -> Measurement:
        actions = [partial(run.contestant.load_generator(run.step_count), samples) for run in runs]
        durations = measure_interleaved([*actions], TIMING_ROUND_COUNT)
        return {
            run.contestant.name: len(samples) / seconds for run, seconds in zip(runs, durations, strict=True)
        }

    return store.get_or_measure("generation-rates", [*map(describe_run, runs)], measure_rates)


def describe_run(run: Run) -> Measurement:
    """Return a row of quality.csv, with the scores on the report's seeds."""
    contestant = run.contestant
    row: Measurement = {"contestant": contestant.name, "steps": run.step_count, "seconds": run.seconds}
    if contestant.name != STOCK:
        row["preparation_seconds"] = contestant.measure_preparation()
    if isinstance(contestant, PeerContestant):
        row |= {"learning_rate": contestant.learning_rate, "sampling": contestant.options.name}
    return row | {key: value for key, value in run.measure_quality().items() if key != "errors"}
