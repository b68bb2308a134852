"""`ops.reference`: results, written arguments and gradients agree with the user's reference."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import islice

from msgspec.structs import replace

from opconform.conformance.ops.accuracy.cases import (
    ZEROS_PASS,
    AccuracyCase,
    require_no_randomness,
)
from opconform.conformance.ops.accuracy.derivation import (
    list_ordinary_calls,
    list_resized_calls,
    replace_fills,
)
from opconform.conformance.ops.accuracy.evaluation import (
    FLOAT8_DTYPES,
    FLOAT_DTYPES,
    Evaluation,
    OutputKey,
    convert_dtypes,
)
from opconform.conformance.ops.accuracy.experiment import AccuracyExperiment
from opconform.conformance.ops.buffers import (
    POISON_BYTES,
    build_inputs,
    has_changed_elements,
    mark_changed_elements,
)
from opconform.conformance.ops.comparison import format_metadata
from opconform.conformance.ops.contract import OperatorBackend, OutputValue, Rejection
from opconform.conformance.ops.rule import define_operator_rule
from opconform.conformance.ops.snapshot import CorpusSnapshot, is_cheap
from opconform.conformance.ops.specification import FROM_REFERENCE, check_specification
from opconform.fuzz.operators.calls import Call, Fill, Operand, Slot, format_slot
from opconform.fuzz.operators.features import list_input_classes, score_call
from opconform.fuzz.rule import InapplicableError, MismatchError, UnexercisedError

REFERENCE_ERROR = "error in the reference"
MUTATION = "mutation of"
METADATA = "metadata of"
_NO_REFERENCE = "it has no reference: give one with --reference"
_WIDER_COMPLEX = {"complex64": "complex128"}
_CONVERSIONS = (
    dict.fromkeys(FLOAT_DTYPES, "float64") | _WIDER_COMPLEX,
    dict.fromkeys(FLOAT_DTYPES | FLOAT8_DTYPES, "float64") | _WIDER_COMPLEX,
    dict.fromkeys(FLOAT_DTYPES, "float32"),
    dict.fromkeys(FLOAT_DTYPES | FLOAT8_DTYPES, "float32"),
)
"""The dtypes in which the reference is tried for the expected values, in order."""
_SIZES = (320, 4097, 64, 1000, 33, 129, 2048, 17, 256, 515, 96, 8200)
"""Multiples of common block sizes, and sizes just above and between those."""
_SECOND_SIZES = (67, 37)
_SCALES = (1e-3, 10, 0.03, 50)
_FLOAT16_SCALES = (0.1, 5)
_CALLS_PER_CASE = 10
_MIN_CASES = 12
_MAX_GROUPS = 6


class ReferenceCase(AccuracyCase, frozen=True):
    uses_specification: bool = False
    """Only the forward runs, in the dtypes of the call, and any input is compared."""

    def verify(self, backend: OperatorBackend) -> Iterator[str]:
        if self.uses_specification:
            return check_specification(backend, self.call)
        return super().verify(backend)

    def list_features(self) -> Iterator[str]:
        yield from super().list_features()
        if self.uses_specification:
            yield from list_input_classes(self.call)

    def create_experiment(self, backend: OperatorBackend) -> AccuracyExperiment:
        # The kernel runs first, so no memory that it gets has held the reference's results.
        kernel, values, actual = self.run_kernel(backend, POISON_BYTES[1])
        reference = replace(
            kernel,
            call=get_reference_call(backend, self.call),
            poison=0,
            result_keys=tuple(key for key in actual.outputs if key.role == "result"),
        )
        plain = reference.evaluate(values)
        for dtypes in _CONVERSIONS:
            precise = replace(reference, call=convert_dtypes(reference.call, dtypes))
            expected = plain if precise.call == reference.call else precise.evaluate(values)
            if not expected.execution.rejection and _has_same_shapes(plain, expected):
                break
        else:
            precise, expected = reference, plain
        if rejection := expected.execution.rejection:
            raise _convert_rejection(rejection)
        return AccuracyExperiment(kernel, precise, values, actual, expected, plain.outputs)

    def add_gradients(self, experiment: AccuracyExperiment) -> None:
        super().add_gradients(experiment)
        precise = experiment.precise
        if any(key.role == "gradient" for key in experiment.expected.outputs):
            reference = replace(precise, call=Call(precise.call.operator, self.call.arguments))
            experiment.same_precision = reference.evaluate(experiment.values).outputs

    def list_keys(self, experiment: AccuracyExperiment) -> list[OutputKey]:
        keys = experiment.list_comparable_keys()
        return [key for key in keys if not _is_unspecified(experiment, key)]

    def check_accuracy(self, backend: OperatorBackend) -> AccuracyExperiment:
        reference_call = get_reference_call(backend, self.call)
        self.require_affordable(backend, self.call.operator, reference_call.operator)
        experiment = self.create_experiment(backend)
        self._check_mutation(experiment)
        try:
            self._compare_outputs(experiment)
        except MismatchError:
            if not self.is_example and self._agrees_for_floats(backend):
                raise InapplicableError(
                    "it agrees for floats, and may not be meant for this dtype"
                ) from None
            raise
        if not self.list_keys(experiment):
            raise UnexercisedError("the reference neither returns nor writes a non-empty output")
        if not experiment.has_nonzero_output:
            raise UnexercisedError(ZEROS_PASS)
        return experiment

    def _compare_outputs(self, experiment: AccuracyExperiment) -> None:
        _check_metadata(experiment)
        if mismatch := self.find_mismatch(experiment):
            expected = f"{mismatch.expected}, {FROM_REFERENCE}"
            raise MismatchError(mismatch.key.aspect, expected, mismatch.actual, mismatch.marks)

    def _check_mutation(self, experiment: AccuracyExperiment) -> None:
        """Fail if the kernel changes an input that it does not declare and the reference keeps."""
        operator = experiment.kernel.backend.get_schema(self.call.operator)
        execution = experiment.actual.execution
        for slot, buffer in build_inputs(self.call).items():
            is_declared = operator.is_registered and operator.may_write(slot[0])
            if is_declared or slot not in execution.images:
                continue
            if has_changed_elements(
                buffer, execution.images[slot]
            ) and not _is_written_by_reference(experiment, slot):
                expected = f"{format_slot(slot)} unchanged, as the reference leaves it"
                marks = mark_changed_elements(format_slot(slot), buffer, execution.images[slot])
                raise MismatchError(f"{MUTATION} {slot[0]}", expected, "other values in it", marks)

    def _agrees_for_floats(self, backend: OperatorBackend) -> bool:
        """Return whether the call passes with its integer or complex tensors in float32.

        A kernel for floats often accepts other dtypes, and truncates what it computes.
        """
        converted = {
            slot: replace(operand, dtype="float32")
            for slot, operand in self.call.operands.items()
            if operand.dtype not in FLOAT_DTYPES | FLOAT8_DTYPES
        }
        options = [{slot: operand} for slot, operand in converted.items()]
        for atoms in [*options, converted] if len(options) > 1 else options:
            case = replace(self, call=self.call.with_atoms(atoms))
            try:
                case._compare_outputs(case.create_experiment(backend))
            except (MismatchError, UnexercisedError):
                continue
            return True
        return False


def get_reference_call(backend: OperatorBackend, call: Call) -> Call:
    if not (reference := backend.get_schema(call.operator).reference):
        raise InapplicableError(_NO_REFERENCE)
    return Call(reference, call.arguments)


def _has_same_shapes(plain: Evaluation, expected: Evaluation) -> bool:
    """Return whether `expected` has each output of `plain`, with the same shape."""
    return all(
        key in expected.outputs and expected.outputs[key].sizes == output.sizes
        for key, output in plain.outputs.items()
    )


def _convert_rejection(rejection: Rejection) -> Exception:
    """Return the failure for a defect in the reference, and a discard for any other error."""
    # An argument of None, which the reference need not support, gives an `AttributeError`.
    if rejection.defect not in ("", "AttributeError"):
        return MismatchError(REFERENCE_ERROR, "a result from the reference", rejection.message)
    # Discards are counted by their text, which sizes would make distinct.
    message = re.sub(r"\b\d+\b", "N", rejection.message)
    return UnexercisedError(f"the reference raises {message}")


def _is_written_by_reference(experiment: AccuracyExperiment, slot: Slot) -> bool:
    buffer = experiment.precise.build_inputs(experiment.values)[slot]
    return has_changed_elements(buffer, experiment.expected.execution.images[slot])


def _is_unspecified(experiment: AccuracyExperiment, key: OutputKey) -> bool:
    """Return whether the reference says nothing about the output `key`.

    It need not write a workspace, and has only zeros where a kernel's gradient is straight-through.
    """
    if key.role == "argument":
        return not _is_written_by_reference(experiment, key.slot)
    values = experiment.expected.outputs[key].values
    return key.role == "gradient" and values is not None and not values.any()


def _check_metadata(experiment: AccuracyExperiment) -> None:
    """Fail if a result of the reference is absent, or has another shape or dtype."""
    actual_outputs = experiment.actual.outputs
    outputs = experiment.same_precision or experiment.expected.outputs
    dtypes = {operand.dtype for operand in experiment.kernel.call.operands.values()}
    # Operands of several floating-point dtypes have no one right type promotion.
    compares_dtypes = bool(experiment.same_precision) and len(dtypes & FLOAT_DTYPES) < 2
    names = {key.slot[0] for key, output in outputs.items() if output.kind != "None"}
    # The results of a plain callable form one list, of which the reference may give only the first.
    kernel = experiment.kernel
    is_registered = kernel.backend.get_schema(kernel.call.operator).is_registered
    for key in outputs | actual_outputs if is_registered else outputs:
        expected, actual = outputs.get(key), actual_outputs.get(key)
        is_specified = key.role == "result" and key.slot[0] in names
        if is_specified and not _has_same_metadata(expected, actual, compares_dtypes):
            require_no_randomness(experiment)
            if expected and experiment.is_shape_unstable(key):
                raise UnexercisedError("rounding the inputs changes the shape of a result")
            raise MismatchError(
                f"{METADATA} {key.aspect}",
                f"{key} is {format_metadata(expected)}, {FROM_REFERENCE}",
                f"{key} is {format_metadata(actual)}",
            )


def _has_same_metadata(
    expected: OutputValue | None, actual: OutputValue | None, compares_dtypes: bool
) -> bool:
    if not (expected and actual) or expected.kind == "None":
        return bool(actual and expected)
    are_tensors = expected.kind == actual.kind == "Tensor"
    is_same_dtype = expected.dtype == actual.dtype or not (are_tensors and compares_dtypes)
    return is_same_dtype and expected.sizes == actual.sizes and actual.kind != "None"


def derive_cases(snapshot: CorpusSnapshot) -> Iterator[ReferenceCase]:
    operator = snapshot.operator
    if operator.has_specification:
        yield from _derive_specification_cases(snapshot)
    has_gradients = operator.has_autograd_kernel and not operator.is_seeded
    if operator.reference and (has_gradients or not operator.has_specification):
        yield from _derive_accuracy_cases(snapshot)


def _derive_specification_cases(snapshot: CorpusSnapshot) -> Iterator[ReferenceCase]:
    """Yield each accepted call, and the best one at sizes that leave a vector loop a remainder."""
    calls = [*snapshot.accepted, *snapshot.edge_calls]
    if cheap_calls := list(filter(is_cheap, calls)):
        base = max(cheap_calls, key=score_call)
        for size in _SECOND_SIZES:
            calls += islice(filter(is_cheap, snapshot.resize_call(base, size)), _MAX_GROUPS)
    return (ReferenceCase(call, uses_specification=True) for call in calls)


def _derive_accuracy_cases(snapshot: CorpusSnapshot) -> Iterator[ReferenceCase]:
    constants = snapshot.limits.constants
    case_count = max(len(snapshot.accepted) // _CALLS_PER_CASE, _MIN_CASES)
    if snapshot.operator.is_interpreted:
        case_count = max(case_count // 4, _MIN_CASES // 2)
    for call in snapshot.examples:
        if call in snapshot.accepted:
            yield ReferenceCase(call, constants, is_example=True)
    calls = list_ordinary_calls(snapshot)
    selected = snapshot.select_covering_calls(calls, case_count, case_count)
    # The covering calls have few special values, and no large size.
    others = [call for call in snapshot.source.shuffled(calls) if call not in selected]
    for call in (*selected, *others[:case_count]):
        yield ReferenceCase(call, constants)
    bases = sorted(filter(is_cheap, selected), key=score_call, reverse=True) or selected
    scaled_bases = [*bases[:1] * len(_SCALES), *bases[1 : case_count // 2]]
    for index, call in enumerate(scaled_bases):
        is_float16 = any(operand.dtype == "float16" for operand in call.operands.values())
        scale = (
            snapshot.source.choice(_FLOAT16_SCALES) if is_float16 else _SCALES[index % len(_SCALES)]
        )
        if scaled := snapshot.constrain_call(replace_fills(call, partial(_scale_fill, scale))):
            yield ReferenceCase(scaled, constants)
    yield from _derive_resized_cases(snapshot, bases, case_count)


def _scale_fill(scale: float, operand: Operand) -> Fill:
    fill = operand.fill
    is_ordinary = fill.kind == "uniform" and max(-fill.low, fill.high) <= Fill().high
    # The intermediates of a kernel that computes float64 in float32 could overflow.
    if (
        not is_ordinary
        or operand.dtype in FLOAT8_DTYPES
        or (operand.dtype == "float64" and scale > 10)
    ):
        return fill
    return replace(fill, low=scale * fill.low, high=scale * fill.high)


def _derive_resized_cases(
    snapshot: CorpusSnapshot, bases: list[Call], case_count: int
) -> Iterator[ReferenceCase]:
    """Yield the best call and one other at each size, for each group of related sizes."""
    constants, source = snapshot.limits.constants, snapshot.source
    for size in _SIZES[: max(case_count // 3, 4)] if bases else ():
        others = [source.choice(bases[1:])] if bases[1:] else []
        for base in (bases[0], *others):
            for call, probes in islice(list_resized_calls(snapshot, base, size), _MAX_GROUPS):
                yield ReferenceCase(call, constants, probes=probes)
    # The last tile of a matrix is partial in two dims at once.
    first_size, second_size = _SECOND_SIZES
    for base in bases[:1]:
        for resized, _ in islice(list_resized_calls(snapshot, base, first_size), _MAX_GROUPS // 2):
            for call, _ in islice(list_resized_calls(snapshot, resized, second_size), _MAX_GROUPS):
                yield ReferenceCase(call, constants)


RULE = define_operator_rule(
    "reference",
    ReferenceCase,
    derive_cases,
    statement=(
        "Results, written arguments and gradients agree with the reference, to within rounding "
        "errors."
    ),
    rests_on="the reference that `--reference` names",
    no_case_reason=_NO_REFERENCE,
    report_order=11,
)
