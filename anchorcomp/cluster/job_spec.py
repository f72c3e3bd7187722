"""The work of one job or job array, stored in `orders/<job name>/`: its settings, tasks and inputs.

A spec is written before its job is submitted, and jobs are looked up by name. The experiment therefore
recognizes every job that Slurm accepted, even if the submitting command was killed.
"""

import os
import platform
import re
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from anchorcomp.cluster.slurm import JOB_NAME_TAG
from anchorcomp.config.schema import build_dataclass
from anchorcomp.config.settings import ModelId, Settings
from anchorcomp.stages.task import Step, Task
from anchorcomp.utils.io import read_json, write_json

FORMAT_VERSION = 1
SQUEUE_NAME_WIDTH = 8  # of the NAME column in squeue's default format
# Tried in order, until the models of an experiment differ within SQUEUE_NAME_WIDTH characters.
MODEL_ABBREVIATIONS: tuple[Callable[[ModelId], str], ...] = (
    lambda model: f"{model.category[:3]}-{model.variant[:4]}",
    lambda model: model.variant[:8],
    lambda model: f"{model.category[:2]}-{model.variant[:2]}{model.variant[2:][-3:]}",
    lambda model: f"{model.category[:5]}-{model.variant[:2]}",
)


@dataclass(frozen=True, kw_only=True)
class JobSpec:
    """The field names are the keys of `order.json`, which queued jobs read."""

    name: str  # also the Slurm job name
    step: str
    tasks: list[Task]  # by array index
    inputs: list[Task]
    frozen: dict[str, Any]  # the settings at submission
    local: bool  # if True, process `pid` on `host` runs the tasks and holds `lock_path` meanwhile
    host: str
    pid: int
    created: float

    @property
    def output_directory(self) -> Path:
        return Path(self.frozen["out"])

    @property
    def directory(self) -> Path:
        return self.output_directory / "orders" / self.name

    @property
    def path(self) -> Path:
        return self.directory / "order.json"

    @property
    def lock_path(self) -> Path:
        return self.directory / "order.lock"

    @property
    def script_path(self) -> Path:
        return self.directory / "job_submission.sh"

    @property
    def cluster_path(self) -> Path:
        """Exists only if the job was submitted to a cluster other than the local one."""
        return self.directory / "cluster.json"

    @cached_property
    def slurm_log_paths(self) -> dict[int, Path]:
        """The first node's log of each started job, by array index. submitit names it JOB[_INDEX]_NODE."""
        matches = (re.fullmatch(r"\d+(?:_(\d+))?_0_log\.out", path.name) for path in self.directory.iterdir())
        return {int(match[1] or 0): self.directory / match[0] for match in matches if match}

    def load_settings(self) -> Settings:
        return build_dataclass(Settings, self.frozen)

    def read_cluster(self) -> str:
        """Return the cluster that received the job, or "" for the local cluster."""
        with suppress(FileNotFoundError):
            return str(read_json(self.cluster_path, version=FORMAT_VERSION)["cluster"])
        return ""

    def write_files(self, cluster: str = "") -> None:
        if cluster:
            write_json(self.cluster_path, {"cluster": cluster}, version=FORMAT_VERSION)
        write_json(self.path, asdict(self), version=FORMAT_VERSION)

    def remove_files(self) -> None:
        """Delete the files written for a job that Slurm rejected, and their directory if it is then empty."""
        for path in (self.path, self.cluster_path, self.script_path):
            path.unlink(missing_ok=True)
        with suppress(OSError):
            self.directory.rmdir()


def create_job_spec(settings: Settings, step: Step, tasks: Sequence[Task], *, local: bool) -> JobSpec:
    return JobSpec(
        name=create_job_name(settings, step),
        step=step.name,
        tasks=list(tasks),
        inputs=list_inputs(step),
        frozen=settings.to_json(),
        local=local,
        host=platform.node(),
        pid=os.getpid(),
        created=time.time(),
    )


def create_job_name(settings: Settings, step: Step) -> str:
    """Return a unique name that starts with the model of `step`, or with its stage if it has no model."""
    resolved = settings.resolved_variants  # a sweep is one job array, named after its declared variant
    declared = (ModelId(model.category, resolved[model.variant].declared_name) for model in settings.models)
    label, models = step.stage, list(dict.fromkeys(declared))
    step_subject = step.name.partition(" ")[2]
    for index, model in enumerate(models):
        if step_subject == model.name:
            label = _abbreviate_models(models)[index]
    return f"{label}.{JOB_NAME_TAG}{step.stage}-{secrets.token_hex(4)}"


def _abbreviate_models(models: Sequence[ModelId]) -> list[str]:
    for abbreviate in MODEL_ABBREVIATIONS:
        labels = [_sanitize_label(abbreviate(model)) for model in models]
        if len(set(labels)) == len(models):
            return labels
    return [_sanitize_label(f"{index}-{model.variant}") for index, model in enumerate(models)]


def _sanitize_label(label: str) -> str:
    """Keep only characters that are valid in a directory name and in squeue's comma-separated --name."""
    return re.sub(r"^-|[^A-Za-z0-9_-]", "_", label)[:SQUEUE_NAME_WIDTH]


def list_inputs(step: Step) -> list[Task]:
    """Return the tasks that `step` depends on, without their arguments."""
    return [replace(task, args={}) for dependency in step.needs for task in dependency.tasks]


def read_job_spec(path: Path) -> JobSpec:
    content = read_json(path, version=FORMAT_VERSION)
    for key in ("tasks", "inputs"):
        content[key] = [Task(**task) for task in content[key]]
    return JobSpec(**content)


def read_job_specs(output_directory: Path) -> list[JobSpec]:
    """Return the specs of `output_directory`, oldest first, except those copied from another experiment."""
    specs = map(read_job_spec, (output_directory / "orders").glob(f"*{JOB_NAME_TAG}*/order.json"))
    return sorted(
        (spec for spec in specs if spec.output_directory == output_directory), key=lambda spec: spec.created
    )
