"""The parts of an adapter that are fitted in closed form before training."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

from anchorcomp.composition.types import OUTLINE_POINTS, Grid
from anchorcomp.conditions.base import Condition, Inputs

_LATENT_RIDGE = 1e-4
_RELIEF_RIDGE = 0.1
_MIN_RELIEF = 0.002  # keeps the logarithm of a relief finite
_MAX_DEVIATIONS = 1.5  # of a sampled log relief from its prediction
_RELIEF_SCALE = 0.7  # the model adds further relief
_MAX_AMPLITUDE = 0.7  # as a fraction of the distance from the horizon to the frame's edge
_HARMONIC_COUNT = 8


class SkylinePrior(nn.Module):
    """Samples an outline around a requested horizon, with the relief of skylines under similar captions.

    Relief is the standard deviation of an outline's heights. Training uses each photo's outline instead, so
    the regions change exactly where the model has to generate an edge.
    """

    def __init__(self, text_width: int) -> None:
        super().__init__()
        self.slope: Tensor  # of the log relief on a prompt's mean token
        self.level: Tensor  # its intercept and residual standard deviation
        self.register_buffer("slope", torch.zeros(text_width))
        self.register_buffer("level", torch.zeros(2))

    @torch.no_grad()
    def fit(self, mean_tokens: Tensor, outlines: Tensor) -> None:
        """Fit a ridge regression of `outlines`, [N, OUTLINE_POINTS], on `mean_tokens`, [N, text_width]."""
        log_relief = (outlines.std(1) + _MIN_RELIEF).log().double()
        centred = (mean_tokens - mean_tokens.mean(0)).double()
        penalty = _RELIEF_RIDGE * centred.square().sum(0).mean() + 1e-6 * len(centred)
        gram = centred @ centred.T  # the dual form, whose size does not depend on text_width
        gram.diagonal().add_(penalty)
        slope = centred.T @ torch.linalg.solve(gram, log_relief - log_relief.mean())
        residuals = log_relief - mean_tokens.double() @ slope
        self.slope.copy_(slope)
        self.level.copy_(torch.stack([residuals.mean(), residuals.std(correction=0)]))

    def sample_outline(self, mean_token: Tensor, horizon_y: float, seed: int) -> np.ndarray:
        """Return OUTLINE_POINTS heights inside the frame, whose median is `horizon_y`."""
        normal_samples = np.random.default_rng(seed).standard_normal(2 * _HARMONIC_COUNT + 1)
        harmonics = np.arange(1, _HARMONIC_COUNT + 1)[:, None]
        angles = np.pi * harmonics * (np.arange(OUTLINE_POINTS) + 0.5) / OUTLINE_POINTS
        shape = normal_samples[1:] @ np.concatenate([np.cos(angles), np.sin(angles)] / harmonics**1.2)
        shape = (shape - np.median(shape)) / shape.std()
        gap = np.abs(shape).min()
        shape -= shape.clip(-gap, gap)  # makes the two middle heights equal, so tanh cannot move the median
        intercept, deviation = self.level.tolist()
        predicted = float(mean_token.to(self.slope) @ self.slope) + intercept
        relief = np.exp(predicted + deviation * normal_samples[0].clip(-_MAX_DEVIATIONS, _MAX_DEVIATIONS))
        offsets = shape * _RELIEF_SCALE * relief
        limits = _MAX_AMPLITUDE * np.where(offsets < 0, horizon_y, 1 - horizon_y) + 1e-6
        return (horizon_y + limits * np.tanh(offsets / limits)).astype(np.float32)


class LatentPrior(nn.Module):
    """The mean latent of each region type, which sampling adds to its initial noise.

    Stable Diffusion's noisiest training step still holds some of the photo's signal, and the model learns to
    rely on it (Everaert et al., 2024). Pure noise implies a false signal, which opposes the condition.
    """

    def __init__(self, region_type_count: int, channels: int) -> None:
        super().__init__()
        self.means: Tensor
        self.register_buffer("means", torch.zeros(region_type_count, channels))

    def fit(self, condition: Condition, examples: Iterable[tuple[Inputs, Tensor]]) -> None:
        """Solve least squares over `examples`: each one composition's inputs and its latent, [C, h, w]."""
        moments = torch.zeros_like(self.means, dtype=torch.float64)
        gram, cell_count = moments.new_zeros(len(moments), len(moments)), 0
        for inputs, latent in examples:
            batch = {name: tensor[None].to(self.means.device) for name, tensor in inputs.items()}
            grid = latent.shape[1], latent.shape[2]
            weights = condition.rasterize_regions(batch, grid).flatten(0, 2).double()
            types = condition.get_region_types(batch)[0]
            gram.index_put_((types[:, None], types), weights.T @ weights, accumulate=True)
            moments.index_add_(0, types, weights.T @ latent.flatten(1).T.to(weights))
            cell_count += len(weights)
        gram.diagonal().add_(_LATENT_RIDGE * cell_count)
        self.means.copy_(torch.linalg.solve(gram, moments))

    def forward(self, condition: Condition, inputs: Inputs, grid: Grid) -> Tensor:
        """Return the mean clean latents of a batch of `inputs`: [B, C, *grid]."""
        return condition.embed_regions(inputs, grid, self.means)
