"""The strides and the storage offset of each named layout."""

from collections.abc import Iterator
from functools import lru_cache

from opconform.fuzz.generators.tensor.layouts import get_channels_last_order, replace_item
from opconform.fuzz.operators.calls import Layout
from opconform.reference_impl.tensor.layout import Ints, compute_dense_strides, get_default_order

# These are odd, so that the data loses its alignment too.
_STORAGE_OFFSET = 3
_PADDING = 3
_EXTRA_UNIT_STRIDE = 7


@lru_cache(maxsize=4096)
def compute_strides_and_offset(sizes: Ints, layout: Layout | None) -> tuple[Ints, int]:
    rank = len(sizes)
    order = get_default_order(rank)
    contiguous_strides = compute_dense_strides(sizes, order)
    if layout is None:
        return contiguous_strides, 0
    if layout.kind == "offset":
        return contiguous_strides, _STORAGE_OFFSET
    if not rank:
        return contiguous_strides, 0
    dim = layout.dim % rank
    if layout.kind == "permuted":
        return compute_dense_strides(sizes, (*order[:dim], *order[:dim:-1], dim)), 0
    if layout.kind == "channels-last":
        if rank not in (4, 5):
            return contiguous_strides, 0
        return compute_dense_strides(sizes, get_channels_last_order(rank)), 0
    if layout.kind == "gaps":
        base_strides = compute_dense_strides(replace_item(sizes, dim, 2 * sizes[dim]), order)
        return replace_item(base_strides, dim, 2 * base_strides[dim]), 0
    if layout.kind == "padded":
        return compute_dense_strides(replace_item(sizes, dim, sizes[dim] + _PADDING), order), 0
    if layout.kind == "broadcast":
        base_strides = compute_dense_strides(replace_item(sizes, dim, 1), order)
        return replace_item(base_strides, dim, 0), 0
    strides = [
        stride + _EXTRA_UNIT_STRIDE if size == 1 else stride
        for size, stride in zip(sizes, contiguous_strides, strict=True)
    ]
    return tuple(strides), 0


@lru_cache(maxsize=4096)
def list_alternative_layouts(sizes: Ints, is_written: bool) -> tuple[Layout, ...]:
    """List the layouts for `sizes` that differ from the contiguous one and from each other.

    If `is_written`, omit broadcasts: PyTorch does not allow a written tensor to overlap itself.
    """
    layouts: dict[tuple[Ints, int], Layout] = {}
    for layout in _iterate_layouts(sizes, is_written):
        layouts.setdefault(compute_strides_and_offset(sizes, layout), layout)
    layouts.pop(compute_strides_and_offset(sizes, None), None)
    return tuple(layouts.values())


def _iterate_layouts(sizes: Ints, is_written: bool) -> Iterator[Layout]:
    yield from (Layout("offset"), Layout("unit-strides"))
    if len(sizes) in (4, 5):
        yield Layout("channels-last")
    for dim, size in enumerate(sizes):
        if size > 1:
            yield from (Layout("permuted", dim), Layout("gaps", dim), Layout("padded", dim))
            if not is_written:
                yield Layout("broadcast", dim)
