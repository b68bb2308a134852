"""Helpers that the dispatch rules share for generating programs and their expected outcomes."""

from collections.abc import Callable
from functools import cache
from typing import Any

from opconform.conformance.dispatch.checks import (
    ACCEPTED,
    ExpectedOutcome,
    ProgramCheck,
    SameAsStep,
    run_program,
)
from opconform.conformance.dispatch.contract import Called
from opconform.conformance.dispatch.oracle import ReferenceDispatch
from opconform.fuzz.cases import CaseKind, GeneratedCases
from opconform.fuzz.generators.dispatch.features import extract_program_features
from opconform.fuzz.generators.dispatch.steps import (
    REGISTRATION_STEP_TYPES,
    CallStep,
    FallbackStep,
    FindStep,
    Program,
    RegisterStep,
)
from opconform.fuzz.rule import UnexercisedError
from opconform.fuzz.source import Source
from opconform.reference_impl import DispatchDialect
from opconform.reference_impl.keys import IMPLICIT

ExpectedOutcomes = dict[int, ExpectedOutcome]
BASIC_METHODS = ("define", "register", "call")
# Coverage labels that `ProgramCheck.verify` returns, for the `reaches` of a rule.
CALL_RAN = "call ran"
CALL_REFUSED = "call refused"
REGISTRATION_REFUSED = "registration refused"

REJECTED_CALL = Called((), None)
"""The outcome of a call step that is rejected before any kernel runs."""

_PROGRAM_KIND = CaseKind(Program, extract_program_features)
_QUERY_STEPS = frozenset((CallStep, FindStep))
_DEFAULT_DIALECT = DispatchDialect()


def build_program_cases(generate: Callable[[Source], Program]) -> GeneratedCases[Program]:
    return GeneratedCases(_PROGRAM_KIND, generate)


def get_dialect(target: Any) -> DispatchDialect:
    return getattr(target, "dispatch_dialect", _DEFAULT_DIALECT)


@cache
def _get_oracle(dialect: DispatchDialect) -> ReferenceDispatch:
    return ReferenceDispatch(dialect=dialect)


def build_differential_check(program: Program, target: Any) -> ProgramCheck:
    """Expect each step to have its outcome on the reference, in the dialect of `target`."""
    return ProgramCheck(program, run_program(program, _get_oracle(get_dialect(target))))


def expect_registrations_accepted(program: Program, target: Any) -> ExpectedOutcomes:
    """Return expected outcomes in which every registration in `program` is accepted.

    Raise `UnexercisedError` if the dialect of `target` rejects one, because properties do not apply
    to such a program.
    """
    dialect = get_dialect(target)
    expected: ExpectedOutcomes = {}
    keys = []
    for step_number, step in enumerate(program.steps, 1):
        if type(step) is RegisterStep:
            expected[step_number] = ACCEPTED
            keys.append(step.key)
        elif type(step) in REGISTRATION_STEP_TYPES:
            expected[step_number] = ACCEPTED
            if type(step) is FallbackStep and step.key in dialect.reserved_fallbacks:
                raise UnexercisedError("the runtime reserves this fallback key")
    if not dialect.meta_after_implicit and "Meta" in keys and IMPLICIT in keys:
        raise UnexercisedError("the dialect does not allow both Meta and implicit kernels")
    if not dialect.overrides and "override" in extract_program_features(program):
        raise UnexercisedError("the dialect has no overrides")
    return expected


def expect_repeated_outcomes(program: Program, target: Any) -> ExpectedOutcomes:
    """Expect the second half of the calls and lookups to repeat the outcomes of the first half."""
    query_numbers = [
        step_number
        for step_number, step in enumerate(program.steps, 1)
        if type(step) in _QUERY_STEPS
    ]
    half = len(query_numbers) // 2
    expected = expect_registrations_accepted(program, target)
    for first, repeated in zip(query_numbers[:half], query_numbers[half:], strict=True):
        expected[repeated] = SameAsStep(first)
    return expected
