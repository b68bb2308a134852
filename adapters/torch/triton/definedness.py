"""Tracking of unwritten memory, and of the values that derive from it.

Each lane of a kernel's value has an origin: 0 if it is defined, or else the number of the load that
made it undefined. New tensors are filled with a sentinel and have a shadow array of origins. An
element is undefined while it has both, so a write by PyTorch needs no interception.
"""

import ctypes
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch
from numpy.typing import NDArray

from opconform.conformance.ops.contract import KernelError

UNWRITTEN = 255
"""The origin of an element that nothing has written, or in corner mode of any unknown value."""
_MAX_TRACKED_BYTES = 1 << 26
_MAX_RESULT_DEPTH = 5
# One type serves every size, because creating an array type is slow.
_UnboundedBytes = ctypes.c_char * (1 << 56)
# The bits of the sentinel without and with poison. One byte is too narrow to hold a sentinel.
_SENTINELS = {
    torch.float16: (0x8003, 0x7EA5),
    torch.bfloat16: (0x0083, 0x7FE5),
    torch.float32: (0x00A5C3E1, 0x7FE5C3E1),
    torch.float64: (0x0015C3E1A5C3E1A5, 0x7FFDC3E1A5C3E1A5),
    torch.int16: (0x5AC3, 0x6BD4),
    torch.int32: (0x5AC3E1A5, 0x6BD4F2B6),
    torch.int64: (0x5AC3E1A55AC3E1A5, 0x6BD4F2B66BD4F2B6),
}

unknown_storages: WeakSet[Any] = WeakSet()
"""The storages that corner mode, which has no shadows, has left without their true contents."""


class Shadow(NamedTuple):
    origins: NDArray[np.uint8]
    bits: NDArray[Any]
    """The storage, as unsigned integers of the size of an element."""
    sentinel: int

    def read_origins(self, indices: NDArray[Any]) -> NDArray[np.uint8] | None:
        """Return the origins of the elements at `indices`, or None if all are defined."""
        origins = self.origins[indices]
        if not np.count_nonzero(origins):
            return None
        origins[self.bits[indices] != self.sentinel] = 0
        return origins if np.count_nonzero(origins) else None


def map_bytes(address: int, byte_count: int) -> NDArray[np.uint8]:
    """Return an array over the memory at `address`, which the caller keeps allocated."""
    if byte_count == 0:
        return np.empty(0, np.uint8)
    memory = memoryview(_UnboundedBytes.from_address(address))
    return np.frombuffer(memory, np.uint8, byte_count)


def select_elements(array: NDArray[Any], tensor: torch.Tensor) -> NDArray[Any]:
    """Apply the layout of `tensor` to `array`, which has an item for each element of storage."""
    strides = [stride * array.strides[0] for stride in tensor.stride()]
    return np.lib.stride_tricks.as_strided(array[tensor.storage_offset() :], tensor.shape, strides)


