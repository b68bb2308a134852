"""One way to execute a call, which can be repeated with other values."""

from collections.abc import Mapping

from msgspec import Struct

from opconform.conformance.ops.buffers import build_inputs
from opconform.conformance.ops.comparison import OutputDifference, list_differences
from opconform.conformance.ops.contract import ExecutionConfig, ExecutionResult, OperatorBackend
from opconform.fuzz.operators.calls import Call, Slot
from opconform.fuzz.operators.contents import Array

Values = Mapping[Slot, Array]


class Execution(Struct, frozen=True):
    backend: OperatorBackend
    call: Call
    contiguous: str | None = None
    """The argument whose layout is ignored, or `ALL_ARGUMENTS`."""
    gradient_slots: tuple[Slot, ...] | None = None
    """If not None, the backward runs too, for these arguments."""
    is_traced: bool = False

    def run(
        self, values: Values | None = None, poison: int = 0, config: ExecutionConfig | None = None
    ) -> ExecutionResult:
        """Execute with `values` in place of the call's own, and `poison` around each tensor."""
        backend, call = self.backend, self.call
        inputs = build_inputs(call, poison, self.contiguous, values)
        if self.gradient_slots is None:
            return backend.execute_call(call, inputs, config or ExecutionConfig())
        return backend.execute_with_backward(call, inputs, self.gradient_slots, self.is_traced)


Executions = tuple[Execution, Execution]
"""The one that gives the expected result, and the one under test."""


def reproduce_difference(
    executions: Executions, difference: OutputDifference, values: Values, seed: int = 0
) -> bool | None:
    """Return whether the output still differs for `values`, or None if they are rejected."""
    config = ExecutionConfig(seed=seed)
    expected, actual = (execution.run(values, config=config) for execution in executions)
    if expected.rejection or actual.rejection:
        return None
    differences = list_differences(executions[0].call, expected, actual)
    return any(candidate.name == difference.name for candidate in differences)
