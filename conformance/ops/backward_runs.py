"""Running a call with its backward, for `ops.backward` and `ops.autocast`."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from opconform.conformance.ops.buffers import build_inputs, execute_cached, get_buffer
from opconform.conformance.ops.contract import (
    BackwardConfig,
    BackwardResult,
    ExecutionResult,
    Gradients,
    GuardedBuffer,
    OperatorBackend,
    OutputValue,
)
from opconform.conformance.ops.experiments import get_inexact_operands
from opconform.conformance.ops.snapshot import CorpusSnapshot, is_cheap, select_varied_calls
from opconform.fuzz.operators.calls import INEXACT_DTYPES, Call, Fill, Operand, Slot
from opconform.fuzz.operators.error_hints import USABLE_DTYPES
from opconform.fuzz.rule import InapplicableError

BACKWARD_ERROR = "backward"
NO_BACKWARD = "it has no backward, or takes no floating-point tensor"
_MIN_CASE_COUNT = 8
_INTERPRETER_COST = 4


def format_gradient_aspect(slot: Slot) -> str:
    """Return the `what` of a wrong gradient of the argument in `slot`."""
    return f"gradient of {slot[0]}"


def list_outputs(result: ExecutionResult) -> list[OutputValue]:
    """List the results and the written arguments, by the index of their upstream gradient."""
    return [*result.results, *result.written.values()]


def make_upstream_gradients(
    backend: OperatorBackend, result: ExecutionResult, dtypes: Collection[str]
) -> dict[int, Operand]:
    """Make a random upstream gradient for each output of `result` that has one of `dtypes`."""
    outputs = dict(enumerate(result.results))
    if hasattr(backend, "inspect_backward"):
        returned_slots = {slot for output in result.results for slot in output.aliased_arguments}
        for index, (slot, output) in enumerate(result.written.items(), len(outputs)):
            if slot not in returned_slots:
                outputs[index] = output
    return {
        index: Operand(output.dtype, output.values.shape, Fill(seed=index + 1))
        for index, output in outputs.items()
        if output.kind == "Tensor" and output.dtype in dtypes and output.values is not None
    }


def is_clean_rejection(gradients: Gradients) -> bool:
    rejection = gradients.rejection
    return bool(rejection and rejection.is_deliberate and not rejection.defect)


def list_differentiable_slots(
    slots: Sequence[Slot], differentiate: Callable[[Sequence[Slot]], Gradients]
) -> list[Slot]:
    """List those of `slots` for which the operator does not reject a request for the gradient."""
    differentiable_slots = []
    for slot in slots:
        with suppress(InapplicableError):
            if not is_clean_rejection(differentiate([slot])):
                differentiable_slots.append(slot)
    return differentiable_slots


class BackwardExecution(Struct, frozen=True):
    backend: OperatorBackend
    call: Call
    slots: tuple[Slot, ...]
    weights: dict[int, Operand]
    """The upstream gradients, by the index of their output."""
    poison: int = 0
    """The byte around each argument and each upstream gradient."""

    @classmethod
    def create(cls, backend: OperatorBackend, call: Call, constants: Collection[str]) -> Self:
        """Differentiate every floating-point argument of `call` but those named in `constants`."""
        slots = tuple(slot for slot in get_inexact_operands(call) if slot[0] not in constants)
        result = execute_cached(backend, call)
        if result.rejection or result.kernel_error:
            raise InapplicableError("its forward rejects the call, or has a memory error")
        weights = make_upstream_gradients(backend, result, INEXACT_DTYPES & USABLE_DTYPES)
        if not (slots and weights):
            raise InapplicableError(NO_BACKWARD)
        return cls(backend, call, slots, weights)

    def get_upstream_buffer(self, index: int) -> GuardedBuffer:
        return get_buffer(self.weights[index], False, self.poison)

    def run(self, config: BackwardConfig) -> BackwardResult:
        inputs = build_inputs(self.call, self.poison)
        weights = {index: self.get_upstream_buffer(index) for index in self.weights}
        return self.backend.inspect_backward(self.call, inputs, self.slots, weights, config)

    def run_with_accepted_slots(self, config: BackwardConfig) -> tuple[Self, BackwardResult]:
        """Return the execution for the slots whose gradient is not rejected, and its result."""
        result = self.run(config)
        if is_clean_rejection(result.gradients) and len(self.slots) > 1:
            slots = list_differentiable_slots(
                self.slots, lambda slots: replace(self, slots=tuple(slots)).run(config).gradients
            )
            if slots:
                execution = replace(self, slots=tuple(slots))
                return execution, execution.run(config)
        return self, result


def select_calls(snapshot: CorpusSnapshot, calls: Sequence[Call], fraction: float) -> list[Call]:
    """Select of `calls` about `fraction` of the number of accepted calls.

    Those that cover the kernel's modes come first, then large ones, then varied ones.
    """
    count = max(_MIN_CASE_COUNT, round(fraction * len(snapshot.accepted)))
    selected = snapshot.select_covering_calls(calls, count // 8, count // 2)
    others = snapshot.source.shuffled([call for call in calls if call not in selected])
    selected += [call for call in others if not is_cheap(call)][: count // 16]
    selected += select_varied_calls([*filter(is_cheap, others)])
    return limit_interpreted_calls(snapshot, selected[:count])


def limit_interpreted_calls(snapshot: CorpusSnapshot, calls: list[Call]) -> list[Call]:
    """Return `calls`, or the first quarter of them if an interpreter runs the kernels."""
    if not snapshot.operator.is_interpreted:
        return calls
    return calls[: max(_MIN_CASE_COUNT, len(calls) // _INTERPRETER_COST)]
