"""A case provider whose batches are lists of cases, with one reply for each."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from time import perf_counter
from typing import Any

from msgspec import Struct

from opconform.fuzz.engine.campaign import Campaign, CaseResult
from opconform.fuzz.engine.statistics import RunStatistics
from opconform.fuzz.outcomes import CaseOutcome, Failed
from opconform.fuzz.workers.heartbeat import IDLE
from opconform.fuzz.workers.requests import WorkerContext, WorkerRequest
from opconform.fuzz.workers.worker import IdleCrashError, WorkerCrash

_BATCH_SIZE = 64


class EvaluateCases(Struct):
    """A request for the outcome of each case. The reply may cover only a prefix of them."""

    rule_id: str
    cases: list[Any]

    def run(self, context: WorkerContext) -> list[CaseOutcome]:
        run_case = context.make_case_runner(context.rules[self.rule_id])
        outcomes = []
        for index, case in enumerate(self.cases):
            outcomes.append(run_case(case, index))
            if context.is_reply_due(isinstance(outcomes[-1], Failed)):
                break
        return outcomes


class ListProvider:
    """The cases that are given to `set_cases`."""

    def __init__(self, campaign: Campaign, is_avoided: Callable[[Any], bool]) -> None:
        """`is_avoided` says whether a case is to be dropped because a similar one has crashed."""
        self.recorded: list[CaseResult] = []
        """The results of the current cases that the campaign has counted."""
        self._rule_id, self._findings = campaign.rule.id, campaign.findings
        self._is_avoided = is_avoided
        self._cases: list[Any] = []
        self._queue: deque[int] = deque()
        self._batch_indices: list[int] = []
        self._crash_indices: set[int] = set()
        self._last_crash: CaseResult | None = None
        self._batch_start_time = 0.0

    def set_cases(self, cases: Sequence[Any]) -> None:
        """Replace all cases by `cases`, whose indices start from 0."""
        self._crash_indices.clear()
        self._cases, self.recorded = list(cases), []
        self._queue = deque(range(len(cases)))

    def get_next_index(self) -> int | None:
        return self._queue[0] if self._queue else None

    def get_next_batch(self, stop_index: int) -> WorkerRequest[Any]:
        candidates = islice(self._queue, _BATCH_SIZE)
        self._batch_indices = [index for index in candidates if index < stop_index]
        self._batch_start_time = perf_counter()
        return self._create_request([self._cases[index] for index in self._batch_indices])

    def _create_request(self, cases: list[Any]) -> WorkerRequest[Any]:
        return EvaluateCases(self._rule_id, cases)

    def read_reply(self, reply: Iterable[Any]) -> Iterator[CaseResult]:
        self._add_batch_time()
        for case_reply in reply:
            if result := self._convert_reply(self._queue.popleft(), case_reply):
                yield result

    def _convert_reply(self, index: int, reply: Any) -> CaseResult | None:
        """Return the result of the case at `index`, or None if it is not to be counted."""
        return CaseResult(self._cases[index], reply, get_history=lambda: self._cases[:index])

    def locate_crash(self, crash: WorkerCrash) -> int:
        self._add_batch_time()
        if crash.case_index != IDLE:
            index = self._batch_indices[crash.case_index]
        elif crash.failure.kind == "crash":
            # A case has corrupted the heap. Triage finds out which, from the last and its history.
            index = self._batch_indices[-1]
        else:
            raise IdleCrashError(crash.failure)
        self._crash_indices.add(index)
        return index

    def skip_to_index(self, index: int) -> None:
        while self._queue[0] < index:
            self._queue.popleft()

    def skip_crashed_case(self, failure: Failed) -> CaseResult:
        index = self._queue.popleft()
        self._crash_indices.remove(index)
        self._last_crash = self._convert_crash(index, failure)
        return self._last_crash

    def _convert_crash(self, index: int, failure: Failed) -> CaseResult:
        return CaseResult(self._cases[index], failure, get_history=lambda: self._cases[:index])

    def record_result(self, result: CaseResult) -> None:
        self.recorded.append(result)
        if result is self._last_crash:
            self._drop_avoided_cases()

    def _drop_avoided_cases(self) -> None:
        self._queue = deque(
            index
            for index in self._queue
            if index in self._crash_indices or not self._is_avoided(self._cases[index])
        )

    def _add_batch_time(self) -> None:
        seconds = perf_counter() - self._batch_start_time
        self._findings.add_statistics(RunStatistics(seconds=seconds))
