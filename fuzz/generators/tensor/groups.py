"""Groups of tensors that are equal except for one, which differs in one property.

A `PairGenerator` derives two tensors from a given one, and `generate_group` expands such a pair.
"""

from collections.abc import Callable, Sequence
from math import prod

from msgspec.structs import replace

from opconform.fuzz.generators.tensor import layouts
from opconform.fuzz.generators.tensor.layouts import (
    INT32_MAX,
    generate_index,
    replace_item,
    swap_random_items,
)
from opconform.fuzz.generators.weights import expand_weights
from opconform.fuzz.source import Source
from opconform.reference_impl import Tensor
from opconform.reference_impl.tensor.layout import Ints, get_default_order

_KERNEL_DTYPES = (*layouts.ALL_DTYPES[:8], "bool", "bfloat16")
PairGenerator = Callable[[Source, Tensor], tuple[Tensor, Tensor]]
"""Derives the common tensor of a group and the outlier from one tensor."""


_SMALL_DELTAS = (1, -1)
# The small deltas have weight 2. The others are lost when a value is truncated to 8 or 16 bits.
_ALL_DELTAS = (*_SMALL_DELTAS, *_SMALL_DELTAS, 256, 65536)


def generate_nearby_value(source: Source, value: int, huge: bool = True) -> int:
    """Generate a size or stride that differs from `value`: by 1, or with `huge` by up to 65536."""
    delta = source.choice(_ALL_DELTAS if huge else _SMALL_DELTAS)
    return value + delta if 0 <= value + delta <= INT32_MAX else abs(value - delta)


def insert_random_dim(source: Source, sizes: Ints, size: int) -> Ints:
    """Insert `size` into `sizes` at a random dim."""
    dim = generate_index(source, len(sizes) + 1)
    return (*sizes[:dim], size, *sizes[dim:])


def _replace_sizes(tensor: Tensor, sizes: Ints) -> Tensor:
    """Return `tensor` with `sizes`, and with a dense layout if that changes the rank."""
    if len(sizes) == len(tensor.sizes):
        return replace(tensor, sizes=sizes)
    dense = layouts.build_dense_tensor(sizes)
    return replace(tensor, sizes=sizes, strides=dense.strides, dim_order=dense.dim_order)


