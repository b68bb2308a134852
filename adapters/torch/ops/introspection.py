"""Introspection of a Python kernel: its code coverage, and the origin of its exceptions."""

import dis
import re
import sys
import sysconfig
import traceback
import zlib
from collections.abc import Iterator
from enum import Enum
from importlib.util import find_spec
from inspect import CO_VARARGS
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple, Self, get_args

import numpy as np
import torch

from opconform.adapters.torch.ops.devices import describe_missing_kernel
from opconform.conformance.ops.contract import CoverageTrace, Rejection

_MAX_INSTRUCTIONS = 600
_MAX_MESSAGE_LENGTH = 400
# This matches no path, so an operator that writes to a named file stays in its scratch directory.
_DICTIONARY_WORD = re.compile(r"[\w+*<>=,:-]{1,24}")
_TORCH_DIRECTORY = f"{Path(torch.__file__).parent}/"
_NUMPY_DIRECTORY = f"{Path(np.__file__).parent}/"
_OPCONFORM_DIRECTORY = f"{Path(__file__).parents[3]}/"
_TRITON_DIRECTORIES = [
    f"{directory}/" for directory in getattr(find_spec("triton"), "submodule_search_locations", ())
]
_OPERATOR_CALL_FILE = f"{_TORCH_DIRECTORY}_ops.py"
_DISPATCH_PATHS = tuple(
    _TORCH_DIRECTORY + path
    for path in (
        "_library/",
        "_ops.py",
        "library.py",
        "_compile.py",
        "_dynamo/",
        "autograd/",
        "_subclasses/fake_tensor.py",
        "utils/_stats.py",
    )
)
_PROGRAMMING_ERRORS = (TypeError, AttributeError, ArithmeticError, KeyError, NameError)
_CONTAINER_TYPES = (tuple, list, dict, set, frozenset)
_STAR_CALL_OPCODE = dis.opmap["CALL_FUNCTION_EX"]
_RAISE_OPCODES = (dis.opmap["RAISE_VARARGS"], dis.opmap["RERAISE"])

LIBRARY_PATTERN = "|".join(
    (
        *map(re.escape, (_TORCH_DIRECTORY, _NUMPY_DIRECTORY, _OPCONFORM_DIRECTORY, "<")),
        *map(re.escape, _TRITON_DIRECTORIES),
        f"{re.escape(sysconfig.get_path('stdlib'))}(?!.*-packages/)",
    )
)
"""Matches the files of PyTorch, Triton, NumPy, opconform and the standard library."""
user_files: set[str] = set()
"""The modules that the user named. They count as user code even inside a library."""
_code_ids: dict[int, int] = {}
"""By address, since hashing a code object reads all of its constants."""
_known_code: list[CodeType] = []
"""Keeps the addresses in `_code_ids` from being reused."""
_scanned_code: set[CodeType] = set()
"""The functions whose constants have been collected."""


def _get_user_code_id(code: CodeType) -> int:
    """Return an id of `code` that is equal in every process, or 0 if it is not user code.

    The low 16 bits are left free for an instruction offset.
    """
    code_id = _code_ids.get(id(code))
    if code_id is None:
        code_id = 0
        if code.co_filename in user_files or not re.match(LIBRARY_PATTERN, code.co_filename):
            code_id = (zlib.crc32(f"{code.co_name} {code.co_firstlineno}".encode()) | 1) << 16
        _code_ids[id(code)] = code_id
        _known_code.append(code)
    return code_id


def _is_variadic_wrapper(code: CodeType) -> bool:
    return bool(code.co_flags & CO_VARARGS) and not code.co_argcount


def is_user_code(code: CodeType) -> bool:
    return bool(_get_user_code_id(code))


def is_kernel_code(code: CodeType) -> bool:
    """Return whether `code` is a function of the user, other than a wrapper or a constructor."""
    is_setup = code.co_name in ("__init__", "<module>")
    return is_user_code(code) and not (is_setup or _is_variadic_wrapper(code))


