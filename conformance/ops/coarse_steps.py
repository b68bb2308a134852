"""Finite differences for a kernel that takes only half precision, which find gross errors."""

from contextlib import suppress

import numpy as np
from msgspec.structs import replace

from opconform.conformance.ops.buffers import execute_cached
from opconform.conformance.ops.comparison import upcast_to_double
from opconform.conformance.ops.contract import OperatorBackend
from opconform.conformance.ops.finite_differences import (
    TOLERANCES,
    DirectionalDerivative,
    GradientExperiment,
    GradientMismatch,
    can_be_differenced,
    is_conclusive_mismatch,
)
from opconform.fuzz.operators.calls import Call, Operand, Slot
from opconform.fuzz.operators.contents import get_values, make_literal_fill
from opconform.fuzz.operators.mutator import replace_dtype
from opconform.fuzz.rule import InapplicableError, UnexercisedError

_HALF_DTYPES = ("float16", "bfloat16")
_TOO_COARSE = "half precision is too coarse for finite differences"
_TOLERANCE = 0.04
_MIN_ELEMENT_ERROR = 0.01
"""A gradient that cancels to 0 keeps the rounding errors of its terms, which are smaller."""
_RETRY_COUNT = 6
_MIN_RECURRENCE_COUNT = 3


class CoarseExperiment(GradientExperiment):
    tolerances = dict.fromkeys((*_HALF_DTYPES, *TOLERANCES), _TOLERANCE)

    @property
    def has_bfloat16(self) -> bool:
        tensors = (*self.call.operands.values(), *self.weights.values())
        return any(tensor.dtype == "bfloat16" for tensor in tensors)

    @property
    def steps(self) -> tuple[float, ...]:
        return (2.0**-4, 2.0**-3) if self.has_bfloat16 else (2.0**-6, 2.0**-4)

    @property
    def relative_noise(self) -> float:
        return 2.0**-7 if self.has_bfloat16 else 2.0**-10

    def make_direction(self, slot: Slot) -> Operand:
        """Give the direction the signs of the gradient, so that its sum outgrows the rounding."""
        direction = super().make_direction(slot)
        if (gradient := self.gradients.by_slot.get(slot)) is None:
            return direction
        values, slopes = get_values(direction), upcast_to_double(gradient)
        aligned = np.where(slopes == 0, values, np.copysign(values, slopes))
        return replace(direction, fill=make_literal_fill(aligned))

    def find_mismatches(self) -> list[GradientMismatch]:
        """Return the gradients that are also wrong for other values. Raise if one is undecided."""
        mismatches, is_decided = [], self.gradients.rejection is None
        for slot in self.gradients.by_slot:
            try:
                mismatch = self._find_mismatch(slot)
            except InapplicableError:
                is_decided = False
                continue
            if mismatch and self._count_recurrences(slot) >= _MIN_RECURRENCE_COUNT:
                mismatches.append(mismatch)
            elif mismatch:
                is_decided = False
        if not (mismatches or is_decided):
            raise InapplicableError(_TOO_COARSE)
        return mismatches

    def _count_recurrences(self, slot: Slot) -> int:
        count = 0
        for seed in range(1, _RETRY_COUNT + 1):
            with suppress(UnexercisedError):
                call = self.call.reseed_fills(seed, self.tolerances)
                retry = CoarseExperiment(self.backend, call, None, self.constants)
                if slot in retry.gradients.by_slot and retry._find_mismatch(slot):
                    count += 1
        return count

    def _find_mismatch(self, slot: Slot) -> GradientMismatch | None:
        """Return None if the gradient of `slot` is right, and raise if that is undecided."""
        match, derivatives = self.try_steps(slot)
        if match or any(_has_small_error(derivative, _TOLERANCE) for derivative in derivatives):
            return None
        # Such a step cannot tell a missing gradient from that of a quantizer's scale.
        if self.gradients.by_slot[slot] is None or len(derivatives) < len(self.steps):
            raise InapplicableError(_TOO_COARSE)
        coarser, finer = derivatives
        error = abs(finer.numerical - finer.analytical)
        is_gross = error > _MIN_ELEMENT_ERROR * self.call.operands[slot].numel
        is_gross = is_gross and not _has_small_error(finer, 2 * _TOLERANCE)
        if is_gross and finer.numerical and is_conclusive_mismatch(coarser, finer):
            return GradientMismatch(slot, finer, False)
        raise InapplicableError(_TOO_COARSE)


def _has_small_error(derivative: DirectionalDerivative, tolerance: float) -> bool:
    error = abs(derivative.numerical - derivative.analytical)
    return bool(error <= tolerance * abs(derivative.numerical))


def takes_only_half_precision(backend: OperatorBackend, call: Call) -> bool:
    """Return whether `call` has moderate half-precision values, and is rejected in float32."""
    float32_call = call
    for dtype in _HALF_DTYPES:
        float32_call = replace_dtype(float32_call, dtype, "float32")
    return (
        float32_call != call
        and can_be_differenced(call, CoarseExperiment.tolerances)
        and execute_cached(backend, float32_call).rejection is not None
    )
