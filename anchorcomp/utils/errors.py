"""The exceptions that commands report in a line instead of a traceback."""

import difflib
from collections.abc import Iterable

_MAX_LISTED_NAMES = 40


class UserError(Exception):
    """An error that the user can fix. The message names the file or key, the cause and the fix."""


class Interrupted(Exception):
    """A task received a stop signal and saved its state. Running it again resumes it."""


def suggest_name(name: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the entry of `choices` nearest to `name`, or lists a few of them."""
    names = sorted(choices)
    nearest = difflib.get_close_matches(name, names, n=1)
    if nearest:
        return f"Did you mean {nearest[0]}?"
    if len(names) > _MAX_LISTED_NAMES:
        return f"The nearest of the {len(names):,} is {difflib.get_close_matches(name, names, 1, 0)[0]}."
    return f"Choose from: {', '.join(names)}."


def require(condition: bool, message: str) -> None:
    if not condition:
        raise UserError(message)


def require_choice(key: str, value: str, choices: Iterable[str]) -> None:
    names = list(choices)
    if value not in names:
        raise UserError(f"{key}={value} is not known. {suggest_name(value, names)}")


def require_at_least(lowest: float, section: str, settings: object, *keys: str) -> None:
    for key in keys:
        value = getattr(settings, key)
        require(value >= lowest, f"{section}.{key}={value} must be at least {lowest}.")
