"""Running the cases that a rule derives from the accepted calls of a round."""

from time import perf_counter

from opconform.conformance.ops.campaign import OperatorCampaign
from opconform.conformance.ops.selection import CallSelector
from opconform.conformance.ops.snapshot import CorpusSnapshot
from opconform.fuzz.engine.batches import AVOIDED
from opconform.fuzz.engine.campaign import StopReason
from opconform.fuzz.engine.list_provider import ListProvider
from opconform.fuzz.engine.statistics import RunStatistics
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.outcomes import Passed
from opconform.fuzz.workers.worker import Worker

_ENOUGH_FAILURES = "the rule had already failed often"


def run_derived_cases(
    worker: Worker, campaign: OperatorCampaign, snapshot: CorpusSnapshot, selector: CallSelector
) -> list[OperatorCase]:
    """Run the cases that `campaign` derives from `snapshot`, and return those that pass."""
    rule, start_time = campaign.rule, perf_counter()
    assert rule.derive_cases
    cases = campaign.failure_filter.select_valid_cases(worker, rule.derive_cases(snapshot))
    provider = ListProvider(campaign, campaign.is_avoided)
    provider.set_cases([case for case in cases if not campaign.is_avoided(case)])
    statistics = RunStatistics(seconds=perf_counter() - start_time)
    if rule.runs_in_child_process:
        worker.terminate_process()  # it needs a process that has run no call
    stop_reason = campaign.run(worker, provider)
    has_enough_failures = stop_reason is StopReason.ENOUGH_FAILURES
    omitted_count = len(cases) - len(provider.recorded)
    if omitted_count and stop_reason is not StopReason.TIME_LIMIT:
        statistics.discarded[_ENOUGH_FAILURES if has_enough_failures else AVOIDED] = omitted_count
    campaign.findings.add_statistics(statistics)
    selector.record_results(rule.id, provider.recorded)
    return [result.case for result in provider.recorded if isinstance(result.outcome, Passed)]
