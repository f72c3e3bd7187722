"""Noise schedules: how clean latents and noise are mixed, and what the denoiser predicts."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Self

import torch
from diffusers import DDPMScheduler
from torch import Tensor, nn

# The scheduler options that describe how a base was trained. All others describe one way of sampling it.
TRAINING_OPTIONS = (
    "num_train_timesteps", "beta_start", "beta_end", "beta_schedule", "trained_betas", "prediction_type",
    "rescale_betas_zero_snr", "steps_offset", "set_alpha_to_one",
)  # fmt: skip


class NoiseSchedule(nn.Module, ABC):
    """Defines `noisy = signal * clean + sigma * noise`.

    Latents are [B, C, h, w]. `timesteps` are [B] or a scalar, from 0 to `timestep_count`.
    """

    timestep_count: int

    @abstractmethod
    def get_timesteps(self, noise_levels: Tensor) -> Tensor:
        """Return the timesteps for `noise_levels`, which run from 0 (clean) to 1 (noisiest)."""

    @abstractmethod
    def get_coefficients(self, timesteps: Tensor) -> tuple[Tensor, Tensor]:
        """Return `signal` and `sigma`, each [B, 1, 1, 1]."""

    @abstractmethod
    def get_target(self, clean: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        """Return the prediction that the denoiser is trained to make."""

    @abstractmethod
    def predict_x0(self, noisy: Tensor, prediction: Tensor, timesteps: Tensor) -> Tensor:
        """Return the clean latents that `prediction` implies."""

    def get_loss_weight(self, timesteps: Tensor, exponent: float) -> Tensor | float:
        """Return the factor of the squared error, given `recipe.noise_weight` as `exponent`."""
        return 1.0

    def add_noise(self, clean: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        signal, sigma = self.get_coefficients(timesteps)
        return signal * clean + sigma * noise


class DiffusionSchedule(NoiseSchedule):
    """A variance-preserving schedule with discrete timesteps."""

    def __init__(self, alphas_cumprod: Tensor) -> None:
        super().__init__()
        self.timestep_count = len(alphas_cumprod)
        self.alphas_cumprod: Tensor
        self.register_buffer("alphas_cumprod", alphas_cumprod, persistent=False)

    @classmethod
    def from_config(cls, scheduler_config: Mapping[str, Any]) -> Self:
        return cls(DDPMScheduler.from_config(select_training_options(scheduler_config)).alphas_cumprod)

    def get_timesteps(self, noise_levels: Tensor) -> Tensor:
        return (noise_levels * self.timestep_count).long().clamp(max=self.timestep_count - 1)

    def get_coefficients(self, timesteps: Tensor) -> tuple[Tensor, Tensor]:
        alpha_bar = self.alphas_cumprod[timesteps.long().reshape(-1)].view(-1, 1, 1, 1)
        return alpha_bar.sqrt(), (1 - alpha_bar).sqrt()


class EpsilonSchedule(DiffusionSchedule):
    """The denoiser predicts the noise."""

    def get_target(self, clean: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        return noise

    def predict_x0(self, noisy: Tensor, prediction: Tensor, timesteps: Tensor) -> Tensor:
        signal, sigma = self.get_coefficients(timesteps)
        return (noisy - sigma * prediction) / signal

    def get_loss_weight(self, timesteps: Tensor, exponent: float) -> Tensor:
        """Return `alpha_bar ** -exponent`. An `exponent` of 1 gives the velocity loss."""
        return self.get_coefficients(timesteps)[0] ** (-2 * exponent)


class VelocitySchedule(DiffusionSchedule):
    """The denoiser predicts `signal * noise - sigma * clean` (Salimans and Ho, 2022)."""

    def get_target(self, clean: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        signal, sigma = self.get_coefficients(timesteps)
        return signal * noise - sigma * clean

    def predict_x0(self, noisy: Tensor, prediction: Tensor, timesteps: Tensor) -> Tensor:
        signal, sigma = self.get_coefficients(timesteps)
        return signal * noisy - sigma * prediction


class FlowSchedule(NoiseSchedule):
    """Rectified flow (Liu et al., 2022): `signal` is `1 - sigma`, and the prediction is `noise - clean`."""

    timestep_count = 1000

    def get_timesteps(self, noise_levels: Tensor) -> Tensor:
        return noise_levels.float() * self.timestep_count

    def get_coefficients(self, timesteps: Tensor) -> tuple[Tensor, Tensor]:
        sigma = timesteps.to(torch.float32).view(-1, 1, 1, 1) / self.timestep_count
        return 1 - sigma, sigma

    def get_target(self, clean: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        return noise - clean

    def predict_x0(self, noisy: Tensor, prediction: Tensor, timesteps: Tensor) -> Tensor:
        return noisy - self.get_coefficients(timesteps)[1] * prediction


def select_training_options(scheduler_config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `scheduler_config` that are in `TRAINING_OPTIONS`."""
    return {key: scheduler_config[key] for key in TRAINING_OPTIONS if key in scheduler_config}
