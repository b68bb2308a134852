"""Execution of an operator and its backward, eagerly or as AOTAutograd traces them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from opconform.adapters.torch.ops import (
    devices,
    fakes,
    gradients,
    handles,
    introspection,
    runtime_api,
    tensors,
)
from opconform.conformance.ops.contract import CallInputs, ExecutionResult, OutputValue
from opconform.fuzz.operators.calls import Call, OperatorSchema, Slot
from opconform.fuzz.rule import InapplicableError


def warm_up() -> None:
    """Do the imports of a first trace, which each worker would otherwise repeat."""
    # In a build for an accelerator, a backward starts threads, after which no worker could fork.
    has_private_device = devices.list_kernel_operators(devices.PRIVATE_KEY)
    has_backward = torch.accelerator.current_accelerator() is None and not has_private_device
    with gradients.enable_gradients():
        inputs = [torch.ones(2, dtype=torch.float32, device="cpu", requires_grad=has_backward)]
        runtime_api.trace_function(lambda operands: operands[0].sin())(inputs)


def run_with_backward(
    operator: OperatorSchema,
    call: Call,
    buffers: CallInputs,
    slots: Sequence[Slot],
    is_traced: bool,
    device: str,
) -> ExecutionResult:
    """Run `call`, and its backward for `slots`. With `is_traced`, run the traced graphs."""
    with gradients.enable_gradients():
        leaves = tensors.build_input_tensors(buffers, device)
    return run_on_tensors(operator, call, leaves, slots, is_traced, device)


def run_on_tensors(
    operator: OperatorSchema,
    call: Call,
    leaves: Mapping[Slot, Any],
    slots: Sequence[Slot],
    is_traced: bool,
    device: str,
    copies_written: bool = True,
) -> ExecutionResult:
    """Do what `run_with_backward` does. Without `copies_written`, only `slots` are copied."""
    if is_traced:
        fakes.require_fake_tensors(device)
    if slots:
        gradients.require_autograd(device)
    written_slots = [slot for slot in leaves if operator.may_write(slot[0])]

    def call_operator(operands: list[Any]) -> tuple[Any, list[Any]]:
        inputs = dict(zip(leaves, operands, strict=True))
        for slot in written_slots:
            if copies_written or slot in slots:
                inputs[slot] = inputs[slot].clone()  # autograd forbids mutating a leaf
        convert = tensors.make_converter(inputs, device)
        args, kwargs = tensors.build_arguments(operator, call, convert)
        returned = handles.get_function(operator.name)(*args, **kwargs)
        return returned, [inputs[slot] for slot in written_slots]

    function = runtime_api.trace_function(call_operator) if is_traced else call_operator
    with gradients.enable_gradients():
        try:
            for slot in slots:
                leaves[slot].requires_grad_()
            outputs, input_gradients = runtime_api.run_with_backward(function, [*leaves.values()])
        except Exception as error:
            if missing_kernel := devices.describe_missing_kernel(error):
                raise InapplicableError(missing_kernel) from None
            if not is_traced:
                return ExecutionResult(introspection.classify_error(error, has_python_kernel=False))
            # If its fake kernel has run, the tags allow no other access to the data.
            may_need_data = (
                operator.has_data_dependent_results and operator.fake_kernel != "registered"
            )
            return ExecutionResult(fakes.describe_error(error, may_need_data))
    returned, written_tensors = outputs
    results = tensors.flatten_results(operator, returned)
    return ExecutionResult(
        results=[tensors.read_output(slot, value) for slot, value in results],
        written=_read_by_slot(written_slots, written_tensors),
        gradients=_read_by_slot(slots, input_gradients),
    )


def _read_by_slot(slots: Sequence[Slot], values: Sequence[Any]) -> dict[Slot, OutputValue]:
    """Read `values`, of which there may be none if no result was differentiable."""
    pairs = zip(slots, values, strict=False)
    return {slot: tensors.read_output((0, -1), value) for slot, value in pairs}
