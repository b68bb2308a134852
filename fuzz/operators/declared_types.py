"""Edits that keep a call within the dtypes and the roles that its schema declares."""

from math import prod

from msgspec.structs import replace

from opconform.fuzz.operators.calls import Atom, Call, Fill, Operand, OperatorSchema, Slot
from opconform.fuzz.operators.contents import compute_unrounded_values
from opconform.fuzz.operators.mutator import change_dtype

_MAX_LITERAL_COUNT = 12
_MAX_LITERAL_PRODUCT = 2**16
_SAFE_MAGNITUDE = 2


def conform_call(operator: OperatorSchema, call: Call, parent: Call | None = None) -> Call:
    """Give the tensors of `call` declared dtypes, one for each type variable.

    A dtype in which `call` differs from `parent` is given to the others of its variable.
    """
    for parameter in operator.parameters:  # None and an absent argument would be distinct calls
        if parameter.has_default and call.arguments.get(parameter.name, ()) is parameter.default:
            call = call.without_argument(parameter.name)
    operands, old_operands = call.operands, parent.operands if parent else {}
    parameters = {parameter.name: parameter for parameter in operator.parameters}
    bindings: dict[str, str] = {}
    for slot, operand in operands.items():
        parameter, old = parameters[slot[0]], old_operands.get(slot)
        is_changed = old is not None and old.dtype != operand.dtype
        is_free = is_changed or parameter.type_variable not in bindings
        if parameter.type_variable and operand.dtype in parameter.dtypes and is_free:
            bindings[parameter.type_variable] = operand.dtype
    edits: dict[Slot, Atom] = {}
    for slot, operand in operands.items():
        parameter, edited = parameters[slot[0]], operand
        dtype = bindings.get(parameter.type_variable, operand.dtype)
        if parameter.dtypes and dtype not in parameter.dtypes:
            dtype = parameter.dtypes[0]
        if dtype != operand.dtype:
            edited = change_dtype(operand, dtype)
        if parameter.holds_sizes:
            edited = _make_literal(edited)
        if edited is not operand:
            edits[slot] = edited
    return call.with_atoms(edits)


def _make_literal(operand: Operand) -> Operand:
    """List the values of a tensor of sizes, reduced if they could describe a huge result."""
    if not operand.numel:
        return replace(operand, fill=Fill())
    if operand.numel > _MAX_LITERAL_COUNT:
        operand = replace(operand, sizes=(_MAX_LITERAL_COUNT,))
    values = compute_unrounded_values(replace(operand, dtype="int64")).ravel().tolist()
    if prod(abs(value) or 1 for value in values) > _MAX_LITERAL_PRODUCT:
        values = [max(-_SAFE_MAGNITUDE, min(value, _SAFE_MAGNITUDE)) for value in values]
    return replace(operand, fill=Fill("given", values=tuple(values)))
