"""The differential check: the comparison of two executions that must give the same result."""

from opconform.conformance.ops.buffers import POISON_BYTES
from opconform.conformance.ops.comparison import (
    OutputDifference,
    find_difference,
    list_differences,
    require_readable,
)
from opconform.conformance.ops.contract import ExecutionConfig, ExecutionResult
from opconform.conformance.ops.deferrals import VARIES
from opconform.conformance.ops.execution import Execution, Executions
from opconform.conformance.ops.explanations import explain_difference, is_within_noise
from opconform.fuzz.rule import MismatchError, UnexercisedError

_REPEAT_POISONS = (0, 0, 0, POISON_BYTES[0])


def compare_executions(
    executions: Executions, expected: ExecutionResult, actual: ExecutionResult, floor: float = 0.0
) -> OutputDifference | None:
    """Return a difference between the results of `executions` that correct code cannot cause.

    Differences of up to `floor` are ignored. If the two executions are the same object, nothing
    but declared nondeterminism explains a difference. Otherwise rounding, overflow and the like
    may, and `UnexercisedError` is raised if every difference has such an explanation.
    """
    first, second = executions
    call = first.call
    differences = list(list_differences(call, expected, actual, floor))
    if not differences:
        if first is not second:
            require_readable(expected)
        return None
    if first.backend.get_schema(call.operator).is_bitwise_nondeterministic:
        differences = [
            difference for difference in differences if not is_within_noise(first, difference)
        ]
    elif first is not second:
        require_deterministic(first, expected)
        # Rounding depends neither on the bytes between the elements nor on earlier calls.
        if not second.is_traced and find_difference(
            call, actual, second.run(poison=POISON_BYTES[0])
        ):
            return differences[0]
    explanation = ""
    for difference in differences:
        if first is second or not (explanation := explain_difference(executions, difference)):
            return difference
    if explanation:
        raise UnexercisedError(explanation)
    return None


def require_deterministic(execution: Execution, result: ExecutionResult) -> None:
    """Raise `MismatchError` unless `execution` gives `result` every time."""
    for poison in _REPEAT_POISONS:
        repeated = execution.run(poison=poison, config=ExecutionConfig(allocation_poison=poison))
        if difference := find_difference(execution.call, result, repeated):
            raise make_variation_error(difference)


def make_variation_error(difference: OutputDifference) -> MismatchError:
    """Return the error for a `difference` between the results of identical calls."""
    expected = f"{difference.expected}, as from an identical call"
    return MismatchError(VARIES, expected, difference.actual, difference.marks)
