"""The adapters in `evaluate.external`, which generate with their own base and sampler."""

from dataclasses import dataclass
from pathlib import Path

from anchorcomp.compose.resolution import find_base
from anchorcomp.config.schema import prefix_errors
from anchorcomp.config.settings import Settings
from anchorcomp.evaluation.external import is_adapter_directory
from anchorcomp.steering.serialization import AdapterConfig, read_adapter_config
from anchorcomp.training.initialization import compute_weights_digest
from anchorcomp.utils.errors import UserError, require


@dataclass(frozen=True)
class ExternalAdapter:
    directory: Path
    config: AdapterConfig
    base_source: str
    weights_digest: str


def list_external_adapters(settings: Settings) -> dict[str, ExternalAdapter]:
    """Return the entries of `evaluate.external` that are adapters. Raise UserError for an unusable one."""
    adapters = {}
    for name, directory in settings.evaluate.external.items():
        if is_adapter_directory(directory):
            with prefix_errors(f"evaluate.external.{name}={directory}: "):
                adapters[name] = _read_adapter(settings, Path(directory))
    return adapters


def _read_adapter(settings: Settings, directory: Path) -> ExternalAdapter:
    require(
        directory.parent != (settings.output_directory / "adapters").resolve(),
        "this experiment may replace it. Copy it with `anchorcomp export --to DIR`, and name the copy.",
    )
    config = read_adapter_config(directory)
    require(
        config.condition == settings.condition,
        f"it has condition={config.condition}, and this experiment has {settings.condition}.",
    )
    try:
        base_source = find_base(directory, config.base, config.base_digest)
    except UserError as error:
        raise UserError(f"its base {config.base} is missing or holds other weights. Restore it.") from error
    return ExternalAdapter(directory, config, base_source, compute_weights_digest(directory))
