"""A directory for each training run, so that changed settings neither resume nor overwrite another run."""

import glob
import json
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path, PurePath
from typing import Any, Self

from anchorcomp.config.settings import Settings
from anchorcomp.utils.errors import UserError
from anchorcomp.utils.fingerprint import (
    compute_fingerprints,
    describe_damage,
    find_damaged_files,
    is_well_formed,
)
from anchorcomp.utils.io import (
    atomic_write,
    link_files,
    list_files,
    move_directory,
    read_json,
    remove_path,
    write_json,
)
from anchorcomp.utils.ledger import find_ledger
from anchorcomp.utils.progress import Progress

VERSION = 1
MANIFEST_FILE = "run.txt"  # in a result: the name of the run that produced it, then one line for each file
RECORD_FILE = "run.json"  # the run's settings and, in a result, its files' fingerprints; absent before 0.3
# A copy of the result. Training again would cost hours and, on a GPU, give other weights than those that
# later stages have used.
_BACKUP_DIRECTORY = "backup"


@dataclass(frozen=True)
class TrainingRun:
    directory: Path
    install_directory: Path  # where later stages read the result
    settings: Settings
    # Of exactly what the model sees. Unlike the task's digest, it is known only after extraction.
    input_digest: str = ""

    @classmethod
    def from_settings(
        cls, settings: Settings, name: str, digest: str, install_directory: Path, input_digest: str = ""
    ) -> Self:
        """Return the run of the model `name` with the task `digest`."""
        directory = settings.output_directory / "training" / f"{name}-{digest}"
        return cls(directory, install_directory, settings, input_digest)

    @property
    def checkpoint_directory(self) -> Path:
        return self.directory / "checkpoints"

    @property
    def is_finished(self) -> bool:
        return self._find_result() is not None

    def complete(
        self, train: Callable[[], None], progress: Progress, *, is_main_process: bool = True
    ) -> list[Path]:
        """Call `train` unless the run is finished. The main process installs it and returns its files."""
        if not self.is_finished:
            if is_main_process and not (self.directory / RECORD_FILE).exists():
                if source := self._find_interrupted_run():
                    self.link_state(source)
                record = {"settings": self.settings.to_json(), "inputs": self.input_digest}
                write_json(self.directory / RECORD_FILE, record, version=VERSION)
            train()
        elif is_main_process:
            progress.log(
                f"{self.install_directory.name} is already trained on the same photos with the same settings."
            )
        return self.install(progress) if is_main_process else []

    @contextmanager
    def write_result(self) -> Iterator[Path]:
        """Yield an empty directory, and store what is written there as the run's result."""
        with atomic_write(self.directory / "result") as directory:
            directory.mkdir()
            yield directory
            files = list_files(directory)
            record = {
                "settings": _remove_directories(self.settings.to_json()),  # adapters are shared with others
                "inputs": self.input_digest,
                "fingerprints": compute_fingerprints(directory, files),
            }
            write_json(directory / RECORD_FILE, record, version=VERSION)
            names = [file.relative_to(directory).as_posix() for file in files]
            (directory / MANIFEST_FILE).write_text("\n".join([self.directory.name, *names]), encoding="utf-8")
            with atomic_write(self.directory / _BACKUP_DIRECTORY) as backup:
                shutil.copytree(directory, backup)

    def install(self, progress: Progress) -> list[Path]:
        """Move the result to `install_directory` and return its files. One that is there moves to its run."""
        source = self._find_result()
        if source is None:
            raise UserError(f"{self.directory} has no intact result. Run `anchorcomp train` again.")
        if source != self.install_directory:
            self._uninstall_previous_result(progress)
            if source.name == _BACKUP_DIRECTORY:
                with atomic_write(self.install_directory) as temporary_path:
                    shutil.copytree(source, temporary_path)
                progress.log(f"Restored {self.install_directory} from {source}.")
            else:
                move_directory(source, self.install_directory)
        if not (self.install_directory / "adapter.json").exists():  # `train.resume` continues an adapter's
            remove_path(self.checkpoint_directory)
        return [self.install_directory / name for name in _read_manifest(self.install_directory)[1]]

    def link_state(self, source: Path) -> None:
        """Start from the validations and the checkpoints of the run in the directory `source`."""
        for name in ("validation", self.checkpoint_directory.name):  # the checkpoint marks completion
            files = list_files(source / name)
            with atomic_write(self.directory / name) as temporary_path:
                link_files(source / name, filter(find_ledger, files), temporary_path)  # no temporary files

    def _find_interrupted_run(self) -> Path | None:
        """Return this model's latest run with the same inputs, as after another category gained a photo."""
        pattern = f"{glob.escape(self.directory.name.rpartition('-')[0])}-{'[0-9a-f]' * 16}/checkpoints"
        matches = [
            path
            for path in self.directory.parent.glob(pattern)
            if self.input_digest and read_record(path.parent).get("inputs") == self.input_digest
        ]
        return max(matches, key=lambda path: path.stat().st_mtime).parent if matches else None

    def _find_result(self) -> Path | None:
        """Return the directory of an intact result of this run, or of another run with the same inputs."""
        stored = (sorted(self.directory.parent.glob(f"*/{name}")) for name in ("result", _BACKUP_DIRECTORY))
        for directory in chain([self.install_directory], *stored):
            with suppress(FileNotFoundError):  # another task of the array is installing this result
                is_match = _read_manifest(directory)[0] == self.directory.name or (
                    self.input_digest and read_record(directory).get("inputs") == self.input_digest
                )
                if is_match and not _find_damaged_files(directory):
                    return directory
        return None

    def find_finished_directory(self) -> Path | None:
        """Return the directory of the run that produced this one's result, which may be another run."""
        result = self._find_result()
        return result and self.directory.with_name(_read_manifest(result)[0] or self.directory.name)

    def find_last_weights(self) -> tuple[Path, Path] | None:
        """Return this adapter run's result directory and its final step's weights, if both are intact."""
        result = self._find_result()
        if result is None:
            return None
        steps = json.loads((result / "adapter.json").read_bytes())["steps"]
        weights = (
            self.directory.with_name(_read_manifest(result)[0])
            / f"validation/{steps:07d}/weights.safetensors"
        )
        return (result, weights) if weights.is_file() and is_well_formed(weights) else None

    def export_last_step(self, source: Path, weights: Path) -> None:
        """Store the adapter in `source` with the `weights` of its final step as this run's result."""
        config = json.loads((source / "adapter.json").read_bytes())
        config |= {"keep": "last", "step": config["steps"]}
        self.link_state(weights.parents[2])  # so that its other steps can be exported too
        with self.write_result() as directory:
            write_json(directory / "adapter.json", config, version=config["version"])
            shutil.copyfile(weights, directory / "adapter.safetensors")
            shutil.copyfile(source / "validation.csv", directory / "validation.csv")

    def _uninstall_previous_result(self, progress: Progress) -> None:
        run_name, _ = _read_manifest(self.install_directory)
        if not (run_name or any(self.install_directory.rglob("*.safetensors"))):
            return
        destination = self.directory.with_name(run_name or self.install_directory.name) / "result"
        if destination.exists():
            destination = destination.with_name(f"result-{secrets.token_hex(4)}")
        damaged = _find_damaged_files(self.install_directory)
        reason = describe_damage(damaged[0]) if damaged else "It was trained with other settings or photos"
        move_directory(self.install_directory, destination)
        progress.log(f"The earlier {self.install_directory.name} is now in {destination}. {reason}.")


