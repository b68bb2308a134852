"""`ops.gradient`: a registered gradient agrees with finite differences."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, zip_longest
from typing import Any, Self

import numpy as np
from msgspec.structs import replace

from opconform.conformance.ops.backward_runs import BACKWARD_ERROR as BACKWARD_ERROR
from opconform.conformance.ops.backward_runs import format_gradient_aspect as format_gradient_aspect
from opconform.conformance.ops.backward_runs import limit_interpreted_calls
from opconform.conformance.ops.buffers import build_inputs, execute_cached, get_buffer
from opconform.conformance.ops.coarse_steps import CoarseExperiment, takes_only_half_precision
from opconform.conformance.ops.comparison import get_max_magnitude, upcast_to_double
from opconform.conformance.ops.contract import OperatorBackend, Rejection
from opconform.conformance.ops.deferrals import BACKWARD_FAULT, DEFERRALS
from opconform.conformance.ops.differential import require_deterministic
from opconform.conformance.ops.execution import Execution
from opconform.conformance.ops.fine_steps import (
    agrees_at_fine_steps,
    agrees_with_steep_elements_isolated,
)
from opconform.conformance.ops.finite_differences import (
    STEP_FUNCTION,
    GradientExperiment,
    GradientMismatch,
    can_be_differenced,
    is_smooth,
)
from opconform.conformance.ops.rule import define_operator_rule
from opconform.conformance.ops.rules.autocast import AutocastCase
from opconform.conformance.ops.rules.backward import (
    OVERWRITES,
    OVERWRITTEN_GRAD_OUTPUT,
    UNINITIALIZED,
    BackwardCase,
    format_overwrite_aspect,
    format_uninitialized_aspect,
)
from opconform.conformance.ops.snapshot import (
    CorpusSnapshot,
    is_cheap,
    list_modes,
    select_varied_calls,
)
from opconform.fuzz.operators.calls import INEXACT_DTYPES, Call, Operand, Slot, format_slot
from opconform.fuzz.operators.cases import OperatorCase, StoredVariant
from opconform.fuzz.operators.contents import get_uniform_samples, get_values, make_literal_fill
from opconform.fuzz.operators.corpus import has_no_empty_tensor
from opconform.fuzz.operators.error_hints import USABLE_DTYPES
from opconform.fuzz.operators.features import score_call
from opconform.fuzz.operators.mutator import replace_dtype
from opconform.fuzz.rule import InapplicableError, MismatchError, UnexercisedError
from opconform.reference_impl.tensor.dtypes import DTYPES

ONLY_RUNS = "its backward runs, but finite differences need float32 or float64"
CANNOT_RUN = "its backward rejects the call"
_REJECTED_BY_BACKWARD = "its backward rejects a call that its forward accepts"
_NON_DIFFERENTIABLE = "the gradient differs only near a non-differentiable point"
_RETRY_COUNT = 3
_JITTER = 0.04
_UNDIFFERENCED_DTYPES = ("float16", "bfloat16")
_MAX_UNDIFFERENCED_CASES = 40
_VARIANTS = [
    (keeps_float32, layout_index if has_layout else None)
    for layout_index in range(16)
    for has_layout in (False, True)
    for keeps_float32 in (False, True)
]
"""The options of a case, by their stored index."""


class GradientCase(OperatorCase, frozen=True):
    constants: tuple[str, ...] = ()
    """The arguments that the settings say have no gradient."""
    keeps_float32: bool = False
    """Do not convert float32 tensors to float64, even if the operator accepts that."""
    upstream_layout_index: int | None = None
    """Selects a layout for the gradients of the results. None is contiguous."""

    def create_experiment(self, backend: OperatorBackend) -> GradientExperiment:
        call = self.call
        if takes_only_half_precision(backend, call):
            return CoarseExperiment(backend, call, None, self.constants)
        if not self.keeps_float32:
            double_call = replace_dtype(call, "float32", "float64")
            double_call = replace_dtype(double_call, "complex64", "complex128")
            if double_call != call and not execute_cached(backend, double_call).rejection:
                experiment = GradientExperiment(
                    backend, double_call, self.upstream_layout_index, self.constants
                )
                # The forward of a plain callable may accept float64 by accident.
                if (
                    backend.get_schema(call.operator).is_registered
                    or not experiment.gradients.rejection
                ):
                    return experiment
        return GradientExperiment(backend, call, self.upstream_layout_index, self.constants)

    def verify(self, backend: OperatorBackend) -> Iterator[str]:
        try:
            with np.errstate(all="ignore"):
                label = self._check_gradients(backend)
        except MismatchError as error:
            if error.what not in DEFERRALS and self._has_memory_fault(backend, error.what):
                raise MismatchError(BACKWARD_FAULT, error.expected, error.actual) from None
            raise
        yield label

    def _check_gradients(self, backend: OperatorBackend) -> str:
        if not can_be_differenced(self.call):
            return self._check_low_precision(backend)
        experiment = self.create_experiment(backend)
        _check_backward_accepts(experiment)
        discard = None
        for mismatch in experiment.find_mismatches():
            if not (discard := self._explain_mismatch(experiment, mismatch)):
                raise _make_gradient_error(experiment, mismatch)
        if discard:
            raise discard
        return "agreed"

    def _check_low_precision(self, backend: OperatorBackend) -> str:
        """Run the backward, and check its values if no float32 call can stand in for this one."""
        slots = [slot for slot in list_inexact_slots(self.call) if slot[0] not in self.constants]
        check_backward_runs(backend, self.call, slots)
        if not takes_only_half_precision(backend, self.call):
            raise InapplicableError(ONLY_RUNS)
        experiment = self.create_experiment(backend)
        if mismatches := experiment.find_mismatches():
            require_deterministic(Execution(backend, self.call), experiment.base_result)
            raise _make_gradient_error(experiment, mismatches[0])
        return "agreed in half precision"

    def _has_memory_fault(self, backend: OperatorBackend, what: str) -> bool:
        """Return whether `ops.backward` has a failure for the call that explains that of `what`.

        A backward that merely overwrites a tensor may have a wrong formula too, so that counts
        only if the elements of the tensor share memory.
        """
        if not hasattr(backend, "inspect_backward"):
            return False
        try:
            faults = BackwardCase(self.call, self.constants).list_faults(backend)
        except (UnexercisedError, MismatchError):
            return False
        causes = {
            format_overwrite_aspect(slot)
            for slot, operand in self.call.operands.items()
            if _is_broadcast(operand)
        }
        if can_be_differenced(self.call) and any(
            map(_is_broadcast, self.create_experiment(backend).weights.values())
        ):
            causes.add(OVERWRITTEN_GRAD_OUTPUT)
        for slot in self.call.operands:
            if what == format_gradient_aspect(slot):
                causes.add(format_uninitialized_aspect(slot))
        return any(
            fault.what in causes or not fault.what.startswith((OVERWRITES, UNINITIALIZED))
            for fault in faults
        )

    def _explain_mismatch(
        self, experiment: GradientExperiment, mismatch: GradientMismatch
    ) -> UnexercisedError | None:
        """Return the error that discards the case, if correct code can cause `mismatch`."""
        backend, call, slot = experiment.backend, experiment.call, mismatch.slot
        if not backend.get_schema(call.operator).is_bitwise_nondeterministic:
            require_deterministic(Execution(backend, call), experiment.base_result)
        gradient = experiment.gradients.by_slot[slot]
        if experiment.is_straight_through(slot, gradient):
            return InapplicableError(STEP_FUNCTION)
        precise = replace(self, keeps_float32=False).create_experiment(backend)
        if slot in precise.gradients.by_slot and agrees_at_fine_steps(precise, slot):
            return UnexercisedError(_NON_DIFFERENTIABLE)
        if agrees_with_steep_elements_isolated(experiment, slot):
            return UnexercisedError(_NON_DIFFERENTIABLE)
        seeds = range(1, _RETRY_COUNT + 1)
        reseeded_calls = map(call.reseed_fills, seeds)
        # An error that is confined to a range of values recurs only for nearby ones.
        is_real = DTYPES[call.operands[slot].dtype].kind != "complex"  # a literal fill is real
        nearby_calls = (_perturb_values(call, slot, seed) for seed in seeds if is_real)
        for calls in (reseeded_calls, nearby_calls):
            if 2 * self._count_recurrences(backend, calls, slot) > _RETRY_COUNT:
                return None
        repeated = experiment.differentiate(list(experiment.gradients.by_slot)).by_slot.get(slot)
        if gradient is None or repeated is None:
            is_repeatable = gradient is repeated
        else:
            tolerance = get_max_magnitude(gradient) / 100
            is_repeatable = np.allclose(gradient, repeated, rtol=0, atol=tolerance, equal_nan=True)
        # A backward that is not repeatable is wrong on some runs only.
        return UnexercisedError(_NON_DIFFERENTIABLE) if is_repeatable else None

    def _count_recurrences(
        self, backend: OperatorBackend, calls: Iterable[Call], slot: Slot
    ) -> int:
        """Return for how many of `calls` the gradient of the argument in `slot` is wrong."""
        count = 0
        for call in calls:
            try:
                experiment = GradientExperiment(
                    backend, call, self.upstream_layout_index, self.constants
                )
                mismatches = [] if experiment.gradients.rejection else experiment.find_mismatches()
            except UnexercisedError:
                continue
            if any(mismatch.slot == slot for mismatch in mismatches):
                count += 1
        return count

    def list_simpler_options(self) -> list[Self]:
        if self.upstream_layout_index is None:
            return []
        return [
            replace(self, keeps_float32=keeps_float32, upstream_layout_index=None)
            for keeps_float32 in (False, True)
        ]

    def to_stored(self) -> StoredVariant:
        variant = _VARIANTS.index((self.keeps_float32, self.upstream_layout_index))
        return StoredVariant(self.call, " ".join(self.constants), variant)

    @classmethod
    def from_stored(cls, data: Any) -> Self:
        stored = StoredVariant.from_stored(data)
        return cls(stored.call, tuple(stored.argument.split()), *_VARIANTS[stored.variant])


def _is_broadcast(operand: Operand) -> bool:
    return operand.layout is not None and operand.layout.kind == "broadcast"


def _check_backward_accepts(experiment: GradientExperiment) -> None:
    if not (rejection := experiment.gradients.rejection):
        return
    # The caller of an operator does not choose the layout of the upstream gradient.
    with_contiguous_upstream = experiment.differentiate(experiment.slots, True)
    if experiment.upstream_description and not with_contiguous_upstream.rejection:
        rejection = replace(rejection, is_deliberate=False)
    _raise_for_rejection(rejection, _REJECTED_BY_BACKWARD, experiment.upstream_description)


def _make_gradient_error(
    experiment: GradientExperiment, mismatch: GradientMismatch
) -> MismatchError:
    derivative, name = mismatch.derivative, format_slot(mismatch.slot)
    expected = f"a derivative of {derivative.numerical:.4g} in {name}, by finite differences"
    if mismatch.is_missing:
        actual = "no gradient. If it needs none, list it under `constants` in the settings"
    else:
        actual = f"{derivative.analytical:.4g} from its gradient{experiment.upstream_description}"
    return MismatchError(format_gradient_aspect(mismatch.slot), expected, actual)


def list_inexact_slots(call: Call) -> tuple[Slot, ...]:
    return tuple(slot for slot, operand in call.operands.items() if operand.dtype in INEXACT_DTYPES)


def check_backward_runs(backend: OperatorBackend, call: Call, slots: Sequence[Slot]) -> None:
    """Run the backward of `call` for `slots`, or for any one of them, and check only its errors."""
    upstream = {
        index: get_buffer(Operand(output.dtype, output.values.shape))
        for index, output in enumerate(execute_cached(backend, call).results)
        if output.kind == "Tensor"
        and output.dtype in INEXACT_DTYPES & USABLE_DTYPES
        and output.values is not None
    }
    if not (slots and upstream):
        raise InapplicableError("it has no floating-point argument and result")
    inputs = build_inputs(call)
    if rejection := backend.differentiate(call, inputs, slots, upstream).rejection:
        is_clean = rejection.is_deliberate and not rejection.defect
        if not is_clean or all(
            backend.differentiate(call, inputs, [slot], upstream).rejection for slot in slots
        ):
            _raise_for_rejection(rejection, CANNOT_RUN)


def _raise_for_rejection(
    rejection: Rejection, discard_reason: str, upstream_description: str = ""
) -> None:
    """Raise the failure, or else the discard, that a backward's `rejection` amounts to."""
    if rejection.defect or not rejection.is_deliberate:
        raise MismatchError(BACKWARD_ERROR, f"a gradient{upstream_description}", rejection.message)
    if rejection.is_not_implemented:
        raise InapplicableError("its backward is not implemented")
    raise UnexercisedError(discard_reason)


