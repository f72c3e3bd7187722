"""What only a GPU can show. Where there is one, most other tests run on it too."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from anchorcomp.model.base import Base
from anchorcomp.model.compilation import compile_denoiser
from anchorcomp.sampling.sampler import Sampler
from anchorcomp.training.datasets import DenoisingExample, DenoisingLoss
from tests.tensors import compute_relative_error, create_generator

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def generate_images(base, adapter_directory, precision):
    sampler = Sampler.load(base, adapter_directory, precision=precision)
    compositions = [sampler.create_composition(0.3)] * 2
    return sampler, sampler.generate_images(["desert"] * 2, [1, 2], compositions, width=64, height=32).astype(
        float
    )


def test_an_adapter_trained_on_the_gpu_gives_the_same_images_on_the_cpu(trained):
    on_gpu, on_cpu = (
        generate_images(
            Base(trained.base_source, torch.device(name)),
            trained.get_adapter_directory(trained.models[0]),
            "fp32",
        )[1]
        for name in ("cuda", "cpu")
    )
    assert np.abs(on_gpu - on_cpu).mean() < 1


@pytest.mark.parametrize("family", ["sdxl", "flux2", "z-image", "qwen-image", "flux1"])
def test_the_denoiser_runs_in_bf16_and_offloading_changes_nothing(base_of, adapter_of, family):
    (sampler, expected), (_, offloaded) = (
        generate_images(Base(str(base_of(family)), offload=offload), adapter_of("residual", family), "auto")
        for offload in ("none", "sequential")
    )
    assert sampler.model.denoiser.dtype == torch.bfloat16
    assert {weight.dtype for weight in sampler.model.adapter.parameters()} == {torch.float32}
    assert np.abs(offloaded - expected).max() <= 1


def create_training_step(sampler):
    """Return a function that computes the adapter's gradient for one fixed batch on the device."""
    model, device = sampler.model, sampler.base.device
    parameters = list(model.adapter.requires_grad_(True).parameters())
    prompts = sampler.base.encode_prompt(["ocean", "desert"])
    compositions = [sampler.create_composition(0.3)] * 2
    inputs = model.adapter.encode_batch(compositions, prompts.compute_mean_tokens(), [1, 2])
    shape = (2, 2, model.family.get_latent_channels(model.denoiser), 4, 8)
    latent, noise = torch.randn(shape, generator=create_generator()).to(device)
    ones = torch.ones(2, 6, device=device)
    batch = DenoisingExample(latent, noise, ones[:, 0] / 2, prompts, inputs, ones[:, 0].bool(), ones)

    def compute_gradient():
        loss = DenoisingLoss(model, model.schedule, 0.5)(batch)
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        return torch.cat([gradient.flatten() for gradient in gradients])

    return compute_gradient


@pytest.mark.parametrize("family", ["sd1", "flux2"])
def test_a_training_step_never_waits_for_the_device(base_of, adapter_of, family):
    compute_gradient = create_training_step(
        Sampler.load(str(base_of(family)), adapter_of("residual", family))
    )
    compute_gradient()
    torch.cuda.set_sync_debug_mode("error")
    try:
        gradient = compute_gradient()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert gradient.norm() > 0


@pytest.mark.parametrize("mode", ["blocks", "cuda_graphs"])
def test_compiling_changes_neither_latents_nor_gradients(base_of, adapter_of, mode):
    torch.compiler.reset()
    sampler = Sampler.load(str(base_of("flux2")), adapter_of("residual", "flux2"), precision="fp32")
    compute_gradient, compositions = create_training_step(sampler), [sampler.create_composition(0.3)]
    settings = replace(sampler.variant.sampler, steps=4)

    def compute_outputs():
        latents = sampler.generate_latents(
            ["ocean"], [1], compositions, width=96, height=64, settings=settings
        )
        return latents, compute_gradient()

    expected = compute_outputs()
    compile_denoiser(sampler.model.denoiser, mode)
    for _ in range(3):  # a CUDA graph warms up, records and then replays
        assert max(map(compute_relative_error, compute_outputs(), expected)) < 1e-2


def test_a_quantised_transformer_is_steered(base_of, adapter_of):
    pytest.importorskip("bitsandbytes")
    base = Base(str(base_of("flux2")), quantization="bitsandbytes_4bit")
    sampler = Sampler.load(base, adapter_of("residual", "flux2"))
    assert sampler.model.denoiser.transformer_blocks[0].attn.to_q.weight.dtype == torch.uint8
    compositions = [sampler.create_composition(height) for height in (0.3, 0.7)]
    latents = sampler.generate_latents(["ocean"] * 2, [1, 1], compositions, width=96, height=64)
    assert compute_relative_error(*latents) > 1e-3
