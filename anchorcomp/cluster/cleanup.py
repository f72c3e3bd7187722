"""Cancels an experiment's jobs and processes, and removes the temporary files of killed writers."""

import os
import platform
import re
import signal
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from anchorcomp.cluster import slurm
from anchorcomp.cluster.state import QueueSnapshot
from anchorcomp.cluster.task_files import list_running_tasks, read_attempts
from anchorcomp.config.loader import SETTINGS_FILE
from anchorcomp.utils.errors import require
from anchorcomp.utils.io import remove_path

PARTIAL_FILE_PATTERN = re.compile(r"\.partial-[0-9a-f]{8}-")  # the names that `atomic_write` creates
CANCEL_TIMEOUT_SECONDS = 90  # by default, Slurm kills a job 30 s after SIGTERM
CANCEL_POLL_SECONDS = 0.5


def cancel_experiment(output_directory: Path) -> list[str]:
    """Stop the jobs and processes of `output_directory`, wait until they exit, and return their names."""
    snapshot = QueueSnapshot(output_directory)
    snapshot.require_queue()
    job_ids_by_cluster = defaultdict(set)
    for job in snapshot.jobs:
        job_ids_by_cluster[job.cluster].add(job.array_id)
    processes = {(spec.host, spec.pid) for spec in snapshot.active_local_specs}
    for claim in snapshot.claims.values():
        if claim.attempt and not claim.attempt.order:  # started by `anchorcomp job`
            if claim.attempt.job:
                job_ids_by_cluster[slurm.get_default_cluster()].add(claim.attempt.job)
            else:
                processes.add((claim.attempt.host, claim.attempt.pid))
    for cluster, job_ids in job_ids_by_cluster.items():
        slurm.run_command("scancel", "--quiet", *sorted(job_ids, key=int), cluster=cluster)
    for host, pid in processes:
        require(host == platform.node(), f"Process {pid} runs on {host}. Run `anchorcomp cancel` there.")
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    deadline = time.monotonic() + CANCEL_TIMEOUT_SECONDS
    while claims := QueueSnapshot(output_directory).claims:
        owners = ", ".join(sorted({claim.owner for claim in claims.values()}))
        require(time.monotonic() < deadline, f"Still stopping after {CANCEL_TIMEOUT_SECONDS} s: {owners}.")
        time.sleep(CANCEL_POLL_SECONDS)
    all_job_ids = sorted((job_id for job_ids in job_ids_by_cluster.values() for job_id in job_ids), key=int)
    return [f"job {job_id}" for job_id in all_job_ids] + [f"process {pid}" for _, pid in sorted(processes)]


def remove_partial_files(snapshot: QueueSnapshot) -> None:
    """Delete the temporary files of `atomic_write` in the experiment, unless a writer may be running.

    The files are listed before the writers are checked, so a task that starts in between loses nothing.
    """
    output_directory = snapshot.output_directory
    partial_paths = []
    for directory, subdirectory_names, file_names in output_directory.walk():
        is_other_experiment = directory != output_directory and SETTINGS_FILE in file_names
        if is_other_experiment or directory == output_directory / "archive":
            subdirectory_names.clear()
            continue
        names = subdirectory_names + file_names
        partial_paths += [directory / name for name in names if PARTIAL_FILE_PATTERN.match(name)]
        subdirectory_names[:] = [name for name in subdirectory_names if not PARTIAL_FILE_PATTERN.match(name)]
    if partial_paths and not _may_have_writers(snapshot):
        for path in partial_paths:
            remove_path(path)


def _may_have_writers(snapshot: QueueSnapshot) -> bool:
    """Check the queue and the attempt files too, since some file systems hide other nodes' locks."""
    if snapshot.queue_error or snapshot.jobs or list_running_tasks(snapshot.output_directory):
        return True
    submitted_names = {spec.name for spec in snapshot.specs if not spec.local and snapshot.has_queried_slurm}
    return any(
        not attempt.has_ended and attempt.host != platform.node() and attempt.order not in submitted_names
        for attempt in read_attempts(snapshot.output_directory).values()
    )
