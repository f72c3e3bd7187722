"""A frozen text-to-image pipeline of any family, whose components load when first used."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from anchorcomp.utils.imports import accelerate_imports

with accelerate_imports():
    import diffusers
    import numpy as np
    import torch
    import transformers
    from diffusers.hooks import apply_group_offloading
    from diffusers.loaders.single_file_utils import SingleFileComponentError
    from diffusers.schedulers.scheduling_utils import KarrasDiffusionSchedulers
    from safetensors import SafetensorError
    from torch import Tensor

    # `from_config` imports every compatible scheduler, and outside this block they would load SciPy.
    for _scheduler_name in (*KarrasDiffusionSchedulers.__members__, "FlowMatchEulerDiscreteScheduler"):
        getattr(diffusers, _scheduler_name)

from anchorcomp.composition.types import Grid
from anchorcomp.model.checkpoint import Checkpoint
from anchorcomp.model.loras import Lora, merge_loras
from anchorcomp.model.shared_weights import create_frozen_copy
from anchorcomp.model.types import PromptEmbeddings
from anchorcomp.utils.device import get_default_device, select_dtype, translate_oom_error
from anchorcomp.utils.errors import UserError, require

MAX_UNTILED_PIXELS = 1_500_000  # of one call of the decoder; a larger image is decoded in tiles
_CPU_BATCH_PIXELS = 131_072  # of one call of the encoder on a CPU, where a larger batch is slower
_PROMPT_CACHE_SIZE = 64
_QUANTIZATION_OPTIONS: dict[str, dict[str, Any]] = {
    "bitsandbytes_4bit": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "bitsandbytes_8bit": {"load_in_8bit": True},
}

for _library in (diffusers, transformers):
    _library.utils.logging.disable_progress_bar()
# At every load of an AutoencoderTiny, these warn about a key that it saved and about its class.
for _logger in ("diffusers.configuration_utils", "diffusers.pipelines.pipeline_utils"):
    logging.getLogger(_logger).setLevel(logging.ERROR)


def convert_to_pixels(images: np.ndarray) -> Tensor:
    """Convert uint8 [B, H, W, 3] to float [B, 3, H, W] in [-1, 1]."""
    return torch.tensor(images).permute(0, 3, 1, 2) / 127.5 - 1


def convert_to_channels_last(network: torch.nn.Module) -> None:
    """Convert the 2D convolutions, which then run faster. `Module.to` fails on a video VAE's 3D ones."""
    for module in network.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)


