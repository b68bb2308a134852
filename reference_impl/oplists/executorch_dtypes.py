"""ExecuTorch's dtype numbers, and its rules of type promotion."""

from collections.abc import Iterable
from enum import IntEnum
from functools import reduce


class Dtype(IntEnum):
    """The members are spelled as in `ScalarType`."""

    Byte = 0
    Char = 1
    Short = 2
    Int = 3
    Long = 4
    Half = 5
    Float = 6
    Double = 7
    ComplexHalf = 8
    ComplexFloat = 9
    ComplexDouble = 10
    Bool = 11
    QInt8 = 12
    QUInt8 = 13
    QInt32 = 14
    BFloat16 = 15
    QUInt4X2 = 16
    QUInt2X4 = 17


REDUCED_FLOATS = frozenset({Dtype.Half, Dtype.BFloat16})
FLOATS = REDUCED_FLOATS | {Dtype.Float, Dtype.Double}
COMPLEX = frozenset({Dtype.ComplexHalf, Dtype.ComplexFloat, Dtype.ComplexDouble})
_NAMES = {dtype.value: dtype.name for dtype in Dtype}
_PROMOTION_RANKS: dict[int, int] = {
    Dtype[name]: rank
    for rank, name in enumerate(
        ("Bool", "Byte", "Char", "Short", "Int", "Long", "Half", "BFloat16", "Float", "Double")
    )
}
# Neither dtype of these pairs can represent the other.
_WIDENED_PAIRS: dict[frozenset[int], int] = {
    frozenset({Dtype.Byte, Dtype.Char}): Dtype.Short,
    REDUCED_FLOATS: Dtype.Float,
}


def format_dtype(dtype: int) -> str:
    return f"{dtype} ({_NAMES.get(dtype, 'other')})"


def format_dtype_name(dtype: int) -> str:
    return _NAMES.get(dtype, f"dtype {dtype}")


def promote_dtypes(dtypes: Iterable[int]) -> int:
    """Return the common dtype of real tensors of `dtypes`. Unlike in PyTorch, rank is ignored."""
    return reduce(_promote_pair, dtypes, int(Dtype.Bool))


def promote_with_scalar(dtype: int, scalar_dtype: int) -> int:
    """Promote `dtype` with `scalar_dtype`, which has an effect only if its category is higher."""
    if scalar_dtype == Dtype.Double and dtype not in FLOATS | COMPLEX:
        return Dtype.Float
    return scalar_dtype if dtype == Dtype.Bool else dtype


def get_compute_dtype(common_dtype: int) -> int:
    return Dtype.Float if common_dtype in REDUCED_FLOATS else common_dtype


def _promote_pair(left: int, right: int) -> int:
    wider = max(left, right, key=lambda dtype: _PROMOTION_RANKS.get(dtype, len(_PROMOTION_RANKS)))
    return _WIDENED_PAIRS.get(frozenset({left, right}), wider)
