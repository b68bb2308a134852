"""Finds the line of the user's Python code at which a case fails, by tracing the case."""

import ast
import inspect
import linecache
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from opconform.conformance.errors import RefusedError
from opconform.fuzz.outcomes import Failed
from opconform.fuzz.rule import MismatchError, Rule
from opconform.reports.model import SourceLocation
from opconform.reports.repository import read_location

CaseFunction = Callable[[], object]
_OPCONFORM_DIRECTORY = f"{Path(__file__).parents[1]}/"
_LIBRARY_PREFIXES = (_OPCONFORM_DIRECTORY, sysconfig.get_path("stdlib"), "<")
_COMPARED_MESSAGE_LENGTH = 40


class CaseTrace:
    """The calls and the exceptions in the user's code, up to the point at which a case fails."""

    def __init__(self, failure: Failed, is_user_code: Callable[[CodeType], object]) -> None:
        self.calls: list[CodeType] = []
        """The user's functions that were called from outside the user's code."""
        self._errors: list[BaseException] = []
        self._failure, self._is_user_code = failure, is_user_code
        self._has_failed = False

    def record(self, run_case: CaseFunction) -> None:
        """Trace `run_case`, unless the failure would end the process again."""
        failure = self._failure
        if failure.kind == "wrong" or (
            failure.kind == "crash" and re.match(r"[A-Z]\w*: ", failure.actual)
        ):
            run_traced(run_case, self._trace_call)

    def locate_error(self) -> SourceLocation | None:
        """Return the line that raised the exception which the failure reports, if there is one."""
        error = next(filter(self._is_reported, reversed(self._errors)), None)
        location, visited_ids = None, set()
        # An adapter translates its runtime's exception, whose line is the more useful one.
        while error and id(error) not in visited_ids:
            visited_ids.add(id(error))
            for frame, line in traceback.walk_tb(error.__traceback__):
                if self._is_user_code(frame.f_code):
                    location = read_location(frame.f_code.co_filename, line)
            error = error.__cause__ or (
                error.__context__ if isinstance(error, RefusedError) else None
            )
        return location

    def _trace_call(self, frame: FrameType, event: str, _: Any) -> Any:
        code = frame.f_code
        if code is MismatchError.__init__.__code__:
            self._has_failed |= frame.f_locals["what"] == self._failure.what
        if self._has_failed or not self._is_user_code(code):
            return None
        if not (frame.f_back and self._is_user_code(frame.f_back.f_code)):
            self.calls.append(code)
        frame.f_trace_lines = False
        return self._trace_frame

    def _trace_frame(self, frame: FrameType, event: str, value: Any) -> Any:
        if event == "exception" and isinstance(value[1], Exception):
            self._errors.append(value[1])
        return self._trace_frame

    def _is_reported(self, error: BaseException) -> bool:
        actual = self._failure.actual
        if not isinstance(error, RefusedError):
            return type(error).__name__ in actual
        message = str(error)[:_COMPARED_MESSAGE_LENGTH]
        return bool(re.search("refused|aborted", actual) or (message and message in actual))


def run_traced(function: CaseFunction, trace_call: Callable[[FrameType, str, Any], Any]) -> None:
    """Call `function` with `trace_call` as the trace function, and ignore its outcome."""
    previous_tracer = sys.gettrace()
    sys.settrace(trace_call)
    try:
        with suppress(Exception):
            function()
    finally:
        sys.settrace(previous_tracer)


def locate_definition(definition: Any) -> SourceLocation | None:
    """Return the line of the `def` or `class` of a function, a class or a code object."""
    if isinstance(definition, CodeType):
        file, first_line = definition.co_filename, definition.co_firstlineno
    else:
        try:
            definition = inspect.unwrap(getattr(definition, "__func__", definition))
            file, first_line = inspect.getfile(definition), inspect.getsourcelines(definition)[1]
        except (OSError, TypeError, ValueError):
            return None
    location = read_location(file, first_line)
    if location.text.startswith("@"):
        with suppress(SyntaxError, ValueError):
            for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
                decorators = getattr(node, "decorator_list", None)
                if decorators and decorators[0].lineno == first_line:
                    return read_location(file, node.lineno)  # type: ignore[attr-defined]
    return location


def locate_adapter_failure(
    adapter: object, rule: Rule[Any], case: Any, failure: Failed, run_case: CaseFunction | None
) -> SourceLocation | None:
    """Return the line that raised, or else the method of `adapter` that `case` failed in."""
    files = {
        function.__code__.co_filename
        for base in type(adapter).__mro__
        for function in vars(base).values()
        if inspect.isfunction(function)
    }

    def is_user_code(code: CodeType) -> bool:
        file = code.co_filename
        if "-packages/" in file:
            return file in files and not file.startswith(_OPCONFORM_DIRECTORY)
        return not file.startswith(_LIBRARY_PREFIXES)

    trace = CaseTrace(failure, is_user_code)
    if run_case:
        trace.record(run_case)
    if location := trace.locate_error():
        return location
    needed_names = re.findall(r"\w+", " ".join((*rule.needs, "execute_call")))
    called_names = [code.co_name for code in reversed(trace.calls) if code.co_name in needed_names]
    checked_name = getattr(rule.build_check(case, adapter), "method", "")
    for name in (*called_names, checked_name, *needed_names):
        code = getattr(method := getattr(adapter, name, None), "__code__", None)
        if code and is_user_code(code):
            return locate_definition(method)
    return locate_definition(type(adapter))
