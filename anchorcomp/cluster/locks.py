"""POSIX file locks, which are released when their process exits."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from anchorcomp.utils.ledger import lock_file

MOUNT_TABLE = Path("/proc/self/mounts")
NODE_LOCAL_LOCK_OPTIONS = {"localflock", "nolock", "local_lock=all", "local_lock=posix"}  # Lustre and NFS

# Closing any descriptor of a file releases the process's lock on it, so these paths must not be probed.
_locked_paths: set[Path] = set()


@contextmanager
def acquire_lock(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on `path`, blocking until other processes have released it."""
    with lock_file(path):
        _locked_paths.add(path)
        try:
            yield
        finally:
            _locked_paths.remove(path)


def acquire_launch_lock(output_directory: Path) -> AbstractContextManager[None]:
    """Serialize the commands that select and claim the unfinished tasks of `output_directory`."""
    return acquire_lock(output_directory / "orders" / "launch.lock")


def is_locked(path: Path) -> bool:
    """Return whether any process, including this one, holds a lock on `path`."""
    if path in _locked_paths:
        return True
    with suppress(FileNotFoundError), path.open("rb") as file:
        try:
            os.lockf(file.fileno(), os.F_TEST, 0)
        except OSError as error:
            return error.errno in (errno.EACCES, errno.EAGAIN)
    return False


def find_node_local_locking(directory: Path) -> str:
    """Return the mount setting that hides locks in `directory` from other nodes, or "" if there is none."""
    mounts = {}
    for line in MOUNT_TABLE.read_text(errors="replace").splitlines() if MOUNT_TABLE.exists() else []:
        _, escaped_path, file_system, option_text, *_ = line.split(" ")
        mount_point = Path(re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), escaped_path))
        mounts[mount_point] = (file_system, option_text.split(","))
    ancestors = (directory, *directory.parents)
    file_system, options = next((mounts[path] for path in ancestors if path in mounts), ("", []))
    if local_options := NODE_LOCAL_LOCK_OPTIONS.intersection(options):
        return f"{file_system} with {','.join(sorted(local_options))}"
    if file_system == "beegfs" and not _has_global_beegfs_locks(options):
        return "beegfs without tuneUseGlobalFileLocks=true"
    return ""


def _has_global_beegfs_locks(mount_options: list[str]) -> bool:
    configuration = "\n".join(mount_options)
    if match := re.search(r"^cfgFile=(.+)", configuration, re.MULTILINE):
        with suppress(OSError):
            configuration += "\n" + Path(match[1]).read_text(errors="replace")
    return bool(re.search(r"^\s*tuneUseGlobalFileLocks\s*=\s*(true|1)", configuration, re.MULTILINE))
