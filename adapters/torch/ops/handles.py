"""The function that executes each operator: a registered overload, or a plain callable."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

_plain_functions: dict[str, Callable[..., Any]] = {}


def add_function(name: str, function: Callable[..., Any]) -> None:
    """Make `function` the one that executes the calls of the operator `name`."""
    _plain_functions[name] = function


def get_function(name: str) -> Any:
    return _plain_functions.get(name) or get_overload(name)


@cache
def get_overload(name: str) -> Any:
    namespace, _, qualified_name = name.partition("::")
    packet, _, overload_name = qualified_name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload_name or "default")
