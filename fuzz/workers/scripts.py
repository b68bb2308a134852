"""Running a Python reproducer in a worker, which has already imported what it needs."""

import os
import sys
import traceback

from msgspec import Struct

_FILE_NAME = "<reproducer>"
_MAX_MESSAGE_LENGTH = 2000


class Script(Struct, frozen=True):
    """A candidate reproducer."""

    source: str
    skipped_lines: tuple[str, ...] = ()
    """The lines that a worker has run at its start, and that cannot run twice."""
    detects_memory_error: bool = False
    """A crash or a failed assertion shows a memory error, whichever symptom the case had."""
    error_pattern: str = ""
    """Matches `ScriptError.description` if a check that raises no `AssertionError` fails."""


class ScriptError(Struct, frozen=True):
    """The exception that ended a script."""

    description: str
    """The name of its type and its message, on one line."""
    is_failed_assertion: bool
    """One of the script's own assertions raised it."""


def run_script(script: Script) -> ScriptError | None:
    """Run `script` as the main module, and return None if it would exit with status 0.

    It may change any state, so the process must not be used afterwards.
    """
    lines = ["" if line in script.skipped_lines else line for line in script.source.split("\n")]
    namespace, pid = {"__name__": "__main__"}, os.getpid()
    sys.orig_argv = [sys.executable, "-c", script.source]  # a script may run itself again
    try:
        exec(compile("\n".join(lines), _FILE_NAME, "exec"), namespace)
    except (Exception, SystemExit) as error:
        is_success = isinstance(error, SystemExit) and not error.code
        return None if is_success else _describe_error(error, lines)
    finally:
        if os.getpid() != pid:  # a fork of the script must not reply to the supervisor
            os._exit(0)
    namespace.clear()  # an allocator detects an overflow when the block is freed
    return None


def _describe_error(error: BaseException, lines: list[str]) -> ScriptError:
    statements = [
        lines[line_number - 1].lstrip()
        for frame, line_number in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_filename == _FILE_NAME
    ]
    is_failed_assertion = isinstance(error, AssertionError) and (
        statements[-1].startswith("assert ") or ".assert_" in statements[-1].partition("(")[0]
    )
    description = " ".join(f"{type(error).__name__}: {error}"[:_MAX_MESSAGE_LENGTH].split())
    return ScriptError(description, is_failed_assertion)
