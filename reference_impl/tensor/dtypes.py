"""Element types, with PyTorch's names and in the order of its `ScalarType`."""

from math import copysign, frexp, ldexp
from typing import Literal

from msgspec import Struct

Kind = Literal[
    "signed", "byte", "wide-unsigned", "float", "float8", "complex", "bool", "quantised", "bits"
]


class DType(Struct, frozen=True):
    name: str
    kind: Kind
    itemsize: int
    min_value: int | float = 0
    max_value: int | float = 1
    precision: int = 0
    """The number of significand bits of a floating-point type."""
    min_exponent: int = 0
    """The `frexp` exponent of the smallest normal number of a floating-point type."""

    def round_to_nearest(self, value: int | float) -> float:
        """Round the finite `value` to this floating-point type, with ties to even."""
        if isinstance(value, int):
            return float(_round_to_multiple(value, max(value.bit_length() - self.precision, 0)))
        ulp_exponent = max(frexp(value)[1], self.min_exponent) - self.precision
        return copysign(ldexp(round(ldexp(value, -ulp_exponent)), ulp_exponent), value)


def _round_to_multiple(value: int, bits: int) -> int:
    """Round `value` to the nearest multiple of `2**bits`, with ties to even."""
    step = 1 << bits
    quotient, remainder = divmod(value, step)
    # Adding the parity bit rounds a tie up only if the quotient is odd.
    if 2 * remainder + quotient % 2 > step:
        quotient += 1
    return quotient * step


def _make_signed_dtype(bits: int) -> DType:
    return DType(f"int{bits}", "signed", bits // 8, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _make_unsigned_dtype(bits: int) -> DType:
    return DType(f"uint{bits}", "wide-unsigned" if bits > 8 else "byte", bits // 8, 0, 2**bits - 1)


def _make_float_dtype(
    name: str, itemsize: int, max_value: float, precision: int, min_exponent: int
) -> DType:
    kind: Kind = "float" if itemsize > 1 else "float8"
    return DType(name, kind, itemsize, -max_value, max_value, precision, min_exponent)


DTYPES = {
    dtype.name: dtype
    for dtype in (
        _make_unsigned_dtype(8),
        *map(_make_signed_dtype, (8, 16, 32, 64)),
        _make_float_dtype("float16", 2, 65504.0, 11, -13),
        _make_float_dtype("float32", 4, ldexp(2**24 - 1, 104), 24, -125),
        _make_float_dtype("float64", 8, ldexp(2**53 - 1, 971), 53, -1021),
        *(DType(f"complex{bits}", "complex", bits // 8) for bits in (32, 64, 128)),
        DType("bool", "bool", 1),
        DType("qint8", "quantised", 1),
        DType("quint8", "quantised", 1),
        DType("qint32", "quantised", 4),
        _make_float_dtype("bfloat16", 2, ldexp(2**8 - 1, 120), 8, -125),
        DType("quint4x2", "quantised", 1),
        DType("quint2x4", "quantised", 1),
        *(DType(f"bits{packing}", "bits", 1) for packing in ("1x8", "2x4", "4x2", "8")),
        DType("bits16", "bits", 2),
        _make_float_dtype("float8_e5m2", 1, 57344.0, 3, -13),
        _make_float_dtype("float8_e4m3fn", 1, 448.0, 4, -5),
        _make_float_dtype("float8_e5m2fnuz", 1, 57344.0, 3, -14),
        _make_float_dtype("float8_e4m3fnuz", 1, 240.0, 4, -6),
        *map(_make_unsigned_dtype, (16, 32, 64)),
    )
}


def get_dtypes_of_kind(*kinds: Kind) -> frozenset[str]:
    return frozenset(name for name, dtype in DTYPES.items() if dtype.kind in kinds)
