"""Which of an operator's accepted calls each rule takes, given the outcomes of earlier rules."""

from collections.abc import Callable, Iterable, Sequence

from opconform.conformance.ops.campaign_limits import DEFAULT_LIMITS
from opconform.conformance.ops.deferrals import (
    FAKE_RULE,
    MEMORY_RULE,
    REPEAT_RULE,
    TRACE_RULE,
    VARIES,
)
from opconform.conformance.ops.rules import fake
from opconform.conformance.ops.rules.memory import UNINITIALISED_READ
from opconform.fuzz.cases import encode_json
from opconform.fuzz.engine.campaign import Campaign, CaseResult
from opconform.fuzz.engine.list_provider import ListProvider
from opconform.fuzz.engine.statistics import RunStatistics
from opconform.fuzz.operators.calls import Call
from opconform.fuzz.outcomes import CaseOutcome, Discarded, Failed, Passed
from opconform.fuzz.settings import Settings
from opconform.fuzz.workers.worker import Worker

MISUSES_MEMORY = "the call accesses memory out of bounds"
SELECTING_RULES = (MEMORY_RULE, FAKE_RULE)
"""The other rules select their calls by the outcomes under these, which therefore run first."""
EXPLAINING_RULES = (REPEAT_RULE, MEMORY_RULE)
"""Their findings may account for pending failures of the others, so they report theirs first."""
_MIN_SAFE_CALLS = 20


class _SilentCampaign(Campaign):
    """Runs cases for their outcomes alone."""

    def count_result(self, worker: Worker, statistics: RunStatistics, result: CaseResult) -> None:
        pass


class CallSelector:
    """One round's outcomes under `ops.memory` and `ops.fake`."""

    def __init__(self) -> None:
        self._outcomes: dict[tuple[str, bytes], CaseOutcome] = {}

    def record_results(self, rule_id: str, results: Iterable[CaseResult]) -> None:
        if rule_id in (MEMORY_RULE, FAKE_RULE):
            for result in results:
                self._outcomes.setdefault(_get_key(rule_id, result.case.call), result.outcome)

    def probe_fake_kernel(self, worker: Worker, settings: Settings, calls: Sequence[Call]) -> None:
        """Record the outcomes of `calls` under `ops.fake`, without reporting them."""
        campaign = _SilentCampaign(fake.RULE, settings, DEFAULT_LIMITS)
        provider = ListProvider(campaign, is_avoided=lambda _: False)
        provider.set_cases([*map(fake.FakeCase, calls)])
        campaign.run(worker, provider)
        self.record_results(FAKE_RULE, provider.recorded)

    def select_safe_calls(self, calls: list[Call], suspects: Sequence[Call]) -> list[Call]:
        """Return the `calls` that stay in bounds, as every rule would report the others again.

        If few are left, all are kept.
        """
        suspect_keys = set(map(encode_json, suspects))
        safe_calls = [
            call
            for call in self._filter_calls(calls, MEMORY_RULE, _is_in_bounds, 0)
            if encode_json(call) not in suspect_keys
        ]
        return safe_calls if len(safe_calls) >= _MIN_SAFE_CALLS else calls

    def select_checkable_calls(
        self, rule_id: str, calls: list[Call], prefers_passed: bool
    ) -> list[Call]:
        """Narrow `calls` for a rule that has few cases, so that it discards few of them.

        With `prefers_passed`, a call for which the fake kernel is wrong is a last resort.
        """
        if rule_id == TRACE_RULE:
            calls = self._filter_calls(calls, FAKE_RULE, _is_not_discarded)
            if prefers_passed:
                calls = self._filter_calls(calls, FAKE_RULE, _is_passed)
            calls = self._filter_calls(calls, MEMORY_RULE, _is_not_failed)
        if rule_id == REPEAT_RULE:
            calls = self._filter_calls(calls, MEMORY_RULE, _has_no_memory_error)
        return calls

    def _filter_calls(
        self,
        calls: list[Call],
        rule_id: str,
        predicate: Callable[[CaseOutcome | None], bool],
        min_count: int = 1,
    ) -> list[Call]:
        """Return the `calls` whose outcome under `rule_id` meets `predicate`, or all if too few."""
        selected = [
            call for call in calls if predicate(self._outcomes.get(_get_key(rule_id, call)))
        ]
        return selected if len(selected) >= min_count else calls


def _get_key(rule_id: str, call: Call) -> tuple[str, bytes]:
    # A fake kernel sees no values, so calls that differ only in those share its outcome.
    return rule_id, fake.encode_metadata(call) if rule_id == FAKE_RULE else encode_json(call)


def _is_passed(outcome: CaseOutcome | None) -> bool:
    return isinstance(outcome, Passed)


def _is_not_failed(outcome: CaseOutcome | None) -> bool:
    return not isinstance(outcome, Failed)


def _has_no_memory_error(outcome: CaseOutcome | None) -> bool:
    """A result that varies by itself is no memory error, and `ops.repeatable` must report it."""
    return not isinstance(outcome, Failed) or outcome.what == VARIES


def _is_not_discarded(outcome: CaseOutcome | None) -> bool:
    return not isinstance(outcome, Discarded)


def _is_in_bounds(outcome: CaseOutcome | None) -> bool:
    return not isinstance(outcome, Failed) or outcome.what == UNINITIALISED_READ
