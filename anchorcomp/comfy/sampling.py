"""Binds a run of a ComfyUI sampler to the adapter's control, its latent prior and the guidance function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from anchorcomp.comfy.denoisers import TransformerBinding, UNetBinding
from anchorcomp.composition.types import Composition
from anchorcomp.sampling.guidance import Term, apply_guidance, compute_term_weights, resolve_guidance
from anchorcomp.sampling.metadata import check_ranges
from anchorcomp.steering.adapter import Control, list_grids
from anchorcomp.steering.injection import InjectionState
from anchorcomp.steering.pretrained import PretrainedAdapter
from anchorcomp.utils.errors import require

WRAPPER_KEY = "anchorcomp"
_TEXT_ONLY_KEY = "anchorcomp_text_only"  # the option that marks a pass for `Term.TEXT`


@dataclass(frozen=True, kw_only=True)
class SamplerWrapper:
    """One node's request."""

    adapter: PretrainedAdapter
    compositions: Sequence[Composition]  # one for all latents, or one for each
    anchor_strength: float
    anchor_guidance: float | None
    binding: UNetBinding | TransformerBinding
    predict_conditions: Callable[..., list[Tensor]]  # ComfyUI's calc_cond_batch

    def wrap_sampler(
        self,
        executor: Any,
        guider: Any,
        sigmas: Tensor,
        extra_args: dict[str, Any],
        callback: Any,
        noise: Tensor,
        latent: Tensor,
        mask: Tensor | None,
        *args: Any,
    ) -> Tensor:
        """Run `executor` with the adapter. `extra_args` holds this run's copy of the model options."""
        run = _SamplingRun(self, guider.conds["positive"], noise, extra_args["seed"] or 0, sigmas)
        run.add_patches(extra_args["model_options"])
        prior = self.adapter.module.compute_prior_latents(run.inputs, run.grid)
        if prior is not None and mask is None and not latent.any():  # image-to-image latents hold a signal
            latent = latent + self.anchor_strength * self.adapter.config.variant.sampler.prime * prior
        return executor(guider, sigmas, extra_args, callback, noise, latent, mask, *args)


