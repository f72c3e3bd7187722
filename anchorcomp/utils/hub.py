"""Every download from and upload to the Hugging Face hub, and how local paths are stored in shared files."""

__lazy_modules__ = ["httpx2", "huggingface_hub"]

import hashlib
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2
import huggingface_hub

from anchorcomp.utils.errors import UserError, require

HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_WEIGHT_SUFFIXES = (".safetensors", ".ckpt", ".bin", ".pt", ".pth", ".gguf")
_LINK_DIRECTORY = "~/.cache/anchorcomp/paths"


@dataclass(frozen=True)
class Download:
    """Weights that the setting `key` names as `source`, a directory or a hub name."""

    key: str
    source: str
    files: Sequence[str]  # patterns of the files to download
    advice: str  # ends every error message
    revision: str | None = None

    @property
    def is_directory(self) -> bool:
        """Whether `source` is a directory. Raises UserError if it is no hub name either."""
        is_directory = Path(self.source).is_dir()
        require(
            is_directory or is_hub_name(self.source),
            f"{self.key}={self.source} is not a directory or a hub name"
            f"{'' if Path(self.source).exists() else ', and does not exist as a file'}. {self.advice}",
        )
        return is_directory

    def find_directory(self, *required_files: str) -> Path:
        """Return the directory, which must hold `required_files`, without opening a connection."""
        directory = Path(self.source) if self.is_directory else self.download_snapshot(offline=True)
        for name in required_files:
            require(
                (directory / name).is_file(),
                f"{self.key}={self.source} has no {name}. For a hub name, run `anchorcomp prefetch`; "
                f"for a directory, save it again with save_pretrained. {self.advice}",
            )
        return directory

    def fetch(self, check: Callable[[], Path]) -> Path:
        """Return the result of `check`. If it raises UserError for a hub name, download and try again."""
        try:
            return check()
        except UserError:
            if self.is_directory:
                raise
        self.download_snapshot()
        return check()

    def download_snapshot(self, *, offline: bool = False) -> Path:
        """Return the cache directory of the hub name, after downloading `files` unless `offline`."""
        options: dict[str, Any] = {"revision": self.revision} if self.revision else {}
        try:
            return Path(
                huggingface_hub.snapshot_download(
                    self.source, allow_patterns=[*self.files], local_files_only=offline, **options
                )
            )
        except (OSError, ValueError, httpx2.TransportError) as error:
            if isinstance(error, huggingface_hub.errors.RevisionNotFoundError):
                problem = f"has no revision {self.revision}"
            elif offline:
                problem = "is not downloaded. Run `anchorcomp prefetch` on a machine with a network"
            elif isinstance(error, huggingface_hub.errors.GatedRepoError):
                problem = (
                    f"is gated. Request access at https://huggingface.co/{self.source}, then run "
                    "`hf auth login` or set HF_TOKEN"
                )
            elif Path(self.source).parent.is_dir():
                problem = (
                    f"does not exist in the directory {Path(self.source).parent}, nor as a hub repository"
                )
            else:
                problem = f"is not a directory here, and could not be downloaded ({type(error).__name__})"
            raise UserError(f"{self.key}={self.source} {problem}. {self.advice}") from error


def is_hub_name(source: str) -> bool:
    """Return whether `source` is OWNER/NAME, and not the path of a weights file."""
    return bool(HUB_NAME.fullmatch(source)) and not source.lower().endswith(_WEIGHT_SUFFIXES)


def check_upload_token() -> None:
    require(
        bool(huggingface_hub.get_token()), "Uploading needs a token. Run `hf auth login` or set HF_TOKEN."
    )


def upload_directory(directory: Path, name: str, subfolder: str, *, is_private: bool) -> str:
    """Commit the files in `directory` to `subfolder` of the repository `name`. Return the commit's URL.

    `is_private` applies only if the repository has to be created.
    """
    api = huggingface_hub.HfApi()
    operations = [
        huggingface_hub.CommitOperationAdd(Path(subfolder, path.relative_to(directory)).as_posix(), path)
        for path in sorted(directory.rglob("*"))
        if path.is_file()
    ]
    try:
        api.create_repo(name, private=is_private, exist_ok=True)
        return str(api.create_commit(name, operations, commit_message="Upload an adapter").commit_url)
    except (OSError, ValueError, httpx2.TransportError) as error:
        raise UserError(
            f"Uploading to {name} failed: {error}\nIt needs a network and a token that may write there: run "
            "`hf auth login` or set HF_TOKEN."
        ) from error


def to_shareable_path(source: str, start_directories: Sequence[Path]) -> str:
    """Return `source` relative to the entry of `start_directories` that reveals the fewest names.

    From a directory that shares only the root with it, a relative path would name every parent. The result
    is then a symbolic link in the user's cache, which resolves for this user alone.
    """
    path = Path(source)
    if not path.is_absolute():
        return source
    candidates = [
        to_portable_path(source, start)
        for start in start_directories
        if os.path.commonpath([path, start.resolve()]) != path.anchor
    ]
    if candidates:
        return min(candidates, key=lambda candidate: sum(part != ".." for part in Path(candidate).parts))
    link = Path(_LINK_DIRECTORY, hashlib.sha256(os.fsencode(path)).hexdigest()[:12], path.name)
    with suppress(OSError):  # it exists, or the home directory is read-only and `--again` asks for the path
        link.expanduser().parent.mkdir(parents=True, exist_ok=True)
        link.expanduser().symlink_to(path)
    return str(link)


def to_portable_path(source: str, start: Path) -> str:
    """Return an absolute path relative to `start` or to the home directory, which hides the user's name.

    A hub name is returned unchanged.
    """
    path, start, home = Path(source), start.resolve(), Path.home().resolve()
    if not path.is_absolute():
        return source
    if path.is_relative_to(home) and not start.is_relative_to(home):
        return f"~/{path.relative_to(home)}"
    relative = os.path.relpath(path, start)
    return relative if relative.startswith(".") else f"./{relative}"


def is_local_path(stored: str) -> bool:
    """Return whether `stored` is a path and not a hub name. Format version 1 stored absolute paths."""
    return stored.startswith((".", "~/", "/"))


def resolve_portable_path(stored: str, start: Path) -> str:
    """Invert `to_portable_path`."""
    if not is_local_path(stored):
        return stored
    path = start / Path(stored).expanduser()
    is_cached_file = path.is_file() and not path.resolve().suffix  # a link to a blob in the hub's cache
    return str(path.parent.resolve() / path.name if is_cached_file else path.resolve())
