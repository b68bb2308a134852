"""The `dispatch.*` rules about registering and releasing.

`ACCEPTED` and `REFUSED` are outcomes of a registration step, and `REJECTED_CALL` is an outcome of a
call step. `CALL_RAN`, `CALL_REFUSED` and `REGISTRATION_REFUSED` are coverage labels.
"""

import re
from typing import Any

from opconform.conformance.dispatch.checks import ACCEPTED, REFUSED, ProgramCheck
from opconform.conformance.dispatch.contract import Called
from opconform.conformance.dispatch.function_programs import extend_to_function_registries
from opconform.conformance.dispatch.programs import (
    BASIC_METHODS,
    CALL_RAN,
    CALL_REFUSED,
    REGISTRATION_REFUSED,
    REJECTED_CALL,
    build_differential_check,
    build_program_cases,
    expect_registrations_accepted,
    expect_repeated_outcomes,
    get_dialect,
)
from opconform.fuzz.generators.dispatch import calls, functions, programs
from opconform.fuzz.generators.dispatch.steps import (
    CallStep,
    DefineStep,
    FindStep,
    Program,
    RegisterStep,
    ReleaseStep,
)
from opconform.fuzz.rule import define_rule

_REGISTRY = "PyTorch: aten/src/ATen/core/dispatch/Dispatcher.h"
# The types that a kernel's `int` matches only if the dialect sets `int_serves_int_likes`: an enum
# in any position, or a SymInt result. A SymInt argument matches in every dialect.
_INT_LIKE_TYPES = re.compile(r"ScalarType|Layout|MemoryFormat|\) -> .*SymInt")
_ORDER_TESTS = "PyTorch: torch/library.h, and commute() in test/test_dispatch.py"


@extend_to_function_registries(functions.generate_lifecycle)
@define_rule(
    "dispatch.lifecycle-agrees",
    "agreement",
    cases=build_program_cases(programs.generate_lifecycle),
    needs=(*BASIC_METHODS, "find"),
    rests_on=_REGISTRY,
    reaches=(CALL_RAN, CALL_REFUSED, REGISTRATION_REFUSED),
)
def check_lifecycle_differential(program: Program, target: Any) -> ProgramCheck:
    """Any sequence of definitions, kernels, calls and releases has the same outcomes as on the
    reference."""
    return build_differential_check(program, target)


@define_rule(
    "dispatch.release-restores-previous",
    "law",
    cases=build_program_cases(programs.generate_reverted_registrations),
    needs=BASIC_METHODS,
    rests_on=_REGISTRY,
    reaches=(CALL_RAN, CALL_REFUSED),
    exercised_by=CALL_RAN,
)
def check_release_restores_previous(program: Program, target: Any) -> ProgramCheck:
    """Releasing kernels, in any order, brings back the behaviour from before they came."""
    return ProgramCheck(program, expect_repeated_outcomes(program, target))


@extend_to_function_registries(functions.generate_overrides, "override_function")
@define_rule(
    "dispatch.newest-kernel-wins",
    "law",
    cases=build_program_cases(programs.generate_stacked_overrides),
    needs=BASIC_METHODS,
    rests_on="PyTorch: kernels_ in aten/src/ATen/core/dispatch/OperatorEntry.h",
    reaches=(CALL_RAN, CALL_REFUSED),
)
def check_newest_kernel_wins(program: Program, target: Any) -> ProgramCheck:
    """Of the kernels registered for one key, the newest that has not been released runs.
    In a dialect without overrides, a second one is rejected. In a function registry, a name's
    latest override runs."""
    allows_overrides = get_dialect(target).overrides
    expected: dict[int, Called | str] = {}
    active_kernels: dict[int, str] = {}
    for step_number, step in enumerate(program.steps, 1):
        if type(step) is RegisterStep:
            expected[step_number] = ACCEPTED if allows_overrides or not active_kernels else REFUSED
            if expected[step_number] == ACCEPTED:
                active_kernels[step_number] = step.kernel.name
        elif type(step) is ReleaseStep:
            active_kernels.pop(step.registration_number, None)
        elif type(step) is CallStep:
            expected[step_number] = (
                Called((active_kernels[max(active_kernels)],)) if active_kernels else REJECTED_CALL
            )
    return ProgramCheck(program, expected)


