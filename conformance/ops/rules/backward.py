"""`ops.backward`: a backward writes only its own gradients, and writes all of each."""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
from msgspec.structs import replace

from opconform.conformance.ops.backward_runs import NO_BACKWARD, BackwardExecution, select_calls
from opconform.conformance.ops.buffers import (
    POISON_BYTES,
    build_inputs,
    describe_out_of_bounds_write,
    has_changed_elements,
    mark_changed_elements,
)
from opconform.conformance.ops.comparison import (
    OutputDifference,
    find_difference,
    format_result_name,
    list_differences,
    upcast_to_double,
)
from opconform.conformance.ops.contract import (
    BackwardConfig,
    BackwardResult,
    ExecutionResult,
    Gradients,
    OperatorBackend,
    OutputValue,
)
from opconform.conformance.ops.differential import make_variation_error
from opconform.conformance.ops.experiments import get_inexact_operands
from opconform.conformance.ops.kernel_errors import make_kernel_error
from opconform.conformance.ops.rule import define_operator_rule
from opconform.conformance.ops.rules.memory import (
    ALLOCATION_OVERFLOW,
    OUT_OF_BOUNDS_READ,
    make_write_error,
)
from opconform.conformance.ops.snapshot import CorpusSnapshot
from opconform.fuzz.operators.calls import Call, Slot, format_slot
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.operators.features import HUGE_MAGNITUDE, has_extreme_values
from opconform.fuzz.rule import InapplicableError, MismatchError
from opconform.reports.marks import Marks

OVERWRITES = "overwrites"
"""The start of the `what` of each overwritten tensor, which its name follows."""
GRAD_OUTPUT = "grad_output"
OVERWRITTEN_GRAD_OUTPUT = f"{OVERWRITES} {GRAD_OUTPUT}"
OVERWRITTEN_RESULT = f"{OVERWRITES} a result"
OVERWRITTEN_STATE = f"{OVERWRITES} a saved tensor"
UNINITIALIZED = "uninitialized"
"""The start of the `what` of each gradient that depends on new memory."""
_CASE_FRACTION = 1 / 4
_COMPARISON_PERIOD = 7
_CONSTANT_PERIOD = 5
_CONFIRMATION_COUNT = 3
_OTHER_FAULT_COUNT = 3
"""Those that name no argument."""
_PLAIN = BackwardConfig()
_REPEATED = BackwardConfig(repeats_backward=True)
_AROUND_TENSORS = "the bytes around its tensors are"


class BackwardCase(OperatorCase, frozen=True, omit_defaults=True):
    constants: tuple[str, ...] = ()
    """The arguments that the settings say have no gradient."""
    poison: int = POISON_BYTES[0]
    always_compares: bool = True
    """Compare with a run without poison even if no gradient is huge or non-finite."""
    fault_index: int = 0
    """Selects the fault to report if the call shows several, so that none hides another."""

    def verify(self, backend: OperatorBackend) -> Iterator[str]:
        faults = self.list_faults(backend)
        others = [fault for fault in faults if not fault.what.startswith(OVERWRITES)]
        if others != faults and self._requests_overwrite(backend):
            faults = others
        if faults:
            raise faults[self.fault_index % len(faults)]
        yield "compared" if self.always_compares else "screened"

    def _requests_overwrite(self, backend: OperatorBackend) -> bool:
        """Return whether the call sets a flag, off by default, that only permits the overwrite."""
        call = self.call
        result = BackwardExecution.create(backend, call, self.constants).run_with_accepted_slots(
            _REPEATED
        )[1]
        for parameter in backend.get_schema(call.operator).parameters:
            if parameter.default is False and call.arguments.get(parameter.name) is True:
                default_call = call.with_argument(parameter.name, False)
                execution = BackwardExecution.create(backend, default_call, self.constants)
                execution, default = execution.run_with_accepted_slots(_REPEATED)
                if not (
                    default.gradients.rejection
                    or _list_overwrites(execution, default)
                    or find_difference(call, default.forward, result.forward)
                    or _compare_gradients(call, default.gradients, result.gradients)
                ):
                    return True
        return False

    def list_faults(self, backend: OperatorBackend) -> list[MismatchError]:
        """Return the faults of the backward, with its memory errors first."""
        execution = BackwardExecution.create(backend, self.call, self.constants)
        config = BackwardConfig(self.poison, guards_allocations=True, repeats_backward=True)
        execution, result = replace(execution, poison=self.poison).run_with_accepted_slots(config)
        if result.forward.overflowed_allocation:
            raise InapplicableError("its forward writes out of bounds")
        if allocation := result.overflowed_allocation:
            # Any further run has no redzones, and would corrupt the heap.
            expected = "no out-of-bounds write by the backward"
            return [MismatchError(ALLOCATION_OVERFLOW, expected, f"one outside a new {allocation}")]
        if result.gradients.rejection and not result.kernel_error:
            # A tensor with redzones cannot be resized.
            config = replace(config, guards_allocations=False)
            execution, result = execution.run_with_accepted_slots(config)
        if result.kernel_error:
            return [make_kernel_error(result.kernel_error), *_list_overwrites(execution, result)]
        if result.gradients.rejection:
            raise InapplicableError("its backward rejects the call, or is not implemented")
        faults = [*_list_stray_writes(execution, result)][:1]
        if self.always_compares or _may_hold_poison(result.gradients):
            faults += self._list_memory_dependences(replace(execution, poison=0), result)
        return [*faults, *_list_overwrites(execution, result)]

    def _list_memory_dependences(
        self, execution: BackwardExecution, poisoned: BackwardResult
    ) -> list[MismatchError]:
        """List the gradients that depend on new memory, or on the bytes around a tensor."""
        call, poison, clean = self.call, self.poison, execution.run(_PLAIN)
        if not _compare_gradients(call, clean.gradients, poisoned.gradients):
            return []
        if difference := find_difference(call, clean.forward, poisoned.forward):
            raise make_variation_error(difference)
        repeats = [execution.run(_PLAIN).gradients for _ in range(_CONFIRMATION_COUNT)]
        is_repeatable = not any(_compare_gradients(call, clean.gradients, run) for run in repeats)
        for region, config, redzone_poison in (
            ("new memory holds", BackwardConfig(poison), 0),
            (_AROUND_TENSORS, _PLAIN, poison),
            (_AROUND_TENSORS, BackwardConfig(poison, guards_allocations=True), poison),
        ):
            region_execution = replace(execution, poison=redzone_poison)
            first, second = (region_execution.run(config).gradients for _ in range(2))
            recurring = _compare_gradients(call, clean.gradients, second)
            faults = [
                MismatchError(
                    OUT_OF_BOUNDS_READ if redzone_poison else format_uninitialized_aspect(slot),
                    f"{difference.expected}, as when {region} 0",
                    f"{difference.actual} when {region} {poison:#x}",
                    difference.marks,
                )
                for slot, difference in _compare_gradients(call, clean.gradients, first).items()
                if slot in recurring
                # Where new memory cannot be zeroed, an unwritten gradient varies by itself.
                and (is_repeatable or _is_only_non_finite(slot, second, repeats))
            ]
            if faults:
                return faults
        return []

    def list_simpler_options(self) -> list[Self]:
        indices = range(min(self.fault_index, len(self.call.operands) + _OTHER_FAULT_COUNT))
        return [replace(self, fault_index=index, always_compares=True) for index in indices]


