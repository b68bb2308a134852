"""The parts of an operator's baseline entries that take further calls to establish."""

import msgspec
from msgspec.structs import replace

from opconform.conformance.ops.buffers import POISON_BYTES
from opconform.conformance.ops.campaign import OperatorCampaign
from opconform.conformance.ops.deferrals import MEMORY_RULE
from opconform.conformance.ops.rules.memory import MemoryCase
from opconform.fuzz.engine.findings import Findings
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.operators.triggers import HAS_CONDITIONS
from opconform.fuzz.outcomes import Failed
from opconform.fuzz.triage.reproduction import Finding
from opconform.fuzz.workers.crash_site import SITE_PREFIX
from opconform.fuzz.workers.worker import Worker
from opconform.reports.baseline import BaselineEntry


def update_trigger(
    worker: Worker, campaign: OperatorCampaign, entry: BaselineEntry
) -> BaselineEntry:
    """Return `entry` with current features, if it is a crash or a hang.

    One that lists no conditions would match all others. A site changes when its code is edited.
    """
    conditions = [name for name in entry.features if not name.startswith(SITE_PREFIX)]
    has_site = conditions != entry.features
    if entry.kind == "wrong" or (HAS_CONDITIONS in conditions and not has_site):
        return entry
    if has_site and HAS_CONDITIONS not in conditions:  # an assertion, which has no trigger
        return entry
    earlier = [campaign.decode_case(data) for data in entry.earlier]
    case = campaign.decode_case(entry.case)
    failure = Failed(entry.kind, entry.what, "", "")
    if entry.kind == "crash":
        worker.terminate_process()
        outcome = worker.run_cases(campaign.rule.id, [*earlier, case])
        if isinstance(outcome, Failed) and failure.matches(outcome):
            failure = outcome
        elif has_site:
            return entry
    if HAS_CONDITIONS not in conditions:
        trigger = campaign.find_trigger(worker, Finding(case, failure, earlier), case)
        return replace(entry, features=sorted(trigger))
    return replace(entry, features=sorted(filter(None, (*conditions, failure.site))))


def remove_unsafe_regression_cases(worker: Worker, findings: Findings) -> None:
    """Remove the passing cases of a crash that access memory out of bounds, so pass by chance."""
    corpus = findings.statistics.regression_corpus
    assert corpus
    checked: set[bytes] = set()
    for signature in findings.known_signatures:
        if signature.kind != "crash":
            continue
        while unchecked := corpus.select_cases(signature.case_features).keys() - checked:
            checked |= unchecked
            for encoded_case in sorted(unchecked):
                call = msgspec.json.decode(encoded_case, type=OperatorCase).call
                outcomes = (
                    worker.run_cases(MEMORY_RULE, [MemoryCase(call, poison)])
                    for poison in POISON_BYTES
                )
                if any(isinstance(outcome, Failed) for outcome in outcomes):
                    corpus.remove_case(encoded_case)