class Base:
    """Loads `source` (a diffusers directory, a single file or a downloaded hub name) onto `device`.

    With `offload="model"`, the text encoders and the VAE stay in host memory and reach the device layer by
    layer; with "sequential", the denoiser does too. `quantization` applies to the denoiser. The VAE has its
    own `vae_precision`, which is never float16: SDXL's overflows in it.
    """

    def __init__(
        self,
        source: str | Checkpoint,
        device: torch.device | None = None,
        *,
        offload: str = "none",
        quantization: str = "",
        vae_precision: str = "fp32",
    ) -> None:
        self.checkpoint = Checkpoint.find(source) if isinstance(source, str) else source
        self.source = self.checkpoint.source
        self.directory, self.family = self.checkpoint.directory, self.checkpoint.family
        self.device, self.offload, self.quantization = device or get_default_device(), offload, quantization
        self.downscale = self.checkpoint.downscale  # pixels along one side of a latent cell
        self._text_device, self._vae_dtype = self.device, select_dtype(self.device, vae_precision)
        self._prompt_cache: dict[str, PromptEmbeddings] = {}

    @staticmethod
    def from_pipeline(pipeline: Any) -> "Base":
        """Return a base that uses the weights of the loaded `pipeline`, and never modifies it."""
        return _PipelineBase(pipeline)

    @property
    def max_encoded_pixels(self) -> int:
        """The pixels of the largest batch that `encode_images` should receive."""
        return _CPU_BATCH_PIXELS if self.device.type == "cpu" else MAX_UNTILED_PIXELS

    def compute_grid(self, width: int, height: int) -> Grid:
        """Return the rows and columns of the latents of a `width` x `height` image."""
        self.checkpoint.check_size("The image size", width, height)
        return height // self.downscale, width // self.downscale

    def load_denoiser(self, dtype: torch.dtype = torch.float32) -> Any:
        """Load a new copy of the UNet or transformer, directly in `dtype`."""
        name, checkpoint = self.family.denoiser_name, self.checkpoint
        model_class = getattr(diffusers, str(checkpoint.components[name][1]))
        options: dict[str, Any] = {"subfolder": name, "dtype": dtype, "local_files_only": True}
        with self._translate_load_errors(name):
            if self.quantization:
                require(
                    self.device.type == "cuda",
                    f"quantization={self.quantization} needs a CUDA GPU. Set quantization= to nothing here.",
                )
                options["quantization_config"] = diffusers.BitsAndBytesConfig(
                    **_QUANTIZATION_OPTIONS[self.quantization], bnb_4bit_compute_dtype=dtype
                )
            if checkpoint.is_in_single_file(name):
                denoiser = model_class.from_single_file(self.source, config=str(self.directory), **options)
            else:
                variant = checkpoint.find_variant([name])
                denoiser = model_class.from_pretrained(self.directory, variant=variant, **options)
            convert_to_channels_last(denoiser)
            return self._move_to_device(denoiser, self.offload == "sequential")

    @cached_property
    def vae(self) -> Any:
        return self._load_pipeline(["vae"], self._vae_dtype).vae

    @cached_property
    def text_pipeline(self) -> Any:
        """The stock pipeline with only its text encoders and tokenizers."""
        names = [
            name for name in self.checkpoint.components if name.startswith(("text_encoder", "tokenizer"))
        ]
        dtype = torch.float32 if self.family.has_cross_attention else select_dtype(self.device)
        return self._load_pipeline(names, dtype)

    def merge_loras(self, denoiser: Any, loras: Sequence[Lora]) -> None:
        """Add `loras` to the weights of `denoiser`, and of the text encoders until they are released."""
        pipeline, name = self.text_pipeline, self.family.denoiser_name
        setattr(pipeline, name, denoiser)
        try:
            merge_loras(pipeline, loras)
        finally:
            setattr(pipeline, name, None)
        self._prompt_cache.clear()

    def release_encoders(self) -> None:
        """Free the text encoders and the VAE. They load again if needed; recent prompts stay cached."""
        vars(self).pop("text_pipeline", None)
        vars(self).pop("vae", None)

    @torch.no_grad()
    def encode_prompt(self, prompts: Sequence[str]) -> PromptEmbeddings:
        """Encode each distinct prompt alone, so that the batch cannot change its embedding."""
        cache, embeddings = self._prompt_cache, []
        for prompt in prompts:
            embedding = cache.pop(prompt, None) or self.family.encode_prompt(
                self.text_pipeline, [prompt], self._text_device
            )
            cache[prompt] = embedding
            embeddings.append(embedding)
            if len(cache) > _PROMPT_CACHE_SIZE:
                del cache[next(iter(cache))]
        batch = PromptEmbeddings.concatenate(embeddings)
        return PromptEmbeddings(batch.tokens.to(self.device), batch.pooled.to(self.device), batch.lengths)

    def encode_image(self, image: np.ndarray) -> Tensor:
        """Return the latent's mean and standard deviation, [2, C, h, w], for uint8 [H, W, 3]."""
        return self.encode_images(image[None])[0]

    @torch.no_grad()
    def encode_images(self, images: np.ndarray) -> Tensor:
        """Return `encode_image` of each of uint8 [B, H, W, 3]: float32 [B, 2, C, h, w]."""
        return torch.stack(self.family.encode_image(self.vae, convert_to_pixels(images).to(self.device)), 1)

    @torch.no_grad()
    def decode_latents(self, latents: Tensor) -> np.ndarray:
        """Decode [B, C, h, w] to uint8 [B, H, W, 3], at most `MAX_UNTILED_PIXELS` at a time."""
        batch_size = MAX_UNTILED_PIXELS // (latents[0, 0].numel() * self.downscale**2)
        is_large = not batch_size
        if is_large and hasattr(self.vae, "spatial_scale_factor"):
            self.vae.spatial_scale_factor = self.downscale  # AutoencoderTiny assumes 8, whatever its depth
        self.vae.use_tiling = is_large
        try:
            pixels = torch.cat(
                [self.family.decode_latents(self.vae, row) for row in latents.float().split(batch_size or 1)]
            )
        finally:
            self.vae.use_tiling = False
        require(
            bool(pixels.isfinite().all()),
            "Sampling gave an image that is not finite. Lower the guidance, or check the base and adapter.",
        )
        images = ((pixels + 1) * 127.5).round().clamp(0, 255).byte()
        return images.permute(0, 2, 3, 1).contiguous().cpu().numpy()

    def _load_pipeline(self, names: Sequence[str], dtype: torch.dtype) -> Any:
        """Load the stock pipeline with only its scheduler and the components `names`."""
        checkpoint = self.checkpoint
        pipeline_class = getattr(diffusers, checkpoint.pipeline_class)
        options: dict[str, Any] = dict.fromkeys(checkpoint.components.keys() - {"scheduler", *names})
        options |= {"dtype": dtype, "local_files_only": True}
        if "safety_checker" in checkpoint.index:
            options["requires_safety_checker"] = False
        with self._translate_load_errors(", ".join(names)):
            if checkpoint.is_in_single_file(names[0]):
                pipeline = pipeline_class.from_single_file(self.source, config=str(self.directory), **options)
            else:
                variant = checkpoint.find_variant(names)
                pipeline = pipeline_class.from_pretrained(
                    self.directory, variant=variant, use_safetensors=True, **options
                )
            for name in names:
                if isinstance(module := getattr(pipeline, name), torch.nn.Module):
                    if name == "vae":
                        convert_to_channels_last(module)
                    self._move_to_device(module, self.offload != "none")
        return pipeline

    def _move_to_device(self, module: Any, is_offloaded: bool) -> Any:
        """Freeze `module` and move it to the device, or have it moved there layer by layer."""
        module.eval().requires_grad_(False)
        if is_offloaded and self.device.type != "cpu":
            apply_group_offloading(module, self.device, offload_type="leaf_level")
        elif not getattr(module, "is_loaded_in_8bit", False):  # which loads on the GPU and cannot move
            module.to(self.device)
        return module

    @contextmanager
    def _translate_load_errors(self, component: str) -> Iterator[None]:
        """Name the base in errors, and keep loading from advancing the global random state."""
        advice = "Free GPU memory. In an experiment or a fit, set offload=model."
        with torch.random.fork_rng([]), translate_oom_error(f"loading base={self.source}", advice):
            try:
                yield
            except (OSError, ImportError, SafetensorError, SingleFileComponentError) as error:
                raise UserError(f"base={self.source} cannot load its {component}: {error}") from error


