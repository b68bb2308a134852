"""A DLPack consumer and producer for CPU memory."""

import ctypes
from typing import Any

from ..errors import TensorError
from . import dlpack_abi as abi
from .layout import Ints, compute_dense_strides, get_default_order

VERSION = (1, 2)
DTYPE_CODES: dict[str, tuple[int, int, int]] = {
    **{f"int{bits}": (0, bits, 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits, 1) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits, 1) for bits in (16, 32, 64)},
    "bfloat16": (4, 16, 1),
    **{f"complex{bits}": (5, bits, 1) for bits in (32, 64, 128)},
    "bool": (6, 8, 1),
    "float8_e4m3fn": (10, 8, 1),
    "float8_e4m3fnuz": (11, 8, 1),
    "float8_e5m2": (12, 8, 1),
    "float8_e5m2fnuz": (13, 8, 1),
}
"""The DLDataType (code, bits, lanes) of each dtype that the reference imports."""
_SUPPORTED_DTYPES = frozenset(DTYPE_CODES.values())
_live_exports: dict[int, tuple[Any, "DLPackTensor"]] = {}
"""The buffer and the tensor of each exported managed tensor, by address, until it is deleted."""
_is_valid_capsule = abi.bind_capsule_function(
    "IsValid", ctypes.c_int, ctypes.c_void_p, ctypes.c_char_p
)
_get_pointer = abi.bind_capsule_function(
    "GetPointer", ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p
)


def _delete_export(address: int) -> None:
    del _live_exports[address]


def _destroy_capsule(capsule: int) -> None:
    for name in (abi.VERSIONED_NAME, abi.LEGACY_NAME):
        if _is_valid_capsule(capsule, name):
            del _live_exports[_get_pointer(capsule, name)]
            return


_DELETER = abi.Deleter(_delete_export)
_DESTRUCTOR = abi.Deleter(_destroy_capsule)
_DELETER_ADDRESS = ctypes.cast(_DELETER, ctypes.c_void_p).value or 0


class _ImportedMemory:
    """Owns a consumed managed tensor, and calls its deleter when it is no longer referenced."""

    def __init__(self, managed: abi.ManagedTensor) -> None:
        self._managed = managed
        managed.consume_capsule()

    def __del__(self) -> None:
        self._managed.call_deleter()


class DLPackTensor:
    """A strided view of memory that `owner` keeps alive. `data` is its first element's address."""

    device = abi.CPU_DEVICE
    byte_offset = 0

    def __init__(
        self, owner: object, data: int, dtype: Ints, sizes: Ints, strides: Ints | None
    ) -> None:
        self.owner, self.data, self.dtype, self.sizes = owner, data, dtype, sizes
        self.strides = strides or compute_dense_strides(sizes, get_default_order(len(sizes)))
        self.is_read_only = False

    def copy(self) -> "DLPackTensor":
        buffer = ctypes.create_string_buffer(abi.read_elements(self))
        return DLPackTensor(buffer, ctypes.addressof(buffer), self.dtype, self.sizes, None)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device

    def __dlpack__(
        self,
        *,
        stream: None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if stream is not None or dl_device not in (None, self.device):
            raise BufferError(f"cannot export to the device {dl_device} with the stream {stream}")
        tensor = self.copy() if copy else self
        version = VERSION if max_version and max_version[0] >= 1 else None
        if tensor.is_read_only and not version:
            raise BufferError("a legacy capsule cannot mark a tensor as read-only")
        flags = (abi.READ_ONLY if tensor.is_read_only else 0) | (abi.IS_COPIED if copy else 0)
        buffer = abi.pack_managed_tensor(tensor, version, flags, _DELETER_ADDRESS)
        address = ctypes.addressof(buffer)
        _live_exports[address] = (buffer, tensor)
        name = abi.VERSIONED_NAME if version else abi.LEGACY_NAME
        return abi.create_capsule(address, name, _DESTRUCTOR)


def import_dlpack(producer: Any) -> DLPackTensor:
    """Return a view of the memory of `producer`, or raise `TensorError`.

    A rejected capsule is not consumed, so its own destructor calls the deleter.
    """
    try:
        capsule = producer.__dlpack__(max_version=VERSION)
    except TypeError:
        capsule = producer.__dlpack__()
    name = abi.get_capsule_name(capsule)
    if name not in abi.USED_NAMES:
        raise TensorError(f"a capsule named {name!r} cannot be consumed")
    if name == abi.VERSIONED_NAME:
        major = ctypes.c_uint32.from_address(abi.get_capsule_pointer(capsule, name)).value
        if major != VERSION[0]:
            raise TensorError(f"the DLPack major version {major} is not supported")
    managed = abi.ManagedTensor(capsule, name)
    if managed.device != abi.CPU_DEVICE:
        raise TensorError(f"the device {managed.device} is not supported")
    if managed.dtype not in _SUPPORTED_DTYPES:
        raise TensorError(f"the dtype (code, bits, lanes) = {managed.dtype} is not supported")
    data = managed.data + managed.byte_offset
    owner = _ImportedMemory(managed)
    tensor = DLPackTensor(owner, data, managed.dtype, managed.sizes, managed.strides)
    tensor.is_read_only = bool(managed.flags & abi.READ_ONLY)
    return tensor
