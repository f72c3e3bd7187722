"""Binds an adapter and the guidance function to the denoiser calls of a stock diffusers pipeline.

The pipeline still computes `negative + scale * (positive - negative)` and whatever it does after that. This
module replaces `negative` by the value for which that sum is the result of `apply_guidance`.
"""

import zlib
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from anchorcomp.composition.types import Composition, Grid
from anchorcomp.conditions.base import Inputs
from anchorcomp.config.variants import SamplerSettings
from anchorcomp.model.families import ModelFamily
from anchorcomp.model.types import DenoiserCall
from anchorcomp.sampling.guidance import Term, apply_guidance, compute_term_weights, resolve_guidance
from anchorcomp.steering.adapter import Adapter, Control, list_grids
from anchorcomp.steering.branches import compute_noise_features
from anchorcomp.steering.injection import InjectionState

# Receives the aspect ratio, which only the latents tell for certain. Returns one composition for each image.
type BuildCompositions = Callable[[float], Sequence[Composition]]


@dataclass(frozen=True)
class SteeringOptions:
    settings: SamplerSettings
    anchor_guidance: float | None  # overrides that of `settings`
    anchor_strength: float
    lora_strength: float
    interval: tuple[float, float]  # the fractions of the steps between which the composition acts


class PipelineGuidance:
    """The interceptor of the denoiser during one call of `pipeline` with `arguments`."""

    def __init__(
        self,
        pipeline: Any,
        arguments: Mapping[str, Any],
        family: ModelFamily,
        adapter: Adapter,
        state: InjectionState,
        build_compositions: BuildCompositions | None,
        options: SteeringOptions,
    ) -> None:
        self.pipeline, self.arguments, self.family, self.options = pipeline, arguments, family, options
        self.adapter, self.state, self.build_compositions = adapter, state, build_compositions
        self.denoiser = getattr(pipeline, family.denoiser_name)
        self.schedule = family.create_schedule().to(pipeline._execution_device)
        self.initial_noise: Tensor | None = None  # the pipeline's latents, if they start as pure noise
        self._seeds = read_unused_seeds(arguments["generator"])
        self._grid: Grid | None = None
        self._inputs: Inputs = {}
        self._image_count = 0
        self._perturbed_count = 0  # 1 if perturbed-attention guidance appends a copy of the positive batch
        self._skipped_step_count = 0  # of the scheduler's, which an image-to-image pipeline omits
        self._step_index = 0
        self._controls: dict[tuple[bool, ...], Control] = {}
        self._pending: dict[Term, Tensor] = {}  # the positive call's predictions, until the negative call

    def __call__(self, run_denoiser: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        family, scale = self.family, self.family.get_cfg_scale(self.pipeline, self.arguments)
        call = self._parse_call(args, kwargs)
        if self._grid is None:
            self._start_run(call, args, kwargs, scale)
            args = self._add_latent_prior(args, call)
            call = self._parse_call(args, kwargs)
        self.state.noise_features = compute_noise_features(call.timestep / self.schedule.timestep_count)
        self.state.reference_token_count = call.reference_token_count
        self.state.leading_token_count = call.leading_token_count
        positive = self._positive_term
        terms = self._list_terms(len(call.latents) // self._image_count - self._perturbed_count, positive)
        awaits_negative = family.cfg_layout == "separate" and scale > 1 and not self._pending
        if Term.NEGATIVE not in terms and not awaits_negative:
            scale = 1
        settings = resolve_guidance(self.options.settings, scale, self.options.anchor_guidance)
        weights = compute_term_weights(settings, is_conditioned=positive is Term.FULL)

        def predict_terms(requested: list[Term]) -> tuple[Any, dict[Term, Tensor], Sequence[Tensor]]:
            row_terms = requested + requested[-1:] * self._perturbed_count
            self.state.control = self._get_control(row_terms, call.latents.device)
            result = run_denoiser(*args, **kwargs)
            rows = family.parse_output(result[0], self._get_grid()).float().chunk(len(row_terms))
            return result, dict(zip(requested, rows, strict=False)), rows[len(requested) :]

        result, predictions, perturbed = predict_terms(terms)
        if Term.FULL in terms and Term.TEXT in weights:
            predictions |= {
                Term.TEXT: predict_terms([Term.TEXT if term is Term.FULL else term for term in terms])[1][
                    Term.TEXT
                ]
            }
        if awaits_negative:
            self._pending = predictions
            return result
        predictions, self._pending = predictions | self._pending, {}
        step_index, step_count = (
            self._skipped_step_count + self._step_index,
            len(self.pipeline.scheduler.timesteps),
        )
        self._step_index += 1
        if not self._inputs and self.adapter.is_conditioned:  # the stock pipeline's guidance applies
            return result

        latents = call.latents[: self._image_count].float()
        predict_x0 = partial(self.schedule.predict_x0, latents, timesteps=call.timestep)
        guided = apply_guidance(weights, predictions, settings, step_index, step_count, predict_x0)
        if Term.NEGATIVE in terms:
            predictions[Term.NEGATIVE] = (guided - scale * predictions[positive]) / (1 - scale)
        else:
            perturbed = [rows + guided - predictions[positive] for rows in perturbed]
            predictions[positive] = guided
        replaced = torch.cat([*(predictions[term] for term in terms), *perturbed])
        return (family.format_output(replaced, result[0]), *result[1:])

    @property
    def _positive_term(self) -> Term:
        """FULL if the current step lies within the interval, by the rule of diffusers' ControlNet."""
        (start, end), index, count = self.options.interval, self._step_index, self.pipeline.num_timesteps
        return (
            Term.FULL if self._inputs and start <= index / count and (index + 1) / count <= end else Term.TEXT
        )

    def _parse_call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> DenoiserCall:
        """Read a call without the mask and image channels of an inpainting model."""
        call = self.family.parse_call(args, kwargs, self._grid)
        return call._replace(latents=call.latents[:, : self.family.get_latent_channels(self.denoiser)])

    def _get_grid(self) -> Grid:
        assert self._grid is not None
        return self._grid

    def _list_terms(self, copy_count: int, positive: Term) -> list[Term]:
        """Return the terms of a denoiser call whose batch holds `copy_count` copies of the images."""
        if self._pending:
            return [Term.NEGATIVE]
        if copy_count == 1:
            return [positive]
        terms = [Term.NEGATIVE, positive]
        return terms if self.family.cfg_layout == "negative_first" else terms[::-1]

    def _start_run(
        self, call: DenoiserCall, args: Sequence[Any], kwargs: Mapping[str, Any], scale: float
    ) -> None:
        """Encode the compositions from the first denoiser call."""
        rows, columns = self._grid = call.latents.shape[2], call.latents.shape[3]
        copy_count = 2 if scale > 1 and self.family.cfg_layout != "separate" else 1
        self._perturbed_count = int(getattr(self.pipeline, "do_perturbed_attention_guidance", False))
        count = self._image_count = len(call.latents) // (copy_count + self._perturbed_count)
        timesteps = self.pipeline.scheduler.timesteps.to(call.latents.device)
        self._skipped_step_count = int((timesteps - call.timestep).abs().argmin())
        self.adapter.to(call.latents.device)
        if self.build_compositions is None:
            return
        start = self._list_terms(copy_count, Term.TEXT).index(Term.TEXT) * count
        mean_tokens = self.family.parse_prompts(args, kwargs).compute_mean_tokens()[start : start + count]
        seeds = [  # an image without an unused generator takes its seed from its noise
            self._seeds[index] if index in self._seeds else zlib.crc32(row.float().cpu().numpy().tobytes())
            for index, row in enumerate(call.latents[:count])
        ]
        compositions = self.build_compositions(columns / rows)
        self._inputs = self.adapter.encode_batch(compositions, mean_tokens, seeds)

    def _add_latent_prior(self, args: tuple[Any, ...], call: DenoiserCall) -> tuple[Any, ...]:
        """Add the latent prior to `initial_noise` and to the UNet's input, `args[0]`."""
        prior = self.adapter.compute_prior_latents(self._inputs, self._get_grid())
        if prior is None or self.initial_noise is None or self._positive_term is not Term.FULL:
            return args
        signal, _ = self.schedule.get_coefficients(call.timestep)
        offset = self.options.anchor_strength * self.options.settings.prime * signal * prior
        model_input = args[0].clone()
        model_input[:, : offset.shape[1]] += torch.cat([offset] * (len(args[0]) // len(offset))).to(
            args[0].dtype
        )
        scheduler = deepcopy(self.pipeline.scheduler)  # scale_model_input may start its step count
        input_scale = scheduler.scale_model_input(offset.new_ones(1), scheduler.timesteps[0])
        self.initial_noise += (offset / input_scale).to(self.initial_noise.dtype)
        return (model_input, *args[1:])

    def _get_control(self, terms: Sequence[Term], device: torch.device) -> Control:
        """Return the control for a batch that holds the images once for each of `terms`."""
        flags = tuple(term is Term.FULL for term in terms)
        if flags not in self._controls:
            mask = torch.tensor(flags, device=device).repeat_interleave(self._image_count)
            grids = list_grids(self._get_grid(), self.family.get_level_count(self.denoiser))
            self._controls[flags] = self.adapter.compute_control(
                self._inputs,
                mask,
                grids,
                self.denoiser.dtype,
                anchor_strength=self.options.settings.gain * self.options.anchor_strength,
                lora_strength=self.options.lora_strength,
            )
        return self._controls[flags]


def read_unused_seeds(generators: torch.Generator | list[torch.Generator] | None) -> dict[int, int]:
    """Return the seed of each generator that has drawn nothing yet, by the index of its image."""
    seeds = {}
    for index, generator in enumerate(generators if isinstance(generators, list) else [generators]):
        if generator is not None:
            fresh = torch.Generator(generator.device).manual_seed(generator.initial_seed())
            if torch.equal(generator.get_state(), fresh.get_state()):
                seeds[index] = generator.initial_seed()
    return seeds
