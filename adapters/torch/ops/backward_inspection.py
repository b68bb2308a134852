"""A forward and a backward pass, with the contents of their memory before and after."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from opconform.adapters.torch.ops import (
    autocasting,
    device_memory,
    devices,
    gradients,
    runtime_api,
    tensors,
)
from opconform.conformance.ops.contract import (
    BackwardConfig,
    BackwardResult,
    CallInputs,
    ExecutionResult,
    Gradients,
    GuardedBuffer,
    OutputValue,
    Rejection,
)
from opconform.fuzz.operators.calls import Call, OperatorSchema, Slot


class _NestedRedzoneMode(runtime_api.RedzoneMode):
    """Also guards the allocations of the custom operators that a pass calls."""

    def __init__(self, poison: int, device: str) -> None:
        super().__init__(poison)
        self._backend_key = devices.get_dispatch_key(device)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        has_kernel = torch._C._dispatch_has_computed_kernel_for_dispatch_key
        if torch._library.utils.is_builtin(op) or not has_kernel(op.name(), self._backend_key):
            return super().__torch_dispatch__(op, types, args, kwargs)
        return self.call_kernel(op, self._backend_key, *args, **kwargs or {})


@contextmanager
def _restore_random_state(device: str) -> Iterator[None]:
    """Let a second backward draw the random numbers of the first, as for stochastic rounding."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with devices.restore_generators(device):
        yield
    random.setstate(python_state)
    np.random.set_state(numpy_state)


@gradients.enable_gradients()
def inspect_backward(
    operator: OperatorSchema,
    call: Call,
    buffers: CallInputs,
    slots: Sequence[Slot],
    weights: Mapping[int, GuardedBuffer],
    config: BackwardConfig,
    device: str,
) -> BackwardResult:
    """Run `call`, and its backward for `slots` with the upstream gradients `weights`."""
    arguments = tensors.build_tensors(buffers, device)
    leaves = {slot: tensor for slot, (tensor, _) in arguments.items()}
    poison = config.allocation_poison
    is_guarded = config.guards_allocations and device_memory.transfers[device] == "sliced"
    if is_guarded and devices.is_private_device(device):
        # If a device guard is in Python, an error that leaves a mode in a backward aborts PyTorch.
        with _restore_random_state(device):
            trial = gradients.differentiate(operator, call, buffers, slots, weights, device)
        is_guarded = not trial.rejection
    redzones = _NestedRedzoneMode(poison, device) if is_guarded else None

    def read_memory(graph: gradients.Graph) -> tuple[list[OutputValue], dict[Slot, bytes], str]:
        inputs, results, _ = graph.forward
        return (
            tensors.describe_results(results, inputs, tensors.read_output),
            {slot: read_image() for slot, (_, read_image) in arguments.items()},
            redzones.find_overflow() if redzones else "",
        )

    def run_backward(graph: gradients.Graph) -> tuple[Gradients, dict[int, bytes]]:
        upstream = {index: tensors.build_tensor(weights[index], device) for index in graph.outputs}
        converted = [upstream[index][0].to(output.dtype) for index, output in graph.outputs.items()]
        with _restore_random_state(device), redzones or nullcontext():
            input_gradients = gradients.run_backward(graph, converted)
        return input_gradients, {index: read_image() for index, (_, read_image) in upstream.items()}

    with ExitStack() as stack:
        if poison:
            stack.enter_context(runtime_api.poison_allocations(poison))
        autocast: Any = nullcontext()
        if config.autocast_dtype:
            stack.enter_context(autocasting.redirect_cuda_autocast(operator, device))
            autocast = autocasting.create_autocast(device, getattr(torch, config.autocast_dtype))
        with autocast, redzones or nullcontext():
            graph = gradients.record_graph(operator, call, leaves, slots, weights, device)
        if isinstance(graph, Rejection):
            return BackwardResult(ExecutionResult(graph), Gradients(graph))
        forward = ExecutionResult()
        forward.results, forward.images, forward.overflowed_allocation = read_memory(graph)
        input_gradients, upstream_images = run_backward(graph)
        result = BackwardResult(forward, input_gradients, upstream_images=upstream_images)
        result.results, result.images, result.overflowed_allocation = read_memory(graph)
        if config.repeats_backward and not input_gradients.rejection:
            result.repeated_gradients, _ = run_backward(graph)
        return result
