"""Derives the state of each task from the experiment's files and one squeue call per cluster."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from anchorcomp.cluster import slurm
from anchorcomp.cluster.job_spec import JobSpec, read_job_specs
from anchorcomp.cluster.locks import is_locked
from anchorcomp.cluster.task_files import Attempt, TaskFiles, list_running_tasks, read_last_line
from anchorcomp.stages.task import Step, Task
from anchorcomp.utils.errors import require


class TaskState(StrEnum):
    DONE = "done"
    RUNNING = "running"
    QUEUED = "queued"
    UNKNOWN = "unknown"  # submitted, but squeue failed
    FAILED = "failed"
    STOPPED = "stopped"
    STALE = "stale"
    NOT_STARTED = "not started"


@dataclass(frozen=True)
class TaskStatus:
    state: TaskState
    detail: str = ""
    log_path: Path | None = None

    def __str__(self) -> str:
        return f"{self.state}: {self.detail}" if self.detail else self.state


@dataclass(frozen=True)
class TaskClaim:
    """The job or process that is running a task or will run it."""

    digest: str
    owner: str  # for messages: "job 12" or "process 345 on node1"
    job: slurm.Job | None = None  # set if anchorcomp submitted the job
    attempt: Attempt | None = None  # set once the task is running


class QueueSnapshot:
    """The jobs and running tasks of an experiment at one time.

    Claims are read before any stamp, so a task that finishes in between never appears abandoned.
    """

    def __init__(self, output_directory: Path, *, query_slurm: bool = True) -> None:
        self.output_directory = output_directory
        self.specs = read_job_specs(output_directory)
        self.has_queried_slurm = query_slurm
        self.queue_error = ""
        self.jobs = self._read_jobs() if query_slurm else []
        self.active_local_specs = [spec for spec in self.specs if spec.local and is_locked(spec.lock_path)]
        self.claims = self._read_claims()
        self._latest_submissions = {
            (task.stage, task.shard): (spec, index)
            for spec in self.specs
            for index, task in enumerate(spec.tasks)
        }
        self._is_done_cache: dict[tuple[str, str, str], bool] = {}

    def require_queue(self) -> None:
        require(not self.queue_error, f"Cannot read the queue ({self.queue_error}). Try again later.")

    def get_claim(self, task: Task) -> TaskClaim | None:
        return self.claims.get((task.stage, task.shard))

    def is_done(self, task: Task) -> bool:
        key = (task.stage, task.shard, task.digest)
        if key not in self._is_done_cache:
            self._is_done_cache[key] = task.is_done(self.output_directory)
        return self._is_done_cache[key]

    def list_unfinished_tasks(self, step: Step) -> list[Task]:
        return [task for task in step.tasks if not self.is_done(task)]

    def has_exiting_jobs(self) -> bool:
        """Return whether a job is still in the queue after it stopped working on its unfinished task."""
        for job, task in self._list_job_tasks():
            if job.state == "PENDING" or self.is_done(task):
                continue
            attempt = TaskFiles.from_task(self.output_directory, task).read_attempt()
            if job.state == "COMPLETING" or (attempt and attempt.order == job.name and attempt.error):
                return True
        return False

    def count_states(self, step: Step) -> Counter[TaskState]:
        return Counter(self.get_status(task).state for task in step.tasks)

    def get_status(self, task: Task) -> TaskStatus:
        if self.is_done(task):
            return TaskStatus(TaskState.DONE)
        files = TaskFiles.from_task(self.output_directory, task)
        if claim := self.get_claim(task):
            mismatch = ", with other settings" * (claim.digest != task.digest)
            if claim.attempt or (claim.job and claim.job.state != "PENDING"):
                progress = files.read_progress() or "starting"
                return TaskStatus(TaskState.RUNNING, f"{progress} ({claim.owner}{mismatch})")
            owner = f"job {claim.job.array_id}, {claim.job.reason}" if claim.job else claim.owner
            return TaskStatus(TaskState.QUEUED, owner + mismatch)
        spec, index = self._latest_submissions.get((task.stage, task.shard), (None, 0))
        if spec and spec.tasks[index].digest != task.digest:
            spec = None
        if spec and not spec.local and self.queue_error:
            return TaskStatus(TaskState.UNKNOWN)
        if status := _get_last_outcome(task, files, spec, index):
            return status
        if task.read_stamp(self.output_directory):
            return TaskStatus(TaskState.STALE, task.find_damage(self.output_directory))
        return TaskStatus(TaskState.NOT_STARTED)

    def list_unfinished_specs(self) -> list[JobSpec]:
        """Return the queued or running specs that have an unfinished task."""
        names = {job.name for job, task in self._list_job_tasks() if not self.is_done(task)}
        names |= {spec.name for spec in self.active_local_specs if not all(map(self.is_done, spec.tasks))}
        return [spec for spec in self.specs if spec.name in names]

    def _read_jobs(self) -> list[slurm.Job]:
        names_by_cluster = defaultdict(list)
        for spec in self.specs:
            if not spec.local:
                names_by_cluster[spec.read_cluster()].append(spec.name)
        jobs = []
        for cluster, names in names_by_cluster.items():
            try:
                jobs += slurm.read_queue(names, cluster)
            except slurm.SlurmUnavailableError:
                break
            except slurm.SlurmError as error:
                self.queue_error = str(error)
        return jobs

    def _list_job_tasks(self) -> list[tuple[slurm.Job, Task]]:
        specs_by_name = {spec.name: spec for spec in self.specs}
        return [(job, specs_by_name[job.name].tasks[job.array_index]) for job in self.jobs]

    def _read_claims(self) -> dict[tuple[str, str], TaskClaim]:
        claims = {}
        for spec in self.active_local_specs:
            for task in spec.tasks:
                claims[task.stage, task.shard] = TaskClaim(task.digest, f"process {spec.pid} on {spec.host}")
        for job, task in self._list_job_tasks():
            claims[task.stage, task.shard] = TaskClaim(task.digest, f"job {job.id}", job)
        for files in list_running_tasks(self.output_directory):
            if attempt := files.read_attempt():
                claim = claims.get((files.stage, files.shard))
                submitted_job = claim.job if claim and claim.job and claim.job.name == attempt.order else None
                job_id = submitted_job.id if submitted_job else attempt.job
                owner = f"job {job_id}" if job_id else f"process {attempt.pid} on {attempt.host}"
                claims[files.stage, files.shard] = TaskClaim(attempt.digest, owner, submitted_job, attempt)
        return claims


def _get_last_outcome(task: Task, files: TaskFiles, spec: JobSpec | None, index: int) -> TaskStatus | None:
    """Return how the last run of an unclaimed `task` ended. `spec` is the latest one that contains it."""
    attempt = files.read_attempt()
    slurm_log_path = spec.slurm_log_paths.get(index) if spec else None
    if attempt and attempt.digest == task.digest and (spec is None or attempt.order in ("", spec.name)):
        if attempt.stopped:
            return TaskStatus(TaskState.STOPPED, files.read_progress())
        is_task_error = attempt.error and not attempt.outside
        return TaskStatus(
            TaskState.FAILED,
            attempt.error or "The process was killed without recording an error.",
            files.log_path if is_task_error else slurm_log_path or files.log_path,
        )
    # Moving the photos changes the digest, which must not hide a failure that has not been retried.
    if attempt and attempt.error and spec is None:
        return TaskStatus(
            TaskState.FAILED, f"{attempt.error} (with other settings or inputs)", files.log_path
        )
    stamp = task.read_stamp(files.output_directory)
    if spec is None or (stamp and stamp["finished"] > spec.created):
        return None
    if slurm_log_path:
        detail = f"The job exited without running the task: {read_last_line(slurm_log_path)}"
        return TaskStatus(TaskState.FAILED, detail, slurm_log_path)
    return TaskStatus(TaskState.STOPPED, "before it started")
