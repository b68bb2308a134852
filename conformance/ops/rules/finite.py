"""`ops.finite`: moderate finite inputs give finite outputs where the function has a value."""

from collections.abc import Iterator
from itertools import chain, islice, zip_longest

import numpy as np
from msgspec.structs import replace

from opconform.conformance.ops.contract import OperatorBackend, OutputValue
from opconform.conformance.ops.intermediate_overflow import explain_overflow
from opconform.conformance.ops.marks import mark_output
from opconform.conformance.ops.probes import (
    REAL_DTYPES,
    Probe,
    find_first_index,
    find_non_finite_elements,
    format_element_name,
    get_real_operands,
    has_ordinary_values,
    list_number_arguments,
    replace_fills,
    replace_number_arguments,
)
from opconform.conformance.ops.rule import define_operator_rule
from opconform.conformance.ops.singularities import Singularity
from opconform.conformance.ops.snapshot import CorpusSnapshot, is_cheap
from opconform.fuzz.operators.calls import Call, Fill, Operand, Slot
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.operators.corpus import has_no_empty_tensor
from opconform.fuzz.rule import InapplicableError, MismatchError

# `exp` overflows at 89 in float32 and at 710 in float64. The others hold the square of this.
_MAGNITUDE = 200
_FLOAT64_MAGNITUDE = 900
_RETRY_COUNT = 3
_LONG_SIZE = 16
_CALLS_PER_CASE = 8
_MIN_CASE_COUNT = 12
_MIN_BASE_CALLS = 3
_MAX_BASE_CALLS = 10


class FiniteCase(OperatorCase, frozen=True):
    constants: tuple[str, ...] = ()
    """The arguments that the settings say have no gradient."""

    def list_gradient_slots(self) -> tuple[Slot, ...]:
        return tuple(slot for slot in get_real_operands(self.call) if slot[0] not in self.constants)

    def verify(self, backend: OperatorBackend) -> Iterator[str]:
        probe = Probe(backend, self.call)
        with np.errstate(all="ignore"):
            if not _check_outputs(probe):
                raise InapplicableError("it rejects the values, or has no floating-point result")
            yield "finite results"
            if hasattr(backend, "differentiate") and (slots := self.list_gradient_slots()):
                try:
                    has_gradients = _check_outputs(replace(probe, gradient_slots=slots))
                except InapplicableError:
                    return
                if has_gradients:
                    yield "finite gradients"


def _check_outputs(probe: Probe) -> bool:
    """Return whether `probe` has floating-point outputs. Raise an error unless all are finite."""
    outputs = {
        name: output
        for name, output in (probe.run() or {}).items()
        if output.dtype.name in REAL_DTYPES
    }
    masks = {name: find_non_finite_elements(output) for name, output in outputs.items()}
    names = [name for name, mask in masks.items() if mask.any()]
    for name in names:
        if (expected := _explain_failure(probe, name)) and _recurs(probe, name):
            index = find_first_index(masks[name])
            element, actual = format_element_name(name, index), float(outputs[name][index])
            output = OutputValue((0, -1), "Tensor", values=outputs[name])
            marks = mark_output(name, output, None, masks[name])
            raise MismatchError(name, f"{element} to be {expected}", f"{element} = {actual}", marks)
    if names:
        raise InapplicableError("the function is undefined or out of range for the values")
    return bool(outputs)


def _explain_failure(probe: Probe, name: str) -> str | None:
    """Return what the non-finite elements of the output `name` should be, if that is evident."""
    output = probe.read_output(name)
    if output is None or not (mask := find_non_finite_elements(output)).any():
        return None
    return Singularity(probe, name, mask).explain_failure() or explain_overflow(probe, name)


def _recurs(probe: Probe, name: str) -> bool:
    """Return whether the evidence holds for most other random values, and positive scalars.

    A caller who passes an epsilon of 0 has asked for the singularity.
    """
    numbers = list_number_arguments(probe.backend, probe.call)
    probe = replace_number_arguments(probe, (slot for slot in numbers if numbers[slot] <= 0))
    calls = (probe.call.reseed_fills(step + 1, REAL_DTYPES) for step in range(_RETRY_COUNT))
    return 2 * sum(bool(_explain_failure(probe.with_call(call), name)) for call in calls) > (
        _RETRY_COUNT
    )


def derive_cases(snapshot: CorpusSnapshot) -> Iterator[FiniteCase]:
    candidates = [
        call
        for call in snapshot.accepted
        if has_ordinary_values(call) and has_no_empty_tensor(call) and is_cheap(call)
    ]
    base_calls = snapshot.select_covering_calls(candidates, _MIN_BASE_CALLS, _MAX_BASE_CALLS)
    # Rows of 2 elements hide much: a quantizer maps them to the ends of its range.
    for call in base_calls[:1]:
        base_calls += filter(is_cheap, snapshot.resize_call(call, _LONG_SIZE)[-2:])
        # A temperature far from 1 moves an overflow out of the tested range.
        ones = {slot: 1.0 for slot, atom in call.iterate_atoms() if type(atom) is float}
        if ones and (neutral_call := snapshot.constrain_call(call.with_atoms(ones))):
            base_calls.append(neutral_call)
    variants = [list(_list_variants(snapshot, call)) for call in base_calls]
    # The best call gets every variant, and the others share the remaining cases.
    others = chain(*zip_longest(*map(snapshot.source.shuffled, variants[1:])))
    case_count = max(len(snapshot.accepted) // _CALLS_PER_CASE, _MIN_CASE_COUNT)
    if snapshot.operator.is_interpreted:
        case_count //= 4
    for call in chain(*variants[:1], islice(filter(None, others), case_count)):
        yield FiniteCase(call, snapshot.limits.constants)


def _list_variants(snapshot: CorpusSnapshot, call: Call) -> Iterator[Call]:
    """Yield `call` with zeros, equal values or large values in one tensor, and zeros in several."""
    operands = get_real_operands(call)
    edits = [{slot: fill} for slot, operand in operands.items() for fill in _list_fills(operand)]
    first_sizes = next(iter(operands.values())).sizes
    alike = [slot for slot, operand in operands.items() if operand.sizes == first_sizes]
    if len(alike) > 1:
        edits.append(dict.fromkeys(alike, Fill("uniform", 0, 0)))
    variants = (replace_fills(call, fills, snapshot.limits) for fills in edits)
    return filter(None, variants)


def _list_fills(operand: Operand) -> list[Fill]:
    fill = Fill(seed=operand.fill.seed) if operand.fill.kind == "given" else operand.fill
    magnitude = _FLOAT64_MAGNITUDE if operand.dtype == "float64" else _MAGNITUDE
    ranges = [(-1, 1), (-1, -0.875), (0.125, 1)]
    return [
        replace(fill, special_value=0, fills_row=True),
        Fill("uniform", 0, 0),
        Fill("uniform", 1, 1),
        *(Fill("uniform", low * magnitude, high * magnitude, fill.seed) for low, high in ranges),
    ]


RULE = define_operator_rule(
    "finite",
    FiniteCase,
    derive_cases,
    statement=(
        "Moderate finite inputs give finite results and gradients, unless the function is "
        "undefined or out of range there."
    ),
    rests_on="the limits of the operator's own results, and its results in a wider dtype",
    no_case_reason="it takes no floating-point tensor",
    applies_by_chance=True,
    report_order=20,
)