class _SamplingRun:
    def __init__(
        self,
        wrapper: SamplerWrapper,
        positive: list[dict[str, Any]],
        noise: Tensor,
        seed: int,
        sigmas: Tensor,
    ) -> None:
        self.wrapper, self.sigmas, self.latent_shape = wrapper, sigmas, noise.shape
        self.module, compositions = wrapper.adapter.module.to(noise.device), wrapper.compositions
        require(
            len(compositions) in (1, len(noise)),
            f"The Compose node has {len(compositions)} images, and the sampler {len(noise)} latents. "
            f"Set the latent's batch_size to {len(compositions)}, or give the node one image.",
        )
        require(
            noise.shape[2:-2].numel() == 1,
            f"The Compose node steers still images, and the latent has {noise.shape[2]} frames or layers.",
        )
        rows, columns = self._pack_latents(noise).shape[2:]
        self.grid, self.positive_ids = (rows, columns), {entry["uuid"] for entry in positive}
        mean_tokens, indices = positive[0]["cross_attn"].to(noise.device).float().mean(1), range(len(noise))
        require(
            self.module.shapes.text_width in (0, mean_tokens.shape[1]),
            f"The prompt's tokens have {mean_tokens.shape[1]} features, and the adapter expects "
            f"{self.module.shapes.text_width}. Load the text encoder of {wrapper.adapter.config.base}.",
        )
        self.inputs = self.module.encode_batch(
            [compositions[index % len(compositions)] for index in indices],
            mean_tokens[[index % len(mean_tokens) for index in indices]],
            [seed + index for index in indices],
        )
        self.state = InjectionState(Control({}))
        self._controls: dict[tuple[bool, ...], Control] = {}

    def add_patches(self, model_options: dict[str, Any]) -> None:
        """Add this run's callbacks to `model_options`, keeping those of other nodes."""
        require(
            "multigpu_clones" not in model_options,  # its threads would share `self.state`
            "The Compose node runs on one device. Bypass the node that splits sampling over GPUs.",
        )
        options = model_options["transformer_options"]
        options.setdefault("wrappers", {}).setdefault("apply_model", {})[WRAPPER_KEY] = [self._wrap_model]
        self.wrapper.binding.add_patches(options, self.state)
        model_options.setdefault("sampler_pre_cfg_function", []).insert(0, self._apply_guidance)

    def _wrap_model(
        self, executor: Any, latents: Tensor, sigmas: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        """Set the control of one pass. ComfyUI batches conditionings as memory allows."""
        _, _, _, options = args
        require(
            latents.shape[2:] == self.latent_shape[2:] and "view_grid" not in kwargs,
            "A composition covers the whole frame, so it excludes area conditioning and tiled sampling.",
        )
        flags = tuple(
            uuid in self.positive_ids and _TEXT_ONLY_KEY not in options for uuid in options["uuids"]
        )
        if flags not in self._controls:
            self._controls[flags] = self.module.compute_control(
                self.inputs,
                torch.tensor(flags, device=latents.device).repeat_interleave(self.latent_shape[0]),
                list_grids(self.grid, self.wrapper.binding.level_count),
                torch.float32,  # each branch casts to its activations' dtype
                anchor_strength=self.wrapper.adapter.config.variant.sampler.gain
                * self.wrapper.anchor_strength,
            )
        self.state.control = self._controls[flags]
        with self.wrapper.binding.prepare_pass(executor.class_obj, sigmas, self.state):
            return executor(latents, sigmas, *args, **kwargs)

    def _apply_guidance(self, args: dict[str, Any]) -> list[Tensor]:
        """Return the two predictions for which ComfyUI's CFG gives the result of `apply_guidance`.

        ComfyUI predicts clean latents. Guidance is linear, so they combine as noise predictions do.
        """
        (full, negative), scale, options = args["conds_out"], args["cond_scale"], args["model_options"]
        check_ranges(guidance=scale)
        settings = resolve_guidance(
            self.wrapper.adapter.config.variant.sampler, scale, self.wrapper.anchor_guidance
        )
        weights = compute_term_weights(settings, is_conditioned=True)
        predictions = {Term.NEGATIVE: negative, Term.FULL: full}
        if Term.TEXT in weights:
            options = options | {
                "transformer_options": options["transformer_options"] | {_TEXT_ONLY_KEY: True}
            }
            [predictions[Term.TEXT]] = self.wrapper.predict_conditions(
                args["model"], args["conds"][:1], args["input"], args["sigma"], options
            )
        # A second-order sampler also predicts at the last sigma, which belongs to the last step.
        step_index = (self.sigmas[1:-1].to(full.device) >= args["sigma"][0]).sum()
        packed = {term: self._pack_latents(prediction) for term, prediction in predictions.items()}
        guided = apply_guidance(weights, packed, settings, step_index, len(self.sigmas) - 1, lambda x0: x0)
        return [negative + (self._unpack_latents(guided) - negative) / scale, negative]

    def _pack_latents(self, latents: Tensor) -> Tensor:
        """Return `latents` in `ModelFamily`'s layout: no frame axis, and one cell for each token."""
        size, (height, width) = self.wrapper.binding.patch_size, latents.shape[-2:]
        padded = pad(latents.flatten(1, -3), (0, -width % size, 0, -height % size), "circular")  # as ComfyUI
        return torch.pixel_unshuffle(padded, size)

    def _unpack_latents(self, latents: Tensor) -> Tensor:
        height, width = self.latent_shape[-2:]
        unpacked = torch.pixel_shuffle(latents, self.wrapper.binding.patch_size)
        return unpacked[..., :height, :width].reshape(self.latent_shape)
