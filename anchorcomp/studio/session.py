"""The studio's state: one loaded `Artist`, the reference photos, and the generated images."""

import secrets
import tempfile
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from anchorcomp.compose.artist import Artist
from anchorcomp.compose.measurement import convert_to_rgb
from anchorcomp.compose.orders import MAX_IMAGE_COUNT, GenerationResult, Order, compute_image_size
from anchorcomp.compose.parsing import parse_aspect
from anchorcomp.compose.reference import Reference
from anchorcomp.compose.replay import RecordedImage
from anchorcomp.composition.types import LAYOUT_SIZE, MAX_TILT, OUTLINE_POINTS, Layout
from anchorcomp.data.annotations.legend import assign_class_colours
from anchorcomp.data.annotations.painted import parse_painted_layout
from anchorcomp.data.images import UnreadableImageError
from anchorcomp.sampling.metadata import GenerationRequest, write_image
from anchorcomp.studio.evaluator import RegionEvaluator, RegionMeasurement
from anchorcomp.studio.messages import (
    MAX_PROMPT_LENGTH,
    GenerationForm,
    StudioImage,
    serialize_batch,
    serialize_classes,
    serialize_controls,
    serialize_reference,
)
from anchorcomp.utils.errors import Interrupted, UserError, require

_ASPECT_RATIOS = ("3:1", "16:9", "3:2", "4:3", "1:1", "4:5", "2:3")
_MAX_PHOTO_COUNT = 16
_MAX_CANCELLATION_COUNT = 256
_PROGRESS_INTERVAL_SECONDS = 0.15


