"""Experiments that try to refute a constraint which the kernel does not check.

A fault on valid calls can coincide with the violation of some condition. The condition is a
constraint only if calls fail just beyond its boundary, whichever side is edited, and not at it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from opconform.fuzz.operators.calls import Call
from opconform.fuzz.operators.constraints.bounds import Bound
from opconform.fuzz.operators.constraints.relations import (
    FURTHER,
    LIMIT_EDIT,
    WITH_EQUAL_INTEGERS,
    Comparison,
    Constraint,
)
from opconform.fuzz.operators.constraints.repair import repair_call
from opconform.fuzz.operators.corpus import has_no_empty_tensor
from opconform.fuzz.operators.integers import (
    SCALAR_AXIS,
    estimate_cost,
    get_integers,
    replace_integers,
)

Verdict = Literal["clean", "rejected", "failed", "unknown"]
"""Failed stands for a crash or a memory error, and unknown for a call that is too slow."""
CallRunner = Callable[[Call], Verdict]
_MIN_SENSITIVE_CALLS = 2
_MAX_OTHER_CALLS = 4
_MAX_FAILING_BOUNDARY_SHARE = 1 / 3
_MIN_FAILING_VIOLATION_SHARE = 1 / 2
_MIN_SCORE = 0.45
_INDIRECT_EVIDENCE_WEIGHT = 0.7
_MIN_FIXED_SIZE_SCORE = 0.8
_MAX_ELEMENTS = 2**14


class Confirmation(NamedTuple):
    constraint: Constraint
    score: float
    """The share of the experiments whose outcome the constraint predicts."""
    witness: Call
    """The smallest failing call that violates this constraint alone."""


class Experimenter:
    def __init__(self, known: Sequence[Constraint], run_call: CallRunner) -> None:
        """Every call that is given to `run_call` meets the `known` constraints."""
        self._known, self._run_call = known, run_call

    def _complete_call(self, call: Call | None, constraint: Constraint, holds: bool) -> Call | None:
        """Make `call` meet the known constraints, while `constraint` `holds` or does not."""

        def is_allowed(edited: Call) -> bool:
            return constraint.holds(edited) == holds

        if not (call and estimate_cost(call)[0] <= _MAX_ELEMENTS and is_allowed(call)):
            return None
        assumed = list(self._known)
        # Indices are often out of range in both directions, and either alone would make them fail.
        if isinstance(constraint, Bound) and constraint.is_upper:
            assumed.append(Bound(constraint.elements, ">=", 0))
        call = repair_call(call, assumed, is_allowed)
        return call if call and estimate_cost(call)[0] <= _MAX_ELEMENTS else None

    def _run_until_accepted(
        self, calls: Iterable[Call | None], constraint: Constraint
    ) -> tuple[Call, Verdict] | None:
        """Return the first of `calls` that meets `constraint` and is not rejected."""
        for option in calls:
            call = self._complete_call(option, constraint, True)
            if call and (verdict := self._run_call(call)) in ("clean", "failed"):
                return call, verdict
        return None

    def find_clean_repair(self, constraint: Constraint, call: Call) -> Call | None:
        """Return the failing `call` edited to meet `constraint`, if it then runs cleanly."""
        outcome = self._run_until_accepted(constraint.list_repairs(call), constraint)
        return outcome[0] if outcome and outcome[1] == "clean" else None

    def avoids_failure(self, constraint: Constraint, call: Call) -> bool:
        """Return whether the failing `call` is rejected once it meets `constraint`, or cannot."""
        repairs = (
            self._complete_call(repair, constraint, True)
            for repair in constraint.list_repairs(call)
        )
        repaired = next(filter(None, repairs), None)
        return repaired is None or self._run_call(repaired) == "rejected"

    def list_violations(self, constraint: Constraint, call: Call) -> Iterator[tuple[str, Call]]:
        """Yield the calls next to the boundary `call` that violate `constraint` alone."""
        for name, edited in constraint.list_violations(call):
            if violation := self._complete_call(edited, constraint, False):
                yield name, violation

    def _fails_above_minimum(self, constraint: Constraint, call: Call) -> bool:
        """Return whether larger sizes than a fixed minimum fail too, as with a block size."""
        if not (isinstance(constraint, Comparison) and isinstance(constraint.right, int)):
            return False
        if constraint.left.kind != "size":
            return False
        term, sizes = constraint.left, range(constraint.right + 1, constraint.right + 4)
        edits = [term.assign(call, size) for size in sizes]
        edits += [term.assign_equal_integers(call, size, constraint.right) for size in sizes]
        larger_calls = (self._complete_call(edit, constraint, True) for edit in edits)
        return any(self._run_call(larger) == "failed" for larger in larger_calls if larger)

    def _run_violations(
        self, constraint: Constraint, call: Call
    ) -> Iterator[tuple[str, Call, Verdict]]:
        accepted_names = set()
        for name, violation in self.list_violations(constraint, call):
            # An edit of several integers has side effects, and is only for passing a check.
            if name.removesuffix(WITH_EQUAL_INTEGERS) not in accepted_names:
                verdict = self._run_call(violation)
                if verdict != "rejected":
                    accepted_names.add(name)
                yield name, violation, verdict

    def confirm_constraint(
        self, constraint: Constraint, repaired: Call, valid_calls: Sequence[Call]
    ) -> Confirmation | None:
        """Test `constraint` near `repaired`, at other sizes, and near some `valid_calls`."""
        starts = [repaired, *_list_resized_calls(repaired), *valid_calls[:_MAX_OTHER_CALLS]]
        boundaries: list[Call] = []
        failing_count = 0
        for start in starts:
            options = filter(None, constraint.list_boundary_calls(start))
            non_empty = (call for call in options if has_no_empty_tensor(call))
            outcome = self._run_until_accepted(non_empty, constraint)
            if outcome and outcome[1] == "failed":
                failing_count += 1
                if failing_count > _MAX_FAILING_BOUNDARY_SHARE * len(starts):
                    return None
            elif outcome and outcome[0] not in boundaries:
                boundaries.append(outcome[0])
        boundary_count = failing_count + len(boundaries)
        if failing_count > _MAX_FAILING_BOUNDARY_SHARE * boundary_count:
            return None
        if any(self._fails_above_minimum(constraint, boundary) for boundary in boundaries[:2]):
            return None
        verdicts: dict[str, list[Verdict]] = defaultdict(list)
        witnesses: list[Call] = []
        limits: list[object] = []
        for boundary in boundaries:
            outcomes = list(self._run_violations(constraint, boundary))
            # A call on which no minimal violation fails may not access the memory at all.
            failing = [
                call for name, call, verdict in outcomes if verdict == "failed" and name != FURTHER
            ]
            if failing:
                limits.append(constraint.evaluate_limit(boundary))
                witnesses += failing
                for name, _, verdict in outcomes:
                    verdicts[name].append(verdict)
        # A relation to another argument must show at different values of that argument.
        sensitive_count = len(limits) if None in limits else len(set(limits))
        if sensitive_count < _MIN_SENSITIVE_CALLS or _is_refuted(verdicts):
            return None
        all_verdicts = [verdict for group in verdicts.values() for verdict in group]
        score = len(limits) / boundary_count * _get_failing_share(all_verdicts)
        # A tensor that is too small fails below any fixed size, but only for some other sizes.
        is_fixed_size = isinstance(constraint, Comparison) and isinstance(constraint.right, int)
        # Likewise an index fails above some fixed value, but only for some sizes.
        is_fixed_size |= isinstance(constraint, Bound) and constraint.is_upper and None in limits
        if score < (_MIN_FIXED_SIZE_SCORE if is_fixed_size else _MIN_SCORE):
            return None
        # If the limit only ever changed together with other integers, one of those may be it.
        is_limit_isolated = any(
            name.startswith(LIMIT_EDIT)
            and not name.endswith(WITH_EQUAL_INTEGERS)
            and "failed" in group
            for name, group in verdicts.items()
        )
        if None not in limits and not is_limit_isolated:
            score *= _INDIRECT_EVIDENCE_WEIGHT
        return Confirmation(constraint, score, min(witnesses, key=estimate_cost))


def _get_failing_share(verdicts: Sequence[Verdict]) -> float:
    """Return the share of the accepted calls that failed, or 1 if none was accepted."""
    failed_count, clean_count = verdicts.count("failed"), verdicts.count("clean")
    return failed_count / (failed_count + clean_count) if clean_count else 1.0


def _is_refuted(verdicts: dict[str, list[Verdict]]) -> bool:
    # If the kernel rejects the values further out, its own check admits the nearest as valid.
    if set(verdicts.get(FURTHER, ())) == {"rejected"} and "failed" in verdicts["edit"]:
        return True
    return any(
        _get_failing_share(group) <= _MIN_FAILING_VIOLATION_SHARE for group in verdicts.values()
    )


def _list_resized_calls(call: Call) -> Iterator[Call]:
    """Yield `call` with other sizes. One value changes at a time, wherever it occurs."""
    integers = {
        position: value
        for position, value in get_integers(call).items()
        if position[1] >= SCALAR_AXIS
    }
    sizes = sorted({value for (_, axis), value in integers.items() if axis >= 0}, reverse=True)
    for size, increment in zip(sizes[:3] * 3, (1, 3, 2), strict=False):
        changes = {
            position: size + increment
            for position, value in integers.items()
            if value == size and (position[1] >= 0 or size > 1)
        }
        yield replace_integers(call, changes)
