"""Experiments that show whether correct code can cause a difference between two executions.

A property of the inputs alone explains nothing: each explanation changes the inputs, runs the
operator again, and holds only if the result behaves as that cause predicts.
"""

from collections.abc import Callable, Iterator
from math import inf

import numpy as np

from opconform.conformance.ops.comparison import (
    OutputDifference,
    compute_errors,
    get_epsilon,
    get_max_magnitude,
    get_named_outputs,
    list_differences,
    upcast_to_double,
)
from opconform.conformance.ops.contract import ExecutionResult
from opconform.conformance.ops.execution import Execution, Executions, reproduce_difference
from opconform.conformance.ops.experiments import (
    cast_like,
    get_double_values,
    get_inexact_operands,
    is_index_valued,
)
from opconform.conformance.ops.non_finite import (
    is_caused_by_non_finite_input,
    is_caused_by_overflow,
)
from opconform.conformance.ops.randomness import is_caused_by_randomness
from opconform.conformance.ops.underflow import is_caused_by_underflow
from opconform.fuzz.operators.calls import INEXACT_DTYPES, Constant, Operand
from opconform.fuzz.operators.contents import Array, get_uniform_samples, get_values

ROUNDING = "perturbing the inputs by a few roundings changes the result as much"
CANCELLATION = "the result is the rounding error of a sum that cancels"
OVERFLOW = "the inputs can overflow, and smaller ones give no difference"
UNDERFLOW = "a product of the inputs can be subnormal, and magnitudes near 1 give no difference"
NON_FINITE = "a non-finite input has no defined effect on the element"
TIES = "equal or duplicate indices may be taken in any order"
RANDOMNESS = "random numbers are assigned in memory order"
_SENSITIVITY_FACTOR = 8
"""An error is explained if it is at most this multiple of the change that an experiment causes."""
_PERTURBATION_COUNT = 32
_MIN_PERTURBATION_COUNT = 10
_MIN_STABLE_ELEMENTS = 4
_STABILITY_FACTOR = 256
_MIN_PERTURBATION = 2.0**-17
_MAX_EXACT_HALVES = 16
_RESEED_COUNT = 8
_HALF_DTYPES = ("float16", "bfloat16")
_INDEX_DTYPES = ("int32", "int64")


def explain_difference(executions: Executions, difference: OutputDifference) -> str:
    """Return the reason to discard `difference`, or an empty string if it is a fault."""
    explanations: dict[str, Callable[[Executions, OutputDifference], bool]] = {
        RANDOMNESS: is_caused_by_randomness,
        TIES: _is_caused_by_ties,
        OVERFLOW: is_caused_by_overflow,
        NON_FINITE: is_caused_by_non_finite_input,
        ROUNDING: _is_caused_by_rounding,
        CANCELLATION: _is_caused_by_cancellation,
        UNDERFLOW: is_caused_by_underflow,
    }
    with np.errstate(all="ignore"):
        for reason, is_cause in explanations.items():
            if is_cause(executions, difference):
                return reason
    return ""


def is_within_noise(execution: Execution, difference: OutputDifference) -> bool:
    """Return whether repeating `execution` changes the output by a comparable amount."""
    repetitions = ((0, execution.run()) for _ in range(_PERTURBATION_COUNT))
    return _has_comparable_changes(difference, repetitions)


