"""Finds and reads caption tables in CSV, TSV, JSON and JSON Lines."""

__lazy_modules__ = ["ijson"]

import codecs
import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import ijson

from anchorcomp.config.data import AUTO, FILENAMES, NONE, SIDECARS
from anchorcomp.data.cells import replace_surrogates
from anchorcomp.data.listing import METADATA_NAMES, has_caption_table_name, split_suffix
from anchorcomp.utils.errors import UserError, require
from anchorcomp.utils.fingerprint import compute_file_sha

# Column names in order of precedence. Letter case, spaces and punctuation are ignored.
FILE_COLUMNS = (
    *("file_name", "file", "file_path", "path", "image_path", "image_file", "image_filename", "image_name"),
    *("normalized_path", "image", "img", "photo", "image_id", "name", "id"),
)
CAPTION_COLUMNS = ("caption", "captions", "text", "prompt", "description")
CATEGORY_COLUMNS = ("category", "class")
MAX_CAPTION_LENGTH = 10_000  # characters
MAX_JSON_BYTES = 1 << 30  # JSON is read whole, except COCO captions
_MAX_PROBED_JSON_BYTES = 32 << 20
_MAX_HEADER_LINE = 50
_MAX_LEADING_UNLABELLED_RECORDS = 10_000
_CREDITS_NAME = re.compile(r"(credit|licen[cs]e|attribution|source)[^/]*$", re.IGNORECASE)
_MAX_DESCRIBED_COLUMNS = 12
_COLUMN_NAME = re.compile(r"[\w .()-]{1,40}")  # excludes the paths in a table without a header
_LANGUAGE_CAPTION_COLUMN = re.compile(r"caption[-_ ](?!id|no|nr)[a-z]{2}", re.IGNORECASE)  # caption_en
_QUOTED_PHRASE_CELL = re.compile(r'(?<![^\t])"[^"\t]+"(?=[^"\t\r\n])[^\t\r\n]*')  # "Big Sur" at dawn
_REQUIRED_COLUMNS = "It needs a `file` column, and a `caption` or `category` column"
_TABLE_ADVICE = (
    f"To use another table, set extract.captions=FILE; to use no table, extract.captions={SIDECARS}."
)


class CaptionColumns(NamedTuple):
    """The column indices of a header, with -1 for an absent column."""

    file: int
    caption: int
    category: int

    @property
    def is_complete(self) -> bool:
        return self.file >= 0 and max(self.caption, self.category) >= 0


class CaptionRow(NamedTuple):
    file: str
    caption: str
    category: str
    header: tuple[str, ...]

    @property
    def unread_columns(self) -> list[str]:
        """The names of the unrecognised columns if the header has no caption column; otherwise empty."""
        columns = _find_caption_columns(self.header)
        names = (name for index, name in enumerate(self.header) if index not in columns and name.strip())
        return list(names) if columns.caption < 0 else []


class InvalidTableError(Exception):
    """A table cannot be parsed. `translate_read_errors` adds the file name."""


class MissingColumnsError(InvalidTableError):
    """The file has none of the expected columns, so it may serve another purpose."""


def find_tables(root: Path, candidates: Sequence[str], choice: str) -> list[str]:
    """Return the caption tables among `candidates`, or the one that `extract.captions=choice` selects.

    Credits and licence lists have a `description` column too. Unless its name identifies it, such a table
    is read only if it is keyed by file, is not named like one of those, and there is no other table.
    """
    if choice in (SIDECARS, FILENAMES, NONE):
        return []
    if choice != AUTO:
        require(
            (root / choice).is_file(),
            f"extract.captions={choice} is not {AUTO}, {SIDECARS}, {FILENAMES}, {NONE} or a file in {root}.",
        )
        return [choice.removeprefix(f"{root}/")]
    tables, description_tables = [], []
    for name in candidates:
        header = () if has_caption_table_name(Path(name).name) else _probe_header(root / name)
        if Path(name).name.lower() in METADATA_NAMES and _has_only_other_columns(root / name):
            continue
        if header is None:
            continue
        columns = _find_caption_columns(header)
        if columns.caption < 0 or columns.caption != find_column(header, ["description"]):
            tables.append(name)
        elif columns.file != find_column(header, ["name", "id"]) and not _CREDITS_NAME.search(name):
            description_tables.append(name)
    return tables or description_tables


def describe_table(root: Path, name: str) -> str:
    """Return `name` with the column names in its first line, for a message about an unread table."""
    names: Iterable[str] = ()
    with suppress(OSError, ValueError), (root / name).open(encoding="utf-8-sig") as file:
        line = file.readline(MAX_CAPTION_LENGTH)
        if name.lower().endswith(".jsonl"):
            names = record if isinstance(record := json.loads(line), dict) else ()
        elif not name.lower().endswith(".json"):
            names = (cell.strip().strip('"') for cell in re.split(r"[,;\t|]", line))
    columns = ", ".join(islice(filter(_COLUMN_NAME.fullmatch, names), _MAX_DESCRIBED_COLUMNS))
    return f"{name} ({columns})" if columns else name


