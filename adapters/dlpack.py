"""The DLPack methods of any Python adapter, and standalone reproducers made from their source."""

import ast
import builtins
import inspect
import sys
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

from opconform.adapters.reproducer_source import build_python_reproducer, list_free_names
from opconform.conformance.tensor.dlpack import producer, scenarios
from opconform.conformance.tensor.dlpack.contract import DLPACK_METHODS
from opconform.conformance.tensor.dlpack.rules import DLPackCheck
from opconform.fuzz.generators.tensor.dlpack_cases import Offer
from opconform.fuzz.rule import Check
from opconform.reference_impl.tensor import dlpack_abi, layout
from opconform.reports.errors import UsageError

_SIGNATURES = {
    "import_dlpack": "self, producer",
    "export_dlpack": "self, tensor, **keywords",
    "read_values": "self, tensor",
}


class DefaultExport:
    def export_dlpack(self, tensor: Any, **keywords: Any) -> Any:
        if not hasattr(tensor, "__dlpack__"):
            raise AttributeError(
                f"import_dlpack returned a {type(tensor).__name__}, which has no __dlpack__: "
                "define export_dlpack, or set it to None if the runtime cannot export"
            )
        return tensor.__dlpack__(**keywords)


def get_dlpack_methods(adapter: object) -> dict[str, Callable[..., Any]]:
    """Return the DLPack methods of `adapter` by name, including the default `export_dlpack`.

    A wrong signature raises `UsageError`, since its `TypeError` would count as a rejection.
    """
    if not getattr(adapter, "import_dlpack", None):
        return {}
    defaults = {"export_dlpack": DefaultExport().export_dlpack}
    methods: dict[str, Callable[..., Any]] = {}
    for name in DLPACK_METHODS:
        if not (method := getattr(adapter, name, defaults.get(name))):
            continue
        keywords = {"max_version": None} if name == "export_dlpack" else {}
        try:
            inspect.signature(method).bind(None, **keywords)
        except TypeError as error:
            raise UsageError(f"{error}: the contract has {name}({_SIGNATURES[name]})") from None
        except ValueError:
            pass  # a native function without a signature
        methods[name] = method
    return methods


def write_dlpack_reproducer(checks: Sequence[Check], adapter: object) -> str | None:
    """Return a program that runs `checks` without opconform.

    Return None for other checks, and if a method of `adapter` cannot be copied out of its class.
    """
    dlpack_checks = [check for check in checks if isinstance(check, DLPackCheck)]
    if len(dlpack_checks) != len(checks):
        return None
    methods = get_dlpack_methods(adapter)
    sources = [_get_method_source(name, method) for name, method in methods.items()]
    if not all(sources):
        return None
    body = "class Runtime:\n" + textwrap.indent("\n\n".join(sources), "    ") + "\n\n"
    for check in dlpack_checks:
        arguments = ["Runtime()", _format_producer(check.offer), *map(repr, check.arguments)]
        body += f"\ntry:\n    {check.scenario.__name__}({', '.join(arguments)})\n"
        body += "except RejectionError as error:\n    print('rejected with', error)"
    modules = dict.fromkeys(sys.modules[method.__module__] for method in methods.values())
    reproducer = build_python_reproducer(body, *modules, layout, dlpack_abi, producer, scenarios)
    return reproducer if list_free_names(reproducer) <= vars(builtins).keys() else None


def _get_method_source(name: str, method: Callable[..., Any]) -> str:
    """Return the source of `method` without annotations, or "" if it needs its instance."""
    if not inspect.ismethod(method) or method.__name__ != name or method.__func__.__closure__:
        return ""
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(method))).body
    except (OSError, SyntaxError):
        return ""
    if not isinstance(definition, ast.FunctionDef) or not definition.args.args:
        return ""
    definition.returns = None
    for node in ast.walk(definition):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.Name) and node.id == definition.args.args[0].arg:
            return ""
    return ast.unparse(definition)


def _format_producer(offer: Offer) -> str:
    keywords = [
        f"{field}={getattr(offer, field)!r}"
        for field in offer.__struct_fields__
        if getattr(offer, field) != getattr(Offer(), field)
    ]
    return f"Producer({', '.join(keywords)})"
