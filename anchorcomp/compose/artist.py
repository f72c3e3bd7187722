"""`Artist` loads a base and an adapter once, and generates the images of `draw` and the studio."""

__lazy_modules__ = ["anchorcomp.refine.upscaler"]

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from anchorcomp.compose.framing import Frame
from anchorcomp.compose.loading import load_adapter, resolve_order
from anchorcomp.compose.orders import GenerationResult, Order, rank_results
from anchorcomp.compose.resolution import find_base, normalize_base
from anchorcomp.composition.roll import LevelFrame
from anchorcomp.composition.types import MIN_SIZE_MULTIPLE, Grid
from anchorcomp.data.images import read_center_crop
from anchorcomp.model.base import Base
from anchorcomp.model.checkpoint import Checkpoint, compute_base_digest, fetch_base
from anchorcomp.model.loras import Lora
from anchorcomp.model.stock_schedulers import SchedulerRun, create_stock_scheduler
from anchorcomp.refine.upscaler import Upscaler
from anchorcomp.sampling.metadata import GenerationRequest, ImageMetadata
from anchorcomp.sampling.sampler import Sampler
from anchorcomp.steering.pretrained import PretrainedAdapter
from anchorcomp.utils.device import translate_oom_error
from anchorcomp.utils.errors import UserError, require, require_choice
from anchorcomp.utils.hub import is_local_path

# Receives the finished and the total step count, and may raise to cancel. Spare seeds add to the total.
type ProgressCallback = Callable[[int, int], None]


