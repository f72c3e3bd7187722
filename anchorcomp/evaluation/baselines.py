"""The layout baselines ControlNet and GLIGEN: their settings and weights. Importing this loads no torch."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anchorcomp.conditions import get_condition
from anchorcomp.config.parsing import load_yaml
from anchorcomp.config.settings import SMALL, Settings
from anchorcomp.model.checkpoint import Checkpoint, compute_base_digest, fetch_base
from anchorcomp.utils.errors import UserError, require
from anchorcomp.utils.hub import Download
from anchorcomp.utils.io import compute_digest

CONTROLNET, GLIGEN = "controlnet", "gligen"
MAX_GLIGEN_BOXES = 30  # the limit of its diffusers pipeline
_WEIGHTS_FILE = "diffusion_pytorch_model.safetensors"
_REQUIRED_FILES = {
    CONTROLNET: ("config.json", _WEIGHTS_FILE),
    GLIGEN: (
        "model_index.json",
        f"unet/{_WEIGHTS_FILE}",
        f"vae/{_WEIGHTS_FILE}",
        "text_encoder/model.safetensors",
    ),
}
_EXTRA_PATTERNS = {CONTROLNET: (), GLIGEN: ("*/config.json", "scheduler/*", "tokenizer/*")}
_BASE_ADVICE = "Set generate.controlnet_base= to the base that it was trained on."
_MAX_LISTED_CLASSES = 20


@dataclass(frozen=True)
class BaselineModel:
    name: str  # its variant name in the results, and its key under `generate`
    source: str  # a hub name or a directory
    backbone: str  # a hub name or a directory; empty for the experiment's base
    base: str = ""  # the experiment's base, which a ControlNet without `backbone` must match

    @property
    def digest(self) -> str:
        """A digest of the hub name, or of the sizes and modification times of a directory's files."""
        files = _REQUIRED_FILES[self.name] if self._download.is_directory else ()
        stats = [(self.check_weights() / file).stat() for file in files]
        weights = [(stat.st_size, int(stat.st_mtime)) for stat in stats] or self.source
        return compute_digest(
            weights, self.name == CONTROLNET and self.backbone and compute_base_digest(self.backbone)
        )

    def check_weights(self) -> Path:
        """Return the weights' directory. Raise UserError if they are not on disk or are incompatible."""
        directory = self._find_directory()
        if self.name == CONTROLNET:
            self._check_text_dimension(directory)
        else:
            require(
                _read_config(directory / "unet").get("attention_type") == "gated",
                f"generate.gligen={self.source} is not a GLIGEN pipeline for text and boxes: its UNet has no "
                "gated attention.",
            )
        return directory

    def fetch_weights(self) -> None:
        """Download the weights and the backbone if they are missing, then check them."""
        if self.name == CONTROLNET and self.backbone:
            fetch_base(self.backbone)
        self._download.fetch(self._find_directory)
        self.check_weights()

    def _find_directory(self) -> Path:
        return self._download.find_directory(*_REQUIRED_FILES[self.name])

    def _check_text_dimension(self, directory: Path) -> None:
        base = self.backbone or self.base
        try:
            checkpoint = Checkpoint.find(base)
        except UserError:
            if self.backbone:
                raise
            return  # submission downloads the experiment's base, and then repeats this check
        require(
            checkpoint.family.has_cross_attention,
            f"generate.controlnet={self.source} needs a UNet, and {base} is {checkpoint.family.title}. "
            f"{_BASE_ADVICE}",
        )
        actual, expected = (
            _read_config(path).get("cross_attention_dim")
            for path in (directory, checkpoint.directory / "unet")
        )
        require(
            actual == expected,
            f"generate.controlnet={self.source} is incompatible with {base}: cross_attention_dim is "
            f"{actual}, expected {expected}. {_BASE_ADVICE}",
        )

    @property
    def _download(self) -> Download:
        patterns = (*_REQUIRED_FILES[self.name], *_EXTRA_PATTERNS[self.name])
        advice = "Only safetensors files in the diffusers format are supported."
        return Download(f"generate.{self.name}", self.source, patterns, advice)


def list_baselines(settings: Settings) -> dict[str, BaselineModel]:
    """Return the baselines whose weights `settings.generate` names, by name."""
    generate = settings.generate
    backbone = "" if generate.controlnet_base == settings.base else generate.controlnet_base
    candidates = (
        BaselineModel(CONTROLNET, generate.controlnet, backbone, settings.base_source),
        BaselineModel(GLIGEN, generate.gligen, generate.gligen),
    )
    baselines = {baseline.name: baseline for baseline in candidates if baseline.source}
    for name, baseline in baselines.items():
        setting = f"generate.{name}={baseline.source}"
        require(
            get_condition(settings.condition).uses_layout,
            f"{setting} takes layouts, which condition={settings.condition} does not have. "
            f"Change the condition, or set generate.{name}= to empty.",
        )
        require(
            name not in settings.variants, f"{setting} conflicts with variants.{name}. Rename the variant."
        )
    if CONTROLNET in baselines and not backbone and settings.base == SMALL:
        require(
            Path(settings.base_source).is_dir(),
            f"generate.controlnet={generate.controlnet} is incompatible with base={SMALL}, which is not "
            f"trained yet. {_BASE_ADVICE}",
        )
    return baselines


def read_palette(source: str) -> dict[str, str]:
    """Return ControlNet's colour by lower-case class name from the YAML file `source`. Colours may repeat."""
    path, example = Path(source).expanduser(), 'a line like `sky: "#06e6e6"` for each class'
    require(
        path.is_file(),
        "generate.controlnet needs the colours that it was trained with, and generate.controlnet_palette="
        f"{source} is not a file. Write one with {example}.",
    )
    content = load_yaml(path)
    require(isinstance(content, dict) and bool(content), f"{path} must be YAML with {example}.")
    for name, colour in content.items():
        require(
            bool(re.fullmatch(r"#[0-9a-fA-F]{6}", str(colour))),
            f"{path}: {name} has no colour in quotes. Write {example}.",
        )
    return {name.strip().lower(): colour for name, colour in content.items()}


def check_palette(palette: dict[str, str], classes: Sequence[str]) -> None:
    """Raise UserError unless `palette` has a colour for each of `classes`."""
    missing = [name for name in classes if name.lower() not in palette]
    require(
        not missing,
        f"generate.controlnet_palette has no colour for {len(missing)} of the {len(classes)} classes: "
        f'{", ".join(missing[:_MAX_LISTED_CLASSES])}. Add them; "#000000" leaves a class unlabelled.',
    )


def _read_config(directory: Path) -> dict[str, Any]:
    path = directory / "config.json"
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise UserError(f"Cannot read {path} ({error}). Download or save it again.") from error
