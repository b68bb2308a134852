"""Child processes of a worker. A crash of the child is a crash of the worker."""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import IO, Any, NoReturn, TypeVar

from opconform.fuzz.workers.heartbeat import (
    attach_heartbeat,
    get_heartbeat_descriptor,
    suspend_timeout,
)

T = TypeVar("T")

_target_factory: Any = None
"""Set if the target is not fork-safe, so that each child must import it."""
_import_directory = "."


def build_command(module: str, function: str, *descriptors: int) -> list[str]:
    """Build the command that calls `module.function(*descriptors)` with the current `sys.path`."""
    code = f"import sys; sys.path[:] = sys.argv[1:]; import {module} as entry"
    return [sys.executable, "-P", "-c", f"{code}; entry.{function}(*{descriptors})", *sys.path]


def disable_fork(factory: Any) -> None:
    """Make `run_isolated` call `factory` in a new interpreter, in the current directory."""
    global _target_factory, _import_directory
    _target_factory, _import_directory = factory, os.getcwd()  # noqa: PTH109


def can_fork() -> bool:
    return _target_factory is None


def run_isolated(function: Callable[[Any], T], target: Any) -> T:
    """Return `function(target)`, evaluated in a child process. `function` must be picklable."""
    if can_fork():
        return run_in_fork(lambda: function(target))
    reader, writer = os.pipe()
    descriptors = writer, get_heartbeat_descriptor()
    with os.fdopen(reader, "rb") as pipe:
        with suspend_timeout():
            process = subprocess.Popen(
                build_command(__name__, "serve_isolated_call", *descriptors),
                stdin=subprocess.PIPE,
                pass_fds=descriptors,
                cwd=_import_directory,
            )
            os.close(writer)
            assert process.stdin
            pickle.dump(_target_factory, process.stdin)
            process.stdin.flush()
            pipe.read(1)  # the child has loaded the target
        with process.stdin:
            pickle.dump(function, process.stdin)
        reply = pipe.read()
    result: T = _decode_reply(reply, process.wait())
    return result


def serve_isolated_call(writer: int, heartbeat: int) -> NoReturn:
    """Evaluate the function that `run_isolated` sends, and write the reply to `writer`."""
    attach_heartbeat(heartbeat)
    target = pickle.load(sys.stdin.buffer).import_target()()
    os.write(writer, b"\0")
    function = pickle.load(sys.stdin.buffer)
    _reply_and_exit(lambda: function(target), os.fdopen(writer, "wb"))


def run_in_fork(function: Callable[[], T]) -> T:
    """Return or raise what `function` does in a fork. Its other effects on the process are lost."""
    result: T = _decode_reply(*_call_in_fork(function))
    return result


def try_in_fork(function: Callable[[], T]) -> T | None:
    """Do what `run_in_fork` does, but return None if the fork crashes."""
    reply, exit_status = _call_in_fork(function)
    return _decode_reply(reply, 0) if reply and not exit_status else None


def _call_in_fork(function: Callable[[], Any]) -> tuple[bytes, int]:
    reader, writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        _reply_and_exit(function, os.fdopen(writer, "wb"))
    os.close(writer)
    with os.fdopen(reader, "rb") as pipe:
        reply = pipe.read()
    return reply, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _reply_and_exit(function: Callable[[], Any], pipe: IO[bytes]) -> NoReturn:
    try:
        with pipe:
            try:
                pickle.dump((function(), None), pipe)
            except Exception as error:
                pickle.dump((None, error), pipe)
        os._exit(0)
    finally:
        os._exit(1)


def _decode_reply(reply: bytes, exit_status: int) -> Any:
    if exit_status or not reply:
        exit_with_status(exit_status)
    result, error = pickle.loads(reply)
    if error:
        raise error
    return result


def exit_with_status(status: int) -> NoReturn:
    """Exit with a child's `status`, or by its signal, so that the supervisor observes it."""
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)
