"""A DLPack producer that controls every field, and counts the calls of its deleter.

Reproducers copy these definitions.
"""

import ctypes
import sys
from collections import deque
from typing import Any

from opconform.reference_impl.tensor.dlpack_abi import (
    CPU_DEVICE,
    LEGACY_NAME,
    READ_ONLY,
    VERSIONED_NAME,
    create_capsule,
    get_capsule_destructor,
    get_capsule_name,
    get_itemsize,
    pack_managed_tensor,
)
from opconform.reference_impl.tensor.layout import Ints, compute_dense_strides

# A consumer may call a deleter while an exception is set, which a ctypes callback does not
# survive. So the deleter is libc's rand_r: each call advances the structure's first 4 bytes.
advance_state = ctypes.CDLL(None).rand_r
DELETER_ADDRESS = ctypes.cast(advance_state, ctypes.c_void_p).value or 0
# For the same reason the capsule's destructor does nothing, and `count_deletions` stands in for it.
DESTRUCTOR_ADDRESS = ctypes.cast(ctypes.CDLL(None).getpid, ctypes.c_void_p).value
MAX_DELETER_CALLS = 9
# Bytes below 64 form a finite number in every floating-point type.
PATTERN = bytes([(index**3 // 7 + index) % 61 + 1 for index in range(1021)])
BOOL_CODE = 6
# A runtime may read a tensor, or call its deleter, after the case has ended.
RECENT_ALLOCATIONS: deque["Allocation"] = deque(maxlen=1024)


class Allocation:
    """One managed tensor and its capsule."""

    def __init__(self, producer: "Producer", version: tuple[int, int] | None) -> None:
        deleter = DELETER_ADDRESS if producer.has_deleter else 0
        self.storage = producer.storage
        self.buffer = pack_managed_tensor(producer, version, producer.flags, deleter)
        self.initial_word = self.buffer[0]
        self.name = VERSIONED_NAME if version else LEGACY_NAME
        self.capsule = create_capsule(ctypes.addressof(self.buffer), self.name, DESTRUCTOR_ADDRESS)
        self.initial_reference_count = sys.getrefcount(self.capsule)
        RECENT_ALLOCATIONS.append(self)

    def is_owned_by_capsule(self) -> bool:
        capsule = self.capsule
        return get_capsule_name(capsule) == self.name and bool(get_capsule_destructor(capsule))

    def count_deletions(self) -> int:
        """Count the deleter's calls, including the one by a standard capsule destructor."""
        is_dropped = sys.getrefcount(self.capsule) == self.initial_reference_count
        count = int(is_dropped and self.is_owned_by_capsule())
        word, final_word = ctypes.c_int64(self.initial_word), self.buffer[0]
        while word.value != final_word and count < MAX_DELETER_CALLS:
            advance_state(ctypes.byref(word))
            count += 1
        return count


class Producer:
    """A tensor in CPU memory. `data` is 256-byte aligned, plus `misalignment` elements."""

    def __init__(
        self,
        sizes: Ints = (),
        strides: Ints | None = None,
        dtype: Ints = (2, 32, 1),
        version: tuple[int, int] | None = (1, 0),
        has_strides: bool = True,
        has_data: bool = True,
        has_deleter: bool = True,
        takes_keywords: bool = True,
        misalignment: int = 0,
        byte_offset: int = 0,
        flags: int = 0,
        device: Ints = CPU_DEVICE,
    ) -> None:
        strides = strides or compute_dense_strides(sizes, range(len(sizes)))
        self.sizes, self.strides = sizes, strides if has_strides else None
        self.dtype, self.version, self.flags, self.device = dtype, version, flags, device
        self.byte_offset, self.has_deleter = byte_offset, has_deleter
        self.takes_keywords = takes_keywords
        itemsize, span = get_itemsize(dtype), 0
        if 0 not in sizes:
            for size, stride in zip(sizes, strides, strict=True):
                span += (size - 1) * abs(stride) * itemsize
        # The margins let a consumer that misreads the layout give wrong elements, not a crash.
        margin = span + 512
        length = 3 * margin + byte_offset
        self.contents = (PATTERN * (length // len(PATTERN) + 1))[:length]
        if dtype[0] == BOOL_CODE:
            self.contents = self.contents.translate(b"\0\1" * 128)
        self.storage = bytearray(self.contents)
        self.start = ctypes.addressof(ctypes.c_char.from_buffer(self.storage))
        self.data = (self.start + margin) // 256 * 256 + misalignment * itemsize if has_data else 0
        self.allocations: list[Allocation] = []

    def __dlpack_device__(self) -> Ints:
        return self.device

    def __dlpack__(self, *, stream: Any = None, **keywords: Any) -> Any:
        if keywords and not self.takes_keywords:
            raise TypeError(f"__dlpack__() got an unexpected keyword argument {min(keywords)!r}")
        if keywords.get("copy") or keywords.get("dl_device") not in (None, self.device):
            raise BufferError("this producer cannot copy")
        version = self.version
        if version and version[0] == 1 and (keywords.get("max_version") or (0, 0))[0] < 1:
            version = None
        if self.flags & READ_ONLY and not version:
            raise BufferError("a legacy capsule cannot mark a tensor as read-only")
        self.allocations.append(Allocation(self, version))
        return self.allocations[-1].capsule

    def contains_address(self, address: int) -> bool:
        return self.start <= address < self.start + len(self.storage)
