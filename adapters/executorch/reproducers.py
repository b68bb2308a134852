"""Write calls as a C++ file that needs only ExecuTorch, and exits non-zero on a wrong result."""

import json
import re
import shlex
from collections.abc import Sequence
from typing import Any

import msgspec

from opconform.adapters.executorch import calls
from opconform.adapters.executorch.package import SANITIZER_FLAGS, Package
from opconform.adapters.reproducer_source import select_used_definitions
from opconform.conformance.call_checks import MethodCallCheck, RejectionKind
from opconform.fuzz.generators.dispatch.kernel_keys import Lookup
from opconform.reference_impl import Tensor
from opconform.reports.formatting import escape_line

SCALAR_TYPES = {
    "uint8": "Byte",
    "int8": "Char",
    "int16": "Short",
    "int32": "Int",
    "int64": "Long",
    "float16": "Half",
    "float32": "Float",
    "float64": "Double",
    "complex32": "ComplexHalf",
    "complex64": "ComplexFloat",
    "complex128": "ComplexDouble",
    "bool": "Bool",
    "qint8": "QInt8",
    "quint8": "QUInt8",
    "qint32": "QInt32",
    "bfloat16": "BFloat16",
    "quint4x2": "QUInt4x2",
    "quint2x4": "QUInt2x4",
    "bits1x8": "Bits1x8",
    "bits2x4": "Bits2x4",
    "bits4x2": "Bits4x2",
    "bits8": "Bits8",
    "bits16": "Bits16",
    "float8_e5m2": "Float8_e5m2",
    "float8_e4m3fn": "Float8_e4m3fn",
    "float8_e5m2fnuz": "Float8_e5m2fnuz",
    "float8_e4m3fnuz": "Float8_e4m3fnuz",
    "uint16": "UInt16",
    "uint32": "UInt32",
    "uint64": "UInt64",
}
_UNREAD_DATA_BYTES = 8  # the size of the array `unread_data` in calls.h
_PATTERN_BYTES = 8  # a fill pattern is an int64
_ALLOCATOR_SOURCE = """\
template <class T> T* allocate(size_t count) {
  size_t size = count * sizeof(T);
  return size ? static_cast<T*>(memset(malloc(size), 0xA5, size)) : nullptr;
}"""
_ASSERTION_SOURCE = """\
extern "C" void et_pal_abort() { std::longjmp(abort_context, 1); }
bool is_mismatch(Text actual, std::initializer_list<Text> allowed) {
  printf("expected %s, got %s\\n", allowed.begin()->c_str(), actual.c_str());
  return std::find(allowed.begin(), allowed.end(), actual) == allowed.end();
}"""


def write_reproducer(
    checks: Sequence[MethodCallCheck], package: Package, is_sanitized: bool
) -> str:
    """Return C++ source that runs `checks`. Its second line builds it against `package`."""
    body = "\n".join(map(_write_check, checks))
    main = (
        "int main() {\n  runtime_init();\n  int mismatch_count = 0;\n"
        f"{body}\n  return mismatch_count > 0;\n}}"
    )
    definitions = select_used_definitions(
        f"{_ASSERTION_SOURCE}\n{main}", calls.DEFINITIONS, find_identifiers
    )
    preamble = [line for line in calls.PREAMBLE.splitlines() if not line.startswith("//")]
    # Every type that the kernel headers provide, such as KernelKey, has "Kernel" in its name.
    needs_kernel_headers = any("Kernel" in definition for definition in definitions)
    if not needs_kernel_headers:
        preamble = [line for line in preamble if "/kernel/" not in line]
    # `DEFINITIONS` lists helpers before calls, so the last one is a function that `main` tests.
    # Blank lines set it apart for the reader.
    *helpers, tested_function = definitions
    lines = [
        "// Save this as repro.cpp, and run:",
        f"// {escape_line(_format_shell_command(package, is_sanitized))}",
        *preamble,
        _ALLOCATOR_SOURCE,
        *helpers,
        _ASSERTION_SOURCE,
        "",
        tested_function,
        "",
        main,
    ]
    return "\n".join(lines) + "\n"


