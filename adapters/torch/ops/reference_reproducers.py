"""The reproducers of `ops.reference` and `ops.precision`."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from math import isfinite
from typing import Literal, get_args

import numpy as np
from msgspec.structs import replace

from opconform.adapters.torch.ops import handles
from opconform.adapters.torch.ops.plain_script import NotExpressibleError, PlainScript, PlainWriter
from opconform.adapters.torch.ops.references import Reference
from opconform.conformance.ops.accuracy.cases import AccuracyCase
from opconform.conformance.ops.accuracy.evaluation import (
    Evaluation,
    OutputKey,
    list_upstream_operands,
)
from opconform.conformance.ops.accuracy.experiment import AccuracyExperiment, Mismatch
from opconform.conformance.ops.contract import OperatorBackend
from opconform.conformance.ops.deferrals import DEFERRALS
from opconform.conformance.ops.rules.reference import (
    METADATA,
    MUTATION,
    REFERENCE_ERROR,
    ReferenceCase,
)
from opconform.conformance.ops.specification import FROM_REFERENCE
from opconform.fuzz.operators.calls import INEXACT_DTYPES, Call, Operand, Slot
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.outcomes import Failed

_MAX_LITERAL_ELEMENTS = 64
_CheckResult = tuple[AccuracyExperiment, Mismatch | None]
_Style = Literal["random", "tensor", "element"]
"""Compare whole tensors, for new random inputs or for the case's own, or else one element."""


def list_writers(case: OperatorCase, failure: Failed) -> Iterator[PlainWriter]:
    """Yield the writers for `failure`, or none if `case` is of another rule."""
    if not isinstance(case, AccuracyCase) or failure.kind != "wrong" or failure.what in DEFERRALS:
        return
    if isinstance(case, ReferenceCase) and case.uses_specification:
        return
    if failure.what == REFERENCE_ERROR:
        yield partial(_write_reference_call, case)
    elif failure.what.startswith(MUTATION):
        yield partial(_write_mutation, case)
    elif failure.what.startswith(METADATA):
        yield from (partial(_write_metadata, case, is_random) for is_random in (True, False))
    else:
        repeat_check: Callable[..., _CheckResult] = cache(partial(_repeat_check, case))
        yield from (partial(_write_values, case, repeat_check, style) for style in get_args(_Style))


def _repeat_check(case: AccuracyCase, backend: OperatorBackend) -> _CheckResult:
    with np.errstate(all="ignore"):
        experiment = case.create_experiment(backend)
        return experiment, case.find_mismatch(experiment)


def _write_reference_call(case: AccuracyCase, script: PlainScript) -> None:
    script.define_tensors(case.call)
    script.add_lines(_format_call(script, Call(script.operator.reference, case.call.arguments), {}))
    script.error_pattern = f"^{script.failure.actual.partition(':')[0]}"


def _write_mutation(case: AccuracyCase, script: PlainScript) -> None:
    script.define_tensors(case.call)
    name = script.failure.what.removeprefix(MUTATION).strip()
    variables = ", ".join(value for slot, value in script.variables.items() if slot[0] == name)
    script.add_lines(f"expected = [tensor.clone() for tensor in [{variables}]]")
    script.add_rejectable(script.format_call(case.call))
    script.add_lines(f"torch.testing.assert_close([{variables}], expected, rtol=0, atol=0)")


def _write_metadata(case: AccuracyCase, is_random: bool, script: PlainScript) -> None:
    experiment = case.create_experiment(script.backend)
    _define_inputs(script, case.call, is_random)
    call = experiment.precise.call
    if experiment.same_precision:
        call = Call(call.operator, case.call.arguments)
    copies = _define_copies(script, case.call, call)
    script.add_rejectable(f"actual = {script.format_call(case.call)}")
    script.add_lines(f"expected = {_format_call(script, call, copies)}")
    if len(script.operator.results) > 1:
        script.add_lines("actual, expected = zip(*zip(actual, expected))")
    options = "rtol=0, atol=torch.inf, equal_nan=True"
    script.add_lines(f"torch.testing.assert_close(actual, expected, {options})")


def _write_values(
    case: AccuracyCase,
    repeat_check: Callable[[OperatorBackend], _CheckResult],
    style: _Style,
    script: PlainScript,
) -> None:
    experiment, mismatch = repeat_check(script.backend)
    if not mismatch:
        raise NotExpressibleError
    key, call, precise_call = mismatch.key, case.call, experiment.precise.call
    limit = mismatch.limit if style == "element" else mismatch.max_limit
    if not isfinite(limit) or mismatch.error <= limit:
        raise NotExpressibleError
    _define_inputs(script, call, style == "random")
    copies = _define_copies(script, call, precise_call)
    if key.role == "gradient":
        script.add_lines(
            f"{script.variables[key.slot]}.requires_grad_(), {copies[key.slot]}.requires_grad_()"
        )
    if _reads_poison(experiment, key):
        script.add_lines(
            "torch.use_deterministic_algorithms(True, warn_only=True)  # poisons torch.empty"
        )
    script.add_rejectable(f"actual = {script.format_call(call)}")
    script.add_lines(f"expected = {_format_call(script, precise_call, copies)}")
    if key.role == "gradient":
        _write_backward(script, case, experiment, style == "random")
    actual = _format_output(script, "actual", script.variables, experiment.actual, key)
    expected = _format_output(script, "expected", copies, experiment.expected, key)
    if experiment.actual.outputs[key].kind == "Tensor":
        conversion = (
            ".cdouble()" if "complex" in experiment.actual.outputs[key].dtype else ".double()"
        )
        conversion = _format_download(script) + conversion
        conversion += str(list(mismatch.index)) if style == "element" and mismatch.index else ""
        actual, expected = actual + conversion, expected + conversion
    options = f"rtol=0, atol={limit:.2g}, equal_nan=True"
    script.add_lines(f"torch.testing.assert_close({actual}, {expected}, {options})")


