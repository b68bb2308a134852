"""`ops.dim`: a negative dim gives the same result as the equivalent non-negative one."""

from collections import Counter
from collections.abc import Iterator

from msgspec import Struct, field
from msgspec.structs import replace

from opconform.conformance.ops.buffers import execute_cached, execute_call
from opconform.conformance.ops.comparison import find_difference
from opconform.conformance.ops.contract import ExecutionResult, OperatorBackend
from opconform.conformance.ops.differential import compare_executions
from opconform.conformance.ops.execution import Execution
from opconform.conformance.ops.rule import define_operator_rule
from opconform.conformance.ops.rules.layout import ACCIDENTAL_ERROR
from opconform.conformance.ops.rules.survives import REJECTED
from opconform.conformance.ops.snapshot import CorpusSnapshot, get_sign
from opconform.fuzz.operators.calls import Call, OperatorParameter, Slot, format_slot
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.operators.corpus import has_no_empty_tensor
from opconform.fuzz.operators.integers import estimate_cost, is_dim_name
from opconform.fuzz.rule import InapplicableError, MismatchError

_NO_DIM = "it takes no dim"
_OUT_OF_RANGE_DIM = 12
_MAX_UNNAMED_DIM_CASES = 24
_MAX_UNNAMED_DIM_ELEMENTS = 256


class DimCase(OperatorCase, frozen=True):
    """A call with a negative value for an integer argument that may be a dim."""

    argument: str = ""
    item_index: int = field(default=0, name="variant")
    """The index of the dim in the argument's list, or -1 if the argument is no list."""
    probes_invalid_calls = True

    @property
    def slot(self) -> Slot:
        return self.argument, self.item_index

    def verify(self, backend: OperatorBackend) -> Iterator[str]:
        call, is_named = self.call, is_dim_name(self.argument)
        probe = _DimProbe(backend, self.slot)
        if probe.get_dim(call) >= 0:
            raise InapplicableError("no dim is counted from the end")
        if not (is_named or probe.behaves_as_dim(call, is_named=False)):
            raise InapplicableError(_NO_DIM)
        actual = execute_call(backend, call)
        if rejection := actual.rejection:
            if rejection.defect:
                raise MismatchError(ACCIDENTAL_ERROR, "a result or a rejection", rejection.message)
            yield REJECTED
            return
        equivalents = list(probe.list_equivalent_calls(call, actual))
        if not equivalents:
            raise InapplicableError("no dim that it accepts can be counted from the start")
        if all(find_difference(call, expected, actual) for _, expected in equivalents):
            if is_named and not probe.behaves_as_dim(call, is_named=True):
                raise InapplicableError(_NO_DIM)
            equivalent, expected = equivalents[0]
            executions = Execution(backend, equivalent), Execution(backend, call)
            if difference := compare_executions(executions, expected, actual):
                dim = f"{format_slot(self.slot)}={probe.get_dim(equivalent)}"
                expectation = f"{difference.expected}, as with {dim}"
                raise MismatchError("result", expectation, difference.actual, difference.marks)
        yield "agreed"

    def find_equivalent_call(self, backend: OperatorBackend) -> Call:
        """Return the call with a non-negative dim to which `verify` compares this one."""
        result = execute_call(backend, self.call)
        equivalents = _DimProbe(backend, self.slot).list_equivalent_calls(self.call, result)
        return next((call for call, _ in equivalents), self.call)

    def list_probed_calls(self) -> list[Call]:
        """Return every call that `verify` may make, for the reproducer of a crash."""
        rank = _get_rank(self.call)
        dims = *range(-rank - 2, rank + 4), _OUT_OF_RANGE_DIM
        variants = self.call, *_list_higher_rank_calls(self.call), _grow_sizes(self.call)
        calls = [variant.with_atoms({self.slot: dim}) for variant in variants for dim in dims]
        return [self.call, *calls]


