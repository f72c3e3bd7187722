"""Renders a batch script with submitit and passes it to sbatch. Submission and `doctor` both use this.

The script names the job spec directly. submitit's `submit` would instead store a pickle under the job ID that
it parses from sbatch's output, and an accepted job fails if a site's wrapper prints anything else.
"""

__lazy_modules__ = ["submitit.slurm.slurm"]

import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from submitit.slurm.slurm import _make_sbatch_string

from anchorcomp.cluster import slurm
from anchorcomp.cluster.resources import ResourceRequest, SlurmTarget
from anchorcomp.utils.errors import require
from anchorcomp.utils.io import write_text

# sbatch's environment variables take precedence over #SBATCH lines. These would break job tracking, logs,
# requeueing or the return to the prompt, so they are never passed on.
RESERVED_VARIABLES = {
    *("SBATCH_ARRAY_INX", "SBATCH_ERROR", "SBATCH_JOB_NAME", "SBATCH_NO_REQUEUE", "SBATCH_OPEN_MODE"),
    *("SBATCH_OUTPUT", "SBATCH_REQUEUE", "SBATCH_SIGNAL", "SBATCH_WAIT"),
    *("MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
}
MEMORY_VARIABLES = ("SBATCH_MEM_PER_NODE", "SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU")
# sbatch option -> the variables that override or conflict with it, besides SBATCH_<OPTION>
OPTION_VARIABLES = {
    "time": ("SBATCH_TIMELIMIT",),
    "gres": ("SBATCH_GPUS", "SBATCH_GPUS_PER_NODE", "SBATCH_GPUS_PER_TASK"),
    "gpus-per-node": ("SBATCH_GPUS", "SBATCH_GRES", "SBATCH_GPUS_PER_TASK"),
    **dict.fromkeys(("mem", "mem-per-cpu", "mem-per-gpu"), MEMORY_VARIABLES),
}
# Inside a job these describe its allocation, and a job submitted from there must not inherit them.
ALLOCATION_VARIABLE_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_", "CUDA_VISIBLE_DEVICES")
CLIENT_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_ACCOUNT", "SLURM_QOS")

STANDARD_JOB_ID = re.compile(r"^Submitted batch job (\d+)", re.MULTILINE)
NONSTANDARD_JOB_IDS = (
    re.compile(r"^\s*(\d+)(?:;\S+)?\s*$", re.MULTILINE),  # --parsable
    re.compile(r"\bjob[ _-]?(?:id)?\W{0,3}(\d+)", re.IGNORECASE),
)
CONNECTION_ERROR = re.compile(r"timed out|timeout|zero bytes|connection reset", re.IGNORECASE)


class JobRejectedError(slurm.SlurmError):
    """Slurm definitely did not accept the job."""


@dataclass(frozen=True, kw_only=True)
class BatchJob:
    """One sbatch call: a job, or a job array if `task_count` exceeds 1."""

    name: str
    log_directory: Path
    python_arguments: Sequence[str]
    request: ResourceRequest
    target: SlurmTarget
    task_count: int = 1
    dependency_ids: Sequence[str] = ()

    def render_script(self) -> str:
        site = self.target.site
        options = {name: True if value == "true" else value for name, value in self.request.options.items()}
        script: str = _make_sbatch_string(
            command=shlex.join([sys.executable, "-u", *self.python_arguments]),
            folder=self.log_directory,
            job_name=self.name,
            ntasks_per_node=1,
            signal_delay_s=self.request.warning_seconds,
            map_count=self.task_count if self.task_count > 1 else None,
            array_parallelism=site.at_once,
            dependency=format_dependency(self.dependency_ids) or None,
            wckey=None,  # type: ignore[arg-type, unused-ignore]
            stderr_to_stdout=True,
            setup=[*site.setup, *["export HF_HUB_OFFLINE=1"] * site.offline],
            # srun does not inherit the CPU count in every release, and does inherit SBATCH_EXPORT=NONE.
            srun_args=[f"--cpus-per-task={options['cpus-per-task']}", "--export=ALL", "--kill-on-bad-exit=1"],
            additional_parameters={"requeue": True, "kill-on-invalid-dep": "yes", **options},
        )
        return script

    def submit_script(self, script_path: Path) -> str:
        """Write the script to `script_path`, submit it and return the job or array ID.

        Raises JobRejectedError if no job exists, and SlurmError if one may exist but its ID is unknown.
        """
        result = self._run_sbatch(script_path, timeout=None)  # sbatch retries while the queue is full
        output = re.sub(r"\x1b\[[\d;]*m", "", f"{result.stdout}\n{result.stderr}")
        if len(job_ids := set(STANDARD_JOB_ID.findall(output))) == 1:
            return str(job_ids.pop())
        # A wrapper can print anything and exit with any code, and sbatch can time out on an accepted job.
        if jobs := slurm.read_queue([self.name], self.target.cluster, include_finished=True):
            return jobs[0].array_id
        if result.returncode != 0:
            error_type = slurm.SlurmError if CONNECTION_ERROR.search(output) else JobRejectedError
            raise error_type(slurm.format_failure(result))
        for pattern in NONSTANDARD_JOB_IDS:
            if len(job_ids := set(pattern.findall(output))) == 1:
                return str(job_ids.pop())
        raise slurm.SlurmError(f"sbatch printed no job ID, and squeue lists no job named {self.name}")

    def find_rejection(self) -> str:
        """Pass the script to `sbatch --test-only` and return its error, or "" if Slurm would accept it."""
        with tempfile.TemporaryDirectory() as directory:
            result = self._run_sbatch(Path(directory, "job_submission.sh"), "--test-only")
        return slurm.format_failure(result) if result.returncode else ""

    def _run_sbatch(
        self, script_path: Path, *flags: str, timeout: float | None = slurm.TIMEOUT_SECONDS
    ) -> subprocess.CompletedProcess[str]:
        write_text(script_path, self.render_script())
        return slurm.execute_command(
            *("sbatch", *flags, str(script_path)),
            cluster=self.target.cluster,
            environment=self._build_environment(),
            timeout=timeout,
        )

    def _build_environment(self) -> dict[str, str]:
        """Return the user's environment without the variables that would override the script."""
        excluded_names = set(RESERVED_VARIABLES)
        for option in self.request.options:
            excluded_names.add(f"SBATCH_{option.upper().replace('-', '_')}")
            excluded_names.update(OPTION_VARIABLES.get(option, ()))
        if "SLURM_JOB_ID" in os.environ:
            excluded_names.update(
                name
                for name in os.environ
                if name.startswith(ALLOCATION_VARIABLE_PREFIXES) and name not in CLIENT_VARIABLES
            )
        return {name: value for name, value in os.environ.items() if name not in excluded_names}


def format_dependency(job_ids: Sequence[str]) -> str:
    return ":".join(["afterok", *job_ids]) if job_ids else ""


def require_valid_log_directory(output_directory: Path) -> None:
    """Reject characters that Slurm expands in log file patterns."""
    text = str(output_directory)
    require(
        text.isprintable() and not set(text) & set("%\\"),
        f"Slurm cannot write logs under {text!r}. Choose an out= without % or \\, or add --local.",
    )
