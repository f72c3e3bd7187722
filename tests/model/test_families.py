"""Every family against its stock pipeline, on tiny random bases."""

import numpy as np
import pytest
import torch
from accelerate import cpu_offload_with_hook
from PIL import Image

import anchorcomp
from anchorcomp.composition.types import Box, Composition
from anchorcomp.config.variants import SamplerSettings
from anchorcomp.model.base import Base, convert_to_pixels
from anchorcomp.sampling.guidance import resolve_guidance
from anchorcomp.sampling.sampler import Sampler
from tests.tensors import compute_relative_error, create_generator
from tests.tiny_bases import FLOW_FAMILIES

SIZE = {"width": 96, "height": 64}
PROMPTS, SEEDS = ["mountain forest desert", "ocean"], [4, 9]


def call_pipeline(pipe, **options):
    generators = [create_generator(seed) for seed in SEEDS]
    return pipe(prompt=list(PROMPTS), generator=generators, output_type="pt", **options).images * 2 - 1


def decode_pixels(base, latents):
    return base.family.decode_latents(base.vae, latents).clamp(-1, 1)


@pytest.mark.parametrize("guidance", [1.0, 3.0])
@pytest.mark.parametrize("family", FLOW_FAMILIES)
def test_without_an_adapter_the_output_equals_the_stock_pipelines(base_of, pipe_of, family, guidance):
    sampler = Sampler.load(Base(str(base_of(family)), torch.device("cpu")))
    settings = SamplerSettings(solver="native", steps=3, text_guidance=guidance)
    latents = sampler.generate_latents(PROMPTS, SEEDS, [Composition()] * 2, settings=settings, **SIZE)
    arguments = sampler.base.family.get_guidance_arguments(guidance)
    expected = call_pipeline(pipe_of(family), num_inference_steps=3, **SIZE, **arguments)
    assert compute_relative_error(decode_pixels(sampler.base, latents), expected) < 2e-5


@pytest.mark.parametrize("anchor_guidance", [None, 1.5])
@pytest.mark.parametrize("family", FLOW_FAMILIES)
def test_an_attached_pipeline_matches_the_sampler(base_of, pipe_of, adapter_of, family, anchor_guidance):
    directory = adapter_of("residual", family)
    sampler = Sampler.load(Base(str(base_of(family)), torch.device("cpu")), directory)
    settings = resolve_guidance(sampler.variant.sampler, anchor_guidance=anchor_guidance)
    expected, other = (
        decode_pixels(
            sampler.base,
            sampler.generate_latents(
                PROMPTS, SEEDS, [sampler.create_composition(horizon)] * 2, settings=settings, **SIZE
            ),
        )
        for horizon in (0.3, 0.7)
    )
    pipe = anchorcomp.attach(pipe_of(family), directory, recommended=True)
    actual = call_pipeline(pipe, horizon=0.3, anchor_guidance=anchor_guidance, **SIZE)
    assert compute_relative_error(actual, expected) < 2e-5 < 1e-3 < compute_relative_error(other, expected)


@pytest.mark.parametrize("family", ["sd1", "sdxl", *FLOW_FAMILIES])
def test_encoding_and_decoding_normalise_inversely(base_of, family):
    base = Base(str(base_of(family)), torch.device("cpu"))
    image = np.random.default_rng(0).integers(256, size=(32, 48, 3), dtype=np.uint8)
    pixels, (mean, _) = convert_to_pixels(image[None]), base.encode_image(image)
    expected = base.vae(pixels[:, :, None] if family == "qwen-image" else pixels).sample.reshape(pixels.shape)
    assert mean.shape[1:] == base.compute_grid(48, 32)
    assert compute_relative_error(base.family.decode_latents(base.vae, mean[None]), expected) < 1e-4


@pytest.mark.parametrize("family", ["sd1", "flux2", "qwen-image"])
def test_a_bf16_vae_takes_and_returns_the_same_types(base_of, family):
    full, half = (Base(str(base_of(family)), vae_precision=precision) for precision in ("fp32", "bf16"))
    images = np.random.default_rng(0).integers(256, size=(2, 16, 32, 3), dtype=np.uint8)
    expected, actual = full.encode_images(images), half.encode_images(images)
    assert half.vae.dtype == torch.bfloat16 and actual.dtype == torch.float32
    assert 0 < compute_relative_error(actual, expected) < 0.05
    difference = half.decode_latents(expected[:, 0]).astype(float) - full.decode_latents(expected[:, 0])
    assert np.abs(difference).mean() < 2


@pytest.mark.parametrize(("family", "pass_count"), [("flux2", 2), ("flux2-distilled", 1), ("flux1", 1)])
def test_a_distilled_model_makes_one_pass_a_step(base_of, adapter_of, family, pass_count):
    sampler, batch_sizes = Sampler.load(str(base_of(family)), adapter_of("residual", family)), []
    layer = sampler.model.denoiser.x_embedder
    layer.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    sampler.generate_latents(["ocean"], [1], [sampler.create_composition(0.3)], **SIZE)
    assert batch_sizes == [pass_count] * sampler.variant.sampler.steps


