"""The order of work: a fixed number of cases for each task, or a share of a time limit."""

import math
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from time import time
from typing import NamedTuple

from opconform.fuzz.engine.tasks import SearchTask
from opconform.fuzz.settings import Settings
from opconform.fuzz.workers.fork_server import ForkServer
from opconform.fuzz.workers.time_budget import TimeBudget

RECORDING_FACTOR = 5
# In a default run each rule is one work item, so that its result does not depend on scheduling.
# Each item has a new worker, so this size also bounds the growth of a leak.
_MAX_ITEM_SIZE = 10_000
_FIRST_TIMED_ITEM_SIZE = 50
_SLICES_PER_JOB = 4
_MIN_WEIGHT = 0.02
# For preemptible jobs. In a shorter slice, starting the process would leave time for no rule.
_MIN_SLICE_SECONDS = 1.5
# The rest of a job's share is left for its overrun.
_SLICE_FRACTION = 0.75
# How long a call or a triage in progress may overrun its slice.
_OVERRUN_FACTOR = 2
_MIN_OVERRUN_SECONDS = 3.0
_MAX_OVERRUN_FRACTION = 0.3
"""Of the time that is left for the other jobs."""
# The fraction of the time limit, and the most seconds, that follow the last soft deadline.
_RESERVED_FRACTION = 0.08
_MAX_RESERVED_SECONDS = 15.0
_HARD_DEADLINE_RESERVE = 0.4
"""The part of the reserve that follows the last hard deadline, and is left for reproducers."""


@dataclass(eq=False)
class Job:
    """A task, with the fork server of its target and its progress."""

    task: SearchTask
    fork_server: ForkServer
    is_preemptible: bool = False
    """A time limit may kill its worker, or leave it unstarted. It runs one item at a time."""
    is_finished: bool = False
    """It has run all that it must. Under a time limit that is its first work item."""
    is_exhausted: bool = False
    """It will run nothing more."""
    running_count: int = 0
    is_prepared: bool = False
    preparation_lock: threading.Lock = field(default_factory=threading.Lock)


class WorkItem(NamedTuple):
    job: Job
    indices: range
    deadline: float
    time_budget: TimeBudget


