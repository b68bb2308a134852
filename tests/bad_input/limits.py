"""Limits on memory and CPU time, for a reader that runs in this process."""

import resource
import signal
from contextlib import contextmanager

import psutil


class CpuTimeExceeded(BaseException):
    """Not an `Exception`, so that no reader catches it as an input error."""


def _raise_time_exceeded(*_):
    raise CpuTimeExceeded


@contextmanager
def limit_resources(megabytes=1024, seconds=10):
    previous_limits = resource.getrlimit(resource.RLIMIT_AS)
    previous_handler = signal.signal(signal.SIGPROF, _raise_time_exceeded)
    max_bytes = psutil.Process().memory_info().vms + (megabytes << 20)
    resource.setrlimit(resource.RLIMIT_AS, (max_bytes, previous_limits[1]))
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, previous_limits)
        signal.signal(signal.SIGPROF, previous_handler)
