"""Digests, versioned JSON, and atomic writes that replace or delete only recorded files."""

import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import asdict, field, fields
from pathlib import Path
from typing import Any

from anchorcomp.utils.errors import UserError
from anchorcomp.utils.fingerprint import compute_fingerprint
from anchorcomp.utils.ledger import Ledger, create_collision_error, find_ledger

RESOURCES = Path(__file__).parents[1] / "resources"


def compute_digest(*parts: Any) -> str:
    """Return a 16-digit hash of `parts`, which are JSON values and dataclasses."""
    text = json.dumps(parts, sort_keys=True, default=get_digest_fields)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def create_added_field[T](default: T) -> T:
    """Return a dataclass field that digests omit while it equals `default`, so stored runs stay current."""
    return field(default_factory=lambda: copy(default), metadata={"unless": default})


def create_runtime_field[T](default: T) -> T:
    """Return a dataclass field that digests always omit, because it selects only how fast the work runs."""
    return field(default=default, metadata={"runtime": True})


def get_digest_fields(instance: Any) -> dict[str, Any]:
    """Return the fields of the dataclass `instance` that its digest covers."""
    return {
        definition.name: getattr(instance, definition.name)
        for definition in fields(instance)
        if definition.metadata not in ({"runtime": True}, {"unless": getattr(instance, definition.name)})
    }


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary sibling of `path` to create as a file or directory, then `commit_path` it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".partial-{secrets.token_hex(4)}-{path.name}")
    try:
        yield temporary_path
        commit_path(temporary_path, path)
    finally:
        _delete_tree(temporary_path)


def commit_path(temporary_path: Path, path: Path) -> None:
    """Flush the file or directory `temporary_path` to disk and rename it to `path`.

    Modes are reset to follow the umask, which safetensors ignores. Where a ledger covers `path`, an
    unrecorded file is never replaced (UserError), a modified one is set aside, and the user's files in a
    replaced directory stay.
    """
    path = path.absolute()
    sources = {path / file.relative_to(temporary_path): file for file in list_files(temporary_path)}
    for source in sources.values():
        source.chmod(0o666 & ~_UMASK)
        with source.open("rb") as file:
            os.fsync(file.fileno())
    if ledger := find_ledger(path):
        has_user_files = _prepare_replacement(ledger, path, sources)
        if has_user_files or (path.is_symlink() and path.is_dir()):
            _merge_directory(ledger, path, sources)
            _delete_tree(temporary_path)
            return
    previous_path = temporary_path.with_name(f".partial-{secrets.token_hex(4)}-{path.name}")
    if path.is_dir():
        path.rename(previous_path)
    temporary_path.replace(path)
    _delete_tree(previous_path)


def remove_path(path: Path) -> None:
    """Delete the file or directory `path`, if it exists.

    Where a ledger covers `path`, unrecorded files stay and modified ones are set aside.
    """
    path = path.absolute()
    ledger = find_ledger(path)
    if not ledger:
        _delete_tree(path)
        return
    for file in list_files(path):
        if not find_ledger(file) or ledger.refresh().is_unmodified(file):
            file.unlink(missing_ok=True)
        elif ledger.is_recorded(file):
            ledger.set_aside(file)
    _remove_empty_directories(path)


def move_directory(source: Path, destination: Path) -> None:
    """Move the recorded files of `source` to `destination`. One of the two is complete at any time."""
    ledger = find_ledger(source.absolute())
    files = [
        file for file in list_files(source) if not ledger or ledger.refresh().is_recorded(file.absolute())
    ]
    with atomic_write(destination) as temporary_path:
        link_files(source, files, temporary_path)
    remove_path(source)


def link_files(source_root: Path, files: Iterable[Path], destination_root: Path) -> None:
    """Hard-link `files` under `destination_root`, at their paths relative to `source_root`."""
    destination_root.mkdir(parents=True, exist_ok=True)
    for file in files:
        destination = destination_root / file.relative_to(source_root)
        destination.parent.mkdir(parents=True, exist_ok=True)
        try:
            destination.hardlink_to(file)
        except OSError:  # the file is on another file system, or on one without hard links
            shutil.copy2(file, destination)


def list_files(path: Path) -> list[Path]:
    """Return the files and symbolic links under the directory `path`, or else `path` if it exists.

    `path` itself may be a link to a directory, as when the user has moved an output to another disk.
    """
    if os.path.lexists(path) and not path.is_dir():
        return [path]
    return sorted(directory / name for directory, _, names in path.walk() for name in names)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: Path, content: dict[str, Any], *, version: int) -> None:
    """Write `content`, which may hold dataclasses, with the format `version` as its first key."""
    write_text(path, json.dumps({"version": version, **content}, indent=1, default=asdict) + "\n")


def read_json(path: Path, *, version: int) -> dict[str, Any]:
    """Return the content that `write_json` stored with the format `version` or an earlier one."""
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Restore or delete it.") from error
    stored_version = content.pop("version", None) if isinstance(content, dict) else None
    if stored_version not in range(1, version + 1):
        raise UserError(
            f"{path} has format version {stored_version}, and this release reads version {version}. "
            "Upgrade anchorcomp if a newer release wrote it."
        )
    return content


def _prepare_replacement(ledger: Ledger, path: Path, sources: dict[Path, Path]) -> bool:
    """Record `sources`, keyed by destination, and return whether the user has files left under `path`."""
    if path.is_dir() and path in sources:
        raise create_collision_error(path)
    modified = [file for file in list_files(path) if not ledger.refresh().is_unmodified(file)]
    parents = {parent for file in sources for parent in file.parents} if modified else set()
    conflicts = [file for file in modified if file == path or file in sources or file in parents]
    for file in conflicts:
        if not ledger.is_recorded(file):
            raise create_collision_error(file)
    ledger.record({destination: compute_fingerprint(source) for destination, source in sources.items()})
    for file in conflicts:
        ledger.set_aside(file)
    return len(modified) > len(conflicts)


def _merge_directory(ledger: Ledger, directory: Path, sources: dict[Path, Path]) -> None:
    """Replace the recorded files of `directory` one by one, leaving the user's files where they are."""
    for file in list_files(directory):
        if file not in sources and ledger.is_unmodified(file):
            file.unlink()
    for destination, source in sources.items():
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(source, destination)


def _remove_empty_directories(path: Path) -> None:
    if not path.is_symlink():
        for directory, _, _ in path.walk(top_down=False):
            with suppress(OSError):
                directory.rmdir()


def _delete_tree(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _read_umask() -> int:
    """Return the umask. Reading it requires setting it, which is unsafe once threads run."""
    mask = os.umask(0o077)
    os.umask(mask)
    return mask


_UMASK = _read_umask()
