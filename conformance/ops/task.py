"""The work on one operator: find calls that it accepts, and check them under each rule."""

import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from time import time

from msgspec.structs import replace

from opconform.conformance.ops.campaign import OperatorCampaign, OperatorContext
from opconform.conformance.ops.campaign_limits import get_limits
from opconform.conformance.ops.constraint_survey import ConstraintSurvey
from opconform.conformance.ops.deferrals import FAKE_RULE, MEMORY_RULE, TRACE_RULE
from opconform.conformance.ops.derived_cases import run_derived_cases
from opconform.conformance.ops.family_validity import NO_INVALID_CALLS, FamilyValidator
from opconform.conformance.ops.input_search import WARM_TIMEOUT_MULTIPLIER, InputSearch
from opconform.conformance.ops.other_causes import SpecificationCrashes
from opconform.conformance.ops.requests import FindUnsupportedRules
from opconform.conformance.ops.results import ResultBuilder
from opconform.conformance.ops.rule import ACCEPTED_CALL_COUNT
from opconform.conformance.ops.rules import get_operator_rules
from opconform.conformance.ops.rules.memory import (
    ALLOCATION_OVERFLOW,
    OUT_OF_BOUNDS_ACCESSES,
    OUT_OF_BOUNDS_WRITE,
)
from opconform.conformance.ops.rules.survives import SurvivalCase
from opconform.conformance.ops.rules.validation import ValidationCase
from opconform.conformance.ops.saved_corpus import load_calls, save_calls
from opconform.conformance.ops.selection import (
    EXPLAINING_RULES,
    MISUSES_MEMORY,
    SELECTING_RULES,
    CallSelector,
)
from opconform.conformance.ops.snapshot import CorpusSnapshot
from opconform.conformance.ops.stored import remove_unsafe_regression_cases, update_trigger
from opconform.conformance.ops.validation_campaign import ValidationCampaign
from opconform.conformance.ops.validity import CallValidator, SpecifiedValidator
from opconform.fuzz.engine.findings import Findings
from opconform.fuzz.engine.list_provider import ListProvider
from opconform.fuzz.engine.replay import replay_entries
from opconform.fuzz.engine.statistics import RunStatistics
from opconform.fuzz.operators.calls import Call, OperatorSchema
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.operators.corpus import Corpus, make_contiguous
from opconform.fuzz.operators.examples import is_large_call
from opconform.fuzz.operators.limits import OperatorLimits
from opconform.fuzz.outcomes import DIED
from opconform.fuzz.settings import Settings
from opconform.fuzz.source import RandomSource
from opconform.fuzz.workers.fork_server import TimeoutPolicy
from opconform.fuzz.workers.time_budget import DeadlineError
from opconform.fuzz.workers.worker import Worker
from opconform.reports.baseline import BaselineEntry
from opconform.reports.formatting import format_count
from opconform.reports.model import (
    INPUT_SEARCH_RULE_ID,
    VALIDATION_RULE_ID,
    Result,
    is_mostly_discarded,
)

_INTERPRETED_CALL_COUNT = 40
_MAX_EXAMPLE_ELEMENTS = {False: 2**20, True: 2**15}
"""By whether the kernels are interpreted."""
_NOT_REGISTERED = "it is a plain callable, which declares nothing"
_MUTANT_COUNT = 40
_MAX_SAVED_SEEDS = 64
_SEARCH_TIME_FRACTION = 0.4
_MEMORY_WRITE_ERRORS = (DIED, ALLOCATION_OVERFLOW, OUT_OF_BOUNDS_WRITE)


