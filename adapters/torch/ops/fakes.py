"""Execution of an operator's fake kernel, as a compiler runs it."""

import importlib
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    ShapeEnv,
    is_concrete_int,
)

from opconform.adapters.torch.ops import devices, handles, introspection, tensors
from opconform.conformance.ops.contract import CallInputs, ExecutionResult, GuardedBuffer, Rejection
from opconform.fuzz.operators.calls import Call, OperatorSchema, Slot
from opconform.fuzz.rule import InapplicableError
from opconform.reference_impl.tensor.layout import compute_extent

_CALLS_PER_MODE = 32
_DATA_DEPENDENCE_ERRORS = (
    GuardOnDataDependentSymNode,
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
)


def _create_fake_mode() -> fake_tensor.FakeTensorMode:
    mode = fake_tensor.FakeTensorMode(shape_env=ShapeEnv(), allow_fallback_kernels=False)
    mode.cache_enabled = False
    return mode


def warm_up() -> None:
    """Do the imports of a first fake call, which each worker would otherwise repeat."""
    importlib.import_module("torch._dynamo")  # as the first call of a `custom_op` does
    with _create_fake_mode():
        (torch.empty(2, 2) + 1).sum(0).nonzero()


def require_fake_tensors(device: str) -> None:
    """Raise `InapplicableError` if the module of `device` lacks what a fake tensor needs."""
    if devices.is_private_device(device) and (error := _find_fake_tensor_error(device)):
        raise InapplicableError(f"{device} has no fake tensors: {error}")


@cache
def _find_fake_tensor_error(device: str) -> str:
    try:
        with _create_fake_mode():
            torch.empty(1, device=device)
    except Exception as error:
        return introspection.classify_error(error, has_python_kernel=False).message
    return ""


def describe_error(error: Exception, may_need_data: bool) -> Rejection:
    """Classify an `error` on fake tensors. Reading data is a fault unless `may_need_data`."""
    rejection = introspection.classify_error(error, has_python_kernel=True)
    if not isinstance(error, _DATA_DEPENDENCE_ERRORS):
        return rejection
    if may_need_data:
        raise InapplicableError("its tags say that its results depend on the data") from None
    return Rejection(rejection.message, is_deliberate=False)


class FakeExecutor:
    def __init__(self, device: str) -> None:
        self._device = device
        self._mode = _create_fake_mode()
        self._call_count = 0

    def execute_call(
        self, operator: OperatorSchema, call: Call, buffers: CallInputs, is_symbolic: bool
    ) -> ExecutionResult:
        """Run `call` on fake tensors with the metadata of `buffers`."""
        require_fake_tensors(self._device)
        self._call_count += 1
        if self._call_count % _CALLS_PER_MODE == 0:  # a mode keeps every data-dependent size
            self._mode = _create_fake_mode()
        mode = _create_fake_mode() if is_symbolic else self._mode
        inputs = self._make_fake_inputs(mode, buffers, is_symbolic)
        symbolic_sizes = {
            (slot, dim): size
            for slot, tensor in inputs.items()
            for dim, size in enumerate(tensor.shape)
            if not is_concrete_int(size)
        }
        convert = tensors.make_converter(inputs, self._device)
        args, kwargs = tensors.build_arguments(operator, call, convert)
        try:
            with mode, enable_python_dispatcher() if is_symbolic else nullcontext():
                returned = handles.get_function(operator.name)(*args, **kwargs)
        except Exception as error:
            return ExecutionResult(describe_error(error, operator.has_data_dependent_results))
        results = dict(tensors.flatten_results(operator, returned))
        outputs = tensors.describe_results(results, inputs, tensors.read_metadata)
        if operator.name.startswith("aten::") and devices.is_private_device(self._device):
            # PyTorch's fake kernels give new tensors the strides that its own backends choose.
            for output in outputs:
                if not output.aliased_arguments:
                    output.strides = (None,) * len(output.strides)
        specialized = [key for key, size in symbolic_sizes.items() if is_concrete_int(size)]
        return ExecutionResult(results=outputs, specialized_sizes=specialized)

    def _make_fake_inputs(
        self, mode: fake_tensor.FakeTensorMode, buffers: CallInputs, is_symbolic: bool
    ) -> dict[Slot, Any]:
        if is_symbolic:
            return {
                slot: mode.from_tensor(tensor, static_shapes=False)
                for slot, tensor in tensors.build_input_tensors(buffers, self._device).items()
            }
        meta_tensors: dict[Slot, Any] = {}
        for slot, buffer in buffers.items():
            if buffer.storage_slot is None:
                meta_tensors[slot] = _make_meta_tensor(buffer)
            else:
                meta_tensors[slot] = tensors.make_alias(meta_tensors[buffer.storage_slot], buffer)
        device = torch.device(self._device)
        return {
            slot: fake_tensor.FakeTensor(mode, tensor, device)
            for slot, tensor in meta_tensors.items()
        }


def _make_meta_tensor(buffer: GuardedBuffer) -> torch.Tensor:
    dtype = getattr(torch, buffer.dtype)
    if not buffer.offset:
        return torch.empty_strided(buffer.sizes, buffer.strides, dtype=dtype, device="meta")
    element_count = buffer.offset + compute_extent(buffer.sizes, buffer.strides)
    flat = torch.empty(element_count, dtype=dtype, device="meta")
    return tensors.make_alias(flat, buffer)