def _is_caused_by_rounding(executions: Executions, difference: OutputDifference) -> bool:
    """Return whether perturbing the inputs changes the output by a comparable amount."""
    call = executions[0].call
    if _is_exact_arithmetic(executions[1], difference):
        return False
    # Without a floating-point input, an output can be rounded, but there is nothing to perturb.
    operands = get_inexact_operands(call)
    # Either execution may be the one that rounds coarsely. Tracing changes no kernel, and is slow.
    sides = [side for side, execution in enumerate(executions) if not execution.is_traced]
    is_any_accepted = False
    # A dtype argument allows a kernel to convert its inputs first.
    constants = [atom for _, atom in call.iterate_atoms() if isinstance(atom, Constant)]
    epsilons = [get_epsilon(atom.name) for atom in constants if atom.name in _HALF_DTYPES]
    min_epsilon = max(epsilons, default=_MIN_PERTURBATION)

    def run_perturbed() -> Iterator[tuple[int, ExecutionResult]]:
        nonlocal is_any_accepted
        for index in range(_PERTURBATION_COUNT if operands else 0):
            values = {
                slot: _perturb_values(operand, 31 * index + offset, min_epsilon)
                for offset, (slot, operand) in enumerate(operands.items())
            }
            side = sides[index % len(sides)]
            result = executions[side].run(values)
            is_any_accepted |= not result.rejection
            yield side, result

    if not difference.outputs:
        # A shape or a rejection may depend on a threshold.
        expected = executions[0].run()
        return any(
            change.name == difference.name and not change.outputs
            for side, result in run_perturbed()
            if side == 0
            for change in list_differences(call, expected, result)
        )
    if _has_comparable_changes(difference, run_perturbed()):
        return True
    if is_any_accepted or not (operands or difference.outputs[0].dtype in INEXACT_DTYPES):
        return False
    # No perturbed input is accepted. A difference from rounding rarely recurs with other values.
    recurrences = []
    for step in range(1, _RESEED_COUNT + 1):
        reseeded = call.reseed_fills(step).operands
        values = {slot: get_values(operand) for slot, operand in reseeded.items()}
        recurrences.append(reproduce_difference(executions, difference, values))
    return recurrences.count(False) > recurrences.count(True)


def _is_exact_arithmetic(execution: Execution, difference: OutputDifference) -> bool:
    """Return whether the inputs and outputs of a specified operator are too simple to be rounded.

    Perturbing them would explain any mistake at a tie, as in `round` or `eq`.
    """
    call, outputs = execution.call, difference.outputs
    if not (outputs and execution.backend.get_schema(call.operator).has_specification):
        return False
    numbers = [atom for _, atom in call.iterate_atoms() if isinstance(atom, float)]
    inputs = (*map(get_values, call.operands.values()), *numbers)
    arrays = map(np.asarray, (*inputs, *(output.values for output in outputs)))
    doubled = (2 * upcast_to_double(array) for array in arrays)
    return outputs[0].dtype in ("bool", "float32", "float64") and all(
        ((np.abs(values) <= _MAX_EXACT_HALVES) & (values == values.round())).all()
        for values in doubled
    )


def _is_caused_by_cancellation(executions: Executions, difference: OutputDifference) -> bool:
    """Return whether the error is that of a float32 sum whose exact result is 0 for any input.

    Such an error can be systematic, and then no small perturbation changes it.
    """
    if not difference.outputs or difference.errors is None:
        return False
    expected = difference.outputs[0]
    if expected.dtype not in INEXACT_DTYPES:
        return False
    operands = get_inexact_operands(executions[0].call)
    max_error = difference.errors.max()
    error_scales = [
        (operand.numel / difference.errors.size) ** 1.5 * get_max_magnitude(get_values(operand))
        for operand in operands.values()
    ]
    if not operands:  # the terms of a window function, say, have magnitudes near 1
        return bool(max_error <= 4 * get_epsilon("float32"))
    if max_error > 4 * get_epsilon("float32") * max(error_scales):
        return False
    shifted_inputs = {}
    for slot, operand in operands.items():
        values = get_double_values(operand)
        samples = get_uniform_samples(0, values.size).reshape(values.shape)
        shifted_inputs[slot] = cast_like(operand, values + get_max_magnitude(values) * samples)
    shifted = get_named_outputs(executions[0].run(shifted_inputs)).get(difference.name)
    if expected.values is None or not shifted or shifted.values is None:
        return False
    if shifted.values.shape != expected.values.shape:
        return False
    max_change = compute_errors(expected.values, shifted.values).max()
    return bool(max_change <= _SENSITIVITY_FACTOR * max_error)


