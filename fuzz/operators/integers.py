"""The integers of a call, which an operator's constraints relate to one another."""

import re
from collections.abc import Mapping
from functools import cache
from math import prod

from msgspec.structs import replace

from opconform.fuzz.generators.tensor.layouts import replace_item
from opconform.fuzz.operators.calls import INEXACT_DTYPES, Atom, Call, Fill, Operand, Slot

IntegerPosition = tuple[Slot, int]
"""A slot and an axis. The axis is a dim of a tensor, or one of the two pseudo-axes below."""
SCALAR_AXIS = -1
"""The value of an integer argument."""
VALUE_BOUND_AXIS = -2
"""The upper bound on the values of an integer tensor."""
SizeStep = Mapping[IntegerPosition, int]
"""The differences between the integers of two accepted calls, divided by their common factor."""

_DIM_NAME = re.compile(r"(?:^|_)(?:dim|dimension|axis|axe)s?\d*$")
_VALUE_NAME = re.compile(
    r"(?:^|_|q)(?:min|max|zero_point|zp|seed|value|fill|ignore)(?:$|_val|_index)"
)


@cache
def is_dim_name(name: str) -> bool:
    return bool(_DIM_NAME.search(name.lower()))


@cache
def is_value_name(name: str) -> bool:
    """Return whether `name` suggests a value, such as `quant_max`, and not a size or a count."""
    return bool(_VALUE_NAME.search(name.lower())) and name.count("_") < 3


def get_integers(call: Call) -> dict[IntegerPosition, int]:
    """Return the sizes, the integer arguments and the bounds of the integer tensors of `call`."""
    integers: dict[IntegerPosition, int] = {}
    for slot, atom in call.iterate_atoms():
        if isinstance(atom, Operand):
            for axis, size in enumerate(atom.sizes):
                integers[slot, axis] = size
            is_integer_tensor = atom.dtype not in INEXACT_DTYPES and atom.dtype != "bool"
            if is_integer_tensor and atom.fill.kind != "given":
                integers[slot, VALUE_BOUND_AXIS] = int(atom.fill.high)
        elif type(atom) is int:
            integers[slot, SCALAR_AXIS] = atom
    return integers


def get_integer_lists(call: Call) -> dict[str, tuple[int, ...]]:
    """Return the non-empty lists of integers among the arguments of `call`, by name."""
    lists = {name: value for name, value in call.arguments.items() if isinstance(value, tuple)}
    return {
        name: integers
        for name, items in lists.items()
        if (integers := tuple(item for item in items if type(item) is int))
    }


def replace_integers(call: Call, changes: Mapping[IntegerPosition, int]) -> Call:
    operands = call.operands
    atoms: dict[Slot, Atom] = {}
    for (slot, axis), value in changes.items():
        if axis == SCALAR_AXIS:
            atoms[slot] = value
            continue
        operand = operands[slot]
        if axis == VALUE_BOUND_AXIS:
            fill = replace(operand.fill, low=min(operand.fill.low, value), high=value)
            operand = replace(operand, fill=fill)
        else:
            operand = replace(operand, sizes=replace_item(operand.sizes, axis, max(value, 0)))
        atoms[slot] = operands[slot] = operand
    return call.with_atoms(atoms)


def derive_integers(
    integers: Mapping[IntegerPosition, int], old: int, new: int
) -> dict[IntegerPosition, int]:
    """Return the values that keep `integers` in their relation to `old` when it becomes `new`.

    The relations are equality, a difference of 1 and an integer ratio. Others are left out.
    """
    derived = {}
    for position, value in integers.items():
        if value == old:
            derived[position] = new
        elif value == old + 1:
            derived[position] = new + 1
        elif old and value > 1 and (value % old == 0 or old % value == 0):
            if value * new % old == 0:
                derived[position] = value * new // old
        elif value == old - 1 and value > 0:
            derived[position] = new - 1
    return derived


def estimate_cost(call: Call) -> tuple[int, int]:
    """Return the element count of the largest tensor of `call`, and a bound on its work."""
    max_numel, work_factor = 1, 1
    broadcast_sizes: dict[int, int] = {}
    for name, value in call.arguments.items():
        for atom in value if isinstance(value, tuple) else (value,):
            if type(atom) is Operand:
                numel, axis = 1, len(atom.sizes)
                for size in atom.sizes:
                    axis -= 1
                    if size > 1:
                        numel *= size
                        if axis not in broadcast_sizes:
                            broadcast_sizes[axis] = size
                if numel > max_numel:
                    max_numel = numel
            elif type(atom) is int and abs(atom) > 2 and not is_value_name(name):
                work_factor *= abs(atom)
    return max_numel, max(max_numel, prod(broadcast_sizes.values())) * work_factor


def clamp_indices(call: Call) -> Call:
    """Make each index tensor of `call` valid for every dim of the other tensors.

    This lets the search continue on an operator that crashes for an index out of range.
    """
    operands = call.operands
    index_operands = {
        slot: operand
        for slot, operand in operands.items()
        if operand.dtype in ("int32", "int64")
        and operand.fill.kind not in ("sorted", "even", "given")
    }
    other_sizes = [
        size for slot in operands if slot not in index_operands for size in operands[slot].sizes
    ]
    bound = min(other_sizes, default=1)
    clamped: dict[Slot, Atom] = {}
    for slot, operand in index_operands.items():
        fill = operand.fill
        exclusive_high = fill.high + 1 if fill.is_constant else fill.high
        if fill.low < 0 or exclusive_high > bound:
            clamped[slot] = replace(operand, fill=Fill("whole", 0, bound, fill.seed))
    return call.with_atoms(clamped)
