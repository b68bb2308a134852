"""The dispatcher, which stores registrations, and the operators that are called through it.

Every change is one atomic operation on a list or a dict, and a call reads one snapshot. Only
additions take the lock, so that their checks stay valid: a removal cannot invalidate a check. A
finalizer may therefore release a registration in the middle of any operation.
"""

import re
from collections.abc import Iterable, Iterator
from threading import RLock
from typing import Any

from msgspec import Struct

from ..allowlist import Build
from ..errors import CallError, RegistrationError
from ..keys import (
    ALIASES,
    AUTOGRAD_KEYS,
    IMPLICIT,
    RUNTIME_KEYS,
    UNDEFINED,
    KeySet,
    check_key,
    compute_dispatch_path,
)
from ..schema.matching import first_difference
from ..schema.model import Schema
from .binding import bind_arguments, compute_call_keys, convert_stack
from .dialect import DispatchDialect
from .kernels import FALLTHROUGH, RegisteredKernel, Stack
from .registrar import Registrar, Undo
from .table import DispatchTable, choose_kernel

MAX_ARGUMENTS = 64
_OPERATOR_NAME = re.compile(r"\w+::\w+(\.\w+)?")


class _Registration(Struct, eq=False):
    key: str
    kernel: RegisteredKernel
    fallback_keys: tuple[str, ...] = ()
    """The runtime keys of a fallback. It is empty for an operator's kernel."""


class Dispatcher:
    """A thread-safe registry of definitions, kernels and fallbacks. See `registrar()`."""

    def __init__(self, dialect: DispatchDialect | None = None, build: Build | None = None) -> None:
        """Create an empty dispatcher, which ignores registrations that `build` excludes."""
        self.dialect = dialect or DispatchDialect()
        self._build = build
        self._operators: dict[str, RegisteredOperator] = {}
        # Both kinds of list are ordered oldest first, and are never replaced.
        self._kernels: dict[str, list[_Registration]] = {}
        self._fallbacks: list[_Registration] = []
        self._lock = RLock()

    def registrar(self) -> Registrar:
        return Registrar(self)

    def close(self) -> None:
        """Drop all operators, so that their reference cycles do not wait for the collector."""
        self._operators.clear()

    def find(self, name: str) -> "RegisteredOperator | None":
        """Return the operator `name` (`namespace::name[.overload]`), or None if undefined."""
        return self._operators.get(name)

    def __contains__(self, name: str) -> bool:
        return name in self._operators

    def __iter__(self) -> Iterator[str]:
        return iter([*self._operators])

    def __getitem__(self, name: str) -> "RegisteredOperator":
        if (operator := self._operators.get(name)) is None:
            raise CallError(f"{name} is not defined")
        return operator

    def add_definition(self, schema: Schema) -> Undo:
        """Define the operator that `schema` declares, and return a function that removes it."""
        name = schema.operator
        _check_name(name)
        if self._build and not self._build.keeps_schema(name):
            return lambda: None
        if len(schema.arguments) > MAX_ARGUMENTS:
            raise RegistrationError(f"{name} has more than {MAX_ARGUMENTS} arguments")
        operator = RegisteredOperator(self, name, schema)
        with self._lock:
            if existing := self._operators.get(name):
                raise RegistrationError(f"{name} is already defined as {existing.schema}")
            for registration in operator._kernels.copy():
                self._check_signature(schema, registration.kernel)
            self._operators[name] = operator
        return lambda: self._operators.pop(name)

    def add_kernel(self, name: str, key: str, kernel: RegisteredKernel) -> Undo:
        """Register `kernel` for operator `name` at `key`, and return a function to remove it."""
        if name not in self._operators:
            _check_name(name)
        check_key(key)
        if self._build and not (self._build.keeps_operator(name) and self._build.keeps_key(key)):
            return lambda: None
        kernels = self._kernels.setdefault(name, [])
        registration = _Registration(key, kernel)
        with self._lock:
            if not self.dialect.overrides and _has_key(kernels, key):
                raise RegistrationError(f"{name} already has a kernel for {key}")
            is_meta_restricted = key == "Meta" and not self.dialect.meta_after_implicit
            if is_meta_restricted and _has_key(kernels, IMPLICIT):
                raise RegistrationError(f"{name} has a {IMPLICIT} kernel, which serves Meta")
            if kernel.signature and (operator := self._operators.get(name)):
                self._check_signature(operator.schema, kernel)
            kernels.append(registration)
        return lambda: kernels.remove(registration)

    def add_fallback(self, key: str, kernel: RegisteredKernel) -> Undo:
        """Register `kernel` as the fallback of `key`, and return a function that removes it."""
        check_key(key)
        if callable(kernel.implementation):
            raise RegistrationError(
                "a fallback must accept any schema: pass Boxed(...) or FALLTHROUGH"
            )
        registration = _Registration(key, kernel, tuple(ALIASES.get(key, (key,))))
        with self._lock:
            taken_keys = self.dialect.reserved_fallbacks.union(
                *[fallback.fallback_keys for fallback in self._fallbacks.copy()]
            )
            taken_keys -= self.dialect.overridable_fallbacks
            if conflicts := taken_keys.intersection(registration.fallback_keys):
                raise RegistrationError(f"{min(conflicts)} already has a fallback")
            self._fallbacks.append(registration)
        return lambda: self._fallbacks.remove(registration)

    def _check_signature(self, schema: Schema, kernel: RegisteredKernel) -> None:
        if kernel.signature is None:
            return
        allow_int = self.dialect.int_serves_int_likes
        if difference := first_difference(schema, kernel.signature, int_serves_int_likes=allow_int):
            raise SignatureError(kernel.name, schema, difference)


