"""Telling an adapter's own use of memory or time from its runtime's.

An overrun is the adapter's if its own code allocates or loops in proportion to a huge argument.
Any other overrun stays a failure, since the adapter's file may also contain the runtime.
"""

import ast
import builtins
import inspect
import linecache
import math
import resource
import signal
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from time import process_time
from types import FrameType
from typing import Any

import psutil
from msgspec import Struct

from opconform.fuzz.case_values import iterate_values
from opconform.fuzz.outcomes import Failed
from opconform.fuzz.rule import Rule
from opconform.fuzz.workers.fork_server import AdapterError
from opconform.fuzz.workers.heartbeat import CASE_INDEX
from opconform.fuzz.workers.requests import WorkerContext
from opconform.fuzz.workers.worker import IdleCrashError, Worker

_HUGE_COUNT = 2**22
_MAX_ALLOWED_MB = 256
_FIRST_SAMPLE_SECONDS, _SAMPLE_SECONDS, _SAMPLE_COUNT = 0.2, 0.01, 20
_MAX_SAMPLE_DELAY_SECONDS = 0.1
"""A later sample was delayed by a native call, and says nothing about the code after that call."""
_MAX_INSPECTED_VALUES = 10_000
_CONTAINER_TYPES = (list, dict, set, bytearray, bytes, str)


