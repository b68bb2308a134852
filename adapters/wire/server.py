"""A wire server for any Python adapter."""

import gc
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import filterfalse
from typing import Any, BinaryIO

import msgspec

from opconform.adapters.wire import messages
from opconform.adapters.wire.messages import (
    MAX_LINE_BYTES,
    PIPELINING,
    PROTOCOL_VERSION,
    Hello,
    encode,
)
from opconform.conformance.errors import AbortedError, RefusedError
from opconform.conformance.methods import (
    CAPABILITIES,
    ContractMethod,
    Dialects,
    get_contract_methods,
)
from opconform.fuzz.rule import UnexercisedError
from opconform.fuzz.workers.child_process import check_fork_safety, describe_error
from opconform.fuzz.workers.forked import exit_with_status
from opconform.reports.bounded_json import MAX_DEPTH, JsonError, check_bounds, decode_json
from opconform.reports.errors import UsageError


class _Request(msgspec.Struct, gc=False):
    """A `WireRequest` whose arguments are decoded later, by the types of its method."""

    id: int
    method: str
    arguments: msgspec.Raw


_decode_request = msgspec.json.Decoder(_Request).decode
_OUTCOMES = {AbortedError: "aborted", RefusedError: "refused", UnexercisedError: "unexercised"}


def serve_target(
    import_adapter: Callable[[], Callable[[], Any]], wrap_adapter: Callable[[Any], Any], name: str
) -> None:
    """Handle the requests on standard input until it ends. `name` is the target's default name."""
    # Redirect the standard streams, so that the target cannot corrupt the protocol.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    with _report_load_error(name):
        create_adapter = import_adapter()
    run_session = partial(
        handle_requests, lambda: wrap_adapter(create_adapter()), name, requests, replies
    )
    if check_fork_safety(create_adapter, 1):
        _fork_sessions(run_session)
    else:
        run_session()


def _fork_sessions(run_session: Callable[..., int | None]) -> None:
    """Serve in a new child process after each `restart`. Only the last child returns."""
    get_contract_methods()  # cached for every child
    gc.freeze()
    restart_id = None
    while True:
        reader, writer = os.pipe()
        if not (pid := os.fork()):
            os.close(reader)
            if (restart_id := run_session(can_restart=True, restart_id=restart_id)) is None:
                return
            os.write(writer, b"%d" % restart_id)
            sys.stderr.flush()
            os._exit(0)
        os.close(writer)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        os.set_blocking(reader, False)  # a process that the target started may hold `writer`
        with os.fdopen(reader, "rb", buffering=0) as pipe:
            if not (text := pipe.read()):
                exit_with_status(status)
        restart_id = int(text)


