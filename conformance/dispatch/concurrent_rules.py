"""The `dispatch.concurrent-*` rules, about steps that overlap."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from opconform.conformance.dispatch.concurrent_checks import (
    ORDER_MATTERS,
    ConcurrentCheck,
    build_concurrent_check,
)
from opconform.conformance.dispatch.function_programs import FUNCTION_METHODS
from opconform.fuzz.cases import CaseKind, GeneratedCases
from opconform.fuzz.generators.dispatch import concurrent_programs as programs
from opconform.fuzz.generators.dispatch.concurrent_steps import (
    ConcurrentProgram,
    extract_concurrent_features,
)
from opconform.fuzz.rule import Rule, define_rule

_KIND = CaseKind(ConcurrentProgram, extract_concurrent_features)
_DISPATCHER_METHODS = "define+register+call+find"
_FUNCTION_METHODS = "+".join(FUNCTION_METHODS)
_HANDLE_METHODS = f"{_FUNCTION_METHODS}+hold_function+call_held_function"
_CASE_COST = 50  # a case is run once for each interleaving
_LOCKING = "PyTorch: the mutex in aten/src/ATen/core/dispatch/Dispatcher.h and OperatorEntry.h"


def _define_concurrent_rule(
    rule_id: str,
    generate: Callable[..., ConcurrentProgram],
    case_count: int,
    methods: str = f"{_DISPATCHER_METHODS}|{_FUNCTION_METHODS}",
    rests_on: str = _LOCKING,
) -> Callable[[Callable[[ConcurrentProgram, Any], ConcurrentCheck]], Rule[ConcurrentProgram]]:
    """Like `define_rule`. `generate` takes the builder type of a contract, and a source."""
    create_rule = define_rule(
        rule_id,
        "law",
        cases=GeneratedCases(_KIND, partial(generate, programs.DispatcherBuilder)),
        needs=(methods, "is_thread_safe"),
        rests_on=rests_on,
        reaches=(ORDER_MATTERS,),
        default_case_count=case_count,
    )
    function_cases = GeneratedCases(_KIND, partial(generate, programs.FunctionBuilder))
    return lambda build_check: replace(
        create_rule(build_check),
        case_cost=_CASE_COST,
        alternative_cases=function_cases if "|" in methods else None,
    )


@_define_concurrent_rule("dispatch.concurrent-steps-are-atomic", programs.generate_preemption, 56)
def check_steps_are_atomic(program: ConcurrentProgram, target: Any) -> ConcurrentCheck:
    """At whichever line a registration, removal, lookup or call is paused while another thread
    runs, some sequential order explains all the outcomes, and neither thread deadlocks."""
    return build_concurrent_check(program, target)


@_define_concurrent_rule(
    "dispatch.concurrent-handles",
    programs.generate_handle_calls,
    14,
    f"{_DISPATCHER_METHODS}+hold_operator"
    f"|{_HANDLE_METHODS}+remove_function|{_HANDLE_METHODS}+override_function",
)
def check_concurrent_handles(program: ConcurrentProgram, target: Any) -> ConcurrentCheck:
    """A call through a held handle, while another thread changes or removes its operator, has the
    outcome of a call before or after that change. After a removal, it may run or be rejected."""
    return build_concurrent_check(program, target)


@_define_concurrent_rule(
    "dispatch.concurrent-collection",
    programs.generate_collection,
    18,
    f"{_DISPATCHER_METHODS}+detach_owner",
    "PyTorch: _del_library in torch/library.py",
)
def check_concurrent_collection(program: ConcurrentProgram, target: Any) -> ConcurrentCheck:
    """Garbage collection of a library acts as one atomic removal, whether it runs in another thread
    or interrupts a step of the same thread at any line."""
    return build_concurrent_check(program, target)


@_define_concurrent_rule("dispatch.concurrent-stress", programs.generate_parallel_threads, 56)
def check_parallel_threads(program: ConcurrentProgram, target: Any) -> ConcurrentCheck:
    """The history of up to three threads that run freely is linearizable."""
    return build_concurrent_check(program, target)
