"""Our trainer against a tuned peft LoRA loop on a real architecture, with their steps interleaved."""

from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
from peft import LoraConfig
from torch import Tensor
from torch.nn.functional import mse_loss
from torch.utils.data import Dataset

from anchorcomp.model.base import convert_to_channels_last
from anchorcomp.model.compilation import compile_denoiser
from anchorcomp.model.shared_weights import create_frozen_copy
from anchorcomp.model.types import PromptEmbeddings
from anchorcomp.steering.injection import AdaptedDenoiser
from anchorcomp.training.datasets import DenoisingExample, DenoisingLoss
from anchorcomp.training.trainer import OptimizationConfig, Trainer
from benchmarks.speed.architectures import Architecture
from benchmarks.speed.peers import COMPOSITION, create_training_step
from benchmarks.speed.results import Measurement
from benchmarks.speed.workload import (
    DEVICE,
    DTYPE,
    IS_GPU,
    META,
    ProgressTimer,
    count_operations,
    measure_matrix_product,
    measure_seconds,
    read_clock,
    read_peak_memory,
)

LORA_RANK = 16
STEPS_PER_ROUND = 5 if IS_GPU else 1  # the host queues a GPU's next step while the previous one runs


class RepeatedExample(Dataset[DenoisingExample]):
    """One random example in host memory, as the cache would supply it."""

    def __init__(self, architecture: Architecture, model: AdaptedDenoiser) -> None:
        shape = (architecture.family.get_latent_channels(model.denoiser), *architecture.train_grid)
        self._example = DenoisingExample(
            latent=torch.randn(shape),
            noise=torch.randn(shape),
            noise_level=torch.tensor(0.5),
            prompt=architecture.create_prompts(model.denoiser, 1, torch.device("cpu")),
            inputs=model.adapter.condition.encode_composition(COMPOSITION),
            condition_mask=torch.tensor(True),
            crop=torch.zeros(6),
        )

    def __getitem__(self, index: int) -> DenoisingExample:
        return self._example


class InterleavingTimer(ProgressTimer):
    """Runs a round of the peer's steps after each of ours, so that both meet the same machine load."""

    def __init__(self, create_peer_step: Callable[[], Callable[[], None]]) -> None:
        super().__init__()
        self._create_peer_step = create_peer_step
        self._run_peer_step: Callable[[], None] | None = None
        self._start_time = 0.0
        self.our_peak_gb = 0.0
        self.rounds: list[tuple[float, float, float]] = []  # our seconds, the peer's, and the matrix rate

    def __call__(self, unit: str, done: int, total: int, **values: float) -> None:
        if done % STEPS_PER_ROUND:
            return
        our_seconds, is_warm_up = read_clock() - self._start_time, self._run_peer_step is None
        if self._run_peer_step is None:
            self.our_peak_gb, self._run_peer_step = read_peak_memory(), self._create_peer_step()
        run_step = self._run_peer_step
        peer_seconds = measure_seconds(lambda: [run_step() for _ in range(STEPS_PER_ROUND)])
        if not is_warm_up:
            self.rounds.append((our_seconds, peer_seconds, measure_matrix_product()))
        self._start_time = read_clock()


def compare_training(architecture: Architecture, round_count: int, compile_mode: str) -> Measurement:
    """Return images a second of both sides, their counted operations, and a matrix product's rate."""
    denoiser = architecture.create_denoiser(DEVICE)
    peer_denoiser = create_frozen_copy(denoiser, DTYPE)
    model = architecture.create_model(denoiser)
    compile_denoiser(denoiser, compile_mode)

    def create_peer_step() -> Callable[[], None]:
        compute_loss = _prepare_lora_loss(architecture, peer_denoiser, architecture.batch_size)
        convert_to_channels_last(peer_denoiser)
        compile_denoiser(peer_denoiser, compile_mode)
        return create_training_step(peer_denoiser, compute_loss)

    timer = InterleavingTimer(create_peer_step)
    Trainer(timer).fit(
        model.adapter,
        DenoisingLoss(model, model.schedule, 0),
        torch.optim.AdamW(model.adapter.parameters(), fused=True),
        RepeatedExample(architecture, model),
        OptimizationConfig(
            steps=(round_count + 1) * STEPS_PER_ROUND,
            batch_size=architecture.batch_size,
            learning_rate=1e-4,
            warmup_steps=0,
        ),
    )
    ratios = [peer_seconds / our_seconds for our_seconds, peer_seconds, _ in timer.rounds]
    our_seconds, peer_seconds, matrix_rate = map(median, zip(*timer.rounds, strict=True))
    image_count = architecture.batch_size * STEPS_PER_ROUND
    return {
        "ratio": median(ratios),
        "lowest_ratio": min(ratios),
        "highest_ratio": max(ratios),
        "our_images_per_second": image_count / our_seconds,
        "peer_images_per_second": image_count / peer_seconds,
        "matrix_tflop_per_second": matrix_rate / 1e12,
        "our_peak_gb": timer.our_peak_gb,
    } | count_training_operations(architecture)


def count_training_operations(architecture: Architecture) -> Measurement:
    """Return the TFLOP of one image in our training step and in the peer's."""
    model = architecture.create_model(architecture.create_denoiser(META))
    example = RepeatedExample(architecture, model)[0]
    inputs = {name: tensor[None].to(META) for name, tensor in example.inputs.items()}
    predict = partial(
        model.forward,
        example.latent[None].to(META),
        torch.ones(1, device=META),
        architecture.create_prompts(model.denoiser, 1, META),
        inputs,
        example.condition_mask[None].to(META),
    )
    compute_lora_loss = _prepare_lora_loss(architecture, architecture.create_denoiser(META), 1)
    return {
        "our_tflop": count_operations(lambda: predict().sum().backward()) / 1e12,
        "peer_tflop": count_operations(lambda: compute_lora_loss().backward()) / 1e12,
    }


def _prepare_lora_loss(architecture: Architecture, denoiser: Any, batch_size: int) -> Callable[[], Tensor]:
    """Add a float32 LoRA to `denoiser`, and return its loss on latents and text that are on its device."""
    family, device, dtype = architecture.family, denoiser.device, denoiser.dtype
    denoiser.requires_grad_(False).train()
    denoiser.add_adapter(
        LoraConfig(r=LORA_RANK, lora_alpha=LORA_RANK, target_modules=list(architecture.lora_layers))
    )
    for parameter in denoiser.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    schedule = family.create_schedule().to(device)
    latents = torch.randn(
        batch_size, family.get_latent_channels(denoiser), *architecture.train_grid, device=device
    )
    prompts = architecture.create_prompts(denoiser, batch_size, device)
    prompts = PromptEmbeddings.from_tokens(prompts.tokens.to(dtype))

    def compute_loss() -> Tensor:
        noise = torch.randn_like(latents)
        timesteps = schedule.get_timesteps(torch.rand(batch_size, device=device))
        noisy = schedule.add_noise(latents, noise, timesteps).to(dtype)
        prediction = family.predict(denoiser, noisy, timesteps, prompts)
        return mse_loss(prediction.float(), schedule.get_target(latents, noise, timesteps))

    return compute_loss