class OperatorTask:
    """All rules on one operator. Each round learns from the last, so one runs at a time."""

    has_fixed_cases = False

    def __init__(
        self,
        operator: OperatorSchema,
        limits: OperatorLimits,
        examples: Sequence[Call],
        rule_ids: Sequence[str],
        settings: Settings,
        entries: Mapping[str, Sequence[BaselineEntry]],
        are_entries_accepted: bool = True,
    ) -> None:
        """`entries` are stored failures, by the title of their result. They are replayed first.

        Unless `are_entries_accepted`, only those of `rule_ids` that have entries are reported.
        """
        self.name, self.settings = operator.name, settings
        self._operator, self._limits = operator, limits
        self._entries = {
            rule_id: entries.get(f"{rule_id} {operator.name}", ()) for rule_id in rule_ids
        }
        self._are_entries_accepted = are_entries_accepted
        self._reported_ids = [
            rule_id for rule_id in rule_ids if are_entries_accepted or self._entries[rule_id]
        ]
        self._active_ids = [
            rule_id for rule_id in self._reported_ids if not limits.skips_rule(rule_id)
        ]
        self.default_case_count = operator.default_call_count or (
            _INTERPRETED_CALL_COUNT if operator.is_interpreted else ACCEPTED_CALL_COUNT
        )
        self._has_families = bool(examples) and not (operator.is_registered or limits.precondition)
        self._corpus = corpus = Corpus(operator, self._select_runnable_examples(examples))
        self._validator: CallValidator
        if self._has_families:
            self._validator = FamilyValidator(operator, limits, examples)
        else:
            validator_type = SpecifiedValidator if operator.has_planned_outputs else CallValidator
            self._validator = validator_type(operator, limits, corpus.examples)
        self._validator.needs_fake_results = not {FAKE_RULE, TRACE_RULE}.isdisjoint(
            self._active_ids
        )
        self._survey = ConstraintSurvey(self._validator)
        self.campaigns: dict[str, OperatorCampaign] = {}
        self._is_validation_covered = VALIDATION_RULE_ID in rule_ids or limits.skips_rule(
            VALIDATION_RULE_ID
        )
        reports_invalid_crashes = (
            INPUT_SEARCH_RULE_ID in rule_ids and not self._is_validation_covered
        )
        crashes = SpecificationCrashes(operator)
        context = OperatorContext(
            corpus, limits, self.campaigns, self._validator, reports_invalid_crashes, crashes
        )
        for rule_id in dict.fromkeys((INPUT_SEARCH_RULE_ID, *self._active_ids)):
            rule = get_operator_rules()[rule_id]
            is_needed_by_others = rule_id in SELECTING_RULES and len(self._active_ids) > 1
            campaign_limits = get_limits(operator, rule_id, is_needed_by_others)
            infers_constraints = rule_id == VALIDATION_RULE_ID and not operator.has_planned_outputs
            campaign_type = ValidationCampaign if infers_constraints else OperatorCampaign
            self.campaigns[rule_id] = campaign_type(rule, settings, campaign_limits, context)
        validation = self.campaigns.get(VALIDATION_RULE_ID)
        self._validation = validation if isinstance(validation, ValidationCampaign) else None
        directory = settings.corpus_directory
        saved_calls = load_calls(directory, operator) if directory else []
        self.findings = self.campaigns[INPUT_SEARCH_RULE_ID].findings
        self.input_search = InputSearch(self.campaigns[INPUT_SEARCH_RULE_ID], corpus, saved_calls)
        self._timeout_policy = TimeoutPolicy(multiplier=WARM_TIMEOUT_MULTIPLIER)
        self.passing_cases: dict[str, list[OperatorCase]] = {}
        """By rule id, those of the last round."""
        self._covered_keys: set[object] = set()
        self._round_count = 0
        self._is_exhausted = False
        self._lock = threading.Lock()

    def _select_runnable_examples(self, examples: Sequence[Call]) -> Sequence[Call]:
        """Leave out those too large for all rules, whose families stand in for them."""
        max_numel = _MAX_EXAMPLE_ELEMENTS[self._operator.is_interpreted]
        if not self._has_families:
            return examples
        return [call for call in examples if not is_large_call(call, max_numel)]

    @property
    def is_finished(self) -> bool:
        return bool(self.findings.error or self._is_exhausted or not self._active_ids)

    @property
    def all_findings(self) -> list[Findings]:
        return [self.campaigns[rule_id].findings for rule_id in self._active_ids]

    def _configure_worker(self, worker: Worker) -> None:
        worker.timeout_policy = self._timeout_policy
        worker.may_corrupt_memory = True

    def prepare(self, worker: Worker) -> None:
        self._configure_worker(worker)
        unsupported = worker.send_query(FindUnsupportedRules(self._active_ids))
        for rule_id in self._active_ids:
            if (
                get_operator_rules()[rule_id].needs_registration
                and not self._operator.is_registered
            ):
                unsupported[rule_id] = _NOT_REGISTERED
        if self._has_families and self._validation:
            unsupported[VALIDATION_RULE_ID], self._validation = NO_INVALID_CALLS, None
        for rule_id, reason in unsupported.items():
            self.campaigns[rule_id].findings.unsupported_reason = reason
        self._active_ids = [rule_id for rule_id in self._active_ids if rule_id not in unsupported]
        for rule_id in self._active_ids:
            if stored := self._entries[rule_id]:
                campaign = self.campaigns[rule_id]
                entries = [
                    entry
                    if campaign is self._validation
                    else update_trigger(worker, campaign, entry)
                    for entry in stored
                ]
                worker.terminate_process()
                replay_entries(campaign, worker, entries, self._are_entries_accepted)
                campaign.findings.has_stopped_early = False  # the triage limit is for replay alone
                worker.terminate_process()
        if self._validation:
            self._validation.adopt_constraints(self._entries[VALIDATION_RULE_ID])

    def run(self, worker: Worker, indices: range, deadline: float) -> None:
        """Check one accepted call for each of `indices`, or one round under a time limit."""
        self._configure_worker(worker)
        remaining = len(indices[: self.default_case_count] if self.settings.time_limit else indices)
        with self._lock:
            while remaining > 0 and not self.is_finished and time() < deadline:
                self._run_round(worker, min(remaining, ACCEPTED_CALL_COUNT), deadline)
                remaining -= ACCEPTED_CALL_COUNT

    def _run_round(self, worker: Worker, call_count: int, deadline: float) -> None:
        with self.campaigns[INPUT_SEARCH_RULE_ID].share_time(worker, _SEARCH_TIME_FRACTION):
            self._validator.prepare(worker, self._corpus)
            self.input_search.run_round(worker, call_count, deadline)
            if MEMORY_RULE not in self._active_ids:
                self._run_without_guard_pages(worker)
        accepted = self.input_search.round.accepted
        self._round_count += 1
        has_new_calls = self.input_search.is_exercised and accepted
        self._is_exhausted = not (has_new_calls or worker.time_budget.has_stopped_work)
        selector = CallSelector()
        # Under a time limit, a round without calls must not count as a rule's complete round.
        is_unexercised = self._is_exhausted and not self.input_search.is_exercised
        runs_rules = has_new_calls or is_unexercised or not self.settings.time_limit
        campaigns = self._sort_campaigns(SELECTING_RULES) if runs_rules else []
        # Such a rule ends the worker, whose cached results the others use.
        campaigns.sort(key=lambda campaign: campaign.rule.runs_in_child_process)
        if self._validation and runs_rules and time() < deadline:
            with self._validation.share_time(worker, 1 / len(campaigns)):
                self._survey_constraints(worker, self._validation)
        for index, campaign in enumerate(campaigns):
            self.input_search.remove_invalid_calls()
            if campaign.rule.derive_cases and time() < deadline:
                with campaign.share_time(worker, 1 / (len(campaigns) - index)):
                    self._run_rule(worker, campaign, selector)
        for campaign in self._sort_campaigns(EXPLAINING_RULES):
            campaign.report_pending(worker)
        self._validator.learner.renew_attempts()
        for campaign in self.campaigns.values():
            if campaign is not self._validation:
                with suppress(DeadlineError):
                    campaign.retract_findings(worker)
        if self._validation:
            self._validation.report_constraints(worker)
            if self.settings.is_recording:
                self._validation.move_older_findings(worker)
        self._save_corpus()
        if self.settings.is_recording:
            for findings in self.all_findings:
                remove_unsafe_regression_cases(worker, findings)
        worker.terminate_process()

    def _run_without_guard_pages(self, worker: Worker) -> None:
        """Find out whether the accesses that guard pages have absorbed would crash the process."""
        campaign, calls = self.campaigns[INPUT_SEARCH_RULE_ID], self.input_search.round.suspects
        if campaign.failure_filter.takes_invalid_calls:
            calls = [*self._validator.learner.list_unchecked_constraints().values(), *calls]
        provider = ListProvider(campaign, campaign.is_avoided)
        provider.set_cases([SurvivalCase(call) for call in calls])
        campaign.run(worker, provider)

    def _survey_constraints(self, worker: Worker, validation: ValidationCampaign) -> None:
        search = self.input_search
        for _, _, finding in validation.list_older_findings():
            self._validator.explain_failure(worker, finding.case.call)
        search.remove_invalid_calls()
        calls = [call for call in search.round.accepted if call not in search.round.suspects]
        source = RandomSource(f"{self.settings.seed} {self.name} {self._round_count}".encode())
        mutants = search.generator.mutate_calls(
            source, self._corpus.seeds, min(_MUTANT_COUNT, len(search.round.accepted) + 8)
        )
        validation.run_survey(worker, self._survey, calls, mutants)
        search.round.suspects += self._survey.unexplained

    def _save_corpus(self) -> None:
        """Save the best valid calls, and those that show a constraint or a failure."""
        if not (directory := self.settings.corpus_directory):
            return
        witnesses = [calls[0] for calls in self._validator.learner.witnesses.values()]
        failing_calls = [
            make_contiguous(finding.case.call)
            for findings in self.all_findings
            for _, finding in findings.list_findings()
            if finding.failure.kind != "hang"
        ]
        seeds = self._corpus.seeds[:_MAX_SAVED_SEEDS]
        save_calls(directory, self._operator, [*seeds, *witnesses, *failing_calls])
        # The cases of these two rules are not derived.
        calls = self.input_search.round
        clean_calls = [call for call in calls.accepted if call not in calls.suspects]
        self.passing_cases[INPUT_SEARCH_RULE_ID] = [*map(SurvivalCase, clean_calls)]
        if self._validation and self._survey.passing_calls:
            self.passing_cases[VALIDATION_RULE_ID] = [
                *map(ValidationCase, self._survey.passing_calls)
            ]

    def _sort_campaigns(self, first_ids: Sequence[str]) -> list[OperatorCampaign]:
        """Return the campaigns of the active rules, starting with those of `first_ids`."""
        rule_ids = dict.fromkeys((*first_ids, *self._active_ids))
        return [self.campaigns[rule_id] for rule_id in rule_ids if rule_id in self._active_ids]

    def _run_rule(self, worker: Worker, campaign: OperatorCampaign, selector: CallSelector) -> None:
        search, rule = self.input_search, campaign.rule
        seed = f"{self.settings.seed} {self.name} round {self._round_count} {rule.id}"
        calls, validator = self._select_calls(worker, campaign, selector), self._validator
        observed = [item.name for item in self._operator.parameters if item.is_constant]
        constants = (*self._limits.constants, *observed, *validator.index_tensor_names)
        snapshot = CorpusSnapshot(
            operator=self._operator,
            limits=replace(
                self._limits,
                constants=tuple(dict.fromkeys(constants)),
                ranges=validator.ranges | self._limits.ranges,
            ),
            source=RandomSource(seed.encode()),
            accepted=calls if rule.id in SELECTING_RULES else [*map(validator.pin_indices, calls)],
            edge_calls=search.round.edge_calls,
            examples=search.accepted_examples,
            rejected_by_runtime=search.round.rejected_by_runtime,
            rejected_by_assertion=search.round.rejected_by_assertion,
            invalid_mutants=search.round.invalid_mutants,
            aborted=search.round.aborted,
            suspects=search.round.suspects,
            path_hashes=search.round.path_hashes,
            resizing_calls=search.round.resizing_calls,
            covered_keys=self._covered_keys,
            may_crash=self._has_finding(*_MEMORY_WRITE_ERRORS)
            and not self._operator.has_planned_outputs,
            constrain_call=validator.constrain_call,
            list_size_groups=validator.list_size_groups,
        )
        passing_cases = self.passing_cases[rule.id] = run_derived_cases(
            worker, campaign, snapshot, selector
        )
        statistics = campaign.findings.statistics
        if rule.mutates_passing_calls and is_mostly_discarded(
            statistics.case_count, statistics.discarded
        ):
            # The input search did not aim at the few calls that this rule can check.
            mutants = search.generator.mutate_calls(
                snapshot.source, [case.call for case in passing_cases], len(snapshot.accepted)
            )
            passing_cases += run_derived_cases(
                worker, campaign, replace(snapshot, accepted=mutants), selector
            )

    def _select_calls(
        self, worker: Worker, campaign: OperatorCampaign, selector: CallSelector
    ) -> list[Call]:
        """Return the accepted calls from which the rule of `campaign` derives its cases."""
        rule_id, accepted = campaign.rule.id, self.input_search.round.accepted
        is_fake_checked = FAKE_RULE in self._active_ids
        needs_fake = rule_id == TRACE_RULE and self._operator.fake_kernel == "registered"
        if needs_fake and not is_fake_checked:
            selector.probe_fake_kernel(worker, self.settings, accepted)
        calls = accepted
        has_memory_finding = self._has_finding(*_MEMORY_WRITE_ERRORS, *OUT_OF_BOUNDS_ACCESSES)
        if has_memory_finding and rule_id != MEMORY_RULE:
            calls = selector.select_safe_calls(accepted, self.input_search.round.suspects)
            if unsafe_count := len(accepted) - len(calls):
                excluded = Counter({MISUSES_MEMORY: unsafe_count})
                campaign.findings.add_statistics(RunStatistics(excluded=excluded))
        # If no other rule reports a wrong fake kernel, and no setting accepts it, tracing must.
        is_fake_covered = is_fake_checked or self._limits.skips_rule(FAKE_RULE)
        return selector.select_checkable_calls(rule_id, calls, is_fake_covered)

    def _has_finding(self, *aspects: str) -> bool:
        return any(campaign.has_finding(*aspects) for campaign in self.campaigns.values())

    def build_results(self, target_name: str) -> list[Result]:
        findings = {rule_id: campaign.findings for rule_id, campaign in self.campaigns.items()}
        search = self.input_search if self._round_count else None
        builder = ResultBuilder(
            target_name, self.name, self._limits, self.settings, findings, search
        )
        results = builder.build_results(self._reported_ids)
        if results:
            results[0].constraints = self._survey.describe_constraints()
        if not self._is_validation_covered and (
            unchecked := self._validator.learner.list_unchecked_constraints()
        ):
            count = format_count(len(unchecked), "constraint")
            for result in results:
                if result.rule == MEMORY_RULE and not result.reason:
                    result.reason = (
                        f"the kernel does not check {count}: add --rule {VALIDATION_RULE_ID}"
                    )
        return results
