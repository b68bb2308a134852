"""The base class of constraints, and the constraints on sizes, ranks, dtypes and strings."""

import operator
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from opconform.fuzz.operators.calls import Call, Operand, Slot, format_slot
from opconform.fuzz.operators.constraints.terms import (
    Expression,
    Term,
    evaluate_expression,
    get_atom,
    list_terms,
)
from opconform.fuzz.operators.dictionary import COMMON_DTYPES
from opconform.fuzz.operators.integers import replace_integers
from opconform.fuzz.operators.mutator import change_dtype
from opconform.reference_impl.tensor.dtypes import DTYPES

Relation = Literal["==", "<", "<=", ">", ">="]
RELATIONS = {
    "==": operator.eq, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge
}  # fmt: skip
Violation = tuple[str, Call | None]
"""The name of a way to violate a constraint, and the call that results, if there is one."""
FURTHER = "further beyond the boundary"
LIMIT_EDIT = "edit the limit"
WITH_EQUAL_INTEGERS = " with equal integers"
UNKNOWN_CHOICE = "unknown"
_MAX_GROWTH = 8


class Constraint(Struct, frozen=True):
    """A condition on a call. `str` gives the text that settings and baselines store."""

    def holds(self, call: Call) -> bool:
        """Return whether `call` meets the condition, as it does if it lacks an argument of it."""
        return True

    def list_repairs(self, call: Call) -> Iterator[Call | None]:
        """Yield edits of `call`, which violates the condition, that are likely to meet it."""
        yield from ()

    def list_boundary_calls(self, call: Call) -> Iterator[Call | None]:
        """Yield edits of `call` that meet the condition, and that a minimal edit would not."""
        if self.holds(call):
            yield call
        else:
            yield from self.list_repairs(call)

    def list_violations(self, call: Call) -> Iterator[Violation]:
        """Yield minimal edits of the boundary `call` that are likely to violate the condition."""
        yield from ()

    def evaluate_limit(self, call: Call) -> object:
        """Return the value in `call` that the condition compares with, or None if it is fixed."""
        return None

    def describe_missing_check(self) -> str:
        return f"`{self}` is not checked"

    def describe_violation(self, call: Call) -> str:
        """Return the values with which `call` violates the condition."""
        return f"`{self}` is false"


def list_right_edits(
    call: Call, right: Expression, sign: int, fixed: Expression
) -> Iterator[Violation]:
    """Yield `call` with `right` raised or lowered, by `sign`, through each of its terms."""
    old = evaluate_expression(right, call)
    for term in list_terms(right):
        start = term.evaluate(call)
        if old is None or start is None:
            return
        for step in (*range(sign, sign * _MAX_GROWTH, sign), -sign):
            edited = term.assign(call, start + step) if start + step > 0 else None
            new = evaluate_expression(right, edited) if edited else None
            if new is not None and (new - old) * sign > 0:
                yield f"{LIMIT_EDIT} {term}", edited
                yield (
                    f"{LIMIT_EDIT} {term}{WITH_EQUAL_INTEGERS}",
                    term.assign_equal_integers(call, start + step, fixed),
                )
                break


class Comparison(Constraint, frozen=True):
    """A size, a rank, a length, a sum or an element, compared with an expression."""

    left: Term
    relation: Relation
    right: Expression

    @property
    def is_fixed_minimum(self) -> bool:
        return self.relation == ">=" and isinstance(self.right, int)

    def holds(self, call: Call) -> bool:
        left, right = self.left.evaluate(call), evaluate_expression(self.right, call)
        return left is None or right is None or RELATIONS[self.relation](left, right)

    def _get_boundary(self, call: Call) -> int | None:
        right = evaluate_expression(self.right, call)
        if right is None or self.left.evaluate(call) is None:
            return None
        return right + {"<": -1, ">": 1}.get(self.relation, 0)

    def list_repairs(self, call: Call) -> Iterator[Call | None]:
        boundary, left = self._get_boundary(call), self.left.evaluate(call)
        if boundary is None or left is None:
            return
        yield self.left.assign(call, boundary)
        yield self.left.assign_equal_integers(call, boundary, self.right)
        for term in list_terms(self.right):  # this solves for a term whose coefficient is 1
            value = (term.evaluate(call) or 0) + left - boundary
            yield term.assign(call, value)
            yield term.assign_equal_integers(call, value, self.left)

    def list_boundary_calls(self, call: Call) -> Iterator[Call | None]:
        if (boundary := self._get_boundary(call)) is not None:
            if self.left.evaluate(call) == boundary:
                yield call
            else:
                yield from self.list_repairs(call)
                if self.is_fixed_minimum and self.left.kind == "length":
                    yield call  # another check may reject the boundary itself

    def list_violations(self, call: Call) -> Iterator[Violation]:
        if (boundary := self._get_boundary(call)) is None:
            return
        sign = 1 if self.relation in ("<", "<=") else -1
        is_count = self.left.kind in ("size", "numel")
        # Emptiness is never a constraint, so no size is lowered to 0.
        if boundary + sign > 0 or not is_count:
            yield "edit", self.left.assign(call, boundary + sign)
            yield (
                f"edit{WITH_EQUAL_INTEGERS}",
                self.left.assign_equal_integers(call, boundary + sign, self.right),
            )
        if boundary + 2 * sign > 0:
            yield FURTHER, self.left.assign(call, boundary + 2 * sign)
        if isinstance(self.right, int) and self.relation == "==":
            yield "opposite", self.left.assign(call, boundary - sign)
            yield "further opposite", self.left.assign(call, boundary - 2 * sign)
        yield from list_right_edits(call, self.right, -sign, self.left)

    def evaluate_limit(self, call: Call) -> object:
        return None if isinstance(self.right, int) else evaluate_expression(self.right, call)

    def describe_missing_check(self) -> str:
        if isinstance(self.right, int):
            return super().describe_missing_check()
        return f"`{self.left}` is not checked against `{self.right}`"

    def describe_violation(self, call: Call) -> str:
        return describe_comparison(str(self.left), self.left.evaluate(call), self.right, call)

    def __str__(self) -> str:
        return f"{self.left} {self.relation} {self.right}"


