"""The checks of `train.init` that need no weights to be loaded."""

from dataclasses import asdict
from functools import lru_cache
from pathlib import Path

from anchorcomp.config.schema import prefix_errors
from anchorcomp.config.settings import ModelId, Settings
from anchorcomp.config.sweep import format_value
from anchorcomp.steering.serialization import read_adapter_config
from anchorcomp.utils.errors import require
from anchorcomp.utils.fingerprint import compute_file_sha, is_well_formed


def check_initial_adapter(settings: Settings, model: ModelId) -> None:
    """Raise UserError if `model` cannot start from its `train.init`."""
    resolved = settings.resolved_variants[model.variant]
    directory = Path(resolved.train.init)
    with prefix_errors(f"train.init={directory}: "):
        require(
            directory != settings.get_adapter_directory(model).resolve(),
            "this run would replace it. Copy it with `anchorcomp export --to DIR` and name the copy, or "
            "continue the run with train.resume=true.",
        )
        config = read_adapter_config(directory)
        require(
            config.condition == settings.condition,
            f"it has condition={config.condition}, and this experiment has {settings.condition}.",
        )
        stored = asdict(config.variant.adapter)
        for key, value in asdict(resolved.variant.adapter).items():
            require(
                key == "lora_dropout" or stored[key] == value,
                f"it has adapter.{key}={format_value(stored[key])}, and {model.variant} has "
                f"{format_value(value)}. Make them equal, or set it as variants.NAME.train.init of a variant "
                "that it fits.",
            )


def compute_weights_digest(adapter_directory: Path) -> str:
    """Return a digest of the adapter's weights file. Raise UserError if that is missing or truncated."""
    path = adapter_directory / "adapter.safetensors"
    require(path.is_file() and is_well_formed(path), f"{path} is missing or damaged. Restore it.")
    status = path.stat()
    return _hash_file(path, status.st_ino, status.st_ctime_ns)


@lru_cache
def _hash_file(path: Path, *version: int) -> str:
    """`version` keys the cache, so that the models of a sweep hash the file once."""
    return compute_file_sha(path)
