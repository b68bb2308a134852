"""The edge cases of a call whose dtypes are declared, which are few enough to run them all."""

from collections.abc import Iterator, Sequence
from itertools import islice

from msgspec.structs import replace

from opconform.fuzz.generators.tensor.layouts import replace_item
from opconform.fuzz.operators.calls import (
    INEXACT_DTYPES,
    Atom,
    Call,
    Fill,
    Operand,
    OperatorParameter,
    OperatorSchema,
    Slot,
)
from opconform.fuzz.operators.integer_lists import get_integer_lists, replace_integer_list
from opconform.fuzz.operators.integers import get_integers, replace_integers
from opconform.fuzz.operators.mutator import change_dtype

_OUT_OF_RANGE = 40
_EDGE_INTEGERS = (0, -1, _OUT_OF_RANGE, -_OUT_OF_RANGE)
_SCALAR_EDGES: dict[str, tuple[Atom, ...]] = {
    "int": (1, *_EDGE_INTEGERS), "float": (0.0, -1.0), "str": ("",), "bool": (False, True),
}  # fmt: skip
_MAX_CHOICES = 8


def list_declared_edges(
    operator: OperatorSchema, call: Call, names: Sequence[str]
) -> Iterator[Call]:
    """Yield `call` with one of the arguments in `names` at an edge."""
    lists = get_integer_lists(call)
    for parameter in map(operator.get_parameter, names):
        name = parameter.name
        value = call.arguments.get(name)
        if parameter.has_default and value is not None:
            yield call.without_argument(name)
        if items := lists.get((name, -1)):
            variants = [(edge, *items[1:]) for edge in _EDGE_INTEGERS]
            variants += [(*items[:-1], edge) for edge in _EDGE_INTEGERS[:3]]
            for variant in dict.fromkeys((*variants, items[1:], (*items, *items), ())):
                yield replace_integer_list(call, name, variant)
        elif isinstance(value, tuple):
            yield from (call.with_argument(name, items) for items in (value[1:], value * 2, ()))
        elif parameter.kind != "Tensor":
            yield from _list_scalar_edges(call, parameter)
    for slot, operand in call.operands.items():
        if slot[0] in names and slot[1] < 1:
            yield from _list_shape_edges(call, slot, operand)
            yield from _list_value_edges(call, slot, operand, operator.get_parameter(slot[0]))


def list_degenerate_calls(call: Call) -> Iterator[Call]:
    """Yield `call` with its first tensor empty in each dim, of rank 0, and with a NaN."""
    for slot, operand in islice(call.operands.items(), 1):
        sizes = operand.sizes
        for axis in range(len(sizes)):
            yield call.with_atoms({slot: replace(operand, sizes=replace_item(sizes, axis, 0))})
        yield call.with_atoms({slot: replace(operand, sizes=())})
        if operand.dtype in INEXACT_DTYPES:
            fill = replace(operand.fill, special_value="nan")
            yield call.with_atoms({slot: replace(operand, fill=fill)})


def _list_scalar_edges(call: Call, parameter: OperatorParameter) -> Iterator[Call]:
    if parameter.kind == "bool" and parameter.choices:  # a flag that is stored as an integer
        yield call.with_argument(parameter.name, 2)
    value: Atom
    for value in dict.fromkeys(
        (*_SCALAR_EDGES.get(parameter.kind, ()), *parameter.choices[:_MAX_CHOICES])
    ):
        if value != parameter.default:
            yield call.with_argument(parameter.name, (value,) if parameter.is_list else value)


def _list_shape_edges(call: Call, slot: Slot, operand: Operand) -> Iterator[Call]:
    sizes = operand.sizes
    shapes = [(), (0,), (1,), sizes[1:], sizes[:-1], (*sizes, 2)]
    for axis, size in enumerate(sizes):
        shapes += [replace_item(sizes, axis, other) for other in (0, size - 1, size + 1)]
        integers = get_integers(call).items()
        equal = [position for position, value in integers if position[1] >= 0 and value == size]
        yield replace_integers(call, dict.fromkeys(equal, 0))
    for shape in dict.fromkeys(shapes):
        yield call.with_atoms({slot: replace(operand, sizes=shape)})


def _list_value_edges(
    call: Call, slot: Slot, operand: Operand, parameter: OperatorParameter
) -> Iterator[Call]:
    for dtype in parameter.dtypes:
        yield call.with_atoms({slot: change_dtype(operand, dtype)})
    if parameter.holds_sizes or operand.dtype == "bool":
        return
    fills = [Fill("uniform", value, value) for value in _EDGE_INTEGERS]
    if operand.dtype in INEXACT_DTYPES:
        fills[2:] = [replace(operand.fill, special_value=name) for name in ("nan", "inf")]
        fills.append(Fill("uniform", -1e30, 1e30))
    yield from (call.with_atoms({slot: replace(operand, fill=fill)}) for fill in fills)