def _perturb_values(call: Call, slot: Slot, seed: int) -> Call:
    """Return `call` with each value in `slot` changed by up to 2%, and with another direction."""
    operand = call.operands[slot]
    factors = 1 + _JITTER * (get_uniform_samples(seed, operand.numel) - 0.5)
    fill = make_literal_fill(upcast_to_double(get_values(operand)).ravel() * factors)
    return call.with_atoms(
        {slot: replace(operand, fill=replace(fill, seed=operand.fill.seed + seed))}
    )


def derive_cases(snapshot: CorpusSnapshot) -> Iterator[GradientCase]:
    source, constants = snapshot.source, snapshot.limits.constants
    undifferenced_calls = _select_undifferenced_calls(snapshot.accepted)
    for call in limit_interpreted_calls(snapshot, undifferenced_calls):
        yield GradientCase(call, constants)
    candidates = [call for call in snapshot.accepted if is_cheap(call) and can_be_differenced(call)]
    for call in limit_interpreted_calls(snapshot, source.shuffled(select_varied_calls(candidates))):
        # Clamps and thresholds lie beyond the default range of values.
        scaled_call = _scale_value_ranges(call, source.choice((4, 20, 50)))
        for variant in (call, scaled_call) if source.chance(0.4) else (call,):
            if constrained := snapshot.limits.constrain_call(variant):
                strided_call = snapshot.draw_layout_variant(constrained, 0.15)
                yield GradientCase(strided_call, constants, *source.choice(_VARIANTS))