class _PipelineBase(Base):
    """Computes on the default device, as the trainer does. Only the text encoders run on the pipeline's."""

    def __init__(self, pipeline: Any) -> None:
        super().__init__(Checkpoint.from_pipeline(pipeline))
        self.checkpoint.check_configs()
        self._pipeline, self._text_device = pipeline, pipeline._execution_device

    def load_denoiser(self, dtype: torch.dtype = torch.float32) -> Any:
        return self._copy_network(self.family.denoiser_name, dtype)

    @cached_property
    def vae(self) -> Any:
        return self._copy_network("vae", self._vae_dtype)

    @cached_property
    def text_pipeline(self) -> Any:
        return self._pipeline

    def _copy_network(self, name: str, dtype: torch.dtype) -> Any:
        copy = create_frozen_copy(getattr(self._pipeline, name), dtype)
        if len({torch.empty(0, device=device).device for device in (self.device, self._text_device)}) == 1:
            return copy  # a tensor's device has an index, so "cuda" equals "cuda:0"
        require(
            not hasattr(copy, "_hf_hook") and not getattr(copy, "is_quantized", False),
            f"The pipeline's {name} is offloaded or quantised on {self._text_device}, and training runs on "
            f"{self.device}. Load the pipeline there, or select the GPU with CUDA_VISIBLE_DEVICES.",
        )
        return copy.to(self.device)
