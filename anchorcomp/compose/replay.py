"""Reads what `draw --again` needs from a PNG file, and compares the new image with it."""

__lazy_modules__ = ["anchorcomp.compose.loading", "anchorcomp.steering.pretrained"]

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from anchorcomp.compose.loading import load_adapter
from anchorcomp.compose.resolution import find_base, find_refiner, normalize_base
from anchorcomp.composition.types import Composition
from anchorcomp.data.images import read_image
from anchorcomp.model.checkpoint import compute_base_digest, fetch_base
from anchorcomp.model.loras import Lora, parse_lora
from anchorcomp.sampling.metadata import GenerationRequest, ImageMetadata, RecordKind, read_metadata
from anchorcomp.steering.pretrained import PretrainedAdapter
from anchorcomp.utils.errors import UserError, require
from anchorcomp.utils.hub import is_local_path, resolve_portable_path


@dataclass(frozen=True, eq=False)
class RecordedImage:
    """A generated image or a contact sheet, read without importing torch."""

    path: Path
    pixels: np.ndarray  # read early, because the new image may replace the file
    metadata: ImageMetadata  # of the first image; all images of a sheet have the same weights
    requests: list[GenerationRequest]
    labels: list[str]  # of a contact sheet's images; empty for a single image

    @classmethod
    def read(cls, path: Path) -> Self:
        require(path.is_file(), f"{path} is not a file. Name a PNG that anchorcomp wrote.")
        record = read_metadata(path)
        require(
            bool(record),
            f"{path} holds no record of its origin. Editors and websites remove it: use the original PNG.",
        )
        require(
            record.get("kind") in (RecordKind.IMAGE, RecordKind.SHEET),
            f"{path} cannot be generated again: it is a refiner's test image, comes from another method, or "
            "had pipeline inputs that a record cannot hold, such as a mask, a ControlNet or a LoRA. "
            "Give --again an image from `draw`, the studio, a plain text-to-image pipeline or an experiment.",
        )
        try:
            is_sheet = record["kind"] == RecordKind.SHEET
            records, labels = (record["pictures"], record["labels"]) if is_sheet else ([record], [])
            require(not is_sheet or len(labels) == len(records), "its labels do not match its images")
            entries = [ImageMetadata.from_record(entry) for entry in records]
            return cls(path, read_image(path), entries[0], [entry.request for entry in entries], labels)
        except (LookupError, TypeError, ValueError, OSError, UserError) as error:
            raise UserError(f"The record in {path} is damaged ({error}).") from error

    def check_upscaling(self, refiner: Path | None, *, upscale: bool) -> None:
        """Raise UserError unless the options --refiner and --upscale apply to this image."""
        require(
            not (upscale and self.labels),
            f"{self.path} is a contact sheet. Give --upscale 2 one of its images.",
        )
        require(
            not (upscale and self.metadata.refiner),
            f"{self.path} is already upscaled, and cannot be upscaled again. Omit --upscale 2.",
        )
        require(
            bool(upscale or self.metadata.refiner or not refiner),
            f"{self.path} was generated without a refiner, so --refiner needs --upscale 2.",
        )

    def replace_initial_image(self, path: Path | None) -> Self:
        """Return this image with its initial image at `path`, which defaults to the recorded one."""
        recorded = self.metadata.request.image
        require(bool(recorded or not path), f"{self.path} had no initial image. Omit --image.")
        source = str(path.resolve()) if path else recorded and self._find_required(recorded, "--image", "it")
        return replace(self, requests=[replace(request, image=source) for request in self.requests])

    def find_adapter(self) -> str | None:
        return self.metadata.adapter and self._find_required(
            self.metadata.adapter, "--adapter", "the adapter"
        )

    def find_loras(self) -> list[Lora]:
        return [
            parse_lora(f"{self._find_required(path, '--lora', 'each LoRA')}:{scale}")
            for path, scale in self.metadata.loras
        ]

    def load_weights(
        self, adapter_source: str | Path | None, base: str | None, *, is_recorded_adapter: bool
    ) -> "tuple[PretrainedAdapter, str]":
        """Return the adapter, which is empty if its source is None, and `base` or else the recorded base."""
        adapter = load_adapter(adapter_source) if adapter_source else None
        base = normalize_base(base or self._find_base(adapter, is_recorded_adapter=is_recorded_adapter))
        fetch_base(base)
        return adapter or PretrainedAdapter.create_empty(base), base

    def find_refiner(self, directory: Path | None, adapter_directory: Path) -> Path:
        """Return `directory`, or else the recorded refiner, or else the one beside the adapter."""
        recorded = self._find_source(self.metadata.refiner)
        return find_refiner(directory or (Path(recorded) if recorded else None), adapter_directory)

    def list_requests(self, adapter: "PretrainedAdapter") -> list[GenerationRequest]:
        """Return the requests for `adapter`. `generate` records a composition even if a model takes none."""
        if not adapter.parts:
            return [replace(request, composition=Composition()) for request in self.requests]
        for request in self.requests:
            adapter.check_composition(request.composition)
        return self.requests

    def describe_differences(self, image: np.ndarray, base_digest: str) -> list[str]:
        """Return lines that compare this image with `image`, which a base with `base_digest` generated."""
        lines = []
        if self.metadata.base_digest not in (None, base_digest):
            lines.append(
                f"{self.path} was generated on another base, {self.metadata.base}. --base selects it."
            )
        if self.pixels.shape == image.shape:
            difference = np.abs(self.pixels.astype(int) - image).max()
            lines.append(
                f"It differs from {self.path} by up to {difference} of 255 levels. Another device or batch "
                "changes a few levels; another adapter, base or sheet caption, or an edit, changes many."
                if difference
                else f"It is identical to {self.path}."
            )
        return lines

    def _find_required(self, recorded: str, option: str, description: str) -> str:
        source = self._find_source(recorded)
        if source is None:
            raise UserError(
                f"{self.path} was generated with {recorded}, which exists neither from the image's "
                f"directory nor from the working directory. Name {description} with {option}."
            )
        return source

    def _find_source(self, recorded: str | None) -> str | None:
        """Return a hub name, or the path if it exists from the image's or else the working directory."""
        if recorded is None or not is_local_path(recorded):
            return recorded
        paths = (resolve_portable_path(recorded, start) for start in (self.path.resolve().parent, Path.cwd()))
        return next((path for path in paths if Path(path).exists()), None)

    def _find_base(self, adapter: "PretrainedAdapter | None", *, is_recorded_adapter: bool) -> str:
        """Return the adapter's base or the image's, whichever has the expected digest."""
        candidates = [self._find_source(self.metadata.base)]
        expected_digest = self.metadata.base_digest if is_recorded_adapter else None
        if adapter:
            config = adapter.config
            expected_digest = expected_digest or config.base_digest
            with suppress(UserError):
                candidates.insert(0, find_base(adapter.directory, config.base, config.base_digest))
        for source in filter(None, candidates):
            with suppress(UserError):
                if expected_digest in (None, compute_base_digest(source)):
                    return source
        origin = (
            f"{adapter.source} was trained on the base {adapter.config.base}"
            if adapter and not is_recorded_adapter
            else f"{self.path} was generated on the base {self.metadata.base}"
        )
        raise UserError(f"{origin}, which does not exist or holds other weights. Name the base with --base.")
