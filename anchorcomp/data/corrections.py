"""Turns the user's edits of `anchors.csv` into corrections that every later extraction applies.

An edit is a difference from the baseline, a copy of the table as extraction last wrote it. Corrections
are stored by the photo's SHA-256, so they follow a renamed photo and never apply to a different one.
"""

import codecs
import csv
import filecmp
import io
import math
import re
import shutil
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from anchorcomp.data import anchor_table
from anchorcomp.data.anchor_table import ANCHOR_COLUMNS, TABLE_FILE, Photo, format_anchor_cells, write_photos
from anchorcomp.data.categories import normalize_category
from anchorcomp.data.cells import escape_cell, unescape_cell
from anchorcomp.data.manifest import read_manifest
from anchorcomp.data.records import Record, list_shard_paths, read_records
from anchorcomp.data.tables import InvalidTableError, translate_read_errors
from anchorcomp.utils.fingerprint import compute_file_sha, is_well_formed
from anchorcomp.utils.io import atomic_write, compute_digest, read_json, write_json, write_text

VERSION = 1
CORRECTIONS_FILE, BASELINE_FILE = "extract/corrections.json", "extract/baseline.csv"
EXCLUDE = "exclude"  # the value of `split` that excludes a photo
_EDITABLE_COLUMNS = (*ANCHOR_COLUMNS, "category", "split", "caption")
_BASELINE_COLUMNS = ("file", "sha", *_EDITABLE_COLUMNS)
_HEADER_LINE = re.compile(r'^(.*[,;\t|])?[" ]*file[" ]*([,;\t|].*|\r?)$', re.IGNORECASE | re.MULTILINE)

type Cells = dict[str, str]  # one row, by column
type Correction = dict[str, Any]  # `file`, and the corrected values by column


@dataclass
class Corrections:
    # The key is a photo's SHA-256, followed by "/" and its file name if it has an identical copy.
    by_key: dict[str, Correction] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def get_keys(self, record: Record) -> list[str]:
        return [key for key in (record.sha, f"{record.sha}/{record.file}") if key in self.by_key]

    def get_values(self, record: Record) -> Correction:
        """Return the corrected values of `record` by column; empty if it has no correction."""
        return {column: value for key in self.get_keys(record) for column, value in self.by_key[key].items()}


def compute_corrections_digest(output_directory: Path) -> str:
    """Return the digest of the stored and pending corrections, or "" if there are none."""
    corrections = read_corrections(output_directory).by_key
    return compute_digest(corrections) if corrections else ""


def read_corrections(output_directory: Path) -> Corrections:
    """Return the stored corrections, updated with the edits that `anchors.csv` has now. Writes nothing."""
    table_path, baseline_path, corrections_path = (
        output_directory / name for name in (TABLE_FILE, BASELINE_FILE, CORRECTIONS_FILE)
    )
    stored = read_json(corrections_path, version=VERSION) if corrections_path.exists() else {}
    corrections = Corrections(stored.get("corrections", {}))
    filecmp.clear_cache()
    if not table_path.is_file() or (baseline_path.is_file() and filecmp.cmp(table_path, baseline_path)):
        return corrections
    manifest = read_manifest(output_directory)
    unedited_shas = (manifest and manifest.table, stored.get("table"))
    if (manifest or baseline_path.is_file()) and compute_file_sha(table_path) not in unedited_shas:
        with translate_read_errors(table_path, "corrections", "Fix the file, or delete it to rebuild it."):
            _add_edits(corrections, _read_baseline(output_directory), *_read_edited_rows(table_path))
    return corrections