class SignatureError(RegistrationError):
    """A kernel does not match its schema. The message is formatted lazily, as that is slow."""

    def __str__(self) -> str:
        return "kernel {} does not match {}: {}".format(*self.args)


def _has_key(kernels: list[_Registration], key: str) -> bool:
    return any(registration.key == key for registration in kernels.copy())


def _check_name(name: str) -> None:
    if not _OPERATOR_NAME.fullmatch(name):
        raise RegistrationError(
            f"{name!r} is not an operator name, such as 'mine::add' or 'mine::add.out'"
        )


class RegisteredOperator:
    """A defined operator. Calls raise `CallError` after its definition is released."""

    __slots__ = ("_dispatcher", "_kernels", "_name", "schema")

    def __init__(self, dispatcher: Dispatcher, name: str, schema: Schema) -> None:
        self._dispatcher = dispatcher
        self._name = name
        self._kernels = dispatcher._kernels.setdefault(name, [])
        self.schema = schema

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        """Call the operator, and return None, its only result, or a tuple of its results."""
        stack = bind_arguments(self.schema, arguments, keywords)
        self.call_boxed(stack)
        return self._unbox_results(stack)

    def redispatch(self, keys: KeySet, /, *arguments: Any, **keywords: Any) -> Any:
        """Call the operator, dispatching on `keys` instead of the keys of its tensors."""
        stack = bind_arguments(self.schema, arguments, keywords)
        self.call_boxed(stack, keys)
        return self._unbox_results(stack)

    def call_boxed(self, stack: Stack, keys: KeySet | None = None) -> None:
        """Replace the arguments on `stack` with the results. Dispatch on `keys`, if given."""
        schema = self.schema
        convert_stack(schema, stack)
        kernel, keys = self._select_kernel(
            compute_call_keys(schema.arguments, stack) if keys is None else keys
        )
        kernel.run(self, schema, keys, stack)
        if stack or schema.results:
            convert_stack(schema, stack, results=True)

    def _select_kernel(self, keys: KeySet) -> tuple[RegisteredKernel, KeySet]:
        """Return the highest-priority kernel for `keys`, and the key set to pass to it."""
        dispatcher = self._dispatcher
        kernels, fallbacks = self._take_snapshot()
        # A definition never returns, so if it exists now, it existed at the time of the snapshot.
        if dispatcher._operators.get(self._name) is not self:
            raise CallError(f"the definition of {self._name} has been released")
        backend, path = compute_dispatch_path(keys)
        skip_autograd = False
        for key, remaining_keys in path:
            if skip_autograd and key in AUTOGRAD_KEYS:
                continue
            choice = choose_kernel(key, kernels, fallbacks, backend, dispatcher.dialect)
            if choice.reason == "passes on":
                skip_autograd = True
            elif choice.kernel is None:
                break
            elif choice.kernel.implementation is not FALLTHROUGH:
                return choice.kernel, remaining_keys
        registered_keys = ", ".join(kernels) or "no key"
        raise CallError(f"{self._name} at {key}: {choice}. It has kernels for {registered_keys}")

    def table(self, keys: Iterable[str] = (UNDEFINED, *RUNTIME_KEYS)) -> DispatchTable:
        """Return the kernel that is selected for each of `keys`, with the reason."""
        kernels, fallbacks = self._take_snapshot()
        dialect = self._dispatcher.dialect
        return DispatchTable(
            {key: choose_kernel(key, kernels, fallbacks, dialect=dialect) for key in keys}
        )

    def _take_snapshot(self) -> tuple[dict[str, RegisteredKernel], dict[str, RegisteredKernel]]:
        """Return the newest kernel and the newest fallback of each key, as of one instant."""
        kernels, fallbacks = {}, {}
        for registration in self._kernels + self._dispatcher._fallbacks:
            if registration.fallback_keys:
                for key in registration.fallback_keys:
                    fallbacks[key] = registration.kernel
            else:
                kernels[registration.key] = registration.kernel
        return kernels, fallbacks

    def _unbox_results(self, stack: Stack) -> Any:
        if len(stack) > 1 or self.schema.variadic_results:
            return tuple(stack)
        return stack[0] if stack else None

    def __repr__(self) -> str:
        return f"<Operator {self.schema}>"
