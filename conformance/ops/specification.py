"""The comparison of one call with its specification: a reference that is right for any input."""

from collections.abc import Iterator

import numpy as np

from opconform.conformance.ops.buffers import build_inputs, execute_cached
from opconform.conformance.ops.comparison import (
    OutputDifference,
    list_differences,
    require_readable,
    upcast_to_double,
)
from opconform.conformance.ops.contract import ExecutionConfig, ExecutionResult, OperatorBackend
from opconform.conformance.ops.differential import compare_executions, require_deterministic
from opconform.conformance.ops.execution import Execution
from opconform.conformance.ops.experiments import get_wrong_elements
from opconform.fuzz.operators.calls import Call
from opconform.fuzz.operators.features import classify_atom
from opconform.fuzz.rule import InapplicableError, MismatchError, UnexercisedError
from opconform.reference_impl.tensor.dtypes import DTYPES

FROM_REFERENCE = "as from the reference"
VALUES = "result"
METADATA = "metadata of result"
_OVERFLOW_MARGIN = 4
_DETECT_RANDOM = ExecutionConfig(detects_random=True)


def get_specification_call(backend: OperatorBackend, call: Call) -> Call:
    return Call(backend.get_schema(call.operator).reference, call.arguments)


def check_specification(backend: OperatorBackend, call: Call) -> Iterator[str]:
    """Raise `MismatchError` unless `call` gives the result of its specification."""
    kernel = Execution(backend, call)
    reference = Execution(backend, get_specification_call(backend, call))
    actual = execute_cached(backend, call)
    if actual.rejection:
        raise InapplicableError("it rejects the call")
    expected = reference.run()
    if expected.rejection:
        raise InapplicableError("the reference rejects the call")
    require_readable(expected)
    differences = list(list_differences(call, expected, actual))
    if not differences and _has_nothing_but_zeros(actual):
        require_deterministic(kernel, actual)  # new memory holds zeros too
    if differences and all(difference.outputs for difference in differences):
        _require_comparable_values(reference, expected, kernel, actual)
        if all(map(_is_near_overflow, differences)):
            raise UnexercisedError("one result overflows, and the other nearly does")
        if all(_has_overflowed(call, difference) for difference in differences):
            raise UnexercisedError("an intermediate overflows")
    if differences and (difference := _find_fault(reference, expected, kernel, actual)):
        what = VALUES if difference.outputs else METADATA
        expectation = f"{difference.expected}, {FROM_REFERENCE}"
        raise MismatchError(what, expectation, difference.actual, difference.marks)
    yield "results"


def _has_nothing_but_zeros(result: ExecutionResult) -> bool:
    arrays = [output.values for output in result.results if output.values is not None]
    return any(array.size and not array.any() for array in arrays)


def _has_overflowed(call: Call, difference: OutputDifference) -> bool:
    """Return whether the reference has a NaN, in each wrong element, for huge finite inputs."""
    categories = {name for operand in call.operands.values() for name in classify_atom(operand)}
    is_nan = np.isnan(upcast_to_double(get_wrong_elements(difference)[0])).all()
    return "huge" in categories and "non-finite" not in categories and bool(is_nan)


def _is_near_overflow(difference: OutputDifference) -> bool:
    assert difference.outputs
    dtype = DTYPES[difference.outputs[0].dtype]
    if dtype.kind != "float":
        return False
    expected, actual = map(upcast_to_double, get_wrong_elements(difference))
    limit = dtype.max_value / _OVERFLOW_MARGIN
    are_huge = (np.minimum(expected, actual) > limit) | (np.maximum(expected, actual) < -limit)
    return bool((are_huge & (np.isinf(expected) | np.isinf(actual))).all())


def _find_fault(
    reference: Execution, expected: ExecutionResult, kernel: Execution, actual: ExecutionResult
) -> OutputDifference | None:
    try:
        return compare_executions((reference, kernel), expected, actual)
    except MismatchError:
        raise UnexercisedError("the reference's result varies") from None


def _require_comparable_values(
    reference: Execution, expected: ExecutionResult, kernel: Execution, actual: ExecutionResult
) -> None:
    """Discard the case if its values are random, and defer it if the kernel's are not stable."""
    inputs = build_inputs(kernel.call)
    for call in (reference.call, kernel.call):
        if kernel.backend.execute_call(call, inputs, _DETECT_RANDOM).used_random_generator:
            raise InapplicableError("it draws random numbers")
    try:
        require_deterministic(reference, expected)
    except MismatchError:
        raise InapplicableError("the reference's result is unspecified") from None
    if not kernel.backend.get_schema(kernel.call.operator).is_bitwise_nondeterministic:
        require_deterministic(kernel, actual)
