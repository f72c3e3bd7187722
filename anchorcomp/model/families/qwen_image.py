"""Qwen-Image."""

__lazy_modules__ = ["torch", "anchorcomp.model.types"]

from collections.abc import Sequence
from typing import Any

import torch

from anchorcomp.model.families.base import Config, Grid, Shapes
from anchorcomp.model.families.flow import PATCH_SIZE, FlowFamily, flatten_latents, get_true_cfg_scale
from anchorcomp.model.types import PromptEmbeddings


class QwenImage(FlowFamily):
    name, title, preset = "qwen-image", "Qwen-Image", "qwen-image"
    pipeline_classes = (
        "QwenImagePipeline",
        "QwenImageImg2ImgPipeline",
        "QwenImageInpaintPipeline",
        "QwenImageEditPipeline",
        "QwenImageEditPlusPipeline",
        "QwenImageEditInpaintPipeline",
        "QwenImageControlNetPipeline",
        "QwenImageControlNetInpaintPipeline",
    )

    @classmethod
    def identify_single_file(cls, shapes: Shapes) -> str | None:
        return "Qwen/Qwen-Image" if shapes.get("txt_in.weight") == [3072, 3584] else None

    def get_downscale(self, vae_config: Config) -> int:
        return int(PATCH_SIZE * 2 ** len(vae_config["temperal_downsample"]))

    def get_latent_statistics(self, vae: Any) -> tuple[Any, Any]:
        statistics = torch.tensor([vae.config.latents_mean, vae.config.latents_std])
        mean, std = statistics.repeat_interleave(PATCH_SIZE**2, dim=1)[..., None, None]
        return mean, std

    def encode_image(self, vae: Any, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return super().encode_image(vae, pixels[:, :, None])  # the VAE takes videos

    def decode_latents(self, vae: Any, latents: torch.Tensor) -> torch.Tensor:
        frames = self.denormalize_latents(vae, latents)[:, :, None].to(vae.dtype)
        return vae.decode(frames).sample[:, :, 0].float()

    def encode_prompt(self, pipeline: Any, prompts: Sequence[str], device: torch.device) -> PromptEmbeddings:
        tokens, mask = pipeline.encode_prompt(list(prompts), device, max_sequence_length=512)
        return _remove_padding(tokens, mask)

    def predict(
        self,
        denoiser: Any,
        latents: torch.Tensor,
        timesteps: torch.Tensor,
        prompts: PromptEmbeddings,
        *,
        guidance: float = 1.0,
        crops: torch.Tensor | None = None,
    ) -> torch.Tensor:
        grid, mask = (latents.shape[2], latents.shape[3]), None
        if len(set(prompts.lengths)) > 1:
            rows = [tokens.new_ones(len(tokens), dtype=torch.bool) for tokens in prompts.list_tokens()]
            mask = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        (output,) = denoiser(
            hidden_states=flatten_latents(latents),
            encoder_hidden_states=prompts.tokens,
            encoder_hidden_states_mask=mask,
            timestep=timesteps.to(latents.dtype) / 1000,
            img_shapes=[[(1, *grid)]] * len(latents),
            return_dict=False,
        )
        return self.parse_output(output, grid)

    def rescale_guidance(self, guided: torch.Tensor, conditional: torch.Tensor) -> torch.Tensor:
        """Give each token of `guided` the norm that it has in `conditional`."""
        return guided * conditional.norm(dim=1, keepdim=True) / guided.norm(dim=1, keepdim=True)

    def get_cfg_scale(self, pipeline: Any, arguments: Config) -> float:
        return get_true_cfg_scale(arguments)

    def get_guidance_arguments(self, scale: float) -> dict[str, Any]:
        return {"true_cfg_scale": scale} | ({"negative_prompt": ""} if scale > 1 else {})

    def parse_grid(self, kwargs: Config) -> Grid:
        shapes = kwargs["img_shapes"][0]  # a list that starts with the image's shape, or that shape alone
        _, rows, columns = shapes[0] if isinstance(shapes, list) else shapes
        return rows, columns

    def parse_prompts(self, args: Sequence[Any], kwargs: Config) -> PromptEmbeddings:
        return _remove_padding(kwargs["encoder_hidden_states"], kwargs["encoder_hidden_states_mask"])


def _remove_padding(tokens: torch.Tensor, mask: torch.Tensor | None) -> PromptEmbeddings:
    if mask is None:
        return PromptEmbeddings.from_tokens(tokens)
    return PromptEmbeddings.from_tokens([row[keep] for row, keep in zip(tokens, mask.bool(), strict=True)])


FAMILY = QwenImage
