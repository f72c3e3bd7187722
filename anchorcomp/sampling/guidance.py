"""The one guidance function. The sampler, attached pipelines and ComfyUI all call it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from enum import Enum
from functools import reduce

from torch import Tensor

from anchorcomp.config.variants import SamplerSettings


class Term(Enum):
    """A prediction that guidance can combine."""

    NEGATIVE = "the negative prompt, without the condition"
    TEXT = "the prompt, without the condition"
    FULL = "the prompt with the condition"


def resolve_guidance(
    settings: SamplerSettings, text_guidance: float | None = None, anchor_guidance: float | None = None
) -> SamplerSettings:
    """Return `settings` with the scales that are not None.

    Unless `anchor_guidance` is given, it follows `text_guidance` where `settings` has both equal.
    """
    if text_guidance is not None:
        follows_text = settings.anchor_guidance == settings.text_guidance
        settings = replace(
            settings,
            text_guidance=text_guidance,
            anchor_guidance=text_guidance if follows_text else settings.anchor_guidance,
        )
    if anchor_guidance is not None:
        settings = replace(settings, anchor_guidance=anchor_guidance, joint=False)
    return settings


def compute_term_weights(settings: SamplerSettings, *, is_conditioned: bool) -> dict[Term, float]:
    """Return the terms with a non-zero weight, in the order of `Term`. Each costs one denoiser pass.

    This expands Eq. 2 of the anchor paper: negative + text * (TEXT - NEGATIVE) + anchor * (FULL - TEXT).
    With equal scales it is Eq. 1 of the mask paper.
    """
    text = settings.text_guidance
    anchor = (text if settings.joint else settings.anchor_guidance) * is_conditioned
    weights = {Term.NEGATIVE: 1 - text, Term.TEXT: text - anchor, Term.FULL: anchor}
    return {term: weight for term, weight in weights.items() if weight}


def apply_guidance(
    weights: Mapping[Term, float],
    predictions: Mapping[Term, Tensor],
    settings: SamplerSettings,
    step_index: Tensor | int,
    step_count: int,
    predict_x0: Callable[[Tensor], Tensor],
) -> Tensor:
    """Return the guided prediction from `predictions`, each [B, C, h, w], and their `weights`.

    `predict_x0` maps a prediction to clean latents. After `settings.tone_share` of the steps, guidance may no
    longer change the colour or contrast.
    """
    *other_terms, last_term = weights
    conditional = predictions[last_term]
    if not other_terms:
        return conditional
    delta = reduce(Tensor.add, (weights[term] * (predictions[term] - conditional) for term in other_terms))
    if settings.tone_share < 1:
        is_projected = step_index >= settings.tone_share * step_count
        delta = delta - is_projected * project_guidance(delta, predict_x0(conditional))
    return conditional + is_guided_step(settings, step_index, step_count) * delta


def is_guided_step(settings: SamplerSettings, step_index: Tensor | int, step_count: int) -> Tensor | bool:
    """Return whether guidance acts at `step_index`. Otherwise only the last term has to be predicted."""
    return step_index < settings.guided_share * step_count


def project_guidance(guidance_delta: Tensor, clean: Tensor) -> Tensor:
    """Return the part of `guidance_delta` that only tints `clean` or raises its contrast.

    This extends projected guidance (Sadat et al., 2024) with each channel's mean.
    """
    centred = clean - clean.mean((2, 3), keepdim=True)
    product, norm = ((centred * other).sum((1, 2, 3), keepdim=True) for other in (guidance_delta, centred))
    return guidance_delta.mean((2, 3), keepdim=True) + centred * product / norm.clamp_min(1e-12)
