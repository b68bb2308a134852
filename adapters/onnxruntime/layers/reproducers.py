"""Write lookups as a C++ file that needs only the source tree, and fails on a wrong result."""

import json
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from opconform.adapters.onnxruntime.layers.source_tree import CONFIG_HEADER, get_compiler_flags
from opconform.conformance.call_checks import EqualResultsCheck, MethodCallCheck
from opconform.fuzz.generators.opset.opsets import Opset
from opconform.fuzz.rule import Check
from opconform.reports.formatting import escape_line


def write_reproducer(checks: Sequence[Check], root: Path) -> str:
    """Return a program for `checks`, whose second line is the command that builds and runs it."""
    flags = shlex.join(get_compiler_flags(root))
    command = f"touch {CONFIG_HEADER} && c++ repro.cpp -I. {flags} -o repro && ./repro"
    lines = [
        "// Save this as repro.cpp, and run:",
        f"// {escape_line(command)}",
        Path(__file__).with_name("registry.h").read_text().partition("\n")[2],
        "int main() {",
        "  create_default_logger();",
        "  std::string actual, expected;",
    ]
    for check in checks:
        lines += [f"  {line}" for line in _write_check(check)]
    return "\n".join([*lines, "}", ""])


def _write_check(check: Check) -> Iterator[str]:
    if isinstance(check, EqualResultsCheck):
        yield from _write_call("expected", check.method, check.first_arguments)
        yield from _write_call("actual", check.method, check.second_arguments)
    else:
        assert isinstance(check, MethodCallCheck)
        yield from _write_call("actual", check.method, check.arguments)
        yield f"expected = {json.dumps(_format_result(check.method, check.allowed[0]))};"
    yield 'std::printf("expected %s, got %s\\n", expected.c_str(), actual.c_str());'
    yield "if (actual != expected) return 1;"


def _format_result(method: str, result: Any) -> str:
    """Return the text that the lines of `_write_call` compute for `result`."""
    prefix = ""
    if method == "find_in_registry":
        accepted, since = result
        prefix = "".join("accepted " if is_accepted else "rejected " for is_accepted in accepted)
        result = None if since is None else (0, since)
    elif method == "find_schema" and result is not None:
        result = None, result
    return prefix + json.dumps(result, separators=(",", ":"))


def _write_call(variable: str, method: str, arguments: Sequence[Any]) -> Iterator[str]:
    """Yield a block that assigns the result of `method` to `variable`."""
    opsets, (domain, name, opset) = ((), arguments) if method == "find_schema" else arguments
    yield "{"
    yield f"  {variable}.clear();"
    if method == "find_in_registry":
        collection = "registry"
        yield "  Registry registry;"
        for registration in opsets:
            call = _format_registration("registry", 0, registration)
            yield f'  {variable} += {call} ? "accepted " : "rejected ";'
    else:
        collection = "manager"
        yield "  Manager manager;"
        for index, layer in enumerate(opsets):
            yield f"  auto registry{index} = std::make_shared<Registry>();"
            yield f"  manager.RegisterRegistry(registry{index});"
            for registration in layer:
                call = _format_registration(f"*registry{index}", index, registration)
                yield f'  if (!{call}) {variable} += "rejected ";'
    lookup = f"{collection}.GetSchema({json.dumps(name)}, {opset}, {json.dumps(domain)})"
    yield f"  {variable} += format_schema({lookup});"
    yield "}"


def _format_registration(registry: str, index: int, opset: Opset) -> str:
    domain, baseline, top, schemas = opset
    versions = ", ".join(f"{{{json.dumps(name)}, {since}}}" for name, since in schemas)
    arguments = f"{json.dumps(domain)}, {baseline}, {top}, {{{versions}}}"
    return f"register_opset({registry}, {index}, {arguments})"
