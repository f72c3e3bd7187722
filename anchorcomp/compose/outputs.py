"""Writes the files of one `draw` command. No existing file is replaced without --overwrite."""

import itertools
import math
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from anchorcomp.compose.orders import MAX_IMAGE_COUNT, GenerationResult
from anchorcomp.compose.reference import Reference
from anchorcomp.data.images import save_overlay
from anchorcomp.sampling.metadata import RecordKind, read_metadata, write_image
from anchorcomp.utils.errors import UserError, require
from anchorcomp.utils.rendering import HORIZON_LEGEND, Panel, render_contact_sheet

_PANEL_WIDTH, _MAX_PANEL_HEIGHT = 420, 1260  # pixels of one image on a contact sheet
_MAX_COLUMNS = 4


def get_sibling_path(path: Path, label: object, suffix: str = ".png") -> Path:
    return path.with_name(f"{path.stem}-{label}{suffix}")


def check_output_paths(paths: Iterable[Path], *, overwrite: bool) -> None:
    """Raise UserError if one of `paths` cannot be written, or exists while `overwrite` is false."""
    for path in paths:
        require(not path.is_dir(), f"{path} is a directory. Name a file, such as {path / 'picture.png'}.")
        require(
            overwrite or not os.path.lexists(path),
            f"{path} exists. Choose another --out, or add --overwrite.",
        )
        directory = next(parent for parent in path.absolute().parents if parent.exists())
        require(
            directory.is_dir() and os.access(directory, os.W_OK | os.X_OK),
            f"Cannot write {path}: {directory} is not a writable directory. Choose another --out.",
        )


@dataclass(frozen=True)
class OutputWriter:
    """Writes files, and passes one line about each to `log`."""

    overwrite: bool
    log: Callable[[str], None]
    written_paths: list[Path] = field(default_factory=list)

    def write_result(
        self, path: Path, result: GenerationResult, annotations: dict[str, Any] | None = None
    ) -> np.ndarray:
        record = _create_record(path, result) | (annotations or {})
        self._write_png(path, result.picture, record, result.summary())
        return result.picture

    def write_sheet(self, path: Path, results: Sequence[GenerationResult], labels: list[str]) -> np.ndarray:
        sheet = _render_sheet(results, labels)
        records = [_create_record(path, result) for result in results]
        record = {"kind": RecordKind.SHEET, "pictures": records, "labels": labels}
        self._write_png(path, sheet, record, f"a contact sheet of {len(results)} images")
        return sheet

    def write_preview(self, path: Path, photo_path: Path, reference: Reference) -> None:
        path = self._select_path(path)
        save_overlay(path, reference.render_preview())
        left, top, right, bottom = reference.window
        extent = f"{right - left:.0%} of its width and {bottom - top:.0%} of its height"
        self.log(f"{path}: the crop of {photo_path} ({extent}), with its horizon at {reference.horizon:.3f}")

    def report_stale_files(self, output_path: Path) -> None:
        """Name an earlier command's images beside `output_path`, which could be mistaken for this one's."""
        stale_paths = []
        for label in (*range(1, MAX_IMAGE_COUNT + 1), "sheet"):
            path = get_sibling_path(output_path, label)
            with suppress(UserError):  # a newer release wrote it
                if path not in self.written_paths and read_metadata(path):
                    stale_paths.append(str(path))
        if stale_paths and self.written_paths:
            self.log(f"Unchanged files from an earlier command: {', '.join(stale_paths)}")

    def _select_path(self, path: Path) -> Path:
        """Return `path`, or a similar name if another program created it after `check_output_paths`."""
        alternatives = (get_sibling_path(path, f"new{index}", path.suffix) for index in itertools.count(1))
        candidates = itertools.chain([path], alternatives)
        return next(candidate for candidate in candidates if self.overwrite or not os.path.lexists(candidate))

    def _write_png(self, path: Path, rgb: np.ndarray, record: dict[str, Any], summary: str) -> None:
        path = self._select_path(path)
        write_image(path, rgb, record)
        self.written_paths.append(path)
        self.log(f"{path}: {summary}")


def _create_record(path: Path, result: GenerationResult) -> dict[str, Any]:
    return result.metadata.to_record(path.parent, Path.cwd())


def _render_sheet(results: Sequence[GenerationResult], labels: Sequence[str]) -> np.ndarray:
    """Return a grid of the images, each with its horizon marks, its label and its summary."""
    height, width = results[0].picture.shape[:2]
    panels = [
        Panel(
            result.picture,
            [label, *result.summary().split(", ", 1)],
            result.requested_horizon,
            result.measured_horizon,
        )
        for result, label in zip(results, labels, strict=True)
    ]
    row_count = math.ceil(len(panels) / _MAX_COLUMNS)
    return render_contact_sheet(
        list(itertools.batched(panels, math.ceil(len(panels) / row_count))),
        min(_PANEL_WIDTH, math.ceil(_MAX_PANEL_HEIGHT * width / height)),
        title=results[0].request.prompt,
        footer="" if results[0].requested_horizon is None else HORIZON_LEGEND,
    )
