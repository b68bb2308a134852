"""`ops.autocast`: a forward that works under autocast has a backward that works outside it."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from msgspec.structs import replace

from opconform.conformance.ops.backward_runs import (
    BACKWARD_ERROR,
    BackwardExecution,
    format_gradient_aspect,
    is_clean_rejection,
    select_calls,
)
from opconform.conformance.ops.buffers import POISON_BYTES, build_inputs
from opconform.conformance.ops.comparison import get_max_magnitude, upcast_to_double
from opconform.conformance.ops.contract import (
    BackwardConfig,
    BackwardResult,
    ExecutionConfig,
    OperatorBackend,
)
from opconform.conformance.ops.deferrals import EAGER_BACKWARD
from opconform.conformance.ops.experiments import get_inexact_operands
from opconform.conformance.ops.finite_differences import is_smooth
from opconform.conformance.ops.rule import define_operator_rule
from opconform.conformance.ops.rules.memory import find_page_access
from opconform.conformance.ops.snapshot import CorpusSnapshot, is_cheap
from opconform.fuzz.operators.calls import Call, Slot, format_slot
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.operators.contents import Array, cast_values, get_values, make_literal_fill
from opconform.fuzz.operators.corpus import has_no_empty_tensor
from opconform.fuzz.operators.features import classify_atom, has_extreme_values
from opconform.fuzz.rule import InapplicableError, MismatchError

AUTOCAST_DTYPES = ("bfloat16", "float16")
_RELATIVE_TOLERANCE = 0.1
_ABSOLUTE_TOLERANCE = 0.02
"""For gradients that cancel or saturate. The upstream gradients have magnitudes near 1."""
_CASE_FRACTION = 1 / 16
_RETRY_COUNT = 3
_SENSITIVITY_FACTOR = 8
# float16 has 3 more bits than bfloat16, so its rounding errors are an eighth of those.
_MIN_ERROR_RATIO = 0.5
_GUARDED = ExecutionConfig(POISON_BYTES[0], guards_allocations=True)


class _Runs(NamedTuple):
    expected: BackwardResult
    """Without autocast."""
    actual: BackwardResult


class AutocastCase(OperatorCase, frozen=True, omit_defaults=True):
    constants: tuple[str, ...] = ()
    """The arguments that the settings say have no gradient."""
    dtype: str = AUTOCAST_DTYPES[0]
    activation_count: int = 0
    """How many leading float32 tensors get `dtype`, as the results of an earlier layer have."""

    @property
    def mixed_call(self) -> Call:
        """The call that runs under autocast."""
        operands = self.call.operands
        slots = _list_float32_slots(self.call)[: self.activation_count]
        return self.call.with_atoms(
            {slot: replace(operands[slot], dtype=self.dtype) for slot in slots}
        )

    def verify(self, backend: OperatorBackend) -> Iterator[str]:
        runs = self.run_with_and_without_autocast(backend)
        if rejection := runs.actual.gradients.rejection:
            what = self._classify_backward_error(backend)
            expected = f"a gradient, after the forward has succeeded {self._describe_autocast()}"
            raise MismatchError(what, expected, rejection.message)
        for slot in runs.expected.gradients.by_slot:
            if not _measure_gradient_error(runs, slot):
                continue
            if not self._is_systematic_error(backend, runs, slot):
                raise InapplicableError("half precision is too coarse for the gradient")
            raise self._make_gradient_error(runs, slot)
        yield "mixed dtypes" if self.activation_count else "float32"

    def run_with_and_without_autocast(self, backend: OperatorBackend) -> _Runs:
        execution = BackwardExecution.create(backend, self.call, self.constants)
        execution, expected = execution.run_with_accepted_slots(BackwardConfig())
        if expected.gradients.rejection or expected.kernel_error:
            raise InapplicableError("its backward does not run without autocast")
        call = self.mixed_call
        if call != self.call and _misuses_memory(backend, call):
            raise InapplicableError("it does not check the dtypes of its arguments")
        actual = replace(execution, call=call).run(BackwardConfig(autocast_dtype=self.dtype))
        if actual.forward.rejection:
            raise InapplicableError("its forward rejects the call under autocast")
        return _Runs(expected, actual)

    def _classify_backward_error(self, backend: OperatorBackend) -> str:
        """Return the `what` of an error of the backward, which the dtypes alone may cause."""
        try:
            execution = BackwardExecution.create(backend, self.mixed_call, self.constants)
            gradients = execution.run(BackwardConfig()).gradients
        except InapplicableError:
            return BACKWARD_ERROR
        if not is_clean_rejection(gradients):
            return EAGER_BACKWARD if gradients.rejection else BACKWARD_ERROR
        if not _list_float32_slots(self.mixed_call):
            raise InapplicableError("its backward rejects half precision, also without autocast")
        return BACKWARD_ERROR

    def _is_systematic_error(self, backend: OperatorBackend, runs: _Runs, slot: Slot) -> bool:
        """Return whether the gradient is wrong in a way that no rounding explains.

        The error must be similar in both half dtypes, must recur with other values, and must far
        exceed the effect of rounding the inputs.
        """
        if not all(is_smooth(self.call.operands[key]) for key in _list_float32_slots(self.call)):
            return False
        for seed in range(_RETRY_COUNT + 1):
            call = self.call.reseed_fills(seed, ("float32",))
            cases = (replace(self, call=call, dtype=dtype) for dtype in AUTOCAST_DTYPES)
            all_runs = [case.run_with_and_without_autocast(backend) for case in cases]
            errors = [_measure_gradient_error(dtype_runs, slot) for dtype_runs in all_runs]
            if not (all(errors) and all(map(_has_close_results, all_runs))):
                return False
            if min(errors) < _MIN_ERROR_RATIO * max(errors):
                return False
        slots = _list_float32_slots(self.call)
        # Rounding the activations alone breaks their ties with the other tensors.
        for rounded_slots in (slots, slots[: self.activation_count]):
            call = _round_values(self.call, rounded_slots, self.dtype)
            execution = BackwardExecution.create(backend, call, self.constants)
            rounded = execution.run_with_accepted_slots(BackwardConfig())[1].gradients.by_slot
            change = _measure_distance(runs.expected.gradients.by_slot[slot], rounded.get(slot))
            if _measure_gradient_error(runs, slot) <= _SENSITIVITY_FACTOR * change:
                return False
        return True

    def _make_gradient_error(self, runs: _Runs, slot: Slot) -> MismatchError:
        expected, actual = (_fill_gradient(run.gradients.by_slot.get(slot)) for run in runs)
        expected, actual = np.broadcast_arrays(expected, actual)
        errors = np.nan_to_num(np.abs(expected - actual), nan=np.inf)
        index = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
        element = f"gradient of {format_slot(slot)}{list(index) if index else ''}"
        return MismatchError(
            format_gradient_aspect(slot),
            f"{element} = {expected[index]:.4g}, as without autocast",
            f"{element} = {actual[index]:.4g} {self._describe_autocast()}",
        )

    def _describe_autocast(self) -> str:
        slots = _list_float32_slots(self.call)[: self.activation_count]
        conversion = f", with {', '.join(map(format_slot, slots))} in {self.dtype}" if slots else ""
        return f"under autocast to {self.dtype}{conversion}"

    def list_simpler_options(self) -> list[Self]:
        return [replace(self, activation_count=count) for count in range(self.activation_count)]


def _list_float32_slots(call: Call) -> list[Slot]:
    return [slot for slot, operand in call.operands.items() if operand.dtype == "float32"]


def _misuses_memory(backend: OperatorBackend, call: Call) -> bool:
    """Return whether the forward of `call` goes out of bounds, as if its dtypes were others."""
    result = backend.execute_call(call, build_inputs(call), _GUARDED)
    if result.overflowed_allocation or result.kernel_error:
        return True
    return not result.rejection and find_page_access(backend, call) is not None


def _round_values(call: Call, slots: list[Slot], dtype: str) -> Call:
    """Return `call` with the values of the tensors in `slots` rounded to `dtype`."""
    operands = {}
    for slot in slots:
        operand = call.operands[slot]
        values = upcast_to_double(cast_values(get_values(operand), dtype))
        operands[slot] = replace(operand, fill=make_literal_fill(values))
    return call.with_atoms(operands)


def _fill_gradient(gradient: Array | None) -> Array:
    return np.zeros(()) if gradient is None else upcast_to_double(gradient)


def _measure_distance(expected: Array | None, actual: Array | None) -> float:
    """Return the largest difference, which is infinite if only `actual` has a non-finite value."""
    left, right = _fill_gradient(expected), _fill_gradient(actual)
    with np.errstate(all="ignore"):
        errors = np.where(np.isfinite(left), np.abs(left - right), 0)
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max(initial=0))


def _measure_error(expected: Array | None, actual: Array | None) -> float:
    """Return the largest difference, or 0 if it is within the tolerance."""
    distance = _measure_distance(expected, actual)
    return distance if distance > get_tolerance(expected) else 0.0


def get_tolerance(expected: Array | None) -> float:
    magnitude = get_max_magnitude(_fill_gradient(expected))
    return max(_RELATIVE_TOLERANCE * magnitude, _ABSOLUTE_TOLERANCE)


def _measure_gradient_error(runs: _Runs, slot: Slot) -> float:
    if runs.actual.gradients.rejection:
        return 0.0
    expected, actual = (run.gradients.by_slot.get(slot) for run in runs)
    return _measure_error(expected, actual)


def _has_close_results(runs: _Runs) -> bool:
    expected, actual = (run.forward.results for run in runs)
    return len(expected) == len(actual) and all(
        left.sizes == right.sizes and not _measure_error(left.values, right.values)
        for left, right in zip(expected, actual, strict=True)
    )


def _is_candidate(call: Call) -> bool:
    """Return whether `call` is an ordinary one, with float32 tensors and no wider ones."""
    dtypes = {operand.dtype for operand in get_inexact_operands(call).values()}
    has_training_dtypes = "float32" in dtypes and dtypes.isdisjoint(("float64", "complex128"))
    is_ordinary = is_cheap(call) and has_no_empty_tensor(call) and not has_extreme_values(call)
    is_finite = not any("non-finite" in classify_atom(atom) for _, atom in call.iterate_atoms())
    return has_training_dtypes and is_ordinary and is_finite


def derive_cases(snapshot: CorpusSnapshot) -> Iterator[AutocastCase]:
    limits = snapshot.limits
    calls = select_calls(snapshot, [*filter(_is_candidate, snapshot.accepted)], _CASE_FRACTION)
    for index, call in enumerate(calls):
        dtypes = {operand.dtype for operand in call.operands.values()}
        # No region of autocast has tensors of both half dtypes.
        choices = [dtype for dtype in AUTOCAST_DTYPES if dtype in dtypes] or AUTOCAST_DTYPES
        count = snapshot.source.choice(range(1, len(_list_float32_slots(call)) + 1))
        case = AutocastCase(call, limits.constants, choices[index // 3 % len(choices)])
        mixed_case = replace(case, activation_count=(0, 1, count)[index % 3])
        is_allowed = limits.constrain_call(mixed_case.mixed_call) == mixed_case.mixed_call
        yield mixed_case if is_allowed else case


RULE = define_operator_rule(
    "autocast",
    AutocastCase,
    derive_cases,
    statement=(
        "If the forward succeeds under autocast, the backward succeeds outside it, with gradients "
        "near those of float32."
    ),
    rests_on="the documentation of `torch.autocast` and of `torch.amp.custom_bwd`",
    needs=("inspect_backward",),
    no_case_reason="it has no backward, or takes no float32 tensor",
    applies_by_chance=True,
    report_order=8.5,
)
