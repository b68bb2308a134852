"""Comparison of the results of two executions, with a fixed tolerance."""

from collections.abc import Iterator
from math import inf

import numpy as np
from msgspec import Struct

from opconform.conformance.ops.contract import ExecutionResult, OutputValue
from opconform.conformance.ops.marks import format_value, mark_output
from opconform.fuzz.operators.calls import INEXACT_DTYPES, Call, format_slot
from opconform.fuzz.operators.contents import Array, get_values
from opconform.fuzz.rule import UnexercisedError
from opconform.reference_impl.tensor.dtypes import DTYPES
from opconform.reports.marks import Marks

# Kernels on doubles may work in float32 inside, and those on floats in TensorFloat-32.
_MIN_TOLERANCE = 1e-3
_MAX_PRECISION_BITS = 24
# Without an upper bound, any result of a long half-precision input would pass.
_MAX_TOLERANCE = 0.25
_BASE_ROUNDING_COUNT = 8
_OUTLIER_FACTOR = 1000
_FLOAT32_MIN_EXPONENT = -125


class OutputDifference(Struct):
    name: str
    expected: str
    actual: str
    outputs: tuple[OutputValue, OutputValue] | None = None
    """The expected and the actual output, if only their values differ."""
    errors: Array | None = None
    """The absolute error of each element, or 0 within the tolerance. Infinite if non-finite."""

    @property
    def marks(self) -> Marks:
        if not self.outputs or self.errors is None:
            return ()
        return mark_output(self.name, self.outputs[1], self.outputs[0].values, self.errors)


def get_named_outputs(execution: ExecutionResult) -> dict[str, OutputValue]:
    """Return the results, written arguments and gradients, by their names in a failure."""
    outputs = {format_result_name(execution, result.slot): result for result in execution.results}
    for slot, argument in execution.written.items():
        outputs[format_slot(slot)] = argument
    for slot, gradient in execution.gradients.items():
        outputs[f"gradient of {format_slot(slot)}"] = gradient
    return outputs


def format_result_name(execution: ExecutionResult, slot: tuple[int, int]) -> str:
    has_one_result = all(result.slot[0] == 0 for result in execution.results)
    return format_slot(("result" if has_one_result else f"result {slot[0]}", slot[1]))


def format_metadata(output: OutputValue | None) -> str:
    """Format the dtype and the sizes of a tensor, or else the type of `output`."""
    if output is None:
        return "absent"
    if output.kind != "Tensor":
        return output.kind
    sizes = ["?" if size is None else str(size) for size in output.sizes]
    return f"{output.dtype}[{', '.join(sizes)}]"


def get_epsilon(dtype: str) -> float:
    """Return the machine epsilon of `dtype`, but at least float32's. It is 0 for exact dtypes."""
    if dtype not in INEXACT_DTYPES:
        return 0.0
    precision = DTYPES[dtype].precision or _MAX_PRECISION_BITS
    return 2.0 ** (1 - min(precision, _MAX_PRECISION_BITS))


def _get_underflow_threshold(dtype: str) -> float:
    """Return the magnitude below which a value loses digits, and a product may round to 0."""
    exponent = max(DTYPES[dtype].min_exponent or _FLOAT32_MIN_EXPONENT, _FLOAT32_MIN_EXPONENT)
    margin_bits = 10 if DTYPES[dtype].itemsize > 2 else 0
    return 2.0 ** (exponent + margin_bits)


def get_absolute_tolerance(call: Call, execution: ExecutionResult) -> float:
    """Return the smallest tolerance among the outputs of `execution`, for use in a reproducer."""
    tolerances = []
    for output in get_named_outputs(execution).values():
        if output.values is None or not output.values.size:
            continue
        if output.dtype in INEXACT_DTYPES:
            scale = _get_output_scale(call, output.values)
            tolerances.append(_get_relative_tolerance(call, output) * scale)
        else:
            tolerances.append(0.5)
    return min(filter(None, tolerances), default=0.0)