@extend_to_function_registries(functions.generate_removals, "remove_function")
@define_rule(
    "dispatch.released-operator-is-gone",
    "law",
    cases=build_program_cases(programs.generate_released_overloads),
    needs=(*BASIC_METHODS, "find"),
    rests_on=_REGISTRY,
    reaches=(CALL_RAN, CALL_REFUSED),
)
def check_released_operator_is_gone(program: Program, target: Any) -> ProgramCheck:
    """An overload can be found and called until its definition is released, and not after, even
    though its kernel is still registered. Nor can a function after its name is removed."""
    expected = expect_registrations_accepted(program, target)
    defined_operators: dict[int, str] = {}
    for step_number, step in enumerate(program.steps, 1):
        if type(step) is DefineStep:
            defined_operators[step_number] = step.schema.partition("(")[0]
        elif type(step) is ReleaseStep:
            del defined_operators[step.registration_number]
        elif type(step) is FindStep:
            expected[step_number] = step.operator in defined_operators.values()
        elif type(step) is CallStep:
            is_defined = step.operator in defined_operators.values()
            expected[step_number] = Called((step.operator,)) if is_defined else REJECTED_CALL
    return ProgramCheck(program, expected)


@define_rule(
    "dispatch.order-does-not-matter",
    "law",
    cases=build_program_cases(programs.generate_reordered_registrations),
    needs=BASIC_METHODS,
    rests_on=_ORDER_TESTS,
    reaches=(CALL_RAN, CALL_REFUSED),
    exercised_by=CALL_RAN,
)
def check_order_does_not_matter(program: Program, target: Any) -> ProgramCheck:
    """A definition and kernels for different keys give the same calls in any order."""
    return ProgramCheck(program, expect_repeated_outcomes(program, target))


@extend_to_function_registries(functions.generate_unrelated_changes)
@define_rule(
    "dispatch.operators-are-independent",
    "law",
    cases=build_program_cases(programs.generate_unrelated_registrations),
    needs=BASIC_METHODS,
    rests_on=_REGISTRY,
    reaches=(CALL_RAN, CALL_REFUSED),
    exercised_by=CALL_RAN,
)
def check_operators_are_independent(program: Program, target: Any) -> ProgramCheck:
    """Registering and releasing other names, overloads and namespaces does not change an
    operator."""
    return ProgramCheck(program, expect_repeated_outcomes(program, target))


@extend_to_function_registries(functions.generate_duplicates)
@define_rule(
    "dispatch.refusal-leaves-nothing",
    "law",
    cases=build_program_cases(programs.generate_rejected_registration),
    needs=(*BASIC_METHODS, "find", "register_fallback"),
    rests_on=_REGISTRY,
    reaches=(CALL_RAN, REGISTRATION_REFUSED),
    exercised_by=CALL_RAN,
)
def check_rejection_has_no_effect(program: Program, target: Any) -> ProgramCheck:
    """A second definition, a second fallback, a malformed schema and one of more than 64
    arguments are rejected, and change nothing. A second function of one name is too, unless
    the dialect replaces or ignores it."""
    expected = expect_repeated_outcomes(program, target)
    # The generator makes the last registration the invalid one.
    registration_numbers = [number for number in expected if expected[number] is ACCEPTED]
    expected[max(registration_numbers)] = REFUSED
    return ProgramCheck(program, expected)


@define_rule(
    "dispatch.signature-is-checked",
    "law",
    cases=build_program_cases(calls.generate_typed_registration),
    needs=("define", "register_typed", "find"),
    rests_on="PyTorch: checkSchema in aten/src/ATen/core/dispatch/OperatorEntry.cpp",
    reaches=(REGISTRATION_REFUSED,),
)
def check_signature_is_checked(program: Program, target: Any) -> ProgramCheck:
    """Of a schema and a kernel that does not fit it, whichever comes second is rejected, and
    leaves nothing behind."""
    first, second = program.steps[:2]
    define, register = (first, second) if type(first) is DefineStep else (second, first)
    assert type(define) is DefineStep and type(register) is RegisterStep
    signature_matches = register.kernel.name == calls.MATCHING_KERNEL_NAME and (
        get_dialect(target).int_serves_int_likes or not _INT_LIKE_TYPES.search(define.schema)
    )
    expected = expect_registrations_accepted(program, target)
    if not signature_matches:
        expected[2] = REFUSED
    # Step 3 looks up the operator, which exists unless its definition was rejected.
    expected[3] = signature_matches or first is define
    return ProgramCheck(program, expected)
