"""Block pointers and tensor descriptors, whose accesses become masked loads and stores."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl

from opconform.adapters.torch.triton.memory import (
    load_elements,
    store_elements,
    update_atomically,
)
from opconform.adapters.torch.triton.values import INT32, INT64, Value, convert_value, to_value

_DESCRIPTOR_ALIGNMENT = 16


class MisalignedDescriptorError(ValueError):
    """The base or a stride of a tensor descriptor violates its documented alignment."""


@dataclasses.dataclass(frozen=True, eq=False)
class _Tiling:
    """A strided tensor at `base`, which is accessed in blocks of `block_shape`."""

    base: Value
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    block_shape: tuple[int, ...]

    def compute_addresses(self, indices: list[Value], checked_axes: Any) -> tuple[Value, Any]:
        """Return the pointers and the mask of the block that has `indices` along each axis."""
        pointer: Any = self.base
        mask = None
        for axis, axis_indices in enumerate(indices):
            selector = tuple(slice(None) if item == axis else None for item in range(len(indices)))
            index: Any = convert_value(axis_indices, INT64)[selector]
            pointer = pointer + index * self.strides[axis]
            if axis in checked_axes:
                is_inside = (index >= 0) & (index < self.shape[axis])
                mask = is_inside if mask is None else mask & is_inside
        return pointer, mask

    def list_indices(self, offsets: Any) -> list[Value]:
        return [
            to_value(offset) + Value(np.arange(size), INT64)  # type: ignore[operator]
            for offset, size in zip(offsets, self.block_shape, strict=True)
        ]


def _to_tuple(items: Any) -> tuple[Any, ...]:
    return items if isinstance(items, tuple) else (items,)


def _check_offsets(offsets: Any) -> tuple[Any, ...]:
    if any(to_value(offset).element_type is INT64 for offset in _to_tuple(offsets)):
        raise ValueError("the offsets of a block must have 32 bits")
    return _to_tuple(offsets)


@dataclasses.dataclass(frozen=True, eq=False)
class BlockPointer(_Tiling):
    offsets: tuple[Any, ...]

    @property
    def dtype(self) -> Any:
        return self.base.dtype

    @property
    def type(self) -> Any:
        return tl.pointer_type(tl.block_type(self.dtype.element_ty, list(self.block_shape)))

    def advance(self, offsets: Any) -> "BlockPointer":
        pairs = zip(self.offsets, _check_offsets(offsets), strict=True)
        advanced = tuple(convert_value(to_value(start), INT32) + step for start, step in pairs)
        return dataclasses.replace(self, offsets=advanced)

    def load(self, boundary_check: Any = (), padding_option: str = "") -> Value:
        indices = self.list_indices(self.offsets)
        pointer, mask = self.compute_addresses(indices, _to_tuple(boundary_check))
        is_nan = padding_option == "nan" and mask is not None
        return load_elements(pointer, mask, float("nan") if is_nan else None)

    def store(self, value: Any, boundary_check: Any = ()) -> None:
        indices = self.list_indices(self.offsets)
        pointer, mask = self.compute_addresses(indices, _to_tuple(boundary_check))
        store_elements(pointer, value, mask)


def make_block_pointer(
    base: Value, shape: Any, strides: Any, offsets: Any, block_shape: Any, order: Any
) -> BlockPointer:
    block_shape = _to_tuple(block_shape)
    tl.core.validate_block_shape(list(block_shape))
    return BlockPointer(
        base, _to_tuple(shape), _to_tuple(strides), block_shape, _check_offsets(offsets)
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Descriptor(_Tiling):
    padding_option: str

    @property
    def dtype(self) -> Any:
        return self.base.dtype.element_ty

    @property
    def block_type(self) -> Any:
        return tl.block_type(self.dtype, list(self.block_shape))

    def _locate_block(self, offsets: Any) -> tuple[Value, Any]:
        indices = self.list_indices(_check_offsets(offsets))
        return self.compute_addresses(indices, range(len(indices)))

    def _locate_rows(self, rows: Value, column: Any) -> tuple[Value, Any]:
        return self.compute_addresses([rows, self.list_indices((0, column))[1]], range(2))

    def _load_padded(self, pointer: Value, mask: Any) -> Value:
        return load_elements(pointer, mask, float("nan") if self.padding_option == "nan" else None)

    def load(self, offsets: Any) -> Value:
        return self._load_padded(*self._locate_block(offsets))

    def gather(self, rows: Value, column: Any) -> Value:
        return self._load_padded(*self._locate_rows(rows, column))

    def store(self, offsets: Any, value: Value) -> None:
        pointer, mask = self._locate_block(offsets)
        store_elements(pointer, value, mask)

    def scatter(self, value: Value, rows: Value, column: Any) -> None:
        pointer, mask = self._locate_rows(rows, column)
        store_elements(pointer, value, mask)

    def _reduce(self, combine: Callable[..., Any], offsets: Any, value: Value) -> None:
        pointer, mask = self._locate_block(offsets)
        update_atomically(pointer, (value,), mask, combine)

    atomic_add = functools.partialmethod(_reduce, np.add)
    atomic_min = functools.partialmethod(_reduce, np.minimum)
    atomic_max = functools.partialmethod(_reduce, np.maximum)
    atomic_and = functools.partialmethod(_reduce, np.bitwise_and)
    atomic_or = functools.partialmethod(_reduce, np.bitwise_or)
    atomic_xor = functools.partialmethod(_reduce, np.bitwise_xor)


def make_descriptor(
    base: Value, shape: Any, strides: Any, block_shape: Any, padding_option: str = "zero"
) -> Descriptor:
    """Create a descriptor. A device gives no defined result for one that is not aligned."""
    tl.core.validate_block_shape(list(block_shape))
    itemsize = base.dtype.element_ty.primitive_bitwidth // 8
    *outer_strides, last_stride = (to_value(stride).data.item() for stride in strides)
    if last_stride != 1:
        raise ValueError(f"the last stride of a descriptor must be 1, and is {last_stride}")
    if block_shape[-1] * itemsize < _DESCRIPTOR_ALIGNMENT:
        raise ValueError(f"the rows of the block shape {block_shape} have fewer than 16 bytes")
    byte_offsets = (base.data.item(), *(stride * itemsize for stride in outer_strides))
    if base.origins is None and any(offset % _DESCRIPTOR_ALIGNMENT for offset in byte_offsets):
        raise MisalignedDescriptorError(
            "the base and strides of a descriptor must be multiples of 16 bytes"
        )
    return Descriptor(base, tuple(shape), tuple(strides), tuple(block_shape), padding_option)
