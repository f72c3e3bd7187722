"""The checks of `anchorcomp doctor`. None modifies the experiment, and only the GPU probe submits a job."""

__lazy_modules__ = ["anchorcomp.cluster.gpu"]

import os
import platform
import secrets
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from enum import StrEnum
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from anchorcomp.cluster import slurm
from anchorcomp.cluster.gpu import (
    PROBE_SUCCESS_PREFIX,
    check_gpu,
    find_gpu_allocation,
    has_nvidia_driver,
    is_gpu_required,
)
from anchorcomp.cluster.locks import acquire_lock, find_node_local_locking
from anchorcomp.cluster.resources import SlurmTarget
from anchorcomp.cluster.sbatch import BatchJob, require_valid_log_directory
from anchorcomp.cluster.submission import JobSubmitter
from anchorcomp.cluster.task_files import read_last_line
from anchorcomp.cluster.weights import list_missing_weights
from anchorcomp.config.settings import SMALL, Settings
from anchorcomp.model.checkpoint import check_base
from anchorcomp.stages import plan
from anchorcomp.stages.task import Step, Task
from anchorcomp.utils.errors import UserError, require

MIN_FREE_GB = 1  # the demo's images, caches and checkpoints use a large fraction of this
RECOMMENDED_FREE_GB = 20
PROBE_TIMEOUT_SECONDS = 900
PROBE_POLL_SECONDS = 2
# Example steps for an experiment that cannot be planned yet. The probe job requests one GPU, like GPU_STEP.
CPU_STEP = Step("extract", (Task("extract", "0", ""), Task("extract", "1", "")))
GPU_STEP = Step("encode", (Task("encode", "0", ""),), gpu=True)


class Severity(StrEnum):
    OK = "ok"
    WARNING = "warning"
    PROBLEM = "PROBLEM"


type CheckResults = Iterator[tuple[Severity, str]]


