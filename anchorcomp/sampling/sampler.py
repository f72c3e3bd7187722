"""The one denoising loop, for `generate`, validation, `draw` and the studio."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from anchorcomp.composition.roll import LevelFrame
from anchorcomp.composition.types import Anchor, Box, Composition, Layout
from anchorcomp.config.variants import SamplerSettings, Variant
from anchorcomp.model.base import Base
from anchorcomp.model.types import PromptEmbeddings
from anchorcomp.sampling.guidance import (
    Term,
    apply_guidance,
    compute_term_weights,
    is_guided_step,
    resolve_guidance,
)
from anchorcomp.steering.injection import AdaptedDenoiser
from anchorcomp.steering.pretrained import PretrainedAdapter
from anchorcomp.utils.device import select_dtype, translate_oom_error


class Sampler:
    """Generates images with `model`. `variant` gives the default sampler settings and anchor values."""

    def __init__(self, base: Base, model: AdaptedDenoiser, variant: Variant) -> None:
        self.base, self.model, self.variant = base, model, variant

    @classmethod
    def load(
        cls, base: Base | str, adapter: PretrainedAdapter | Path | None = None, *, precision: str = "auto"
    ) -> Self:
        """Load the denoiser of `base` in `precision`, with `adapter` or, if it is None, with no adapter."""
        base = Base(base) if isinstance(base, str) else base
        if adapter is None:
            adapter = PretrainedAdapter.create_empty(base.checkpoint)
        elif isinstance(adapter, Path):
            adapter = PretrainedAdapter.load(adapter)
        adapter.check_family(base.family.name)
        denoiser = base.load_denoiser(select_dtype(base.device, precision))
        adapter.check_denoiser(base.family, denoiser)
        model = AdaptedDenoiser(base.family, denoiser, adapter.module, base.device).eval()
        return cls(base, model, adapter.config.variant)

    def create_composition(
        self, horizon_y: float | None = None, subject: Box | None = None, layout: Layout | None = None
    ) -> Composition:
        """Return a composition whose other anchor values are those of `variant.request`."""
        anchor = None if horizon_y is None else Anchor(horizon_y, *self.variant.request)
        return Composition(anchor, subject, layout)

    @translate_oom_error("generating images", "Lower generate.batch or the image size, or set offload=model.")
    def generate_images(
        self,
        prompts: Sequence[str],
        seeds: Sequence[int],
        compositions: Sequence[Composition],
        *,
        width: int,
        height: int,
        **options: Any,
    ) -> np.ndarray:
        """Return uint8 [B, height, width, 3]. `options` are those of `generate_latents`.

        Images whose tilts need level frames of different sizes are generated one group after another.
        """
        frames = [
            LevelFrame.from_tilt(width, height, entry.tilt, self.base.downscale) for entry in compositions
        ]
        images = np.empty((len(prompts), height, width, 3), np.uint8)
        for frame in dict.fromkeys(frames):
            indices = [index for index, other in enumerate(frames) if other == frame]
            latents = self.generate_latents(
                [prompts[index] for index in indices],
                [seeds[index] for index in indices],
                [frame.convert_composition(compositions[index]) for index in indices],
                width=frame.width,
                height=frame.height,
                **options,
            )
            for index, pixels in zip(indices, self.base.decode_latents(latents), strict=True):
                images[index] = frame.rotate_image(pixels, compositions[index].tilt)
        return images

    @torch.no_grad()
    def generate_latents(
        self,
        prompts: Sequence[str],
        seeds: Sequence[int],
        compositions: Sequence[Composition],
        *,
        width: int,
        height: int,
        settings: SamplerSettings | None = None,
        anchor_strength: float = 1.0,
        lora_strength: float = 1.0,
        on_step: Callable[[int, int], None] | None = None,
        scheduler: Any = None,
        noise_scale: float = 1.0,
        initial_latents: Tensor | None = None,
    ) -> Tensor:
        """Return the latents of one image for each prompt, seed and composition.

        If every composition is empty, only the LoRA acts. `on_step` receives the finished and the total step
        count after each step, and may raise to cancel. `scheduler`, with its timesteps set, replaces that of
        `settings`. `initial_latents` are clean latents to start from.
        """
        model, family, device = self.model, self.base.family, self.base.device
        settings, batch_size = settings or self.variant.sampler, len(prompts)
        grid = self.base.compute_grid(width, height)
        embeddings = self.base.encode_prompt([*prompts, settings.negative_prompt])
        is_requested = any(entry.anchor or entry.subject or entry.layout for entry in compositions)
        mean_tokens = embeddings.compute_mean_tokens()[:batch_size]
        inputs = model.adapter.encode_batch(compositions, mean_tokens, seeds) if is_requested else {}

        cfg_settings = settings if family.uses_cfg else resolve_guidance(settings, text_guidance=1)
        weights = compute_term_weights(cfg_settings, is_conditioned=bool(inputs))

        def prepare_terms() -> PromptEmbeddings:
            """Set the control of each term in `weights` and each image, and return their prompts."""
            rows = [(term, index) for term in weights for index in range(batch_size)]
            condition_mask = torch.tensor([term is Term.FULL for term, _ in rows], device=device)
            model.set_control(
                inputs,
                condition_mask,
                grid,
                anchor_strength=settings.gain * anchor_strength,
                lora_strength=lora_strength,
            )
            return embeddings.select([batch_size if term is Term.NEGATIVE else index for term, index in rows])

        term_embeddings = prepare_terms()

        # Each image has a CPU generator, so neither the batch nor the device changes its noise.
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        channels = family.get_latent_channels(model.denoiser)

        def sample_noise() -> Tensor:
            return torch.cat([family.sample_noise(channels, grid, source) for source in generators]).to(
                device
            )

        scheduler = scheduler or family.create_scheduler(settings, grid)
        timesteps = scheduler.timesteps.to(device)  # the scheduler keeps its copy on the host
        latents = noise_scale * sample_noise()
        if initial_latents is not None:
            latents = model.schedule.add_noise(initial_latents, latents, timesteps[0])
        elif (prior := model.adapter.compute_prior_latents(inputs, grid)) is not None:
            latents += (
                anchor_strength * settings.prime * model.schedule.get_coefficients(timesteps[0])[0] * prior
            )
        # Copying noise to the device inside the loop would make the host wait for it.
        step_options: list[dict[str, Any]] = [
            {"variance_noise": sample_noise()}
            if settings.solver == "sde-dpm++"
            else {"generator": generators}
            for _ in timesteps
        ]
        for index, timestep in enumerate(timesteps):
            if len(weights) > 1 and not is_guided_step(settings, index, len(timesteps)):
                weights = {[*weights][-1]: 1.0}
                term_embeddings = prepare_terms()
            predictions = model.predict(
                torch.cat([latents] * len(weights)),
                timestep.expand(len(weights) * batch_size),
                term_embeddings,
                guidance=settings.text_guidance,
            )
            by_term = dict(zip(weights, predictions.split(batch_size), strict=True))
            predict_x0 = partial(model.schedule.predict_x0, latents, timesteps=timestep)
            guided = apply_guidance(weights, by_term, settings, index, len(timesteps), predict_x0)
            if Term.NEGATIVE in weights:
                guided = family.rescale_guidance(guided, predictions[-batch_size:])
            latents = scheduler.step(guided, scheduler.timesteps[index], latents, **step_options[index])[0]
            if on_step:
                on_step(index + 1, len(timesteps))
        return latents
