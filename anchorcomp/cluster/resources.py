"""Converts a site profile and the cluster's partitions into the sbatch options of each step."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from anchorcomp.cluster import slurm
from anchorcomp.cluster.processes import ProcessTopology
from anchorcomp.cluster.slurm import NodeGroup
from anchorcomp.config.settings import SMALL, Settings
from anchorcomp.config.site import JobSettings, Site, load_site
from anchorcomp.stages.task import Step
from anchorcomp.utils.errors import UserError, require, require_choice

EARLY_WARNING_SECONDS = 60  # Slurm may send the time-limit warning this much earlier than requested
DEBUG_PARTITION_MINUTES = 60  # partitions with a time limit up to this are the last choice for GPU jobs


@dataclass(frozen=True, kw_only=True)
class ResourceRequest:
    options: dict[str, str | int]  # sbatch's long options, without the leading dashes
    warning_seconds: int
    summary: str


@dataclass(frozen=True, kw_only=True)
class SlurmTarget:
    """The site profile and the cluster that jobs are submitted to."""

    site: Site
    partition: str = ""  # the value of --partition
    cluster: str = ""  # empty for the local cluster
    node_groups: Sequence[NodeGroup] = ()  # empty if sinfo was not queried; the profile then applies as is

    @classmethod
    def from_settings(cls, settings: Settings, partition: str = "") -> "SlurmTarget":
        site = load_site(settings.site, settings.site_overrides)
        clusters = {
            job.options.get("clusters") or slurm.get_default_cluster() for job in (site.cpu, site.gpu)
        }
        require(
            len(clusters) == 1,
            f"site={settings.site}: cpu.options.clusters and gpu.options.clusters differ, but Slurm has no "
            "dependencies between clusters. Set both to the same cluster.",
        )
        # For the same reason, all jobs go to the first cluster of a list.
        cluster = clusters.pop().partition(",")[0]
        return cls(site=site, partition=partition, cluster="" if cluster == "all" else cluster)

    def query_nodes(self) -> "SlurmTarget":
        """Return a copy with the `node_groups` that sinfo reports. Raises SlurmError."""
        partitions = [self.get_explicit_partition(job) for job in (self.site.cpu, self.site.gpu)]
        names = {name for text in (*partitions, _get_default_partition()) for name in text.split(",") if name}
        return replace(self, node_groups=slurm.read_nodes(names, self.cluster))

    def get_explicit_partition(self, job: JobSettings) -> str:
        return self.partition or job.options.get("partition") or job.partition

    def list_node_groups(self, partition: str) -> list[NodeGroup]:
        """Return the node groups of a comma-separated `partition` list, or of the default partition."""
        names = partition.split(",") if partition and self.node_groups else []
        for name in names:
            require_choice("partition", name, {group.partition for group in self.node_groups})
        return [
            group for group in self.node_groups if (group.partition in names if names else group.is_default)
        ]


def list_candidate_requests(settings: Settings, step: Step, target: SlurmTarget) -> list[ResourceRequest]:
    """Return the possible requests for `step`, best first: several only if the GPU partition is unset."""
    site = target.site
    topology = ProcessTopology.from_settings(settings, step.stage)
    job = site.gpu if step.gpu else site.cpu
    explicit_partition = target.get_explicit_partition(job)
    partition = explicit_partition or _get_default_partition()
    groups = target.list_node_groups(partition)
    uses_gpu = step.gpu and site.gpu_option != "none"
    if not (uses_gpu and target.node_groups):
        return [_build_request(site, job, topology, partition, groups, uses_gpu=uses_gpu)]

    gpu_groups = [group for group in groups if _has_requested_gpus(group, site)]
    if gpu_groups and partition:
        return [_build_request(site, job, topology, partition, gpu_groups, uses_gpu=True)]
    if not explicit_partition and (requests := _list_gpu_partition_requests(target, topology)):
        return requests
    if settings.base != SMALL and (not target.partition or any(group.gpu_types for group in groups)):
        raise UserError(_format_missing_gpu_error(settings, target, explicit_partition))
    partition = target.get_explicit_partition(site.cpu) or _get_default_partition()
    groups = target.list_node_groups(partition)
    request = _build_request(site, site.cpu, topology, partition, groups, uses_gpu=False)
    return [replace(request, summary=f"{request.summary}, no matching GPU")]


def _get_default_partition() -> str:
    return os.environ.get("SBATCH_PARTITION", "")


def _list_gpu_partition_requests(target: SlurmTarget, topology: ProcessTopology) -> list[ResourceRequest]:
    """Return a request for each partition that has the site's GPUs and can run `topology`, best first."""
    site = target.site
    groups_by_partition = defaultdict(list)
    for group in sorted(target.node_groups, key=lambda group: _rank_partition(group, site.gpu.minutes)):
        if _has_requested_gpus(group, site):
            groups_by_partition[group.partition].append(group)
    requests, errors = [], []
    for partition, groups in groups_by_partition.items():
        try:
            requests.append(_build_request(site, site.gpu, topology, partition, groups, uses_gpu=True))
        except UserError as error:
            errors.append(error)
    if errors and not requests:
        raise errors[0]
    return requests


