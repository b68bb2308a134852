"""Evaluation of the Python function with which a user says which calls are valid."""

import inspect
from collections.abc import Callable
from functools import cache
from pkgutil import resolve_name
from typing import Any

from opconform.conformance.ops.buffers import build_inputs
from opconform.fuzz.operators.calls import Atom, Call, Constant, Operand, OperatorSchema
from opconform.fuzz.operators.contents import get_values
from opconform.reports.errors import UsageError


@cache
def load_precondition(name: str, operator: OperatorSchema) -> Callable[..., Any]:
    """Import the function `name`, whose parameters must be among those of `operator`."""
    try:
        function: Callable[..., Any] = resolve_name(name)
        parameters = inspect.signature(function).parameters
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise UsageError(f"cannot load the precondition {name!r}: {cause}") from None
    names = [parameter.name for parameter in operator.parameters]
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return function
    if unknown_names := parameters.keys() - set(names):
        raise UsageError(
            f"the precondition {name!r} has the parameter {min(unknown_names)!r}, "
            f"but {operator.name} has {', '.join(names)}"
        )
    return lambda **arguments: function(**{key: arguments[key] for key in parameters})


def meets_precondition(backend: Any, name: str, call: Call) -> bool:
    """Return whether the precondition `name` is true for `call`. If it raises, it is false."""
    operator = backend.get_schema(call.operator)
    function = load_precondition(name, operator)
    if hasattr(backend, "convert_arguments"):
        arguments = backend.convert_arguments(call, build_inputs(call))
    else:
        arguments = {
            key: [*map(_convert_atom, value)] if isinstance(value, tuple) else _convert_atom(value)
            for key, value in call.arguments.items()
        }
    defaults = {parameter.name: parameter.default for parameter in operator.parameters}
    try:
        return bool(function(**defaults | arguments))
    except (NameError, ImportError) as error:
        raise UsageError(f"the precondition {name!r} raised {error!r}") from None
    except Exception:
        return False


def _convert_atom(atom: Atom) -> Any:
    if isinstance(atom, Constant):
        return float(atom.name) if atom.kind == "float" else atom.name
    return get_values(atom) if isinstance(atom, Operand) else atom
