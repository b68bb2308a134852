"""The code that runs in the fork server, which imports the target once, and in its workers."""

import ctypes
import fcntl
import gc
import os
import pickle
import resource
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import psutil

from opconform.fuzz.workers.collection import suspend_collection
from opconform.fuzz.workers.crash_site import record_stack_on_crash
from opconform.fuzz.workers.forked import build_command, disable_fork, run_in_fork
from opconform.fuzz.workers.heartbeat import attach_heartbeat, get_heartbeat_descriptor
from opconform.fuzz.workers.huge_pages import collapse_heap
from opconform.fuzz.workers.requests import ErrorReply, RuleLoader, TargetFactory, WorkerContext
from opconform.reports.errors import UsageError

FORK_MESSAGE = b"F"
_SERVER_THREAD_COUNT = 2
"""The main thread, and the one that waits for the supervisor to exit."""
_FORKS_BEFORE_COLLAPSE = 24
"""Collapsing the heap costs about as much time as it saves in this many forks."""
_OMP_PAUSE_HARD = 2
_THREAD_POLL_SECONDS = 0.005
_THREAD_POLL_COUNT = 40
# A target may write to, or close, the first few descriptors.
_MIN_PRIVATE_DESCRIPTOR = 200
_MAX_MESSAGE_LENGTH = 2000


def run_fork_server(control_descriptor: int, parent_death_pipe: int) -> NoReturn:
    """Import the target, and then serve the messages that arrive on `control_descriptor`.

    A pid asks for that worker's exit status. None asks for a new worker, whose descriptors follow.
    """
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    worker_pids: set[int] = set()
    threading.Thread(
        target=_exit_with_supervisor, args=(parent_death_pipe, worker_pids), daemon=True
    ).start()
    control = Connection(control_descriptor)
    descriptor_socket = socket.socket(fileno=os.dup(control_descriptor))
    start_directory = Path.cwd()
    try:
        with suspend_collection():
            factory, load_rules = control.recv()
        make_target = factory.import_target()
        with suspend_collection():
            load_rules()
    except BaseException as error:
        control.send(ErrorReply(describe_error(error)))
        os._exit(1)
    is_fork_safe = check_fork_safety(make_target, _SERVER_THREAD_COUNT)
    gc.freeze()
    control.send(None)
    fork_count = 0
    with suppress(EOFError):
        while True:
            killed_pid = control.recv()
            if killed_pid is not None:
                worker_pids.discard(killed_pid)
                control.send(os.waitstatus_to_exitcode(os.waitpid(killed_pid, 0)[1]))
                continue
            _, descriptors, _, _ = socket.recv_fds(descriptor_socket, len(FORK_MESSAGE), 3)
            channel, heartbeat, log = descriptors
            fork_count += 1
            if fork_count == _FORKS_BEFORE_COLLAPSE and is_fork_safe:
                collapse_heap()
            sys.stdout.flush()
            pid = os.fork()
            if pid == 0:
                os.setpgid(0, 0)
                control.close()
                descriptor_socket.close()
                os.dup2(log, 1)
                os.dup2(log, 2)
                if is_fork_safe:
                    _serve_requests(make_target, load_rules, channel, heartbeat)
                os.chdir(start_directory)
                _exec_worker(factory, load_rules, channel, heartbeat)
            with suppress(OSError):
                os.setpgid(pid, pid)
            worker_pids.add(pid)
            for descriptor in descriptors:
                os.close(descriptor)
            control.send(pid)
    _kill_all_processes(worker_pids)


def check_fork_safety(make_target: Callable[[], Any], own_thread_count: int) -> bool:
    """Return False if a target's import left a Python or native thread, which a fork would lose."""
    if threading.active_count() > own_thread_count or not getattr(
        make_target, "is_fork_safe", True
    ):
        return False
    # These pools restart on demand: OpenMP's after this call, and OpenBLAS's after any fork.
    if pause_openmp := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause_openmp(_OMP_PAUSE_HARD)
    run_in_fork(lambda: None)
    for _ in range(_THREAD_POLL_COUNT):
        if psutil.Process().num_threads() <= own_thread_count:
            return True
        time.sleep(_THREAD_POLL_SECONDS)
    return False


