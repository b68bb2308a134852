"""Arguments for the methods that compute with dims, coordinates and views."""

from math import prod

from opconform.fuzz.generators.tensor import groups, layouts
from opconform.fuzz.generators.tensor.calls import Arguments
from opconform.fuzz.generators.tensor.check_arguments import (
    generate_near_range,
    generate_unsigned_near_range,
)
from opconform.fuzz.generators.tensor.layouts import (
    RANKS_TO_LIMIT,
    generate_index,
    generate_tensor,
    replace_item,
)
from opconform.fuzz.generators.weights import expand_weights
from opconform.fuzz.source import Source
from opconform.reference_impl import Tensor
from opconform.reference_impl.tensor.layout import (
    CHANNELS_LAST,
    Ints,
    compute_dense_strides,
    get_default_order,
)

_LARGE_STRIDES = (2**30, 65536, layouts.INT32_MAX, 2**29, 3)


def _generate_non_empty_tensor(source: Source) -> Tensor:
    """Generate a non-empty tensor whose rank fits in a coordinate array."""
    sizes = layouts.generate_small_sizes(source, source.choice(RANKS_TO_LIMIT))
    if source.chance(0.2) and sizes:
        sizes = layouts.enlarge_random_sizes(source, sizes)
    return layouts.generate_tensor_with_sizes(source, sizes, layouts.generate_dtype(source))


def _generate_coordinate(source: Source, sizes: Ints) -> Ints:
    if source.chance(0.2):
        return tuple([size - 1 for size in sizes])
    return layouts.split_digits(source.integer(0, prod(sizes) - 1), sizes)


def _generate_overflow_candidate(source: Source) -> Tensor:
    """Generate any tensor, or an empty one whose nonzero sizes multiply to about 2**64."""
    if not source.chance(0.25):
        return generate_tensor(source)
    factors = [
        source.choice((65536, 2**30, 65535, 16, 15)) for _ in source.repeat(6, 0.7, min_count=3)
    ]
    # Leading or trailing dims of size 1 move the overflow to any dim, including the last.
    padding = (1,) * max(source.choice(layouts.RANKS) - len(factors) - 1, 0)
    sizes = (*padding, *factors) if source.chance(0.5) else (*factors, *padding)
    return layouts.build_dense_tensor(groups.insert_random_dim(source, sizes, 0))


def generate_size_query(source: Source) -> Arguments:
    tensor = generate_tensor(source)
    return tensor, generate_near_range(source, 0, len(tensor.sizes) - 1)


def generate_leading_count_query(source: Source) -> Arguments:
    tensor = _generate_overflow_candidate(source)
    return tensor, generate_near_range(source, 0, len(tensor.sizes))


def generate_trailing_count_query(source: Source) -> Arguments:
    tensor = _generate_overflow_candidate(source)
    return tensor, generate_near_range(source, -1, len(tensor.sizes) - 1)


def generate_tensor_and_dim(source: Source) -> tuple[Tensor, int]:
    """Generate a tensor of rank 1 or more, and a valid non-negative dim."""
    sizes = layouts.generate_shape(source) or (2,)
    tensor = layouts.generate_tensor_with_sizes(source, sizes, layouts.generate_dtype(source))
    return tensor, generate_index(source, len(sizes))


def generate_tensor_dim_and_index(source: Source) -> Arguments:
    tensor, dim = generate_tensor_and_dim(source)
    return tensor, dim, generate_near_range(source, -tensor.sizes[dim], tensor.sizes[dim] - 1)


def generate_memo_tensor(source: Source) -> Arguments:
    return (generate_tensor(source, RANKS_TO_LIMIT),)


def generate_coordinate_query(source: Source) -> Arguments:
    tensor = _generate_non_empty_tensor(source)
    return tensor, _generate_coordinate(source, tensor.sizes)


def generate_strided_coordinate_query(source: Source) -> Arguments:
    """Generate a tensor and a coordinate, whose storage offset sometimes overflows 32 bits."""
    if not source.chance(0.2):
        return generate_coordinate_query(source)
    sizes = layouts.generate_small_sizes(source, source.choice(layouts.RANKS))
    strides = tuple([source.choice(_LARGE_STRIDES) for _ in sizes])
    max_bound = source.choice((2, 7))
    bounds = tuple([min(size, max_bound) for size in sizes])
    return Tensor(sizes=sizes, strides=strides), _generate_coordinate(source, bounds)


def generate_dense_strides(source: Source) -> Arguments:
    """Generate a dense tensor whose `dim_order` field is the default, whatever its strides.

    Only the default and channels-last layouts have size-1 dims, since others would be ambiguous.
    """
    rank = source.choice((1, 2, 3, 4, 4, 4, 5, 5, 6))
    order, min_size = get_default_order(rank), 1
    if source.chance(0.6) and rank in CHANNELS_LAST:
        order = CHANNELS_LAST[rank]
    elif source.chance(0.5):
        order, min_size = layouts.generate_permutation(source, rank), 2
    sizes = tuple([source.integer(min_size, 3) for _ in order])
    return (Tensor(sizes=sizes, strides=compute_dense_strides(sizes, order)),)