class Diagnostics:
    """Checks one experiment's settings. With `probe_gpu`, a job tests a compute node's GPU."""

    def __init__(self, settings: Settings, partition: str = "", *, probe_gpu: bool = False) -> None:
        self.settings, self.partition, self.probe_gpu = settings, partition, probe_gpu
        output_directory = settings.output_directory
        self._existing_directory = next(
            path for path in (output_directory, *output_directory.parents) if path.exists()
        )
        self._steps = [CPU_STEP, GPU_STEP]  # replaced by the plan check
        self._submitter: JobSubmitter | None = None  # set by the Slurm check

    def run_checks(self) -> Iterator[tuple[str, Severity, str]]:
        """Yield (topic, severity, message). An error in one topic does not skip the others."""
        checks: dict[str, Callable[[], CheckResults]] = {
            "versions": self._check_versions,
            "plan": self._check_plan,
            "base": self._check_base,
            "metrics": self._check_metrics,
            "storage": self._check_storage,
            "slurm": self._check_slurm,
            "gpu": self._check_gpu,
        }
        for topic, check in checks.items():
            try:
                for severity, message in check():
                    yield topic, severity, message
            except (UserError, OSError) as error:
                yield topic, Severity.PROBLEM, str(error)

    def _check_versions(self) -> CheckResults:
        versions = {}
        extra = "deepspeed" if self.settings.train.deepspeed else ""
        for requirement in map(Requirement, metadata.requires("anchorcomp") or []):
            if requirement.marker and not requirement.marker.evaluate({"extra": extra}):
                continue
            name, specifier = requirement.name, requirement.specifier
            version = next((package.version for package in metadata.distributions(name=name)), None)
            if version and specifier.contains(version, prereleases=True):
                versions[name] = version
            else:
                yield (
                    Severity.PROBLEM,
                    f"{name} is {version or 'missing'}. Run: pip install '{name}{specifier}'",
                )
        names = [name for name in ("torch", "diffusers", "accelerate") if name in versions]
        libraries = [f"{name} {versions[name]}" for name in names]
        yield Severity.OK, ", ".join([f"Python {platform.python_version()}", *libraries])

    def _check_plan(self) -> CheckResults:
        """Planning reads the photo directory, the categories and the prompts."""
        settings = self.settings
        self._steps = plan.plan_experiment(settings)
        tasks = [task for step in self._steps for task in step.tasks]
        plan.check_tasks(settings, [task for task in tasks if not task.is_done(settings.output_directory)])
        scene_count, task_count = settings.scenes.count, len(tasks)
        source = f"{scene_count} rendered scenes" if scene_count else f"photos in {settings.data}"
        yield Severity.OK, f"{source}; {task_count} tasks in {len(self._steps)} steps"

    def _check_base(self) -> CheckResults:
        base = self.settings.base
        yield Severity.OK, "the small base needs no download" if base == SMALL else str(check_base(base))

    def _check_metrics(self) -> CheckResults:
        required, optional = list_missing_weights(self.settings)
        yield from ((Severity.PROBLEM, message) for message in required)
        yield from ((Severity.WARNING, message) for message in optional)
        if not required and not optional:
            yield Severity.OK, "all weights are available"

    def _check_storage(self) -> CheckResults:
        directory = self._existing_directory
        with tempfile.TemporaryDirectory(dir=directory) as temporary, acquire_lock(Path(temporary, "lock")):
            free_gb = shutil.disk_usage(directory).free / 1e9
        require(
            free_gb >= MIN_FREE_GB,
            f"{directory} has {free_gb:.2f} GB free, and {MIN_FREE_GB} GB is the minimum. "
            "Free some space, or choose another out=.",
        )
        is_low = free_gb < RECOMMENDED_FREE_GB and self.settings.base != SMALL
        message = f"{directory} is writable and lockable, and has {free_gb:.0f} GB free"
        yield Severity.WARNING if is_low else Severity.OK, message
        if mount := find_node_local_locking(directory):
            message = (
                f"{directory} is on {mount}, so locks are local to each node. Submit from one login node, "
                "and do not mix submitted jobs with --local or `anchorcomp job`; or choose another out=."
            )
            yield Severity.WARNING, message

    def _check_slurm(self) -> CheckResults:
        """Pass the script of every distinct request and array size to `sbatch --test-only`."""
        try:
            target = SlurmTarget.from_settings(self.settings, self.partition).query_nodes()
        except slurm.SlurmUnavailableError as error:
            yield Severity.OK, f"{error}, so the stages run on this machine"
            return
        require_valid_log_directory(self.settings.output_directory)
        submitter = self._submitter = JobSubmitter(self.settings, target)
        reported_messages = set()
        for step in self._steps:
            request = submitter.get_request(step)
            job_type = "GPU jobs" if step.gpu else "CPU jobs"
            severity, message = Severity.OK, f"{job_type} are accepted: {request.summary}"
            if rejection := submitter.find_rejection(step, request):
                severity = Severity.PROBLEM
                message = f"{job_type} are rejected ({rejection}). Correct site={self.settings.site}."
            if message not in reported_messages:
                reported_messages.add(message)
                yield severity, message

    def _check_gpu(self) -> CheckResults:
        if self._submitter and self.probe_gpu:
            yield Severity.OK, self._run_gpu_probe(self._submitter)
        elif self._submitter and not ("SLURM_JOB_ID" in os.environ and find_gpu_allocation()):
            yield Severity.WARNING, "not tested. Add --gpu to test a compute node's driver in a short job."
        elif self.probe_gpu or is_gpu_required(self.settings):
            yield Severity.OK, check_gpu()
        elif has_nvidia_driver():
            try:
                yield Severity.OK, check_gpu()
            except UserError as error:
                yield Severity.WARNING, f"The stages will run on CPUs. {error}"
        else:
            yield Severity.OK, "this machine has no NVIDIA driver, so the stages use CPUs"

    def _run_gpu_probe(self, submitter: JobSubmitter) -> str:
        """Run `check_gpu` in a job with the experiment's GPU request and setup lines; return its result."""
        request, cluster = submitter.get_request(GPU_STEP), submitter.target.cluster
        minutes = slurm.parse_minutes(str(request.options["time"]))
        if minutes is None or minutes > PROBE_TIMEOUT_SECONDS // 60:  # short jobs are scheduled sooner
            request = replace(request, options=request.options | {"time": PROBE_TIMEOUT_SECONDS // 60})
        with tempfile.TemporaryDirectory(
            dir=self._existing_directory, ignore_cleanup_errors=True
        ) as directory:
            job = BatchJob(
                name=f"doctor.{slurm.JOB_NAME_TAG}{secrets.token_hex(4)}",
                log_directory=Path(directory),
                python_arguments=["-m", "anchorcomp.cluster.gpu"],
                request=replace(request, warning_seconds=1),
                target=submitter.target,
            )
            job_id = job.submit_script(Path(directory, "job_submission.sh"))
            print(f"Waiting for GPU probe job {job_id} ({request.summary}).", file=sys.stderr)
            deadline = time.monotonic() + PROBE_TIMEOUT_SECONDS
            try:
                while jobs := slurm.read_queue([job.name], cluster):
                    require(
                        time.monotonic() < deadline,
                        f"GPU probe job {job_id} was still {jobs[0].state} ({jobs[0].reason}) after "
                        f"{PROBE_TIMEOUT_SECONDS} s and was cancelled. Try again when the queue is shorter.",
                    )
                    time.sleep(PROBE_POLL_SECONDS)
            finally:
                with suppress(slurm.SlurmError):
                    slurm.run_command("scancel", "--quiet", job_id, cluster=cluster)
            log_path = next(Path(directory).glob("*_log.out"), None)
            if log_path is None:
                raise UserError(
                    f"GPU probe job {job_id} wrote no log in {self._existing_directory}. "
                    "Put out= on storage that the compute nodes can write."
                )
            _, is_success, result = log_path.read_text(errors="replace").partition(PROBE_SUCCESS_PREFIX)
            require(bool(is_success), f"GPU probe job {job_id} failed: {read_last_line(log_path)}")
            return result.partition("\n")[0]