class _DimProbe(Struct, frozen=True):
    """Experiments on the integer argument in `slot`."""

    backend: OperatorBackend
    slot: Slot

    def get_dim(self, call: Call) -> int:
        dim = dict(call.iterate_atoms()).get(self.slot)
        return dim if type(dim) is int else 0

    def _set_dim(self, call: Call, dim: int) -> Call:
        return call.with_atoms({self.slot: dim})

    def _accepts_dim(self, call: Call, dim: int) -> bool:
        return not execute_cached(self.backend, self._set_dim(call, dim)).rejection

    def list_equivalent_calls(
        self, call: Call, result: ExecutionResult
    ) -> Iterator[tuple[Call, ExecutionResult]]:
        """Yield each accepted form of `call` with a non-negative dim, and its result."""
        for rank in self._list_ranks(call, result):
            if (dim := self.get_dim(call) + rank) >= 0:
                equivalent = self._set_dim(call, dim)
                expected = execute_cached(self.backend, equivalent)
                if not expected.rejection:
                    yield equivalent, expected

    def _list_ranks(self, call: Call, result: ExecutionResult) -> list[int]:
        """Return the ranks in which the dim could count, the likeliest first."""
        input_ranks = [len(operand.sizes) for operand in call.operands.values()]
        output_ranks = [len(output.sizes) for output in result.results if output.kind == "Tensor"]
        if input_ranks and (rank := max(input_ranks) + 1) in output_ranks:
            # As in `stack`, the dim may be one of the result's.
            last, past_last = self._set_dim(call, rank - 1), self._set_dim(call, rank)
            if (
                not execute_call(self.backend, last).rejection
                and execute_call(self.backend, past_last).rejection
                and not self._is_boundary(call, rank)
            ):
                return [rank]
        return list(dict.fromkeys(max(rank, 1) for rank in (*input_ranks, *output_ranks)))

    def _is_boundary(self, call: Call, rank: int) -> bool:
        """Return whether the dim lies between those of the input, as that of ONNX's `Flatten` does.

        The rank of the result is then the same for an input with more dims.
        """
        results = [execute_call(self.backend, variant) for variant in _list_higher_rank_calls(call)]
        return any(len(output.sizes) == rank for result in results for output in result.results[:1])

    def behaves_as_dim(self, call: Call, is_named: bool) -> bool:
        """Return whether the range of the argument follows the rank, and not a size.

        If only one rank is accepted, a dim behaves as any small enumeration does. It must then
        accept exactly the negative values that a dim has, or be named like a dim (`is_named`).
        """
        if (limit := self._find_limit(call)) is None:
            return False
        last_dim = max(limit - 1, 0)
        grown_limit = self._find_limit(_grow_sizes(call))
        if grown_limit != limit and self._accepts_dim(_grow_sizes(call), last_dim):
            return False
        ranks = {max(len(operand.sizes), 1) for operand in call.operands.values()}
        if ranks.isdisjoint(range(limit - 1, limit + 2)):
            return False
        higher_rank_calls = [
            variant
            for variant in _list_higher_rank_calls(call)
            if self._accepts_dim(variant, last_dim)
        ]
        if is_named or any(self._follows_rank(variant, limit + 1) for variant in higher_rank_calls):
            return True
        accepted = [dim for dim in range(-limit - 1, limit + 1) if self._accepts_dim(call, dim)]
        is_symmetric = accepted == list(range(-limit, limit)) and limit in ranks and limit > 1
        return is_symmetric and not higher_rank_calls and grown_limit == limit

    def _follows_rank(self, call: Call, limit: int) -> bool:
        """Return whether `call` has `limit` for any values, and a further dim raises it by 1."""
        variants = [(call.reseed_fills(step), limit) for step in range(3)]
        variants += [
            (variant, limit + 1)
            for variant in _list_higher_rank_calls(call)
            if self._accepts_dim(variant, 0)
        ]
        return all(self._find_limit(variant) == expected for variant, expected in variants)

    def _find_limit(self, call: Call) -> int | None:
        """Return the lowest value from which all are rejected, or all give the same result.

        The result is None if that value is not near the rank.
        """
        rank = _get_rank(call)
        out_of_range = execute_cached(self.backend, self._set_dim(call, _OUT_OF_RANGE_DIM))
        for dim in range(rank + 3, -1, -1):
            result = execute_cached(self.backend, self._set_dim(call, dim))
            if find_difference(call, out_of_range, result):
                return dim + 1 if dim <= rank + 1 else None
        return None


