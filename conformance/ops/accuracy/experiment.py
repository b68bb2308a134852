"""The comparison of one call's outputs with those of a more precise computation."""

from collections.abc import Iterator
from math import inf, sqrt

import numpy as np
from msgspec import Struct

from opconform.conformance.ops.accuracy.evaluation import (
    FLOAT8_DTYPES,
    Evaluation,
    Evaluator,
    InputValues,
    OutputKey,
    Outputs,
    read_values,
    remove_upstream,
)
from opconform.conformance.ops.accuracy.tolerance import (
    NOISE_FACTOR,
    TF32_EPSILON,
    Tolerance,
    compute_rms,
    get_working_epsilon,
    perturb_values,
    round_values,
)
from opconform.conformance.ops.comparison import (
    OutputDifference,
    format_element,
    get_epsilon,
)
from opconform.conformance.ops.experiments import is_index_valued
from opconform.conformance.ops.explanations import selects_equal_values
from opconform.conformance.ops.marks import mark_output
from opconform.fuzz.operators.contents import Array, get_values
from opconform.reports.marks import Marks

_MAX_PERTURBATION_ROUNDS = 10
_MAX_ROUNDS_WITHOUT_EFFECT = 2
_AMPLITUDE = 3
"""In epsilons. It must cross each discontinuity that a few roundings can cross."""
_MIN_REDUCTION_LENGTH = 16
_WORST_CASE_FACTOR = 2
_JUMP_MARGIN = 1.1
_MIN_ERROR_CHANGE = 0.25
_MIN_LONG_ELEMENTS = 1024
_GROSS_FACTOR = 2
_MIN_GROSS_FRACTION = 0.1


class Mismatch(Struct, frozen=True):
    """The element of an output that exceeds its tolerance by the most."""

    key: OutputKey
    index: tuple[int, ...]
    expected: str
    actual: str
    error: float
    limit: float
    max_limit: float
    """The largest tolerance of any element of the output."""
    is_conclusive: bool
    """It need not be repeated with other values."""
    violation_fraction: float
    """The fraction of the output's elements that exceed their tolerance."""
    marks: Marks


