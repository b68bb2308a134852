"""The conditions that all valid calls have met, which may be constraints that the kernel checks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from opconform.fuzz.operators.calls import Call, Operand, Slot
from opconform.fuzz.operators.constraints.bounds import Bound, Elements, Sorted
from opconform.fuzz.operators.constraints.hypotheses import Measurements, list_strings
from opconform.fuzz.operators.constraints.relations import (
    Comparison,
    Constraint,
    DtypeChoice,
    SameShape,
    StringChoice,
)
from opconform.fuzz.operators.constraints.terms import (
    INDEX_DTYPES,
    Expression,
    Operation,
    Term,
    list_call_terms,
    list_measured_atoms,
)
from opconform.fuzz.operators.dictionary import COMMON_DTYPES

_MAX_LISTED_DTYPES = 4
_MAX_LISTED_STRINGS = 12
_MIN_DISTINCT_VALUES = 3


def list_invariants(calls: Sequence[Call]) -> list[Constraint]:
    """Return conditions that all `calls` meet, without those that follow from the others."""
    measurements = Measurements(calls[0], calls[1:])
    # The call with the most arguments stands for all of them.
    fullest = max(calls, key=lambda call: len(call.operands))
    shapes = list(_list_equal_shapes(calls, fullest))
    copies = {constraint.slot for constraint in shapes}
    terms = [
        term
        for term in list_call_terms(fullest)
        if term.slot not in copies or term.kind in ("sum", "element")
    ]
    with np.errstate(invalid="ignore"):
        invariants = [
            *_list_dtype_choices(calls, fullest),
            *shapes,
            *_list_equations(measurements, terms),
            *_list_value_invariants(measurements, terms, fullest),
        ]
    return [constraint for constraint in invariants if all(map(constraint.holds, calls))]


def _list_tensor_slots(call: Call) -> list[Slot]:
    return [slot for slot, atom in list_measured_atoms(call) if isinstance(atom, Operand)]


def _list_equal_shapes(calls: Sequence[Call], fullest: Call) -> Iterator[SameShape]:
    slots = _list_tensor_slots(fullest)
    for index, slot in enumerate(slots):
        options = (SameShape(slot, other) for other in slots[:index])
        if match := next((option for option in options if all(map(option.holds, calls))), None):
            yield match


def _list_dtype_choices(calls: Sequence[Call], fullest: Call) -> Iterator[Constraint]:
    dtypes: dict[Slot, set[str]] = defaultdict(set)
    for call in calls:
        for slot, operand in call.operands.items():
            dtypes[slot].add(operand.dtype)
    slots = _list_tensor_slots(fullest)
    for index, slot in enumerate(slots):
        options = (DtypeChoice(slot, other=other) for other in slots[:index])
        match = next((option for option in options if all(map(option.holds, calls))), None)
        if match and len(dtypes[slot]) > 1:
            yield match
        elif len(dtypes[slot]) <= _MAX_LISTED_DTYPES:
            ordered = [dtype for dtype in COMMON_DTYPES if dtype in dtypes[slot]]
            yield DtypeChoice(slot, (*ordered, *sorted(dtypes[slot] - set(ordered))))


def _list_equations(measurements: Measurements, terms: Sequence[Term]) -> Iterator[Constraint]:
    """Yield a constant for each term that has one, or else a relation to an earlier term."""
    ranks = {term.slot: _list_distinct(measurements, term) for term in terms if term.kind == "rank"}
    varying: list[Term] = []
    for term in sorted(terms, key=lambda term: term.kind != "rank"):
        rank = ranks.get(term.slot, [])
        has_fixed_rank = len(rank) == 1
        is_redundant = (has_fixed_rank and term.kind == "size" and term.index < 0) or (
            term.kind == "numel" and rank == [1]
        )
        values = _list_distinct(measurements, term)
        if is_redundant or (len(values) == 1 and term.kind in ("sum", "element")):
            continue
        if len(values) == 1:
            yield Comparison(term, "==", values[0])
        elif equation := _find_equation(measurements, term, varying):
            yield equation
        else:
            varying.append(term)


def _list_distinct(measurements: Measurements, term: Term) -> list[int]:
    values = measurements.measure(term)
    return [int(value) for value in np.unique(values[~np.isnan(values)])]


def _find_equation(
    measurements: Measurements, term: Term, others: Sequence[Term]
) -> Constraint | None:
    values = measurements.measure(term)
    for other in others:
        if other.slot == term.slot or (other.kind == "rank") != (term.kind == "rank"):
            continue
        other_values = measurements.measure(other)
        is_defined = ~np.isnan(values + other_values)
        left, right = values[is_defined], other_values[is_defined]
        if len(np.unique(left)) < (2 if term.kind == "rank" else _MIN_DISTINCT_VALUES):
            continue
        expressions: list[tuple[Expression, bool]] = [
            (other, (left == right).all()),
            (Operation("+", other, 1), (left == right + 1).all()),
            (Operation("-", other, 1), (left == right - 1).all()),
            (Operation("*", 2, other), (left == 2 * right).all()),
            (Operation("//", other, 2), (left == right // 2).all()),
        ]
        for expression, is_equal in expressions:
            if is_equal:
                return Comparison(term, "==", expression)
    return None


def _list_value_invariants(
    measurements: Measurements, terms: Sequence[Term], fullest: Call
) -> Iterator[Constraint]:
    limits = [term for term in terms if term.kind in ("size", "rank", "value")]
    for slot, atom in list_measured_atoms(fullest):
        if isinstance(atom, str):
            if len(choices := list_strings(measurements.calls, slot)) <= _MAX_LISTED_STRINGS:
                yield StringChoice(slot, choices)
            continue
        is_index_tensor = isinstance(atom, Operand) and atom.dtype in INDEX_DTYPES
        if not (type(atom) is int or is_index_tensor):
            continue
        elements = Elements(slot)
        minima, maxima = measurements.measure_extremes(elements)
        if is_index_tensor:
            yield Sorted(elements)
        elif np.nanmin(minima) == np.nanmax(maxima):
            continue
        if not np.isnan(minima).all() and (minimum := np.nanmin(minima)) in (0, 1):
            yield Bound(elements, ">=", int(minimum))
        for limit in limits:
            margins = measurements.measure(limit) - maxima
            margins = margins[~np.isnan(margins)]
            if limit.slot != slot and margins.size and margins.min() in (0, 1) and np.ptp(margins):
                yield Bound(elements, "<" if margins.min() else "<=", limit)
                break
