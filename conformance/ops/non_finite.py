"""Experiments on whether overflow or a non-finite input causes a difference."""

from math import inf, log2

import numpy as np

from opconform.conformance.ops.comparison import (
    OutputDifference,
    get_max_magnitude,
    get_named_outputs,
    list_differences,
    upcast_to_double,
)
from opconform.conformance.ops.execution import Execution, Executions, Values, reproduce_difference
from opconform.conformance.ops.experiments import (
    cast_like,
    get_double_values,
    get_inexact_operands,
    get_wrong_elements,
    is_index_valued,
)
from opconform.fuzz.operators.calls import INEXACT_DTYPES, Call, Operand, Slot
from opconform.fuzz.operators.contents import Array, get_values

_SCALE_FACTORS = (16, 256)


def is_caused_by_overflow(executions: Executions, difference: OutputDifference) -> bool:
    """Return whether a sum or a product of the inputs can overflow, and smaller inputs agree."""
    if not difference.outputs:
        return False
    if _is_overflow_times_zero(executions[0].call, difference) or _overflows_in_both(
        executions, difference
    ):
        return True
    operands = get_inexact_operands(executions[0].call)
    dtypes = [difference.outputs[0].dtype, *(operand.dtype for operand in operands.values())]
    # Kernels on doubles may work in float32 inside, and none accumulates in an 8-bit float.
    exponent_limit = min(
        _get_max_exponent(dtype) for dtype in ("float32", *dtypes) if not dtype.startswith("float8")
    )
    exponents = _compute_exponents(operands)
    # The product of all elements, and the sum of their squares, bound what a reduction can reach.
    max_exponent = max(exponents[exponents > 0].sum(), 2 * exponents.max() + log2(exponents.size))
    min_exponent = min(exponents[exponents < 0].sum(), 2 * exponents.min())
    if max(max_exponent, -min_exponent) < exponent_limit - 2:
        return False
    is_finite = difference.errors is not None and np.isfinite(difference.errors).all()
    has_zero = not np.logical_and(*get_wrong_elements(difference)).all()
    # Overflow leaves a non-finite value or a 0, unless the inputs themselves are near the limit.
    if is_finite and not has_zero and 2 * np.abs(exponents).max() < exponent_limit:
        return False
    normalized = {slot: _normalize_magnitudes(operand) for slot, operand in operands.items()}
    if reproduce_difference(executions, difference, normalized) is False:
        # One element far from the limit overflows only a narrower type.
        restored = _restore_largest_elements(operands, normalized, 2 ** (exponent_limit / 6))
        return not reproduce_difference(executions, difference, restored)
    if is_finite:
        return False
    # A long sum overflows in half precision even for magnitudes near 1.
    reduced = {
        slot: cast_like(operands[slot], upcast_to_double(values) / 256)
        for slot, values in normalized.items()
    }
    return reproduce_difference(executions, difference, reduced) is False


def _is_overflow_times_zero(call: Call, difference: OutputDifference) -> bool:
    """Return whether a floating-point product of integers is 0 in one order, and NaN in another."""
    expected, actual = map(upcast_to_double, get_wrong_elements(difference))
    is_zero_and_nan = (np.isnan(expected) & (actual == 0)) | (np.isnan(actual) & (expected == 0))
    integers = (item for item in call.operands.values() if item.dtype not in INEXACT_DTYPES)
    exponent = sum(np.log2(np.abs(get_double_values(item)).clip(1)).sum() for item in integers)
    return bool(is_zero_and_nan.all()) and exponent > _get_max_exponent("float32")


def _compute_exponents(operands: dict[Slot, Operand]) -> Array:
    """Return 0, and the base-2 logarithm of each finite non-zero magnitude in `operands`."""
    arrays: list[Array] = [np.ones(1)]
    for operand in operands.values():
        magnitudes = np.abs(get_double_values(operand))
        arrays.append(magnitudes[np.isfinite(magnitudes) & (magnitudes > 0)])
    return np.asarray(np.log2(np.concatenate(arrays)))


def _normalize_magnitudes(operand: Operand) -> Array:
    """Map the finite values of `operand` to magnitudes near 1, keeping their order and signs."""
    values = get_double_values(operand)
    ranks = np.unique(np.abs(values), return_inverse=True)[1].reshape(values.shape)
    normalized = np.sign(values.real) * (0.5 + (ranks + 1) / (ranks.max() + 1))
    return cast_like(operand, np.where(np.isfinite(values), normalized, values))


