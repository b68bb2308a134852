"""View operations, which return another layout over the same storage."""

from math import prod

from msgspec.structs import replace

from ..errors import TensorError
from .layout import Ints, compute_dense_strides, get_default_order
from .model import Tensor


def permute(tensor: Tensor, *dims: int) -> Tensor:
    order = [_normalize_index("dim", dim, tensor.rank) for dim in dims]
    if sorted(order) != list(range(tensor.rank)):
        raise TensorError(f"{list(dims)} does not name each of {tensor.rank} dims once")
    sizes, strides = tensor.sizes, tensor.strides
    return _make_view(tensor, [sizes[dim] for dim in order], [strides[dim] for dim in order])


def select(tensor: Tensor, dim: int, index: int) -> Tensor:
    dim = _normalize_index("dim", dim, tensor.rank)
    sizes, strides = list(tensor.sizes), list(tensor.strides)
    offset_delta = _normalize_index("index", index, sizes.pop(dim)) * strides.pop(dim)
    return _make_view(tensor, sizes, strides, offset_delta)


def slice_dim(tensor: Tensor, dim: int, start: int, stop: int, step: int = 1) -> Tensor:
    """Slice `dim` as `[start:stop:step]`. As in Python, `start` and `stop` are clamped."""
    dim = _normalize_index("dim", dim, tensor.rank)
    if step < 1:
        raise TensorError(f"the step is {step}, and must be positive")
    sizes, strides = list(tensor.sizes), list(tensor.strides)
    indices = range(sizes[dim])[start:stop:step]
    offset_delta = indices.start * strides[dim]
    sizes[dim], strides[dim] = len(indices), strides[dim] * step
    return _make_view(tensor, sizes, strides, offset_delta)


def expand(tensor: Tensor, *sizes: int) -> Tensor:
    """Broadcast `tensor` to `sizes`. New leading dims and dims of size 1 get a stride of 0."""
    new_dim_count = len(sizes) - tensor.rank
    if new_dim_count < 0 or any(
        old_size not in (1, size)
        for old_size, size in zip(tensor.sizes, sizes[new_dim_count:], strict=True)
    ):
        raise TensorError(f"{list(tensor.sizes)} does not broadcast to {list(sizes)}")
    strides = [
        0 if old_size == 1 else stride
        for old_size, stride in zip(tensor.sizes, tensor.strides, strict=True)
    ]
    return _make_view(tensor, list(sizes), [0] * new_dim_count + strides)


def reshape(tensor: Tensor, *sizes: int) -> Tensor:
    """View `tensor` as `sizes`, in row-major order. Raise `TensorError` if that needs a copy."""
    if prod(sizes) != prod(tensor.sizes):
        raise TensorError(f"{list(tensor.sizes)} and {list(sizes)} differ in element count")
    if 0 in sizes:
        return _make_view(
            tensor, list(sizes), list(compute_dense_strides(sizes, get_default_order(len(sizes))))
        )
    coalesced = _coalesce_dims(tensor.sizes, tensor.strides)
    strides = []
    remaining_size = 1
    stride = 1
    for size in reversed(sizes):
        if remaining_size == 1 and size > 1:
            remaining_size, stride = coalesced.pop()
        if remaining_size % size:
            raise TensorError(f"{tensor} cannot be viewed as {list(sizes)} without a copy")
        strides.append(stride)
        remaining_size //= size
        stride *= size
    return _make_view(tensor, list(sizes), strides[::-1])


def _coalesce_dims(sizes: Ints, strides: Ints) -> list[tuple[int, int]]:
    """Return (size, stride) pairs, with size-1 dims dropped and contiguous neighbours merged."""
    coalesced: list[tuple[int, int]] = []
    for size, stride in zip(sizes, strides, strict=True):
        if size > 1:
            can_merge = coalesced and coalesced[-1][1] == size * stride
            coalesced.append((coalesced.pop()[0] * size if can_merge else size, stride))
    return coalesced


def _normalize_index(name: str, value: int, count: int) -> int:
    if not -count <= value < count:
        raise TensorError(f"{name} {value} is outside [-{count}, {count})")
    return value % count


def _make_view(base: Tensor, sizes: list[int], strides: list[int], offset_delta: int = 0) -> Tensor:
    order = sorted(range(len(sizes)), key=strides.__getitem__, reverse=True)
    return replace(
        base,
        sizes=tuple(sizes),
        strides=tuple(strides),
        dim_order=tuple(order),
        offset=base.offset + offset_delta,
    )
