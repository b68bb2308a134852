"""Calls into PyTorch, shared by the adapter and its reproducers.

A reproducer gets a copy of the definitions that it uses, so nothing here may refer to opconform.
"""

import ctypes
import itertools
import re
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

REJECTION_ERRORS = (RuntimeError, ValueError, TypeError, IndexError, AttributeError)


class KernelLog(threading.local):
    def __init__(self) -> None:
        self.names: list[str] = []


executed_kernels = KernelLog()


def format_type(jit_type: Any) -> str:
    """Format `jit_type` in schema syntax, with the members of each Union sorted."""
    text: str = jit_type.str()
    if "Union" not in text and "Future" not in text and "RRef" not in text:
        return text
    kind = jit_type.kind().removesuffix("Type")
    members = [format_type(member) for member in jit_type.containedTypes()]
    if kind == "List":
        return f"{members[0]}[]"
    if kind == "Optional":
        return f"{members[0]}?"
    if kind == "Union":
        members.sort()
    prefix = "" if kind == "Tuple" else kind
    return f"{prefix}({', '.join(members)})"


def format_default(argument: Any) -> str | None:
    if not argument.has_default_value():
        return None
    value = argument.default_value
    if type(value) is int and argument.real_type.str() == "float?":
        value = float(value)
    return repr(str(value) if isinstance(value, torch.device) else value)


def get_alias_info(argument: Any) -> tuple[tuple[str, ...], tuple[str, ...], bool]:
    """Return the named alias sets of `argument` before and after the call, and its write flag."""
    alias = argument.alias_info
    if not alias:
        return (), (), False
    before = sorted(name for name in alias.before_set if name[0] != "$")
    return tuple(before), tuple(sorted(alias.after_set)), alias.is_write


def get_argument_fields(argument: Any) -> dict[str, Any]:
    """Return the non-empty attributes of `argument`, which is a schema's argument or result."""
    alias_before, alias_after, is_written = get_alias_info(argument)
    fields = {
        "alias_before": alias_before,
        "alias_after": alias_after,
        "written": is_written,
        "type": format_type(argument.real_type),
        "name": argument.name,
        "default": format_default(argument),
        "keyword_only": argument.kwarg_only,
    }
    fields = {name: value for name, value in fields.items() if value}
    if argument.N is not None:
        fields["size"] = argument.N
    return fields


def get_schema_fields(schema: Any) -> dict[str, Any]:
    """Return the non-empty attributes of `schema`."""
    text = str(schema)
    fields = {
        "name": schema.name,
        "overload": schema.overload_name,
        "arguments": tuple([get_argument_fields(argument) for argument in schema.arguments]),
        "results": tuple([get_argument_fields(result) for result in schema.returns]),
        "variadic_arguments": "...) -> " in text,
        "variadic_results": text.endswith(("...", "...)")),
    }
    return {name: value for name, value in fields.items() if value}


def find_error_column(text: str) -> int | None:
    """Parse the schema `text`, and return the 1-based column that the error underlines."""
    try:
        torch._C.parse_schema(text)
    except REJECTION_ERRORS as error:
        if match := re.search(r"(.*)\n( *)~* <--- HERE", str(error)):
            line, byte_offset = match[1], len(match[2])
            return len(line.encode()[:byte_offset].decode(errors="replace")) + 1
    return None


