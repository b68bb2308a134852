"""The reproducers of the rules on fake kernels, gradients and tracing."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from opconform.adapters.torch.ops.reproducer_arguments import OperandFormatter
from opconform.adapters.torch.ops.reproducer_context import ReproducerContext
from opconform.conformance.ops.deferrals import EAGER_BACKWARD, FAKE_KERNEL
from opconform.conformance.ops.finite_differences import (
    GradientMismatch,
    can_be_differenced,
    list_smooth_slots,
)
from opconform.conformance.ops.rules.autograd import AutogradCase
from opconform.conformance.ops.rules.fake import ALIASING, FakeCase
from opconform.conformance.ops.rules.gradient import (
    GradientCase,
    format_gradient_aspect,
    list_inexact_slots,
)
from opconform.conformance.ops.rules.trace import TraceCase
from opconform.fuzz.operators.calls import Call, Operand, Slot
from opconform.fuzz.rule import MismatchError, UnexercisedError
from opconform.reference_impl.tensor.dtypes import DTYPES


def _make_item_formatter(call: Call, list_name: str) -> OperandFormatter:
    """Return a formatter for the tensors of `call` as items of the list `list_name`."""
    slots = list(call.operands)
    return lambda slot, _: f"{list_name}[{slots.index(slot)}]"


def write_fake(context: ReproducerContext, case: FakeCase) -> Iterator[str]:
    call, arguments = case.call, context.arguments
    tensors = ", ".join(arguments.format_new_tensor(*item) for item in call.operands.items())
    real_call = context.format_call(call, _make_item_formatter(call, "inputs"), only_results=True)
    yield "from torch._subclasses import FakeTensorMode"
    yield "from torch.fx.experimental.symbolic_shapes import ShapeEnv"
    yield f"inputs = [{tensors}]"
    yield f"real = {real_call}"
    yield f"for is_static in {(True, False) if case.is_symbolic else (True,)}:"
    yield "    mode = FakeTensorMode(shape_env=ShapeEnv())"
    yield f"    fakes = [mode.from_tensor(x, static_shapes=is_static) for x in [{tensors}]]"
    if case.is_symbolic:
        yield "    with mode, torch._dispatch.python.enable_python_dispatcher():"
    else:
        yield "    with mode:"
    fake_arguments = arguments.format_arguments(call, _make_item_formatter(call, "fakes"))
    yield f"        fake = op({fake_arguments})"
    yield "    assert_same_metadata(real, fake)"
    if context.what in (ALIASING, FAKE_KERNEL):
        yield "    assert_same_aliases(real, inputs, fake, fakes)"


def _write_function(
    context: ReproducerContext, call: Call, gradient_slots: Sequence[Slot]
) -> Iterator[str]:
    """Define `make_inputs()`, with gradients for `gradient_slots`, and `function(inputs)`."""
    arguments, tensors, written_indices = context.arguments, [], []
    for index, (slot, operand) in enumerate(call.operands.items()):
        tensor = arguments.format_new_tensor(slot, operand)
        tensors.append(f"{tensor}.requires_grad_()" if slot in gradient_slots else tensor)
        if arguments.operator.may_write(slot[0]):
            written_indices.append(index)
    yield "torch.set_grad_enabled(True)\n\ndef make_inputs():"
    yield f"    return [{', '.join(tensors)}]"
    yield "\ndef function(inputs):"
    if written_indices:
        copies = f"x.clone() if i in {written_indices} else x for i, x in enumerate(inputs)"
        yield f"    inputs = [{copies}]"
    results = [f"op({arguments.format_arguments(call, _make_item_formatter(call, 'inputs'))})"]
    results += [f"inputs[{index}]" for index in written_indices]
    yield f"    return {', '.join(results)}\n"


def write_autograd(context: ReproducerContext, case: AutogradCase) -> Iterator[str]:
    keys = "Autograd", f"Autograd{context.dispatch_key}", "CompositeImplicitAutograd"
    yield from _write_function(context, case.call, list_inexact_slots(case.call))
    yield 'torch._C._set_autograd_fallback_mode("nothing")'
    yield "result = torch.utils._pytree.tree_leaves(call_or_exit(function, make_inputs()))"
    yield "has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key"
    yield f"if not any(has_kernel(op.name(), key) for key in {keys}):"
    results = "result[:len(op._schema.returns)]"
    yield f"    assert not any(getattr(x, 'requires_grad', False) for x in {results})"


def write_trace(context: ReproducerContext, case: TraceCase) -> Iterator[str]:
    slots: Sequence[Slot] = list_inexact_slots(case.call) if case.has_backward else ()
    if not (context.is_fatal or context.what == EAGER_BACKWARD):
        with suppress(UnexercisedError, MismatchError):
            slots = case.run_eagerly(context.backend)[0].gradient_slots or ()
    yield from _write_function(context, case.call, slots)
    yield "expected = run_with_backward(function, make_inputs())"
    if context.what != EAGER_BACKWARD:
        yield "actual = run_with_backward(trace_function(function), make_inputs())"
        yield context.format_comparison(case.call)


def write_gradient(context: ReproducerContext, case: GradientCase) -> Iterator[str]:
    call, arguments = case.call, context.arguments
    has_wrong_gradient = context.what in map(format_gradient_aspect, call.operands)
    if not (can_be_differenced(call) or has_wrong_gradient):
        yield from _write_function(context, call, list_inexact_slots(call))
        yield "run_with_backward(function, make_inputs())"
        return
    slots = list_smooth_slots(call, case.constants)
    if context.is_fatal:
        yield from _write_crashing_backward(context, call, slots)
        return
    weights: dict[int, Operand] = {}
    mismatch = None
    with suppress(UnexercisedError):  # an intermittent failure may not show in this run
        experiment = case.create_experiment(context.backend)
        call, weights = experiment.call, experiment.weights
        slots = list(experiment.gradients.by_slot) or slots
        for candidate in experiment.find_mismatches() if has_wrong_gradient else []:
            if not mismatch and context.what == format_gradient_aspect(candidate.slot):
                mismatch = candidate
    has_complex_output = any(map(_is_complex, weights.values()))
    yield from _write_results_function(context, call, slots, mismatch, has_complex_output)
    upstream = []
    for index, weight in weights.items():
        tensor = arguments.format_new_tensor((f"weight{index}", -1), weight)
        upstream.append(f"{index}: {_format_real_view(tensor, weight)}")
    yield f"upstream = run_backward(results(), {{{', '.join(upstream)}}})"
    if mismatch:
        operand, derivative = call.operands[mismatch.slot], mismatch.derivative
        tensor = arguments.declare_variable(mismatch.slot, operand)
        direction = arguments.declare_variable(
            ("direction", -1), experiment.make_direction(mismatch.slot)
        )
        tolerance = experiment.tolerances[operand.dtype] * derivative.scale
        if _is_complex(operand):
            tensor, direction = f"{tensor}_parts", _format_real_view(direction, operand)
        options = f"{derivative.step!r}, tolerance={tolerance:.2g}"
        yield f"assert_derivative(results, upstream, {tensor}, {direction}, {options})"


def _write_crashing_backward(
    context: ReproducerContext, call: Call, slots: Sequence[Slot]
) -> Iterator[str]:
    """Write the backward of `call` for all of `slots`, and then for the first alone."""
    backward = "with contextlib.suppress(Exception):\n    run_backward(results(), {})"
    yield from _write_results_function(context, call, slots, None)
    yield backward
    for slot in slots[1:]:
        variable = context.arguments.declare_variable(slot, call.operands[slot])
        yield f"{variable}.requires_grad_(False)"
    yield backward


def _write_results_function(
    context: ReproducerContext,
    call: Call,
    gradient_slots: Sequence[Slot],
    mismatch: GradientMismatch | None,
    has_complex_output: bool = False,
) -> Iterator[str]:
    """Define `results(shift)`, which makes `call` with the tensor of `mismatch` shifted."""
    arguments = context.arguments

    inputs = {}
    yield "torch.set_grad_enabled(True)"
    yield from arguments.write_assignments(call)
    for slot, operand in call.operands.items():
        variable = inputs[slot] = arguments.declare_variable(slot, operand)
        is_shifted = mismatch is not None and slot == mismatch.slot
        if is_shifted and _is_complex(operand):  # the check is on its real and imaginary parts
            yield f"{variable}_parts = torch.view_as_real({variable})"
            variable = f"{variable}_parts"
        if slot in gradient_slots:
            yield f"{variable}.requires_grad_()"
        if is_shifted:
            total = f"{variable} + shift"
            if arguments.device != "cpu":
                total = f"({variable}.cpu() + shift).to({arguments.device!r})"
            shifted = f"({variable} if shift is None else {total})"
            inputs[slot] = f"torch.view_as_complex{shifted}" if _is_complex(operand) else shifted
    written_slots = [
        slot for slot in inputs if arguments.operator.get_parameter(slot[0]).is_written
    ]
    yield "\ndef results(shift=None):\n    torch.manual_seed(0)"
    if written_slots:
        yield f"    written = [{', '.join(f'{inputs[slot]}.clone()' for slot in written_slots)}]"
        inputs |= {slot: f"written[{index}]" for index, slot in enumerate(written_slots)}
    yield f"    result = op({arguments.format_arguments(call, lambda slot, _: inputs[slot])})"
    outputs = "torch.utils._pytree.tree_leaves(result)" if arguments.operator.results else "[]"
    if written_slots:
        outputs += " + written"
    if has_complex_output:
        view = (
            "torch.view_as_real(x.resolve_conj()) if torch.is_tensor(x) and x.is_complex() else x"
        )
        outputs = f"[{view} for x in {outputs}]"
    yield f"    return {outputs}\n"


def _is_complex(operand: Operand) -> bool:
    return DTYPES[operand.dtype].kind == "complex"


def _format_real_view(tensor: str, operand: Operand) -> str:
    return f"torch.view_as_real({tensor})" if _is_complex(operand) else tensor
