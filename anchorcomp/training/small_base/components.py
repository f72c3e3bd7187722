"""The small base's untrained components. All are stock classes, so diffusers alone loads the result."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from diffusers import AutoencoderTiny, DDIMScheduler, UNet2DConditionModel
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import CLIPTextConfig, CLIPTextModel, PreTrainedTokenizerFast

from anchorcomp.config.training import SmallBaseSettings

TEXT_WIDTH = 64
TEXT_LENGTH = 12
MAX_VOCABULARY_SIZE = 2000
VAE_WIDTH = 24
DOWNSCALE = 4  # of the autoencoder's three levels
LATENT_CHANNELS = 8
SAMPLE_SIZE = 32  # nominal, in latent cells: diffusers' image-to-image pipeline needs one integer
START_TOKEN, END_TOKEN = "<start>", "<end>"


def create_scheduler(prediction: str = "epsilon") -> Any:
    """Return Stable Diffusion 1.5's scheduler, whose noisiest timestep retains some signal."""
    return DDIMScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        prediction_type=prediction,
        clip_sample=False,
        set_alpha_to_one=False,
        steps_offset=1,
    )


def create_tokenizer(captions: Iterable[str]) -> Any:
    """Return a word-level tokenizer of the most frequent words in `captions`. It drops all other words."""
    splitter = pre_tokenizers.Split(Regex(r"\W+"), "removed")
    counts = Counter(word for caption in captions for word, _ in splitter.pre_tokenize_str(caption.lower()))
    words = [word for word, _ in counts.most_common() if len(word) > 1][:MAX_VOCABULARY_SIZE]
    vocabulary = {word: index for index, word in enumerate([START_TOKEN, END_TOKEN, *words])}
    # With no merges, no letters and no unknown token, BPE matches a whole word or gives nothing.
    tokenizer = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = splitter
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{START_TOKEN} $A {END_TOKEN}", special_tokens=[(START_TOKEN, 0), (END_TOKEN, 1)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token=START_TOKEN,
        eos_token=END_TOKEN,
        pad_token=END_TOKEN,
        model_max_length=TEXT_LENGTH,
    )


def create_text_encoder(vocabulary_size: int) -> Any:
    config = CLIPTextConfig(
        vocab_size=vocabulary_size,
        hidden_size=TEXT_WIDTH,
        intermediate_size=2 * TEXT_WIDTH,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=TEXT_LENGTH,
        bos_token_id=0,
        eos_token_id=1,
        pad_token_id=1,
    )
    return CLIPTextModel(config)


def create_vae() -> Any:
    """Return a linear encoder with a decoder whose non-linear blocks run at low resolution, for speed."""
    return AutoencoderTiny(
        encoder_block_out_channels=(VAE_WIDTH,) * 3,
        decoder_block_out_channels=(VAE_WIDTH,) * 3,
        num_encoder_blocks=(0, 0, 0),
        num_decoder_blocks=(1, 1, 0),
        latent_channels=LATENT_CHANNELS,
        act_fn="silu",
    )


def create_unet(settings: SmallBaseSettings) -> Any:
    prefixes = ["CrossAttn" if has_attention else "" for has_attention in settings.attention]
    unet = UNet2DConditionModel(
        sample_size=SAMPLE_SIZE,
        in_channels=LATENT_CHANNELS,
        out_channels=LATENT_CHANNELS,
        block_out_channels=tuple(settings.channels),
        down_block_types=tuple(f"{prefix}DownBlock2D" for prefix in prefixes),
        up_block_types=tuple(f"{prefix}UpBlock2D" for prefix in reversed(prefixes)),
        layers_per_block=1,
        only_cross_attention=tuple(level < settings.self_attention_from for level in range(len(prefixes))),
        cross_attention_dim=TEXT_WIDTH,
        attention_head_dim=2,  # the number of heads, despite the name
        norm_num_groups=LATENT_CHANNELS,
        use_linear_projection=True,
    )
    for name, parameter in unet.named_parameters():
        if name.split(".")[-2] in ("conv2", "proj_out", "conv_out"):
            parameter.detach().zero_()  # every block starts as the identity
    _initialize_identity_path(unet)
    return unet


@torch.no_grad()
def _initialize_identity_path(unet: Any) -> None:
    """Initialise `unet` to predict its input, which approximates the noise at high noise levels.

    Each latent channel takes the outermost skip connection as a pair x, -x in a separate norm group:
    the pair's mean is zero, and SiLU(x) - SiLU(-x) = x.
    """
    conv_in, conv_out, skip = unet.conv_in, unet.conv_out, unet.up_blocks[-1].resnets[-1].conv_shortcut
    group_size = conv_in.out_channels // LATENT_CHANNELS
    for channel in range(LATENT_CHANNELS):
        feature = channel * group_size
        conv_in.weight[feature], conv_in.bias[feature] = 0, 0
        conv_in.weight[feature, channel, 1, 1] = 1
        for row, sign in ((feature, 1), (feature + 1, -1)):
            skip.weight[row], skip.bias[row] = 0, 0
            skip.weight[row, conv_in.out_channels + feature] = sign
            conv_out.weight[channel, row, 1, 1] = sign * (2 / group_size) ** 0.5
