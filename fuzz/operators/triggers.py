"""The conditions on a call under which an operator crashes or hangs.

Nothing else distinguishes two crashes of an operator, so they are part of the signature.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import combinations
from typing import Literal

from msgspec.structs import replace

from opconform.fuzz.operators.calls import INEXACT_DTYPES, Atom, Call, Fill, Operand
from opconform.fuzz.operators.contents import get_values
from opconform.fuzz.operators.features import (
    compute_coverage_features,
    list_features,
    list_fine_features,
)
from opconform.fuzz.operators.integers import (
    SCALAR_AXIS,
    clamp_indices,
    get_integers,
    replace_integers,
)
from opconform.fuzz.operators.mutator import change_dtype, replace_dtype

HAS_CONDITIONS = "with-conditions"
"""The feature of a signature that lists its conditions, even if there are none."""
OUT_OF_RANGE = "out-of-range"
NeighbourOutcome = Literal["failed", "accepted", "unknown"]
_MAX_RANK = 6
_MAX_CONDITIONS = 2
_MAX_PERIOD = 8
_MAX_ORDINARY_INTEGER = 32


def list_conditions(call: Call) -> Iterator[str]:
    """Yield the features of `call`, and each condition that it meets."""
    yield HAS_CONDITIONS
    yield from list_fine_features(call)
    operands = call.operands
    index_slots = {
        slot for slot, operand in operands.items() if operand.dtype in ("int32", "int64")
    }
    data_sizes = [size for slot in operands.keys() - index_slots for size in operands[slot].sizes]
    for slot, operand in operands.items():
        name, rank = slot[0], len(operand.sizes)
        yield f"{name}:{operand.dtype}"
        yield from (f"{name}:rank>={bound}" for bound in range(1, rank + 1))
        yield from (f"{name}:rank<={bound}" for bound in range(rank, _MAX_RANK))
        if slot in index_slots and not _has_indices_below(operand, min(data_sizes, default=1)):
            yield f"{name}:{OUT_OF_RANGE}"
    yield from _list_value_conditions(call)
    for (first_slot, first), (second_slot, second) in combinations(operands.items(), 2):
        if first.sizes != second.sizes:
            yield f"{first_slot[0]},{second_slot[0]}:shapes-differ"


def _list_value_conditions(call: Call) -> Iterator[str]:
    for name, value in call.arguments.items():
        if value is None or type(value) is int:
            yield f"{name}={value}"
        elif isinstance(value, Operand) and value.sizes and value.sizes[-1] > 1:
            yield f"{name}:size[-1]={value.sizes[-1]}"


def _has_indices_below(operand: Operand, size: int) -> bool:
    values = get_values(operand)
    return not values.size or bool(values.min() >= 0 and values.max() < size)


def list_regression_features(call: Call) -> Iterator[str]:
    """Yield what distinguishes passing calls, so that a baseline keeps a varied set of them."""
    yield from list_conditions(call)
    yield from map(str, compute_coverage_features(call))


def find_trigger(
    call: Call,
    original: Call,
    accepted: Iterable[Call],
    run_call: Callable[[Call], NeighbourOutcome],
) -> frozenset[str]:
    """Return the conditions that the failure of `call`, shrunk from `original`, needs.

    A condition is dropped if a neighbouring call fails without it. It is a candidate if a neighbour
    is accepted without it, or if it is an unusual value that both calls have. Of the candidates,
    those are kept that best separate the failure from the neighbours and the `accepted` calls.
    """
    conditions = set(list_conditions(call))
    dtypes = {f"{slot[0]}:{operand.dtype}" for slot, operand in call.operands.items()}
    unusual = (set(list_fine_features(call)) & set(list_fine_features(original))) - dtypes
    # A value that shrinking has changed is not the only one that fails.
    conditions -= set(_list_value_conditions(call)) - set(_list_value_conditions(original))
    candidates = set(unusual)
    passing = [set(list_conditions(accepted_call)) for accepted_call in accepted]
    for neighbour in _list_neighbours(call):
        neighbour_conditions = set(list_conditions(neighbour))
        if conditions <= neighbour_conditions:
            continue
        outcome = run_call(neighbour)
        if outcome == "failed":
            conditions &= neighbour_conditions
        elif outcome == "accepted":
            candidates |= conditions - neighbour_conditions
            passing.append(neighbour_conditions)
    base = {HAS_CONDITIONS, *list_features(call)}
    return frozenset(base | _select_conditions((candidates & conditions) - base, passing, unusual))


def _select_conditions(
    candidates: set[str], passing: list[set[str]], preferred: set[str]
) -> set[str]:
    """Select greedily the `candidates` that fewest of the `passing` calls meet.

    Only a few are selected, or one cause would have a new signature under each seed.
    """
    selected: set[str] = set()
    for _ in range(min(_MAX_CONDITIONS, len(candidates))):
        ranking = {
            name: (sum(name in conditions for conditions in passing), name not in preferred, name)
            for name in candidates
        }
        best = min(candidates, key=ranking.__getitem__)
        remaining = [conditions for conditions in passing if best in conditions]
        if not selected or len(remaining) < len(passing):
            selected.add(best)
        candidates, passing = candidates - {best}, remaining
    return selected


def _list_neighbours(call: Call) -> Iterator[Call]:
    """Yield calls that differ from `call` in one respect."""
    operands, integers = call.operands, get_integers(call)
    yield clamp_indices(call)
    for slot, atom in call.iterate_atoms():
        alternatives = list(operands.values()) if atom is None else _list_alternatives(atom)
        yield from (call.with_atoms({slot: alternative}) for alternative in alternatives)
    yield from _list_other_shapes(call)
    for dtype in dict.fromkeys(operand.dtype for operand in operands.values()):
        yield from (replace_dtype(call, dtype, other) for other in _list_similar_dtypes(dtype))
    yield from _list_other_integers(call)
    capped = {position: min(value, _MAX_ORDINARY_INTEGER) for position, value in integers.items()}
    yield replace_integers(call, capped)
    non_empty = {position: size or 1 for position, size in integers.items() if position[1] >= 0}
    yield replace_integers(call, non_empty)


def _list_other_shapes(call: Call) -> Iterator[Call]:
    """Yield `call` with a dim added or removed, or with one tensor in the shape of another."""
    operands = call.operands
    for slot, operand in operands.items():
        rank = len(operand.sizes)
        same_rank_slots = [other for other in operands if len(operands[other].sizes) == rank]
        for group in ([slot], same_rank_slots):
            for variants in zip(*(_list_other_ranks(operands[key]) for key in group), strict=True):
                yield call.with_atoms(dict(zip(group, variants, strict=True)))
        for sizes in dict.fromkeys(other.sizes for other in operands.values()):
            yield call.with_atoms({slot: replace(operand, sizes=sizes)})


def _list_other_integers(call: Call) -> Iterator[Call]:
    """Yield calls that distinguish a value from a threshold, a period, or a relation."""
    integers = get_integers(call)
    for position, value in integers.items():
        slot, axis = position
        if axis == SCALAR_AXIS or axis == len(call.operands[slot].sizes) - 1:
            for other in (2 * value, 3 * value, *range(value - 1, value + _MAX_PERIOD + 1)):
                yield replace_integers(call, {position: other})
    for value in set(integers.values()):
        positions = [position for position in integers if integers[position] == value]
        yield replace_integers(call, dict.fromkeys(positions, value + 1))
    yield replace_integers(call, {position: 2 * value for position, value in integers.items()})


def _list_alternatives(atom: Atom) -> list[Atom]:
    if isinstance(atom, Operand):
        ordinary_fill = Fill() if atom.dtype in INEXACT_DTYPES else Fill("whole", 0, 1)
        converted = [change_dtype(atom, dtype) for dtype in _list_similar_dtypes(atom.dtype)]
        return [replace(atom, fill=ordinary_fill), *converted]
    if isinstance(atom, bool):
        return [not atom]
    if isinstance(atom, int):
        return [1, 0, 2]
    if isinstance(atom, str):
        return [f"{atom}_"]
    return [1.0, 0.5] if isinstance(atom, float) else []


def _list_other_ranks(operand: Operand) -> list[Operand]:
    sizes = operand.sizes
    shapes = (1, *sizes), (*sizes, 1), sizes[1:], sizes[:-1]
    return [replace(operand, sizes=shape) for shape in shapes]


def _list_similar_dtypes(dtype: str) -> tuple[str, ...]:
    return ("float32", "float64") if dtype in INEXACT_DTYPES else ("int64", "int32", "float32")