class StudioSession:
    def __init__(self, artist: Artist, directory: Path, evaluator: RegionEvaluator | None = None) -> None:
        """Keep every file under `directory`, which only this account may be able to read."""
        self.artist, self.config = artist, artist.adapter.config
        self.directory, self.image_directory = directory, directory / "images"
        self.image_directory.mkdir(mode=0o700)
        self.batches: list[dict[str, Any]] = []
        self._evaluator = evaluator
        self._requests: dict[str, tuple[GenerationRequest, str | None]] = {}  # file name -> request, photo
        self._photos: dict[str, np.ndarray] = {}
        self._cancelled_ids: deque[str] = deque(maxlen=_MAX_CANCELLATION_COUNT)
        self._executor = ThreadPoolExecutor(1)
        self._is_closed = False

    def describe_adapter(self) -> dict[str, Any]:
        """Return what the page needs to build its controls."""
        adapter, sampler = self.artist.adapter, self.config.variant.sampler
        aspects = {"As trained": self.config.width / self.config.height}
        aspects |= {name: parse_aspect(name) for name in _ASPECT_RATIOS}
        uses_cfg, denoiser = self.artist.sampler.base.family.uses_cfg, self.artist.sampler.model.denoiser
        controls = dict.fromkeys(adapter.parts, True) | {
            "control": bool(adapter.parts),
            "measurement": "horizon" in adapter.parts or self._evaluator is not None,
            "tilt": adapter.follows_skyline,
            "skyline": adapter.follows_skyline,
            "lora": bool(adapter.module.shapes.lora),
            "guidance": uses_cfg or denoiser.config.get("guidance_embeds", False),
            "cfg": uses_cfg,
        }
        return {
            "name": Path(adapter.source).name,
            "base": self.artist.base_source,
            "controls": [name for name, is_shown in controls.items() if is_shown],
            "classes": serialize_classes(self.config.classes),
            "shapes": [
                {
                    "name": name,
                    "size": compute_image_size(self.config.width, self.config.height, aspect=aspect),
                }
                for name, aspect in aspects.items()
            ],
            "defaults": {
                "guidance": sampler.text_guidance,
                "steps": sampler.steps,
                "negative_prompt": sampler.negative_prompt,
                "anchor_strength": 1,
                "lora_strength": 1,
            },
            "layout_size": LAYOUT_SIZE,
            "outline_points": OUTLINE_POINTS,
            "max_tilt": MAX_TILT,
            "max_image_count": MAX_IMAGE_COUNT,
            "max_prompt_length": MAX_PROMPT_LENGTH,
        }

    def add_photo(self, content: bytes) -> str:
        """Decode the image file `content`, keep it in memory among the latest ones, and return its name."""
        with self._write_upload(content) as path:
            try:
                photo = convert_to_rgb(path)
            except UnreadableImageError as error:
                raise UserError(f"{error.reason[0].upper()}{error.reason[1:]}.") from error
        name = secrets.token_hex(8)
        self._photos = dict([*self._photos.items(), (name, photo)][-_MAX_PHOTO_COUNT:])
        return name

    def describe_reference(self, name: str, width: int, height: int) -> dict[str, Any]:
        return serialize_reference(self._read_reference(name, width, height))

    def describe_image(self, file_name: str) -> dict[str, Any]:
        """Return the controls of a generated image, with the reference photo if that is still held."""
        require(file_name in self._requests, "The studio no longer holds that image. Open its download.")
        request, photo = self._requests[file_name]
        return serialize_controls(request, self.config.classes) | {
            "photo": photo if photo in self._photos else None
        }

    def describe_record(self, content: bytes) -> dict[str, Any]:
        """Return the controls of the image that the PNG file `content` records."""
        with self._write_upload(content) as path:
            try:
                request = RecordedImage.read(path).list_requests(self.artist.adapter)[0]
            except UserError as error:
                raise UserError(str(error).replace(str(path), "the file")) from error
        return serialize_controls(request, self.config.classes)

    def cancel_request(self, request_id: str) -> None:
        """Stop the request `request_id`, whether it is running, queued or yet to arrive."""
        self._cancelled_ids.append(request_id)

    def stream_generation(self, form_json: str) -> Iterator[dict[str, Any]]:
        """Yield the progress, with the batch whenever it changes. Closing the iterator stops the generation.

        The last item is the complete batch with `is_done`, or an error.
        """
        progress: dict[str, Any] = {"step": 0, "step_count": 0}
        updates: deque[dict[str, Any]] = deque(maxlen=1)
        disconnected = threading.Event()
        future = self._executor.submit(self._generate_batch, form_json, progress, updates, disconnected)
        try:
            while not wait([future], _PROGRESS_INTERVAL_SECONDS).done:
                yield progress | ({"batch": updates.pop()} if updates else {})
            yield {"batch": future.result(), "is_done": True}
        except (UserError, Interrupted, OSError) as error:
            yield {"error": str(error)} | ({"batch": updates.pop()} if updates else {})
        finally:
            disconnected.set()

    def close(self) -> None:
        self._is_closed = True
        self._executor.shutdown()

    def _generate_batch(
        self,
        form_json: str,
        progress: dict[str, Any],
        updates: deque[dict[str, Any]],
        disconnected: threading.Event,
    ) -> dict[str, Any]:
        """List the batch from its first image on, so that a stop or a reload keeps the finished ones."""
        form = GenerationForm.parse_json(form_json)

        def check_cancellation() -> None:
            if disconnected.is_set() or self._is_closed or form.request_id in list(self._cancelled_ids):
                raise Interrupted("Stopped.")

        def update_progress(step: int, step_count: int) -> None:
            check_cancellation()
            progress.update(step=step, step_count=step_count)

        check_cancellation()
        order = Order(
            **{name: value for name, value in form if name not in ("request_id", "reference", "cells")},
            like=self._read_reference(form.reference, form.width, form.height) if form.reference else None,
            layout=self._parse_layout(form.cells) if form.cells else None,
        )
        candidates: list[StudioImage] = []
        batch: dict[str, Any] = {"id": secrets.token_hex(8)}
        for result in self.artist.generate_candidates(order, update_progress):
            candidates.append(self._add_image(result, form.reference))
            batch.update(serialize_batch(order, candidates))
            if len(candidates) == 1:
                self.batches.append(batch)
            updates.append(dict(batch))
        return batch

    def _add_image(self, result: GenerationResult, photo: str | None) -> StudioImage:
        file_name, composition = f"{secrets.token_hex(8)}.png", result.request.composition
        write_image(self.image_directory / file_name, result.picture, result.metadata.to_record(Path.cwd()))
        self._requests[file_name] = result.request, photo
        regions = self._evaluator(result.picture, composition) if self._evaluator else RegionMeasurement()
        return StudioImage(file_name, result, regions)

    @contextmanager
    def _write_upload(self, content: bytes) -> Iterator[Path]:
        with tempfile.NamedTemporaryFile(dir=self.directory) as file:
            Path(file.name).write_bytes(content)
            yield Path(file.name)

    def _read_reference(self, name: str, width: int | None, height: int | None) -> Reference:
        require(name in self._photos, "The studio no longer holds that reference photo. Drop it again.")
        size = compute_image_size(self.config.width, self.config.height, width, height)
        return Reference.read(self._photos[name], *size)

    def _parse_layout(self, cells: list[int]) -> Layout:
        legend = assign_class_colours(self.config.classes)
        require(
            max(cells) <= len(legend), "The layout holds a class that this adapter lacks. Reload the page."
        )
        palette = np.array([(0, 0, 0, 0), *((*colour, 255) for colour in legend)], np.uint8)
        return parse_painted_layout(palette[np.reshape(cells, (LAYOUT_SIZE, LAYOUT_SIZE))], legend)
