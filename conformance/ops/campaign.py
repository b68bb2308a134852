"""The campaign of one rule on one operator, which also decides which rule owns a failure."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from opconform.conformance.ops import other_causes
from opconform.conformance.ops.deferrals import (
    AUTOCAST_RULE,
    BACKWARD_RULE,
    CRASHES_ELSEWHERE,
    DEFERRALS,
    GRADIENT_RULE,
    LAYOUT_RULE,
    MEMORY_RULE,
    NOT_RECURRING,
    READS_POISON,
    REPEAT_RULE,
    VARIES,
)
from opconform.conformance.ops.failure_validity import FailureFilter
from opconform.conformance.ops.resource_limits import (
    TOO_EXPENSIVE,
    discard_if_too_large,
    is_legitimately_expensive,
    is_small_call,
)
from opconform.conformance.ops.rule import OperatorRule
from opconform.conformance.ops.rules.memory import (
    ALLOCATION_OVERFLOW,
    OUT_OF_BOUNDS_READ,
    OUT_OF_BOUNDS_WRITE,
    PAGE_ACCESS,
)
from opconform.conformance.ops.rules.survives import REJECTED
from opconform.conformance.ops.selection import MISUSES_MEMORY
from opconform.conformance.ops.validity import INVALID, CallValidator
from opconform.fuzz.engine.batches import UnconfirmedFailure
from opconform.fuzz.engine.campaign import Campaign, CampaignLimits, CaseResult
from opconform.fuzz.engine.statistics import RunStatistics
from opconform.fuzz.operators.avoidance import CrashAvoidance
from opconform.fuzz.operators.calls import Call
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.operators.corpus import Corpus, make_contiguous
from opconform.fuzz.operators.limits import OperatorLimits
from opconform.fuzz.operators.triggers import NeighbourOutcome, find_trigger
from opconform.fuzz.outcomes import (
    CaseOutcome,
    Failed,
    Passed,
    Signature,
    compute_signature,
    find_covering_signature,
)
from opconform.fuzz.settings import Settings
from opconform.fuzz.triage.reproduction import INTERMITTENT, Finding, Triage
from opconform.fuzz.workers.requests import WorkerRequest
from opconform.fuzz.workers.worker import Worker
from opconform.reports.model import INPUT_SEARCH_RULE_ID, VALIDATION_RULE_ID

# These rules make plain calls, so a crash that meets a known trigger has the same cause.
_PLAIN_CALL_RULES = ("ops.dim", "ops.repeatable", "ops.schema", "ops.signature")
_CRASHES_BEFORE_AVOIDING = 3
_CONFIRMATION_COUNT = 2
_INTERPRETED_SHRINK_SECONDS = 3


class OperatorContext(NamedTuple):
    """What the campaigns of one operator share."""

    corpus: Corpus
    limits: OperatorLimits
    campaigns: Mapping[str, "OperatorCampaign"]
    """By rule id."""
    validator: CallValidator
    reports_invalid_crashes: bool
    """`ops.validation` is not selected, so `ops.survives` reports crashes on invalid calls too."""
    specification_crashes: other_causes.SpecificationCrashes


class OperatorCampaign(Campaign):
    """One cause often violates several rules. It is reported once, under the most basic."""

    rule: OperatorRule

    def __init__(
        self,
        rule: OperatorRule,
        settings: Settings,
        limits: CampaignLimits,
        context: OperatorContext,
    ) -> None:
        super().__init__(rule, settings, limits)
        self._corpus, self._operator_limits = context.corpus, context.limits
        self._campaigns, self.validator = context.campaigns, context.validator
        takes_invalid_calls = rule.id == VALIDATION_RULE_ID or (
            rule.id == INPUT_SEARCH_RULE_ID and context.reports_invalid_crashes
        )
        self.failure_filter = FailureFilter(
            rule, context.validator, context.limits, context.corpus.mutator, takes_invalid_calls
        )
        self._specification_crashes = context.specification_crashes
        self._is_shared = partial(other_causes.is_shared_with_specification, self._corpus.operator)
        self._avoidance = CrashAvoidance(self._corpus)
        self._has_foreign_hang = False
        self._pending: dict[str, tuple[UnconfirmedFailure, list[OperatorCase]]] = {}
        """By `what`, a failure that is deferred or did not recur, with the cases before it."""

    def is_avoided(self, case: OperatorCase) -> bool:
        return self._avoidance.is_avoided(case.call)

    def has_finding(self, *aspects: str) -> bool:
        """Return whether the `what` of any finding is among `aspects`."""
        return any(signature.what in aspects for signature in self.findings.known_signatures)

    def _send_batch(
        self, worker: Worker, batch: WorkerRequest[Any], timeout: float | None = None
    ) -> Any:
        return super()._send_batch(worker, batch, self._get_timeout(worker) or timeout)

    def _get_timeout(self, worker: Worker) -> float | None:
        """Return the short timeout if a case of this rule has hung, or else None."""
        has_hung = any(signature.kind == "hang" for signature in self.findings.known_signatures)
        return worker.short_timeout if has_hung or self._has_foreign_hang else None

    def count_result(self, worker: Worker, statistics: RunStatistics, result: CaseResult) -> None:
        result = discard_if_too_large(result)
        case, outcome = result.case, result.outcome
        if isinstance(outcome, Failed) and self._is_invalid(worker, case, outcome):
            statistics.discarded[INVALID] += 1
            return
        if isinstance(outcome, Failed) and outcome.kind != "wrong":
            if outcome.is_worker_error:  # this raises `AdapterError` if the case alone causes it
                Triage(self.rule, worker, ()).run_in_new_worker([case])
                worker.terminate_process()
            if self._specification_crashes.explains_crash(worker, case.call, outcome):
                statistics.discarded[other_causes.REFERENCE_CRASHES] += 1
                return
            if owner := self._find_crash_owner(worker, case.call):
                campaign, owner_result = owner
                self._has_foreign_hang |= outcome.kind == "hang"
                campaign.count_result(worker, RunStatistics(), owner_result)
                statistics.discarded[CRASHES_ELSEWHERE] += 1
                return
            crash_count = self._crash_counts.total()
            if crash_count > _CRASHES_BEFORE_AVOIDING and self._is_known(case, outcome):
                self._avoid_call(case.call)
        super().count_result(worker, statistics, result)

    def _is_invalid(self, worker: Worker, case: OperatorCase, failure: Failed) -> bool:
        if failure.kind == "wrong" and self._is_known(case, failure):
            return self.failure_filter.is_known_invalid(case)  # it is not worth an experiment
        return self.failure_filter.is_invalid(worker, case, failure)

    def covers_call(self, worker: Worker, signature: Signature, call: Call) -> bool:
        """Return whether `call` fails under this rule, with a signature that `signature` covers."""
        case = self.rule.case_type(call)
        outcome = worker.run_cases(self.rule.id, [case])
        return isinstance(outcome, Failed) and signature.covers(
            compute_signature(self.rule, case, outcome)
        )

    def _is_known(self, case: OperatorCase, failure: Failed) -> bool:
        signature = compute_signature(self.rule, case, failure)
        return find_covering_signature(self.findings.known_signatures, signature) is not None

    def _handle_new_failure(
        self, worker: Worker, unconfirmed: UnconfirmedFailure, get_history: Callable[[], list[Any]]
    ) -> str | None:
        case, failure = unconfirmed.case, unconfirmed.failure
        is_plain_crash = failure.kind == "crash" and self.rule.id in _PLAIN_CALL_RULES
        if is_plain_crash and not failure.site and self._meets_crash_trigger(case, False):
            return CRASHES_ELSEWHERE
        search = self._campaigns[INPUT_SEARCH_RULE_ID]
        if search is not self and other_causes.is_reported_assertion(search.findings, failure):
            return CRASHES_ELSEWHERE
        if failure.what == PAGE_ACCESS and self.has_finding(
            OUT_OF_BOUNDS_READ, OUT_OF_BOUNDS_WRITE
        ):
            return MISUSES_MEMORY
        if self._is_shared(worker, self.rule.id, case, failure):
            return other_causes.SHARED_WITH_REFERENCE
        if failure.what not in DEFERRALS:
            finding = self._shrink_failure(worker, unconfirmed, [])
            worker.terminate_process()
            if not finding:
                if failure.kind == "hang":
                    self._crash_counts["hang"] -= 1
                return None if is_small_call(case.call) else TOO_EXPENSIVE
            if self.failure_filter.comes_from_invalid_call(worker, finding, case):
                return INVALID
            if not (finding.is_intermittent or finding.failure.what in DEFERRALS):
                self._report_with_trigger(worker, finding, case)
                return None
            failure = finding.failure
        if failure.what not in self._pending and not self._defer_failure(worker, case, failure):
            self._pending[failure.what] = UnconfirmedFailure(case, failure), get_history()
        deferral = DEFERRALS.get(failure.what)
        return deferral.discard_reason if deferral else NOT_RECURRING

    def _defer_failure(self, worker: Worker, case: OperatorCase, failure: Failed) -> bool:
        """Pass `case` to the rule that owns the cause of `failure`, and return whether it fails."""
        deferral = DEFERRALS.get(failure.what)
        if deferral and any(map(self._operator_limits.skips_rule, deferral.owners)):
            return True
        if failure.kind != "wrong":
            return False
        if failure.what == READS_POISON:  # the check has run the cases of `ops.memory` itself
            memory = self._campaigns.get(MEMORY_RULE)
            return bool(memory and memory.findings.known_signatures)
        # `ops.repeatable` needs a sequence of calls, so `report_pending` consults it later.
        owner_ids = [deferral.owners[-1] if deferral else MEMORY_RULE]
        if failure.what == VARIES and self.rule.id != LAYOUT_RULE:
            owner_ids.append(LAYOUT_RULE)  # a kernel that ignores strides reads adjacent memory
        owners = filter(None, map(self._campaigns.get, owner_ids))
        return any(self._fails_under_owner(worker, owner, case) for owner in owners)

    def _fails_under_owner(
        self, worker: Worker, owner: "OperatorCampaign", case: OperatorCase
    ) -> bool:
        """Return whether `owner` reports a failure for the call of `case`, as it then has."""
        assert owner.rule.convert_deferred_case
        for owner_case in owner.rule.convert_deferred_case(case):
            outcome = self._run_foreign_case(worker, owner, owner_case)
            if isinstance(outcome, Failed) and outcome.what not in DEFERRALS:
                if owner._is_known(owner_case, outcome):
                    return True
                if owner is not self:
                    owner.count_result(worker, RunStatistics(), CaseResult(owner_case, outcome))
                return owner is not self
        return False

    def _run_foreign_case(
        self, worker: Worker, owner: "OperatorCampaign", case: OperatorCase
    ) -> CaseOutcome:
        outcome = worker.run_cases(owner.rule.id, [case], owner._get_timeout(worker))
        if self.rule.runs_in_child_process:
            worker.terminate_process()  # this rule's next case needs a process that has run no call
        return outcome

    def _find_crash_owner(
        self, worker: Worker, call: Call
    ) -> "tuple[OperatorCampaign, CaseResult] | None":
        """Return a more basic rule under which `call` crashes or corrupts memory, if one does."""
        if self.rule.id == VALIDATION_RULE_ID:
            return None
        calls_by_rule = dict.fromkeys((INPUT_SEARCH_RULE_ID, MEMORY_RULE), make_contiguous(call))
        if any(operand.layout for operand in call.operands.values()):
            calls_by_rule[LAYOUT_RULE] = call
        if self.rule.id in (BACKWARD_RULE, GRADIENT_RULE, AUTOCAST_RULE):
            rule_ids = (BACKWARD_RULE, GRADIENT_RULE)
            calls_by_rule |= {rule_id: call for rule_id in rule_ids if rule_id != self.rule.id}
        for rule_id, owner_call in calls_by_rule.items():
            if rule_id == self.rule.id:
                break
            if owner := self._campaigns.get(rule_id):
                case = owner.rule.case_type(owner_call)
                outcome = self._run_foreign_case(worker, owner, case)
                if isinstance(outcome, Failed) and (
                    # Of a backward's crashes, `ops.backward` owns only those that it explains.
                    (outcome.kind != "wrong" and rule_id != BACKWARD_RULE)
                    or outcome.what in (ALLOCATION_OVERFLOW, OUT_OF_BOUNDS_WRITE)
                ):
                    return owner, CaseResult(case, outcome)
        return None

    def report_pending(self, worker: Worker) -> None:
        """Report each pending failure, unless state or a memory error accounts for it."""
        pending, self._pending = self._pending, {}
        findings = {rule_id: campaign.findings for rule_id, campaign in self._campaigns.items()}
        for unconfirmed, history in pending.values():
            lacks_checks = self.rule.id != REPEAT_RULE and bool(self.validator.learner.witnesses)
            if other_causes.is_caused_by_state_or_memory(
                findings, unconfirmed.failure, lacks_checks
            ):
                continue
            finding = None
            with self.keep_failure(worker, unconfirmed.case, unconfirmed.failure):
                finding = self._shrink_failure(worker, unconfirmed, history)
            if finding:
                # A failure that recurs by itself has no earlier call to blame.
                suspects = list(history if finding.is_intermittent else finding.earlier)
                if finding.is_intermittent or unconfirmed.failure.what == VARIES:
                    suspects.append(finding.case)
                if not any(self._meets_crash_trigger(suspect, True) for suspect in suspects):
                    with self.keep_failure(worker, finding.case, finding.failure):
                        if not self.failure_filter.comes_from_invalid_call(
                            worker, finding, unconfirmed.case
                        ):
                            self._report_with_trigger(worker, finding, unconfirmed.case)
            worker.terminate_process()

    def retract_findings(self, worker: Worker) -> None:
        """Remove each new finding whose call has proved invalid, or whose cause another shows."""
        for signature, finding in self.findings.list_findings():
            if not finding.is_known and (
                self.failure_filter.is_invalid(worker, finding.case, finding.failure)
                or self._is_secondary_crash(worker, finding)
                or self._specification_crashes.explains_finding(finding)
            ):
                self.findings.remove_finding(signature)

    def _is_secondary_crash(self, worker: Worker, finding: Finding) -> bool:
        """Return whether `finding` is a crash that follows from a fault which is reported."""
        failure, memory = finding.failure, self._campaigns.get(MEMORY_RULE)
        if self.rule.id == LAYOUT_RULE and failure.is_memory_error:
            # A kernel that ignores the strides of an argument may misread an index in it.
            others = [other for _, other in self.findings.list_findings()]
            arguments = {other.case.argument for other in others if other.failure.kind == "wrong"}
            return finding.case.argument in arguments
        if failure.is_abort and memory and memory.has_finding(ALLOCATION_OVERFLOW):
            cause = self.validator.inspector.inspect_call(worker, finding.case.call).failure
            return cause is not None and cause.what == ALLOCATION_OVERFLOW
        return False

    def _meets_crash_trigger(self, case: OperatorCase, must_corrupt: bool) -> bool:
        owners = filter(None, map(self._campaigns.get, (INPUT_SEARCH_RULE_ID, MEMORY_RULE)))
        return other_causes.meets_crash_trigger(
            (owner.findings for owner in owners), case, must_corrupt
        )

    def _shrink_failure(
        self, worker: Worker, unconfirmed: UnconfirmedFailure, history: list[OperatorCase]
    ) -> Finding | None:
        """Reproduce and shrink `unconfirmed`, or return None if its call is merely expensive."""
        original = unconfirmed.case
        failure = unconfirmed.failure

        def shrink(still_fails: Callable[[OperatorCase], bool], seconds: float) -> OperatorCase:
            def fails_under_this_rule(case: OperatorCase) -> bool:
                if not still_fails(case) or self._is_shared(worker, self.rule.id, case, failure):
                    return False
                return not (failure.kind == "crash" and self._find_crash_owner(worker, case.call))

            if self._corpus.operator.is_interpreted:
                seconds = min(seconds, _INTERPRETED_SHRINK_SECONDS)
            return self.failure_filter.shrink_case(
                worker, original, failure, fails_under_this_rule, seconds
            )

        triage = Triage(self.rule, worker, self.findings.known_signatures, shrink)
        finding = triage.triage_failure(unconfirmed, history.copy)
        if finding and not is_legitimately_expensive(worker, finding, finding.case != original):
            return finding
        if not is_small_call(original.call):  # a small one was only warming up
            self._corpus.reduce_budget(original.call)
        return None

    def _report_with_trigger(
        self, worker: Worker, finding: Finding, original: OperatorCase
    ) -> None:
        """Report `finding`, shrunk from `original`, after testing when and whether it recurs."""
        failure = finding.failure
        if failure.kind != "wrong" and other_causes.needs_trigger(finding):
            finding.features = self.find_trigger(worker, finding, original)
            self._avoidance.add_minimal_call(finding.case.call)
        is_expensive = failure.kind == "hang" or failure.exceeded_memory_limit
        if not (is_expensive or finding.is_intermittent or failure.is_caught):
            triage, cases = Triage(self.rule, worker, ()), [*finding.earlier, finding.case]
            outcomes = (triage.run_in_new_worker(cases) for _ in range(_CONFIRMATION_COUNT))
            if not all(map(failure.matches, outcomes)):
                finding.is_intermittent, finding.note = True, INTERMITTENT
        self.report_finding(worker, finding)
        if failure.kind == "hang":
            self._avoid_call(finding.case.call)
        worker.terminate_process()

    def _avoid_call(self, call: Call) -> None:
        signatures = self.findings.known_signatures
        triggers = [
            signature.case_features for signature in signatures if signature.kind != "wrong"
        ]
        self._avoidance.avoid_call(call, triggers)

    def find_trigger(
        self, worker: Worker, finding: Finding, original: OperatorCase
    ) -> frozenset[str]:
        """Return the conditions that the crash or hang of `finding` needs."""
        run_neighbour = partial(self._run_neighbour, worker, finding)
        trigger = find_trigger(finding.case.call, original.call, self._corpus.seeds, run_neighbour)
        return trigger | {finding.failure.site} if finding.failure.site else trigger

    def _run_neighbour(self, worker: Worker, finding: Finding, call: Call) -> NeighbourOutcome:
        """Run the case of `finding` with `call` in place of its own."""
        case, failure = replace(finding.case, call=call), finding.failure
        is_allowed = self._operator_limits.constrain_call(
            call
        ) == call and not self.failure_filter.is_known_invalid(replace(case, is_example=False))
        if self._is_known(case, failure) or finding.is_intermittent or not is_allowed:
            return "unknown"
        if finding.earlier or failure.exceeded_memory_limit:
            worker.terminate_process()
        timeout = worker.short_timeout if failure.kind == "hang" else None
        outcome = worker.run_cases(self.rule.id, [*finding.earlier, case], timeout)
        if failure.matches(outcome):
            return "failed"
        is_accepted = isinstance(outcome, Passed) and REJECTED not in outcome.reached
        return "accepted" if is_accepted else "unknown"
