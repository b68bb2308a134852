"""An append-only registry that selects kernels by the dtypes and dim orders of a call."""

from collections.abc import Iterable
from threading import Lock
from typing import Generic, TypeVar

from ..errors import RegistrationError

Function = TypeVar("Function")
KernelKey = tuple[tuple[str, tuple[int, ...]], ...]
"""The dtype and the dim order of each tensor argument."""


class KernelTable(Generic[Function]):
    def __init__(self, slots: int = 2000) -> None:
        self._slots = slots
        self._kernels: dict[tuple[str, KernelKey | None], Function] = {}
        self._lock = Lock()

    def __len__(self) -> int:
        return len(self._kernels)

    def register(self, kernels: Iterable[tuple[str, KernelKey | None, Function]]) -> None:
        """Add the (operator, key, function) triples in `kernels` atomically.

        A kernel whose key is None is the fallback of its operator.
        """
        added: dict[tuple[str, KernelKey | None], Function] = {}
        triples = list(kernels)
        with self._lock:
            for operator, key, function in triples:
                if (operator, key) in added or (operator, key) in self._kernels:
                    description = key or "any key"
                    raise RegistrationError(f"{operator} already has a kernel for {description}")
                added[operator, key] = function
            if len(self._kernels) + len(added) > self._slots:
                raise RegistrationError(f"the table is full: it has {self._slots} slots")
            self._kernels.update(added)

    def find(self, operator: str, key: KernelKey = ()) -> Function | None:
        """Return the kernel of `operator` for exactly `key`, else its fallback, else None."""
        return self._kernels.get((operator, key), self._kernels.get((operator, None)))
