"""Shrinking a failing call by editing it, since a mutated call has no choice sequence."""

from collections.abc import Callable, Iterator
from itertools import combinations, permutations
from time import monotonic
from typing import TypeVar

from msgspec.structs import replace

from opconform.fuzz.cases import encode_json
from opconform.fuzz.operators.calls import (
    INEXACT_DTYPES,
    Atom,
    Call,
    Constant,
    Fill,
    Layout,
    Operand,
)
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.operators.features import list_fine_features
from opconform.fuzz.operators.integers import derive_integers, get_integers, replace_integers
from opconform.fuzz.operators.mutator import Mutator, apply_size_step, replace_dtype

CaseT = TypeVar("CaseT", bound=OperatorCase)
_MAX_LITERAL_ELEMENTS = 64
_MIN_LOWERED_RANK = 2
_MAX_CALLS_TO_EDIT = 4
_MAX_EQUAL_INTEGERS_TO_SPLIT = 8
_BOUNDARY_VALUES = (1, 2, 3, 4, 8, 9, 16, 17, 32, 33)


def shrink_case(
    case: CaseT,
    mutator: Mutator,
    constrain_call: Callable[[Call], Call | None],
    still_fails: Callable[[CaseT], bool],
    seconds: float,
) -> CaseT:
    """Return the smallest case that `still_fails`, as found within `seconds`.

    `constrain_call` edits each smaller call so that it is allowed, or returns None.
    """
    deadline, tried, has_improved = monotonic() + seconds, {encode_json(case)}, True
    while has_improved:
        has_improved, size = False, _get_sort_key(case)
        for edited in _list_candidates(case, mutator):
            if monotonic() > deadline:
                return case
            calls = [call for call in map(constrain_call, edited.calls) if call]
            if len(calls) < len(edited.calls):
                continue
            candidate = edited.with_calls(calls)
            if (key := encode_json(candidate)) in tried or _get_sort_key(candidate) >= size:
                continue
            tried.add(key)
            if still_fails(candidate):
                case, has_improved = candidate, True
                break
    return case


def _get_sort_key(case: OperatorCase) -> tuple[float, ...]:
    """Return a key that is lower for a simpler `case`."""
    atoms = [atom for call in case.calls for _, atom in call.iterate_atoms()]
    operands = [atom for atom in atoms if isinstance(atom, Operand)]
    return (
        len(case.calls),
        # This precedes the sizes, as a needless feature would make the signature too narrow.
        len(set(case.list_features())),
        len(operands) + sum(operand.layout is not None for operand in operands),
        sum(operand.numel + len(operand.sizes) + sum(operand.sizes) for operand in operands),
        len(set(list_fine_features(case.call))),
        sum(atom is not None for atom in atoms) + len(atoms),
        sum(map(_get_complexity, atoms)),
        len(case.list_simpler_options()),
    )


def _get_complexity(atom: Atom) -> float:
    """Return a measure of how hard `atom` is to read in a reproducer."""
    if isinstance(atom, Operand):
        fill = atom.fill
        complexity = len(str(fill)) / 10 + min(abs(fill.high), 99) / 100
        has_formula = fill.kind == "ramp" or fill.is_constant
        is_long_literal = atom.numel > _MAX_LITERAL_ELEMENTS and not has_formula
        return complexity + 100 if is_long_literal else complexity
    return abs(atom) + len(str(atom)) if isinstance(atom, int | float) else 0


def _list_candidates(case: CaseT, mutator: Mutator) -> Iterator[CaseT]:
    calls = case.calls
    yield from case.list_simpler_options()
    block_size = len(calls)
    while block_size := block_size // 2:
        for start in range(0, len(calls), block_size):
            yield case.with_calls(calls[:start] + calls[start + block_size :])
    if len(calls) > _MAX_CALLS_TO_EDIT:
        return
    # Calls that affect one another are usually similar, and must get the same edit.
    edits = (_list_smaller_calls(call, mutator) for call in calls)
    yield from map(case.with_calls, zip(*edits, strict=False))
    if len(calls) > 1:
        for last in _list_smaller_calls(calls[-1], mutator):
            yield case.with_calls((*calls[:-1], last))
        for first in _list_smaller_calls(calls[0], mutator):
            yield case.with_calls((first, *calls[1:]))


def _list_smaller_calls(call: Call, mutator: Mutator) -> Iterator[Call]:
    lowered = _lower_integers(call, mutator)
    yield from (smaller for smaller in lowered if not _adds_broadcasting(call, smaller))
    for parameter in map(mutator.operator.get_parameter, call.arguments):
        if parameter.has_default:
            yield call.without_argument(parameter.name)
        elif parameter.is_optional:
            yield call.with_argument(parameter.name, None)
    yield from _shorten_lists(call)
    yield from _lower_ranks(call)
    dtypes = dict.fromkeys(operand.dtype for operand in call.operands.values())
    has_one_dtype = len(dtypes) == 1  # otherwise an integer dtype is likely to be required
    for dtype in dtypes:
        if dtype in INEXACT_DTYPES or has_one_dtype:
            yield replace_dtype(call, dtype, "float32")
    for slot, atom in call.iterate_atoms():
        yield from (call.with_atoms({slot: simpler}) for simpler in _list_simpler_atoms(atom))
    lowered = _lower_related_integers(call)
    yield from (smaller for smaller in lowered if not _adds_broadcasting(call, smaller))