def has_host_memory(tensor: torch.Tensor) -> bool:
    """Return whether `tensor` is a strided CPU tensor with data, unlike a fake or traced one."""
    return (
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and not torch._is_functional_tensor(tensor)
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


class DefinednessTracker:
    def __init__(self, poison: int, runs_corner_programs: bool) -> None:
        self._is_poisoned = poison != 0
        self._runs_corner_programs = runs_corner_programs
        self._errors: list[KernelError] = []
        self.has_stored_undefined = False
        self.has_skipped_code = False

    # Most calls launch no kernel, and need neither container.
    @cached_property
    def _shadows(self) -> WeakKeyDictionary[Any, Shadow]:
        return WeakKeyDictionary()

    @cached_property
    def _input_storages(self) -> WeakSet[Any]:
        return WeakSet()

    def register_allocation(self, tensor: torch.Tensor) -> None:
        """Mark the elements of the new `tensor` as unwritten."""
        if not has_host_memory(tensor) or tensor.numel() == 0:
            return
        storage = tensor.untyped_storage()
        if self._runs_corner_programs:
            unknown_storages.add(storage)
        elif tensor.dtype in _SENTINELS and storage.nbytes() <= _MAX_TRACKED_BYTES:
            itemsize = tensor.element_size()
            byte_count = storage.nbytes() // itemsize * itemsize
            bits = map_bytes(storage.data_ptr(), byte_count).view(f"u{itemsize}")
            sentinel = _SENTINELS[tensor.dtype][self._is_poisoned]
            if tensor.numel() == bits.size:
                bits.fill(sentinel)
            else:
                select_elements(bits, tensor)[...] = sentinel
            origins = np.full(bits.size, UNWRITTEN, np.uint8)
            self._shadows[storage] = Shadow(origins, bits, sentinel)

    def get_shadow(self, tensor: torch.Tensor, storage: Any) -> Shadow | None:
        """Return the shadow of `storage`, which `tensor` views, if it is still valid."""
        shadow = self._shadows.get(storage)
        if shadow is None:
            return None
        itemsize = shadow.bits.itemsize
        is_reinterpreted = itemsize != tensor.element_size()
        is_resized = (
            storage.data_ptr() != shadow.bits.ctypes.data
            or storage.nbytes() // itemsize != shadow.bits.size
        )
        # PyTorch can write a 16-bit sentinel by coincidence.
        is_ambiguous = itemsize == 2 and (tensor.is_inference() or tensor._version > 0)
        if is_reinterpreted or is_resized or is_ambiguous:
            self.discard_shadow(storage)
            return None
        return shadow

    def discard_shadow(self, storage: Any) -> None:
        self._shadows.pop(storage, None)

    def register_argument(self, storage: Any) -> None:
        """In corner mode, mark `storage` as unknown if it may derive from skipped programs."""
        if not self.has_skipped_code:
            self._input_storages.add(storage)
        elif storage not in self._input_storages:
            unknown_storages.add(storage)

    def register_origin(self, error: KernelError) -> int:
        """Return the origin of the values whose use is `error`, or 0 if there are too many."""
        for index, known in enumerate(self._errors):
            if (known.kind, known.file, known.line) == (error.kind, error.file, error.line):
                return index + 1
        if len(self._errors) == UNWRITTEN - 1:
            return 0
        self._errors.append(error)
        return len(self._errors)

    def get_origin(self, origin: int) -> KernelError:
        return self._errors[origin - 1]

    def describe_use(self, origin: int, use: str) -> KernelError:
        """Return the error for a value with `origin` that reaches `use`."""
        load = self.get_origin(origin)
        description = f"{load.description}; the value reaches {use}"
        return KernelError(load.kind, load.kernel, load.file, load.line, load.source, description)

    def find_undefined_result(self, results: object, depth: int = 0) -> KernelError | None:
        """Return the error for the first tensor in `results` that holds an undefined value."""
        if isinstance(results, torch.Tensor):
            gradient = results.grad if results.is_leaf else None
            return self._inspect_result(results) or self.find_undefined_result(gradient, depth)
        if isinstance(results, dict):
            results = list(results.values())
        if isinstance(results, list | tuple) and depth < _MAX_RESULT_DEPTH:
            for item in results:
                if error := self.find_undefined_result(item, depth + 1):
                    return error
        return None

    def _inspect_result(self, tensor: torch.Tensor) -> KernelError | None:
        if not has_host_memory(tensor) or tensor.numel() == 0:
            return None
        shadow = self.get_shadow(tensor, tensor.untyped_storage())
        if shadow is None:
            return None
        origins = select_elements(shadow.origins, tensor)
        has_sentinel = select_elements(shadow.bits, tensor) == shadow.sentinel
        origin = int(np.max(origins, where=has_sentinel & (origins != UNWRITTEN), initial=0))
        return self.describe_use(origin, "a result") if origin else None
