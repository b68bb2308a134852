"""`ops.precision`: half-precision results and gradients agree with those in a wider dtype."""

from collections.abc import Iterator
from functools import partial
from itertools import chain, islice, zip_longest

import numpy as np
from msgspec.structs import replace

from opconform.conformance.ops.accuracy.cases import ZEROS_PASS, AccuracyCase
from opconform.conformance.ops.accuracy.derivation import (
    list_ordinary_calls,
    list_resized_calls,
    replace_fills,
)
from opconform.conformance.ops.accuracy.evaluation import (
    FLOAT8_DTYPES,
    FLOAT_DTYPES,
    HALF_DTYPES,
    Evaluation,
    Evaluator,
    InputValues,
    OutputKey,
    convert_dtypes,
    remove_upstream,
)
from opconform.conformance.ops.accuracy.experiment import AccuracyExperiment, Mismatch
from opconform.conformance.ops.comparison import compute_errors, get_max_magnitude
from opconform.conformance.ops.contract import OperatorBackend
from opconform.conformance.ops.differential import require_deterministic
from opconform.conformance.ops.execution import Execution
from opconform.conformance.ops.rule import define_operator_rule
from opconform.conformance.ops.snapshot import CorpusSnapshot, is_cheap
from opconform.fuzz.operators.calls import Call, Fill, Operand, OperatorSchema
from opconform.fuzz.operators.corpus import compute_structure_key
from opconform.fuzz.operators.integers import estimate_cost
from opconform.fuzz.rule import InapplicableError, MismatchError

_NARROW_DTYPES = FLOAT8_DTYPES | {*HALF_DTYPES}
_NO_NARROW_INPUT = "it takes no tensor in half precision or in an 8-bit float"
_CALLS_PER_CASE = 20
_MAX_INSPECTED_CALLS = 20
_MAX_BASE_SIZES = 4
_MIN_SHORT_CASES = 6
_MAX_BASE_ELEMENTS = 32
_POSITIVE_UPSTREAM = Fill(low=0.5, high=1, seed=500)
_CONSTANT_UPSTREAM = Fill(low=1, high=1)
# Its multiples need rounding, unlike those of a power of 2.
_CONSTANT_FRACTION = 0.7
# The mean is then 0.7 too. With a mean of 0.5, the roundings up and down would cancel.
_MIN_POSITIVE_VALUE = 0.4
_CANCELLATION_RATIO = 256
_MAX_ADJACENT_FRACTION = 0.03
_MAX_OUTLIER_FRACTION = 1e-4
_OUTLIER_FACTOR = 2


class PrecisionCase(AccuracyCase, frozen=True):
    def create_experiment(self, backend: OperatorBackend) -> AccuracyExperiment:
        call = self.call
        if not (wide_calls := _list_wide_calls(backend.get_schema(call.operator), call)):
            raise InapplicableError(_NO_NARROW_INPUT)
        kernel, values, actual = self.run_kernel(backend)
        if actual.execution.used_random_generator:
            raise InapplicableError("it draws random numbers")
        for wide_call in wide_calls:
            precise = replace(kernel, call=wide_call)
            if (expected := precise.evaluate(values)).outputs:
                may_overflow = "float16" in _get_dtypes(call)
                return AccuracyExperiment(
                    kernel, precise, values, actual, expected, may_overflow=may_overflow
                )
        raise InapplicableError("it rejects the same call in float32 and in float64")

    def list_keys(self, experiment: AccuracyExperiment) -> list[OutputKey]:
        # An output whose integer dtype follows the inputs' holds their bits.
        actual, expected = experiment.actual.outputs, experiment.expected.outputs
        return [
            key
            for key in experiment.list_comparable_keys()
            if expected[key].dtype in FLOAT_DTYPES or expected[key].dtype == actual[key].dtype
        ]

    def check_accuracy(self, backend: OperatorBackend) -> AccuracyExperiment:
        self.require_affordable(backend, self.call.operator)
        experiment = self.create_experiment(backend)
        if mismatch := self.find_mismatch(experiment):
            if not backend.get_schema(self.call.operator).is_bitwise_nondeterministic:
                require_deterministic(Execution(backend, self.call), experiment.actual.execution)
                wide_call = experiment.precise.call
                wide_execution = Execution(backend, wide_call)
                require_deterministic(wide_execution, wide_execution.run())
            if _uses_other_arguments(experiment, mismatch.key):
                raise InapplicableError("it uses an argument only for 8-bit floats")
            if self.upstream == _CONSTANT_UPSTREAM and _has_cancelled(experiment, mismatch.key):
                raise InapplicableError("equal values make an output cancel")
            if _is_outlier(mismatch) or _has_rounded_differently(experiment, mismatch.key):
                raise InapplicableError("rounding explains the errors of a few elements")
            dtype = "float64" if "float64" in _get_dtypes(experiment.precise.call) else "float32"
            expected = f"{mismatch.expected}, as for the same values in {dtype}"
            raise MismatchError(mismatch.key.aspect, expected, mismatch.actual, mismatch.marks)
        if not experiment.has_nonzero_output:
            raise InapplicableError(ZEROS_PASS)
        return experiment


