"""The one way in which an adapter enters a denoiser, for training, generation and `attach`.

An adapted module temporarily becomes an instance of a subclass whose `__call__` runs an interceptor. Weights,
names, attention processors and `forward`, which offloading replaces, stay as they are. Forward hooks would
not do: `torch.compile` ignores hooks that are added after compiling, but it checks every module's type.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, linear

from anchorcomp.composition.types import Grid
from anchorcomp.conditions.base import Inputs
from anchorcomp.model.families import ModelFamily
from anchorcomp.model.shared_weights import unwrap_compiled
from anchorcomp.model.types import PromptEmbeddings
from anchorcomp.steering.adapter import Adapter, Control, list_grids
from anchorcomp.steering.branches import compute_attention, compute_noise_features, compute_residual
from anchorcomp.utils.errors import require

_INTERCEPTOR = "_anchorcomp_interceptor"


@cache
def _create_intercepted_class(module_class: type[nn.Module]) -> type[nn.Module]:
    def call_interceptor(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._anchorcomp_interceptor(super(subclass, self).__call__, *args, **kwargs)

    subclass: Any = type(module_class.__name__, (module_class,), {"__call__": call_interceptor})
    return subclass


@contextmanager
def intercept_calls(module: nn.Module, interceptor: Callable[..., Any]) -> Iterator[None]:
    """Make `module(*args, **kwargs)` return `interceptor(original_call, *args, **kwargs)`."""
    require(
        _INTERCEPTOR not in vars(module),
        "This model is already being steered by another call. Use one pipeline or thread at a time.",
    )
    original_class: Any = type(module)
    vars(module)[_INTERCEPTOR] = interceptor
    object.__setattr__(module, "__class__", _create_intercepted_class(original_class))
    try:
        yield
    finally:
        object.__setattr__(module, "__class__", original_class)
        del vars(module)[_INTERCEPTOR]


@dataclass
class InjectionState:
    """What the injected layers read. Leave it unchanged until the backward pass, which may repeat them."""

    control: Control
    noise_features: Tensor | None = None  # from `compute_noise_features`
    reference_token_count: int = 0  # after the image's tokens
    leading_token_count: int = 0  # of reference images too, before them
    query: Tensor | None = None  # between a cross-attention layer's `to_q` and its `to_out`


@dataclass(frozen=True)
class _LinearInterceptor:
    """Applies the LoRA and the decoupled attention branch to one projection of an attention layer."""

    state: InjectionState
    name: str
    attention_name: str
    heads: int

    def __call__(self, call: Callable[[Tensor], Tensor], hidden_states: Tensor) -> Tensor:
        state, control = self.state, self.state.control
        has_branch = self.attention_name in control.attention
        if has_branch and self.name.endswith("to_out.0"):
            query, state.query = state.query, None
            assert query is not None
            bias = control.attention_bias.get(query.shape[1])
            keys, values = control.attention[self.attention_name]
            hidden_states = hidden_states + compute_attention(query, keys, values, bias, self.heads)
        output = call(hidden_states)
        if self.name in control.lora:
            down, up = control.lora[self.name]
            dropped = dropout(hidden_states, control.lora_dropout) if control.lora_dropout else hidden_states
            output = output + linear(linear(dropped, down), up)
        if has_branch and self.name.endswith("to_q"):
            state.query = output
        return output


@dataclass(frozen=True)
class _ConcatInterceptor:
    """Appends the condition's tokens to the prompt that a UNet block receives."""

    state: InjectionState

    def __call__(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (tokens := self.state.control.tokens) is not None:
            states = kwargs["encoder_hidden_states"]
            text, *image_prompts = states if isinstance(states, tuple) else (states,)  # of an IP-Adapter
            text = torch.cat([text, tokens.to(text.dtype)], dim=1)
            kwargs["encoder_hidden_states"] = (text, *image_prompts) if image_prompts else text
        return call(*args, **kwargs)


@dataclass(frozen=True)
class ResidualInterceptor:
    """Adds the residual branch to the image tokens of one layer's output. `layout` is its `Site`'s."""

    state: InjectionState
    name: str
    layout: str

    def __call__(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        if self.name not in self.state.control.residual:
            return output
        if isinstance(output, tuple):
            return (*output[:-1], self.add_residual(output[-1]))
        return self.add_residual(output)

    def add_residual(self, hidden_states: Tensor) -> Tensor:
        control, noise_features = self.state.control, self.state.noise_features
        assert noise_features is not None
        weights = control.residual[self.name]
        if self.layout == "spatial":
            tokens = hidden_states.flatten(2).transpose(1, 2)
            features = control.residual_features[tokens.shape[1]]
            residual = compute_residual(tokens, features, noise_features, weights)
            return hidden_states + residual.transpose(1, 2).unflatten(2, hidden_states.shape[2:])
        (features,) = control.residual_features.values()
        count, trailing = features.shape[1] * features.shape[2], self.state.reference_token_count
        start = (
            hidden_states.shape[1] - trailing - count
            if self.layout == "text_first"
            else self.state.leading_token_count
        )
        tokens = hidden_states[:, start : start + count]
        steered = tokens + compute_residual(tokens, features, noise_features, weights)
        return torch.cat([hidden_states[:, :start], steered, hidden_states[:, start + count :]], dim=1)


@contextmanager
def inject_adapter(family: ModelFamily, denoiser: Any, adapter: Adapter) -> Iterator[InjectionState]:
    """Apply the yielded state's control in every call of `denoiser`, and restore `denoiser` on exit."""
    denoiser, state, shapes = unwrap_compiled(denoiser), InjectionState(Control({})), adapter.shapes
    interceptors: dict[str, Callable[..., Any]] = {}
    branch_layers = [f"{name}.{layer}" for name in shapes.attention for layer in ("to_q", "to_out.0")]
    for name in [*shapes.lora, *branch_layers]:
        attention_name = name.rpartition(".to_")[0]
        attention = denoiser.get_submodule(attention_name)
        require(
            not type(attention.processor).__name__.startswith("Fused"),
            "Fused QKV projections bypass this adapter's layers. Call pipe.unfuse_qkv_projections() first.",
        )
        interceptors[name] = _LinearInterceptor(state, name, attention_name, attention.heads)
    if adapter.settings.branch == "concat":
        for name, block in denoiser.named_modules():
            if getattr(block, "has_cross_attention", False):
                interceptors[name] = _ConcatInterceptor(state)
    for site in family.list_sites(denoiser):
        if site.name in shapes.residual:
            interceptors[site.name] = ResidualInterceptor(state, site.name, site.layout)
    with ExitStack() as stack:
        for name, interceptor in interceptors.items():
            stack.enter_context(intercept_calls(denoiser.get_submodule(name), interceptor))
        yield state


class AdaptedDenoiser(nn.Module):
    """A frozen `denoiser` with `adapter` injected for good. Only the adapter's parameters are trainable."""

    def __init__(self, family: ModelFamily, denoiser: Any, adapter: Adapter, device: torch.device) -> None:
        super().__init__()
        self.family, self.denoiser = family, denoiser.requires_grad_(False)
        self.adapter, self.schedule = adapter.to(device), family.create_schedule().to(device)
        self.compute_dtype: torch.dtype = denoiser.dtype
        self._injection = inject_adapter(family, denoiser, adapter)
        self._state = self._injection.__enter__()

    def set_control(self, inputs: Inputs, condition_mask: Tensor, grid: Grid, **strengths: float) -> None:
        """Steer the following calls of `predict`. See `Adapter.compute_control`."""
        grids = list_grids(grid, self.family.get_level_count(self.denoiser))
        control = self.adapter.compute_control(inputs, condition_mask, grids, self.compute_dtype, **strengths)
        self._state.control = control

    def predict(
        self, latents: Tensor, timesteps: Tensor, prompts: PromptEmbeddings, **options: Any
    ) -> Tensor:
        """Return the float32 prediction. `options` are those of `ModelFamily.predict`."""
        dtype = self.compute_dtype
        self._state.noise_features = compute_noise_features(timesteps / self.schedule.timestep_count)
        prompts = PromptEmbeddings(prompts.tokens.to(dtype), prompts.pooled.to(dtype), prompts.lengths)
        return self.family.predict(self.denoiser, latents.to(dtype), timesteps, prompts, **options).float()

    def forward(
        self,
        latents: Tensor,
        timesteps: Tensor,
        prompts: PromptEmbeddings,
        inputs: Inputs,
        condition_mask: Tensor,
        crops: Tensor | None = None,
    ) -> Tensor:
        """Compute the control and the prediction of one training batch."""
        self.set_control(inputs, condition_mask, (latents.shape[2], latents.shape[3]))
        return self.predict(latents, timesteps, prompts, crops=crops)
