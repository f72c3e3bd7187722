"""Parses YAML files and `key=value` arguments into flat dicts of dotted keys. Values stay text."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

import yaml

from anchorcomp.config.schema import prefix_errors
from anchorcomp.config.sweep import SWEEPABLE_KEY
from anchorcomp.config.training import TrainSettings
from anchorcomp.config.variants import Variant
from anchorcomp.utils.errors import UserError, require, suggest_name

type FlatSettings = dict[str, Any]  # dotted key -> value; an empty section has the value {}

_LOWERCASE_KEYS = ("preset", "condition", "category", "variant", "category_variant")
_SHELL_LINE_KEYS = ("setup", "site.setup")  # lists whose items may contain commas
_INTERNAL_FIELDS = ("site_overrides", "model_overrides")  # the loader fills them from other keys


class SweepValues(list[str]):
    """Several values of a setting that takes one."""


class _TextLoader(yaml.SafeLoader):
    """Reads scalars as text, so that `no` and `010` stay as typed."""

    yaml_implicit_resolvers: dict[str | None, list[Any]] = {}  # noqa: RUF012

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Reject a duplicate key, of which PyYAML would keep only the last."""
        node = super().compose_mapping_node(anchor)
        for key, count in Counter(str(key.value) for key, _ in node.value).items():
            if count > 1:
                raise yaml.YAMLError(f"The key `{key}` occurs {count} times. Keep one.")
        return node


_TextLoader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile("<<$"), "<")
_TextLoader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile("(~|null|Null|NULL)$"), "~nN")
_TextLoader.add_constructor("tag:yaml.org,2002:null", lambda *_: "")


def load_yaml(path: Path) -> Any:
    """Return the content of `path` with every scalar as text. A null becomes the empty string."""
    try:
        with path.open("rb") as file:
            return yaml.load(file, _TextLoader) or {}
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except yaml.YAMLError as error:
        message = f"Cannot read {path}: {' '.join(str(error).split())}"
        if b"\xc2\xa0" in path.read_bytes():
            message += " It contains a no-break space, which YAML does not treat as whitespace."
        raise UserError(message) from error


class SettingsParser:
    """Normalizes the keys that users write for the dataclass `root_class`, and rejects unknown ones.

    `subsections` maps a key that has a value of its own to the dataclass of the keys allowed under it.
    """

    def __init__(self, root_class: type, subsections: Mapping[str, type] | None = None) -> None:
        self._root_class, self._subsections = root_class, subsections or {}

    def read_file(self, path: Path) -> FlatSettings:
        tree = load_yaml(path)
        with prefix_errors(f"{path}: "):
            return self.flatten_tree(tree)

    def flatten_tree(self, tree: Any) -> FlatSettings:
        """Return the values of `tree`, whose keys may be nested or dotted. A list may be a CSV row."""
        return dict(self._flatten_value(self._root_class, tree, ""))

    def _flatten_value(self, annotation: Any, value: Any, key: str) -> Iterator[tuple[str, Any]]:
        if isinstance(value, dict):
            annotation = self._subsections.get(key, annotation)
        if not (is_dataclass(annotation) or get_origin(annotation) is dict):
            yield key, _parse_value(annotation, value, key)
            return
        require(
            not value or isinstance(value, dict), f"{key or 'The file'} must hold `name: value` settings."
        )
        if key and not value and key not in self._subsections:
            yield key, {}
        prefix = f"{key}." if key else ""
        for dotted_name, item in (value or {}).items():
            name, _, remainder = str(dotted_name).strip().partition(".")
            if get_origin(annotation) is dict:
                member = get_args(annotation)[1]
            else:
                name = name.lower().replace("-", "_")
                members = get_field_types(annotation) | (
                    {"train": TrainSettings} if annotation is Variant else {}
                )
                if name not in members:
                    raise self._create_unknown_key_error(annotation, prefix, name, remainder)
                member = members[name]
            yield from self._flatten_value(member, {remainder: item} if remainder else item, prefix + name)

    def _create_unknown_key_error(self, section: Any, prefix: str, name: str, remainder: str) -> UserError:
        """Suggest keys that end with what was typed, or that it abbreviates, or else the nearest sibling."""
        typed = f"{name}.{remainder}" if remainder else name
        keys = [prefix + key for key in _list_keys(section)]
        if not prefix:
            keys += [f"{root}.{key}" for root, cls in self._subsections.items() for key in _list_keys(cls)]
        matches = [key for key in keys if f".{typed}." in f"{key}."] or [
            key for key in keys if name == "".join(word[0] for word in key.rpartition(".")[2].split("_"))
        ]
        if matches and (len(name) > 1 or remainder):
            hint = f"Did you mean {' or '.join(dict.fromkeys(_cut_after(key, typed) for key in matches))}?"
        else:
            hint = suggest_name(prefix + name, [prefix + sibling for sibling in get_field_types(section)])
        return UserError(f"Unknown setting {prefix}{typed}. {hint}")


