"""Time and memory of submitting, status and a dry run, at a usual size and a large one.

    conf=$(slurm/slurm-local.sh up) && eval "$conf"
    python benchmarks/cluster.py /tmp/cost [--photos 1000000] [--images 100000]

Jobs are submitted held, and cancelled. Photos and images are placeholders, which planning never
decodes. Times are the best of three, for the whole command with Slurm's programs.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

from anchorcomp.config.loader import load_settings
from anchorcomp.evaluation.suites import Shard
from anchorcomp.stages.plan import plan_experiment

CATEGORIES = ("mountain", "forest", "desert", "ocean")
TARGETS = "0.2,0.35,0.5,0.65,0.8"


def measure_command(*arguments: str) -> tuple[float, float, float]:
    """Run `anchorcomp ARGUMENTS` and return its wall seconds, CPU seconds and peak memory in MB."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "anchorcomp", *arguments], stdout=subprocess.DEVNULL)
    _, wait_status, usage = os.wait4(process.pid, 0)
    if wait_status:
        sys.exit(f"anchorcomp {' '.join(arguments)} failed.")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def create_photos(directory: Path, count: int) -> None:
    """Create `count` placeholder photos under `directory`, as 1,000 hard links per subdirectory."""
    for start_index in range(0, count, 1000):
        subdirectory = directory / CATEGORIES[start_index // 1000 % len(CATEGORIES)] / str(start_index)
        subdirectory.mkdir(parents=True)
        original = subdirectory / "0.jpg"
        original.write_bytes(b"placeholder")
        for number in range(1, min(1000, count - start_index)):
            os.link(original, f"{subdirectory}/{number}.jpg")


def create_placeholder_images(output_directory: Path) -> None:
    """Create and stamp empty images for all generation tasks, since `status` checks each output."""
    for step in plan_experiment(load_settings([f"out={output_directory}"]), "generate"):
        for task in step.tasks if step.stage == "generate" else ():
            shard = Shard.from_json(task.args)
            images = [output_directory / shard.get_image_path(request) for request in shard.list_samples()]
            for directory in {image.parent for image in images}:
                directory.mkdir(parents=True, exist_ok=True)
            for image in images:
                image.touch()
            task.write_stamp(output_directory, images, 0)


def run_scenario(directory: Path, photo_count: int, image_count: int) -> None:
    create_photos(directory / "photos", photo_count)
    site_path, output_directory = directory / "site.yaml", directory / "out"
    site_path.write_text("cpu.options: {hold: true}\ngpu.options: {hold: true}\n")
    out_argument = f"out={output_directory}"
    arguments = [
        out_argument,
        f"data={directory / 'photos'}",
        f"site={site_path}",
        "base=small",
        "evaluate.judge=skyline",
    ]
    arguments += [f"generate.targets={TARGETS}", f"generate.seeds={image_count // len(TARGETS.split(','))}"]

    def print_row(name: str, runs: list[tuple[float, float, float]]) -> None:
        seconds, cpu, memory = min(runs)
        print(
            f"| {photo_count:,} | {image_count:,} | {name} | {seconds:.2f} | {cpu:.2f} | {memory:.0f} |",
            flush=True,
        )

    print_row("all --dry-run", [measure_command("all", "--dry-run", *arguments) for _ in range(3)])
    submissions, statuses = [], []
    for attempt in range(3):
        submissions.append(measure_command("all", *arguments))
        statuses.append(measure_command("status", out_argument))
        if attempt == 0:
            file_count = sum(len(names) for _, _, names in os.walk(output_directory))
        measure_command("cancel", out_argument)
    print_row(f"all (submits; {file_count:,} files)", submissions)
    print_row("status, all queued", statuses)
    create_placeholder_images(output_directory)
    print_row("status, images done", [measure_command("status", out_argument) for _ in range(3)])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("directory", type=Path, help="a new directory")
    parser.add_argument("--photos", type=int, default=1_000_000)
    parser.add_argument("--images", type=int, default=100_000)
    args = parser.parse_args()
    subprocess.run(["sinfo"], check=True, stdout=subprocess.DEVNULL)  # else the stages would run locally
    print("| Photos | Images | Command | Seconds | CPU seconds | MB |\n" + "| --- " * 6 + "|")
    run_scenario(args.directory.resolve() / "usual", 10_000, 1000)
    run_scenario(args.directory.resolve() / "large", args.photos, args.images)


if __name__ == "__main__":
    main()
