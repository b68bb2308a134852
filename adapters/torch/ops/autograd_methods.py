"""The methods of the PyTorch backend that run a backward pass."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

from opconform.adapters.torch.ops import backward_inspection, gradients
from opconform.adapters.torch.triton.monitor import LaunchMonitor
from opconform.conformance.ops.contract import (
    BackwardConfig,
    BackwardResult,
    CallInputs,
    Differentiation,
    Gradients,
    GuardedBuffer,
    KernelError,
)
from opconform.fuzz.operators.calls import Call, OperatorSchema, Slot


class AutogradMethods(ABC):
    _device: str
    _kernel_error: KernelError | None = None
    """The first memory error of an interpreted kernel, in the last block of `_use_device`."""

    @abstractmethod
    def _use_device(
        self, call: Call, monitor: LaunchMonitor | None = None
    ) -> AbstractContextManager[OperatorSchema]:
        """Return the context in which the kernels of `call` may run."""

    def inspect_autograd(
        self, call: Call, inputs: CallInputs, slots: Sequence[Slot]
    ) -> Differentiation:
        with self._use_device(call) as operator:
            return gradients.inspect_autograd(operator, call, inputs, slots, self._device)

    def differentiate(
        self,
        call: Call,
        inputs: CallInputs,
        slots: Sequence[Slot],
        weights: Mapping[int, GuardedBuffer],
    ) -> Gradients:
        with self._use_device(call) as operator:
            return gradients.differentiate(operator, call, inputs, slots, weights, self._device)

    def inspect_backward(
        self,
        call: Call,
        inputs: CallInputs,
        slots: Sequence[Slot],
        weights: Mapping[int, GuardedBuffer],
        config: BackwardConfig,
    ) -> BackwardResult:
        with self._use_device(call, LaunchMonitor(poison=config.allocation_poison)) as operator:
            result = backward_inspection.inspect_backward(
                operator, call, inputs, slots, weights, config, self._device
            )
        result.kernel_error = self._kernel_error
        return result
