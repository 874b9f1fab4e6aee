"""Mistakes that the user can put right."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Bad input. The message names the cause and the fix; the command prints it and exits with 2."""


def unknown(kind: str, name: str, choices: Iterable[str]) -> UserError:
    """The error for a name that is not among `choices`, offering the nearest."""
    choices = sorted(choices)
    message = f"Unknown {kind} {name!r}."
    if nearest := difflib.get_close_matches(name.lower(), choices, n=1, cutoff=0.5):
        message += f" Did you mean {nearest[0]!r}?"
    if len(choices) <= 12 or (not nearest and len(choices) <= 60):
        message += f" Choose from: {', '.join(choices)}."
    return UserError(message)


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)
