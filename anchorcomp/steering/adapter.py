"""The adapter: every tensor that steers a base, apart from any denoiser."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from anchorcomp.composition.tilt import level_outline
from anchorcomp.composition.types import Composition, Grid
from anchorcomp.conditions.base import Condition, EncodePrompt, Inputs
from anchorcomp.config.variants import AdapterSettings
from anchorcomp.model.families import ModelFamily
from anchorcomp.steering.branches import (
    AttentionBranch,
    LoraLayer,
    RegionNetwork,
    ResidualBranch,
    ResidualWeights,
)
from anchorcomp.steering.priors import LatentPrior, SkylinePrior
from anchorcomp.utils.errors import UserError, require

MIN_REGION_WEIGHT = 1e-4  # keeps the logarithm of a weight finite

_LORA_LAYERS = r"_block.*\.attn[12]\.(to_q|to_k|to_v|to_out\.0)"
# Tensor names of format versions 1 and 2, and what each is in version 3.
_MIGRATIONS = (
    (r"^unet\.(.*)\.processor\.", r"layers.\1.attention."),
    (r"^unet\.", "layers."),
    (r"^condition\.(horizon\.)?outliner\.", "skyline_prior."),
    (r"^condition\.", "encoder."),
    (r"^primer\.", "latent_prior."),
)


@dataclass(frozen=True)
class AdapterShapes:
    """The sizes of a denoiser that an adapter's tensors depend on. Keys are the denoiser's module names."""

    text_width: int
    latent_channels: int  # 0 where a latent prior does not apply
    lora: dict[str, tuple[int, int]] = field(default_factory=dict)  # input and output features
    attention: dict[str, int] = field(default_factory=dict)  # channels
    residual: dict[str, int] = field(default_factory=dict)  # channels

    @classmethod
    def from_denoiser(cls, family: ModelFamily, denoiser: Any, settings: AdapterSettings) -> Self:
        latent_channels = 0 if family.starts_from_pure_noise else family.get_latent_channels(denoiser)
        shapes = cls(family.get_text_width(denoiser), latent_channels)
        blocks = f"({'|'.join(settings.blocks)})"
        for name, layer in denoiser.named_modules():
            if settings.lora_rank and re.fullmatch(blocks + _LORA_LAYERS, name):
                shapes.lora[name] = layer.in_features, layer.out_features
            if settings.branch == "decoupled" and re.fullmatch(rf"{blocks}_block.*\.attn2", name):
                shapes.attention[name] = layer.inner_dim
        if settings.branch == "residual":
            sites = family.list_sites(denoiser)
            for depth in sorted(settings.sites):
                site = sites[round(depth * (len(sites) - 1))]
                shapes.residual[site.name] = site.channels
        return shapes

    @classmethod
    def from_weights(cls, weights: Mapping[str, Tensor]) -> Self:
        """Infer the shapes from an adapter's tensors. Raise KeyError if one of a pair is missing."""
        weights = migrate_weights(weights)
        text_vector = weights.get("encoder.norm.weight", weights.get("skyline_prior.slope", ()))
        means = weights.get("latent_prior.means")
        shapes = cls(len(text_vector), 0 if means is None else means.shape[1])
        for key, tensor in weights.items():
            if match := re.fullmatch(r"layers\.(.*)\.lora_B\.weight", key):
                shapes.lora[match[1]] = weights[key.replace("lora_B", "lora_A")].shape[1], len(tensor)
            elif match := re.fullmatch(r"layers\.(.*)\.attention\.to_k(\.up)?\.weight", key):
                shapes.attention[match[1]] = len(tensor)
            elif match := re.fullmatch(r"layers\.(.*)\.residual\.up", key):
                shapes.residual[match[1]] = len(tensor)
        return shapes


@dataclass(frozen=True)
class Control:
    """The tensors that steer every denoiser pass of one batch.

    String keys are the denoiser's module names. Integer keys are the cell counts of its resolutions.
    """

    lora: dict[str, tuple[Tensor, Tensor]]  # the down and the scaled up projection
    lora_dropout: float = 0.0
    tokens: Tensor | None = None  # [B, N, D], which the concat branch appends to the prompt
    attention: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)  # keys and values, [B, N, C]
    attention_bias: dict[int, Tensor] = field(default_factory=dict)  # [B, 1, cells or 1, N]
    residual: dict[str, ResidualWeights] = field(default_factory=dict)
    residual_features: dict[int, Tensor] = field(default_factory=dict)  # [B, rows, columns, F]


