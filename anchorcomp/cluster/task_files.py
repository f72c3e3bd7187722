"""The files that accompany a running task: its lock, log, progress and the record of its last attempt."""

import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, TextIO, cast

from anchorcomp.cluster import slurm
from anchorcomp.cluster.locks import is_locked
from anchorcomp.stages.task import Task
from anchorcomp.utils import progress
from anchorcomp.utils.io import read_json, write_json

ATTEMPT_VERSION = 1
ATTEMPT_SUFFIX = ".attempt.json"
LOG_TAIL_BYTES = 8192


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """One execution of a task, stored from its start until its stamp is written. Fields are JSON keys."""

    digest: str
    order: str  # the name of the JobSpec; empty for `anchorcomp job`
    error: str = ""
    outside: bool = False  # the supervisor recorded `error`, so Slurm's log has more detail than the task's
    stopped: bool = False  # it exited in response to a stop signal
    host: str = field(default_factory=platform.node)
    pid: int = field(default_factory=os.getpid)
    job: str = field(default_factory=slurm.get_current_job_id)

    @property
    def has_ended(self) -> bool:
        """False while the task runs, and after it was killed."""
        return self.stopped or bool(self.error)


@dataclass(frozen=True)
class TaskFiles:
    output_directory: Path
    stage: str
    shard: str

    @classmethod
    def from_task(cls, output_directory: Path, task: Task) -> "TaskFiles":
        return cls(output_directory, task.stage, task.shard)

    @property
    def lock_path(self) -> Path:
        return self._get_path(".lock")

    @property
    def progress_path(self) -> Path:
        return self._get_path(".progress.json")

    @property
    def log_path(self) -> Path:
        return self.output_directory / "logs" / self.stage / f"{self.shard}.log"

    def read_attempt(self) -> Attempt | None:
        try:
            return Attempt(**read_json(self._get_path(ATTEMPT_SUFFIX), version=ATTEMPT_VERSION))
        except FileNotFoundError:
            return None

    def write_attempt(self, attempt: Attempt) -> None:
        write_json(self._get_path(ATTEMPT_SUFFIX), asdict(attempt), version=ATTEMPT_VERSION)

    def read_progress(self) -> str:
        try:
            return str(read_json(self.progress_path, version=progress.VERSION)["text"])
        except FileNotFoundError:
            return ""

    def clear_attempt(self) -> None:
        """Delete the attempt record and the progress file."""
        self._get_path(ATTEMPT_SUFFIX).unlink(missing_ok=True)
        self.progress_path.unlink(missing_ok=True)

    def _get_path(self, suffix: str) -> Path:
        return self.output_directory / "tasks" / self.stage / f"{self.shard}{suffix}"


def list_running_tasks(output_directory: Path) -> list[TaskFiles]:
    """Return the tasks whose lock is held."""
    paths = (output_directory / "tasks").glob("*/*.lock")
    return [TaskFiles(output_directory, path.parent.name, path.stem) for path in paths if is_locked(path)]


def read_attempts(output_directory: Path) -> dict[TaskFiles, Attempt]:
    """Return the attempt of every task that has started and not succeeded."""
    task_files = (
        TaskFiles(output_directory, path.parent.name, path.name.removesuffix(ATTEMPT_SUFFIX))
        for path in sorted((output_directory / "tasks").glob(f"*/[!.]*{ATTEMPT_SUFFIX}"))
    )
    return {files: attempt for files in task_files if (attempt := files.read_attempt())}


def format_task(task: Task) -> str:
    """Return the name of `task` for messages, such as "extract 3" or "report"."""
    return task.stage if task.shard in (task.stage, "all") else f"{task.stage} {task.shard}"


class TeeStream:
    """A text stream that also writes to a log file."""

    def __init__(self, stream: TextIO, log_file: BinaryIO) -> None:
        self._stream, self._log_file = stream, log_file

    def write(self, text: str) -> int:
        if not self._log_file.closed:  # a library's logging handler keeps this object after the task ends
            self._log_file.write(text.encode(errors="backslashreplace"))
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def tee_output(log_path: Path) -> Iterator[BinaryIO]:
    """Append stdout and stderr to `log_path` as well, and yield the open log file."""
    log_path.parent.mkdir(parents=True, exist_ok=True)
    with (
        log_path.open("ab", buffering=0) as log_file,
        redirect_stdout(cast(TextIO, TeeStream(sys.stdout, log_file))),
        redirect_stderr(cast(TextIO, TeeStream(sys.stderr, log_file))),
    ):
        yield log_file


def read_last_line(log_path: Path) -> str:
    """Return the last line of `log_path`, skipping srun's exit messages, which follow the actual cause."""
    with log_path.open("rb") as log_file:
        log_file.seek(max(log_path.stat().st_size - LOG_TAIL_BYTES, 0))
        lines = log_file.read().decode(errors="replace").splitlines()
    return next(
        (line.strip() for line in reversed(lines) if line.strip() and not line.startswith("srun: ")), ""
    )
