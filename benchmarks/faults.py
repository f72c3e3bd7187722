"""Kills an experiment repeatedly, and checks that its results equal those of an uninterrupted run.

    python benchmarks/faults.py 100 /tmp/faults [--seed N] [key=value ...]

The kills are distributed over the stages. Each is a SIGKILL at a random write, rename or removal in the
output directory, or a few milliseconds after one, and is followed by the same command. The runs are forked
from this process, so that torch is imported once.
"""

import argparse
import filecmp
import multiprocessing
import os
import random
import signal
import sys
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from anchorcomp.cli.main import main as run_cli

SETTINGS_ARGUMENTS = """
    preset=demo scenes.count=96 extract.shard_size=24 variant=placed,paper
    small_base.vae_steps=20 small_base.steps=20 small_base.batch=4 small_base.channels=16,16,16
    train.width=64 train.height=32 train.shard_size=24 train.steps=24 train.warmup=4 train.batch=4
    train.checkpoint_every=4 train.validate_every=8
    variants.placed.recipe.min_confidence=0 variants.placed.sampler.steps=3 variants.paper.sampler.steps=3
    generate.width=64 generate.height=32 generate.seeds=4 generate.targets=0.3,0.5,0.7 generate.batch=2
    generate.shard_size=4 generate.validation_seeds=1 evaluate.noise_pictures=4
"""
# The packages whose modules take seconds to import, and start no thread.
PRELOADED_PACKAGES = (
    "anchorcomp",
    "accelerate",
    "diffusers",
    "matplotlib",
    "pandas",
    "torch",
    "transformers",
)
MUTATION_EVENTS = ("os.rename", "os.remove", "os.chmod", "os.mkdir", "shutil.rmtree")
MIN_MUTATION_RANGE = 15  # so that kills also occur after the first few mutations of a task


@dataclass
class KillPoint:
    stage: str
    task_count: int  # of that stage
    remaining_mutations: int  # before the kill
    delay_seconds: float


class FaultInjector:
    """An audit hook that logs the stage of each mutation of `output_directory` and applies `kill_point`."""

    def __init__(self, output_directory: Path, kill_point: KillPoint | None) -> None:
        self.output_directory, self.kill_point, self.stage = output_directory, kill_point, ""
        self.mutation_log = output_directory.with_suffix(".mutations").open("w", buffering=1)

    def __call__(self, event: str, args: tuple[Any, ...]) -> None:
        is_mutation = event in MUTATION_EVENTS or (event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR))
        if not is_mutation or not str(args[0]).startswith(f"{self.output_directory}/"):
            return
        path = Path(args[0])
        if path.parent.parent == self.output_directory / "logs":
            self.stage = path.parent.name
        print(self.stage, file=self.mutation_log)
        kill_point = self.kill_point
        if kill_point is None or kill_point.stage != self.stage:
            return
        stamp_directory = self.output_directory / "stamps" / kill_point.stage
        # Kill at the latest before the stage's last stamp, after which the stage would not run again.
        if (
            event == "os.rename"
            and path.parent == stamp_directory
            and len(list(stamp_directory.glob("[!.]*"))) + 1 == kill_point.task_count
        ):
            kill_process_group()
        kill_point.remaining_mutations -= 1
        if kill_point.remaining_mutations == 0 and kill_point.delay_seconds:
            threading.Timer(kill_point.delay_seconds, kill_process_group).start()
        elif kill_point.remaining_mutations == 0:
            kill_process_group()


def kill_process_group() -> None:
    os.killpg(0, signal.SIGKILL)


def run_experiment(arguments: list[str], output_directory: Path, kill_point: KillPoint | None = None) -> None:
    """Run `anchorcomp all --local` in a forked process, and exit unless it ends as `kill_point` implies."""
    log_path = output_directory.with_suffix(".log")

    def run_child() -> None:
        os.setsid()
        with log_path.open("a") as log_file:
            for descriptor in (1, 2):
                os.dup2(log_file.fileno(), descriptor)
        sys.addaudithook(FaultInjector(output_directory, kill_point))
        try:
            run_cli(["all", "--local", *arguments, f"out={output_directory}"])
        finally:
            output_directory.with_suffix(".modules").write_text(" ".join(sys.modules))

    process = multiprocessing.get_context("fork").Process(target=run_child)
    process.start()
    process.join()
    if process.exitcode != (-signal.SIGKILL if kill_point else 0):
        sys.exit(f"A run ended with exit code {process.exitcode}. See {log_path}.")


def sample_kill_points(count: int, reference_directory: Path, rng: random.Random) -> list[KillPoint]:
    """Return `count` kill points in execution order, spaced so that each stage's span about all of it."""
    mutation_counts = Counter(reference_directory.with_suffix(".mutations").read_text().split())
    stages = list(mutation_counts)
    kill_counts = Counter(stages * (count // len(stages)) + rng.sample(stages, count % len(stages)))
    kill_points = []
    for stage, mutation_count in mutation_counts.items():
        task_count = len(list((reference_directory / "stamps" / stage).iterdir()))
        for _ in range(kill_counts[stage]):
            max_offset = min(
                mutation_count, max(2 * mutation_count // kill_counts[stage], MIN_MUTATION_RANGE)
            )
            offset = rng.randint(1, max_offset)
            kill_points.append(KillPoint(stage, task_count, offset, rng.choice([0, rng.uniform(0, 0.005)])))
    return kill_points


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("kill_count", type=int)
    parser.add_argument("directory", type=Path, help="a new directory for both runs")
    parser.add_argument("settings", nargs="*", metavar="key=value")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_intermixed_args()
    args.directory.mkdir(parents=True, exist_ok=True)
    reference_directory, killed_directory = (args.directory.resolve() / name for name in ("clean", "killed"))
    if reference_directory.exists() or killed_directory.exists():
        sys.exit(f"{args.directory} contains an earlier run. Pass a new directory.")
    arguments = [*SETTINGS_ARGUMENTS.split(), *args.settings]
    import_module("anchorcomp.training.adapter")
    run_experiment(arguments, reference_directory)
    for name in reference_directory.with_suffix(".modules").read_text().split():
        if name.partition(".")[0] in PRELOADED_PACKAGES:  # every later fork would import it again
            with suppress(ImportError):  # a module that another one creates
                import_module(name)
    kill_points = sample_kill_points(args.kill_count, reference_directory, random.Random(args.seed))
    for number, kill_point in enumerate(kill_points, 1):
        run_experiment(arguments, killed_directory, kill_point)
        print(f"kill {number}: {kill_point.stage}, at mutation {kill_point.remaining_mutations}", flush=True)
    run_experiment(arguments, killed_directory)

    weight_paths = sorted(reference_directory.glob("adapters/*/*.safetensors"))
    file_names = [
        "report/results.csv",
        *(str(path.relative_to(reference_directory)) for path in weight_paths),
    ]
    identical, different, missing = filecmp.cmpfiles(
        reference_directory, killed_directory, file_names, shallow=False
    )
    partial_paths = [str(path) for path in killed_directory.rglob(".partial-*")]
    print(f"After {args.kill_count} kills, identical to the clean run: {', '.join(identical)}")
    if different or missing or partial_paths:
        sys.exit(f"Different: {different}. Missing: {missing}. Partial files left: {partial_paths}.")


if __name__ == "__main__":
    main()