def write_corrected_table(output_directory: Path, photos: Iterable[Photo], corrections: Corrections) -> Path:
    """Store `corrections`, then write `photos` to the baseline and to `anchors.csv`.

    The SHA-256 of the replaced table is stored first, so that after an interruption its
    differences from the new baseline are not read as edits.
    """
    table_path = output_directory / TABLE_FILE
    if table_path.is_file():
        content = {"table": compute_file_sha(table_path), "corrections": corrections.by_key}
        write_json(output_directory / CORRECTIONS_FILE, content, version=VERSION)
    baseline_path = write_photos(output_directory, photos, BASELINE_FILE)
    with atomic_write(table_path) as temporary_path:
        shutil.copy2(baseline_path, temporary_path)  # with equal mtimes, filecmp reads neither file
    return table_path


def ensure_baseline(output_directory: Path) -> None:
    """Write the baseline of an experiment of release 0.2.0, before the records that give it are replaced."""
    path = output_directory / BASELINE_FILE
    if path.exists() or not read_manifest(output_directory):
        return
    text = io.StringIO()
    writer = csv.DictWriter(text, _BASELINE_COLUMNS)
    writer.writeheader()
    writer.writerows(_read_baseline(output_directory))
    if not path.exists():  # a concurrent shard may have written it, and then replaced its records
        write_text(path, text.getvalue())


def _read_baseline(output_directory: Path) -> Iterator[Cells]:
    """Yield the rows of the baseline file if it is intact, or else those from the shards' records."""
    path = output_directory / BASELINE_FILE
    if path.exists() and is_well_formed(path):
        with path.open(encoding="utf-8", newline="") as file:
            rows = csv.DictReader(file, restval="")
            yield from ({column: row.get(column, "") for column in _BASELINE_COLUMNS} for row in rows)
        return
    for record in read_records(list_shard_paths(output_directory).values(), strict=False):
        if not record.measurement.problem:
            anchor = format_anchor_cells(record.measurement.anchor)
            labels = [escape_cell(record.label.category), "", escape_cell(record.label.caption)]
            cells = [escape_cell(record.file), record.sha, *anchor, *labels]
            yield dict(zip(_BASELINE_COLUMNS, cells, strict=True))


