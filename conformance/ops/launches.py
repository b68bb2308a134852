"""The optional methods of a backend that can vary how kernels are launched."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from opconform.conformance.ops.contract import (
    CallInputs,
    ExecutionResult,
    KernelError,
    OperatorBackend,
)
from opconform.conformance.ops.rules.gradient import list_inexact_slots
from opconform.fuzz.operators.calls import Call, Slot


class LaunchReport(Struct):
    """What an interpreter has observed in all the launches of one call."""

    error: KernelError | None
    launch_count: int
    config_count: int = 0
    """The largest number of autotune configs among the kernels."""


class LaunchBackend(OperatorBackend, Protocol):
    def execute_variant(
        self,
        call: Call,
        inputs: CallInputs,
        slots: Sequence[Slot],
        config_index: int = 0,
        row_stride: tuple[Slot, int] | None = None,
    ) -> tuple[ExecutionResult, LaunchReport]:
        """Execute `call`, and its backward for `slots`, with the autotune config `config_index`.

        `row_stride` gives one tensor that stride in dim 0, in lazily mapped memory.
        """

    def execute_corners(self, call: Call, slots: Sequence[Slot], is_backward: bool) -> LaunchReport:
        """Execute only the corner programs of each grid of `call`, on lazily mapped tensors.

        The report is on the backward for `slots` if `is_backward`, and else on the forward.
        """


def execute_with_gradients(
    backend: LaunchBackend, call: Call, inputs: CallInputs
) -> tuple[tuple[Slot, ...], ExecutionResult, LaunchReport]:
    """Execute `call` with its backward if it has one. Return the slots that were differentiated."""
    slots = list_inexact_slots(call)
    result, report = backend.execute_variant(call, inputs, slots)
    if slots and (result.rejection or report.error):
        slots = ()
        result, report = backend.execute_variant(call, inputs, slots)
    return slots, result, report
