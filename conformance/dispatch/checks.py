"""Runs a dispatch program on a target, and checks the outcomes of its steps."""

import warnings
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from msgspec import Struct

from opconform.conformance.dispatch.contract import Called, DispatchTarget, Undo
from opconform.conformance.errors import RefusedError
from opconform.fuzz.generators.dispatch import steps
from opconform.fuzz.generators.dispatch.private_use import uses_private_use
from opconform.fuzz.generators.dispatch.steps import (
    CallStep,
    Program,
    RegistrationStep,
    Step,
    format_value,
)
from opconform.fuzz.rule import InapplicableError, MismatchError

# The outcomes of a registration step.
ACCEPTED = "accepted"
REFUSED = "refused"
StepOutcome = Called | bool | str | list[str] | None
"""The outcome of a call, a lookup, a registration, a table query or a release, in that order."""


class SameAsStep(Struct, frozen=True):
    """An expected outcome: the same outcome as the step `step_number` had."""

    step_number: int


ExpectedOutcome = StepOutcome | SameAsStep | tuple[Called, ...]
"""The expected outcome of a step. A tuple holds the allowed outcomes of a call."""


def run_program(program: Program, target: DispatchTarget) -> dict[int, StepOutcome]:
    """Run `program` on `target`, and then undo all remaining registrations.

    Return the outcomes by step number, counted from 1. A release step has no entry.
    """
    outcomes: dict[int, StepOutcome] = {}
    undo_functions: dict[int, Undo] = {}
    try:
        for step_number, step in enumerate(program.steps, 1):
            # `isinstance` is five times slower on a Struct, and this is the hottest loop.
            if type(step) is steps.ReleaseStep:
                if step.registration_number in undo_functions:
                    undo_functions.pop(step.registration_number)()
                continue
            try:
                result = _run_step(step, target)
            except RefusedError:
                outcomes[step_number] = Called((), None) if type(step) is CallStep else REFUSED
                continue
            if type(step) in steps.REGISTRATION_STEP_TYPES:
                undo_functions[step_number] = result
                outcomes[step_number] = ACCEPTED
            else:
                outcomes[step_number] = [*result] if type(step) is steps.ExplainStep else result
    finally:
        if reset := getattr(target, "reset", None):
            reset()
        else:
            for undo in reversed(undo_functions.values()):
                undo()
    return outcomes


def _run_step(step: Step, target: DispatchTarget) -> Any:
    """Call the method of `target` that executes `step`, which must not be a release."""
    if type(step) is CallStep:
        if step.keys:
            return target.call_with_keys(step.operator, step.keys)
        if step.boxed:
            return target.call_boxed(step.operator, step.arguments)
        return target.call(step.operator, step.arguments, step.keywords)
    if type(step) is steps.RegisterStep:
        if step.kernel.signature:
            return target.register_typed(step.operator, step.key, step.kernel)
        if step.kernel.form == "boxed":
            return target.register_boxed(step.operator, step.key, step.kernel)
        return target.register(step.operator, step.key, step.kernel)
    if type(step) is steps.DefineStep:
        return target.define(step.schema)
    if type(step) is steps.FindStep:
        return target.find(step.operator)
    if type(step) is steps.ExplainStep:
        return target.explain(step.operator, step.keys)
    if type(step) is steps.FallbackStep:
        return target.register_fallback(step.key, step.kernel)
    assert type(step) is steps.LegacyStep
    return target.register_legacy(step.links)


class _CallRecorder:
    """A stub target whose every method returns its own name and arguments."""

    def __getattr__(self, method: str) -> Any:
        return lambda *arguments: (method, arguments)


def convert_to_method_call(step: Step) -> tuple[str, tuple[Any, ...]]:
    """Return the contract method and arguments that execute `step`, which must not be a release."""
    method, arguments = _run_step(step, _CallRecorder())
    return method, arguments


