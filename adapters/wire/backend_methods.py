"""The methods of `OperatorBackend` as requests of the wire protocol."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, get_type_hints

from opconform.adapters.wire.codec import build_codec
from opconform.conformance.methods import ContractMethod
from opconform.conformance.ops.contract import OperatorBackend
from opconform.reports.errors import UsageError


class BackendMethod:
    """One method of the contract, with the conversions between its values and their wire forms."""

    def __init__(self, function: Callable[..., Any]) -> None:
        codecs = {name: build_codec(hint) for name, hint in get_type_hints(function).items()}
        self._answer_codec = codecs.pop("return")
        self._argument_codecs = [*codecs.values()]
        self.signature = ContractMethod(
            name=function.__name__,
            suite="ops",
            parameters={name: codec.wire_type for name, codec in codecs.items()},
            variadic_type=None,
            return_type=self._answer_codec.wire_type,
            description=" ".join((function.__doc__ or "").split()),
        )

    def call_remote(self, send_request: Callable[..., Any], *arguments: Any) -> Any:
        """In the client, encode `arguments`, pass them to `send_request`, and decode its answer."""
        pairs = zip(self._argument_codecs, arguments, strict=True)
        answer = send_request(self.signature.name, *[codec.encode(value) for codec, value in pairs])
        try:
            return self._answer_codec.decode(answer)
        except ValueError as error:
            raise UsageError(
                f"the reply to {self.signature.name} has an invalid array: {error}"
            ) from None

    def call_local(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """In the server, decode `arguments`, pass them to `function`, and encode its result."""
        pairs = zip(self._argument_codecs, arguments, strict=True)
        return self._answer_codec.encode(function(*[codec.decode(value) for codec, value in pairs]))


@cache
def get_backend_methods() -> dict[str, BackendMethod]:
    """Return the methods by name, except `get_schema`, which the client derives."""
    return {
        name: BackendMethod(function)
        for name, function in vars(OperatorBackend).items()
        if inspect.isfunction(function) and not name.startswith("_") and name != "get_schema"
    }
