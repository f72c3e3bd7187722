"""Prompt files (`generate.prompts`), and the selection of prompts for each model."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from anchorcomp.config.parsing import load_yaml
from anchorcomp.config.settings import MIXED
from anchorcomp.utils.errors import UserError, require, suggest_name
from anchorcomp.utils.io import RESOURCES, create_added_field

PROMPT_DIRECTORY = RESOURCES / "configs" / "prompts"
VERSION = "1"
MIXED_PROMPT_COUNT = 10  # as in the paper
PLACEHOLDER = "{category}"
_MIXED_PLACEHOLDER_VALUE = "landscape"
_CATEGORY_NAME_PROMPTS = "words"  # the built-in file that is adapted to the photos' categories
_KEYS = ("version", "categories", "other", "validation")


@dataclass(frozen=True, slots=True)
class Prompt:
    text: str
    category: str  # the scene category that `text` describes
    photo: str = create_added_field("")  # the photo whose caption is `text`, if its layout is requested too


@dataclass(frozen=True)
class PromptFile:
    categories: dict[str, list[str]]
    other: list[str]  # templates for a category that is not in `categories`
    validation: list[str]  # templates for generate.validation=paper

    def select_prompts(self, category: str) -> list[Prompt]:
        """Return the prompts for a model of `category`. Mixed, unless listed, interleaves all the lists."""
        if category != MIXED or MIXED in self.categories:
            texts = self.categories.get(category) or _fill_templates(self.other, category)
            return [Prompt(text, category) for text in texts]
        lists = [[Prompt(text, name) for text in texts] for name, texts in self.categories.items()]
        interleaved = [prompt for prompt in chain(*zip_longest(*lists)) if prompt]
        return interleaved[: max(MIXED_PROMPT_COUNT, len(lists))]

    def select_validation_prompts(self, category: str) -> list[Prompt]:
        """Return the `validation` prompts for `category`, or its regular prompts if there are none."""
        texts = _fill_templates(self.validation, category)
        return [Prompt(text, category) for text in texts] or self.select_prompts(category)


def read_prompts(source: str, photo_categories: Collection[str] = ()) -> PromptFile:
    """Read `source`: the name of a file in configs/prompts, or the path of a YAML or .txt file."""
    names = [path.stem for path in PROMPT_DIRECTORY.glob("*.yaml")]
    path = PROMPT_DIRECTORY / f"{source}.yaml" if source in names else Path(source).expanduser()
    require(
        path.is_file(),
        f"generate.prompts={source} is not a file or a built-in name. {suggest_name(source, names)}",
    )
    if path.suffix.lower() == ".txt" and (prompt_file := _read_text_file(path)):
        return prompt_file
    prompt_file = _read_yaml_file(path)
    if source != _CATEGORY_NAME_PROMPTS or not photo_categories:
        return prompt_file
    # The small base's tokenizer has only the words of its training captions.
    listed = prompt_file.categories
    names = [name for name in listed if name in photo_categories]
    names += sorted(set(photo_categories) - listed.keys())
    categories = {name: [name.replace("_", " ")] for name in names[: len(listed)]}
    return PromptFile(categories, prompt_file.other, prompt_file.validation)


def _read_text_file(path: Path) -> PromptFile | None:
    """Return the non-blank lines of `path` as every model's prompts, or None if it is in the YAML format."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"generate.prompts={path} is not UTF-8 ({error.reason}). Convert it.") from error
    if re.search(r"""^[{\s]*["']?categories["']?:""", text, re.MULTILINE):
        return None
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    require(bool(lines), f"generate.prompts={path} is empty. Write one prompt per line.")
    return PromptFile({MIXED: _fill_templates(lines, MIXED)}, lines, [])


def _read_yaml_file(path: Path) -> PromptFile:
    content = load_yaml(path)
    require(
        isinstance(content, dict)
        and isinstance(content.get("categories"), dict)
        and bool(content["categories"]),
        f"{path} must be YAML with `categories:` and under it a list of prompts for each category, "
        "or a .txt file with one prompt per line.",
    )
    require(
        (content.get("version") or VERSION) == VERSION,
        f"{path} has format version {content.get('version')}, and this release reads version {VERSION}.",
    )
    for key in content:
        require(key in _KEYS, f"{path} has an unknown key {key}. {suggest_name(key, _KEYS)}")
    keys: dict[str, str] = {}
    for key in content["categories"]:
        first_key = keys.setdefault(key.strip().lower(), key)
        require(
            first_key == key,
            f"{path}: the lists `{first_key}` and `{key}` are for the same category, because category names "
            "are case-insensitive. Merge them or rename one.",
        )
    return PromptFile(
        {name: _parse_prompt_list(path, key, content["categories"][key]) for name, key in keys.items()},
        _parse_prompt_list(path, "other", content.get("other", [PLACEHOLDER])),
        _parse_prompt_list(path, "validation", content["validation"]) if "validation" in content else [],
    )


def _parse_prompt_list(path: Path, key: str, value: Any) -> list[str]:
    require(
        isinstance(value, list) and bool(value) and all(text and isinstance(text, str) for text in value),
        f"{path}: `{key}` must be a list of non-empty prompts. "
        "Quote a prompt that contains a colon or starts with a brace.",
    )
    return list(value)


def _fill_templates(templates: list[str], category: str) -> list[str]:
    value = _MIXED_PLACEHOLDER_VALUE if category == MIXED else category
    return [template.replace(PLACEHOLDER, value) for template in templates]
