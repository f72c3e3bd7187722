"""Adds an adapter to a clone of a ComfyUI model. The original's weights and options do not change."""

from collections.abc import Mapping, Sequence
from typing import Any
from uuid import uuid4

import torch
from comfy.ldm.modules.attention import optimized_attention
from comfy.patcher_extension import WrappersMP
from comfy.samplers import calc_cond_batch
from comfy.utils import unet_to_diffusers
from comfy.weight_adapter import LoRAAdapter
from torch import Tensor

from anchorcomp.comfy.denoisers import BlockId, TransformerBinding, UNetBinding
from anchorcomp.comfy.sampling import WRAPPER_KEY, SamplerWrapper
from anchorcomp.composition.types import Composition
from anchorcomp.model.families import get_family_title
from anchorcomp.steering.pretrained import PretrainedAdapter
from anchorcomp.utils.errors import require

_FAMILIES = {  # by the class name of ComfyUI's model config
    "SD15": "sd1",
    "SDXL": "sdxl",
    "Flux2": "flux2",
    "ZImage": "z-image",
    "QwenImage": "qwen-image",
    "Flux": "flux1",
    "FluxSchnell": "flux1",
    "FluxInpaint": "flux1",
}
_FLUX_STACKS = {"transformer_blocks": "double_blocks", "single_transformer_blocks": "single_blocks"}
# A transformer's family -> ComfyUI's name for its text projection, and for each stack that diffusers renames.
_TRANSFORMER_MODULES = {
    "flux2": ("txt_in", _FLUX_STACKS),
    "z-image": ("cap_embedder.1", {}),
    "qwen-image": ("txt_in", {}),
    "flux1": ("txt_in", _FLUX_STACKS),
}
_UNET_PREFIX = "diffusion_model."


class _LoraPatch(LoRAAdapter):
    """Its type distinguishes this node's patches from those of other LoRAs."""


def patch_model(
    model: Any,
    adapter: PretrainedAdapter,
    compositions: Sequence[Composition],
    anchor_strength: float,
    lora_strength: float,
    anchor_guidance: float | None,
) -> Any:
    """Return a clone of `model` with `adapter`, which replaces that of any earlier node."""
    model_name = type(model.model.model_config).__name__
    titles = ", ".join(map(get_family_title, dict.fromkeys(_FAMILIES.values())))
    require(model_name in _FAMILIES, f"This model is {model_name}. The Compose node steers only: {titles}.")
    adapter.check_family(_FAMILIES[model_name])
    is_transformer = adapter.config.family in _TRANSFORMER_MODULES
    binding = (_bind_transformer if is_transformer else _bind_unet)(model.model, adapter)

    clone = model.clone()
    _remove_lora_patches(clone)
    clone.add_patches(_create_lora_patches(model.model, adapter), lora_strength)
    clone.remove_wrappers_with_key(WrappersMP.SAMPLER_SAMPLE, WRAPPER_KEY)
    if adapter.check_composition(compositions[0]):
        wrapper = SamplerWrapper(
            adapter=adapter,
            compositions=compositions,
            anchor_strength=anchor_strength,
            anchor_guidance=anchor_guidance,
            binding=binding,
            predict_conditions=calc_cond_batch,
        )
        clone.add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, WRAPPER_KEY, wrapper.wrap_sampler)
    return clone


def _remove_lora_patches(model: Any) -> None:
    """Remove an earlier node's LoRA. ComfyUI keeps merged weights until `patches_uuid` changes."""
    if any(isinstance(patch[1], _LoraPatch) for patches in model.patches.values() for patch in patches):
        model.patches = {
            key: other_patches
            for key, patches in model.patches.items()
            if (other_patches := [patch for patch in patches if not isinstance(patch[1], _LoraPatch)])
        }
        model.patches_uuid = uuid4()


def _create_lora_patches(base_model: Any, adapter: PretrainedAdapter) -> dict[str, _LoraPatch]:
    """Return the patches that ComfyUI merges into a UNet's weights. A transformer's adapter has none."""
    keys = unet_to_diffusers(base_model.model_config.unet_config)
    lora = adapter.module.compute_control({}, torch.empty(0), [], torch.float32).lora
    return {
        _UNET_PREFIX + keys[f"{name}.weight"]: _LoraPatch(set(), (up, down, None, None, None, None))
        for name, (down, up) in lora.items()
    }


def _bind_unet(base_model: Any, adapter: PretrainedAdapter) -> UNetBinding:
    shapes, unet_config = adapter.module.shapes, base_model.model_config.unet_config
    keys = unet_to_diffusers(unet_config)  # diffusers' tensor name -> ComfyUI's
    weights = base_model.diffusion_model.state_dict()
    expected: dict[str, tuple[int, ...]] = {
        **{f"{name}.weight": features[::-1] for name, features in shapes.lora.items()},
        **{
            f"{name}.to_k.weight": (channels, shapes.text_width)
            for name, channels in shapes.attention.items()
        },
        **{f"{name}.conv1.bias": (channels,) for name, channels in shapes.residual.items()},
    }
    _check_shapes(
        adapter, expected, {name: weights[key].shape for name, key in keys.items() if key in weights}
    )
    return UNetBinding(
        attention_blocks={name: _parse_block_id(keys[f"{name}.to_k.weight"]) for name in shapes.attention},
        residual_modules={
            name: keys[f"{name}.conv1.weight"].partition(".in_layers")[0] for name in shapes.residual
        },
        level_count=len(unet_config["channel_mult"]),
        default_attention=_compute_default_attention,
    )


def _bind_transformer(base_model: Any, adapter: PretrainedAdapter) -> TransformerBinding:
    """Read sizes from the modules, because quantised weights may be stored in another shape."""
    transformer, sites = base_model.diffusion_model, adapter.module.shapes.residual
    projection_name, stacks = _TRANSFORMER_MODULES[adapter.config.family]
    channels = transformer.get_submodule(projection_name).out_features
    actual = {
        f"{stack}.{index}": channels
        for stack in {name.partition(".")[0] for name in sites}
        for index in range(len(getattr(transformer, stacks.get(stack, stack), ())))
    }
    _check_shapes(adapter, sites, actual)
    return TransformerBinding(site_names=list(sites), patch_size=transformer.patch_size)


def _check_shapes(adapter: PretrainedAdapter, expected: Mapping[str, Any], actual: Mapping[str, Any]) -> None:
    mismatch_count = sum(actual.get(name) != shape for name, shape in expected.items())
    require(
        not mismatch_count,
        f"{adapter.source} does not fit this model: {mismatch_count} of its {len(expected)} layers are "
        f"missing or have another shape. Load the base that it was trained on, {adapter.config.base}.",
    )


def _parse_block_id(key: str) -> BlockId:
    """Parse a key such as input_blocks.4.1.transformer_blocks.0.attn2.to_k.weight."""
    stack, index, *_, depth, _, _, _ = key.split(".")
    side = stack.partition("_")[0]
    return side, 0 if side == "middle" else int(index), int(depth)


def _compute_default_attention(
    query: Tensor, keys: Tensor, values: Tensor, options: dict[str, Any]
) -> Tensor:
    heads, precision = options["n_heads"], options["attn_precision"]
    return optimized_attention(
        query, keys, values, heads, attn_precision=precision, transformer_options=options
    )
