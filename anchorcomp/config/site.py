"""A site profile: how jobs are requested on one cluster."""

import re
from dataclasses import field
from pathlib import Path
from typing import Literal

from anchorcomp.config.parsing import FlatSettings, SettingsParser, unflatten_settings
from anchorcomp.config.schema import Count, PositiveCount, build_dataclass, define_section, prefix_errors
from anchorcomp.utils.errors import require, suggest_name
from anchorcomp.utils.io import RESOURCES

SITES = RESOURCES / "slurm" / "sites"
RESERVED_OPTIONS = ("array", "dependency", "error", "job-name", "nodes", "ntasks", "output", "signal")
MAX_SIGNAL_LEAD_SECONDS = 60  # Slurm may send the warning signal this much earlier than requested


@define_section()
class JobSettings:
    partition: str = ""
    """Empty: Slurm's default or, for GPU jobs, one that has the GPUs."""
    minutes: Count = 240
    """Time limit of a job."""
    cpus: PositiveCount = 4
    """CPUs per process."""
    memory_gb: Count = 16
    """Memory per process; 0 leaves it to the site."""
    options: dict[str, str] = field(default_factory=dict)
    """Value of the further sbatch option NAME, without its dashes."""


@define_section()
class Site:
    account: str = ""
    """Slurm account."""
    qos: str = ""
    """Slurm quality of service."""
    setup: list[str] = field(default_factory=list)
    """Shell lines that each job runs first."""
    gpu_type: str = "a100"
    """GPU type to request. Empty: any."""
    gpu_option: Literal["gres", "gpus-per-node", "none"] = "gres"
    """The sbatch option that requests GPUs."""
    array_limit: PositiveCount = 1000
    """Maximum number of tasks in one job array."""
    at_once: PositiveCount = 256
    """Maximum number of concurrent tasks of one array."""
    requeues: Count = 20
    """Restarts after a time limit or preemption before a job counts as failed."""
    warning_seconds: PositiveCount = 120
    """How long before its time limit a job is signalled to save."""
    offline: bool = True
    """Jobs do not use the network."""
    cpu: JobSettings = field(default_factory=JobSettings)
    gpu: JobSettings = field(default_factory=JobSettings)

    def __post_init__(self) -> None:
        header_values = {"account": self.account, "qos": self.qos, "gpu_type": self.gpu_type}
        for section, job in (("cpu", self.cpu), ("gpu", self.gpu)):
            require(
                job.minutes * 60 > self.warning_seconds + MAX_SIGNAL_LEAD_SECONDS,
                f"{section}.minutes={job.minutes} leaves no time before the warning. "
                "Raise it, or lower warning_seconds.",
            )
            header_values[f"{section}.partition"] = job.partition
            for name, value in job.options.items():
                require(
                    bool(re.fullmatch(r"[a-z][a-z-]*", name)),
                    f"{section}.options: write {name!r} as a long sbatch option without its leading dashes.",
                )
                require(
                    name not in RESERVED_OPTIONS, f"{section}.options.{name} is set by anchorcomp. Remove it."
                )
                header_values[f"{section}.options.{name}"] = value
        for key, value in header_values.items():
            require(value.isprintable(), f"{key}={value!r} must be one line.")


def load_site(name: str, overrides: FlatSettings | None = None) -> Site:
    """Return the profile `name`, a file or a name in slurm/sites, with `overrides` applied by dotted key."""
    built_in = {path.stem: path for path in SITES.glob("*.yaml")}
    path = built_in.get(name, Path(name))
    require(path.is_file(), f"site={name} is neither a file nor a profile. {suggest_name(name, built_in)}")
    values = SettingsParser(Site).read_file(path) | (overrides or {})
    with prefix_errors(f"site={name} with its site.KEY overrides: " if overrides else f"{path}: "):
        return build_dataclass(Site, unflatten_settings(values))