class ProgramCheck(Struct, frozen=True):
    """Checks the outcomes of the steps of `program`.

    `expected` is keyed by step number. A tuple holds alternatives, and a step without an entry may
    have any outcome.
    """

    program: Program
    expected: Mapping[int, ExpectedOutcome]

    def verify(self, target: DispatchTarget) -> set[str]:
        if not self._is_supported(target):
            raise InapplicableError("the adapter does not set has_private_use_keys")
        outcomes = run_program(self.program, target)
        reached = set()
        for step_number, actual in outcomes.items():
            expected = self.expected.get(step_number, actual)
            if type(expected) is SameAsStep:
                expected = outcomes[expected.step_number]
            if type(actual) is Called:
                # Results that compare equal may still differ in type, as 1 and 1.0 do.
                if actual != expected or actual.results:
                    self._assert_outcome(step_number, actual, expected)
                reached.add("call refused" if actual.results is None else "call ran")
                if actual.kernels:
                    reached.add(_format_kernel_label(actual.kernels[-1]))
            elif actual != expected:
                self._assert_outcome(step_number, actual, expected)
            elif actual == REFUSED:
                reached.add("registration refused")
            elif type(actual) is list:
                reached.update(actual)
        return reached

    def make_calls(self, target: DispatchTarget) -> None:
        """Make every call that `verify` may make. None of them depends on a result."""
        if self._is_supported(target):
            run_program(self.program, target)

    def _is_supported(self, target: DispatchTarget) -> bool:
        return getattr(target, "has_private_use_keys", False) or not uses_private_use(self.program)

    def _assert_outcome(self, step_number: int, actual: StepOutcome, expected: Any) -> None:
        """Raise `MismatchError` unless `actual` equals `expected` or one of its alternatives."""
        allowed = expected if type(expected) is tuple else (expected,)
        for outcome in allowed:
            if _are_outcomes_equal(actual, outcome):
                return
        what = _classify_mismatch(self.program.steps[step_number - 1], actual, allowed[0])
        expected_text = " or ".join([_format_outcome(outcome) for outcome in allowed])
        expectation = self.expected[step_number]
        if isinstance(expectation, SameAsStep):
            what = "changed"
            expected_text += f", as at step {expectation.step_number}"
        raise MismatchError(
            what, f"at step {step_number}: {expected_text}", _format_outcome(actual)
        )


@lru_cache(maxsize=256)
def _format_kernel_label(kernel: str) -> str:
    """Return the coverage label for the kernel named `kernel`, without its ` #N` suffix."""
    return f"ran {kernel.partition(' #')[0]}"


def _are_outcomes_equal(actual: StepOutcome, expected: StepOutcome) -> bool:
    if not (type(actual) is Called and type(expected) is Called):
        return actual == expected
    if [*actual.kernels] != [*expected.kernels]:
        return False
    if actual.results is None or expected.results is None:
        return actual.results is expected.results
    # Comparing `repr` distinguishes 1, 1.0 and True, and also 0.0 and -0.0.
    return repr([*actual.results]) == repr([*expected.results])


def _classify_mismatch(step: Step, actual: StepOutcome, expected: StepOutcome) -> str:
    """Return the `what` of the `MismatchError`. Baselines match on these strings."""
    if not (isinstance(actual, Called) and isinstance(expected, Called)):
        if isinstance(step, RegistrationStep):
            return f"registration {actual}"
        return "lookup" if isinstance(step, steps.FindStep) else "table"
    if [*actual.kernels] != [*expected.kernels]:
        return "kernel" if actual.kernels else "call refused"
    if actual.results is None or expected.results is None:
        return "call refused" if actual.results is None else "call accepted"
    return "results"


def _format_outcome(outcome: StepOutcome) -> str:
    if isinstance(outcome, bool):
        return "found" if outcome else "not found"
    if isinstance(outcome, list):
        return ", ".join(outcome)
    if not isinstance(outcome, Called):
        return str(outcome)
    kernel_names = ", then ".join(map(repr, outcome.kernels))
    text = f"{kernel_names} runs" if outcome.kernels else "no kernel runs"
    if outcome.results is None:
        return f"{text}, and the call is refused" if outcome.kernels else "the call is refused"
    if outcome.results:
        text += f" and returns {', '.join(map(format_value, outcome.results))}"
    return text


class DeprecationWarningCheck(Struct, frozen=True):
    """Checks that running `program` issues a `DeprecationWarning` if and only if `expected`."""

    program: Program
    expected: bool

    def verify(self, target: DispatchTarget) -> tuple[str, ...]:
        with warnings.catch_warnings(record=True) as caught_warnings:
            warnings.simplefilter("always")
            run_program(self.program, target)
        warned = any(
            issubclass(warning.category, DeprecationWarning) for warning in caught_warnings
        )
        labels = {False: "no warning", True: "a DeprecationWarning"}
        if warned != self.expected:
            raise MismatchError("warning", labels[self.expected], labels[warned])
        return (labels[warned],)
