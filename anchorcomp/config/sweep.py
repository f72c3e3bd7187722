"""Expands sweeps and per-variant training settings into one derived variant for each combination.

A derived variant is named after the declared one and its swept values: `placed+seed=1+learning_rate=0.003`.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import Any

from anchorcomp.config.schema import prefix_errors
from anchorcomp.config.training import EXPERIMENT_KEYS, RUNTIME_KEYS, TrainSettings
from anchorcomp.config.variants import Variant
from anchorcomp.utils.errors import require
from anchorcomp.utils.io import compute_digest

MAX_COMBINATIONS = 1000  # of one variant
SEED_KEY = "train.seed"
STEP_KEY = "step"  # an entry of evaluate.steps
SWEEPABLE_KEY = re.compile(r"train\.\w+|variants\.[^.]+\.(train|adapter|recipe|sampler)\.\w+")
_PLAIN_VALUE = re.compile(r"[a-z0-9_.-]{1,16}")


@dataclass(frozen=True)
class ResolvedVariant:
    """A variant with every setting that is specific to it."""

    declared_name: str
    swept_values: dict[str, Any]  # by key within the variant, such as `train.seed` or `sampler.steps`
    variant: Variant
    train: TrainSettings
    weights_name: str  # the variant whose training run has its weights: its own name, unless they are shared
    is_model: bool = True  # False if it is trained only for the variants that share its weights

    @property
    def pooled_name(self) -> str:
        """The name that it shares with the variants that differ only in `train.seed`."""
        values = {key: value for key, value in self.swept_values.items() if key != SEED_KEY}
        return _format_name(self.declared_name, values)

    def get_value(self, key: str) -> Any:
        """Return the value of a key that may be swept, or None if it does not apply to this variant."""
        if key == STEP_KEY or (key.startswith("train.") and not self.variant.is_trained):
            return self.swept_values.get(key)
        return _get_value({**vars(self.variant), "train": self.train}, key)


def is_derived_name(name: str) -> bool:
    return "=" in name


def split_derived_name(name: str) -> tuple[str, list[str]]:
    """Return the declared name in `name`, and its `KEY=VALUE` parts."""
    declared_name, *parts = re.split(r"\+(?=[\w.]+=)", name)
    return declared_name, parts


def format_value(value: Any) -> str:
    """Return `value` as it is written on the command line."""
    if isinstance(value, list):
        return ",".join(map(format_value, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def resolve_variants(
    variants: Mapping[str, Variant],
    train: TrainSettings,
    overrides: Mapping[str, Sequence[str]],
    exported_steps: Sequence[int],
) -> dict[str, ResolvedVariant]:
    """Return the declared `variants` and those derived from them, by name.

    `overrides` has the values of each swept key and each `variants.NAME.train.KEY`.
    """
    for key, values in overrides.items():
        _check_override(key, values)
    resolved: dict[str, ResolvedVariant] = {}
    for name, variant in variants.items():
        axes = _select_overrides(name, variants, overrides)
        with prefix_errors(
            f"variants.{name}." * any(key.startswith("variants.") for key, _ in axes.values())
        ):
            resolved |= _expand_variant(
                name, variant, train, {key: values for key, (_, values) in axes.items()}, exported_steps
            )
    return resolved


def _check_override(key: str, values: Sequence[str]) -> None:
    section, _, name = key.rpartition(".")
    setting = f"{key}={','.join(values)}"
    require(bool(SWEEPABLE_KEY.fullmatch(key)), f"{setting} cannot be swept. Give one value.")
    if section.rpartition(".")[2] == "train":
        require(
            len(values) < 2 or name not in RUNTIME_KEYS,
            f"{setting}: this setting does not change a model, so it cannot be swept. Give one value.",
        )
        require(name not in EXPERIMENT_KEYS, f"{setting}: all variants share it. Set train.{name} instead.")


def _select_overrides(
    name: str, variants: Mapping[str, Variant], overrides: Mapping[str, Sequence[str]]
) -> dict[str, tuple[str, Sequence[str]]]:
    """Return the (full key, values) that apply to the variant `name`, by key within the variant."""
    variant = variants[name]
    if variant.like:  # it inherits a sweep unless it has a value of its own
        parent = variants[variant.like]
        selected = {
            key: entry
            for key, entry in _select_overrides(variant.like, variants, overrides).items()
            if key.startswith("train.") or _get_value(vars(variant), key) == _get_value(vars(parent), key)
        }
    else:
        selected = {key: (key, values) for key, values in overrides.items() if key.startswith("train.")}
    prefix = f"variants.{name}."
    return selected | {
        key.removeprefix(prefix): (key, values) for key, values in overrides.items() if key.startswith(prefix)
    }


def _expand_variant(
    name: str,
    variant: Variant,
    train: TrainSettings,
    overrides: Mapping[str, Sequence[str]],
    exported_steps: Sequence[int],
) -> Iterator[tuple[str, ResolvedVariant]]:
    if not variant.is_trained:
        overrides = {key: values for key, values in overrides.items() if not key.startswith("train.")}
    fixed = {key: values[0] for key, values in overrides.items() if len(values) == 1}
    axes = {key: overrides[key] for key in sorted(overrides.keys() - fixed.keys(), key=_rank_key)}
    count = math.prod(map(len, axes.values())) * (1 + len(exported_steps))
    require(
        count <= MAX_COMBINATIONS,
        f"{' x '.join([*axes, *['evaluate.steps'] * bool(exported_steps)])} makes {count:,} models of "
        f"{name}; the limit is {MAX_COMBINATIONS:,}. Sweep fewer values.",
    )

    def resolve_combination(values: Mapping[str, Any], *, is_model: bool) -> tuple[str, ResolvedVariant]:
        sections = _replace_values({**vars(variant), "train": train}, fixed | dict(values))
        swept = {key: _get_value(sections, key) for key in values}  # as validated: 1e-3 is 0.001
        own_train = sections.pop("train")
        own_variant = variant if sections == vars(variant) else Variant(**sections)
        weights_name = _format_name(name, _omit_sampler(swept) if own_variant.is_trained else swept)
        return _format_name(name, swept), ResolvedVariant(
            name, swept, own_variant, own_train, weights_name, is_model
        )

    yield resolve_combination({}, is_model=False)
    for combination in product(*axes.values()):
        values = dict(zip(axes, combination, strict=True))
        derived_name, entry = resolve_combination(values, is_model=True)
        if entry.weights_name != derived_name:
            yield resolve_combination(_omit_sampler(values), is_model=False)
        yield derived_name, entry
        for step in exported_steps if entry.variant.is_trained else ():
            swept = entry.swept_values | {STEP_KEY: step}
            yield _format_name(name, swept), replace(entry, swept_values=swept)


def _rank_key(key: str) -> tuple[bool, bool, str]:
    """Order the keys so that a name does not depend on the order of the arguments."""
    return key.startswith("sampler."), key == SEED_KEY, key


def _omit_sampler(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if not key.startswith("sampler.")}


def _get_value(sections: Mapping[str, Any], key: str) -> Any:
    section, _, name = key.partition(".")
    return getattr(sections[section], name)


def _replace_values(sections: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `sections` with the SECTION.KEY `values`, which are validated together."""
    changes: dict[str, dict[str, Any]] = {}
    for key, value in values.items():
        section, _, name = key.partition(".")
        changes.setdefault(section, {})[name] = value
    return dict(sections) | {
        name: (_replace_train if name == "train" else replace)(sections[name], **section_changes)
        for name, section_changes in changes.items()
    }


# Every variant repeats a sweep of `train.`, and every copy of the settings resolves the variants again.
_replace_train: Any = lru_cache(maxsize=2 * MAX_COMBINATIONS)(replace)


def _format_name(name: str, swept_values: Mapping[str, Any]) -> str:
    """Return a valid directory name. A digest stands in for text such as a prompt or a path."""
    for key, value in swept_values.items():
        text = format_value(value).replace("+", "p")
        name += f"+{key.removeprefix('train.')}="
        name += text if _PLAIN_VALUE.fullmatch(text) else compute_digest(value)[:8]
    return name
