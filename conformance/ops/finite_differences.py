"""Comparison of an operator's gradients with derivatives from finite differences."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import ClassVar, NamedTuple

import numpy as np
from msgspec.structs import replace

from opconform.conformance.ops.backward_runs import (
    is_clean_rejection,
    list_differentiable_slots,
    list_outputs,
    make_upstream_gradients,
)
from opconform.conformance.ops.buffers import (
    build_inputs,
    execute_cached,
    get_buffer,
    replace_input_values,
)
from opconform.conformance.ops.comparison import upcast_to_double
from opconform.conformance.ops.contract import (
    ExecutionConfig,
    ExecutionResult,
    Gradients,
    OperatorBackend,
)
from opconform.conformance.ops.discontinuities import has_discontinuity
from opconform.conformance.ops.experiments import get_double_values
from opconform.fuzz.operators.calls import INEXACT_DTYPES, Call, Fill, Layout, Operand, Slot
from opconform.fuzz.operators.contents import Array, cast_values, get_values
from opconform.fuzz.operators.features import classify_atom, has_extreme_values
from opconform.fuzz.operators.layouts import list_alternative_layouts
from opconform.fuzz.rule import InapplicableError, UnexercisedError
from opconform.reference_impl.tensor.dtypes import DTYPES

STEP_FUNCTION = "its result is a step function, for which any gradient is a convention"
TOLERANCES = {"float64": 2e-3, "float32": 1e-2, "complex128": 2e-3, "complex64": 1e-2}
_MAX_VALUE_RANGE = 200
_FLAT_CANDIDATE_COUNT = 4
_NEGLIGIBLE_FRACTION = 1e-2
_SMALLEST_STEP = 2.0**-11
_FLOAT32_EPSILON = 2.0**-23
_STEPS = (2.0**-8, 2.0**-5, _SMALLEST_STEP)
_RELATIVE_NOISE = 2.0**-19
"""16 times the epsilon of float32, in which a kernel on doubles may also work."""


def is_smooth(operand: Operand, dtypes: Collection[str] = TOLERANCES) -> bool:
    """Return whether `operand` has moderate values, with no tie or special value by design."""
    fill = operand.fill
    is_spread = (
        fill.kind in ("uniform", "simplex") and 0.5 <= fill.high - fill.low <= _MAX_VALUE_RANGE
    )
    is_broadcast = operand.layout is not None and operand.layout.kind == "broadcast"
    has_generic_values = (is_spread or fill.kind == "given") and fill.special_value is None
    is_supported = operand.dtype in dtypes and operand.numel > 0
    return is_supported and has_generic_values and not is_broadcast


def can_be_differenced(call: Call, dtypes: Collection[str] = TOLERANCES) -> bool:
    """Return whether finite differences in `dtypes` are meaningful for `call`."""
    operands = call.operands.values()
    for operand in operands:
        has_low_precision = operand.dtype in INEXACT_DTYPES and operand.dtype not in dtypes
        if has_low_precision or "non-finite" in classify_atom(operand):
            return False
    return any(is_smooth(operand, dtypes) for operand in operands) and not has_extreme_values(call)


def list_smooth_slots(
    call: Call, constants: Collection[str], dtypes: Collection[str] = TOLERANCES
) -> list[Slot]:
    """List the smooth operands of `call` that are not named in `constants`."""
    operands = call.operands.items()
    return [
        slot
        for slot, operand in operands
        if is_smooth(operand, dtypes) and slot[0] not in constants
    ]


class DirectionalDerivative(NamedTuple):
    """The derivative of the weighted sum of the results, along one direction of one argument."""

    step: float
    numerical: float
    """From central differences."""
    analytical: float
    """From the gradient that the backward pass returned."""
    asymmetry: float
    """The difference between the two one-sided derivatives."""
    scale: float
    """The magnitude that tolerances are relative to."""
    noise: float
    """A bound on the rounding error of `numerical`."""
    terms: Array
    """The contribution of each element of the results to `numerical`."""


class GradientMismatch(NamedTuple):
    slot: Slot
    derivative: DirectionalDerivative
    is_missing: bool
    """The backward pass returned no gradient for `slot`."""


class GradientExperiment:
    """One call, the weights of its results, and the gradients that the backward pass returned.

    A complex tensor counts as its real and imaginary parts. The gradient of those is the conjugate
    Wirtinger derivative, which is PyTorch's convention.
    """

    tolerances: ClassVar[Mapping[str, float]] = TOLERANCES
    """For each differentiated dtype, the error relative to `DirectionalDerivative.scale`."""

    def __init__(
        self,
        backend: OperatorBackend,
        call: Call,
        upstream_layout_index: int | None,
        constants: Collection[str],
    ) -> None:
        """Run `call` and its backward, for the arguments that are not named in `constants`.

        `upstream_layout_index` selects the layout of the upstream gradients. None is contiguous.
        """
        self.backend, self.call, self.constants = backend, call, constants
        self.inputs = build_inputs(call)
        self.base_result = execute_cached(backend, call)
        self.slots = list_smooth_slots(call, constants, self.tolerances)
        weights = make_upstream_gradients(backend, self.base_result, self.tolerances)
        self.weights = {
            index: replace(weight, layout=_choose_layout(weight.sizes, upstream_layout_index))
            for index, weight in weights.items()
        }
        """The upstream gradients, by the index of their output."""
        if self.base_result.rejection or not (self.slots and self.weights):
            raise InapplicableError("it has no floating-point argument and result")
        self.gradients = self.differentiate(self.slots)
        # An operator may declare an argument constant by rejecting a request for its gradient.
        is_rejected = is_clean_rejection(self.gradients) and len(self.slots) > 1
        if is_rejected and (slots := list_differentiable_slots(self.slots, self.differentiate)):
            self.gradients = self.differentiate(slots)
        # An argument that is written but not returned is state, such as a running mean.
        results = self.base_result.results
        for slot, gradient in [*self.gradients.by_slot.items()]:
            is_returned = any(slot in result.aliased_arguments for result in results)
            if gradient is None and slot in self.base_result.written and not is_returned:
                del self.gradients.by_slot[slot]
        if not (self.gradients.by_slot or self.gradients.rejection):
            raise InapplicableError("no argument has a gradient")

    @property
    def steps(self) -> tuple[float, ...]:
        return _STEPS

    @property
    def relative_noise(self) -> float:
        return _RELATIVE_NOISE

    @property
    def differentiates_written_argument(self) -> bool:
        result_count = len(self.base_result.results)
        return any(index >= result_count for index in self.gradients.differentiable_results)

    def make_direction(self, slot: Slot) -> Operand:
        """Make the random direction along which the argument in `slot` is perturbed."""
        operand = self.call.operands[slot]
        dtype = "complex128" if DTYPES[operand.dtype].kind == "complex" else "float64"
        return Operand(dtype, operand.sizes, Fill("uniform", -1, 1, operand.fill.seed + 7))

    def differentiate(self, slots: Sequence[Slot], is_contiguous: bool = False) -> Gradients:
        """Run the backward for `slots`. With `is_contiguous`, ignore the upstream layout."""
        weights = {
            index: get_buffer(weight, is_contiguous) for index, weight in self.weights.items()
        }
        return self.backend.differentiate(self.call, self.inputs, slots, weights)

    @property
    def upstream_description(self) -> str:
        """A clause for a message that names the upstream layout, which the call does not show."""
        layouts = [weight.layout for weight in self.weights.values() if weight.layout]
        return f", given an upstream gradient {layouts[0]}" if layouts else ""

    def find_mismatches(self) -> list[GradientMismatch]:
        """Return the wrong gradients. Raise `UnexercisedError` if the evidence is inconclusive."""
        mismatches: list[GradientMismatch] = []
        locally_constant: list[GradientMismatch] = []
        matches: list[DirectionalDerivative] = []
        for slot, gradient in self.gradients.by_slot.items():
            match, derivatives = self.try_steps(slot)
            if match:
                matches.append(match)
            elif derivatives and not (derivatives[-1].numerical or derivatives[-1].asymmetry):
                locally_constant.append(GradientMismatch(slot, derivatives[-1], False))
            else:
                for coarser, finer in pairwise(derivatives):
                    if is_conclusive_mismatch(coarser, finer):
                        mismatches.append(GradientMismatch(slot, finer, gradient is None))
                        break
        # Beside a smooth argument, one that has no effect at all must have no gradient.
        if scale := max((match.scale for match in matches), default=0):
            for mismatch in locally_constant:
                has_gradient = abs(mismatch.derivative.analytical) > _NEGLIGIBLE_FRACTION * scale
                if has_gradient and self._has_no_effect(mismatch.slot):
                    mismatches.append(mismatch)
        # The parameters of a step function, such as a quantizer's scale, often have no gradient.
        if any(mismatch.is_missing for mismatch in mismatches) and self._has_surrogate_gradient():
            mismatches = [
                mismatch
                for mismatch in mismatches
                if not (mismatch.is_missing and self._is_step_parameter(mismatch.slot))
            ]
            if not (mismatches or matches):
                raise InapplicableError(STEP_FUNCTION)
        if not mismatches and locally_constant:
            raise InapplicableError(STEP_FUNCTION)
        if not (mismatches or matches):
            raise UnexercisedError("finite differences do not converge to a derivative")
        return mismatches

    def try_steps(
        self, slot: Slot, fixed_indices: Sequence[int] = ()
    ) -> tuple[DirectionalDerivative | None, list[DirectionalDerivative]]:
        """Return a derivative that matches the gradient, or else all, by descending step."""
        tolerance = self.tolerances[self.call.operands[slot].dtype]
        derivatives = []
        for step in self.steps:
            if derivative := self.measure_derivative(slot, step, fixed_indices):
                if (
                    abs(derivative.numerical - derivative.analytical)
                    <= tolerance * derivative.scale
                ):
                    return derivative, []
                derivatives.append(derivative)
        return None, sorted(derivatives, key=lambda derivative: -derivative.step)

    def evaluate_at(self, slot: Slot, values: Array) -> Array | None:
        """Return the weighted results for `values` in place of the argument `slot`."""
        values = cast_values(np.asarray(values), self.inputs[slot].dtype)
        inputs = replace_input_values(self.inputs, self.call, {slot: values})
        return self._weight_results(self.backend.execute_call(self.call, inputs, ExecutionConfig()))

    def _has_same_results(self, slot: Slot, values: Array) -> bool:
        expected, actual = self._weight_results(self.base_result), self.evaluate_at(slot, values)
        return np.array_equal(actual, expected)  # type: ignore[arg-type]

    def _has_no_effect(self, slot: Slot) -> bool:
        values = get_double_values(self.call.operands[slot])
        return all(
            self._has_same_results(slot, values * factor + factor)
            for factor in (-1e4, -30, -1, 0, 1, 30, 1e4)
        )

    def _has_surrogate_gradient(self) -> bool:
        """Return whether an argument has a gradient although small changes of it have no effect."""
        for slot, operand in self.call.operands.items():
            if operand.dtype not in TOLERANCES or not operand.numel:
                continue
            gradient = None
            with suppress(InapplicableError):
                gradient = self.differentiate([slot]).by_slot.get(slot)
            if gradient is None or not gradient.any():
                continue
            # Both points are on one side of the values, which may lie exactly on a discontinuity.
            values, direction = get_double_values(operand), get_values(self.make_direction(slot))
            near = self.evaluate_at(slot, values + _SMALLEST_STEP / 8 * direction)
            far = self.evaluate_at(slot, values + _SMALLEST_STEP / 4 * direction)
            if near is None or far is None:
                continue
            if (near == far).all() or self.is_straight_through(slot, gradient):
                return True
        return False

    def is_straight_through(self, slot: Slot, gradient: Array | None) -> bool:
        """Return whether the result is a step function of `slot`, which `gradient` ignores."""
        if gradient is None:
            return False
        upstream = get_values(self.weights[self.gradients.differentiable_results[0]])
        if gradient.shape == upstream.shape:
            is_passed_through = np.isclose(gradient, upstream, rtol=1e-4) | (gradient == 0)
            if is_passed_through.all() and self._has_discontinuity(slot):
                return True
        # A quantizer's scale may follow the largest elements, so only the others have no effect.
        values = get_double_values(self.call.operands[slot])
        # An effect below the rounding error of the results would vanish in a smooth function too.
        results = self._weight_results(self.base_result)
        resolution = _FLOAT32_EPSILON * (0 if results is None else np.abs(results).max(initial=0))
        effects = np.abs(values * upcast_to_double(gradient)) * _SMALLEST_STEP
        order = np.abs(values).argsort(axis=None)
        indices = order[effects.ravel()[order] > resolution]
        for index in indices[:_FLAT_CANDIDATE_COUNT]:
            perturbed = values.copy()
            perturbed.flat[index] *= 1 + _SMALLEST_STEP
            if self._has_same_results(slot, perturbed) and self._has_discontinuity(slot, index):
                return True
        return False

    def _is_step_parameter(self, slot: Slot) -> bool:
        return self._has_discontinuity(slot) or self._has_discontinuity(slot, range_factor=4)

    def _has_discontinuity(
        self, slot: Slot, index: int | None = None, range_factor: float = 1
    ) -> bool:
        values = get_double_values(self.call.operands[slot])
        return has_discontinuity(partial(self.evaluate_at, slot), values, index, range_factor)

    def measure_derivative(
        self, slot: Slot, step: float, fixed_indices: Sequence[int] = ()
    ) -> DirectionalDerivative | None:
        """Take a central difference in which the elements at the flat `fixed_indices` are constant.

        Return None if a result is non-finite or changes shape.
        """
        operand = self.call.operands[slot]
        values = get_double_values(operand)
        shift = np.asarray(step * get_values(self.make_direction(slot)))
        shift.flat[list(fixed_indices)] = 0
        upper_input = cast_values(np.asarray(values + shift), operand.dtype)
        lower_input = cast_values(np.asarray(values - shift), operand.dtype)
        upper, lower = self.evaluate_at(slot, upper_input), self.evaluate_at(slot, lower_input)
        center = self._weight_results(self.base_result)
        if upper is None or lower is None or center is None:
            return None
        gradient = self.gradients.by_slot[slot]
        input_changes = upcast_to_double(upper_input) - upcast_to_double(lower_input)
        slopes = 0 if gradient is None else upcast_to_double(gradient)
        predicted_changes = np.real(np.conj(slopes) * input_changes)
        predicted_norm = np.linalg.norm(np.nan_to_num(predicted_changes, posinf=0, neginf=0))
        changes = upper - lower
        width = 2 * step
        return DirectionalDerivative(
            step=step,
            numerical=changes.sum() / width,
            analytical=predicted_changes.sum() / width,
            asymmetry=abs((upper + lower - 2 * center).sum()) / step,
            scale=float(np.linalg.norm(changes) + predicted_norm) / width,
            noise=self.relative_noise * float(np.linalg.norm(center)) / step,
            terms=changes / width,
        )

    def _weight_results(self, execution: ExecutionResult) -> Array | None:
        """Return the differentiable results times their weights, as one vector.

        Return None if they are not finite, or if their shapes are not those of `base_result`.
        """
        outputs = list_outputs(execution)
        shapes = [output.sizes for output in outputs]
        if shapes != [output.sizes for output in list_outputs(self.base_result)]:
            return None
        products = [
            np.real(np.conj(get_double_values(self.weights[index])) * outputs[index].values).ravel()
            for index in self.gradients.differentiable_results
        ]
        weighted = np.concatenate(products)
        return weighted if np.isfinite(weighted).all() else None


def is_conclusive_mismatch(coarser: DirectionalDerivative, finer: DirectionalDerivative) -> bool:
    """Return whether two steps agree on a smooth derivative that is far from the analytical one."""
    error = (
        abs(finer.numerical - finer.analytical) if np.isfinite(finer.analytical) else finer.scale
    )
    uncertainty = max(
        10 * abs(coarser.numerical - finer.numerical), 4 * finer.asymmetry, finer.noise, 1e-6
    )
    # Near a pole or a discontinuity the terms change with the step, even if their sums agree.
    term_change = np.linalg.norm(coarser.terms - finer.terms)
    is_stable = term_change <= np.linalg.norm(finer.terms) / 10 + finer.noise
    return bool(error > uncertainty and is_stable)


def _choose_layout(sizes: tuple[int, ...], index: int | None) -> Layout | None:
    """Return the layout at `index`. Real upstream gradients have many: a sum's has stride 0."""
    layouts = list_alternative_layouts(sizes, False)
    return layouts[index % len(layouts)] if index is not None and layouts else None