def _get_rank(call: Call) -> int:
    return max((len(operand.sizes) for operand in call.operands.values()), default=0)


def _list_higher_rank_calls(call: Call) -> list[Call]:
    """Return `call` with one more dim, at either end, in each tensor of the highest rank."""
    rank = _get_rank(call)
    return [
        call.with_atoms(
            {
                slot: replace(operand, sizes=(*prefix, *operand.sizes, *suffix))
                for slot, operand in call.operands.items()
                if len(operand.sizes) == rank
            }
        )
        for prefix, suffix in (((2,), ()), ((), (2,)))
    ]


def _grow_sizes(call: Call) -> Call:
    """Return `call` with each small size doubled and at least 2, which keeps equal sizes equal."""

    def grow_size(size: int) -> int:
        return max(2 * size, 2) if size < 8 else size

    return call.with_atoms(
        {
            slot: replace(operand, sizes=tuple(map(grow_size, operand.sizes)))
            for slot, operand in call.operands.items()
        }
    )


def derive_cases(snapshot: CorpusSnapshot) -> Iterator[DimCase]:
    """Yield accepted calls with a negative dim. An integer not named like a dim gets fewer."""
    parameters = _list_candidate_parameters(snapshot)
    case_counts: Counter[str] = Counter()
    for call in snapshot.accepted:
        if not call.operands:
            continue
        suits_experiments = (
            _get_rank(call) > 1
            and estimate_cost(call)[0] <= _MAX_UNNAMED_DIM_ELEMENTS
            and has_no_empty_tensor(call)
        )
        for parameter in parameters:
            needs_more = suits_experiments and case_counts[parameter.name] < _MAX_UNNAMED_DIM_CASES
            if (is_dim_name(parameter.name) or needs_more) and (
                case := _derive_case(snapshot, call, parameter)
            ):
                case_counts[parameter.name] += 1
                yield case


def _list_candidate_parameters(snapshot: CorpusSnapshot) -> list[OperatorParameter]:
    """Return the integer parameters that are named like a dim, or accept 0 and a negative value."""
    accepted_signs = {
        (name, get_sign(atom))
        for call in snapshot.accepted
        for (name, _), atom in call.iterate_atoms()
        if type(atom) is int
    }
    return [
        parameter
        for parameter in snapshot.operator.parameters
        if parameter.kind == "int"
        if is_dim_name(parameter.name)
        or {(parameter.name, 0), (parameter.name, -1)} <= accepted_signs
    ]


def _derive_case(
    snapshot: CorpusSnapshot, call: Call, parameter: OperatorParameter
) -> DimCase | None:
    """Return `call` with one value of `parameter` counted from the end, if it is in range."""
    value = call.arguments.get(parameter.name, parameter.default)
    items = value if isinstance(value, tuple) else (value,)
    index = snapshot.source.integer(0, max(len(items) - 1, 0))
    rank = max(_get_rank(call), 1)
    if not items or type(dim := items[index]) is not int or dim >= rank:
        return None
    slot = parameter.name, index if isinstance(value, tuple) else -1
    explicit_call = call.with_argument(parameter.name, value)
    negative_call = explicit_call.with_atoms({slot: dim if dim < 0 else dim - rank})
    if snapshot.limits.constrain_call(negative_call) != negative_call:
        return None
    return DimCase(snapshot.operator.order_arguments(negative_call), *slot)


RULE = define_operator_rule(
    "dim",
    DimCase,
    derive_cases,
    statement="A dim that is counted from the end gives the same result, or a clean rejection.",
    rests_on="c10/core/WrapDimMinimal.h",
    no_case_reason=_NO_DIM,
    report_order=5,
)
