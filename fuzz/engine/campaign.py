"""The campaign loop: run one rule's cases in batches, recover from crashes, and triage failures."""

import math
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto
from time import monotonic, time
from typing import Any, Protocol

import msgspec
from msgspec import Struct

from opconform.fuzz.engine.batches import UnconfirmedFailure
from opconform.fuzz.engine.findings import Findings
from opconform.fuzz.engine.statistics import RunStatistics
from opconform.fuzz.outcomes import CaseOutcome, Failed, Signature
from opconform.fuzz.rule import Rule
from opconform.fuzz.settings import Settings
from opconform.fuzz.triage.adapter_overruns import raise_if_adapter_overran
from opconform.fuzz.triage.dialect_search import find_dialect_changes
from opconform.fuzz.triage.reproducer_selection import (
    diagnose_finding,
    select_reproducer,
    write_generic_reproducer,
)
from opconform.fuzz.triage.reproduction import NOT_TRIAGED, Finding, Triage
from opconform.fuzz.triage.source_location import locate_finding
from opconform.fuzz.workers.fork_server import AdapterError
from opconform.fuzz.workers.heartbeat import IDLE
from opconform.fuzz.workers.requests import TimedRequest, WorkerRequest
from opconform.fuzz.workers.time_budget import DeadlineError
from opconform.fuzz.workers.worker import IdleCrashError, Worker, WorkerCrash

# Under a time limit. A killed batch loses its outcomes, and a very short one checks too little.
_MIN_BATCH_SECONDS = 0.03
_MAX_BATCH_SECONDS = 0.25


class CaseResult(Struct):
    """A case whose outcome the campaign has to count, and to triage if it is a new failure."""

    case: Any
    outcome: CaseOutcome
    choices: list[int] | None = None
    """The choice sequence that generates `case`, if it is to be shrunk through that."""
    get_history: Callable[[], list[Any]] = list
    """Returns the cases that ran before it in its process."""


class CaseProvider(Protocol):
    """The cases of one run of a campaign, in the order of their indices."""

    def get_next_index(self) -> int | None:
        """Return the index of the first case that has no result yet, or None to end the run.

        The run must not end between `locate_crash` and the matching `skip_crashed_case`.
        """

    def get_next_batch(self, stop_index: int) -> WorkerRequest[Any]:
        """Return the request that runs some of the next cases, all below `stop_index`."""

    def read_reply(self, reply: Any) -> Iterable[CaseResult]:
        """Advance past the cases that `reply` covers, and return those not yet counted."""

    def locate_crash(self, crash: WorkerCrash) -> int | None:
        """Return the index of the case in the last batch that caused `crash`, if one did."""

    def skip_to_index(self, index: int) -> None:
        """Advance to the case at `index`, and leave the earlier ones without a result."""

    def skip_crashed_case(self, failure: Failed) -> CaseResult:
        """Advance past the next case, which has ended its process with `failure`."""

    def record_result(self, result: CaseResult) -> None:
        """Take feedback from `result`, after the campaign has counted and triaged it."""


class CampaignLimits(Struct, frozen=True, kw_only=True):
    """When a campaign stops before its provider is exhausted."""

    max_new_failures: float = math.inf
    max_triage_seconds: float = math.inf
    """Applies once there is a new failure."""
    max_repeated_failures: float = math.inf
    """Cases in one run that repeat a finding. Applies once there is a new failure."""
    max_crashes: float = math.inf
    """In one run, as is `max_hangs`. Each costs a process."""
    max_hangs: float = math.inf


class StopReason(Enum):
    CANNOT_RUN = auto()
    ENOUGH_FAILURES = auto()
    TOO_MANY_CRASHES = auto()
    TIME_LIMIT = auto()


