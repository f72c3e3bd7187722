"""Validation during adapter training, and the selection of the step to export."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from anchorcomp.config.schema import build_dataclass
from anchorcomp.config.settings import Settings
from anchorcomp.config.variants import SamplerSettings
from anchorcomp.data.cells import escape_cell
from anchorcomp.detectors.registry import load_detector
from anchorcomp.evaluation.metrics.image import resize_to_paper_size
from anchorcomp.evaluation.protocols import create_protocol
from anchorcomp.evaluation.suites import EvaluationSample
from anchorcomp.sampling.sampler import Sampler
from anchorcomp.steering.adapter import migrate_weights
from anchorcomp.training.trainer import ValidationResult
from anchorcomp.utils.errors import UserError, require
from anchorcomp.utils.io import atomic_write, read_json, write_json, write_text

VERSION = 1
PAPER_SAMPLER_STEPS = 25  # the authors validate with fewer steps than their tables use
MAX_TRACKED_IMAGES = 8
MIN_IMPROVEMENT = 0.05  # as a fraction of the lowest earlier error
_ROWS_FILE, _WEIGHTS_FILE = "readings.json", "weights.safetensors"

type Row = dict[str, Any]


def has_converged(errors: Sequence[float], validation_count: int) -> bool:
    """Return whether none of the last `validation_count` of `errors` improves on those before them."""
    if not 0 < validation_count < len(errors):
        return False
    return min(errors[-validation_count:]) >= (1 - MIN_IMPROVEMENT) * min(errors[:-validation_count])


class Validator:
    """Generates and measures `samples`. `keep` selects the step to export: "best" or "last".

    `directory` has a subdirectory for each validated step, with its images, measurements and weights.
    """

    def __init__(
        self,
        directory: Path,
        settings: Settings,
        samples: Sequence[EvaluationSample],
        sampler: Sampler,
        keep: str,
    ) -> None:
        self._directory, self._settings, self._samples = directory, settings, samples
        self._sampler, self._keep, self._protocol = sampler, keep, create_protocol(settings)

    def validate_step(self, step: int) -> ValidationResult:
        """Validate the adapter's current weights as `step`, unless that was done before a restart."""
        images: list[np.ndarray] = []
        if step not in self._list_exportable_steps():
            with atomic_write(self._get_step_directory(step)) as temporary_path:
                temporary_path.mkdir()
                rows, images = self._generate_rows(step, temporary_path)
                write_json(temporary_path / _ROWS_FILE, {"rows": rows}, version=VERSION)
                save_file(self._sampler.model.adapter.get_weights(), temporary_path / _WEIGHTS_FILE)
            self._sampler.base.release_encoders()
        errors = [self._compute_error(earlier) for earlier in self._list_steps() if earlier <= step]
        return ValidationResult(
            errors[-1], images, has_converged(errors, self._settings.train.early_stopping)
        )

    def select_step(self) -> int:
        """Return the step to export. The later of two steps with equal errors is selected."""
        steps = self._list_exportable_steps()
        if self._keep == "last":
            return max(steps)
        return min(steps, key=lambda step: (self._compute_error(step), -step))

    def read_weights(self, step: int) -> dict[str, Tensor]:
        """Return the weights of `step` under the current format's names."""
        path = self._get_step_directory(step) / _WEIGHTS_FILE
        advice = f"Restore it, or delete {path.parent} to export another step."
        try:
            weights = migrate_weights(load_file(path))
        except (OSError, SafetensorError) as error:
            raise UserError(f"{path} is damaged ({error}). {advice}") from error
        self._sampler.model.adapter.check_weights(weights, f"{path} is damaged. {advice}")
        is_finite = all(tensor.isfinite().all() for tensor in weights.values())
        require(is_finite, f"{path} has weights that are not finite. {advice}")
        return weights

    def write_table(self, path: Path) -> None:
        """Write the measurements of every validated step to `path`, as CSV."""
        table = pd.DataFrame([row for step in self._list_steps() for row in self._read_rows(step)])
        text_columns = table.columns.intersection(["prompt", "photo"])
        table[text_columns] = table[text_columns].map(escape_cell)
        write_text(path, table.to_csv(index=False))

    def _load_conditions(self) -> tuple[list[EvaluationSample], SamplerSettings, dict[str, int]]:
        """Return the samples, sampler and image size of the first validation, so that steps compare."""
        path = self._directory / "protocol.json"
        if not path.exists():
            generate, sampler = self._settings.generate, self._sampler.variant.sampler
            if generate.validation == "paper":
                sampler = replace(sampler, steps=min(sampler.steps, PAPER_SAMPLER_STEPS))
            size = {"width": generate.width, "height": generate.height}
            content = {"requests": [*map(asdict, self._samples)], "sampler": asdict(sampler), "frame": size}
            write_json(path, content, version=VERSION)
        stored = read_json(path, version=VERSION)
        try:
            samples = [EvaluationSample(**fields) for fields in stored["requests"]]
            return samples, build_dataclass(SamplerSettings, stored["sampler"]), stored["frame"]
        except (KeyError, TypeError, UserError) as error:
            raise UserError(f"{path} is damaged ({error}). Restore or delete it.") from error

    def _generate_rows(self, step: int, output_directory: Path) -> tuple[list[Row], list[np.ndarray]]:
        """Write each sample's image to `output_directory`. Return their rows and the first few images."""
        sampler, detector_name = self._sampler, self._settings.extract.detector
        samples, sampler_settings, size = self._load_conditions()
        sampler.model.eval()
        rows: list[Row] = []
        tracked_images: list[np.ndarray] = []
        for batch in batched(samples, self._settings.generate.batch):
            images = sampler.generate_images(
                [sample.prompt for sample in batch],
                [sample.seed for sample in batch],
                [self._protocol.create_composition(sampler, sample) for sample in batch],
                settings=sampler_settings,
                **size,
            )
            tracked_images.extend(images[: MAX_TRACKED_IMAGES - len(tracked_images)])
            measurements = self._protocol.measure_images(None, batch, list(images))
            for sample, image, measurement in zip(batch, images, measurements, strict=True):
                path = self._get_step_directory(step) / f"{sample.name}.png"
                Image.fromarray(image).save(output_directory / path.name)
                detector_input = resize_to_paper_size(image) if detector_name == "paper" else image
                anchor = load_detector(detector_name)(detector_input).anchor
                cells = asdict(sample) | measurement if measurement else {}  # no measurement, no columns
                rows.append({
                    "step": step,
                    "prompt": sample.prompt,
                    "seed": sample.seed,
                    "target_y": sample.target_y,
                    "horizon_y": round(anchor.horizon_y, 5),
                    "horizon_conf": round(anchor.horizon_conf, 5),
                    "file": path.relative_to(self._settings.output_directory).as_posix(),
                    **{column: value for column, value in cells.items() if column in self._protocol.columns},
                })  # fmt: skip
        return rows, tracked_images

    def _compute_error(self, step: int) -> float:
        errors = self._protocol.compute_validation_errors(pd.DataFrame(self._read_rows(step))).dropna()
        return float(errors.mean()) if len(errors) else math.inf

    def _read_rows(self, step: int) -> list[Row]:
        path = self._get_step_directory(step) / _ROWS_FILE
        rows = read_json(path, version=VERSION).get("rows")
        if not isinstance(rows, list):
            raise UserError(f"{path} is damaged: it has no rows. Restore it, or delete {path.parent}.")
        return rows

    def _list_steps(self) -> list[int]:
        return sorted(int(path.parent.name) for path in self._directory.glob(f"[0-9]*[0-9]/{_ROWS_FILE}"))

    def _list_exportable_steps(self) -> list[int]:
        steps = self._list_steps()
        return [step for step in steps if (self._get_step_directory(step) / _WEIGHTS_FILE).exists()]

    def _get_step_directory(self, step: int) -> Path:
        return self._directory / f"{step:07d}"
