"""The authors' recipe and the tuned pipelines on a random base. Their rates are images a second."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from diffusers import DDIMScheduler, DDPMScheduler
from torch import Tensor
from torch.nn.functional import mse_loss

from anchorcomp.composition.types import Anchor, Composition
from anchorcomp.conditions import get_condition
from anchorcomp.config.variants import AdapterSettings, SamplerSettings
from anchorcomp.model.compilation import compile_denoiser
from anchorcomp.model.families.sd1 import StableDiffusion
from anchorcomp.model.types import PromptEmbeddings
from anchorcomp.steering.adapter import Adapter, AdapterShapes
from anchorcomp.steering.injection import AdaptedDenoiser
from benchmarks.speed import pipelines
from benchmarks.speed.pipelines import CONTROLNET, PipelineOptions, load_pipeline, load_tuned_pipeline
from benchmarks.speed.workload import (
    DEVICE,
    DTYPE,
    IS_GPU,
    PROMPT,
    TRAIN_BATCH_SIZE,
    Workload,
    measure_seconds,
)

AUTHORS_STEP_COUNT = 30
COMPOSITION = Composition(Anchor(0.333, 0.9, 0.3, 0.15))


def create_training_step(
    model: torch.nn.Module, compute_loss: Callable[[], Tensor], pass_count: int = 1
) -> Callable[[], None]:
    """Return an optimizer step of `pass_count` passes, in mixed precision with a fused AdamW."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, 1e-4, fused=True)

    def run_step() -> None:
        for _ in range(pass_count):
            with torch.autocast(DEVICE.type, DTYPE, enabled=torch.float32 != DTYPE):
                loss = compute_loss()
            (loss / pass_count).backward()
        torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def train_authors(workload: Workload) -> float:
    """Batch 1 x 4 with gradient checkpointing, float32 weights and nothing cached."""
    pipeline = load_pipeline(workload.base, dtype=torch.float32)
    model = _create_paper_model(pipeline).train()
    pipeline.unet.enable_gradient_checkpointing()
    scheduler = DDPMScheduler.from_config(pipeline.scheduler.config)
    pixels = torch.rand(1, 3, *workload.train_size[::-1], device=DEVICE) * 2 - 1  # no time goes to loading

    def compute_loss() -> Tensor:
        with torch.no_grad():
            tokens = pipeline.encode_prompt(PROMPT, DEVICE, 1, False)[0]
            latents = pipeline.vae.encode(pixels).latent_dist.sample() * pipeline.vae.config.scaling_factor
        noise, timesteps = torch.randn_like(latents), torch.randint(1000, (1,), device=DEVICE)
        noisy = scheduler.add_noise(latents, noise, timesteps)
        return mse_loss(_predict_with_anchor(model, True, noisy, timesteps, tokens), noise.float())

    run_step = create_training_step(model, compute_loss, TRAIN_BATCH_SIZE)
    run_step()
    return TRAIN_BATCH_SIZE / measure_seconds(run_step, workload.repeat_count)


@torch.no_grad()
def generate_authors(workload: Workload) -> float:
    """One image at a time, with three UNet passes at each DDIM step."""
    pipeline = load_pipeline(workload.base)
    model = _create_paper_model(pipeline).eval()
    scheduler = DDIMScheduler.from_config(pipeline.scheduler.config)
    width, height = workload.sample_size

    def generate(steps: int) -> None:
        text, empty = pipeline.encode_prompt(PROMPT, DEVICE, 1, True)
        latents = torch.randn(1, 4, height // 8, width // 8, device=DEVICE, dtype=DTYPE)
        scheduler.set_timesteps(steps)
        for timestep in scheduler.timesteps:
            negative, prompted, full = (
                _predict_with_anchor(model, has_anchor, latents, timestep[None].to(DEVICE), tokens)
                for tokens, has_anchor in ((empty, False), (text, False), (text, True))
            )
            guided = (negative + 7.5 * (prompted - negative) + 1.5 * (full - prompted)).to(DTYPE)
            latents = scheduler.step(guided, timestep, latents).prev_sample
        pixels = pipeline.vae.decode(latents / pipeline.vae.config.scaling_factor).sample
        pipeline.image_processor.postprocess(pixels)

    if IS_GPU:
        generate(1)
    return 1 / measure_seconds(lambda: generate(AUTHORS_STEP_COUNT))


def generate_tuned(workload: Workload, method: str, sampler: SamplerSettings) -> float:
    """The pipeline of `method` with our batch size, and the steps and guidance of our `sampler`."""
    pipeline = load_tuned_pipeline(workload.base, method)
    compile_denoiser(pipeline.unet, workload.compile_mode)
    if method == CONTROLNET:  # it has the blocks of a UNet, and does not declare them
        pipeline.controlnet._repeated_blocks = pipeline.unet._repeated_blocks
        compile_denoiser(pipeline.controlnet, workload.compile_mode)
    count = workload.sample_batch_size
    options = PipelineOptions(sampler.steps, sampler.text_guidance, sampler.solver, sampler.guided_share)
    masks = torch.ones(count, 1, *workload.sample_size[::-1])
    generate = partial(pipelines.generate_images, pipeline, options, [PROMPT] * count, range(count), masks)
    if IS_GPU or workload.compile_mode != "none":
        generate()
    return count / measure_seconds(generate)


def _create_paper_model(pipeline: Any) -> AdaptedDenoiser:
    family = StableDiffusion(pipeline.config, pipeline.scheduler.config)
    shapes = AdapterShapes.from_denoiser(family, pipeline.unet, AdapterSettings())
    return AdaptedDenoiser(family, pipeline.unet, Adapter(get_condition("horizon"), shapes), DEVICE)


def _predict_with_anchor(
    model: AdaptedDenoiser, has_anchor: bool, latents: Tensor, timesteps: Tensor, tokens: Tensor
) -> Tensor:
    inputs = model.adapter.encode_batch([COMPOSITION], tokens[:, 0], [0])
    condition_mask = torch.tensor([has_anchor], device=DEVICE)
    return model(latents, timesteps, PromptEmbeddings.from_tokens(tokens), inputs, condition_mask)
