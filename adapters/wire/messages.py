"""The message types of the wire protocol."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType

from opconform.conformance.methods import ContractMethod, Dialects, get_contract_methods

PROTOCOL_VERSION = 1
MAX_LINE_BYTES = 2**24
PIPELINING = "pipelining"
"""Listed among the methods of a server that may be sent requests before its earlier replies."""
encode = msgspec.json.Encoder().encode


class WireRequest(Struct, gc=False):
    id: int
    method: str
    arguments: Sequence[Any]


class WireReply(Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """A reply has the id of its request, and exactly one outcome."""

    id: int
    answer: Raw = Raw()
    refused: str | UnsetType = UNSET
    aborted: str | UnsetType = UNSET
    unexercised: str | UnsetType = UNSET
    crashed: str | UnsetType = UNSET
    error: str | UnsetType = UNSET
    deprecated: bool = False


OUTCOMES = {
    "refused": "The runtime cleanly rejected the input.",
    "aborted": "The runtime would have ended the process on a failed assertion.",
    "unexercised": "The runtime cannot represent the case, so it is discarded.",
    "crashed": "The runtime failed without rejecting the input, and the server still runs.",
    "error": "An error in the server itself, which is not attributed to the runtime.",
}


class Hello(Struct, kw_only=True, forbid_unknown_fields=True):
    """The answer to the first request."""

    protocol: int
    name: str
    version: str = ""
    variant: str = ""
    methods: list[str]
    dialects: Dialects = Dialects()


PROTOCOL_METHODS = {
    method.name: method
    for method in (
        ContractMethod("hello", "", {"protocol": int}, None, Hello, "The first request."),
        ContractMethod(
            "release", "", {"id": int}, None, None, "Undo the request that had this id."
        ),
        ContractMethod("restart", "", {}, None, None, "Return to the state after `hello`."),
        ContractMethod(
            "lacks", "", {"method": str}, None, str | None, "Why it cannot run here, or null."
        ),
    )
}


@cache
def get_wire_methods() -> dict[str, ContractMethod]:
    from opconform.adapters.wire.backend_methods import get_backend_methods

    backend_methods = {name: method.signature for name, method in get_backend_methods().items()}
    return PROTOCOL_METHODS | get_contract_methods() | backend_methods


def find_wire_method(name: str) -> ContractMethod | None:
    """Look up `name`. Only the methods of an operator backend import NumPy, which is slow."""
    method = PROTOCOL_METHODS.get(name) or get_contract_methods().get(name)
    return method or get_wire_methods().get(name)


def get_wire_method(name: str) -> ContractMethod:
    method = find_wire_method(name)
    assert method, name
    return method


def get_answer_type(method: ContractMethod) -> Any:
    """Return the type of the answer. A registration answers null; `release` takes its id."""
    return None if method.is_registration else method.return_type
