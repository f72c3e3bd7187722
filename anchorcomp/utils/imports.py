"""Shortens the import of diffusers and transformers, which takes longer than generating a small image."""

import gc
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_IMPORTERS = ("diffusers", "transformers")
# They need SciPy only for a few schedulers and losses, and requests only for URLs.
_DEFERRED_PACKAGES = ("scipy", "requests")


@contextmanager
def accelerate_imports() -> Iterator[None]:
    """Pause garbage collection and, from Python 3.15, load `_DEFERRED_PACKAGES` only on first use."""
    with ExitStack() as stack:
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        if sys.version_info >= (3, 15):
            stack.callback(sys.set_lazy_imports_filter, sys.get_lazy_imports_filter())
            stack.callback(sys.set_lazy_imports, sys.get_lazy_imports())
            sys.set_lazy_imports_filter(_is_lazy_import)
            sys.set_lazy_imports("all")
        yield


def _is_lazy_import(importer: str | None, name: str, *_: object) -> bool:
    if name in getattr(sys.modules.get(importer or ""), "__dict__", {}).get("__lazy_modules__", ()):
        return True
    return (importer or "").partition(".")[0] in _IMPORTERS and name.partition(".")[0] in _DEFERRED_PACKAGES
