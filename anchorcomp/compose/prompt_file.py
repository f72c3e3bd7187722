"""Reads the file of `draw --prompts`: one prompt on each line, or a table with a `prompt` column."""

import difflib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anchorcomp.compose.parsing import parse_number
from anchorcomp.data.tables import InvalidTableError, read_csv, translate_read_errors
from anchorcomp.utils.errors import UserError, require

MAX_BYTES = 16 << 20
# Each column is a field of `Order`.
_TEXT_COLUMNS = ("prompt", "negative_prompt", "horizon", "tilt", "skyline", "subject", "aspect", "scheduler")
_INTEGER_COLUMNS = ("seed", "width", "height", "steps")
_NUMBER_COLUMNS = ("guidance", "anchor_guidance", "anchor_strength", "lora_strength", "image_strength")
_PATH_COLUMNS = ("like", "layout", "legend", "image")
_COLUMNS = (*_TEXT_COLUMNS, *_INTEGER_COLUMNS, *_NUMBER_COLUMNS, *_PATH_COLUMNS)
_HEADER = re.compile(r'(^|[,;\t|])\s*"?prompt"?\s*([,;\t|]|$)', re.IGNORECASE)
_MISSPELLING_SIMILARITY = 0.8


@dataclass(frozen=True)
class PromptRow:
    location: str  # starts the row's error messages
    fields: dict[str, Any]  # its cells that are not empty


def read_prompt_file(path: Path) -> tuple[list[PromptRow], list[str]]:
    """Return the rows of `path`, and the names of the columns that are ignored."""
    require(path.exists(), f"--prompts {path} does not exist.")
    require(
        path.suffix.lower() not in (".json", ".jsonl", ".yaml", ".yml", ".xlsx"),
        f"--prompts {path} must be plain text with one prompt on each line, or CSV.",
    )
    with translate_read_errors(path, "prompts"), path.open(encoding="utf-8-sig", newline="") as file:
        require(path.stat().st_size <= MAX_BYTES, f"--prompts {path} is over {MAX_BYTES >> 20} MB. Split it.")
        lines = list(file)
        first_line = next(filter(str.strip, lines), "")
        if path.suffix.lower() in (".csv", ".tsv") or _HEADER.search(first_line):
            rows, ignored_columns = _read_table(path, iter(lines))
        else:
            prompts = ((number, line.strip()) for number, line in enumerate(lines, 1) if line.strip())
            rows = [PromptRow(f"{path}, line {number}", {"prompt": prompt}) for number, prompt in prompts]
            ignored_columns = []
    require(bool(rows), f"--prompts {path} holds no prompts.")
    return rows, ignored_columns


def _read_table(path: Path, lines: Iterator[str]) -> tuple[list[PromptRow], list[str]]:
    def select_columns(header: Sequence[str]) -> Sequence[int]:
        names = [_normalize_column(name) for name in header]
        return [index for index, name in enumerate(names) if name in _COLUMNS] if "prompt" in names else ()

    header, records = read_csv(lines, select_columns, "It needs a `prompt` column")
    names = [_normalize_column(header[index]) for index in select_columns(header)]
    ignored = [name.strip() for name in header if name.strip() and _normalize_column(name) not in _COLUMNS]
    for name in ignored:
        for nearest in difflib.get_close_matches(
            _normalize_column(name), _COLUMNS, 1, _MISSPELLING_SIMILARITY
        ):
            raise InvalidTableError(f"The column {name!r} is not known. Did you mean {nearest}")
    for name in {name for name in names if names.count(name) > 1}:
        raise InvalidTableError(f"It has two columns named {name}. Delete one")
    rows = []
    for line_number, cells in records:
        location = f"{path}, line {line_number}"
        try:
            fields = {
                name: _parse_cell(name, cell, path.parent)
                for name, cell in zip(names, cells, strict=True)
                if cell
            }
        except UserError as error:
            raise UserError(f"{location}: {error}") from error
        if fields:
            require("prompt" in fields, f"{location}: the prompt is empty.")
            rows.append(PromptRow(location, fields))
    return rows, ignored


def _normalize_column(name: str) -> str:
    name = re.sub(r"[\s_-]+", "_", name.strip().lower())
    return "anchor_strength" if name == "strength" else name  # the option is --strength


def _parse_cell(name: str, cell: str, directory: Path) -> Any:
    if name in _PATH_COLUMNS:
        path = directory / Path(cell).expanduser()
        require(path.is_file(), f"{name}={cell} is not a file. Paths start from {directory.resolve()}.")
        return path
    if name not in _INTEGER_COLUMNS:
        return parse_number(name, cell) if name in _NUMBER_COLUMNS else cell
    # A spreadsheet may write 12.0. It rounds 1.23E+11, and 1.000 may be a thousand.
    match = re.fullmatch(r"([0-9]{1,20})([.,]0{1,2})?", cell)
    if match is None:
        raise UserError(f"{name}={cell} must be a whole number, written with digits only.")
    return int(match[1])
