"""The networks that turn a condition's inputs into tokens, for the attention branches.

Each maps a dict of named, batched inputs to tokens, [B, N, width].
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

_VALUE_COUNT = 4  # of an anchor or a box
_HIDDEN_WIDTH = 256


def compute_fourier_features(values: Tensor, frequency_count: int) -> Tensor:
    """Map [..., V] to [..., V + 2 V F]: `values`, then each one's sines and cosines of 2 pi 2^k x."""
    angles = values[..., None] * (2 * math.pi * 2.0 ** torch.arange(frequency_count, device=values.device))
    return torch.cat([values, torch.cat([angles.sin(), angles.cos()], dim=-1).flatten(-2)], dim=-1)


class FourierEncoder(nn.Module):
    """The anchor paper's AnchorProjModel (Table 1), with `token_count` tokens for each vector of values."""

    def __init__(self, width: int, frequency_count: int, token_count: int) -> None:
        super().__init__()
        self.frequency_count, self.token_count = frequency_count, token_count
        self.mlp = nn.Sequential(
            nn.Linear(_VALUE_COUNT * (1 + 2 * frequency_count), _HIDDEN_WIDTH),
            nn.GELU(),
            nn.LayerNorm(_HIDDEN_WIDTH),
            nn.Linear(_HIDDEN_WIDTH, token_count * width),
        )
        self.norm = nn.LayerNorm(width)
        for layer in self.mlp:
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)

    def project_values(self, values: Tensor) -> Tensor:
        """Map [..., 4] to [..., token_count, width], before the last norm."""
        features = compute_fourier_features(values, self.frequency_count)
        return self.mlp(features).unflatten(-1, (self.token_count, -1))


class AnchorEncoder(FourierEncoder):
    """Encodes the input `anchor`, [B, 4]."""

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        return self.norm(self.project_values(inputs["anchor"]))


class BoxEncoder(FourierEncoder):
    """Encodes the inputs `box` and `anchor`, each [B, 4]. The tokens of one that is absent are zero."""

    def __init__(self, width: int, frequency_count: int, token_count: int, horizon: AnchorEncoder) -> None:
        super().__init__(width, frequency_count, token_count)
        self.horizon = horizon

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        box_tokens = self.norm(self.project_values(inputs["box"])) * (inputs["box"][:, 2, None, None] > 0)
        return torch.cat([box_tokens, self.horizon(inputs) * (inputs["anchor"][:, 1, None, None] > 0)], dim=1)


class RegionEncoder(FourierEncoder):
    """Encodes the inputs `classes`, [B, N], and `boxes`, [B, N, 4], where `token_mask` is true."""

    def __init__(self, width: int, frequency_count: int, class_count: int) -> None:
        super().__init__(width, frequency_count, 1)
        self.embedding = nn.Embedding(class_count, width)

    @torch.no_grad()
    def initialize_classes(self, name_embeddings: Tensor) -> None:
        """Add the standardised `name_embeddings`, [classes, width], which helps rare classes."""
        centred = name_embeddings - name_embeddings.mean(0)
        self.embedding.weight.add_(centred / centred.std().clamp_min(1e-6))

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        tokens = self.embedding(inputs["classes"]) + self.project_values(inputs["boxes"])[:, :, 0]
        return self.norm(tokens) * inputs["token_mask"][..., None]
