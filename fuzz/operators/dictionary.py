"""The values to try for each type of argument. Each list starts with the most likely values."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from math import prod
from typing import TypeVar

from msgspec import Struct

from opconform.fuzz.operators.calls import (
    INEXACT_DTYPES,
    Atom,
    Constant,
    Fill,
    FillKind,
    OperatorParameter,
)
from opconform.fuzz.operators.error_hints import MAX_HINTED_INTEGER, parse_dtype
from opconform.fuzz.operators.integers import is_dim_name, is_value_name
from opconform.fuzz.source import Source
from opconform.reference_impl.tensor.layout import Ints

T = TypeVar("T")


def expand_weights(*weighted_options: tuple[T, int]) -> tuple[T, ...]:
    """Repeat each option by its weight, so that a uniform choice from the result is weighted."""
    return tuple([option for option, weight in weighted_options for _ in range(weight)])


COMMON_DTYPES = (
    "float32", "float64", "float16", "bfloat16", "int64", "int32", "bool", "uint8", "int8",
    "int16", "complex64", "float8_e4m3fn",
)  # fmt: skip
_SMALL_SIZES = (2, 3, 1, 4, 5)
# The small sizes have twice the weight. The others surround each width at which a vectorised or
# blocked loop ends, or a narrow counter wraps.
BOUNDARY_SIZES = (
    *_SMALL_SIZES, 6, 7, 8, *_SMALL_SIZES, 9, 12, 13, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64,
    65, 96, 127, 128, 130, 255, 256, 257, 515, 1024, 1030, 2051, 4100, 33000, 66000,
)  # fmt: skip
SPECIAL_VALUES: tuple[tuple[int | str, bool], ...] = (
    (0, True),
    (0, False),
    ("nan", False),
    ("inf", False),
    ("-inf", False),
    ("-inf", True),
    ("nan", True),
)
"""Pairs of `Fill.special_value` and `Fill.fills_row`."""
_COMMON_STRINGS = (
    "none", "sum", "mean", "max", "min", "prod", "amax", "amin", "tanh", "relu", "gelu", "silu",
    "floor", "trunc", "ceil", "nearest", "linear", "bilinear", "constant", "reflect", "zeros",
    "replicate", "circular", "left", "right", "same", "valid", "auto", "",
)  # fmt: skip
_COMMON_FLOATS = (0.5, 1.0, 2.0, 0.0, 0.1, 0.25, 0.9, 1.5, 3.0, -1.0, -0.5, 10.0)
_NON_FINITE_FLOATS = tuple(Constant("float", name) for name in ("inf", "-inf", "nan"))
_ENUMERATED_VALUES: dict[str, tuple[Atom, ...]] = {
    "bool": (False, True),
    "Device": (Constant("device", "default"),),
    "Layout": (Constant("layout", "strided"),),
    "MemoryFormat": tuple(
        Constant("memory_format", name)
        for name in ("contiguous_format", "preserve_format", "channels_last", "channels_last_3d")
    ),
}
SUPPORTED_KINDS = {
    *_ENUMERATED_VALUES, "Tensor", "int", "float", "complex", "str", "Scalar", "ScalarType"
}  # fmt: skip
_INDEX_NAME = re.compile(
    r"ind(ex|ic|ptr|s)|idx|(^|_)ids?$|offset|len(s|gth|$)|label|target|(^|_)pos|table|ptr|slot"
    r"|zero_point|count|perm|segment|(^|_)cu_|splits|repeats|codes"
)
_SORTED_NAME = re.compile(r"offset|ptr|(^|_)cu_|splits|bound|edges|sorted|segment")
_MASK_NAME = re.compile(r"mask|cond|(^|_)(is|keep|valid)(_|$)")
_POSITIVE_NAME = re.compile(r"scale|var|std|prob|freq|rate")
_EPSILON_NAME = re.compile(r"eps|tol")
_MAX_DICTIONARY_ENTRIES = 40
_MAX_DICTIONARY_WORDS = 100
_INDEX_LIMITS = expand_weights((0, 1), (2, 2), (6, 2))


class Dictionary(Struct):
    """The constants found in the operator's code and in its error messages."""

    integers: list[int] = []
    floats: list[float] = []
    words: list[str] = []
    dtypes: list[str] = []

    def add_constants(self, constants: Iterable[int | float | str]) -> None:
        """Add those of `constants` that are plausible as arguments or as sizes."""
        for constant in constants:
            if isinstance(constant, str):
                _add_entry(self.words, constant, _MAX_DICTIONARY_WORDS)
                if dtype := parse_dtype(constant):
                    _add_entry(self.dtypes, dtype)
            elif isinstance(constant, int) and 2 < abs(constant) <= MAX_HINTED_INTEGER:
                _add_entry(self.integers, constant)
            elif isinstance(constant, float) and 0.01 <= abs(constant) <= 100:
                _add_entry(self.floats, constant)


def _add_entry(entries: list[T], entry: T, max_count: int = _MAX_DICTIONARY_ENTRIES) -> None:
    if entry not in entries and len(entries) < max_count:
        entries.append(entry)


