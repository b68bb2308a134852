"""`ops.validation`: an invalid call is rejected before it can crash or corrupt memory."""

import re
from collections.abc import Iterator
from math import prod

from msgspec.structs import replace

from opconform.conformance.ops.buffers import POISON_BYTES, build_inputs, execute_cached
from opconform.conformance.ops.contract import (
    ExecutionConfig,
    ExecutionResult,
    OperatorBackend,
    OutputPlan,
)
from opconform.conformance.ops.kernel_errors import is_kernel_error
from opconform.conformance.ops.output_plans import (
    execute_with_plans,
    list_exact_plans,
    require_no_abort,
)
from opconform.conformance.ops.rule import define_operator_rule
from opconform.conformance.ops.rules.memory import (
    MEMORY_ERRORS,
    MemoryCase,
    check_allocations,
    make_page_error,
)
from opconform.conformance.ops.rules.survives import ACCEPTED, REJECTED
from opconform.conformance.ops.snapshot import CorpusSnapshot
from opconform.conformance.ops.specification import FROM_REFERENCE, get_specification_call
from opconform.fuzz.operators.calls import Call
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.outcomes import CaughtCrashError
from opconform.fuzz.rule import InapplicableError, MismatchError, UnexercisedError

_ASSERTION = "assertion"
"""In place of a constraint, stands for all those that the kernel checks by aborting."""
_MAX_QUOTED_LENGTH = 160
_SPARE_ELEMENTS = 4096
_LIST_INDEX = re.compile(r"\[\d+\]")
# Allocations are guarded first, as an overflow without redzones would corrupt the heap.
THOROUGH_CONFIGS = (
    ExecutionConfig(POISON_BYTES[0], guards_allocations=True, guard_pages="after"),
    ExecutionConfig(guard_pages="before"),
)


class ValidationCase(OperatorCase, frozen=True):
    constraint: str = ""
    """The text of the one constraint that the call violates."""
    valid_call: Call | None = None
    """For an operator with planned outputs, the call whose out tensors the kernel gets."""

    def verify(self, backend: OperatorBackend) -> Iterator[str]:
        if self.valid_call:
            yield self._verify_with_plans(backend)
            return
        inputs = build_inputs(self.call)
        for config in THOROUGH_CONFIGS:
            result = backend.execute_call(self.call, inputs, config)
            check_guards(result, self.call)
        if self.constraint == _ASSERTION:
            require_no_abort(result)
        if result.rejection:
            yield REJECTED
        else:
            check_redzones_and_poison(backend, self.call)
            yield ACCEPTED

    def list_plan_options(self, backend: OperatorBackend) -> list[list[OutputPlan]]:
        """Return the out tensors of `valid_call`, and others that the kernel can resize further."""
        assert self.valid_call
        plans = list_exact_plans(backend, self.valid_call)
        return [plans, [*map(_enlarge_plan, plans)]]

    def _verify_with_plans(self, backend: OperatorBackend) -> str:
        rejection = execute_cached(backend, get_specification_call(backend, self.call)).rejection
        if not rejection:
            raise InapplicableError("the reference accepts the call")
        expected = f"a rejection, {FROM_REFERENCE} ({rejection.message[:_MAX_QUOTED_LENGTH]})"
        try:
            for plans in self.list_plan_options(backend):
                if not execute_with_plans(backend, self.call, plans).rejection:
                    return ACCEPTED
        except (MismatchError, CaughtCrashError) as error:
            error.expected = expected
            raise
        return REJECTED

    def list_features(self) -> Iterator[str]:
        yield self.call.operator
        if not self.valid_call:
            yield get_constraint_feature(self.constraint)

    def list_crash_features(self) -> Iterator[str]:
        return self.list_features()


def _enlarge_plan(plan: OutputPlan) -> OutputPlan:
    if not plan.sizes:
        return plan
    *leading, last = (max(size, 1) for size in plan.sizes)
    return replace(plan, sizes=(*leading, max(2 * last, _SPARE_ELEMENTS // prod(leading))))


def derive_cases(snapshot: CorpusSnapshot) -> Iterator[ValidationCase]:
    """Yield the calls that an assertion, or the specification, has rejected."""
    for call in snapshot.rejected_by_assertion:
        yield ValidationCase(call, _ASSERTION)
    for call, parent in snapshot.invalid_mutants:
        yield ValidationCase(call, valid_call=parent)


def get_constraint_feature(text: str) -> str:
    """Return the feature of the constraint `text`, which is the same for every item of a list."""
    return f"constraint:{_LIST_INDEX.sub('[]', text)}"


def check_guards(result: ExecutionResult, call: Call) -> None:
    """Raise `MismatchError` if a guard page, or the redzone of an allocation, was accessed."""
    if result.page_access:
        raise make_page_error(result.page_access, call)
    check_allocations(result)


def check_redzones_and_poison(backend: OperatorBackend, call: Call) -> None:
    """Raise `MismatchError` for a memory error that `ops.memory` finds without guard pages."""
    try:
        list(MemoryCase(call, guards_allocations=False).verify(backend))
    except MismatchError as error:
        if error.what in MEMORY_ERRORS or is_kernel_error(error.what):
            raise
    except UnexercisedError:
        return


RULE = define_operator_rule(
    "validation",
    ValidationCase,
    derive_cases,
    statement=(
        "A call that violates a constraint of the operator is rejected, or at least neither "
        "crashes nor accesses memory out of bounds."
    ),
    rests_on="`TORCH_CHECK` in c10/util/Exception.h",
    no_case_reason="the reference rejects no mutation of a valid call",
    report_order=100,
)