def _get_dtypes(call: Call) -> set[str]:
    return {operand.dtype for operand in call.operands.values()}


def _list_wide_calls(operator: OperatorSchema, call: Call) -> list[Call]:
    """Return `call` in each wider set of dtypes. An 8-bit tensor that is written is kept."""
    quantized_outputs = [
        name
        for (name, _), operand in call.operands.items()
        if operand.dtype in FLOAT8_DTYPES and operator.get_parameter(name).is_written
    ]
    if _NARROW_DTYPES.isdisjoint(_get_dtypes(call)):
        return []
    conversions = (
        dict.fromkeys(_NARROW_DTYPES, "float32"),
        dict.fromkeys(HALF_DTYPES, "float32"),
        dict.fromkeys((*_NARROW_DTYPES, "float32"), "float64"),
    )
    calls: list[Call] = []
    for dtypes in conversions:
        wide_call = convert_dtypes(call, dtypes, quantized_outputs)
        if wide_call not in (call, *calls):
            calls.append(wide_call)
    return calls


def _has_cancelled(experiment: AccuracyExperiment, key: OutputKey) -> bool:
    """Return whether `key` should be nearly 0, as for a normalization of equal values.

    It then holds magnified rounding errors. An accumulator that stalls gives too small a value.
    """
    expected, actual = (
        get_max_magnitude(np.asarray(evaluation.outputs[key].values))
        for evaluation in (experiment.expected, experiment.actual)
    )
    return actual > _CANCELLATION_RATIO * expected


def _is_outlier(mismatch: Mismatch) -> bool:
    """Return whether `mismatch` is the tail of the rounding errors of very many elements."""
    is_rare = mismatch.violation_fraction <= _MAX_OUTLIER_FRACTION
    return is_rare and mismatch.error <= _OUTLIER_FACTOR * mismatch.max_limit


def _has_rounded_differently(experiment: AccuracyExperiment, key: OutputKey) -> bool:
    """Return whether `key` holds integers, of which a small fraction differ by 1."""
    expected, actual = (
        np.asarray(evaluation.outputs[key].values)
        for evaluation in (experiment.expected, experiment.actual)
    )
    errors = compute_errors(expected, actual)
    is_rare = errors.max() <= 1 and errors.mean() <= _MAX_ADJACENT_FRACTION
    return bool(actual.dtype.kind in "iu" and is_rare)