def format_uninitialized_aspect(slot: Slot) -> str:
    """Return the `what` of a gradient of the argument in `slot` that depends on new memory."""
    return f"{UNINITIALIZED} gradient of {slot[0]}"


def format_overwrite_aspect(slot: Slot) -> str:
    """Return the `what` of a backward that overwrites the argument in `slot`."""
    return f"{OVERWRITES} the argument {slot[0]}"


def _may_hold_poison(gradients: Gradients) -> bool:
    """Return whether an element is not finite or is huge, as poison bytes are in every dtype."""
    arrays = [array for array in gradients.by_slot.values() if array is not None]
    return not all((np.abs(upcast_to_double(array)) < HUGE_MAGNITUDE).all() for array in arrays)


def _is_only_non_finite(slot: Slot, poisoned: Gradients, repeats: list[Gradients]) -> bool:
    """Return whether an element of the gradient is finite in all `repeats` but not `poisoned`."""
    arrays = [gradients.by_slot.get(slot) for gradients in (poisoned, *repeats)]
    masks = [np.isfinite(upcast_to_double(array)) for array in arrays if array is not None]
    return len(masks) == len(arrays) and bool((~masks[0] & np.all(masks[1:], axis=0)).any())


def _compare_gradients(
    call: Call, expected: Gradients, actual: Gradients
) -> dict[Slot, OutputDifference]:
    """Return the difference in each gradient that both have."""
    return {
        slot: difference
        for slot in expected.by_slot
        if slot in actual.by_slot
        for difference in list_differences(
            call, wrap_gradients(expected, [slot]), wrap_gradients(actual, [slot])
        )
    }


def wrap_gradients(gradients: Gradients, slots: Sequence[Slot] = ()) -> ExecutionResult:
    """Return the `gradients` of `slots`, by default of all, in the form that comparisons take."""
    outputs = {}
    for slot in slots or gradients.by_slot:
        output = outputs[slot] = OutputValue((0, -1), "None")
        if (values := gradients.by_slot[slot]) is not None:
            output.kind, output.dtype = "Tensor", values.dtype.name
            output.sizes, output.values = values.shape, values
    return ExecutionResult(gradients=outputs)


def _list_stray_writes(
    execution: BackwardExecution, result: BackwardResult
) -> Iterator[MismatchError]:
    inputs = build_inputs(execution.call, execution.poison)
    for slot, image in result.images.items():
        buffer = replace(inputs[slot], image=result.forward.images[slot])
        if describe_out_of_bounds_write(buffer, image):
            yield make_write_error(slot, buffer, image)
    for index, image in result.upstream_images.items():
        if describe_out_of_bounds_write(buffer := execution.get_upstream_buffer(index), image):
            yield make_write_error((GRAD_OUTPUT, -1), buffer, image)


