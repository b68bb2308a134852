"""Arguments for resizing a tensor, and for sharing, copying and setting its data."""

from math import prod

from msgspec.structs import replace

from opconform.fuzz.generators.tensor import groups, layouts
from opconform.fuzz.generators.tensor.calls import Arguments
from opconform.fuzz.generators.tensor.layouts import INT32_MAX, generate_index, replace_item
from opconform.fuzz.generators.weights import expand_weights
from opconform.fuzz.source import Source
from opconform.reference_impl import Tensor, count_bytes
from opconform.reference_impl.tensor.layout import Ints
from opconform.reference_impl.tensor.model import Dynamism

_DYNAMISMS: tuple[Dynamism, ...] = expand_weights(("static", 1), ("bound", 2), ("unbound", 1))
_SIZE_CHANGES = (
    "none", "add dim", "remove dim", "swap", "flatten", "enlarge", "negate",
    *expand_weights(("adjust", 5)),
)  # fmt: skip
_BYTE_COUNT_DELTAS = expand_weights((0, 3), (1, 1), (-1, 1))
# Each of these offsets is lost when a size is truncated to an int32.
_WRAPAROUND_OFFSETS = (2**32, -(2**32), 2**62)


def _generate_new_sizes(source: Source, sizes: Ints) -> Ints:
    """Generate valid or invalid sizes for resizing a tensor that has `sizes`."""
    change = source.choice(_SIZE_CHANGES)
    if change == "none":
        return sizes
    if change == "add dim" or not sizes:
        return groups.insert_random_dim(source, sizes, 1)
    dim = generate_index(source, len(sizes))
    if change == "remove dim":
        return sizes[:dim] + sizes[dim + 1 :]
    if change == "swap" and len(sizes) > 1:
        return layouts.swap_random_items(source, sizes)
    if change == "flatten":
        # Put the tensor's entire capacity, or one element more, into one dim.
        element_count = prod(sizes)
        if source.chance(0.5):
            element_count += 1
        return replace_item((1,) * len(sizes), dim, min(element_count, INT32_MAX))
    if change == "enlarge":
        large_sizes = tuple([source.choice((65536, 2**30, 1)) for _ in sizes[:5]]) + sizes[5:]
        return replace_item(large_sizes, dim, 0) if source.chance(0.3) else large_sizes
    if change == "negate":
        negative_sizes = replace_item(sizes, dim, -(sizes[dim] or 1))
        if source.chance(0.3):  # two negative sizes have a positive product
            return replace_item(negative_sizes, len(sizes) - 1 - dim, -1)
        return negative_sizes
    size = sizes[dim]
    new_size = source.choice((abs(size - 1), 1, size // 2, 0, min(size + 1, INT32_MAX)))
    return replace_item(sizes, dim, new_size)


def generate_resize(source: Source) -> tuple[Tensor, Ints]:
    """Generate a tensor and its new sizes."""
    sizes = layouts.generate_shape(source)
    order = layouts.generate_dim_order(source, len(sizes))
    strides = layouts.generate_strides(source, sizes, order)
    dtype = layouts.generate_dtype(source)
    dynamism = source.choice(_DYNAMISMS)
    tensor = Tensor(dtype=dtype, sizes=sizes, strides=strides, dim_order=order, dynamism=dynamism)
    return tensor, _generate_new_sizes(source, sizes)


def generate_repeated_resize(source: Source) -> Arguments:
    """Generate one resize or two: a shrunken tensor may grow back to its original capacity."""
    tensor, sizes = generate_resize(source)
    if tensor.sizes and source.chance(0.2):
        return tensor, (1,) * len(tensor.sizes), sizes
    return tensor, sizes


def generate_int64_resize(source: Source) -> tuple[Tensor, Ints]:
    """Generate a resize in which a size may exceed int32, or the rank may exceed the limit."""
    tensor, sizes = generate_resize(source)
    if sizes and source.chance(0.1):
        dim = generate_index(source, len(sizes))
        wrapping_sizes = [sizes[dim] + offset for offset in _WRAPAROUND_OFFSETS]
        size = source.choice((*wrapping_sizes, 2**31, 2**63 - 1, -(2**63)))
        sizes = replace_item(sizes, dim, size)
    elif source.chance(0.02):
        sizes = (1,) * source.choice((17, 18, 40))
    return tensor, sizes


def generate_unsigned_resize(source: Source) -> Arguments:
    tensor, sizes = generate_int64_resize(source)
    return tensor, tuple([min(abs(size), 2**63 - 1) for size in sizes])


def generate_dense_resize(source: Source) -> Arguments:
    """Generate a contiguous tensor, and new sizes that are no larger."""
    new_sizes = sizes = layouts.generate_shape(source, layouts.RANKS_TO_LIMIT, huge=False)
    for _ in source.repeat(len(sizes), 0.6):
        dim = generate_index(source, len(sizes))
        new_sizes = replace_item(new_sizes, dim, source.integer(0, sizes[dim]))
    return Tensor(dtype=layouts.generate_dtype(source), sizes=sizes, dynamism="bound"), new_sizes


def _generate_small_tensor(source: Source) -> Tensor:
    """Generate a dense tensor of at most a few thousand bytes."""
    sizes = layouts.generate_shape(source, (1, 2, 0, 3), huge=False)
    return Tensor(
        dtype=layouts.generate_dtype(source), sizes=sizes, has_data=not source.chance(0.15)
    )


def generate_data_transfer(source: Source) -> Arguments:
    """Generate a destination and a source tensor with equal or nearly equal byte counts."""
    tensor = _generate_small_tensor(source)
    byte_count = abs(count_bytes(tensor) + source.choice(_BYTE_COUNT_DELTAS))
    candidates = (
        tensor,
        Tensor(dtype="uint8", sizes=(byte_count,)),
        replace(tensor, dtype="int16"),
    )
    other_tensor = replace(source.choice(candidates), has_data=not source.chance(0.15))
    return (other_tensor, tensor) if source.chance(0.5) else (tensor, other_tensor)


def generate_tensor_and_buffer_size(source: Source) -> Arguments:
    tensor = _generate_small_tensor(source)
    byte_count = count_bytes(tensor)
    buffer_sizes = (byte_count, byte_count - 1, byte_count + 1, prod(tensor.sizes), 0)
    return tensor, abs(source.choice(buffer_sizes))


def generate_single_small_tensor(source: Source) -> Arguments:
    return (_generate_small_tensor(source),)
