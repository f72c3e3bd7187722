"""The refiner on a tiny base of SDXL's classes."""

import numpy as np

from anchorcomp.evaluation.refiner_baselines import ImageToImage, upscale_bicubic
from anchorcomp.model.base import Base
from anchorcomp.refine.model import read_refiner
from anchorcomp.refine.upscaler import Upscaler


def test_refiner_trains_and_upscales_like_image_to_image(base_of, run_stages, tmp_path):
    base = str(base_of("sdxl"))
    arguments = f"""
        base={base} out={tmp_path} variant=baseline scenes.count=3 refine.steps=2 refine.batch=1
        refine.tile=80 train.gradient_checkpointing=true
    """  # the head's last layer starts at zero, so only the second step reaches the UNet
    run_stages("train", *arguments.split())
    config, weights = read_refiner(tmp_path / "adapters/refiner")
    assert config.tile == 80 and all(weight.any() for key, weight in weights.items() if "lora_B" in key)
    rgb = np.random.default_rng(0).integers(0, 256, (36, 64, 3), np.uint8)
    upscaled = Upscaler.load(Base(str(base)), tmp_path / "adapters/refiner").upscale(rgb, "desert", 0)
    assert 0 < np.abs(upscaled.astype(int) - upscale_bicubic(rgb)).mean() < 10
    assert ImageToImage(base, 0.05, 7.5).upscale(rgb, "desert", 0).shape == upscaled.shape == (72, 128, 3)
