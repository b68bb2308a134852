"""A range of a rule's cases, which a worker generates and runs until one is a new failure."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from time import perf_counter, time
from typing import Any

from msgspec import Struct

from opconform.fuzz.cases import IndexedCases
from opconform.fuzz.engine.statistics import RunStatistics
from opconform.fuzz.outcomes import CaseOutcome, Discarded, Failed, Signature
from opconform.fuzz.rule import Rule
from opconform.fuzz.settings import Settings

CaseRunner = Callable[[Any, int], CaseOutcome]
"""Runs a case on the target, given the case and its index."""
ChunkRunner = Callable[[Rule[Any], range, list[Any]], dict[int, CaseOutcome]]
"""Runs several cases together, given their indices. Returns the outcomes of those that it ran."""

AVOIDED = "similar to a case that crashed or hung"
_PROGRESS_INTERVAL_SECONDS = 0.25
_MAX_CHUNK_SIZE = 100


class Batch(Struct, frozen=True):
    indices: range
    settings: Settings
    known_signatures: tuple[Signature, ...]
    avoided_features: tuple[frozenset[str], ...]
    """A case with all the features of one of these sets would hang or crash, and is discarded."""
    deadline: float
    """By the wall clock, which processes share."""

    def wrap_runner(self, rule: Rule[Any], run_case: CaseRunner) -> CaseRunner:
        """Return a runner that calls `run_case` for each case of `rule` that is not avoided."""
        if not self.avoided_features:
            return run_case

        def run_unless_avoided(case: Any, index: int) -> CaseOutcome:
            features = frozenset(rule.cases.kind.list_features(case))
            if any(map(features.issuperset, self.avoided_features)):
                return Discarded(AVOIDED)
            return run_case(case, index)

        return run_unless_avoided


class UnconfirmedFailure(Struct):
    """A failure that no known signature covers, and that has not been reproduced yet."""

    case: Any
    failure: Failed
    choices: list[int] | None = None
    """The choice sequence that generates `case`, if it is to be shrunk through that."""
    history: list[Any] = []
    """The earlier cases of its process, if the supervisor cannot compute them from indices."""


class BatchResult(Struct):
    statistics: RunStatistics
    """Of the completed cases, but for `unconfirmed`."""
    completed_count: int
    unconfirmed: UnconfirmedFailure | None = None
    """The last completed case, if it is a new failure."""


def run_batch(
    rule: Rule[Any], batch: Batch, run_case: CaseRunner, evaluate_cases: ChunkRunner | None = None
) -> BatchResult:
    """Run a prefix of `batch`: up to the first new failure, or until progress is due."""
    cases = IndexedCases(rule.cases, batch.settings.seed, rule.id)
    result = BatchResult(RunStatistics.create(batch.settings), 0)
    run_case = batch.wrap_runner(rule, run_case)
    start_time = perf_counter()
    end_time = start_time + min(_PROGRESS_INTERVAL_SECONDS, batch.deadline - time())
    statistics, known_signatures = result.statistics, batch.known_signatures
    if batch.avoided_features or rule.runs_in_child_process:
        evaluate_cases = None

    def run_chunk(indices: range) -> Iterator[tuple[int, Any, CaseOutcome]]:
        chunk = cases.get_cases(indices)
        outcomes: Iterable[CaseOutcome] = map(run_case, chunk, indices)
        if evaluate_cases and (evaluated := evaluate_cases(rule, indices, chunk)):
            outcomes = (
                evaluated.get(index) or run_case(case, index)
                for index, case in zip(indices, chunk, strict=True)
            )
        return zip(indices, chunk, outcomes, strict=True)

    for index, case, outcome in chain.from_iterable(map(run_chunk, _split_range(batch.indices))):
        result.completed_count += 1
        if not statistics.add_outcome(rule, case, outcome, known_signatures):
            assert isinstance(outcome, Failed)
            result.unconfirmed = UnconfirmedFailure(case, outcome, cases.get_choices(index))
            break
        if perf_counter() > end_time:
            break
    result.statistics.seconds = perf_counter() - start_time
    return result


def _split_range(indices: range) -> Iterator[range]:
    """Split `indices` into chunks, whose cases are generated together and then run.

    That keeps the generator's code, and then the target's, in the processor's caches. A chunk is a
    fraction of the cases so far, so that an early failure wastes few.
    """
    start = 0
    while chunk := indices[start : start + min(1 + start // 8, _MAX_CHUNK_SIZE)]:
        yield chunk
        start += len(chunk)
