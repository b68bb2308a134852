"""The integer quantities of a call that constraints relate, and arithmetic on them."""

import operator
from collections.abc import Iterator
from itertools import cycle, islice
from typing import Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from opconform.fuzz.operators.calls import Atom, Call, Operand, Slot, format_slot
from opconform.fuzz.operators.contents import Array, get_values, make_literal_fill
from opconform.fuzz.operators.integers import (
    SCALAR_AXIS,
    IntegerPosition,
    get_integers,
    replace_integers,
)
from opconform.reference_impl.tensor.dtypes import DTYPES

TermKind = Literal["size", "numel", "rank", "length", "value", "sum", "element"]
OperationSymbol = Literal["+", "-", "*", "//"]
INDEX_DTYPES = ("int32", "int64")
_MAX_LITERAL_ELEMENTS = 1024
MAX_RANK = 6
_MAX_LIST_LENGTH = 16
_MAX_LISTED_ITEMS = 8
"""Later items of a list, which only an example can have, get no terms."""
_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv}


def get_atom(call: Call, slot: Slot) -> Atom:
    """Return the atom in `slot`, or None if `call` has none there."""
    name, index = slot
    value = call.arguments.get(name)
    if isinstance(value, tuple):
        return value[index] if 0 <= index < len(value) else None
    return value if index < 0 else None


def is_integer_tensor(operand: Operand) -> bool:
    return DTYPES[operand.dtype].kind in ("signed", "byte", "wide-unsigned")


def replace_values(call: Call, slot: Slot, values: Array) -> Call | None:
    """Give the tensor in `slot` the literal `values`, unless there are too many."""
    if values.size > _MAX_LITERAL_ELEMENTS:
        return None
    return call.with_atoms({slot: replace(call.operands[slot], fill=make_literal_fill(values))})


class Term(Struct, frozen=True, cache_hash=True):
    """One integer property of one argument."""

    kind: TermKind
    slot: Slot
    index: int = 0
    """The dim of a size, or the flat index of an element. Either may be negative."""

    def evaluate(self, call: Call) -> int | None:
        """Return the value for `call`, or None if its argument lacks the property."""
        if self.kind == "length":
            items = call.arguments.get(self.slot[0])
            return len(items) if isinstance(items, tuple) else None
        atom = get_atom(call, self.slot)
        if self.kind == "value":
            return atom if type(atom) is int else None
        if not isinstance(atom, Operand):
            return None
        rank = len(atom.sizes)
        if self.kind == "size":
            return atom.sizes[self.index] if -rank <= self.index < rank else None
        if self.kind in ("numel", "rank"):
            return atom.numel if self.kind == "numel" else rank
        if not is_integer_tensor(atom):
            return None
        values = get_values(atom)
        if self.kind == "sum":
            return int(values.sum(dtype=np.int64))
        return int(values.flat[self.index]) if -values.size <= self.index < values.size else None

    def get_position(self, call: Call) -> IntegerPosition | None:
        """Return the integer of `call` that determines this term by itself, if one does."""
        atom = get_atom(call, self.slot)
        if self.kind == "value":
            return self.slot, SCALAR_AXIS
        if isinstance(atom, Operand) and self.kind == "size":
            return self.slot, self.index % len(atom.sizes)
        if isinstance(atom, Operand) and self.kind == "numel" and len(atom.sizes) == 1:
            return self.slot, 0
        return None

    def assign(self, call: Call, value: int) -> Call | None:
        """Return `call` with `value` for this term, which it must have, or None if impossible."""
        if value < 0 and self.kind not in ("value", "element"):
            return None
        if position := self.get_position(call):
            return replace_integers(call, {position: value})
        if self.kind == "length":
            items = call.arguments[self.slot[0]]
            if not (isinstance(items, tuple) and items and value <= _MAX_LIST_LENGTH):
                return None
            return call.with_argument(self.slot[0], tuple(islice(cycle(items), value)))
        operand = call.operands[self.slot]
        if self.kind == "rank":
            sizes = ((3,) * value + operand.sizes)[len(operand.sizes) :]
            is_allowed = value <= MAX_RANK
            return (
                call.with_atoms({self.slot: replace(operand, sizes=sizes)}) if is_allowed else None
            )
        if self.kind == "numel":
            sizes = (*[1] * (len(operand.sizes) - 1), value)
            return call.with_atoms({self.slot: replace(operand, sizes=sizes)})
        values = get_values(operand).astype(np.int64).ravel()
        if not values.size:
            return None
        if self.kind == "sum":
            return replace_values(call, self.slot, _rescale_sum(values, value))
        return replace_values(call, self.slot, _replace_element(values, self.index, value))

    def assign_equal_integers(self, call: Call, value: int, fixed: "Expression") -> Call | None:
        """Like `assign`, also for the integers that equal this term, except those in `fixed`."""
        if not (position := self.get_position(call)) or value < 0:
            return None
        fixed_positions = {term.get_position(call) for term in list_terms(fixed)}
        integers = get_integers(call)
        changes = {
            other: value
            for other, integer in integers.items()
            if integer == integers[position]
            and other[1] >= SCALAR_AXIS
            and other not in fixed_positions
        }
        return replace_integers(call, changes) if len(changes) > 1 else None

    def __str__(self) -> str:
        name = format_slot(self.slot)
        return {
            "size": f"{name}.size({self.index})",
            "numel": f"{name}.numel()",
            "rank": f"{name}.dim()",
            "length": f"len({name})",
            "value": name,
            "sum": f"{name}.sum()",
            "element": f"{name}[{self.index}]",
        }[self.kind]


