"""The resolved request of one image, and the record of it that a PNG file stores.

A record is JSON in the text chunk `anchorcomp`. Version 2 adds `kind` to version 1, and stores every local
path relative to the image or to the working directory. Version 3 adds `tilt`, and the optional
keys `scheduler`, `image`, `image_strength`, `loras` and `precision`.
"""

import base64
import hashlib
import io
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from anchorcomp.composition.types import MAX_TILT, OUTLINE_POINTS, Anchor, Box, Composition, Layout
from anchorcomp.config.schema import build_dataclass
from anchorcomp.config.settings import SMALL
from anchorcomp.config.variants import SamplerSettings
from anchorcomp.data.images import PNG_METADATA_KEY
from anchorcomp.model.loras import Lora
from anchorcomp.utils.errors import require
from anchorcomp.utils.hub import to_shareable_path
from anchorcomp.utils.io import atomic_write

VERSION = 3
MAX_SIDE = 4096  # pixels
_RANGES = {
    "seed": (0, 2**63 - 1),
    "width": (16, MAX_SIDE),
    "height": (16, MAX_SIDE),
    "tilt": (-MAX_TILT, MAX_TILT),
    "steps": (1, 500),
    "guidance": (1, 50),
    "anchor_guidance": (0, 50),
    "anchor_strength": (0, 10),
    "lora_strength": (0, 10),
    "image_strength": (0, 1),
}


class RecordKind(StrEnum):
    IMAGE = "image"  # the keys of `ImageMetadata.to_record`
    SHEET = "sheet"  # `pictures` lists IMAGE records, and `labels` their captions
    OTHER = "other"  # cannot be generated again: a baseline's image, a refiner test case, an inpainted image


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    """Everything that one image depends on, besides the base and the adapter."""

    prompt: str
    seed: int
    composition: Composition  # of the final image, which may be a crop of the rendered frame
    sampler: SamplerSettings
    width: int
    height: int
    has_margin: bool = False  # the frame is rendered taller, for an exact crop
    crop_top: float | None = None  # the frame's row at which the crop starts; None centres the crop
    anchor_strength: float = 1.0
    lora_strength: float = 1.0
    scheduler: Mapping[str, Any] | None = None  # a diffusers config, which replaces `sampler.solver`
    image: str | None = None  # the initial image's path
    image_strength: float = 1.0  # the fraction of the steps that run


@dataclass(frozen=True, kw_only=True)
class ImageMetadata:
    """How one image was generated. Weights are named by a local path or a hub name."""

    request: GenerationRequest
    base: str
    base_digest: str | None = None
    adapter: str | None = None
    refiner: str | None = None
    loras: Sequence[Lora] = ()  # merged into the base
    precision: str = "auto"
    is_reproducible: bool = True  # false if the image had inputs that a record cannot hold
    baselines: Mapping[str, str] = field(default_factory=dict)  # the weights of another method, by its name
    annotations: Mapping[str, Any] = field(default_factory=dict)  # JSON values that generation does not use

    def to_record(self, *start_directories: Path) -> dict[str, Any]:
        """Return the record for `write_image`.

        Each absolute path is converted by `to_shareable_path` with `start_directories`.
        """
        request, outline = self.request, self.request.composition.outline
        sources = {"base": self.base, "adapter": self.adapter, "refiner": self.refiner, **self.baselines}
        optional = {
            "scheduler": request.scheduler,
            "image": request.image and to_shareable_path(request.image, start_directories),
            "image_strength": request.image_strength if request.image else None,
            "loras": [[to_shareable_path(path, start_directories), scale] for path, scale in self.loras]
            or None,
            "precision": None if self.precision == "auto" else self.precision,
        }
        return {
            "kind": RecordKind.IMAGE if self.is_reproducible and not self.baselines else RecordKind.OTHER,
            "prompt": request.prompt,
            "seed": request.seed,
            **serialize_composition(request.composition),
            "outline": None if outline is None else outline.tolist(),
            "tilt": request.composition.tilt,
            "width": request.width,
            "height": request.height,
            "margin": request.has_margin,
            "top": request.crop_top,
            "sampler": asdict(request.sampler),
            "anchor_strength": request.anchor_strength,
            "lora_strength": request.lora_strength,
            **{
                key: source and to_shareable_path(source, start_directories)
                for key, source in sources.items()
            },
            "base_digest": self.base_digest,
            **{key: value for key, value in optional.items() if value is not None},
            **self.annotations,
        }

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """Parse a record of kind IMAGE, without its annotations. Paths stay as they are stored."""
        for key in ("prompt", "base", "adapter", "refiner"):
            is_absent = key in ("adapter", "refiner") and record[key] is None
            require(is_absent or isinstance(record[key], str), f"{key} is not a string")
        for key in ("seed", "width", "height"):
            require(isinstance(record[key], int), f"{key} is not an integer")
        numbers = {
            key: record[key] for key in ("seed", "width", "height", "anchor_strength", "lora_strength")
        }
        numbers["image_strength"] = record.get("image_strength", 1.0)
        check_ranges(**numbers)
        request = GenerationRequest(
            prompt=record["prompt"],
            composition=_parse_composition(record),
            sampler=build_dataclass(SamplerSettings, record["sampler"]),
            has_margin=bool(record["margin"]),
            crop_top=None if record["top"] is None else float(record["top"]),
            scheduler=dict(record["scheduler"]) if "scheduler" in record else None,
            image=str(record["image"]) if "image" in record else None,
            **numbers,
        )
        weight_keys = ("base", "base_digest", "adapter", "refiner")
        return cls(
            request=request,
            loras=[Lora(str(path), float(scale)) for path, scale in record.get("loras", ())],
            precision=str(record.get("precision", "auto")),
            **{key: record[key] for key in weight_keys},
        )


