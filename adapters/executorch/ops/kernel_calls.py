"""Loading kernels into this process, and calling them through the shim."""

import ctypes
import os
import re
import signal
import struct
from collections.abc import Iterator, Sequence
from itertools import count, takewhile
from pathlib import Path

from opconform.adapters import native
from opconform.adapters.executorch.ops.stack import (
    DTYPE_CODES,
    StackList,
    StackTensor,
    StackValue,
)
from opconform.adapters.executorch.sources.loading import KernelSources
from opconform.fuzz.outcomes import CaughtCrashError
from opconform.fuzz.workers.crash_site import format_site
from opconform.reports.errors import UsageError

# As in shim.cpp.
_NONE, _INTEGER, _DOUBLE, _BOOLEAN, _STRING, _TENSOR = range(6)
_LIST_TAGS = {"int": 6, "float": 7, "bool": 8, "Tensor": 9, "Tensor?": 10}
_ASSERTION, _SIGNAL = -1, -2
_REPLY_WORDS = 2**14
_MAX_MESSAGE_LENGTH = 400
_ASSERTION_LOG = re.compile(r"(\S+):\d+ In function (\w*)")
_TEMPLATE_ARGUMENTS = re.compile(r"(In function \w+)<.*?(?=\(\), assert failed|$)", re.MULTILINE)
_GET_THREAD_POOL = "_ZN10executorch9extension10threadpool14get_threadpoolEv"
_RESET_THREAD_POOL = "_ZN10executorch9extension10threadpool10ThreadPool24_unsafe_reset_threadpoolEj"


class SignalCrashError(CaughtCrashError):
    def __init__(self, number: int, address: int) -> None:
        name = signal.Signals(number).name
        super().__init__(f"{name} ({signal.strsignal(number)})", format_site(name))
        self.fault_address = address if number == signal.SIGSEGV else 0


class KernelRunner:
    def __init__(self, sources: KernelSources) -> None:
        flags = [*sources.package.get_compiler_flags(), "-O1", "-fvisibility=hidden"]
        library = native.build_shared_library(Path(__file__).with_name("shim.cpp"), flags)
        self._shim = shim = ctypes.CDLL(str(library))
        shim.get_kernel_name.restype = shim.get_log.restype = ctypes.c_char_p
        shim.get_kernel_name.argtypes = [ctypes.c_size_t]
        shim.has_overflowed_temp_memory.restype = ctypes.c_bool
        shim.initialize_shim()
        self._reply = (ctypes.c_int64 * _REPLY_WORDS)()
        self._handler_pid = 0
        primitive_count = len(self._list_registered_names())
        for path in sources.libraries:
            try:
                _use_one_thread(ctypes.CDLL(str(path)))
            except OSError as error:
                raise UsageError(str(error)) from None
        self.kernel_names = sorted({*self._list_registered_names()[primitive_count:]})
        """The kernels of the libraries, without the runtime's own operators on symbolic sizes."""

    def _list_registered_names(self) -> list[str]:
        names = takewhile(bool, map(self._shim.get_kernel_name, count()))
        return [name.decode(errors="replace") for name in names]

    @property
    def has_overflowed_temp_memory(self) -> bool:
        """Whether the last kernel wrote past a block from `allocate_temp`."""
        return bool(self._shim.has_overflowed_temp_memory())

    def run_kernel(
        self, name: str, stack: Sequence[StackValue], addresses: Iterator[int], poison: int
    ) -> str | memoryview:
        """Return the log of a rejection, or else the final sizes and strides of each tensor.

        `addresses` has the data of each tensor of `stack`. Raise `CaughtCrashError` for a crash.
        """
        if self._handler_pid != os.getpid():  # a worker installs its own handlers when it starts
            self._handler_pid = os.getpid()
            self._shim.install_signal_handlers()
        words = [len(stack)]
        for value in stack:
            _encode_value(value, addresses, words)
        request = struct.pack(f"{len(words)}q", *words)
        status = self._shim.run_kernel(name.encode(), request, poison, self._reply)
        if not status:
            return memoryview(self._reply).cast("B").cast("q")
        if status == _SIGNAL:
            raise SignalCrashError(self._reply[0], self._reply[1])
        log = self._shim.get_log().decode(errors="replace")
        log = _TEMPLATE_ARGUMENTS.sub(r"\1", log)
        message = " ".join(log.split())[:_MAX_MESSAGE_LENGTH]
        if status > 0:
            return message or f"the kernel fails with error {status:#x}"
        if status == _ASSERTION:
            raise CaughtCrashError(f"an abort: {message}", _get_assertion_site(log), is_abort=True)
        raise CaughtCrashError(f"an uncaught C++ exception: {message}", format_site("exception"))


def _use_one_thread(library: ctypes.CDLL) -> None:
    """Shrink the thread pool of `library`, if it has one, so that no crash is on another thread."""
    if hasattr(library, _GET_THREAD_POOL) and hasattr(library, _RESET_THREAD_POOL):
        get_thread_pool = library[_GET_THREAD_POOL]
        get_thread_pool.restype = ctypes.c_void_p
        library[_RESET_THREAD_POOL](ctypes.c_void_p(get_thread_pool()), 1)


def _get_assertion_site(log: str) -> str:
    """Name the source file of a kernel, or the function of a header that many kernels share."""
    if not (match := _ASSERTION_LOG.search(log)):
        return format_site("abort")
    file, function = match.groups()
    return format_site(f"{file}:{function}" if file.endswith(".h") else file)


def _encode_value(value: StackValue, addresses: Iterator[int], words: list[int]) -> None:
    if isinstance(value, StackTensor):
        words += _TENSOR, DTYPE_CODES[value.dtype], value.is_static, next(addresses)
        words += len(value.sizes), *value.sizes, *value.dim_order
    elif isinstance(value, StackList):
        words += _LIST_TAGS[value.kind], len(value.items)
        for item in value.items:
            if isinstance(item, int | float):
                words.append(_encode_number(item))
            else:
                _encode_value(item, addresses, words)
    elif isinstance(value, str):
        encoded = value.encode()
        words += _STRING, len(encoded), *encoded
    elif value is None:
        words.append(_NONE)
    else:
        tag = {bool: _BOOLEAN, int: _INTEGER, float: _DOUBLE}[type(value)]
        words += tag, _encode_number(value)


def _encode_number(number: float) -> int:
    return number if isinstance(number, int) else struct.unpack("q", struct.pack("d", number))[0]
