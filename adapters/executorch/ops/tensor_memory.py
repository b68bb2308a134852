"""The memory of a kernel's tensors: one region for each, between inaccessible pages."""

import ctypes
import mmap

from opconform.adapters.executorch.ops.stack import UnrepresentableError

MAX_TENSOR_COUNT = 96
MAX_TENSOR_BYTES = 2**26
_GUARD_BYTES = 2**26
_STRIDE_BYTES = MAX_TENSOR_BYTES + _GUARD_BYTES
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_PROT_NONE = 0


class TensorMemory:
    """Address space alone, until a region is first used."""

    def __init__(self) -> None:
        size = _GUARD_BYTES + MAX_TENSOR_COUNT * _STRIDE_BYTES
        self.mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
        if hasattr(mmap, "MADV_NOHUGEPAGE"):  # each worker would clear 2 MB for each tensor
            self.mapping.madvise(mmap.MADV_NOHUGEPAGE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.mapping))
        self._region_count = 0
        self._set_protection(0, size, _PROT_NONE)

    def store_bytes(self, index: int, content: bytes, is_at_start: bool, alignment: int) -> int:
        """Copy `content` to the start or the end of region `index`, and return its offset."""
        if index >= MAX_TENSOR_COUNT:
            raise UnrepresentableError(f"the call has over {MAX_TENSOR_COUNT} tensors")
        require_storable(len(content))
        while self._region_count <= index:
            start = _GUARD_BYTES + self._region_count * _STRIDE_BYTES
            self._set_protection(start, MAX_TENSOR_BYTES, _READ_WRITE)
            self._region_count += 1
        offset = _GUARD_BYTES + index * _STRIDE_BYTES
        if not is_at_start:
            offset += (MAX_TENSOR_BYTES - len(content)) // alignment * alignment
        self.mapping[offset : offset + len(content)] = content
        return offset

    def locate_fault(self, address: int) -> tuple[int, bool]:
        """Return the index of the region nearest to `address`, and whether it is past its end."""
        index, offset = divmod(address - self.address - _GUARD_BYTES // 2, _STRIDE_BYTES)
        return index, offset > _STRIDE_BYTES // 2

    def _set_protection(self, offset: int, size: int, protection: int) -> None:
        address = ctypes.c_void_p(self.address + offset)
        if ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(size), protection):
            raise OSError(f"mprotect failed for {size} bytes")


def require_storable(byte_count: int) -> None:
    if byte_count > MAX_TENSOR_BYTES:
        raise UnrepresentableError(f"a tensor has over {MAX_TENSOR_BYTES >> 20} MB")
