"""Case providers whose batches are ranges of indices, from which the worker generates the cases."""

import math
import sys
from time import time
from typing import Any

from msgspec import Struct

from opconform.fuzz.cases import IndexedCases
from opconform.fuzz.engine.batches import Batch, BatchResult
from opconform.fuzz.engine.campaign import Campaign, CaseResult
from opconform.fuzz.outcomes import CaseOutcome, Failed
from opconform.fuzz.triage.reproduction import Triage
from opconform.fuzz.workers.heartbeat import IDLE
from opconform.fuzz.workers.requests import RunBatch, RunHypothesisBatch, WorkerRequest
from opconform.fuzz.workers.worker import IdleCrashError, Worker, WorkerCrash


class ProcessQuota(Struct):
    """How many cases one process may run. It is lowered if the target leaks memory."""

    case_count: int = sys.maxsize


class IndexedProvider:
    """The cases at `indices`. The worker counts all of them but the new failures."""

    def __init__(
        self,
        campaign: Campaign,
        worker: Worker,
        indices: range,
        deadline: float,
        quota: ProcessQuota,
    ) -> None:
        self._rule, self._settings = campaign.rule, campaign.settings
        self._findings = campaign.findings
        self._worker = worker
        self._cases = IndexedCases(self._rule.cases, self._settings.seed, self._rule.id)
        self._remaining = indices
        self._deadline = deadline
        self._quota = quota
        self._process_start = indices.start
        """The index of the first case that the current process has run."""
        self._crash_histories: dict[int, range] = {}
        """By the index of each crash that is not yet recorded, the indices that ran before it."""

    def get_next_index(self) -> int | None:
        return self._remaining.start if self._remaining and time() < self._get_deadline() else None

    def _get_deadline(self) -> float:
        """Return the deadline, which is suspended until every crash has been recorded."""
        return math.inf if self._crash_histories else self._deadline

    def get_next_batch(self, stop_index: int) -> WorkerRequest[Any]:
        return RunBatch(self._rule.id, self._create_batch(stop_index))

    def _create_batch(self, stop_index: int) -> Batch:
        remaining, quota = self._remaining, self._quota.case_count
        if len(self._get_earlier_indices(remaining.start)) >= quota:
            self._restart_process()
        indices = range(remaining.start, min(remaining.stop, stop_index), remaining.step)
        return Batch(
            indices[: quota - len(self._get_earlier_indices(remaining.start))],
            self._settings,
            self._findings.known_signatures,
            self._findings.avoided_features,
            self._get_deadline(),
        )

    def read_reply(self, reply: BatchResult) -> list[CaseResult]:
        self._findings.add_statistics(reply.statistics)
        completed = self._remaining[: reply.completed_count]
        self._remaining = self._remaining[reply.completed_count :]
        if not (unconfirmed := reply.unconfirmed):
            return []
        index = completed[-1]
        return [self._create_result(index, unconfirmed.failure, self._get_earlier_indices(index))]

    def locate_crash(self, crash: WorkerCrash) -> int | None:
        if crash.case_index == IDLE:
            raise IdleCrashError(crash.failure)
        is_leak = self._adapt_to_leak(crash)
        if not is_leak:
            self._crash_histories[crash.case_index] = self._get_earlier_indices(crash.case_index)
        self._restart_process()
        return None if is_leak else crash.case_index

    def skip_to_index(self, index: int) -> None:
        self._remaining = self._remaining[self._remaining.index(index) :]

    def skip_crashed_case(self, failure: Failed) -> CaseResult:
        index, self._remaining = self._remaining.start, self._remaining[1:]
        return self._create_result(index, failure, self._crash_histories.pop(index))

    def record_result(self, result: CaseResult) -> None:
        self._restart_process()  # triage has run other cases in it

    def _create_result(self, index: int, failure: Failed, earlier_indices: range) -> CaseResult:
        def get_history() -> list[Any]:
            return [self._cases.get_case(earlier_index) for earlier_index in earlier_indices]

        case, choices = self._cases.get_case(index), self._cases.get_choices(index)
        return CaseResult(case, failure, choices, get_history)

    def _get_earlier_indices(self, index: int) -> range:
        """Return the indices of the cases that precede `index` in its process."""
        return range(self._process_start, index, self._remaining.step)

    def _restart_process(self) -> None:
        self._worker.terminate_process()
        self._process_start = self._remaining.start

    def _adapt_to_leak(self, crash: WorkerCrash) -> bool:
        """Lower the quota and return True if a leak caused `crash` in a run with a time limit.

        Any leak exceeds the memory limit eventually, so such a run replaces processes before then.
        """
        case_count = len(self._get_earlier_indices(crash.case_index))
        failure = crash.failure
        if not (self._settings.time_limit and failure.exceeded_memory_limit and case_count > 1):
            return False
        case = self._cases.get_case(crash.case_index)
        if failure.matches(Triage(self._rule, self._worker, ()).run_in_new_worker([case])):
            return False
        self._quota.case_count = min(self._quota.case_count, case_count // 2)
        self._findings.leak = f"it leaks: a worker {failure.actual} after {case_count:,} cases"
        return True


class HypothesisProvider(IndexedProvider):
    """As many cases as there are indices, which Hypothesis generates and shrinks."""

    _batch: Batch
    _crash_result: CaseResult

    def get_next_batch(self, stop_index: int) -> WorkerRequest[Any]:
        self._batch = self._create_batch(stop_index)
        return RunHypothesisBatch(self._rule.id, self._batch)

    def read_reply(self, reply: BatchResult) -> list[CaseResult]:
        self._findings.add_statistics(reply.statistics)
        self._remaining = self._remaining[reply.completed_count :]
        if not (unconfirmed := reply.unconfirmed):
            return []
        return [CaseResult(unconfirmed.case, unconfirmed.failure, None, unconfirmed.history.copy)]

    def locate_crash(self, crash: WorkerCrash) -> int | None:
        """Run Hypothesis again in the supervisor, since its state was lost with the worker."""
        from opconform.fuzz.engine.hypothesis_driver import run_hypothesis_batch

        if crash.case_index == IDLE:
            raise IdleCrashError(crash.failure)
        is_leak = self._settings.time_limit and crash.failure.exceeded_memory_limit
        cases_per_process = max(crash.case_index // 2, 1) if is_leak else sys.maxsize

        def run_in_worker(case: Any, index: int) -> CaseOutcome:
            # The seed is the same, so this is the case that crashed. It may not crash again.
            if index == crash.case_index and not is_leak:
                return crash.failure
            if index % cases_per_process == 0:
                self._worker.terminate_process()
            return self._worker.run_cases(self._rule.id, [case])

        reply = run_hypothesis_batch(self._rule, self._batch, run_in_worker, crash.case_index + 1)
        if not reply.unconfirmed:
            self.read_reply(reply)
            self._restart_process()
            return None
        reply.completed_count -= 1  # `skip_crashed_case` advances past the failure
        (self._crash_result,) = self.read_reply(reply)
        self._crash_histories[self._remaining.start] = range(0)  # the result has its own history
        return self._remaining.start

    def skip_crashed_case(self, failure: Failed) -> CaseResult:
        self._crash_histories.clear()
        self._remaining = self._remaining[1:]
        return self._crash_result
