"""Failures whose cause is in the specification, or is one that another rule reports."""

from collections.abc import Iterable, Mapping

from opconform.conformance.ops.deferrals import DEFERRALS, MEMORY_RULE, REPEAT_RULE, VARIES
from opconform.conformance.ops.failure_validity import is_corruption
from opconform.conformance.ops.rules.memory import OUT_OF_BOUNDS_READ
from opconform.conformance.ops.rules.survives import SurvivalCase
from opconform.fuzz.engine.findings import Findings
from opconform.fuzz.operators.calls import Call, OperatorSchema
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.operators.triggers import HAS_CONDITIONS, list_conditions
from opconform.fuzz.outcomes import Failed
from opconform.fuzz.triage.reproduction import Finding
from opconform.fuzz.workers.worker import Worker
from opconform.reports.model import INPUT_SEARCH_RULE_ID

REFERENCE_CRASHES = "the reference crashes"
SHARED_WITH_REFERENCE = "the reference fails in the same way"
_VALUE_RULES = ("ops.finite", "ops.padding", "ops.precision")


class SpecificationCrashes:
    """Decides whether the specification of `operator`, and not its kernel, has caused a crash."""

    def __init__(self, operator: OperatorSchema) -> None:
        self._operator = operator
        self._has_crashed = False
        """The specification has crashed alone, so its other calls may have corrupted the heap."""

    def explains_crash(self, worker: Worker, call: Call, crash: Failed) -> bool:
        """Return whether the specification has caused the crash or the hang of `call`."""
        if crash.is_caught or not self._operator.has_specification:
            return False
        if self._has_crashed and self._is_outside_kernel(crash):
            return True
        case = SurvivalCase(Call(self._operator.reference, call.arguments))
        worker.terminate_process()  # the kernel may have corrupted this process
        outcome = worker.run_cases(INPUT_SEARCH_RULE_ID, [case])
        worker.terminate_process()
        self._has_crashed |= isinstance(outcome, Failed) and outcome.kind == "crash"
        return isinstance(outcome, Failed)

    def explains_finding(self, finding: Finding) -> bool:
        """Return whether the triaged crash needs a heap that the specification has corrupted."""
        needs_history = finding.is_intermittent or bool(finding.earlier)
        is_suspect = self._has_crashed and finding.failure.kind == "crash"
        return is_suspect and (needs_history or self._is_outside_kernel(finding.failure))

    def _is_outside_kernel(self, crash: Failed) -> bool:
        """A backend that plans the outputs catches each signal during a call of its kernel."""
        is_signal = crash.is_abort or crash.is_memory_error
        return self._operator.has_planned_outputs and is_signal and not crash.is_caught


def is_shared_with_specification(
    operator: OperatorSchema, worker: Worker, rule_id: str, case: OperatorCase, failure: Failed
) -> bool:
    """Return whether the specification violates a rule on values as the kernel does."""
    if not (operator.has_specification and rule_id in _VALUE_RULES):
        return False
    calls = [Call(operator.reference, call.arguments) for call in case.calls]
    return failure.matches(worker.run_cases(rule_id, [case.with_calls(calls)]))


def needs_trigger(finding: Finding) -> bool:
    """Return whether only its conditions can tell the crash of `finding` from other crashes."""
    failure, features = finding.failure, finding.case.list_crash_features()
    return not failure.is_caught or (not failure.is_abort and HAS_CONDITIONS in features)


def is_reported_assertion(findings: Findings, crash: Failed) -> bool:
    """Return whether `findings` has an abort at the site of the caught `crash`."""
    sites = (signature.features for signature in findings.known_signatures)
    return crash.is_caught and crash.is_abort and any(crash.site in names for names in sites)


def meets_crash_trigger(owners: Iterable[Findings], case: OperatorCase, must_corrupt: bool) -> bool:
    """Return whether a call of `case` is like one that has crashed or overflowed a buffer.

    With `must_corrupt`, a crash counts only if similar calls can corrupt a process and return.
    """
    triggers = [
        signature.case_features
        for findings in owners
        for signature, finding in findings.list_findings()
        if not finding.failure.is_caught
        if is_corruption(finding) or (signature.kind == "crash" and not must_corrupt)
    ]
    condition_sets = [set(list_conditions(call)) for call in case.calls]
    return any(trigger <= conditions for trigger in triggers for conditions in condition_sets)


def is_caused_by_state_or_memory(
    findings: Mapping[str, Findings], failure: Failed, lacks_checks: bool
) -> bool:
    """Return whether `findings`, by rule id, account for a `failure` that did not recur."""
    memory, repetition = (
        findings[rule_id].known_signatures if rule_id in findings else ()
        for rule_id in (MEMORY_RULE, REPEAT_RULE)
    )
    # A read beyond the redzone gets whatever the heap holds.
    has_out_of_bounds_read = any(signature.what == OUT_OF_BOUNDS_READ for signature in memory)
    # So does a read beyond the kernel's own copy of a tensor whose size it does not check.
    if failure.what == VARIES and (
        has_out_of_bounds_read or (lacks_checks and REPEAT_RULE in findings)
    ):
        return True
    is_stateful = any(signature.kind == "wrong" for signature in repetition)
    may_be_state = failure.what == VARIES or failure.what not in DEFERRALS
    return is_stateful and failure.kind == "wrong" and may_be_state