def _get_relative_tolerance(call: Call, output: OutputValue) -> float:
    """Return the tolerance for `output`. It grows with the length of a reduction."""
    operands = call.operands.values()
    # No kernel accumulates in an 8-bit float.
    dtypes = [operand.dtype for operand in operands if DTYPES[operand.dtype].itemsize > 1]
    epsilon = max(map(get_epsilon, (output.dtype, *dtypes)))
    output_numel = max(output.values.size, 1) if output.values is not None else 1
    reduction_length = max((operand.numel // output_numel for operand in operands), default=0)
    tolerance = epsilon * (_BASE_ROUNDING_COUNT + reduction_length)
    return min(max(_MIN_TOLERANCE, tolerance), _MAX_TOLERANCE)


def _get_output_scale(call: Call, values: Array) -> float:
    """Return the largest magnitude in `values`, ignoring outliers such as a mask's -1e9."""
    limit = _OUTLIER_FACTOR * max(get_input_magnitude(call), 1)
    magnitudes = np.abs(upcast_to_double(values))
    return float(magnitudes.max(initial=0, where=magnitudes <= limit))


def get_input_magnitude(call: Call) -> float:
    """Return the largest finite magnitude in the operands of `call`."""
    arrays = map(get_values, call.operands.values())
    return max(map(get_max_magnitude, arrays), default=0.0)


def list_differences(
    call: Call, expected: ExecutionResult, actual: ExecutionResult, floor: float = 0.0
) -> Iterator[OutputDifference]:
    """Yield each output that differs by more than its tolerance, and by more than `floor`."""
    if expected.rejection or actual.rejection:
        if not (expected.rejection and actual.rejection):
            yield OutputDifference("result", _describe_outcome(expected), _describe_outcome(actual))
        return
    expected_outputs, actual_outputs = get_named_outputs(expected), get_named_outputs(actual)
    for name in expected_outputs | actual_outputs:
        expected_output, actual_output = expected_outputs.get(name), actual_outputs.get(name)
        if not (
            expected_output and actual_output and _has_same_metadata(expected_output, actual_output)
        ):
            yield OutputDifference(
                name,
                f"{name} is {format_metadata(expected_output)}",
                f"{name} is {format_metadata(actual_output)}",
            )
        elif difference := _compare_values(call, name, expected_output, actual_output, floor):
            yield difference


def _has_same_metadata(expected: OutputValue, actual: OutputValue) -> bool:
    return (
        expected.kind == actual.kind
        and expected.dtype == actual.dtype
        and expected.sizes == actual.sizes
    )


def _compare_values(
    call: Call, name: str, expected: OutputValue, actual: OutputValue, floor: float
) -> OutputDifference | None:
    """Return a difference that shows the element with the largest error, if any is wrong."""
    if expected.values is None or actual.values is None:
        return None
    if expected.values.tobytes() == actual.values.tobytes():
        return None
    if _is_within_min_tolerance(expected.values, actual.values):
        return None
    errors = compute_errors(expected.values, actual.values)
    # An infinite error, as from poisoned memory, exceeds any tolerance.
    if expected.dtype in INEXACT_DTYPES and errors.any(where=errors < inf):
        scale = max(
            _get_output_scale(call, expected.values), _get_underflow_threshold(expected.dtype)
        )
        magnitudes = np.nan_to_num(np.abs(upcast_to_double(expected.values)), posinf=0)
        tolerances = np.maximum(magnitudes, scale) * _get_relative_tolerance(call, expected)
        errors = np.where(errors > np.maximum(tolerances, floor), errors, 0)
    if not errors.any():
        return None
    index = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
    element = f"{name}{list(index)}" if index else name
    return OutputDifference(
        name,
        f"{element} = {format_element(expected.values, index)}",
        f"{element} = {format_element(actual.values, index)}",
        (expected, actual),
        errors,
    )


def _is_within_min_tolerance(expected: Array, actual: Array) -> bool:
    """Decide the common case of ordinary rounding, without any pass over the inputs."""
    if expected.dtype.char not in "fd" or actual.dtype != expected.dtype:
        return False
    with np.errstate(all="ignore"):
        return bool((np.abs(actual - expected) - _MIN_TOLERANCE * np.abs(expected)).max() <= 0)


def _describe_outcome(execution: ExecutionResult) -> str:
    rejection = execution.rejection
    return f"a rejection ({rejection.message[:80]})" if rejection else "a result"


def require_readable(execution: ExecutionResult) -> None:
    """Discard the case if a result of `execution` was too large to be read."""
    if any(result.is_too_large for result in execution.results):
        raise UnexercisedError("a result is too large to compare")


def find_difference(
    call: Call, expected: ExecutionResult, actual: ExecutionResult
) -> OutputDifference | None:
    return next(list_differences(call, expected, actual), None)


def upcast_to_double(values: Array) -> Array:
    return values.astype(complex if values.dtype.kind == "c" else float)


def get_max_magnitude(values: Array) -> float:
    """Return the largest finite magnitude in `values`, or 0 if there is none."""
    magnitudes = np.abs(upcast_to_double(values))
    return float(magnitudes.max(initial=0, where=np.isfinite(magnitudes)))


def compute_errors(expected: Array, actual: Array) -> Array:
    """Return the absolute differences. They are infinite where a non-finite value differs."""
    left, right = upcast_to_double(expected), upcast_to_double(actual)
    with np.errstate(all="ignore"):
        errors = np.abs(left - right)
    if expected.dtype.kind in "iu":  # distinct large integers may round to one double
        return np.asarray(np.maximum(errors, expected != actual))
    is_equal = (left == right) | (np.isnan(left) & np.isnan(right))
    if expected.dtype.kind == "c":  # C leaves open which non-finite value complex arithmetic gives
        is_equal |= ~(np.isfinite(left) | np.isfinite(right))
    return np.where(is_equal, 0, np.where(np.isnan(errors), inf, errors))


def format_element(values: Array, index: tuple[int, ...]) -> str:
    return format_value(values[index].item())
