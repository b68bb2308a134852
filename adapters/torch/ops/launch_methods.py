"""The methods of the PyTorch backend that run a call at large sizes, or with other configs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from opconform.adapters.torch.ops import gradients, handles, runtime_api, tensors, tracing
from opconform.adapters.torch.ops.lazy_tensors import (
    MAX_COMPUTED_ELEMENTS,
    LazyTensorMode,
    TooLargeError,
    make_lazy_tensor,
    spread_rows,
)
from opconform.adapters.torch.triton.session import LaunchMonitor
from opconform.conformance.ops.buffers import get_buffer
from opconform.conformance.ops.contract import CallInputs, ExecutionResult
from opconform.conformance.ops.launches import LaunchReport
from opconform.fuzz.operators.calls import Call, OperatorSchema, Slot
from opconform.fuzz.rule import InapplicableError


class LaunchMethods(ABC):
    _device: str

    @abstractmethod
    def _use_device(
        self, call: Call, monitor: LaunchMonitor | None = None
    ) -> AbstractContextManager[OperatorSchema]:
        """Return the context in which the kernels of `call` may run, under `monitor`."""

    def execute_variant(
        self,
        call: Call,
        inputs: CallInputs,
        slots: Sequence[Slot],
        config_index: int = 0,
        row_stride: tuple[Slot, int] | None = None,
    ) -> tuple[ExecutionResult, LaunchReport]:
        if row_stride and self._device != "cpu":
            raise InapplicableError("only the CPU maps memory without committing it")
        monitor = LaunchMonitor(config_index)
        leaves = tensors.build_input_tensors(inputs, self._device)
        try:
            with self._use_device(call, monitor) as operator, runtime_api.keep_pages_untouched():
                if row_stride:
                    slot, stride = row_stride
                    leaves[slot] = spread_rows(leaves[slot], stride)
                result = tracing.run_on_tensors(
                    operator, call, leaves, slots, False, self._device, copies_written=False
                )
        except TooLargeError as error:
            raise InapplicableError(str(error)) from None
        return result, LaunchReport(monitor.error, monitor.launch_count, monitor.config_count)

    def execute_corners(self, call: Call, slots: Sequence[Slot], is_backward: bool) -> LaunchReport:
        forward, backward = (LaunchMonitor(runs_corner_programs=True) for _ in range(2))
        try:
            with (
                gradients.enable_gradients(),
                runtime_api.keep_pages_untouched(),
                LazyTensorMode(),
            ):
                with self._use_device(call, forward) as operator:
                    outputs = self._run_lazily(operator, call, slots)
                if is_backward and outputs:
                    with self._use_device(call, backward):
                        upstream = [make_lazy_tensor(item.shape, item.dtype) for item in outputs]
                        torch.autograd.backward(outputs, upstream)
        except TooLargeError as error:
            if not (backward if is_backward else forward).error:
                raise InapplicableError(str(error)) from None
        except InapplicableError:
            raise
        except Exception:
            if not (backward if is_backward else forward).error:
                raise InapplicableError("it rejects the large call") from None
        monitor = backward if is_backward else forward
        return LaunchReport(monitor.error, monitor.launch_count)

    def _run_lazily(self, operator: OperatorSchema, call: Call, slots: Sequence[Slot]) -> list[Any]:
        """Run `call`, whose large tensors hold zeros. Return its differentiable results."""
        inputs = {}
        for slot, operand in call.operands.items():
            if operand.numel > MAX_COMPUTED_ELEMENTS:
                inputs[slot] = make_lazy_tensor(operand.sizes, getattr(torch, operand.dtype))
            else:
                inputs[slot] = tensors.build_tensor(get_buffer(operand), "cpu")[0]
            if slot in slots:
                inputs[slot].requires_grad_()
                if operator.may_write(slot[0]):  # autograd forbids mutating a leaf
                    inputs[slot] = inputs[slot].clone()
        convert = tensors.make_converter(inputs, "cpu")
        args, kwargs = tensors.build_arguments(operator, call, convert)
        returned = handles.get_function(operator.name)(*args, **kwargs)
        results = torch.utils._pytree.tree_leaves(returned)
        return [result for result in results if getattr(result, "requires_grad", False)]
