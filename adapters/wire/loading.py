"""Starts the server of `exec:COMMAND`, and validates its handshake."""

import shlex
import tempfile
from collections.abc import Callable
from functools import partial

from opconform.adapters.wire.client import WireClient
from opconform.adapters.wire.messages import PIPELINING, find_wire_method, get_wire_methods
from opconform.adapters.wire.pipelining import PipelinedTarget
from opconform.adapters.wire.target import WireTarget
from opconform.conformance.methods import CAPABILITIES
from opconform.fuzz.workers.fork_server import read_last_log_line
from opconform.reports.errors import UsageError, suggest_name


def load_wire_target(command_line: str) -> Callable[[], WireTarget]:
    """Start the server once for its handshake, and return a factory of targets.

    A worker then does not need to start the server to learn that a rule is unsupported.
    """
    try:
        command = shlex.split(command_line)
    except ValueError as error:
        raise UsageError(f"its command cannot be split into words: {error}") from None
    if not command:
        raise UsageError("give a command, as in exec:./my-runtime")
    with tempfile.TemporaryFile() as log:
        try:
            client = WireClient(command, log)
        except UsageError as error:
            raise UsageError(
                ",".join(filter(None, [str(error), read_last_log_line(log)]))
            ) from None
        client.close()
    flags = (*CAPABILITIES, PIPELINING)
    for name in client.hello.methods:
        if name not in flags and not find_wire_method(name):
            known_methods = [*get_wire_methods(), *flags]
            hint = suggest_name(name, known_methods, "`opconform serve --schema` lists them")
            raise UsageError(f"no contract has the method {name!r}: {hint}")
    target_type = PipelinedTarget if PIPELINING in client.hello.methods else WireTarget
    return partial(target_type, command, client.hello)
