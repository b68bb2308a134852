"""The `opset.*` rules that audit a runtime's built-in schemas and kernels.

The cases are listed from the target, and each case is also its own check.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from typing import Any, TypeVar

from msgspec import Struct

from opconform.conformance.opset.oracle import ReferenceOpsets, get_oracle
from opconform.fuzz.cases import CaseKind, FixedCases
from opconform.fuzz.rule import MismatchError, UnexercisedError, define_rule
from opconform.reference_impl.opset.ranges import (
    OpKernel,
    has_conflict,
    is_reachable,
    serves_version,
)

CaseT = TypeVar("CaseT")
_KERNEL_REGISTRY = "ONNX Runtime: core/framework/kernel_registry.cc"


def _build_target_cases(
    case_type: type[CaseT], list_cases: Callable[[Any], Sequence[CaseT]]
) -> FixedCases[CaseT]:
    """Build the cases that `list_cases` returns for a target.

    They have no features, so each failure is reported separately and masks no other.
    """
    kind = CaseKind(case_type, lambda _: ())
    return FixedCases(kind, lambda: list_cases(ReferenceOpsets()), load_target_cases=list_cases)


def _list_operators(target: Any) -> list[tuple[str, str]]:
    return sorted({(domain, name) for domain, name, _, _ in target.list_schemas()})


def _format_kernel(kernel: OpKernel) -> str:
    first, last, types = kernel
    constraints = "; ".join(f"{name}: {', '.join(sorted(types[name]))}" for name in sorted(types))
    return f"[{first}, {last or 'open'}] for {constraints or 'any types'}"


class OperatorLoadCheck(Struct, frozen=True):
    """Checks that an operator with a kernel loads at `opset`, and then also at `opset + 1`."""

    domain: str
    name: str
    opset: int

    def __str__(self) -> str:
        domain = self.domain or "ai.onnx"
        return f"load {self.name} at opset {self.opset} of {domain}, then at {self.opset + 1}"

    def verify(self, target: Any) -> tuple[str, ...]:
        schema = get_oracle(target).schema_table.find(self.domain, self.name, self.opset)
        if schema is None:
            raise UnexercisedError("the runtime has no such operator")
        if not target.loads(self.domain, self.name, self.opset):
            can_list_kernels = hasattr(target, "list_kernels")
            kernels = target.list_kernels(self.domain, self.name) if can_list_kernels else ()
            if any(serves_version(kernel, schema.since) for kernel in kernels):
                raise MismatchError("listed", "it loads, as a kernel is listed", "no kernel")
            return ("not loaded before",)
        if not target.loads(self.domain, self.name, self.opset + 1):
            raise MismatchError("hole", "both load", f"no kernel at opset {self.opset + 1}")
        return ("loaded",)

    def build_reproducer_lines(self) -> list[str]:
        operator = f"{self.domain!r}, {self.name!r}"
        return [
            f"if loads({operator}, {self.opset}):",
            f"    assert loads({operator}, {self.opset + 1}), 'no kernel'",
            "else:",
            f"    versions = [row[2] for row in list_schemas() if row[:2] == ({operator})]",
            f"    since = max(version for version in versions if version <= {self.opset})",
            f"    for first, last, _ in list_kernels({operator}):",
            "        assert not first <= since <= (last or first), 'a listed kernel does not load'",
        ]


def _list_load_checks(target: Any) -> Iterator[OperatorLoadCheck]:
    """Yield a check for each opset that has the operator, unless the next opset deprecates it."""
    table = get_oracle(target).schema_table
    for domain, name in _list_operators(target):
        for opset in range(1, table.newest[domain]):
            if (
                table.find(domain, name, opset)
                and not table.find(domain, name, opset + 1).deprecated
            ):
                yield OperatorLoadCheck(domain, name, opset)


@define_rule(
    "opset.operator-keeps-loading",
    "law",
    cases=_build_target_cases(OperatorLoadCheck, lambda target: [*_list_load_checks(target)]),
    needs=("list_schemas", "loads"),
    rests_on="ONNX Runtime: its docs on compatibility with earlier opsets",
    exercised_by="loaded",
)
def check_operator_keeps_loading(case: OperatorLoadCheck, target: Any) -> OperatorLoadCheck:
    """An operator that has a kernel loads. One that loads at an opset loads at the next, unless
    it is deprecated there."""
    return case


class KernelConflictCheck(Struct, frozen=True):
    """Checks that no two kernels of an operator overlap in both versions and types."""

    domain: str
    name: str

    def __str__(self) -> str:
        return f"the kernels of {self.name} in {self.domain or 'ai.onnx'}"

    def verify(self, target: Any) -> tuple[str, ...]:
        kernels = target.list_kernels(self.domain, self.name)
        for first, second in combinations(kernels, 2):
            if has_conflict(first, second):
                raise MismatchError(
                    "conflict",
                    "no overlap",
                    f"{_format_kernel(first)} and {_format_kernel(second)}",
                )
        return ("several" if len(kernels) > 1 else "few",)

    def build_reproducer_lines(self) -> list[str]:
        return [
            f"kernels = list_kernels({self.domain!r}, {self.name!r})",
            "for first, second in itertools.combinations(kernels, 2):",
            "    assert not has_conflict(first, second), (first, second)",
        ]


def _list_conflict_checks(target: Any) -> list[KernelConflictCheck]:
    return [KernelConflictCheck(domain, name) for domain, name in _list_operators(target)]


@define_rule(
    "opset.no-kernels-conflict",
    "law",
    cases=_build_target_cases(KernelConflictCheck, _list_conflict_checks),
    needs=("list_schemas", "list_kernels"),
    rests_on=_KERNEL_REGISTRY,
    exercised_by="several",
)
def check_no_kernels_conflict(operator: KernelConflictCheck, target: Any) -> KernelConflictCheck:
    """No version of an operator and no choice of types suits two of its kernels."""
    return operator


class KernelReachabilityCheck(Struct, frozen=True):
    """Checks that a schema in the versions `first` to `last` allows the kernel's `types`."""

    domain: str
    name: str
    first: int
    last: int | None
    types: dict[str, tuple[str, ...]]

    def __str__(self) -> str:
        return f"the kernel {self.name}{_format_kernel(self.kernel)}, in {self.domain or 'ai.onnx'}"

    @property
    def kernel(self) -> OpKernel:
        return self.first, self.last, self.types

    def verify(self, target: Any) -> tuple[str, ...]:
        if self not in _list_operator_kernels(target, self.domain, self.name):
            return ("removed",)
        if not is_reachable(self.kernel, target.list_types(self.domain, self.name)):
            raise MismatchError("unreachable", "a schema that allows it", "none in its range")
        return ("reachable",)

    def build_reproducer_lines(self) -> list[str]:
        operator = f"{self.domain!r}, {self.name!r}"
        return [
            f"kernel = {self.kernel!r}",
            f"if kernel in list_kernels({operator}):",
            f"    assert is_reachable(kernel, list_types({operator})), list_types({operator})",
        ]


def _list_operator_kernels(target: Any, domain: str, name: str) -> list[KernelReachabilityCheck]:
    """Return a check for each kernel of the operator, with its type constraints sorted."""
    checks = []
    for first, last, types in target.list_kernels(domain, name):
        sorted_types = {variable: tuple(sorted(types[variable])) for variable in sorted(types)}
        checks.append(KernelReachabilityCheck(domain, name, first, last, sorted_types))
    return checks


def _list_reachability_checks(target: Any) -> list[KernelReachabilityCheck]:
    return [
        check
        for domain, name in _list_operators(target)
        for check in _list_operator_kernels(target, domain, name)
    ]


@define_rule(
    "opset.no-kernel-is-unreachable",
    "law",
    cases=_build_target_cases(KernelReachabilityCheck, _list_reachability_checks),
    needs=("list_schemas", "list_kernels", "list_types"),
    rests_on=_KERNEL_REGISTRY,
)
def check_no_kernel_is_unreachable(
    kernel: KernelReachabilityCheck, target: Any
) -> KernelReachabilityCheck:
    """Each kernel serves some version of its operator, for some types that the schema allows."""
    return kernel
