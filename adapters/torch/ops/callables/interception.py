"""Interception of the calls that the user's examples make of plain callables."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any
from unittest.mock import patch

import torch

from opconform.adapters.torch.ops.callables.discovery import PlainCallable
from opconform.adapters.torch.ops.callables.signatures import (
    bind_arguments,
    list_constructor_parameters,
    list_input_parameters,
)
from opconform.adapters.torch.ops.recording import Recorder
from opconform.adapters.torch.ops.runtime_api import format_weight_name

_MAX_WEIGHT_COUNT = 8
_CONSTRUCTOR_ARGUMENTS = "_opconform_constructor_arguments"


@contextmanager
def intercept_callables(operators: Sequence[PlainCallable], recorder: Recorder) -> Iterator[None]:
    """Give `recorder` each call of `operators` that the block makes."""
    with ExitStack() as stack:
        for operator in operators:
            for owner, attribute, replacement in _list_replacements(operator, recorder):
                stack.enter_context(patch.object(owner, attribute, replacement))
        yield


def _observe_calls(function: Any, observe: Callable[..., None]) -> Any:
    @wraps(function)
    def call_and_observe(*args: Any, **kwargs: Any) -> Any:
        observe(args, kwargs)
        return function(*args, **kwargs)

    return call_and_observe


def _list_replacements(operator: PlainCallable, recorder: Recorder) -> list[tuple[Any, str, Any]]:
    """Return the attributes to replace, each with its owner and its new value."""
    target, parameters = operator.target, list_input_parameters(operator)

    def record_call(args: Any, kwargs: Any) -> None:
        if operator.kind == "autograd" and args and hasattr(args[0], "save_for_backward"):
            args = args[1:]
        recorder.add_call(operator.name, bind_arguments(parameters, args, kwargs))

    if operator.kind == "module":
        return _list_module_replacements(operator, recorder)
    wrapper = _observe_calls(operator.body, record_call)
    if operator.kind == "autograd":
        return [(target, "forward", staticmethod(wrapper))]
    if isinstance(target, torch.nn.Module):
        return [(target, "forward", wrapper)]
    # Other modules may have imported the function by name, and an extension need not be listed.
    owner = operator.module
    for parent in operator.name.partition(":")[2].split(".")[:-1]:
        owner = getattr(owner, parent)
    owners = {id(module): module for module in (*sys.modules.values(), owner)}
    return [
        (module, name, wrapper)
        for module in owners.values()
        if not getattr(module, "__dict__", {}).get("__name__", "").startswith("opconform.")
        for name, value in [*getattr(module, "__dict__", {}).items()]
        if value is target
    ]


def _list_module_replacements(
    operator: PlainCallable, recorder: Recorder
) -> list[tuple[Any, str, Any]]:
    target, parameters = operator.target, list_input_parameters(operator)

    def record_construction(args: Any, kwargs: Any) -> None:
        if type(args[0]) is target:
            vars(args[0])[_CONSTRUCTOR_ARGUMENTS] = bind_constructor(operator, args[1:], kwargs)

    def record_call(args: Any, kwargs: Any) -> None:
        instance, *inputs = args
        if type(instance) is target:
            arguments = bind_arguments(parameters, inputs, kwargs)
            arguments |= vars(instance).get(_CONSTRUCTOR_ARGUMENTS, {})
            weights = dict(instance.named_parameters())
            if len(weights) <= _MAX_WEIGHT_COUNT:
                arguments |= {format_weight_name(name): weights[name] for name in weights}
            if not instance.training:
                arguments[format_weight_name("training")] = False
            recorder.add_call(operator.name, arguments)

    return [
        (target, "__init__", _observe_calls(target.__init__, record_construction)),
        (target, "forward", _observe_calls(target.forward, record_call)),
    ]


def bind_constructor(operator: PlainCallable, args: Any, kwargs: Any) -> dict[str, Any]:
    """Return the arguments of the constructor of `operator`, by their names in a call."""
    parameters = list_constructor_parameters(operator)
    arguments = bind_arguments([*parameters.values()], args, kwargs)
    return {
        name: arguments[item.name] for name, item in parameters.items() if item.name in arguments
    }
