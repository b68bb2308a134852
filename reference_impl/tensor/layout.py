"""Arithmetic on sizes, strides and dim orders, in exact Python integers."""

from collections.abc import Sequence
from functools import cache

Ints = tuple[int, ...]


@cache
def get_default_order(rank: int) -> Ints:
    return tuple(range(rank))


CHANNELS_LAST: dict[int, Ints] = {4: (0, 2, 3, 1), 5: (0, 2, 3, 4, 1)}


def compute_dense_strides(
    sizes: Sequence[int], order: Sequence[int], empty_dim_size: int = 1
) -> Ints:
    """Return gap-free strides for `sizes`, where `order` lists the outermost dim first.

    A size of 0 is treated as `empty_dim_size`.
    """
    strides = [0] * len(sizes)
    stride = 1
    for dim in reversed(order):
        strides[dim] = stride
        stride *= sizes[dim] or empty_dim_size
    return tuple(strides)


def compute_extent(sizes: Ints, strides: Ints) -> int:
    """Return the number of storage elements that a tensor of `sizes` and `strides` spans."""
    if 0 in sizes:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
