"""Selecting one constraint for each check that a maintainer would add."""

from collections.abc import Iterable

from opconform.fuzz.operators.constraints.bounds import Bound, Sorted
from opconform.fuzz.operators.constraints.opaque import SufficientSize, ValuesInRange
from opconform.fuzz.operators.constraints.relations import Comparison, Constraint, SameShape
from opconform.fuzz.operators.constraints.terms import list_terms


def select_primary_constraints(constraints: Iterable[Constraint]) -> list[Constraint]:
    """Return `constraints` without those that the check of another one would cover.

    The range and the order of an argument's values are one check, which its upper bound stands
    for. So is the shape of a tensor relative to one other argument.
    """
    selected: list[Constraint] = []
    covered: set[object] = set()
    for constraint in sorted(constraints, key=_is_secondary):
        subject, counterpart = _get_subject(constraint), _get_counterpart(constraint)
        if (subject if _is_secondary(constraint) else (subject, counterpart)) not in covered:
            selected.append(constraint)
            covered |= {subject, (subject, counterpart)}
    return selected


def _is_secondary(constraint: Constraint) -> bool:
    if isinstance(constraint, Bound):
        return not constraint.is_upper
    return isinstance(constraint, Sorted | SufficientSize | ValuesInRange)


def _get_subject(constraint: Constraint) -> object:
    """Return the argument that `constraint` restricts, and whether its values or its shape."""
    match constraint:
        case Bound(elements) | Sorted(elements):
            return "values", elements.slot[0]
        case ValuesInRange(slot):
            return "values", slot[0]
        case SufficientSize(slot) | SameShape(slot):
            return "shape", slot[0]
        case Comparison(left):
            return "values" if left.kind in ("sum", "element", "value") else "shape", left.slot[0]
    return constraint


def _get_counterpart(constraint: Constraint) -> frozenset[str]:
    """Return the names of the arguments that `constraint` compares its subject with."""
    match constraint:
        case Bound(_, _, expression) | Comparison(_, _, expression):
            return frozenset(term.slot[0] for term in list_terms(expression))
        case SameShape(_, other):
            return frozenset([other[0]])
    return frozenset()
