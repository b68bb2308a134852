"""Write one kernel call as a C++ file that needs only ExecuTorch, and fails while it is wrong."""

import json
import math
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opconform.adapters.executorch.ops.scenarios import Scenario
from opconform.adapters.executorch.ops.stack import (
    StackList,
    StackTensor,
    StackValue,
    list_tensors,
)
from opconform.adapters.executorch.reproducers import SCALAR_TYPES, find_identifiers
from opconform.adapters.executorch.sources.loading import KernelSources
from opconform.adapters.reproducer_source import parse_cpp_definitions, select_used_definitions
from opconform.conformance.ops.contract import REDZONE_BYTES
from opconform.fuzz.operators.calls import format_slot
from opconform.reference_impl.tensor.dtypes import DTYPES
from opconform.reports.formatting import escape_line

_MAX_ELEMENTS = 2**13
_ELEMENT_TYPES = {
    "bool": "bool",
    "float16": "executorch::aten::Half",
    "bfloat16": "executorch::aten::BFloat16",
    "float32": "float",
    "float64": "double",
    **{name: f"{name}_t" for name in DTYPES if name.removeprefix("u").startswith("int")},
}
_LIST_FUNCTIONS = {
    "int": "make_integers",
    "float": "make_array<double>",
    "bool": "make_array<bool>",
    "Tensor": "make_list<Tensor>",
    "Tensor?": "make_list<std::optional<Tensor>>",
}
_PREAMBLE, _VALUE_SECTION, _, _REPRODUCER_SECTION = (
    section
    for name in ("values.h", "reproducer.h")
    for section in Path(__file__).with_name(name).read_text("utf-8").split("// Definitions.\n")
)
_DEFINITIONS = parse_cpp_definitions(_VALUE_SECTION + _REPRODUCER_SECTION)


def write_reproducer(scenario: Scenario, sources: KernelSources, rejects_by_assertion: bool) -> str:
    """Return C++ source whose second line builds and runs it, or "" if it would be too long."""
    tensors = list_tensors(scenario.stack)
    literal_counts = [math.prod(tensor.sizes) for tensor in tensors if tensor.slot]
    literal_counts += [
        math.prod(size or 0 for size in output.sizes) for output in scenario.expectation.outputs
    ]
    checks = list(_list_checks(scenario, tensors))
    if sum(literal_counts) > _MAX_ELEMENTS or "" in checks:
        return ""
    definitions = [
        f"EValue* tensor{index} = {_format_tensor(tensor, scenario)};"
        + (f"  // {escape_line(format_slot(tensor.slot))}" if tensor.slot else "  // out")
        for index, tensor in enumerate(tensors)
    ]
    names = (f"tensor{index}" for index in range(len(tensors)))
    arguments = ", ".join(_format_value(value, names) for value in scenario.stack)
    call = f"call_kernel({json.dumps(scenario.call.operator)}, {{{arguments}}}, &allocator)"
    body = [
        *definitions,
        "executorch::extension::MallocMemoryAllocator allocator;",
        f"if ({call} != Error::Ok) continue;  // a rejection is correct",
        *(f"if ({check}) return 1;" for check in checks),
    ]
    main = [
        "int main() {",
        "  runtime_init();",
        "  for (bool side : {false, true}) {",
        "    is_guard_before = side;",
        *(f"    {line}" for line in body),
        "  }",
        "}",
    ]
    lines = [
        "// Save this as repro.cpp, and run:",
        f"// {escape_line(_format_shell_command(sources))}",
        "#include <executorch/extension/memory_allocator/malloc_memory_allocator.h>",
        "#include <sys/mman.h>",
        "#include <cmath>",
        *filter(None, _PREAMBLE.splitlines()[1:]),
        "void* allocate_bytes(size_t size) { return memset(malloc(size + 15), 0x7f, size + 15); }",
        *select_used_definitions("\n".join(main), _DEFINITIONS, find_identifiers),
        *(['extern "C" void et_pal_abort() { exit(0); }'] if rejects_by_assertion else []),
        "",
        *main,
    ]
    return "\n".join(lines) + "\n"


def _format_shell_command(sources: KernelSources) -> str:
    link_flags = ["-Wl,--no-as-needed", *map(str, sources.libraries)]
    for directory in dict.fromkeys(library.parent for library in sources.libraries):
        link_flags += ["-Xlinker", "-rpath", "-Xlinker", str(directory)]
    flags = [*link_flags, *sources.package.get_compiler_flags()]
    return f"{shlex.join(['c++', 'repro.cpp', '-o', 'repro', *flags])} && ./repro"


