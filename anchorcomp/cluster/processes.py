"""Starts the worker processes of a task on this node and forwards stop signals to them."""

__lazy_modules__ = ["psutil"]

import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Set
from contextlib import suppress
from dataclasses import dataclass

import psutil

from anchorcomp.cluster.environment import compute_thread_limits, count_cpus
from anchorcomp.cluster.job_spec import JobSpec
from anchorcomp.cluster.runner import DISTRIBUTED_STAGES
from anchorcomp.cluster.signals import STOP_SIGNALS, block_warning_signal
from anchorcomp.cluster.task_files import Attempt, TaskFiles
from anchorcomp.config.settings import Settings
from anchorcomp.utils.io import RESOURCES

POLL_SECONDS = 0.1
# Workers that outlast both the warning and the time limit's SIGTERM are killed after this long, so that
# the job can requeue itself before Slurm's SIGKILL (KillWait, 30 s by default).
KILL_TIMEOUT_SECONDS = 20


@dataclass(frozen=True)
class ProcessTopology:
    node_count: int = 1
    processes_per_node: int = 1

    @classmethod
    def from_settings(cls, settings: Settings, stage: str) -> "ProcessTopology":
        return cls(settings.train.nodes, settings.train.processes) if stage in DISTRIBUTED_STAGES else cls()

    @property
    def world_size(self) -> int:
        return self.node_count * self.processes_per_node


def run_workers(
    spec: JobSpec,
    task_index: int,
    topology: ProcessTopology,
    received_signals: Set[int],
    *,
    node_rank: int = 0,
    main_address: str = "127.0.0.1",
    main_port: int = 0,
) -> int:
    """Run this node's workers for one task, under accelerate if there are several, and return the exit code.

    `received_signals` is the live set from `record_signals`. `main_port=0` selects a free port.
    """
    command = [sys.executable, "-m", "anchorcomp.cluster.worker", str(spec.path), str(task_index)]
    if topology.world_size > 1:
        command[1:1] = [
            *("-m", "accelerate.commands.launch", f"--config_file={RESOURCES / 'slurm' / 'accelerate.yaml'}"),
            *(f"--num_machines={topology.node_count}", f"--num_processes={topology.world_size}"),
            f"--machine_rank={node_rank}",
            *(f"--main_process_ip={main_address}", f"--main_process_port={main_port}"),
        ]
    thread_limits = compute_thread_limits(count_cpus(topology.processes_per_node))
    with block_warning_signal():
        child = subprocess.Popen(command, env=os.environ | thread_limits)
    return _wait_and_forward_signals(child, received_signals, is_launcher=topology.world_size > 1)


def _wait_and_forward_signals(
    child: subprocess.Popen[bytes], received_signals: Set[int], *, is_launcher: bool
) -> int:
    """Wait for `child`, a worker or accelerate's launcher, and return its exit code.

    The launcher relays SIGTERM but not SIGUSR2, which is therefore sent to each rank directly, including
    the ranks that start after it arrived.
    """
    process = psutil.Process(child.pid)
    warned_workers: set[psutil.Process] = set()
    is_terminated = False
    kill_deadline = math.inf
    while child.poll() is None:
        with suppress(psutil.NoSuchProcess):
            if not is_terminated and received_signals & {signal.SIGINT, signal.SIGTERM}:
                is_terminated = True
                child.terminate()
            if signal.SIGUSR2 in received_signals:
                for worker in set(process.children() if is_launcher else [process]) - warned_workers:
                    warned_workers.add(worker)
                    worker.send_signal(signal.SIGUSR2)
            if received_signals >= set(STOP_SIGNALS):
                kill_deadline = min(kill_deadline, time.monotonic() + KILL_TIMEOUT_SECONDS)
            if time.monotonic() > kill_deadline:
                for descendant in (*process.children(recursive=True), process):
                    descendant.kill()
        time.sleep(POLL_SECONDS)
    return child.returncode


def diagnose_failure(spec: JobSpec, task_index: int, exit_code: int) -> str:
    """Return the error that the workers recorded. If there is none, record one from `exit_code`."""
    attempt = TaskFiles.from_task(spec.output_directory, spec.tasks[task_index]).read_attempt()
    if attempt and attempt.order == spec.name and attempt.error:
        return attempt.error
    error = f"The worker exited with code {exit_code} before the task was done."
    if exit_code < 0:
        hint = " It may have run out of memory." * (-exit_code == signal.SIGKILL)
        error = f"The worker was killed by {signal.Signals(-exit_code).name}.{hint}"
    return record_failure(spec, task_index, error)


def record_failure(spec: JobSpec, task_index: int, error: str) -> str:
    """Store `error` in the task's attempt file on behalf of its workers, and return it."""
    task = spec.tasks[task_index]
    attempt = Attempt(digest=task.digest, order=spec.name, error=error, outside=True)
    TaskFiles.from_task(spec.output_directory, task).write_attempt(attempt)
    return error
