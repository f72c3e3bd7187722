"""Fingerprints that detect whether a file has changed since it was written."""

import hashlib
import json
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

# Updated in place after they are written, so only their structure is checked.
MUTABLE_FILES = ("adapter.json",)

_PNG_TRAILER = b"IEND\xaeB`\x82"


class Fingerprint(NamedTuple):
    size: int
    mtime_ns: int
    sha256: str  # empty for a file that a release without fingerprints wrote

    def matches(self, path: Path) -> bool:
        """Return whether `path` has this content. It is hashed only if its modification time differs."""
        status = path.stat()
        if status.st_size != self.size:
            return False
        return status.st_mtime_ns == self.mtime_ns or not self.sha256 or compute_file_sha(path) == self.sha256


def compute_file_sha(path: Path) -> str:
    """Return the SHA-256 of the content of `path` in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_fingerprint(path: Path) -> Fingerprint:
    status = path.stat()
    return Fingerprint(status.st_size, status.st_mtime_ns, compute_file_sha(path))


def compute_fingerprints(root: Path, paths: Iterable[Path]) -> dict[str, Fingerprint]:
    """Return the fingerprint of each immutable file in `paths`, keyed by its path relative to `root`."""
    return {
        path.relative_to(root).as_posix(): compute_fingerprint(path)
        for path in paths
        if path.is_file() and path.name not in MUTABLE_FILES
    }


def find_damaged_files(
    root: Path, names: Iterable[str], fingerprints: Mapping[str, Sequence[Any]], written_at: float = 0
) -> list[Path]:
    """Return the files among `names`, relative to `root`, that are missing or have changed.

    A file that has no entry in `fingerprints` is checked for truncation, unless its modification time
    precedes the timestamp `written_at`.
    """
    damaged = []
    for name in names:
        try:
            status = os.stat(f"{root}/{name}")  # noqa: PTH116 (a Path for each image triples the time)
            if name in fingerprints and (status.st_size, status.st_mtime_ns) == tuple(fingerprints[name][:2]):
                continue
            path = root / name
            version = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            if name in fingerprints:
                intact = _check_fingerprint(Fingerprint(*fingerprints[name]), path, version)
            else:
                intact = status.st_mtime < written_at or path.is_dir() or is_well_formed(path)
        except (FileNotFoundError, NotADirectoryError):
            intact = False
        if not intact:
            damaged.append(root / name)
    return damaged


def describe_damage(path: Path) -> str:
    return f"{path} is damaged or was edited" if path.exists() else f"{path} is missing"


def is_well_formed(path: Path) -> bool:
    """Return whether `path` ends where its format requires. Other formats only have to be non-empty."""
    size = path.stat().st_size
    with path.open("rb") as file:
        try:
            match path.suffix:
                case ".json":
                    return bool(json.load(file))
                case ".safetensors":
                    return _read_safetensors_size(file, size) == size
                case ".npy":
                    return _read_npy_size(file) == size
                case ".png":
                    return _read_tail(file, size).endswith(_PNG_TRAILER)
                case ".csv" | ".jsonl":
                    return _read_tail(file, size).endswith(b"\n")
                case _:
                    return size > 0
        except (ValueError, KeyError):
            return False


@lru_cache(maxsize=4096)
def _check_fingerprint(fingerprint: Fingerprint, path: Path, version: tuple[int, ...]) -> bool:
    """`version` keys the cache, so that a process hashes each version of a copied file once."""
    return fingerprint.matches(path)


def _read_tail(file: BinaryIO, size: int) -> bytes:
    file.seek(-min(size, len(_PNG_TRAILER)), os.SEEK_END)
    return file.read()


def _read_safetensors_size(file: BinaryIO, size: int) -> int:
    header_size = int.from_bytes(file.read(8), "little")
    header = json.loads(file.read(min(header_size, size)))
    ends = [int(entry["data_offsets"][1]) for key, entry in header.items() if key != "__metadata__"]
    return 8 + header_size + max(ends, default=0)


def _read_npy_size(file: BinaryIO) -> int:
    header = file.readline(4096)
    match = re.search(rb"'descr': '\D+(\d+)'.*'shape': \(([\d, ]*)\)", header)
    if not (match and header.endswith(b"\n")):
        raise ValueError("The .npy header is incomplete.")
    return len(header) + int(match[1]) * math.prod(map(int, re.findall(rb"\d+", match[2])))
