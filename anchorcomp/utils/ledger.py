"""The ledger of the files that anchorcomp wrote in an output directory.

Only a recorded file may be replaced or deleted. A file is recorded before it is renamed to its final
path, so a process that is killed never leaves an output that the ledger lacks.
"""

import fcntl
import json
import os
import re
import secrets
import shutil
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from anchorcomp.utils.errors import UserError, require
from anchorcomp.utils.fingerprint import Fingerprint

VERSION = 1
LEDGER_FILE = ".anchorcomp-files.jsonl"
ARCHIVE_DIRECTORY = "archive"
# The entries of an output directory that the ledger covers.
RECORDED_NAMES = frozenset({
    "settings.json", "anchors.csv", "skipped.csv", "audit.html", "annotations.html", "scenes", "extract",
    "annotations", "subjects", "base", "cache", "training", "adapters", "segmenter", "pictures", "scores",
    "refined", "report", "study", "requests",
})  # fmt: skip
_TEMPORARY_PATH = re.compile(
    r"(^|/)\.partial-[0-9a-f]{8}-|^training/[^/]+/checkpoints/(\w+/)?unfinished(/|$)"
)
_thread_lock = threading.Lock()  # POSIX locks do not exclude the threads of one process


@contextmanager
def lock_file(path: Path) -> Iterator[BinaryIO]:
    """Open `path` for appending and hold an exclusive POSIX lock on it, which applies across nodes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX)
        except OSError as error:
            raise UserError(
                f"Cannot lock {path}: {error.strerror}. Put out= on a file system that supports locks."
            ) from error
        yield file


class Ledger:
    """The fingerprints of every version of every file that was written under `root`."""

    def __init__(self, root: Path, entries: Mapping[str, Fingerprint] | None = None) -> None:
        """`entries` are keyed by path relative to `root`, and stand in for a ledger file until `create`."""
        self.root, self.path = root, root / LEDGER_FILE
        self._entries = defaultdict(list, {name: [entry] for name, entry in (entries or {}).items()})
        self._header, self._offset = b"", 0

    def create(self) -> None:
        """Write the ledger file with the initial entries. The caller must exclude other creators."""
        token = secrets.token_hex(4)
        entries = ([name, *versions[0]] for name, versions in self._entries.items())
        temporary_path = self.root / f".partial-{token}-{LEDGER_FILE}"
        with temporary_path.open("w", encoding="ascii") as file:
            file.writelines(f"{json.dumps(line)}\n" for line in [{"version": VERSION, "id": token}, *entries])
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(self.path)

    def record(self, fingerprints: Mapping[Path, Fingerprint]) -> None:
        """Append the files that are about to be written."""
        lines = (json.dumps([self._get_name(path), *entry]) for path, entry in fingerprints.items())
        with _thread_lock, lock_file(self.path) as file:
            # The leading newline ends a line that a killed process left incomplete.
            file.write("\n".join(["", *lines, ""]).encode())
            file.flush()
            os.fsync(file.fileno())

    def refresh(self) -> "Ledger":
        """Read the entries that were appended since the last call, and return the ledger."""
        with _thread_lock, suppress(FileNotFoundError), self.path.open("rb") as file:
            if (header := file.readline()) != self._header:
                self._check_header(header)
                self._entries.clear()
                self._header, self._offset = header, len(header)
            file.seek(self._offset)
            for line in file:
                if line.endswith(b"\n"):
                    self._offset += len(line)
                    with suppress(ValueError, TypeError):
                        name, *entry = json.loads(line)
                        self._entries[name].append(Fingerprint(*entry))
        return self

    def is_recorded(self, path: Path) -> bool:
        return self._get_name(path) in self._entries and path.is_file() and not path.is_symlink()

    def is_unmodified(self, path: Path) -> bool:
        """Return whether `path` is recorded and holds a version that anchorcomp wrote."""
        return self.is_recorded(path) and any(
            entry.matches(path) for entry in reversed(self._entries[self._get_name(path)])
        )

    def check_writable(self, path: Path) -> None:
        """Raise UserError if writing the file or directory `path` would overwrite the user's data."""
        for parent in path.relative_to(self.root).parents:
            if os.path.lexists(self.root / parent) and not (self.root / parent).is_dir():
                raise create_collision_error(self.root / parent)
        if path.is_dir():
            prefix = f"{self._get_name(path)}/"
            writable = not any(path.iterdir()) or any(name.startswith(prefix) for name in self._entries)
        else:
            writable = not os.path.lexists(path) or self.is_recorded(path)
        if not writable:
            raise create_collision_error(path)

    def check_all_writable(self, paths: Iterable[Path]) -> None:
        """As `check_writable` for each of `paths`, but with one listing for each directory."""
        names_by_directory = defaultdict(list)
        for path in paths:
            directory_name, name = os.path.split(path)
            names_by_directory[directory_name].append(name)
        for directory_name, names in names_by_directory.items():
            directory = Path(directory_name)
            self.check_writable(directory / names[0])  # also checks the parents
            prefix, expected_names = self._get_name(directory / "_")[:-1], set(names)
            for entry in list(os.scandir(directory)) if directory.is_dir() else ():
                is_recorded = prefix + entry.name in self._entries and entry.is_file(follow_symlinks=False)
                if entry.name in expected_names and not is_recorded:
                    self.check_writable(directory / entry.name)

    def set_aside(self, path: Path) -> None:
        """Move the edited or damaged file `path` to the archive directory, and report where it is."""
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        destination = self.root / ARCHIVE_DIRECTORY / "modified" / name / self._get_name(path)
        destination.parent.mkdir(parents=True)
        shutil.move(path, destination)
        print(f"The previous {path} is kept as {destination}, in case it holds your edits.", file=sys.stderr)

    def _get_name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def _check_header(self, header: bytes) -> None:
        try:
            version = json.loads(header)["version"]
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self.path} is damaged. Delete it, and the next run rebuilds it.") from error
        require(
            version == VERSION,
            f"{self.path} has format version {version}, and this release reads version {VERSION}. "
            "Upgrade anchorcomp.",
        )


def create_collision_error(path: Path) -> UserError:
    return UserError(
        f"{path} was not written by anchorcomp, and an output has the same path. "
        "Move it, or choose another out=."
    )


@lru_cache(maxsize=16)
def get_ledger(root: Path) -> Ledger:
    """Return this process's ledger object for the output directory `root`. Call `refresh` before a query."""
    return Ledger(root)


def find_ledger(path: Path) -> Ledger | None:
    """Return the ledger that covers the absolute `path`, or None for a temporary path or a non-output."""
    for child, root in zip([path, *path.parents], path.parents, strict=False):
        if child.name in RECORDED_NAMES and (root / LEDGER_FILE).exists():
            return None if _TEMPORARY_PATH.search(path.relative_to(root).as_posix()) else get_ledger(root)
    return None
