"""Submits pending steps to Slurm as a graph of dependent jobs and job arrays."""

from collections.abc import Iterator, Sequence
from itertools import batched

from anchorcomp.cluster import slurm
from anchorcomp.cluster.job_spec import JobSpec, create_job_spec
from anchorcomp.cluster.resources import ResourceRequest, SlurmTarget, list_candidate_requests
from anchorcomp.cluster.sbatch import (
    BatchJob,
    JobRejectedError,
    format_dependency,
    require_valid_log_directory,
)
from anchorcomp.cluster.selection import PendingStep
from anchorcomp.cluster.state import QueueSnapshot
from anchorcomp.cluster.task_files import format_task
from anchorcomp.config.settings import Settings
from anchorcomp.stages.task import Step, Task
from anchorcomp.utils.errors import UserError, require


class StaleSnapshotError(Exception):
    """A job left the queue after the snapshot was taken, so the pending steps must be selected again."""


class JobSubmitter:
    """Submits the steps of one experiment to one SlurmTarget."""

    def __init__(self, settings: Settings, target: SlurmTarget) -> None:
        self.settings, self.target = settings, target
        self._requests: dict[tuple[str, bool], ResourceRequest] = {}
        self._rejections: dict[str, str] = {}

    def get_request(self, step: Step) -> ResourceRequest:
        """Return the best request for `step` that Slurm accepts, or the best one if it accepts none.

        Only sbatch knows which accounts and QOS a partition admits, so it tests the candidates.
        """
        key = (step.stage, step.gpu)
        if key not in self._requests:
            candidates = list_candidate_requests(self.settings, step, self.target)
            accepted = (request for request in candidates if not self.find_rejection(step, request))
            self._requests[key] = next(accepted, candidates[0]) if len(candidates) > 1 else candidates[0]
        return self._requests[key]

    def find_rejection(self, step: Step, request: ResourceRequest) -> str:
        """Return sbatch's error for the first job of `step` with `request`, or "". Submits nothing."""
        tasks = step.tasks[: self.target.site.array_limit]
        key = f"{len(tasks)} {request.options}"
        if key not in self._rejections:
            _, batch_job = self._create_job(step, tasks, request, dependency_ids=[])
            self._rejections[key] = batch_job.find_rejection()
        return self._rejections[key]

    def validate_steps(self, pending_steps: Sequence[PendingStep], snapshot: QueueSnapshot) -> None:
        """Raise UserError for anything that would make the jobs fail or never start."""
        require_valid_log_directory(self.settings.output_directory)
        snapshot.require_queue()
        new_steps = [pending.step for pending in pending_steps if pending.new_tasks]
        for step in new_steps:
            self.get_request(step)
        dependency_names = {dependency.name for step in new_steps for dependency in step.needs}
        for pending in pending_steps:
            for task in pending.claimed_tasks if pending.step.name in dependency_names else ():
                if claim := snapshot.get_claim(task):
                    require(
                        claim.job is not None and claim.job.cluster == self.target.cluster,
                        f"{format_task(task)} is assigned to {claim.owner}, which jobs on this cluster "
                        "cannot depend on. Run this command again when it is done, or add --local.",
                    )

    def submit_steps(
        self, pending_steps: Sequence[PendingStep], snapshot: QueueSnapshot, *, dry_run: bool = False
    ) -> Iterator[str]:
        """Submit lazily and yield a message for each job. With `dry_run`, yield its script instead."""
        job_ids: dict[str, list[str]] = {}  # step name -> the jobs that will finish it
        for pending in pending_steps:
            step = pending.step
            dependency_ids = [job_id for need in step.needs for job_id in job_ids.get(need.name, [])]
            claims = map(snapshot.get_claim, pending.claimed_tasks)
            queued_jobs = [claim.job for claim in claims if claim and claim.job]
            job_ids[step.name] = _compress_job_ids(queued_jobs, snapshot)
            if not dry_run:
                _update_dependencies(queued_jobs, dependency_ids)
            if queued_jobs and not pending.new_tasks:
                yield f"{step.name} is already queued or running."
            for tasks in batched(pending.new_tasks, self.target.site.array_limit):
                spec, batch_job = self._create_job(step, tasks, self.get_request(step), dependency_ids)
                job_id = spec.name if dry_run else self._submit_job(spec, batch_job)
                job_ids[step.name].append(job_id)
                if dry_run:
                    yield f"\n# ---- {step.name}\n{batch_job.render_script()}"
                else:
                    array_size = f"{len(tasks)} tasks, " * (len(tasks) > 1)
                    yield f"Submitted {step.name} as job {job_id} ({array_size}{batch_job.request.summary})."

    def _create_job(
        self, step: Step, tasks: Sequence[Task], request: ResourceRequest, dependency_ids: Sequence[str]
    ) -> tuple[JobSpec, BatchJob]:
        spec = create_job_spec(self.settings, step, tasks, local=False)
        max_requeues = self.target.site.requeues
        return spec, BatchJob(
            name=spec.name,
            log_directory=spec.directory,
            python_arguments=["-m", "anchorcomp.cluster.supervisor", str(spec.path), str(max_requeues)],
            request=request,
            target=self.target,
            task_count=len(tasks),
            dependency_ids=dependency_ids,
        )

    def _submit_job(self, spec: JobSpec, batch_job: BatchJob) -> str:
        spec.write_files(self.target.cluster)
        try:
            return batch_job.submit_script(spec.script_path)
        except JobRejectedError as error:
            spec.remove_files()
            raise UserError(
                f"Slurm rejected {spec.step}: {error}\n"
                "Correct the site profile or --partition and run this again; --dry-run prints the scripts."
            ) from error
        except slurm.SlurmError as error:
            raise UserError(
                f"Cannot confirm that Slurm accepted {spec.step} ({error}). Run the same command again: it "
                "finds the job by name if it exists, and submits the rest."
            ) from error


def _compress_job_ids(jobs: Sequence[slurm.Job], snapshot: QueueSnapshot) -> list[str]:
    """Return the IDs of `jobs`, using an array's ID only if none of its tasks has left the queue."""
    job_ids = []
    for spec in snapshot.specs:
        members = [job for job in jobs if job.name == spec.name]
        job_ids += [members[0].array_id] if len(members) == len(spec.tasks) else [job.id for job in members]
    return job_ids


def _update_dependencies(jobs: Sequence[slurm.Job], dependency_ids: Sequence[str]) -> None:
    """Make pending `jobs` depend on the retry of a failed dependency, keeping their queue position."""
    waiting_jobs = {
        job.array_id: job
        for job in jobs
        if job.state == "PENDING" and job.reason.startswith(("Dependency", "None"))
    }
    dependency = f"Dependency={format_dependency(dependency_ids)}"
    for array_id, job in waiting_jobs.items():
        try:
            slurm.run_command("scontrol", "update", f"JobId={array_id}", dependency, cluster=job.cluster)
        except slurm.SlurmError as error:  # harmless if the job has started or belongs to another user
            if not slurm.read_queue([job.name], job.cluster):
                raise StaleSnapshotError from error
