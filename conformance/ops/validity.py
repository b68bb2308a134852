"""The decision whether a call is valid, from all the evidence on one operator."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from opconform.conformance.ops.inference import ConstraintLearner
from opconform.conformance.ops.inspection import CallInspector, Precheck
from opconform.fuzz.cases import encode_json
from opconform.fuzz.operators.calls import Call, OperatorSchema, Slot
from opconform.fuzz.operators.constraints.bounds import Bound
from opconform.fuzz.operators.constraints.opaque import (
    CONSISTENT_ARGUMENTS,
    FAKE_KERNEL_CHECK,
    PRECONDITION_CHECK,
)
from opconform.fuzz.operators.constraints.parsing import parse_constraints
from opconform.fuzz.operators.constraints.relations import Constraint
from opconform.fuzz.operators.constraints.repair import meets_constraints, repair_call
from opconform.fuzz.operators.constraints.terms import INDEX_DTYPES, replace_values
from opconform.fuzz.operators.contents import compute_unrounded_values
from opconform.fuzz.operators.corpus import Corpus, make_contiguous
from opconform.fuzz.operators.limits import OperatorLimits
from opconform.fuzz.operators.size_groups import SizeGroup, group_equal_sizes
from opconform.fuzz.outcomes import Failed
from opconform.fuzz.source import Source
from opconform.fuzz.workers.worker import Worker

INVALID = "the call is invalid"
"""The reason for which such a call is discarded."""
# A fake kernel that rejects nearly everything is at fault itself, and says nothing on validity.
_MIN_CALLS_ACCEPTED_BY_FAKE = 10
_MAX_CALLS_REJECTED_UNTIL_TRUSTED = 150
_CALLS_UNTIL_FAKE_IS_SKIPPED = 20


class Screening(NamedTuple):
    """The validity of a call that the kernel has accepted."""

    invalidity: str = ""
    """Why it is invalid, as an error message that can guide the search."""
    is_suspect: bool = False
    """It has a memory error that no constraint explains."""
    accessed_slot: Slot | None = None
    has_failed: bool = False


class CallValidator:
    def __init__(
        self, operator: OperatorSchema, limits: OperatorLimits, examples: Sequence[Call]
    ) -> None:
        uses_fake_kernel = operator.fake_kernel == "registered" and not limits.precondition
        self.inspector = CallInspector(limits.precondition, uses_fake_kernel)
        self._operator, self._limits = operator, limits
        self._defaults = {
            parameter.name: parameter.default
            for parameter in operator.parameters
            if parameter.kind in ("int", "str") and parameter.default is not None
        }
        self._examples = [*map(self._add_defaults, examples)]
        self.learner = ConstraintLearner(self.inspector, limits, self._examples)
        self.stated = [
            constraint
            for text in limits.constraints
            for constraint in parse_constraints(text, operator)
        ]
        self.has_memory_errors = False
        self.needs_fake_results = True
        """A rule runs the fake kernel on every accepted call, so a precheck costs nothing more."""
        self.has_precondition = bool(limits.precondition)
        """It then decides validity, and inferred constraints only guide the search."""
        self._invalid_keys: set[bytes] = set()
        self._fake_accepted_count = 0
        self._fake_rejected_keys: set[bytes] = set()
        self._trusts_fake_kernel = False
        for constraint in self.stated:
            self.learner.add_constraint(constraint)

    @property
    def evidence_count(self) -> int:
        """A number that grows whenever a call that was taken to be valid may prove invalid."""
        return (
            len(self.learner.constraints) + len(self._invalid_keys) + int(self._trusts_fake_kernel)
        )

    @property
    def deciding_constraints(self) -> Sequence[Constraint]:
        """The constraints whose violation makes a call invalid."""
        return self.stated if self.has_precondition else self.learner.constraints

    def _add_defaults(self, call: Call) -> Call:
        """Return `call` with the defaults to which a constraint may apply made explicit."""
        if self._defaults.keys() <= call.arguments.keys():
            return call
        return self._operator.order_arguments(Call(call.operator, self._defaults | call.arguments))

    def constrain_call(self, call: Call, source: Source | None = None) -> Call | None:
        """Return `call` edited to meet the settings and the constraints, or None."""
        limited = self._limits.constrain_call(call)
        constraints = self.deciding_constraints
        # With a precondition, half of the candidates may still reach the valid calls beyond these.
        if self.has_precondition and source and source.chance(0.5):
            constraints = self.learner.constraints
        if not (limited and constraints):
            return limited
        explicit = self._add_defaults(limited)
        repaired = repair_call(explicit, constraints, source=source)
        if repaired is explicit:
            return limited
        return repaired if repaired and self._limits.constrain_call(repaired) == repaired else None

    def prepare(self, worker: Worker, corpus: Corpus) -> None:
        """Run the experiments that must precede the search."""

    def generate_calls(self, source: Source, count: int) -> list[Call] | None:
        """Generate up to `count` valid calls, or return None to leave that to the search."""
        return None

    @property
    def ranges(self) -> dict[str, tuple[float, float]]:
        """By argument name, the bounds on its values that follow from the examples."""
        return {}

    def list_size_groups(self, call: Call) -> list[SizeGroup]:
        """Return the groups of integers of the valid `call` that may change together."""
        return group_equal_sizes(call)

    def is_known_invalid(self, call: Call) -> bool:
        """Return whether the evidence so far shows `call` to be invalid, without running it."""
        if not self.evidence_count or (call := self._add_defaults(call)) in self._examples:
            return False
        key = encode_json(call)
        is_rejected_by_fake = self._trusts_fake_kernel and key in self._fake_rejected_keys
        is_recorded = is_rejected_by_fake or key in self._invalid_keys
        return is_recorded or not meets_constraints(call, self.deciding_constraints)

    @property
    def _skips_prechecks(self) -> bool:
        """Whether the fake kernel has accepted so many calls that only failing ones need it."""
        has_doubts = self.has_precondition or self.has_memory_errors or self._fake_rejected_keys
        is_settled = self._fake_accepted_count >= _CALLS_UNTIL_FAKE_IS_SKIPPED and not has_doubts
        return is_settled and not self.needs_fake_results

    def screen_calls(self, worker: Worker, calls: Sequence[Call]) -> list[Screening]:
        """Return the validity of each of the accepted `calls`, and learn from their failures."""
        calls = [*map(self._add_defaults, calls)]
        inspections = self.inspector.screen_calls(worker, calls, self.has_memory_errors)
        prechecks = [Precheck()] * len(calls)
        if not self._skips_prechecks:
            prechecks = self.inspector.run_prechecks(worker, [*map(_remove_layouts, calls)])
        screenings = []
        for call, inspection, precheck in zip(calls, inspections, prechecks, strict=True):
            has_failed = inspection.verdict == "failed"
            if has_failed and (constraint := self.explain_failure(worker, call)):
                screenings.append(Screening(f"{constraint} is false", has_failed=True))
            elif has_failed and self.inspector.inspect_call(worker, call).verdict == "failed":
                screenings.append(Screening("", True, inspection.slot))
            else:
                screenings.append(Screening(self._find_invalidity(call, precheck)))
        return screenings

    def add_valid_calls(self, worker: Worker, calls: Iterable[Call]) -> None:
        """Give the learner `calls` as a sample, and let it probe the operator near them."""
        for call in calls:
            if not self.is_known_invalid(call):
                self.learner.add_valid_call(self._add_defaults(call))
        for call in self.learner.probe_operator(worker):
            self.explain_failure(worker, call)

    @property
    def index_tensor_names(self) -> list[str]:
        """The arguments with a column of indices, which are no data even if floating-point."""
        bounds = [known for known in self.learner.constraints if isinstance(known, Bound)]
        return [bound.elements.slot[0] for bound in bounds if bound.elements.column is not None]

    def pin_indices(self, call: Call) -> Call:
        """Make the indices of `call` literal, so that a rule that draws other values keeps them."""
        if not (self.learner.witnesses or self.stated):
            return call
        names = self.index_tensor_names
        for slot, operand in call.operands.items():
            is_index = operand.dtype in INDEX_DTYPES or slot[0] in names
            if is_index and operand.numel and not operand.layout:
                call = replace_values(call, slot, compute_unrounded_values(operand).real) or call
        return call

    def _find_invalidity(self, call: Call, precheck: Precheck) -> str:
        """Record the `precheck` of a `call` with no memory error, and return why it is invalid."""
        is_allowed = self.learner.is_allowed(FAKE_KERNEL_CHECK)
        if precheck.fake_error:
            self._fake_rejected_keys.add(encode_json(call))
        elif _is_substantial(call):
            self._fake_accepted_count += 1
        if is_allowed and self._fake_rejected_keys:
            self._trusts_fake_kernel = self._fake_accepted_count >= _MIN_CALLS_ACCEPTED_BY_FAKE
        if call not in self._examples:
            if not precheck.meets_precondition:
                return "the precondition is false"
            is_searching = len(self._fake_rejected_keys) <= _MAX_CALLS_REJECTED_UNTIL_TRUSTED
            if precheck.fake_error and is_allowed and (self._trusts_fake_kernel or is_searching):
                return precheck.fake_error
            if self.is_known_invalid(call):
                return INVALID
        return ""

    def explain_failure(
        self, worker: Worker, call: Call, crash: Failed | None = None
    ) -> Constraint | None:
        """Return a constraint that the failing `call` violates, learning one if necessary.

        `crash` is how it has failed, if it has crashed, which it may not do again.
        """
        if (call := self._add_defaults(call)) in self._examples:
            return None
        call = _remove_layouts(call)
        if not (constraint := self._find_violated_constraint(worker, call)):
            return None
        self._invalid_keys.add(encode_json(call))
        if crash and not self.learner.witnesses:
            self.inspector.record_failure(call, crash)
            self.learner.add_constraint(constraint, call)
        return constraint

    def _find_violated_constraint(self, worker: Worker, call: Call) -> Constraint | None:
        learner = self.learner
        if violated := [known for known in self.deciding_constraints if not known.holds(call)]:
            # A stated constraint or an inferred rank may have no failing call yet.
            has_witness = any(known in learner.witnesses for known in violated)
            if not has_witness and self.inspector.inspect_call(worker, call).verdict == "failed":
                learner.add_constraint(violated[0], call)
            return violated[0]
        (precheck,) = self.inspector.run_prechecks(worker, [call])
        if precheck.fake_error and self._skips_prechecks:
            self._find_invalidity(call, precheck)
        inspection = self.inspector.inspect_call(worker, call)
        has_failed = inspection.verdict == "failed"
        self.has_memory_errors |= has_failed
        if self.has_precondition and precheck.meets_precondition:
            return None
        is_unexplained = has_failed and meets_constraints(call, learner.constraints)
        inferred = learner.infer_constraint(worker, call, inspection) if is_unexplained else None
        # A memory error is evidence too, so less is needed on the fake kernel.
        trusts_fake = self._trusts_fake_kernel or (
            has_failed and self._fake_accepted_count and learner.is_allowed(FAKE_KERNEL_CHECK)
        )
        opaque: Constraint
        if self.has_precondition:
            opaque = PRECONDITION_CHECK
        elif inferred:
            return inferred
        elif precheck.fake_error and trusts_fake:
            opaque = FAKE_KERNEL_CHECK
        elif has_failed and learner.lacks_validity_evidence(worker, call):
            opaque = CONSISTENT_ARGUMENTS
        else:
            return None
        learner.add_constraint(opaque, call if has_failed else None)
        return opaque

    def stays_valid(self, worker: Worker, original: Call, call: Call) -> bool:
        """Return whether `call`, shrunk from the valid `original`, has no evidence against it."""
        original, call = (_remove_layouts(self._add_defaults(item)) for item in (original, call))
        before, after = self.inspector.run_prechecks(worker, [original, call])
        if not after.meets_precondition or (after.fake_error and not before.fake_error):
            return False
        if not self.has_memory_errors:
            return True
        # A kernel that trusts its arguments also runs with ranks that no caller would pass.
        operands = original.operands
        for slot, operand in call.operands.items():
            if (
                len(operands) > 1
                and slot in operands
                and len(operand.sizes) != len(operands[slot].sizes)
            ):
                return False
        if self.inspector.inspect_call(worker, original).verdict == "failed":
            return not self.learner.violates_opaque(worker, call)
        return self.inspector.inspect_call(worker, call).verdict != "failed"


class SpecifiedValidator(CallValidator):
    """For a kernel that gets only the calls that its specification accepts, all of them valid."""

    def add_valid_calls(self, worker: Worker, calls: Iterable[Call]) -> None:
        for call in calls if not self.learner.sample else ():
            self.learner.add_valid_call(call)

    def explain_failure(
        self, worker: Worker, call: Call, crash: Failed | None = None
    ) -> Constraint | None:
        return None


def _is_substantial(call: Call) -> bool:
    """Return whether `call` has a tensor of several elements, or no tensor, and no empty one."""
    element_counts = [operand.numel for operand in call.operands.values()] or [2]
    return min(element_counts) > 0 and max(element_counts) > 1


def _remove_layouts(call: Call) -> Call:
    """Return `call` in contiguous tensors, since no layout makes a call invalid."""
    operands = call.operands.values()
    has_layout = any(operand.layout or operand.storage_slot for operand in operands)
    return make_contiguous(call) if has_layout else call
