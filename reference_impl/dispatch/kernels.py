"""Plain, boxed and fallthrough kernels, behind one stack-based calling convention."""

from collections.abc import Callable
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

from msgspec import Struct

from ..errors import CallError, RegistrationError
from ..keys import KeySet
from ..schema.inference import infer_schema
from ..schema.model import Schema

Stack = list[Any]


class Boxed(Struct, frozen=True):
    """A kernel that replaces the arguments on a stack with the results."""

    function: Callable[[Any, KeySet, Stack], None]
    """Called with the `RegisteredOperator`, the call's remaining keys, and the stack."""


class Fallthrough:
    """The type of `FALLTHROUGH`, which makes dispatch skip the key that it is registered for."""


FALLTHROUGH = Fallthrough()
Implementation = Callable[..., Any] | Boxed | Fallthrough


class RegisteredKernel:
    """A kernel implementation. `signature` is its inferred schema, or None if unannotated."""

    __slots__ = ("implementation", "signature", "with_keys")

    def __init__(self, implementation: Implementation, with_keys: bool = False) -> None:
        self.implementation = implementation
        self.with_keys = with_keys
        self.signature: Schema | None = None
        if callable(implementation):
            if _is_annotated(implementation):
                self.signature = get_signature(implementation, with_keys)
        elif not isinstance(implementation, (Boxed, Fallthrough)):
            raise RegistrationError(f"{implementation!r} is not a kernel: it cannot be called")

    @property
    def name(self) -> str:
        function = getattr(self.implementation, "function", self.implementation)
        return getattr(function, "__name__", type(function).__name__)

    def run(self, operator: object, schema: Schema, keys: KeySet, stack: Stack) -> None:
        """Call the kernel, and replace the arguments on `stack` with its results."""
        function: Any = self.implementation
        if type(function) is Boxed:
            function.function(operator, keys, stack)
            return
        # An annotated kernel's parameter names may differ from the schema's, so use the kernel's.
        parameters = (self.signature or schema).arguments
        keywords = {}
        if parameters and parameters[-1].keyword_only:
            for index in reversed(range(len(parameters))):
                if parameters[index].keyword_only:
                    keywords[parameters[index].name] = stack.pop(index)
        if self.with_keys:
            stack.insert(0, keys)
        stack[:] = _box_results(schema, function(*stack, **keywords))


_signature_cache: WeakKeyDictionary[object, Schema] = WeakKeyDictionary()


def get_signature(kernel: Callable[..., Any], with_keys: bool = False) -> Schema:
    """Return the schema inferred from `kernel`, skipping its first parameter if `with_keys`.

    The result is cached for plain functions, since inference dominates the cost of a registration.
    """
    if with_keys or type(kernel) is not FunctionType:
        return infer_schema(kernel, "kernel", skip=with_keys)
    if (signature := _signature_cache.get(kernel)) is None:
        signature = _signature_cache[kernel] = infer_schema(kernel, "kernel")
    return signature


def _is_annotated(function: Callable[..., Any]) -> bool:
    if isinstance(function, FunctionType):
        return bool(function.__annotations__)
    method = function if hasattr(function, "__func__") else type(function).__call__
    return bool(getattr(method, "__annotations__", None))


def _box_results(schema: Schema, return_value: object) -> Stack:
    if len(schema.results) == 1 and not schema.variadic_results:
        return [return_value]
    if return_value is None:
        return []
    if not isinstance(return_value, tuple):
        result_count = len(schema.results)
        raise CallError(
            f"{schema.operator} has {result_count} results, and its kernel returned one"
        )
    return list(return_value)