def vary_dtype(source: Source, tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Change the dtype. Kernel dtypes are favored, so that each pair occurs at each group index."""
    dtypes = layouts.ALL_DTYPES
    if source.chance(0.6):
        dtypes = _KERNEL_DTYPES
        tensor = replace(tensor, dtype=source.choice(dtypes))
    index = dtypes.index(tensor.dtype) + source.integer(1, len(dtypes) - 1)
    return tensor, replace(tensor, dtype=dtypes[index % len(dtypes)])


def vary_rank(source: Source, tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Insert a dim of size 1 and stride 1, which preserves the element count."""
    new_dim = generate_index(source, len(tensor.sizes) + 1)
    sizes = (*tensor.sizes[:new_dim], 1, *tensor.sizes[new_dim:])
    strides = (*tensor.strides[:new_dim], 1, *tensor.strides[new_dim:])
    order = [dim + 1 if dim >= new_dim else dim for dim in tensor.dim_order]
    order.insert(new_dim, new_dim)
    return tensor, replace(tensor, sizes=sizes, strides=strides, dim_order=tuple(order))


def vary_size(source: Source, tensor: Tensor) -> tuple[Tensor, Tensor]:
    sizes = tensor.sizes
    if not sizes:
        return vary_rank(source, tensor)
    dim = generate_index(source, len(sizes))
    size = generate_nearby_value(source, sizes[dim], huge=0 in sizes or sizes[dim] >= 65536)
    return tensor, _replace_sizes(tensor, replace_item(sizes, dim, size))


def vary_size_of_empty(source: Source, tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Change one size of an empty tensor, which a comparison of element counts cannot detect."""
    rank = len(tensor.sizes)
    if rank < 2:
        return vary_size(source, tensor)
    dim = generate_index(source, rank)
    empty_dim = (dim + source.integer(1, rank - 1)) % rank
    sizes = replace_item(tensor.sizes, empty_dim, 0)
    outlier_sizes = replace_item(sizes, dim, generate_nearby_value(source, sizes[dim]))
    return _replace_sizes(tensor, sizes), _replace_sizes(tensor, outlier_sizes)


def swap_sizes(source: Source, tensor: Tensor) -> tuple[Tensor, Tensor]:
    if len(tensor.sizes) < 2:
        return vary_size(source, tensor)
    return tensor, _replace_sizes(tensor, swap_random_items(source, tensor.sizes))


def vary_single_element_rank(source: Source, tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Pair a single-element tensor with one of a random rank that has 0, 1 or 2 elements."""
    outlier_sizes = (1,) * source.choice((0, 1, 2, 3, layouts.RANK_LIMIT))
    if source.chance(0.3):
        outlier_sizes = insert_random_dim(source, outlier_sizes, source.choice((2, 0)))
    return _replace_sizes(tensor, (1,) * len(tensor.sizes)), _replace_sizes(tensor, outlier_sizes)


def vary_stride(source: Source, tensor: Tensor) -> tuple[Tensor, Tensor]:
    strides = tensor.strides
    if not strides:
        return vary_rank(source, tensor)
    dim = generate_index(source, len(strides))
    stride = generate_nearby_value(source, strides[dim], huge=max(tensor.sizes) < 256)
    return tensor, replace(tensor, strides=replace_item(strides, dim, stride))


def vary_dim_order(source: Source, tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Switch between the default and channels-last orders, or swap two entries of the order."""
    order = tensor.dim_order
    rank = len(order)
    if rank < 2:
        return vary_rank(source, tensor)
    default_order = get_default_order(rank)
    new_order = layouts.get_channels_last_order(rank) if order == default_order else default_order
    if new_order == order or source.chance(0.3):
        new_order = swap_random_items(source, order)
    return tensor, replace(tensor, dim_order=new_order)


def vary_channels_last_rank(source: Source, tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Pair channels-last tensors of ranks 4 and 5."""
    sizes_4d = layouts.generate_small_sizes(source, 4)
    sizes_5d = layouts.generate_small_sizes(source, 5)
    return (
        layouts.build_dense_tensor(sizes_4d, tensor.dtype, layouts.get_channels_last_order(4)),
        layouts.build_dense_tensor(sizes_5d, tensor.dtype, layouts.get_channels_last_order(5)),
    )


def drop_dims(source: Source, tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Keep only leading or trailing dims, which a check that broadcasts would accept."""
    rank = source.choice((0, 1, source.integer(0, len(tensor.sizes))))
    dims = slice(rank) if source.chance(0.5) or rank == 0 else slice(-rank, None)
    sizes = tensor.sizes[dims]
    if prod(sizes) > layouts.MAX_ELEMENTS:  # possible if a dim of size 0 was dropped
        return tensor, tensor
    order = get_default_order(len(sizes))
    return tensor, replace(tensor, sizes=sizes, strides=tensor.strides[dims], dim_order=order)


def vary_shape_and_layout(source: Source, tensor: Tensor) -> tuple[Tensor, Tensor]:
    return tensor, layouts.generate_tensor_with_sizes(
        source, layouts.generate_shape(source), tensor.dtype
    )


def vary_storage_state(source: Source, tensor: Tensor) -> tuple[Tensor, Tensor]:
    layout = tensor.sizes, tensor.strides, tensor.dim_order
    return tensor, layouts.generate_tensor_with_layout(source, tensor.dtype, *layout)


def vary_offset(_: Source, tensor: Tensor) -> tuple[Tensor, Tensor]:
    return tensor, replace(tensor, offset=tensor.offset + 1)


def vary_rank_and_dtype(source: Source, tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Change the dtype of a pair whose different shapes may compare as equal."""
    common, outlier = vary_single_element_rank(source, tensor)
    _, outlier = vary_dtype(source, outlier)
    return common, outlier


def duplicate_tensor(_: Source, tensor: Tensor) -> tuple[Tensor, Tensor]:
    return tensor, tensor


SINGLE_PROPERTY_VARIATIONS = (
    vary_dtype,
    vary_size,
    vary_stride,
    vary_dim_order,
    vary_rank,
    vary_offset,
)
SHAPE_VARIATIONS = (vary_size, vary_size_of_empty, swap_sizes, vary_rank, vary_single_element_rank)


def generate_group(
    source: Source, tensor: Tensor, count: int, variations: Sequence[PairGenerator]
) -> tuple[Tensor, ...]:
    """Generate `count` tensors from `tensor`, with one outlier that one of `variations` produces.

    Either tensor of the pair may be the outlier, and it may be at any index.
    """
    common, outlier = source.choice(variations)(source, tensor)
    # One draw selects both the roles in the pair and the outlier's distance from the end.
    distance_from_end = source.integer(0, 2 * count - 1)
    if distance_from_end >= count:
        common, outlier = outlier, common
        distance_from_end -= count
    group = [common] * count
    group[-1 - distance_from_end] = outlier
    return tuple(group)


_MAX_RELEVANT_WEIGHT = 15


def weight_variations(*relevant_variations: PairGenerator) -> tuple[PairGenerator, ...]:
    """Return a weighted table of variations for one check.

    It favors `relevant_variations`, which the check must detect, and includes others that the
    check may have to ignore.
    """
    weight = _MAX_RELEVANT_WEIGHT // len(relevant_variations)
    return (
        duplicate_tensor,
        *relevant_variations * weight,
        *SINGLE_PROPERTY_VARIATIONS,
        *expand_weights((vary_storage_state, 1), (drop_dims, 2), (vary_shape_and_layout, 1)),
    )
