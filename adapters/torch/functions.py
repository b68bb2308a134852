"""The function registry contract on `torch.library`, and its reproducers."""

from collections.abc import Iterator, Sequence
from typing import Any

from opconform.adapters.reproducer_source import build_python_reproducer
from opconform.adapters.torch import runtime_api
from opconform.adapters.torch import runtime_api_functions as functions
from opconform.adapters.torch.rejections import call_runtime
from opconform.conformance.dispatch.checks import ACCEPTED, REFUSED
from opconform.conformance.dispatch.function_checks import FunctionProgramCheck
from opconform.conformance.dispatch.function_contract import FunctionArguments, FunctionResult
from opconform.conformance.dispatch.function_model import CALL_FAILS, FOUND, RAISES_PREFIX
from opconform.fuzz.generators.dispatch.function_steps import FunctionStep, RegistryFunction
from opconform.fuzz.generators.dispatch.steps import Value
from opconform.fuzz.outcomes import DIED, HUNG

_DEFAULT_NAMESPACE = "functions"
SCHEMA_SYNTAX_PATTERN = r"\s|::|.\.\Z"
"""In a schema these end or qualify a name, so the text would declare a different one."""


class TorchFunctions:
    has_namespaces = True

    def __init__(self) -> None:
        self._held_functions: dict[str, Any] = {}

    def register_function(
        self, name: str, function: RegistryFunction, namespace: str = _DEFAULT_NAMESPACE
    ) -> None:
        argument_count = len(function.argument_types)
        call_runtime(functions.register_function, namespace, name, function, argument_count)

    def override_function(
        self, name: str, function: RegistryFunction, namespace: str = _DEFAULT_NAMESPACE
    ) -> None:
        call_runtime(functions.override_function, namespace, name, function)

    def remove_function(self, name: str, namespace: str = _DEFAULT_NAMESPACE) -> None:
        call_runtime(functions.remove_function, namespace, name)

    def has_function(self, name: str, namespace: str = _DEFAULT_NAMESPACE) -> bool:
        return call_runtime(functions.has_function, namespace, name)

    def list_functions(self, namespace: str = _DEFAULT_NAMESPACE) -> Sequence[str]:
        return functions.list_functions(namespace)

    def call_function(
        self, name: str, arguments: FunctionArguments, namespace: str = _DEFAULT_NAMESPACE
    ) -> FunctionResult:
        return arguments.apply(call_runtime(functions.get_function, namespace, name))

    def hold_function(self, name: str) -> None:
        handle = call_runtime(functions.get_function, _DEFAULT_NAMESPACE, name)
        self._held_functions[name] = handle

    def call_held_function(self, name: str, arguments: FunctionArguments) -> FunctionResult:
        return arguments.apply(self._held_functions[name])


def write_function_reproducer(check: FunctionProgramCheck, what: str, target: Any) -> str:
    """Return a program that needs only PyTorch, and fails at the step at which `check` does."""
    lines = []
    if what in (DIED, HUNG):
        lines.append("poison_freed_memory()")
        lines += map(_write_unchecked_step, check.program.function_steps)
    else:
        for record in check.record_steps(target):
            is_allowed = record.actual in record.allowed
            lines += _write_assertion(
                record.step, (record.actual,) if is_allowed else record.allowed
            )
    return build_python_reproducer("\n".join(lines), runtime_api, functions)


def _write_unchecked_step(step: FunctionStep) -> str:
    expression = _format_step(step)
    if step.action == "hold":
        return f"handle = {expression}"
    is_call = step.action in ("call", "call_held")
    return f"{'describe_call' if is_call else 'is_accepted'}(lambda: {expression})"


def _write_assertion(step: FunctionStep, allowed: Sequence[str]) -> Iterator[str]:
    expression = _format_step(step)
    if step.action in ("call", "call_held"):
        yield f"actual = {_write_unchecked_step(step)}"
        yield f"assert {' or '.join(map(_format_call_condition, allowed))}, actual"
    elif step.action == "find":
        yield f"assert {'' if FOUND in allowed else 'not '}{expression}"
    elif step.action == "list":
        yield f"actual = {expression}"
        yield f"assert actual == {allowed[0].removeprefix('the names ')}, actual"
    elif step.action == "hold":
        yield _write_unchecked_step(step)
    elif REFUSED in allowed:
        yield f"assert not is_accepted(lambda: {expression})"
    else:
        assert ACCEPTED in allowed
        yield expression


def _format_call_condition(outcome: str) -> str:
    if outcome.startswith(RAISES_PREFIX):
        message_literal = outcome.removeprefix(RAISES_PREFIX)
        return f"actual.startswith({CALL_FAILS!r}) and {message_literal} in actual"
    return f"actual.startswith({outcome!r})" if outcome == CALL_FAILS else f"actual == {outcome!r}"


def _format_step(step: FunctionStep) -> str:
    namespace = _DEFAULT_NAMESPACE if step.namespace is None else f"my_{step.namespace}"
    location = f"{namespace!r}, {step.name!r}"
    if step.function:
        count = len(step.function.argument_types)
        count_text = f", {count}" if count else ""
        return f"{step.action}_function({location}, {_format_function(step.function)}{count_text})"
    return {
        "remove": f"remove_function({location})",
        "find": f"has_function({location})",
        "list": f"list_functions({namespace!r})",
        "call": f"get_function({location})({', '.join(map(_format_value, step.arguments))})",
        "hold": f"get_function({location})",
        "call_held": "handle()",
    }[step.action]


def _format_function(function: RegistryFunction) -> str:
    if function.action == "return_argument":
        return f"lambda *arguments: arguments[{function.argument_index}]"
    if function.action == "raise_label":
        return f"lambda: raise_error({function.label!r})"
    return f"lambda: {function.label!r}"


def _format_value(value: Value) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_format_value, value))}]"
    return f"float({value['float']!r})" if isinstance(value, dict) else repr(value)
