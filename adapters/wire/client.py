"""The client of a wire server, which it starts without a shell."""

import os
import select
import shlex
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic, sleep
from typing import IO, Any, NoReturn

import msgspec

from opconform.adapters.wire import messages
from opconform.adapters.wire.messages import MAX_LINE_BYTES, PROTOCOL_VERSION, WireRequest
from opconform.adapters.wire.replies import read_hello, read_reply
from opconform.fuzz.rule import UnexercisedError
from opconform.fuzz.workers.fork_server import describe_exit
from opconform.fuzz.workers.forked import exit_with_status
from opconform.fuzz.workers.heartbeat import IDLE, set_case_index
from opconform.reports.errors import UsageError

HELLO_TIMEOUT_SECONDS = 60
# Waking for each reply of a pipeline would take longer than the reply, so they are left to gather.
_MIN_REPLIES_FOR_PAUSE = 8
_PAUSE_SECONDS = 0.0002
_encode_lines = msgspec.json.Encoder().encode_lines


class WireClient:
    def __init__(self, command: Sequence[str], log: IO[bytes] | None = None) -> None:
        self._command_line = shlex.join(command)
        self.parent_pid = os.getpid()
        self.last_id = 0
        self._read_buffer = b""
        try:
            self._process = subprocess.Popen(
                command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log
            )
        except OSError as error:
            raise UsageError(f"cannot start {command[0]}: {error.strerror}") from None
        assert self._process.stdin and self._process.stdout
        self._request_descriptor = self._process.stdin.fileno()
        self._reply_descriptor = self._process.stdout.fileno()
        self._hello_deadline: float | None = monotonic() + HELLO_TIMEOUT_SECONDS
        try:
            self.hello = read_hello(self._send_request("hello", (PROTOCOL_VERSION,)), self.last_id)
        except BaseException:
            self.close()
            raise
        self._hello_deadline = None

    def call_method(self, method: str, *arguments: Any) -> Any:
        return read_reply(self._send_request(method, arguments), self.last_id, method)

    def exchange(
        self, requests: Sequence[WireRequest], case_indices: Sequence[int]
    ) -> list[bytes] | None:
        """Send all `requests`, and return their reply lines, or None if they are too long.

        A crash or a hang is attributed to the entry of `case_indices` for the first request that
        has no reply.
        """
        unsent = memoryview(_encode_lines(requests))
        if len(unsent) > MAX_LINE_BYTES:
            return None
        lines: list[bytes] = []
        os.set_blocking(self._request_descriptor, False)  # both pipes can be full at once
        try:
            while len(lines) < len(requests):
                set_case_index(case_indices[len(lines)])
                if unsent:
                    unsent = self._write_until_readable(unsent)
                elif len(requests) - len(lines) > _MIN_REPLIES_FOR_PAUSE:
                    sleep(_PAUSE_SECONDS)
                lines.append(self._read_line(requests[len(lines)].method))
                *complete_lines, self._read_buffer = self._read_buffer.split(
                    b"\n", len(requests) - len(lines)
                )
                lines += complete_lines
        finally:
            os.set_blocking(self._request_descriptor, True)
            set_case_index(IDLE)
        return lines

    def _write_until_readable(self, unsent: memoryview) -> memoryview:
        """Write `unsent` until it ends or the server's output is readable. Return the rest."""
        descriptors = [self._reply_descriptor], [self._request_descriptor]
        while unsent:
            if not select.select(*descriptors, [])[1]:
                break
            try:
                unsent = unsent[os.write(self._request_descriptor, unsent) :]
            except BrokenPipeError:  # a crash is detected when the server's output ends
                return unsent[:0]
        return unsent

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for pipe in self._process.stdin, self._process.stdout:
            assert pipe
            pipe.close()

    def _send_request(self, method: str, arguments: Sequence[Any]) -> bytes:
        self.last_id += 1
        unsent = messages.encode(WireRequest(self.last_id, method, arguments)) + b"\n"
        if len(unsent) > MAX_LINE_BYTES:
            raise UnexercisedError(f"the request is over the protocol's {MAX_LINE_BYTES >> 20} MB")
        with suppress(BrokenPipeError):  # a crash is detected when the server's output ends
            while unsent:
                unsent = unsent[os.write(self._request_descriptor, unsent) :]
        return self._read_line(method)

    def _read_line(self, method: str) -> bytes:
        chunks, size = [self._read_buffer], len(self._read_buffer)
        while b"\n" not in chunks[-1]:
            if self._hello_deadline:
                # After the handshake, the worker's own timeout applies.
                remaining_seconds = max(self._hello_deadline - monotonic(), 0)
                if not select.select([self._reply_descriptor], [], [], remaining_seconds)[0]:
                    raise UsageError(
                        f"no answer to hello in {HELLO_TIMEOUT_SECONDS} s: flush each line"
                    )
            if not (chunk := os.read(self._reply_descriptor, 2**16)):
                self._handle_end_of_output()
            if (size := size + len(chunk)) > MAX_LINE_BYTES:
                raise UsageError(
                    f"the reply to {method} is over {MAX_LINE_BYTES >> 20} MB with no line end"
                )
            chunks.append(chunk)
        line, _, self._read_buffer = b"".join(chunks).partition(b"\n")
        return line

    def _handle_end_of_output(self) -> NoReturn:
        """Exit with the server's status, so that its crash is reported as the worker's crash."""
        try:
            status = self._process.wait(0.5)
        except subprocess.TimeoutExpired:
            raise UsageError(
                f"{self._command_line} closed its output, but is still running"
            ) from None
        if self._hello_deadline:
            raise UsageError(
                f"{self._command_line} {describe_exit(status)} before it answered hello"
            )
        exit_with_status(status)
