"""Execution of the backward pass that an operator has registered."""

import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch.utils._python_dispatch import TorchDispatchMode

from opconform.adapters.torch.ops import devices, handles, implementations, introspection, tensors
from opconform.adapters.torch.triton.monitor import active_monitors
from opconform.conformance.ops.contract import (
    CallInputs,
    Differentiation,
    Gradients,
    GuardedBuffer,
    Rejection,
)
from opconform.fuzz.operators.calls import Call, OperatorSchema, Slot
from opconform.fuzz.rule import InapplicableError

_NO_GRADIENT = "it has no gradient of its own"
# `Function.apply`, which calls these, has no Python frame since PyTorch 2.14.
_FUNCTION_METHODS = ("forward", "setup_context")
_NODES_WITHOUT_FORMULA = ("torch::autograd::NotImplemented", "torch::autograd::Error")


@contextmanager
def enable_gradients() -> Iterator[None]:
    """Enable autograd, which the user's module may have disabled when it was imported."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def require_autograd(device: str) -> None:
    """Raise `InapplicableError` if PyTorch cannot run any backward on `device`."""
    if devices.is_private_device(device) and (error := _find_autograd_error(device)):
        raise InapplicableError(f"no backward runs on {device}: {error}")


@cache
@enable_gradients()
def _find_autograd_error(device: str) -> str:
    leaf, upstream = (torch.ones(1, dtype=torch.float32).to(device) for _ in range(2))
    try:
        with torch.autograd.set_multithreading_enabled(False):
            torch.autograd.grad(torch.ops.aten.alias(leaf.requires_grad_()), leaf, upstream)
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return ""


class _ForwardPass(NamedTuple):
    inputs: dict[Slot, Any]
    """The tensors that the operator was given. A written one is a copy of its leaf."""
    results: dict[tuple[int, int], Any]
    written: list[Any]
    """The written arguments, with None for each whose write autograd has not recorded."""


class Graph(NamedTuple):
    """A forward pass that has a backward."""

    forward: _ForwardPass
    leaves: dict[Slot, Any]
    outputs: dict[int, Any]
    """The tensors to differentiate, by the index of their upstream gradient."""


def _run_forward(
    operator: OperatorSchema,
    call: Call,
    leaves: Mapping[Slot, Any],
    slots: Sequence[Slot],
    device: str,
) -> _ForwardPass:
    """Run `call` on `leaves`, of which `slots` require a gradient."""
    inputs = dict(leaves)
    written_slots = [slot for slot in leaves if operator.get_parameter(slot[0]).is_written]
    for slot in slots:
        leaves[slot].requires_grad_()
        if slot in written_slots:  # autograd forbids mutating a leaf
            inputs[slot] = leaves[slot].clone()
    initial_nodes = {slot: inputs[slot].grad_fn for slot in written_slots}
    args, kwargs = tensors.build_arguments(operator, call, tensors.make_converter(inputs, device))
    returned = handles.get_function(operator.name)(*args, **kwargs)
    written = [
        None if inputs[slot].grad_fn is node else inputs[slot]
        for slot, node in initial_nodes.items()
    ]
    return _ForwardPass(inputs, dict(tensors.flatten_results(operator, returned)), written)


def _requires_grad(value: Any) -> bool:
    return getattr(value, "requires_grad", False)


def _is_from_autograd_function(error: Exception) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code.co_name in _FUNCTION_METHODS for frame, _ in frames)


@enable_gradients()
def differentiate(
    operator: OperatorSchema,
    call: Call,
    buffers: CallInputs,
    slots: Sequence[Slot],
    weights: Mapping[int, GuardedBuffer],
    device: str,
) -> Gradients:
    """Return the gradients of `slots`, for the upstream gradients `weights` by result index."""
    leaves = tensors.build_input_tensors(buffers, device)
    graph = record_graph(operator, call, leaves, slots, weights, device)
    if isinstance(graph, Rejection):
        return Gradients(graph)
    upstream = [tensors.build_tensor(weights[index], device)[0] for index in graph.outputs]
    return run_backward(graph, upstream)


def record_graph(
    operator: OperatorSchema,
    call: Call,
    leaves: Mapping[Slot, Any],
    slots: Sequence[Slot],
    indices: Collection[int],
    device: str,
) -> Graph | Rejection:
    """Run the forward for the gradients of `slots`, from the outputs at `indices`.

    Raise `InapplicableError` if the operator has no backward of its own.
    """
    require_autograd(device)
    dispatch_keys = "Autograd", f"Autograd{devices.get_dispatch_key(device)}"
    has_autograd_kernel = operator.is_registered and implementations.has_kernel(
        operator.name, *dispatch_keys
    )
    try:
        forward = _run_forward(operator, call, leaves, slots, device)
    except Exception as error:
        rejection = introspection.classify_error(error, has_python_kernel=False)
        if not operator.is_registered:  # it may have a backward for fewer of `slots`
            return Rejection(rejection.message, is_not_implemented=True)
        if not has_autograd_kernel:
            raise InapplicableError(_NO_GRADIENT) from None
        # A check outside an autograd function declares that `slots` are not differentiable.
        if rejection.is_deliberate and not _is_from_autograd_function(error):
            rejection = replace(rejection, is_not_implemented=True)
        return rejection
    values = dict(enumerate((*forward.results.values(), *forward.written)))
    outputs_by_index = {
        index: values[index] for index in indices if _requires_grad(values.get(index))
    }
    outputs = [*outputs_by_index.values()]
    has_backward = (has_autograd_kernel and outputs) or _has_custom_backward(outputs)
    if not has_backward or lacks_formula(operator, outputs):
        raise InapplicableError(_NO_GRADIENT)
    # An input that is not in the graph has been declared not differentiable.
    reachable_ids = _get_reachable_tensor_ids(outputs)
    reachable_leaves = {slot: leaves[slot] for slot in slots if id(leaves[slot]) in reachable_ids}
    if not reachable_leaves:
        raise InapplicableError(_NO_GRADIENT)
    return Graph(forward, reachable_leaves, outputs_by_index)


def run_backward(graph: Graph, upstream: list[Any]) -> Gradients:
    """Return the gradients of the leaves of `graph`, which is kept for another backward."""
    compute_gradients = partial(
        torch.autograd.grad,
        [*graph.outputs.values()],
        [*graph.leaves.values()],
        upstream,
        retain_graph=True,
        allow_unused=True,
    )
    # Use one thread, so that the tracer sees the backward pass on any device.
    with torch.autograd.set_multithreading_enabled(False), introspection.CoverageTracer() as tracer:
        try:
            gradients = compute_gradients()
        except Exception as error:
            if missing_kernel := devices.describe_missing_kernel(error):
                raise InapplicableError(missing_kernel) from None
            rejection = introspection.classify_error(error, True, tracer.has_entered)
            if introspection.is_from_aten_call(error) and not isinstance(
                error, NotImplementedError
            ):
                return Gradients(replace(rejection, is_deliberate=False))
            if tracer.has_entered or introspection.list_user_code(error):
                is_stub = introspection.is_unconditional(error)
            elif any(devices.is_private_device(tensor.device.type) for tensor in upstream):
                is_stub = False  # the error would leave a mode, which may abort PyTorch there
            else:
                is_stub = _raises_before_any_operator(compute_gradients)
            return Gradients(replace(rejection, is_not_implemented=True) if is_stub else rejection)
    if active_monitors:
        active_monitors[-1].check_results(gradients)
    arrays = [None if tensor is None else tensors.copy_to_numpy(tensor) for tensor in gradients]
    return Gradients(None, dict(zip(graph.leaves, arrays, strict=True)), [*graph.outputs])


class _OperatorCounter(TorchDispatchMode):  # type: ignore[misc]
    count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return op(*args, **kwargs or {})


def _raises_before_any_operator(compute_gradients: Callable[[], Any]) -> bool:
    """Return whether a compiled backward raises before it calls any operator, as a stub does."""
    with _OperatorCounter() as counter, suppress(Exception):
        compute_gradients()
    return not counter.count


@enable_gradients()
def inspect_autograd(
    operator: OperatorSchema, call: Call, buffers: CallInputs, slots: Sequence[Slot], device: str
) -> Differentiation:
    """Return what makes the results of `call` differentiable with respect to `slots`."""
    # By default PyTorch marks each result as differentiable, to warn in the backward pass.
    fallback_mode = torch._C._get_autograd_fallback_mode()
    torch._C._set_autograd_fallback_mode("nothing")
    try:
        leaves = tensors.build_input_tensors(buffers, device)
        inputs, results, _ = _run_forward(operator, call, leaves, slots, device)
    except Exception:
        return "none"  # a kernel may reject inputs that require a gradient
    finally:
        torch._C._set_autograd_fallback_mode(fallback_mode)
    input_ids = {*map(id, inputs.values())}
    outputs = [
        result
        for result in results.values()
        if _requires_grad(result) and id(result) not in input_ids
    ]
    if _has_custom_backward(outputs):
        return "function"
    return "recorded" if outputs else "none"


def lacks_formula(operator: OperatorSchema, results: list[Any]) -> bool:
    """Return whether the backward of `results` only reports that it does not exist."""
    if definition := torch._library.custom_ops.OPDEFS.get(operator.name):
        return definition._backward_fn is None
    nodes = _list_graph_nodes([result for result in results if isinstance(result, torch.Tensor)])
    return any(node.name() in _NODES_WITHOUT_FORMULA for node in nodes)


def _list_graph_nodes(outputs: list[Any]) -> list[Any]:
    """List the nodes of the autograd graph of `outputs`, breadth first."""
    nodes = [output.grad_fn for output in outputs if output.grad_fn]
    for node in nodes:
        nodes += [child for child, _ in node.next_functions if child and child not in nodes]
    return nodes


def _get_reachable_tensor_ids(outputs: list[Any]) -> set[int]:
    """Return the ids of `outputs` and of the leaves of their autograd graph."""
    leaves = [node.variable for node in _list_graph_nodes(outputs) if hasattr(node, "variable")]
    return {*map(id, outputs), *map(id, leaves)}


def _has_custom_backward(outputs: list[Any]) -> bool:
    """Return whether the graph of `outputs` has an autograd function, in Python or in C++.

    Otherwise PyTorch derived a composite's gradient, and left out only what was detached.
    """
    return any(
        isinstance(node, torch.autograd.function.BackwardCFunction) or "CppNode" in node.name()
        for node in _list_graph_nodes(outputs)
        # The registered backward of another operator that the kernel calls does not count.
        if not node.name().startswith("GeneratedBackwardFor_")
    )
