"""Experiments on whether two executions differ only in the order of their random numbers."""

from typing import Any

import numpy as np

from opconform.conformance.ops.comparison import (
    OutputDifference,
    get_named_outputs,
    upcast_to_double,
)
from opconform.conformance.ops.contract import ExecutionConfig
from opconform.conformance.ops.execution import Execution, Executions, reproduce_difference
from opconform.fuzz.operators.calls import Operand, Slot
from opconform.fuzz.operators.contents import Array, get_values

_CONSTANT_COUNT = 8
_SEED_COUNT = 32
_MAX_SAMPLED_ELEMENTS = 256
_MAX_STANDARD_ERRORS = 8
_NON_FINITE_SUBSTITUTE = 1e100


def is_caused_by_randomness(executions: Executions, difference: OutputDifference) -> bool:
    """Return whether the operator draws random numbers, and differs even for constant inputs.

    A kernel that misreads a layout gets the right values from a constant tensor.
    """
    reference, tested = executions
    schema = reference.backend.get_schema(reference.call.operator)
    if not schema.is_seeded:
        result = reference.run(config=ExecutionConfig(detects_random=True))
        if not result.used_random_generator:
            return False
    if tested.is_traced:  # a decomposition may draw other numbers
        return schema.is_composite
    operands = {slot: operand for slot, operand in tested.call.operands.items() if operand.numel}
    if not _differs_for_constant_inputs(executions, difference, operands):
        return False
    expected = _sample_wrong_elements(reference, difference)
    actual = _sample_wrong_elements(tested, difference)
    if expected is None or actual is None:
        return True  # the shape is random too
    if (expected != expected[0]).any():
        return _have_same_distribution(expected, actual)
    # The seed has no effect, so the operator has its own generator.
    return _is_permutation(executions, difference, operands)


def _differs_for_constant_inputs(
    executions: Executions, difference: OutputDifference, operands: dict[Slot, Operand]
) -> bool:
    """Return whether `difference` may recur if each non-contiguous operand is a constant."""
    arrays = {slot: get_values(operand) for slot, operand in operands.items() if operand.layout}
    if not arrays:
        return False
    for index in range(2 * _CONSTANT_COUNT):
        inputs = {
            slot: np.full_like(values, _choose_constant(values, index))
            for slot, values in arrays.items()
        }
        seed = max(index - _CONSTANT_COUNT, 0)
        if reproduce_difference(executions, difference, inputs, seed) is not False:
            return True
    return False


def _choose_constant(values: Array, index: int) -> Any:
    """Return evenly spaced elements of `values` by `index`, and then 0.5, at which noise shows."""
    element = values.flat[index % _CONSTANT_COUNT * values.size // _CONSTANT_COUNT]
    is_float = values.dtype.kind not in "iub"
    return 0.5 if is_float and (index >= _CONSTANT_COUNT or not np.isfinite(element)) else element


def _is_permutation(
    executions: Executions, difference: OutputDifference, operands: dict[Slot, Operand]
) -> bool:
    """Return whether, for constant `operands`, both outputs hold the same values in any order."""
    arrays = {slot: get_values(operand) for slot, operand in operands.items()}
    inputs = {slot: np.full_like(values, values.max()) for slot, values in arrays.items()}
    sorted_outputs = []
    for execution in executions:
        output = get_named_outputs(execution.run(inputs)).get(difference.name)
        if not output or output.values is None:
            return False
        sorted_outputs.append(np.sort(upcast_to_double(output.values), axis=None))
    expected, actual = sorted_outputs
    return expected.shape == actual.shape and np.allclose(expected, actual, 1e-2, equal_nan=True)


def _sample_wrong_elements(execution: Execution, difference: OutputDifference) -> Array | None:
    """Return a row of the wrong elements' values for each seed, or None if their shape varies."""
    rows = []
    for seed in range(_SEED_COUNT):
        result = execution.run(config=ExecutionConfig(seed=seed))
        output = get_named_outputs(result).get(difference.name)
        values = output.values if output else None
        if values is None or difference.errors is None or values.shape != difference.errors.shape:
            return None
        rows.append(upcast_to_double(values).real[difference.errors > 0][:_MAX_SAMPLED_ELEMENTS])
    samples: Array = np.nan_to_num(
        np.array(rows),
        nan=_NON_FINITE_SUBSTITUTE,
        posinf=_NON_FINITE_SUBSTITUTE,
        neginf=-_NON_FINITE_SUBSTITUTE,
    )
    return samples


def _have_same_distribution(expected: Array, actual: Array) -> bool:
    """Compare two samples, column by column, by their means and by their most frequent values."""
    standard_error = np.sqrt((expected.var(0) + actual.var(0)) / _SEED_COUNT)
    tolerance = _MAX_STANDARD_ERRORS * standard_error + 1e-2 * np.abs(expected).mean(0)
    is_different = np.abs(expected.mean(0) - actual.mean(0)) > tolerance
    middle = _SEED_COUNT // 2
    for sample, other_sample in ((expected, actual), (actual, expected)):
        # A value that half of the seeds give is a median of the sample.
        for median in np.sort(sample, 0)[middle - 1 : middle + 1]:
            is_frequent = 2 * (sample == median).sum(0) >= _SEED_COUNT
            is_in_other = np.isclose(other_sample, median, rtol=1e-2, atol=0).any(0)
            is_different |= is_frequent & ~is_in_other
    return bool(4 * is_different.sum() < is_different.size)
