"""The `opset.*` rules about custom kernels with version ranges."""

from typing import Any

from msgspec import Struct

from opconform.conformance.call_checks import (
    ANSWERED,
    REFUSED,
    MethodCallCheck,
    RejectionKind,
    call_method,
    classify_result,
)
from opconform.conformance.opset.oracle import ReferenceOpsets
from opconform.fuzz.adapter_errors import format_method
from opconform.fuzz.generators.opset import kernel_ranges
from opconform.fuzz.generators.opset.kernel_ranges import KernelChoice
from opconform.fuzz.rule import MismatchError, define_rule
from opconform.reports.errors import UsageError

_CUSTOM_OP_API = "ONNX Runtime: GetStartVersion and GetEndVersion in onnxruntime_c_api.h"
_ORACLE = ReferenceOpsets()


@define_rule(
    "opset.covering-kernel-is-chosen",
    "agreement",
    cases=kernel_ranges.KERNEL_CHOICES,
    needs=("choose_kernel",),
    rests_on=_CUSTOM_OP_API,
    reaches=(ANSWERED, "nothing"),
)
def check_covering_kernel_is_chosen(case: KernelChoice, target: Any) -> MethodCallCheck:
    """A node gets the kernel whose range holds its opset and that takes its type. It never gets
    one for another type, or one that starts later."""
    arguments = case.kernels, case.opset, case.dtype
    expected = _ORACLE.choose_kernel(*arguments)
    if expected is not None and case.opset <= (case.kernels[expected].last or case.opset):
        return MethodCallCheck("choose_kernel", arguments, (expected,))
    # Above a kernel's range, a runtime may still use the latest kernel, since no schema is newer.
    candidates = [
        index
        for index, (first, _, dtype) in enumerate(case.kernels)
        if first <= case.opset and dtype in (None, case.dtype)
    ]
    latest = max(candidates, key=lambda index: case.kernels[index].first, default=None)
    allowed = tuple(dict.fromkeys([expected, None, latest]))
    return MethodCallCheck("choose_kernel", arguments, allowed)


class KernelOrderCheck(Struct, gc=False):
    """Checks that reversing the registration order does not change the selected kernel."""

    case: KernelChoice

    def verify(self, target: Any) -> tuple[str, ...]:
        case = self.case
        selections = []
        for kernels in (case.kernels, case.kernels[::-1]):
            result = call_method(target, "choose_kernel", (kernels, case.opset, case.dtype))
            is_index = result is not None and not isinstance(result, RejectionKind)
            if is_index and result not in range(len(kernels)):
                raise UsageError(
                    f"{format_method(target, 'choose_kernel')} returned {result}, which is not an "
                    f"index of its {len(kernels)} kernels: return None if no kernel is selected"
                )
            selections.append(kernels[result] if is_index else result)
        forward, backward = selections
        if forward != backward:
            raise MismatchError("differs", f"{forward}, in the reverse order too", str(backward))
        return (classify_result(forward),)

    def build_reproducer_lines(self) -> list[str]:
        return [
            f"kernels = {[tuple(kernel) for kernel in self.case.kernels]}",
            "chosen = []",
            "for order in kernels, kernels[::-1]:",
            f"    index = choose_kernel(order, {self.case.opset}, {self.case.dtype!r})",
            "    chosen.append(None if index is None else order[index])",
            "assert chosen[0] == chosen[1], chosen",
        ]


@define_rule(
    "opset.kernel-order-does-not-matter",
    "law",
    cases=kernel_ranges.KERNEL_CHOICES,
    needs=("choose_kernel",),
    rests_on=_CUSTOM_OP_API,
    reaches=(ANSWERED, "nothing"),
    exercised_by=ANSWERED,
    default_case_count=3000,
)
def check_kernel_order_does_not_matter(case: KernelChoice, target: Any) -> KernelOrderCheck:
    """A node gets the same kernel when the kernels are added in the reverse order."""
    return KernelOrderCheck(case)


@define_rule(
    "opset.conflicting-kernels-are-refused",
    "agreement",
    cases=kernel_ranges.NEAR_CONFLICTS,
    needs=("choose_kernel",),
    rests_on="ONNX Runtime: KernelDef::IsConflict in core/framework/kernel_def_builder.cc",
    reaches=(ANSWERED,),
    default_case_count=2000,
)
def check_conflicting_kernels_are_rejected(case: KernelChoice, target: Any) -> MethodCallCheck:
    """Two kernels are rejected exactly when some version and some type would suit both."""
    arguments = case.kernels, case.opset, case.dtype
    has_conflict = call_method(_ORACLE, "choose_kernel", arguments) is REFUSED
    return MethodCallCheck(
        "choose_kernel", arguments, (REFUSED,) if has_conflict else (0, 1, 2, None)
    )