def describe_comparison(left: str, value: object, right: Expression, call: Call) -> str:
    if isinstance(right, int):
        return f"`{left}` is {value}"
    return f"`{left}` is {value} and `{right}` is {evaluate_expression(right, call)}"


class SameShape(Constraint, frozen=True):
    slot: Slot
    other: Slot

    def _get_operands(self, call: Call) -> tuple[Operand, Operand] | None:
        first, second = get_atom(call, self.slot), get_atom(call, self.other)
        return (
            (first, second) if isinstance(first, Operand) and isinstance(second, Operand) else None
        )

    def holds(self, call: Call) -> bool:
        operands = self._get_operands(call)
        return not operands or operands[0].sizes == operands[1].sizes

    def list_repairs(self, call: Call) -> Iterator[Call | None]:
        if operands := self._get_operands(call):
            first, second = operands
            yield call.with_atoms({self.slot: replace(first, sizes=second.sizes)})
            yield call.with_atoms({self.other: replace(second, sizes=first.sizes)})

    def list_violations(self, call: Call) -> Iterator[Violation]:
        if operands := self._get_operands(call):
            for dim, size in enumerate(operands[0].sizes):
                if size > 1:
                    yield f"shorten {dim}", replace_integers(call, {(self.slot, dim): size - 1})
                yield f"{LIMIT_EDIT} {dim}", replace_integers(call, {(self.other, dim): size + 1})

    def evaluate_limit(self, call: Call) -> object:
        return call.operands[self.other].sizes

    def describe_missing_check(self) -> str:
        first, second = format_slot(self.slot), format_slot(self.other)
        return f"`{first}.shape` is not checked against `{second}.shape`"

    def describe_violation(self, call: Call) -> str:
        return " and ".join(
            f"`{format_slot(slot)}.shape` is {list(call.operands[slot].sizes)}"
            for slot in (self.slot, self.other)
        )

    def __str__(self) -> str:
        return f"{format_slot(self.slot)}.shape == {format_slot(self.other)}.shape"


class DtypeChoice(Constraint, frozen=True):
    slot: Slot
    dtypes: tuple[str, ...] = ()
    other: Slot | None = None
    """If set, the dtype of this tensor is the only choice."""

    def _list_dtypes(self, call: Call) -> tuple[str, ...]:
        other = self.other and get_atom(call, self.other)
        return (other.dtype,) if isinstance(other, Operand) else self.dtypes

    def holds(self, call: Call) -> bool:
        operand, dtypes = get_atom(call, self.slot), self._list_dtypes(call)
        return not (isinstance(operand, Operand) and dtypes) or operand.dtype in dtypes

    def list_repairs(self, call: Call) -> Iterator[Call | None]:
        for dtype in self._list_dtypes(call):
            yield call.with_atoms({self.slot: change_dtype(call.operands[self.slot], dtype)})

    def list_violations(self, call: Call) -> Iterator[Violation]:
        """Yield narrower dtypes, which a kernel that ignores the dtype reads beyond."""
        if isinstance(operand := get_atom(call, self.slot), Operand):
            itemsize = DTYPES[operand.dtype].itemsize
            narrower = [dtype for dtype in COMMON_DTYPES if DTYPES[dtype].itemsize < itemsize]
            for dtype in (narrower or COMMON_DTYPES)[:4]:
                yield dtype, call.with_atoms({self.slot: change_dtype(operand, dtype)})

    def describe_violation(self, call: Call) -> str:
        slots = filter(None, (self.slot, self.other))
        return " and ".join(
            f"`{format_slot(slot)}` is {call.operands[slot].dtype}" for slot in slots
        )

    def __str__(self) -> str:
        name = f"{format_slot(self.slot)}.dtype"
        if self.other:
            return f"{name} == {format_slot(self.other)}.dtype"
        if len(self.dtypes) == 1:
            return f"{name} == {self.dtypes[0]}"
        return f"{name} in [{', '.join(self.dtypes)}]"


class StringChoice(Constraint, frozen=True):
    slot: Slot
    choices: tuple[str, ...]

    def holds(self, call: Call) -> bool:
        atom = get_atom(call, self.slot)
        return not isinstance(atom, str) or atom in self.choices

    def list_repairs(self, call: Call) -> Iterator[Call | None]:
        yield from (call.with_atoms({self.slot: choice}) for choice in self.choices)

    def list_violations(self, call: Call) -> Iterator[Violation]:
        if isinstance(get_atom(call, self.slot), str):
            yield UNKNOWN_CHOICE, call.with_atoms({self.slot: UNKNOWN_CHOICE})

    def describe_violation(self, call: Call) -> str:
        return f"`{format_slot(self.slot)}` is {get_atom(call, self.slot)!r}"

    def __str__(self) -> str:
        return f"{format_slot(self.slot)} in {list(self.choices)}"
