"""The function that executes a callable's calls, and its source text in a reproducer."""

import inspect
from collections.abc import Callable
from typing import Any

from opconform.adapters.torch.ops import runtime_api
from opconform.adapters.torch.ops.callables.discovery import PlainCallable, classify_callable
from opconform.adapters.torch.ops.callables.signatures import list_constructor_parameters


def bind_callable(operator: PlainCallable) -> tuple[Callable[..., Any], str]:
    """Return the function that takes the arguments of a call, and an expression for it."""
    if operator.kind == "function":
        return operator.target, operator.expression
    if operator.kind == "autograd":
        expression = f"{operator.expression}.apply".replace(".__self__.apply", "")
        return operator.target.apply, expression
    names = {name: item.name for name, item in list_constructor_parameters(operator).items()}
    expression = f"wrap_module({operator.expression}, {names})"
    return runtime_api.wrap_module(operator.target, names), expression


def bind_reference(
    target: Any, expression: str, operator: PlainCallable | None
) -> tuple[Callable[..., Any], str]:
    """Do what `bind_callable` does, for the reference of `operator`, which is None if registered.

    A module gets the operator's constructor arguments by position.
    """
    if classify_callable(target) == "autograd":
        return target.apply, f"{expression}.apply"
    if classify_callable(target) != "module":
        return target, expression
    own_names = [*inspect.signature(target.__init__).parameters][1:]
    keys = list_constructor_parameters(operator) if operator else {}
    names = dict(zip(keys, own_names, strict=False))
    return runtime_api.wrap_module(target, names), f"wrap_module({expression}, {names})"
