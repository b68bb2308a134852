"""Decodes a reply line to its answer, or raises the exception that its outcome stands for."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import msgspec
from msgspec import UNSET

from opconform.adapters.wire import messages
from opconform.adapters.wire.messages import OUTCOMES, PROTOCOL_VERSION, Hello, WireReply
from opconform.conformance.errors import AbortedError, RefusedError
from opconform.fuzz.rule import UnexercisedError
from opconform.reports.bounded_json import MAX_DEPTH, JsonError, check_bounds, decode_json
from opconform.reports.errors import UsageError

_decode_reply = msgspec.json.Decoder(WireReply).decode


class CrashedError(Exception):
    """The server reports that its runtime failed."""


class _ProtocolVersion(msgspec.Struct):
    protocol: int


_EXCEPTION_BY_OUTCOME: dict[str, type[Exception]] = {
    "refused": RefusedError,
    "aborted": AbortedError,
    "unexercised": UnexercisedError,
    "crashed": CrashedError,
    "error": UsageError,
}


def read_reply(line: bytes, request_id: int, method: str) -> Any:
    try:
        if len(line) > MAX_DEPTH:
            check_bounds(line)
        # Most replies have an answer and nothing else, which one typed pass decodes.
        if b'"answer"' in line and method != "hello":
            try:
                reply = _get_answer_decoder(method)(line)
                if reply.id == request_id:
                    return reply.answer
            except (msgspec.DecodeError, UnicodeError):
                pass
        answer = _extract_answer(line, request_id)
        if method == "hello":
            _check_protocol(answer)
        return decode_json(answer, _get_decoder(method))
    except JsonError as error:
        excerpt = line[:200].decode(errors="replace")
        raise UsageError(
            f"the reply to {method} breaks the protocol ({error}): {excerpt}"
        ) from None


def read_hello(line: bytes, request_id: int) -> Hello:
    try:
        hello: Hello = read_reply(line, request_id, "hello")
    except (RefusedError, AbortedError, UnexercisedError, CrashedError) as error:
        raise UsageError(f"its answer to hello is wrong: {error}") from None
    return hello


def _extract_answer(line: bytes, request_id: int) -> bytes:
    reply = decode_json(line, _decode_reply)
    if reply.id != request_id:
        raise JsonError(f"the id should be {request_id}")
    if reply.deprecated:
        warnings.warn("the runtime says that this is deprecated", DeprecationWarning, stacklevel=1)
    outcomes = [name for name in OUTCOMES if getattr(reply, name) is not UNSET]
    expected_outcome_count = 0 if reply.answer else 1
    if len(outcomes) != expected_outcome_count:
        raise JsonError(f"it needs exactly one of answer, {', '.join(OUTCOMES)}")
    if outcomes:
        raise _EXCEPTION_BY_OUTCOME[outcomes[0]](getattr(reply, outcomes[0]))
    return bytes(reply.answer)


def _check_protocol(answer: bytes) -> None:
    """Check the version in `answer` first, since another version may have other fields."""
    version = decode_json(answer, msgspec.json.Decoder(_ProtocolVersion).decode).protocol
    if version != PROTOCOL_VERSION:
        raise UsageError(f"it speaks protocol {version}, and this opconform {PROTOCOL_VERSION}")


@cache
def _get_decoder(method: str) -> Callable[[bytes], Any]:
    return msgspec.json.Decoder(messages.get_answer_type(messages.get_wire_method(method))).decode


@cache
def _get_answer_decoder(method: str) -> Callable[[bytes], Any]:
    fields = [
        ("id", int),
        ("answer", messages.get_answer_type(messages.get_wire_method(method))),
    ]
    reply_type = msgspec.defstruct("Answer", fields, forbid_unknown_fields=True, gc=False)
    return msgspec.json.Decoder(reply_type).decode
