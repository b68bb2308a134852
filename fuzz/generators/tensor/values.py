"""Scalar values at the boundaries of each dtype."""

from functools import cache
from math import inf, ldexp, nan

from opconform.fuzz.generators.tensor import layouts
from opconform.fuzz.source import Source
from opconform.reference_impl import DTYPES, Tensor
from opconform.reference_impl.tensor.dtypes import DType, get_dtypes_of_kind
from opconform.reference_impl.tensor.model import Scalar, encode_scalar

_INTEGER_DTYPES = get_dtypes_of_kind("signed", "byte", "wide-unsigned")
_NUMERIC_DTYPES = _INTEGER_DTYPES | get_dtypes_of_kind("float")
# int64 is the simplest, and has weight 2.
_EXTRACTABLE_DTYPES = ("int64", *(name for name in DTYPES if name in _NUMERIC_DTYPES), "bool")
_OTHER_DTYPES = tuple(name for name in DTYPES if name not in _EXTRACTABLE_DTYPES)
# The shapes that do not have exactly one element. 257 and 65537 truncate to 1 in 8 or 16 bits.
_NON_SCALAR_SHAPES = (
    (2,),
    (0,),
    (1, 2),
    (2, 1),
    (1, 0),
    (257,),
    (65537,),
    (3, 5, 17, 257, 65537, 641),
)


def _list_nearby_values(dtype: DType, numbers: list[int | float]) -> tuple[Scalar, ...]:
    """Return the values of `dtype` that are nearest to `numbers`, and their neighbors."""
    values: list[Scalar] = []
    for number in numbers:
        if not dtype.min_value <= number <= dtype.max_value:
            continue
        if dtype.precision:
            relative_step = 2.0**-52 if dtype.precision == 53 else ldexp(1.1, -dtype.precision)
            for candidate in (number, number * (1 + relative_step), number * (1 - relative_step)):
                if abs(candidate) <= dtype.max_value:
                    values.append(encode_scalar(dtype.round_to_nearest(candidate)))
        else:
            for candidate in (int(number), int(number) + 1, int(number) - 1):
                if dtype.min_value <= candidate <= dtype.max_value:
                    values.append(candidate)
    return tuple(dict.fromkeys(values))


@cache
def list_boundary_values(dtype_name: str) -> tuple[Scalar, ...]:
    """Return the limits of the dtype, and values that a narrower dtype cannot represent."""
    dtype = DTYPES[dtype_name]
    if dtype.kind == "bool":
        return True, False
    if dtype.kind == "float8":
        return 1.0, 0.0, dtype.max_value, dtype.min_value
    if dtype_name not in _NUMERIC_DTYPES:
        return 1, 0
    numbers: list[int | float] = [1, 0, -1, dtype.max_value, dtype.min_value]
    numbers += [2**bit_count for bit_count in (7, 8, 11, 15, 16, 24, 31, 32, 53)]
    if not dtype.precision:
        return _list_nearby_values(dtype, numbers)
    min_subnormal = ldexp(1, dtype.min_exponent - dtype.precision)
    special_values = map(encode_scalar, (inf, -inf, nan, -0.0, min_subnormal))
    return *_list_nearby_values(dtype, [*numbers, 0.1, -2.5, 1e-30]), *special_values


@cache
def _list_values_at_limits(dtype_name: str, target_dtype_name: str) -> tuple[Scalar, ...]:
    """Return values of `dtype_name` near the limits of `target_dtype_name`, or near its maximum."""
    if dtype_name not in _NUMERIC_DTYPES:
        return list_boundary_values(dtype_name)
    dtype, target_dtype = DTYPES[dtype_name], DTYPES[target_dtype_name]
    values = _list_nearby_values(dtype, [target_dtype.max_value, target_dtype.min_value])
    return values or _list_nearby_values(dtype, [dtype.max_value])


def generate_scalar(source: Source, dtype: str) -> Scalar:
    """Generate a value that `dtype` represents exactly, usually a boundary value."""
    if dtype in _INTEGER_DTYPES and source.chance(0.2):
        number = source.integer(0, 256 ** DTYPES[dtype].itemsize - 1)
        if DTYPES[dtype].min_value == 0:
            return number
        # Zigzag decoding (0, -1, 1, -2, ...) makes the value shrink towards 0.
        return (number >> 1) ^ -(number & 1)
    return source.choice(list_boundary_values(dtype))


def generate_scalar_extraction(source: Source) -> tuple[Tensor, str]:
    """Generate a tensor that has a value, and the dtype as which to extract that value."""
    target_dtype = source.choice(_EXTRACTABLE_DTYPES)
    dtype = source.choice(_OTHER_DTYPES if source.chance(0.05) else _EXTRACTABLE_DTYPES)
    if source.chance(0.06):
        target_dtype = dtype = "bool"  # the only valid combination that involves bool
    if source.chance(0.5):
        value = source.choice(_list_values_at_limits(dtype, target_dtype))
    else:
        value = generate_scalar(source, dtype)
    sizes: tuple[int, ...] = ()
    if source.chance(0.3):
        if source.chance(0.5):
            sizes = source.choice(_NON_SCALAR_SHAPES)
        else:
            sizes = (1,) * source.choice(layouts.RANKS)
    dynamism = source.choice(layouts.DYNAMISMS)
    tensor = Tensor(
        dtype=dtype, sizes=sizes, strides=(1,) * len(sizes), dynamism=dynamism, value=value
    )
    return tensor, target_dtype
