"""Model families. Each module that defines `FAMILY` is found automatically. Importing loads no torch."""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules

from anchorcomp.model.families.base import ModelFamily
from anchorcomp.utils.errors import UserError, suggest_name

__all__ = ["ModelFamily", "find_family", "get_family_title", "list_families"]


@cache
def list_families() -> dict[str, type[ModelFamily]]:
    """Return every family by its `name`."""
    modules = (import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__))
    return {module.FAMILY.name: module.FAMILY for module in modules if hasattr(module, "FAMILY")}


def get_family_title(name: str) -> str:
    """Return the display name of the family `name`, or `name` itself if there is no such family."""
    return list_families()[name].title if name in list_families() else name


def find_family(pipeline_class: str, description: str) -> type[ModelFamily]:
    """Return the family of the diffusers class named `pipeline_class`. Errors start with `description`."""
    families = list_families().values()
    for family in families:
        if pipeline_class in family.pipeline_classes:
            return family
    titles = ", ".join(family.title for family in families)
    nearest = suggest_name(pipeline_class, (name for family in families for name in family.pipeline_classes))
    raise UserError(
        f"{description} is a {pipeline_class}, which is not supported. The families are {titles}. {nearest}"
    )
