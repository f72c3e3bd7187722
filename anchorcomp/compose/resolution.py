"""Finds an adapter, its base and its refiner, without importing torch."""

import glob
import re
from pathlib import Path, PurePosixPath

from anchorcomp.config.refine import REFINER
from anchorcomp.model.checkpoint import compute_base_digest
from anchorcomp.utils.errors import UserError, require
from anchorcomp.utils.hub import HUB_NAME, Download, is_hub_name, is_local_path, resolve_portable_path

ADAPTER_CONFIG_FILE = "adapter.json"
_ADAPTER_FILES = (ADAPTER_CONFIG_FILE, "adapter.safetensors")
_HUB_SOURCE = re.compile(rf"(?P<name>{HUB_NAME.pattern})(@(?P<revision>[^:]+))?(:(?P<subfolder>.+))?")
_ADVICE = "Give a .safetensors file, a directory such as runs/demo/adapters/mixed-placed, or a hub name."


def format_adapter_source(source: str | Path, revision: str | None, subfolder: str | None) -> str | Path:
    """Return one name for an adapter: a path, or OWNER/NAME[@REVISION][:SUBFOLDER]."""
    if not is_hub_source(source):
        require(not revision, f"revision={revision} needs a hub name, and {source} is a local path.")
        return Path(source, subfolder) if subfolder else source
    match = _HUB_SOURCE.fullmatch(str(source))
    assert match is not None
    revision, subfolder = revision or match["revision"], subfolder or match["subfolder"]
    return match["name"] + (f"@{revision}" if revision else "") + (f":{subfolder}" if subfolder else "")


def find_adapter(source: str | Path) -> Path:
    """Return the directory or the single file of `source`, after downloading a hub name."""
    path = _download_adapter(str(source)) if is_hub_source(source) else Path(source).expanduser()
    require(path.exists(), f"adapter={source} does not exist. {_ADVICE}")
    if path.is_file():
        directory = path.parent.resolve()  # the file itself may be a link into the hub's cache
        is_directory_format = path.name in _ADAPTER_FILES and (directory / ADAPTER_CONFIG_FILE).exists()
        return directory if is_directory_format else directory / path.name
    if not any((path / name).exists() for name in _ADAPTER_FILES):
        nested_adapters = sorted(
            str(config_path.parent)
            for pattern in ("*", "adapters/*")
            for config_path in path.glob(f"{pattern}/{ADAPTER_CONFIG_FILE}")
        )
        require(
            not nested_adapters,
            f"{source} is not an adapter, but contains some. Name one: {', '.join(nested_adapters[:8])}.",
        )
    return path.resolve()


def is_hub_source(source: str | Path) -> bool:
    """Return whether `source` names a hub repository. If OWNER is a directory, it counts as a path."""
    match = _HUB_SOURCE.fullmatch(source) if isinstance(source, str) else None
    return bool(match and is_hub_name(match["name"]) and not Path(match["name"]).parent.is_dir())


def check_subfolder(subfolder: str) -> None:
    path = PurePosixPath(subfolder)
    require(
        not path.is_absolute() and ".." not in path.parts,
        f"subfolder={subfolder} must be a relative path inside the repository.",
    )


def normalize_base(source: str) -> str:
    """Return the absolute path of a local base, or a hub name unchanged."""
    path = Path(source).expanduser()
    if path.is_file():  # a link into the hub's cache would lose its suffix and its neighbours
        return str(path.parent.resolve() / path.name)
    return str(path.resolve()) if path.exists() else source


def find_base(adapter_path: Path, recorded_base: str, digest: str) -> str:
    """Return `recorded_base`, or the base with `digest` in the adapter's experiment if that has moved."""
    require(
        bool(recorded_base),
        f"{adapter_path} was fitted on a pipeline in memory, and records no base. Name the base with --base.",
    )
    if not is_local_path(recorded_base):
        return recorded_base
    adapter_directory = _get_directory(adapter_path)
    # A replaced adapter is one directory deeper, inside its training run.
    candidates = [
        resolve_portable_path(path, start)
        for start in (adapter_directory, adapter_directory.parent)
        for path in (recorded_base, "../../base")
    ]
    existing = [
        path for path in candidates if Path(path).is_file() or Path(path, "model_index.json").is_file()
    ]
    for path in existing:
        if compute_base_digest(path) == digest:
            return path
    problem = f"{existing[0]} now holds other weights" if existing else "that path does not exist"
    raise UserError(
        f"{adapter_path} was trained on the base {recorded_base}, but {problem}. Name the base with --base."
    )


def find_refiner(directory: Path | None, adapter_path: Path) -> Path:
    """Return `directory`, or the refiner beside the adapter if it is None."""
    directory = directory or _get_directory(adapter_path).parent / REFINER
    require(
        directory.is_dir(),
        f"Upscaling needs a refiner, and {directory} does not exist. "
        "Add refine.steps=1000 to the experiment to train one, or name one with --refiner DIR.",
    )
    return directory.resolve()


def _get_directory(adapter_path: Path) -> Path:
    return adapter_path.parent if adapter_path.is_file() else adapter_path


def _download_adapter(source: str) -> Path:
    match = _HUB_SOURCE.fullmatch(source)
    assert match is not None
    subfolder = PurePosixPath(match["subfolder"] or "")
    check_subfolder(str(subfolder))
    files = (
        [subfolder] if subfolder.suffix == ".safetensors" else [subfolder / name for name in _ADAPTER_FILES]
    )
    patterns = [glob.escape(str(file)) for file in files]
    snapshot = Download("adapter", match["name"], patterns, _ADVICE, match["revision"]).download_snapshot()
    require(
        any((snapshot / file).is_file() for file in files),
        f"The repository {source} has no {files[-1]}. Give subfolder= the adapter's directory or file in it.",
    )
    return snapshot / subfolder
