"""Reproducing a failure in a new worker, and reducing it to a minimal case and history."""

from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from opconform.fuzz.cases import GeneratedCases
from opconform.fuzz.engine.batches import UnconfirmedFailure
from opconform.fuzz.outcomes import (
    CaseOutcome,
    Diagnosis,
    Failed,
    Passed,
    Signature,
    compute_signature,
    find_covering_signature,
)
from opconform.fuzz.rule import Rule
from opconform.fuzz.triage.shrinker import shrink_case
from opconform.fuzz.workers.worker import Worker
from opconform.reports.model import SourceLocation

SHRINK_SECONDS = 5.0
INTERMITTENT = "intermittent: this case failed, but does not fail on every run"
NOT_TRIAGED = "not shrunk or confirmed, because the time limit was reached"
PARTLY_SHRUNK = "not fully shrunk, because of the time limit"
_TIMEOUT_MULTIPLIER_AFTER_HANG = 3
_MEMORY_ERROR_REPEAT_COUNT = 64
_SHRINKING_TIMEOUT_SECONDS = 0.1
Shrinker = Callable[[Callable[[Any], bool], float], Any]
"""Takes a predicate that says whether a case still fails, and a time limit in seconds. Returns the
smallest failing case that it finds."""


class Finding(Struct):
    """A triaged failure."""

    case: Any
    failure: Failed
    earlier: list[Any] = []
    """The cases that must run first, in the same process."""
    note: str = ""
    count: int = 1
    is_known: bool = False
    reason: str = ""
    """The baseline's reason for accepting it."""
    reproducer: str = ""
    is_intermittent: bool = False
    passing_cases: list[Any] = []
    """The candidates that passed during shrinking, which are the closest regression cases."""
    features: frozenset[str] | None = None
    """The subset of the case's features that the failure needs. None stands for all of them."""
    original_case: Any = None
    """The case before shrinking, if that has changed it."""
    diagnosis: Diagnosis = Diagnosis()
    source: SourceLocation | None = None
    dialect_changes: dict[str, Any] = {}


class Triage:
    def __init__(
        self,
        rule: Rule[Any],
        worker: Worker,
        known_signatures: Sequence[Signature],
        shrinker: Shrinker | None = None,
    ) -> None:
        """`shrinker` is used for a case that has no choice sequence."""
        self._rule, self._worker = rule, worker
        self._known_signatures, self._shrinker = known_signatures, shrinker
        self._passing_cases: list[Any] = []

    def triage_failure(
        self, unconfirmed: UnconfirmedFailure, get_history: Callable[[], list[Any]]
    ) -> Finding | None:
        """Reproduce and shrink `unconfirmed`, or return None if its case was merely slow.

        `get_history` returns the cases that ran before it in its process.
        """
        case, failure = unconfirmed.case, unconfirmed.failure
        # After one extended timeout, the ordinary timeout is enough to show that a hang recurs.
        timeout = self._worker.timeout if failure.is_extended_timeout else None
        outcome = self.run_in_new_worker([case], timeout)
        if isinstance(outcome, Failed):
            confirmed = failure if failure.is_extended_timeout else outcome
            return self._shrink_failure(unconfirmed, confirmed, [])
        # A use after free shows once the memory is reused, which the case itself may cause.
        repeats = [case] * _MEMORY_ERROR_REPEAT_COUNT if failure.is_memory_error else []
        for earlier in (repeats, get_history()):
            if earlier and failure.matches(self.run_in_new_worker([*earlier, case], timeout)):
                earlier = self._minimize_history(earlier, unconfirmed)
                return self._shrink_failure(unconfirmed, failure, earlier)
        if failure.kind == "hang" and not failure.is_extended_timeout:
            return None
        return Finding(case, failure, note=INTERMITTENT, is_intermittent=True)

    def run_in_new_worker(self, cases: list[Any], timeout: float | None = None) -> CaseOutcome:
        """Run `cases` in a new process, and return the last outcome.

        `timeout` defaults to the extended timeout.
        """
        worker, policy = self._worker, self._worker.timeout_policy
        worker.terminate_process()
        outcome = worker.run_cases(self._rule.id, cases, timeout or worker.extended_timeout)
        if isinstance(outcome, Failed) and outcome.kind == "hang":
            policy.multiplier, policy.has_hung = _TIMEOUT_MULTIPLIER_AFTER_HANG, True
        return outcome

    def _shrink_failure(
        self, unconfirmed: UnconfirmedFailure, failure: Failed, earlier: list[Any]
    ) -> Finding:
        note = "fails only after earlier cases" if earlier else ""
        original = Finding(
            unconfirmed.case, failure, earlier, note, passing_cases=self._passing_cases
        )
        cases, shrinker = self._rule.cases, self._shrinker
        if unconfirmed.choices is not None and isinstance(cases, GeneratedCases):
            shrinker = partial(shrink_case, cases, unconfirmed.choices)
        if not shrinker:
            return original
        # One process for all candidates is faster, but the state of one can make the next fail.
        for needs_new_process in (True,) if earlier else (False, True):
            still_fails = partial(self._still_fails, failure, earlier, needs_new_process)
            seconds = self._worker.time_budget.limit_seconds(SHRINK_SECONDS)
            deadline = monotonic() + seconds
            case = shrinker(still_fails, seconds)
            if seconds < SHRINK_SECONDS and monotonic() >= deadline:
                original.note = note or PARTLY_SHRUNK
            if case == unconfirmed.case:
                break
            outcome = self.run_in_new_worker([*earlier, case])
            if isinstance(outcome, Failed) and failure.matches(outcome):
                return replace(original, case=case, failure=outcome, original_case=original.case)
        return original

    def _still_fails(
        self, failure: Failed, earlier: list[Any], needs_new_process: bool, case: Any
    ) -> bool:
        """Return whether `case` gives `failure` after `earlier`, with no known signature."""
        # Shrinking to a known failure would lose the new one.
        signature = compute_signature(self._rule, case, failure)
        if find_covering_signature(self._known_signatures, signature):
            return False
        worker, timeout = self._worker, None
        if needs_new_process:
            worker.terminate_process()
        if failure.kind == "hang":
            timeout = _SHRINKING_TIMEOUT_SECONDS + 2 * worker.timeout_policy.longest_case_seconds
        outcome = worker.run_cases(self._rule.id, [*earlier, case], timeout)
        if isinstance(outcome, Passed) and not earlier:
            self._passing_cases.append(case)
        return failure.matches(outcome)

    def _minimize_history(self, earlier: list[Any], unconfirmed: UnconfirmedFailure) -> list[Any]:
        """Remove ever smaller blocks from `earlier`, as long as `unconfirmed` still fails."""
        deadline = monotonic() + self._worker.time_budget.limit_seconds(SHRINK_SECONDS)
        block_size = len(earlier)
        while block_size := block_size // 2:
            start = 0
            while start < len(earlier) and monotonic() < deadline:
                candidate = earlier[:start] + earlier[start + block_size :]
                self._worker.terminate_process()
                outcome = self._worker.run_cases(self._rule.id, [*candidate, unconfirmed.case])
                if candidate and unconfirmed.failure.matches(outcome):
                    earlier = candidate
                else:
                    start += block_size
        return earlier
