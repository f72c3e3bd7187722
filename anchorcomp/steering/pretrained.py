"""A trained adapter with its configuration, and the checks that it fits a base and a request."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from anchorcomp.composition.types import Composition
from anchorcomp.conditions import get_condition
from anchorcomp.config.settings import list_conditions
from anchorcomp.config.variants import AdapterSettings, SamplerSettings, Variant
from anchorcomp.model.checkpoint import Checkpoint
from anchorcomp.model.families import ModelFamily, get_family_title
from anchorcomp.model.shared_weights import unwrap_compiled
from anchorcomp.steering.adapter import Adapter, AdapterShapes
from anchorcomp.steering.serialization import AdapterConfig, read_adapter
from anchorcomp.utils.errors import UserError, require

_EMPTY_ADAPTER_SIZE = 512


@dataclass(frozen=True)
class PretrainedAdapter:
    config: AdapterConfig
    module: Adapter
    source: str  # the path or hub name, for messages and image metadata
    directory: Path

    @classmethod
    def load(cls, path: Path, source: str | None = None) -> Self:
        """Read the adapter in the directory or file `path`. Only JSON and safetensors are read."""
        config, weights = read_adapter(path)
        source, directory = source or str(path), path.parent if path.is_file() else path
        description = f"{source} is damaged: its tensors do not match its configuration."
        condition = get_condition(config.condition, config.variant.adapter, config.classes)
        try:
            shapes = AdapterShapes.from_weights(weights)
        except (KeyError, IndexError) as error:
            raise UserError(f"{description} Check {error}.") from error
        with torch.random.fork_rng([]):  # new modules draw their initial weights
            module = Adapter(condition, shapes)
        module.load_weights(weights, description)
        return cls(config, module.eval().requires_grad_(False), source, directory)

    @classmethod
    def create_empty(cls, base: str | Checkpoint) -> Self:
        """Return an adapter with no tensors, which leaves the downloaded `base` unchanged."""
        checkpoint = Checkpoint.find(base) if isinstance(base, str) else base
        sampler = SamplerSettings(solver="ddim" if checkpoint.family.has_cross_attention else "native")
        config = AdapterConfig(
            base=checkpoint.source,
            base_digest="",
            family=checkpoint.family.name,
            variant=Variant(adapter=AdapterSettings(branch="none", lora_rank=0), sampler=sampler),
            width=_EMPTY_ADAPTER_SIZE,
            height=_EMPTY_ADAPTER_SIZE,
            photos=0,
            steps=0,
            keep="last",
            step=0,
        )
        module = Adapter(get_condition(config.condition, config.variant.adapter), AdapterShapes(0, 0))
        return cls(config, module, checkpoint.source, checkpoint.directory)

    @property
    def parts(self) -> tuple[str, ...]:
        """The request keywords that it was trained to follow: "horizon", "subject" or "layout"."""
        return self.module.condition.parts if self.module.is_conditioned else ()

    @property
    def follows_skyline(self) -> bool:
        return "horizon" in self.parts and self.module.settings.outline

    def check_family(self, family_name: str) -> None:
        require(
            family_name == self.config.family,
            f"{self.source} is for {get_family_title(self.config.family)} (it was trained on "
            f"{self.config.base}), and this base is {get_family_title(family_name)}. Use a base of the "
            "adapter's family.",
        )

    def check_denoiser(self, family: ModelFamily, denoiser: Any) -> None:
        """Raise UserError unless training on `denoiser` would give tensors of the same names and shapes."""
        shapes = AdapterShapes.from_denoiser(family, unwrap_compiled(denoiser), self.module.settings)
        with torch.device("meta"):
            expected = Adapter(self.module.condition, shapes)
        expected.check_weights(
            self.module.get_weights(),
            f"{self.source} does not fit this base. Use the one that it was trained on, {self.config.base}.",
        )

    def check_parts(self, **requested: object) -> None:
        """Raise UserError if a part in `requested` is not None and the adapter does not follow it."""
        for part, value in requested.items():
            if value is not None and part not in self.parts:
                followed = " and a ".join(self.parts)
                reason = f"It follows a {followed}" if self.parts else "A LoRA alone carries no control"
                names = (name for name in list_conditions() if part in get_condition(name).parts)
                raise UserError(
                    f"{self.source} was not trained to place a {part}. {reason}. "
                    f"Train one with condition={next(names)} variant=placed."
                )

    def check_horizon_shape(self, *, has_tilt: bool, has_skyline: bool = False) -> None:
        """Raise UserError if a tilt or a skyline is requested and the adapter does not follow it."""
        for keyword, is_requested in (("tilt", has_tilt), ("skyline", has_skyline)):
            require(
                self.follows_skyline or not is_requested,
                f"{self.source} was not trained to follow a {keyword}. Omit the {keyword}, or train an "
                "adapter with `anchorcomp fit` or with variants.placed.adapter.outline=true.",
            )

    def check_composition(self, composition: Composition) -> bool:
        """Return whether `composition` requests anything. Raise UserError if the adapter cannot follow it."""
        parts = {"horizon": composition.anchor, "subject": composition.subject, "layout": composition.layout}
        self.check_parts(**parts)
        self.check_horizon_shape(has_tilt=bool(composition.tilt))  # a reference photo's outline is optional
        if not any(parts.values()):
            return False
        self.module.condition.encode_composition(composition)  # refuses unknown classes
        return True
