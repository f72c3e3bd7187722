"""Runs the test suite, `preset=demo` and the speed benchmark on a GPU, offline, within ten minutes.

python -m benchmarks.gpu_check --configs SD15_CONFIG_DIRECTORY [options of benchmarks.speed]

Run it in the source tree, which need not be installed. The tests and the demo run concurrently, so they
share one GPU memory figure. The benchmark then runs alone. Logs, ratios.csv and summary.csv go to --out.
"""

import argparse
import csv
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from anchorcomp.cluster.environment import THREAD_VARIABLES, count_cpus

ROOT = Path(__file__).parents[1]
POLL_SECONDS = 0.5
STOP_SECONDS = 5.0  # between SIGINT, on which pytest prints its results, and SIGKILL
FIRST_PHASE_FRACTION = 0.62  # of the timeout, for the tests and the demo
DEMO_THREAD_COUNT = 4
SPEED_ARGUMENTS = ("--compile", "none", "--repeats", "5", "--budgets", "2")
OFFLINE = {"HF_HUB_OFFLINE": "1"}


@dataclass
class Check:
    """A Python command and, once it has run, its result. Memory is sampled every `POLL_SECONDS`."""

    name: str
    arguments: Sequence[str]
    thread_count: int
    environment: dict[str, str] = field(default_factory=dict)
    status: str = "timeout"
    seconds: float = 0.0
    host_bytes: int = 0  # the peak sum of its processes' resident memory
    gpu_bytes: int = 0  # the peak on the fullest GPU, from any process


def read_gpu_memory() -> int:
    """Return the bytes in use on the fullest GPU. Inside a container, the driver names no processes."""
    command = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    output = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    return max((int(value) for value in output.split() if value.isdecimal()), default=0) * 2**20


def read_host_memory(process: psutil.Process) -> int:
    total_bytes = 0
    with suppress(psutil.NoSuchProcess):
        for member in (process, *process.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total_bytes += member.memory_info().rss
    return total_bytes


def stop_process_group(process: psutil.Popen) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGINT)
        psutil.wait_procs([process], STOP_SECONDS)
        os.killpg(process.pid, signal.SIGKILL)


def run_checks(checks: Sequence[Check], log_directory: Path, deadline: float) -> None:
    """Run `checks` concurrently and record their results. Stop any that still run at `deadline`."""
    python_path = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    start_time, running = time.monotonic(), []
    with ExitStack() as stack:
        for check in checks:
            log_path = log_directory / f"{check.name}.log"
            print(f"Running {check.name}; see {log_path}", flush=True)
            environment = dict.fromkeys(THREAD_VARIABLES, str(check.thread_count)) | check.environment
            process = psutil.Popen(
                [sys.executable, *check.arguments],
                cwd=ROOT,
                env=os.environ | environment | {"PYTHONPATH": python_path, "PYTHONUNBUFFERED": "1"},
                stdout=stack.enter_context(log_path.open("wb")),
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            stack.callback(stop_process_group, process)
            running.append((check, process))
        while running and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            gpu_bytes = read_gpu_memory()
            for check, process in running:
                check.seconds = time.monotonic() - start_time
                check.host_bytes = max(check.host_bytes, read_host_memory(process))
                check.gpu_bytes = max(check.gpu_bytes, gpu_bytes)
                if (exit_code := process.poll()) is not None:
                    check.status = f"exit code {exit_code}" if exit_code else "passed"
            running = [(check, process) for check, process in running if process.returncode is None]


def write_summary(checks: Sequence[Check], path: Path) -> None:
    """Write a row for each of `checks` to the CSV file `path`, and print it."""
    rows = [("check", "status", "seconds", "peak_host_gb", "peak_gpu_gb")]
    for check in checks:
        peaks = (f"{check.host_bytes / 1e9:.2f}", f"{check.gpu_bytes / 1e9:.2f}")
        rows.append((check.name, check.status, f"{check.seconds:.0f}", *peaks))
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    for row in rows:
        print("".join(f"{cell:14}" for cell in row).rstrip())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, allow_abbrev=False, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--configs", type=Path, required=True, help="an SD 1.5 directory; it needs no weights"
    )
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"))
    parser.add_argument("--timeout", type=float, default=590, help="seconds for everything (default: 590)")
    args, speed_arguments = parser.parse_known_args()
    if not (args.configs / "model_index.json").is_file():
        parser.error(
            f"--configs {args.configs} has no model_index.json. Name a Stable Diffusion 1.5 directory."
        )
    if not args.timeout > 0:
        parser.error(f"--timeout {args.timeout} must be positive.")
    if not shutil.which("nvidia-smi"):
        parser.error("This machine has no nvidia-smi. Without a GPU, use `make test` and `make bench`.")
    start_time, cpu_count, out = time.monotonic(), count_cpus(), args.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    (out / "ratios.csv").unlink(missing_ok=True)  # an earlier run's
    with tempfile.TemporaryDirectory() as experiment:
        worker_count = max(cpu_count - DEMO_THREAD_COUNT, 1)
        # Otherwise a torch without CUDA would skip the GPU's tests, and pass.
        cuda = Check(
            "cuda", ["-c", "import torch; print(torch.cuda.get_device_name(), torch.__version__)"], 1
        )
        tests = Check("tests", ["-m", "pytest", f"--numprocesses={worker_count}", "--dist=loadgroup"], 1)
        demo_arguments = ["-m", "anchorcomp", "all", "--local", "preset=demo", f"out={experiment}"]
        demo = Check("demo", demo_arguments, min(DEMO_THREAD_COUNT, cpu_count), OFFLINE)
        run_checks([cuda, tests, demo], out, start_time + FIRST_PHASE_FRACTION * args.timeout)

        arguments = ["-m", "benchmarks.speed", f"--configs={args.configs.resolve()}", f"--out={out}"]
        quality = ["quality", "race", f"--experiment={experiment}"] if demo.status == "passed" else ["race"]
        arguments += [*SPEED_ARGUMENTS, "--only", "overhead", "lora", *quality, *speed_arguments]
        speed = Check("speed", arguments, cpu_count, OFFLINE)
        run_checks([speed], out, start_time + args.timeout - STOP_SECONDS)
    checks = [cuda, tests, demo, speed]
    write_summary(checks, out / "summary.csv")
    if any(check.status != "passed" for check in checks):
        sys.exit(1)


if __name__ == "__main__":
    main()
