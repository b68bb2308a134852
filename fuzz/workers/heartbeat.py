"""Shared memory through which a supervisor observes a worker without sending it a request.

The stack of a crash follows it in the same file.
"""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager

HEARTBEAT_BYTES = 24
CASE_INDEX, CALL_COUNT, GRACE_SECONDS = range(3)
"""Field indices: the running case, the count of started calls, and the last call's extra time."""
IDLE = -1
"""The case index of a worker that runs no case. No timeout applies to it."""

# Outside a worker, the functions below write to memory that nobody reads.
_heartbeat = memoryview(bytearray(HEARTBEAT_BYTES)).cast("q")
_descriptor = -1


def map_heartbeat(descriptor: int) -> memoryview:
    """Map the heartbeat file that is open as `descriptor`."""
    return memoryview(mmap.mmap(descriptor, HEARTBEAT_BYTES)).cast("q")


def attach_heartbeat(descriptor: int) -> memoryview:
    """Map `descriptor` as the heartbeat of this process and of its forks."""
    global _heartbeat, _descriptor
    _heartbeat, _descriptor = map_heartbeat(descriptor), descriptor
    return _heartbeat


def get_heartbeat_descriptor() -> int:
    return _descriptor


def set_case_index(case_index: int) -> None:
    """Attribute a crash or a hang from now on to the case `case_index`."""
    _heartbeat[CASE_INDEX] = case_index


def restart_timeout(grace_seconds: int = 0) -> None:
    """Give the next call a full timeout, plus `grace_seconds` for work that is not the target's."""
    _heartbeat[GRACE_SECONDS] = grace_seconds
    _heartbeat[CALL_COUNT] += 1


@contextmanager
def suspend_timeout() -> Iterator[None]:
    """Exclude the block from the running case's timeout and memory limit."""
    case_index, _heartbeat[CASE_INDEX] = _heartbeat[CASE_INDEX], IDLE
    try:
        yield
    finally:
        _heartbeat[CASE_INDEX] = case_index
