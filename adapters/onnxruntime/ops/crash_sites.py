"""The native frames in which a call crashes, which are equal for crashes of one cause."""

import ctypes
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_SIGNALS = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV)
_MAX_FRAMES = 64
# The innermost frame alone may be a helper, such as an accessor, that unrelated kernels misuse.
_COMPARED_FRAME_COUNT = 2
_TIMEOUT_SECONDS = 1


def find_crash_site(function: Callable[[], object], prefixes: tuple[str, ...]) -> str:
    """Call `function` in a fork, and describe its crash, or return an empty string.

    Only the frames count whose library has a file name with one of `prefixes`.
    """
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "backtrace"):
        return ""
    reader, writer = os.pipe()
    if pid := os.fork():
        os.close(writer)
        with os.fdopen(reader) as pipe:
            site = pipe.read()
        os.waitpid(pid, 0)
        return site

    def report_site(signal_number: int) -> None:
        frames = _list_frames(libc)
        site = [frame for frame in frames if frame.startswith(prefixes)][:_COMPARED_FRAME_COUNT]
        if site:
            name = signal.Signals(signal_number).name
            os.write(writer, f"{name} at {', called from '.join(site)}".encode())
        os._exit(0)

    try:
        handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(report_site)
        _list_frames(libc)  # the first call loads the unwinder, which a handler must not do
        for signal_number in _SIGNALS:
            libc.signal(signal_number, handler)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_TIMEOUT_SECONDS)  # a corrupted heap may deadlock the handler
        with suppress(Exception):
            function()
    finally:
        os._exit(0)


def _list_frames(libc: ctypes.CDLL) -> list[str]:
    """Return the file and the offset of each native frame, innermost first."""
    addresses, frames = (ctypes.c_size_t * _MAX_FRAMES)(), []
    frame_count = libc.backtrace(addresses, _MAX_FRAMES)
    for address in addresses[:frame_count]:
        info = (ctypes.c_size_t * 4)()  # a `Dl_info`, which starts with the path and the base
        if libc.dladdr(ctypes.c_void_p(address), info) and info[0]:
            file_name = Path(os.fsdecode(ctypes.string_at(info[0]))).name.partition(".")[0]
            frames.append(f"{file_name}+{address - info[1]:#x}")
    return frames
