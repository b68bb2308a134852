"""Generators for one tensor: sizes, dim order, strides and dtype. The simplest is float32[2]."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache
from itertools import product
from math import factorial, prod

from opconform.fuzz.generators.weights import expand_weights
from opconform.fuzz.source import Source
from opconform.reference_impl import DTYPES, Tensor
from opconform.reference_impl.tensor.layout import (
    Ints,
    compute_dense_strides,
    get_default_order,
)
from opconform.reference_impl.tensor.model import Dynamism

RANK_LIMIT = 16
INT32_MAX = 2**31 - 1
# Every rank from 0 to one past the limit, simplest first, then extra weight for the common ranks.
RANKS = (
    *(1, 2, 3, 4, 5, 0),
    *range(6, RANK_LIMIT + 2),
    *expand_weights((0, 3), (1, 3), (2, 4), (3, 4), (4, 4), (5, 1), (RANK_LIMIT, 5)),
)
RANKS_TO_LIMIT = tuple(rank for rank in RANKS if rank <= RANK_LIMIT)
ALL_DTYPES = ("float32", *(name for name in DTYPES if name != "float32"))
# Sizes that overflow each narrower integer type, alone or when multiplied.
LARGE_SIZES = (256, 65536, 128, 257, 32768, 46341, 65537, 2**24 + 1, 2**30, INT32_MAX)
# Keeps the byte extent of every layout, including gaps, within 63 bits.
MAX_ELEMENTS = 2**54
# The sizes 1, 2 and 3 have weight 2.
_SMALL_SIZES = (2, 3, 1, 4, 5, 1, 2, 3, 7)
# Static has weight 2.
DYNAMISMS: tuple[Dynamism, ...] = ("static", "bound", "unbound", "static")
# The offset 0, and having data, each have weight 3.
_OFFSETS = (0, 1, 5, 0, 0)
_HAS_DATA_OPTIONS = (True, False, True, True)
_STORAGE_STATES = tuple(product(_OFFSETS, DYNAMISMS, _HAS_DATA_OPTIONS))
_get_dense_strides = lru_cache(maxsize=4096)(compute_dense_strides)


def generate_index(source: Source, count: int) -> int:
    """Generate an index below `count`, favoring the first and last, to expose off-by-one errors."""
    index = source.integer(0, count + count // 2)
    if index < count:
        return index
    return 0 if index < count + count // 4 else count - 1


def split_digits(number: int, bases: Iterable[int]) -> Ints:
    """Return the mixed-radix digits of `number` in `bases`, least significant first.

    Deriving several values from one draw is faster than drawing each, and keeps later choices
    aligned when the shrinker lowers a rank.
    """
    digits = []
    for base in bases:
        digits.append(number % base)
        number //= base
    return tuple(digits)


def generate_permutation(source: Source, rank: int) -> Ints:
    """Generate a permutation of `range(rank)` from one draw, by decoding its Lehmer code."""
    lehmer_code = split_digits(source.integer(0, factorial(rank) - 1), range(rank, 0, -1))
    remaining_dims = list(range(rank))
    return tuple(map(remaining_dims.pop, lehmer_code))


def replace_item(items: Ints, index: int, value: int) -> Ints:
    new_items = [*items]
    new_items[index] = value
    return tuple(new_items)


def swap_random_items(source: Source, items: Ints) -> Ints:
    """Swap two of `items`, which must have a length of at least 2."""
    first = generate_index(source, len(items))
    second = (first + 1 + generate_index(source, len(items) - 1)) % len(items)
    new_items = [*items]
    new_items[first], new_items[second] = items[second], items[first]
    return tuple(new_items)


@cache
def _list_shapes(sizes: Ints, rank: int) -> tuple[Ints, ...]:
    """Return every shape of `rank` that `sizes` can form. The first dim varies fastest."""
    return tuple([shape[::-1] for shape in product(sizes, repeat=rank)])


@cache
def _get_size_tables(rank: int) -> tuple[tuple[Ints, ...], tuple[Ints, ...]]:
    """Return the options for each half of a small shape. One table for both would be too long."""
    sizes = _SMALL_SIZES if rank <= 6 else (2, 1)
    return _list_shapes(sizes, rank // 2), _list_shapes(sizes, rank - rank // 2)


def generate_small_sizes(source: Source, rank: int) -> Ints:
    """Generate `rank` sizes whose product is from 1 to 2**17."""
    leading_options, trailing_options = _get_size_tables(rank)
    leading_count = len(leading_options)
    number = source.integer(0, leading_count * len(trailing_options) - 1)
    return leading_options[number % leading_count] + trailing_options[number // leading_count]


def _set_sizes_to_one(_: Source, sizes: Ints) -> Ints:
    return (1,) * len(sizes)


def zero_random_size(source: Source, sizes: Ints) -> Ints:
    return replace_item(sizes, generate_index(source, len(sizes)), 0)


def enlarge_random_sizes(source: Source, sizes: Ints) -> Ints:
    """Replace up to three of `sizes` with large sizes, without exceeding `MAX_ELEMENTS`."""
    for _ in source.repeat(3, 0.4, min_count=1):
        dim = generate_index(source, len(sizes))
        max_size = MAX_ELEMENTS // prod(replace_item(sizes, dim, 1))
        sizes = replace_item(sizes, dim, min(source.choice(LARGE_SIZES), max_size))
    return sizes


def _enlarge_and_zero_sizes(source: Source, sizes: Ints) -> Ints:
    return zero_random_size(source, enlarge_random_sizes(source, sizes))


# None leaves the sizes unchanged.
_SMALL_SHAPE_CHANGES: tuple[Callable[[Source, Ints], Ints] | None, ...] = expand_weights(
    (None, 12), (zero_random_size, 3), (_set_sizes_to_one, 1)
)
_SHAPE_CHANGES = _SMALL_SHAPE_CHANGES + expand_weights(
    (enlarge_random_sizes, 3), (_enlarge_and_zero_sizes, 1)
)


def generate_shape(source: Source, ranks: Sequence[int] = RANKS, huge: bool = True) -> Ints:
    """Generate sizes of one of `ranks`. With `huge`, they may be too large to allocate."""
    sizes = generate_small_sizes(source, source.choice(ranks))
    change_sizes = source.choice(_SHAPE_CHANGES if huge else _SMALL_SHAPE_CHANGES)
    return change_sizes(source, sizes) if change_sizes and sizes else sizes


@cache
def get_channels_last_order(rank: int) -> Ints:
    """Return the dim order with dim 1 innermost, for any `rank` of at least 2."""
    return (0, *range(2, rank), 1)


_DIM_ORDER_KINDS = expand_weights(
    ("default", 5),
    ("swapped default", 1),
    ("permuted", 1),
    ("swapped channels last", 1),
    ("channels last", 2),
)


def generate_dim_order(source: Source, rank: int) -> Ints:
    kind = source.choice(_DIM_ORDER_KINDS)
    if kind == "default" or rank < 2:
        return get_default_order(rank)
    if kind == "swapped default":
        return swap_random_items(source, get_default_order(rank))
    if kind == "permuted":
        return generate_permutation(source, rank)
    if kind == "swapped channels last":
        return swap_random_items(source, get_channels_last_order(rank))
    return get_channels_last_order(rank)


def _generate_sliced_strides(source: Source, sizes: Ints, order: Ints) -> Ints:
    """Generate the strides of a slice of a larger tensor, which leaves gaps along one dim."""
    dim = generate_index(source, len(sizes))
    step = source.choice((1, 2, 3))
    base_size = sizes[dim] + 1 if step == 1 else sizes[dim] * step
    base_strides = _get_dense_strides(replace_item(sizes, dim, base_size), order)
    return replace_item(base_strides, dim, base_strides[dim] * step)


def _generate_broadcast_strides(source: Source, sizes: Ints, order: Ints) -> Ints:
    dim = generate_index(source, len(sizes))
    return replace_item(_get_dense_strides(replace_item(sizes, dim, 1), order), dim, 0)


def _generate_perturbed_strides(source: Source, sizes: Ints, order: Ints) -> Ints:
    """Generate dense strides with one that is too large, or so small that elements overlap."""
    strides = _get_dense_strides(sizes, order)
    dim = generate_index(source, len(sizes))
    return replace_item(strides, dim, source.choice((strides[dim] + 1, strides[dim] - 1, 1)))


def _generate_unit_dim_strides(source: Source, sizes: Ints, order: Ints) -> Ints:
    """Generate dense strides, except for an arbitrary stride at each dim of size 1."""
    arbitrary_stride = source.choice((7, 0, 1, 2, 65536))
    sizes_and_strides = zip(sizes, _get_dense_strides(sizes, order), strict=True)
    return tuple([arbitrary_stride if size == 1 else stride for size, stride in sizes_and_strides])


def _generate_product_strides(_: Source, sizes: Ints, order: Ints) -> Ints:
    """Return dense strides that treat an empty dim as a factor of 0 instead of 1."""
    return _get_dense_strides(sizes, order, empty_dim_size=0)


# None selects dense strides.
_STRIDE_GENERATORS: tuple[Callable[[Source, Ints, Ints], Ints] | None, ...] = expand_weights(
    (None, 6),
    (_generate_sliced_strides, 2),
    (_generate_broadcast_strides, 1),
    (_generate_perturbed_strides, 2),
    (_generate_unit_dim_strides, 1),
)
_EMPTY_STRIDE_GENERATORS = _STRIDE_GENERATORS + expand_weights((_generate_product_strides, 4))


def truncate_strides(strides: Ints) -> Ints:
    """Truncate `strides` to the non-negative range of an int32, in which a runtime stores them."""
    return tuple([stride & INT32_MAX for stride in strides])


def generate_strides(source: Source, sizes: Ints, order: Ints) -> Ints:
    """Generate dense or non-dense strides for `sizes` in the dim order `order`."""
    if not sizes:
        return ()
    generator = source.choice(_EMPTY_STRIDE_GENERATORS if 0 in sizes else _STRIDE_GENERATORS)
    strides = generator(source, sizes, order) if generator else _get_dense_strides(sizes, order)
    if max(strides) > INT32_MAX and source.chance(0.8):
        return truncate_strides(strides)
    return strides


def generate_dtype(source: Source) -> str:
    return source.choice(ALL_DTYPES)


def generate_tensor_with_layout(
    source: Source, dtype: str, sizes: Ints, strides: Ints, order: Ints
) -> Tensor:
    """Generate a tensor with this layout and a random offset, dynamism and `has_data` flag.

    Most checks must ignore those three properties.
    """
    offset, dynamism, has_data = source.choice(_STORAGE_STATES)
    return Tensor("CPU", True, dtype, sizes, strides, order, offset, dynamism, None, has_data)


def generate_tensor_with_sizes(source: Source, sizes: Ints, dtype: str) -> Tensor:
    order = generate_dim_order(source, len(sizes))
    strides = generate_strides(source, sizes, order)
    return generate_tensor_with_layout(source, dtype, sizes, strides, order)


def generate_tensor(source: Source, ranks: Sequence[int] = RANKS, huge: bool = True) -> Tensor:
    """Generate a CPU tensor of one of `ranks`. With `huge`, it may be too large to allocate."""
    return generate_tensor_with_sizes(
        source, generate_shape(source, ranks, huge), source.choice(ALL_DTYPES)
    )


def build_dense_tensor(sizes: Ints, dtype: str = "float32", order: Ints | None = None) -> Tensor:
    """Return a tensor with dense strides truncated to int32, for checks that ignore strides."""
    order = order or get_default_order(len(sizes))
    strides = _get_dense_strides(sizes, order)
    if strides and strides[order[0]] > INT32_MAX:
        strides = truncate_strides(strides)
    return Tensor("CPU", True, dtype, sizes, strides, order)
