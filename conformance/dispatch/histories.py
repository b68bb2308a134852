"""Records the histories of overlapping steps, and finds one that no sequential order explains.

A reproducer gets a copy of the definitions that it uses, so nothing here may refer to opconform
except through the names of `interleaving`.
"""

import gc
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from opconform.conformance.dispatch.interleaving import (
    Operation,
    control_collector,
    run_in_parallel,
    run_interrupted,
    run_preempted,
)

StepFactory = Callable[[], Sequence[Callable[[], str]]]
"""Returns new steps, each of which returns its outcome. The last step cleans up."""
Threads = Sequence[Sequence[int]]
Explanation = tuple[Sequence[int], Sequence[Sequence[str]]]
"""An order of the overlapping steps, and the outcomes that every step may have in that order."""

MAX_PAUSE_COUNT = 150
YIELD_PROBABILITIES = (0.3, 0.0, 0.1, 0.0, 0.03, 0.0) * 2
"""One for each parallel run. Runs without yields leave native code the best chance to overlap."""


class History:
    """One run of new steps. `run_threads` takes an operation for each of `threads`."""

    def __init__(
        self, create_steps: StepFactory, threads: Threads, run_threads: Callable[..., Any]
    ) -> None:
        self.steps = create_steps()
        self.outcomes = [""] * len(self.steps)
        self.intervals = [(0, 0)] * len(self.steps)
        self.errors: list[Exception] = []
        self.clock = itertools.count()
        self.run_steps(range(threads[0][0]))
        result = run_threads(*[partial(self.run_steps, thread) for thread in threads])
        self.line_count: int = result[0] if result else 0
        self.location: str = result[1] if result else ""
        gc.collect()  # an overlapping step may have kept a dropped object alive
        self.run_steps(range(threads[-1][-1] + 1, len(self.steps)))
        self.steps = ()
        self.is_sequential = False

    def run_steps(self, indices: Sequence[int]) -> None:
        for index in indices:
            start = next(self.clock)
            try:
                self.outcomes[index] = self.steps[index]()
            except Exception as error:
                self.outcomes[index] = f"raised {error!r:.120}"
                self.errors.append(error)
            self.intervals[index] = start, next(self.clock)

    def allows_order(self, order: Sequence[int]) -> bool:
        """Return whether no step in `order` comes after one that started when it had ended."""
        return all(
            self.intervals[earlier][0] < self.intervals[later][1]
            for earlier, later in itertools.combinations(order, 2)
        )

    def list_mismatches(self, allowed: Sequence[Sequence[str]]) -> list[int]:
        return [
            index for index, outcome in enumerate(self.outcomes) if outcome not in allowed[index]
        ]

    def is_linearizable(self, explanations: Sequence[Explanation]) -> bool:
        return any(
            not self.list_mismatches(allowed) and self.allows_order(order)
            for order, allowed in explanations
        )


def run_in_sequence(*operations: Operation) -> None:
    for operation in operations:
        operation()


def generate_histories(
    create_steps: StepFactory, threads: Threads, schedule: str
) -> Iterator[History]:
    """Yield a history without overlap, and then one for each interleaving of `schedule`.

    An exception in the first history is raised, since concurrency has not caused it.
    """
    history = History(create_steps, threads, run_in_sequence)
    if history.errors:
        raise history.errors[0]
    history.is_sequential = True
    yield history
    if schedule == "parallel":
        for probability in YIELD_PROBABILITIES:
            yield History(create_steps, threads, partial(run_in_parallel, probability))
        return
    # The first run has filled the caches, so this one counts the lines that later ones execute.
    history = History(create_steps, threads, partial(run_interrupted, -1))
    yield history
    run_pair = run_preempted if schedule == "preempt" else run_interrupted
    stride = history.line_count // MAX_PAUSE_COUNT + 1
    for line_index in range(len(history.outcomes) % stride, history.line_count, stride):
        yield History(create_steps, threads, partial(run_pair, line_index))


def find_violation(
    create_steps: StepFactory, threads: Threads, schedule: str, explanations: Sequence[Explanation]
) -> History | None:
    """Return the first history of `schedule` that none of `explanations` explains."""
    with control_collector():
        for history in generate_histories(create_steps, threads, schedule):
            if not history.is_linearizable(explanations):
                return history
    return None


def describe_call(kernels: Sequence[str], is_refused: bool) -> str:
    """Return the outcome of a call in which `kernels` ran."""
    if not kernels:
        return "refused" if is_refused else "no kernel runs"
    text = f"{', then '.join(map(repr, kernels))} runs"
    return f"{text}, and the call is refused" if is_refused else text
