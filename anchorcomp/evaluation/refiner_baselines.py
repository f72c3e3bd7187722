"""The upscaling methods that the refiner is compared with."""

import cv2
import numpy as np
import torch
from diffusers import AutoPipelineForImage2Image
from PIL import Image

from anchorcomp.model.base import Base
from anchorcomp.model.checkpoint import NO_SAFETY_CHECKER
from anchorcomp.utils.device import select_dtype, translate_oom_error

SCHEDULE_STEPS = 20  # of the whole schedule; `strength` is the fraction that runs


def upscale_bicubic(rgb: np.ndarray) -> np.ndarray:
    return cv2.resize(rgb, None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC)


class ImageToImage:
    """The stock image-to-image pipeline of `base_source`, on the whole bicubic image and with no adapter."""

    def __init__(self, base_source: str, strength: float, guidance: float) -> None:
        base = Base(base_source)
        dtype = select_dtype(base.device)
        unet = base.load_denoiser(dtype)
        unet.register_to_config(sample_size=64)  # unused, but validated; a stored small base may lack it
        options = NO_SAFETY_CHECKER if base.family.name == "sd1" else {"add_watermarker": False}
        self.pipeline = AutoPipelineForImage2Image.from_pretrained(
            base.directory,
            unet=unet,
            dtype=dtype,
            variant=base.checkpoint.find_variant(set(base.checkpoint.networks) - {"unet"}),
            use_safetensors=True,
            **options,
        ).to(base.device)
        self.pipeline.set_progress_bar_config(disable=True)
        self.strength, self.guidance = strength, guidance

    @translate_oom_error("running the untiled image-to-image baseline", "Omit it with refine.strengths=[].")
    def upscale(self, rgb: np.ndarray, prompt: str, seed: int) -> np.ndarray:
        output = self.pipeline(
            prompt,
            image=Image.fromarray(upscale_bicubic(rgb)),
            strength=self.strength,
            num_inference_steps=SCHEDULE_STEPS,
            guidance_scale=self.guidance,
            generator=torch.Generator().manual_seed(seed),
        )
        return np.array(output.images[0])