def _read_edited_rows(path: Path) -> tuple[dict[int, Cells], bool]:
    """Return the complete rows of the table at `path` by line number, and whether it ends inside a row."""
    text = codecs.getincrementaldecoder("utf-8-sig")().decode(path.read_bytes())  # may end mid-character
    match = _HEADER_LINE.search(text)
    if not match:
        return {}, True
    delimiter = max(",;\t|", key=match[0].count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
    try:
        headers = ([name.strip().lower() for name in cells] for cells in reader)
        header = next((names for names in headers if "file" in names), [])  # below any title rows
        lines = [(reader.line_num, cells) for cells in reader if "".join(cells).strip()]
    except csv.Error as error:
        raise InvalidTableError(f"Line {reader.line_num} is not valid CSV ({error})") from error
    rows: dict[int, Cells] = {}
    for line, cells in lines:
        row = dict(zip(header, cells, strict=False))
        is_incomplete = len(cells) < len(header) or row.get("version") == ""
        if is_incomplete and line == lines[-1][0]:
            return rows, True
        if len(cells) < len(header) or "".join(cells[len(header) :]).strip():
            raise InvalidTableError(f"Line {line} has {len(cells)} cells, and the header has {len(header)}")
        if row.get("version") and _parse_number(row["version"]) != anchor_table.VERSION:
            raise InvalidTableError(
                f"Line {line} has version={row['version']}, and this release reads {anchor_table.VERSION}"
            )
        rows[line] = row
    return rows, False


def _add_edits(
    corrections: Corrections, baseline: Iterable[Cells], rows: dict[int, Cells], ends_inside_row: bool
) -> None:
    """Add to `corrections` the differences of `rows` from `baseline`."""
    originals = {unescape_cell(row["file"]): row for row in baseline}
    sha_counts = Counter(row["sha"] for row in originals.values())
    unique_files = {row["sha"]: file for file, row in originals.items() if sha_counts[row["sha"]] == 1}
    excluded_keys = {
        values["file"]: key for key, values in corrections.by_key.items() if values.get("split") == EXCLUDE
    }

    def add_correction(file: str, values: Correction) -> None:
        sha = originals[file]["sha"]
        is_unique = sha in unique_files and f"{sha}/{file}" not in corrections.by_key
        key = sha if is_unique else f"{sha}/{file}"
        corrections.by_key[key] = corrections.by_key.get(key, {}) | values | {"file": file}

    missing_files = set(originals)
    for line, row in rows.items():
        file = unescape_cell(row.get("file", ""))
        if file in excluded_keys and file not in originals:
            if row.get("split", "").strip().lower() != EXCLUDE:  # the user restored the row
                key = excluded_keys.pop(file)
                del corrections.by_key[key]["split"]
                if corrections.by_key[key].keys() == {"file"}:
                    del corrections.by_key[key]
            continue
        file = file if file in originals else unique_files.get(row.get("sha", ""), file)
        if file not in originals:
            corrections.warnings.append(f"{TABLE_FILE}, line {line}, names no extracted photo: {file}")
            continue
        missing_files.discard(file)
        if values := _find_changed_values(originals[file], row, line):
            add_correction(file, values)

    # Deleting the last rows in a text editor gives the same bytes as a truncation, so it excludes nothing.
    is_prefix = len(rows) < len(originals) and all(
        all(cell in ("", row.get(column)) for column, cell in original.items())
        for original, row in zip(originals.values(), rows.values(), strict=False)
    )
    if ends_inside_row or is_prefix or len(missing_files) == len(originals):
        corrections.warnings.append(
            f"{TABLE_FILE} is truncated or damaged: its {len(missing_files):,} missing rows were rebuilt. "
            f"To exclude the photos of the last rows, set their split to {EXCLUDE}."
        )
        return
    for file in sorted(missing_files):
        add_correction(file, {"split": EXCLUDE})


def _find_changed_values(original: Cells, row: Cells, line: int) -> Correction:
    """Return the values of `row` that differ from `original` by more than a spreadsheet's formatting."""
    values: Correction = {}
    for column in _EDITABLE_COLUMNS:
        expected, cell = original[column], row.get(column, original[column])
        if cell == expected:
            continue
        cell = cell.strip()
        if column in ANCHOR_COLUMNS:
            number, decimal_count = _parse_number(cell), len(cell.replace(",", ".").partition(".")[2])
            if not 0 <= number <= 1:
                raise InvalidTableError(f"Line {line} has {column}={cell!r}; expected a number from 0 to 1")
            rounding_error = 0.51 * 10**-decimal_count if decimal_count >= 2 else 0
            if not abs(number - _parse_number(expected)) <= rounding_error:
                values[column] = number
        elif column == "split":
            if (split := cell.lower()) not in ("train", "val", EXCLUDE):
                raise InvalidTableError(f"Line {line} has split={cell!r}; expected train, val or {EXCLUDE}")
            if split == EXCLUDE or expected not in ("", split):
                values[column] = split
        elif not _is_same_text(cell, expected):
            text = unescape_cell(cell) if cell == escape_cell(unescape_cell(cell)) else cell
            values[column] = normalize_category(text) if column == "category" else " ".join(text.split())
    if "horizon_y" in values:
        values.setdefault("horizon_conf", 1.0)
    return values


def _is_same_text(cell: str, expected: str) -> bool:
    """Spreadsheets drop a leading apostrophe, reformat numbers, and decode UTF-8 as Windows-1252."""
    forms = (expected, unescape_cell(expected), expected.encode().decode("cp1252", "replace"))
    normalized_forms = (unicodedata.normalize("NFC", form) for form in forms)
    return unicodedata.normalize("NFC", cell) in normalized_forms or _parse_number(cell) == _parse_number(
        expected
    )


def _parse_number(cell: str) -> float:
    """Parse `cell` with a decimal point or comma. Return NaN if it is not a number."""
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan
