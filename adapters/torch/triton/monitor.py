"""The options and results of the launches in one block of code."""

import inspect
import sys
import time
from functools import cached_property
from types import FrameType, TracebackType
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray

from opconform.adapters.torch.triton.definedness import DefinednessTracker, select_elements
from opconform.conformance.ops.contract import KernelError
from opconform.fuzz.workers.heartbeat import restart_timeout

_HEARTBEAT_SECONDS = 0.1
# After this many launches the timeout applies, so an endless loop of launches is a hang.
_MAX_HEARTBEAT_LAUNCHES = 10_000

active_monitors: list["LaunchMonitor"] = []
"""The entered monitors. The last one receives the launches."""


class UnsupportedKernelError(RuntimeError):
    """The interpreter cannot execute a launch that a GPU would."""


class LaunchMonitor:
    """A context manager that checks the launches in its block. It may be entered repeatedly.

    `config_index` selects each launch's autotune config, modulo their count. With
    `runs_corner_programs`, only the first and last program of each grid axis run. `poison` selects
    the contents of new tensors: floats are almost 0 if it is 0, and NaN otherwise.
    """

    def __init__(
        self, config_index: int = 0, runs_corner_programs: bool = False, poison: int = 0
    ) -> None:
        self.config_index = config_index
        self.runs_corner_programs = runs_corner_programs
        self.tracks_reads = False
        self.error: KernelError | None = None
        """The first error. Its lanes were masked off, and execution continued."""
        self.unsupported_reason = ""
        """Why a launch raised `UnsupportedKernelError`."""
        self.launch_count = 0
        self.config_count = 0
        """The largest number of distinct autotune configs of a launch, or 1 without autotuning."""
        self.definedness = DefinednessTracker(poison, runs_corner_programs)
        self._heartbeat_time = 0.0

    @cached_property
    def accessed_bytes(self) -> WeakKeyDictionary[Any, NDArray[np.bool_]]:
        """With `tracks_reads`, which bytes of each argument's storage a kernel has accessed."""
        return WeakKeyDictionary()

    def __enter__(self) -> Self:
        active_monitors.append(self)
        self._heartbeat_time = time.monotonic()
        return self

    def __exit__(
        self,
        exception_type: type[BaseException] | None,
        exception: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._deactivate(sys._getframe(1))

    def _deactivate(self, frame: FrameType) -> None:
        """Leave the block, and check the variables of `frame`, which contains it, as results."""
        active_monitors.pop()
        if self.definedness.has_stored_undefined:
            # Skip the frames of a context manager that wraps this one.
            while frame.f_back and (
                frame.f_code.co_flags & inspect.CO_GENERATOR
                or frame.f_globals.get("__name__") == "contextlib"
            ):
                frame = frame.f_back
            self.check_results(list(frame.f_locals.values()))

    def check_results(self, results: object) -> None:
        """Set `error` if a kernel stored a value from unwritten memory to a tensor in `results`.

        `results` may be a nest of lists, tuples and dictionaries. The variables of the function
        that has the `with` statement are checked at exit without this call.
        """
        if self.definedness.has_stored_undefined:
            self.error = self.error or self.definedness.find_undefined_result(results)

    def count_unread_elements(self, tensor: torch.Tensor) -> int:
        """Count the elements of `tensor` that no kernel accessed, or 0 if no launch received it."""
        if tensor.layout != torch.strided or tensor.numel() == 0:
            return 0
        accessed = self.accessed_bytes.get(tensor.untyped_storage())
        if accessed is None:
            return 0
        first_bytes = accessed[:: tensor.element_size()]
        return int(np.count_nonzero(~select_elements(first_bytes, tensor)))

    def send_heartbeat(self) -> None:
        """Restart the worker's timeout, at most once in `_HEARTBEAT_SECONDS`."""
        now = time.monotonic()
        if now - self._heartbeat_time > _HEARTBEAT_SECONDS:
            self._heartbeat_time = now
            if self.launch_count < _MAX_HEARTBEAT_LAUNCHES:
                restart_timeout()
