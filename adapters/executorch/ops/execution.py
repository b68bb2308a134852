"""One execution of a kernel: its tensors go into guarded memory, and come back as results."""

from collections.abc import Sequence
from math import prod

import numpy as np

from opconform.adapters.executorch.ops.kernel_calls import KernelRunner, SignalCrashError
from opconform.adapters.executorch.ops.signatures import KernelSignature
from opconform.adapters.executorch.ops.stack import StackTensor, StackValue, list_tensors
from opconform.adapters.executorch.ops.tensor_memory import TensorMemory, require_storable
from opconform.conformance.ops.contract import (
    REDZONE_BYTES,
    CallInputs,
    ExecutionConfig,
    ExecutionResult,
    OutputValue,
    PageAccess,
    Rejection,
)
from opconform.fuzz.operators.calls import Slot
from opconform.reference_impl.tensor.dtypes import DTYPES
from opconform.reference_impl.tensor.layout import Ints

_ALIGNMENT = 64


class KernelExecutor:
    def __init__(self, runner: KernelRunner) -> None:
        self._runner = runner
        self._memory = TensorMemory()

    def execute_kernel(
        self,
        signature: KernelSignature,
        stack: Sequence[StackValue],
        inputs: CallInputs,
        config: ExecutionConfig,
    ) -> ExecutionResult:
        tensors = list_tensors(stack)
        offsets = self._store_tensors(tensors, inputs, config)
        addresses = (self._memory.address + offset for offset in offsets)
        is_adjacent = config.guard_pages in ("before", "after")
        try:
            reply = self._runner.run_kernel(
                signature.name, stack, addresses, config.allocation_poison
            )
        except SignalCrashError as error:
            index, is_after = self._memory.locate_fault(error.fault_address)
            if not (is_adjacent and 0 <= index < len(tensors)):
                raise
            if slot := tensors[index].slot:
                return ExecutionResult(page_access=PageAccess(slot, is_after))
            return ExecutionResult(overflowed_allocation=_describe_out_tensor(tensors[index]))
        result = ExecutionResult(Rejection(reply) if isinstance(reply, str) else None)
        if is_adjacent:
            return result
        if self._runner.has_overflowed_temp_memory:
            result.overflowed_allocation = "block of temporary memory"
        redzone, mapping = bytes([config.allocation_poison]) * REDZONE_BYTES, self._memory.mapping
        for tensor, start in zip(tensors, offsets, strict=True):
            if not tensor.slot:
                end = start + _count_bytes(tensor)
                redzones = mapping[start - REDZONE_BYTES : start], mapping[end : end + len(redzone)]
                if redzones != (redzone, redzone):
                    result.overflowed_allocation = _describe_out_tensor(tensor)
        if not isinstance(reply, str):
            self._read_tensors(signature, tensors, offsets, inputs, reply, result)
        return result

    def _store_tensors(
        self, tensors: Sequence[StackTensor], inputs: CallInputs, config: ExecutionConfig
    ) -> list[int]:
        """Return the offset of the first element of each of `tensors`."""
        is_adjacent = config.guard_pages in ("before", "after")
        redzone_bytes = 0 if is_adjacent else REDZONE_BYTES
        offsets: list[int] = []
        offsets_by_slot: dict[Slot | None, int] = {}
        for index, tensor in enumerate(tensors):
            if not tensor.slot:
                require_storable(byte_count := _count_bytes(tensor))
                content = bytes([config.allocation_poison]) * (byte_count + 2 * redzone_bytes)
            elif (buffer := inputs[tensor.slot]).storage_slot:
                offsets.append(offsets_by_slot[buffer.storage_slot])
                continue
            elif is_adjacent:
                content = buffer.image[REDZONE_BYTES : REDZONE_BYTES + buffer.storage_bytes]
            else:
                content = buffer.image
            offset = self._memory.store_bytes(
                index, content, config.guard_pages == "before", 1 if is_adjacent else _ALIGNMENT
            )
            offsets.append(offset + redzone_bytes)
            offsets_by_slot[tensor.slot] = offsets[-1]
        return offsets

    def _read_tensors(
        self,
        signature: KernelSignature,
        tensors: Sequence[StackTensor],
        offsets: Sequence[int],
        inputs: CallInputs,
        geometries: memoryview,
        result: ExecutionResult,
    ) -> None:
        written = {
            parameter.name: parameter for parameter in signature.stack if parameter.is_written
        }
        position = 0
        for tensor, offset in zip(tensors, offsets, strict=True):
            rank, slot = len(tensor.sizes), tensor.slot
            geometry = tuple(geometries[position : position + 2 * rank])
            sizes, strides = geometry[:rank], geometry[rank:]
            position += 2 * rank
            if not slot:
                result.results.append(self._read_output(tensor, sizes, strides, offset))
                continue
            start = offset - REDZONE_BYTES
            result.images[slot] = self._memory.mapping[start : start + len(inputs[slot].image)]
            if sizes != tensor.sizes:
                result.resized.append(slot)
            if slot[0] in written:
                result.written[slot] = self._read_output(tensor, sizes, strides, offset)

    def _read_output(
        self, tensor: StackTensor, sizes: Ints, strides: Ints, offset: int
    ) -> OutputValue:
        if tensor.is_unused:
            return OutputValue(tensor.result_slot, "None")
        dtype = np.dtype(tensor.dtype)
        byte_strides = [stride * dtype.itemsize for stride in strides]
        view = np.ndarray(sizes, dtype, self._memory.mapping, offset, byte_strides)
        return OutputValue(
            tensor.result_slot, "Tensor", tensor.dtype, sizes, strides, "cpu", view.copy()
        )


def _count_bytes(tensor: StackTensor) -> int:
    return prod(tensor.sizes) * DTYPES[tensor.dtype].itemsize


def _describe_out_tensor(tensor: StackTensor) -> str:
    return f"out tensor ({tensor.dtype}{list(tensor.sizes)})"
