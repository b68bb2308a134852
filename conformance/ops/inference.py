"""Inference of the constraints that a kernel does not check, from its crashes and memory errors."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

import numpy as np

from opconform.conformance.ops.inspection import CallInspector, Inspection
from opconform.conformance.ops.rank_inference import infer_ranks
from opconform.fuzz.operators.calls import Call
from opconform.fuzz.operators.constraints.bounds import Bound, Sorted, get_limited_elements
from opconform.fuzz.operators.constraints.confirmation import Confirmation, Experimenter, Verdict
from opconform.fuzz.operators.constraints.grouping import select_primary_constraints
from opconform.fuzz.operators.constraints.hypotheses import list_hypotheses, list_probing_calls
from opconform.fuzz.operators.constraints.opaque import (
    CONSISTENT_ARGUMENTS,
    PRECONDITION_CHECK,
    OpaqueConstraint,
    SufficientSize,
    ValuesInRange,
    widen_rows,
)
from opconform.fuzz.operators.constraints.relations import Comparison, Constraint
from opconform.fuzz.operators.constraints.repair import meets_constraints
from opconform.fuzz.operators.constraints.terms import list_terms
from opconform.fuzz.operators.corpus import has_no_empty_tensor
from opconform.fuzz.operators.features import has_extreme_values, score_call
from opconform.fuzz.operators.integers import estimate_cost, get_integers
from opconform.fuzz.operators.limits import OperatorLimits
from opconform.fuzz.workers.worker import Worker

_IGNORED_DIMS = "the kernel ignores further dims"
_OFFSETS = "the values are offsets"
_FAR_OFFSET = 2**12
_MAX_SAMPLE_SIZE = 32
_MAX_SAMPLE_ELEMENTS = 1024
_MAX_REPAIRED_HYPOTHESES = 24
_MAX_REPAIRED_HYPOTHESES_AFTER_CRASH = 8
_MAX_TESTED_HYPOTHESES = 5
_CONCLUSIVE_SCORE = 0.95
_UNCONDITIONAL_ATTEMPTS = 6
_MAX_FAILED_ATTEMPTS = 80
_MAX_MISSES = 3
_PROBING_SAMPLE_SIZES = (3, 16)
_PROBED_CALL_COUNT = 2
_MAX_CRASHES = 600
_MIN_MISSING_CHECKS = 2
_MAX_VARIANT_ELEMENTS = 2**14
_MIN_ROW_WIDTH = 4
_MAX_WITNESSES = 6


class ConstraintLearner:
    def __init__(
        self, inspector: CallInspector, limits: OperatorLimits, examples: Sequence[Call]
    ) -> None:
        self.constraints: list[Constraint] = []
        """Those with a formula, stated or learned, which every valid call meets."""
        self.witnesses: dict[Constraint, list[Call]] = {}
        """For each constraint that is not checked, some failing calls that violate it."""
        self._inspector, self._limits, self._examples = inspector, limits, examples
        self._sample: dict[tuple[int, ...], Call] = {}
        """Valid calls, by their integers."""
        self._failed_attempt_count = 0
        self._failure_counts: Counter[object] = Counter()
        """By the symptom: the aspect, and the tensor that was accessed."""
        self._miss_counts: Counter[Constraint] = Counter()
        """How often each hypothesis has failed to explain a call since the last discovery."""
        self._probing_sample_sizes = list(_PROBING_SAMPLE_SIZES)
        self.assumptions: dict[Constraint, str] = {}
        """The evidence on each constraint whose violation has caused no failure."""

    @property
    def sample(self) -> list[Call]:
        """Some valid calls with different sizes, those most likely to expose a fault first."""
        return sorted(self._sample.values(), key=lambda call: -score_call(call))

    def add_valid_call(self, call: Call) -> None:
        is_small = estimate_cost(call)[0] <= _MAX_SAMPLE_ELEMENTS
        if is_small and has_no_empty_tensor(call) and not has_extreme_values(call):
            self._sample.setdefault(tuple(get_integers(call).values()), call)
            if len(self._sample) > _MAX_SAMPLE_SIZE:
                del self._sample[next(iter(self._sample))]

    def is_allowed(self, constraint: Constraint) -> bool:
        """Return whether neither an example nor the settings contradict `constraint`."""
        is_excluded = not {"*", str(constraint)}.isdisjoint(self._limits.not_constraints)
        return not is_excluded and all(map(constraint.holds, self._examples))

    def add_constraint(self, constraint: Constraint, witness: Call | None = None) -> None:
        """Treat calls that violate `constraint` as invalid. `witness` is one that fails."""
        if witness:
            # The latest is always kept, as it meets the most of the other constraints.
            witnesses = self.witnesses.setdefault(constraint, [])
            del witnesses[_MAX_WITNESSES - 1 :]
            witnesses.append(witness)
        if not isinstance(constraint, OpaqueConstraint) and constraint not in self.constraints:
            self.constraints.append(constraint)
            self._sample = {
                key: call for key, call in self._sample.items() if constraint.holds(call)
            }
            self.renew_attempts()

    def list_unchecked_constraints(self) -> dict[Constraint, Call]:
        """Return each constraint that is not checked, with a failing call that violates it."""
        unchecked: dict[Constraint, Call] = {}
        for constraint, witnesses in self.witnesses.items():
            # A constraint without a formula is superseded if later ones explain all of its calls.
            is_opaque = constraint not in (*self.constraints, PRECONDITION_CHECK)
            for call in witnesses:
                if not is_opaque or meets_constraints(call, self.constraints):
                    unchecked.setdefault(constraint, call)
        return unchecked

    def renew_attempts(self) -> None:
        """Try again to explain the symptoms on which earlier attempts have failed."""
        self._failure_counts.clear()
        self._miss_counts.clear()

    def probe_operator(self, worker: Worker) -> list[Call]:
        """If the sample has grown enough, infer ranks, and return some edits of it that fail."""
        sizes = self._probing_sample_sizes
        if not (sizes and len(self._sample) >= sizes[0]):
            return []
        del sizes[0]
        for constraint in infer_ranks(worker, self._inspector, self.sample):
            self._assume_constraint(constraint, _IGNORED_DIMS)
        return [
            edited
            for call in self.sample[:_PROBED_CALL_COUNT]
            for edited in list_probing_calls(call)
            if meets_constraints(edited, self.constraints)
            if self.run_call(worker, edited) == "failed"
        ]

    def create_experimenter(
        self, worker: Worker, ignored: Constraint | None = None
    ) -> Experimenter:
        known = [constraint for constraint in self.constraints if constraint != ignored]
        return Experimenter(known, partial(self.run_call, worker))

    def run_call(self, worker: Worker, call: Call) -> Verdict:
        """Return the verdict on `call`, which is unknown if the settings exclude it."""
        if self._limits.constrain_call(call) != call:
            return "unknown"
        return self._inspector.inspect_call(worker, call).verdict

    def infer_constraint(
        self, worker: Worker, call: Call, inspection: Inspection
    ) -> Constraint | None:
        """Return the constraint whose violation makes `call` fail, if experiments find one."""
        assert inspection.failure
        if inspection.failure.kind == "crash" and not self._sample:
            return None  # each experiment would cost a process, and none has a valid call to go by
        symptom = inspection.failure.what, inspection.slot
        self._failure_counts[symptom] += 1
        count = self._failure_counts[symptom]
        # A fault on valid calls has no explanation, so attempts become exponentially rarer.
        may_attempt = (
            (count <= _UNCONDITIONAL_ATTEMPTS or count.bit_count() == 1)
            and self._failed_attempt_count < _MAX_FAILED_ATTEMPTS
            and self._inspector.crash_count < _MAX_CRASHES
        )
        if may_attempt:
            if confirmation := self._find_formula(worker, call, inspection):
                self.add_constraint(confirmation.constraint, confirmation.witness)
                self._test_related_bounds(worker, confirmation)
                return confirmation.constraint
            self._failed_attempt_count += 1
        options = sorted(
            self._list_opaque(call, inspection), key=lambda option: option not in self.witnesses
        )
        for option in options:
            if (may_attempt or option in self.witnesses) and self._confirm_opaque(
                worker, option, call
            ):
                self.add_constraint(option, call)
                return option
        return None

    def _test_related_bounds(self, worker: Worker, confirmation: Confirmation) -> None:
        """Test whether the values that `confirmation` limits must be non-negative and sorted."""
        constraint = confirmation.constraint
        elements = get_limited_elements(constraint)
        # The witness is known to access memory through these values.
        repairer = self.create_experimenter(worker, ignored=constraint)
        repaired = elements and repairer.find_clean_repair(constraint, confirmation.witness)
        if not (elements and repaired):
            return
        related_bounds = Bound(elements, ">=", 0), Sorted(elements)
        for related in filter(self.is_allowed, related_bounds):
            if related not in self.constraints:
                experimenter = self.create_experimenter(worker)
                if confirmed := experimenter.confirm_constraint(related, repaired, self.sample):
                    self.add_constraint(related, confirmed.witness)
        values = elements.read_values(repaired)
        if values is not None and values.size > 1 and elements.column is None:
            # Equal offsets delimit empty segments, so they access nothing however large they are.
            far_call = elements.write_values(repaired, np.full_like(values, _FAR_OFFSET))
            if far_call and self.run_call(worker, far_call) == "clean":
                for related in related_bounds:
                    self._assume_constraint(related, _OFFSETS)

    def _assume_constraint(self, constraint: Constraint, evidence: str) -> None:
        if self.is_allowed(constraint) and constraint not in self.constraints:
            self.assumptions[constraint] = evidence
            self.add_constraint(constraint)

    def _find_formula(
        self, worker: Worker, call: Call, inspection: Inspection
    ) -> Confirmation | None:
        sample, experimenter = self.sample, self.create_experimenter(worker)
        repairs = self._list_repairing_hypotheses(experimenter, call, inspection)
        best = None
        for hypothesis, repaired in islice(repairs, _MAX_TESTED_HYPOTHESES):
            confirmation = experimenter.confirm_constraint(hypothesis, repaired, sample)
            if not confirmation or self._depends_on_row_width(worker, confirmation):
                continue
            if not best or confirmation.score > best.score:
                best = confirmation
                if best.score >= _CONCLUSIVE_SCORE:
                    break
        return best

    def _depends_on_row_width(self, worker: Worker, confirmation: Confirmation) -> bool:
        """Return whether an index fails only because the kernel reads its rows in whole blocks."""
        bound, _, witness = confirmation
        slot = self._inspector.inspect_call(worker, witness).slot
        if not (slot and isinstance(bound, Bound)):
            return False
        positions = [term.get_position(witness) for term in list_terms(bound.limit)]
        last_dim = slot, len(witness.operands[slot].sizes) - 1
        if None in positions or last_dim in positions:
            return False  # the width is part of the limit
        return self._is_clean(worker, widen_rows(witness, slot))

    def _is_clean(self, worker: Worker, call: Call | None) -> bool:
        if not (call and meets_constraints(call, self.constraints)):
            return False
        return self.run_call(worker, call) == "clean"

    def _list_repairing_hypotheses(
        self, experimenter: Experimenter, call: Call, inspection: Inspection
    ) -> Iterator[tuple[Constraint, Call]]:
        """Yield the hypotheses whose repair ends the failure of `call`, each with a clean call."""
        sample = self.sample
        hypotheses = (
            hypothesis
            for hypothesis in list_hypotheses(call, sample, inspection.slot)
            if self._miss_counts[hypothesis] < _MAX_MISSES and self.is_allowed(hypothesis)
        )
        is_crash = inspection.failure and inspection.failure.kind == "crash"
        max_count = _MAX_REPAIRED_HYPOTHESES_AFTER_CRASH if is_crash else _MAX_REPAIRED_HYPOTHESES
        for hypothesis in islice(hypotheses, max_count):
            self._miss_counts[hypothesis] += 1
            is_constant = isinstance(hypothesis, Bound | Comparison) and hypothesis.is_fixed_minimum
            if repaired := experimenter.find_clean_repair(hypothesis, call):
                yield hypothesis, repaired
            # A division by 0 may come before the checks that the rest of the call fails.
            elif is_constant and sample and experimenter.avoids_failure(hypothesis, call):
                yield hypothesis, sample[0]

    def _list_opaque(
        self, call: Call, inspection: Inspection
    ) -> Iterator[SufficientSize | ValuesInRange]:
        bounded_slots = {
            constraint.elements.slot
            for constraint in self.constraints
            if isinstance(constraint, Bound) and constraint.is_upper
        }
        options: list[SufficientSize | ValuesInRange] = [
            ValuesInRange(slot) for slot in call.operands if slot not in bounded_slots
        ]
        if inspection.slot:
            options.insert(0, SufficientSize(inspection.slot))
        return filter(self.is_allowed, options)

    def lacks_validity_evidence(self, worker: Worker, call: Call) -> bool:
        """Return whether nothing suggests that the failing `call` is valid.

        That a kernel accepts a call is such evidence, unless it is known to omit several checks.
        """
        subjects = select_primary_constraints(self.list_unchecked_constraints())
        # A constraint without a formula usually stands for several.
        count = sum(2 if isinstance(subject, OpaqueConstraint) else 1 for subject in subjects)
        if count < _MIN_MISSING_CHECKS or not self.is_allowed(CONSISTENT_ARGUMENTS):
            return False
        variants = (
            variant
            for variant in CONSISTENT_ARGUMENTS.list_valid_variants(call)
            if variant != call and estimate_cost(variant)[0] <= _MAX_VARIANT_ELEMENTS
            if meets_constraints(variant, self.constraints)
        )
        return not any(self.run_call(worker, variant) == "clean" for variant in variants)

    def violates_opaque(self, worker: Worker, call: Call) -> bool:
        """Return whether `call` fails, and a known constraint without a formula explains that."""
        if not any(isinstance(known, SufficientSize | ValuesInRange) for known in self.witnesses):
            return False
        inspection = self._inspector.inspect_call(worker, call)
        options = self._list_opaque(call, inspection) if inspection.verdict == "failed" else ()
        return any(
            option in self.witnesses and self._confirm_opaque(worker, option, call)
            for option in options
        )

    def _confirm_opaque(
        self, worker: Worker, option: SufficientSize | ValuesInRange, call: Call
    ) -> bool:
        is_clean = partial(self._is_clean, worker)
        if isinstance(option, SufficientSize):
            # One block may span several narrow rows, so those are no evidence on their own.
            is_narrow = min(call.operands[option.slot].sizes[-1:], default=0) < _MIN_ROW_WIDTH
            is_new = option not in self.witnesses
            if is_new and is_narrow and is_clean(widen_rows(call, option.slot)):
                return False
            for dim in option.list_dims(call):
                if (
                    all(map(is_clean, option.list_enlarged_calls(call, dim)))
                    # Otherwise the kernel's own check admits the size, or it reads whole blocks.
                    and self.run_call(worker, option.make_shortened_call(call, dim)) != "rejected"
                    and not is_clean(option.make_rounded_call(call, dim))
                ):
                    return True
            return False
        zeroed = option.make_zeroed_call(call)
        if not is_clean(zeroed):
            return False
        far_calls = option.list_far_calls(call)
        return option in self.witnesses or any(
            self.run_call(worker, far) == "failed" for far in far_calls
        )