def _list_checks(scenario: Scenario, tensors: list[StackTensor]) -> Iterator[str]:
    """Yield the condition for each wrong output, or "" for one that C++ cannot compare."""
    indices = [
        index for index, tensor in enumerate(tensors) if not (tensor.slot or tensor.is_unused)
    ]
    indices += [
        index
        for index, tensor in enumerate(tensors)
        if tensor.slot and tensor.slot[0] in scenario.written_names
    ]
    expectation = scenario.expectation
    for index, output in zip(indices, expectation.outputs, strict=False):
        tensor, values = tensors[index], output.values
        element_type = _ELEMENT_TYPES.get(tensor.dtype)
        if values is not None and values.ndim == len(tensor.dim_order):
            values = values.transpose(tensor.dim_order)
        if values is not None and tensor.dtype.startswith("complex"):
            element_type = {"complex64": "float", "complex128": "double"}.get(tensor.dtype)
            values = np.stack([values.real, values.imag], -1)
        elements = "" if values is None else _format_elements(values.real.astype(float))
        arguments = f"tensor{index}, {_format_items(output.sizes)}, {{{elements}}}"
        condition = f"is_wrong<{element_type}>({arguments}, {expectation.tolerance:.3g})"
        yield condition if element_type else ""


def _format_tensor(tensor: StackTensor, scenario: Scenario) -> str:
    dtype, element_type = np.dtype(tensor.dtype), _ELEMENT_TYPES.get(tensor.dtype)
    if not element_type:  # its bytes are written as integers
        dtype = np.dtype(f"uint{8 * min(dtype.itemsize, 8)}")
        element_type = f"{dtype}_t"
    count = math.prod(tensor.sizes) * DTYPES[tensor.dtype].itemsize // dtype.itemsize
    elements = ""
    if tensor.slot:
        values = np.frombuffer(scenario.inputs[tensor.slot].image, dtype, count, REDZONE_BYTES)
        elements = f", {{{_format_elements(values)}}}"
    dynamism = "STATIC" if tensor.is_static else "DYNAMIC_BOUND"
    arguments = (
        f"ScalarType::{SCALAR_TYPES[tensor.dtype]}",
        _format_items(tensor.sizes),
        _format_items(tensor.dim_order),
        f"make_data<{element_type}>({count}{elements})",
        f"TensorShapeDynamism::{dynamism}",
    )
    return f"make_tensor({', '.join(arguments)})"


def _format_elements(values: NDArray[Any]) -> str:
    if values.dtype.kind in "biu":
        suffix = "u" if values.dtype.kind == "u" else ""
        return ", ".join(_format_number(item) + suffix for item in values.ravel().tolist())
    # NumPy prints the shortest digits that identify a float32.
    items = values.ravel() if values.dtype == float else values.astype(np.float32).ravel()
    return ", ".join(_format_number(float(str(item))) for item in items)


def _format_items(items: tuple[Any, ...] | list[Any]) -> str:
    return f"{{{', '.join(map(_format_number, items))}}}"


def _format_number(number: float) -> str:
    if isinstance(number, float) and not math.isfinite(number):
        return "NAN" if math.isnan(number) else "INFINITY" if number > 0 else "-INFINITY"
    return "INT64_MIN" if number == -(2**63) and isinstance(number, int) else json.dumps(number)


def _format_value(value: StackValue, tensor_names: Iterator[str]) -> str:
    if isinstance(value, StackTensor):
        return next(tensor_names)
    if isinstance(value, StackList):
        items = [
            _format_number(item)
            if isinstance(item, int | float)
            else _format_value(item, tensor_names)
            for item in value.items
        ]
        return f"{_LIST_FUNCTIONS[value.kind]}({{{', '.join(items)}}})"
    if isinstance(value, str):
        characters = ", ".join(
            f"'{chr(byte)}'" if chr(byte).isalnum() and byte < 128 else f"char({byte})"
            for byte in value.encode()
        )
        return f"make_array<char>({{{characters}}})"
    if value is None:
        return "make_none()"
    cpp_type = {bool: "bool", int: "int64_t", float: "double"}[type(value)]
    return f"make_value<{cpp_type}>({_format_number(value)})"