def _list_overwrites(execution: BackwardExecution, result: BackwardResult) -> list[MismatchError]:
    """List the tensors that the backward has changed, although others may still read them."""
    faults = [*_list_overwritten_tensors(execution, result)]
    # An overwritten argument or result explains a change in the second backward.
    if not faults and (fault := _find_overwritten_state(execution, result)):
        faults.append(fault)
    for index, image in result.upstream_images.items():
        if has_changed_elements(buffer := execution.get_upstream_buffer(index), image):
            name = GRAD_OUTPUT if len(execution.weights) == 1 else f"{GRAD_OUTPUT} {index}"
            reader = "the backward of another operator, as after a residual sum,"
            marks = mark_changed_elements(name, buffer, image)
            return [_make_overwrite_error(OVERWRITTEN_GRAD_OUTPUT, name, reader, marks), *faults]
    return faults


def _list_overwritten_tensors(
    execution: BackwardExecution, result: BackwardResult
) -> Iterator[MismatchError]:
    operator = execution.backend.get_schema(execution.call.operator)
    inputs, forward = build_inputs(execution.call, execution.poison), result.forward
    reader = "the caller, or another backward,"
    overwritten_slots = [
        slot
        for slot, image in result.images.items()
        if not operator.may_write(slot[0])
        and has_changed_elements(replace(inputs[slot], image=forward.images[slot]), image)
    ]
    for slot in overwritten_slots:
        name, buffer = format_slot(slot), replace(inputs[slot], image=forward.images[slot])
        marks = mark_changed_elements(name, buffer, result.images[slot])
        yield _make_overwrite_error(format_overwrite_aspect(slot), name, reader, marks)
    for output in list_overwritten_results(result):
        if set(output.aliased_arguments).isdisjoint(overwritten_slots):
            name = format_result_name(forward, output.slot)
            yield _make_overwrite_error(OVERWRITTEN_RESULT, name, reader)
            return


def list_overwritten_results(result: BackwardResult) -> list[OutputValue]:
    return [
        before
        for before, after in zip(result.forward.results, result.results, strict=True)
        if before.values is not None
        and after.values is not None
        and before.values.tobytes() != after.values.tobytes()
    ]


def _make_overwrite_error(what: str, name: str, reader: str, marks: Marks = ()) -> MismatchError:
    expected = f"{name} to be unchanged by the backward, because {reader} may read it"
    return MismatchError(what, expected, f"other values in {name}", marks)


def _find_overwritten_state(
    execution: BackwardExecution, result: BackwardResult
) -> MismatchError | None:
    """Return the fault of a second backward on one graph that gives other gradients.

    A backward may reject the second pass, as autograd does for it after an in-place operator.
    """
    call, repeated = execution.call, result.repeated_gradients
    differences = _compare_gradients(call, result.gradients, repeated) if repeated else {}
    if not differences:
        return None
    config = BackwardConfig(execution.poison)
    for _ in range(_CONFIRMATION_COUNT):
        if _compare_gradients(call, result.gradients, execution.run(config).gradients):
            return None  # the first backward varies by itself
    difference = next(iter(differences.values()))
    return MismatchError(
        OVERWRITTEN_STATE,
        f"{difference.expected} from a second backward with retain_graph=True, as from the first",
        difference.actual,
        difference.marks,
    )


def derive_cases(snapshot: CorpusSnapshot) -> Iterator[BackwardCase]:
    source, constants = snapshot.source, snapshot.limits.constants
    candidates = [
        call
        for call in snapshot.accepted
        if get_inexact_operands(call) and not has_extreme_values(call)
    ]
    for index, call in enumerate(select_calls(snapshot, candidates, _CASE_FRACTION)):
        names = [name for name, _ in get_inexact_operands(call) if name not in constants]
        always_compares = index % _COMPARISON_PERIOD == 0
        case = BackwardCase(call, constants, source.choice(POISON_BYTES), always_compares, index)
        # A backward has other code paths for the arguments that need no gradient.
        if len(set(names)) > 1 and (index + 1) % _CONSTANT_PERIOD == 0:
            case = replace(case, constants=(*constants, source.choice(names)))
        yield case


def _convert_deferred_case(case: OperatorCase) -> list[OperatorCase]:
    return [BackwardCase(case.call)]


RULE = define_operator_rule(
    "backward",
    BackwardCase,
    derive_cases,
    statement=(
        "A backward leaves its upstream gradients, the arguments, the results and its saved "
        "tensors unchanged, stays in bounds, and writes every element of each gradient."
    ),
    rests_on="the documentation of `torch.autograd.Function` and of `torch.empty`",
    needs=("inspect_backward",),
    no_case_reason=NO_BACKWARD,
    report_order=7.5,
    convert_deferred_case=_convert_deferred_case,
)
