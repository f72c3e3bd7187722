from dataclasses import replace

import numpy as np
import pytest
import torch
from diffusers import StableDiffusionPipeline

from anchorcomp.composition.types import Composition
from anchorcomp.config.variants import SamplerSettings
from anchorcomp.model.base import Base
from anchorcomp.sampling.guidance import (
    Term,
    apply_guidance,
    compute_term_weights,
    project_guidance,
    resolve_guidance,
)
from anchorcomp.sampling.sampler import Sampler
from anchorcomp.utils.errors import UserError
from tests.tensors import compute_relative_error, create_generator

SETTINGS = SamplerSettings(steps=3, text_guidance=2.5, anchor_guidance=1.5, negative_prompt="ocean")
SIZE = {"width": 64, "height": 32}


@pytest.fixture(scope="module")
def sampler(base_of, adapter_of):
    return Sampler.load(Base(str(base_of()), torch.device("cpu")), adapter_of("residual"))


def generate_latents(sampler, seeds, height=0.3, settings=SETTINGS, **options):
    compositions = [sampler.create_composition(height)] * len(seeds)
    return sampler.generate_latents(
        ["desert"] * len(seeds), seeds, compositions, settings=settings, **SIZE, **options
    )


def test_guidance_is_equation_2():
    negative, text, full = 3.0, 5.0, 11.0
    predictions = dict(zip(Term, torch.tensor([negative, text, full]), strict=True))
    guided = apply_guidance(
        compute_term_weights(SETTINGS, is_conditioned=True), predictions, SETTINGS, 0, 3, None
    )
    assert guided == negative + 2.5 * (text - negative) + 1.5 * (full - text)


def test_equal_scales_or_no_condition_need_two_passes():
    equal_scales = resolve_guidance(SETTINGS, anchor_guidance=2.5)
    assert compute_term_weights(equal_scales, is_conditioned=True) == {Term.NEGATIVE: -1.5, Term.FULL: 2.5}
    assert compute_term_weights(SETTINGS, is_conditioned=False) == {Term.NEGATIVE: -1.5, Term.TEXT: 2.5}
    assert resolve_guidance(equal_scales, 4).anchor_guidance == 4
    assert resolve_guidance(SETTINGS, 4).anchor_guidance == 1.5


def test_projection_keeps_an_edges_shift_and_removes_tint_and_contrast():
    clean, shift = torch.zeros(2, 1, 2, 4, 4)
    clean[:, :, :2] = 1
    shift[:, :, 0], shift[:, :, 1] = 0.5, -0.5
    delta = shift + 0.7 * clean + torch.tensor([0.2, -0.3])[:, None, None]
    torch.testing.assert_close(delta - project_guidance(delta, clean), shift)


@pytest.mark.parametrize("change", [{"prime": 2}, {"tone_share": 0}])
def test_the_latent_prior_and_the_projection_reach_the_latents(sampler, change):
    changed = generate_latents(sampler, [1], settings=replace(SETTINGS, **change))
    assert compute_relative_error(changed, generate_latents(sampler, [1])) > 1e-3


def test_an_image_depends_on_its_seed_and_not_on_its_batch(sampler):
    batch = generate_latents(sampler, [5, 6, 7], settings=sampler.variant.sampler)
    assert (
        compute_relative_error(generate_latents(sampler, [6], settings=sampler.variant.sampler)[0], batch[1])
        < 1e-4
    )
    assert compute_relative_error(batch[0], batch[1]) > 0.1


def test_the_horizon_acts_through_the_branch_and_its_strength(sampler):
    def compare_horizons(**options):
        return compute_relative_error(
            *(generate_latents(sampler, [1], height, **options) for height in (0.3, 0.7))
        )

    assert compare_horizons() > 1e-3
    assert compare_horizons(anchor_strength=0) == 0


def test_the_control_is_computed_once_and_every_step_is_reported(sampler):
    calls, steps = [], []
    with sampler.model.adapter.region_network.register_forward_hook(lambda *_: calls.append(len(steps))):
        generate_latents(sampler, [1], on_step=lambda *progress: steps.append(progress))
    assert set(calls) == {0}
    assert steps == [(1, 3), (2, 3), (3, 3)]


def test_without_an_adapter_the_image_is_the_stock_pipelines(small_base):
    sampler = Sampler.load(Base(str(small_base), torch.device("cpu")))
    options = {"num_inference_steps": 3, "guidance_scale": 2.5, "generator": create_generator()}
    (expected,) = StableDiffusionPipeline.from_pretrained(small_base)(
        "desert", negative_prompt="ocean", **SIZE, **options
    ).images
    (image,) = sampler.generate_images(["desert"], [4], [Composition()], settings=SETTINGS, **SIZE)
    assert image.std() > 0
    np.testing.assert_allclose(image, np.asarray(expected), atol=1)


def test_an_image_that_is_not_finite_is_an_error_and_not_black(sampler):
    with pytest.raises(UserError, match="not finite"):
        sampler.generate_images(["desert"], [1], [sampler.create_composition(float("nan"))], **SIZE)
