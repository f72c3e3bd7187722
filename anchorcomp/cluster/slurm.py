"""Runs Slurm's commands and parses their output. None of them requires accounting.

Sites wrap these commands in scripts that print banners, so the parsers skip lines of any other format.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

from anchorcomp.utils.errors import UserError

JOB_NAME_TAG = "anchorcomp-"  # occurs in the name of every job that is submitted by us or from a template
TIMEOUT_SECONDS = 60
MAX_NAMES_PER_QUERY = 1000  # keeps squeue's --name below the kernel's limit for one argument
FILTER_VARIABLE_PREFIXES = ("SQUEUE_", "SINFO_", "SCANCEL_")  # user defaults that would hide jobs or nodes
CLUSTER_VARIABLES = ("SBATCH_CLUSTERS", "SLURM_CLUSTERS")  # in sbatch's order of precedence

SQUEUE_FORMAT = "%i|%T|%r|%j"
SQUEUE_LINE = re.compile(r"^(\d+(?:_\d+)?)\|(\w+)\|(.*)\|([^|\s]+)\s*$", re.MULTILINE)
SINFO_FORMAT = "%P|%p|%G|%c|%m|%l|%D|%a"
SINFO_LINE = re.compile(
    r"^([^|\s]+)\|(\d+)\|([^|\n]*)\|(\d+)\+?\|(\d+)\+?\|([^|\n]*)\|(\d+)(?:\|(\w+))?", re.MULTILINE
)


class SlurmError(UserError):
    """A Slurm command failed or timed out."""


class SlurmUnavailableError(SlurmError):
    """Slurm is not installed or not configured on this machine."""


@dataclass(frozen=True)
class Job:
    """A job, or one task of a job array, as listed by squeue."""

    id: str  # "12" or "12_3"
    state: str
    reason: str
    name: str
    cluster: str = ""  # empty for the local cluster

    @property
    def array_id(self) -> str:
        return self.id.partition("_")[0]

    @property
    def array_index(self) -> int:
        return int(self.id.partition("_")[2] or 0)


@dataclass(frozen=True, kw_only=True)
class NodeGroup:
    """The nodes of one partition that have the same hardware."""

    partition: str
    is_default: bool
    is_up: bool
    priority_tier: int  # jobs in a higher tier may preempt others
    gpu_types: frozenset[str]  # contains "" for GPUs without a type
    cpu_count: int
    memory_mb: int
    max_minutes: int | None  # None if unlimited
    node_count: int


def get_default_cluster() -> str:
    """Return the clusters that sbatch would select from the environment, or "" for the local one."""
    return next((os.environ[name] for name in CLUSTER_VARIABLES if os.environ.get(name)), "")


def execute_command(
    *command: str,
    cluster: str = "",
    environment: Mapping[str, str] = os.environ,
    timeout: float | None = TIMEOUT_SECONDS,
) -> subprocess.CompletedProcess[str]:
    """Run a Slurm `command` against `cluster` and return the result, whatever its exit code."""
    if not shutil.which(command[0]):
        raise SlurmUnavailableError("Slurm is not installed")
    config_path = os.environ.get("SLURM_CONF")
    if config_path and not Path(config_path).is_file():  # Slurm would wait 60 s for the file to appear
        raise SlurmUnavailableError(f"SLURM_CONF={config_path} does not exist")
    variables = {
        name: value
        for name, value in environment.items()
        if not name.startswith(FILTER_VARIABLE_PREFIXES) and name not in CLUSTER_VARIABLES
    }
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=variables | ({"SLURM_CLUSTERS": cluster} if cluster else {}),
            timeout=timeout,
        )
    except subprocess.TimeoutExpired as error:
        raise SlurmError(f"{command[0]} timed out after {timeout} s") from error


def run_command(*command: str, cluster: str = "") -> str:
    """Return the stdout of a Slurm `command`. Raise SlurmError if its exit code is not 0."""
    result = execute_command(*command, cluster=cluster)
    if result.returncode == 0:
        return result.stdout
    if "Could not establish a configuration source" in result.stderr:
        raise SlurmUnavailableError("Slurm is installed but not configured")
    raise SlurmError(format_failure(result))


def format_failure(result: subprocess.CompletedProcess[str]) -> str:
    """Return the error output of a failed command as one line."""
    output = " ".join((result.stderr.strip() or result.stdout).split())
    return output or f"{result.args[0]} exited with code {result.returncode}"


def read_nodes(required_partitions: Collection[str] = (), cluster: str = "") -> list[NodeGroup]:
    """Return the node groups of the partitions that are open to this user, and of `required_partitions`.

    `sinfo --all` adds hidden partitions and those of other Unix groups. They are returned only if they are
    required by name or if no other partition exists.
    """
    visible = _query_nodes(cluster=cluster)
    hidden_names = set(required_partitions) - {group.partition for group in visible}
    if visible and not hidden_names:
        return visible
    all_groups = _query_nodes("--all", cluster=cluster)
    if not all_groups:
        raise SlurmError("sinfo lists no partition")
    return visible + [group for group in all_groups if not visible or group.partition in hidden_names]


def _query_nodes(*flags: str, cluster: str) -> list[NodeGroup]:
    output = run_command("sinfo", "--noheader", *flags, "--exact", "-o", SINFO_FORMAT, cluster=cluster)
    return [
        NodeGroup(
            partition=partition.rstrip("*"),
            is_default=partition.endswith("*"),
            is_up=availability in ("up", ""),
            priority_tier=int(tier),
            gpu_types=frozenset(re.findall(r"(?:^|,)gpu:(?:([^:,(]+):)?\d", gres)),
            cpu_count=int(cpus),
            memory_mb=int(memory),
            max_minutes=parse_minutes(time_limit),
            node_count=int(nodes),
        )
        for partition, tier, gres, cpus, memory, time_limit, nodes, availability in SINFO_LINE.findall(output)
    ]


def read_node_address(node_name: str) -> str:
    """Return the address at which other nodes reach `node_name`."""
    output = run_command("sinfo", "--noheader", "--all", "-n", node_name, "-o", "address=%o")
    match = re.search(r"^address=(\S+)", output, re.MULTILINE)
    return match[1] if match else node_name


def read_queue(job_names: Collection[str], cluster: str = "", *, include_finished: bool = False) -> list[Job]:
    """Return the jobs named `job_names`, of any user, because a group may use one experiment."""
    flags = ["--noheader", "--all", "--array", *["--states=all"] * include_finished, "-o", SQUEUE_FORMAT]
    return [
        Job(job_id, state, reason, name, cluster)
        for names in map(set, batched(job_names, MAX_NAMES_PER_QUERY))
        for job_id, state, reason, name in SQUEUE_LINE.findall(
            run_command("squeue", f"--name={','.join(names)}", *flags, cluster=cluster)
        )
        if name in names
    ]


def get_current_job_id() -> str:
    """Return the ID of the enclosing anchorcomp job, or "" in any other job, such as an interactive one."""
    return os.environ.get("SLURM_JOB_ID", "") if JOB_NAME_TAG in os.environ.get("SLURM_JOB_NAME", "") else ""


def parse_minutes(time_limit: str) -> int | None:
    """Convert any of Slurm's time formats to whole minutes. Return None for "infinite" and the like."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+)(?::(\d+))?(:\d+)?", time_limit.strip())
    if not match:
        return None
    days, first, second, seconds = match.groups()
    if not days and not seconds:  # "minutes" or "minutes:seconds"
        return int(first)
    return (int(days or 0) * 24 + int(first)) * 60 + int(second or 0)
