"""Map a contract method and its arguments to a function of calls.h and its arguments."""

import re
from collections.abc import Sequence
from itertools import chain, count
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from opconform.adapters.reproducer_source import parse_cpp_definitions
from opconform.fuzz.generators.dispatch.kernel_keys import KernelBatches
from opconform.reference_impl import DTYPES, Tensor, count_bytes
from opconform.reference_impl.dispatch.kernel_table import KernelKey
from opconform.reference_impl.tensor.arrays import allocate_storage

PREAMBLE, _HELPER_SECTION, _CALL_SECTION = re.split(
    r"^// (?:Helpers|Calls).*\n", Path(__file__).with_name("calls.h").read_text(), flags=re.M
)
CALL_SOURCES = dict(parse_cpp_definitions(_CALL_SECTION))
DEFINITIONS = [*parse_cpp_definitions(_HELPER_SECTION), *CALL_SOURCES.items()]
DTYPE_CODES = {name: code for code, name in enumerate(DTYPES)}
"""The values of ScalarType, which are fixed by the format of exported programs."""
_CPP_SCALAR_TYPES = {
    **{name: f"{name}_t" for name in DTYPES if re.fullmatch(r"u?int\d+", name)},
    "float16": "Half",
    "bfloat16": "BFloat16",
    "float32": "float",
    "float64": "double",
    "bool": "bool",
}


def _list_function_names() -> list[str]:
    """List the functions of calls.h, with a template instantiated for each scalar type."""
    names = []
    for name, source in CALL_SOURCES.items():
        if "class T>" in source:
            names += [f"{name}<{scalar_type}>" for scalar_type in _CPP_SCALAR_TYPES.values()]
        else:
            names.append(name)
    return names


FUNCTION_NAMES = _list_function_names()
# Methods with one function for each argument count, such as same_dtype_2 and same_dtype_3.
_METHODS_SUFFIXED_BY_ARITY = {name[:-2] for name in CALL_SOURCES if re.search(r"_\d$", name)}
# Methods with one function for each value of the second argument, such as has_rank_at_most.
_METHODS_SUFFIXED_BY_ARGUMENT = ("has_dtype_class", "has_rank", "has_dim_order")
METHODS = {
    re.sub(r"_\d$", "", name)
    for name in CALL_SOURCES
    if not name.startswith(_METHODS_SUFFIXED_BY_ARGUMENT)
}.union(_METHODS_SUFFIXED_BY_ARGUMENT)
DATA_METHODS = ("share_data", "copy_data", "set_data", "reset_data")
REGISTERING_METHODS = ("find_kernels", "has_kernels", "fill_kernel_table")
# The fill patterns of a data method's destination and source, so that a copy can be detected.
_DATA_PATTERNS = (0, 0x0101010101010101)


class TensorWithData(Struct, gc=False):
    """A tensor whose `byte_count` bytes of data repeat the little-endian int64 `pattern`."""

    tensor: Tensor
    byte_count: int
    pattern: int


class NumberedKernel(Struct):
    operator: str
    key: str | None
    number: int


def resolve_native_call(method: str, arguments: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """Return the name of the function that implements `method`, and the converted `arguments`."""
    if method in _METHODS_SUFFIXED_BY_ARITY:
        return f"{method}_{len(arguments)}", arguments
    if method in _METHODS_SUFFIXED_BY_ARGUMENT:
        tensor, suffix, *other_arguments = arguments
        return f"{method}_{suffix}", (tensor, *other_arguments)
    if method.endswith("extract_scalar"):
        tensor, dtype = arguments
        return f"{method}<{_CPP_SCALAR_TYPES[dtype]}>", (_attach_scalar_value(tensor),)
    if method in DATA_METHODS:
        return method, list(map(_attach_data, arguments, _DATA_PATTERNS))
    if method == "guard_kernel":
        first, second, dim, error, has_message = arguments
        return method, (first, second, dim, error == "InvalidArgument", has_message)
    if "_kernels" in method:
        batches, lookups = _number_kernels(arguments[0]), arguments[1]
        if method == "find_kernels_in_list":
            return method, (tuple(chain.from_iterable(batches)), lookups)
        return method, (batches, lookups)
    return method, arguments


def _attach_scalar_value(tensor: Tensor) -> TensorWithData | Tensor:
    """Allocate only the first element of `tensor`: extracting a scalar must not read another."""
    if 0 in tensor.sizes:
        return replace(tensor, has_data=False)
    element = allocate_storage(Tensor(dtype=tensor.dtype, value=tensor.value)).tobytes()
    return TensorWithData(tensor, len(element), int.from_bytes(element[:8], "little", signed=True))


def _attach_data(argument: Any, pattern: int) -> Any:
    has_data = isinstance(argument, Tensor) and argument.has_data
    return TensorWithData(argument, count_bytes(argument), pattern) if has_data else argument


def _number_kernels(batches: KernelBatches) -> tuple[tuple[NumberedKernel, ...], ...]:
    """Number the kernels consecutively across `batches`."""
    numbers = count()
    numbered_batches = []
    for batch in batches:
        kernels = [
            NumberedKernel(kernel.operator, _format_kernel_key(kernel.key), next(numbers))
            for kernel in batch
        ]
        numbered_batches.append(tuple(kernels))
    return tuple(numbered_batches)


def _format_kernel_key(key: KernelKey | None) -> str | None:
    """Format `key` as operator_registry.h documents."""
    if key is None:
        return None
    entries = [f"{DTYPE_CODES[dtype]};{','.join(map(str, dim_order))}" for dtype, dim_order in key]
    return f"v1/{'|'.join(entries)}"
