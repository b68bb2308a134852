"""The storages and tensors that a launch can access."""

from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import NDArray

from opconform.adapters.torch.triton.definedness import Shadow, map_bytes
from opconform.reports.marks import MarkedTensor, Marks, StrayAccess

exposed_storages: WeakSet[Any] = WeakSet()
"""The storages whose addresses user code has taken, and may pass to a kernel as integers."""


class Buffer:
    """A storage, during one launch."""

    def __init__(self, storage: Any, itemsize: int, is_empty: bool = False) -> None:
        self.storage = storage
        self.address: int = 0 if is_empty else storage.data_ptr()
        self.byte_count: int = 0 if is_empty else storage.nbytes()
        self.itemsize = itemsize
        """The unit of the arrays that have an item for each element, or 0 if accesses differ."""
        self.regions: list[Region] = []
        self.shadow: Shadow | None = None
        self.accessed_bytes: NDArray[np.bool_] | None = None
        self._arrays: dict[np.dtype[Any], NDArray[Any]] = {}

    def get_array(self, dtype: np.dtype[Any]) -> NDArray[Any]:
        """Return the memory of the storage as an array of `dtype`."""
        array = self._arrays.get(dtype)
        if array is None:
            byte_count = self.byte_count - self.byte_count % dtype.itemsize
            array = self._arrays[dtype] = map_bytes(self.address, byte_count).view(dtype)
        return array


class Region:
    """A tensor that a launch receives. Each pointer records the region that it derives from."""

    def __init__(self, name: str, tensor: torch.Tensor, buffer: Buffer) -> None:
        self.name, self.tensor, self.buffer = name, tensor, buffer
        self.itemsize: int = tensor.element_size()
        element_count = tensor.numel()
        # Pairs of stride and size, by decreasing stride. Empty if every byte of the span is viewed.
        self._dimensions: list[tuple[int, int]] = []
        span = element_count
        if element_count and not tensor.is_contiguous():
            span = self._measure_span()
        self.start: int = tensor.storage_offset() * self.itemsize if element_count else 0
        self.end: int = self.start + span * self.itemsize
        """`start` and `end` are the byte offsets in the storage that enclose the elements."""
        self.fills_buffer = self.end - self.start == buffer.byte_count and not self._dimensions
        buffer.regions.append(self)

    def _measure_span(self) -> int:
        pairs = zip(self.tensor.stride(), self.tensor.shape, strict=True)
        dimensions = sorted((stride, size) for stride, size in pairs if stride and size > 1)
        span, has_gaps, is_interleaved = 1, False, False
        for stride, size in dimensions:
            has_gaps |= stride > span
            is_interleaved |= stride < span
            span += stride * (size - 1)
        if has_gaps and not is_interleaved:
            self._dimensions = dimensions[::-1]
        return span

    def contains_offsets(self, offsets: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Return which of the byte `offsets` in the storage belong to elements of the tensor."""
        is_inside = (offsets >= self.start) & (offsets < self.end)
        if self._dimensions:
            remainders = (offsets - self.start) // self.itemsize
            for stride, size in self._dimensions:
                indices, remainders = np.divmod(remainders, stride)
                is_inside &= indices < size
            is_inside &= remainders == 0
        return is_inside

    def is_wrapped_offset(self, offset: int) -> bool:
        """Return whether the byte `offset` is a multiple of 2**32 elements before an element."""
        index, span = (offset - self.start) // self.itemsize, self.end - self.start
        return index < 0 and index % 2**32 * self.itemsize < span

    def describe_offset(self, offset: int) -> str:
        """Describe the byte `offset`, such as `4 elements past the end of x (float32[3, 5])`."""
        if offset < self.start:
            count, relation = -((offset - self.start) // self.itemsize), "before the start of"
        elif offset + 1 >= self.end:
            count, relation = max(offset - self.end, 0) // self.itemsize + 1, "past the end of"
        else:
            index = (offset - self.start) // self.itemsize
            return f"at offset {index:,}, between the elements of {self.describe_tensor()}"
        unit = "element" if count == 1 else "elements"
        return f"{count:,} {unit} {relation} {self.describe_tensor()}"

    def describe_element(self, index: int) -> str:
        """Describe the element at `index` of the storage."""
        return f"offset {index - self.start // self.itemsize:,} of {self.describe_tensor()}"

    def mark_access(self, stray: StrayAccess) -> Marks:
        layout = tuple(self.tensor.shape), self.tensor.stride(), self.start // self.itemsize
        return (MarkedTensor(self.name, self._dtype_name, *layout, stray=stray),)

    @property
    def _dtype_name(self) -> str:
        return str(self.tensor.dtype).removeprefix("torch.")

    def describe_tensor(self) -> str:
        strides = "" if self.tensor.is_contiguous() else f", strides {list(self.tensor.stride())}"
        return f"{self.name} ({self._dtype_name}{list(self.tensor.shape)}{strides})"
