"""Arguments for tensor checks, mostly at the boundary between a true and a false result."""

from collections.abc import Sequence
from typing import get_args

from msgspec.structs import replace

from opconform.fuzz.generators.tensor import groups, layouts
from opconform.fuzz.generators.tensor.calls import ArgumentGenerator, Arguments
from opconform.fuzz.generators.tensor.layouts import (
    generate_dtype,
    generate_index,
    generate_tensor,
    replace_item,
)
from opconform.fuzz.generators.weights import expand_weights
from opconform.fuzz.source import Source
from opconform.reference_impl import Tensor, TensorDialect
from opconform.reference_impl.tensor.checks import OrderKind, Relation
from opconform.reference_impl.tensor.dialect import get_dtype_classes
from opconform.reference_impl.tensor.layout import get_default_order

_DTYPE_CLASSES = tuple(get_dtype_classes(TensorDialect()))
_RELATIONS = get_args(Relation)
_ORDER_KINDS = get_args(OrderKind)
_INT64_MAX = 2**63 - 1
# Each of these offsets is lost when a sum is truncated to a narrower integer type.
_WRAPAROUND_OFFSETS = (2**32, -(2**32), 256, -256, 65536, -65536)
_EXTREME_INTEGERS = (_INT64_MAX, -(2**63), 2**31, -(2**31) - 1)
# Extra weight for the ranks that have a channels-last order, and for their neighbors.
_DIM_ORDER_RANKS = layouts.RANKS + expand_weights((4, 4), (5, 4), (3, 1), (6, 1))
_NONZERO_RANKS = tuple(rank for rank in layouts.RANKS if rank > 0)
KERNEL_ERRORS = ("InvalidArgument", "NotSupported")


def generate_near_range(source: Source, low: int, high: int) -> int:
    """Generate an int64 from `low` to `high`, or one that a faulty range check would accept.

    Of the 16 choices, 4 select a uniform value in the range, 10 a boundary value, 1 a value that
    wraps around to a boundary, and 1 an extreme value.
    """
    choice = source.integer(0, 15)
    if choice == 15:
        return source.choice(_EXTREME_INTEGERS)
    if choice == 14:
        boundary = source.choice((high, low, high + 1, low - 1))
        return boundary + source.choice(_WRAPAROUND_OFFSETS)
    if choice >= 4 or high < low:
        # The nearest invalid values have weight 2. For an empty range, the choices below 4 give
        # negative indices, which select the last four values.
        boundaries = (0, -1, high, high + 1, low, low - 1, high + 1, low - 1, high + 2, low - 2)
        return boundaries[choice - 4]
    # Rotate the range, so that the value shrinks towards 0 if the range contains 0.
    return low + (source.integer(0, high - low) - low) % (high - low + 1)


def generate_unsigned_near_range(source: Source, high: int) -> int:
    """Generate a non-negative int64 in or near the range from 0 to `high`."""
    return abs(generate_near_range(source, 0, high)) & _INT64_MAX


def generate_single_tensor(source: Source) -> Arguments:
    return (generate_tensor(source),)


def generate_dtype_query(source: Source) -> Arguments:
    """Generate a tensor and 1 to 3 dtypes, which often include the tensor's dtype."""
    tensor = generate_tensor(source)
    dtypes = [generate_dtype(source) for _ in source.repeat(3, 0.6, min_count=1)]
    if source.chance(0.5):
        dtypes[source.integer(0, len(dtypes) - 1)] = tensor.dtype
    return tensor, *dtypes


def generate_dtype_class_query(source: Source) -> Arguments:
    return generate_tensor(source), source.choice(_DTYPE_CLASSES)


def generate_cast_query(source: Source) -> Arguments:
    return generate_tensor(source), generate_dtype(source)


def generate_rank_query(source: Source) -> Arguments:
    """Generate a tensor, a relation, and a rank to compare with the tensor's."""
    tensor = generate_tensor(source)
    rank = len(tensor.sizes)
    relation = source.choice(_RELATIONS)
    return tensor, relation, abs(generate_near_range(source, rank, rank)) & _INT64_MAX