class AccuracyExperiment(Struct):
    kernel: Evaluator
    precise: Evaluator
    values: InputValues
    actual: Evaluation
    expected: Evaluation
    same_precision: Outputs = {}
    """The outputs of the reference in the kernel's dtypes, whose errors the kernel may have."""
    may_overflow: bool = False
    """A non-finite element is not compared, since an intermediate may have overflowed."""
    has_nonzero_output: bool = False
    """`find_mismatch` has compared an output for which zeros would not have passed."""

    def list_comparable_keys(self) -> list[OutputKey]:
        """Return the non-empty outputs that both computations give, in the same shape."""
        return [
            key
            for key, output in self.actual.outputs.items()
            if output.values is not None
            and output.values.size
            and read_values(self.expected.outputs, key, output.values.shape) is not None
        ]

    def get_epsilon(self) -> float:
        dtypes = {operand.dtype for operand in self.kernel.call.operands.values()}
        return get_working_epsilon(dtypes | {item.dtype for item in self.actual.outputs.values()})

    def find_mismatch(self, key: OutputKey) -> Mismatch | None:
        """Return the worst element of the output `key` whose error rounding does not explain."""
        tolerance = self._measure_tolerance(key, self.get_epsilon())
        if key.role != "gradient" and tolerance.rejects_zeros:
            self.has_nonzero_output = True
        is_wrong = tolerance.find_violations()
        if not is_wrong.any() or self._is_tie(key) or self._is_coarse_rounding(key, is_wrong):
            return None
        limits = tolerance.compute_limits()
        excesses = np.where(is_wrong, tolerance.errors / np.maximum(limits, 1e-30), 0)
        index = tuple(map(int, np.unravel_index(excesses.argmax(), excesses.shape)))
        element = f"{key}{list(index)}" if index else str(key)
        # An element below its limit is reported if the RMS error is above half of it.
        scale = 1 if tolerance.errors[index] > limits[index] else 0.5
        expected, actual = (
            format_element(np.asarray(evaluation.outputs[key].values), index)
            for evaluation in (self.expected, self.actual)
        )
        limit = scale * float(limits[index])
        return Mismatch(
            key,
            index,
            f"{element} = {expected}" + (f" within {limit:.2g}" if limit else ""),
            f"{element} = {actual}",
            float(tolerance.errors[index]),
            limit,
            float(limits.max()),
            self._is_conclusive(tolerance),
            float(is_wrong.mean()),
            mark_output(
                str(key), self.actual.outputs[key], self.expected.outputs[key].values, excesses
            ),
        )

    def _measure_tolerance(self, key: OutputKey, epsilon: float) -> Tolerance:
        """Widen the tolerance of `key` by experiments, until it is met or stops growing."""
        output, expected = self.actual.outputs[key], self.expected.outputs[key].values
        assert output.values is not None and expected is not None
        tolerance = Tolerance.create(expected, output.values, output.dtype, epsilon, self.values)
        if self.may_overflow:
            tolerance.errors = np.where(tolerance.errors == inf, 0, tolerance.errors)
        if (own := read_values(self.same_precision, key, expected.shape)) is not None:
            tolerance.add_sample(own)
        violation_count = np.count_nonzero(tolerance.find_violations())
        rounds_without_effect = 0
        for seed in range(_MAX_PERTURBATION_ROUNDS):
            if not violation_count or rounds_without_effect > _MAX_ROUNDS_WITHOUT_EFFECT:
                break
            for values, weight in self._list_perturbations(expected.size, epsilon, seed):
                outputs = self._evaluate(self.precise, key, values)
                if (sample := read_values(outputs, key, expected.shape)) is not None:
                    tolerance.add_sample(sample, weight)
            remaining_count = np.count_nonzero(tolerance.find_violations())
            has_effect = remaining_count < 0.9 * violation_count
            rounds_without_effect = 0 if has_effect else rounds_without_effect + 1
            violation_count = remaining_count
            if not has_effect and self._is_conclusive(tolerance):
                break
        return tolerance

    def _is_conclusive(self, tolerance: Tolerance) -> bool:
        """Return whether a long input has given errors too many and too large to be chance."""
        is_gross = tolerance.errors > _GROSS_FACTOR * tolerance.compute_limits()
        is_long = any(array.size >= _MIN_LONG_ELEMENTS for array in self.values.values())
        return is_long and not tolerance.is_quantized and is_gross.mean() >= _MIN_GROSS_FRACTION

    def _list_perturbations(
        self, output_size: int, epsilon: float, seed: int
    ) -> Iterator[tuple[InputValues, float]]:
        """Yield inputs, each with the weight that turns its effect into that of one rounding."""
        if not self.values:
            return
        for sign in (1, -1):
            yield perturb_values(self.values, sign * _AMPLITUDE * epsilon, seed), 1 / _AMPLITUDE
        # One rounded intermediate, such as a mean, shifts all n terms of a sum the same way. That
        # has the square root of n times the effect of independent errors.
        reduced = {
            slot: array
            for slot, array in self.values.items()
            if array.size >= _MIN_REDUCTION_LENGTH * output_size
        }
        if reduced:
            length = max(array.size for array in reduced.values()) / output_size
            weight = _WORST_CASE_FACTOR * sqrt(length) / NOISE_FACTOR
            yield {**self.values, **perturb_values(reduced, epsilon, seed)}, weight
            # Independent changes cancel in a sum, and would not reorder sums that round to a tie.
            for sign in (1, -1):
                rows = perturb_values(reduced, sign * _AMPLITUDE * epsilon, seed, by_row=True)
                yield {**self.values, **rows}, _JUMP_MARGIN / NOISE_FACTOR

    @staticmethod
    def _evaluate(evaluator: Evaluator, key: OutputKey, values: InputValues) -> Outputs:
        is_gradient = key.role == "gradient"
        return evaluator.evaluate(values if is_gradient else remove_upstream(values)).outputs

    def _is_tie(self, key: OutputKey) -> bool:
        """Return whether both outputs, as indices into an input, select equal values."""
        outputs = self.expected.outputs[key], self.actual.outputs[key]
        difference = OutputDifference(str(key), "", "", outputs)
        arrays = map(get_values, self.kernel.call.operands.values())
        return is_index_valued(difference) and any(
            selects_equal_values(array, difference) for array in arrays if array.size
        )

    def _is_coarse_rounding(self, key: OutputKey, is_wrong: Array) -> bool:
        """Return whether the kernel rounds to TensorFloat-32, or to its inputs' 8-bit float.

        Such an error changes with the last bits of the inputs, and that of a wrong formula stays.
        """
        dtypes = {operand.dtype for operand in self.kernel.call.operands.values()}
        epsilon = max([TF32_EPSILON, *map(get_epsilon, dtypes & FLOAT8_DTYPES)])
        if epsilon <= self.get_epsilon():
            return False
        errors = self._subtract_outputs(self.actual.outputs, self.expected.outputs, key, is_wrong)
        assert errors is not None
        variants = [round_values(self.values, epsilon)]
        variants += [perturb_values(self.values, epsilon, seed) for seed in range(2)]
        for variant in variants:
            values = self.kernel.round_inputs(variant)
            actual = self._evaluate(self.kernel, key, values)
            expected = self._evaluate(self.precise, key, values)
            new_errors = self._subtract_outputs(actual, expected, key, is_wrong)
            if new_errors is None:
                continue
            if compute_rms(new_errors - errors) >= _MIN_ERROR_CHANGE * compute_rms(errors):
                return not self._measure_tolerance(key, epsilon).find_violations().any()
        return False

    @staticmethod
    def _subtract_outputs(
        actual: Outputs, expected: Outputs, key: OutputKey, is_selected: Array
    ) -> Array | None:
        left, right = (read_values(side, key, is_selected.shape) for side in (actual, expected))
        return None if left is None or right is None else np.asarray(left - right)[is_selected]

    def is_shape_unstable(self, key: OutputKey) -> bool:
        """Return whether rounding the inputs changes the shape of the expected output `key`."""
        amplitude, sizes = _AMPLITUDE * self.get_epsilon(), self.expected.outputs[key].sizes
        samples = (
            self._evaluate(self.precise, key, perturb_values(self.values, amplitude, seed))
            for seed in range(_MAX_PERTURBATION_ROUNDS)
        )
        return any(key in outputs and outputs[key].sizes != sizes for outputs in samples)