def generate_flat_index(source: Source) -> Arguments:
    """Generate a tensor and a flat index, which may be out of range."""
    tensor = generate_tensor(source, RANKS_TO_LIMIT)
    element_count = prod(tensor.sizes)
    if element_count and not source.chance(0.4):
        return tensor, source.integer(0, element_count - 1)
    return tensor, generate_unsigned_near_range(source, element_count - 1)


def generate_valid_flat_index(source: Source) -> Arguments:
    tensor = _generate_non_empty_tensor(source)
    return tensor, generate_index(source, prod(tensor.sizes))


def _generate_permute_arguments(source: Source, sizes: Ints) -> Ints:
    """Generate a permutation, in which one dim may be negative, out of range or duplicated."""
    rank = len(sizes)
    order = layouts.generate_permutation(source, rank)
    if sizes and source.chance(0.3):
        index = generate_index(source, rank)
        return replace_item(order, index, source.choice((order[index] - rank, rank, 0)))
    return order


def _generate_select_arguments(source: Source, sizes: Ints) -> Ints:
    """Generate a dim and an index."""
    dim = generate_index(source, len(sizes))
    if source.chance(0.3):
        dim -= len(sizes)
    return dim, generate_near_range(source, -sizes[dim], sizes[dim] - 1)


# 1 has weight 2. 0 is invalid.
_SLICE_STEPS = (1, 2, 3, 1, 0)


def _generate_slice_arguments(source: Source, sizes: Ints) -> Ints:
    """Generate a dim, a start, a stop and a step. They shrink towards the full slice."""
    dim = generate_index(source, len(sizes))
    # The start and the stop each range from -bound to bound.
    bound = sizes[dim] + 1
    start = source.integer(0, 2 * bound)
    if start > bound:
        start = bound - start
    stop = bound - source.integer(0, 2 * bound)
    return dim, start, stop, source.choice(_SLICE_STEPS)


_MAX_EXPANDED_DIMS = 6


def _generate_expand_arguments(source: Source, sizes: Ints) -> Ints:
    """Generate sizes to broadcast `sizes` to, one of which may be incompatible."""
    leading_sizes = [
        source.choice((3, 1, 0)) if size == 1 else size for size in sizes[:_MAX_EXPANDED_DIMS]
    ]
    new_sizes = (*leading_sizes, *sizes[_MAX_EXPANDED_DIMS:])
    if source.chance(0.2):
        dim = generate_index(source, len(new_sizes))
        size = groups.generate_nearby_value(source, new_sizes[dim], huge=False)
        return replace_item(new_sizes, dim, size)
    return (2, *new_sizes) if source.chance(0.3) else new_sizes


_RESHAPE_CHANGES = expand_weights(("merge", 3), ("split", 3), ("swap", 1), ("grow", 1))


def _generate_reshape_arguments(source: Source, sizes: Ints) -> Ints:
    """Merge, split or swap dims of `sizes`, or occasionally change the element count."""
    for _ in source.repeat(3, 0.4, min_count=1):
        dim = generate_index(source, len(sizes))
        change = source.choice(_RESHAPE_CHANGES)
        if change == "merge" and dim + 1 < len(sizes):
            sizes = (*sizes[:dim], sizes[dim] * sizes[dim + 1], *sizes[dim + 2 :])
        elif change in ("merge", "split"):
            factor = next((divisor for divisor in (2, 3) if sizes[dim] % divisor == 0), 1)
            sizes = (*sizes[:dim], factor, sizes[dim] // factor, *sizes[dim + 1 :])
        elif change == "swap" and len(sizes) > 1:
            sizes = layouts.swap_random_items(source, sizes)
        else:
            sizes = replace_item(sizes, dim, sizes[dim] + 1)
    return sizes


_VIEW_OPERATIONS = (
    ("select", _generate_select_arguments),
    ("slice", _generate_slice_arguments),
    ("permute", _generate_permute_arguments),
    ("expand", _generate_expand_arguments),
    *expand_weights((("reshape", _generate_reshape_arguments), 2)),
)


def generate_view_request(source: Source) -> Arguments:
    """Generate a tensor, the name of a view operation, and that operation's arguments."""
    sizes = layouts.generate_shape(source) or (1,)
    operation, generate_arguments = source.choice(_VIEW_OPERATIONS)
    tensor = layouts.generate_tensor_with_sizes(source, sizes, "float32")
    return tensor, operation, generate_arguments(source, sizes)
