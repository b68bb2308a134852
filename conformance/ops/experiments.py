"""Helpers shared by the experiments that explain a difference between two executions."""

import numpy as np

from opconform.conformance.ops.comparison import OutputDifference, upcast_to_double
from opconform.fuzz.operators.calls import INEXACT_DTYPES, Call, Operand, Slot
from opconform.fuzz.operators.contents import Array, cast_values, get_values


def cast_like(operand: Operand, values: Array) -> Array:
    """Convert `values` to the dtype of `operand`, and make them equal along a broadcast dim."""
    layout = operand.layout
    if layout and layout.kind == "broadcast" and values.size and values.ndim:
        values = np.broadcast_to(values.take([0], layout.dim % values.ndim), values.shape)
    return cast_values(np.asarray(values), operand.dtype)


def get_double_values(operand: Operand) -> Array:
    """Return a writable double-precision copy of the values of `operand`."""
    return upcast_to_double(get_values(operand))


def get_inexact_operands(call: Call) -> dict[Slot, Operand]:
    """Return the non-empty floating-point and complex operands of `call`."""
    return {
        slot: operand
        for slot, operand in call.operands.items()
        if operand.dtype in INEXACT_DTYPES and operand.numel
    }


def get_wrong_elements(difference: OutputDifference) -> tuple[Array, Array]:
    """Return the expected and the actual values of the elements that differ."""
    assert difference.outputs and difference.errors is not None
    is_wrong = difference.errors > 0
    expected, actual = difference.outputs
    return np.asarray(expected.values)[is_wrong], np.asarray(actual.values)[is_wrong]


def is_index_valued(difference: OutputDifference) -> bool:
    """Return whether both outputs of `difference` could be indices: non-negative int64 values."""
    assert difference.outputs
    return all(
        output.dtype == "int64" and output.values is not None and output.values.min() >= 0
        for output in difference.outputs
    )
