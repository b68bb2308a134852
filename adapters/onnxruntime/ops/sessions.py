"""Creating and caching the runtime's sessions, and reading their results."""

import ctypes
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any
from zlib import crc32

import numpy as np

from opconform.adapters.onnxruntime.ops.definitions import DTYPE_NAMES, STRING
from opconform.adapters.onnxruntime.runtime_api import PYBIND_STATE
from opconform.conformance.ops.contract import OutputValue

CPU_PROVIDER = "CPUExecutionProvider"
RUNTIME_ERRORS: tuple[type[Exception], ...] = (
    UnicodeDecodeError,
    RuntimeError,
    MemoryError,
    *[
        value
        for value in vars(PYBIND_STATE).values()
        if isinstance(value, type) and issubclass(value, Exception)
    ],
)
"""The exceptions as which Python gets an error status or a C++ exception."""
FALLBACK_OPTION = "session.disable_cpu_ep_fallback"
FALLBACK_MESSAGE = "fallback to CPU EP has been explicitly disabled"
_MAX_CACHED_SESSIONS = 256
_MAX_READ_ELEMENTS = 2**20
_MAX_RANK = 32
FATAL_SEVERITY = 4


class SessionFactory:
    """Creates sessions on one provider, with either no optimization or all of it."""

    def __init__(self, provider: str, libraries: Sequence[str], optimizes: bool = False) -> None:
        levels = PYBIND_STATE.GraphOptimizationLevel
        self._provider = provider
        self._options = options = PYBIND_STATE.SessionOptions()
        options.graph_optimization_level = (
            levels.ORT_ENABLE_ALL if optimizes else levels.ORT_DISABLE_ALL
        )
        options.intra_op_num_threads = 1
        options.log_severity_level = FATAL_SEVERITY
        # An arena would hide both unwritten memory and overflows.
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        if provider != CPU_PROVIDER:
            options.add_session_config_entry(FALLBACK_OPTION, "1")
        for library in libraries:
            options.register_custom_ops_library(library)
        self._sessions: OrderedDict[bytes, Any] = OrderedDict()

    def load_model(self, model: bytes) -> Any:
        """Return a session that has resolved the graph of `model`, and has created no kernel."""
        return PYBIND_STATE.InferenceSession(self._options, model, False, False)

    def create_session(self, model: bytes) -> Any:
        session = self.load_model(model)
        session.initialize_session([self._provider], [{}], set())
        return session

    def get_session(self, model: bytes) -> Any:
        """Return a cached session, so that a kernel's state lasts from one call to the next."""
        if model not in self._sessions:
            self._sessions[model] = self.create_session(model)
            if len(self._sessions) > _MAX_CACHED_SESSIONS:
                self._sessions.popitem(last=False)
        return self._sessions[model]


def wrap_array(array: Any, element_type: int) -> Any:
    """Return an `OrtValue` that views the memory of `array`."""
    if array.dtype.isbuiltin != 1:
        array = array.view(f"uint{8 * array.itemsize}")
    return PYBIND_STATE.OrtValue.ortvalue_from_numpy_with_onnx_type(array, element_type)


def read_tensor(slot: tuple[int, int], value: Any) -> OutputValue:
    """Describe the `OrtValue` of a tensor, with a copy of its elements."""
    if not value.has_value():
        return OutputValue(slot, "None")
    sizes, dtype = tuple(value.shape()), DTYPE_NAMES.get(value.element_type())
    if dtype == STRING:
        return _read_array(slot, value.numpy())
    output = OutputValue(slot, "Tensor", dtype or value.data_type(), sizes)
    # NumPy cannot represent packed 4-bit elements, nor an empty array with huge sizes.
    is_huge = len(sizes) > _MAX_RANK or prod(size or 1 for size in sizes) > _MAX_READ_ELEMENTS
    output.is_too_large = is_huge or not dtype
    if not output.is_too_large:
        item_type = np.dtype(dtype)
        content = ctypes.string_at(value.data_ptr(), prod(sizes) * item_type.itemsize)
        output.values = np.frombuffer(content, item_type).reshape(sizes)
    return output


def read_objects(slots: Mapping[str, tuple[int, int]], values: Any) -> Iterator[OutputValue]:
    """Describe the arrays, and the lists of arrays, that `InferenceSession.run` has returned."""
    for slot, value in zip(slots.values(), values, strict=True):
        if isinstance(value, list):
            yield from (_read_array((slot[0], index), item) for index, item in enumerate(value))
        else:
            yield OutputValue(slot, "None") if value is None else _read_array(slot, value)


def _read_array(slot: tuple[int, int], array: Any) -> OutputValue:
    if array.dtype != object:
        return OutputValue(slot, "Tensor", array.dtype.name, array.shape, values=array.copy())
    # The rules compare numbers, so each string is represented by its checksum.
    checksums = np.array([crc32(text.encode()) for text in array.flat], np.int64)
    return OutputValue(slot, "Tensor", STRING, array.shape, values=checksums.reshape(array.shape))
