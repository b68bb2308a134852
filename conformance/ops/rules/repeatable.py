"""`ops.repeatable`: the result of a call does not depend on earlier or later calls."""

from collections.abc import Iterator, Sequence
from functools import partial
from math import sqrt
from typing import NamedTuple, Self

from msgspec import field
from msgspec.structs import replace

from opconform.conformance.ops.buffers import POISON_BYTES, build_inputs, execute_call
from opconform.conformance.ops.comparison import (
    OutputDifference,
    find_difference,
    get_epsilon,
    get_input_magnitude,
)
from opconform.conformance.ops.contract import ExecutionResult, OperatorBackend
from opconform.conformance.ops.deferrals import READS_POISON
from opconform.conformance.ops.differential import compare_executions
from opconform.conformance.ops.execution import Execution
from opconform.conformance.ops.rule import define_operator_rule
from opconform.conformance.ops.rules.memory import (
    OUT_OF_BOUNDS_READ,
    UNINITIALISED_READ,
    MemoryCase,
)
from opconform.conformance.ops.snapshot import CorpusSnapshot, is_cheap, select_varied_calls
from opconform.fuzz.operators.calls import INEXACT_DTYPES, Call
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.rule import MismatchError, UnexercisedError
from opconform.fuzz.workers.forked import run_isolated

_ROUNDING_COUNT = 8
_SEQUENCE_LENGTH_AFTER_CRASH = 24
_MAX_CALLS_ON_SMALL_BUDGET = 32
_MAX_EXPENSIVE_CALLS = 8


class _ResultPair(NamedTuple):
    call_index: int
    call: Call
    forward: ExecutionResult
    reverse: ExecutionResult


class RepeatCase(OperatorCase, frozen=True):
    """A sequence of calls, which is run in both orders."""

    earlier_calls: tuple[Call, ...] = field(default=(), name="others")

    @property
    def calls(self) -> tuple[Call, ...]:
        return *self.earlier_calls, self.call

    def with_calls(self, calls: Sequence[Call]) -> Self:
        return replace(self, call=calls[-1], earlier_calls=tuple(calls[:-1]))

    def verify(self, backend: OperatorBackend) -> Iterator[str]:
        calls = self.calls
        # Each order has its own process, or a stale cache would give both the same results.
        forward_results = run_isolated(partial(_run_in_order, calls), backend)
        reverse_results = run_isolated(partial(_run_in_reverse, calls), backend)
        rows = zip(calls, forward_results, reverse_results, strict=False)
        pairs = [
            _ResultPair(index, *row) for index, row in enumerate(rows) if find_difference(*row)
        ]
        if pairs and (mismatch := run_isolated(partial(_find_mismatch, pairs), backend)):
            what, index, difference = mismatch
            if len(calls) == 1:
                raise MismatchError(
                    what,
                    difference.expected,
                    f"{difference.actual} the second time",
                    difference.marks,
                )
            expected = f"{difference.expected} from call {index + 1}"
            raise MismatchError(
                what, expected, f"{difference.actual} in the opposite order", difference.marks
            )
        if all(result.rejection for result in forward_results):
            raise UnexercisedError("it rejects the calls")
        is_random = any(result.used_random_generator for result in forward_results)
        yield "seeded" if is_random else "same"


def _run_in_order(calls: Sequence[Call], backend: OperatorBackend) -> list[ExecutionResult]:
    results = backend.execute_calls([(call, build_inputs(call)) for call in calls])
    return [replace(result, images={}) for result in results]


def _run_in_reverse(calls: Sequence[Call], backend: OperatorBackend) -> list[ExecutionResult]:
    """Run `calls` last to first, and return the results in the order of `calls`.

    Of an odd number of calls, the last is made twice, so that each changes the parity of its turn.
    """
    sequence = [calls[-1], *calls[::-1]] if len(calls) % 2 else calls[::-1]
    return [replace(execute_call(backend, call), images={}) for call in sequence][::-1]


def _get_rounding_floor(call: Call) -> float:
    """Return the error of a float32 sum of the inputs that cancels, in an unspecified order."""
    element_count = max((operand.numel for operand in call.operands.values()), default=0)
    rounding_error = get_epsilon("float32") * get_input_magnitude(call)
    return _ROUNDING_COUNT * rounding_error * sqrt(element_count)


def _find_mismatch(
    pairs: Sequence[_ResultPair], backend: OperatorBackend
) -> tuple[str, int, OutputDifference] | None:
    """Return the first mismatch that state causes, or else the first that memory causes.

    The result is its `what`, the index of its call, and the difference.
    """
    memory_mismatch = None
    for index, call, forward, reverse in pairs:
        execution, floor = Execution(backend, call), _get_rounding_floor(call)
        if difference := compare_executions((execution, execution), forward, reverse, floor):
            if not _reads_poison(backend, call):
                return "result", index, difference
            memory_mismatch = memory_mismatch or (READS_POISON, index, difference)
    return memory_mismatch


def _reads_poison(backend: OperatorBackend, call: Call) -> bool:
    try:
        for poison in POISON_BYTES:
            list(MemoryCase(call, poison, guards_allocations=False).verify(backend))
    except MismatchError as error:
        return error.what in (OUT_OF_BOUNDS_READ, UNINITIALISED_READ)
    except UnexercisedError:
        pass
    return False


def derive_cases(snapshot: CorpusSnapshot) -> Iterator[RepeatCase]:
    """Yield sequences in which similar calls are adjacent, as a cache with a short key needs."""
    candidates = list(filter(is_cheap, snapshot.accepted))
    varied_calls = select_varied_calls(candidates or snapshot.accepted[:_MAX_EXPENSIVE_CALLS])
    if snapshot.operator.default_call_count:
        del varied_calls[_MAX_CALLS_ON_SMALL_BUDGET:]
    varied_calls.sort(key=lambda call: [operand.sizes for operand in call.operands.values()])
    calls = []
    for call in varied_calls:
        calls.append(call)
        if snapshot.source.chance(0.2):
            calls.append(call.reseed_fills(1, INEXACT_DTYPES))
    # A call that corrupts memory ends its sequence, so one crash must not end them all.
    length = _SEQUENCE_LENGTH_AFTER_CRASH if snapshot.may_crash else max(len(calls), 1)
    for start in range(0, len(calls), length):
        *earlier_calls, last_call = calls[start : start + length]
        yield RepeatCase(last_call, tuple(earlier_calls))


RULE = define_operator_rule(
    "repeatable",
    RepeatCase,
    derive_cases,
    statement=(
        "Under one random seed, a call gives the same result whatever was called before or after."
    ),
    rests_on="PyTorch's manual of custom operators",
    report_order=6,
    runs_in_child_process=True,
)
