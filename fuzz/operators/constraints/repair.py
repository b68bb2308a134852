"""Editing a call until it meets a set of constraints."""

from collections.abc import Callable, Sequence

from opconform.fuzz.operators.calls import Call
from opconform.fuzz.operators.constraints.relations import Constraint
from opconform.fuzz.operators.integers import estimate_cost
from opconform.fuzz.source import Source

_MAX_PASSES = 3
_MAX_GROWN_ELEMENTS = 2**17
_MAX_ELEMENTS = 2**20


def meets_constraints(call: Call, constraints: Sequence[Constraint]) -> bool:
    return all(constraint.holds(call) for constraint in constraints)


def repair_call(
    call: Call,
    constraints: Sequence[Constraint],
    is_allowed: Callable[[Call], bool] = lambda _: True,
    source: Source | None = None,
) -> Call | None:
    """Return `call` edited to meet `constraints`, or None if that fails.

    Each edit is the first that `is_allowed`, or with a `source` sometimes a later one.
    """
    # An edit such as `x.size(0) == y.sum()` can make a tensor too large to compute.
    max_numel = max(estimate_cost(call)[0], _MAX_GROWN_ELEMENTS)
    if max_numel > _MAX_ELEMENTS:
        return None
    for _ in range(_MAX_PASSES):
        has_changed = False
        for constraint in constraints:
            if constraint.holds(call):
                continue
            repairs = (
                repair
                for repair in constraint.list_repairs(call)
                if repair and estimate_cost(repair)[0] <= max_numel
                if constraint.holds(repair) and is_allowed(repair)
            )
            if not (first := next(repairs, None)):
                return None
            call = source.choice([first, *repairs]) if source and source.chance(0.5) else first
            has_changed = True
        if not has_changed:
            return call
    return call if meets_constraints(call, constraints) else None