def _adds_broadcasting(call: Call, smaller: Call) -> bool:
    """Return whether `smaller` has a size of 1 that equals another tensor's size only in `call`.

    A kernel may accept that by accident, and a maintainer would dismiss the call as misuse.
    """
    old, new = get_integers(call), get_integers(smaller)
    sizes = [position for position in old if position[1] >= 0 and old[position] > 1]
    return any(
        new[first] == 1 < new[second] and old[first] == old[second] and first[0] != second[0]
        for first, second in permutations(sizes, 2)
    )


def _list_lower_values(value: int) -> list[int]:
    """Return simpler replacements for `value`. An empty tensor is a feature, so 0 is raised."""
    if value == 0:
        return [1, 2]
    options = (*_BOUNDARY_VALUES, value // 2, value * 3 // 4, value - 2, value - 1)
    return [option for option in dict.fromkeys(options) if 0 < option < value]


def _lower_integers(call: Call, mutator: Mutator) -> Iterator[Call]:
    """Lower all equal integers together, then each learned group, then each by itself."""
    integers = get_integers(call)
    for value in sorted(set(integers.values()), reverse=True):
        positions = [position for position in integers if integers[position] == value]
        for lower in _list_lower_values(value):
            yield replace_integers(call, dict.fromkeys(positions, lower))
    for step in mutator.steps:
        for lower in _list_lower_values(integers.get(next(iter(step)), 1)):
            yield apply_size_step(call, step, lower) or call
    for position, value in integers.items():
        for lower in _list_lower_values(value):
            yield replace_integers(call, {position: lower})


def _lower_related_integers(call: Call) -> Iterator[Call]:
    """Lower an integer with those that may be derived from it, or with some that equal it."""
    integers = get_integers(call)
    for value in sorted(set(integers.values()), reverse=True):
        positions = [position for position in integers if integers[position] == value]
        options = _list_lower_values(value)
        for lower in options[:3] + options[-4::3]:  # the lowest, and two near `value`
            yield replace_integers(call, derive_integers(integers, value, lower))
            if len(positions) <= _MAX_EQUAL_INTEGERS_TO_SPLIT:
                for group in (*combinations(positions, 2), *combinations(positions, 3)):
                    yield replace_integers(call, dict.fromkeys(group, lower))


def _shorten_lists(call: Call) -> Iterator[Call]:
    """Drop the first or the last item of all list arguments together, and of each."""
    lists = {
        name: value for name, value in call.arguments.items() if isinstance(value, tuple) and value
    }
    for part in (slice(1, None), slice(-1)):
        shortened = {name: items[part] for name, items in lists.items()}
        yield Call(call.operator, call.arguments | shortened)
        yield from (call.with_argument(name, items) for name, items in shortened.items())


def _lower_ranks(call: Call) -> Iterator[Call]:
    """Remove one axis from all tensors of the same rank, unless that changes how ranks relate."""
    operands = call.operands
    ranks = {len(operand.sizes) for operand in operands.values()}
    for rank in sorted(ranks, reverse=True):
        # Several tensors of a lower rank are often accepted only through broadcasting.
        if len(operands) == 1 or (rank > _MIN_LOWERED_RANK and rank - 1 not in ranks):
            slots = [slot for slot, operand in operands.items() if len(operand.sizes) == rank]
            for axis in range(rank):
                yield call.with_atoms({slot: _remove_axis(operands[slot], axis) for slot in slots})


def _remove_axis(operand: Operand, axis: int) -> Operand:
    layout = operand.layout
    if layout and layout.dim > axis:
        layout = Layout(layout.kind, layout.dim - 1)
    return replace(operand, sizes=operand.sizes[:axis] + operand.sizes[axis + 1 :], layout=layout)


def _list_simpler_atoms(atom: Atom) -> Iterator[Atom]:
    if isinstance(atom, Operand):
        yield from _list_simpler_operands(atom)
    elif isinstance(atom, bool):
        yield False
    elif isinstance(atom, int):
        yield from (1, 0, -1, 2)
    elif isinstance(atom, float) or (isinstance(atom, Constant) and atom.kind == "float"):
        yield from (1.0, 2.0, 0.5, 0.0)
    elif isinstance(atom, Constant) and atom.kind == "dtype":
        yield Constant("dtype", "float32")


def _list_simpler_operands(operand: Operand) -> Iterator[Operand]:
    fill, is_inexact = operand.fill, operand.dtype in INEXACT_DTYPES
    yield replace(operand, layout=None, storage_slot=None)
    if is_inexact:
        yield replace(operand, dtype="float32")
        yield replace(operand, dtype="float32", fill=Fill(seed=fill.seed))
    yield replace(operand, fill=replace(fill, special_value=None, fills_row=False))
    yield replace(operand, fill=replace(fill, low=0, high=max(fill.high, 1)))
    if operand.numel > _MAX_LITERAL_ELEMENTS:
        yield replace(operand, fill=Fill("ramp", fill.low, fill.high))
        yield from (replace(operand, fill=Fill("uniform", value, value)) for value in (0, 1))
    if is_inexact:
        yield replace(operand, fill=Fill(seed=fill.seed))
        yield replace(operand, fill=Fill("uniform", 0, 0))
