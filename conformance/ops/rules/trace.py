"""`ops.trace`: an operator behaves under a tracing compiler as it does eagerly."""

from collections.abc import Iterator
from typing import Any, Self

from msgspec.structs import replace

from opconform.conformance.ops.buffers import build_inputs, execute_cached
from opconform.conformance.ops.contract import ExecutionResult, OperatorBackend
from opconform.conformance.ops.deferrals import EAGER_BACKWARD, FAKE_KERNEL
from opconform.conformance.ops.differential import compare_executions
from opconform.conformance.ops.execution import Execution
from opconform.conformance.ops.rule import define_operator_rule
from opconform.conformance.ops.rules.fake import NO_FAKE_KERNEL, FakeCase
from opconform.conformance.ops.rules.gradient import check_backward_runs, list_inexact_slots
from opconform.conformance.ops.snapshot import CorpusSnapshot
from opconform.fuzz.cases import encode_json
from opconform.fuzz.operators.calls import Call
from opconform.fuzz.operators.cases import OperatorCase, StoredVariant
from opconform.fuzz.rule import InapplicableError, MismatchError

TRACING = "tracing"
# A trace costs 10 to 100 times as much as an eager call.
_MIN_CASE_COUNT = 4
_MAX_CASE_COUNT = 12


class TraceCase(OperatorCase, frozen=True):
    has_backward: bool = False
    """Also trace the backward."""

    def verify(self, backend: OperatorBackend) -> Iterator[str]:
        call = self.call
        operator, result = backend.get_schema(call.operator), execute_cached(backend, call)
        if result.rejection:
            raise InapplicableError("it rejects the call")
        if result.resized or operator.only_changes_metadata:
            raise InapplicableError("the call resizes an argument, which no compiler supports")
        if not can_be_traced(backend, call):
            raise InapplicableError(NO_FAKE_KERNEL)
        if operator.fake_kernel == "registered":
            fake_case = FakeCase(call, is_symbolic=True, is_example=self.is_example)
            try:
                list(fake_case.compare_kernels(backend, checks_specialization=False))
            except MismatchError as error:
                raise MismatchError(FAKE_KERNEL, error.expected, error.actual) from None
        eager, expected = self.run_eagerly(backend)
        traced = replace(eager, is_traced=True)
        actual = traced.run()
        if actual.rejection:
            passes = "forward and backward" if eager.gradient_slots else "forward"
            raise MismatchError(TRACING, f"a trace of its {passes}", actual.rejection.message)
        if difference := compare_executions((eager, traced), expected, actual):
            expectation = f"{difference.expected}, as without tracing"
            raise MismatchError("result", expectation, difference.actual, difference.marks)
        yield "backward" if expected.gradients else "forward"

    def run_eagerly(self, backend: OperatorBackend) -> tuple[Execution, ExecutionResult]:
        """Run the call with gradients for all arguments, or else for one, or else for none."""
        call = self.call
        needs_backward = self.has_backward and backend.get_schema(call.operator).has_autograd_kernel
        slots = list_inexact_slots(call) if needs_backward else ()
        single_slots = [(slot,) for slot in slots]
        for gradient_slots in dict.fromkeys((slots, *single_slots, ())):
            if slots and not gradient_slots:
                self._require_no_backward(backend)
            execution = Execution(backend, call, gradient_slots=gradient_slots)
            result = execution.run()
            if not result.rejection:
                return execution, result
        raise InapplicableError("it rejects the call")

    def _require_no_backward(self, backend: OperatorBackend) -> None:
        """Raise unless the backward has failed because the operator has none."""
        try:
            check_backward_runs(backend, self.call, list_inexact_slots(self.call))
        except MismatchError as error:
            raise MismatchError(EAGER_BACKWARD, error.expected, error.actual) from None
        except InapplicableError:
            return

    def to_stored(self) -> StoredVariant:
        return StoredVariant(self.call, variant=int(self.has_backward), is_example=self.is_example)

    @classmethod
    def from_stored(cls, data: Any) -> Self:
        stored = StoredVariant.from_stored(data)
        return cls(stored.call, bool(stored.variant), is_example=stored.is_example)


def can_be_traced(backend: OperatorBackend, call: Call) -> bool:
    """Return whether a compiler has a way to compute the metadata of the results of `call`."""
    fake_kernel = backend.get_schema(call.operator).fake_kernel
    if fake_kernel == "derived":
        return not backend.execute_fake(call, build_inputs(call), is_symbolic=False).rejection
    return fake_kernel != "none"


def derive_cases(snapshot: CorpusSnapshot) -> Iterator[TraceCase]:
    operator = snapshot.operator
    if operator.fake_kernel == "none":
        return
    traceable = [
        call for call in snapshot.accepted if encode_json(call) not in snapshot.resizing_calls
    ]
    calls = snapshot.select_covering_calls(
        traceable or snapshot.accepted, _MIN_CASE_COUNT, _MAX_CASE_COUNT
    )
    for index, call in enumerate((*snapshot.examples, *calls)):
        is_example = index < len(snapshot.examples)
        yield TraceCase(call, has_backward=True, is_example=is_example)
        # Without gradients a compiler takes another path, on which it keeps mutations.
        if index == 0 and list_inexact_slots(call) and operator.has_autograd_kernel:
            yield TraceCase(call, is_example=is_example)


RULE = define_operator_rule(
    "trace",
    TraceCase,
    derive_cases,
    statement=(
        "The forward and the backward can be traced with symbolic sizes, and the traces give the "
        "eager results and gradients."
    ),
    rests_on="`torch.library.opcheck`, on AOT dispatch",
    needs=("execute_with_backward", "execute_fake", "differentiate"),
    no_case_reason=NO_FAKE_KERNEL,
    report_order=10,
)
