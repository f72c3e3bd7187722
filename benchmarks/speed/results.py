"""The measurements in an output directory, and the rows of ratios.csv."""

import csv
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from anchorcomp.utils.hardware import describe_hardware
from anchorcomp.utils.io import compute_digest, read_json, write_json
from benchmarks.speed.workload import DEVICE

VERSION = 1

type Measurement = dict[str, Any]


class Ratio(NamedTuple):
    work: str
    peer: str
    ratio: float  # above 1 where we are faster; NaN if neither side reached the required quality
    target: float | None = None
    bound: str = ""  # "lower" or "upper" if `ratio` only bounds the true ratio


class ResultStore:
    """Keeps each measurement as `directory`/NAME.json. With `should_resume`, earlier runs' are reused."""

    def __init__(self, directory: Path, *, should_resume: bool) -> None:
        self.directory, self._should_resume = directory, should_resume
        self._measured_names: set[str] = set()

    def get_or_measure(self, name: str, inputs: Any, measure: Callable[[], Measurement]) -> Measurement:
        """Return the measurement `name`. `measure` runs unless one with equal `inputs` can be reused."""
        path, digest = self.directory / f"{name}.json", compute_digest(inputs, describe_hardware())
        if path.exists() and (self._should_resume or name in self._measured_names):
            stored = read_json(path, version=VERSION)
            if stored["digest"] == digest:
                return stored["values"]
        values = measure()
        write_json(path, {"digest": digest, "values": values}, version=VERSION)
        self._measured_names.add(name)
        numbers = (f"{key} {value:.4g}" for key, value in values.items() if isinstance(value, int | float))
        print(f"{name}: {', '.join(numbers)}", flush=True)
        return values


def write_ratios(path: Path, rows: Sequence[Ratio]) -> None:
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["work", "peer", "device", "ratio", "target", "bound"])
        for work, peer, ratio, target, bound in rows:
            table.writerow([work, peer, DEVICE.type, round(ratio, 4), target and round(target, 4), bound])


def format_ratio(row: Ratio) -> str:
    """Return a line that marks a target as missed unless the measurement shows that it is met."""
    sign = {"lower": ">=", "upper": "<="}.get(row.bound, "")
    line = f"{row.work:54}{row.peer:44}{sign:2}{row.ratio:6.3f}x"
    if row.target is None:
        return line
    is_met = row.ratio >= row.target and row.bound != "upper"
    return f"{line} (target {row.target:.3g}x){'' if is_met else ' MISSED'}"
