"""Chooses each peer's hyperparameters. It uses only the tuning seeds."""

from collections.abc import Iterable
from functools import partial

from benchmarks.speed.pipelines import CONTROLNET, STOCK, T2I_ADAPTER, PipelineOptions
from benchmarks.speed.quality.contestants import Contestant, PeerContestant
from benchmarks.speed.quality.experiment import Experiment
from benchmarks.speed.results import Measurement, ResultStore

LEARNING_RATES: tuple[float, ...] = (1e-3, 3e-3, 1e-2)
SAMPLING_STEP_COUNTS: tuple[int, ...] = (3, 5, 8, 12)
INITIAL_STEP_COUNT = 8
CONDITIONING_SCALES = (1.5, 2)
GUIDED_FRACTION = 1 / 2
ERROR_TOLERANCE, KID_TOLERANCE = 0.01, 0.05  # in a peer's favour; the second is a fraction of our KID


def create_peer(
    name: str, experiment: Experiment, store: ResultStore, learning_rate: float = 0
) -> PeerContestant:
    """Return the peer `name` with the guidance scale that the experiment gives its base."""
    guidance = experiment.settings.variants["baseline"].sampler.text_guidance
    options = PipelineOptions(INITIAL_STEP_COUNT, guidance)
    return PeerContestant(name, experiment, store, options, learning_rate)


def tune_learning_rate(
    name: str, experiment: Experiment, store: ResultStore, budget: float
) -> PeerContestant:
    """Return the peer whose learning rate gives the lowest error after `budget` seconds."""
    step_count = max(round(budget / create_peer(name, experiment, store).measure_step_seconds()), 2)
    return _select_lowest((create_peer(name, experiment, store, rate) for rate in LEARNING_RATES), step_count)


def tune_accuracy(peer: PeerContestant, step_count: int) -> PeerContestant:
    """Return `peer` with the sampling options that give the lowest error, chosen one at a time."""
    candidates = [peer, peer.replace_options(guides_control=True)]
    candidates += [peer.replace_options(guess_mode=True)] * (peer.name == CONTROLNET)
    peer = _select_lowest(candidates, step_count)
    for scale in CONDITIONING_SCALES:
        peer = _select_lowest([peer, peer.replace_options(conditioning_scale=scale)], step_count)
        if peer.options.conditioning_scale != scale:
            break
    return peer


def tune_speed(peer: PeerContestant, step_count: int, ours: Measurement) -> PeerContestant:
    """Return `peer` with the fewest passes that match `ours`, or else with its lowest KID.

    A `peer` that misses our error with its most accurate options is returned unchanged.
    """
    matches_error = partial(_matches_error, step_count=step_count, ours=ours)
    if not matches_error(peer):
        return peer
    scales = (peer.replace_options(conditioning_scale=scale) for scale in (1, *CONDITIONING_SCALES))
    peer = next(filter(matches_error, scales))  # a higher scale costs KID
    modes = [peer, peer.replace_options(guidance=1, guess_mode=False, guides_control=False)]
    if peer.name != T2I_ADAPTER:
        modes.append(peer.replace_options(guided_fraction=GUIDED_FRACTION))
    candidates = [peer] + [
        mode.replace_options(steps=steps)
        for mode in filter(matches_error, modes)
        for steps in SAMPLING_STEP_COUNTS
    ]
    candidates.sort(key=lambda entry: entry.options.steps + entry.options.guided_step_count)
    for candidate in candidates:
        if matches_quality(candidate, step_count, ours):
            return candidate
    return _select_lowest(filter(matches_error, candidates), step_count, "kid")


def matches_quality(peer: Contestant, step_count: int, ours: Measurement) -> bool:
    """Return whether `peer` has the error and, if the evaluator gives one, the KID of `ours`."""
    scores = peer.measure_quality(step_count, is_tuning=True)
    matches_kid = "kid" not in ours or scores["kid"] <= ours["kid"] + KID_TOLERANCE * abs(ours["kid"])
    return matches_kid and _matches_error(peer, step_count, ours)


def _matches_error(peer: Contestant, step_count: int, ours: Measurement) -> bool:
    if peer.name == STOCK:  # it has no control
        return True
    return bool(peer.measure_quality(step_count, is_tuning=True)["error"] <= ours["error"] + ERROR_TOLERANCE)


def _select_lowest(peers: Iterable[PeerContestant], step_count: int, metric: str = "error") -> PeerContestant:
    return min(peers, key=lambda peer: peer.measure_quality(step_count, is_tuning=True)[metric])
