"""Keeping one rule's failures, and their shrinking, on valid calls."""

from collections.abc import Callable, Iterable

from msgspec import Struct
from msgspec.structs import replace

from opconform.conformance.ops.rule import OperatorRule
from opconform.conformance.ops.rules.memory import ALLOCATION_OVERFLOW
from opconform.conformance.ops.validity import CallValidator
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.operators.limits import OperatorLimits
from opconform.fuzz.operators.mutator import Mutator
from opconform.fuzz.operators.shrinking import shrink_case
from opconform.fuzz.outcomes import Failed
from opconform.fuzz.triage.reproduction import Finding, Triage
from opconform.fuzz.workers.worker import Worker

_MAX_EXPLAINED_CASES = 8
_ISOLATED_RUN_COUNT = 8
_MAX_SHRINKING_ATTEMPTS = 3


class FailureFilter(Struct):
    rule: OperatorRule
    validator: CallValidator
    limits: OperatorLimits
    mutator: Mutator
    takes_invalid_calls: bool
    """The rule also reports failures on invalid calls, so nothing is filtered."""

    def is_known_invalid(self, case: OperatorCase) -> bool:
        is_exempt = case.is_example or self.takes_invalid_calls
        return not is_exempt and any(map(self.validator.is_known_invalid, case.calls))

    def select_valid_cases(
        self, worker: Worker, cases: Iterable[OperatorCase]
    ) -> list[OperatorCase]:
        """Return those of `cases` that a rule has not made invalid, as with a negative dim."""
        selected = [case for case in cases if not self.is_known_invalid(case)]
        if not (
            self.validator.has_precondition and any(case.probes_invalid_calls for case in selected)
        ):
            return selected
        prechecks = self.validator.inspector.run_prechecks(worker, [case.call for case in selected])
        pairs = zip(selected, prechecks, strict=True)
        return [case for case, precheck in pairs if precheck.meets_precondition]

    def is_invalid(self, worker: Worker, case: OperatorCase, failure: Failed) -> bool:
        """Return whether a call of `case` is invalid, which its `failure` may reveal."""
        is_slow = failure.kind == "hang" or failure.exceeded_memory_limit
        is_exempt = is_slow or case.is_example or self.takes_invalid_calls
        crash = failure if failure.kind == "crash" else None
        # This comes first, as it keeps the call for `ops.validation` to report.
        if not is_exempt and self.validator.explain_failure(worker, case.call, crash):
            return True
        return self.is_known_invalid(case)

    def comes_from_invalid_call(
        self, worker: Worker, finding: Finding, original: OperatorCase
    ) -> bool:
        """Return whether `original`, or a call that ran before it in its process, is invalid."""
        if self.takes_invalid_calls or not self.validator.learner.witnesses:
            return False
        if self.is_known_invalid(original):
            return True
        # Invalid calls of this operator misuse memory, and share a process with the valid ones.
        is_crash = finding.failure.kind == "crash" and not original.is_example
        if is_crash and finding.case.probes_invalid_calls:
            return True
        if is_crash and finding.is_intermittent:
            triage = Triage(self.rule, worker, ())
            outcomes = (triage.run_in_new_worker([original]) for _ in range(_ISOLATED_RUN_COUNT))
            return not any(map(finding.failure.matches, outcomes))
        earlier = finding.earlier[:_MAX_EXPLAINED_CASES]
        return any(self.validator.explain_failure(worker, case.call) for case in earlier)

    def shrink_case(
        self,
        worker: Worker,
        original: OperatorCase,
        failure: Failed,
        still_fails: Callable[[OperatorCase], bool],
        seconds: float,
    ) -> OperatorCase:
        """Return the smallest valid case that `still_fails` as `original` does."""
        if not original.is_shrinkable:
            return original
        validator = self.validator
        skips_runs = self.takes_invalid_calls or failure.kind == "hang"

        def fails_and_is_valid(case: OperatorCase) -> bool:
            if not still_fails(case):
                return False
            return skips_runs or validator.stays_valid(worker, original.call, case.call)

        # A smaller call is no longer the user's, so it may be invalid.
        start = replace(original, is_example=False)
        constrain_call = (
            self.limits.constrain_call if self.takes_invalid_calls else validator.constrain_call
        )
        for _ in range(_MAX_SHRINKING_ATTEMPTS):
            smallest = shrink_case(start, self.mutator, constrain_call, fails_and_is_valid, seconds)
            if smallest == start:
                break
            # A smaller call may reveal a constraint, within which the next attempt then stays.
            if not self.is_invalid(worker, smallest, failure):
                return smallest
            if self.is_known_invalid(original):
                break
        return original


def is_corruption(finding: Finding) -> bool:
    """Return whether `finding` shows that a call can corrupt the heap."""
    failure = finding.failure
    is_intermittent_crash = failure.kind == "crash" and finding.is_intermittent
    # The allocator reports a corrupted heap by an abort outside the user's Python code.
    is_allocator_abort = failure.is_abort and not failure.site
    return failure.what == ALLOCATION_OVERFLOW or is_intermittent_crash or is_allocator_abort