def _rank_partition(group: NodeGroup, requested_minutes: int) -> tuple[bool, bool, bool, int, float]:
    """Prefer partitions that are up, not for debugging, the default, non-preempting, and longer."""
    minutes = min(math.inf if group.max_minutes is None else group.max_minutes, requested_minutes)
    is_debug_partition = minutes < requested_minutes and minutes <= DEBUG_PARTITION_MINUTES
    return not group.is_up, is_debug_partition, not group.is_default, group.priority_tier, -minutes


def _build_request(
    site: Site,
    job: JobSettings,
    topology: ProcessTopology,
    partition: str,
    groups: Sequence[NodeGroup],
    *,
    uses_gpu: bool,
) -> ResourceRequest:
    """Return the request for `job` in `partition`, with time, CPUs and memory capped by `groups`."""
    process_count = topology.processes_per_node
    cpu_count, memory_mb = job.cpus * process_count, job.memory_gb * 1024 * process_count
    minutes = min([job.minutes, *(group.max_minutes for group in groups if group.max_minutes is not None)])
    if groups:
        node_count = sum(group.node_count for group in groups)
        require(  # Slurm would accept the job and leave it pending indefinitely
            topology.node_count <= node_count,
            f"train.nodes={topology.node_count}, but partition {groups[0].partition} has {node_count} "
            "suitable nodes. Lower train.nodes, or choose another --partition.",
        )
        cpu_count, memory_mb = max(
            (min(cpu_count, group.cpu_count), min(memory_mb, group.memory_mb)) for group in groups
        )
    if job.options.keys() & {"mem-per-cpu", "mem-per-gpu"}:  # sbatch rejects these together with --mem
        memory_mb = 0
    options: dict[str, str | int] = {
        "account": site.account,
        "qos": site.qos,
        "time": minutes,
        "nodes": topology.node_count,
        "cpus-per-task": cpu_count,
        "mem": f"{memory_mb}M" if memory_mb else "",
    }
    location = f"partition {partition}" if partition else "default partition"
    summary = [location + " (not up)" * (bool(groups) and not any(group.is_up for group in groups))]
    summary.append(f"{cpu_count} CPUs")
    if uses_gpu:
        gres_fields = ["gpu" * (site.gpu_option == "gres"), site.gpu_type, str(process_count)]
        options[site.gpu_option] = ":".join(filter(None, gres_fields))
        summary.append(f"{process_count} x {site.gpu_type or 'GPU'}")
    if topology.node_count > 1:
        summary.append(f"on each of {topology.node_count} nodes")
    if "time" in job.options:
        minutes = slurm.parse_minutes(job.options["time"]) or job.minutes
    elif minutes < job.minutes:
        summary.append(f"limited to {minutes} minutes")
    # SlurmTarget has resolved the partition and the cluster, including their values in job.options.
    options |= {**job.options, "partition": partition, "clusters": ""}
    return ResourceRequest(
        options={name: value for name, value in options.items() if value and value != "false"},
        warning_seconds=_compute_warning_seconds(site, job, minutes, location),
        summary=", ".join(summary),
    )


def _compute_warning_seconds(site: Site, job: JobSettings, minutes: int, location: str) -> int:
    """Return `site.warning_seconds`, at most half the usable time if `minutes` is below `job.minutes`."""
    if minutes >= job.minutes:
        return site.warning_seconds
    usable_seconds = minutes * 60 - EARLY_WARNING_SECONDS
    require(
        usable_seconds > 0,
        f"The time limit of {minutes} minute(s) in the {location} leaves no time before the warning that "
        "makes a job save. Choose another --partition.",
    )
    return min(site.warning_seconds, usable_seconds // 2)


def _has_requested_gpus(group: NodeGroup, site: Site) -> bool:
    return site.gpu_type in group.gpu_types if site.gpu_type else bool(group.gpu_types)


def _format_missing_gpu_error(settings: Settings, target: SlurmTarget, partition: str) -> str:
    available_gpus = {
        f"{gpu_type or 'untyped GPUs'} in {group.partition}"
        for group in target.node_groups
        for gpu_type in group.gpu_types
    }
    return (
        f"site={settings.site} requests {target.site.gpu_type or 'a GPU'}, but "
        f"{f'partition {partition}' if partition else 'this cluster'} has none (available: "
        f"{', '.join(sorted(available_gpus)) or 'no GPUs'}). Set gpu_type and gpu.partition in a site "
        "profile, or pass a partition without GPUs as --partition to run on CPUs."
    )
