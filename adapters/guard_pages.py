"""Memory between guard pages, which record an access instead of ending the process.

Anonymous pages become resident when they are first read or written, and `mincore` reports which
are. Where it does not, the guard pages are made inaccessible, and an access is a crash.
"""

import ctypes
import mmap
import sys
import weakref
from collections import defaultdict
from contextlib import suppress
from functools import cache

import numpy as np

from opconform.conformance.ops.contract import GuardSide

_GUARD_PAGE_COUNT = 1024
_GUARD_BYTES = _GUARD_PAGE_COUNT * mmap.PAGESIZE
_NOT_RESIDENT = bytes(_GUARD_PAGE_COUNT)
_PROT_NONE = 0
_MADV_POPULATE_WRITE = 23
_MAX_POOLED_PAGE_COUNT = 48
_MAX_POOL_LENGTH = 32
_libc = ctypes.CDLL(None)


class _Mapping:
    """Anonymous pages, of which none is resident at first."""

    def __init__(self, page_count: int) -> None:
        byte_count = page_count * mmap.PAGESIZE
        self.pages = mmap.mmap(-1, byte_count, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.pages))
        self.buffer_reference: weakref.ref[object] | None = None
        """The object that exports the pages. Every tensor on them keeps it alive."""
        extent = ctypes.c_void_p(self.address), ctypes.c_size_t(byte_count)
        if hasattr(mmap, "MADV_NOHUGEPAGE"):  # a huge page would make the guard pages resident too
            _libc.madvise(*extent, mmap.MADV_NOHUGEPAGE)
        self._residency = bytearray(page_count)
        self._mincore_arguments = *extent, ctypes.byref(ctypes.c_char.from_buffer(self._residency))

    def read_residency(self) -> bytearray:
        """Return one byte for each page, which is 0 unless the page is resident."""
        _libc.mincore(*self._mincore_arguments)
        return self._residency

    def find_accessed_side(self) -> GuardSide | None:
        if not _reports_residency():
            return None
        residency = self.read_residency()
        if not residency.endswith(_NOT_RESIDENT):
            return "after"
        return None if residency.startswith(_NOT_RESIDENT) else "before"


_pools: defaultdict[int, list[_Mapping]] = defaultdict(list)
"""By the number of pages between the guard pages. A new mapping costs several page faults."""


class GuardedMemory:
    def __init__(self, content: bytes | memoryview, adjacent_side: GuardSide) -> None:
        """Copy `content` to unused memory, where it touches the guard pages on `adjacent_side`."""
        slack = bytes(-len(content) % mmap.PAGESIZE)
        byte_count = len(content) + len(slack)
        self._mapping = mapping = _acquire_mapping(byte_count // mmap.PAGESIZE)
        pages, is_after = mapping.pages, adjacent_side == "after"
        pages.seek(_GUARD_BYTES)
        pages.write(slack if is_after else content)
        pages.write(content if is_after else slack)
        start = _GUARD_BYTES + (len(slack) if is_after else 0)
        buffer = np.frombuffer(pages, np.uint8, len(content), start)
        mapping.buffer_reference = weakref.ref(buffer)
        self.view = buffer.data

    def find_accessed_side(self) -> GuardSide | None:
        """Return the side on which a guard page has been read or written, if one has."""
        return self._mapping.find_accessed_side()


def _acquire_mapping(page_count: int) -> _Mapping:
    """Return `page_count` pages that nothing refers to, between untouched guard pages."""
    pool = _pools[page_count]
    for mapping in pool:
        if not (mapping.buffer_reference and mapping.buffer_reference() is not None):
            if not mapping.find_accessed_side():
                return mapping
            pool.remove(mapping)
            break
    mapping = _Mapping(page_count + 2 * _GUARD_PAGE_COUNT)
    if sys.platform == "linux":
        with suppress(OSError):  # one call is faster than a fault on each page
            mapping.pages.madvise(_MADV_POPULATE_WRITE, _GUARD_BYTES, page_count * mmap.PAGESIZE)
    if not _reports_residency():
        for offset in (0, len(mapping.pages) - _GUARD_BYTES):
            address = ctypes.c_void_p(mapping.address + offset)
            _libc.mprotect(address, ctypes.c_size_t(_GUARD_BYTES), _PROT_NONE)
    if page_count <= _MAX_POOLED_PAGE_COUNT:
        pool.append(mapping)
        del pool[:-_MAX_POOL_LENGTH]
    return mapping


@cache
def _reports_residency() -> bool:
    """Return whether reading a page makes `mincore` report that page and no other."""
    mapping = _Mapping(3)
    mapping.pages.seek(mmap.PAGESIZE)
    mapping.pages.read_byte()
    return [*map(bool, mapping.read_residency())] == [False, True, False]
