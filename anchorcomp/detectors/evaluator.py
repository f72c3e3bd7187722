"""The evaluator: a small packaged head on frozen DINOv2, independent of the network that labels photos."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from anchorcomp.composition.types import SKYLINE_COLUMNS, Detection
from anchorcomp.detectors import dinov2
from anchorcomp.detectors.skyline import ROWS, SIZE, compute_sky_edges, decode_sky_map

_HYSTERESIS_LOGIT = 1.5  # the largest that finds no horizon in the validation photos without sky
_HYSTERESIS_MARGIN = 0.05  # above the edge, as a fraction of the height


def create_conv_block(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1
) -> nn.Sequential:
    """Return a convolution with batch normalization and ReLU."""
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    )


class SkyMapDecoder(nn.Module):
    """Merges a feature pyramid from coarse to fine into a sky map."""

    def __init__(self, channels: Sequence[int]) -> None:
        """`channels` lists the levels from the finest, which is SKYLINE_COLUMNS square, halving in size."""
        super().__init__()
        self.narrow = nn.ModuleList(map(create_conv_block, channels[1:], channels[:-1], [1] * len(channels)))
        self.merge = nn.ModuleList(create_conv_block(width, width) for width in channels[:-1])
        self.out = nn.Conv2d(channels[0], ROWS // SKYLINE_COLUMNS, 3, padding=1)

    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        """Return sky maps, [B, ROWS, SKYLINE_COLUMNS]."""
        x = levels[-1]
        for level in reversed(range(len(self.merge))):
            coarse = F.interpolate(self.narrow[level](x), scale_factor=2.0)
            x = self.merge[level](levels[level] + coarse)
        # The channels of a cell are its sub-rows.
        return self.out(x).transpose(1, 2).reshape(-1, ROWS, SKYLINE_COLUMNS)


class EvaluatorHead(nn.Module):
    """Classifies sky from DINOv2's 16x16 patches, and locates its edge with two levels of pixel features."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(create_conv_block(3, 24, stride=2), create_conv_block(24, 24))
        self.middle = nn.Sequential(create_conv_block(24, 48, stride=2), create_conv_block(48, 48))
        self.coarse = nn.Sequential(
            nn.Dropout2d(0.1),
            create_conv_block(len(dinov2.LAYERS) * dinov2.WIDTH, 96, kernel_size=1),
            create_conv_block(96, 96),
            create_conv_block(96, 96),
        )
        self.decoder = SkyMapDecoder((24, 48, 96))

    def forward(self, pixels: Tensor, patches: Tensor | None = None) -> Tensor:
        """Return the sky maps of `pixels`. `patches` are computed with `dinov2.encode` unless given."""
        if patches is None:
            _, patches = dinov2.encode_pixels(pixels)
        fine = self.fine(
            F.interpolate(dinov2.normalize_pixels(pixels), SIZE, mode="bilinear", antialias=True)
        )
        return self.decoder([fine, self.middle(fine), self.coarse(patches)])


def apply_hysteresis(sky_map: np.ndarray) -> np.ndarray:
    """Lower the threshold for sky well above a probable edge, and keep it near the edge itself.

    The head is uncertain inside a smooth sky with a VAE's faint ripples, even where its lower edge is clear.
    """
    heights = (np.arange(ROWS)[:, None] + 0.5) / ROWS
    is_above = heights < compute_sky_edges(sky_map + _HYSTERESIS_LOGIT) - _HYSTERESIS_MARGIN
    return np.where(is_above, sky_map + _HYSTERESIS_LOGIT, sky_map)


class Dinov2Evaluator:
    min_side: int | None = dinov2.SIZE

    def __init__(self, weights_path: Path) -> None:
        self._head = EvaluatorHead().to(dinov2.load_backbone().device).eval()
        self._head.load_state_dict(load_file(weights_path))

    def __call__(self, rgb: np.ndarray) -> Detection:
        return self.detect_with_features([rgb])[0][0]

    @torch.no_grad()
    def detect_with_features(self, images: Sequence[np.ndarray]) -> tuple[list[Detection], np.ndarray]:
        """Return the detections of `images` and their class tokens, from one pass of the backbone."""
        sky_maps, features = list[np.ndarray](), []
        for pixels in dinov2.iter_batches(images):
            tokens, patches = dinov2.encode_pixels(pixels)
            sky_maps += map(apply_hysteresis, self._head(pixels, patches).cpu().numpy())
            features += list(tokens.cpu().numpy())
        detections = list(map(decode_sky_map, sky_maps, images))
        return detections, np.array(features, np.float32).reshape(-1, dinov2.WIDTH)
