"""The `dispatch.*` rules about the arguments and results of a call."""

from typing import Any

from opconform.conformance.dispatch.call_examples import CALL_SCENARIOS
from opconform.conformance.dispatch.checks import ProgramCheck
from opconform.conformance.dispatch.contract import Called
from opconform.conformance.dispatch.examples import SCENARIO_KIND, Scenario
from opconform.conformance.dispatch.function_programs import extend_to_function_registries
from opconform.conformance.dispatch.programs import (
    BASIC_METHODS,
    CALL_RAN,
    CALL_REFUSED,
    REJECTED_CALL,
    build_program_cases,
    expect_registrations_accepted,
)
from opconform.fuzz.cases import FixedCases
from opconform.fuzz.generators.dispatch import calls, functions
from opconform.fuzz.generators.dispatch.steps import (
    CallStep,
    DefineStep,
    Program,
    RegisterStep,
    Value,
)
from opconform.fuzz.rule import define_rule
from opconform.reference_impl import Argument, parse_schema

_BINDING = "PyTorch: createStackForSchema in torch/csrc/jit/python/pybind_utils.h"
_BOXING = "PyTorch: aten/src/ATen/core/boxing/KernelFunction.h"
# The generated programs have three steps: a definition, a registration and a call.
_CALL_STEP_NUMBER = 3


@define_rule(
    "dispatch.call-examples",
    "example",
    cases=FixedCases(SCENARIO_KIND, lambda: CALL_SCENARIOS),
    needs=BASIC_METHODS,
    rests_on=_BINDING,
)
def check_call_examples(case: Scenario, _: Any) -> ProgramCheck:
    """The rarer types take their own values and no others, a redispatch keeps keywords, and a
    kernel needs a real key and name."""
    return ProgramCheck(case.program, dict(enumerate(case.expected, 1)))


def _build_echo_check(program: Program, target: Any) -> ProgramCheck:
    """Build the check for a `program` whose kernel returns some of the arguments it received."""
    define, register, call = program.steps
    assert isinstance(define, DefineStep)
    assert isinstance(register, RegisterStep)
    assert isinstance(call, CallStep)
    parameters = parse_schema(define.schema).arguments
    keywords = dict(call.keywords)
    values = [*call.arguments]
    for parameter in parameters[len(call.arguments) :]:
        values.append(keywords.get(parameter.name, _get_default(parameter)))
    results = [
        _expand_shorthand(parameters[index], values[index]) for index in register.kernel.returns
    ]
    expected = expect_registrations_accepted(program, target)
    expected[_CALL_STEP_NUMBER] = Called(("echo",), results)
    return ProgramCheck(program, expected)


def _expand_shorthand(argument: Argument, value: Value) -> Value:
    """Return `value` as the kernel receives it.

    The generator passes the integer 3 for types that an integer converts to, such as `float` or a
    sized list.
    """
    return calls.INTEGER_CONVERSIONS.get(str(argument.type), value) if value == 3 else value


def _get_default(argument: Argument) -> Value:
    return list(argument.default) if isinstance(argument.default, tuple) else argument.default


@extend_to_function_registries(functions.generate_echo_call)
@define_rule(
    "dispatch.values-arrive-and-return",
    "law",
    cases=build_program_cases(calls.generate_unboxed_call),
    needs=BASIC_METHODS,
    rests_on=_BINDING,
    reaches=(CALL_RAN,),
)
def check_values_arrive_and_return(program: Program, target: Any) -> ProgramCheck:
    """Values given by position, by keyword or by default reach a function or a functor, and its
    results reach the caller. A whole number serves for a float or a sized list. A function
    registry may reject an unusual value, but never changes one."""
    return _build_echo_check(program, target)


@define_rule(
    "dispatch.boxed-call-carries-values",
    "law",
    cases=build_program_cases(calls.generate_boxed_call),
    needs=("define", "register", "call_boxed"),
    rests_on=_BOXING,
    reaches=(CALL_RAN,),
)
def check_boxed_call_carries_values(program: Program, target: Any) -> ProgramCheck:
    """A boxed call replaces the arguments on its stack with the kernel's results."""
    return _build_echo_check(program, target)


@define_rule(
    "dispatch.boxed-kernel-carries-values",
    "law",
    cases=build_program_cases(calls.generate_boxed_kernel_call),
    needs=("define", "register_boxed", "call", "call_boxed"),
    rests_on=_BOXING,
    reaches=(CALL_RAN,),
)
def check_boxed_kernel_carries_values(program: Program, target: Any) -> ProgramCheck:
    """A boxed kernel finds every argument on its stack, and what it leaves there is the result."""
    return _build_echo_check(program, target)


@define_rule(
    "dispatch.bad-call-is-refused",
    "law",
    cases=build_program_cases(calls.generate_invalid_call),
    needs=BASIC_METHODS,
    rests_on=_BINDING,
    reaches=(CALL_REFUSED,),
)
def check_bad_call_is_rejected(program: Program, target: Any) -> ProgramCheck:
    """A call with a value missing, surplus, misnamed or of the wrong type runs no kernel."""
    expected = expect_registrations_accepted(program, target)
    expected[_CALL_STEP_NUMBER] = REJECTED_CALL
    return ProgramCheck(program, expected)


@define_rule(
    "dispatch.wrong-results-are-refused",
    "law",
    cases=build_program_cases(calls.generate_invalid_results),
    needs=BASIC_METHODS,
    rests_on="PyTorch: pushPyOutToStack in torch/csrc/autograd/python_variable.cpp",
    reaches=(CALL_REFUSED,),
)
def check_wrong_results_are_rejected(program: Program, target: Any) -> ProgramCheck:
    """A call fails cleanly if its kernel returns too few results, too many, or a wrong type."""
    expected = expect_registrations_accepted(program, target)
    expected[_CALL_STEP_NUMBER] = Called(("wrong",), None)
    return ProgramCheck(program, expected)
