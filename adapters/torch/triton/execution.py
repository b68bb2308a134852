"""The state of the launch that is running, and the reporting of its errors."""

import linecache
import sys
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray

from opconform.adapters.torch.triton.buffers import Buffer, Region, exposed_storages
from opconform.adapters.torch.triton.monitor import LaunchMonitor, UnsupportedKernelError
from opconform.adapters.torch.triton.races import AccessHistory
from opconform.conformance.ops.contract import KernelError
from opconform.reports.marks import Marks

USER_KERNEL_MARKER = "__opconform_user_kernel__"
"""A key in the globals of each rewritten function that the user wrote."""
_MAX_CORNER_STEPS = 20_000
_MAX_TRACKED_ELEMENTS = 1 << 26

ErrorKind = Literal["load", "store", "uninitialized", "race", "grid"]
Coordinates = tuple[int, int, int]


class Launch:
    def __init__(self, monitor: LaunchMonitor, kernel_name: str, options: dict[str, Any]) -> None:
        self.monitor, self.kernel_name, self.options = monitor, kernel_name, options
        self.definedness = monitor.definedness
        self.is_partial = monitor.runs_corner_programs
        self.grid: Coordinates = (1, 1, 1)
        self.buffers: dict[int, Buffer] = {}
        self.histories: dict[Buffer, AccessHistory] = {}
        self.detects_overflow = self.is_partial
        self.has_changed_type = False
        self.is_replay = False
        """A program is running again, without stores, to find whether a race affects it."""
        self.remaining_steps = _MAX_CORNER_STEPS
        self.start_program(1, (0, 0, 0))

    def start_program(self, program: int, coordinates: Coordinates) -> None:
        self.program, self.coordinates = program, coordinates
        self.is_ordered = False
        """The program has executed an atomic operation, which may be a lock."""
        self.is_speculative = False
        """In corner mode, the program's path or variables may differ from those of a full run."""
        self.has_overflowed = False
        self.last_poll = b""
        self.poll_count = 0

    def add_region(self, name: str, tensor: torch.Tensor) -> Region:
        """Make `tensor` accessible as the parameter `name`."""
        storage = tensor.untyped_storage()
        if tensor.numel() == 0:
            return Region(name, tensor, Buffer(storage, tensor.element_size(), is_empty=True))
        buffer = self.buffers.get(id(storage))
        if buffer is None:
            buffer = self.buffers[id(storage)] = Buffer(storage, tensor.element_size())
            self.detects_overflow |= buffer.byte_count >= 2**31
            if self.is_partial:
                self.definedness.register_argument(storage)
            else:
                buffer.shadow = self.definedness.get_shadow(tensor, storage)
                if self.monitor.tracks_reads:
                    accessed = np.zeros(buffer.byte_count, np.bool_)
                    buffer.accessed_bytes = self.monitor.accessed_bytes.setdefault(
                        storage, accessed
                    )
        return Region(name, tensor, buffer)

    def find_region(self, address: int) -> Region | None:
        """Return a region over the whole storage that contains `address`, if it is known."""
        for storage in (*(buffer.storage for buffer in self.buffers.values()), *exposed_storages):
            if 0 <= address - storage.data_ptr() < storage.nbytes():
                buffer = self.buffers.get(id(storage))
                for region in buffer.regions if buffer else ():
                    if region.fills_buffer:
                        return region
                self.definedness.discard_shadow(storage)
                if buffer:
                    buffer.shadow = None
                with torch._C._DisableTorchDispatch():
                    tensor = torch.empty(0, dtype=torch.uint8).set_(storage)
                return self.add_region("the storage at a computed address", tensor)
        return None

    def set_grid(self, grid: Coordinates) -> None:
        self.grid = grid
        if not self.is_partial and grid != (1, 1, 1):
            for buffer in self.buffers.values():
                element_count = buffer.byte_count // buffer.itemsize
                if element_count <= _MAX_TRACKED_ELEMENTS:
                    self.histories[buffer] = AccessHistory(element_count)

    def get_coordinates(self, program: int) -> Coordinates:
        """Return the grid coordinates of `program`. Axis 0 varies fastest, as on a GPU."""
        row, x = divmod(program - 1, self.grid[0])
        z, y = divmod(row, self.grid[1])
        return (x, y, z)

    def describe_program(self, program: int) -> str:
        rank = max((axis + 1 for axis in range(3) if self.grid[axis] > 1), default=1)
        coordinates = self.get_coordinates(program)[:rank]
        return f"program {coordinates[0] if rank == 1 else coordinates}"

    def count_step(self) -> None:
        """Count an access or an iteration against the limit of a corner run or a replay."""
        self.remaining_steps -= 1
        if self.remaining_steps < 0:
            raise UnsupportedKernelError(f"it needs more than {_MAX_CORNER_STEPS:,} steps")

    def create_error(
        self, kind: ErrorKind, description: str, location: tuple[str, int] | None = None
    ) -> KernelError:
        """Return an error at `location`, or at the innermost running line of the user's kernel."""
        file, line = location or _find_kernel_line()
        source = linecache.getline(file, line).strip()
        return KernelError(kind, self.kernel_name, file, line, source, description)

    def report_error(self, kind: ErrorKind, description: str, marks: Marks = ()) -> None:
        if self.monitor.error is None and not self.is_replay:
            self.monitor.error = replace(self.create_error(kind, description), marks=marks)

    def report_use(self, origins: NDArray[np.uint8], use: str) -> None:
        """Report that lanes with `origins` reach `use`, unless all are defined."""
        origin = int(origins.max(initial=0))
        if origin == 0:
            return
        if self.is_partial:
            self.is_speculative = True
        elif self.monitor.error is None:
            file, line = _find_kernel_line()
            error = self.definedness.describe_use(origin, f"{use} at {Path(file).name}:{line}")
            if error.kind == "race" or not self.is_replay:
                self.monitor.error = error


def _find_kernel_line() -> tuple[str, int]:
    frame = sys._getframe(1)
    while frame.f_back and USER_KERNEL_MARKER not in frame.f_globals:
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


running_launches: list[Launch] = []
"""The running launch is the last item."""
