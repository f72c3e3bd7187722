"""What training left in each adapter's folder: its budget, the step that was kept, and its validation.

What reviewers ask for: the checkpoint rule, hardware, run time and versions.
"""

import platform
from dataclasses import dataclass
from datetime import timedelta
from importlib import metadata

import pandas as pd

from anchorcomp.config.settings import ModelId, Settings
from anchorcomp.detectors.registry import compute_detector_digest
from anchorcomp.evaluation.metrics import horizon as control
from anchorcomp.evaluation.protocols import EvaluationProtocol
from anchorcomp.report.table import Column, Table
from anchorcomp.steering.serialization import read_adapter_config


@dataclass(frozen=True, eq=False)
class History:
    photos: int
    steps: int
    kept: int  # the step that was exported
    validation: pd.DataFrame  # by step: pictures, detection, mean, std, deviation (NaN if none found), error


def read_histories(trial: EvaluationProtocol) -> dict[ModelId, History]:
    settings, histories = trial.settings, {}
    for model in settings.models:
        if settings.variants[model.variant].trained:
            folder = settings.adapter_dir(model)
            card = read_adapter_config(folder)
            validation = _by_step(trial, pd.read_csv(folder / "validation.csv"))
            histories[model] = History(card.photos, card.steps, card.step, validation)
    return histories


def _by_step(trial: EvaluationProtocol, rows: pd.DataFrame) -> pd.DataFrame:
    found, errors = control.get_detection_mask(rows), control.compute_errors(rows)
    horizons = rows["horizon_y"].where(found).groupby(rows["step"])
    return pd.DataFrame(
        {
            "pictures": horizons.size(),
            "detection": found.astype(float).where(rows["target_y"].notna()).groupby(rows["step"]).mean(),
            "mean": horizons.mean(),
            "std": horizons.std(ddof=0),
            "deviation": errors.where(found).groupby(rows["step"]).mean(),
            "error": trial.errors(rows).groupby(rows["step"]).mean(),
        }
    )


_PACKAGES = (
    "anchorcomp", "torch", "diffusers", "transformers", "peft", "accelerate", "numpy", "pillow",
    "opencv-python-headless", "open_clip_torch", "pyiqa",
)  # fmt: skip


def checkpoints(trial: EvaluationProtocol, histories: dict[ModelId, History]) -> Table:
    settings = trial.settings
    rule = (
        f"The step kept has the lowest {trial.validated_by}. It is measured every "
        f"{settings.train.validate_every} steps, on seeds that no table uses. "
        "A variant that takes no condition keeps its last step."
        if settings.train.keep == "best"
        else "The last step is kept."
    )
    return Table(
        "checkpoints",
        "Training and checkpoints",
        rule,
        [Column("Model"), Column("Photos"), Column("Steps"), Column("Kept step")],
        [[model.name, history.photos, history.steps, history.kept] for model, history in histories.items()],
    )


def facts(settings: Settings, hardware: dict[str, list[str]], seconds: dict[str, float]) -> dict[str, str]:
    """`hardware` and `seconds` are by stage."""
    times = (f"{stage} {timedelta(seconds=round(spent))}" for stage, spent in seconds.items())
    return {
        "Base": settings.base,
        "Judge": compute_detector_digest(settings.evaluate.judge),
        "Labels by": compute_detector_digest(settings.extract.detector),
        "Hardware": "; ".join(f"{stage}: {', '.join(names)}" for stage, names in hardware.items()),
        "Run time": f"{', '.join(times)} (summed over tasks; a resumed task counts its last run)",
        "Versions": ", ".join([f"Python {platform.python_version()}", *_versions()]),
    }


def _versions() -> list[str]:
    return [
        f"{name} {found.version}"
        for name in _PACKAGES
        for found in list(metadata.distributions(name=name))[:1]
    ]
