"""Trains a sky map network on a weighted mixture of examples, and labels images with a teacher."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import Dataset

from anchorcomp.detectors.skyline import compute_sky_edges
from anchorcomp.model.base import Base
from anchorcomp.training.detector.augment import augment_batch
from anchorcomp.training.detector.datasets import EXAMPLE_SIZE, QUANTILES, SkylineExamples
from anchorcomp.training.trainer import OptimizationConfig, Trainer
from anchorcomp.utils.device import get_default_device
from anchorcomp.utils.progress import Progress

type Mixture = Sequence[tuple[SkylineExamples, float]]  # each set with its expected fraction of a batch

_SCHEDULE_STEPS, _WARMUP_STEPS = 1000, 40  # the schedule follows the clock, so only their ratio matters
_EDGE_WEIGHT = 3.0
_LABEL_BATCH_SIZE = 8


class _MixtureIndices(Dataset[Tensor]):
    """An unbounded sequence of random indices into the concatenated examples of a mixture."""

    def __init__(self, mixture: Mixture) -> None:
        self._counts = np.array([len(examples.images) for examples, _ in mixture])
        weights = np.array([fraction for _, fraction in mixture])
        self._probabilities = weights / weights.sum()

    def __getitem__(self, index: int) -> Tensor:
        rng = np.random.default_rng(index)
        source = rng.choice(len(self._counts), p=self._probabilities)
        return torch.tensor(self._counts[:source].sum() + rng.integers(self._counts[source]))


def train_network(
    network: nn.Module,
    optimizer: torch.optim.Optimizer,
    mixture: Mixture,
    progress: Progress,
    *,
    input_size: int,
    batch_size: int,
    seconds: float,
    learning_rate: float,
    bases: Sequence[Base] = (),
    photometric_fraction: float = 1.0,
    use_bf16: bool = True,
) -> None:
    """Train `network` in place for `seconds`, with all of `mixture` in device memory.

    `photometric_fraction` of each batch gets lighting and blur augmentation. `bases` supply VAEs.
    """
    trainer = Trainer(progress)
    images = torch.cat([torch.from_numpy(examples.images).to(trainer.device) for examples, _ in mixture])
    skylines = torch.cat([torch.from_numpy(examples.skylines).to(trainer.device) for examples, _ in mixture])
    network.to(trainer.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def compute_loss(indices: Tensor) -> Tensor:
        pixels, targets = augment_batch(
            images[indices].permute(0, 3, 1, 2), skylines[indices], input_size, photometric_fraction, bases
        )
        with _enable_autocast(trainer.device, use_bf16):
            sky_maps = network(pixels.contiguous(memory_format=torch.channels_last))
        return compute_sky_loss(sky_maps.float(), targets)

    config = OptimizationConfig(
        steps=_SCHEDULE_STEPS,
        warmup_steps=_WARMUP_STEPS,
        seconds=seconds,
        batch_size=batch_size,
        learning_rate=learning_rate,
    )
    step_count = trainer.fit(network, compute_loss, optimizer, _MixtureIndices(mixture), config)
    progress.log(f"Trained for {step_count:,} steps of {batch_size} images.")
    network.eval()


def compute_sky_loss(sky_maps: Tensor, targets: Tensor) -> Tensor:
    """Return the mean cross-entropy per cell, with a higher weight on cells near the skyline."""
    nearby = F.avg_pool2d(targets[:, None], (7, 1), stride=1, padding=(3, 0), count_include_pad=False)[:, 0]
    weight = 1 + _EDGE_WEIGHT * 4 * nearby * (1 - nearby)
    return F.binary_cross_entropy_with_logits(sky_maps, targets, weight=weight)


@torch.inference_mode()
def label_images(teacher: nn.Module, images: np.ndarray, input_size: int) -> SkylineExamples:
    """Return `images` with one skyline for each of `QUANTILES` of the teacher's sky probability.

    That is averaged over the image and its mirror image.
    """
    device, thresholds = get_default_device(), torch.tensor(QUANTILES).logit()[:, None, None]
    skylines = []
    for batch in torch.from_numpy(images).split(_LABEL_BATCH_SIZE):
        pixels = batch.to(device).permute(0, 3, 1, 2) / 255
        pixels = F.interpolate(pixels, input_size, mode="bilinear", antialias=True)
        with _enable_autocast(device):
            sky_maps = (teacher(pixels) + teacher(pixels.flip(3)).flip(2)).float() / 2
        edges = compute_sky_edges((sky_maps.cpu()[:, None] - thresholds).numpy())  # [B, quantiles, columns]
        skylines.append(F.interpolate(torch.from_numpy(edges), EXAMPLE_SIZE, mode="linear"))
    return SkylineExamples(images, torch.cat(skylines).numpy())


def _enable_autocast(device: torch.device, use_bf16: bool = True) -> torch.autocast:
    """Return a bfloat16 autocast context, disabled unless `device` supports that type natively."""
    is_native = device.type == "cuda" or torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.autocast(device.type, torch.bfloat16, enabled=use_bf16 and is_native)
