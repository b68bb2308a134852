"""The scalars and lists inside a case or an argument."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple


def iterate_values(value: Any) -> Iterator[Any]:
    """Yield `value`, and recursively each of its elements or fields."""
    yield value
    if isinstance(value, Struct):
        value = astuple(value)
    if isinstance(value, tuple | list | frozenset):
        for element in value:
            yield from iterate_values(element)