def poison_freed_memory() -> None:
    """Make glibc overwrite freed memory, so that a use after free fails deterministically."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(-6, 1)  # M_PERTURB


def make_kernel(name: str) -> Callable[..., None]:
    """Return a kernel that only appends `name` to `executed_kernels`."""
    return lambda *arguments, **keywords: executed_kernels.names.append(name)


def get_handle(operator: str) -> Any:
    name, _, overload = operator.partition(".")
    return torch._C._dispatch_find_schema_or_throw(name, overload)


def make_echo_kernel(
    name: str, operator: str, returned_indices: Sequence[int]
) -> Callable[..., Any]:
    """Return a kernel for `operator` that returns its arguments at `returned_indices`."""

    def run_kernel(*arguments: Any, **keywords: Any) -> Any:
        executed_kernels.names.append(name)
        schema = get_handle(operator).schema()
        # PyTorch does not pass default values to a Python kernel.
        values = list(arguments)
        for parameter in schema.arguments[len(arguments) :]:
            values.append(keywords.get(parameter.name, parameter.default_value))
        results = tuple([values[index] for index in returned_indices])
        return results[0] if len(results) == len(schema.returns) == 1 else results

    return run_kernel


def make_redispatch_kernel(name: str, operator: str | None) -> Callable[..., Any]:
    """Return a kernel that redispatches to the next key.

    If `operator` is None, the kernel is a fallback, and receives the operator as an argument.
    """

    def run_kernel(keys: Any, *arguments: Any, **keywords: Any) -> Any:
        executed_kernels.names.append(name)
        lower_keys = keys.remove(keys.highestPriorityTypeId())
        if operator is None:
            return arguments[0].redispatch(lower_keys, *arguments[1:], **keywords)
        return get_handle(operator).redispatch_boxed(lower_keys, *arguments, **keywords)

    return run_kernel


class Functor:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.function(*arguments, **keywords)


def call_boxed(operator: str, *stack: Any) -> Any:
    """Call `operator` boxed. The last values of `stack` are its keyword-only arguments."""
    handle = get_handle(operator)
    names = [argument.name for argument in handle.schema().arguments if argument.kwarg_only]
    positional_count = len(stack) - len(names)
    keywords = dict(zip(names, stack[positional_count:], strict=True))
    return torch._C._dispatch_call_boxed(handle, *stack[:positional_count], **keywords)


def call_with_keys(overload: Any, keys: Sequence[str]) -> Any:
    """Call `overload` with `keys` added to the thread-local included dispatch keys."""
    included_keys = torch._C._dispatch_tls_local_include_set()
    for key in keys:
        included_keys = included_keys.add(torch._C._parse_dispatch_key(key))
    excluded_keys = torch._C._dispatch_tls_local_exclude_set()
    with torch._C._ForceDispatchKeyGuard(included_keys, excluded_keys):
        return overload()


def record_call(call: Callable[[], Any]) -> tuple[list[str], Any]:
    """Return the names of the kernels that `call` runs, and its result (Ellipsis if it raises)."""
    executed_kernels.names.clear()
    try:
        result = call()
    except REJECTION_ERRORS:
        result = ...
    return list(executed_kernels.names), result


def make_comparable(value: Any) -> Any:
    """Convert `value` so that == distinguishes 1 from 1.0, 0.0 from -0.0, and tensors by keys."""
    if isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else value
        return type(value), [make_comparable(item) for item in items]
    return repr(torch._C._dispatch_keys(value) if isinstance(value, torch.Tensor) else value)


def is_accepted(call: Callable[[], object]) -> bool:
    try:
        call()
    except REJECTION_ERRORS:
        return False
    return True


def list_dispatch_reasons(operator: str, keys: Sequence[str]) -> list[Any]:
    """For each of `keys`, return the kind of registration that fills its dispatch table entry."""
    reasons_by_label = {
        "kernel": "direct",
        "default backend kernel": "explicit",
        "math kernel": "implicit",
        "autograd kernel": "autograd",
        "ambiguous autogradother": "ambiguous",
    }
    table = "\n" + torch._C._dispatch_dump_table(operator)
    rows = [re.search(rf"\n{re.escape(key)}: .*\[(.*)\]", table) for key in keys]
    return [reasons_by_label.get(row[1], "none") if row else "none" for row in rows]


def get_shim_flags() -> list[str]:
    """Return the flags that compile and link C++ code against the installed PyTorch."""
    root = Path(torch.__file__).parent
    # conda installs the headers at the root of its environment.
    prefix = root if (root / "include/ATen").exists() else (root / "../../../..").resolve()
    return [
        "-std=c++20",
        "-O0",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch._C._GLIBCXX_USE_CXX11_ABI)}",
        f"-I{prefix / 'include'}",
        f"-L{root / 'lib'}",
        f"-Wl,-rpath,{root / 'lib'}",
        "-lc10",
        "-ltorch_cpu",
    ]


class Shim:
    """The functions of shim.cpp. Each `register_*` method returns a function that undoes it."""

    def __init__(self, path: Path | str) -> None:
        self.library = library = ctypes.PyDLL(str(path))
        for function in library.register_legacy, library.register_boxed, library.find_difference:
            function.restype = ctypes.c_char_p
        callback_type = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
        self.log_callback = callback_type(lambda name: executed_kernels.names.append(name.decode()))
        library.set_log_callback(self.log_callback)
        self.registration_ids = itertools.count()

    def register_legacy(self, links: Sequence[tuple[str, str]]) -> Callable[[], object]:
        """Register each (schema, kernel name) pair of `links` through RegisterOperators."""
        strings = [text.encode() for link in links for text in link]
        array = (ctypes.c_char_p * len(strings))(*strings)
        return self.register_with(self.library.register_legacy, array, len(strings))

    def register_boxed(
        self,
        operator: str,
        key: str,
        name: str,
        signature: str | None,
        returned_indices: Sequence[int],
    ) -> Callable[[], object]:
        strings = [text.encode() if text else None for text in (operator, key, name, signature)]
        array = (ctypes.c_int * len(returned_indices))(*returned_indices)
        return self.register_with(self.library.register_boxed, *strings, array, len(array))

    def register_with(self, function: Any, *arguments: Any) -> Callable[[], object]:
        registration_id = next(self.registration_ids)
        if message := function(registration_id, *arguments):
            raise RuntimeError(message.decode(errors="replace"))
        return lambda: self.library.release_registration(registration_id)

    def find_difference(self, declared: str, kernel: str) -> Any:
        """Return (aspect, position) of the first difference between two schemas, or None."""
        message = self.library.find_difference(declared.encode(), kernel.encode())
        if message is None:
            return None
        if match := re.match(rb"The number of (argument|return)s is different", message):
            return f"{match[1].decode()} count", None
        if match := re.match(rb"Type mismatch in (argument|return) (\d+)", message):
            return f"{match[1].decode()} type", int(match[2])
        raise RuntimeError(message.decode(errors="replace"))
