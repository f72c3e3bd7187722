"""Applies an `InjectionState` inside ComfyUI's UNet and transformers, through its patch options.

Module names are those of diffusers unless stated. `options` are one run's `transformer_options`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from anchorcomp.steering.branches import compute_attention, compute_noise_features
from anchorcomp.steering.injection import InjectionState, ResidualInterceptor, intercept_calls
from anchorcomp.utils.errors import require

_UNET_TIMESTEP_COUNT = 1000
_REPLACEABLE_BLOCKS = {"transformer_blocks": "double_block", "single_transformer_blocks": "single_block"}

type BlockId = tuple[str, int, int]  # ComfyUI's name for a UNet's transformer block, such as ("input", 4, 0)
type AttentionFunction = Callable[[Tensor, Tensor, Tensor, dict[str, Any]], Tensor]
type BlockFunction = Callable[[dict[str, Any], dict[str, Any]], dict[str, Tensor]]


@dataclass(frozen=True, kw_only=True)
class UNetBinding:
    attention_blocks: Mapping[str, BlockId]
    residual_modules: Mapping[str, str]  # the values are module names in ComfyUI's UNet
    level_count: int  # of the UNet's resolutions
    default_attention: AttentionFunction
    patch_size = 1

    def add_patches(self, options: dict[str, Any], state: InjectionState) -> None:
        replacements = options.setdefault("patches_replace", {}).setdefault("attn2", {})
        for name, block in self.attention_blocks.items():
            previous = replacements.get(block, replacements.get(block[:2], self.default_attention))
            replacements[block] = partial(_add_attention_branch, state, name, previous)
        options.setdefault("patches", {}).setdefault("attn2_patch", []).append(partial(_append_tokens, state))

    @contextmanager
    def prepare_pass(self, model: Any, sigmas: Tensor, state: InjectionState) -> Iterator[None]:
        """Set the noise level of one pass of `model`, and intercept its ResNet blocks, which lack patches."""
        timesteps = model.model_sampling.timestep(sigmas)
        state.noise_features = compute_noise_features(timesteps / _UNET_TIMESTEP_COUNT)
        with ExitStack() as stack:
            for name, module_name in self.residual_modules.items():
                layer = model.diffusion_model.get_submodule(module_name)
                stack.enter_context(intercept_calls(layer, ResidualInterceptor(state, name, "spatial")))
            yield


@dataclass(frozen=True, kw_only=True)
class TransformerBinding:
    site_names: Sequence[str]
    patch_size: int  # cells of ComfyUI's latent along one side of a token
    level_count = 1

    def add_patches(self, options: dict[str, Any], state: InjectionState) -> None:
        for name in self.site_names:
            stack, index = name.split(".")
            # Every family's reference tokens follow the target's, so they are not steered.
            add_residual = ResidualInterceptor(state, name, "image_first").add_residual
            if stack in _REPLACEABLE_BLOCKS:
                block_type = _REPLACEABLE_BLOCKS[stack]
                replacements = options.setdefault("patches_replace", {}).setdefault("dit", {})
                previous = replacements.get((block_type, int(index)), _run_original_block)
                replacements[block_type, int(index)] = partial(_run_block, add_residual, block_type, previous)
            else:  # Z-Image has only output patches. Ours precedes a ControlNet's, as in diffusers.
                patches = options.setdefault("patches", {}).setdefault("double_block", [])
                patches.insert(0, partial(_patch_block_output, add_residual, int(index)))

    @contextmanager
    def prepare_pass(self, model: Any, sigmas: Tensor, state: InjectionState) -> Iterator[None]:
        """Set the noise level of one pass of `model`."""
        state.noise_features = compute_noise_features(sigmas)
        yield


def _add_attention_branch(
    state: InjectionState,
    name: str,
    previous: AttentionFunction,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    options: dict[str, Any],
) -> Tensor:
    control = state.control
    bias = control.attention_bias.get(query.shape[1])
    require(
        bias is not None or not control.attention_bias,
        "Another node resizes the UNet's feature maps, so the composition no longer fits them. Bypass it.",
    )
    branch_output = compute_attention(query, *control.attention[name], bias, options["n_heads"])
    return previous(query, keys, values, options) + branch_output


def _append_tokens(
    state: InjectionState, hidden_states: Tensor, key_input: Tensor, value_input: Tensor, options: Any
) -> tuple[Tensor, ...]:
    if (tokens := state.control.tokens) is None:
        return hidden_states, key_input, value_input
    return hidden_states, *(torch.cat([text, tokens.to(text)], 1) for text in (key_input, value_input))


def _run_original_block(inputs: dict[str, Any], extra: dict[str, Any]) -> dict[str, Tensor]:
    return extra["original_block"](inputs)


def _run_block(
    add_residual: Callable[[Tensor], Tensor],
    block_type: str,
    previous: BlockFunction,
    inputs: dict[str, Any],
    extra: dict[str, Any],
) -> dict[str, Tensor]:
    outputs = previous(inputs, extra)
    tokens = outputs["img"]
    if block_type == "double_block":
        return outputs | {"img": add_residual(tokens)}
    text_length, _ = inputs["transformer_options"]["img_slice"]
    return outputs | {"img": torch.cat([tokens[:, :text_length], add_residual(tokens[:, text_length:])], 1)}


def _patch_block_output(
    add_residual: Callable[[Tensor], Tensor], block_index: int, outputs: dict[str, Any]
) -> dict[str, Tensor]:
    return {"img": add_residual(outputs["img"])} if outputs["block_index"] == block_index else {}
