"""The `dispatch.*` rules for a registry whose kernels are chosen by kernel key."""

from itertools import chain
from typing import Any

from msgspec import Struct

from opconform.conformance.call_checks import (
    ABORTED,
    ANSWERED,
    REFUSED,
    MethodCallCheck,
    call_method,
)
from opconform.conformance.dispatch.kernel_keys import ReferenceKernelKeys
from opconform.fuzz.cases import CaseKind, FixedCases
from opconform.fuzz.generators.dispatch import kernel_keys
from opconform.fuzz.generators.dispatch.kernel_keys import MAX_KEY_TENSORS, KeyedKernel, KeyedTable
from opconform.fuzz.rule import define_rule

_REGISTRY = "ExecuTorch: runtime/kernel/operator_registry.h"
_ORACLE = ReferenceKernelKeys()
# A registry that cannot be reset needs a new process for each case.
_FORKING_CASE_COUNT = 1000


def _build_differential_check(method: str, table: KeyedTable) -> MethodCallCheck:
    """Expect the reference's result. A lookup whose key is too long may also be rejected."""
    arguments = table.batches, table.lookups
    expected = call_method(_ORACLE, method, arguments)
    if any(len(lookup.key) > MAX_KEY_TENSORS for lookup in table.lookups):
        return MethodCallCheck(method, arguments, (expected, REFUSED))
    return MethodCallCheck(method, arguments, (expected,))


@define_rule(
    "dispatch.kernel-key-lookup-agrees",
    "agreement",
    cases=kernel_keys.TABLES,
    needs=("find_kernels",),
    rests_on=_REGISTRY,
    default_case_count=_FORKING_CASE_COUNT,
)
def check_kernel_key_lookup_differential(table: KeyedTable, target: Any) -> MethodCallCheck:
    """A lookup gives the operator's kernel for exactly those dtypes and dim orders, or else its
    fallback, or else nothing. Keys of up to 16 tensors of 16 dims work."""
    return _build_differential_check("find_kernels", table)


@define_rule(
    "dispatch.kernel-list-lookup-agrees",
    "agreement",
    cases=kernel_keys.TABLES,
    needs=("find_kernels_in_list",),
    rests_on=_REGISTRY,
)
def check_kernel_list_lookup_differential(table: KeyedTable, target: Any) -> MethodCallCheck:
    """A lookup in a private list of kernels chooses as one in the registry does."""
    return _build_differential_check("find_kernels_in_list", table)


@define_rule(
    "dispatch.exact-key-before-fallback",
    "law",
    cases=kernel_keys.EXACT_AND_FALLBACK,
    needs=("find_kernels",),
    rests_on=_REGISTRY,
    default_case_count=_FORKING_CASE_COUNT,
)
def check_exact_key_before_fallback(table: KeyedTable, target: Any) -> MethodCallCheck:
    """In any order of registration, a kernel for the exact key beats the fallback, and a lookup
    with no tensors gets the fallback."""
    kernels = [*chain.from_iterable(table.batches)]
    lookup = table.lookups[0]
    exact_index = kernels.index(KeyedKernel(lookup.operator, lookup.key))
    fallback_index = kernels.index(KeyedKernel(lookup.operator))
    expected = (exact_index, fallback_index)
    return MethodCallCheck("find_kernels", (table.batches, table.lookups), (expected,))


@define_rule(
    "dispatch.near-miss-is-missing",
    "law",
    cases=kernel_keys.NEAR_MISSES,
    needs=("has_kernels",),
    rests_on=_REGISTRY,
    default_case_count=_FORKING_CASE_COUNT,
)
def check_near_miss_is_missing(table: KeyedTable, target: Any) -> MethodCallCheck:
    """With no fallback, an operator is missing for every key but its own, even if the key is
    similar or an operator with a similar name has a kernel for it."""
    return MethodCallCheck("has_kernels", (table.batches, table.lookups), ((False, False, True),))


@define_rule(
    "dispatch.repeated-kernel-key-is-refused",
    "law",
    cases=kernel_keys.DUPLICATE_KERNELS,
    needs=("find_kernels",),
    rests_on=_REGISTRY,
    reaches=(ANSWERED,),
    default_case_count=_FORKING_CASE_COUNT,
)
def check_repeated_kernel_key_is_rejected(table: KeyedTable, target: Any) -> MethodCallCheck:
    """A second kernel for one name and key is rejected, in one batch or in two. No other is."""
    kernels = [*chain.from_iterable(table.batches)]
    has_duplicate = len(set(kernels)) < len(kernels)
    # There are no lookups, so a successful call returns an empty tuple.
    allowed = (REFUSED, ABORTED) if has_duplicate else ((),)
    return MethodCallCheck("find_kernels", (table.batches, ()), allowed)


class TableFillCase(Struct, frozen=True):
    total: int
    batch: int

    def __str__(self) -> str:
        return f"fill the table to {self.total} kernels, {self.batch} at a time"


def _list_table_fill_cases() -> list[TableFillCase]:
    """Return cases at each likely table capacity, and one above it."""
    return [
        TableFillCase(total, batch_size)
        for capacity in (100, 256, 500, 1000, 1024, 2000, 2048)
        for total in (capacity, capacity + 1)
        for batch_size in (1, 64)
    ]


@define_rule(
    "dispatch.full-table-loses-nothing",
    "example",
    cases=FixedCases(CaseKind(TableFillCase, lambda _: ("full-table",)), _list_table_fill_cases),
    needs=("fill_kernel_table",),
    rests_on=_REGISTRY,
    reaches=(ANSWERED,),
    exercised_by=ANSWERED,
)
def check_full_table_loses_nothing(case: TableFillCase, target: Any) -> MethodCallCheck:
    """A full table rejects further kernels. Every kernel that it accepted can be found."""
    # The method returns the number of accepted kernels that cannot be found.
    return MethodCallCheck("fill_kernel_table", (case.total, case.batch), (0, REFUSED, ABORTED))