def _exec_worker(
    factory: TargetFactory, load_rules: RuleLoader, channel: int, heartbeat: int
) -> NoReturn:
    """Replace this process with a new interpreter that calls `run_unforked_worker`."""
    setup_pipe, writer = os.pipe()
    os.write(writer, pickle.dumps((factory, load_rules)))
    descriptors = channel, heartbeat, setup_pipe
    for descriptor in descriptors:
        os.set_inheritable(descriptor, True)
    os.execv(sys.executable, build_command(__name__, "run_unforked_worker", *descriptors))


def run_unforked_worker(channel: int, heartbeat: int, setup_pipe: int) -> NoReturn:
    """Import a target that is not fork-safe, and serve the requests on `channel`."""
    with os.fdopen(setup_pipe, "rb") as file:
        factory, load_rules = pickle.load(file)
    disable_fork(factory)
    _serve_requests(lambda: factory.import_target()(), load_rules, channel, heartbeat)


def _exit_with_supervisor(parent_death_pipe: int, worker_pids: set[int]) -> None:
    os.read(parent_death_pipe, 1)  # returns when the supervisor's end is closed
    _kill_all_processes(worker_pids)


def _kill_all_processes(worker_pids: set[int]) -> NoReturn:
    """Kill the process group of each worker, and then that of the fork server."""
    for pid in list(worker_pids):
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    os.killpg(0, signal.SIGKILL)
    os._exit(1)


def _duplicate_privately(descriptor: int) -> int:
    return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _MIN_PRIVATE_DESCRIPTOR)


def _serve_requests(
    make_target: Callable[[], Any], load_rules: RuleLoader, channel: int, heartbeat: int
) -> NoReturn:
    exit_status = 1
    try:
        connection = Connection(_duplicate_privately(channel))
        os.close(channel)
        heartbeat_memory = attach_heartbeat(_duplicate_privately(heartbeat))
        try:
            context = WorkerContext(make_target(), dict(load_rules()), heartbeat_memory)
        except Exception as error:
            connection.send(ErrorReply(describe_error(error)))
            os._exit(1)
        library_pattern = getattr(context.target, "library_pattern", None)
        if isinstance(library_pattern, str):
            record_stack_on_crash(get_heartbeat_descriptor())
        connection.send(library_pattern if isinstance(library_pattern, str) else None)
        while True:
            request = connection.recv()
            try:
                reply = request.run(context)
                if context.has_lost_device:
                    # The next request then fails to send, and goes to a new worker.
                    socket.socket(fileno=os.dup(connection.fileno())).shutdown(socket.SHUT_RD)
                connection.send(reply)
            except Exception as error:
                connection.send(ErrorReply(describe_error(error)))
    except SystemExit as error:
        if isinstance(error.code, int):
            exit_status = error.code
        elif error.code is None:
            exit_status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(exit_status)


def describe_error(error: BaseException) -> str:
    """Format `error` for the user, with the adapter's file and line if it passed through one."""
    message = str(error)
    if not isinstance(error, UsageError):
        message = f"{type(error).__name__}: {error}"[:_MAX_MESSAGE_LENGTH]
    if not isinstance(error, UsageError | SyntaxError):  # a SyntaxError includes its location
        stack = traceback.extract_tb(error.__traceback__)
        frames = [frame for frame in stack if not frame.filename.startswith("<")]
        frame = next(filter(_is_adapter_frame, frames), frames[-1])
        message += f" ({frame.filename}, line {frame.lineno})"
    return message.encode(errors="backslashreplace").decode()


def _is_adapter_frame(frame: traceback.FrameSummary) -> bool:
    """Return whether `frame` is outside opconform and outside the import system."""
    path = Path(frame.filename)
    is_opconform = path.is_relative_to(Path(__file__).parents[2])
    return not (is_opconform or path.name == "pkgutil.py" or path.parent.name == "importlib")
