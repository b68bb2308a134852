"""Triton's real compiler front end, which decides whether an exception is the kernel's own."""

import functools
import warnings
from typing import Any

import triton.language as tl
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.compiler.code_generator import ast_to_ttir
from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure
from triton.runtime.jit import JITFunction, create_function_from_signature

from opconform.fuzz.workers.heartbeat import suspend_timeout

# Every feature that the interpreter runs compiles for this target, 8-bit floats included.
_TARGET = GPUTarget("cuda", 90, 32)


@functools.cache
def _create_backend() -> Any:
    return make_backend(_TARGET)


@functools.cache
def _create_options() -> Any:
    with warnings.catch_warnings(action="ignore"):
        return _create_backend().parse_options({})


@functools.cache
def list_option_names() -> frozenset[str]:
    """Return the keywords that a launch accepts besides the kernel's parameters."""
    return frozenset(vars(_create_options()))


def _flatten_specialization(path: tuple[int, ...], kind: Any, value: Any) -> dict[Any, Any]:
    """Return the constants in one argument, by their paths through nested tuples."""
    if not isinstance(kind, tuple):
        return {path: value} if kind == "constexpr" else {}
    constants: dict[Any, Any] = {}
    for index, pair in enumerate(zip(kind, value, strict=True)):
        constants |= _flatten_specialization((*path, index), *pair)
    return constants


def _summarize_error(kernel: Any, error: Exception) -> Exception:
    """Return a copy of `error` that states its root cause, and keeps no compiler state alive."""
    cause: BaseException = error
    while cause.__cause__ is not None:
        cause = cause.__cause__
    reason = getattr(cause, "error_message", None) or f"{type(cause).__name__}: {cause}"
    if isinstance(cause, CompileTimeAssertionFailure):
        reason = f"static assertion failed: {cause.error_message or ''}"
    error_type = type(error) if isinstance(error, CompilationError) else CompilationError
    summary: Exception = error_type(None, None, f"Triton rejects {kernel.__name__}: {reason}")
    summary.message = summary.error_message  # type: ignore[attr-defined]
    return summary


def find_compilation_error(kernel: Any, arguments: dict[str, Any]) -> Exception | None:
    """Return the error with which Triton rejects `kernel` for `arguments`, or None."""
    if not isinstance(tl.zeros, JITFunction):  # Triton was imported under TRITON_INTERPRET
        return None
    backend, options = _create_backend(), _create_options()
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    try:
        with suspend_timeout(), warnings.catch_warnings(action="ignore"):
            bound, specialization, _ = bind(**arguments)
            signature = {name: item[0] for name, item in zip(bound, specialization, strict=True)}
            constants: dict[Any, Any] = {}
            for index, (name, kind) in enumerate(signature.items()):
                constants |= _flatten_specialization((index,), kind, bound[name])
            source = ASTSource(kernel, signature, constants, {})
            functions = backend.get_codegen_implementation(options)
            ast_to_ttir(kernel, source, context, options, functions, backend.get_module_map())
    except Exception as error:
        return _summarize_error(kernel, error)
    return None