def _uses_other_arguments(experiment: AccuracyExperiment, key: OutputKey) -> bool:
    """Return whether `key` depends on an argument, such as a scale, only for 8-bit floats."""
    call = experiment.kernel.call
    if FLOAT8_DTYPES.isdisjoint(_get_dtypes(call)):
        return False
    numbers = {slot: atom for slot, atom in call.iterate_atoms() if isinstance(atom, float)}
    for slot, value in {**numbers, **remove_upstream(experiment.values)}.items():
        values = {**experiment.values, slot: np.asarray(value) / 2}
        if _has_effect(experiment.kernel, experiment.actual, key, values) and not _has_effect(
            experiment.precise, experiment.expected, key, values
        ):
            return True
    return False


def _has_effect(
    evaluator: Evaluator, original: Evaluation, key: OutputKey, values: InputValues
) -> bool:
    before, after = original.outputs[key].values, evaluator.evaluate(values).outputs.get(key)
    return after is None or np.asarray(after.values).tobytes() != np.asarray(before).tobytes()


def derive_cases(snapshot: CorpusSnapshot) -> Iterator[PrecisionCase]:
    constants = snapshot.limits.constants
    calls = [call for call in list_ordinary_calls(snapshot) if is_cheap(call)]
    narrow_calls = [call for call in calls if not _NARROW_DTYPES.isdisjoint(_get_dtypes(call))]
    # The search may not have tried half precision with every combination of arguments.
    calls = [
        narrow_call
        for call in calls
        if not FLOAT_DTYPES.isdisjoint(_get_dtypes(call))
        for narrow_call in _list_half_calls(call, narrow_calls)
    ]
    case_count = max(len(snapshot.accepted) // _CALLS_PER_CASE, _MIN_SHORT_CASES)
    if snapshot.operator.is_interpreted:
        case_count = max(case_count // 4, 2)
    short_calls = snapshot.select_covering_calls(narrow_calls, case_count // 2, case_count // 2)
    for index, call in enumerate(snapshot.select_covering_calls(calls, 2, case_count // 2)):
        short_calls.append(_convert_halves(call, HALF_DTYPES[index % 2]))
    candidates = [PrecisionCase(call, constants) for call in short_calls]
    candidates += _derive_long_cases(snapshot, narrow_calls, calls, case_count)
    for case in candidates:
        valid_call = snapshot.constrain_call(case.call)
        if (
            valid_call
            and (key := (PrecisionCase, compute_structure_key(valid_call)))
            not in snapshot.covered_keys
        ):
            snapshot.covered_keys.add(key)
            yield replace(case, call=valid_call)


def _list_half_calls(call: Call, narrow_calls: list[Call]) -> list[Call]:
    """Return `call` in half precision, but for the tensors that the operator may need in float32.

    Those are the ones that no accepted call has in half precision, or else those of a lower rank.
    """
    if not _NARROW_DTYPES.isdisjoint(_get_dtypes(call)):
        return [call]
    operands = call.operands.items()
    if narrow_calls:
        half_names = {
            slot[0]
            for narrow_call in narrow_calls[:_MAX_INSPECTED_CALLS]
            for slot, operand in narrow_call.operands.items()
            if operand.dtype in HALF_DTYPES
        }
        options = [call.arguments.keys() - half_names]
    else:
        max_rank = max(len(operand.sizes) for _, operand in operands)
        options = [set(), {slot[0] for slot, operand in operands if len(operand.sizes) < max_rank}]
    dtypes = dict.fromkeys(FLOAT_DTYPES, HALF_DTYPES[0])
    return [convert_dtypes(call, dtypes, kept_names) for kept_names in options]


def _convert_halves(call: Call, dtype: str) -> Call:
    """Convert the half-precision tensors of `call` to `dtype`."""
    return convert_dtypes(call, dict.fromkeys(HALF_DTYPES, dtype))


def _derive_long_cases(
    snapshot: CorpusSnapshot, narrow_calls: list[Call], half_calls: list[Call], case_count: int
) -> Iterator[PrecisionCase]:
    """Yield long sums of terms with one sign, whose error in half precision grows with length."""
    seen_dtypes = {dtype for call in narrow_calls for dtype in _get_dtypes(call)}
    # bfloat16 loses a term after 256 others, and float16 after 2,048.
    first, second = sorted(HALF_DTYPES, key=lambda dtype: dtype not in seen_dtypes)
    # The shortest come first, since they are the fastest to shrink.
    variants = (
        (1024, first, True),
        (8192, first, False),
        (8192, second, True),
        (65536, first, False),
    )
    bases = _select_base_calls(snapshot, narrow_calls or half_calls, max(case_count // 4, 2))
    # Integers that are equal by chance would grow together, which the operator may reject.
    bases[:0] = sorted(half_calls, key=partial(_rank_base_call, snapshot))[:1]
    for size, dtype, is_constant in variants:
        resized_calls = [
            list_resized_calls(snapshot, _convert_halves(call, dtype), size) for call in bases
        ]
        first_calls = chain(*resized_calls[:1], *zip_longest(*resized_calls[1:]))
        max_count = max(case_count // (2 if (size, dtype) == (8192, first) else 4), 4)
        for call, probes in islice(filter(None, first_calls), max_count):
            get_fill = partial(_get_positive_fill, size if is_constant else None)
            upstream = _CONSTANT_UPSTREAM if is_constant else _POSITIVE_UPSTREAM
            yield PrecisionCase(
                replace_fills(call, get_fill), snapshot.limits.constants, upstream, probes
            )


def _rank_base_call(snapshot: CorpusSnapshot, call: Call) -> tuple[int, ...]:
    """Return a key that is lowest for a small call with many sizes that can grow one at a time."""
    groups = snapshot.list_size_groups(call)
    return (
        -min(_count_separate_sizes(call), _MAX_BASE_SIZES),
        not _has_separate_sizes(call),
        not _is_small(call),
        sum(map(len, groups)),
        estimate_cost(call)[0],
    )


def _select_base_calls(snapshot: CorpusSnapshot, calls: list[Call], max_count: int) -> list[Call]:
    """Select small `calls` in which each size can grow, or else any."""
    for is_preferred in (_count_separate_sizes, _has_separate_sizes, _is_small):
        calls = [*filter(is_preferred, calls)] or calls
    return snapshot.select_covering_calls(calls, 1, max_count)


def _has_separate_sizes(call: Call) -> bool:
    """Return whether each size of `call` is above 1, and differs from the others of its tensor."""
    shapes = [operand.sizes for operand in call.operands.values()]
    return any(shapes) and all(len({*sizes} - {1}) == len(sizes) for sizes in shapes)


def _count_separate_sizes(call: Call) -> int:
    """Count the sizes above 1 that can grow without a second dim of the same tensor."""
    shapes = [operand.sizes for operand in call.operands.values()]
    repeated = {size for sizes in shapes for size in sizes if sizes.count(size) > 1}
    return len({*chain(*shapes)} - repeated - {1})


def _is_small(call: Call) -> bool:
    return estimate_cost(call)[0] <= _MAX_BASE_ELEMENTS


def _get_positive_fill(min_constant_numel: int | None, operand: Operand) -> Fill:
    """Return values up to 1, which are equal if `operand` has `min_constant_numel` elements."""
    fill = operand.fill
    if fill.kind not in ("uniform", "whole", "distinct") or fill.high < 0:
        return fill
    if min_constant_numel and operand.numel >= min_constant_numel:
        return Fill(low=_CONSTANT_FRACTION, high=_CONSTANT_FRACTION)
    return Fill(low=_MIN_POSITIVE_VALUE, high=1, seed=fill.seed)


RULE = define_operator_rule(
    "precision",
    PrecisionCase,
    derive_cases,
    statement=(
        "Results and gradients in half precision agree with those for the same values in float32, "
        "to within a few roundings, however long a reduction is."
    ),
    rests_on="PyTorch's note on numerical accuracy",
    no_case_reason=_NO_NARROW_INPUT,
    applies_by_chance=True,
    report_order=12,
)
