"""The campaign of `ops.validation`, which reports each constraint that is not checked."""

from collections.abc import Sequence
from contextlib import suppress
from time import perf_counter

from msgspec.structs import replace

from opconform.conformance.ops.campaign import OperatorCampaign
from opconform.conformance.ops.constraint_survey import (
    FAILED,
    ConstraintSurvey,
)
from opconform.conformance.ops.rules.memory import MEMORY_ERRORS
from opconform.conformance.ops.rules.validation import ValidationCase, get_constraint_feature
from opconform.fuzz.engine.statistics import RunStatistics
from opconform.fuzz.operators.calls import Call
from opconform.fuzz.operators.constraints.grouping import select_primary_constraints
from opconform.fuzz.operators.constraints.opaque import (
    CONSISTENT_ARGUMENTS,
    PRECONDITION_CHECK,
    OpaqueConstraint,
    SufficientSize,
    ValuesInRange,
)
from opconform.fuzz.operators.constraints.parsing import ConstraintError, parse_constraints
from opconform.fuzz.operators.constraints.relations import Constraint
from opconform.fuzz.operators.constraints.repair import repair_call
from opconform.fuzz.operators.corpus import has_no_empty_tensor
from opconform.fuzz.operators.integers import estimate_cost
from opconform.fuzz.operators.shrinking import shrink_case
from opconform.fuzz.outcomes import Failed, Signature
from opconform.fuzz.triage.reproduction import INTERMITTENT, SHRINK_SECONDS, Finding, Triage
from opconform.fuzz.workers.time_budget import DeadlineError
from opconform.fuzz.workers.worker import Worker
from opconform.reports.baseline import BaselineEntry

_MAX_SEPARATE_FAILURES = 4
_MAX_NAMED_CHECKS = 8
_MAX_SHRINKING_STEPS = 40
_MAX_SHRINKING_CRASHES = 8