def _rescale_sum(values: Array, total: int) -> Array:
    """Return non-negative integers in about the proportions of `values`, whose sum is `total`."""
    cumulative = np.cumsum(np.abs(values) if values.any() else np.ones_like(values))
    rescaled: Array = np.diff(cumulative * total // cumulative[-1], prepend=0)
    return rescaled


def _replace_element(values: Array, index: int, value: int) -> Array:
    """Return `values` with `value` at `index`. They stay sorted if they were."""
    is_sorted = (np.diff(values) >= 0).all()
    values[index] = value
    if is_sorted:
        values[:index] = np.minimum(values[:index], value)
        values[index:] = np.maximum(values[index:], value)
    return values


class Operation(Struct, frozen=True, cache_hash=True):
    symbol: OperationSymbol
    left: "Expression"
    right: "Expression"

    def __str__(self) -> str:
        is_product = self.symbol in ("*", "//")
        left, right = str(self.left), str(self.right)
        if is_product and isinstance(self.left, Operation) and self.left.symbol in ("+", "-"):
            left = f"({left})"
        is_negation = (self.symbol, self.left) == ("-", 0)
        if isinstance(self.right, Operation) and (
            is_product or is_negation or self.right.symbol in ("+", "-")
        ):
            right = f"({right})"
        return f"-{right}" if is_negation else f"{left} {self.symbol} {right}"


Expression = int | Term | Operation


def evaluate_expression(expression: Expression, call: Call) -> int | None:
    """Return the value of `expression`, or None if `call` lacks a term or a divisor is 0."""
    if isinstance(expression, int):
        return expression
    if isinstance(expression, Term):
        return expression.evaluate(call)
    left = evaluate_expression(expression.left, call)
    right = evaluate_expression(expression.right, call)
    if left is None or right is None or (expression.symbol == "//" and not right):
        return None
    return int(_OPERATIONS[expression.symbol](left, right))


def list_terms(expression: Expression) -> Iterator[Term]:
    if isinstance(expression, Term):
        yield expression
    elif isinstance(expression, Operation):
        yield from list_terms(expression.left)
        yield from list_terms(expression.right)


def list_measured_atoms(call: Call) -> Iterator[tuple[Slot, Atom]]:
    """Yield the atoms of `call` on which constraints are inferred."""
    return ((slot, atom) for slot, atom in call.iterate_atoms() if slot[1] < _MAX_LISTED_ITEMS)


def list_call_terms(call: Call) -> Iterator[Term]:
    """Yield the terms that `call` has, those that read most naturally first."""
    atoms = list(list_measured_atoms(call))
    operands = [(slot, atom) for slot, atom in atoms if isinstance(atom, Operand)]
    for slot, operand in operands:
        yield from (Term("size", slot, dim) for dim in range(len(operand.sizes)))
    yield from (Term("value", slot) for slot, atom in atoms if type(atom) is int)
    for name, value in call.arguments.items():
        if isinstance(value, tuple):
            yield Term("length", (name, -1))
    for slot, operand in operands:
        yield from (Term("size", slot, -dim) for dim in (1, 2) if dim <= len(operand.sizes))
        yield from (Term("numel", slot), Term("rank", slot))
        if operand.dtype in INDEX_DTYPES and operand.numel:
            yield from (Term("element", slot, -1), Term("sum", slot))
