"""`ops.large`: a kernel is right for offsets past 2**31, and for dims past 65,535."""

from collections.abc import Iterator
from math import ceil, log2
from typing import ClassVar, Literal

from opconform.conformance.ops.buffers import build_inputs, execute_cached
from opconform.conformance.ops.comparison import find_difference
from opconform.conformance.ops.contract import KernelError
from opconform.conformance.ops.kernel_errors import WRAPPED, make_kernel_error
from opconform.conformance.ops.launches import LaunchBackend, execute_with_gradients
from opconform.conformance.ops.long_dims import LONG_DIM, check_long_dim, get_repeat_count
from opconform.conformance.ops.rule import define_operator_rule
from opconform.conformance.ops.rules.gradient import list_inexact_slots
from opconform.conformance.ops.snapshot import CorpusSnapshot, is_ordinary_call
from opconform.fuzz.operators.calls import Call, Layout, Slot, format_slot
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.operators.families import summarize_distributions
from opconform.fuzz.operators.features import score_call
from opconform.fuzz.operators.index_fitting import fit_indices
from opconform.fuzz.operators.integers import estimate_cost, get_integers
from opconform.fuzz.operators.size_groups import SizeGroup, multiply_sizes
from opconform.fuzz.rule import InapplicableError, MismatchError

LARGE_OFFSET = "offset past 2**31"
_LARGE_NUMEL = 3 * 2**30
_SMALL_NUMEL = 8
_MIN_ROW_COUNT = 3
_MAX_ROW_COUNT = 64
_MODERATE_STRIDE = 2**13
_STRIDE_ALIGNMENT = 256
_CALL_COUNTS = {False: 1, True: 3}
"""By whether the kernels are interpreted, the number of calls that are enlarged."""


