"""The ExecuTorch adapter, in which each contract method is a call into the shim."""

import ctypes
import os
from array import array
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from opconform.adapters import native
from opconform.adapters.executorch import calls
from opconform.adapters.executorch.package import SANITIZER_FLAGS, Package, parse_sanitize_option
from opconform.adapters.executorch.reproducers import write_reproducer
from opconform.conformance.call_checks import expand_to_call_checks
from opconform.conformance.errors import AbortedError, RefusedError
from opconform.conformance.tensor.contract import Guarded, Moved, Resized
from opconform.fuzz.generators.dispatch.kernel_keys import Lookup
from opconform.fuzz.outcomes import DIED
from opconform.fuzz.rule import Check, UnexercisedError
from opconform.reference_impl import Tensor, TensorDialect

# Special byte counts of a tensor, as in shim.cpp.
_NO_DATA = -1
_UNREAD_DATA = -2
_FUNCTION_INDICES = {name: index for index, name in enumerate(calls.FUNCTION_NAMES)}
_DYNAMISM_CODES = {"static": 0, "bound": 1, "unbound": 2}
_RESULT_TYPES: dict[str, Any] = {
    **dict.fromkeys(("resize", "resize_wide", "resize_unsigned", "assert_resize"), Resized),
    **dict.fromkeys(calls.DATA_METHODS, Moved),
    "guard_kernel": Guarded,
}


class ExecuTorchTarget:
    name = "executorch"
    tensor_dialect = TensorDialect(
        size_bits=32,
        every_stride_counts=True,
        float8_is_floating=False,
        wide_unsigned_is_integral=False,
        unbound_grows=False,
        index_order="dim-order",  # tensor_util.h promises an index into the data buffer
    )

    def __init__(self, root: str | None = None, sanitize: str = "0") -> None:
        self._package = Package.locate(root)
        self._is_sanitized = parse_sanitize_option(sanitize)
        self.version = self._package.version
        self.variant = "sanitized" if self._is_sanitized else ""
        # LD_PRELOAD is removed so that the compiler does not inherit it.
        if self._is_sanitized and not os.environ.pop("LD_PRELOAD", None):
            raise RuntimeError("a sanitized shim needs AddressSanitizer's runtime in LD_PRELOAD")
        shim = _load_shim(self._package, self._is_sanitized)
        for method in calls.METHODS:
            run_call = (
                shim.run_call_in_child if method in calls.REGISTERING_METHODS else shim.run_call
            )
            if not hasattr(self, method):
                setattr(self, method, _make_method(method, run_call))

    def lacks(self, method: str) -> str | None:
        if method == "find_kernels_in_list":
            try:
                getattr(self, method)((), (Lookup("ns::f", ()),))
            except UnexercisedError as error:
                return str(error)
        return None

    def repro(self, checks: Sequence[Check], what: str) -> str:
        is_sanitized = self._is_sanitized or what == DIED
        return write_reproducer(expand_to_call_checks(checks, self), self._package, is_sanitized)


def _load_shim(package: Package, is_sanitized: bool) -> ctypes.PyDLL:
    """Build shim.cpp against `package`, then load and initialize it."""
    stub_directory = str(package.bindings.build_stubs()) if package.bindings else ""
    flags = [
        # Prevents symbol interposition between the header's inline functions and the library's.
        "-fvisibility=hidden",
        f"-DSANITIZED={int(is_sanitized)}",
        f"-DCALLS={','.join(f'&::{name}' for name in calls.FUNCTION_NAMES)}",
        *(SANITIZER_FLAGS if is_sanitized else ()),
        *package.get_compiler_flags(stub_directory),
    ]
    library = native.build_shared_library(Path(__file__).with_name("shim.cpp"), flags)
    shim = ctypes.PyDLL(str(library))
    shim.initialize_shim()
    shim.run_call.restype = shim.run_call_in_child.restype = ctypes.c_char_p
    return shim


def _make_method(name: str, run_call: Callable[[bytes], bytes | None]) -> Callable[..., Any]:
    """Return the contract method `name`, which sends its encoded arguments to `run_call`."""
    result_type = _RESULT_TYPES.get(name, bool | int | float | str | tuple[int | bool | None, ...])
    decode_result = msgspec.json.Decoder(result_type).decode

    def call_shim(*arguments: Any) -> Any:
        function, native_arguments = calls.resolve_native_call(name, arguments)
        words = [_FUNCTION_INDICES[function]]
        _encode_values(native_arguments, words)
        response = run_call(array("q", words).tobytes())
        if response == b"aborted":
            raise AbortedError
        if response == b"refused":
            raise RefusedError
        if response == b"absent":
            raise UnexercisedError("this release does not have that overload")
        if response is None:
            raise OSError(f"fork failed, and {name} needs a child process")
        return decode_result(response)

    return call_shim


def _encode_values(values: Iterable[Any], words: list[int]) -> None:
    """Append `values` to `words`, in the int64 encoding that shim.cpp reads."""
    for value in values:
        value_type = type(value)
        if value_type is Tensor:
            data_marker = _UNREAD_DATA if value.has_data else _NO_DATA
            _encode_tensor(value, data_marker, value.offset, words)
        elif value_type is int or value_type is bool:
            words.append(value)
        elif value_type is str:
            words.append(calls.DTYPE_CODES[value])
        elif value_type is tuple:
            words.append(len(value))
            _encode_values(value, words)
        elif value_type is calls.TensorWithData:
            _encode_tensor(value.tensor, value.byte_count, value.pattern, words)
        elif value_type is Lookup:
            words += (*_encode_string(value.operator), len(value.key))
            for dtype, dim_order in value.key:
                words += (calls.DTYPE_CODES[dtype], len(dim_order), *dim_order)
        else:  # a NumberedKernel
            words += (*_encode_string(value.operator), *_encode_string(value.key), value.number)


def _encode_tensor(tensor: Tensor, byte_count: int, pattern: int, words: list[int]) -> None:
    """Append `tensor` to `words`. With `_UNREAD_DATA` as `byte_count`, `pattern` is an offset."""
    layout = tensor.sizes + tensor.strides
    if layout and max(layout) >> 31:
        raise UnexercisedError("a size or stride does not fit ExecuTorch's 32-bit integers")
    words += (
        calls.DTYPE_CODES[tensor.dtype],
        _DYNAMISM_CODES[tensor.dynamism],
        len(tensor.sizes),
        byte_count,
        pattern,
    )
    words += layout
    words += tensor.dim_order


def _encode_string(text: str | None) -> tuple[int, ...]:
    """Encode `text` as a length and a null-terminated array. None has length 0."""
    return (0,) if text is None else (len(text) + 1, *text.encode("ascii"), 0)
