"""The score files that one evaluation task writes: JSON rows, and feature arrays beside them."""

from dataclasses import dataclass, field
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from anchorcomp.utils.errors import UserError, require
from anchorcomp.utils.io import atomic_write, read_json, remove_path, write_json

VERSION = 1
RESCORE_ADVICE = "Delete it and run `anchorcomp all` to score the images again."
_FEATURES_SUFFIX, _INCEPTION_SUFFIX = ".npy", ".inception.npy"
_FIELD_TYPES = {"digest": str, "hardware": dict, "rows": list}


def create_empty_features(row_count: int = 0) -> np.ndarray:
    """Return a feature array with `row_count` rows and no columns."""
    return np.empty((row_count, 0), np.float32)


@dataclass(frozen=True, eq=False)
class Scores:
    rows: list[dict[str, Any]]
    features: np.ndarray  # float32 [rows, D]; D is 0 unless evaluate.judge=dinov2
    hardware: dict[str, list[str]] = field(default_factory=dict)  # by stage
    inception: np.ndarray = field(default_factory=create_empty_features)  # [rows, D]; D is 0 without FID


def write_scores(path: Path, digest: str, scores: Scores) -> list[Path]:
    """Write `scores` to `path` and its array files under the task's `digest`. Return the written paths."""
    remove_path(path)  # an interrupted write must not leave old rows with new features
    arrays = {_FEATURES_SUFFIX: scores.features}
    if scores.inception.size:
        arrays[_INCEPTION_SUFFIX] = scores.inception
    for suffix, array in arrays.items():
        with atomic_write(path.with_suffix(suffix)) as temporary_path:
            np.save(temporary_path, array)
    header = {"digest": digest, "hardware": scores.hardware, "inception": _INCEPTION_SUFFIX in arrays}
    write_json(path, {**header, "rows": scores.rows}, version=VERSION)
    return [path, *map(path.with_suffix, arrays)]


def read_scores(path: Path, digest: str | None = None) -> Scores:
    """Read the scores at `path`. Raise UserError naming a file that is missing, damaged or of another
    `digest`."""
    _require_file(path)
    content = read_json(path, version=VERSION)
    require(
        all(isinstance(content.get(key), expected) for key, expected in _FIELD_TYPES.items())
        and all(isinstance(row, dict) for row in content["rows"]),
        f"{path} is damaged: it lacks a digest, hardware or rows. {RESCORE_ADVICE}",
    )
    require(
        digest in (None, content["digest"]),
        f"{path} is stale: it was written with other settings or weights. {RESCORE_ADVICE}",
    )
    row_count = len(content["rows"])
    features = _read_features(path.with_suffix(_FEATURES_SUFFIX))
    inception = (
        _read_features(path.with_suffix(_INCEPTION_SUFFIX))
        if content.get("inception")
        else create_empty_features(row_count)
    )
    return Scores(content["rows"], features, content["hardware"], inception)


def _read_features(path: Path) -> np.ndarray:
    _require_file(path)
    try:
        features: np.ndarray = np.load(path)
    except (EOFError, SyntaxError, TokenError, ValueError) as error:
        raise UserError(f"{path} is truncated or damaged. {RESCORE_ADVICE}") from error
    return features


def _require_file(path: Path) -> None:
    require(path.exists(), f"{path} is missing. Run `anchorcomp evaluate` first.")