class Campaign:
    """The search for violations of one rule, by one target or one operator."""

    def __init__(self, rule: Rule[Any], settings: Settings, limits: CampaignLimits) -> None:
        self.rule = rule
        self.settings = settings
        self.findings = Findings(rule, settings)
        self._limits = limits
        self._triage_seconds = 0.0
        self._repeated_failure_count = 0
        self._crash_counts: Counter[str] = Counter()
        """By the kind of failure, the cases of the current run that ended their process."""

    @property
    def stop_reason(self) -> StopReason | None:
        findings, limits = self.findings, self._limits
        if findings.error or findings.unsupported_reason:
            return StopReason.CANNOT_RUN
        if findings.has_stopped_early or (
            self._repeated_failure_count > limits.max_repeated_failures
            and findings.new_failure_count
        ):
            return StopReason.ENOUGH_FAILURES
        counts = self._crash_counts
        if counts["crash"] >= limits.max_crashes or counts["hang"] >= limits.max_hangs:
            return StopReason.TOO_MANY_CRASHES
        return None

    def run(self, worker: Worker, provider: CaseProvider) -> StopReason | None:
        """Run the cases of `provider` on `worker`, and return the reason if some were left out.

        A crash loses the outcomes of the earlier cases in its batch. Those are run again in a new
        process, and the crash is recorded when its turn comes.
        """
        self._repeated_failure_count = 0
        self._crash_counts.clear()
        crashes: dict[int, Failed] = {}
        try:
            if self._run_batches(worker, provider, crashes):
                return self.stop_reason
            worker.time_budget.stop_count += 1
        except DeadlineError as error:
            self._record_stall(error)
        for index, failure in sorted(crashes.items()):
            provider.skip_to_index(index)
            self._record_results(worker, provider, [provider.skip_crashed_case(failure)])
        return StopReason.TIME_LIMIT

    def _run_batches(
        self, worker: Worker, provider: CaseProvider, crashes: dict[int, Failed]
    ) -> bool:
        """Run at least one batch, and return False if the soft deadline has left some cases out.

        `crashes` has the failures, by index, that are located and not yet recorded.
        """
        budget, has_reply = worker.time_budget, False
        while not self.stop_reason and (index := provider.get_next_index()) is not None:
            if failure := crashes.pop(index, None):
                self._crash_counts[failure.kind] += 1
                self._record_results(worker, provider, [provider.skip_crashed_case(failure)])
                continue
            if has_reply and time() > budget.soft_deadline:
                return False
            batch = provider.get_next_batch(min(crashes, default=sys.maxsize))
            if budget.is_limited:
                seconds = min(budget.soft_deadline - time(), _MAX_BATCH_SECONDS)
                batch = TimedRequest(batch, time() + max(seconds, _MIN_BATCH_SECONDS))
            reply = self._send_batch(worker, batch)
            if not isinstance(reply, WorkerCrash):
                has_reply = True
                self._record_results(worker, provider, provider.read_reply(reply))
            elif (crash_index := provider.locate_crash(reply)) is not None:
                crashes[crash_index] = reply.failure
        return True

    @contextmanager
    def share_time(self, worker: Worker, fraction: float) -> Iterator[None]:
        """Run the block as this campaign's part of a round, in `fraction` of the time left.

        The hard deadline ends the block, and the code after it continues.
        """
        budget = worker.time_budget
        stop_count = budget.stop_count
        try:
            with budget.narrow_soft_deadline(fraction):
                yield
        except DeadlineError as error:
            self._record_stall(error)
        if budget.stop_count == stop_count and time() < budget.hard_deadline:
            self.findings.has_complete_round = True

    def _record_stall(self, error: DeadlineError) -> None:
        self.findings.stalled_seconds = max(self.findings.stalled_seconds, error.stalled_seconds)

    @contextmanager
    def keep_failure(
        self,
        worker: Worker,
        case: Any,
        outcome: CaseOutcome,
        regression_of: Signature | None = None,
    ) -> Iterator[None]:
        """Report a failed `outcome` of `case` as it is, if the hard deadline ends its triage."""
        try:
            yield
        except DeadlineError:
            if isinstance(outcome, Failed):
                self.report_finding(worker, Finding(case, outcome, note=NOT_TRIAGED), regression_of)

    def _send_batch(
        self, worker: Worker, batch: WorkerRequest[Any], timeout: float | None = None
    ) -> Any:
        """Return the reply to `batch`, or a `WorkerCrash`, whose index is `IDLE` between cases."""
        try:
            return worker.send_request(batch, timeout)
        except IdleCrashError as error:
            return WorkerCrash(error.failure, IDLE)

    def _record_results(
        self, worker: Worker, provider: CaseProvider, results: Iterable[CaseResult]
    ) -> None:
        statistics = RunStatistics.create(self.settings)
        for result in results:
            with self.keep_failure(worker, result.case, result.outcome):
                self.count_result(worker, statistics, result)
            provider.record_result(result)
            if isinstance(result.outcome, Failed) and self.stop_reason:
                break
        self.findings.add_statistics(statistics)

    def count_result(self, worker: Worker, statistics: RunStatistics, result: CaseResult) -> None:
        """Add `result` to `statistics`, after triage if it is a new failure."""
        outcome = result.outcome
        if statistics.add_outcome(self.rule, result.case, outcome, self.findings.known_signatures):
            if isinstance(outcome, Failed):
                self._repeated_failure_count += 1
            return
        assert isinstance(outcome, Failed)
        unconfirmed = UnconfirmedFailure(result.case, outcome, result.choices)
        if discard_reason := self._handle_new_failure(worker, unconfirmed, result.get_history):
            statistics.discarded[discard_reason] += 1
        else:
            statistics.case_count += 1

    def _handle_new_failure(
        self, worker: Worker, unconfirmed: UnconfirmedFailure, get_history: Callable[[], list[Any]]
    ) -> str | None:
        """Report `unconfirmed`, or return the reason for which its case is discarded."""
        self.triage_failure(worker, unconfirmed, get_history)
        return None

    def triage_failure(
        self,
        worker: Worker,
        unconfirmed: UnconfirmedFailure,
        get_history: Callable[[], list[Any]] = list,
        regression_of: Signature | None = None,
    ) -> None:
        """Reproduce, shrink and report `unconfirmed`. See `report_finding` for `regression_of`."""
        start_time = monotonic()
        # Pickling un-interns strings, and msgspec omits only the defaults that are identical.
        unconfirmed.case = self.decode_case(self.rule.cases.kind.encode_case(unconfirmed.case))
        raise_if_adapter_overran(
            worker, self.rule, unconfirmed.case, unconfirmed.failure, self.settings.memory_limit_mb
        )
        triage = Triage(self.rule, worker, self.findings.known_signatures)
        if finding := triage.triage_failure(unconfirmed, get_history):
            self.report_finding(worker, finding, regression_of)
        self._triage_seconds += monotonic() - start_time
        new_count = self.findings.new_failure_count
        if new_count >= self._limits.max_new_failures or (
            new_count and self._triage_seconds > self._limits.max_triage_seconds
        ):
            self.findings.has_stopped_early = True

    def report_finding(
        self,
        worker: Worker,
        finding: Finding,
        regression_of: Signature | None = None,
    ) -> None:
        """Add `finding` to the findings, with its reproducer and its regression cases.

        `regression_of` is the baseline entry that stores the case as passing, if one does.
        """
        is_known = not regression_of and (
            self.findings.get_signature(finding) in self.findings.accepted
        )
        # The reproducer comes first, so that an interrupted run has no failure without one.
        try:
            with worker.time_budget.extend_hard_deadline(worker.time_budget.final_deadline):
                finding.source = locate_finding(worker, self.rule, finding)
                finding.diagnosis = diagnose_finding(worker, self.rule, finding)
                finding.reproducer, note = select_reproducer(worker, self.rule, finding, is_known)
        except DeadlineError:
            cases, note = [*finding.earlier, finding.case], ""
            finding.reproducer = write_generic_reproducer(worker, self.rule, cases)
        if regression_of:
            self.findings.add_regression(regression_of, finding)
        else:
            self.findings.add_finding(finding)
        if note:
            finding.note = f"{note}; {finding.note}" if finding.note else note
        self.findings.add_regression_cases(
            self.findings.get_signature(finding), finding.passing_cases
        )
        if not (is_known or regression_of):
            with suppress(DeadlineError):  # this runs other cases, so the finding is saved first
                finding.dialect_changes = find_dialect_changes(worker, self.rule, finding)

    def decode_case(self, data: Any) -> Any:
        """Convert stored `data` to a case of the rule, or raise `AdapterError`."""
        kind = self.rule.cases.kind
        try:
            case = kind.decode_case(data)
            # The type admits values that no generator makes, which must fail here and not later.
            str(case)
            list(kind.list_features(case))
        except Exception as error:
            cause = error if isinstance(error, msgspec.ValidationError) else f"{error!r:.200}"
            raise AdapterError(f"a stored case does not fit this rule: {cause}") from None
        return case
