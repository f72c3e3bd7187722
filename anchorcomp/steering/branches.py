"""The trainable layers of an adapter, and the functions that apply their tensors inside a denoiser.

A layer computes all that does not depend on the denoiser's activations once for a batch. The functions then
take plain tensors, so a compiled denoiser does not recompile for another request or adapter.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention

from anchorcomp.composition.types import Grid
from anchorcomp.conditions.base import Condition, Inputs

NOISE_FEATURE_COUNT = 4
_GATE_SCALE = 8.0  # of unit-norm activations; makes the gate's learning rate independent of the layer's width


class LoraLayer(nn.Module):
    """A low-rank update of a linear layer (Hu et al., 2021), with peft's tensor names and initialisation."""

    def __init__(self, in_features: int, out_features: int, rank: int) -> None:
        super().__init__()
        self.lora_A = nn.Linear(in_features, rank, bias=False)
        self.lora_B = nn.Linear(rank, out_features, bias=False)
        nn.init.zeros_(self.lora_B.weight)


class LowRankLinear(nn.Module):
    def __init__(self, in_features: int, out_features: int, rank: int) -> None:
        super().__init__()
        self.down = nn.Linear(in_features, min(rank, in_features, out_features), bias=False)
        self.up = nn.Linear(self.down.out_features, out_features, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.up(self.down(tokens))


class AttentionBranch(nn.Module):
    """One cross-attention layer's keys and values for the condition's tokens. `rank` 0 is full rank."""

    def __init__(self, text_width: int, channels: int, rank: int) -> None:
        super().__init__()
        self.to_k, self.to_v = (
            LowRankLinear(text_width, channels, rank) if rank else nn.Linear(text_width, channels, bias=False)
            for _ in range(2)
        )

    @torch.no_grad()
    def copy_text_projections(self, attention: nn.Module) -> None:
        """Initialise from `attention`'s text keys and values, by truncated SVD if the rank is lower."""
        for name, projection in (("to_k", self.to_k), ("to_v", self.to_v)):
            weight = attention.get_submodule(name).get_parameter("weight").float()
            if isinstance(projection, LowRankLinear):
                left, singular_values, right = torch.linalg.svd(weight, full_matrices=False)
                rank = projection.down.out_features
                projection.up.weight.copy_(left[:, :rank] * singular_values[:rank])
                projection.down.weight.copy_(right[:rank])
            else:
                projection.weight.copy_(weight)


def compute_attention(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, heads: int) -> Tensor:
    """Return the second term of the anchor paper's Eq. 1. `query` and the result are [B, positions, C]."""
    query, keys, values = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in (query, keys, values))
    mask = None if bias is None else bias.to(query.dtype)
    attended = scaled_dot_product_attention(query, keys.to(query.dtype), values.to(query.dtype), mask)
    return attended.transpose(1, 2).flatten(2)


class RegionNetwork(nn.Module):
    """Turns a condition's regions into `feature_count` features at each cell of a grid."""

    def __init__(self, region_type_count: int, feature_count: int) -> None:
        super().__init__()
        self.embedding = nn.Parameter(torch.randn(region_type_count, feature_count))
        self.layers = nn.Sequential(
            nn.Conv2d(feature_count, feature_count, 4, stride=2, padding=1, padding_mode="replicate"),
            nn.SiLU(),
            nn.Conv2d(feature_count, feature_count, 1),
        )

    def forward(self, condition: Condition, inputs: Inputs, grid: Grid) -> Tensor:
        """Return [B, rows, columns, features]. Rasterising at twice `grid` resolves edges within a cell."""
        regions = condition.embed_regions(inputs, (2 * grid[0], 2 * grid[1]), self.embedding)
        return self.layers(regions).permute(0, 2, 3, 1).contiguous()


class ResidualWeights(NamedTuple):
    gate: Tensor  # [features, C]
    noise_gate: Tensor  # [features, NOISE_FEATURE_COUNT]
    up: Tensor  # [C, features]


class ResidualBranch(nn.Module):
    """Adds a gated function of the region features to one layer's output. Untrained, it adds zero."""

    def __init__(self, channels: int, feature_count: int) -> None:
        super().__init__()
        self.gate = nn.Parameter(0.05 * torch.randn(feature_count, channels))
        self.noise_gate = nn.Parameter(torch.zeros(feature_count, NOISE_FEATURE_COUNT))
        self.up = nn.Parameter(torch.zeros(channels, feature_count))

    def prepare_weights(self, dtype: torch.dtype) -> ResidualWeights:
        """Return the tensors for a denoiser that computes in `dtype`."""
        return ResidualWeights(self.gate.to(dtype), self.noise_gate, self.up.to(dtype))


def compute_noise_features(noise_levels: Tensor) -> Tensor:
    """Map `noise_levels`, from 0 to 1, to [B, 1, NOISE_FEATURE_COUNT]. High powers resolve early steps."""
    levels = noise_levels.float().reshape(-1, 1, 1)
    return torch.cat([torch.ones_like(levels), levels, levels**4, levels**16], dim=2)


def compute_residual(
    tokens: Tensor, features: Tensor, noise_features: Tensor, weights: ResidualWeights
) -> Tensor:
    """Return what to add to `tokens`, [B, N, C], given `features`, [B, rows, columns, F].

    The result is proportional to each token's root mean square, so it suits activations of any scale.
    """
    norms = torch.linalg.vector_norm(tokens.detach(), dim=-1, keepdim=True, dtype=torch.float32) + 1e-6
    gates = linear(tokens, weights.gate.to(tokens.dtype)) * (_GATE_SCALE / norms)
    gated = features.flatten(1, 2) * (1 + gates + linear(noise_features, weights.noise_gate))
    return linear((gated * norms * tokens.shape[-1] ** -0.5).to(tokens.dtype), weights.up.to(tokens.dtype))