def generate_number_and_bound(source: Source) -> Arguments:
    bounds = (*layouts.LARGE_SIZES, 2**32, 2**40) if source.chance(0.2) else layouts.RANKS
    bound = source.choice(bounds)
    return generate_near_range(source, -bound, bound - 1), bound


def generate_valid_dim(source: Source) -> Arguments:
    """Generate a valid dim, which may be negative, and the rank."""
    rank = source.choice(layouts.LARGE_SIZES if source.chance(0.2) else layouts.RANKS) or 1
    dim = generate_index(source, rank)
    if source.chance(0.5):
        dim -= rank
    return dim, rank


def generate_dim_query(source: Source) -> Arguments:
    tensor = generate_tensor(source)
    return tensor, generate_near_range(source, -len(tensor.sizes), len(tensor.sizes) - 1)


def generate_non_empty_dim_query(source: Source, ranks: Sequence[int] = layouts.RANKS) -> Arguments:
    """Generate a tensor of one of `ranks`, and a dim that may be invalid or have size 0."""
    sizes = layouts.generate_shape(source, ranks)
    rank = len(sizes)
    dim = generate_near_range(source, -rank, rank - 1)
    if -rank <= dim < rank and source.chance(0.3):
        sizes = replace_item(sizes, dim % rank, 0)
    return layouts.generate_tensor_with_sizes(source, sizes, generate_dtype(source)), dim


def generate_non_scalar_dim_query(source: Source) -> Arguments:
    return generate_non_empty_dim_query(source, _NONZERO_RANKS)


def generate_index_query(source: Source) -> Arguments:
    """Generate a tensor, a dim and an index into that dim, either of which may be invalid."""
    tensor = generate_tensor(source)
    rank = len(tensor.sizes)
    if rank == 0 or source.chance(0.1):
        return tensor, generate_near_range(source, -rank, rank - 1), source.choice((0, -1, 1))
    dim = generate_index(source, rank)
    index = generate_near_range(source, -tensor.sizes[dim], tensor.sizes[dim] - 1)
    if source.chance(0.5):
        dim -= rank
    return tensor, dim, index


def generate_sizes_query(source: Source) -> Arguments:
    """Generate a tensor, and expected sizes that equal or nearly equal its sizes."""
    tensor, other_tensor = groups.generate_group(
        source, generate_tensor(source), 2, _SHAPE_VARIATIONS
    )
    return tensor, other_tensor.sizes


def generate_dim_pair(source: Source) -> Arguments:
    """Generate two tensors, each followed by a dim. The sizes at those dims are often equal."""
    tensor = generate_tensor(source)
    other_sizes = layouts.generate_shape(source)
    if not tensor.sizes or not other_sizes or source.chance(0.3):
        dim = generate_unsigned_near_range(source, len(tensor.sizes) - 1)
        other_dim = generate_unsigned_near_range(source, len(other_sizes) - 1)
    else:
        dim = generate_index(source, len(tensor.sizes))
        other_dim = generate_index(source, len(other_sizes))
        size = tensor.sizes[dim]
        if source.chance(0.4):
            size = groups.generate_nearby_value(source, size)
        if size >= 256:  # keep the element count bounded
            other_sizes = (1,) * len(other_sizes)
        other_sizes = replace_item(other_sizes, other_dim, size)
    return tensor, dim, layouts.build_dense_tensor(other_sizes, generate_dtype(source)), other_dim


_GROUP_SIZES = expand_weights((2, 1), (3, 2))


def _build_group_generator(
    variations: Sequence[groups.PairGenerator], group_sizes: Sequence[int] = _GROUP_SIZES
) -> ArgumentGenerator:
    """Return a generator of groups of one of `group_sizes` that differ by one of `variations`."""

    def generate_arguments(source: Source) -> Arguments:
        tensor = generate_tensor(source)
        group = groups.generate_group(source, tensor, source.choice(group_sizes), variations)
        if len(group) == 3 and source.chance(0.1):
            # A second variation can make all three tensors differ.
            return group[0], *groups.generate_group(source, group[1], 2, variations)
        return group

    return generate_arguments


