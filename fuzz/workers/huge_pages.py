"""Moving the heap to huge pages, which nearly halves the time to fork a process with PyTorch."""

import ctypes
import re
from contextlib import suppress
from pathlib import Path

_MADV_COLLAPSE = 25
"""Linux 6.1 and later. An older kernel rejects it, which changes nothing."""
_MIN_BYTES = 2**22
_MAX_BYTES = 2**29
_PRIVATE_MAPPING = re.compile(
    r"^(\w+)-(\w+) rw-p \w+ 00:00 0 +(?:\[heap\])?\n(?:.*\n)*?Rss: +(\d+) kB", re.MULTILINE
)


def collapse_heap() -> None:
    """Back each anonymous mapping that is mostly resident with huge pages, where Linux can."""
    with suppress(OSError):
        mappings = Path("/proc/self/smaps").read_text(errors="replace")
        madvise = ctypes.CDLL(None).madvise
        madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
        for start, end, resident_kilobytes in _PRIVATE_MAPPING.findall(mappings):
            size = int(end, 16) - int(start, 16)
            if _MIN_BYTES <= size <= min(_MAX_BYTES, 2 * 1024 * int(resident_kilobytes)):
                madvise(int(start, 16), size, _MADV_COLLAPSE)