def find_run_directory(install_directory: Path) -> Path:
    """Return the directory of the run that produced the adapter in `install_directory`."""
    return install_directory.parents[1] / "training" / _read_manifest(install_directory)[0]


def read_record(directory: Path) -> dict[str, Any]:
    """Return the content of the record in `directory`, which is empty if that is missing or damaged."""
    path = directory / RECORD_FILE
    return read_json(path, version=VERSION) if path.exists() and is_well_formed(path) else {}


def _read_manifest(directory: Path) -> tuple[str, list[str]]:
    """Return the name of the run that produced the result in `directory`, or "", and the result's files."""
    path = directory / MANIFEST_FILE
    run_name, *names = (
        path.read_text(encoding="utf-8", errors="replace").split("\n") if path.exists() else [""]
    )
    if "adapter.json" in names and "validation.csv" not in names:  # releases before 0.3 did not list it
        names.append("validation.csv")
    return PurePath(run_name).name, names


def _find_damaged_files(directory: Path) -> list[Path]:
    fingerprints = read_record(directory).get("fingerprints", {})
    names = dict.fromkeys([*fingerprints, *_read_manifest(directory)[1]])
    return find_damaged_files(directory, names, fingerprints)


def _remove_directories(value: Any) -> Any:
    """Return the JSON `value` with each absolute path reduced to its last component."""
    if isinstance(value, dict):
        return {key: _remove_directories(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_remove_directories(item) for item in value]
    return PurePath(value).name if isinstance(value, str) and PurePath(value).is_absolute() else value
