"""Composition control for diffusion models. Each function loads torch when first used."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from anchorcomp.compose.measurement import measure_image
    from anchorcomp.compose.pipeline import attach, detach
    from anchorcomp.fit.api import fit_adapter

__all__ = ["attach", "detach", "fit_adapter", "measure_image"]

_MODULES = {
    "attach": "compose.pipeline",
    "detach": "compose.pipeline",
    "fit_adapter": "fit.api",
    "measure_image": "compose.measurement",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
