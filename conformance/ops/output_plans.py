"""Executing a call with out tensors that a rule has chosen."""

from collections.abc import Sequence

from opconform.conformance.ops.buffers import POISON_BYTES, build_inputs, execute_cached
from opconform.conformance.ops.contract import (
    ExecutionConfig,
    ExecutionResult,
    OperatorBackend,
    OutputPlan,
)
from opconform.conformance.ops.rules.memory import make_page_error
from opconform.fuzz.operators.calls import Call
from opconform.fuzz.outcomes import CaughtCrashError
from opconform.fuzz.rule import MismatchError
from opconform.reference_impl.tensor.layout import get_default_order

OUT_OF_BOUNDS = "out-of-bounds access"
_NO_ACCESS = f"no {OUT_OF_BOUNDS}"
NO_PLANNED_OUTPUTS = "the backend does not allocate its out tensors"


def list_exact_plans(backend: OperatorBackend, call: Call) -> list[OutputPlan]:
    """Return out tensors that fit the results of the contiguous `call`."""
    return [
        OutputPlan(result.slot, result.dtype, sizes, get_default_order(len(sizes)))
        for result in execute_cached(backend, call).results
        if result.kind == "Tensor"
        for sizes in [tuple(size or 0 for size in result.sizes)]
    ]


def execute_with_plans(
    backend: OperatorBackend, call: Call, plans: Sequence[OutputPlan]
) -> ExecutionResult:
    """Execute `call` into `plans`, and raise `MismatchError` for an out-of-bounds access."""
    inputs = build_inputs(call)
    for side in ("after", "before", None):
        config = ExecutionConfig(POISON_BYTES[0], guard_pages=side, outputs=tuple(plans))
        result = backend.execute_call(call, inputs, config)
        # Which of these shows first depends on the sizes, so they have one signature.
        if result.page_access:
            error = make_page_error(result.page_access, call)
            raise MismatchError(OUT_OF_BOUNDS, _NO_ACCESS, error.actual, error.marks)
        if tensor := result.overflowed_allocation:
            raise MismatchError(OUT_OF_BOUNDS, _NO_ACCESS, f"an access outside the {tensor}")
    require_no_abort(result)
    return result


def require_no_abort(result: ExecutionResult) -> None:
    """Raise a crash if an assertion has rejected the call."""
    if result.rejection and result.rejection.abort_site:
        message, site = result.rejection.message, result.rejection.abort_site
        raise CaughtCrashError(message, site, True, "a rejection with an error code")