@pytest.mark.parametrize("family", ["sd1", *FLOW_FAMILIES])
def test_a_request_changes_only_the_matching_tokens_at_the_last_site(base_of, adapter_of, family):
    """A box in the upper right of a non-square grid, with no later layer that mixes distant tokens."""
    sampler = Sampler.load(
        Base(str(base_of(family)), torch.device("cpu")), adapter_of("residual-subject", family)
    )
    model, grid = sampler.model, (8, 12)
    last_site = model.family.list_sites(model.denoiser)[-1].name
    for name in model.adapter.shapes.residual.keys() - {last_site}:
        model.adapter.layers.get_submodule(name).residual.up.zero_()
    prompts = sampler.base.encode_prompt(["ocean"])
    latents = torch.randn(1, sampler.base.family.get_latent_channels(model.denoiser), *grid)
    predictions = []
    for box in (None, Box(9.5 / 12, 1.5 / 8, 1 / 12, 1 / 8)):
        composition = sampler.create_composition(0.6, box)
        inputs = model.adapter.encode_batch([composition], prompts.compute_mean_tokens(), [0])
        predictions.append(model(latents, torch.tensor([500]), prompts, inputs, torch.tensor([True])))
    change = (predictions[1] - predictions[0])[0].norm(dim=0)
    row, column = divmod(int(change.argmax()), grid[1])
    assert abs(row - 1) <= 1 and abs(column - 9) <= 1
    if family != "sd1":  # whose last ResNet precedes an attention layer
        assert change[3:].max() == change[:, :8].max() == 0


def test_reference_tokens_are_not_steered(pipe_of, adapter_of):
    pipe, outputs = (
        anchorcomp.attach(pipe_of("flux2-distilled"), adapter_of("residual", "flux2-distilled")),
        [],
    )
    next_block = pipe.transformer.transformer_blocks[1]
    next_block.register_forward_pre_hook(
        lambda _, a, kwargs: outputs.append(kwargs["hidden_states"]), with_kwargs=True
    )
    for horizon in (0.3, 0.7):
        options = {"generator": create_generator(), "num_inference_steps": 1, "output_type": "latent"}
        pipe(Image.new("RGB", (64, 64), "teal"), "ocean", horizon=horizon, **options, **SIZE)
    change = (outputs[1] - outputs[0])[0].norm(dim=1)
    assert len(change) == 24 + 16
    assert change[:24].max() > 0 == change[24:].max()


@pytest.mark.parametrize("family", ["sd1", "flux2"])
def test_base_from_a_pipeline_shares_its_weights_and_leaves_it_unchanged(
    pipe_of, base_of, adapter_of, family
):
    pipe = pipe_of(family)
    base = Base.from_pipeline(pipe)
    denoiser = getattr(pipe, base.family.denoiser_name)
    module_types = [type(module) for module in denoiser.modules()]
    samplers = [
        Sampler.load(source, adapter_of("residual", family)) for source in (base, str(base_of(family)))
    ]
    actual, expected = (
        sampler.generate_images(["ocean"], [1], [sampler.create_composition(0.3)], width=32, height=32)
        for sampler in samplers
    )
    assert (actual == expected).all() and base.source == str(base_of(family))
    original, shared = (next(module.parameters()) for module in (denoiser, samplers[0].model.denoiser))
    assert original.data_ptr() == shared.data_ptr() and original.requires_grad
    assert base.load_denoiser(torch.bfloat16).dtype == torch.bfloat16 and denoiser.dtype == torch.float32
    assert [type(module) for module in denoiser.modules()] == module_types


def test_base_from_a_pipeline_computes_on_the_default_device(pipe_of, monkeypatch):
    pipe = pipe_of()
    monkeypatch.setattr("anchorcomp.model.base.get_default_device", lambda: torch.device("meta"))
    base = Base.from_pipeline(pipe)
    values = (base.load_denoiser(), base.vae, base.encode_prompt(["ocean"]).tokens)
    assert {value.device.type for value in values} == {"meta"}
    assert pipe.unet.device.type == pipe.vae.device.type == "cpu"


def test_base_from_an_offloaded_pipeline_copies_no_other_network(pipe_of):
    pipe = pipe_of()
    _, hook = cpu_offload_with_hook(pipe.text_encoder, "cpu")
    cpu_offload_with_hook(pipe.unet, "cpu", hook)
    assert Base.from_pipeline(pipe).load_denoiser()._hf_hook.prev_module_hook.model is pipe.text_encoder


def test_base_from_a_pipeline_has_no_source_if_that_cannot_load(pipe_of, tmp_path):
    pipe = pipe_of()
    pipe.register_to_config(_name_or_path=str(tmp_path))
    assert Base.from_pipeline(pipe).source == ""


def test_single_step_has_finite_sigmas_with_a_terminal_shift(base_of):
    family = Base(str(base_of("qwen-image"))).family
    assert family.create_scheduler(SamplerSettings(steps=1), (4, 4)).sigmas.tolist() == [1, 0]
