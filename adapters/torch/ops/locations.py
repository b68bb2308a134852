"""The line of the user's code at which the failure of a PyTorch operator is reported."""

import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch

from opconform.adapters.locations import CaseFunction, CaseTrace, locate_definition, run_traced
from opconform.adapters.torch.ops import handles, introspection
from opconform.conformance.ops.kernel_errors import parse_kernel_location
from opconform.fuzz.operators.calls import OperatorSchema
from opconform.fuzz.outcomes import Failed
from opconform.reports.model import SourceLocation
from opconform.reports.repository import read_location

_BACKWARD_RULES = ("ops.gradient", "ops.backward")
_EXCEPTION_NAME = re.compile(r"\w(Error|Exception)\b|\b[A-Z]\w+: ")


def locate_failing_line(failure: Failed, run_case: CaseFunction | None) -> SourceLocation | None:
    """Return the statement of a Triton kernel that failed, or else the line that raised."""
    if kernel_location := parse_kernel_location(failure.actual):
        file, line = kernel_location
        paths = (Path(directory, file) for directory in sys.path)
        return read_location(next(filter(Path.is_file, paths), file), line)
    trace = CaseTrace(failure, introspection.is_user_code)
    if run_case and _EXCEPTION_NAME.search(failure.actual):
        trace.record(run_case)
    return trace.locate_error()


def locate_operator(
    operator: OperatorSchema,
    rule_id: str,
    dispatch_key: str,
    execute_call: Callable[[], object] | None,
) -> SourceLocation | None:
    """Return the definition of the function that `rule_id` checks, or else the registration."""
    function = _find_checked_function(operator, rule_id)
    if (code := getattr(function, "__code__", None)) and introspection.is_user_code(code):
        return locate_definition(function)
    if operator.has_python_kernel and execute_call and (code := _find_kernel(execute_call)):
        return locate_definition(code)
    if not operator.is_registered:
        return locate_definition(handles.get_function(operator.name))
    registrations = torch._C._dispatch_dump(operator.name)
    for label in (dispatch_key, r"Composite\S+", "debug"):
        match = re.search(rf"^{label}: registered at (.+?):(\d+)", registrations, re.MULTILINE)
        if match and not re.match(introspection.LIBRARY_PATTERN, match[1]):
            return read_location(match[1], int(match[2]))
    return None


def _find_checked_function(operator: OperatorSchema, rule_id: str) -> Any:
    """Return the backward or the fake kernel if `rule_id` checks that, and otherwise None."""
    definition = torch._library.custom_ops.OPDEFS.get(operator.name)
    if rule_id in _BACKWARD_RULES and operator.is_registered:
        return getattr(definition, "_backward_fn", None)
    if rule_id in _BACKWARD_RULES:
        owner = getattr(handles.get_function(operator.name), "__self__", None)
        return getattr(owner, "backward", None)
    if rule_id == "ops.fake" and operator.is_registered:
        kernel = torch._library.simple_registry.singleton.find(operator.name).fake_impl.kernel
        function = getattr(definition, "_abstract_fn", None) or getattr(kernel, "func", None)
        return getattr(function, "__wrapped__", function)
    return None


class _KernelEntered(BaseException):
    """Ends a call as soon as it enters the user's kernel, whose body may crash or hang."""


def _find_kernel(execute_call: Callable[[], object]) -> CodeType | None:
    """Return the first function of the user that `execute_call` enters. It is not executed."""
    entered: list[CodeType] = []

    def stop_at_kernel(frame: FrameType, event: str, _: Any) -> None:
        if introspection.is_kernel_code(frame.f_code):
            entered.append(frame.f_code)
            raise _KernelEntered

    with suppress(_KernelEntered):
        run_traced(execute_call, stop_at_kernel)
    return entered[0] if entered else None
