"""Forces operations to overlap: by a pause at one line, by a finalizer, or by parallel threads.

A reproducer gets a copy of the definitions that it uses, so nothing here may refer to opconform.
Timing decides only which interleaving occurs, and never whether its outcome is correct.
"""

import gc
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

Operation = Callable[[], object]
POLL_SECONDS = 0.0002
MAX_PAUSE_SECONDS = 0.05
"""The longest wait for a thread that neither finishes nor sleeps, as one in a spin lock does."""
SWITCH_INTERVAL_SECONDS = 1e-6
HARNESS_MODULES = tuple(
    f".dispatch.{name}" for name in ("histories", "concurrent_checks", "checks", "values")
)
"""The suffixes of the modules that only pass steps on, so that a pause in them shows nothing."""


def is_harness_frame(frame: Any) -> bool:
    return str(frame.f_globals.get("__name__")).endswith(HARNESS_MODULES)


def is_thread_asleep(thread: threading.Thread) -> bool:
    """Return whether the kernel reports `thread` as asleep. Without /proc, assume so."""
    try:
        status = Path(f"/proc/self/task/{thread.native_id}/stat").read_bytes()
    except OSError:
        return True
    return status.rpartition(b") ")[2].startswith(b"S")


def run_interrupted(line_index: int, operation: Operation, interrupt: Operation) -> tuple[int, str]:
    """Run `operation`, and call `interrupt` before the line of Python with index `line_index`.

    Return the number of lines that preceded `interrupt`, and the location of the next line. If
    `operation` executes too few lines, `interrupt` follows it, and the location is empty.
    """
    line_count, location = 0, ""

    def trace(frame: Any, event: str, argument: object) -> Any:
        nonlocal line_count, location
        if location or is_harness_frame(frame):
            return None
        if event == "line" and line_count == line_index:
            file_name = Path(frame.f_code.co_filename).name
            location = f"{file_name}:{frame.f_lineno} in {frame.f_code.co_name}"
            interrupt()
        elif event == "line":
            line_count += 1
        return trace

    previous_trace = sys.gettrace()
    sys.settrace(trace)
    try:
        operation()
    finally:
        sys.settrace(previous_trace)
    if not location:
        interrupt()
    return line_count, location


def run_preempted(line_index: int, operation: Operation, other: Operation) -> tuple[int, str]:
    """Like `run_interrupted`, but run `other` in a new thread, until it ends or blocks."""
    thread = threading.Thread(target=other, daemon=True)

    def switch_thread() -> None:
        thread.start()
        deadline = time.monotonic() + MAX_PAUSE_SECONDS
        thread.join(POLL_SECONDS)
        while thread.is_alive() and not is_thread_asleep(thread) and time.monotonic() < deadline:
            thread.join(POLL_SECONDS)

    result = run_interrupted(line_index, operation, switch_thread)
    thread.join()
    return result


def run_in_parallel(yield_probability: float, *operations: Operation) -> None:
    """Run each of `operations` in a thread, which yields at each line with `yield_probability`."""
    ready_flags: list[None] = []
    get_random = random.Random().random

    def trace(frame: Any, event: str, argument: object) -> Any:
        if is_harness_frame(frame):
            return None
        if get_random() < yield_probability:
            time.sleep(0)
        return trace

    def run_when_ready(operation: Operation) -> None:
        # A blocking barrier would wake the threads one by one, each after the last has finished.
        ready_flags.append(None)
        while len(ready_flags) < len(operations):
            time.sleep(0)
        if yield_probability:
            sys.settrace(trace)
        operation()

    threads = [
        threading.Thread(target=run_when_ready, args=(operation,), daemon=True)
        for operation in operations
    ]
    switch_interval = sys.getswitchinterval()
    sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(switch_interval)


def collect_as_garbage(owners: list[object]) -> None:
    """Leave the objects in `owners` reachable only from a cycle, and run the collector."""
    cycle = [*owners]
    cycle.append(cycle)
    owners.clear()
    del cycle
    gc.collect()


@contextmanager
def control_collector() -> Iterator[None]:
    """Disable automatic collections, and make explicit ones fast by hiding the older objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    gc.freeze()
    try:
        yield
    finally:
        gc.collect()
        gc.unfreeze()
        if was_enabled:
            gc.enable()
