"""Inference of a tensor's rank, for a kernel that accepts further dims and ignores them.

Such a kernel reads `size(0)` to `size(rank - 1)`, and then only the first part of the storage.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from opconform.conformance.ops.buffers import build_inputs
from opconform.conformance.ops.comparison import find_difference
from opconform.conformance.ops.contract import ExecutionConfig, ExecutionResult
from opconform.conformance.ops.inspection import CallInspector
from opconform.fuzz.operators.calls import Call, Slot
from opconform.fuzz.operators.constraints.relations import Comparison
from opconform.fuzz.operators.constraints.terms import Term
from opconform.fuzz.operators.contents import get_values
from opconform.fuzz.rule import UnexercisedError
from opconform.fuzz.workers.heartbeat import CASE_INDEX, IDLE
from opconform.fuzz.workers.requests import WorkerContext
from opconform.fuzz.workers.worker import IdleCrashError, Worker, WorkerCrash

_GUARDED = ExecutionConfig(guard_pages="around")
_MAX_CALLS = 6
# A call of a lower rank may run cleanly because it has nothing to do.
_MAX_LOWER_RANK_SHARE = 0.2


class AddTrailingDim(Struct):
    """A request to run `call` with a further dim of size 2 in `slot`.

    The reply is whether the kernel ignores that dim, or None if the experiment cannot tell.
    """

    call: Call
    slot: Slot

    def run(self, context: WorkerContext) -> bool | None:
        context.heartbeat[CASE_INDEX] = 0
        try:
            return self._compare_results(context.target)
        except UnexercisedError:
            return None
        finally:
            context.heartbeat[CASE_INDEX] = IDLE

    def _compare_results(self, backend: Any) -> bool | None:
        call, slot = self.call, self.slot
        operand = call.operands[slot]
        values = get_values(operand).ravel()
        zeros = np.zeros_like(values)
        extended = call.with_atoms({slot: replace(operand, sizes=(*operand.sizes, 2))})

        def execute(first_half: Any, second_half: Any) -> ExecutionResult:
            elements = np.concatenate([first_half, second_half]).reshape(*operand.sizes, 2)
            inputs = build_inputs(extended, values={slot: elements})
            result: ExecutionResult = backend.execute_call(extended, inputs, _GUARDED)
            return result

        expected = backend.execute_call(call, build_inputs(call), _GUARDED)
        for result in (execute(values, zeros), execute(values, values[::-1])):
            if result.rejection or find_difference(call, expected, result):
                return False
        # The results may be equal only because these values do not affect them.
        for other_values in (zeros, values + np.ones_like(values)):
            swapped = execute(other_values, values)
            if swapped.page_access or find_difference(call, expected, swapped):
                return True
        return None


def infer_ranks(
    worker: Worker, inspector: CallInspector, valid_calls: Sequence[Call]
) -> Iterator[Comparison]:
    """Yield the rank of each tensor that the kernel needs, and beyond which it ignores dims."""
    for slot in dict.fromkeys(slot for call in valid_calls for slot in call.operands):
        calls = [call for call in valid_calls if slot in call.operands]
        for call in calls[:_MAX_CALLS]:
            lowest = _remove_trailing_dims(worker, inspector, call, slot)
            rank = len(lowest.operands[slot].sizes)
            is_ignored = _send_experiment(worker, AddTrailingDim(lowest, slot)) if rank else False
            lower_count = sum(len(other.operands[slot].sizes) < rank for other in calls)
            if is_ignored and lower_count <= _MAX_LOWER_RANK_SHARE * len(calls):
                yield Comparison(Term("rank", slot), "==", rank)
            if is_ignored is not None:
                break


def _remove_trailing_dims(worker: Worker, inspector: CallInspector, call: Call, slot: Slot) -> Call:
    """Return `call` with the fewest dims in `slot` that it runs cleanly with."""
    while sizes := call.operands[slot].sizes:
        lower = call.with_atoms({slot: replace(call.operands[slot], sizes=sizes[:-1])})
        if inspector.inspect_call(worker, lower).verdict != "clean":
            break
        call = lower
    return call


def _send_experiment(worker: Worker, request: AddTrailingDim) -> bool | None:
    try:
        reply = worker.send_request(request, worker.timeout)
    except IdleCrashError:
        return False
    return False if isinstance(reply, WorkerCrash) else reply
