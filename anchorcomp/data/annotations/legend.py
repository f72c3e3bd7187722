"""Legends: the class that each colour stands for in a painted mask."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import ImageColor

from anchorcomp.data.tables import InvalidTableError, translate_read_errors
from anchorcomp.utils.errors import UserError, require, suggest_name

Colour = tuple[int, ...]  # red, green and blue, from 0 to 255

MAX_COLOUR_DISTANCE = 40  # in RGB, between a pixel and the colour of its class
MAX_BYTES = 1 << 20  # of a legend or a file of boxes
_SUFFIXES = (".txt", ".csv", ".json")
_SEPARATOR = r"""[\s,;:=|"'()\[\]]"""
_COLOUR_CODE = re.compile(
    rf"(?:rgb)?\(?\b(\d{{1,3}}){_SEPARATOR}+(\d{{1,3}}){_SEPARATOR}+(\d{{1,3}})\b|#([0-9a-f]{{3}})\b|#?\b([0-9a-f]{{6}})(?:ff)?\b",
    re.IGNORECASE,
)


def format_hex_colour(colour: Colour) -> str:
    return "#{:02x}{:02x}{:02x}".format(*colour)


def assign_class_colours(classes: Sequence[str]) -> dict[Colour, str]:
    """Return the default legend. Each colour is the farthest from white, black and all earlier ones."""
    levels = np.arange(0, 256, 15)
    colours = np.stack(np.meshgrid(levels, levels, levels, indexing="ij"), axis=-1).reshape(-1, 3)
    distances = np.minimum((colours**2).sum(axis=1), ((255 - colours) ** 2).sum(axis=1))
    distances[distances <= MAX_COLOUR_DISTANCE**2] = 0
    require(
        len(classes) <= int(np.count_nonzero(distances)),
        f"{len(classes):,} classes are too many to distinguish by colour.",
    )
    legend = {}
    for name in classes:
        colour = colours[distances.argmax()]
        legend[tuple(colour.tolist())] = name
        distances = np.minimum(distances, ((colours - colour) ** 2).sum(axis=1))
    return legend


def find_legend(mask: Path) -> Path | None:
    """Return the legend file beside `mask`, if there is one."""
    names = (stem + suffix for stem in (f"{mask.stem}.legend", mask.stem, "legend") for suffix in _SUFFIXES)
    return next((path for name in names if (path := mask.with_name(name)).is_file()), None)


def read_legend(path: Path, classes: Sequence[str]) -> dict[Colour, str]:
    """Read a colour and a class, in either order, from each line. Lines before the first are a heading."""
    legend: dict[Colour, str] = {}
    with translate_read_errors(path, "legend"):
        text = read_small_file(path)
        for line in _convert_json_to_lines(text) if path.suffix.lower() == ".json" else text.splitlines():
            if entry := _parse_entry(line, classes):
                colour, name = entry[0], resolve_class(entry[1], classes, path)
                if legend.setdefault(colour, name) != name:
                    raise InvalidTableError(
                        f"{format_hex_colour(colour)} stands for both {legend[colour]} and {name}"
                    )
            elif (legend or "#" in line) and _strip_separators(line) and not line.startswith(("# ", "//")):
                raise InvalidTableError(f"{line.strip()!r} has no colour. Write it like `#87ceeb sky`")
        if not legend:
            raise InvalidTableError("It has no line like `#87ceeb sky`")
    return legend


def resolve_class(name: str, classes: Sequence[str], path: Path) -> str:
    """Return the entry of `classes` that `name` matches, ignoring case, hyphens and underscores."""
    if match := _find_class(name, classes):
        return match
    raise UserError(f"{path}: the adapter has no class {name!r}. {suggest_name(name.lower(), classes)}")


def read_small_file(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise InvalidTableError(f"It is over {MAX_BYTES >> 20} MiB")
    return path.read_text(encoding="utf-8-sig")


def _find_class(name: str, classes: Sequence[str]) -> str:
    def normalize_name(text: str) -> str:
        return re.sub(r"[\W_]+", " ", text.lower()).strip()

    return (
        name
        if name in classes
        else next(
            (candidate for candidate in classes if normalize_name(candidate) == normalize_name(name)), ""
        )
    )


def _strip_separators(text: str) -> str:
    return re.sub(rf"^{_SEPARATOR}+|{_SEPARATOR}+$", "", text)


def _parse_entry(line: str, classes: Sequence[str]) -> tuple[Colour, str] | None:
    """Return the colour and class name in `line`. The colour is a hex code, three numbers or a CSS name."""
    if codes := list(_COLOUR_CODE.finditer(line)):
        code = max(codes, key=lambda match: not match[0].isalpha())  # `facade` is a hex code too
        colour = (
            tuple(map(int, code.groups()[:3])) if code[1] else ImageColor.getrgb(f"#{code[4] or code[5]}")
        )
        if max(colour) > 255:
            raise InvalidTableError(f"{line.strip()!r} has a number above 255")
        remainder = _strip_separators(f"{line[: code.start()]} {line[code.end() :]}")
        cells = [remainder, *re.split(r"[,;\t|]", remainder)]  # a table may have other columns
        return colour, next(
            (_strip_separators(cell) for cell in cells if _find_class(cell, classes)), remainder
        )
    tokens = re.split(f"{_SEPARATOR}+", _strip_separators(line))
    candidates = [(tokens[0], tokens[1:]), (tokens[-1], tokens[:-1])]
    named = [
        (token, " ".join(remainder))
        for token, remainder in candidates
        if remainder and token.lower() in ImageColor.colormap
    ]
    if not named:
        return None
    token, name = max(
        named, key=lambda pair: bool(_find_class(pair[1], classes))
    )  # `orange` and `snow` are both
    return ImageColor.getrgb(token), name


def _convert_json_to_lines(text: str) -> list[str]:
    """Return a line for each entry of a colour-class object, or of a list of records with those two."""
    try:
        content = json.loads(text)
    except json.JSONDecodeError as error:
        raise InvalidTableError(f"Line {error.lineno} is not valid JSON ({error.msg})") from error
    if isinstance(content, list) and all(isinstance(record, dict) for record in content):
        return [" ".join(map(str, record.values())) for record in content]
    return [f"{key} {value}" for key, value in content.items()] if isinstance(content, dict) else []
