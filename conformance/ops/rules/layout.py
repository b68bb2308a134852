"""`ops.layout`: the same values give the same result in any layout."""

from collections.abc import Iterator
from itertools import combinations

from msgspec.structs import replace

from opconform.conformance.ops.buffers import (
    ALL_ARGUMENTS,
    apply_layouts,
    build_inputs,
    describe_out_of_bounds_write,
    execute_cached,
    execute_call,
    has_changed_elements,
)
from opconform.conformance.ops.contract import ExecutionResult, OperatorBackend
from opconform.conformance.ops.differential import compare_executions
from opconform.conformance.ops.execution import Execution
from opconform.conformance.ops.rule import define_operator_rule
from opconform.conformance.ops.rules.memory import check_kernels, make_write_error
from opconform.conformance.ops.rules.survives import REJECTED
from opconform.conformance.ops.snapshot import CorpusSnapshot, is_cheap, is_ordinary_call
from opconform.fuzz.operators.calls import INEXACT_DTYPES, Call, Layout
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.operators.features import SHARED_STORAGE
from opconform.fuzz.rule import InapplicableError, MismatchError

ACCIDENTAL_ERROR = "error"


class LayoutCase(OperatorCase, frozen=True):
    argument: str = ALL_ARGUMENTS
    """The argument whose layout is compared with the contiguous one."""

    def verify(self, backend: OperatorBackend) -> Iterator[str]:
        call = self.call
        executions = Execution(backend, call, self.argument), Execution(backend, call)
        expected = self._execute_contiguous(executions[0])
        if expected.rejection:
            raise InapplicableError("it rejects the contiguous layout")
        self._require_read_only_overlaps(backend, expected)
        actual = execute_call(backend, call)
        if rejection := actual.rejection:
            if rejection.defect or rejection.is_accidental:
                expectation = "a result, as when contiguous, or a clean rejection"
                raise MismatchError(ACCIDENTAL_ERROR, expectation, rejection.message)
            yield REJECTED
            return
        if not expected.kernel_error:
            check_kernels(actual)
        self._check_redzones(expected, actual)
        operands = call.operands.values()
        is_shared = any(operand.storage_slot for operand in operands)
        if difference := compare_executions(executions, expected, actual):
            reference = "as with separate storages" if is_shared else "as when contiguous"
            expectation = f"{difference.expected}, {reference}"
            raise MismatchError("result", expectation, difference.actual, difference.marks)
        yield from {operand.layout.kind for operand in operands if operand.layout}
        if is_shared:
            yield SHARED_STORAGE

    def _require_read_only_overlaps(
        self, backend: OperatorBackend, expected: ExecutionResult
    ) -> None:
        """Discard the case if a plain callable writes a tensor whose elements it makes overlap."""
        if backend.get_schema(self.call.operator).is_registered:
            return
        inputs = build_inputs(self.call, contiguous=self.argument)
        for slot, operand in self.call.operands.items():
            is_broadcast = operand.layout and operand.layout.kind == "broadcast"
            for written in (slot, operand.storage_slot or slot):
                is_written = has_changed_elements(inputs[written], expected.images[written])
                if is_written and (is_broadcast or operand.storage_slot):
                    raise InapplicableError("it writes the tensor that would overlap")

    def _execute_contiguous(self, execution: Execution) -> ExecutionResult:
        """Run `execution`, through the cache if a plain call has the same values."""
        operands = self.call.operands
        layouts = {
            slot: operand.layout
            for slot, operand in operands.items()
            if operand.layout and self.argument in (ALL_ARGUMENTS, slot[0])
        }
        # A broadcast changes the values that a tensor holds.
        is_broadcast = any(layout.kind == "broadcast" for layout in layouts.values())
        if is_broadcast or any(operand.storage_slot for operand in operands.values()):
            return execution.run()
        return execute_cached(execution.backend, apply_layouts(self.call, dict.fromkeys(layouts)))

    def _check_redzones(self, expected: ExecutionResult, actual: ExecutionResult) -> None:
        """Raise `MismatchError` for an out-of-bounds write in `actual` that `expected` lacks."""
        inputs = build_inputs(self.call)
        for slot, image in actual.images.items():
            if slot in actual.resized:
                continue
            if describe_out_of_bounds_write(inputs[slot], image):
                contiguous_buffer = build_inputs(self.call, contiguous=self.argument)[slot]
                if not describe_out_of_bounds_write(contiguous_buffer, expected.images[slot]):
                    raise make_write_error(slot, inputs[slot], image)


