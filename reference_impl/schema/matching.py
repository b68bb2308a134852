"""Comparison of a kernel's signature with a declared schema."""

from collections.abc import Container
from typing import Literal

from msgspec import Struct

from .model import INT_LIKE, Argument, Schema, Type

Aspect = Literal["argument count", "return count", "argument type", "return type"]


class SignatureDifference(Struct, frozen=True):
    """How a kernel differs from a schema. `position` is 1-based, and None for a count."""

    aspect: Aspect
    position: int | None
    declared: str
    kernel: str

    def __str__(self) -> str:
        location = f" at position {self.position}" if self.position else ""
        return f"{self.aspect}{location}: the schema has {self.declared}, the kernel {self.kernel}"


def first_difference(
    declared: Schema, kernel: Schema, *, int_serves_int_likes: bool = True
) -> SignatureDifference | None:
    """Return the first difference between the schemas `declared` and `kernel`, or None.

    Counts are compared before types, and arguments before results. Names, defaults, `*`, aliases
    and list sizes are invisible to a kernel, and are ignored. `int_serves_int_likes` is the field
    of `DispatchDialect`.
    """
    argument_int_types, result_int_types = (
        (INT_LIKE, INT_LIKE) if int_serves_int_likes else ({"SymInt"}, ())
    )
    return (
        _compare_counts("argument count", declared.arguments, kernel.arguments)
        or _compare_counts("return count", declared.results, kernel.results)
        or _compare_types("argument type", declared.arguments, kernel.arguments, argument_int_types)
        or _compare_types("return type", declared.results, kernel.results, result_int_types)
    )


def _compare_counts(
    aspect: Aspect, declared: tuple[Argument, ...], kernel: tuple[Argument, ...]
) -> SignatureDifference | None:
    if len(declared) == len(kernel):
        return None
    return SignatureDifference(aspect, None, str(len(declared)), str(len(kernel)))


def _compare_types(
    aspect: Aspect,
    declared: tuple[Argument, ...],
    kernel: tuple[Argument, ...],
    int_types: Container[str],
) -> SignatureDifference | None:
    for position, (expected, actual) in enumerate(zip(declared, kernel, strict=True), 1):
        if expected.type == actual.type:
            continue
        if _normalize_type(expected.type, int_types) != _normalize_type(actual.type, int_types):
            return SignatureDifference(aspect, position, str(expected.type), str(actual.type))
    return None


def _normalize_type(type_: Type, int_types: Container[str]) -> object:
    """Reduce `type_` to what a kernel observes. Each type in `int_types` becomes `int`."""
    if not type_.parts:
        return "int" if type_.name in int_types else type_.name
    parts = [_normalize_type(part, int_types) for part in type_.parts]
    return type_.name, frozenset(parts) if type_.name == "Union" else tuple(parts)
