"""Weights on disk: a directory with NAME.json and NAME.safetensors, or the safetensors file alone.

That file's metadata repeats NAME.json, which takes precedence in a directory. Reading a config needs no
torch.
"""

__lazy_modules__ = ["safetensors", "safetensors.torch", "torch"]

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from anchorcomp.config.schema import build_dataclass
from anchorcomp.config.variants import Variant
from anchorcomp.utils.errors import UserError, require
from anchorcomp.utils.io import read_json, write_json

VERSION = 3  # version 1 lacks the fields that have defaults; `migrate_weights` renames the tensors of 1 and 2
_METADATA_KEY = "anchorcomp"


@dataclass(frozen=True)
class WeightsFormat[Config]:
    name: str
    config_class: type[Config]  # a dataclass
    version: int
    advice: str  # for a directory that lacks the files

    def write(self, directory: Path, config: Any, weights: Mapping[str, torch.Tensor]) -> None:
        write_json(directory / f"{self.name}.json", asdict(config), version=self.version)
        self.write_file(directory / f"{self.name}.safetensors", config, weights)

    def write_file(self, path: Path, config: Any, weights: Mapping[str, torch.Tensor]) -> None:
        """Write the safetensors file `path`, which holds `config` too."""
        content = {"format": self.name, "version": self.version, **asdict(config)}
        contiguous = {name: tensor.contiguous() for name, tensor in weights.items()}
        save_file(contiguous, path, {_METADATA_KEY: json.dumps(content)})

    def read_config(self, path: Path) -> Config:
        """Read the config of `path`, a directory or a safetensors file."""
        if path.is_file():
            content = self._read_metadata(path)
        elif (path / f"{self.name}.safetensors").is_file() and not (path / f"{self.name}.json").exists():
            return self.read_config(path / f"{self.name}.safetensors")
        else:
            path = self._find_file(path, "json")
            content = read_json(path, version=self.version)
        try:
            return build_dataclass(self.config_class, content)
        except UserError as error:
            raise UserError(f"{path} is damaged: {error}") from error

    def read(self, path: Path) -> tuple[Config, dict[str, torch.Tensor]]:
        config = self.read_config(path)
        path = path if path.is_file() else self._find_file(path, "safetensors")
        try:
            return config, load_file(path)
        except SafetensorError as error:
            raise UserError(f"{path} is damaged ({error}). Restore it, or train again.") from error

    def _read_metadata(self, path: Path) -> dict[str, Any]:
        try:
            with safe_open(path, "numpy") as file:
                content = dict(json.loads((file.metadata() or {}).get(_METADATA_KEY, "{}")))
        except (SafetensorError, ValueError, TypeError) as error:
            raise UserError(
                f"{path} is damaged or is not a safetensors file ({error}). Copy it again."
            ) from error
        require(
            content.pop("format", None) == self.name,
            f"{path} holds no configuration of an anchorcomp {self.name}. If an earlier release wrote it, "
            f"put its {self.name}.json beside it and name it {self.name}.safetensors.",
        )
        version = content.pop("version", None)
        require(
            version in range(1, self.version + 1),
            f"{path} has format version {version}, and this release reads version {self.version}. "
            "Upgrade anchorcomp.",
        )
        return content

    def _find_file(self, directory: Path, suffix: str) -> Path:
        path = directory / f"{self.name}.{suffix}"
        require(path.is_file(), f"{directory} has no {path.name}. {self.advice}")
        return path


@dataclass(frozen=True, kw_only=True)
class AdapterConfig:
    """The content of adapter.json."""

    base: str  # the hub name or directory that it was trained on
    base_digest: str
    variant: Variant  # with `request` filled in
    width: int
    height: int
    photos: int
    steps: int
    keep: str  # how `step` was chosen: "best" in validation, or "last"
    step: int  # that these weights are from
    family: str = "sd1"
    condition: str = "horizon"  # the only one in version 1
    classes: list[str] = field(default_factory=list)  # that a layout may hold


_FORMAT = WeightsFormat("adapter", AdapterConfig, VERSION, "Train an adapter with `anchorcomp train`.")
write_adapter, read_adapter, read_adapter_config = _FORMAT.write, _FORMAT.read, _FORMAT.read_config
write_adapter_file = _FORMAT.write_file
