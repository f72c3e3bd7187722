"""Conditions: which parts of a composition an adapter follows. Each module defines one `CONDITION`."""

from collections.abc import Sequence
from importlib import import_module

from anchorcomp.conditions.base import Condition
from anchorcomp.config.settings import list_conditions
from anchorcomp.config.variants import AdapterSettings
from anchorcomp.utils.errors import require_choice

__all__ = ["Condition", "get_condition"]


def get_condition(
    name: str, settings: AdapterSettings | None = None, classes: Sequence[str] = ()
) -> Condition:
    """Return the condition of the module `name`, for an adapter with `settings` and layout `classes`."""
    require_choice("condition", name, list_conditions())
    condition_class: type[Condition] = import_module(f"{__name__}.{name}").CONDITION
    return condition_class(settings or AdapterSettings(), classes)
