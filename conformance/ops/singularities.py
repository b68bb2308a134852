"""Experiments on whether a non-finite output at zeros, or at equal values, has a right value."""

from itertools import pairwise

import numpy as np
from msgspec import Struct

from opconform.conformance.ops.comparison import get_epsilon, upcast_to_double
from opconform.conformance.ops.experiments import get_double_values
from opconform.conformance.ops.probes import Outputs, Probe, get_real_operands
from opconform.fuzz.operators.calls import Operand, Slot
from opconform.fuzz.operators.contents import Array, get_uniform_samples
from opconform.reference_impl.tensor.dtypes import DTYPES
from opconform.reference_impl.tensor.model import decode_scalar

_STEPS = (2**-4, 2**-8, 2**-12)
# Each step must reduce the spread to this fraction. For `x * log(x)` it is about 0.15.
_MAX_SPREAD_RATIO = 0.3
_STEP_INCREASE = 2**-6
_MAX_OSCILLATION = 0.05
_ROUNDING_COUNT = 8
_POSITIVE_DIRECTION_COUNT = 3
_DIRECTION_COUNT = 6
_MAX_CODE_BITS = 4
_MIN_CODE_COUNT = 3


class Singularity(Struct):
    """The elements of one output that are non-finite where some inputs are zero or equal."""

    probe: Probe
    name: str
    mask: Array

    def explain_failure(self) -> str | None:
        """Return why the elements should be finite, or None if the function is undefined there."""
        operands = get_real_operands(self.probe.call)
        slots = [slot for slot, operand in operands.items() if _find_special(operand).any()]
        if not slots:
            return None
        # The smallest step is below the resolution of the narrower dtypes.
        is_narrow = any(DTYPES[operand.dtype].itemsize < 4 for operand in operands.values())
        samples: list[list[Outputs | None]] = []
        values: list[Array] = []
        for step in _STEPS[:2] if is_narrow else _STEPS:
            samples.append([])
            for direction in range(_DIRECTION_COUNT):
                samples[-1].append(self._run_nearby(slots, step, direction))
                # The other directions may leave the domain, as they do for `x * log(x)`.
                if direction < _POSITIVE_DIRECTION_COUNT and not self._is_finite(samples[-1][-1]):
                    return None
            values.append(np.stack([self._select_elements(outputs) for outputs in samples[-1]]))
        if np.isinf(values).any() or self._needs_joint_step(slots):
            return None
        epsilon = max(get_epsilon(operand.dtype) for operand in operands.values())
        noise = _ROUNDING_COUNT * epsilon * np.nanmax(np.abs(values[-1]), 0)
        if _converges(values, noise) and not self._oscillates(slots, values, noise):
            limit = round(float(np.nanmean(values[-1][:, 0])), 1) or 0
            return f"about {limit:g}, its limit from every direction"
        if _are_quantized(values[0]) and (scale := self._find_scale(samples[0], samples[1])):
            return f"a finite code, as it is a quantized value whose magnitude is in {scale}"
        return None

    def _run_nearby(self, slots: list[Slot], step: float, direction: int) -> Outputs | None:
        operands, inputs = self.probe.call.operands, {}
        for position, slot in enumerate(slots):
            operand = operands[slot]
            offsets = step * _make_direction(operand, direction, position) * _find_special(operand)
            inputs[slot] = get_double_values(operand) + offsets
        return self.probe.run(inputs)

    def _select_elements(self, outputs: Outputs | None) -> Array:
        """Return the values of the singular elements in `outputs`, or NaN if it has none."""
        output = (outputs or {}).get(self.name)
        if output is None or output.shape != self.mask.shape:
            return np.full(int(self.mask.sum()), np.nan)
        return np.asarray(upcast_to_double(output)[self.mask])

    def _is_finite(self, outputs: Outputs | None) -> bool:
        return bool(np.isfinite(self._select_elements(outputs)).all())

    def _needs_joint_step(self, slots: list[Slot]) -> bool:
        """Return whether the output stays non-finite while one of `slots` stays at its value.

        A limit may then depend on the ratio of the steps, as that of `a * b / c` does.
        """
        subsets = [[slot for slot in slots if slot != fixed] for fixed in slots]
        samples = (self._run_nearby(subset, _STEPS[0], 0) for subset in subsets if subset)
        return not all(map(self._is_finite, samples))

    def _oscillates(self, slots: list[Slot], values: list[Array], noise: Array) -> bool:
        """Return whether a slightly longer step than the second gives unrelated values.

        `fmod(x, y)` tends to 0 with `y` in this way, and is undefined there.
        """
        far, near = (rows[:_POSITIVE_DIRECTION_COUNT] for rows in values[:2])
        step = _STEPS[1] * (1 + _STEP_INCREASE)
        samples = (self._run_nearby(slots, step, direction) for direction in range(len(near)))
        changes = np.abs(np.stack([*map(self._select_elements, samples)]) - near)
        linear_changes = np.abs(far - near) * (step - _STEPS[1]) / _STEPS[0]
        allowed = _MAX_OSCILLATION * _compute_spread(values[1]) + 2 * linear_changes + noise
        return not changes.mean() <= allowed.mean()

    def _find_scale(self, far: list[Outputs | None], near: list[Outputs | None]) -> str | None:
        """Return another output with an element that follows the step size in every direction."""
        pairs = [(left, right) for left, right in zip(far, near, strict=True) if left and right]
        for name, output in pairs[0][0].items():
            shapes = {np.shape(outputs.get(name, ())) for pair in pairs for outputs in pair}
            if name == self.name or shapes != {output.shape}:
                continue
            magnitudes = np.abs(
                [[upcast_to_double(outputs[name]) for outputs in pair] for pair in pairs]
            )
            # An integer scale is an exponent.
            factor = 1 if output.dtype.kind in "iu" else 2
            if (magnitudes.max(1) > factor * magnitudes.min(1)).all(0).any():
                return name
        return None


