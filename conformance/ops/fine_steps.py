"""Checks of a gradient between discontinuities that are closer than the usual steps."""

import numpy as np

from opconform.conformance.ops.comparison import upcast_to_double
from opconform.conformance.ops.experiments import get_double_values
from opconform.conformance.ops.finite_differences import TOLERANCES, GradientExperiment
from opconform.fuzz.operators.calls import Slot
from opconform.fuzz.operators.contents import cast_values

_ABSOLUTE_STEPS = {"float64": (2.0**-20, 2.0**-30), "float32": (2.0**-15,)}
_RELATIVE_STEPS = {"float64": (2.0**-20, 2.0**-30), "float32": (2.0**-12, 2.0**-16, 2.0**-20)}
_PART_DTYPES = {"complex128": "float64", "complex64": "float32"}
_MAX_STEEP_ELEMENT_COUNT = 8


def agrees_at_fine_steps(experiment: GradientExperiment, slot: Slot) -> bool:
    """Return whether the gradient of `slot` matches a central difference with a very small step."""
    dtype = experiment.call.operands[slot].dtype
    for step in _ABSOLUTE_STEPS[_PART_DTYPES.get(dtype, dtype)]:
        derivative = experiment.measure_derivative(slot, step)
        if derivative and derivative.numerical:
            error = abs(derivative.numerical - derivative.analytical)
            if error <= TOLERANCES[dtype] * abs(derivative.numerical):
                return True
    return False


def agrees_with_steep_elements_isolated(experiment: GradientExperiment, slot: Slot) -> bool:
    """Return whether the largest gradient elements are right one by one, and the others together.

    A sawtooth, such as a remainder by a divisor near 0, has a steep slope between dense jumps.
    A step that suits the other elements spans many jumps, and measures a slope near 0.
    """
    gradient = experiment.gradients.by_slot[slot]
    if gradient is None or np.iscomplexobj(gradient):
        return False
    slopes = upcast_to_double(gradient).ravel()
    verified_indices: list[int] = []
    for index in np.argsort(-np.abs(slopes))[:_MAX_STEEP_ELEMENT_COUNT].tolist():
        if not _has_one_sided_slope(experiment, slot, index, slopes[index]):
            return False
        verified_indices.append(index)
        match, _ = experiment.try_steps(slot, verified_indices)
        if match:
            return True
    return False


def _has_one_sided_slope(
    experiment: GradientExperiment, slot: Slot, index: int, slope: float
) -> bool:
    """Return whether `slope` is a one-sided derivative in the element at the flat `index`.

    The element may lie exactly on a jump, which every central difference would span.
    """
    operand = experiment.call.operands[slot]
    values = get_double_values(operand)
    center = experiment.evaluate_at(slot, values)
    if center is None or not slope or not np.isfinite(slope):
        return False
    for step in _RELATIVE_STEPS[operand.dtype]:
        for factor in (1 + step, 1 - step):
            shifted = values.copy()
            shifted.flat[index] *= factor
            input_change = (cast_values(shifted, operand.dtype) - values).flat[index]
            results = experiment.evaluate_at(slot, shifted)
            if input_change and results is not None:
                error = abs((results - center).sum() / input_change - slope)
                if error <= TOLERANCES[operand.dtype] * abs(slope):
                    return True
    return False
