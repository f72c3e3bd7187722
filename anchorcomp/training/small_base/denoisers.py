"""The trainable denoisers of the small base, each with the stock pipeline that it is saved as."""

from typing import Any

import torch
from diffusers import (
    FlowMatchEulerDiscreteScheduler,
    StableDiffusionPipeline,
    ZImagePipeline,
    ZImageTransformer2DModel,
)
from diffusers.models.attention_processor import AttnProcessor
from torch import Tensor, nn
from transformers import Qwen3Config, Qwen3Model

from anchorcomp.config.training import SmallBaseSettings
from anchorcomp.model.checkpoint import NO_SAFETY_CHECKER
from anchorcomp.model.families.sd1 import StableDiffusion
from anchorcomp.model.families.z_image import ZImage
from anchorcomp.model.types import PromptEmbeddings
from anchorcomp.training.small_base import components

TRANSFORMER_HEADS, HEAD_WIDTH = 3, 32
TRANSFORMER_LAYERS = 4
TIMESTEP_SHIFT = 2.0


class SmallUNet(nn.Module):
    """A UNet and the text encoder that trains with it, as a Stable Diffusion 1.x pipeline."""

    def __init__(self, settings: SmallBaseSettings, tokenizer: Any, vae: Any, device: torch.device) -> None:
        super().__init__()
        self.text_encoder = components.create_text_encoder(len(tokenizer))
        self.unet = components.create_unet(settings)
        self._uses_bf16 = device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
        if self._uses_bf16:
            self.unet.set_attn_processor(AttnProcessor())  # the fused kernel's backward pass is slow in bf16
        scheduler = components.create_scheduler(settings.prediction)
        self.family = StableDiffusion({}, scheduler.config)
        self.pipeline = StableDiffusionPipeline(
            vae, self.text_encoder, tokenizer, self.unet, scheduler, **NO_SAFETY_CHECKER
        )

    def encode_caption(self, caption: str) -> PromptEmbeddings:
        """Return token ids, [1, T], in place of embeddings, because `forward` runs the text encoder."""
        token_ids = self.pipeline.tokenizer(caption, padding="max_length", truncation=True).input_ids
        return PromptEmbeddings.from_tokens([torch.tensor(token_ids)])

    def forward(self, latents: Tensor, timesteps: Tensor, token_ids: PromptEmbeddings, *_: Any) -> Tensor:
        with torch.autocast(latents.device.type, torch.bfloat16, enabled=self._uses_bf16):
            return self.unet(latents, timesteps, self.text_encoder(token_ids.tokens)[0]).sample.float()


class SmallTransformer(nn.Module):
    """A flow-matching transformer, as a Z-Image pipeline: no other family pads prompts to only 32 tokens.

    The pipeline reads its text encoder's second-last layer, which here is a fixed random token embedding.
    """

    def __init__(self, settings: SmallBaseSettings, tokenizer: Any, vae: Any, device: torch.device) -> None:
        super().__init__()
        tokenizer.chat_template = "{{ messages[0].content }}"
        text_config = Qwen3Config(
            vocab_size=len(tokenizer),
            hidden_size=components.TEXT_WIDTH,
            intermediate_size=8,
            num_hidden_layers=1,
            num_attention_heads=1,
            num_key_value_heads=1,
            head_dim=8,
            initializer_range=1.0,
        )
        self.transformer = ZImageTransformer2DModel(
            in_channels=vae.config.latent_channels,
            dim=TRANSFORMER_HEADS * HEAD_WIDTH,
            n_layers=TRANSFORMER_LAYERS,
            n_refiner_layers=1,
            n_heads=TRANSFORMER_HEADS,
            n_kv_heads=TRANSFORMER_HEADS,
            cap_feat_dim=components.TEXT_WIDTH,
            axes_dims=[4, 14, 14],  # rotary channels for the text position, the row and the column
            rope_theta=64.0,
        )
        for name, parameter in self.transformer.named_parameters():
            if "adaLN_modulation" in name:
                parameter.detach().zero_()  # every modulated block starts as the identity
        scheduler = FlowMatchEulerDiscreteScheduler(shift=TIMESTEP_SHIFT)
        self.family = ZImage({}, scheduler.config)
        text_encoder = Qwen3Model(text_config).requires_grad_(False)
        self.pipeline = ZImagePipeline(scheduler, vae, text_encoder, tokenizer, self.transformer)

    def encode_caption(self, caption: str) -> PromptEmbeddings:
        return self.family.encode_prompt(self.pipeline, [caption], torch.device("cpu"))

    def forward(self, latents: Tensor, timesteps: Tensor, prompts: PromptEmbeddings, *_: Any) -> Tensor:
        return self.family.predict(self.transformer, latents, timesteps, prompts)