def _reads_poison(experiment: AccuracyExperiment, key: OutputKey) -> bool:
    """Return whether the output `key` of the kernel differs if new memory is not poisoned."""
    if not experiment.kernel.poison:
        return False
    output = replace(experiment.kernel, poison=0).evaluate(experiment.values).outputs.get(key)
    poisoned = np.asarray(experiment.actual.outputs[key].values)
    return output is None or np.asarray(output.values).tobytes() != poisoned.tobytes()


def _write_backward(
    script: PlainScript, case: AccuracyCase, experiment: AccuracyExperiment, is_random: bool
) -> None:
    actual = experiment.actual
    result_keys = [key for key in actual.outputs if key.role == "result"]
    losses: dict[str, list[str]] = {"actual": [], "expected": []}
    for index, operand in list_upstream_operands(actual.execution, case.upstream):
        if index in actual.differentiable_results:
            upstream = script.define_variable("grad", _format_values(script, operand, is_random))
            for name, evaluation in (("actual", actual), ("expected", experiment.expected)):
                result = _format_output(script, name, {}, evaluation, result_keys[index])
                download = _format_download(script)
                losses[name].append(f"({result}{download} * {upstream}{download}).real.sum()")
    script.add_lines(*(f"({' + '.join(terms)}).backward()" for terms in losses.values()))


def _format_download(script: PlainScript) -> str:
    """Return the method call that moves a tensor to the CPU, which has every operator."""
    return "" if script.arguments.device == "cpu" else ".cpu()"


def _format_output(
    script: PlainScript,
    variable: str,
    arguments: Mapping[Slot, str],
    evaluation: Evaluation,
    key: OutputKey,
) -> str:
    """Return the expression for `key`, if `variable` holds the results of a call on `arguments`."""
    is_reference = variable == "expected" and script.failure.expected.endswith(FROM_REFERENCE)
    if key.role == "result":
        return script.format_result(variable, evaluation.outputs[key].slot)
    if key.role == "gradient":
        return f"{arguments[key.slot]}.grad"
    if is_reference and not script.operator.has_specification:
        names = handles.get_function(script.operator.reference).output_names
        if key.slot[0] in names:
            return f"expected[{names.index(key.slot[0])}]" if names[1:] else "expected"
    return arguments[key.slot]


def _define_inputs(script: PlainScript, call: Call, is_random: bool) -> None:
    for slot, operand in call.operands.items():
        if is_random and not operand.layout:
            expression = _format_values(script, operand, is_random)
            script.variables[slot] = script.define_variable(slot[0], expression)
        else:
            script.variables[slot] = script.define_tensor(slot, operand)


def _format_values(script: PlainScript, operand: Operand, is_random: bool) -> str:
    """Format `operand`. With `is_random`, a long one has other values from the same range."""
    fill, sizes = operand.fill, list(operand.sizes)
    is_long = operand.numel > _MAX_LITERAL_ELEMENTS and not fill.is_constant
    if is_random and is_long and fill.kind == "whole" and fill.low < fill.high:
        values = f"torch.randint({int(fill.low)}, {int(fill.high)}, {sizes})"
    elif is_random and is_long and fill.kind == "uniform" and operand.dtype in INEXACT_DTYPES:
        values = f"torch.empty({sizes}).uniform_({fill.low}, {fill.high})"
    else:
        return script.arguments.format_values(operand)
    if "torch.manual_seed(0)" not in script.lines:
        script.add_lines("torch.manual_seed(0)")
    device = script.arguments.device
    return f"{values}.to({'' if device == 'cpu' else f'{device!r}, '}torch.{operand.dtype})"


def _define_copies(script: PlainScript, call: Call, precise_call: Call) -> dict[Slot, str]:
    """Define a copy of each tensor that a kernel may write, or that `precise_call` converts."""
    copies = {}
    is_on_cpu = script.operator.has_specification and precise_call.operator != call.operator
    for slot, operand in precise_call.operands.items():
        variable = script.variables[slot]
        if is_on_cpu:
            conversion = "" if operand == call.operands[slot] else f".to(torch.{operand.dtype})"
            copies[slot] = script.define_variable(
                f"{variable}_cpu", f"{variable}.cpu(){conversion}"
            )
        elif operand.dtype != call.operands[slot].dtype:
            copies[slot] = script.define_variable(
                f"wide_{variable}", f"{variable}.to(torch.{operand.dtype})"
            )
        elif operand.dtype in INEXACT_DTYPES or script.operator.may_write(slot[0]):
            copies[slot] = script.define_variable(f"{variable}_copy", f"{variable}.clone()")
    return copies


def _format_call(script: PlainScript, call: Call, overrides: Mapping[Slot, str]) -> str:
    """Return `call` of the operator or of its reference, on `overrides` or else the variables."""
    if call.operator == script.operator.name:
        return script.format_call(call, overrides)
    if script.operator.has_specification:
        return script.format_cpu_call(Call(script.operator.name, call.arguments), overrides)
    reference: Reference = handles.get_function(call.operator)
    script.imports += reference.import_lines
    expressions = {**script.variables, **overrides}
    args, kwargs = reference.convert_arguments(
        *script.arguments.build_arguments(call, lambda slot, _: expressions[slot])
    )
    arguments = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
    return f"{reference.expression}({', '.join(arguments)})"
