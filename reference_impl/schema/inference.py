"""Inference of a schema from a kernel's Python annotations."""

import inspect
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from msgspec import UNSET
from msgspec.structs import replace

from ..errors import SchemaError
from ..tensor.model import Tensor
from .literals import Constant, format_literal
from .model import Alias, Argument, Schema, Type
from .parser import parse_schema

_SIMPLE_TYPES: dict[object, Type] = {
    Tensor: Type("Tensor"),
    Any: Type("Any"),
    **{kind: Type(kind.__name__) for kind in (int, float, complex, bool, str)},
}


def infer_schema(
    kernel: Callable[..., object], name: str, *, mutates: Collection[str] = (), skip: int = 0
) -> Schema:
    """Return the schema `name` that `kernel`'s annotations describe.

    `mutates` names the arguments whose tensors the kernel writes to. The first `skip` parameters
    are ignored.
    """
    try:
        signature = inspect.signature(kernel, eval_str=True)
    except Exception as error:  # a string annotation may be any expression
        raise SchemaError(f"the kernel's signature cannot be read: {error}") from None
    parameters = list(signature.parameters.values())[skip:]
    if mutates and (unknown_names := set(mutates) - {parameter.name for parameter in parameters}):
        raise SchemaError(f"the kernel has no parameter {min(unknown_names)!r} to mutate")
    arguments = tuple(
        [_infer_argument(parameter, parameter.name in mutates) for parameter in parameters]
    )
    name_schema = parse_schema(f"{name}() -> ()")
    return Schema(
        name_schema.name,
        name_schema.overload,
        arguments,
        _infer_results(signature.return_annotation),
    )


def _infer_argument(parameter: inspect.Parameter, is_mutated: bool) -> Argument:
    name, kind, default = parameter.name, parameter.kind, parameter.default
    role = f"parameter {name!r}"
    if kind is parameter.VAR_POSITIONAL or kind is parameter.VAR_KEYWORD:
        raise SchemaError(f"{role} takes any number of values, so it has no schema type")
    type_ = _infer_type(parameter.annotation, role)
    if is_mutated:
        type_ = _add_write_alias(type_, name)
    keyword_only = kind is parameter.KEYWORD_ONLY
    if default is parameter.empty:
        return Argument(type_, name, UNSET, keyword_only)
    items = default if isinstance(default, (list, tuple)) else [default]
    if not all(isinstance(item, Constant) for item in items):
        raise SchemaError(f"the default of {role} cannot be written in a schema")
    default = tuple(items) if items is default else default
    format_literal(default)  # raises for a value with no literal, such as infinity
    return Argument(type_, name, default, keyword_only)


def _add_write_alias(type_: Type, name: str) -> Type:
    if type_.name == "Tensor":
        return replace(type_, alias=Alias(frozenset({name}), frozenset({name}), write=True))
    if type_.name not in ("List", "Optional"):
        raise SchemaError(f"parameter {name!r} holds no tensor to mutate")
    return replace(type_, parts=(_add_write_alias(type_.parts[0], name),))


def _infer_results(annotation: object) -> tuple[Argument, ...]:
    if annotation is None:
        return ()
    type_ = _infer_type(annotation, "the result")
    # A single result is returned unwrapped, so a 1-tuple annotation is one result of tuple type.
    has_several_results = type_.name == "Tuple" and len(type_.parts) != 1
    return tuple(map(Argument, type_.parts if has_several_results else (type_,)))


def _infer_type(annotation: object, role: str) -> Type:
    """Return the schema type of `annotation`. `role` names its owner in error messages."""
    if annotation is inspect.Parameter.empty:
        raise SchemaError(f"{role} has no annotation")
    try:
        return _convert_annotation(annotation)
    except (LookupError, TypeError):
        raise SchemaError(f"{role} is annotated {annotation!r}, which has no schema type") from None


@lru_cache(maxsize=1024)
def _convert_annotation(annotation: object) -> Type:
    origin, members = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        non_null_members = [member for member in members if member is not NoneType]
        if set(non_null_members) == {int, float, bool}:
            type_ = Type("Scalar")
        else:
            parts = tuple(sorted(map(_convert_annotation, non_null_members), key=str))
            type_ = parts[0] if len(parts) == 1 else Type("Union", parts)
        return type_ if len(non_null_members) == len(members) else Type("Optional", (type_,))
    if origin in (list, Sequence) and len(members) == 1:
        return Type("List", (_convert_annotation(members[0]),))
    if origin in (tuple, dict):
        return Type(origin.__name__.title(), tuple(map(_convert_annotation, members)))
    return _SIMPLE_TYPES[annotation]
