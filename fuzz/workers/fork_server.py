"""The supervisor's handle on the process that forks one target's workers."""

import os
import re
import signal
import socket
import subprocess
import tempfile
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import IO

from msgspec import Struct

from opconform.fuzz.workers import child_process
from opconform.fuzz.workers.forked import build_command
from opconform.fuzz.workers.requests import RuleLoader, TargetFactory

LOAD_TIMEOUT_SECONDS = 600
# glibc and macOS then overwrite freed memory, so that a use after free fails every time.
_MALLOC_POISON_ENVIRONMENT = {"MALLOC_PERTURB_": "1", "MallocScribble": "1"}

_LOG_TAIL_BYTES = 2**14
_CRASH_CAUSE = re.compile(
    r"(what\(\):|[^/\s]*: runtime error:|\w+Sanitizer: [a-zA-Z-]+\b(?! can)).*"
)


class AdapterError(Exception):
    """An error in the adapter or in opconform, which is not a failure of the target."""


class StoppedError(Exception):
    """The run is being interrupted."""


def read_last_log_line(log: IO[bytes]) -> str:
    """Return the last informative line of `log` as a clause for a message, or an empty string."""
    size = os.fstat(log.fileno()).st_size
    tail = os.pread(log.fileno(), _LOG_TAIL_BYTES, max(0, size - _LOG_TAIL_BYTES))
    lines = tail.decode(errors="replace").strip().splitlines()
    # C++ prints an uncaught exception's message before its stack, and so do the sanitizers.
    causes = [match[0] for match in map(_CRASH_CAUSE.search, lines) if match]
    lines = causes or lines
    return f" after printing {lines[-1].strip()[-200:]!r}" if lines else ""


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"killed by signal {-status} ({signal.strsignal(-status)})"


class TimeoutPolicy(Struct):
    """The observations of a target that adjust its timeout."""

    longest_case_seconds: float = 0.0
    """The longest duration of a case that finished."""
    multiplier: float = 20
    """Extends the timeout before a hang is confirmed, since a first call may compile a kernel."""
    has_hung: bool = False
    """A hang is confirmed. More are then likely, and get no extended timeout."""


def build_server_environment(factory: TargetFactory) -> dict[str, str]:
    return {**_MALLOC_POISON_ENVIRONMENT, **os.environ, **factory.get_environment()}


def start_server_process(
    factory: TargetFactory, descriptors: tuple[int, int], log: IO[bytes]
) -> subprocess.Popen[bytes]:
    """Start an interpreter that calls `run_fork_server(*descriptors)` in a new session."""
    return subprocess.Popen(
        build_command(child_process.__name__, "run_fork_server", *descriptors),
        pass_fds=descriptors,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        env=build_server_environment(factory),
        start_new_session=True,
    )


class ForkServer:
    def __init__(self, factory: TargetFactory, load_rules: RuleLoader) -> None:
        """Start the server process. It imports the target in the background."""
        self.factory = factory
        self.stop_event = threading.Event()
        self.timeout_policy = TimeoutPolicy()
        self._lock = threading.Lock()
        self._is_import_finished = False
        self._import_error = ""
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._socket, server_socket = socket.socketpair()
        pipe_reader, self._parent_death_pipe = os.pipe()
        with server_socket:
            descriptors = server_socket.fileno(), pipe_reader
            self._process = start_server_process(factory, descriptors, self._log)
        os.close(pipe_reader)
        self._control = Connection(os.dup(self._socket.fileno()))
        self._control.send((factory, load_rules))

    def fork_worker(self, *descriptors: int) -> int:
        """Start a worker with its channel, heartbeat and log `descriptors`. Return its pid."""
        with self._lock:
            try:
                self._wait_for_import()
                self._control.send(None)
                socket.send_fds(self._socket, [child_process.FORK_MESSAGE], descriptors)
                return int(self._control.recv())
            except (EOFError, OSError):
                exit_description = describe_exit(self._process.wait()) + read_last_log_line(
                    self._log
                )
                raise AdapterError(f"the importing process ended: {exit_description}") from None

    def kill_worker(self, pid: int) -> int:
        """Kill the process group of the worker `pid`, and return the worker's exit status."""
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
        with self._lock:
            try:
                self._control.send(pid)
                return int(self._control.recv())
            except (EOFError, OSError):
                return -signal.SIGKILL

    def close(self) -> None:
        os.close(self._parent_death_pipe)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        with suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        for resource in (self._control, self._socket, self._log):
            resource.close()

    def _wait_for_import(self) -> None:
        if not self._is_import_finished:
            if not self._control.poll(LOAD_TIMEOUT_SECONDS):
                self._import_error = f"its import did not finish in {LOAD_TIMEOUT_SECONDS} s"
            elif error_reply := self._control.recv():
                self._import_error = error_reply.message
            self._is_import_finished = True
        if self._import_error:
            raise AdapterError(self._import_error)
