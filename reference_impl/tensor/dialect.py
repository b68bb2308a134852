"""Intentional differences between runtimes in tensor checks."""

from functools import cache
from typing import Literal

from msgspec import Struct

from .dtypes import get_dtypes_of_kind


class TensorDialect(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, cache_hash=True):
    size_bits: int = 64
    """The width of the signed integers that hold sizes and strides."""

    rank_limit: int = 16
    """The maximum rank of a dim order, a coordinate or a resize."""

    every_stride_counts: bool = False
    """Whether contiguity also depends on the strides of size-1 dims and of empty tensors."""

    one_element_shapes_match: bool = True
    """Whether all one-element tensors have the same shape, regardless of rank."""

    scalar_has_dim: bool = True
    """Whether 0 and -1 are valid dims of a 0-dim tensor."""

    float8_is_floating: bool = True

    wide_unsigned_is_integral: bool = True
    """Whether uint16, uint32 and uint64 are integers in dtype classes, casts and extraction."""

    unbound_grows: bool = True
    """Whether a tensor of unbound dynamism may grow past its initial element count."""

    generator_state_bytes: int = 5056

    unnamed_backends: frozenset[str] = frozenset()
    """Backends whose tensors have no type name, so that name-based operations reject them."""

    index_order: Literal["row-major", "dim-order"] | None = None
    """The order in which a linear index counts elements. If it is None, either is accepted."""

    derives_standard_dim_order: bool = True
    """Whether default or channels-last strides give one of those orders, despite size-1 dims."""

    dlpack_shares_memory: bool = True
    """Whether a DLPack import and export of an aligned, contiguous CPU tensor make no copy."""


@cache
def get_dtype_classes(dialect: TensorDialect) -> dict[str, frozenset[str]]:
    """Return the dtype names in each dtype class under `dialect`.

    In the class names, h stands for half, b for bool and bf16 for bfloat16.
    """
    standard_integers, boolean = get_dtypes_of_kind("signed", "byte"), get_dtypes_of_kind("bool")
    integral = (
        standard_integers | get_dtypes_of_kind("wide-unsigned")
        if dialect.wide_unsigned_is_integral
        else standard_integers
    )
    real = standard_integers | {"float32", "float64"}
    return {
        "floating": get_dtypes_of_kind("float", "float8")
        if dialect.float8_is_floating
        else get_dtypes_of_kind("float"),
        "integral": integral,
        "integral_or_bool": integral | boolean,
        "bool": boolean,
        "complex": get_dtypes_of_kind("complex"),
        "bits": get_dtypes_of_kind("bits"),
        "real": real,
        "realh": real | {"float16"},
        "realhb": real | {"float16", "bool"},
        "realhbf16": real | {"float16", "bfloat16"},
        "realhbbf16": real | {"float16", "bool", "bfloat16"},
    }
