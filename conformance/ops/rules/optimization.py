"""`ops.optimization`: a runtime's graph optimizations do not change the result of a call."""

from collections.abc import Iterator
from typing import Any, Self, cast

from msgspec.structs import replace

from opconform.conformance.ops.buffers import execute_cached
from opconform.conformance.ops.contract import (
    CallInputs,
    ExecutionConfig,
    ExecutionResult,
    OperatorBackend,
)
from opconform.conformance.ops.differential import compare_executions
from opconform.conformance.ops.execution import Execution
from opconform.conformance.ops.rule import define_operator_rule
from opconform.conformance.ops.snapshot import CorpusSnapshot, is_cheap, select_varied_calls
from opconform.conformance.ops.specification import METADATA, VALUES
from opconform.fuzz.operators.calls import Call
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.rule import InapplicableError, MismatchError


class _OptimizingBackend:
    """Executes each call with the optimizations of `backend`, for the differential check."""

    def __init__(self, backend: Any, constants: tuple[str, ...]) -> None:
        self._backend, self._constants = backend, constants
        self.get_schema = backend.get_schema

    def execute_call(
        self, call: Call, inputs: CallInputs, config: ExecutionConfig
    ) -> ExecutionResult:
        result: ExecutionResult = self._backend.execute_optimized(
            call, inputs, config, self._constants
        )
        return result


class OptimizationCase(OperatorCase, frozen=True):
    constants: tuple[str, ...] = ()
    """The tensor arguments whose values the optimizer knows, so that it may fold or prepack."""

    def verify(self, backend: OperatorBackend) -> Iterator[str]:
        call = self.call
        expected = execute_cached(backend, call)
        if expected.rejection:
            raise InapplicableError("it rejects the call")
        optimizing_backend = cast("OperatorBackend", _OptimizingBackend(backend, self.constants))
        executions = Execution(backend, call), Execution(optimizing_backend, call)
        actual = executions[1].run()
        if actual.rejection:  # known shapes and values allow checks that the kernel lacks
            raise InapplicableError("the optimized model rejects the call")
        if difference := compare_executions(executions, expected, actual):
            what = VALUES if difference.outputs else METADATA
            expected_text = f"{difference.expected}, as without optimization"
            raise MismatchError(what, expected_text, difference.actual, difference.marks)
        yield "constant inputs" if self.constants else "variable inputs"

    def list_simpler_options(self) -> list[Self]:
        constants = self.constants
        return [
            replace(self, constants=constants[:index] + constants[index + 1 :])
            for index in range(len(constants))
        ]

    def __str__(self) -> str:
        names = ", ".join(self.constants)
        return f"{self.call}, with constant {names}" if names else str(self.call)


def derive_cases(snapshot: CorpusSnapshot) -> Iterator[OptimizationCase]:
    """Yield varied calls: most with constant weights, and others with all or no inputs constant."""
    source = snapshot.source
    for call in select_varied_calls([*filter(is_cheap, snapshot.accepted)]):
        names = tuple(dict.fromkeys(name for name, _ in call.operands))
        subset = tuple([name for name in names if source.chance(0.5)])
        yield OptimizationCase(call, source.choice((names[1:], names[1:], names, subset)))


RULE = define_operator_rule(
    "optimization",
    OptimizationCase,
    derive_cases,
    statement=(
        "A call gives the same result with the runtime's graph optimizations as without them, "
        "whichever of its inputs are constants."
    ),
    rests_on="ONNX Runtime's manual of graph optimizations",
    needs=("execute_optimized",),
    report_order=9.5,
)
