"""A study's key, which maps each image of its page to a model. It is never sent to raters."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import pandas as pd

from anchorcomp.config.settings import ModelId
from anchorcomp.evaluation.suites import TARGET_BOX_COLUMNS
from anchorcomp.utils.errors import UserError
from anchorcomp.utils.io import compute_digest, read_json, write_json

VERSION = 1


@dataclass(frozen=True)
class StudyImage:
    """The values that a row of the results must still have for an answer to apply to it."""

    model: str
    file: str
    pixels: str
    prompt: str
    series: int
    target_y: float | None
    box: tuple[float, ...]  # the requested subject's x, y, width and height, or empty
    photo: str  # the photo whose layout was requested, or empty

    @classmethod
    def from_row(cls, row: dict[str, Any]) -> Self:
        """Convert a row of `Results.rows` or of results.csv, with numbers rounded as in that file."""
        values = {name: value for name, value in row.items() if pd.notna(value) and value != ""}

        def get_numbers(*names: str) -> tuple[float, ...]:
            return tuple(round(float(values[name]), 6) for name in names if name in values)

        return cls(
            ModelId(row["category"], row["variant"]).name,
            row["file"],
            row["pixels"],
            row["prompt"],
            int(row["series"]),
            next(iter(get_numbers("target_y")), None),
            get_numbers(*TARGET_BOX_COLUMNS),
            values.get("photo", ""),
        )

    @property
    def cluster(self) -> str:
        """The resampling unit: the layout if there is one, otherwise the series."""
        return self.photo or str(self.series)


@dataclass(frozen=True)
class Study:
    suite: str
    seed: int
    models: list[str]
    pairs: list[list[StudyImage]]  # the pairs, and the two images of each, in the order of the page's source

    @property
    def id(self) -> str:
        """A digest of the pairs, so that a key is never replaced by one for other images."""
        return compute_digest(self.pairs)[:10]


def get_private_directory(output_directory: Path, study_id: str) -> Path:
    """Return the directory of the key and the responses of the study `study_id`."""
    return output_directory / "study" / "private" / study_id


def write_key(output_directory: Path, study: Study) -> None:
    write_json(get_private_directory(output_directory, study.id) / "key.json", asdict(study), version=VERSION)


def read_studies(output_directory: Path) -> dict[str, Study]:
    """Return the experiment's studies by id."""
    paths = sorted(output_directory.glob("study/private/*/key.json"))
    return {path.parent.name: _read_key(path) for path in paths}


def _read_key(path: Path) -> Study:
    content = read_json(path, version=VERSION)
    message = f"{path} was modified, or its directory was renamed. Restore it, or move the directory away."
    try:
        pairs = [
            [StudyImage(**fields | {"box": tuple(fields["box"])}) for fields in pair]
            for pair in content["pairs"]
        ]
        study = Study(content["suite"], content["seed"], content["models"], pairs)
    except (KeyError, TypeError) as error:
        raise UserError(message) from error
    if study.id != path.parent.name:
        raise UserError(message)
    return study
