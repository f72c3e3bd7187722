"""Runs one task in the current process. Slurm jobs, local runs and `anchorcomp job` all call `run_task`."""

__lazy_modules__ = ["anchorcomp.cluster.gpu"]

import os
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from anchorcomp.cluster.environment import compute_thread_limits, count_cpus
from anchorcomp.cluster.gpu import check_gpu, is_gpu_required
from anchorcomp.cluster.locks import acquire_lock, is_locked
from anchorcomp.cluster.task_files import Attempt, TaskFiles, format_task, tee_output
from anchorcomp.config.settings import Settings
from anchorcomp.stages import plan
from anchorcomp.stages.outputs import prepare_task
from anchorcomp.stages.task import Task, TaskContext
from anchorcomp.utils.errors import Interrupted, UserError, require
from anchorcomp.utils.progress import Progress

DISTRIBUTED_STAGES = ("train", "refine_train")  # all ranks work on the same task
CPU_ONLY_STAGES = ("render", "extract", "anchors", "export", "report")
MAX_ERROR_LENGTH = 500
RANK_POLL_SECONDS = 0.1


class TaskFailedError(UserError):
    def __init__(self, task: Task, error: str, log_path: Path) -> None:
        super().__init__(f"{format_task(task)} failed: {error}\n  log: {log_path}")


class TaskInterruptedError(Interrupted):
    def __init__(self, task: Task) -> None:
        super().__init__(f"{format_task(task)} was stopped. Run the same command to resume.")


def run_task(settings: Settings, task: Task, inputs: Sequence[Task], job_name: str = "") -> None:
    """Run `task` unless it is done, waiting first for any other process that is running it.

    `inputs` are the tasks that must be done. Raises TaskFailedError or TaskInterruptedError; the caller
    converts stop signals with `interrupt_on_signals`.
    """
    output_directory = settings.output_directory
    files = TaskFiles.from_task(output_directory, task)
    is_distributed = task.stage in DISTRIBUTED_STAGES and int(os.environ.get("WORLD_SIZE", "1")) > 1
    cpu_count = count_cpus(int(os.environ.get("LOCAL_WORLD_SIZE", "1")) if is_distributed else 1)
    os.environ.update(compute_thread_limits(cpu_count))
    attempt = Attempt(digest=task.digest, order=job_name)
    progress = Progress(format_task(task), files.progress_path)
    context = TaskContext(cpu_count, progress)
    if task.is_done(output_directory):
        return
    if is_distributed and os.environ["RANK"] != "0":
        while not _has_main_rank_started(files, attempt):
            if task.is_done(output_directory):
                return
            time.sleep(RANK_POLL_SECONDS)
        with _record_outcome(task, files, attempt):
            _run_stage(settings, task, context)
        return
    if is_locked(files.lock_path):
        # The other ranks could mistake that process's attempt for this one's, and start.
        require(not is_distributed, f"{format_task(task)} is already running. See `anchorcomp status`.")
        progress.log("waiting for another process that is running this task")
    with acquire_lock(files.lock_path):
        if task.is_done(output_directory):
            return
        files.clear_attempt()
        with _record_outcome(task, files, attempt):
            files.write_attempt(attempt)
            require_inputs(output_directory, inputs)
            prepare_task(settings, task, progress)
            start_time = time.monotonic()
            progress.log("started")
            outputs = _run_stage(settings, task, context)
            require_inputs(output_directory, inputs)
            elapsed_seconds = time.monotonic() - start_time
            task.write_stamp(output_directory, outputs, elapsed_seconds, settings)
            progress.log(f"done in {elapsed_seconds:.1f} s")
        files.clear_attempt()


def require_inputs(output_directory: Path, inputs: Sequence[Task]) -> None:
    """Raise UserError unless all `inputs` are done.

    Slurm starts a job once it has purged a failed dependency, and inputs can change while a task runs.
    """
    for task in inputs:
        if not task.is_done(output_directory):
            damage = task.find_damage(output_directory)
            reason = f"whose output {damage}" if damage else "which is not done for these settings"
            command = plan.STAGES[task.stage].command
            raise UserError(f"This needs {format_task(task)}, {reason}. Run `anchorcomp {command}`.")


def _run_stage(settings: Settings, task: Task, context: TaskContext) -> list[Path]:
    if task.stage not in CPU_ONLY_STAGES and is_gpu_required(settings):
        check_gpu()
    return plan.run_stage(settings, task, context)


def _has_main_rank_started(files: TaskFiles, expected: Attempt) -> bool:
    """Check rank 0's attempt file. Its lock is invisible to other nodes on some file systems."""
    attempt = files.read_attempt()
    if attempt is None or attempt.has_ended:
        return False
    return (attempt.digest, attempt.order) == (expected.digest, expected.order)


@contextmanager
def _record_outcome(task: Task, files: TaskFiles, attempt: Attempt) -> Iterator[None]:
    """Log the output of the block, and record an interruption or error in the attempt file."""
    with tee_output(files.log_path) as log_file:
        try:
            yield
        except (Interrupted, KeyboardInterrupt) as interruption:
            _update_attempt(files, replace(attempt, stopped=True))
            raise TaskInterruptedError(task) from interruption
        except Exception as error:
            message = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
            summary = " ".join(message.split())[:MAX_ERROR_LENGTH]
            with suppress(OSError):  # the disk may be full
                log_file.write(traceback.format_exc().encode(errors="backslashreplace"))
            _update_attempt(files, replace(attempt, error=summary))
            raise TaskFailedError(task, summary, files.log_path) from error


def _update_attempt(files: TaskFiles, attempt: Attempt) -> None:
    """Write `attempt` unless another rank has recorded an error, which is then the root cause."""
    with suppress(OSError):  # the disk may be full
        stored = files.read_attempt()
        if not (stored and stored.error and stored.order == attempt.order):
            files.write_attempt(attempt)
