"""Reproducers without helpers, for the rules on gradients and tracing."""

from collections.abc import Sequence

from opconform.adapters.torch.ops.plain_script import NotExpressibleError, PlainScript
from opconform.conformance.ops.buffers import execute_cached
from opconform.conformance.ops.finite_differences import (
    TOLERANCES,
    GradientExperiment,
    GradientMismatch,
    can_be_differenced,
    list_smooth_slots,
)
from opconform.conformance.ops.rules.gradient import (
    GradientCase,
    format_gradient_aspect,
    list_inexact_slots,
)
from opconform.conformance.ops.rules.trace import TRACING, TraceCase
from opconform.fuzz.operators.calls import INEXACT_DTYPES, Call, Slot

_MAX_JACOBIAN_ROWS = 512
_MIN_ABSOLUTE_TOLERANCE = 1e-5


def _format_differentiable_call(script: PlainScript, call: Call) -> str:
    """Return `call` on copies of the tensors that it writes, as autograd forbids writing a leaf."""
    copies = {
        slot: f"{variable}.clone()"
        for slot, variable in script.variables.items()
        if script.operator.may_write(slot[0])
    }
    return script.format_call(call, copies)


def _find_mismatch(script: PlainScript, experiment: GradientExperiment) -> GradientMismatch:
    for mismatch in experiment.find_mismatches():
        if format_gradient_aspect(mismatch.slot) == script.failure.what:
            return mismatch
    raise NotExpressibleError


def write_gradcheck(case: GradientCase, script: PlainScript) -> None:
    experiment = case.create_experiment(script.backend)
    call, base_result = experiment.call, experiment.base_result
    slot, derivative, _ = _find_mismatch(script, experiment)
    operand = call.operands[slot]
    row_count = operand.numel + sum(weight.numel for weight in experiment.weights.values())
    if row_count > _MAX_JACOBIAN_ROWS or script.list_seeding(base_result):
        raise NotExpressibleError
    if experiment.differentiates_written_argument:
        raise NotExpressibleError
    script.define_tensors(call, gradient_slots=[slot])
    variable, function = script.variables[slot], _format_differentiable_call(script, call)
    # gradcheck takes a flat sequence of tensors.
    is_nested = len(script.operator.results) > 1 and any(
        output.slot[1] >= 0 for output in base_result.results
    )
    if is_nested or any(output.kind != "Tensor" for output in base_result.results):
        first_output = base_result.results[experiment.gradients.differentiable_results[0]]
        function = script.format_result(function, first_output.slot)
    tolerance = experiment.tolerances[operand.dtype]
    absolute_tolerance = max(tolerance * derivative.scale, _MIN_ABSOLUTE_TOLERANCE)
    options = f"eps={derivative.step:.1g}, atol={absolute_tolerance:.1g}, rtol={tolerance}"
    script.add_lines(
        "torch.autograd.gradcheck(",
        f"    lambda {variable}: {function},",
        f"    {variable}, {options}, check_undefined_grad=False,",
        ")",
    )
    script.error_pattern = "GradcheckError: .*Jacobian mismatch"


def write_upstream_layout(case: GradientCase, script: PlainScript) -> None:
    """Compare the gradients for a contiguous and for a strided upstream gradient."""
    if case.upstream_layout_index is None or not can_be_differenced(case.call):
        raise NotExpressibleError
    experiment = case.create_experiment(script.backend)
    weights = [item for item in experiment.weights.items() if item[1].layout]
    if not weights or weights[0][0] >= len(experiment.base_result.results):
        raise NotExpressibleError
    (index, weight), call = weights[0], experiment.call
    is_error = bool(experiment.gradients.rejection)
    slots = experiment.slots if is_error else [_find_mismatch(script, experiment).slot]
    script.define_tensors(call, gradient_slots=slots)
    upstream = script.define_tensor(("grad_output", -1), weight, has_layout=is_error)
    output_slot = experiment.base_result.results[index].slot
    output = script.format_result(_format_differentiable_call(script, call), output_slot)
    script.add_lines(f"result = {output}")
    if is_error:
        script.add_lines(f"result.backward({upstream})")
        return
    arguments = f"result, {script.variables[slots[0]]}"
    tolerance = TOLERANCES[weight.dtype]
    script.add_lines(
        f"expected = torch.autograd.grad({arguments}, {upstream}, retain_graph=True)",
        f"actual = torch.autograd.grad({arguments}, {script.format_copy(upstream, weight)})",
        f"torch.testing.assert_close(actual, expected, rtol={tolerance}, atol=1e-5)",
    )


