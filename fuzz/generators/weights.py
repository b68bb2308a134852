"""Weighted option tables for `Source.choice`."""

from typing import TypeVar

T = TypeVar("T")


def expand_weights(*weighted_options: tuple[T, int]) -> tuple[T, ...]:
    """Return a table in which each (option, weight) pair occupies `weight` consecutive entries.

    A uniform draw from the table is a weighted draw of an option. The order of the entries
    determines which option a seed selects, so reordering a table changes the generated cases.
    """
    return tuple(option for option, weight in weighted_options for _ in range(weight))
