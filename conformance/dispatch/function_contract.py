"""The contract of a registry that maps names to functions, and its reference adapter."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Protocol

from msgspec import Struct

from opconform import reference_impl
from opconform.conformance.errors import RefusedError
from opconform.fuzz.generators.dispatch.function_steps import (
    RegistryFunction,
    decode_plain_value,
    encode_plain_value,
)
from opconform.fuzz.generators.dispatch.steps import Value
from opconform.fuzz.rule import UnexercisedError
from opconform.reference_impl import DispatchDialect


class FunctionResult(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """What a call returned, or else the message of the error that its caller received."""

    value: Value = None
    error: str | None = None


class FunctionArguments(Struct, frozen=True, gc=False):
    """The arguments of a call: nulls, booleans, integers, strings, lists and {"float": TEXT}."""

    values: Sequence[Value]

    def apply(self, function: Callable[..., Any]) -> FunctionResult:
        """Call `function` with the arguments as Python objects, and return its result or error."""
        try:
            value = function(*map(decode_plain_value, self.values)) if self.values else function()
            return FunctionResult(value if type(value) is str else encode_plain_value(value))
        except (RefusedError, UnexercisedError, NameError, MemoryError, RecursionError):
            raise
        except Exception as error:
            return FunctionResult(None, f"{type(error).__name__}: {error}")


class FunctionRegistryTarget(Protocol):
    """A registry without schemas or dispatch keys. Only `register_function` is required.

    A method raises `RefusedError` if the registry rejects it. `namespace` is one optional argument,
    which is passed only if `has_namespaces` is true.
    """

    dispatch_dialect: DispatchDialect
    has_namespaces: bool
    """Whether the registry takes a namespace separately from the name. The default is false."""

    def register_function(self, name: str, function: RegistryFunction, *namespace: str) -> None:
        """Register `function` in the registry's default way, even if `name` is in use."""

    def override_function(self, name: str, function: RegistryFunction, *namespace: str) -> None:
        """Replace the function that is registered as `name`."""

    def remove_function(self, name: str, *namespace: str) -> None:
        """Remove `name`. If it is not registered, do nothing or raise `RefusedError`."""

    def has_function(self, name: str, *namespace: str) -> bool: ...

    def list_functions(self, *namespace: str) -> Sequence[str]:
        """Return the registered names in any order. They may include built-in ones."""

    def call_function(
        self, name: str, arguments: FunctionArguments, *namespace: str
    ) -> FunctionResult:
        """Look up `name` and call it. If it is missing, raise `RefusedError` or return an error."""

    def hold_function(self, name: str) -> None:
        """Look up `name`, and keep the handle for `call_held_function`."""

    def call_held_function(self, name: str, arguments: FunctionArguments) -> FunctionResult:
        """Call the handle that `hold_function` last kept for `name`, without a new lookup."""


class ReferenceFunctions:
    has_namespaces = True

    def __init__(
        self, implementation: ModuleType = reference_impl, dialect: DispatchDialect | None = None
    ) -> None:
        self._implementation = implementation
        self.dispatch_dialect = dialect or DispatchDialect()
        self._function_registry = implementation.FunctionRegistry(self.dispatch_dialect)
        self._held_functions: dict[str, Callable[..., Any]] = {}

    def register_function(self, name: str, function: RegistryFunction, namespace: str = "") -> None:
        self._call_registry(self._function_registry.register, name, function, namespace)

    def override_function(self, name: str, function: RegistryFunction, namespace: str = "") -> None:
        self._call_registry(self._function_registry.override, name, function, namespace)

    def remove_function(self, name: str, namespace: str = "") -> None:
        self._call_registry(self._function_registry.remove, name, namespace)

    def has_function(self, name: str, namespace: str = "") -> bool:
        return self._function_registry.find(name, namespace) is not None

    def list_functions(self, namespace: str = "") -> Sequence[str]:
        return [*self._function_registry.list_names(namespace)]

    def call_function(
        self, name: str, arguments: FunctionArguments, namespace: str = ""
    ) -> FunctionResult:
        return arguments.apply(
            lambda *values: self._function_registry.call(name, values, namespace)
        )

    def hold_function(self, name: str) -> None:
        if (function := self._function_registry.find(name)) is None:
            raise RefusedError(f"{name!r} is not registered")
        self._held_functions[name] = function

    def call_held_function(self, name: str, arguments: FunctionArguments) -> FunctionResult:
        return arguments.apply(self._held_functions[name])

    def _call_registry(self, method: Callable[..., None], *arguments: Any) -> None:
        try:
            method(*arguments)
        except self._implementation.RefusalError as error:
            raise RefusedError(error) from None