def raise_if_adapter_overran(
    worker: Worker, rule: Rule[Any], case: Any, failure: Failed, memory_limit_mb: int
) -> None:
    """Raise `AdapterError` if a Python adapter's own code caused `failure` of `case`."""
    is_overrun = (
        failure.kind == "hang" or failure.exceeded_memory_limit or failure.actual == "MemoryError"
    )
    is_python = getattr(worker.fork_server.factory, "is_third_party_adapter", False)
    if not (is_overrun and is_python and _is_huge(case)):
        return
    worker.terminate_process()
    with suppress(IdleCrashError):
        request = _LocateOverrun(rule.id, case, min(memory_limit_mb // 2, _MAX_ALLOWED_MB))
        cause = worker.send_request(request, worker.extended_timeout)
        worker.terminate_process()
        if isinstance(cause, str):
            raise AdapterError(
                f"{cause}, for {' '.join(str(case).split()):.200}. Pass the number to the runtime, "
                "or raise UnexercisedError if the adapter cannot represent it"
            )


class _SamplingFinished(BaseException):
    """Ends the case, through any `except Exception` of the adapter."""


class _LocateOverrun(Struct):
    """Run `case` under low limits. The worker must be terminated afterwards."""

    rule_id: str
    case: Any
    allowed_mb: int

    def run(self, context: WorkerContext) -> str | None:
        target = context.target
        methods = [inspect.unwrap(value) for value in vars(target).values() if callable(value)]
        files = {method.__code__.co_filename for method in methods if hasattr(method, "__code__")}
        if hasattr(target, "warm_up"):
            target.warm_up()
        check = context.rules[self.rule_id].build_check(self.case, target)
        due_time, sample_count = process_time() + _FIRST_SAMPLE_SECONDS, 0

        def sample_frame(_: int, frame: FrameType | None) -> None:
            nonlocal due_time, sample_count
            is_prompt = process_time() < due_time + _MAX_SAMPLE_DELAY_SECONDS
            if frame and is_prompt and (code := _describe_scaling(frame, frame.f_lasti, files)):
                raise _SamplingFinished(f"the adapter itself used too much time in {code}")
            due_time, sample_count = process_time() + _SAMPLE_SECONDS, sample_count + 1
            if sample_count == _SAMPLE_COUNT:
                raise _SamplingFinished(None)
            signal.setitimer(signal.ITIMER_PROF, _SAMPLE_SECONDS)

        limits = resource.getrlimit(resource.RLIMIT_AS)
        signal.signal(signal.SIGPROF, sample_frame)
        context.heartbeat[CASE_INDEX] = 0
        try:
            try:
                soft_limit = psutil.Process().memory_info().vms + self.allowed_mb * 2**20
                with suppress(OSError, ValueError):  # the hard limit is lower
                    resource.setrlimit(resource.RLIMIT_AS, (soft_limit, limits[1]))
                signal.setitimer(signal.ITIMER_PROF, _FIRST_SAMPLE_SECONDS)
                check.verify(target)
            finally:
                resource.setrlimit(resource.RLIMIT_AS, limits)
                signal.setitimer(signal.ITIMER_PROF, 0)
        except _SamplingFinished as finished:
            cause: str | None = finished.args[0]
            return cause
        except Exception as error:
            return _describe_allocation(error, files)
        return None


def _describe_allocation(error: Exception, files: set[str]) -> str | None:
    # Python's allocator gives no message, unlike NumPy's or a translated `std::bad_alloc`.
    if type(error) is not MemoryError or error.args or not (entry := error.__traceback__):
        return None
    while entry.tb_next:
        entry = entry.tb_next
    code = _describe_scaling(entry.tb_frame, entry.tb_lasti, files)
    return code and f"the adapter itself used too much memory in {code}"


def _describe_scaling(frame: FrameType, offset: int, files: set[str]) -> str | None:
    """Quote the code at the bytecode `offset` of `frame`, if it scales with a huge variable.

    Return None if it is outside the adapter's `files`, or calls anything but a Python builtin.
    """
    filename = frame.f_code.co_filename
    if filename not in files:
        return None
    line, end_line, column, end_column = next(
        islice(frame.f_code.co_positions(), offset // 2, None)
    )
    if line is None or end_line is None or column is None or end_column is None:
        return None
    nodes = [
        node
        for node in ast.walk(ast.parse("".join(linecache.getlines(filename))))
        if isinstance(node, ast.expr | ast.stmt)
        and (node.lineno, node.col_offset) <= (line, column)
        and (node.end_lineno or 0, node.end_col_offset or 0) >= (end_line, end_column)
    ]
    if not nodes:
        return None
    # A comprehension has its own frame, and the variable of its range is in the caller's.
    variables = vars(builtins) | frame.f_globals
    if frame.f_code.co_name.startswith("<") and frame.f_back:
        variables |= frame.f_back.f_locals
    variables |= frame.f_locals
    innermost = nodes[-1]
    if isinstance(innermost, ast.Call) and not _is_builtin(innermost.func, variables):
        return None
    operands = [innermost] if isinstance(innermost, ast.expr) else []
    for operand in (*operands, *_iterate_loop_bounds(nodes)):
        if any(map(_is_huge, _iterate_operands(operand, variables))):
            return f"`{linecache.getline(filename, line).strip():.120}` ({filename}, line {line})"
    return None


def _iterate_loop_bounds(nodes: list[ast.expr | ast.stmt]) -> Iterator[ast.AST]:
    """Yield the condition of each `while` in `nodes`, and the `range` of each other loop."""
    for node in nodes:
        if isinstance(node, ast.While):
            yield node.test
        for loop in [node] if isinstance(node, ast.For) else getattr(node, "generators", ()):
            if isinstance(loop.iter, ast.Call) and ast.unparse(loop.iter.func) == "range":
                yield loop.iter


def _iterate_operands(node: ast.AST, variables: dict[str, Any]) -> Iterator[Any]:
    """Yield the value of each variable and attribute in `node`, except inside `len`."""
    if isinstance(node, ast.Name | ast.Attribute):
        yield _resolve_name(node, variables)
    elif not (isinstance(node, ast.Call) and ast.unparse(node.func) == "len"):
        for child in ast.iter_child_nodes(node):
            yield from _iterate_operands(child, variables)


def _resolve_name(node: ast.expr, variables: dict[str, Any]) -> Any:
    """Return the value of a name such as `a.b`, or None for any other expression."""
    if isinstance(node, ast.Attribute):
        return getattr(_resolve_name(node.value, variables), node.attr, None)
    return variables.get(node.id) if isinstance(node, ast.Name) else None


def _is_builtin(function_node: ast.expr, variables: dict[str, Any]) -> bool:
    if isinstance(function_node, ast.BinOp):  # a ctypes array, as in `(c_int * rank)()`
        return True
    function = _resolve_name(function_node, variables)
    is_container_method = isinstance(getattr(function, "__self__", None), _CONTAINER_TYPES)
    is_builtin = any(function is value for value in vars(builtins).values())
    return callable(function) and (is_builtin or is_container_method)


def _is_huge(value: Any) -> bool:
    """Return whether `value` contains a huge integer, or sizes with a huge product."""
    for part in islice(iterate_values(value), _MAX_INSPECTED_VALUES):
        if type(part) is tuple and all(type(size) is int for size in part[:64]):
            part = math.prod(part[:64])
        if type(part) is int and abs(part) >= _HUGE_COUNT:
            return True
    return False
