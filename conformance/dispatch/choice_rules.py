"""The `dispatch.*` rules about which kernel the dispatcher selects for a call."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from opconform.conformance.dispatch.checks import ProgramCheck
from opconform.conformance.dispatch.contract import Called
from opconform.conformance.dispatch.programs import (
    BASIC_METHODS,
    CALL_RAN,
    CALL_REFUSED,
    REGISTRATION_REFUSED,
    REJECTED_CALL,
    build_differential_check,
    build_program_cases,
    expect_registrations_accepted,
)
from opconform.fuzz.cases import GeneratedCases
from opconform.fuzz.generators.dispatch import calls, programs
from opconform.fuzz.generators.dispatch.private_use import (
    CPU_RENAMING,
    KEY_RENAMINGS,
    TENSOR_RENAMINGS,
    Renaming,
    include_private_use,
)
from opconform.fuzz.generators.dispatch.steps import CallStep, Program, RegisterStep
from opconform.fuzz.rule import define_rule
from opconform.fuzz.source import Source
from opconform.reference_impl.keys import ALIASES, DEVICES, IMPLICIT

_TABLE = (
    "PyTorch: Note [DispatchTable computation] in aten/src/ATen/core/dispatch/OperatorEntry.cpp"
)
_KEY_SET = "PyTorch: c10/core/DispatchKeySet.h"
_COMMON_LABELS = tuple(f"ran {key}" for key in (*ALIASES, "PrivateUse1", "AutogradPrivateUse1"))


def _build_private_use_cases(
    generate: Callable[[Source], Program], renamings: Sequence[Renaming] = TENSOR_RENAMINGS
) -> GeneratedCases[Program]:
    cases = build_program_cases(include_private_use(generate, renamings))
    return replace(cases, generate_basic_case=generate)


@define_rule(
    "dispatch.kernel-choice",
    "agreement",
    cases=_build_private_use_cases(programs.generate_kernel_set),
    needs=BASIC_METHODS,
    rests_on=_TABLE,
    reaches=(CALL_REFUSED, "ran CPU", "ran AutogradOther", "ran BackendSelect", *_COMMON_LABELS),
)
def check_kernel_choice(program: Program, target: Any) -> ProgramCheck:
    """A call with a tensor runs the kernel that direct, composite and autograd precedence give."""
    return build_differential_check(program, target)


@define_rule(
    "dispatch.key-priority",
    "agreement",
    cases=_build_private_use_cases(programs.generate_key_set_calls, KEY_RENAMINGS),
    needs=(*BASIC_METHODS, "call_with_keys"),
    rests_on=_KEY_SET,
    reaches=(CALL_REFUSED, "ran XLA", "ran SparseCUDA", "ran AutogradCUDA", *_COMMON_LABELS),
)
def check_key_priority(program: Program, target: Any) -> ProgramCheck:
    """For any set of keys, the top functionality and the top device pick the kernel."""
    return build_differential_check(program, target)


@define_rule(
    "dispatch.keys-come-from-tensors",
    "agreement",
    cases=_build_private_use_cases(calls.generate_tensor_argument_call),
    needs=BASIC_METHODS,
    rests_on="PyTorch: aten/src/ATen/core/dispatch/DispatchKeyExtractor.h",
    reaches=(CALL_REFUSED, "ran CPU", "ran Meta", "ran SparseMeta"),
)
def check_keys_come_from_tensors(program: Program, target: Any) -> ProgramCheck:
    """A call's keys unite those of its Tensor, Tensor?, Tensor[] and Tensor?[] arguments, and of
    no others."""
    return build_differential_check(program, target)


@define_rule(
    "dispatch.own-kernel-is-not-bypassed",
    "law",
    cases=_build_private_use_cases(programs.generate_backend_kernel_call),
    needs=BASIC_METHODS,
    rests_on="PyTorch: Note [Ambiguity in AutogradOther kernel], in KernelFunction.h",
    reaches=(CALL_RAN, CALL_REFUSED),
    exercised_by=CALL_RAN,
)
def check_direct_kernel_is_not_bypassed(program: Program, target: Any) -> ProgramCheck:
    """A kernel for a tensor's own key is never passed over for a composite one. Beside an
    implicit kernel, a call with a tensor that is not dense may be rejected as ambiguous."""
    call = program.steps[-1]
    assert isinstance(call, CallStep)
    key = call.arguments[0]["tensor"]
    has_implicit_kernel = any(
        isinstance(step, RegisterStep) and step.key == IMPLICIT for step in program.steps
    )
    allowed: tuple[Called, ...] = (Called((key,)),)
    if has_implicit_kernel and key not in DEVICES:
        allowed += (REJECTED_CALL,)
    expected = expect_registrations_accepted(program, target)
    expected[len(program.steps)] = allowed
    return ProgramCheck(program, expected)


@define_rule(
    "dispatch.redispatch-and-fallthrough",
    "agreement",
    cases=_build_private_use_cases(programs.generate_redispatch_chain),
    needs=BASIC_METHODS,
    rests_on="PyTorch: Note [Plumbing Keys Through The Dispatcher], in KernelFunction.h",
    reaches=(CALL_RAN, CALL_REFUSED),
)
def check_redispatch_and_fallthrough(program: Program, target: Any) -> ProgramCheck:
    """A kernel that redispatches, and a fallthrough, hand the call to the next key down."""
    return build_differential_check(program, target)


@define_rule(
    "dispatch.fallbacks",
    "agreement",
    cases=_build_private_use_cases(programs.generate_fallback_set, [CPU_RENAMING]),
    needs=(*BASIC_METHODS, "register_fallback"),
    rests_on=_TABLE,
    reaches=(
        "ran CPU fallback",
        "ran PrivateUse1 fallback",
        "ran CPU",
        CALL_REFUSED,
        REGISTRATION_REFUSED,
    ),
    default_case_count=2000,
)
def check_fallbacks(program: Program, target: Any) -> ProgramCheck:
    """A backend's fallback serves operators that have no kernel for it, until it is released."""
    return build_differential_check(program, target)


@define_rule(
    "dispatch.table-explains-choice",
    "agreement",
    cases=_build_private_use_cases(programs.generate_table_query, KEY_RENAMINGS),
    needs=("define", "register", "explain"),
    rests_on=_TABLE,
    reaches=("direct", "explicit", "implicit", "autograd", "ambiguous", "none"),
)
def check_table_explains_choice(program: Program, target: Any) -> ProgramCheck:
    """The dispatch table says why each key gets its kernel."""
    return build_differential_check(program, target)