def write_backward(
    case: GradientCase, max_gradient_count: int | None, script: PlainScript, is_fatal: bool = False
) -> None:
    """Run the backward of the first floating-point result, for an error, a crash or a hang.

    `max_gradient_count` leaves out later arguments, for which the operator may reject a gradient.
    `is_fatal` says that the backward may end the process although the failure is not a crash.
    """
    call, is_fatal = case.call, is_fatal or script.failure.kind != "wrong"
    slots: Sequence[Slot] = list_smooth_slots(call, case.constants)
    if not can_be_differenced(call):
        slots = [slot for slot in list_inexact_slots(call) if slot[0] not in case.constants]
    elif not is_fatal:
        call = case.create_experiment(script.backend).call
    if not script.operator.results:
        raise NotExpressibleError
    output_slot = (0, 0 if script.operator.results[0].is_list else -1)
    if not is_fatal:
        outputs = execute_cached(script.backend, call).results
        inexact_slots = (output.slot for output in outputs if output.dtype in INEXACT_DTYPES)
        output_slot = next(inexact_slots, output_slot)
    script.define_tensors(call, gradient_slots=slots[:max_gradient_count])
    output = script.format_result(_format_differentiable_call(script, call), output_slot)
    add_statements = script.add_suppressed if is_fatal else script.add_lines
    add_statements(f"result = {output}", "result.backward(torch.ones_like(result))")


def write_registration_check(call: Call, script: PlainScript) -> None:
    slots = [slot for slot in list_inexact_slots(call) if not script.operator.may_write(slot[0])]
    script.define_tensors(call, gradient_slots=slots)
    script.add_rejectable(script.format_call(call))
    script.add_lines(script.format_opcheck(call, "test_autograd_registration"))
    script.error_pattern = "OpCheckError: .*does not have an autograd kernel"


def write_trace(case: TraceCase, compares_gradients: bool, script: PlainScript) -> None:
    """Trace the call, and compare its results or its gradients with the eager ones."""
    call, is_error = case.call, script.failure.what == TRACING
    execution, result = case.run_eagerly(script.backend)
    slots = execution.gradient_slots or ()
    if script.list_seeding(result) or (compares_gradients and (is_error or not slots)):
        raise NotExpressibleError
    script.define_tensors(call, gradient_slots=slots)
    inputs = ", ".join(dict.fromkeys(script.variables.values()))
    written = [script.variables[slot] for slot in result.written]
    script.imports.append("from functorch.compile import aot_function, nop")
    script.add_lines(
        f"def function({inputs}):",
        *(f"    {variable} = {variable}.clone()" for variable in written),
        f"    return {', '.join([script.format_call(call), *written])}",
        "",
    )
    traced_call = f"aot_function(function, nop, dynamic=True)({inputs})"
    if is_error:
        script.add_lines(traced_call)
        return
    script.add_lines(f"expected = function({inputs})", f"actual = {traced_call}")
    if compares_gradients:
        if written or len(result.results) != 1:
            raise NotExpressibleError
        leaves = ", ".join(script.variables[slot] for slot in slots)
        for name in ("expected", "actual"):
            loss = f"{script.format_result(name, result.results[0].slot)}.sin().sum()"
            script.add_lines(f"{name} = torch.autograd.grad({loss}, [{leaves}], allow_unused=True)")
    script.add_comparison(call, result, "actual", "expected")
