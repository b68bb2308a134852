"""The results of one operator, where the status under one rule depends on the other rules."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from opconform.conformance.ops.deferrals import (
    BACKWARD_RULE,
    CRASHES_ELSEWHERE,
    DEFERRALS,
    FAKE_RULE,
    GRADIENT_RULE,
    MEMORY_RULE,
    NOT_RECURRING,
    REPEAT_RULE,
)
from opconform.conformance.ops.input_search import InputSearch
from opconform.conformance.ops.rules import get_operator_rules
from opconform.conformance.ops.rules.fake import REJECTED_BY_FAKE
from opconform.conformance.ops.rules.gradient import CANNOT_RUN, ONLY_RUNS
from opconform.fuzz.engine.batches import AVOIDED
from opconform.fuzz.engine.findings import Findings
from opconform.fuzz.operators.calls import OperatorSchema
from opconform.fuzz.operators.limits import OperatorLimits
from opconform.fuzz.settings import Settings
from opconform.reports.formatting import format_count
from opconform.reports.model import INPUT_SEARCH_RULE_ID, NOT_REACHED_REASON, Result

_OWNERS_BY_DISCARD_REASON = {
    **{deferral.discard_reason: deferral.owners for deferral in DEFERRALS.values()},
    CRASHES_ELSEWHERE: (INPUT_SEARCH_RULE_ID, MEMORY_RULE, BACKWARD_RULE, GRADIENT_RULE),
    AVOIDED: (INPUT_SEARCH_RULE_ID,),
    NOT_RECURRING: (INPUT_SEARCH_RULE_ID, MEMORY_RULE, REPEAT_RULE),
    REJECTED_BY_FAKE: (FAKE_RULE,),
}
"""The rules that report the cause of a discard."""


class ResultBuilder(Struct):
    target_name: str
    operator_name: str
    limits: OperatorLimits
    settings: Settings
    findings: Mapping[str, Findings]
    """By id, for each rule that is not switched off, and always for `INPUT_SEARCH_RULE_ID`."""
    input_search: InputSearch | None
    """None if no calls were searched for, as in a replay."""

    def build_results(self, rule_ids: Sequence[str]) -> list[Result]:
        search = self.input_search
        results = [self._build_result(rule_id) for rule_id in rule_ids]
        active = [result for result in results if not self.limits.skips_rule(result.rule)]
        if self.findings[INPUT_SEARCH_RULE_ID].error or (search and not search.is_exercised):
            # The cause is the same for every rule, so only the first reports it.
            unchecked = [
                result
                for result in active
                if result.status in ("unexercised", "error") and not result.is_not_reached
            ]
            return [result for result in results if result not in unchecked[1:]]
        without_reason = [result for result in active if result.cases and not result.reason]
        if search and without_reason:
            without_reason[0].reason = search.shortfall
        return results

    def _build_result(self, rule_id: str) -> Result:
        findings = self.findings.get(rule_id)
        if not findings or self.limits.skips_rule(rule_id):
            rule = get_operator_rules()[rule_id]
            result = Findings(rule, self.settings).build_result(self.target_name)
            result.subject, result.status = self.operator_name, "unsupported"
            result.reason = result.switched_off = f"switched off in settings: {self.limits.reason}"
            return result
        result = findings.build_result(self.target_name)
        result.subject, result.switched_off = self.operator_name, self.limits.description
        search = self.input_search
        if findings.unsupported_reason:
            return result
        if error := self.findings[INPUT_SEARCH_RULE_ID].error:
            result.status, result.reason = "error", error
        elif self._is_not_reached(result):
            result.status, result.reason = "unexercised", self._explain_not_reached(result)
            result.time_limited = True
        elif search and not search.is_exercised and result.status != "failed":
            self._set_status_without_calls(result, search)
        else:
            if result.status == "unexercised":
                self._set_status_without_checks(result)
            self._apply_time_limit(result)
        return result

    def _is_complete(self, rule_id: str) -> bool:
        return not self.settings.time_limit or self.findings[rule_id].has_complete_round

    def _is_not_reached(self, result: Result) -> bool:
        """Return whether the time limit has left the rule of `result` without a verdict."""
        if result.failures or not self.settings.time_limit:
            return False
        if not (self.input_search and self.input_search.is_exercised):
            return not self._is_complete(INPUT_SEARCH_RULE_ID)
        findings = self.findings[result.rule]
        has_new_cases = findings.statistics.case_count > findings.replayed_count
        return not self._is_complete(result.rule) and (
            not has_new_cases or findings.stalled_seconds > 0
        )

    def _explain_not_reached(self, result: Result) -> str:
        findings, search = self.findings[result.rule], self.input_search
        if findings.stalled_seconds:
            return f"{NOT_REACHED_REASON}: {_describe_stall(findings)}"
        if (
            search
            and not search.is_exercised
            and result.rule == INPUT_SEARCH_RULE_ID
            and result.cases
        ):
            calls = format_count(result.cases, "call")
            return f"{NOT_REACHED_REASON}: it accepted none of {calls} with non-empty tensors"
        return NOT_REACHED_REASON

    def _apply_time_limit(self, result: Result) -> None:
        """Mark `result` if the time limit has stopped its rule or the search in every round."""
        if not (self._is_complete(result.rule) and self._is_complete(INPUT_SEARCH_RULE_ID)):
            result.time_limited = True
            if result.status == "unexercised":
                result.reason = f"{NOT_REACHED_REASON}: {result.reason}"
        if result.status == "passed" and self.findings[result.rule].stalled_seconds:
            result.reason = _describe_stall(self.findings[result.rule])

    def _set_status_without_calls(self, result: Result, search: InputSearch) -> None:
        failures = self.findings[INPUT_SEARCH_RULE_ID].build_result(self.target_name).failures
        if not failures and (limit := search.find_backend_limit()):
            result.status, result.reason = "unsupported", limit
            result.operator_unsupported = True
            return
        if not failures:
            result.status, result.reason = "unexercised", search.explain_no_accepted_call()
            return
        result.status = "known" if self._are_known([INPUT_SEARCH_RULE_ID]) else "unexercised"
        result.reason = f"no call returned a result. One ended with: {failures[0].actual}"

    def _set_status_without_checks(self, result: Result) -> None:
        statistics = self.findings[result.rule].statistics
        discarded, inapplicable = statistics.discarded, statistics.inapplicable
        # A backward that has run in a precision without a check may reject other such calls.
        tolerated_count = discarded[CANNOT_RUN] if inapplicable[ONLY_RUNS] else 0
        if discarded.total() - tolerated_count <= inapplicable.total():
            result.status, result.discarded = "unsupported", dict(discarded)
            if inapplicable:
                result.reason = inapplicable.most_common(1)[0][0]
            else:
                result.reason = get_operator_rules()[result.rule].no_case_reason or result.reason
            return
        owners = _OWNERS_BY_DISCARD_REASON.get(discarded.most_common(1)[0][0], ())
        failed_ids = [
            rule_id
            for rule_id in owners
            if rule_id in self.findings and self.findings[rule_id].known_signatures
        ]
        if failed_ids:
            result.reason += f" (see {failed_ids[0]})"
        if self._are_known(owners):
            result.status = "known"
        elif any(map(self.limits.skips_rule, owners)):
            result.status = "unsupported"
            result.reason += f", which the settings accept: {self.limits.reason}"

    def _are_known(self, rule_ids: Sequence[str]) -> bool:
        """Return whether those rules have failures, all of which the baseline accepts."""
        selected = [self.findings[rule_id] for rule_id in rule_ids if rule_id in self.findings]
        has_new_failures = any(findings.new_failure_count for findings in selected)
        are_accepted = self.settings.is_recording or not has_new_failures
        return are_accepted and any(findings.known_signatures for findings in selected)


def build_unsupported_results(
    operator: OperatorSchema, limits: OperatorLimits, rule_ids: Sequence[str]
) -> list[Result]:
    """Return the results of an `operator` that cannot run on the device, without their target."""
    skip_reason = f"switched off in settings: {limits.reason}"
    return [
        Result(
            target="",
            rule=rule_id,
            subject=operator.name,
            status="unsupported",
            statement=get_operator_rules()[rule_id].statement,
            reason=operator.unsupported_reason,
            switched_off=skip_reason if limits.skips_rule(rule_id) else "",
            operator_unsupported=True,
        )
        for rule_id in rule_ids
    ]


def _describe_stall(findings: Findings) -> str:
    return f"a call was stopped after {findings.stalled_seconds:.1f} s, and may be a hang"
