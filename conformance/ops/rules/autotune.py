"""`ops.autotune`: every autotune config is as correct as the first, which the other rules run."""

from collections.abc import Iterator

from opconform.conformance.ops.buffers import POISON_BYTES, build_inputs, execute_call
from opconform.conformance.ops.comparison import find_difference
from opconform.conformance.ops.deferrals import VARIES
from opconform.conformance.ops.kernel_errors import make_kernel_error
from opconform.conformance.ops.launches import LaunchBackend, execute_with_gradients
from opconform.conformance.ops.rule import define_operator_rule
from opconform.conformance.ops.rules.layout import ACCIDENTAL_ERROR
from opconform.conformance.ops.snapshot import CorpusSnapshot
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.operators.corpus import has_no_empty_tensor
from opconform.fuzz.operators.integers import estimate_cost
from opconform.fuzz.rule import InapplicableError, MismatchError

_NO_CONFIGS = "it launches no kernel with several autotune configs"
_CALL_COUNT = 6


class AutotuneCase(OperatorCase, frozen=True):
    def verify(self, backend: LaunchBackend) -> Iterator[str]:
        if failure := self.find_failing_config(backend):
            raise failure[1]
        yield "agreed"

    def find_failing_config(self, backend: LaunchBackend) -> tuple[int, MismatchError] | None:
        """Return the index of the first config that differs from config 0, and the difference."""
        call, inputs = self.call, build_inputs(self.call)
        slots, expected, report = execute_with_gradients(backend, call, inputs)
        if report.config_count < 2:
            raise InapplicableError(_NO_CONFIGS)
        runs = (execute_call(backend, call, poison) for poison in (0, POISON_BYTES[0]))
        if expected.rejection or report.error or find_difference(call, *runs):
            raise InapplicableError("the first config rejects the call, or fails another rule")
        for index in range(1, report.config_count):
            actual, launches = backend.execute_variant(call, inputs, slots, index)
            if launches.error:
                error = make_kernel_error(launches.error)
                location = f"{error.actual}, with autotune config {index}"
                return index, MismatchError(error.what, error.expected, location, error.marks)
            if (rejection := actual.rejection) and (rejection.defect or rejection.is_accidental):
                expectation = f"a result with autotune config {index}, as with config 0"
                return index, MismatchError(ACCIDENTAL_ERROR, expectation, rejection.message)
            # The autotuner skips a config that the compiler rejects.
            if not actual.rejection and (difference := find_difference(call, expected, actual)):
                if find_difference(call, expected, backend.execute_variant(call, inputs, slots)[0]):
                    raise MismatchError(VARIES, difference.expected, difference.actual)
                expectation = f"{difference.expected}, as with autotune config 0"
                return index, MismatchError(
                    "result",
                    expectation,
                    f"{difference.actual} with config {index}",
                    difference.marks,
                )
        return None


def derive_cases(snapshot: CorpusSnapshot) -> Iterator[AutotuneCase]:
    """Yield varied calls and the largest, since configs differ where sizes exceed a block."""
    if snapshot.operator.is_interpreted:
        calls = [
            call
            for call in filter(has_no_empty_tensor, snapshot.accepted)
            if all(
                operand.dtype not in ("float16", "bfloat16") for operand in call.operands.values()
            )
        ] or [*snapshot.accepted]
        largest = sorted(calls, key=estimate_cost)[-_CALL_COUNT // 2 :]
        varied = snapshot.select_covering_calls(calls, _CALL_COUNT // 2, _CALL_COUNT // 2)
        yield from map(AutotuneCase, [*varied, *(call for call in largest if call not in varied)])


RULE = define_operator_rule(
    "autotune",
    AutotuneCase,
    derive_cases,
    statement="Every autotune config of a Triton kernel stays in bounds and gives the same result.",
    rests_on="`triton.autotune`",
    needs=("execute_variant",),
    no_case_reason=_NO_CONFIGS,
    report_order=20,
)
