"""The selection and the resizing of calls on which correct computations must agree."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from opconform.conformance.ops.accuracy.cases import PROBE_RATIO
from opconform.conformance.ops.experiments import get_inexact_operands
from opconform.conformance.ops.snapshot import CorpusSnapshot
from opconform.fuzz.operators.calls import Call, Constant, Fill, Operand
from opconform.fuzz.operators.corpus import has_no_empty_tensor
from opconform.fuzz.operators.features import HUGE_MAGNITUDE, classify_atom
from opconform.fuzz.operators.integers import (
    IntegerPosition,
    estimate_cost,
    get_integers,
)

_MAX_ELEMENTS = 2**19
_MAX_ELEMENTS_ON_SMALL_BUDGET = 2**15
_MAX_WORK = 2**24
_PROBE_DIVISORS = tuple(PROBE_RATIO**exponent for exponent in (4, 3, 2, 1))
_MIN_PROBED_SIZE = 256


class ResizedCall(NamedTuple):
    call: Call
    probes: tuple[Call, ...]


def list_ordinary_calls(snapshot: CorpusSnapshot) -> list[Call]:
    """Return the accepted calls without an empty tensor, with finite and moderate values."""
    calls = []
    for call in filter(has_no_empty_tensor, snapshot.accepted):
        numbers = [atom for _, atom in call.iterate_atoms() if not isinstance(atom, Operand)]
        if not any(map(_is_extreme_number, numbers)):
            moderate = snapshot.constrain_call(replace_fills(call, _get_moderate_fill))
            calls += [moderate] if moderate else []
    return calls


def _is_extreme_number(atom: object) -> bool:
    if isinstance(atom, Constant):
        return "non-finite" in classify_atom(atom)
    return isinstance(atom, float) and abs(atom) > HUGE_MAGNITUDE


def _get_moderate_fill(operand: Operand) -> Fill:
    categories = classify_atom(operand)
    fill = operand.fill
    if "huge" in categories or (fill.values and "non-finite" in categories):
        return Fill(seed=fill.seed)
    return fill if fill.special_value == 0 else replace(fill, special_value=None, fills_row=False)


def replace_fills(call: Call, get_fill: Callable[[Operand], Fill]) -> Call:
    """Give each floating-point tensor of `call` the result of `get_fill`."""
    return call.with_atoms(
        {
            slot: replace(operand, fill=get_fill(operand))
            for slot, operand in get_inexact_operands(call).items()
        }
    )


def list_resized_calls(snapshot: CorpusSnapshot, call: Call, size: int) -> Iterator[ResizedCall]:
    """Yield `call` with each group of related sizes set to `size`, unless that is too large."""
    operator = snapshot.operator
    has_small_budget = operator.is_interpreted or operator.default_call_count
    max_numel = _MAX_ELEMENTS_ON_SMALL_BUDGET if has_small_budget else _MAX_ELEMENTS
    if size > max_numel:
        return
    probes_by_size = [
        {_list_changes(call, probe): probe for probe in snapshot.resize_call(call, size // divisor)}
        for divisor in _PROBE_DIVISORS
        if size >= max(_MIN_PROBED_SIZE, 2 * divisor)
    ]
    for resized in snapshot.resize_call(call, size):
        numel, work = estimate_cost(resized)
        if numel <= max_numel and work <= _MAX_WORK:
            changes = _list_changes(call, resized)
            ladder = [probes[changes] for probes in probes_by_size if changes in probes]
            yield ResizedCall(resized, tuple(ladder))


def _list_changes(call: Call, resized: Call) -> frozenset[IntegerPosition]:
    """Return the sizes of tensors in which `resized` differs from `call`."""
    integers = get_integers(call)
    return frozenset(
        position
        for position, value in get_integers(resized).items()
        if position[1] >= 0 and integers.get(position) != value
    )
