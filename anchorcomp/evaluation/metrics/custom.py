"""Per-image metrics that `evaluate.metrics` and `evaluate.detectors` name as `module:function`.

Planning reads a module's source without importing it, because it may import torch. The working directory
is searched first, as `python -m` does.
"""

__lazy_modules__ = ["numpy", "anchorcomp.evaluation.metrics.horizon"]

import hashlib
import symtable
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import partial
from importlib import import_module, invalidate_caches
from importlib.machinery import PathFinder
from importlib.util import decode_source, find_spec
from pathlib import Path

import numpy as np

from anchorcomp.conditions import get_condition
from anchorcomp.config.settings import Settings
from anchorcomp.evaluation.metrics.horizon import MISSED_ERROR
from anchorcomp.evaluation.suites import BOX_FIELDS, RESULT_COLUMNS, EvaluationSample
from anchorcomp.utils.errors import UserError, require

type Metric = Callable[[np.ndarray, EvaluationSample], float]  # the image is uint8 [H, W, 3]

_DETECTORS = "evaluate.detectors"
_RESERVED_NAMES = {
    *RESULT_COLUMNS,
    *(field.name for field in fields(EvaluationSample)),
    *(f"subject_{name}" for name in BOX_FIELDS),
    *("centre_error", "iou", "iou_shuffled", "regions", "regions_dropped", "overlaps"),
    *("fid", "model", "version", "skyline", "skyline_error", "tilt", "texture_tilt", "ranked_error"),
}


@dataclass(frozen=True)
class FunctionReference:
    key: str  # the setting that names it
    module: str
    function: str

    def __str__(self) -> str:
        return f"{self.key}={self.module}:{self.function}"


def list_custom_metrics(settings: Settings) -> dict[str, FunctionReference]:
    """Return the user's functions by column: a metric's name, or a detector's followed by `_error`."""
    references: dict[str, FunctionReference] = {}
    evaluate = settings.evaluate
    for key, texts, suffix in (
        ("evaluate.metrics", evaluate.metrics, ""),
        (_DETECTORS, evaluate.detectors, "_error"),
    ):
        for text in dict.fromkeys(texts):
            module, _, function = text.partition(":")
            require(
                all(name.isidentifier() for name in (*module.split("."), function)),
                f"{key}={text} must be module:function, such as my_metrics:brightness.",
            )
            column = function + suffix
            require(
                column not in _RESERVED_NAMES and column not in references,
                f"{key}={text}: the results already have a column {column}. Rename the function.",
            )
            references[column] = FunctionReference(key, module, function)
    require(
        not evaluate.detectors or get_condition(settings.condition).uses_horizon,
        f"{_DETECTORS} measure horizons, which condition={settings.condition} lacks. Use evaluate.metrics.",
    )
    return references


def compute_metric_digests(settings: Settings) -> list[str]:
    """Return a digest of the source of each of the user's functions. Raise UserError if one is undefined."""
    digests = []
    for column, setting in list_custom_metrics(settings).items():
        module, function = setting.module, setting.function
        path = _find_module_file(module)
        if path is None:
            raise UserError(
                f"{setting}: there is no module {module} in {Path.cwd()} or on PYTHONPATH. "
                "Run the command in the module's directory, or add that directory to PYTHONPATH."
            )
        source = path.read_bytes()
        try:
            names = symtable.symtable(decode_source(source), str(path), "exec").get_identifiers()
        except (SyntaxError, UnicodeDecodeError) as error:
            raise UserError(f"{setting}: {path} has a syntax error: {error}.") from error
        require(function in names, f"{setting}: {path} does not define {function}.")
        digests.append(f"{column}-{hashlib.sha256(source).hexdigest()}")
    return digests


def load_custom_metrics(settings: Settings) -> dict[str, Metric]:
    """Import the user's functions, and return a metric for each by column."""
    metrics = {}
    for column, reference in list_custom_metrics(settings).items():
        try:
            with _search_working_directory():
                function = getattr(import_module(reference.module), reference.function)
        except Exception as error:  # the module's top level may raise anything
            raise UserError(f"{reference} failed to import ({type(error).__name__}: {error}).") from error
        metrics[column] = (
            partial(_compute_detector_error, function) if reference.key == _DETECTORS else function
        )
    return metrics


def _compute_detector_error(
    detect_horizon: Callable[[np.ndarray], float | None], image: np.ndarray, sample: EvaluationSample
) -> float:
    height = detect_horizon(image)
    if height is None or sample.target_y is None:
        return MISSED_ERROR
    if not 0 <= height <= 1:
        raise ValueError(f"the detector returned {height}, and must return a fraction from 0 to 1 or None")
    return abs(height - sample.target_y)


def _find_module_file(module: str) -> Path | None:
    """Return the source file of `module` without importing it or its parent packages."""
    package, *children = module.split(".")
    with _search_working_directory():
        spec = find_spec(package)
        for child in children:
            spec = spec and PathFinder.find_spec(child, list(spec.submodule_search_locations or ()))
    return Path(spec.origin) if spec and spec.origin and spec.origin.endswith(".py") else None


@contextmanager
def _search_working_directory() -> Iterator[None]:
    directory = str(Path.cwd())
    sys.path.insert(0, directory)
    invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(directory)