class Schedule:
    """All cases of every job, in round-robin order. It is not thread-safe."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._remaining = {job: _get_indices(job.task) for job in jobs}
        self.work_items = self._generate_items()
        """None, or the end of the iterator, means that the calling thread has no more work."""

    def complete_item(self, item: WorkItem, seconds: float) -> None:
        """Record that `item` has finished, after running for `seconds`."""
        job = item.job
        job.running_count -= 1
        if not (job.running_count or job in self._remaining):
            job.is_finished = job.is_exhausted = True

    def _generate_items(self) -> Iterator[WorkItem | None]:
        while self._remaining:
            for job in list(self._remaining):
                yield WorkItem(job, self._take_indices(job, _MAX_ITEM_SIZE), math.inf, TimeBudget())

    def _take_indices(self, job: Job, count: int) -> range:
        indices = self._remaining[job]
        job.running_count += 1
        if job.task.has_fixed_cases or job.task.is_finished:
            count = len(indices)
        self._remaining[job] = indices[count:]
        if not self._remaining[job]:
            del self._remaining[job]
        return indices[:count]


@dataclass
class _TimeShare:
    weight: float = 1.0
    virtual_seconds: float = 0.0
    """The seconds that the job has run, each divided by its weight at the time."""
    failure_count: int = 0


class TimedSchedule(Schedule):
    """A short work item for every job, and then time in proportion to each job's novelty."""

    def __init__(self, jobs: Sequence[Job], settings: Settings, start_time: float) -> None:
        """The time limit counts from `start_time` for preemptible jobs, and from now for others."""
        assert settings.time_limit
        super().__init__(jobs)
        self._settings = settings
        self._deadline = time() + settings.time_limit
        self._end_time = start_time + settings.time_limit
        reserve = min(_RESERVED_FRACTION * settings.time_limit, _MAX_RESERVED_SECONDS)
        self._last_soft_deadline = self._end_time - reserve
        self._last_hard_deadline = self._end_time - _HARD_DEADLINE_RESERVE * reserve
        worker_seconds = settings.time_limit * settings.worker_count
        self._slice_seconds = worker_seconds / (_SLICES_PER_JOB * len(jobs) or 1)
        self._shares = {job: _TimeShare() for job in jobs}

    def complete_item(self, item: WorkItem, seconds: float) -> None:
        job, share = item.job, self._shares[item.job]
        if item.deadline == math.inf or job.is_preemptible:
            job.is_finished = True
        if job.is_preemptible and job.task.is_finished:
            self._remaining.pop(job, None)
        elif item.time_budget.has_stopped_work:
            # The item was not completed, so it does not count towards `--cases`.
            self._remaining[job] = _get_indices(job.task)[item.indices.start :]
        super().complete_item(item, seconds)
        failure_count = sum(findings.new_failure_count for findings in job.task.all_findings)
        novelty = max(job.task.findings.estimate_novelty(), _MIN_WEIGHT)
        share.weight = 1.0 if failure_count > share.failure_count else novelty
        share.failure_count = failure_count
        share.virtual_seconds += seconds / share.weight

    def _generate_items(self) -> Iterator[WorkItem | None]:
        preemptible_jobs = deque(job for job in self._remaining if job.is_preemptible)
        # If the time does not suffice for all of them, another seed reaches others.
        preemptible_jobs.rotate(-(self._settings.seed % (len(preemptible_jobs) or 1)))
        for job in [job for job in self._remaining if not job.is_preemptible]:
            indices = self._take_indices(job, _FIRST_TIMED_ITEM_SIZE)
            yield WorkItem(job, indices, math.inf, TimeBudget())
        while preemptible_jobs and self._can_start_slice():
            job = preemptible_jobs.popleft()
            yield self._create_slice(job, _FIRST_TIMED_ITEM_SIZE, len(preemptible_jobs))
        while True:
            yield self._create_next_item()

    def _can_start_slice(self) -> bool:
        return time() < self._last_soft_deadline

    def _create_next_item(self) -> WorkItem | None:
        can_start_slice = self._can_start_slice()
        candidates = [
            job
            for job in self._remaining
            if not job.is_preemptible or (can_start_slice and not job.running_count)
        ]
        if not candidates or time() >= self._deadline:
            return None
        job = min(candidates, key=self._get_priority)
        if job.is_preemptible:
            return self._create_slice(job, job.task.default_case_count, len(candidates) - 1)
        statistics = job.task.findings.statistics
        case_count = statistics.case_count + statistics.discarded.total()
        rate = case_count / statistics.seconds if statistics.seconds else 0
        size = math.ceil(rate * self._slice_seconds) or _FIRST_TIMED_ITEM_SIZE
        indices = self._take_indices(job, min(size, _MAX_ITEM_SIZE))
        return WorkItem(job, indices, self._deadline, TimeBudget(final_deadline=self._deadline))

    def _create_slice(self, job: Job, size: int, waiting_count: int) -> WorkItem:
        """Give `job` an equal share of the time left with `waiting_count` other jobs."""
        now, worker_count = time(), self._settings.worker_count
        seconds_left = self._last_soft_deadline - now
        has_queue = waiting_count >= worker_count
        share_seconds = seconds_left * worker_count / (waiting_count + 1)
        if has_queue:
            share_seconds *= _SLICE_FRACTION
        seconds = min(max(share_seconds, _MIN_SLICE_SECONDS), seconds_left)
        overrun_seconds = self._last_hard_deadline - (now + seconds)
        if has_queue:  # a hang must leave time for the others
            allowance = max(_OVERRUN_FACTOR * seconds, _MIN_OVERRUN_SECONDS)
            overrun_seconds = min(allowance, _MAX_OVERRUN_FRACTION * (seconds_left - seconds))
        budget = TimeBudget(now + seconds, now + seconds + overrun_seconds, self._end_time)
        return WorkItem(job, self._take_indices(job, size), budget.hard_deadline, budget)

    def _get_priority(self, job: Job) -> tuple[bool, float]:
        """Return a sort key, which is lowest for the job that is to run next."""
        share = self._shares[job]
        running_seconds = job.running_count * self._slice_seconds / share.weight
        # A job in its first item may be compiling something, for which a second worker would wait.
        return not job.is_finished, share.virtual_seconds + running_seconds


def _get_indices(task: SearchTask) -> range:
    """Return the indices of the cases of `task` in this shard."""
    shard_number, shard_count = task.settings.shard
    return range(shard_number - 1, _get_case_count(task), shard_count)


def _get_case_count(task: SearchTask) -> int:
    """Return the number of cases to schedule. A task with fixed cases ends by itself."""
    settings = task.settings
    if settings.case_count == 0:
        return 0
    if task.has_fixed_cases or (settings.case_count is None and settings.time_limit is not None):
        return sys.maxsize
    case_count = settings.case_count or task.default_case_count
    return case_count * RECORDING_FACTOR if settings.is_recording else case_count
