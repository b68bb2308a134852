"""Index tensors for a resized call that are valid whatever sizes bound those of the original."""

from math import prod

import numpy as np
from msgspec.structs import replace

from opconform.fuzz.operators.calls import Atom, Call, Fill, Operand, Slot
from opconform.fuzz.operators.contents import Array, compute_unrounded_values, make_literal_fill
from opconform.fuzz.operators.integers import VALUE_BOUND_AXIS, get_integers

_MAX_LITERAL_VALUES = 128
_MAX_INSPECTED_ELEMENTS = 2**16
_MIN_DISTINCT_VALUES = 3


def fit_indices(original: Call, resized: Call) -> Call | None:
    """Return `resized` with the indices of `original` adapted to its sizes, if that is possible."""
    old, new = get_integers(original), get_integers(resized)
    size_changes = {
        (old[position], new[position])
        for position in old.keys() & new.keys()
        if position[1] != VALUE_BOUND_AXIS and old[position] > 0
    }
    is_unchanged = all(before == after for before, after in size_changes)
    operands: dict[Slot, Atom] = {}
    for slot, operand in resized.operands.items():
        source = original.operands.get(slot)
        if source and source.dtype in ("int32", "int64") and source.numel:
            fill = source.fill if is_unchanged else _fit_fill(source, operand.numel, size_changes)
            if not fill:
                return None
            operands[slot] = replace(operand, fill=fill)
    return resized.with_atoms(operands)


def _fit_fill(source: Operand, count: int, size_changes: set[tuple[int, int]]) -> Fill | None:
    if source.numel > _MAX_INSPECTED_ELEMENTS:
        source = replace(source, sizes=(_MAX_INSPECTED_ELEMENTS,), layout=None)
    values = compute_unrounded_values(source).ravel()
    if len(source.sizes) == 1 and values.size > 1 and count:
        new_sizes = dict(sorted(size_changes, reverse=True))
        if values[0] == 0 and (np.diff(values) >= 0).all() and values[-1] in new_sizes:
            total = new_sizes[values[-1]]
            return Fill("even", 0, total) if total >= count - 1 > 0 else None
        if values.min() > 0 and values.sum() in new_sizes and count <= _MAX_INSPECTED_ELEMENTS:
            total = new_sizes[values.sum()]
            lengths = np.diff(np.linspace(0, total, count + 1).astype(np.int64))
            return make_literal_fill(lengths) if total >= count else None
        if values[0] == 0 and (np.diff(values) >= 0).all() and values.size >= _MIN_DISTINCT_VALUES:
            return _fit_offsets(values, count, size_changes)
    return _fit_bounded_values(values, count, size_changes)


def _fit_offsets(values: Array, count: int, size_changes: set[tuple[int, int]]) -> Fill | None:
    """Keep the sorted `values` sorted, with a constant step. Sizes may bound it or the total."""
    step = min(int(np.diff(values).max()), _find_bound(np.diff(values), size_changes) - 1)
    step = min(step, (_find_bound(values, size_changes) - 1) // max(count - 1, 1))
    return Fill("even", 0, step * (count - 1)) if step > 0 else None


def _find_bound(values: Array, size_changes: set[tuple[int, int]]) -> int:
    """Return a limit below each size that bounds `values`, and each product of smaller sizes."""
    maximum = max(int(values.max()), 0)
    ratio = prod(min(after / before, 1) for before, after in size_changes if before < maximum)
    exact_bounds = [after for before, after in size_changes if before == maximum + 1]
    bounds = [after + (before == maximum) for before, after in size_changes if before >= maximum]
    return min([*bounds, *(exact_bounds or [int((maximum + 1) * ratio)])])


def _fit_bounded_values(
    values: Array, count: int, size_changes: set[tuple[int, int]]
) -> Fill | None:
    low, bound = int(values.min(initial=1, where=values >= 0)), _find_bound(values, size_changes)
    if bound <= low:
        return None
    if len(np.unique(values)) == values.size >= _MIN_DISTINCT_VALUES and values.min() >= 0:
        return Fill("distinct", low, bound) if bound - low >= count else None
    values = values[:_MAX_LITERAL_VALUES]
    # A negative value, such as an index to ignore, keeps its meaning.
    return make_literal_fill(np.where(values < 0, values, low + (values - low) % (bound - low)))
