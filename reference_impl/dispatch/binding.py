"""Binding and conversion of a call's values to the arguments and results of a schema."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import UNSET

from ..errors import CallError
from ..keys import KeySet
from ..schema.model import INT_LIKE, Argument, Schema, Type
from ..tensor.model import Tensor
from .kernels import Stack

_PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "Tensor": (Tensor,),
    "bool": (bool,),
    "SymBool": (bool,),
    "str": (str,),
    "Device": (str,),
    "Scalar": (int, float, complex),
    "NoneType": (type(None),),
}
_DEFAULT_KEYS = KeySet.of("BackendSelect")


class _TypeMismatchError(Exception):
    pass


def bind_arguments(schema: Schema, positional: Sequence[Any], keywords: Mapping[str, Any]) -> Stack:
    """Return a stack with one value for each argument of `schema`, filling in defaults."""
    declared = schema.arguments
    max_positional = len(declared)
    if len(positional) == max_positional and not (
        keywords or (max_positional and declared[-1].keyword_only)
    ):
        return list(positional)
    while max_positional and declared[max_positional - 1].keyword_only:
        max_positional -= 1
    if len(positional) > max_positional and not schema.variadic_arguments:
        raise CallError(
            f"{schema.operator} takes {max_positional} positional values, not {len(positional)}"
        )
    stack = list(positional[:max_positional])
    unused_keywords = dict(keywords)
    for argument in declared[len(stack) :]:
        value = unused_keywords.pop(argument.name, argument.default)
        if value is UNSET:
            raise CallError(f"{schema.operator} needs a value for {argument.name!r}")
        stack.append(value)
    if unused_keywords:
        name = next(iter(unused_keywords))
        is_declared = any(argument.name == name for argument in declared)
        problem = "got two values for" if is_declared else "has no argument"
        raise CallError(f"{schema.operator} {problem} {name!r}")
    stack += positional[max_positional:]
    return stack


def convert_stack(schema: Schema, stack: Stack, *, results: bool = False) -> None:
    """Check `stack` against the arguments of `schema`, and convert its values in place.

    If `results` is true, check it against the results instead.
    """
    role = "result" if results else "argument"
    declared = schema.results if results else schema.arguments
    if len(stack) != len(declared):
        variadic = schema.variadic_results if results else schema.variadic_arguments
        if len(stack) < len(declared) or not variadic:
            raise CallError(f"{schema.operator} has {len(declared)} {role}s, not {len(stack)}")
    for index, argument in enumerate(declared):
        try:
            stack[index] = _convert_value(argument.type, stack[index])
        except (_TypeMismatchError, OverflowError):
            raise CallError(
                f"{role} {index + 1} of {schema.operator} is {argument.type}, "
                f"but the value is {stack[index]!r:.80}"
            ) from None


def _convert_value(type_: Type, value: Any) -> Any:
    name = type_.name
    if name in _PYTHON_TYPES:
        is_valid = isinstance(value, _PYTHON_TYPES[name])
    elif name == "int" or name in INT_LIKE:
        is_valid = isinstance(value, int) and -(2**63) <= value < 2**63
    elif name == "float":
        is_valid = isinstance(value, (int, float))
        value = float(value) if is_valid else value
    elif name == "complex":
        is_valid = isinstance(value, (int, float, complex))
        value = complex(value) if is_valid else value
    else:
        return _convert_compound(type_, value)
    if not is_valid:
        raise _TypeMismatchError
    return value


def _convert_compound(type_: Type, value: Any) -> Any:
    name, parts = type_.name, type_.parts
    if name == "Optional":
        return None if value is None else _convert_value(parts[0], value)
    if name == "List":
        if isinstance(value, (list, tuple)):
            return [_convert_value(parts[0], item) for item in value]
        if type_.size is not None and isinstance(value, (int, float)):
            return [_convert_value(parts[0], value)] * type_.size
    elif name == "Tuple":
        if isinstance(value, tuple) and len(value) == len(parts):
            return tuple(map(_convert_value, parts, value))
    elif name == "Dict":
        if isinstance(value, dict):
            return {
                _convert_value(parts[0], key): _convert_value(parts[1], value[key]) for key in value
            }
    elif name == "Union":
        for part in parts:
            try:
                _convert_value(part, value)
            except _TypeMismatchError:
                continue
            return value
    else:
        return value  # Any, type variables and opaque handles
    raise _TypeMismatchError


def compute_call_keys(arguments: Sequence[Argument], stack: Stack) -> KeySet:
    """Return the union of the dispatch keys of the tensors on `stack`.

    Only `arguments` of type `Tensor`, `Tensor?`, `Tensor[]` and `Tensor?[]` contribute keys.
    """
    keys = _DEFAULT_KEYS
    for index, argument in enumerate(arguments):
        type_, value = argument.type, stack[index]
        if type_.name == "Tensor":
            keys |= value.keys
        elif type_.name == "Optional":
            if value is not None and type_.parts[0].name == "Tensor":
                keys |= value.keys
        elif type_.name == "List" and type_.parts[0].required.name == "Tensor":
            for tensor in value:
                if tensor is not None:
                    keys |= tensor.keys
    return keys
