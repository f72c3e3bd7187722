"""The `cache=` directory, through which experiments share encoded shards.

A shard is named `CONTENT-CHECKSUM.safetensors` and never changes, so concurrent jobs need no lock.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from anchorcomp.utils.errors import require
from anchorcomp.utils.fingerprint import compute_file_sha
from anchorcomp.utils.io import atomic_write, remove_path

_CHECKSUM_LENGTH = 16


def check_shared_cache(directory: Path) -> None:
    """Raise UserError unless `directory` is, or can be created as, a writable directory."""
    existing = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
    require(
        existing.is_dir() and os.access(existing, os.W_OK | os.X_OK),
        f"cache={directory}: {existing} is not a writable directory. Name another, or set cache= to nothing.",
    )


def fetch_shard(directory: Path, content_digest: str, destination: Path) -> bool:
    """Link the shard of `content_digest` to `destination`. Return False if `directory` has no intact one."""
    for path in directory.glob(f"{content_digest}-{'[0-9a-f]' * _CHECKSUM_LENGTH}.safetensors"):
        if path.name == _format_name(content_digest, path):
            _link_file(path, destination)
            return True
        remove_path(path)  # damaged, so its entries must not be reused either
    return False


def publish_shard(directory: Path, content_digest: str, path: Path) -> None:
    _link_file(path, directory / _format_name(content_digest, path))


def _format_name(content_digest: str, path: Path) -> str:
    return f"{content_digest}-{compute_file_sha(path)[:_CHECKSUM_LENGTH]}.safetensors"


def _link_file(source: Path, destination: Path) -> None:
    """Hard-link `source`, or copy it if it is on another file system or belongs to another user."""
    with atomic_write(destination) as temporary_path:
        if source.stat().st_uid == os.getuid():  # `atomic_write` sets the mode
            with suppress(OSError):
                temporary_path.hardlink_to(source)
        if not temporary_path.exists():
            shutil.copyfile(source, temporary_path)