def unflatten_settings(values: FlatSettings) -> dict[str, Any]:
    """Return `values` as nested dicts."""
    tree: dict[str, Any] = {}
    for key, value in values.items():
        *parents, name = key.split(".")
        section = tree
        for parent in parents:
            section = section.setdefault(parent, {})
        if value == {}:
            section.setdefault(name, {})
        else:
            section[name] = value
    return tree


def select_section(values: FlatSettings, section: str) -> FlatSettings:
    """Return the entries of `values` under the key `section`, without that prefix."""
    prefix = f"{section}."
    return {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}


@cache
def get_field_types(data_class: Any) -> dict[str, Any]:
    """Return the type of each field of `data_class` that users can set by its name."""
    types = get_type_hints(data_class)
    return {
        entry.name: types[entry.name] for entry in fields(data_class) if entry.name not in _INTERNAL_FIELDS
    }


def _list_keys(data_class: Any) -> Iterator[str]:
    """Yield every dotted key of `data_class`, with NAME for the key of a dict of sections."""
    for name, annotation in get_field_types(data_class).items():
        if get_origin(annotation) is dict and is_dataclass(get_args(annotation)[1]):
            name, annotation = f"{name}.NAME", get_args(annotation)[1]
        yield from (f"{name}.{key}" for key in _list_keys(annotation)) if is_dataclass(annotation) else [name]


def _cut_after(key: str, part: str) -> str:
    """Return `key` without the components after `part`."""
    head, separator, _ = f"{key}.".partition(f".{part}.")
    return (head + separator).removesuffix(".")


def _parse_value(annotation: Any, value: Any, key: str) -> Any:
    require(not isinstance(value, dict), f"{key} takes a value and has no settings under it.")
    if get_origin(annotation) is not list:
        # Text may contain commas, so only a YAML list sweeps it.
        is_list = isinstance(value, list) or (annotation is not str and "," in str(value))
        if is_list and SWEEPABLE_KEY.fullmatch(key):
            values = value if isinstance(value, list) else _parse_value(list[str], value, key)
            require(
                bool(values) and all(isinstance(item, str) for item in values),
                f"{key}={value} must be one value, or a list of values to sweep.",
            )
            return SweepValues(values) if len(values) > 1 else values[0]
        require(not isinstance(value, list), f"{key} has a list where a single value is expected.")
        return value.strip().lower() if key in _LOWERCASE_KEYS and isinstance(value, str) else value
    if not isinstance(value, str | list):
        return value
    if isinstance(value, str) and key in _SHELL_LINE_KEYS:
        value = [value]
    elif isinstance(value, str):
        line = " ".join(value.strip().removeprefix("[").removesuffix("]").splitlines())
        value = [item for row in csv.reader([line], skipinitialspace=True) for item in row if item.strip()]
    return [_parse_value(str, item.strip() if isinstance(item, str) else item, key) for item in value]
