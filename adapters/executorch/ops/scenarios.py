"""A failing case of any rule, reduced to one kernel call and the outputs that it must give."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from opconform.adapters.executorch.ops.stack import StackValue
from opconform.conformance.ops.buffers import POISON_BYTES, build_inputs
from opconform.conformance.ops.comparison import compute_errors, get_absolute_tolerance
from opconform.conformance.ops.contract import (
    CallInputs,
    ExecutionConfig,
    ExecutionResult,
    OperatorBackend,
    OutputPlan,
    OutputValue,
    Rejection,
)
from opconform.conformance.ops.rules.out import OutCase, can_hold
from opconform.conformance.ops.rules.rank import RankCase
from opconform.conformance.ops.rules.validation import ValidationCase
from opconform.fuzz.operators.calls import Call
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.outcomes import CaughtCrashError
from opconform.fuzz.rule import UnexercisedError

if TYPE_CHECKING:
    from opconform.adapters.executorch.ops.backend import ExecuTorchBackend

POISON_BYTE = POISON_BYTES[0]
_MIN_TOLERANCE = 1e-30


class Expectation(Struct, frozen=True):
    outputs: Sequence[OutputValue] = ()
    """The results, then the written arguments. Empty if the call must only not crash."""
    tolerance: float = 0.0

    def is_violated(self, arrays: Sequence[NDArray[Any] | None]) -> bool:
        for expected, actual in zip(self.outputs, arrays, strict=False):
            if actual is None or expected.sizes != actual.shape:
                return True
            if expected.values is not None and np.any(
                compute_errors(expected.values, actual) > self.tolerance
            ):
                return True
        return False


class Scenario(Struct, frozen=True):
    call: Call
    inputs: CallInputs
    stack: Sequence[StackValue]
    expectation: Expectation
    """Empty if the kernel crashes or accesses a guard page."""
    written_names: Sequence[str]


def get_failing_call(case: OperatorCase) -> Call:
    return case.pad_call() if isinstance(case, RankCase) else case.call


def compute_expectation(backend: "ExecuTorchBackend", call: Call) -> Expectation:
    if not backend.get_schema(call.operator).has_specification:
        return Expectation()
    reference_call = Call(backend.get_schema(call.operator).reference, call.arguments)
    expected = backend.execute_call(reference_call, build_inputs(call), ExecutionConfig())
    if expected.used_random_generator:
        return Expectation()
    tolerance = max(get_absolute_tolerance(call, expected), _MIN_TOLERANCE)
    return Expectation(_list_outputs(expected), tolerance)


def find_scenario(backend: "ExecuTorchBackend", case: OperatorCase) -> Scenario | None:
    """Return a single call that shows the failure of `case`, if running it does."""
    call = get_failing_call(case)
    inputs, expectation = build_inputs(call), compute_expectation(backend, call)
    written_names = [
        parameter.name
        for parameter in backend.get_schema(call.operator).parameters
        if parameter.is_written
    ]
    for plans in _list_plan_options(cast(OperatorBackend, backend), case):
        stack = backend.build_stack(call, inputs, plans)
        if isinstance(stack, Rejection):
            continue
        result = _execute_guarded(backend, call, inputs, plans)
        if not result:
            return Scenario(call, inputs, stack, Expectation(), written_names)
        if plans and isinstance(case, OutCase):
            outputs = [
                output if can_hold(output, plan.dtype) else replace(output, values=None)
                for output, plan in zip(expectation.outputs, plans, strict=False)
            ]
            expectation = replace(expectation, outputs=outputs)
        if expectation.is_violated([output.values for output in _list_outputs(result)]):
            return Scenario(call, inputs, stack, expectation, written_names)
    return None


def _list_plan_options(
    backend: OperatorBackend, case: OperatorCase
) -> Sequence[tuple[OutputPlan, ...] | None]:
    try:
        if isinstance(case, OutCase):
            return [tuple(case.list_plans(backend))]
        if isinstance(case, ValidationCase) and case.valid_call:
            return [*map(tuple, case.list_plan_options(backend))]
    except (UnexercisedError, CaughtCrashError):
        return []
    return [None]


def _execute_guarded(
    backend: "ExecuTorchBackend",
    call: Call,
    inputs: CallInputs,
    plans: tuple[OutputPlan, ...] | None,
) -> ExecutionResult | None:
    """Return the result of `call`, or None if it crashes with a guard page on either side."""
    for side in ("after", "before", None):
        config = ExecutionConfig(POISON_BYTE, guard_pages=side, outputs=plans)
        try:
            result = backend.execute_call(call, inputs, config)
        except CaughtCrashError:
            return None
        has_fault = side and (result.page_access or result.overflowed_allocation)
        if has_fault or (result.rejection and result.rejection.abort_site):
            return None
    return result


def _list_outputs(result: ExecutionResult) -> list[OutputValue]:
    return [item for item in (*result.results, *result.written.values()) if item.kind == "Tensor"]
