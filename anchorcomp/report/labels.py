"""The display names that `evaluate.labels` gives to models, and the labels in figures."""

import re
from collections.abc import Callable, Iterable, Mapping

from anchorcomp.config.settings import MIXED, ModelId, Settings
from anchorcomp.config.sweep import split_derived_name


def format_label(settings: Settings, model: ModelId) -> str:
    """Return the display name of `model`, which is its name unless its variant has a label."""
    declared_name, swept_values = split_derived_name(model.variant)
    if declared_name not in settings.evaluate.labels:
        return model.name
    label = settings.evaluate.labels[declared_name]
    details = [model.category] * (model.category != MIXED) + swept_values
    return f"{label} ({', '.join(details)})" if details else label


def list_labels(settings: Settings, models: Iterable[ModelId]) -> dict[str, str]:
    """Return the display name of each of `models` that has a label, by model name."""
    return {model.name: label for model in models if (label := format_label(settings, model)) != model.name}


def apply_labels(text: str, labels: Mapping[str, str]) -> str:
    """Return `text` with its label if it is a model's name, alone or followed by a colon or a remark."""
    name = text if text in labels else re.split(r": | \(", text, maxsplit=1)[0]
    return labels.get(name, name) + text[len(name) :]


def replace_undrawable_labels(
    labels: Iterable[str], noun: str, has_glyphs: Callable[[str], bool]
) -> tuple[list[str], str]:
    """Return `labels` with `noun` and a number for each that the font lacks, and a key for the caption."""
    drawable, note = list(labels), ""
    for index, label in enumerate(drawable):
        if not has_glyphs(label):
            drawable[index] = f"{noun} {index + 1}"
            note += f" {drawable[index]} is {label.removesuffix('.')}."
    return drawable, note