def _format_shell_command(package: Package, is_sanitized: bool) -> str:
    """Return the command that builds and runs repro.cpp."""
    commands = [package.bindings.format_stub_command(["c++"])] if package.bindings else []
    flags = [*(SANITIZER_FLAGS if is_sanitized else ()), *package.get_compiler_flags()]
    commands.append(shlex.join(["c++", "repro.cpp", "-o", "repro", *flags]))
    commands.append("ASAN_OPTIONS=detect_leaks=0 ./repro" if is_sanitized else "./repro")
    return " && ".join(commands)


def find_identifiers(code: str) -> set[str]:
    return set(re.findall(r"\w+", re.sub(r"//.*", "", code)))


def _write_check(check: MethodCallCheck) -> str:
    """Return the statement that makes the call of `check` and counts a mismatch."""
    function, arguments = calls.resolve_native_call(check.method, check.arguments)
    argument_list = ",\n        ".join(
        map(_format_value, arguments, _list_parameter_types(function))
    )
    allowed = ", ".join(json.dumps(_format_result(result)) for result in check.allowed)
    comments = "".join(
        f"  // {escape_line(str(argument.tensor))}\n"
        for argument in arguments
        if isinstance(argument, calls.TensorWithData) and argument.tensor.value is not None
    )
    return (
        f"{comments}  mismatch_count += is_mismatch(catch_abort([] {{\n"
        f"    return to_json(::{function}(\n        {argument_list}));\n"
        f"  }}), {{{allowed}}});"
    )


def _list_parameter_types(function: str) -> list[str]:
    """Read the C++ parameter types of `function` from its definition in calls.h."""
    source = calls.CALL_SOURCES[function.partition("<")[0]]
    parameters = source.partition("(")[2].partition(")")[0]
    return [parameter.rpartition(" ")[0] for parameter in parameters.split(", ")]


def _format_result(result: Any) -> str:
    """Format `result` as `to_json` in calls.h does."""
    if isinstance(result, float):
        return f"{result:.17e}"
    if isinstance(result, RejectionKind):
        return str(result)
    return msgspec.json.encode(result).decode()


def _format_value(value: Any, cpp_type: str) -> str:
    """Return a C++ expression for `value`. `cpp_type` provides the element type of a tuple."""
    match value:
        case Tensor():
            offset = value.offset % _UNREAD_DATA_BYTES
            data = f"unread_data + {offset}" if value.has_data else "nullptr"
            return _format_tensor(value, data)
        case calls.TensorWithData(tensor, byte_count, pattern):
            unsigned_pattern = pattern % 256 ** min(byte_count, _PATTERN_BYTES)
            return _format_tensor(tensor, f"make_buffer({byte_count}, {unsigned_pattern:#x})")
        case calls.NumberedKernel(operator, key, number):
            kernel_key = f"KernelKey({json.dumps(key) if key else ''})"
            return f"Kernel({json.dumps(operator)}, {kernel_key}, make_dummy_function({number}))"
        case Lookup(operator, key):
            entries = ", ".join(
                f"make_meta({_format_dtype(dtype)}, {_format_array(dim_order, 'uint8_t')})"
                for dtype, dim_order in key
            )
            return f"Lookup{{{json.dumps(operator)}, make_array<TensorMeta>({{{entries}}})}}"
        case tuple():
            return _format_array(value, cpp_type.removeprefix("ArrayRef<").removesuffix(">"))
        case str():
            return _format_dtype(value)
    return "INT64_MIN" if value == -(2**63) else json.dumps(value)


def _format_dtype(dtype: str) -> str:
    return f"ScalarType::{SCALAR_TYPES[dtype]}"


def _format_array(items: Sequence[Any], element_type: str) -> str:
    elements = ", ".join(_format_value(item, element_type) for item in items)
    return f"make_array<{element_type}>({{{elements}}})"


def _format_tensor(tensor: Tensor, data: str) -> str:
    """Return a C++ expression for `tensor`, with the expression `data` as its data pointer."""
    arguments = [
        _format_dtype(tensor.dtype),
        _format_array(tensor.sizes, "int32_t"),
        _format_array(tensor.strides, "int32_t"),
        _format_array(tensor.dim_order, "uint8_t"),
    ]
    # The last two parameters default to a null pointer and static dynamism.
    if tensor.dynamism != "static":
        arguments += [data, f"TensorShapeDynamism::DYNAMIC_{tensor.dynamism.upper()}"]
    elif data != "nullptr":
        arguments.append(data)
    return f"make_tensor({', '.join(arguments)})"
