"""The tolerance of each element of an output, from the rounding errors that correct code has."""

from math import inf

import numpy as np
from msgspec import Struct

from opconform.conformance.ops.accuracy.evaluation import FLOAT8_DTYPES, HALF_DTYPES, InputValues
from opconform.conformance.ops.comparison import (
    compute_errors,
    get_epsilon,
    get_max_magnitude,
    upcast_to_double,
)
from opconform.fuzz.operators.calls import INEXACT_DTYPES
from opconform.fuzz.operators.contents import Array, get_uniform_samples
from opconform.reference_impl.tensor.dtypes import DTYPES

NOISE_FACTOR = 8
"""An error may be this multiple of the noise that one rounding causes."""
MIN_EPSILON = 2.0**-18
"""Allows for approximate float32 functions, and for float32 arithmetic on float64 inputs."""
TF32_EPSILON = 2.0**-10
# A float32 intermediate near 1, as in `log(1 + x)`, has this absolute error.
_MIN_TOLERANCE = 4 * get_epsilon("float32")
_MAX_RMS_RATIO = 0.5
_MIN_RMS_ELEMENTS = 16
_OUTLIER_FACTOR = 1000
_MIN_INFINITY_SUBSTITUTE = 1e4
_INDEX_DTYPES = ("int32", "int64")


class Tolerance(Struct):
    """The allowed error of each element of one output. More evidence only widens it."""

    dtype: str
    expected: Array
    errors: Array
    noise: Array
    """The largest effect of one rounding on each element that has been observed."""
    is_ordinary: Array
    """False for a value such as a mask's -1e9, which says nothing about the others' errors."""

    @classmethod
    def create(
        cls, expected: Array, actual: Array, dtype: str, epsilon: float, values: InputValues
    ) -> "Tolerance":
        """Start with half of `epsilon` as the noise, for an output of `dtype` from `values`."""
        errors, expected = compute_errors(expected, actual), upcast_to_double(expected)
        magnitudes = np.abs(expected)
        if dtype in INEXACT_DTYPES:
            max_value = DTYPES[dtype if DTYPES[dtype].itemsize < 4 else "float32"].max_value
            # Beyond the range of `dtype`, a kernel may overflow or saturate.
            is_in_range = magnitudes * (1 + NOISE_FACTOR * epsilon) <= max_value
            large = min(_MIN_INFINITY_SUBSTITUTE, max_value)
            is_wrongly_small = (magnitudes == inf) & (np.abs(upcast_to_double(actual)) < large)
            errors = np.where(is_in_range | is_wrongly_small, errors, 0)
        input_scale = max(
            (
                get_max_magnitude(array) * max(array.size / expected.size, 1)
                for array in values.values()
            ),
            default=1,
        )
        is_ordinary = magnitudes <= _OUTLIER_FACTOR * max(input_scale, 1)
        noise = np.where(np.isfinite(magnitudes), magnitudes * epsilon / 2, 0)
        if dtype not in INEXACT_DTYPES:
            noise = np.zeros(noise.shape)
        return cls(dtype, expected, errors, noise, is_ordinary)

    @property
    def is_quantized(self) -> bool:
        """Whether one step of the dtype is too coarse to count as noise."""
        return self.dtype not in INEXACT_DTYPES or self.dtype in FLOAT8_DTYPES

    def add_sample(self, sample: Array, weight: float = 1) -> None:
        """Count `weight` times the difference between `sample` and the expected values as noise."""
        changes = compute_errors(self.expected, sample)
        if self.dtype in _INDEX_DTYPES:  # an index that changes could have changed to any other
            changes = np.where(changes > 0, inf, 0)
        scale = 1 / NOISE_FACTOR if self.is_quantized else weight
        self.noise = np.maximum(self.noise, changes * scale)

    def compute_limits(self) -> Array:
        limits: Array = NOISE_FACTOR * self.noise
        if self.dtype in FLOAT8_DTYPES:
            smallest_normal = 2.0 ** (DTYPES[self.dtype].min_exponent - 1)
            magnitudes = np.fmax(np.abs(self.expected), smallest_normal)
            steps = 2 ** np.floor(np.log2(magnitudes)) * get_epsilon(self.dtype)
            limits = limits + np.where(np.isfinite(steps), steps, 0)
        elif not self.is_quantized:
            # An element that is small through cancellation has the error of a typical one.
            typical = compute_rms(limits[self.is_ordinary & np.isfinite(limits)])
            limits = np.maximum(limits, max(typical, _MIN_TOLERANCE))
        return limits

    def find_violations(self) -> Array:
        """Return the elements that exceed their limit, or that make the RMS error exceed half."""
        limits = self.compute_limits()
        is_wrong: Array = np.asarray(self.errors > limits)
        if is_wrong.any() or self.is_quantized or is_wrong.size < _MIN_RMS_ELEMENTS:
            return is_wrong
        ratios = np.where(np.isfinite(limits), self.errors / limits, 0)
        return (ratios > _MAX_RMS_RATIO) & (compute_rms(ratios) > _MAX_RMS_RATIO)

    @property
    def rejects_zeros(self) -> bool:
        """Whether an output of zeros would exceed a limit."""
        return bool((np.abs(self.expected) > self.compute_limits()).any())


def compute_rms(values: Array) -> float:
    return float(np.sqrt(np.mean(np.abs(values) ** 2))) if values.size else 0.0


def get_working_epsilon(dtypes: set[str]) -> float:
    """Return the epsilon to which a kernel on tensors of `dtypes` may round its intermediates."""
    return max([MIN_EPSILON, *map(get_epsilon, dtypes.intersection(HALF_DTYPES))])


def perturb_values(
    values: InputValues, amplitude: float, seed: int, by_row: bool = False
) -> InputValues:
    """Change each finite value by 0.5 to 1 times `amplitude` of itself, in a random direction.

    A zero changes relative to the largest value, which breaks ties and crosses thresholds at 0.
    With `by_row`, the elements along the longest dim change together, and so does their sum.
    """
    perturbed = {}
    for index, (slot, array) in enumerate(values.items()):
        samples = get_uniform_samples(1009 + 31 * seed + index, array.size).reshape(array.shape)
        if by_row and array.ndim:
            samples = samples.take([0], int(np.argmax(array.shape)))
        factors = np.where(samples < 0.5, -0.5 - samples, samples)
        scales = np.where(array == 0, get_max_magnitude(array) or 1, array)
        perturbed[slot] = np.where(np.isfinite(array), array + scales * factors * amplitude, array)
    return perturbed


def round_values(values: InputValues, epsilon: float) -> InputValues:
    """Round each real value to a floating-point format with `epsilon`."""
    rounded = dict(values)
    for slot, array in values.items():
        if array.dtype.kind == "f":
            mantissas, exponents = np.frexp(array)
            rounded[slot] = np.ldexp(np.round(mantissas * 2 / epsilon) * epsilon / 2, exponents)
    return rounded
