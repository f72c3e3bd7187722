"""Copies a finished adapter with the weights of any validated step, or with another sampler."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

from anchorcomp.config.variants import SamplerSettings
from anchorcomp.steering.serialization import read_adapter_config
from anchorcomp.training.runs import RECORD_FILE, VERSION, find_run_directory, read_record
from anchorcomp.utils.errors import require
from anchorcomp.utils.fingerprint import is_well_formed
from anchorcomp.utils.hub import resolve_portable_path, to_portable_path
from anchorcomp.utils.io import atomic_write, write_json

EXPORTED_FILES = ("adapter.json", "adapter.safetensors", "validation.csv", RECORD_FILE)


def list_step_weights(adapter_directory: Path) -> dict[int, Path]:
    """Return the weights file of each validated step of an experiment's adapter."""
    paths = find_run_directory(adapter_directory).glob("validation/[0-9]*[0-9]/weights.safetensors")
    weights = {int(path.parent.name): path for path in paths}
    weights[read_adapter_config(adapter_directory).step] = adapter_directory / "adapter.safetensors"
    return dict(sorted(weights.items()))


def export_adapter(
    source: Path, destination: Path, *, step: int | None = None, sampler: SamplerSettings | None = None
) -> None:
    """Write the experiment's adapter `source` to `destination`. None keeps its step or its sampler."""
    config, weights = read_adapter_config(source), list_step_weights(source)
    step = config.step if step is None else step
    require(
        step in weights,
        f"{source.name} has no weights for step {step}. The validated steps with weights are "
        f"{', '.join(map(str, weights))}.",
    )
    require(is_well_formed(weights[step]), f"{weights[step]} is damaged. Restore it, or choose another step.")
    content = json.loads((source / "adapter.json").read_bytes())
    content["base"] = to_portable_path(resolve_portable_path(config.base, source), destination)
    if step != config.step:
        content |= {"keep": "manual", "step": step}
    if sampler:
        content["variant"]["sampler"] = asdict(sampler)
    with atomic_write(destination) as directory:
        write_json(directory / "adapter.json", content, version=content["version"])
        shutil.copyfile(weights[step], directory / "adapter.safetensors")
        shutil.copyfile(source / "validation.csv", directory / "validation.csv")
        write_json(
            directory / RECORD_FILE, {"settings": read_record(source).get("settings")}, version=VERSION
        )
