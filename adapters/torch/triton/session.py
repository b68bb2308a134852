"""The interface to the Triton interpreter. Importing this module does not import Triton."""

import sys
from types import TracebackType

from opconform.adapters.torch.triton.activation import enable_interpreter, has_user_kernels
from opconform.adapters.torch.triton.callers import emulate_cuda
from opconform.adapters.torch.triton.monitor import LaunchMonitor, UnsupportedKernelError

__all__ = [
    "LaunchMonitor",
    "UnsupportedKernelError",
    "check_launches",
    "emulate_cuda",
    "enable_interpreter",
    "has_user_kernels",
]


class _AssertingMonitor(LaunchMonitor):
    def __exit__(
        self,
        exception_type: type[BaseException] | None,
        exception: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._deactivate(sys._getframe(1))
        if error := self.error:
            raise AssertionError(
                f"{error.file}:{error.line}: in {error.kernel}, {error.description}\n"
                f"    {error.source}"
            )


def check_launches(config_index: int = 0, runs_corner_programs: bool = False) -> LaunchMonitor:
    """Return a context manager that checks the Triton kernels that its block launches.

    At exit it raises `AssertionError` with the file and line of the first memory error.
    """
    enable_interpreter()
    return _AssertingMonitor(config_index, runs_corner_programs)
