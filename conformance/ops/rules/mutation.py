"""`ops.mutation`: an argument that the schema declares mutable is written by some call."""

from collections.abc import Iterator, Sequence

from opconform.conformance.ops.buffers import build_inputs, execute_cached
from opconform.conformance.ops.contract import ExecutionResult, OperatorBackend
from opconform.conformance.ops.probes import get_real_operands, replace_fills
from opconform.conformance.ops.rule import define_operator_rule
from opconform.conformance.ops.snapshot import CorpusSnapshot, is_cheap, list_modes
from opconform.fuzz.cases import encode_json
from opconform.fuzz.operators.calls import Call, Fill, OperatorSchema
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.operators.corpus import has_no_empty_tensor
from opconform.fuzz.operators.features import list_fine_features, score_call
from opconform.fuzz.operators.integers import estimate_cost
from opconform.fuzz.rule import InapplicableError, MismatchError

_MIN_WORKING_CALLS = 8
_MIN_CALL_COUNT = 24
_MIN_CALLS_FOR_MODES = 100
_LARGE_SIZE = 2048
_MAX_ELEMENTS = 2**18
_LARGEST_CALL_COUNT = 4
_MAX_MODE_NUMBER = 8
_DECIDED = "ops.mutation"


class MutationCase(OperatorCase, frozen=True):
    other_calls: tuple[Call, ...] = ()
    """The calls in other modes. They are evidence, and so are not shrunk with `call`."""

    def verify(self, backend: OperatorBackend) -> Iterator[str]:
        if execute_cached(backend, self.call).rejection:
            raise InapplicableError("it rejects the call")
        names, call_count = self.find_unwritten_arguments(backend)
        if names:
            listed = ", ".join(names)
            expected = f"a write to {listed}, as the schema declares"
            actual = f"none in {call_count} varied calls. A compiler copies such an argument"
            raise MismatchError(f"no mutation of {listed}", expected, actual)
        yield "written"

    def find_unwritten_arguments(self, backend: OperatorBackend) -> tuple[list[str], int]:
        """Return the mutable arguments that no call writes, and the number of calls that ran."""
        operator = backend.get_schema(self.call.operator)
        counts = dict.fromkeys(_list_mutable_names(operator), 0)
        call_count = 0
        for call in (self.call, *self.other_calls):
            if not counts:
                return [], call_count
            result = execute_cached(backend, call)
            if result.rejection:
                continue
            call_count += 1
            written_names = _list_written_names(call, result)
            counts = {name: count for name, count in counts.items() if name not in written_names}
            if written_names or _has_new_result(result):
                for name in {slot[0] for slot, operand in call.operands.items() if operand.numel}:
                    if name in counts:
                        counts[name] += 1
        names = [name for name, count in counts.items() if count >= _MIN_WORKING_CALLS]
        if counts and not names:
            raise InapplicableError("too few calls write anything")
        return names, call_count


def _list_mutable_names(operator: OperatorSchema) -> list[str]:
    return [parameter.name for parameter in operator.parameters if parameter.is_written]


def _list_written_names(call: Call, result: ExecutionResult) -> set[str]:
    """Return the arguments whose bytes or metadata have changed."""
    inputs = build_inputs(call)
    slots = [slot for slot, image in result.images.items() if image != inputs[slot].image]
    return {name for name, _ in (*slots, *result.resized)}


def _has_new_result(result: ExecutionResult) -> bool:
    return any(
        output.kind == "Tensor" and all(output.sizes) and not output.aliased_arguments
        for output in result.results
    )


def derive_cases(snapshot: CorpusSnapshot) -> Iterator[MutationCase]:
    operator = snapshot.operator
    if not operator.is_registered or operator.may_alias_or_mutate:
        return
    if _DECIDED in snapshot.covered_keys or not _list_mutable_names(operator):
        return
    calls = sorted(
        snapshot.accepted, key=lambda call: (not has_no_empty_tensor(call), -score_call(call))
    )
    if calls and _covers_options(operator, calls) and not snapshot.limits.ranges:
        snapshot.covered_keys.add(_DECIDED)
        first_call, *other_calls = _select_calls(snapshot, calls)
        yield MutationCase(first_call, (*other_calls, *_list_extreme_calls(snapshot, first_call)))


def _covers_options(operator: OperatorSchema, calls: Sequence[Call]) -> bool:
    """Return whether `calls` cover each flag, each mode and each optional tensor."""
    for parameter in operator.parameters:
        # The input search needs that many calls to try each value that may select a mode.
        if parameter.kind in ("int", "str") and len(calls) < _MIN_CALLS_FOR_MODES:
            return False
        values = {call.arguments.get(parameter.name, parameter.default) for call in calls}
        is_flag = parameter.kind == "bool" and not parameter.is_list
        if (is_flag and not {False, True} <= values) or (
            parameter.kind == "Tensor" and values == {None}
        ):
            return False
    return True


def _select_calls(snapshot: CorpusSnapshot, calls: Sequence[Call]) -> list[Call]:
    """Select those of `calls` that add a mode, a path or a category of values, and the largest."""
    selected, covered = [], set[object]()
    for index, call in enumerate(calls):
        numbers = {
            (slot, atom)
            for slot, atom in call.iterate_atoms()
            if isinstance(atom, int | float) and abs(atom) <= _MAX_MODE_NUMBER
        }
        features = {
            frozenset(list_modes(call)),
            snapshot.path_hashes.get(encode_json(call)),
            *numbers,
            *list_fine_features(call),
        }
        if (index < _MIN_CALL_COUNT and is_cheap(call)) or not features <= covered:
            selected.append(call)
            covered |= features
    # A workspace may be used only for large inputs.
    largest = sorted(calls, key=estimate_cost)[-_LARGEST_CALL_COUNT:]
    return selected + [call for call in largest if call not in selected]


def _list_extreme_calls(snapshot: CorpusSnapshot, call: Call) -> Iterator[Call]:
    """Yield `call` with large sizes, and with the values that an overflow flag would record."""
    for resized in snapshot.resize_call(call, _LARGE_SIZE):
        if estimate_cost(resized)[0] <= _MAX_ELEMENTS:
            yield resized
    for slot in get_real_operands(call):
        fills = (Fill("uniform", -1000, 1000), Fill(special_value="inf"), Fill(special_value="nan"))
        yield from filter(
            None, (replace_fills(call, {slot: fill}, snapshot.limits) for fill in fills)
        )


RULE = define_operator_rule(
    "mutation",
    MutationCase,
    derive_cases,
    statement="An argument that the schema declares mutable is written by some call.",
    rests_on="`mutates_args` of `torch.library.custom_op`",
    no_case_reason="it declares no mutable argument, or its calls do not cover its options",
    applies_by_chance=True,
    report_order=23,
)
