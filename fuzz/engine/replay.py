"""Replaying the cases that a baseline or a report stores for one rule."""

from collections.abc import Sequence
from typing import Any

from opconform.fuzz.engine.batches import UnconfirmedFailure
from opconform.fuzz.engine.campaign import Campaign
from opconform.fuzz.engine.statistics import RunStatistics
from opconform.fuzz.outcomes import (
    CaseOutcome,
    Discarded,
    Failed,
    Passed,
    Signature,
    compute_signature,
)
from opconform.fuzz.triage.reproduction import INTERMITTENT, Finding, Triage
from opconform.fuzz.workers.worker import Worker
from opconform.reports.baseline import BaselineEntry


def replay_entries(
    campaign: Campaign, worker: Worker, entries: Sequence[BaselineEntry], are_accepted: bool
) -> None:
    """Replay the failing case of each of `entries`, then its passing cases.

    With `are_accepted`, the failures that the entries cover are known, and do not fail the run.
    """
    signatures = [
        Signature.create(entry.kind, entry.what, entry.features, campaign.decode_case(entry.case))
        for entry in entries
    ]
    signed_entries = list(zip(signatures, entries, strict=True))
    if are_accepted:
        campaign.findings.accepted = {
            signature: entry.reason for signature, entry in signed_entries
        }
    for signature, entry in signed_entries:
        _replay_failure(campaign, worker, signature, entry)
    # A passing case that is not replayed would drop out of the baseline being recorded.
    settings = campaign.settings
    shard_number, shard_count = (1, 1) if settings.is_recording else settings.shard
    for signature, entry in signed_entries:
        for data in entry.passing[shard_number - 1 :: shard_count]:
            if not campaign.stop_reason:
                _replay_passing_case(campaign, worker, signature, campaign.decode_case(data))
    campaign.findings.replayed_count = campaign.findings.statistics.case_count


def _replay_failure(
    campaign: Campaign, worker: Worker, signature: Signature, entry: BaselineEntry
) -> None:
    rule, findings = campaign.rule, campaign.findings
    earlier = [campaign.decode_case(data) for data in entry.earlier]
    case = campaign.decode_case(entry.case)

    def matches_entry(outcome: CaseOutcome) -> bool:
        if not isinstance(outcome, Failed):
            return False
        return signature.covers(compute_signature(rule, case, outcome))

    outcome = None if earlier else worker.run_cases(rule.id, [case])
    if outcome is None or not matches_entry(outcome):
        outcome = Triage(rule, worker, ()).run_in_new_worker([*earlier, case])
        worker.terminate_process()
    if isinstance(outcome, Discarded):
        statistics = RunStatistics()
        statistics.discarded[outcome.reason] += 1
        findings.add_statistics(statistics)
        return
    is_reproduced = matches_entry(outcome)
    # One pass does not show that an intermittent failure is fixed.
    if not (is_reproduced or entry.intermittent):
        findings.fixed_cases[signature] = entry.case
    if isinstance(outcome, Failed):
        finding = Finding(case, outcome, earlier)
        if is_reproduced and outcome.kind != "wrong":
            finding.features = signature.features
        if is_reproduced and entry.intermittent:
            finding.is_intermittent, finding.note = True, INTERMITTENT
        campaign.report_finding(worker, finding)
    # Every shard needs the signatures, and only the first counts the case.
    if campaign.settings.shard[0] == 1:
        findings.add_statistics(RunStatistics(case_count=1))


def _replay_passing_case(
    campaign: Campaign, worker: Worker, signature: Signature, case: Any
) -> None:
    """Run `case`, which passed when the entry with `signature` was recorded."""
    outcome = worker.run_cases(campaign.rule.id, [case])
    statistics = RunStatistics()
    if not statistics.add_outcome(campaign.rule, case, outcome, ()):
        statistics.case_count += 1
    campaign.findings.add_statistics(statistics)
    if isinstance(outcome, Passed):
        campaign.findings.add_regression_cases(signature, [case])
    elif isinstance(outcome, Failed) and not campaign.settings.is_recording:
        unconfirmed = UnconfirmedFailure(case, outcome)
        with campaign.keep_failure(worker, case, outcome, signature):
            campaign.triage_failure(worker, unconfirmed, regression_of=signature)
