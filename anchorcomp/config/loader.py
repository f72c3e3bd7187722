"""Loads an experiment's settings: a preset or the stored settings, then `config=` files, then arguments."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from anchorcomp.config.parsing import (
    FlatSettings,
    SettingsParser,
    SweepValues,
    select_section,
    unflatten_settings,
)
from anchorcomp.config.schema import build_dataclass, prefix_errors
from anchorcomp.config.settings import SMALL, Settings, list_conditions
from anchorcomp.config.site import Site, load_site
from anchorcomp.config.sweep import is_derived_name
from anchorcomp.config.variants import Variant
from anchorcomp.utils.errors import require, require_choice, suggest_name
from anchorcomp.utils.io import RESOURCES, read_json, write_json

CONFIGS = RESOURCES / "configs"
SETTINGS_FILE = "settings.json"
VERSION = 4  # earlier versions lack only settings that have defaults
COMMAND_LINE = "command line"

# For each key, the test that its value is a path rather than a hub name or a built-in name.
_PATH_TESTS: dict[str, Callable[[Path], bool]] = {
    "data": lambda path: True,
    "cache": lambda path: True,
    "base": lambda path: path.is_dir() and str(path) != SMALL,
    "site": Path.is_file,
    "extract.captions": Path.is_file,
    "extract.clip_weights": Path.is_file,
    "layout.annotations": Path.exists,
    "subject.table": Path.is_file,
    "subject.detector": Path.is_dir,
    "generate.prompts": Path.is_file,
    "generate.controlnet": Path.is_dir,
    "generate.controlnet_base": Path.is_dir,
    "generate.controlnet_palette": Path.is_file,
    "generate.gligen": Path.is_dir,
    "evaluate.fid_weights": Path.is_file,
    "evaluate.clip_weights": Path.is_file,
    "evaluate.niqe_weights": Path.is_file,
    "evaluate.external": lambda path: True,
    "train.init": lambda path: True,
}
_VARIANT_TRAIN_KEY = re.compile(r"variants\.[^.]+\.train\.\w+")
_PARSER = SettingsParser(Settings, {"site": Site})


@dataclass
class _MergedSettings:
    """Unvalidated values by dotted key, and the source of each. A later source overrides an earlier one."""

    values: FlatSettings = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)
    # As `Settings.model_overrides`. A swept key also keeps its earlier single value in `values`.
    overrides: dict[str, list[str]] = field(default_factory=dict)

    def add_values(self, values: FlatSettings, source: str) -> None:
        for key, value in values.items():
            self.sources[key] = source
            if isinstance(value, SweepValues):
                self.overrides[key] = list(value)
            elif _VARIANT_TRAIN_KEY.fullmatch(key):
                self.overrides[key] = [value] if value else []  # an empty value removes the override
            else:
                self.values[key] = value
                self.overrides.pop(key, None)

    def merge_from(self, other: "_MergedSettings") -> None:
        kept_overrides = {key: values for key, values in self.overrides.items() if key not in other.values}
        self.overrides = kept_overrides | other.overrides
        self.values |= other.values
        self.sources |= other.sources

    def list_variants(self) -> list[str]:
        keys = select_section(self.values | self.overrides, "variants")
        return list(dict.fromkeys(key.partition(".")[0] for key in keys))


def load_settings(arguments: Sequence[str]) -> Settings:
    """Return the settings for `key=value` arguments, where `config=FILE` reads more. Writes nothing."""
    return load_settings_with_sources(arguments)[0]


def load_settings_with_sources(arguments: Sequence[str]) -> tuple[Settings, dict[str, str]]:
    """Return the settings, and the source of each dotted key that does not have its default."""
    requested = _parse_arguments(arguments)
    preset = requested.values.get("preset", Settings.preset)
    require_choice("preset", preset, (path.stem for path in (CONFIGS / "presets").glob("*.yaml")))
    output_directory = Path(requested.values.get("out") or f"runs/{preset}").expanduser().resolve()
    require(
        output_directory.is_dir() or not output_directory.exists(),
        f"out={output_directory} is a file. Name a directory.",
    )
    if (output_directory / SETTINGS_FILE).exists():
        merged = _read_stored_settings(output_directory / SETTINGS_FILE, requested.values)
    else:
        merged = _read_defaults(preset, requested.values)
    _apply_requested_settings(merged, requested)
    settings = _build_settings(merged, output_directory)
    if select_section(requested.values, "site"):
        load_site(settings.site, settings.site_overrides)  # so that an invalid value is never stored
    for name in select_section(requested.values, "evaluate.labels").keys() & settings.evaluate.labels.keys():
        rows = [*settings.declared_variants, *settings.evaluate.external, "controlnet", "gligen"]
        require(name in rows, f"evaluate.labels.{name}: no row has this name. {suggest_name(name, rows)}")
    return settings, merged.sources


def save_settings(settings: Settings) -> None:
    write_json(settings.output_directory / SETTINGS_FILE, settings.to_json(), version=VERSION)


def _parse_arguments(arguments: Sequence[str]) -> _MergedSettings:
    """Return the values of the `config=` files, overridden by the other arguments."""
    requested = _MergedSettings()
    typed: FlatSettings = {}
    for argument in arguments:
        key, separator, value = argument.partition("=")
        require(bool(separator), f"{argument!r} is not a setting. Write it as key=value.")
        if key == "config":
            requested.add_values(_PARSER.read_file(Path(value).expanduser()), value)
        else:
            typed |= _PARSER.flatten_tree({key: value})
    requested.add_values(typed, COMMAND_LINE)
    return requested


def _read_defaults(preset: str, requested: FlatSettings) -> _MergedSettings:
    """Return the built-in variants, overridden by the condition's file, if any, and then by `preset`."""
    from_preset = _read_preset(preset)
    condition = (from_preset.values | requested).get("condition", Settings.condition)
    require_choice("condition", condition, list_conditions())
    merged = _MergedSettings({"data": _resolve_paths("data", Settings.data)})
    merged.add_values(_PARSER.read_file(CONFIGS / "variants.yaml"), "variants.yaml")
    if (path := CONFIGS / "conditions" / f"{condition}.yaml").exists():
        merged.add_values(_PARSER.read_file(path), f"condition {condition}")
    merged.merge_from(from_preset)
    merged.values["preset"] = preset
    return merged


