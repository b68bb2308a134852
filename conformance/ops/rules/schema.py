"""`ops.schema`: a kernel mutates, aliases and returns what its schema declares."""

from collections.abc import Iterator

from opconform.conformance.ops.buffers import (
    build_inputs,
    execute_cached,
    has_changed_elements,
    mark_changed_elements,
)
from opconform.conformance.ops.comparison import (
    format_metadata,
    format_result_name,
    get_named_outputs,
)
from opconform.conformance.ops.contract import (
    ExecutionConfig,
    ExecutionResult,
    OperatorBackend,
    OutputValue,
)
from opconform.conformance.ops.rule import define_operator_rule
from opconform.conformance.ops.snapshot import CorpusSnapshot
from opconform.fuzz.operators.calls import (
    Call,
    OperatorParameter,
    OperatorSchema,
    Slot,
    format_slot,
)
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.rule import MismatchError, UnexercisedError

MUTATION = "mutation"
ALIASING = "aliasing"
WRITTEN_RESULT = "written result"
RETURNED_INPUT = "returned input"
RESULT_TYPES = "results"
RESULT_COUNT = "number of results"
NEGATIVE_SIZE = "negative size"
_PYTHON_TYPES = {
    "int": {"int"},
    "float": {"float"},
    "bool": {"bool"},
    "str": {"str"},
    "Scalar": {"int", "float", "bool", "complex"},
    "Tensor": {"Tensor"},
}


class SchemaCase(OperatorCase, frozen=True):
    def verify(self, backend: OperatorBackend) -> Iterator[str]:
        call = self.call
        operator = backend.get_schema(call.operator)
        result = execute_cached(backend, call)
        if result.rejection:
            # Only a traced call shows whether the kernel had returned before the error.
            rejection = execute_with_coverage(backend, call).rejection
            if rejection and rejection.stage == "results":
                actual = f"ones that the runtime rejects: {rejection.message}"
                raise MismatchError(RESULT_TYPES, "results as the schema declares them", actual)
            raise UnexercisedError("it rejects the call")
        if not operator.may_alias_or_mutate:
            _check_mutation(call, result)
        if operator.has_python_kernel and len(operator.results) > 1:
            _check_result_count(backend, call, result)
        for output in result.results:
            _check_type(operator, result, output)
            if not operator.may_alias_or_mutate:
                _check_aliases(operator, result, output)
        for name, output in get_named_outputs(result).items():
            if any(size and size < 0 for size in output.sizes):
                expected = f"{name} with no size below 0"
                raise MismatchError(NEGATIVE_SIZE, expected, format_metadata(output))
        yield "mutates" if result.written else "pure"


def execute_with_coverage(backend: OperatorBackend, call: Call) -> ExecutionResult:
    return backend.execute_call(call, build_inputs(call), ExecutionConfig(traces_coverage=True))


def _check_mutation(call: Call, result: ExecutionResult) -> None:
    inputs = build_inputs(call)
    for slot, image in result.images.items():
        is_resized = slot in result.resized
        if slot not in result.written and (is_resized or has_changed_elements(inputs[slot], image)):
            expected = f"{format_slot(slot)} unchanged, as the schema has no (a!) on it"
            actual = "other sizes or strides in it" if is_resized else "other values in it"
            marks = (
                () if is_resized else mark_changed_elements(format_slot(slot), inputs[slot], image)
            )
            raise MismatchError(f"{MUTATION} of {slot[0]}", expected, actual, marks)


def _check_result_count(backend: OperatorBackend, call: Call, result: ExecutionResult) -> None:
    """Check the length of the tuple that a Python kernel returns, which the runtime may not."""
    expected_count = len(backend.get_schema(call.operator).results)
    was_traced = result.trace.depth > 0
    trace = result.trace if was_traced else execute_with_coverage(backend, call).trace
    if trace.return_count not in (None, expected_count):
        actual = f"{trace.return_count} from the kernel"
        raise MismatchError(RESULT_COUNT, f"{expected_count} results", actual)


def _check_type(operator: OperatorSchema, result: ExecutionResult, output: OutputValue) -> None:
    declared = operator.results[output.slot[0]]
    if output.kind == "None":
        # By convention a backward kernel omits the results that its mask does not ask for.
        has_mask = any(
            parameter.kind == "bool" and parameter.is_list for parameter in operator.parameters
        )
        may_omit = len(operator.results) > 1 and (has_mask or not operator.has_python_kernel)
        if declared.is_optional or declared.has_optional_items or may_omit:
            return
    if output.kind not in _PYTHON_TYPES.get(declared.kind, {output.kind}):
        name = format_result_name(result, output.slot)
        raise MismatchError(RESULT_TYPES, f"{name} of type {declared.kind}", output.kind)


def _may_alias(first: OperatorParameter, second: OperatorParameter) -> bool:
    """Return whether the alias sets overlap. None is no annotation, and an empty set is `*`."""
    if first.aliases is None or second.aliases is None:
        return False
    has_wildcard = not (first.aliases and second.aliases)
    return has_wildcard or not first.aliases.isdisjoint(second.aliases)


def list_undeclared_aliases(
    operator: OperatorSchema, output: OutputValue
) -> tuple[list[Slot], list[tuple[int, int]]]:
    """Return the arguments and the other results that `output` aliases against the schema."""
    declared = operator.results[output.slot[0]]
    arguments = [
        slot
        for slot in output.aliased_arguments
        if not _may_alias(declared, operator.get_parameter(slot[0]))
    ]
    results = [
        slot
        for slot in output.aliased_results
        if not _may_alias(declared, operator.results[slot[0]])
    ]
    return arguments, results


def _check_aliases(operator: OperatorSchema, result: ExecutionResult, output: OutputValue) -> None:
    declared, name = operator.results[output.slot[0]], format_result_name(result, output.slot)
    argument_slots, result_slots = list_undeclared_aliases(operator, output)
    aliases = [format_slot(slot) for slot in argument_slots]
    aliases += [format_result_name(result, slot) for slot in result_slots]
    if aliases:
        expected = f"{name} in memory of its own, as the schema declares no such alias"
        raise MismatchError(ALIASING, expected, f"one that shares memory with {aliases[0]}")
    argument = output.identical_argument
    if argument and argument not in result.written and not operator.is_composite:
        argument_name = format_slot(argument)
        expected = f"{name} to be a view of {argument_name}, which autograd can tell from it"
        raise MismatchError(RETURNED_INPUT, expected, f"{argument_name} itself")
    is_new_tensor = output.kind == "Tensor" and not output.aliased_arguments
    if declared.is_written and declared.aliases and is_new_tensor:
        for written_name, _ in result.written:
            if operator.get_parameter(written_name).aliases == declared.aliases:
                expected = f"{name} to be {written_name} itself"
                raise MismatchError(WRITTEN_RESULT, expected, "another tensor")


def derive_cases(snapshot: CorpusSnapshot) -> Iterator[SchemaCase]:
    yield from map(SchemaCase, snapshot.rejected_by_runtime)
    for call in snapshot.accepted:
        yield SchemaCase(call)
        if (variant := snapshot.draw_layout_variant(call, 0.2)) is not call:
            yield SchemaCase(variant)


RULE = define_operator_rule(
    "schema",
    SchemaCase,
    derive_cases,
    statement=(
        "What is written, what is aliased, and the number and types of results are as declared."
    ),
    rests_on="ATen/native/README.md, on annotations",
    needs_registration=True,
    report_order=3,
)
