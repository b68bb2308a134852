"""The adapter interface of the dispatch suite. Every method is optional."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

from msgspec import Struct

from opconform.fuzz.generators.dispatch.steps import Kernel, Value
from opconform.reference_impl import DispatchDialect

Undo = Callable[[], object]
DispatchReason = Literal["direct", "explicit", "implicit", "autograd", "ambiguous", "none"]
"""The reason for a dispatch table entry. Both explicit alias keys are reported as `explicit`."""


class Called(Struct, frozen=True):
    """The names of the kernels that ran, and the results, which are None for a rejected call."""

    kernels: Sequence[str]
    results: Sequence[Value] | None = ()


def convert_to_result_list(return_value: Any, result_count: int) -> list[Any]:
    """Convert the `return_value` of a Python call (None, one result or a tuple) to a list.

    `result_count` is the number of results that the schema declares.
    """
    if result_count == 1:
        return [return_value]
    if return_value is None:
        return []
    return [*return_value] if isinstance(return_value, tuple) else [return_value]


class DispatchTarget(Protocol):
    """A dispatcher. A registration method returns its undo function, or raises `RefusedError`.

    Operators are named `namespace::name` or `namespace::name.overload`, and dispatch keys have
    PyTorch's names. An adapter raises `UnexercisedError` for a tensor that it cannot create.
    """

    dispatch_dialect: DispatchDialect
    has_private_use_keys: bool
    """Whether the adapter accepts the keys of the device PrivateUse1. The default is false."""

    def define(self, schema: str) -> Undo: ...

    def register(self, operator: str, key: str, kernel: Kernel) -> Undo:
        """Register a function, a functor or a fallthrough."""

    def register_boxed(self, operator: str, key: str, kernel: Kernel) -> Undo:
        """Register a boxed kernel, which reads its arguments from a stack and pushes its
        results."""

    def register_typed(self, operator: str, key: str, kernel: Kernel) -> Undo:
        """Register a kernel whose native signature is `kernel.signature`. It is never called."""

    def register_fallback(self, key: str, kernel: Kernel) -> Undo: ...

    def register_legacy(self, links: Sequence[tuple[str, str]]) -> Undo:
        """Register `links` with one registrar.

        Each link is a schema or an operator name, and the name of a function in `legacy.py`.
        """

    def find(self, operator: str) -> bool:
        """Return whether `operator` is defined."""

    def call(
        self, operator: str, arguments: Sequence[Value], keywords: Sequence[tuple[str, Value]]
    ) -> Called: ...

    def call_boxed(self, operator: str, stack: Sequence[Value]) -> Called: ...

    def call_with_keys(self, operator: str, keys: Sequence[str]) -> Called:
        """Call `operator`, which has no arguments, with the dispatch keys in `keys` included."""

    def explain(self, operator: str, keys: Sequence[str]) -> list[DispatchReason]: ...

    def reset(self) -> None:
        """Remove all registrations. Without this method, each one is undone, newest first."""