_SHAPE_VARIATIONS = groups.weight_variations(*groups.SHAPE_VARIATIONS)
_DIM_ORDER_VARIATIONS = (
    *groups.weight_variations(groups.vary_dim_order),
    groups.vary_channels_last_rank,
)
_VARIATIONS_BY_METHOD = {
    "same_shape": _SHAPE_VARIATIONS,
    "same_dtype": groups.weight_variations(groups.vary_dtype),
    "same_shape_and_dtype": (
        *_SHAPE_VARIATIONS,
        *expand_weights((groups.vary_dtype, 12), (groups.vary_rank_and_dtype, 1)),
    ),
    "same_strides": groups.weight_variations(
        *expand_weights((groups.vary_stride, 2), (groups.vary_rank, 1))
    ),
    "same_dim_order": _DIM_ORDER_VARIATIONS,
}
COMPARISONS = {
    method: _build_group_generator(variations)
    for method, variations in _VARIATIONS_BY_METHOD.items()
}
"""For each comparison method, a generator of two or three tensors."""
TRIPLES = {
    method: _build_group_generator(variations, group_sizes=(3,))
    for method, variations in _VARIATIONS_BY_METHOD.items()
}
"""For each comparison method, a generator of three tensors."""
generate_rank_pair = _build_group_generator(
    groups.weight_variations(groups.vary_rank, groups.vary_single_element_rank), group_sizes=(2,)
)


# 3 and 4 have weight 2.
_DIM_ORDER_GROUP_SIZES = (2, 3, 4, 3, 4, 5)


def generate_dim_order_group(source: Source) -> Arguments:
    count = source.choice(_DIM_ORDER_GROUP_SIZES)
    tensor = generate_tensor(source, _DIM_ORDER_RANKS)
    return groups.generate_group(source, tensor, count, _DIM_ORDER_VARIATIONS)


def generate_nearly_contiguous(source: Source) -> Arguments:
    """Generate a tensor, favoring the default dim order: others are rarely nearly contiguous."""
    sizes = layouts.generate_shape(source)
    if source.chance(0.3):
        return (layouts.generate_tensor_with_sizes(source, sizes, generate_dtype(source)),)
    order = get_default_order(len(sizes))
    strides = layouts.generate_strides(source, sizes, order)
    return (
        layouts.generate_tensor_with_layout(source, generate_dtype(source), sizes, strides, order),
    )


def generate_arbitrary_dim_order(source: Source) -> tuple[Tensor]:
    """Generate a tensor whose dim order may have one duplicate or out-of-range entry."""
    tensor = generate_tensor(source, _DIM_ORDER_RANKS)
    order = tensor.dim_order
    rank = len(order)
    if rank > 0 and source.chance(0.25):
        index = generate_index(source, rank)
        entry = source.choice((rank, order[index - 1], rank + 1, order[index] + 16, 255))
        tensor = replace(tensor, dim_order=replace_item(order, index, entry))
    return (tensor,)


def generate_dim_order_query(source: Source) -> Arguments:
    return *generate_arbitrary_dim_order(source), source.choice(_ORDER_KINDS)


_BUFFER_LENGTH_DELTAS = expand_weights((0, 2), (1, 1), (-1, 1))


def generate_dim_order_buffer(source: Source) -> Arguments:
    """Generate a tensor, and the length of a buffer to receive its dim order."""
    (tensor,) = generate_arbitrary_dim_order(source)
    return tensor, abs(len(tensor.sizes) + source.choice(_BUFFER_LENGTH_DELTAS))


def generate_kernel_guard(source: Source) -> Arguments:
    """Generate the arguments of `guard_kernel`, whose dtype check and dim check may each fail."""
    variations = (groups.duplicate_tensor, groups.vary_dtype)
    tensor, other_tensor = groups.generate_group(source, generate_tensor(source), 2, variations)
    dim = generate_near_range(source, -len(tensor.sizes), len(tensor.sizes) - 1)
    return tensor, other_tensor, dim, source.choice(KERNEL_ERRORS), source.chance(0.5)
