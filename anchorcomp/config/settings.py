"""The top level of an experiment's settings."""

import json
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from anchorcomp.config.data import ExtractSettings, LayoutSettings, SceneSettings, SubjectSettings
from anchorcomp.config.evaluation import EvaluateSettings, GenerateSettings
from anchorcomp.config.refine import RefineSettings
from anchorcomp.config.schema import define_section
from anchorcomp.config.sweep import ResolvedVariant, is_derived_name, resolve_variants
from anchorcomp.config.training import Precision, SmallBaseSettings, TrainSettings
from anchorcomp.config.variants import Variant
from anchorcomp.utils.errors import require, require_choice
from anchorcomp.utils.io import create_added_field, create_runtime_field

MIXED = "mixed"  # the category that contains every photo
SMALL = "small"  # the base model that the experiment trains itself


def list_conditions() -> list[str]:
    """Return the names that `condition=` accepts: the modules of `anchorcomp.conditions`, unimported."""
    modules = (Path(__file__).parents[1] / "conditions").glob("[!_.]*.py")
    return sorted(path.stem for path in modules if path.stem != "base")


@dataclass(frozen=True)
class ModelId:
    """One variant trained on one category."""

    category: str
    variant: str

    @property
    def name(self) -> str:
        return f"{self.category}-{self.variant}"


@define_section()
class Settings:
    preset: str = "sd15"
    """Starting values, from configs/presets. Fixed once `out` holds an experiment."""
    data: str = "data"
    """Directory of photos."""
    out: str = ""
    """Output directory, which also stores these settings. Empty: runs/PRESET."""
    cache: str = create_added_field("")
    """Directory through which experiments share encoded photos and captions. Empty: none."""
    base: str = "stable-diffusion-v1-5/stable-diffusion-v1-5"
    """Base model: a hub name, a diffusers directory, or `small` to train one on the photos."""
    offload: Literal["none", "model", "sequential"] = create_added_field("none")
    """CPU offloading of the base model, which saves GPU memory."""
    quantization: Literal["", "bitsandbytes_4bit", "bitsandbytes_8bit"] = create_added_field("")
    """Quantization of the base model. Empty: none."""
    compile: Literal["none", "blocks", "cuda_graphs"] = create_runtime_field("none")
    """Compile the denoiser's repeated blocks in long training and generation tasks. Not yet run on a GPU."""
    vae_precision: Precision = create_runtime_field("fp32")
    """Of the VAE in encoding and generation tasks; `auto` as for `train.precision`. Not yet run on a GPU."""
    site: str = "default"
    """Cluster profile: a name in slurm/sites, or a file. `site.KEY=VALUE` overrides one of its keys."""
    site_overrides: dict[str, str | list[str]] = create_added_field({})  # the `site.KEY` arguments, by KEY
    condition: str = "horizon"
    """What the adapters follow: a module of anchorcomp/conditions. Fixed once `out` holds an experiment."""
    category: list[str] = field(default_factory=lambda: [MIXED])
    """Categories to train a model for; `mixed` is all photos."""
    variant: list[str] = field(default_factory=lambda: ["placed"])
    """Variants to train for each category."""
    category_variant: list[str] = field(default_factory=list)
    """If not empty, replaces `variant` for categories other than `mixed`."""
    scenes: SceneSettings = field(default_factory=SceneSettings)
    extract: ExtractSettings = field(default_factory=ExtractSettings)
    layout: LayoutSettings = field(default_factory=LayoutSettings)
    subject: SubjectSettings = field(default_factory=SubjectSettings)
    small_base: SmallBaseSettings = field(default_factory=SmallBaseSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    generate: GenerateSettings = field(default_factory=GenerateSettings)
    evaluate: EvaluateSettings = field(default_factory=EvaluateSettings)
    refine: RefineSettings = field(default_factory=RefineSettings)
    variants: dict[str, Variant] = field(default_factory=dict)  # construction adds the derived ones
    # The values of each swept key, and of each `variants.NAME.train.KEY`.
    model_overrides: dict[str, list[str]] = create_added_field({})

    def __post_init__(self) -> None:
        derived = {
            name: entry.variant for name, entry in self.resolved_variants.items() if entry.swept_values
        }
        object.__setattr__(self, "variants", self.declared_variants | derived)
        require_choice("condition", self.condition, list_conditions())
        require(
            self.compile == "none" or self.offload != "sequential",
            f"compile={self.compile} needs the denoiser on the device. Set offload=model or compile=none.",
        )
        require(bool(self.category), f"category= is empty. Name a category, or {MIXED} for all photos.")
        require(bool(self.variant), f"variant= is empty. Choose from: {', '.join(self.variants)}.")
        for name in [*self.variant, *self.category_variant]:
            require_choice("variant", name, self.variants)
        names = {
            "category": self.category,
            "variants": self.variants,
            "evaluate.external": self.evaluate.external,
        }
        for key, section_names in names.items():
            for name in section_names:
                require(
                    name.isprintable() and not set(name) & set("/\\") and name[:1] not in ("", "."),
                    f"{key}: {name!r} cannot name a directory. Use no slash and no leading dot.",
                )

    @property
    def declared_variants(self) -> dict[str, Variant]:
        """The variants that settings define, without those that sweeps derive from them."""
        return {name: variant for name, variant in self.variants.items() if not is_derived_name(name)}

    @cached_property
    def resolved_variants(self) -> dict[str, ResolvedVariant]:
        """Each entry of `variants` with its own training settings and its swept values."""
        return resolve_variants(self.declared_variants, self.train, self.model_overrides, self.evaluate.steps)

    @property
    def models(self) -> list[ModelId]:
        """The requested models. A swept variant stands for those derived from it."""
        members: dict[str, list[str]] = {}
        for name, entry in self.resolved_variants.items():
            if entry.is_model:
                members.setdefault(entry.declared_name, []).append(name)
        models = (
            ModelId(category, member)
            for category in self.category
            for variant in (category != MIXED and self.category_variant) or self.variant
            for member in members.get(variant, [variant])
        )
        return list(dict.fromkeys(models))

    @property
    def output_directory(self) -> Path:
        return Path(self.out)

    @property
    def photo_directory(self) -> Path:
        return self.output_directory / "scenes" if self.scenes.count else Path(self.data)

    @property
    def base_source(self) -> str:
        """The hub name or directory to load the base model from."""
        return str(self.output_directory / "base") if self.base == SMALL else self.base

    def get_adapter_directory(self, model: ModelId) -> Path:
        return self.output_directory / "adapters" / model.name

    def get_trained_model(self, model: ModelId) -> ModelId:
        """Return the model whose training run has the weights of `model`, which is usually `model`."""
        return ModelId(model.category, self.resolved_variants[model.variant].weights_name)

    def select_variant(self, name: str) -> "Settings":
        """Return settings without overrides, in which the variant `name` replaces its declared variant."""
        entry = self.resolved_variants[name]
        if not (self.model_overrides or self.evaluate.steps):
            return self
        return replace(
            self,
            train=entry.train,
            evaluate=replace(self.evaluate, steps=[]),
            variant=[entry.declared_name],
            category_variant=[],
            variants=self.declared_variants | {entry.declared_name: entry.variant},
            model_overrides={},
        )

    def to_json(self) -> dict[str, Any]:
        """Return the values to store, from which `build_dataclass` makes equal settings."""
        values = vars(self) | {"variants": self.declared_variants}
        content = {definition.name: values[definition.name] for definition in fields(self)}
        return json.loads(json.dumps(content, default=asdict))
