"""Tasks, steps, and the stamps that record which tasks are done.

A task's digest covers the settings and inputs that its outputs depend on, including the digests of earlier
steps, so the whole graph is known before any of it runs. A task is done when its stamp holds that digest
and its outputs match the stamp's fingerprints.
"""

import platform
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from anchorcomp.config import loader
from anchorcomp.config.settings import Settings
from anchorcomp.utils.errors import UserError
from anchorcomp.utils.fingerprint import (
    compute_file_sha,
    compute_fingerprints,
    describe_damage,
    find_damaged_files,
    is_well_formed,
)
from anchorcomp.utils.io import compute_digest, read_json, write_json
from anchorcomp.utils.progress import Progress

VERSION = 2  # version 1 has no fingerprints and no settings
STAMPS_DIRECTORY = "stamps"

type Stamp = dict[str, Any]


@dataclass(frozen=True)
class Task:
    stage: str  # a key of `plan.STAGES`
    shard: str  # unique within the stage, and valid as a file name
    digest: str
    args: dict[str, Any] = field(default_factory=dict)  # JSON values

    def get_stamp_path(self, out: Path) -> Path:
        return out / STAMPS_DIRECTORY / self.stage / f"{self.shard}.json"

    def read_stamp(self, out: Path) -> Stamp | None:
        """Return the stamp of this shard's last finished run, whatever its digest, unless it is damaged."""
        path = self.get_stamp_path(out)
        try:
            return read_json(path, version=VERSION)
        except FileNotFoundError:
            return None
        except UserError:
            if is_well_formed(path):  # of a newer format
                raise
            return None

    def is_done(self, out: Path) -> bool:
        stamp = self.read_stamp(out)
        return stamp is not None and stamp["digest"] == self.digest and not find_damaged_outputs(out, stamp)

    def find_damage(self, out: Path) -> str:
        """Describe the first missing or changed output of a finished run with this digest, or return ""."""
        stamp = self.read_stamp(out)
        damaged = find_damaged_outputs(out, stamp) if stamp and stamp["digest"] == self.digest else []
        return describe_damage(damaged[0]) if damaged else ""

    def write_stamp(
        self, out: Path, outputs: Sequence[Path], seconds: float, settings: Settings | None = None
    ) -> None:
        """Record that the task wrote `outputs` in `seconds`. The archive keeps `settings` with them."""
        settings_digest = compute_digest(settings) if settings else ""
        if settings and not (path := get_settings_path(out, settings_digest)).exists():
            write_json(path, settings.to_json(), version=loader.VERSION)
        stamp = {
            "digest": self.digest,
            "outputs": [path.relative_to(out).as_posix() for path in outputs],
            "fingerprints": compute_fingerprints(out, outputs),
            "settings": settings_digest,
            "seconds": round(seconds, 1),
            "finished": time.time(),
            "host": platform.node(),
        }
        write_json(self.get_stamp_path(out), stamp, version=VERSION)


@dataclass(frozen=True)
class Step:
    """Tasks of one stage that can run in parallel, as one job or one job array."""

    name: str  # unique in the plan: "extract", "train mixed-placed"
    tasks: tuple[Task, ...]
    needs: tuple["Step", ...] = ()  # steps whose tasks must all be done first
    gpu: bool = False  # requests a GPU on a cluster; also runs without one

    @property
    def stage(self) -> str:
        return self.tasks[0].stage

    @cached_property
    def digest(self) -> str:
        return compute_digest([task.digest for task in self.tasks])


@dataclass(frozen=True)
class TaskContext:
    """The resources that a job gives to a running task."""

    cpus: int
    progress: Progress


def get_settings_path(out: Path, settings_digest: str) -> Path:
    """Return the path of the settings that stamps refer to by `settings_digest`."""
    return out / STAMPS_DIRECTORY / f"settings-{settings_digest or 'initial'}.json"


def read_stamps(out: Path, stage: str) -> dict[str, Stamp]:
    """Return the stamps of `stage` by shard."""
    shards = sorted(path.stem for path in (out / STAMPS_DIRECTORY / stage).glob("[!.]*.json"))
    return {shard: stamp for shard in shards if (stamp := Task(stage, shard, "").read_stamp(out))}


def find_damaged_outputs(out: Path, stamp: Stamp) -> list[Path]:
    """Return the outputs of `stamp` that are missing or have changed."""
    if "fingerprints" in stamp:
        return find_damaged_files(out, stamp["outputs"], stamp["fingerprints"])
    # Version 1 omits an adapter's validation.csv, and has a checksum only of anchors.csv, in the manifest.
    names = stamp["outputs"]
    tables = [
        name.replace("adapter.json", "validation.csv") for name in names if name.endswith("/adapter.json")
    ]
    damaged = find_damaged_files(out, [*names, *tables], {}, stamp["finished"])
    table, manifest = out / "anchors.csv", out / "extract" / "edition.json"
    if (
        not damaged
        and table.name in names
        and manifest.exists()
        and table.stat().st_mtime >= stamp["finished"]
    ):
        return [] if compute_file_sha(table) in manifest.read_text(encoding="utf-8") else [table]
    return damaged