def _select_undifferenced_calls(calls: Sequence[Call]) -> list[Call]:
    """Select `calls` in other precisions, in turn from each combination of dtypes and modes."""
    groups: dict[object, list[Call]] = defaultdict(list)
    for call in sorted(calls, key=score_call, reverse=True):
        dtypes = [operand.dtype for operand in call.operands.values()]
        is_undifferenced = any(dtype in _UNDIFFERENCED_DTYPES for dtype in dtypes)
        if is_undifferenced and is_cheap(call) and has_no_empty_tensor(call):
            groups[frozenset(list_modes(call)), *dtypes].append(call)
    interleaved = filter(None, chain(*zip_longest(*groups.values())))
    return list(islice(interleaved, _MAX_UNDIFFERENCED_CASES))


def _scale_value_ranges(call: Call, factor: int) -> Call:
    """Return `call` with the range of each tensor of ordinary values multiplied by `factor`."""
    scaled = {}
    for slot, operand in call.operands.items():
        fill = operand.fill
        if is_smooth(operand) and fill.high <= 2:
            scaled_fill = replace(fill, low=factor * fill.low, high=factor * fill.high)
            scaled[slot] = replace(operand, fill=scaled_fill)
    return call.with_atoms(scaled)


def _convert_deferred_case(case: OperatorCase) -> list[OperatorCase]:
    call = case.mixed_call if isinstance(case, AutocastCase) else case.call
    return [GradientCase(call, keeps_float32=True)]


RULE = define_operator_rule(
    "gradient",
    GradientCase,
    derive_cases,
    statement="A registered gradient agrees with finite differences.",
    rests_on="`torch.library.register_autograd`",
    needs=("differentiate",),
    no_case_reason="it has no backward, or takes no floating-point tensor",
    report_order=8,
    convert_deferred_case=_convert_deferred_case,
    mutates_passing_calls=True,
)
