"""Finding out which code checks each constraint, by violating one at a time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice

from opconform.conformance.ops.rules.survives import ACCEPTED, REJECTED
from opconform.conformance.ops.validity import CallValidator
from opconform.fuzz.operators.calls import Call
from opconform.fuzz.operators.constraints.invariants import list_invariants
from opconform.fuzz.operators.constraints.relations import Constraint
from opconform.fuzz.operators.corpus import has_no_empty_tensor
from opconform.fuzz.workers.worker import Worker

CHECKED_BY_KERNEL = "checked by the kernel"
CHECKED_BY_FAKE = "checked by the fake kernel"
NOT_CHECKED = "not checked"
STATED = "stated in settings"
FAILED = "failed"
_MIN_CALLS = 20
_MAX_CALLS = 200
_MAX_INVARIANTS = 48
_STARTING_CALL_COUNT = 2


class ConstraintSurvey:
    def __init__(self, validator: CallValidator) -> None:
        self.checked: dict[Constraint, str] = {}
        """The evidence on each constraint whose violations are all rejected."""
        self.outcome_counts: Counter[str] = Counter()
        self.unexplained: list[Call] = []
        """The calls of the last run that failed, and that violate no constraint."""
        self.passing_calls: list[Call] = []
        """Those of the last run that were rejected, or that ran cleanly."""
        self._validator = validator

    def run(self, worker: Worker, valid_calls: Sequence[Call], mutants: Sequence[Call]) -> None:
        """Violate each constraint that is stated or that `valid_calls` suggest. Run `mutants`."""
        validator, learner = self._validator, self._validator.learner
        calls = list(filter(has_no_empty_tensor, valid_calls))
        invariants: list[Constraint] = []
        if len(calls) >= _MIN_CALLS:
            invariants = list_invariants(calls[:: len(calls) // _MAX_CALLS + 1])
            invariants = [item for item in invariants if all(map(item.holds, calls))]
        self.checked, self.unexplained, self.passing_calls = {}, [], []
        for constraint in dict.fromkeys((*validator.stated, *invariants[:_MAX_INVARIANTS])):
            if constraint not in learner.witnesses and (evidence := self._test(worker, constraint)):
                self.checked[constraint] = evidence
        for mutant in mutants:
            self._run_call(worker, mutant)

    def _list_violations(self, worker: Worker, constraint: Constraint) -> Iterator[Call]:
        learner = self._validator.learner
        experimenter = learner.create_experimenter(worker, ignored=constraint)
        boundaries = (
            boundary
            for call in learner.sample
            for boundary in islice(constraint.list_boundary_calls(call), 1)
            if boundary
        )
        groups = (
            [call for _, call in experimenter.list_violations(constraint, boundary)]
            for boundary in boundaries
        )
        for group in islice(filter(None, groups), _STARTING_CALL_COUNT):
            yield from group

    def _test(self, worker: Worker, constraint: Constraint) -> str:
        """Return the code that rejects all violations of `constraint`, or an empty string."""
        validator, evidence = self._validator, ""
        is_stated = constraint in validator.stated
        for call in self._list_violations(worker, constraint):
            outcome = self._run_call(worker, call)
            if outcome is None:
                continue
            if outcome == FAILED and is_stated:
                validator.learner.add_constraint(constraint, call)
            if outcome == REJECTED:
                evidence = evidence or CHECKED_BY_KERNEL
            elif (
                outcome == ACCEPTED
                and validator.inspector.run_prechecks(worker, [call])[0].fake_error
            ):
                evidence = CHECKED_BY_FAKE
            elif outcome == FAILED or not is_stated:
                return ""
            else:
                evidence = STATED
        return evidence

    def _run_call(self, worker: Worker, call: Call) -> str | None:
        """Run `call` and count its outcome, which is None if it is too slow or excluded."""
        verdict = self._validator.learner.run_call(worker, call)
        outcome = {"clean": ACCEPTED, "rejected": REJECTED, "failed": FAILED}.get(verdict)
        if outcome == FAILED and not self._validator.explain_failure(worker, call):
            self.unexplained.append(call)
        elif outcome:
            self.outcome_counts[outcome] += 1
            self.passing_calls += [] if outcome == FAILED else [call]
        return outcome

    def describe_constraints(self) -> dict[str, str]:
        """Return the evidence on each constraint, by its text."""
        validator = self._validator
        evidence = dict.fromkeys(validator.learner.list_unchecked_constraints(), NOT_CHECKED)
        for constraint, reason in validator.learner.assumptions.items():
            evidence.setdefault(constraint, reason)
        for constraint in (*validator.stated, *self.checked):
            evidence.setdefault(constraint, self.checked.get(constraint, STATED))
        return {str(constraint): source for constraint, source in evidence.items()}
