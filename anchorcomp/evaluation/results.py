"""The merged scores of an experiment, and `results.csv`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from anchorcomp.config.settings import ModelId
from anchorcomp.data.cells import escape_cell, unescape_cell
from anchorcomp.evaluation.metrics.custom import list_custom_metrics
from anchorcomp.evaluation.metrics.horizon import compute_errors
from anchorcomp.evaluation.protocols import EvaluationProtocol
from anchorcomp.evaluation.scores import RESCORE_ADVICE, Scores, create_empty_features, read_scores
from anchorcomp.evaluation.suites import NOISE, PHOTOS, RESULT_COLUMNS, Shard, get_scores_path
from anchorcomp.utils.errors import UserError, require
from anchorcomp.utils.io import atomic_write

VERSION = 1
_TEXT_COLUMNS = ["category", "variant", "prompt", "suite", "prompt_category", "problems", "photo"]
_INTERNAL_COLUMNS = ["overlaps", "skyline"]  # for the report; not written to results.csv
_MAX_LISTED_FILES = 5


@dataclass(frozen=True, eq=False)
class Results:
    """The index of a row in `rows` or `photos` is its index in the corresponding feature arrays."""

    rows: pd.DataFrame
    features: np.ndarray
    photos: pd.DataFrame
    photo_features: np.ndarray
    noise: pd.DataFrame
    hardware: dict[str, list[str]]  # by stage
    inception: np.ndarray = field(default_factory=create_empty_features)
    photo_inception: np.ndarray = field(default_factory=create_empty_features)
    custom_metrics: tuple[str, ...] = ()  # the columns of `rows` that evaluate.metrics adds

    def group_by_model(self, suite: str) -> dict[ModelId, pd.DataFrame]:
        """Return the rows of `suite`, grouped by model."""
        groups = self.rows[self.rows["suite"] == suite].groupby(["category", "variant"], sort=False)
        return {ModelId(*names): rows for names, rows in groups}

    def get_reference_photos(self, category: str) -> pd.DataFrame:
        """Return the rows of the held-out photos that are the reference set of `category`."""
        return self.photos.loc[[category in categories for categories in self.photos["reference_for"]]]


def merge_scores(protocol: EvaluationProtocol, shards: Sequence[Shard], digests: dict[str, str]) -> Results:
    """Merge the scores of `shards` in order. `digests` has the expected digest of each score file by name."""
    paths = {name: get_scores_path(protocol.settings.output_directory, name) for name in digests}
    scores = {name: read_scores(paths[name], digest) for name, digest in digests.items()}
    for shard in shards:
        _check_rows(paths[shard.name], shard, scores[shard.name])
    for name, stored in scores.items():
        require(
            len(stored.rows) == len(stored.features) == len(stored.inception),
            f"{paths[name]} has {len(stored.rows)} rows, which do not match its features. {RESCORE_ADVICE}",
        )
    parts = [scores[shard.name] for shard in shards]
    custom_metrics = tuple(list_custom_metrics(protocol.settings))
    photos = _create_frame(protocol, scores[PHOTOS].rows, "reference_for")
    inception_width = min(part.inception.shape[1] for part in parts)  # 0 if Inception failed in any task
    return Results(
        rows=_create_frame(protocol, [row for part in parts for row in part.rows], *custom_metrics),
        features=np.concatenate([part.features for part in parts]),
        photos=photos.assign(series=photos.index),
        photo_features=scores[PHOTOS].features,
        noise=_create_frame(protocol, scores[NOISE].rows, *custom_metrics),
        hardware={
            stage: sorted({name for part in parts for name in part.hardware[stage]})
            for stage in parts[0].hardware
        },
        inception=np.concatenate([part.inception[:, :inception_width] for part in parts]),
        photo_inception=scores[PHOTOS].inception,
        custom_metrics=custom_metrics,
    )


def write_results(path: Path, rows: pd.DataFrame) -> None:
    """Write `rows` to `path` as CSV, with text escaped for spreadsheets."""
    problems = [" ".join(f"{name}: {text}" for name, text in row.items()) for row in rows["problems"]]
    table = rows.drop(columns=_INTERNAL_COLUMNS).assign(problems=problems, version=VERSION)
    text_columns = table.columns.intersection(_TEXT_COLUMNS)
    table[text_columns] = table[text_columns].map(escape_cell)
    with atomic_write(path) as temporary_path:
        table.round(6).to_csv(temporary_path, index=False, lineterminator="\n")


def read_results(path: Path, numeric_columns: Sequence[str]) -> pd.DataFrame:
    """Return the rows of the results.csv at `path`, which must have `numeric_columns`."""
    try:
        rows = pd.read_csv(path, converters=dict.fromkeys(_TEXT_COLUMNS, unescape_cell))
        version = rows["version"].max()
        require(
            not version > VERSION,
            f"{path} has format version {version}, and this release reads version {VERSION}. "
            "Upgrade anchorcomp.",
        )
        types = dict.fromkeys(["category", "variant", "suite"], str) | {"series": int, "version": int}
        return rows.astype(types | dict.fromkeys(numeric_columns, float))
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is missing or damaged ({error}). Run `anchorcomp report`.") from error


def _create_frame(
    protocol: EvaluationProtocol, rows: list[dict[str, Any]], *extra_columns: str
) -> pd.DataFrame:
    frame = pd.DataFrame(
        rows, columns=[*RESULT_COLUMNS, *protocol.columns, *_INTERNAL_COLUMNS, *extra_columns]
    )
    frame = frame.astype(dict.fromkeys(["level", "target_y", "horizon_y", "horizon_conf"], float))
    errors = compute_errors(frame).where(frame["target_y"].notna())
    return protocol.add_derived_columns(frame.assign(error=errors))


def _check_rows(path: Path, shard: Shard, scores: Scores) -> None:
    """Raise UserError unless `scores` has exactly the rows of `shard`, in order."""
    expected = {
        shard.get_image_path(sample): {**asdict(shard.model), **asdict(sample)}
        for sample in shard.list_samples()
    }
    files = [str(row.get("file")) for row in scores.rows]
    file_counts = Counter(files)
    invalid_files = {
        "missing": [file for file in expected if file not in file_counts],
        "repeated": [file for file, count in file_counts.items() if count > 1],
        "stale": [
            file
            for file, row in zip(files, scores.rows, strict=True)
            if file not in expected or any(row.get(key) != value for key, value in expected[file].items())
        ],
    }
    descriptions = [
        f"{len(names)} {kind} "
        f"({', '.join(names[:_MAX_LISTED_FILES])}{', ...' if len(names) > _MAX_LISTED_FILES else ''})"
        for kind, names in invalid_files.items()
        if names
    ]
    require(not descriptions, f"{path} has invalid rows: {'; '.join(descriptions)}. {RESCORE_ADVICE}")
    require(files == list(expected), f"The rows of {path} do not match its features' order. {RESCORE_ADVICE}")