class CoverageTracer:
    """A context manager that records which instructions of user code run."""

    def __init__(self) -> None:
        self._instructions: set[int] = set()
        self._remaining_instructions = _MAX_INSTRUCTIONS
        self._constants: list[Any] = []
        self._bound_arguments: dict[str, Any] | None = None
        self._kernel_frame: FrameType | None = None
        self._return_count: int | None = None

    def __enter__(self) -> Self:
        self._previous_tracer = sys.gettrace()
        sys._getframe().f_trace_opcodes = True  # Python 3.12 otherwise sends no such event
        sys.settrace(self._trace_call)
        return self

    def __exit__(self, *_: object) -> None:
        sys.settrace(self._previous_tracer)
        self._kernel_frame = None

    def _trace_call(self, frame: FrameType, event: str, _: Any) -> Any:
        code = frame.f_code
        if self._remaining_instructions < 0 or not _get_user_code_id(code):
            return None
        if not self._kernel_frame and _is_called_as_kernel(frame):
            self._kernel_frame = frame
        if self._kernel_frame and self._bound_arguments is None and not _is_variadic_wrapper(code):
            self._bound_arguments = _get_primitive_arguments(frame)
        if code not in _scanned_code:
            _scanned_code.add(code)
            self._constants += _collect_constants(frame)
        frame.f_trace_lines = False
        frame.f_trace_opcodes = True
        return self._trace_instruction

    def _trace_instruction(self, frame: FrameType, event: str, value: Any) -> Any:
        if self._remaining_instructions < 0:
            frame.f_trace_opcodes = False
        else:
            self._instructions.add(_code_ids[id(frame.f_code)] + frame.f_lasti)
            self._remaining_instructions -= 1
        if event == "return" and frame is self._kernel_frame:
            self._return_count = len(value) if isinstance(value, tuple | list) else 1
        return self._trace_instruction

    @property
    def has_entered(self) -> bool:
        """Whether the arguments were bound to the kernel's parameters, and its body started."""
        return self._bound_arguments is not None

    def get_trace(self) -> CoverageTrace:
        return CoverageTrace(
            hash(frozenset(self._instructions)),
            len(self._instructions),
            tuple(self._constants),
            self._bound_arguments or {},
            self._return_count,
        )


def _is_called_as_kernel(frame: FrameType) -> bool:
    """Return whether only dispatch code lies between opconform and `frame`.

    PyTorch also runs third-party code for other purposes, as when it imports a package.
    """
    caller = frame.f_back
    while caller and not caller.f_code.co_filename.startswith(_OPCONFORM_DIRECTORY):
        code = caller.f_code
        if not (code.co_filename.startswith(_DISPATCH_PATHS) or _is_variadic_wrapper(code)):
            return False
        caller = caller.f_back
    return True


def _get_primitive_arguments(frame: FrameType) -> dict[str, Any]:
    """Return the variables of `frame` that are numbers or strings, or sequences of those."""
    arguments = {}
    for name, value in frame.f_locals.items():
        is_sequence = type(value) in (list, tuple)
        items = tuple(value) if is_sequence else (value,)
        if all(type(item) in (bool, int, float, str) for item in items):
            arguments[name] = items if is_sequence else value
    return arguments


def _collect_constants(frame: FrameType) -> list[int | float | str]:
    """Return the constants that `frame` contains or names, such as modes, sizes and dtypes."""
    code = frame.f_code
    referenced = [frame.f_globals.get(name, vars(torch).get(name)) for name in code.co_names]
    referenced += [frame.f_locals.get(name) for name in code.co_freevars]
    # An attribute of a class or a module is named like a global, as in `tables.MODES`.
    namespaces = [vars(value) for value in referenced if _is_user_namespace(value)]
    referenced += [namespace.get(name) for namespace in namespaces for name in code.co_names]
    function = frame.f_globals.get(code.co_name)
    if type(function) is FunctionType:
        referenced += function.__annotations__.values()
    return [*dict.fromkeys(_flatten_constants([*code.co_consts, *referenced], max_depth=2))]


def _is_user_namespace(value: object) -> bool:
    """Return whether `value` is a module or a class that is defined in user code."""
    module = sys.modules.get(value.__module__) if isinstance(value, type) else value
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return isinstance(file, str) and (file in user_files or not re.match(LIBRARY_PATTERN, file))


def _flatten_constants(values: Any, max_depth: int) -> Iterator[int | float | str]:
    for value in values:
        if type(value) in (int, float):
            yield value
        elif isinstance(value, torch.dtype):
            yield str(value).removeprefix("torch.")
        elif type(value) is str and _DICTIONARY_WORD.fullmatch(value):
            yield value
        elif isinstance(value, _CONTAINER_TYPES) and max_depth and len(value) < 64:
            items = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
            yield from _flatten_constants(items, max_depth - 1)
        elif isinstance(value, Enum):
            yield from _flatten_constants((value.name, value.value), max_depth=0)
        elif isinstance(value, type) and issubclass(value, Enum):
            yield from _flatten_constants(value, max_depth)
        elif type(value).__module__ == "typing" and max_depth:  # such as `Literal["a", "b"] | None`
            yield from _flatten_constants(get_args(value), max_depth - 1)


class _TracebackEntry(NamedTuple):
    code: CodeType
    opcode: int