class ValidationCampaign(OperatorCampaign):
    _missing_checks: Sequence[Constraint] = ()
    """Those that the failure for `CONSISTENT_ARGUMENTS` names."""

    def adopt_constraints(self, entries: Sequence[BaselineEntry]) -> None:
        """Learn the constraints of `entries` that are still not checked."""
        validator = self.validator
        for case in (self.decode_case(entry.case) for entry in entries):
            constraint = self._parse_constraint(case)
            is_allowed = constraint and validator.learner.is_allowed(constraint)
            if constraint and is_allowed and self._is_reported(case.constraint):
                validator.has_memory_errors = True
                validator.learner.add_constraint(constraint, case.call)

    def _parse_constraint(self, case: ValidationCase) -> Constraint | None:
        """Return the constraint of `case`, or None if the operator's arguments have changed."""
        try:
            return parse_constraints(case.constraint, self._corpus.operator)[0]
        except ConstraintError:
            return None

    def _is_reported(self, text: str) -> bool:
        feature = get_constraint_feature(text)
        return any(feature in signature.features for signature in self.findings.known_signatures)

    def run_survey(
        self,
        worker: Worker,
        survey: ConstraintSurvey,
        calls: Sequence[Call],
        mutants: Sequence[Call],
    ) -> None:
        """Run `survey`, whose calls are the cases of this rule."""
        start_time = perf_counter()
        survey.run(worker, calls, mutants)
        counts = survey.outcome_counts
        statistics = RunStatistics(case_count=counts.total(), seconds=perf_counter() - start_time)
        statistics.pass_counts = {
            (label,): count for label, count in counts.items() if label != FAILED
        }
        self.findings.add_statistics(statistics)
        counts.clear()

    def report_constraints(self, worker: Worker) -> None:
        """Report each constraint that has proved unchecked since the last report."""
        start_time = perf_counter()
        witnesses = self.validator.learner.list_unchecked_constraints()
        for constraint in self._select_reported_constraints(list(witnesses)):
            call = witnesses.get(constraint) or min(witnesses.values(), key=estimate_cost)
            if not self._is_reported(str(constraint)):
                with suppress(DeadlineError):
                    self._report_witness(worker, constraint, ValidationCase(call, str(constraint)))
        self.findings.add_statistics(RunStatistics(seconds=perf_counter() - start_time))

    def _select_reported_constraints(self, unchecked: list[Constraint]) -> list[Constraint]:
        """Return one constraint for each missing check, or one in all if there are many."""
        validator, findings = self.validator, self.findings
        if validator.has_precondition:
            own_constraints = (*validator.stated, PRECONDITION_CHECK)
            unchecked = [constraint for constraint in unchecked if constraint in own_constraints]
        unchecked.sort(key=lambda constraint: not self._is_reported(str(constraint)))
        selected = select_primary_constraints(unchecked)
        self._missing_checks = [item for item in selected if item != CONSISTENT_ARGUMENTS]
        if CONSISTENT_ARGUMENTS in selected:  # its failure names those without a formula
            selected = [
                item for item in selected if not isinstance(item, SufficientSize | ValuesInRange)
            ]
        is_merged = (
            self._is_reported(str(CONSISTENT_ARGUMENTS)) and len(findings.known_signatures) == 1
        )
        if len(selected) <= _MAX_SEPARATE_FAILURES and not is_merged:
            self._missing_checks = [item for item in self._missing_checks if item not in selected]
            return selected
        if not is_merged:  # an earlier round may have reported some of them
            for signature, finding in findings.list_findings():
                if not finding.is_known:
                    findings.remove_finding(signature)
        return [CONSISTENT_ARGUMENTS] if selected else []

    def _report_witness(self, worker: Worker, constraint: Constraint, case: ValidationCase) -> None:
        if not (failure := self.validator.inspector.inspect_call(worker, case.call).failure):
            return
        with self.keep_failure(worker, case, failure):
            smallest = self._shrink_witness(worker, constraint, case)
            outcome = Triage(self.rule, worker, ()).run_in_new_worker([smallest])
            if isinstance(outcome, Failed):
                finding = Finding(smallest, outcome)
            else:
                finding = Finding(case, failure, note=INTERMITTENT, is_intermittent=True)
            self._inherit_acceptance(worker, constraint, finding)
            self.report_finding(worker, finding)

    def _shrink_witness(
        self, worker: Worker, constraint: Constraint, case: ValidationCase
    ) -> ValidationCase:
        """Shrink `case` for a few steps, while it violates `constraint` and no other."""
        if isinstance(constraint, OpaqueConstraint):
            return case
        inspector = self.validator.inspector
        others = [known for known in self.validator.learner.constraints if known != constraint]
        experimenter = self.validator.learner.create_experimenter(worker, ignored=constraint)
        step_count, max_crash_count = 0, inspector.crash_count + _MAX_SHRINKING_CRASHES

        def constrain_call(call: Call) -> Call | None:
            has_budget = (
                step_count < _MAX_SHRINKING_STEPS and inspector.crash_count < max_crash_count
            )
            if not (has_budget and has_no_empty_tensor(call)) or constraint.holds(call):
                return None
            return repair_call(call, others, lambda edited: not constraint.holds(edited))

        def still_fails(candidate: ValidationCase) -> bool:
            nonlocal step_count
            step_count += 1
            has_failed = self.validator.learner.run_call(worker, candidate.call) == "failed"
            return has_failed and bool(experimenter.find_clean_repair(constraint, candidate.call))

        seconds = worker.time_budget.limit_seconds(SHRINK_SECONDS)
        return shrink_case(case, self._corpus.mutator, constrain_call, still_fails, seconds)

    def report_finding(
        self, worker: Worker, finding: Finding, regression_of: Signature | None = None
    ) -> None:
        """Name the constraint in the message. One entry accepts it, however the call fails."""
        case, failure, findings = finding.case, finding.failure, self.findings
        finding.features = frozenset(case.list_features())
        for signature, reason in list(findings.accepted.items()):
            if signature.features == finding.features:
                findings.accepted[findings.get_signature(finding)] = reason
                findings.fixed_cases.pop(signature, None)
        constraint = self._parse_constraint(case)
        if constraint and (
            isinstance(constraint, OpaqueConstraint) or not constraint.holds(case.call)
        ):
            expected = f"a rejection, as {constraint.describe_violation(case.call)}"
            actual = f"{failure.actual}: {constraint.describe_missing_check()}"
            if constraint == CONSISTENT_ARGUMENTS and self._missing_checks:
                examples = self._missing_checks[:_MAX_NAMED_CHECKS]
                actual += f"; {'; '.join(item.describe_missing_check() for item in examples)}"
            finding.failure = replace(failure, expected=expected, actual=actual)
        super().report_finding(worker, finding, regression_of)

    def list_older_findings(self) -> list[tuple[OperatorCampaign, Signature, Finding]]:
        """Return the crashes and memory errors that the baseline accepts under other rules."""
        return [
            (campaign, signature, finding)
            for campaign in self._campaigns.values()
            for signature, finding in campaign.findings.list_findings()
            if campaign is not self and finding.is_known
            if finding.failure.kind == "crash" or finding.failure.what in MEMORY_ERRORS
        ]

    def _inherit_acceptance(self, worker: Worker, constraint: Constraint, finding: Finding) -> None:
        """Accept `finding` if the baseline has its failure under the rule that reported it before.

        That is so if the entry's call violates `constraint`, or its signature covers the call.
        """
        call = finding.case.call
        for campaign, signature, older in self.list_older_findings():
            violated = self.validator.explain_failure(worker, older.case.call)
            is_instance = violated and (
                constraint in (violated, CONSISTENT_ARGUMENTS)
                or not constraint.holds(older.case.call)
            )
            if violated and (is_instance or campaign.covers_call(worker, signature, call)):
                finding.features = frozenset(finding.case.list_features())
                self.findings.accepted[self.findings.get_signature(finding)] = older.reason
                return

    def move_older_findings(self, worker: Worker) -> None:
        """Remove from the baseline that is being recorded the entries that this rule now has."""
        for campaign, signature, older in self.list_older_findings():
            if self.findings.known_signatures and self.validator.explain_failure(
                worker, older.case.call
            ):
                campaign.findings.remove_finding(signature)