class LargeCase(OperatorCase, frozen=True):
    """`call` is small. The check derives the large call, whose tensors could not be stored."""

    kind: Literal["stride", "size", "dim"] = "stride"
    """Rows far apart in one tensor, a tensor of over 2**31 elements, or one long dim."""
    groups: tuple[SizeGroup, ...] = ()
    """The sizes to enlarge. For "stride", the first dim of one tensor."""
    is_backward: bool = False
    enlarges_tensors: ClassVar[bool] = True

    def verify(self, backend: LaunchBackend) -> Iterator[str]:
        operator = backend.get_schema(self.call.operator)
        positions = {position for group in self.groups for position in group}
        if not (positions and positions <= get_integers(self.call).keys()):
            raise InapplicableError("the call lacks the dims to enlarge")
        if self.kind != "dim" and not hasattr(backend, "execute_variant"):
            raise InapplicableError("the backend cannot map large tensors")
        if self.kind == "stride":
            self._check_stride(backend)
        elif not (operator.is_interpreted and self._check_corners(backend)):
            if self.kind == "size":
                raise InapplicableError("it launches no Triton kernel")
            check_long_dim(backend, self.call, self.groups[0])
        yield self.kind

    @property
    def is_shrinkable(self) -> bool:
        """The sizes that stay small keep the values that make the large call a realistic one."""
        return self.kind == "stride"

    def list_features(self) -> Iterator[str]:
        yield self.call.operator

    def list_crash_features(self) -> Iterator[str]:
        return self.list_features()

    @property
    def row_stride(self) -> tuple[Slot, int]:
        """The tensor to spread, and the int32 stride that puts half of its rows past 2**31."""
        slot = self.groups[0][0][0]
        row_count = self.call.operands[slot].sizes[0]
        if row_count < _MIN_ROW_COUNT:
            raise InapplicableError(f"the tensor has fewer than {_MIN_ROW_COUNT} rows")
        first_far_row = max(row_count // 2, _MIN_ROW_COUNT - 1)
        return slot, (2**31 // first_far_row // _STRIDE_ALIGNMENT + 1) * _STRIDE_ALIGNMENT

    def _check_stride(self, backend: LaunchBackend) -> None:
        call, inputs, (slot, stride) = self.call, build_inputs(self.call), self.row_stride
        slots, expected, report = execute_with_gradients(backend, call, inputs)
        if backend.get_schema(call.operator).may_write(slot[0]):  # its copy would be contiguous
            slots = ()
            expected, report = backend.execute_variant(call, inputs, slots)
        moderate, moderate_report = backend.execute_variant(
            call, inputs, slots, row_stride=(slot, _MODERATE_STRIDE)
        )
        has_error = expected.rejection or report.error or moderate_report.error
        if has_error or find_difference(call, expected, moderate):
            raise InapplicableError("it needs contiguous rows, or fails another rule")
        actual, report = backend.execute_variant(call, inputs, slots, row_stride=(slot, stride))
        condition = f"when {format_slot(slot)} has a stride of {stride:,} in dim 0"
        if report.error:
            raise _make_kernel_failure(report.error, condition)
        if not actual.rejection and (difference := find_difference(call, expected, actual)):
            expectation = f"{difference.expected}, as when contiguous"
            raise MismatchError(
                LARGE_OFFSET, expectation, f"{difference.actual} {condition}", difference.marks
            )

    def build_large_call(self, backend: LaunchBackend) -> Call:
        call, groups = self.call, self.groups
        if self.kind == "dim":
            factor = get_repeat_count(call, groups[0])
        else:  # the first argument or result to reach the size decides
            doubled = fit_indices(call, multiply_sizes(call, groups, 2)) or call
            counts = zip(
                *(_list_element_counts(backend, item) for item in (call, doubled)), strict=False
            )
            factors = [
                ceil((_LARGE_NUMEL / before) ** (1 / log2(after / before)))
                for before, after in counts
                if after >= 2 * before > 0
            ]
            if not factors:
                raise InapplicableError("its tensors do not grow with those dims")
            factor = min(factors)
        large_call = multiply_sizes(call, groups, factor)
        if not (fitted := fit_indices(call, large_call)):
            raise InapplicableError("no indices are known to be valid for the large sizes")
        return fitted

    def _check_corners(self, backend: LaunchBackend) -> bool:
        """Check the Triton kernels of the large call. Return False if it launches none."""
        slots = list_inexact_slots(self.call) if self.is_backward else ()
        doubled = fit_indices(self.call, multiply_sizes(self.call, self.groups, 2))
        report = doubled and backend.execute_corners(doubled, slots, self.is_backward)
        if not report or report.error:
            raise InapplicableError("the call is invalid, or fails another rule, at small sizes")
        if not report.launch_count:
            return self.is_backward  # the case of the forward checks what there is
        large_call = self.build_large_call(backend)
        error = backend.execute_corners(large_call, slots, self.is_backward).error
        if error and error.kind == "grid" and self.kind == "size":
            raise InapplicableError("no grid is large enough for a tensor of that shape")
        if error and error.kind != "grid" and not error.description.endswith(WRAPPED):
            raise InapplicableError("another size must grow with those dims")
        if error:
            slot, operand = max(large_call.operands.items(), key=lambda item: item[1].numel)
            raise _make_kernel_failure(error, f"when {format_slot(slot)} is {list(operand.sizes)}")
        return True


def _list_element_counts(backend: LaunchBackend, call: Call) -> list[int]:
    results = execute_cached(backend, call).results
    counts = [output.values.size for output in results if output.values is not None]
    return [*(operand.numel for operand in call.operands.values()), *counts]


def _make_kernel_failure(error: KernelError, condition: str) -> MismatchError:
    failure = make_kernel_error(error)
    aspect = LONG_DIM if error.kind == "grid" else LARGE_OFFSET
    return MismatchError(
        f"{aspect} in {error.kernel}",
        f"{failure.expected} {condition}",
        failure.actual,
        failure.marks,
    )


def derive_cases(snapshot: CorpusSnapshot) -> Iterator[LargeCase]:
    """Yield cases for the most ordinary calls, in turn for each tensor and each group of sizes."""
    if "huge" in snapshot.limits.skip_inputs:
        return
    calls = [call for call in snapshot.accepted if call.operands and is_ordinary_call(call)]
    yield from _derive_size_cases(snapshot, calls)
    covered_slots = set()
    for call in sorted(calls, key=score_call, reverse=True):
        for slot, layout in snapshot.list_layouts(call):
            sizes = call.operands[slot].sizes
            has_rows = len(sizes) > 1 and _MIN_ROW_COUNT <= sizes[0] <= _MAX_ROW_COUNT
            if has_rows and layout == Layout("gaps", 0) and slot not in covered_slots:
                covered_slots.add(slot)
                yield LargeCase(call, "stride", (((slot, 0),),))


def _derive_size_cases(snapshot: CorpusSnapshot, calls: list[Call]) -> Iterator[LargeCase]:
    is_interpreted = snapshot.operator.is_interpreted
    count = _CALL_COUNTS[is_interpreted]
    if snapshot.operator.default_call_count:
        calls = [call for call in calls if 1 < estimate_cost(call)[0] <= _SMALL_NUMEL] or calls
    calls = [call for call in snapshot.examples if call in calls][:1] + (
        snapshot.select_covering_calls(calls, 1, count)
    )
    for call in map(summarize_distributions, calls):
        groups = [
            group for group in snapshot.list_size_groups(call) if _is_valid(snapshot, call, group)
        ]
        if not is_interpreted:
            yield from (LargeCase(call, "dim", (group,)) for group in groups)
            continue
        # Batches and sequences grow without limit. The sizes of features and of heads do not.
        slot, operand = max(
            call.operands.items(), key=lambda item: len(item[1].sizes) * 2**20 + item[1].numel
        )
        outer_axes = range(max(len(operand.sizes) - 1, 1))[:2]
        outer = [group for group in groups if any((slot, axis) in group for axis in outer_axes)]
        for is_backward in (False, True) if outer else ():
            yield LargeCase(call, "size", tuple(outer), is_backward)
            yield from (LargeCase(call, "dim", (group,), is_backward) for group in outer)


def _is_valid(snapshot: CorpusSnapshot, call: Call, group: SizeGroup) -> bool:
    """Return whether the sizes of `group` may grow without a change to any other size."""
    doubled = multiply_sizes(call, [group], 2)
    constrained = snapshot.constrain_call(doubled)
    return constrained is not None and all(
        operand.sizes == doubled.operands[slot].sizes
        for slot, operand in constrained.operands.items()
    )


RULE = define_operator_rule(
    "large",
    LargeCase,
    derive_cases,
    statement=(
        "An offset past 2**31 elements, or a dim past 65,535, gives the right result or a clean "
        "rejection."
    ),
    rests_on="64-bit indexing in ATen, and the limits of a CUDA grid",
    no_case_reason="it has no size that can grow",
    applies_by_chance=True,
    report_order=21,
)
