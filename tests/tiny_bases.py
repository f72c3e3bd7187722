"""Tiny pipelines of every family, built from the stock classes with random weights."""

import diffusers
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from anchorcomp.training.small_base import components

FLOW_FAMILIES = ("flux2", "flux2-distilled", "z-image", "qwen-image", "flux1")
WORDS = "mountain forest desert ocean painting"
TEXT_WIDTH = 16
VAE_LEVELS = {
    "block_out_channels": (8,) * 4,
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "norm_num_groups": 4,
    "sample_size": 32,
}
TRANSFORMER = {"in_channels": 16, "num_layers": 2, "attention_head_dim": 16, "num_attention_heads": 2}


def write_base(directory, family):
    torch.manual_seed(0)
    builders = {"z-image": build_z_image, "qwen-image": build_qwen_image, "flux1": build_flux1}
    if family.startswith("flux2"):
        pipeline = build_flux2(is_distilled=family == "flux2-distilled")
    else:
        pipeline = builders[family]() if family in builders else build_stable_diffusion(family == "sdxl")
    pipeline.save_pretrained(directory)


def build_stable_diffusion(is_xl):
    tokenizer = components.create_tokenizer([WORDS])
    encoder, scheduler = components.create_text_encoder(len(tokenizer)), components.create_scheduler()
    added_embeddings = {
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 8,
        "projection_class_embeddings_input_dim": encoder.config.projection_dim + 6 * 8,
    }
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(16, 16),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        cross_attention_dim=(1 + is_xl) * encoder.config.hidden_size,
        sample_size=8,
        **(added_embeddings if is_xl else {}),
    )
    vae = diffusers.AutoencoderKL(**VAE_LEVELS)
    if not is_xl:
        return diffusers.StableDiffusionPipeline(
            vae, encoder, tokenizer, unet, scheduler, None, None, requires_safety_checker=False
        )
    second_encoder = transformers.CLIPTextModelWithProjection(encoder.config)
    euler = diffusers.EulerDiscreteScheduler.from_config(scheduler.config, timestep_spacing="leading")
    return diffusers.StableDiffusionXLPipeline(
        vae, encoder, second_encoder, tokenizer, tokenizer, unet, euler
    )


def build_chat_tokenizer():
    vocabulary = {word: index for index, word in enumerate(["[pad]", "[unk]", *WORDS.split()])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "[unk]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="[pad]",
        model_max_length=512,
        chat_template="user {{ messages[0].content }} assistant",
    )


def get_language_config(layer_count):
    sizes = {"hidden_size": TEXT_WIDTH, "intermediate_size": 8, "num_hidden_layers": layer_count}
    return sizes | {"vocab_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}


def build_flux2(is_distilled):
    vae = diffusers.AutoencoderKLFlux2(latent_channels=4, **VAE_LEVELS)
    vae.bn.running_mean.normal_()
    vae.bn.running_var.uniform_(0.5, 2)
    transformer = diffusers.Flux2Transformer2DModel(
        **TRANSFORMER,
        num_single_layers=2,
        joint_attention_dim=3 * TEXT_WIDTH,
        guidance_embeds=False,
        axes_dims_rope=(4, 4, 4, 4),
    )
    encoder = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**get_language_config(27), head_dim=4))
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    return diffusers.Flux2KleinPipeline(
        scheduler, vae, encoder, build_chat_tokenizer(), transformer, is_distilled
    )


def build_shifted_vae():
    return diffusers.AutoencoderKL(**VAE_LEVELS, shift_factor=0.1159, scaling_factor=0.3611)


def build_z_image():
    transformer = diffusers.ZImageTransformer2DModel(
        in_channels=4,
        dim=32,
        n_layers=3,
        n_refiner_layers=1,
        n_heads=2,
        n_kv_heads=2,
        cap_feat_dim=TEXT_WIDTH,
        axes_dims=[4, 6, 6],
    )
    for token in (transformer.x_pad_token, transformer.cap_pad_token):
        token.detach().normal_()
    encoder = transformers.Qwen3Model(transformers.Qwen3Config(**get_language_config(2), head_dim=4))
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    return diffusers.ZImagePipeline(
        scheduler, build_shifted_vae(), encoder, build_chat_tokenizer(), transformer
    )


def build_qwen_image():
    vae = diffusers.AutoencoderKLQwenImage(
        base_dim=4,
        z_dim=4,
        dim_mult=[1, 1, 1, 1],
        num_res_blocks=1,
        latents_mean=[0.1, -0.2, 0.3, 0.0],
        latents_std=[0.5, 1.0, 1.5, 2.0],
    )
    transformer = diffusers.QwenImageTransformer2DModel(
        **TRANSFORMER, out_channels=4, joint_attention_dim=TEXT_WIDTH, axes_dims_rope=(4, 6, 6)
    )
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 3, 3]}
    config = transformers.Qwen2_5_VLConfig(
        text_config=get_language_config(1) | {"rope_parameters": rope},
        vision_config={
            "depth": 1,
            "hidden_size": 8,
            "intermediate_size": 8,
            "num_heads": 1,
            "out_hidden_size": 16,
        },
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(
        use_dynamic_shifting=True, max_shift=0.9, max_image_seq_len=8192, shift_terminal=0.02
    )
    encoder = transformers.Qwen2_5_VLForConditionalGeneration(config)
    return diffusers.QwenImagePipeline(scheduler, vae, encoder, build_chat_tokenizer(), transformer)


def build_flux1():
    clip_tokenizer = components.create_tokenizer([WORDS])
    clip = components.create_text_encoder(len(clip_tokenizer))
    t5 = transformers.T5EncoderModel(
        transformers.T5Config(vocab_size=8, d_model=TEXT_WIDTH, d_kv=4, d_ff=8, num_layers=1, num_heads=1)
    )
    transformer = diffusers.FluxTransformer2DModel(
        **TRANSFORMER,
        num_single_layers=2,
        joint_attention_dim=TEXT_WIDTH,
        pooled_projection_dim=clip.config.hidden_size,
        guidance_embeds=True,
        axes_dims_rope=(4, 6, 6),
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    return diffusers.FluxPipeline(
        scheduler, build_shifted_vae(), clip, clip_tokenizer, t5, build_chat_tokenizer(), transformer
    )
