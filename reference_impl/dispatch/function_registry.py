"""A registry that maps names to functions, without schemas or dispatch keys."""

from collections.abc import Callable, Sequence
from threading import Lock
from typing import Any

from ..errors import CallError, RegistrationError
from .dialect import DispatchDialect

Function = Callable[..., Any]


class FunctionRegistry:
    """A thread-safe registry. A function that `find` has returned outlives its removal."""

    def __init__(self, dialect: DispatchDialect | None = None) -> None:
        self.dialect = dialect or DispatchDialect()
        self._lock = Lock()
        # By namespace and name: the current function, after those that its removal restores.
        self._stacks: dict[tuple[str, str], tuple[Function, ...]] = {}

    def register(self, name: str, function: Function, namespace: str = "") -> None:
        """Register `function`. If `name` is in use, follow the dialect's `duplicate_names`."""
        if not name:
            raise RegistrationError("a function's name must not be empty")
        key = self._make_key(name, namespace)
        with self._lock:
            if key not in self._stacks or self.dialect.duplicate_names == "replace":
                self._push_function(key, function)
            elif self.dialect.duplicate_names == "reject":
                raise RegistrationError(f"{name!r} is already registered")

    def override(self, name: str, function: Function, namespace: str = "") -> None:
        """Replace the function that is registered as `name`."""
        key = self._make_key(name, namespace)
        with self._lock:
            if key not in self._stacks:
                raise RegistrationError(f"{name!r} cannot be overridden: it is not registered")
            self._push_function(key, function)

    def remove(self, name: str, namespace: str = "") -> None:
        key = self._make_key(name, namespace)
        with self._lock:
            if key not in self._stacks:
                raise RegistrationError(f"{name!r} cannot be removed: it is not registered")
            if remaining := self._stacks[key][:-1]:
                self._stacks[key] = remaining
            else:
                del self._stacks[key]

    def find(self, name: str, namespace: str = "") -> Function | None:
        stack = self._stacks.get(self._make_key(name, namespace))
        return stack[-1] if stack else None

    def list_names(self, namespace: str = "") -> list[str]:
        with self._lock:
            return [name for owner, name in self._stacks if owner == namespace]

    def call(self, name: str, arguments: Sequence[Any] = (), namespace: str = "") -> Any:
        """Call the function that is registered as `name`. Its exceptions propagate."""
        if (function := self.find(name, namespace)) is None:
            raise CallError(f"{name!r} is not registered")
        return function(*arguments)

    def _make_key(self, name: str, namespace: str) -> tuple[str, str]:
        return namespace, name.lower() if self.dialect.names_ignore_case else name

    def _push_function(self, key: tuple[str, str], function: Function) -> None:
        overridden = self._stacks.get(key, ()) if self.dialect.removal_restores_overridden else ()
        self._stacks[key] = (*overridden, function)