def _has_comparable_changes(
    difference: OutputDifference, results: Iterator[tuple[int, ExecutionResult]]
) -> bool:
    """Return whether most of the wrong elements change by an eighth of their error in `results`.

    Each result comes with the side, 0 or 1, of the output that it is compared with.
    """
    if not difference.outputs or difference.errors is None:
        return False
    errors = difference.errors
    max_changes = np.zeros(errors.shape)
    for count, (side, result) in enumerate(results, 1):
        before, after = difference.outputs[side], get_named_outputs(result).get(difference.name)
        if not after or after.values is None or before.values is None:
            continue
        if after.sizes != before.sizes:
            return True
        changes = compute_errors(before.values, after.values)
        if before.dtype in INEXACT_DTYPES:
            # Near a pole, a finite element changes by about its own magnitude.
            magnitudes = np.abs(upcast_to_double(before.values))
            is_at_pole = (errors == inf) & (changes > magnitudes / 2) & (magnitudes > 1)
            changes = np.where(is_at_pole, inf, changes)
        elif before.dtype in _INDEX_DTYPES and is_index_valued(difference):
            # An index that changes at all could have changed to any other.
            changes = np.where(changes > 0, inf, 0)
        max_changes = np.maximum(max_changes, changes)
        unexplained_count = np.count_nonzero(errors > _SENSITIVITY_FACTOR * max_changes)
        if 2 * unexplained_count < np.count_nonzero(errors):
            return True
        # More perturbations could reveal a jump in a few elements, but not in this many.
        stable_count = np.count_nonzero(errors > _STABILITY_FACTOR * max_changes)
        is_stable = stable_count == np.count_nonzero(errors) >= _MIN_STABLE_ELEMENTS
        if is_stable and count >= _MIN_PERTURBATION_COUNT:
            return False
    return False


def _perturb_values(operand: Operand, seed: int, min_epsilon: float) -> Array:
    """Change each finite value of `operand` by 0.5 to 1 epsilon, in a random direction."""
    values = get_double_values(operand)
    epsilon = max(get_epsilon(operand.dtype), min_epsilon)
    samples = get_uniform_samples(seed, values.size).reshape(values.shape)
    factors = np.where(samples < 0.5, -0.5 - samples, samples)
    scales = np.where(values == 0, get_max_magnitude(values) or 1, values)
    perturbed = np.where(np.isfinite(values), values + scales * factors * epsilon, values)
    return cast_like(operand, perturbed)


def _is_caused_by_ties(executions: Executions, difference: OutputDifference) -> bool:
    """Return whether the outputs differ in the choice among equal values or duplicate indices."""
    if not difference.outputs:
        return False
    operands = executions[1].call.operands
    if is_index_valued(difference):
        arrays = map(get_values, operands.values())
        if any(selects_equal_values(values, difference) for values in arrays if values.size):
            return True
    # Which of several writes to one index comes last depends on the order of traversal.
    layout_kinds = {operand.layout.kind for operand in operands.values() if operand.layout}
    if layout_kinds.isdisjoint(("permuted", "channels-last")):
        return False
    distinct_indices = {
        slot: cast_like(operand, np.arange(operand.numel).reshape(operand.sizes))
        for slot, operand in operands.items()
        if operand.dtype in _INDEX_DTYPES
        and sum(size > 1 for size in operand.sizes) > 1
        and np.unique(get_values(operand)).size < operand.numel
    }
    if not distinct_indices:
        return False
    return not reproduce_difference(executions, difference, distinct_indices)


def selects_equal_values(values: Array, difference: OutputDifference) -> bool:
    """Return whether both outputs, as indices along some dim of `values`, select equal values."""
    assert difference.outputs
    expected, actual = (np.asarray(output.values) for output in difference.outputs)
    candidates = [(values, dim) for dim in range(values.ndim)]
    # Pooling indexes the flattened trailing dims.
    candidates += [(values.reshape((*values.shape[:dim], -1)), dim) for dim in range(values.ndim)]
    for array, dim in candidates:
        index_shape = (*array.shape[:dim], -1, *array.shape[dim + 1 :])
        is_in_range = max(expected.max(), actual.max()) < array.shape[dim]
        if is_in_range and expected.size % (array.size // array.shape[dim]) == 0:
            expected_selection = np.take_along_axis(array, expected.reshape(index_shape), dim)
            actual_selection = np.take_along_axis(array, actual.reshape(index_shape), dim)
            if not compute_errors(expected_selection, actual_selection).any():
                return True
    return False
