"""Experiments on whether a non-finite output comes from the range of an intermediate value."""

import numpy as np

from opconform.conformance.ops.comparison import get_epsilon, get_max_magnitude, upcast_to_double
from opconform.conformance.ops.experiments import get_double_values
from opconform.conformance.ops.probes import (
    Probe,
    find_changed_elements,
    find_non_finite_elements,
    get_real_operands,
)
from opconform.fuzz.operators.calls import Slot
from opconform.fuzz.operators.contents import Array
from opconform.fuzz.operators.mutator import replace_dtype
from opconform.reference_impl.tensor.dtypes import DTYPES

# Domains end below this magnitude, and `exp` overflows in float16 above it.
_SAFE_MAGNITUDE = 8
_MAX_MODERATE_RESULT = 2**20
_BISECTION_COUNT = 10
_SLOPE_INTERVAL = 1 / 8
# At the end of the domain of `sqrt` or `acos`, the slope grows by a factor of over 2.
_MAX_SLOPE_GROWTH = 1.5
_ROUNDING_COUNT = 8


def explain_overflow(probe: Probe, name: str) -> str | None:
    """Return why the output `name` should be finite, or None if it may be out of range."""
    operands = get_real_operands(probe.call)
    inputs = {slot: get_double_values(operand) for slot, operand in operands.items()}
    large = {
        slot: values
        for slot, values in inputs.items()
        if get_max_magnitude(values) > _SAFE_MAGNITUDE
    }
    output = (probe.run() or {}).get(name)
    if not large or output is None or not (mask := find_non_finite_elements(output)).any():
        return None
    path = _ScalingPath(probe, name, large, output)
    if path.start is None or not np.isfinite(path.start).all():
        return None
    for dtype in ("float64", "float32"):
        wide_call = probe.call
        for operand in operands.values():
            if DTYPES[operand.dtype].itemsize < DTYPES[dtype].itemsize:
                wide_call = replace_dtype(wide_call, operand.dtype, dtype)
        wide = probe.with_call(wide_call).read_output(name, inputs)
        if wide is not None and wide.shape == mask.shape and np.isfinite(wide[mask]).all():
            is_evidence = path.is_moderate(wide, mask)
            return f"{wide[mask][0]:.4g}, as in {dtype}" if is_evidence else None
    return path.explain_threshold()


class _ScalingPath:
    """One output, as the `large` inputs are scaled by a factor from near 0 to 1."""

    def __init__(self, probe: Probe, name: str, large: dict[Slot, Array], output: Array) -> None:
        self._probe, self._name, self._large = probe, name, large
        self._end, self._dtype = upcast_to_double(output), output.dtype.name
        self._magnitude = max(map(get_max_magnitude, large.values()))
        self._start_factor = _SAFE_MAGNITUDE / self._magnitude
        self.start = self._read_output(self._start_factor)

    def _read_output(self, factor: float) -> Array | None:
        inputs = {slot: values * factor for slot, values in self._large.items()}
        output = self._probe.read_output(self._name, inputs)
        return output if output is not None and output.shape == self._end.shape else None

    def is_moderate(self, output: Array, mask: Array) -> bool:
        """Return whether `output` is far from overflow in `mask`, and is not a constant there.

        A constant comes from a factor of 0, which rightly turns an infinity into NaN.
        """
        limit = min(DTYPES[self._dtype].max_value / 16, _MAX_MODERATE_RESULT)
        if not (np.abs(output[mask]) <= limit).all():
            return False
        near_zero = self._read_output(self._start_factor / _SAFE_MAGNITUDE)
        return near_zero is not None and bool(
            find_changed_elements(near_zero, self.start)[mask].any()
        )

    def explain_threshold(self) -> str | None:
        """Describe the output just before it turns non-finite, if it is moderate and smooth."""
        low, high, last, first_non_finite = self._start_factor, 1.0, self.start, self._end
        for _ in range(_BISECTION_COUNT):
            middle = (low * high) ** 0.5
            if (output := self._read_output(middle)) is None:
                return None
            if np.isfinite(output).all():
                low, last = middle, output
            else:
                high, first_non_finite = middle, output
        mask = ~np.isfinite(first_non_finite)
        if last is None or not self.is_moderate(last, mask):
            return None
        near, far = (self._read_output(low * (1 - count * _SLOPE_INTERVAL)) for count in (1, 2))
        if near is None or far is None:
            return None
        noise = _ROUNDING_COUNT * get_epsilon(self._dtype) * get_max_magnitude(near)
        is_smooth = np.abs(last - near) <= _MAX_SLOPE_GROWTH * np.abs(near - far) + noise
        if not is_smooth[mask].all():
            return None
        threshold = low * self._magnitude
        return f"finite, as it is bounded and smooth for inputs scaled up to {threshold:.3g}"
