"""The `dispatch.*` rules that need only the methods of a function registry.

The rules that a dispatcher's own methods can also check use `extend_to_function_registries`.
"""

from typing import Any

from opconform.conformance.dispatch.function_checks import (
    CALL_RAISED,
    NAMES_LISTED,
    FunctionProgramCheck,
)
from opconform.conformance.dispatch.function_model import FOUND, NOT_FOUND
from opconform.conformance.dispatch.function_programs import FUNCTION_METHODS, build_function_cases
from opconform.conformance.dispatch.programs import CALL_RAN, CALL_REFUSED
from opconform.fuzz.generators.dispatch import functions
from opconform.fuzz.generators.dispatch.function_steps import FunctionProgram
from opconform.fuzz.rule import define_rule

_DISPATCHER = "PyTorch: aten/src/ATen/core/dispatch/Dispatcher.h"
_TVM_REGISTRY = "TVM FFI: python/tvm_ffi/registry.py"


@define_rule(
    "dispatch.lookup-is-exact",
    "law",
    cases=build_function_cases(functions.generate_lookups),
    needs=("register_function", "has_function"),
    rests_on=f"{_DISPATCHER}; {_TVM_REGISTRY}",
    reaches=(FOUND, NOT_FOUND),
    exercised_by=FOUND,
    default_case_count=2000,
)
def check_lookup_is_exact(program: FunctionProgram, _: Any) -> FunctionProgramCheck:
    """A lookup finds a name if and only if exactly that name has been registered. An unusual name
    may be rejected, and is then not found."""
    return FunctionProgramCheck(program)


@define_rule(
    "dispatch.listing-is-exact",
    "law",
    cases=build_function_cases(functions.generate_listings),
    needs=("register_function", "list_functions"),
    rests_on=f"{_DISPATCHER}; {_TVM_REGISTRY}",
    reaches=(NAMES_LISTED,),
    exercised_by=NAMES_LISTED,
    default_case_count=500,  # a listing takes time in proportion to the size of the registry
)
def check_listing_is_exact(program: FunctionProgram, _: Any) -> FunctionProgramCheck:
    """A listing has each registered name once, and no name that was removed, rejected or only
    looked up."""
    return FunctionProgramCheck(program, unchecked_actions=("find", "call"))


@define_rule(
    "dispatch.namespaces-are-separate",
    "law",
    cases=build_function_cases(functions.generate_namespace_changes),
    needs=(*FUNCTION_METHODS, "has_namespaces"),
    rests_on=_DISPATCHER,
    reaches=(CALL_RAN, CALL_REFUSED, NAMES_LISTED),
    exercised_by=CALL_RAN,
    default_case_count=1000,
)
def check_namespaces_are_separate(program: FunctionProgram, _: Any) -> FunctionProgramCheck:
    """A function belongs to exactly the namespace that it was registered in, even if another
    namespace and name give the same text when joined."""
    return FunctionProgramCheck(program)


@define_rule(
    "dispatch.errors-reach-the-caller",
    "law",
    cases=build_function_cases(functions.generate_raising_calls),
    needs=FUNCTION_METHODS,
    rests_on="PyTorch: python_error in torch/csrc/Exceptions.h; TVM FFI: include/tvm/ffi/error.h",
    reaches=(CALL_RAISED, CALL_RAN),
    default_case_count=1000,
)
def check_errors_reach_the_caller(program: FunctionProgram, _: Any) -> FunctionProgramCheck:
    """A call of a function that raises fails with that function's message, and does not affect
    later calls."""
    return FunctionProgramCheck(program)


@define_rule(
    "dispatch.held-handle-is-safe",
    "law",
    cases=build_function_cases(functions.generate_held_handles),
    needs=(
        "register_function",
        "hold_function",
        "call_held_function",
        "remove_function|override_function",
    ),
    rests_on="TVM FFI: Function in include/tvm/ffi/function.h, which owns a reference",
    reaches=(CALL_RAN,),
    exercised_by=CALL_RAN,
    default_case_count=1000,
)
def check_held_handle_is_safe(program: FunctionProgram, _: Any) -> FunctionProgramCheck:
    """A handle still runs its function after the name is removed or overridden. In a dialect whose
    handles do not keep it, the call may instead fail, or run the name's current function."""
    return FunctionProgramCheck(program)
