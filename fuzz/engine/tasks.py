"""The units that the schedule distributes over workers."""

from collections.abc import Sequence
from typing import Any, Protocol

from opconform.fuzz.cases import FixedCases
from opconform.fuzz.engine.campaign import Campaign, CampaignLimits
from opconform.fuzz.engine.findings import Findings
from opconform.fuzz.engine.indexed_provider import HypothesisProvider, IndexedProvider, ProcessQuota
from opconform.fuzz.engine.replay import replay_entries
from opconform.fuzz.rule import Rule
from opconform.fuzz.settings import Settings
from opconform.fuzz.workers.requests import FindUnsupportedReason, ListCases, ListMissingMethods
from opconform.fuzz.workers.worker import Worker
from opconform.reports.baseline import BaselineEntry
from opconform.reports.model import MISSING_METHOD_PREFIX, Result

_LIMITS = CampaignLimits(max_new_failures=30, max_triage_seconds=15)
_RECORDING_LIMITS = CampaignLimits(max_new_failures=600, max_triage_seconds=300)


class SearchTask(Protocol):
    """The campaign of one rule on a target, or the campaigns of all rules on one operator."""

    name: str
    settings: Settings
    findings: Findings
    """Those of its first campaign."""

    @property
    def default_case_count(self) -> int: ...

    @property
    def is_finished(self) -> bool: ...

    @property
    def has_fixed_cases(self) -> bool: ...

    @property
    def all_findings(self) -> Sequence[Findings]: ...

    def prepare(self, worker: Worker) -> None:
        """Find out which rules can run, and replay their stored cases. It is called once."""

    def run(self, worker: Worker, indices: range, deadline: float) -> None:
        """Run the cases at `indices`, or as many as there is time for before `deadline`."""

    def build_results(self, target_name: str) -> list[Result]: ...


class RuleTask:
    """One rule on one target. Several workers may run different indices at once."""

    def __init__(
        self,
        rule: Rule[Any],
        settings: Settings,
        entries: Sequence[BaselineEntry],
        are_entries_accepted: bool = True,
    ) -> None:
        """`entries` are stored failures, which are replayed first."""
        limits = _RECORDING_LIMITS if settings.is_recording else _LIMITS
        self._campaign = Campaign(rule, settings, limits)
        self.name, self.settings, self.findings = rule.id, settings, self._campaign.findings
        self._entries, self._are_entries_accepted = entries, are_entries_accepted
        self._quota = ProcessQuota()

    @property
    def default_case_count(self) -> int:
        return self._campaign.rule.default_case_count

    @property
    def is_finished(self) -> bool:
        return self._campaign.stop_reason is not None

    @property
    def has_fixed_cases(self) -> bool:
        return isinstance(self._campaign.rule.cases, FixedCases)

    @property
    def all_findings(self) -> Sequence[Findings]:
        return [self.findings]

    def prepare(self, worker: Worker) -> None:
        rule = self._campaign.rule
        reason = worker.send_query(FindUnsupportedReason(rule.id))
        if not reason and isinstance(rule.cases, FixedCases):
            reason = rule.cases.get_missing_reason()
        if reason:
            self.findings.unsupported_reason = reason
            is_third_party = getattr(worker.fork_server.factory, "is_third_party", False)
            if is_third_party and reason.startswith(MISSING_METHOD_PREFIX):
                method_sets = worker.send_query(ListMissingMethods(rule.id))
                self.findings.missing_methods, self.findings.completing_methods = method_sets
            return
        if isinstance(rule.cases, FixedCases) and rule.cases.load_target_cases:
            self._campaign.rule = rule.with_cases(worker.send_query(ListCases(rule.id)))
        replay_entries(self._campaign, worker, self._entries, self._are_entries_accepted)

    def run(self, worker: Worker, indices: range, deadline: float) -> None:
        cases = self._campaign.rule.cases
        provider_type = IndexedProvider
        if isinstance(cases, FixedCases):
            if indices:
                indices = range(indices.start, len(cases.cases), indices.step)
        elif self.settings.engine == "hypothesis":
            provider_type = HypothesisProvider
        if self._entries:
            worker.terminate_process()  # the replayed cases must not be in any case's history
        provider = provider_type(self._campaign, worker, indices, deadline, self._quota)
        self._campaign.run(worker, provider)

    def build_results(self, target_name: str) -> list[Result]:
        return [self.findings.build_result(target_name)]
