"""The settings of glibc's allocator that expose heap overflows and unwritten memory."""

import ctypes
import os
from ctypes.util import find_library
from functools import cache
from typing import Any

HEAP_CHECK_ENVIRONMENT = {"LD_PRELOAD": "libc_malloc_debug.so.0", "MALLOC_CHECK_": "3"}
_M_PERTURB = -6  # the parameter of `mallopt` that sets the fill byte


def get_allocator_environment() -> dict[str, str]:
    """Return the variables under which a worker's allocator checks and poisons each block."""
    # An existing preload, such as a sanitizer's, takes precedence.
    has_heap_check = "LD_PRELOAD" not in os.environ and find_library("c_malloc_debug")
    return {
        # Disable the thread cache: glibc does not poison the blocks that it allocates from it.
        "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0",
        # Memory that goes back to the system after each call costs a page fault in the next.
        "MALLOC_TRIM_THRESHOLD_": str(2**26),
        "MALLOC_MMAP_THRESHOLD_": str(2**24),
        **(HEAP_CHECK_ENVIRONMENT if has_heap_check else {}),
    }


def format_heap_check() -> str:
    """Return the first lines of a reproducer that needs glibc's heap check, as a worker has."""
    if not HEAP_CHECK_ENVIRONMENT.items() <= os.environ.items():
        return ""
    environment = HEAP_CHECK_ENVIRONMENT | {"MALLOC_PERTURB_": "255"}
    return (
        "import os\nimport sys\n"
        "if 'MALLOC_CHECK_' not in os.environ:  # restart with glibc's heap check\n"
        "    os.execve(sys.executable, sys.orig_argv, "
        f"os.environ | {environment!r})\n"
    )


@cache
def find_mallopt() -> Any:
    """Return `mallopt`, or None. Only a versioned lookup finds that of glibc's heap check."""
    libc = ctypes.CDLL(None)
    if dlvsym := getattr(libc, "dlvsym", None):
        dlvsym.restype = ctypes.c_void_p
        for version in (b"GLIBC_2.2.5", b"GLIBC_2.17"):
            if address := dlvsym(None, b"mallopt", version):
                return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int)(address)
    return getattr(libc, "mallopt", None)


def set_allocation_poison(poison: int) -> None:
    """Fill the memory that `malloc` returns from now on with the byte `poison`."""
    if mallopt := find_mallopt():
        # glibc fills with the complement of the low byte, and takes a value of 0 to mean off.
        mallopt(_M_PERTURB, 0x100 if poison == 0xFF else poison ^ 0xFF)