class Artist:
    def __init__(
        self,
        adapter: str | Path | PretrainedAdapter,
        base: str | None = None,
        *,
        precision: str = "auto",
        device: str | None = None,
        loras: Sequence[Lora] = (),
    ) -> None:
        """Load `adapter` and `base`, each a local path or a hub name. `base` defaults to the adapter's."""
        require_choice("precision", precision, ("auto", "fp32", "bf16", "fp16"))
        self.adapter = adapter if isinstance(adapter, PretrainedAdapter) else load_adapter(adapter)
        config, torch_device = self.adapter.config, _parse_device(device) if device else None
        self.base_source = normalize_base(
            base or find_base(self.adapter.directory, config.base, config.base_digest)
        )
        fetch_base(self.base_source)
        self.base_digest = compute_base_digest(self.base_source)
        self.sampler = Sampler.load(Base(self.base_source, torch_device), self.adapter, precision=precision)
        self._loras = loras
        if loras:
            self.sampler.base.merge_loras(self.sampler.model.denoiser, loras)
        self._precision = precision
        self._upscalers: dict[str, Upscaler] = {}
        self._lock = threading.Lock()  # the denoiser holds one request's control at a time

    def describe_base_mismatch(self) -> str | None:
        """Return a warning if the base is not the one that the adapter was trained on."""
        config = self.adapter.config
        if config.base_digest in ("", self.base_digest):
            return None
        # A hub base's digest covers only its name.
        is_certain = is_local_path(config.base) and is_local_path(self.base_source)
        return (
            f"{self.base_source} {'holds' if is_certain else 'may hold'} other weights than the base that "
            f"the adapter was trained on, {config.base}. Its control may be weaker or absent."
        )

    def draw(self, order: Order, progress: ProgressCallback | None = None) -> list[GenerationResult]:
        """Return `order.count` results, sorted by horizon error."""
        return rank_results(self.generate_candidates(order, progress))[: order.count]

    def generate_candidates(
        self, order: Order, progress: ProgressCallback | None = None
    ) -> Iterator[GenerationResult]:
        """Yield each result when it is ready, including those of the spare seeds of an exact order."""
        request = resolve_order(order, self.adapter)
        refiner = str(Path(order.refiner).expanduser().resolve()) if order.refiner else None
        remaining_count = order.count
        for index in range(order.count + order.exact * order.spare_seeds):
            on_step = progress and partial(report_overall_progress, progress, index, index + remaining_count)
            result = self.generate_image(
                replace(request, seed=order.seed + index), on_step, refiner=refiner, exact=order.exact
            )
            yield result
            remaining_count -= result.is_exact or not order.exact
            if not remaining_count:
                return

    def generate_image(
        self,
        request: GenerationRequest,
        progress: ProgressCallback | None = None,
        *,
        refiner: str | None = None,
        exact: bool = False,
    ) -> GenerationResult:
        """Generate one image, and upscale it if `refiner` is a refiner's directory.

        With `exact`, search for the crop whose horizon is the requested one.
        """
        return self.generate_batch([request], progress, refiner=refiner, exact=exact)[0]

    def generate_batch(
        self,
        requests: Sequence[GenerationRequest],
        progress: ProgressCallback | None = None,
        *,
        refiner: str | None = None,
        exact: bool = False,
    ) -> list[GenerationResult]:
        """Generate `requests` that differ only in prompt, seed, image and composition, with one abs(tilt)."""
        first, size_multiple = requests[0], math.lcm(MIN_SIZE_MULTIPLE, self.sampler.base.downscale)
        frame = Frame(first.width, first.height, first.has_margin, size_multiple)
        require(
            0 <= (first.crop_top or 0) <= frame.max_top,
            f"The recorded crop, top={first.crop_top}, must be from 0 to {frame.max_top}.",
        )
        with self._lock:
            rendered_frames = self._render_frames(requests, frame, refiner, progress)
        metadata = ImageMetadata(
            request=first,
            base=self.base_source,
            base_digest=self.base_digest,
            adapter=self.adapter.source if self.adapter.module.get_weights() else None,
            refiner=refiner,
            loras=self._loras,
            precision=self._precision,
        )
        return [
            GenerationResult.from_frame(rendered, frame, replace(metadata, request=request), exact=exact)
            for rendered, request in zip(rendered_frames, requests, strict=True)
        ]

    @translate_oom_error("generating an image", "Lower the width and height, or --batch-size.")
    def _render_frames(
        self,
        requests: Sequence[GenerationRequest],
        frame: Frame,
        refiner: str | None,
        progress: ProgressCallback | None,
    ) -> list[np.ndarray]:
        base, compositions = (
            self.sampler.base,
            [frame.expand_composition(entry.composition) for entry in requests],
        )
        if refiner and refiner not in self._upscalers:
            self._upscalers[refiner] = Upscaler.load(base, Path(refiner), precision=self._precision)
        tilt = 0.0 if requests[0].image else compositions[0].tilt  # an initial image fixes the camera
        level_frame = LevelFrame.from_tilt(frame.rendered_width, frame.rendered_height, tilt, base.downscale)
        latents = self.sampler.generate_latents(
            [request.prompt for request in requests],
            [request.seed for request in requests],
            [level_frame.convert_composition(entry) for entry in compositions],
            width=level_frame.width,
            height=level_frame.height,
            anchor_strength=requests[0].anchor_strength,
            lora_strength=requests[0].lora_strength,
            on_step=progress,
            **self._prepare_sampling(
                requests, frame, base.compute_grid(level_frame.width, level_frame.height)
            ),
        )
        images = [
            level_frame.rotate_image(pixels, entry.tilt)
            for pixels, entry in zip(base.decode_latents(latents), compositions, strict=True)
        ]
        if not refiner:
            return images
        return [
            self._upscalers[refiner].upscale(
                rgb,
                request.prompt,
                request.seed,
                horizon=composition.anchor.horizon_y if composition.anchor else None,
            )
            for rgb, request, composition in zip(images, requests, compositions, strict=True)
        ]

    def _prepare_sampling(
        self, requests: Sequence[GenerationRequest], frame: Frame, grid: Grid
    ) -> dict[str, Any]:
        """Return the arguments of `generate_latents` that depend on the scheduler and the initial images."""
        base, first, settings = self.sampler.base, requests[0], requests[0].sampler
        if not (first.scheduler or first.image):
            return {"settings": settings}
        if first.scheduler:
            scheduler = create_stock_scheduler(base.family, first.scheduler, settings, grid)
            settings = replace(settings, solver="dpm++")  # the scheduler draws its own noise, if any
        else:
            scheduler = base.family.create_scheduler(settings, grid)
        run_count = max(int(settings.steps * first.image_strength), 1)
        run = SchedulerRun(scheduler, settings.steps - run_count)
        if not first.image:
            return {"settings": settings, "scheduler": run, "noise_scale": run.noise_scale}

        def rescale_fraction(fraction: float) -> float:
            """Convert a fraction of all steps to one of the steps that run."""
            return max(1 - (1 - fraction) * settings.steps / run_count, 0)

        images = (read_center_crop(Path(str(entry.image)), (frame.width, frame.height)) for entry in requests)
        return {
            "settings": replace(
                settings,
                tone_share=rescale_fraction(settings.tone_share),
                guided_share=rescale_fraction(settings.guided_share),
            ),
            "scheduler": run,
            "initial_latents": torch.stack([base.encode_image(frame.expand_image(rgb))[0] for rgb in images]),
        }


def check_schedulers(base: str, requests: Sequence[GenerationRequest]) -> None:
    """Raise UserError if a scheduler of `requests` cannot sample `base`, without loading its weights."""
    for request in {repr(entry.scheduler): entry for entry in requests}.values():
        if request.scheduler:
            fetch_base(base)
            create_stock_scheduler(Checkpoint.find(base).family, request.scheduler, request.sampler, (1, 1))


def report_overall_progress(
    progress: ProgressCallback, index: int, count: int, step: int, step_count: int
) -> None:
    """Report `step` of item `index` to `progress`, among `count` items of `step_count` steps each."""
    progress(index * step_count + step, count * step_count)


def _parse_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
        backend = torch.get_device_module(device)
    except RuntimeError as error:
        raise UserError(f"device={name} is not valid. Use cpu, cuda, cuda:N, mps or xpu.") from error
    require(
        backend.is_available() and (device.index or 0) < backend.device_count(),
        f"device={name} is not available to this build of torch on this machine. Use another, such as cpu.",
    )
    return device
