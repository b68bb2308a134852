"""The contract of a registry that selects kernels by kernel key, and its reference adapter."""

from collections.abc import Sequence
from itertools import chain, count
from types import ModuleType
from typing import Any, Protocol

from opconform import reference_impl
from opconform.conformance.errors import RefusedError
from opconform.fuzz.generators.dispatch.kernel_keys import KernelBatches, Lookup

KernelIndices = Sequence[int | None]
"""For each lookup, the index of the kernel found, or None if the operator is missing."""


class KernelKeyTarget(Protocol):
    """A kernel registry. Each call starts from a table with only the runtime's built-in kernels.

    A missing operator is a normal result. Any other failure of a registration or a lookup raises
    `RefusedError` or `AbortedError`.
    """

    def find_kernels(self, batches: KernelBatches, lookups: Sequence[Lookup]) -> KernelIndices: ...

    def has_kernels(self, batches: KernelBatches, lookups: Sequence[Lookup]) -> Sequence[bool]: ...

    def find_kernels_in_list(
        self, batches: KernelBatches, lookups: Sequence[Lookup]
    ) -> KernelIndices:
        """Run `lookups` on the kernels in `batches` only, without registering them."""

    def fill_kernel_table(self, total: int, batch: int) -> int:
        """Fill the table to `total` kernels with fallbacks of new operators, `batch` at a time.

        Return the number of new kernels that a lookup then fails to find.
        """


class ReferenceKernelKeys:
    def __init__(self, implementation: ModuleType = reference_impl) -> None:
        self._implementation = implementation

    def _build_kernel_table(self, batches: Any) -> Any:
        table = self._implementation.KernelTable()
        try:
            for batch in batches:
                table.register(batch)
        except self._implementation.RegistrationError as error:
            raise RefusedError(error) from None
        return table

    def find_kernels(self, batches: KernelBatches, lookups: Sequence[Lookup]) -> KernelIndices:
        kernel_indices = count()
        table = self._build_kernel_table(
            [(kernel.operator, kernel.key, next(kernel_indices)) for kernel in batch]
            for batch in batches
        )
        return tuple([table.find(lookup.operator, lookup.key) for lookup in lookups])

    def has_kernels(self, batches: KernelBatches, lookups: Sequence[Lookup]) -> Sequence[bool]:
        return tuple([index is not None for index in self.find_kernels(batches, lookups)])

    def find_kernels_in_list(
        self, batches: KernelBatches, lookups: Sequence[Lookup]
    ) -> KernelIndices:
        return self.find_kernels((tuple(chain.from_iterable(batches)),), lookups)

    def fill_kernel_table(self, total: int, batch: int) -> int:
        kernels = [(f"ns::f{index}", None, index) for index in range(total)]
        table = self._build_kernel_table(
            kernels[start : start + batch] for start in range(0, total, batch)
        )
        return sum(table.find(operator) != index for operator, _, index in kernels)