def _read_preset(name: str) -> _MergedSettings:
    """Return the preset `name` merged over the one that its `preset` key names."""
    values = _PARSER.read_file(CONFIGS / "presets" / f"{name}.yaml")
    merged = _read_preset(values["preset"]) if "preset" in values else _MergedSettings()
    merged.add_values(values, f"preset {name}")
    return merged


def _read_stored_settings(path: Path, requested: FlatSettings) -> _MergedSettings:
    """Return the values in `path`, except those that a variant inherits, so that it follows its parent."""
    require(
        not _is_foreign_json(path), f"{path} was not written by anchorcomp. Move it, or choose another out=."
    )
    tree = read_json(path, version=VERSION)
    with prefix_errors(f"{path}: "):
        overrides = tree.pop("model_overrides", {})
        require(isinstance(overrides, dict), "model_overrides must hold `name: value` settings.")
        stored = _PARSER.flatten_tree({"site": tree.pop("site_overrides", {})}) | _PARSER.flatten_tree(tree)
    for key in ("preset", "condition"):
        value = stored.get(key, getattr(Settings, key))
        require(
            requested.get(key, value) == value,
            f"{path.parent} holds an experiment with {key}={value}. "
            f"Give {key}={requested.get(key)} another out=.",
        )
    merged = _MergedSettings()
    merged.add_values(stored, SETTINGS_FILE)
    with prefix_errors(f"{path}: "):
        merged.add_values(_PARSER.flatten_tree(overrides), SETTINGS_FILE)
    for name in merged.list_variants():
        if parent := stored.get(f"variants.{name}.like"):
            for key, value in select_section(stored, f"variants.{parent}").items():
                if key != "like" and stored.get(f"variants.{name}.{key}") == value:
                    del merged.values[f"variants.{name}.{key}"]
    return merged


def _is_foreign_json(path: Path) -> bool:
    """Return whether `path` is valid JSON without the keys of every stored version."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError:
        return False
    return not (isinstance(content, dict) and {"version", "variants"} <= content.keys())


def _apply_requested_settings(merged: _MergedSettings, requested: _MergedSettings) -> None:
    existing_variants = merged.list_variants()
    # Values that a requested key implies, unless they are requested too.
    if "data" in requested.values:
        merged.add_values({"scenes.count": 0}, requested.sources["data"])
    if "variant" in requested.values:
        merged.add_values({"category_variant": []}, requested.sources["variant"])
    requested.values = {key: _resolve_paths(key, value) for key, value in requested.values.items()}
    requested.overrides = {key: _resolve_paths(key, values) for key, values in requested.overrides.items()}
    merged.merge_from(requested)
    for name in requested.list_variants():
        require(
            name in existing_variants
            or f"variants.{name}.like" in requested.values
            or name in merged.values.get("variant", ()),
            f"There is no variant named {name}. {suggest_name(name, existing_variants)} "
            f"To define it, add variants.{name}.like=placed.",
        )


def _resolve_paths(key: str, value: Any) -> Any:
    """Return `value` with its paths made absolute, because jobs may start in another directory."""
    if isinstance(value, list):
        return [_resolve_paths(key, item) for item in value]
    parts = key.split(".")
    is_path = _PATH_TESTS.get(".".join(parts[-2:] if parts[0] == "variants" else parts[:2]))
    if value and is_path and is_path(Path(value).expanduser()):
        return str(Path(value).expanduser().resolve())
    return value


def _build_settings(merged: _MergedSettings, output_directory: Path) -> Settings:
    names = merged.list_variants()
    if batch_sizes := merged.overrides.get("train.batch"):
        merged.values["train.batch"] = batch_sizes[0]  # the earlier value may not split over the processes
    variants = {}
    for name in names:
        require(not is_derived_name(name), f"variants.{name}: a variant's name cannot contain =. Rename it.")
        values = _inherit_variant(merged, name, names)
        with prefix_errors(f"variants.{name}."):
            variants[name] = build_dataclass(Variant, unflatten_settings(values))
    tree = unflatten_settings(
        {key: value for key, value in merged.values.items() if not key.startswith("site.")}
    )
    site_overrides = {
        key: value for key, value in select_section(merged.values, "site").items() if value != {}
    }
    tree |= {"out": str(output_directory), "variants": variants, "site_overrides": site_overrides}
    model_overrides = {key: values for key, values in merged.overrides.items() if values}
    return build_dataclass(Settings, tree | {"model_overrides": model_overrides})


def _inherit_variant(merged: _MergedSettings, name: str, candidates: Sequence[str]) -> FlatSettings:
    """Return the values of the variant `name` over those of its parent, which must be in `candidates`."""
    values = select_section(merged.values, f"variants.{name}")
    values.pop("train", None)  # an empty section
    if not (parent := values.get("like")):
        return values
    candidates = [candidate for candidate in candidates if candidate != name]
    require_choice(f"variants.{name}.like", parent, candidates)
    inherited = _inherit_variant(merged, parent, candidates)
    for key in inherited.keys() - values.keys():
        merged.sources[f"variants.{name}.{key}"] = f"variant {parent}"
    return inherited | values
