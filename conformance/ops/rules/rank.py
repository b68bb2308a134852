"""`ops.rank`: a kernel is right at its runtime's rank limit, and safe beyond it."""

from collections.abc import Iterator
from typing import Literal

from msgspec.structs import replace

from opconform.conformance.ops.buffers import execute_cached
from opconform.conformance.ops.contract import OperatorBackend
from opconform.conformance.ops.rule import define_operator_rule
from opconform.conformance.ops.rules.memory import MemoryCase
from opconform.conformance.ops.rules.survives import ACCEPTED, REJECTED
from opconform.conformance.ops.snapshot import CorpusSnapshot, is_ordinary_call
from opconform.conformance.ops.specification import check_specification
from opconform.fuzz.operators.calls import Call
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.operators.features import score_call
from opconform.fuzz.operators.integers import get_integer_lists
from opconform.fuzz.outcomes import CaughtCrashError
from opconform.fuzz.rule import InapplicableError, MismatchError, UnexercisedError

Padding = Literal["leading", "trailing"]
_FAILURES = (MismatchError, CaughtCrashError, UnexercisedError)
_BASE_CALL_COUNT = 3
_MAX_USUAL_RANK = 5
"""The other rules check ranks up to this one."""


class RankCase(OperatorCase, frozen=True):
    rank: int = 0
    """The rank to which dims of size 1 raise the tensors of the highest rank."""
    padding: Padding = "leading"
    pads_lists: bool = False
    """A list with one integer for each dim, such as a shape or a permutation, grows too."""

    def pad_call(self, rank: int | None = None) -> Call:
        call = self.call
        old_rank = _get_rank(call)
        extra_count = max((rank or self.rank) - old_rank, 0)
        ones = (1,) * extra_count

        def pad_items(items: tuple[int, ...]) -> tuple[int, ...]:
            return (*ones, *items) if self.padding == "leading" else (*items, *ones)

        padded = call.with_atoms(
            {
                slot: replace(operand, sizes=pad_items(operand.sizes))
                for slot, operand in call.operands.items()
                if len(operand.sizes) == old_rank
            }
        )
        for name, items in get_integer_lists(call).items() if self.pads_lists else ():
            if sorted(items) == [*range(old_rank)]:
                padded = padded.with_argument(name, (*items, *range(old_rank, rank or self.rank)))
            elif len(items) == old_rank:
                padded = padded.with_argument(name, pad_items(items))
        return padded

    def verify(self, backend: OperatorBackend) -> Iterator[str]:
        try:
            label = _check_call(backend, self.pad_call())
        except InapplicableError:
            raise
        except _FAILURES as error:
            try:
                _check_call(backend, self.pad_call(min(2 * _get_rank(self.call), _MAX_USUAL_RANK)))
            except InapplicableError:
                pass
            except _FAILURES:
                raise InapplicableError("it fails at a low rank too") from None
            if isinstance(error, MismatchError):  # one missing check has several symptoms
                raise MismatchError(
                    "high rank", error.expected, error.actual, error.marks
                ) from None
            raise
        yield label

    def list_features(self) -> Iterator[str]:
        yield self.call.operator
        yield f"rank={self.rank}"

    def list_crash_features(self) -> Iterator[str]:
        return self.list_features()

    def __str__(self) -> str:
        return str(self.pad_call())


def _check_call(backend: OperatorBackend, call: Call) -> str:
    if rejection := execute_cached(backend, call).rejection:
        if rejection.is_from_specification:
            raise InapplicableError("the reference rejects the call")
        return REJECTED
    list(MemoryCase(call, guards_allocations=False, guards_pages=True).verify(backend))
    if backend.get_schema(call.operator).has_specification:
        list(check_specification(backend, call))
    return ACCEPTED


def _get_rank(call: Call) -> int:
    """Return the highest rank of a tensor, or for a call without one, the length of a list."""
    shapes = [operand.sizes for operand in call.operands.values()]
    return max(map(len, shapes or get_integer_lists(call).values()), default=0)


def derive_cases(snapshot: CorpusSnapshot) -> Iterator[RankCase]:
    limit = snapshot.operator.max_rank
    calls = [
        call for call in snapshot.accepted if limit and _get_rank(call) and is_ordinary_call(call)
    ]
    for call in sorted(calls, key=score_call, reverse=True)[:_BASE_CALL_COUNT]:
        cases = {
            str(case): case
            for rank in (limit, limit + 1)
            for padding in ("leading", "trailing")
            for pads_lists in (True, False)
            for case in [RankCase(call, rank, padding, pads_lists)]
            if case.pad_call() != call
        }
        yield from cases.values()


RULE = define_operator_rule(
    "rank",
    RankCase,
    derive_cases,
    statement=(
        "A call at the runtime's rank limit, or one past it, is rejected or gives the right result."
    ),
    rests_on="`kTensorDimensionLimit` in ExecuTorch's tensor_dimension_limit.h",
    no_case_reason="its runtime states no rank limit, or it takes no tensor or shape",
    report_order=91,
)