def check_ranges(**values: float | None) -> None:
    """Raise UserError if one of a request's `values`, unless it is None, is outside its range."""
    for name, value in values.items():
        low, high = _RANGES[name]
        require(value is None or low <= value <= high, f"{name}={value} must be from {low} to {high}.")


def write_image(path: Path, rgb: np.ndarray, record: Mapping[str, Any]) -> None:
    """Write uint8 `rgb` to the PNG file `path`. `record` holds JSON values and dataclasses."""
    chunks = PngInfo()
    content = {"version": VERSION, "kind": RecordKind.OTHER, **record}
    chunks.add_text(PNG_METADATA_KEY, json.dumps(content, default=asdict))
    with atomic_write(path) as temporary_path:
        Image.fromarray(rgb).save(temporary_path, "PNG", pnginfo=chunks)


def read_metadata(path: Path) -> dict[str, Any]:
    """Return the record of the PNG file `path`, migrated to `VERSION`. Raise UserError for a newer one.

    The result is empty if the file is missing, is damaged or has no record.
    """
    try:
        with Image.open(path, formats=["PNG"]) as image:
            record = json.loads(image.info.get(PNG_METADATA_KEY, "{}"))
            image.verify()
    except (OSError, SyntaxError, ValueError):  # Pillow raises SyntaxError for a wrong checksum
        return {}
    if not isinstance(record, dict) or "version" not in record:
        return {}
    require(
        record["version"] in range(1, VERSION + 1),
        f"{path} has a record of version {record['version']!r:.20}, and this release reads versions up to "
        f"{VERSION}. Upgrade anchorcomp.",
    )
    try:
        return _migrate_record(record, path) if record["version"] == 1 else record | {"version": VERSION}
    except TypeError:
        return {}


def serialize_composition(composition: Composition) -> dict[str, Any]:
    """Return the parts of `composition` that are not None. A layout's region map is a PNG in base64."""
    parts: dict[str, Any] = {"anchor": composition.anchor, "subject": composition.subject}
    if composition.layout:
        content = io.BytesIO()
        Image.fromarray(composition.layout.regions).save(content, "PNG")
        regions = base64.b64encode(content.getvalue()).decode()
        parts["layout"] = {"classes": composition.layout.classes, "regions": regions}
    return {name: part for name, part in parts.items() if part}


def compute_pixel_digest(rgb: np.ndarray) -> str:
    return hashlib.sha256(rgb.tobytes()).hexdigest()[:16]


def _parse_composition(record: Mapping[str, Any]) -> Composition:
    anchor, subject, layout, outline = map(record.get, ("anchor", "subject", "layout", "outline"))
    tilt = float(record.get("tilt", 0))
    check_ranges(tilt=tilt)
    return Composition(
        build_dataclass(Anchor, anchor) if anchor else None,
        build_dataclass(Box, subject) if subject else None,
        _parse_layout(layout) if layout else None,
        np.array(outline, np.float32).reshape(OUTLINE_POINTS) if outline else None,
        tilt,
    )


def _parse_layout(serialized: Mapping[str, Any]) -> Layout:
    with Image.open(io.BytesIO(base64.b64decode(serialized["regions"])), formats=["PNG"]) as image:
        require(max(image.size) <= MAX_SIDE, f"the layout is {image.width}x{image.height}")
        regions = np.array(image.convert("L"))
    require(regions.max() <= len(serialized["classes"]), "the layout has more regions than classes")
    return Layout(regions, tuple(serialized["classes"]))


def _migrate_record(record: dict[str, Any], path: Path) -> dict[str, Any]:
    """Convert the version 1 `record` of the file `path`. Only its keys tell which command wrote it."""
    record = record | {"version": VERSION}
    if "pictures" in record:
        images = [_migrate_record(entry, path) for entry in record["pictures"]]
        return record | {"kind": RecordKind.SHEET, "pictures": images}
    if "adapter" not in record:
        return record | {"kind": RecordKind.OTHER}
    if "digest" in record:  # the `generate` stage named weights relative to the experiment's directory
        directory = path.resolve().parent
        experiment = next((parent.parent for parent in directory.parents if parent.name == "pictures"), None)
        prefix = os.path.relpath(experiment, directory) if experiment else "."
        record["adapter"] = record["adapter"] and f"{prefix}/{record['adapter']}"
        if record.get("base") == SMALL:
            record["base"] = f"{prefix}/base"
    defaults = {"margin": False, "top": None, "anchor_strength": 1.0, "lora_strength": 1.0}
    return defaults | {"refiner": None, "base_digest": None} | record | {"kind": RecordKind.IMAGE}
