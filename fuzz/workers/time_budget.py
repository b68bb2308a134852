"""The deadlines of one work item in a run with a time limit."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from time import time

from msgspec import Struct


class DeadlineError(Exception):
    """A request was not sent, or its process was killed, because of the hard deadline."""

    def __init__(self, stalled_seconds: float = 0.0) -> None:
        super().__init__("the time limit was reached")
        self.stalled_seconds = stalled_seconds
        """The duration of the interrupted call if it had exceeded the timeout, or else 0."""


class TimeBudget(Struct):
    """Wall-clock times, which processes share. The default budget is unlimited."""

    soft_deadline: float = inf
    """After it, a batch ends with its current case, and a campaign starts no other batch."""
    hard_deadline: float = inf
    """After it, every request raises `DeadlineError`."""
    final_deadline: float = inf
    """The end of the run. Reproducers are written until then."""
    stop_count: int = 0
    """The number of times that a deadline has left work undone."""

    @property
    def is_limited(self) -> bool:
        return self.hard_deadline < inf

    @property
    def has_stopped_work(self) -> bool:
        return self.stop_count > 0 or time() >= self.hard_deadline

    def limit_seconds(self, seconds: float) -> float:
        """Reduce `seconds`, if necessary, to half of the time that requests have left."""
        return min(seconds, max(min(self.hard_deadline, self.final_deadline) - time(), 0) / 2)

    @contextmanager
    def narrow_soft_deadline(self, fraction: float) -> Iterator[None]:
        """Allow the block `fraction` of the time that is left until the soft deadline."""
        previous, now = self.soft_deadline, time()
        self.soft_deadline = min(previous, now + fraction * (previous - now))
        try:
            yield
        finally:
            self.soft_deadline = previous

    @contextmanager
    def extend_hard_deadline(self, deadline: float) -> Iterator[None]:
        """Allow the requests of the block to run at least until `deadline`."""
        previous = self.hard_deadline
        self.hard_deadline = max(previous, deadline)
        try:
            yield
        finally:
            self.hard_deadline = previous
