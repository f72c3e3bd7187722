"""Upscales an image of any size by two, one batch of tiles at a time."""

import warnings
from itertools import batched
from pathlib import Path
from typing import Self

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch.utils.data import default_collate

from anchorcomp.model.base import Base
from anchorcomp.model.checkpoint import compute_base_digest
from anchorcomp.refine.model import Refiner, read_refiner
from anchorcomp.refine.tiles import TileSource, blend_tile, iter_tiles
from anchorcomp.utils.device import select_dtype, translate_oom_error
from anchorcomp.utils.errors import require
from anchorcomp.utils.hub import is_local_path

MAX_BATCH_PIXELS = 256 * 256  # smaller tiles are batched up to this output area


class Upscaler:
    """Applies `refiner` to tiles whose side in the output is `tile_size`."""

    def __init__(self, base: Base, refiner: Refiner, tile_size: int) -> None:
        self.base, self.refiner, self.tile_size = base, refiner, tile_size

    @classmethod
    def load(cls, base: Base, refiner_dir: Path, *, precision: str = "auto") -> Self:
        """Load the refiner in `refiner_dir` onto a new copy of the UNet of `base`."""
        config, weights = read_refiner(Path(refiner_dir))
        with torch.random.fork_rng([]):  # new modules sample their initial weights
            refiner = Refiner(base, config.ablation, select_dtype(base.device, precision))
        refiner.adapter.load_weights(
            weights,
            f"{refiner_dir} does not fit this base. Use the one that it was trained on, {config.base}.",
        )
        if is_local_path(config.base) and compute_base_digest(str(base.directory)) != config.base_digest:
            warnings.warn(f"{refiner_dir} was trained on another base than {base.directory}.", stacklevel=2)
        return cls(base, refiner, config.tile)

    @translate_oom_error("upscaling", "Train the refiner with a smaller refine.tile.")
    @torch.no_grad()
    def upscale(
        self, rgb: np.ndarray, prompt: str, seed: int, *, generated: bool = True, horizon: float | None = None
    ) -> np.ndarray:
        """Upscale uint8 `rgb`, [H, W, 3], to [2H, 2W, 3]. `horizon` is used if none is detected in `rgb`.

        Pass `generated=False` for a photo, so that its faint detail is not removed as sampling noise.
        """
        height, width = rgb.shape[:2]
        source = TileSource(rgb, seed, is_generated=generated, fallback_horizon=horizon)
        embedding = self.base.encode_prompt([prompt])
        output = np.zeros((2 * height, 2 * width, 3), np.uint8)
        batch_size = max(MAX_BATCH_PIXELS // self.tile_size**2, 1)
        for batch in batched(iter_tiles(width, height, self.tile_size // 2), batch_size):
            inputs = default_collate([source.create_inputs(tile) for tile, _ in batch])
            upscaled = self.refiner.upscale_tiles(
                send_to_device(inputs, self.base.device), embedding.select([0] * len(batch))
            )
            require(
                bool(upscaled.isfinite().all()),
                "Upscaling gave an image that is not finite. Check the weights of the base and the refiner.",
            )
            for (tile, alpha), pixels in zip(batch, upscaled.movedim(1, -1).cpu().numpy(), strict=True):
                blend_tile(output, tile, alpha, (pixels + 1) * 127.5)
        return output
