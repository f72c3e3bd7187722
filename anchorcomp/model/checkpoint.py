"""Finds a base on disk and reads its configuration, without importing torch."""

__lazy_modules__ = ["safetensors"]

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError, safe_open

from anchorcomp.model.families import ModelFamily, find_family, list_families
from anchorcomp.model.families.base import Config
from anchorcomp.utils.errors import UserError, require
from anchorcomp.utils.hub import Download
from anchorcomp.utils.io import compute_digest

# Loads a Stable Diffusion 1.x pipeline without the components that are not downloaded.
NO_SAFETY_CHECKER = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}

_INDEX_FILE = "model_index.json"
_NETWORKS = ("unet", "transformer", "vae", "text_encoder", "text_encoder_2")
_COMPONENTS = (*_NETWORKS, "scheduler", "tokenizer", "tokenizer_2")
_CONFIG_FILES = [_INDEX_FILE, "scheduler/*", "tokenizer*/*", "*/config.json"]
_WEIGHT_VARIANTS = (None, "bf16", "fp16")  # in order of preference
_ADVICE = "Give base= a diffusers directory, a safetensors file or a hub name, or use preset=mini."


@dataclass(frozen=True)
class Checkpoint:
    """A diffusers pipeline `directory`. `source` is what the user gave as the base.

    If `source` is a single-file checkpoint, its weights replace those in `directory`.
    """

    source: str
    directory: Path
    configs: Mapping[str, Config] = field(default_factory=dict, compare=False)  # replace files, by name

    @classmethod
    def from_pipeline(cls, pipeline: Any) -> Self:
        """Describe a loaded `pipeline`. `source` is empty if it has none that this package can load."""
        family_class = find_family(type(pipeline).__name__, "The pipeline")
        configs = {
            _INDEX_FILE: {**pipeline.config, "_class_name": family_class.pipeline_classes[0]},
            "scheduler/scheduler_config.json": pipeline.scheduler.config,
            **{
                f"{name}/config.json": getattr(pipeline, name).config
                for name in ("vae", family_class.denoiser_name)
            },
        }
        source = str(pipeline.name_or_path or "")
        source = str(Path(source).resolve()) if source and Path(source).exists() else source
        try:
            check_local_base(source)
        except UserError:  # its files have moved, or are in a format such as .bin
            source = ""
        return cls(source, Path(source), configs)

    @classmethod
    def find(cls, source: str) -> Self:
        """Return the complete, supported checkpoint of `source`. A hub name must be downloaded already."""
        checkpoint = cls(source, _create_download(source).find_directory(_INDEX_FILE))
        checkpoint.check_configs()
        checkpoint.find_variant(checkpoint.networks)
        return checkpoint

    def check_configs(self) -> None:
        """Raise UserError if the family is unsupported or this package would misread the base."""
        denoiser_config = self.read_config(f"{self.family.denoiser_name}/config.json")
        self.family.check_configs(denoiser_config, f"base={self.source}")

    def is_in_single_file(self, name: str) -> bool:
        """Return whether the network `name` loads from `source`. Transformers' files hold nothing else."""
        is_included = self.family.has_cross_attention or name == self.family.denoiser_name
        return is_included and Path(self.source).is_file()

    @cached_property
    def index(self) -> dict[str, Any]:
        return self.read_config(_INDEX_FILE)

    @property
    def pipeline_class(self) -> str:
        return str(self.index.get("_class_name"))

    @cached_property
    def components(self) -> dict[str, list[str | None]]:
        """The library and class of each component that the index lists."""
        return {name: entry for name, entry in self.index.items() if isinstance(entry, list)}

    @property
    def networks(self) -> list[str]:
        """The components whose weights load from `directory`."""
        return [name for name in _NETWORKS if name in self.components and not self.is_in_single_file(name)]

    @cached_property
    def family(self) -> ModelFamily:
        family_class = find_family(self.pipeline_class, f"base={self.source}")
        require(
            self.pipeline_class == family_class.pipeline_classes[0],
            f"base={self.source} is a {self.pipeline_class}. Use a {family_class.pipeline_classes[0]}.",
        )
        for name in self.components.keys() & _COMPONENTS:
            library = self.components[name][0]
            require(
                library in ("diffusers", "transformers"),
                f"base={self.source} needs code from {library} for its {name}. Use a base of stock classes.",
            )
        return family_class(self.index, self.read_config("scheduler/scheduler_config.json"))

    @cached_property
    def downscale(self) -> int:
        return self.family.get_downscale(self.read_config("vae/config.json"))

    def check_size(self, description: str, width: int, height: int) -> None:
        """Raise UserError, starting with `description`, unless the sides are whole latent cells."""
        require(
            width % self.downscale == 0 and height % self.downscale == 0,
            f"{description} is {width}x{height}, and this base needs multiples of {self.downscale}.",
        )

    def find_variant(self, names: Iterable[str]) -> str | None:
        """Return the `variant=` with which diffusers finds the safetensors of the components `names`."""
        variants = []
        for name in set(names) & set(self.networks):
            complete = [variant for variant in _WEIGHT_VARIANTS if self.has_weights(name, variant)]
            require(
                bool(complete),
                f"base={self.source} has no safetensors weights in {name}/, or lacks a shard of them. For a "
                "hub name, run `anchorcomp prefetch`; for a directory, save it again with save_pretrained.",
            )
            variants.append(complete[0])
        return next(filter(None, variants), None)

    def read_config(self, name: str) -> dict[str, Any]:
        if name in self.configs:
            return dict(self.configs[name])
        try:
            return dict(json.loads((self.directory / name).read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise UserError(f"base={self.source} has no valid {name} ({error}). {_ADVICE}") from error

    def has_weights(self, name: str, variant: str | None) -> bool:
        directory, infix = self.directory / name, f".{variant}" if variant else ""
        for index_path in directory.glob(f"*model.safetensors.index{infix}.json"):
            shards = self.read_config(f"{name}/{index_path.name}")["weight_map"].values()
            return all((directory / shard).is_file() for shard in set(shards))
        return any(directory.glob(f"*model{infix}.safetensors"))


def check_base(source: str) -> Path:
    """Return the directory of `source`, which must be a complete and supported base on this machine."""
    return Checkpoint.find(source).directory


def check_local_base(source: str) -> None:
    """Raise UserError if `source` is a missing or invalid file or directory. It opens no connection."""
    if _create_download(source).is_directory:
        check_base(source)


def fetch_base(source: str) -> Path:
    """Return the directory of `source`, after downloading whatever a hub name still lacks.

    An unsupported base is refused before any weights are downloaded.
    """
    try:
        return check_base(source)
    except UserError:
        if _create_download(source).is_directory:
            raise
    checkpoint = Checkpoint(source, _create_download(source).download_snapshot())
    checkpoint.check_configs()
    missing = checkpoint.networks
    for variant in _WEIGHT_VARIANTS:
        infix = f".{variant}" if variant else ""
        suffixes = (f"{infix}.safetensors", f"{infix}-*.safetensors", f".safetensors.index{infix}.json")
        if patterns := [f"{name}/*model{suffix}" for name in missing for suffix in suffixes]:
            _create_download(source, patterns).download_snapshot()
        missing = [name for name in missing if not checkpoint.has_weights(name, variant)]
    return check_base(source)


def compute_base_digest(source: str) -> str:
    """Return a digest of a hub name, or of local content. Large files are sampled, for speed."""
    if Path(source).is_file():
        return compute_digest(_hash_samples(Path(source)))
    if not _create_download(source).is_directory:
        return compute_digest(source)
    directory = check_base(source)
    paths = sorted(path for name in _COMPONENTS for path in (directory / name).glob("[!.]*.*"))
    return compute_digest([(path.relative_to(directory).as_posix(), _hash_samples(path)) for path in paths])


def _hash_samples(path: Path, sample_count: int = 64, sample_length: int = 4096) -> str:
    size = path.stat().st_size
    sha = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for offset in range(0, size, max(size // sample_count, sample_length)):
            file.seek(offset)
            sha.update(file.read(sample_length))
    return sha.hexdigest()


def _create_download(source: str, patterns: Iterable[str] = _CONFIG_FILES) -> Download:
    pipeline = _identify_pipeline(Path(source)) if Path(source).is_file() else source
    return Download("base", pipeline, list(patterns), _ADVICE)


def _identify_pipeline(path: Path) -> str:
    """Return the directory of the single-file checkpoint `path` if that is a pipeline, else a hub name."""
    try:
        with safe_open(path, "numpy") as file:
            names = file.keys()
            shapes = {
                name.removeprefix("model.diffusion_model."): file.get_slice(name).get_shape()
                for name in names
            }
    except SafetensorError as error:
        raise UserError(f"base={path} is not a complete safetensors file ({error}). {_ADVICE}") from error
    if path.with_name(_INDEX_FILE).is_file():
        return str(path.parent)
    for family in list_families().values():
        if hub_name := family.identify_single_file(shapes):
            return hub_name
    raise UserError(
        f"base={path} is not a plain text-to-image checkpoint of a supported family. Put it in the diffusers "
        f"directory that describes it, beside {_INDEX_FILE}, or convert it with save_pretrained."
    )
