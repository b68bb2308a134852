"""Constraints on the value of an integer argument, and on the elements of a tensor."""

from collections.abc import Iterator
from math import inf
from typing import Literal

import numpy as np
from msgspec import Struct

from opconform.fuzz.operators.calls import Call, Operand, Slot, format_slot
from opconform.fuzz.operators.constraints.relations import (
    FURTHER,
    RELATIONS,
    Comparison,
    Constraint,
    Violation,
    describe_comparison,
    list_right_edits,
)
from opconform.fuzz.operators.constraints.terms import (
    Expression,
    Term,
    evaluate_expression,
    get_atom,
    is_integer_tensor,
    list_terms,
    replace_values,
)
from opconform.fuzz.operators.contents import Array, get_values
from opconform.fuzz.operators.limits import clamp_atom
from opconform.reference_impl.tensor.dtypes import DTYPES

BoundRelation = Literal["<", "<=", ">", ">="]
_FURTHER_DISTANCE = 3


class Elements(Struct, frozen=True):
    """An integer argument, all elements of a tensor, or one column of its last dim."""

    slot: Slot
    column: int | None = None

    def read_values(self, call: Call) -> Array | None:
        """Return the selected numbers of `call` as a vector, or None if there are none."""
        atom = get_atom(call, self.slot)
        if type(atom) is int and self.column is None:
            return np.array([atom], float)
        if not (isinstance(atom, Operand) and atom.numel) or DTYPES[atom.dtype].kind == "complex":
            return None
        values = get_values(atom).astype(float)
        if self.column is None:
            return values.ravel()
        has_column = len(atom.sizes) > 1 and self.column < atom.sizes[-1]
        return values[..., self.column].ravel() if has_column else None

    def write_values(self, call: Call, values: Array) -> Call | None:
        """Return `call` with `values` in place of those that `read_values` gives."""
        atom = get_atom(call, self.slot)
        if not isinstance(atom, Operand):
            return call.with_atoms({self.slot: int(values[0])})
        elements = get_values(atom).astype(float)
        if self.column is None:
            elements = values
        else:
            elements[..., self.column] = values.reshape(atom.sizes[:-1])
        literals = elements.astype(np.int64) if is_integer_tensor(atom) else elements.round(4)
        return replace_values(call, self.slot, literals)

    def __str__(self) -> str:
        name = format_slot(self.slot)
        return name if self.column is None else f"{name}[:, {self.column}]"


class Bound(Constraint, frozen=True):
    """An upper or a lower bound on each of `elements`."""

    elements: Elements
    relation: BoundRelation
    limit: Expression

    @property
    def is_upper(self) -> bool:
        return self.relation in ("<", "<=")

    @property
    def is_fixed_minimum(self) -> bool:
        return not self.is_upper and isinstance(self.limit, int)

    @property
    def _sign(self) -> int:
        return 1 if self.is_upper else -1

    def holds(self, call: Call) -> bool:
        values, limit = self.elements.read_values(call), evaluate_expression(self.limit, call)
        return values is None or limit is None or RELATIONS[self.relation](values, limit).all()

    def _measure(self, call: Call) -> tuple[Array, int] | None:
        """Return the values in `call`, and the last integer that is within the bound."""
        values, limit = self.elements.read_values(call), evaluate_expression(self.limit, call)
        if values is None or limit is None:
            return None
        return values, limit - self._sign if self.relation in ("<", ">") else limit

    def list_repairs(self, call: Call) -> Iterator[Call | None]:
        if not (measured := self._measure(call)):
            return
        values, boundary = measured
        slot = self.elements.slot
        if self.elements.column is None:  # this keeps a fill that suits any size
            interval = (-inf, boundary) if self.is_upper else (boundary, inf)
            yield call.with_atoms({slot: clamp_atom(get_atom(call, slot), *interval)})
        is_within = values * self._sign <= boundary * self._sign
        yield self.elements.write_values(call, np.where(is_within, values, boundary))

    def _replace_extreme(self, call: Call, distance: int) -> Call | None:
        """Move the most extreme value, and all at or beyond the boundary, `distance` beyond it."""
        if not (measured := self._measure(call)):
            return None
        values, boundary = measured
        is_moved = ~(values * self._sign < boundary * self._sign)
        # The last maximum or the first minimum is chosen, so that sorted values stay sorted.
        index = len(values) - 1 - values[::-1].argmax() if self.is_upper else values.argmin()
        is_moved[index] = True
        values[is_moved] = boundary + distance * self._sign
        return self.elements.write_values(call, values)

    def list_boundary_calls(self, call: Call) -> Iterator[Call | None]:
        yield self._replace_extreme(call, 0)
        if self.is_fixed_minimum:  # another check may reject the boundary itself
            yield call

    def list_violations(self, call: Call) -> Iterator[Violation]:
        yield "edit", self._replace_extreme(call, 1)
        if (self.relation, self.limit) != (">=", 1):  # 0 may be the only invalid divisor
            yield FURTHER, self._replace_extreme(call, _FURTHER_DISTANCE)
        fixed = Term("value", self.elements.slot)
        yield from list_right_edits(call, self.limit, -self._sign, fixed)

    def evaluate_limit(self, call: Call) -> object:
        return None if isinstance(self.limit, int) else evaluate_expression(self.limit, call)

    def describe_missing_check(self) -> str:
        if isinstance(self.limit, int):
            return super().describe_missing_check()
        return f"`{self.elements}` is not checked against `{self.limit}`"

    def describe_violation(self, call: Call) -> str:
        values = self.elements.read_values(call)
        assert values is not None
        extreme = f"{values.max() if self.is_upper else values.min():g}"
        value = extreme if values.size == 1 else f"{'up' if self.is_upper else 'down'} to {extreme}"
        return describe_comparison(str(self.elements), value, self.limit, call)

    def __str__(self) -> str:
        return f"{self.elements} {self.relation} {self.limit}"


class Sorted(Constraint, frozen=True):
    """The elements never decrease, as offsets do not."""

    elements: Elements

    def holds(self, call: Call) -> bool:
        values = self.elements.read_values(call)
        return values is None or bool((np.diff(values) >= 0).all())

    def list_repairs(self, call: Call) -> Iterator[Call | None]:
        if (values := self.elements.read_values(call)) is not None:
            yield self.elements.write_values(call, np.sort(values))

    def list_violations(self, call: Call) -> Iterator[Violation]:
        if (values := self.elements.read_values(call)) is not None:
            yield "reverse", self.elements.write_values(call, values[::-1])

    def describe_missing_check(self) -> str:
        return f"`{self.elements}` is not checked to be sorted"

    def describe_violation(self, call: Call) -> str:
        values = self.elements.read_values(call)
        assert values is not None
        index = int((np.diff(values) < 0).argmax())
        return f"`{self.elements}` has {values[index + 1]:g} after {values[index]:g}"

    def __str__(self) -> str:
        return f"is_sorted({self.elements})"


def get_limited_elements(constraint: Constraint) -> Elements | None:
    """Return the values whose maximum, sum or last element `constraint` limits, if any."""
    if isinstance(constraint, Bound):
        return constraint.elements if constraint.is_upper else None
    if isinstance(constraint, Comparison):
        for term in (constraint.left, *list_terms(constraint.right)):
            if term.kind in ("sum", "element"):
                return Elements(term.slot)
    return None
