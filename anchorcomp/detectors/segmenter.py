"""The segmenter that measures layouts: a small U-Net on pixels and, optionally, frozen DINOv2 features."""

from pathlib import Path

import cv2
import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from anchorcomp.detectors import dinov2
from anchorcomp.detectors.assets import PACKAGED_WEIGHTS
from anchorcomp.detectors.evaluator import EvaluatorHead, create_conv_block
from anchorcomp.detectors.saliency import resize_image
from anchorcomp.detectors.segmenter_config import (
    DINOV2,
    PIXELS,
    SEGMENTER_DIRECTORY,
    SKY_MAP,
    WEIGHTS_FILE,
    SegmenterConfig,
)
from anchorcomp.utils.device import get_default_device

_WIDTHS = {PIXELS: (16, 32, 48, 64), DINOV2: (64, 64, 128, 128)}  # at a half to a sixteenth of the size
_PATCH_LEVEL = 2


class SegmenterNetwork(nn.Module):
    """Scores classes only at the requested points, so that a thousand classes fit in memory."""

    def __init__(self, config: SegmenterConfig) -> None:
        super().__init__()
        widths = _WIDTHS[config.kind]
        self.down = nn.ModuleList(
            nn.Sequential(create_conv_block(in_channels, width, stride=2), create_conv_block(width, width))
            for in_channels, width in zip((3, *widths), widths, strict=False)
        )
        self.patches = None
        if config.kind == DINOV2:
            self.patches = create_conv_block(
                len(dinov2.LAYERS) * dinov2.WIDTH, widths[_PATCH_LEVEL], kernel_size=1
            )
        self.narrow = nn.ModuleList(map(create_conv_block, widths[1:], widths[:-1], [1] * len(widths)))
        self.merge = nn.ModuleList(create_conv_block(width, width) for width in widths[:-1])
        self.classify = nn.Linear(widths[0], len(config.classes) + config.background)

    def forward(self, pixels: Tensor, points: Tensor) -> Tensor:
        """Return logits [B, N, classes] of `pixels`, [B, 3, H, W], at `points`, [B, N, 2] in -1..1."""
        levels = [dinov2.normalize_pixels(pixels)]
        for level, block in enumerate(self.down):
            levels.append(block(levels[-1]))
            if level == _PATCH_LEVEL and self.patches is not None:
                square = F.interpolate(pixels, dinov2.SIZE, mode="bilinear", antialias=True)
                levels[-1] = _add_upsampled(levels[-1], self.patches(dinov2.encode_pixels(square)[1]))
        x = levels[-1]
        for level in reversed(range(len(self.merge))):
            x = self.merge[level](_add_upsampled(levels[level + 1], self.narrow[level](x)))
        features = F.grid_sample(x, points[:, None], padding_mode="border", align_corners=False)
        return self.classify(features[:, :, 0].mT)


def _add_upsampled(fine: Tensor, coarse: Tensor) -> Tensor:
    return fine + F.interpolate(coarse, fine.shape[2:], mode="bilinear")


class Segmenter:
    def __init__(self, output_directory: Path) -> None:
        self.config = SegmenterConfig.read(output_directory)
        self._device = get_default_device()
        uses_sky_map = self.config.kind == SKY_MAP
        self._network = (
            (EvaluatorHead() if uses_sky_map else SegmenterNetwork(self.config)).to(self._device).eval()
        )
        self._network.load_state_dict(
            load_file(
                PACKAGED_WEIGHTS["dinov2"]
                if uses_sky_map
                else output_directory / SEGMENTER_DIRECTORY / WEIGHTS_FILE
            )
        )

    @torch.no_grad()
    def __call__(self, rgb: np.ndarray) -> np.ndarray:
        """Return each pixel's class index, [height, width]. Background has the index after the last class."""
        config = self.config
        if config.kind == SKY_MAP:
            logits = self._network(next(dinov2.iter_batches([rgb])))[0].cpu().numpy()
            is_sky = cv2.resize(logits, (config.width, config.height)) > 0
            return np.where(is_sky, config.classes.index("sky"), config.classes.index("other"))
        pixels = torch.from_numpy(resize_image(rgb, config.width, config.height)).permute(2, 0, 1) / 255
        points = compute_cell_centres(np.arange(config.width * config.height), config)
        scores = self._network(pixels[None].to(self._device), points[None].to(self._device))
        return scores.argmax(-1).view(config.height, config.width).cpu().numpy()


def compute_cell_centres(indices: np.ndarray, config: SegmenterConfig) -> torch.Tensor:
    """Return the (x, y) in -1..1 of `indices` into the flattened segmentation grid."""
    rows, columns = np.divmod(indices, config.width)
    fractions = np.stack([(columns + 0.5) / config.width, (rows + 0.5) / config.height], axis=1)
    return torch.from_numpy(2 * fractions - 1).float()
