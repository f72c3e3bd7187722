"""Validation of settings with pydantic, and the bounded types that the settings classes share."""

import dataclasses
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, wraps
from typing import Annotated, Any, cast, dataclass_transform

import pydantic
import pydantic.dataclasses
from pydantic import Field

from anchorcomp.utils.errors import UserError, require_choice

MAX_BATCH_SIZE = 65_536
MAX_IMAGES = 1_000_000
MAX_COUNT = 1_000_000_000
MAX_SEED = 2**63 - 1

Count = Annotated[int, Field(ge=0, le=MAX_COUNT)]
PositiveCount = Annotated[int, Field(ge=1, le=MAX_COUNT)]
BatchSize = Annotated[int, Field(ge=1, le=MAX_BATCH_SIZE)]
ImageCount = Annotated[int, Field(ge=0, le=MAX_IMAGES)]
FrameSize = Annotated[int, Field(ge=16, le=4096, multiple_of=8)]
Seed = Annotated[int, Field(ge=0, le=MAX_SEED)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]

_CONFIG = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)
# By pydantic's error type. The fields are those of the error's context.
_REQUIREMENTS = {
    "greater_than": "must be greater than {gt:,.15g}",
    "greater_than_equal": "must be at least {ge:,.15g}",
    "less_than": "must be less than {lt:,.15g}",
    "less_than_equal": "must be at most {le:,}",
    "multiple_of": "must be a multiple of {multiple_of}",
    "finite_number": "must be a finite number",
    "int_parsing": "must be an integer",
    "float_parsing": "must be a number",
    "bool_parsing": "must be true or false",
}


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(dataclasses.field,))
def define_section[T](prefix: str = "") -> Callable[[type[T]], type[T]]:
    """Return a decorator for a frozen, keyword-only dataclass that is validated on construction.

    An invalid argument raises UserError, which names the field after `prefix`. The string below each field
    is its description in `anchorcomp settings` and docs/settings.md.
    """

    def decorate_class(section_class: type[T]) -> type[T]:
        decorated: Any = pydantic.dataclasses.dataclass(frozen=True, kw_only=True, config=_CONFIG)(
            section_class
        )
        initialize = decorated.__init__

        @wraps(initialize)
        def initialize_section(self: T, **values: Any) -> None:
            with _translate_errors(prefix):
                initialize(self, **values)

        decorated.__init__ = initialize_section
        return decorated

    return decorate_class


def build_dataclass[T](data_class: type[T], tree: Mapping[str, Any]) -> T:
    """Return an instance of `data_class` from nested dicts. An invalid key or value raises UserError."""
    adapter = _create_type_adapter(cast(Hashable, data_class))
    with _translate_errors():
        return cast(T, adapter.validate_python(tree, extra="forbid"))


@contextmanager
def prefix_errors(prefix: str) -> Iterator[None]:
    """Put `prefix`, such as a file name, before the message of any UserError."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{prefix}{error}") from error


@cache
def _create_type_adapter(data_class: Any) -> Any:
    return pydantic.TypeAdapter(data_class)


@contextmanager
def _translate_errors(prefix: str = "") -> Iterator[None]:
    """Raise the first of pydantic's errors as a UserError with its key, value and cause."""
    try:
        yield
    except pydantic.ValidationError as error:
        details = error.errors()[0]
        key = prefix + ".".join(part for part in details["loc"] if isinstance(part, str))
        error_type, value, context = details["type"], details["input"], details.get("ctx", {})
        if error_type == "literal_error":
            require_choice(key, str(value), re.findall(r"'([^']*)'", context["expected"]))
        if error_type == "missing":
            message = f"{key} is missing."
        elif error_type == "unexpected_keyword_argument":
            message = f"Unknown setting {key}."
        elif error_type in _REQUIREMENTS:
            message = f"{key}={value} {_REQUIREMENTS[error_type].format(**context)}."
        else:
            message = f"{key or 'The content'}={value!r:.80} is invalid: {details['msg']}."
        raise UserError(message) from error