class Adapter(nn.Module):
    """A condition's encoder or region network, a branch for each adapted layer, a LoRA and the priors.

    `layers` mirrors the denoiser's module tree. All tensors stay in float32.
    """

    def __init__(self, condition: Condition, shapes: AdapterShapes) -> None:
        super().__init__()
        self.condition, self.settings, self.shapes = condition, condition.settings, shapes
        settings, type_count = condition.settings, condition.region_type_count
        self.is_conditioned = settings.branch != "none"
        self.layers = nn.ModuleDict()
        for name, features in shapes.lora.items():
            self._add_layer(name, LoraLayer(*features, settings.lora_rank))
        for name, channels in shapes.attention.items():
            self._add_layer(f"{name}.attention", AttentionBranch(shapes.text_width, channels, settings.rank))
        for name, channels in shapes.residual.items():
            self._add_layer(f"{name}.residual", ResidualBranch(channels, settings.features))
        self.encoder = self.region_network = self.skyline_prior = self.latent_prior = None
        if settings.branch == "residual":
            require(
                type_count > 0,
                f"adapter.branch=residual needs regions, and condition={condition.name} has none with these "
                "settings. Set adapter.places for a horizon, or adapter.regions=true for a layout.",
            )
            self.region_network = RegionNetwork(type_count, settings.features)
        elif self.is_conditioned:
            self.encoder = condition.create_encoder(shapes.text_width)
        if self.is_conditioned and settings.outline and condition.uses_horizon:
            self.skyline_prior = SkylinePrior(shapes.text_width)
        if self.is_conditioned and settings.latent_prior and type_count and shapes.latent_channels:
            self.latent_prior = LatentPrior(type_count, shapes.latent_channels)

    def get_weights(self) -> dict[str, Tensor]:
        """Return every tensor that an adapter's file stores."""
        return self.state_dict()

    def load_weights(self, weights: Mapping[str, Tensor], description: str) -> None:
        """Load `weights` of any format version. Errors start with `description`."""
        self.check_weights(weights, description)
        self.load_state_dict(migrate_weights(weights))

    def check_weights(self, weights: Mapping[str, Tensor], description: str) -> None:
        """Raise UserError unless `weights` have exactly this adapter's names and shapes."""
        expected, actual = self.get_weights(), migrate_weights(weights)
        shared = expected.keys() & actual.keys()
        mismatches = {
            "missing": expected.keys() - shared,
            "unexpected": actual.keys() - shared,
            "of another shape": {name for name in shared if expected[name].shape != actual[name].shape},
        }
        if names := set().union(*mismatches.values()):
            counts = ", ".join(f"{len(keys)} {label}" for label, keys in mismatches.items())
            raise UserError(f"{description} Tensors: {counts}; for example {min(names)}.")

    def initialize_from_base(self, denoiser: nn.Module, encode_prompt: EncodePrompt | None = None) -> None:
        """Start a new adapter's attention branches and encoder from the base's text pathway."""
        for name in self.shapes.attention:
            self._get_layer(f"{name}.attention").copy_text_projections(denoiser.get_submodule(name))
        if self.encoder is not None and encode_prompt is not None:
            self.condition.initialize_encoder(self.encoder, encode_prompt)

    def fit_skyline_prior(self, compositions: Sequence[Composition], mean_tokens: Tensor) -> None:
        """Fit to training crops' `compositions` and their captions' `mean_tokens`, [N, D]."""
        if self.skyline_prior is not None:
            inputs = default_collate([self.condition.encode_composition(entry) for entry in compositions])
            has_horizon = inputs["anchor"][:, 1] > 0
            selected = has_horizon if has_horizon.any() else ~has_horizon
            self.skyline_prior.fit(mean_tokens[selected], inputs["outline"][selected])

    def fit_latent_prior(self, examples: Iterable[tuple[Inputs, Tensor]]) -> None:
        """Fit to `examples`: each one composition's inputs and its latent, [C, h, w]."""
        if self.latent_prior is not None:
            self.latent_prior.fit(self.condition, examples)

    def encode_batch(
        self, compositions: Sequence[Composition], mean_tokens: Tensor, seeds: Sequence[int]
    ) -> Inputs:
        """Return the batched inputs of `compositions`, on the device of `mean_tokens`, [B, D].

        An outline that is None is sampled from the skyline prior with the image's prompt and seed. If a
        tilt is requested, that outline has none of its own.
        """
        if not self.is_conditioned:
            return {}
        encoded = []
        for composition, mean_token, seed in zip(compositions, mean_tokens, seeds, strict=True):
            if self.skyline_prior is not None and composition.anchor and composition.outline is None:
                outline = self.skyline_prior.sample_outline(mean_token, composition.anchor.horizon_y, seed)
                outline = level_outline(outline) if composition.tilt else outline
                composition = self.condition.adjust_outline(replace(composition, outline=outline))
            encoded.append(self.condition.encode_composition(composition))
        return {name: tensor.to(mean_tokens.device) for name, tensor in default_collate(encoded).items()}

    def compute_prior_latents(self, inputs: Inputs, grid: Grid) -> Tensor | None:
        """Return the mean clean latents of `inputs`, [B, C, *grid], or None without a latent prior."""
        return self.latent_prior(self.condition, inputs, grid) if self.latent_prior and inputs else None

    def compute_control(
        self,
        inputs: Inputs,
        condition_mask: Tensor,
        grids: Sequence[Grid],
        dtype: torch.dtype,
        *,
        anchor_strength: float = 1.0,
        lora_strength: float = 1.0,
    ) -> Control:
        """Return the control for a denoiser that computes in `dtype` at the resolutions `grids`.

        `condition_mask`, [B], is false where the condition is dropped. B may be a multiple of the batch size
        of `inputs`, which then repeat. With empty `inputs`, only the LoRA acts.
        """
        lora_scale = lora_strength * self.settings.lora_alpha / max(self.settings.lora_rank, 1)
        lora_layers = {name: self._get_layer(name) for name in self.shapes.lora}
        control = Control(
            {
                name: (layer.lora_A.weight.to(dtype), (layer.lora_B.weight * lora_scale).to(dtype))
                for name, layer in lora_layers.items()
            },
            self.settings.lora_dropout if self.training else 0.0,
        )
        if not inputs:
            return control
        inputs = {
            name: torch.cat([tensor] * (len(condition_mask) // len(tensor)))
            for name, tensor in inputs.items()
        }
        mask = condition_mask[:, None, None]
        # In bf16, the high Fourier frequencies would be noise.
        with torch.autocast("cpu" if mask.is_meta else mask.device.type, enabled=False):
            if self.region_network is not None:
                for name in self.shapes.residual:
                    control.residual[name] = self._get_layer(f"{name}.residual").prepare_weights(dtype)
                for rows, columns in grids:
                    features = self.region_network(self.condition, inputs, (rows, columns))
                    control.residual_features[rows * columns] = features * mask[..., None] * anchor_strength
            if self.encoder is not None:
                tokens = self.encoder(inputs) * mask
                if self.settings.branch == "concat":
                    return replace(control, tokens=tokens * anchor_strength)
                for name in self.shapes.attention:
                    branch = self._get_layer(f"{name}.attention")
                    keys, values = branch.to_k(tokens), branch.to_v(tokens) * anchor_strength
                    control.attention[name] = keys.to(dtype), values.to(dtype)
                for rows, columns in grids:
                    if (bias := self._compute_attention_bias(inputs, (rows, columns))) is not None:
                        control.attention_bias[rows * columns] = bias.to(dtype)
        return control

    def _compute_attention_bias(self, inputs: Inputs, grid: Grid) -> Tensor | None:
        """Return the log of each token's region weight, or minus infinity for padding."""
        bias = inputs["token_mask"][:, None, None].float().log() if "token_mask" in inputs else None
        if not self.condition.region_type_count:
            return bias
        weights = self.condition.rasterize_regions(inputs, grid).clamp_min(MIN_REGION_WEIGHT)
        return weights.log().flatten(1, 2)[:, None] + (0 if bias is None else bias)

    def _get_layer(self, name: str) -> Any:
        return self.layers.get_submodule(name)

    def _add_layer(self, name: str, layer: nn.Module) -> None:
        *path, leaf = name.split(".")
        parent: Any = self.layers
        for key in path:
            if key not in parent:
                parent[key] = nn.ModuleDict()
            parent = parent[key]
        parent[leaf] = layer


def migrate_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `weights` under the current format's names, whichever version they have."""
    migrated = {}
    for name, tensor in weights.items():
        for pattern, replacement in _MIGRATIONS:
            name = re.sub(pattern, replacement, name)
        migrated[name] = tensor
    return migrated


def list_grids(grid: Grid, level_count: int) -> list[Grid]:
    """Return `grid` and its halvings, `level_count` in all. A UNet's halving rounds up."""
    return [(-(-grid[0] // 2**level), -(-grid[1] // 2**level)) for level in range(level_count)]
