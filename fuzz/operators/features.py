"""Features of a call: coarse ones for failure signatures, and fine ones for coverage."""

from collections.abc import Iterator
from functools import lru_cache

from opconform.fuzz.operators.calls import (
    INEXACT_DTYPES,
    Atom,
    Call,
    Constant,
    Fill,
    Operand,
)
from opconform.reference_impl.tensor.dtypes import DTYPES

HUGE_MAGNITUDE = 1000
SHARED_STORAGE = "shared-storage"
_NON_FINITE = ("nan", "inf", "-inf")
_EXTREME_CATEGORIES = frozenset(("inf", "-inf", "huge"))
_NAN = Constant("float", "nan")
_SCALAR_OPERAND = Operand("float32", ())


def list_features(call: Call) -> Iterator[str]:
    """Yield the features for a signature. They are few, so that one fault is reported once."""
    yield call.operator
    for operand in call.operands.values():
        if not operand.numel:
            yield "empty"
        if layout := operand.layout:
            yield layout.kind if layout.kind in ("offset", "unit-strides") else "strided"
        if operand.storage_slot:
            yield SHARED_STORAGE


def list_input_classes(call: Call) -> Iterator[str]:
    """Yield the classes of unusual input in `call`, for which a kernel has separate code."""
    operands = call.operands.values()
    kinds = {DTYPES[operand.dtype].kind for operand in operands}
    yield from sorted(kinds & {"bool", "complex", "float8"})
    if not kinds.isdisjoint(("signed", "byte", "wide-unsigned")):
        yield "integer"
    if any(operand.dtype in ("float16", "bfloat16") for operand in operands):
        yield "half"
    if len({operand.dtype for operand in operands}) > 1:
        yield "mixed-dtypes"
    for _, atom in call.iterate_atoms():
        yield from (name for name in classify_atom(atom) if name in ("non-finite", "rank-0"))


def list_fine_features(call: Call) -> Iterator[str]:
    """Yield the features of `call`, and the categories of each of its arguments."""
    yield from list_features(call)
    for (name, _), atom in call.iterate_atoms():
        yield from (f"{name}:{category}" for category in classify_atom(atom))


def classify_atom(atom: Atom) -> tuple[str, ...]:
    """Return the categories of unusual input that `atom` is in, such as "empty" or "negative"."""
    if isinstance(atom, Operand):
        return _classify_operand(atom)
    if isinstance(atom, Constant):
        return ("non-finite", atom.name) if atom.name in _NON_FINITE else (atom.name,)
    if isinstance(atom, bool | str) or atom is None:
        return (str(atom),) if atom else ()
    if atom == 0:
        return ("zero",)
    if atom < 0:
        return ("negative",)
    return ("large",) if atom > 8 else ()


@lru_cache(maxsize=1024)
def _classify_operand(operand: Operand) -> tuple[str, ...]:
    conditions = {
        operand.dtype: operand.dtype != "float32",
        "empty": not operand.numel,
        "rank-0": not operand.sizes,
        "long": max(operand.sizes, default=0) > 32,
    }
    categories = [category for category, is_met in conditions.items() if is_met]
    if operand.numel:
        categories += _classify_fill(operand.fill, operand.dtype in INEXACT_DTYPES)
    return tuple(categories)


def _classify_fill(fill: Fill, is_inexact: bool) -> Iterator[str]:
    literals = {fill.special_value, *fill.values}
    non_finite = [name for name in _NON_FINITE if name in literals]
    if is_inexact and non_finite:
        yield from ("non-finite", *non_finite)
    can_be_zero = fill.kind in ("whole", "distinct", "sorted", "even") or fill.is_constant
    if is_inexact and (0 in literals or (can_be_zero and fill.low <= 0 <= fill.high)):
        yield "zeros"
    if fill.kind != "given" and max(-fill.low, fill.high) >= HUGE_MAGNITUDE:
        yield "huge"
    if not is_inexact and fill.kind != "given" and fill.low < 0:
        yield "negative"


def has_extreme_values(call: Call) -> bool:
    """Return whether `call` has an infinity, a NaN scalar or values that may overflow.

    Correct kernels may disagree on such a call.
    """
    for _, atom in call.iterate_atoms():
        if not _EXTREME_CATEGORIES.isdisjoint(classify_atom(atom)) or atom == _NAN:
            return True
    return False


def compute_coverage_features(call: Call) -> set[object]:
    """Compute the features by which the corpus decides whether `call` is unlike its seeds."""
    present_names = tuple(name for name, value in call.arguments.items() if value is not None)
    features: set[object] = {present_names}
    shapes = []
    for (name, index), atom in call.iterate_atoms():
        for category in classify_atom(atom):
            features.add((name, category))
        if isinstance(atom, Operand):
            shapes.append(atom.sizes)
            features.add((name, index, len(atom.sizes)))
            for axis, size in enumerate(atom.sizes):
                features.add((name, axis, size.bit_length() if size < 9 else 4, size % 2))
        elif type(atom) is int:
            features.add((name, index, max(-5, min(atom, 5))))
    # Distinct sizes expose faults that equal sizes hide.
    distinct_size_count = len({size for sizes in shapes for size in sizes if size > 1})
    features.add((distinct_size_count, *map(len, shapes[:3])))
    return features


def score_call(call: Call) -> float:
    """Score how likely `call` is to expose a fault.

    Sizes of 1, equal sizes and integer dtypes all hide faults, and so lower the score.
    """
    operands = call.operands.values()
    sizes = [size for operand in operands for size in operand.sizes]
    non_unit_sizes = [size for size in sizes if size > 1]
    first_operand = next(iter(operands), _SCALAR_OPERAND)
    penalty = 0
    for operand in operands:
        if operand.fill.is_constant or operand.fill.special_value is not None:
            penalty += 2
        if operand.numel > 200:
            penalty += 2
    if len(first_operand.sizes) < 2:
        penalty += 2
    return (
        6 * (len(non_unit_sizes) / max(len(sizes), 1))
        + min(len(set(non_unit_sizes)), 3)
        + (2 if first_operand.dtype == "float32" else 0)
        + (2 if first_operand.dtype in INEXACT_DTYPES else 0)
        - penalty
    )
