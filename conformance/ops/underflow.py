"""The experiment on whether a subnormal intermediate value causes a difference."""

import numpy as np
from msgspec.structs import replace

from opconform.conformance.ops.comparison import OutputDifference
from opconform.conformance.ops.execution import Executions, reproduce_difference
from opconform.conformance.ops.experiments import (
    cast_like,
    get_double_values,
    get_inexact_operands,
)
from opconform.fuzz.operators.calls import Operand
from opconform.fuzz.operators.contents import Array, get_values
from opconform.fuzz.operators.mutator import replace_dtype

_MIN_NORMAL_EXPONENTS = {"float16": -14, "bfloat16": -126, "float32": -126}
_WIDER_DTYPES = {"float16": "float32", "bfloat16": "float64", "float32": "float64"}


def is_caused_by_underflow(executions: Executions, difference: OutputDifference) -> bool:
    """Return whether a product of the inputs can be subnormal, and the difference depends on that.

    A subnormal value has few significant bits, and a later division or multiplication scales its
    error up. Perturbing the inputs does not reveal that error, because the value rounds the same.
    """
    if not difference.outputs or difference.errors is None:
        return False
    dtype = difference.outputs[0].dtype
    min_exponent = _MIN_NORMAL_EXPONENTS.get(dtype)
    if min_exponent is None or difference.errors.max() > 2.0 ** (min_exponent / 2):
        return False
    operands = get_inexact_operands(executions[0].call)
    if sum(map(_sum_negative_exponents, operands.values())) >= min_exponent:
        return False
    # A fault in the kernel for `dtype` recurs with other magnitudes.
    centered = {slot: _center_magnitudes(operand) for slot, operand in operands.items()}
    if reproduce_difference(executions, difference, centered) is not False:
        return False
    # A fault that depends on the values recurs in a dtype with a wider range.
    first, second = (
        replace(execution, call=replace_dtype(execution.call, dtype, _WIDER_DTYPES[dtype]))
        for execution in executions
    )
    widened = {
        slot: cast_like(first.call.operands[slot], get_double_values(operand))
        for slot, operand in operands.items()
    }
    return not reproduce_difference((first, second), difference, widened)


def _sum_negative_exponents(operand: Operand) -> float:
    """Return the base-2 logarithm of the product of the non-zero magnitudes below 1."""
    magnitudes = np.abs(get_double_values(operand))
    return float(np.log2(magnitudes[(magnitudes > 0) & (magnitudes < 1)]).sum())


def _center_magnitudes(operand: Operand) -> Array:
    """Map the finite non-zero values to magnitudes near 1 whose product is 1, in the same order."""
    values = get_double_values(operand)
    is_mapped = np.isfinite(values) & (values != 0)
    if not is_mapped.any():
        return get_values(operand)
    magnitudes = np.abs(values[is_mapped])
    ranks = np.unique(magnitudes, return_inverse=True)[1]
    exponents = (ranks - ranks.mean()) / (ranks.max() + 1)
    values[is_mapped] *= 2.0**exponents / magnitudes
    return cast_like(operand, values)
