"""Progress of a running task: periodic lines on stderr, and a file that `status` reads."""

import sys
import time
from datetime import timedelta
from pathlib import Path

from anchorcomp.utils.io import write_json

VERSION = 1


class Progress:
    """Reports under `label` at intervals of `every` seconds, and also to `file` if that is given."""

    def __init__(self, label: str, file: Path | None = None, *, interval_seconds: float = 10.0) -> None:
        self.label, self.file, self.interval_seconds = label, file, interval_seconds
        self._unit = ""
        self._start_count = 0
        self._start_time = self._report_time = 0.0

    def __call__(self, unit: str, done: int, total: int, **values: float) -> None:
        """Report `done` of `total`, as in `progress("steps", 120, 500, loss=0.08)`. Cheap to call often."""
        now = time.monotonic()
        if unit != self._unit:
            self._unit, self._start_count = unit, done
            self._start_time = self._report_time = now
        if done < total and now - self._report_time < self.interval_seconds:
            return
        self._report_time = now
        parts = [f"{done}/{total} {unit}", *(f"{name} {value:.4g}" for name, value in values.items())]
        if done < total:
            seconds_per_item = (now - self._start_time) / max(done - self._start_count, 1)
            parts.append(f"{timedelta(seconds=round((total - done) * seconds_per_item))} left")
        text = ", ".join(parts)
        self.log(text)
        if self.file:
            write_json(self.file, {"text": text, "time": time.time()}, version=VERSION)

    def log(self, text: str) -> None:
        """Print `text` on stderr after the label."""
        print(f"[{self.label}] {text}", file=sys.stderr, flush=True)
