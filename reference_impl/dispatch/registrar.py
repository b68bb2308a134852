"""Groups of registrations that are released together."""

import warnings
import weakref
from collections.abc import Callable
from typing import Any, Protocol, Self

from msgspec.structs import replace

from ..keys import IMPLICIT
from ..schema.model import Schema
from ..schema.parser import parse_schema
from .dialect import DispatchDialect
from .kernels import Boxed, Fallthrough, Implementation, RegisteredKernel, get_signature

Undo = Callable[[], object]


class OperatorRegistry(Protocol):
    """The part of `Dispatcher` that a registrar uses. Each method returns its own undo function."""

    dialect: DispatchDialect

    def add_definition(self, schema: Schema) -> Undo: ...

    def add_kernel(self, name: str, key: str, kernel: RegisteredKernel) -> Undo: ...

    def add_fallback(self, key: str, kernel: RegisteredKernel) -> Undo: ...


class Registrar:
    """Records registrations so that they can be released together. Calls can be chained.

    A chain of calls is atomic: a rejected call also undoes the earlier ones. Inside the registrar's
    `with` block, which releases them on exit anyway, a rejected call changes nothing.
    """

    __slots__ = ("__weakref__", "_dispatcher", "_entered", "_undos")

    def __init__(self, dispatcher: OperatorRegistry) -> None:
        self._dispatcher = dispatcher
        self._undos: list[Undo] = []
        self._entered = False

    def define(self, schema: str | Schema) -> Self:
        """Define the operator that `schema` declares. Its text may not have type variables."""
        try:
            parsed = parse_schema(schema, False) if isinstance(schema, str) else schema
            self._undos.append(self._dispatcher.add_definition(parsed))
        except Exception:
            self._roll_back_chain()
            raise
        return self

    def kernel(
        self, operator: str, kernel: Implementation, key: str = IMPLICIT, *, with_keys: bool = False
    ) -> Self:
        """Register `kernel` for `operator` at `key`.

        `kernel` is a function, a callable object, a `Boxed` kernel or `FALLTHROUGH`. If annotated,
        it must match the schema. If `with_keys` is true, its first argument is the call's `KeySet`,
        which it needs in order to redispatch.
        """
        try:
            self._undos.append(
                self._dispatcher.add_kernel(operator, key, RegisteredKernel(kernel, with_keys))
            )
        except Exception:
            self._roll_back_chain()
            raise
        return self

    def fallback(self, kernel: Boxed | Fallthrough, key: str) -> Self:
        """Register `kernel` at `key` for every operator that has no kernel for that key."""
        try:
            self._undos.append(self._dispatcher.add_fallback(key, RegisteredKernel(kernel)))
        except Exception:
            self._roll_back_chain()
            raise
        return self

    def op(self, schema: str | Schema, function: Callable[..., Any]) -> Self:
        """Define an operator with `function` as its catch-all kernel. Deprecated.

        If `schema` is only a name, the signature is inferred from `function`.
        """
        if self._dispatcher.dialect.legacy_warns:
            message = "op(schema, function) is deprecated: use define() and kernel()"
            warnings.warn(message, DeprecationWarning, stacklevel=2)
        undo_count = len(self._undos)
        try:
            parsed = _parse_legacy_schema(schema, function) if isinstance(schema, str) else schema
            return self.define(parsed).kernel(parsed.operator, function)
        except Exception:
            _run_undos(self._undos, undo_count)
            self._roll_back_chain()
            raise

    def release(self) -> None:
        """Undo every registration. Releasing again does nothing."""
        _run_undos(self._undos)

    def release_on_collection(self) -> Self:
        """Also undo every registration when this registrar is garbage-collected."""
        weakref.finalize(self, _run_undos, self._undos)
        return self

    def __enter__(self) -> Self:
        self._entered = True
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def _roll_back_chain(self) -> None:
        # When a chained call raises, the caller has no registrar with which to release the rest.
        if not self._entered:
            self.release()


def _parse_legacy_schema(text: str, function: Callable[..., Any]) -> Schema:
    if "(" in text:
        return parse_schema(text)
    name_schema = parse_schema(f"{text}() -> ()")
    return replace(get_signature(function), name=name_schema.name, overload=name_schema.overload)


def _run_undos(undos: list[Undo], keep_count: int = 0) -> None:
    while len(undos) > keep_count:
        try:
            undo = undos.pop()
        except IndexError:  # another thread is releasing the same registrar
            return
        undo()