@cache
def infer_dtype_from_name(name: str) -> str | None:
    """Return the dtype that the parameter `name` suggests, or None if it suggests none."""
    if _MASK_NAME.search(name.lower()):
        return "bool"
    return "int64" if _INDEX_NAME.search(name.lower()) else None


def list_scalars(
    parameter: OperatorParameter, shape: Ints, dictionary: Dictionary
) -> Sequence[Atom]:
    """List values for the non-tensor `parameter`, in a call with a tensor of `shape`."""
    kind, name = parameter.kind, parameter.name
    if kind == "int":
        return _list_integers(name, shape, dictionary)
    if kind == "float":
        epsilons = (1e-5, 1e-3) if _EPSILON_NAME.search(name) else ()
        return (*epsilons, *_COMMON_FLOATS, *dictionary.floats, *_NON_FINITE_FLOATS)
    if kind == "Scalar":
        return (1, 2, 0.5, 0, -1, 3, 2.5, -1.5, 7, True, *_NON_FINITE_FLOATS)
    if kind == "complex":
        return (Constant("complex", "1+2j"), Constant("complex", "0j"))
    if kind == "str":
        return (*dictionary.words, *_COMMON_STRINGS)
    if kind == "ScalarType":
        return [Constant("dtype", dtype) for dtype in (*COMMON_DTYPES, *dictionary.dtypes)]
    return _ENUMERATED_VALUES.get(kind, (None,))


def _list_integers(name: str, shape: Ints, dictionary: Dictionary) -> Ints:
    if is_value_name(name):
        minima, maxima = (0, -128, -8, -127, 1), (127, 7, 255, 15, 1)
        limits = maxima + minima if "max" in name else minima + maxima
        return (*limits, *shape, *dictionary.integers)
    rank = len(shape)
    dims = (*range(rank), *range(-1, -rank - 1, -1), rank, -rank - 1) if is_dim_name(name) else ()
    smallest = (0, 1, 2) if "pad" in name or "offset" in name else (1, 2, 0)
    sizes = (*shape[::-1], prod(shape[2:]), prod(shape))
    return (*dims, *smallest, 3, 4, -1, *sizes, 8, *dictionary.integers, 5, 16, -2, 32, 7, 64, 128)


def generate_biased_index(source: Source, count: int) -> int:
    """Generate an index below `count`, biased towards 0."""
    max_index = source.choice((*_INDEX_LIMITS, count))
    return source.integer(0, min(max_index, count - 1))


def generate_fill(source: Source, name: str, dtype: str, bounds: Sequence[int]) -> Fill:
    """Generate a plausible fill for the parameter `name`.

    `bounds` are integers of the call, which an index or an offset may have to stay within.
    """
    seed = source.integer(0, 99)
    if dtype == "bool":
        return Fill("whole", 0, 2, seed)
    is_sorted = _SORTED_NAME.search(name) and not source.chance(0.3)
    if dtype in INEXACT_DTYPES:
        is_positive = source.chance(0.8 if _POSITIVE_NAME.search(name) else 0.15)
        kind: FillKind = "sorted" if is_sorted else "uniform"
        return Fill(kind, 0.1, 1, seed) if is_positive else Fill(kind, seed=seed)
    bound = source.choice((*bounds, 1))
    if is_sorted:
        return Fill(source.choice(("sorted", "even")), 0, bound, seed)
    option_count = 3 if infer_dtype_from_name(name) else 5
    return source.choice(list_fills(dtype, bound, seed)[:option_count])


def list_fills(dtype: str, bound: int, seed: int) -> list[Fill]:
    """List the fills for `dtype`. Those that resemble indices or offsets go up to `bound`."""
    if dtype == "bool":
        return [Fill("whole", 0, 2, seed), Fill("uniform", 0, 0), Fill("uniform", 1, 1)]
    if dtype not in INEXACT_DTYPES:
        return [
            Fill("whole", 0, bound, seed),
            Fill("distinct", 0, bound, seed),
            Fill("whole", 1, bound + 1, seed),
            Fill("distinct", 1, 100, seed),
            Fill("distinct", -100, 100, seed),
            Fill("sorted", 0, bound, seed),
            Fill("sorted", 0, bound - 1, seed),
            Fill("even", 0, bound, seed),
            Fill("whole", -1, bound, seed),
            Fill("whole", -bound, bound, seed),
            Fill("whole", 0, 256, seed),
            *(Fill("uniform", value, value) for value in (0, 1, -1, bound, bound - 1)),
        ]
    return [
        Fill(seed=seed),
        Fill("uniform", 0.1, 1, seed),
        Fill("uniform", 1, 9, seed),
        Fill("uniform", -3, -0.1, seed),
        Fill("uniform", -100, 100, seed),
        Fill("uniform", -0.001, 0.001, seed),
        Fill("uniform", -1e30, 1e30, seed),
        Fill("whole", -2, 3, seed),
        Fill("whole", 0, bound, seed),
        Fill("sorted", 0, bound, seed),
        Fill("simplex", 0, 1, seed),
        Fill("uniform", 0, 0),
        Fill("uniform", 1, 1),
    ]
