"""The structures of dlpack.h and CPython's capsule functions, through the standard library.

Reproducers copy these definitions.
"""

import ctypes
import math
import struct
import sys
from typing import Any

from .layout import compute_dense_strides

CPU_DEVICE = (1, 0)
READ_ONLY = 1
IS_COPIED = 2

# data, device_type, device_id, ndim, code, bits, lanes, shape, strides, byte_offset
DL_TENSOR = struct.Struct("PiiiBBHPPQ")
# What precedes the DLTensor in DLManagedTensorVersioned: major, minor, manager_ctx, deleter, flags
VERSIONED_HEADER = struct.Struct("IIPPQ")
# What follows the DLTensor in DLManagedTensor: manager_ctx, deleter
LEGACY_TRAILER = struct.Struct("PP")
Deleter = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

# A capsule does not copy its name, so these must stay alive.
LEGACY_NAME = b"dltensor"
VERSIONED_NAME = b"dltensor_versioned"
USED_NAMES = {LEGACY_NAME: b"used_dltensor", VERSIONED_NAME: b"used_dltensor_versioned"}


def bind_capsule_function(name: str, *signature: Any) -> Any:
    return ctypes.PYFUNCTYPE(*signature)((f"PyCapsule_{name}", ctypes.pythonapi))


create_capsule = bind_capsule_function(
    "New", ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)
get_capsule_name = bind_capsule_function("GetName", ctypes.c_char_p, ctypes.py_object)
set_capsule_name = bind_capsule_function("SetName", ctypes.c_int, ctypes.py_object, ctypes.c_char_p)
get_capsule_destructor = bind_capsule_function("GetDestructor", ctypes.c_void_p, ctypes.py_object)
get_capsule_pointer = bind_capsule_function(
    "GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p
)
# The address space as a buffer, whose offsets are addresses.
MEMORY = memoryview((ctypes.c_char * sys.maxsize).from_address(0))


def pack_managed_tensor(
    tensor: Any, version: tuple[int, int] | None, flags: int, deleter: int
) -> Any:
    """Return a buffer with the managed tensor for `tensor`, followed by its shape and strides.

    It is a DLManagedTensor if `version` is None. The shape of a 0-dim tensor is NULL.
    """
    rank, has_strides = len(tensor.sizes), tensor.strides is not None
    buffer = (ctypes.c_int64 * (10 + 2 * rank))()
    struct.pack_into(
        f"{rank * (1 + has_strides)}q", buffer, 80, *tensor.sizes, *tensor.strides or ()
    )
    shape = ctypes.addressof(buffer) + 80 if rank else 0
    strides = shape + 8 * rank if has_strides else 0
    fields = (tensor.data, *tensor.device, rank, *tensor.dtype, shape, strides, tensor.byte_offset)
    if version:
        VERSIONED_HEADER.pack_into(buffer, 0, *version, 0, deleter, flags)
        DL_TENSOR.pack_into(buffer, VERSIONED_HEADER.size, *fields)
    else:
        DL_TENSOR.pack_into(buffer, 0, *fields)
        LEGACY_TRAILER.pack_into(buffer, DL_TENSOR.size, 0, deleter)
    return buffer


class ManagedTensor:
    """The fields of the managed tensor in an unconsumed capsule."""

    def __init__(self, capsule: Any, name: bytes) -> None:
        self.capsule, self.name = capsule, name
        self.address = address = get_capsule_pointer(capsule, name)
        self.version: tuple[int, int] | None = None
        self.flags = 0
        if name == VERSIONED_NAME:
            major, minor, _, self.deleter, self.flags = VERSIONED_HEADER.unpack_from(
                MEMORY, address
            )
            self.version = (major, minor)
            address += VERSIONED_HEADER.size
        else:
            _, self.deleter = LEGACY_TRAILER.unpack_from(MEMORY, address + DL_TENSOR.size)
        fields = DL_TENSOR.unpack_from(MEMORY, address)
        self.data, self.device, self.dtype = fields[0], fields[1:3], fields[4:7]
        shape, strides, self.byte_offset = fields[7:]
        array_format = f"{fields[3]}q"
        self.sizes = struct.unpack_from(array_format, MEMORY, shape)
        self.strides = struct.unpack_from(array_format, MEMORY, strides) if strides else None

    def consume_capsule(self) -> None:
        """Take ownership, after which the capsule's destructor must not call the deleter."""
        set_capsule_name(self.capsule, USED_NAMES[self.name])
        self.capsule = None

    def call_deleter(self) -> None:
        if self.deleter:
            Deleter(self.deleter)(self.address)


def get_itemsize(dtype: tuple[int, ...]) -> int:
    _, bits, lanes = dtype
    return (bits * lanes + 7) // 8


def list_element_addresses(tensor: Any) -> list[int]:
    """Return the address of each element of `tensor`, in row-major order."""
    if 0 in tensor.sizes:
        return []
    addresses, itemsize = [tensor.data + tensor.byte_offset], get_itemsize(tensor.dtype)
    strides = tensor.strides or compute_dense_strides(tensor.sizes, range(len(tensor.sizes)))
    for size, stride in zip(tensor.sizes, strides, strict=True):
        step = stride * itemsize
        addresses = [address + index * step for address in addresses for index in range(size)]
    return addresses


def read_elements(tensor: Any) -> bytes:
    """Return the elements of `tensor` in row-major order."""
    itemsize, sizes = get_itemsize(tensor.dtype), tensor.sizes
    if tensor.strides in (None, compute_dense_strides(sizes, range(len(sizes)))):
        return ctypes.string_at(tensor.data + tensor.byte_offset, math.prod(sizes) * itemsize)
    addresses = list_element_addresses(tensor)
    return b"".join([ctypes.string_at(address, itemsize) for address in addresses])
