"""The edge cases of accepted calls, listed in full for an operator that has a specification.

A search samples them. The specification says which are valid, so trying all of them is cheap, and
makes the results depend little on the seed.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations, count, islice, product

from msgspec.structs import replace

from opconform.fuzz.operators.calls import (
    INEXACT_DTYPES,
    Atom,
    Call,
    Fill,
    Operand,
    OperatorSchema,
    Value,
)
from opconform.fuzz.operators.candidates import Candidate
from opconform.fuzz.operators.dictionary import COMMON_DTYPES, Dictionary, list_scalars
from opconform.fuzz.operators.integers import (
    SCALAR_AXIS,
    get_integer_lists,
    get_integers,
    replace_integers,
)
from opconform.fuzz.operators.mutator import Mutator, change_dtype, replace_dtype
from opconform.fuzz.operators.size_groups import group_equal_sizes, resize_group

_CHANNELS_LAST_RANK = 4
_RANK_4_SIZES = (2, 3, 2, 4)
_MAX_PAIRS = 24
_MAX_VARIED_TENSORS = 4
_HALVES = Fill("given", values=(0.5, 1.5, -2.5, -0.5, 2.5, -1.0, 0.0, 3.0))
_SIGNED_INTEGERS = (
    Fill("given", values=(7, -7, 3, -3, 100, -100, 1, -1, 2)),
    Fill("given", values=(-2, 3, 3, -2, -1, 64, 5)),
    Fill("given", values=(0, 4, -1)),
)
_LARGE_INTEGER = Fill("given", values=(2**24 + 1, 3, -(2**24) - 3))


def list_unit_calls(operator: OperatorSchema) -> Iterator[Call]:
    """Yield calls of each rank whose sizes, strides and counts are 1, and whose paddings are 0."""
    for rank, is_set in product(range(1, _CHANNELS_LAST_RANK + 1), (False, True)):
        arguments: dict[str, Value] = {}
        for parameter in operator.parameters:
            if parameter.has_default:
                continue
            atom: Atom = list_scalars(parameter, (1,) * rank, Dictionary())[0]
            if parameter.kind == "Tensor":
                atom = Operand("float32", (1,) * rank)
            elif parameter.kind == "bool":
                atom = is_set
            length = parameter.length or (max(rank - 2, 1) if parameter.kind == "int" else 3)
            value = (atom,) * length if parameter.is_list else atom
            arguments[parameter.name] = None if parameter.is_optional and not is_set else value
        yield Call(operator.name, arguments)


def list_edge_candidates(mutator: Mutator, bases: Sequence[Call]) -> Iterator[Candidate]:
    """Yield the edge cases of the first of `bases`, and the edge shapes of all."""
    names = [parameter.name for parameter in mutator.operator.parameters]
    for base in bases[:1]:
        yield from (Candidate(call, base) for call in mutator.list_edge_cases(base, names))
        yield from (Candidate(call, base) for call in _list_value_cases(base))
        yield from (Candidate(call, base) for call in _list_added_lists(mutator.operator, base))
        yield from (Candidate(call, base) for call in _list_empty_pairs(base))
        yield from (Candidate(call, base) for call in _list_broadcast_cases(_equalize_shapes(base)))
        if (scaled := _set_scalars(mutator.operator, base)) != base:
            yield from (Candidate(call, base) for call in _list_shape_cases(scaled))
    for base in bases:
        yield from (Candidate(call, base) for call in _list_shape_cases(base))
        yield from (Candidate(call, base) for call in _list_list_cases(base))


def _list_value_cases(call: Call) -> Iterator[Call]:
    """Yield `call` with values at which roundings tie, and signs and integer widths matter."""
    operands = call.operands
    dtype = next((item.dtype for item in operands.values() if item.dtype != "bool"), "")
    slots = [slot for slot, operand in operands.items() if operand.dtype == dtype]
    if dtype in INEXACT_DTYPES:
        yield call.with_atoms({slot: replace(operands[slot], fill=_HALVES) for slot in slots})
    first, second, with_zero = _SIGNED_INTEGERS
    for integer_dtype, fills in (
        ("int64", (first, second)),
        ("int8", (first, second)),
        ("int32", (first, with_zero)),
        ("int64", (_LARGE_INTEGER, second)),
    ):
        converted = replace_dtype(call, dtype, integer_dtype).with_atoms(
            {
                slot: replace(operands[slot], dtype=integer_dtype, fill=fills[index % 2])
                for index, slot in enumerate(slots)
            }
        )
        yield converted
        for slot, atom in converted.iterate_atoms():
            if isinstance(atom, int | float) and not isinstance(atom, bool):
                yield from (converted.with_atoms({slot: value}) for value in (0, -2, 3, 64))
    # A tensor of rank 0 has less say in type promotion.
    for slot in slots[:_MAX_VARIED_TENSORS] if len(slots) > 1 else ():
        for other_dtype in COMMON_DTYPES:
            scalar = replace(change_dtype(operands[slot], other_dtype), sizes=())
            yield call.with_atoms({slot: scalar})


def _list_shape_cases(call: Call) -> Iterator[Call]:
    operands = call.operands
    for group in group_equal_sizes(call):
        sizes_only = tuple(position for position in group if position[1] >= 0)
        for size in (0, 1):
            yield from (resize_group(call, positions, size) for positions in (group, sizes_only))
    yield from _list_empty_dims(call)
    scalars = call.with_atoms({slot: replace(item, sizes=()) for slot, item in operands.items()})
    yield scalars
    lists = {name: items[:1] for name, items in get_integer_lists(call).items()}
    scalars = Call(call.operator, scalars.arguments | lists)
    slots = [slot for slot, axis in get_integers(scalars) if axis == SCALAR_AXIS]
    yield from (scalars.with_atoms(dict.fromkeys(slots, dim)) for dim in (0, -1))
    for slot, operand in list(operands.items())[:_MAX_VARIED_TENSORS]:
        for sizes in (operand.sizes[1:], (1, *operand.sizes), (0,), ()):
            yield call.with_atoms({slot: replace(operand, sizes=sizes)})
    yield from _list_broadcast_cases(_raise_rank(call))


def _set_scalars(operator: OperatorSchema, call: Call) -> Call:
    """Give each scalar with a default, such as `alpha`, a value that a fast path cannot ignore."""
    names = [
        item.name for item in operator.parameters if item.kind == "Scalar" and item.has_default
    ]
    return Call(call.operator, call.arguments | dict(zip(names, count(2))))


def _list_empty_dims(call: Call) -> Iterator[Call]:
    positions = (position for position in get_integers(call) if position[1] >= 0)
    return (replace_integers(call, {position: 0}) for position in positions)


def _list_empty_pairs(call: Call) -> Iterator[Call]:
    """Yield `call` with a size of 0 that two tensors share, as the inner dim of a product is."""
    sizes = {position: size for position, size in get_integers(call).items() if position[1] >= 0}
    pairs = (
        (first, second)
        for first, second in combinations(sizes, 2)
        if first[0] != second[0] and sizes[first] == sizes[second]
    )
    return (replace_integers(call, dict.fromkeys(pair, 0)) for pair in islice(pairs, _MAX_PAIRS))


def _list_added_lists(operator: OperatorSchema, call: Call) -> Iterator[Call]:
    """Yield `call` with one item in each list of integers, also with each dim empty."""
    for parameter in operator.parameters:
        if parameter.is_list and parameter.kind == "int":
            variants = [call.with_argument(parameter.name, (value,)) for value in (0, 1, -1, 2)]
            yield from variants
            if not call.arguments.get(parameter.name):
                yield from _list_empty_dims(variants[0])


def _raise_rank(call: Call) -> Call:
    """Give the tensors of the highest rank four dims, as the channels-last layout needs."""
    rank = max((len(operand.sizes) for operand in call.operands.values()), default=0)
    extra_sizes = _RANK_4_SIZES[: max(_CHANNELS_LAST_RANK - rank, 0)]
    return call.with_atoms(
        {
            slot: replace(operand, sizes=(*extra_sizes, *operand.sizes)[-_CHANNELS_LAST_RANK:])
            for slot, operand in call.operands.items()
            if len(operand.sizes) == rank
        }
    )


def _equalize_shapes(call: Call) -> Call:
    """Give all tensors one shape of rank 4, and few distinct values, so that some are equal."""
    return call.with_atoms(
        {
            slot: replace(operand, sizes=_RANK_4_SIZES, fill=Fill("whole", 0, 3, seed))
            for seed, (slot, operand) in enumerate(call.operands.items())
        }
    )


def _list_broadcast_cases(call: Call) -> Iterator[Call]:
    """Yield `call`, and `call` with each dim of one tensor reduced to a size of 1."""
    yield call
    operands = call.operands
    for slot in list(operands)[:_MAX_VARIED_TENSORS] if len(operands) > 1 else ():
        for axis in range(len(operands[slot].sizes)):
            yield replace_integers(call, {(slot, axis): 1})


def _list_list_cases(call: Call) -> Iterator[Call]:
    """Yield `call` with each list shortened, extended, reversed, and with its last item changed."""
    for name, items in call.arguments.items():
        if isinstance(items, tuple) and items:
            for variant in (items[:1], items[:-1], (*items, items[-1]), items[::-1]):
                yield call.with_argument(name, variant)
            if type(last := items[-1]) is int:
                for value in (0, -1, -2, last + 1, 9):
                    yield call.with_argument(name, (*items[:-1], value))
    # An inferred size has no solution if the other sizes are 0.
    empty = {
        slot: replace(operand, sizes=(0, *operand.sizes[1:]))
        for slot, operand in call.operands.items()
    }
    for name, integers in get_integer_lists(call).items():
        yield call.with_atoms(empty).with_argument(name, (0, *integers[1:-1], -1))