@contextmanager
def _report_load_error(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise UsageError(f"cannot load the target {name}: {describe_error(error)}") from None


def handle_requests(
    create_target: Callable[[], Any],
    name: str,
    requests: BinaryIO,
    replies: BinaryIO,
    can_restart: bool = False,
    restart_id: int | None = None,
) -> int | None:
    """Serve `requests` until they end, or until a `restart`, whose id is then returned.

    `restart_id` is the id of the `restart` that has ended the previous call, and is answered first.
    `replies` must be unbuffered.
    """
    features = [PIPELINING, "restart"] if can_restart else [PIPELINING]
    with _report_load_error(name):
        server = _WireServer(create_target(), name, features)
    if restart_id is not None:
        replies.write(server.handle_request(_Request(restart_id, "restart", msgspec.Raw(b"[]"))))
    lines = iter(partial(requests.readline, MAX_LINE_BYTES + 1), b"")
    for line in filterfalse(bytes.isspace, lines):
        request = _parse_request(line)
        if request.method == "restart" and can_restart:
            return request.id
        reply = server.handle_request(request)
        while reply:
            reply = reply[replies.write(reply) :]
    return None


def _parse_request(line: bytes) -> _Request:
    if len(line) > MAX_LINE_BYTES:
        raise UsageError(f"a request is over {MAX_LINE_BYTES >> 20} MB with no line end")
    try:
        if len(line) > MAX_DEPTH:
            check_bounds(line)
        return decode_json(line, _decode_request)
    except JsonError as error:
        raise UsageError(f"a line is not a valid request: {error}") from None


@cache
def _get_tuple_decoder(method: str, argument_count: int) -> Callable[[Any], Sequence[Any]]:
    types = messages.get_wire_method(method).get_argument_types(argument_count)
    return msgspec.json.Decoder(tuple.__class_getitem__(tuple(types))).decode


def _build_argument_decoder(method: ContractMethod) -> Callable[[Any], Sequence[Any]]:
    if not method.variadic_type:
        return _get_tuple_decoder(method.name, len(method.parameters))
    split_array = msgspec.json.Decoder(list[msgspec.Raw]).decode
    return lambda text: _get_tuple_decoder(method.name, len(split_array(text)))(text)


class _Handler(msgspec.Struct):
    decode_arguments: Callable[[Any], Sequence[Any]]
    function: Callable[..., Any]
    is_registration: bool


class _WireServer:
    def __init__(self, target: Any, name: str, features: list[str]) -> None:
        self._target = target
        self._undo_functions: dict[int, Callable[[], object]] = {}
        self._handlers: dict[str, _Handler] = {}
        self._extra_fields = b""
        """The end of the current reply, after its outcome."""
        is_backend = hasattr(target, "list_operators")
        methods = messages.get_wire_methods() if is_backend else get_contract_methods()
        names = [name for name, method in methods.items() if method.suite]
        method_names = [
            attribute
            for attribute in (*names, *CAPABILITIES, "lacks")
            if getattr(target, attribute, None)
        ]
        dialects = {
            attribute: getattr(target, attribute, None) for attribute in Dialects.__struct_fields__
        }
        self._hello = Hello(
            protocol=PROTOCOL_VERSION,
            name=str(getattr(target, "name", "") or name),
            version=str(getattr(target, "version", "")),
            variant=str(getattr(target, "variant", "")),
            methods=[*method_names, *features],
            dialects=Dialects(
                **{attribute: dialect for attribute, dialect in dialects.items() if dialect}
            ),
        )

    def handle_request(self, request: _Request) -> bytes:
        """Return the reply line for `request`."""
        self._extra_fields = b""
        try:
            handler = self._handlers.get(request.method) or self._add_handler(request.method)
            answer = handler.function(*handler.decode_arguments(request.arguments))
            if handler.is_registration:
                self._undo_functions[request.id], answer = answer, None
            line = b'{"id":%d,"answer":%b%b}\n' % (request.id, encode(answer), self._extra_fields)
            if len(line) > MAX_LINE_BYTES:
                raise UnexercisedError(
                    f"the reply is over the protocol's {MAX_LINE_BYTES >> 20} MB"
                )
            return line
        except Exception as error:
            outcome, message = self._classify_error(error)
            message = message.encode(errors="backslashreplace").decode()
            fields = request.id, outcome.encode(), encode(message), self._extra_fields
            return b'{"id":%d,"%b":%b%b}\n' % fields

    def _classify_error(self, error: Exception) -> tuple[str, str]:
        """Return the outcome and the message of the reply that reports `error`."""
        for error_type, outcome in _OUTCOMES.items():
            if isinstance(error, error_type):
                return outcome, str(error)
        if self._is_runtime_crash(error):
            return "crashed", f"{type(error).__name__}: {error}"
        return "error", describe_error(error)

    def _is_runtime_crash(self, error: Exception) -> bool:
        raised_by_runtime = getattr(self._target, "raised_by_runtime", lambda _: False)
        return isinstance(error, MemoryError | RecursionError) or bool(raised_by_runtime(error))

    def _add_handler(self, name: str) -> _Handler:
        method = messages.find_wire_method(name)
        if not method or name not in ("hello", "release", *self._hello.methods):
            raise UsageError(f"the target has no method {name}")
        function: Any = {
            "hello": self._greet,
            "restart": self._warm_up,
            "release": self._release,
            "reset": self._reset,
            "register_legacy": self._register_legacy,
        }.get(name) or getattr(self._target, name)
        if method.suite == "ops":
            from opconform.adapters.wire.backend_methods import get_backend_methods

            function = partial(get_backend_methods()[name].call_local, function)
        handler = _Handler(_build_argument_decoder(method), function, method.is_registration)
        self._handlers[name] = handler
        return handler

    def _warm_up(self) -> None:
        getattr(self._target, "warm_up", lambda: None)()  # while no case is being timed

    def _greet(self, _protocol: int) -> Hello:
        self._warm_up()
        return self._hello

    def _release(self, registration_id: int) -> None:
        # A pipelining client releases a registration before it knows that it was rejected.
        if undo := self._undo_functions.pop(registration_id, None):
            undo()

    def _reset(self) -> None:
        self._undo_functions.clear()
        self._target.reset()

    def _register_legacy(self, links: Sequence[tuple[str, str]]) -> Any:
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                return self._target.register_legacy(links)
            finally:
                if any(issubclass(warning.category, DeprecationWarning) for warning in caught):
                    self._extra_fields = b',"deprecated":true'