def read_rows(path: Path) -> Iterator[CaptionRow]:
    with translate_read_errors(path, "captions", _TABLE_ADVICE):
        yield from _iter_rows(path, "strict")


def compute_table_sha(path: Path) -> str:
    with translate_read_errors(path, "captions", _TABLE_ADVICE):
        return compute_file_sha(path)


@contextmanager
def translate_read_errors(path: Path, content: str, advice: str = "") -> Iterator[None]:
    """Convert a failure to read `content` from the text file `path` into a UserError ending in `advice`."""
    try:
        yield
    except (InvalidTableError, UnicodeDecodeError, OSError) as error:
        cause = getattr(error, "strerror", error)
        if isinstance(error, UnicodeDecodeError):
            cause = "It is not UTF-8 text. Save it as UTF-8"
        raise UserError(f"Cannot read the {content} in {path}: {cause}. {advice}".strip()) from error


def _has_only_other_columns(path: Path) -> bool:
    """Return whether `path` lacks the required columns. `read_rows` reports any other error."""
    try:
        next(_iter_rows(path, "strict"), None)
    except (InvalidTableError, UnicodeDecodeError, OSError) as error:
        return isinstance(error, MissingColumnsError)
    return False


def _probe_header(path: Path) -> tuple[str, ...] | None:
    """Return the header if `path` starts like a caption table (empty if malformed), or else None."""
    suffix = path.suffix.lower()
    try:
        if suffix == ".json" and path.stat().st_size > _MAX_PROBED_JSON_BYTES:
            return None
        row = next(_iter_rows(path, "replace"), None)
    except (MissingColumnsError, UnicodeDecodeError, OSError):
        return None
    except InvalidTableError:
        return () if suffix in (".csv", ".tsv") else None
    # Any JSON object of strings maps keys to text. kohya's metadata has a `caption` under a bare stem.
    is_table = row and (suffix != ".json" or _is_photo_name(row.file) or "caption" in row.header)
    return row.header if row and is_table else None


def _iter_rows(path: Path, decoding_errors: str) -> Iterator[CaptionRow]:
    suffix = path.suffix.lower()
    with path.open(encoding="utf-8-sig", errors=decoding_errors, newline="") as file:
        if suffix == ".json":
            rows = _iter_record_rows(enumerate(_read_json_records(path), 1), "Entry")
        elif suffix == ".jsonl":
            lines = (
                (number, _parse_json(line, number)) for number, line in enumerate(file, 1) if line.strip()
            )
            rows = _iter_record_rows(lines, "Line")
        else:
            rows = _iter_csv_rows(file)
        for row in rows:
            if len(row.caption) > MAX_CAPTION_LENGTH:
                raise InvalidTableError(
                    f"The caption of {row.file} has over {MAX_CAPTION_LENGTH:,} characters"
                )
            if row.file:
                yield row


def _iter_csv_rows(lines: Iterator[str]) -> Iterator[CaptionRow]:
    def select_columns(names: Sequence[str]) -> Sequence[int]:
        columns = _find_caption_columns(tuple(names))
        return columns if columns.is_complete else ()

    names, rows = read_csv(lines, select_columns, _REQUIRED_COLUMNS)
    header = tuple(names)
    return (CaptionRow(file, caption, category, header) for _, (file, caption, category) in rows)


def read_csv(
    lines: Iterator[str], select_columns: Callable[[Sequence[str]], Sequence[int]], requirement: str
) -> tuple[list[str], Iterator[tuple[int, list[str]]]]:
    """Return the header of `lines`, and each later row's line number and selected cells.

    The header is the first line for which `select_columns` returns column indices; index -1 gives an
    empty cell. `requirement` starts the error message if there is no such line.
    """
    first_lines = list(islice(lines, _MAX_HEADER_LINE))
    for line_number, line in enumerate(first_lines, 1):
        for delimiter in ",;\t|":
            names = next(csv.reader([line[:MAX_CAPTION_LENGTH]], delimiter=delimiter, skipinitialspace=True))
            if columns := select_columns(names):
                column_count = max(index for index, name in enumerate(names, 1) if name.strip())
                body = chain(first_lines[line_number:], lines)
                return names, _iter_cells(body, line_number, delimiter, column_count, columns)
    raise MissingColumnsError(f"{requirement}, named in a header row")