def derive_cases(snapshot: CorpusSnapshot) -> Iterator[LayoutCase]:
    for call in snapshot.accepted:
        yield from _derive_strided_cases(snapshot, call)
    for call in filter(is_ordinary_call, snapshot.edge_calls):
        shapes = tuple((operand.sizes, operand.fill.kind) for operand in call.operands.values())
        dense_call = snapshot.apply_layout_to_all(call, Layout("channels-last"))
        if dense_call != call and shapes not in snapshot.covered_keys:
            snapshot.covered_keys.add(shapes)
            yield LayoutCase(dense_call)
    if SHARED_STORAGE not in snapshot.operator.unsupported_layouts | {
        *snapshot.limits.skip_layouts
    }:
        for call in snapshot.accepted:
            yield from _derive_shared_cases(snapshot, call)


def _derive_strided_cases(snapshot: CorpusSnapshot, call: Call) -> Iterator[LayoutCase]:
    """Yield `call` in one random layout, and in each layout that no similar call has had."""
    if not (options := snapshot.list_layouts(call)):
        return
    operands = call.operands
    slot, layout = snapshot.source.choice(options)
    if len(operands) > 1 and snapshot.source.chance(0.3):
        yield LayoutCase(snapshot.apply_layout_to_all(call, layout))
    else:
        yield LayoutCase(apply_layouts(call, {slot: layout}), slot[0])
    # Each layout of each tensor is tested at each rank, and for each dtype.
    for slot, layout in options:
        operand = operands[slot]
        if operand.fill.special_value is not None or operand.fill.is_constant or not operand.numel:
            continue
        has_no_unit_size = min(operand.sizes, default=2) > 1
        keys = {
            (slot, layout, len(operand.sizes), has_no_unit_size),
            (slot, layout.kind, operand.dtype),
        }
        if not keys <= snapshot.covered_keys:
            snapshot.covered_keys |= keys
            yield LayoutCase(apply_layouts(call, {slot: layout}), slot[0])
            if len(operands) > 1 and slot == next(iter(operands)):
                yield LayoutCase(snapshot.apply_layout_to_all(call, layout))


def _derive_shared_cases(snapshot: CorpusSnapshot, call: Call) -> Iterator[LayoutCase]:
    """Yield `call` with one tensor given for two read-only arguments, once for each dtype and rank.

    Integer tensors are left out, since one that is valid as an index need not be as an offset.
    """
    candidates = [
        (slot, operand)
        for slot, operand in call.operands.items()
        if operand.dtype in INEXACT_DTYPES
        and operand.numel > 1
        and not (operand.layout or operand.fill.is_constant)
        and not snapshot.operator.may_write(slot[0])
    ]
    for (owner, first), (slot, second) in combinations(candidates, 2):
        key = SHARED_STORAGE, owner, slot, first.dtype, len(first.sizes)
        is_alike = (first.dtype, first.sizes) == (second.dtype, second.sizes)
        if is_alike and key not in snapshot.covered_keys and is_cheap(call):
            shared_call = call.with_atoms({slot: replace(first, storage_slot=owner)})
            if snapshot.limits.constrain_call(shared_call) == shared_call:
                snapshot.covered_keys.add(key)
                yield LayoutCase(shared_call, slot[0])


def _convert_deferred_case(case: OperatorCase) -> list[OperatorCase]:
    has_layout = any(operand.layout for operand in case.call.operands.values())
    return [LayoutCase(case.call)] if has_layout else []


RULE = define_operator_rule(
    "layout",
    LayoutCase,
    derive_cases,
    statement=(
        "The same values in another layout, or in a storage that two arguments share, give the "
        "same result, or a clean rejection."
    ),
    rests_on="the documentation of tensor views",
    no_case_reason="no argument has another layout",
    report_order=1,
    convert_deferred_case=_convert_deferred_case,
)
