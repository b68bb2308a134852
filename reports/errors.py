"""The error that is shown to the user as one line, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class UsageError(Exception):
    """Invalid arguments, settings or input files. The message gives the cause and the fix."""


def suggest_name(unknown_name: str, names: Iterable[str], fallback: str) -> str:
    """Return a hint with the closest of `names` to `unknown_name`, or else `fallback`."""
    matches = get_close_matches(unknown_name, [*names], 1)
    return f"did you mean {matches[0]}?" if matches else fallback
