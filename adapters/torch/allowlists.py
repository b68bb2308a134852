"""The PyTorch adapter's methods for the allowlist suite: op_allowlist.h and torchgen."""

import ctypes
import json
import random
import shlex
from collections.abc import Callable, Sequence
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

from opconform.adapters import native
from opconform.adapters.reproducer_source import parse_cpp_definitions
from opconform.adapters.runtime_calls import make_adapter_method
from opconform.adapters.torch import runtime_api, runtime_api_checks
from opconform.conformance.allowlist.contract import AllowlistDialect
from opconform.conformance.call_checks import REFUSED, MethodCallCheck
from opconform.conformance.errors import RefusedError
from opconform.reference_impl import Build
from opconform.reports.formatting import escape_line

_SOURCE_PATH = Path(__file__).with_name("allowlist.cpp")
_CALL_SOURCES = dict(parse_cpp_definitions(_SOURCE_PATH.read_text().partition("// Calls\n")[2]))
_MISSING_FEATURE_HANDLER = _CALL_SOURCES.pop("build_feature_required_feature_not_available")
# The methods that need allowlist.cpp.
ALLOWLIST_METHODS = (*_CALL_SOURCES, "keeps_when_compiled")
_MACROS_BY_FIELD = {
    "operators": "TORCH_OPERATOR_WHITELIST",
    "classes": "TORCH_CUSTOM_CLASS_ALLOWLIST",
    "features": "TORCH_BUILD_FEATURE_ALLOWLIST",
}


def _get_defines(build: Build, is_literal: bool) -> tuple[str, ...]:
    """Return the -D flags for `build`.

    With `is_literal`, each allowlist macro expands to the list, as in a real build. Otherwise it
    expands to a variable of allowlist.cpp, which is set at run time.
    """
    defines = []
    for field, macro in _MACROS_BY_FIELD.items():
        allowlist = getattr(build, field)
        if allowlist is not None:
            defines.append(f"-D{macro}={allowlist if is_literal else field}")
    if build.forces_schemas:
        defines.append("-DTORCH_FORCE_SCHEMA_REGISTRATION")
    if build.tracing:
        defines.append("-DENABLE_RECORD_KERNEL_FUNCTION_DTYPE")
    if not is_literal:
        defines.append("-DLISTS_AT_RUN_TIME")
    return tuple(defines)


def _get_compiler_flags() -> list[str]:
    # The GNU dialect is the default in a CMake build.
    return [*runtime_api.get_shim_flags(), "-std=gnu++20"]


@cache
def _load_library(defines: tuple[str, ...]) -> ctypes.PyDLL:
    path = native.build_shared_library(_SOURCE_PATH, [*defines, *_get_compiler_flags()])
    library = ctypes.PyDLL(str(path))
    for name in _CALL_SOURCES:
        result_type = ctypes.c_char_p if name == "require_feature" else ctypes.c_bool
        getattr(library, name).restype = result_type
    return library


def build_every_configuration() -> None:
    """Compile allowlist.cpp for each combination of macros that a rule can request."""
    allowlists = (None, "")  # only whether a list is defined affects the compilation
    builds = [
        Build(*fields) for fields in product(allowlists, allowlists, allowlists, (False, True))
    ]
    builds += [Build(features=features, tracing=True) for features in allowlists]
    builds += [Build("", "", features, True, True) for features in allowlists]
    # A random order lets workers that start together compile different configurations.
    random.Random().shuffle(builds)
    for build in builds:
        _load_library(_get_defines(build, is_literal=False))


def _make_method(name: str) -> Callable[..., Any]:
    """Return a method that calls the function `name` of allowlist.cpp."""

    def call_library(self: object, build_or_list: Build | str, item: str) -> Any:
        if isinstance(build_or_list, str):
            library = _load_library(_get_defines(Build(), is_literal=False))
            return getattr(library, name)(build_or_list.encode(), item.encode())
        library = _load_library(_get_defines(build_or_list, is_literal=False))
        allowlists = [(getattr(build_or_list, field) or "").encode() for field in _MACROS_BY_FIELD]
        library.set_lists(*allowlists)
        return getattr(library, name)(item.encode())

    return call_library


class TorchAllowlists:
    allowlist_dialect = AllowlistDialect(name_includes_overloads=False)

    contains = _make_method("contains")
    contains_schema = _make_method("contains_schema")
    keeps_operator = _make_method("keeps_operator")
    keeps_schema = _make_method("keeps_schema")
    keeps_class = _make_method("keeps_class")
    has_feature = _make_method("has_feature")
    _require_feature = _make_method("require_feature")
    selection_keeps = make_adapter_method(runtime_api_checks, runtime_api_checks.selection_keeps)

    def require_feature(self, build: Build, name: str) -> Sequence[str]:
        trace = self._require_feature(build, name)
        if trace is None:
            raise RefusedError
        return tuple(trace.decode().split(";")[:-1])

    def keeps_when_compiled(self, operators: str, name: str) -> Any:
        library = _load_library(_get_defines(Build(operators), is_literal=True))
        return library.keeps_operator(name.encode())


def write_allowlist_reproducer(check: MethodCallCheck) -> str:
    """Return C++ source for `check`, which defines the allowlists as a real build does."""
    method = check.method
    build_or_list, item = check.arguments
    if method == "keeps_when_compiled":
        method, build, arguments = "keeps_operator", Build(build_or_list), [item]
    elif isinstance(build_or_list, str):
        build, arguments = Build(), [build_or_list, item]
    else:
        build, arguments = build_or_list, [item]
    literals = ", ".join(json.dumps(argument, ensure_ascii=False) for argument in arguments)
    definitions = _CALL_SOURCES[method]
    if method == "require_feature":
        definitions = f"{_MISSING_FEATURE_HANDLER}\n{definitions}"
    flags = [*_get_defines(build, is_literal=True), *_get_compiler_flags()]
    command = shlex.join(["c++", "repro.cpp", "-o", "repro", *flags])
    return (
        f"// Save this as repro.cpp, and run:\n// {escape_line(command)} && ./repro\n"
        "#include <cassert>\n#include <limits>\n#include <stdexcept>\n#include <string>\n"
        "#include <ATen/core/op_registration/op_allowlist.h>\n\n"
        f"{definitions}\n\n"
        f"int main() {{\n  auto actual = {method}({literals});\n"
        f"  return {_format_pass_condition(check)} ? 0 : 1;\n}}\n"
    )


def _format_pass_condition(check: MethodCallCheck) -> str:
    """Return a C++ expression that is true if `actual` is a result that `check` allows."""
    if check.method != "require_feature":
        return " || ".join(f"actual == {json.dumps(result)}" for result in check.allowed)
    if check.allowed[0] is REFUSED:
        return "actual == nullptr"
    trace = "".join(f"{feature};" for feature in check.allowed[0])
    return f"actual && actual == std::string({json.dumps(trace)})"
