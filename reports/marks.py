"""The elements and storage offsets that a failure concerns, as a report stores them."""

from collections.abc import Sequence
from math import prod
from typing import Literal

from msgspec import Struct

MAX_ROWS = 6
MAX_COLUMNS = 8
MAX_STRAY_OFFSETS = 8
Index = tuple[int, ...]


class ComparedElement(Struct, frozen=True):
    index: Index
    expected: str
    actual: str
    is_wrong: bool


class StrayAccess(Struct, frozen=True, omit_defaults=True):
    """Accesses to memory that holds no element of a tensor."""

    kind: Literal["read", "write", "access"]
    offsets: tuple[int, ...] = ()
    """The lowest and the highest of the accessed storage offsets, in elements."""
    count: int = 0
    """The number of accessed offsets, or 0 if they were not observed."""
    side: Literal["before", "after"] | None = None
    """If the offsets were not observed: the side of the storage, if that is known."""


class MarkedTensor(Struct, frozen=True, omit_defaults=True):
    """A tensor of a failing case, with its wrong elements or the stray accesses around it."""

    name: str
    dtype: str
    sizes: Index
    strides: Index | None = None
    """None if the runtime does not report them."""
    offset: int = 0
    elements: tuple[ComparedElement, ...] = ()
    """A sample in row-major order, which includes the first and the worst wrong element."""
    wrong_count: int = 0
    stray: StrayAccess | None = None


Marks = tuple[MarkedTensor, ...]


def get_column_dim(sizes: Sequence[int]) -> int:
    """Return the dim that a drawing lays out horizontally: the last one with several elements."""
    return max((dim for dim, size in enumerate(sizes) if size > 1), default=len(sizes) - 1)


def sample_indices(sizes: Sequence[int], required_positions: Sequence[int] = ()) -> list[Index]:
    """Return a grid of the indices of a tensor with `sizes`, in row-major order.

    It includes the elements at the row-major `required_positions`, and the first and the last.
    """
    if not (element_count := prod(sizes)):
        return []
    column_count = sizes[get_column_dim(sizes)] if sizes else 1
    required_rows = [position // column_count for position in required_positions]
    required_columns = [position % column_count for position in required_positions]
    return [
        _unravel_position(row * column_count + column, sizes)
        for row in _sample_range(element_count // column_count, MAX_ROWS, required_rows)
        for column in _sample_range(column_count, MAX_COLUMNS, required_columns)
    ]


def _sample_range(size: int, max_count: int, required: Sequence[int]) -> Sequence[int]:
    if size <= max_count:
        return range(size)
    return sorted({0, 1, size - 1, *required, *(max(index - 1, 0) for index in required[:1])})


def _unravel_position(position: int, sizes: Sequence[int]) -> Index:
    index = []
    for size in reversed(sizes):
        position, coordinate = divmod(position, size)
        index.append(coordinate)
    return tuple(reversed(index))