def _overflows_in_both(executions: Executions, difference: OutputDifference) -> bool:
    """Return whether both executions overflow for larger inputs, and agree for smaller ones."""
    assert difference.errors is not None
    if np.isfinite(difference.errors).all():
        return False
    operands = get_inexact_operands(executions[0].call)

    def scale_inputs(factor: float) -> Values:
        return {
            slot: cast_like(operand, get_double_values(operand) * factor)
            for slot, operand in operands.items()
        }

    def has_non_finite_output(execution: Execution, inputs: Values) -> bool:
        output = get_named_outputs(execution.run(inputs)).get(difference.name)
        return bool(output and output.values is not None and not _is_all_finite(output.values))

    for inputs in map(scale_inputs, _SCALE_FACTORS):
        if not all(map(_is_all_finite, inputs.values())):
            continue
        if all(has_non_finite_output(execution, inputs) for execution in executions):
            smaller_inputs = scale_inputs(1 / _SCALE_FACTORS[-1])
            return reproduce_difference(executions, difference, smaller_inputs) is False
    return False


def _is_all_finite(values: Array) -> bool:
    return bool(np.isfinite(upcast_to_double(values)).all())


def _restore_largest_elements(
    operands: dict[Slot, Operand], inputs: Values, limit: float
) -> Values:
    """Return `inputs` with the largest element of each operand restored, clipped to `limit`."""
    restored = {}
    for slot, operand in operands.items():
        original = np.nan_to_num(get_double_values(operand).real, posinf=0, neginf=0)
        values = upcast_to_double(inputs[slot])
        index = np.abs(original).argmax()
        if abs(original.flat[index]) > 1:
            values.flat[index] = np.clip(original.flat[index], -limit, limit)
        restored[slot] = cast_like(operand, values)
    return restored


def _get_max_exponent(dtype: str) -> float:
    if dtype == "bool":
        return inf
    if dtype in INEXACT_DTYPES:
        import ml_dtypes  # slow, and only a worker needs it

        return float(ml_dtypes.finfo(dtype).maxexp)  # type: ignore[no-untyped-call]
    return 8 * np.dtype(dtype).itemsize - 1


def is_caused_by_non_finite_input(executions: Executions, difference: OutputDifference) -> bool:
    """Return whether the difference needs a non-finite input, whose effect on it is not defined."""
    call = executions[0].call
    operands = {
        slot: operand
        for slot, operand in get_inexact_operands(call).items()
        if not np.isfinite(get_values(operand)).all()
    }
    has_non_finite_scalar = any(
        str(atom) in ("inf", "-inf", "nan") for _, atom in call.iterate_atoms()
    )
    if not (difference.outputs and (operands or has_non_finite_scalar)):
        return False

    def replace_non_finite(replacement: float) -> Values:
        inputs = {}
        for slot, operand in operands.items():
            values = get_double_values(operand)
            inputs[slot] = cast_like(operand, np.where(np.isfinite(values), values, replacement))
        return inputs

    if operands and reproduce_difference(executions, difference, replace_non_finite(0.5)):
        return False
    expected, actual = difference.outputs
    if expected.dtype not in INEXACT_DTYPES:
        # Converting a non-finite value to an integer is undefined.
        return expected.dtype != "bool" and not is_index_valued(difference)
    is_expected_finite = np.isfinite(upcast_to_double(np.asarray(expected.values)))
    is_actual_finite = np.isfinite(upcast_to_double(np.asarray(actual.values)))
    # Infinity minus infinity gives NaN in one order of operations only, so two non-finite values
    # count as equal.
    assert difference.errors is not None
    is_wrong = np.logical_and(difference.errors, is_expected_finite | is_actual_finite)
    if not is_wrong.any():
        return True
    if (is_wrong & is_expected_finite & is_actual_finite).any() or not operands:
        return False
    # An algorithm may multiply an element by 0, where another skips it. The finite outputs then
    # do not depend on that element.
    bound = 2 * max(get_max_magnitude(get_values(operand)) for operand in operands.values()) + 1
    low_result = executions[0].run(replace_non_finite(-bound))
    high_result = executions[0].run(replace_non_finite(bound))
    for result in (low_result, high_result):
        output = get_named_outputs(result).get(difference.name)
        if not output or output.sizes != expected.sizes:
            return False
    return not any(
        change.errors is None or np.logical_and(change.errors, is_wrong).any()
        for change in list_differences(call, low_result, high_result)
        if change.name == difference.name
    )