def _iter_cells(
    lines: Iterator[str], header_line: int, delimiter: str, column_count: int, columns: Sequence[int]
) -> Iterator[tuple[int, list[str]]]:
    if delimiter == "\t":  # most TSV writers do not quote, so a quotation mark can be part of the text
        lines = (_QUOTED_PHRASE_CELL.sub(_quote_cell, line) for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = header_line + 1
    try:
        for cells in reader:
            if "".join(cells[column_count:]).strip():
                raise InvalidTableError(
                    f"Line {line} has too many cells. Quote text that contains {delimiter!r}"
                )
            cells += [""] * max(column_count + 1 - len(cells), 1)  # pads a short row, and serves index -1
            yield line, [cells[column].strip() for column in columns]
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise InvalidTableError(f"The row on line {line} has a quotation mark unmatched ({error})") from error


def _quote_cell(match: re.Match[str]) -> str:
    return '"' + match[0].replace('"', '""') + '"'


def find_column(names: Sequence[str], candidates: Sequence[str]) -> int:
    """Return the index in `names` of the first of `candidates` that it contains, or -1."""
    normalized = [re.sub(r"[\W_]", "", name.lower()) for name in names]
    keys = (candidate.replace("_", "") for candidate in candidates)
    return next((normalized.index(key) for key in keys if key in normalized), -1)


@lru_cache(maxsize=64)
def _find_caption_columns(header: tuple[str, ...]) -> CaptionColumns:
    caption = find_column(header, CAPTION_COLUMNS)
    languages = [
        index for index, name in enumerate(header) if _LANGUAGE_CAPTION_COLUMN.fullmatch(name.strip())
    ]
    if caption < 0 and len(languages) == 1:
        caption = languages[0]
    return CaptionColumns(find_column(header, FILE_COLUMNS), caption, find_column(header, CATEGORY_COLUMNS))


def _parse_json(text: str | bytes, line: int | None = None) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InvalidTableError(f"Line {line or error.lineno} is not valid JSON ({error.msg})") from error


def iter_json_items(path: Path, key: str) -> Iterator[Any]:
    """Stream the items of the top-level list `key` in the JSON file `path`."""
    return _iter_json_values(path, f"{key}.item")


def read_json_list(path: Path, key: str) -> list[Any]:
    """Return the top-level list `key` in the JSON file `path`, without parsing what follows it."""
    return next(_iter_json_values(path, key), None) or []


def _iter_json_values(path: Path, prefix: str) -> Iterator[Any]:
    with path.open("rb") as file:
        file.seek(len(codecs.BOM_UTF8) * (file.read(3) == codecs.BOM_UTF8))
        try:
            yield from ijson.items(file, prefix, use_float=True)
        except ijson.JSONError as error:
            cause = str(error).partition("\n")[0]
            raise InvalidTableError(f"It is not valid JSON ({cause})") from error


def _read_json_records(path: Path) -> Iterable[Any]:
    """Read a list of records (perhaps under one key), COCO captions, or a mapping from file names."""
    if file_names := _read_large_coco_file_names(path):
        return (
            {"file_name": file_names.get(item.get("image_id")), **item} if isinstance(item, dict) else item
            for item in iter_json_items(path, "annotations")
        )
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InvalidTableError(f"It is over {MAX_JSON_BYTES >> 30} GiB. Save it as JSON Lines or CSV")
    content = _parse_json(path.read_bytes())
    if not isinstance(content, dict):
        return content if isinstance(content, list) else [content]
    if _is_record_list(content.get("images")) and _is_record_list(content.get("annotations")):
        images = {image.get("id"): image for image in content["images"]}
        return ({**images.get(item.get("image_id"), {}), **item} for item in content["annotations"])
    lists: list[list[Any]] = [
        value for key, value in content.items() if _is_record_list(value) and not _is_photo_name(key)
    ]
    if len(lists) == 1:
        return lists[0]
    return (
        {"file": key, **(value if isinstance(value, dict) else {"text": value})}
        for key, value in content.items()
    )


def _read_large_coco_file_names(path: Path) -> dict[Any, str]:
    """Return the file names by image id if `path` holds COCO captions large enough to stream, or else {}."""
    if path.stat().st_size > _MAX_PROBED_JSON_BYTES:
        with suppress(InvalidTableError, KeyError, TypeError, AttributeError):
            if next(iter_json_items(path, "annotations"), {}).keys() >= {"image_id", "caption"}:
                return {image["id"]: image["file_name"] for image in iter_json_items(path, "images")}
    return {}


def _iter_record_rows(records: Iterable[tuple[int, Any]], unit: str) -> Iterator[CaptionRow]:
    """Convert numbered `records`, at least one of which has a label. `unit` names the numbers in errors."""
    has_labels = False
    for number, record in records:
        header = tuple(record) if isinstance(record, dict) else ()
        columns = _find_caption_columns(header)
        if columns.file < 0:
            raise MissingColumnsError(f"{unit} {number} names no file. {_REQUIRED_COLUMNS}")
        if columns.is_complete:
            has_labels, values = True, [*record.values(), None]
            file, caption, category = (_format_value(values[index], f"{unit} {number}") for index in columns)
            yield CaptionRow(file, caption, category, header)
        elif not has_labels and number > _MAX_LEADING_UNLABELLED_RECORDS:
            break
    if not has_labels:
        raise MissingColumnsError(_REQUIRED_COLUMNS)


def _format_value(value: Any, location: str) -> str:
    if isinstance(value, list):  # several captions of one photo
        value = value[0] if value else None
    if isinstance(value, dict | list):
        raise MissingColumnsError(f"{location} has a nested object instead of text")
    return "" if value is None or value != value else replace_surrogates(str(value)).strip()


def _is_record_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def _is_photo_name(name: str) -> bool:
    return bool(split_suffix(name.lower())[1])