def classify_error(
    error: Exception, has_python_kernel: bool, has_entered: bool = False
) -> Rejection:
    """Classify `error` by its type and its traceback, never by its message.

    `has_entered` says that the body of the Python kernel started to run.
    """
    if missing_kernel := describe_missing_kernel(error):
        return Rejection(missing_kernel, is_not_implemented=True)
    message = format_error(error)
    entries = _list_traceback_entries(error)
    if has_python_kernel and all(map(_is_outside_kernel, entries)):
        if has_entered and not any(_get_user_code_id(entry.code) for entry in entries):
            return Rejection(message, "results", is_deliberate=False)
        if entries and entries[-1].opcode == _STAR_CALL_OPCODE and isinstance(error, TypeError):
            return Rejection(message, "binding", is_deliberate=False)
    is_deliberate = _is_deliberate(error, entries)
    is_defect = isinstance(error, AttributeError | NameError) or (
        isinstance(error, ImportError | SyntaxError) and not is_deliberate
    )
    return Rejection(
        message,
        "kernel",
        is_deliberate,
        is_accidental=not is_deliberate and isinstance(error, (*_PROGRAMMING_ERRORS, IndexError)),
        defect=type(error).__name__ if is_defect else "",
        # If an operator that the user's code called has raised it, the user declared nothing.
        is_not_implemented=isinstance(error, NotImplementedError)
        and (not list_user_code(error) or _is_raised_by_user(error)),
    )


def format_error(error: Exception) -> str:
    """Format the type and the first paragraph of `error` as one line."""
    # An error of Triton's compiler starts with an excerpt of the source.
    text = getattr(error, "error_message", None) or error
    first_paragraph = str(text).strip().partition("\n\n")[0]
    message = f"{type(error).__name__}: {first_paragraph}"[:_MAX_MESSAGE_LENGTH]
    return " ".join(message.split()).encode(errors="backslashreplace").decode()


def _list_traceback_entries(error: Exception) -> list[_TracebackEntry]:
    """List the traceback of `error` without opconform's frames, the outermost first."""
    entries = []
    node = error.__traceback__
    while node:
        code = node.tb_frame.f_code
        if not code.co_filename.startswith(_OPCONFORM_DIRECTORY):
            entries.append(_TracebackEntry(code, code.co_code[node.tb_lasti]))
        node = node.tb_next
    return entries


def _list_frames(error: Exception) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def list_user_code(error: Exception) -> list[CodeType]:
    """Return the user's functions that `error` has passed through, the outermost first."""
    return [frame.f_code for frame in _list_frames(error) if _get_user_code_id(frame.f_code)]


def _is_raised_by_user(error: Exception) -> bool:
    innermost = _list_frames(error)[-1]
    code = innermost.f_code
    return bool(_get_user_code_id(code)) and code.co_code[innermost.f_lasti] in _RAISE_OPCODES


def is_unconditional(error: Exception) -> bool:
    """Return whether `error` comes from a `raise` that the user's code cannot avoid."""
    opcodes = {
        instruction.opcode
        for code in list_user_code(error)
        for instruction in dis.get_instructions(code)
    }
    return _is_raised_by_user(error) and opcodes.isdisjoint(dis.hasjrel)


def is_from_aten_call(error: Exception) -> bool:
    """Return whether the user's code got `error` from one of PyTorch's own operators."""
    innermost = _list_frames(error)[-1]
    if innermost.f_code.co_filename != _OPERATOR_CALL_FILE or not list_user_code(error):
        return False
    return str(innermost.f_locals.get("self")).startswith("aten.")


def _is_outside_kernel(entry: _TracebackEntry) -> bool:
    is_forwarding = _is_variadic_wrapper(entry.code) and entry.opcode == _STAR_CALL_OPCODE
    return is_forwarding or entry.code.co_filename.startswith(_DISPATCH_PATHS)


def _is_deliberate(error: Exception, entries: list[_TracebackEntry]) -> bool:
    """Return whether a check raised `error`: the user's, `torch._check` or another operator's."""
    is_compiler_check = type(error).__module__ == "triton.compiler.errors"
    if not entries or is_compiler_check or isinstance(error, NotImplementedError):
        return True
    user_indices = [index for index, entry in enumerate(entries) if _get_user_code_id(entry.code)]
    if not user_indices:
        return entries[-1].opcode in _RAISE_OPCODES or not isinstance(error, _PROGRAMMING_ERRORS)
    last_user_entry, *library_entries = entries[user_indices[-1] :]
    if last_user_entry.opcode in _RAISE_OPCODES:
        return True
    if not library_entries:
        return False
    callee = library_entries[0].code
    is_check_function = callee.co_name.startswith(("_check", "_assert"))
    return is_check_function or callee.co_filename == _OPERATOR_CALL_FILE
