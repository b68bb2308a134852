"""The `dispatch.*` rules about the legacy form, `registrar.op(schema, function)`."""

from collections.abc import Sequence
from typing import Any

from opconform.conformance.dispatch import examples
from opconform.conformance.dispatch.checks import (
    ACCEPTED,
    REFUSED,
    DeprecationWarningCheck,
    ProgramCheck,
)
from opconform.conformance.dispatch.contract import Called
from opconform.conformance.dispatch.examples import SCENARIO_KIND, Scenario
from opconform.conformance.dispatch.programs import (
    CALL_RAN,
    CALL_REFUSED,
    REGISTRATION_REFUSED,
    REJECTED_CALL,
    ExpectedOutcomes,
    build_program_cases,
    get_dialect,
)
from opconform.fuzz.cases import FixedCases
from opconform.fuzz.generators.dispatch import calls
from opconform.fuzz.generators.dispatch.steps import CallStep, LegacyStep, Program, ReleaseStep
from opconform.fuzz.rule import Rule, define_rule

_TESTS = "PyTorch: aten/src/ATen/core/op_registration/kernel_function_legacy_test.cpp"
_HEADER = "PyTorch: RegisterOperators in aten/src/ATen/core/op_registration/op_registration.h"
_REQUIRED_METHODS = ("register_legacy", "find", "call_boxed")
# Each of these legacy functions returns the sum of its integer arguments plus this offset.
_OFFSETS = {"increment": 1, "decrement": -1, "add": 0}


def _define_example_rule(
    topic: str, statement: str, scenarios: Sequence[Scenario]
) -> Rule[Scenario]:
    """Define the rule `dispatch.legacy-<topic>`, which runs the fixed `scenarios`."""

    def build_check(case: Scenario, _: Any) -> ProgramCheck:
        return ProgramCheck(case.program, dict(enumerate(case.expected, 1)))

    build_check.__doc__ = statement
    decorator = define_rule(
        f"dispatch.legacy-{topic}",
        "example",
        cases=FixedCases(SCENARIO_KIND, lambda: scenarios),
        needs=_REQUIRED_METHODS,
        rests_on=_TESTS,
    )
    return decorator(build_check)


LEGACY_REGISTRATION_RULE = _define_example_rule(
    "registration",
    "A function is called under its own name, until its registrar is released.",
    examples.REGISTRATION_SCENARIOS,
)
LEGACY_RESULTS_RULE = _define_example_rule(
    "results",
    "A function returns no, zero, one, a list of or several results.",
    examples.RESULT_SCENARIOS,
)
LEGACY_ARGUMENTS_RULE = _define_example_rule(
    "arguments", "A function takes tensors, ints and lists of either.", examples.ARGUMENT_SCENARIOS
)
LEGACY_MISMATCHES_RULE = _define_example_rule(
    "mismatches",
    "A function whose arguments or results differ from the schema's is rejected.",
    examples.MISMATCH_SCENARIOS,
)


@define_rule(
    "dispatch.legacy-warns",
    "example",
    cases=FixedCases(SCENARIO_KIND, lambda: examples.REGISTRATION_SCENARIOS[:1]),
    needs=_REQUIRED_METHODS,
    rests_on=_HEADER,
)
def check_legacy_warns(case: Scenario, target: Any) -> DeprecationWarningCheck:
    """The legacy form warns that it is deprecated, unless the dialect says that it does not."""
    return DeprecationWarningCheck(case.program, get_dialect(target).legacy_warns)


@define_rule(
    "dispatch.legacy-chain-is-catch-all",
    "law",
    cases=build_program_cases(calls.generate_legacy_chains),
    needs=("register_legacy", "call_boxed"),
    rests_on=_HEADER,
    reaches=(CALL_RAN, CALL_REFUSED, REGISTRATION_REFUSED),
)
def check_legacy_chain_is_catch_all(program: Program, _: Any) -> ProgramCheck:
    """Each function in a registrar's chain serves tensors of every key, and the chain is accepted
    or rejected as a whole. A bare name takes its schema from the function."""
    expected: ExpectedOutcomes = {}
    # For each registrar, by step number: the function that implements each of its operators.
    active_registrars: dict[int, dict[str, str]] = {}
    for step_number, step in enumerate(program.steps, 1):
        if type(step) is LegacyStep:
            # A link has a bare operator name, or a name followed by a signature.
            links = [(*schema.partition("("), function) for schema, function in step.links]
            signatures_match = all(
                parenthesis + signature_tail in ("", calls.LEGACY_ARITHMETIC[function])
                for _, parenthesis, signature_tail, function in links
            )
            expected[step_number] = ACCEPTED if signatures_match else REFUSED
            active_registrars[step_number] = {
                name: function for name, _, _, function in links if signatures_match
            }
        elif type(step) is ReleaseStep:
            del active_registrars[step.registration_number]
        elif type(step) is CallStep:
            expected[step_number] = REJECTED_CALL
            for functions in active_registrars.values():
                if function := functions.get(step.operator):
                    total = sum(step.arguments[1:]) + _OFFSETS[function]
                    expected[step_number] = Called((function,), [total])
    return ProgramCheck(program, expected)
