"""`ops.out`: a kernel rejects an out tensor that does not fit, or writes the right result."""

from collections.abc import Iterator
from math import prod

import numpy as np
from msgspec.structs import replace

from opconform.conformance.ops.buffers import execute_cached
from opconform.conformance.ops.comparison import compute_errors, find_difference, format_metadata
from opconform.conformance.ops.contract import (
    ExecutionResult,
    OperatorBackend,
    OutputPlan,
    OutputValue,
)
from opconform.conformance.ops.output_plans import (
    NO_PLANNED_OUTPUTS,
    execute_with_plans,
    list_exact_plans,
)
from opconform.conformance.ops.rule import define_operator_rule
from opconform.conformance.ops.rules.survives import ACCEPTED, REJECTED
from opconform.conformance.ops.snapshot import CorpusSnapshot, is_ordinary_call
from opconform.fuzz.operators.calls import INEXACT_DTYPES, Call, Constant
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.operators.features import list_input_classes, score_call
from opconform.fuzz.outcomes import CaughtCrashError
from opconform.fuzz.rule import InapplicableError, MismatchError
from opconform.reference_impl.tensor.layout import get_default_order

_DTYPES = ("float64", "float16", "float32", "int64", "int32", "uint8", "bool")
_SHAPE_CHANGES = {
    "larger": "with spare capacity",
    "smaller": "with too little capacity",
    "static": "of a larger, static shape",
    "rank": "of another rank",
}
_BASE_CALL_COUNT = 3
_TOLERANCE = 0.02
"""Relative to the largest magnitude. Another dtype may change the precision of intermediates."""


class OutCase(OperatorCase, frozen=True):
    change: str = "larger"
    """A dtype, or a key of `_SHAPE_CHANGES`."""
    result_index: int = 0

    @property
    def aspect(self) -> str:
        return "shape" if self.change in _SHAPE_CHANGES else "dtype"

    def list_plans(self, backend: OperatorBackend) -> list[OutputPlan]:
        plans = list_exact_plans(backend, self.call)
        if self.result_index >= len(plans):
            raise InapplicableError("the call has no such result")
        exact = plans[self.result_index]
        plans[self.result_index] = changed = _change_plan(exact, self.change)
        is_other_call = self.change not in _SHAPE_CHANGES and _has_dtype(self.call)
        if changed == exact or is_other_call or not prod(exact.sizes):
            raise InapplicableError("the change does not apply to the result")
        return plans

    def verify(self, backend: OperatorBackend) -> Iterator[str]:
        plans, expected = self.list_plans(backend), execute_cached(backend, self.call)
        try:
            control = execute_with_plans(backend, self.call, list_exact_plans(backend, self.call))
        except (MismatchError, CaughtCrashError):
            raise InapplicableError("it fails with the right out tensors too") from None
        if find_difference(self.call, expected, control):
            raise InapplicableError("its result varies with the right out tensors")
        try:
            actual = execute_with_plans(backend, self.call, plans)
            if not actual.rejection:
                self._compare_results(expected, actual)
        except MismatchError as error:  # one missing check has several symptoms
            raise MismatchError("out tensor", error.expected, error.actual, error.marks) from None
        yield REJECTED if actual.rejection else ACCEPTED

    def _compare_results(self, expected: ExecutionResult, actual: ExecutionResult) -> None:
        exact, output = (
            [output for output in result.results if output.kind == "Tensor"][self.result_index]
            for result in (expected, actual)
        )
        # ExecuTorch cannot change a rank, and treats all tensors of one element alike.
        if exact.sizes != output.sizes and {*exact.sizes, *output.sizes} - {1}:
            raise MismatchError(
                "shape of out",
                f"a rejection, or the sizes of {format_metadata(exact)}",
                f"success, with {format_metadata(output)}",
            )
        if exact.values is None or output.values is None or not can_hold(exact, output.dtype):
            return
        errors = compute_errors(exact.values.ravel(), output.values.ravel())
        if errors.max() > _get_tolerance(exact):
            index = int(errors.argmax())
            expected_value, actual_value = (
                item.flat[index] for item in (exact.values, output.values)
            )
            raise MismatchError(
                "result",
                f"a rejection, or {expected_value} at {index}, as in {format_metadata(exact)}",
                f"{actual_value} in {format_metadata(output)}",
            )

    def list_features(self) -> Iterator[str]:
        yield self.call.operator
        yield f"out:{self.aspect}"

    def list_crash_features(self) -> Iterator[str]:
        return self.list_features()

    def __str__(self) -> str:
        change = _SHAPE_CHANGES.get(self.change, f"of dtype {self.change}")
        position = f" for result {self.result_index}" if self.result_index else ""
        return f"{self.call} with an out tensor {change}{position}"


def _change_plan(plan: OutputPlan, change: str) -> OutputPlan:
    sizes = plan.sizes
    if change not in _SHAPE_CHANGES:
        return replace(plan, dtype=change)
    if change == "rank":
        return replace(plan, sizes=(*sizes, 2), dim_order=get_default_order(len(sizes) + 1))
    if change == "smaller":
        return replace(plan, sizes=(*sizes[:-1], max(sizes[-1] - 1, 0))) if sizes else plan
    larger = tuple(size + 1 for size in sizes)
    return replace(plan, sizes=larger, is_static=change == "static" and bool(sizes))


def _get_tolerance(output: OutputValue) -> float:
    assert output.values is not None
    magnitudes = compute_errors(output.values, np.zeros_like(output.values))
    return _TOLERANCE * max(float(magnitudes.max(initial=0, where=magnitudes < np.inf)), 1)


def can_hold(output: OutputValue, dtype: str) -> bool:
    """Return whether the values of `output` have a defined conversion to `dtype`, which keeps them.

    An integer out tensor may also make a kernel compute in integers.
    """
    if output.values is None or (output.dtype in INEXACT_DTYPES and dtype not in INEXACT_DTYPES):
        return False
    with np.errstate(all="ignore"):
        errors = compute_errors(output.values, output.values.real.astype(dtype))
    return bool(errors.max() <= _get_tolerance(output) / 2)


def _has_dtype(call: Call) -> bool:
    """Return whether `call` has a dtype argument, for which the out tensor's dtype may stand."""
    return any(
        isinstance(atom, Constant) and atom.kind == "dtype" for _, atom in call.iterate_atoms()
    )


def derive_cases(snapshot: CorpusSnapshot) -> Iterator[OutCase]:
    if not (snapshot.operator.has_planned_outputs and snapshot.operator.results):
        return
    calls = list(filter(is_ordinary_call, snapshot.accepted))
    calls.sort(
        key=lambda call: (len({*list_input_classes(call)}), _has_dtype(call), -score_call(call))
    )
    for call in calls[:_BASE_CALL_COUNT]:
        for result_index in range(len(snapshot.operator.results)):
            for change in (*_SHAPE_CHANGES, *_DTYPES):
                yield OutCase(call, change, result_index)


RULE = define_operator_rule(
    "out",
    OutCase,
    derive_cases,
    statement=(
        "An out tensor of another dtype, shape or capacity is rejected, or gets the right result."
    ),
    rests_on="the out variants in ExecuTorch's documentation of kernel libraries",
    no_case_reason=NO_PLANNED_OUTPUTS,
    report_order=90,
)
