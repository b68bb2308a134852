"""`torch.library` as a registry of functions, shared by the adapter and its reproducers.

A function is an operator whose arguments and result have the type `Any`, with one
CompositeExplicitAutograd kernel. A reproducer gets a copy of the definitions that it uses, from
here and from `runtime_api`.
"""

from collections.abc import Callable
from typing import Any

import torch

from opconform.adapters.torch.runtime_api import REJECTION_ERRORS

function_libraries: dict[tuple[str, str], list[Any]] = {}


def open_library(namespace: str, name: str) -> Any:
    """Return a new library, which `remove_function` destroys even if it rejects a registration."""
    library = torch.library.Library(namespace, "FRAGMENT")
    function_libraries.setdefault((namespace, name), []).append(library)
    return library


def register_function(
    namespace: str, name: str, function: Callable[..., Any], argument_count: int = 0
) -> None:
    parameters = ", ".join(f"Any a{index}" for index in range(argument_count))
    library = open_library(namespace, name)
    library.define(f"{name}({parameters}) -> Any")
    library.impl(name, function, "CompositeExplicitAutograd")


def override_function(namespace: str, name: str, function: Callable[..., Any]) -> None:
    library = open_library(namespace, name)
    library.impl(name, function, "CompositeExplicitAutograd", allow_override=True)


def remove_function(namespace: str, name: str) -> None:
    for library in reversed(function_libraries.pop((namespace, name), [])):
        library._destroy()


def has_function(namespace: str, name: str) -> bool:
    try:
        get_function(namespace, name)
    except AttributeError:
        return False
    return True


def list_functions(namespace: str) -> list[str]:
    prefix = f"{namespace}::"
    operators = torch._C._dispatch_get_all_op_names()
    names = [operator[len(prefix) :] for operator in operators if operator.startswith(prefix)]
    return sorted(name for name in names if "::" not in name)


def get_function(namespace: str, name: str) -> Any:
    base_name, dot, overload = name.partition(".")
    packet = getattr(getattr(torch.ops, namespace), base_name)
    return getattr(packet, overload if dot else "default")


def raise_error(message: str) -> None:
    raise ValueError(message)


def describe_call(call: Callable[[], Any]) -> str:
    try:
        return f"the call returns {call()!r}"
    except REJECTION_ERRORS as error:
        return f"the call fails: {error}"
