"""Arithmetic on dims, coordinates and indices. An out-of-range argument raises `AbortError`.

Most function names are those of the adapter contract.
"""

from math import prod
from operator import mul

from ..errors import AbortError, TensorError
from .layout import CHANNELS_LAST, Ints, compute_dense_strides, get_default_order
from .model import Tensor

COUNT_LIMIT = 2**64
"""The exclusive upper bound of an element count, which must fit in a `size_t`."""


def wrap_dim(dim: int, rank: int) -> int:
    """Return the non-negative equivalent of the valid dim or index `dim`."""
    return dim + rank if dim < 0 else dim


def nonzero_rank(tensor: Tensor) -> int:
    """Return the rank of `tensor`, treating a 0-dim tensor as having one dim."""
    return len(tensor.sizes) or 1


def nonempty_size(tensor: Tensor, dim: int) -> int:
    """Return the size of `dim`, treating a 0-dim `tensor` as having size 1 in any dim."""
    if not tensor.sizes:
        return 1
    _check_range("dim", dim, 0, len(tensor.sizes) - 1)
    return tensor.sizes[dim]


def leading_count(tensor: Tensor, dim: int) -> int:
    """Return the product of the sizes of `tensor` before `dim`."""
    _check_range("dim", dim, 0, len(tensor.sizes))
    return _compute_element_count(tensor.sizes[:dim])


def trailing_count(tensor: Tensor, dim: int) -> int:
    """Return the product of the sizes of `tensor` after `dim`. For -1, that is every size."""
    _check_range("dim", dim, -1, len(tensor.sizes) - 1)
    return _compute_element_count(tensor.sizes[dim + 1 :])


def trailing_counts(tensor: Tensor) -> Ints:
    """Return the trailing count of each dim of `tensor`: the `memo` of `coordinate_to_index`."""
    return compute_dense_strides(
        tensor.sizes, get_default_order(len(tensor.sizes)), empty_dim_size=0
    )


def coordinate_to_index(tensor: Tensor, coordinate: Ints, memo: Ints | None = None) -> int:
    """Return the row-major index of `coordinate` in `tensor`, ignoring its strides.

    `memo` is the precomputed result of `trailing_counts`.
    """
    index: int = sum(map(mul, coordinate, trailing_counts(tensor) if memo is None else memo))
    return index


def compute_buffer_strides(tensor: Tensor) -> Ints:
    """Return the `memo` with which `coordinate_to_index` counts elements in dim order."""
    return compute_dense_strides(tensor.sizes, tensor.dim_order)


def index_to_coordinate(tensor: Tensor, index: int, order: Ints | None = None) -> Ints:
    """Return the coordinate of element `index`, counting in `order` (default: row-major)."""
    _check_range("index", index, 0, prod(tensor.sizes) - 1)
    sizes = tensor.sizes
    coordinate = [0] * len(sizes)
    for dim in reversed(order or range(len(sizes))):
        index, coordinate[dim] = divmod(index, sizes[dim])
    return tuple(coordinate)


def strided_index(tensor: Tensor, coordinate: Ints) -> int:
    """Return the storage distance, in elements, from the start of `tensor` to `coordinate`."""
    distance: int = sum(map(mul, coordinate, tensor.strides))
    return distance


def read_dim_order(tensor: Tensor, capacity: int) -> Ints:
    """Return the dim order of `tensor`. `capacity`, the output length, must equal its rank."""
    if capacity != len(tensor.dim_order):
        raise TensorError(f"the dim order has {len(tensor.dim_order)} entries, not {capacity}")
    return tensor.dim_order


def derive_dim_order(tensor: Tensor) -> Ints:
    """Return the dims of `tensor` by decreasing stride, ignoring its `dim_order`.

    A size-1 dim has the stride of another, so a channels-last layout is recognized before sorting.
    """
    sizes, strides = tensor.sizes, tensor.strides
    default_order = get_default_order(len(sizes))
    for order in (default_order, CHANNELS_LAST.get(len(sizes), default_order)):
        if strides == compute_dense_strides(sizes, order):
            return order
    return tuple(sorted(default_order, key=strides.__getitem__, reverse=True))


def _check_range(name: str, value: int, minimum: int, maximum: int) -> None:
    if not minimum <= value <= maximum:
        raise AbortError(f"{name} {value} is outside [{minimum}, {maximum}]")


def _compute_element_count(sizes: Ints) -> int:
    if (count := prod(sizes)) >= COUNT_LIMIT:
        raise AbortError(f"the product of {list(sizes)} does not fit 64 bits")
    return count
