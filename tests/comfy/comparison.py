"""Compares predictions inside a host with those of our sampler."""

import torch


def compute_relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def record_predictions(monkeypatch, scheduler_class):
    """Return a list that receives the guided prediction of each step of our sampler."""
    predictions, original_step = [], scheduler_class.step

    def record_step(scheduler, prediction, *args, **kwargs):
        predictions.append(prediction)
        return original_step(scheduler, prediction, *args, **kwargs)

    monkeypatch.setattr(scheduler_class, "step", record_step)
    return predictions


def sample_noise(sampler, grid, seeds):
    """Return the noise from which `sampler` starts each of `seeds`."""
    family = sampler.base.family
    channels = family.get_latent_channels(sampler.model.denoiser)
    return torch.cat(
        [family.sample_noise(channels, grid, torch.Generator().manual_seed(seed)) for seed in seeds]
    )