def _find_special(operand: Operand) -> Array:
    """Return the elements of `operand` that its fill sets to one value instead of a random one."""
    fill, values = operand.fill, get_double_values(operand)
    if fill.is_constant or fill.special_value is None:
        return np.full(operand.sizes, fill.is_constant)
    return np.asarray(values == decode_scalar(fill.special_value))


def _make_direction(operand: Operand, direction: int, position: int) -> Array:
    """Return offsets with magnitudes from 1/4 to 1: positive, negative, or of random signs."""
    seed = _DIRECTION_COUNT * position + direction
    offsets = 0.25 + 0.75 * get_uniform_samples(seed, operand.numel)
    if direction == _POSITIVE_DIRECTION_COUNT:
        offsets = -offsets
    elif direction > _POSITIVE_DIRECTION_COUNT:
        is_negative = get_uniform_samples(100 + position, operand.numel) < 0.5
        offsets = np.where(is_negative == direction % 2, -offsets, offsets)
    return offsets.reshape(operand.sizes)


def _compute_spread(values: Array) -> Array:
    """Return the range of each element over the directions, which are the rows of `values`."""
    return np.asarray(np.nanmax(values, 0) - np.nanmin(values, 0))


def _converges(values: list[Array], noise: Array) -> bool:
    """Return whether each element varies with the direction, and less at each smaller step.

    An element that never varies is a trivial case of an undefined function, as `x / x.sum()` is
    for one element.
    """
    spreads = [*map(_compute_spread, values)]
    is_contracting = all(
        (near <= np.maximum(_MAX_SPREAD_RATIO * far, noise)).all()
        for far, near in pairwise(spreads)
    )
    return is_contracting and bool((spreads[0] > noise).any())


def _are_quantized(values: Array) -> bool:
    """Return whether `values` are several integers, or numbers that an 8-bit float can hold."""
    magnitudes = np.unique(np.abs(values[np.isfinite(values)]))
    significands = np.frexp(magnitudes)[0] * 2**_MAX_CODE_BITS
    is_discrete = not (magnitudes % 1).any() or not (significands % 1).any()
    return is_discrete and magnitudes.size >= _MIN_CODE_COUNT
