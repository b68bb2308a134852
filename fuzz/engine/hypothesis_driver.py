"""Hypothesis as a `Source`, and as an alternative way to generate and shrink a batch."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from time import perf_counter, time
from typing import Any

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity
from hypothesis import strategies as st

from opconform.fuzz.cases import CaseT, GeneratedCases
from opconform.fuzz.engine.batches import Batch, BatchResult, CaseRunner, UnconfirmedFailure
from opconform.fuzz.engine.statistics import RunStatistics
from opconform.fuzz.outcomes import Failed, compute_signature, find_covering_signature
from opconform.fuzz.rule import Rule
from opconform.fuzz.source import Source

_SHRINK_SECONDS = 10
_BOOLEAN_RESOLUTION = 20
_SETTINGS = hypothesis.settings(
    database=None,
    deadline=None,
    derandomize=False,
    phases=(Phase.generate, Phase.shrink),
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
    verbosity=Verbosity.quiet,
)
_get_integer_strategy = lru_cache(maxsize=1024)(st.integers)


@lru_cache(maxsize=256)
def _get_boolean_strategy(probability: float) -> st.SearchStrategy[bool]:
    # `integers` favours the ends of its range. `sampled_from` is uniform, but takes no weights.
    true_count = min(max(round(_BOOLEAN_RESOLUTION * probability), 1), _BOOLEAN_RESOLUTION - 1)
    return st.sampled_from([False] * (_BOOLEAN_RESOLUTION - true_count) + [True] * true_count)


class _HypothesisSource(Source):
    def __init__(self, draw: st.DrawFn) -> None:
        self._draw = draw

    def integer(self, low: int, high: int) -> int:
        return low + self._draw(_get_integer_strategy(0, high - low))

    def chance(self, probability: float) -> bool:
        return self._draw(_get_boolean_strategy(probability))


def make_strategy(generate_case: Callable[[Source], CaseT]) -> st.SearchStrategy[CaseT]:
    """Return a Hypothesis strategy for the cases of `generate_case`."""

    @st.composite
    def draw_case(draw: st.DrawFn) -> CaseT:
        return generate_case(_HypothesisSource(draw))

    return draw_case()


def sample_cases(generate_case: Callable[[Source], CaseT], seed: str, count: int) -> list[CaseT]:
    """Have Hypothesis generate up to `count` cases, without checking them."""
    cases: list[CaseT] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(_SETTINGS, max_examples=count)
    @hypothesis.given(make_strategy(generate_case))
    def collect_case(case: CaseT) -> None:
        cases.append(case)

    collect_case()
    return cases


class _NewFailureError(Exception):
    """Tells Hypothesis to shrink the current case."""


class _StopSearch(BaseException):
    """Ends the search. It is not an `Exception`, so that Hypothesis does not catch it."""


def run_hypothesis_batch(
    rule: Rule[Any], batch: Batch, run_case: CaseRunner, min_count: int = 0
) -> BatchResult:
    """Run `batch` as `run_batch` does, but let Hypothesis generate cases and shrink a failure.

    The deadline does not apply to the first `min_count` cases.
    """
    assert isinstance(rule.cases, GeneratedCases)
    result = BatchResult(RunStatistics.create(batch.settings), 0)
    history: list[Any] = []
    internal_errors: list[Exception] = []
    run_case = batch.wrap_runner(rule, run_case)
    start_time = perf_counter()

    def check_case(case: Any) -> None:
        outcome = run_case(case, len(history))
        history.append(case)
        if result.unconfirmed is None:
            result.completed_count += 1
            result.statistics.seconds = perf_counter() - start_time
            if result.statistics.add_outcome(rule, case, outcome, batch.known_signatures):
                if result.completed_count >= min_count and time() > batch.deadline:
                    raise _StopSearch
                return
        elif perf_counter() > start_time + result.statistics.seconds + _SHRINK_SECONDS:
            raise _StopSearch
        elif not result.unconfirmed.failure.matches(outcome):
            return
        assert isinstance(outcome, Failed)
        signature = compute_signature(rule, case, outcome)
        if not find_covering_signature(batch.known_signatures, signature):
            result.unconfirmed = UnconfirmedFailure(case, outcome, history=history[:-1])
            raise _NewFailureError

    @hypothesis.seed(f"{batch.settings.seed} {rule.id} {batch.indices.start}")
    @hypothesis.settings(_SETTINGS, max_examples=len(batch.indices))
    @hypothesis.given(make_strategy(rule.cases.generate_case))
    def search_cases(case: Any) -> None:
        try:
            check_case(case)
        except _NewFailureError:
            raise
        except Exception as error:
            internal_errors.append(error)  # not a failure of the target, so not to be shrunk
            raise _StopSearch from None

    # Hypothesis reports a target that depends on earlier cases as flaky. Triage handles that.
    with suppress(_NewFailureError, _StopSearch, hypothesis.errors.Flaky):
        search_cases()
    if internal_errors:
        raise internal_errors[0]
    if result.unconfirmed is None:
        result.completed_count = len(batch.indices)
    return result
