"""`exec:COMMAND`: an adapter whose methods send requests to a wire server."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import asdict

from opconform.adapters.wire.client import WireClient
from opconform.adapters.wire.messages import PIPELINING, Hello, get_wire_method
from opconform.adapters.wire.replies import CrashedError
from opconform.conformance.methods import CAPABILITIES
from opconform.conformance.tensor.dlpack.contract import DLPACK_METHODS
from opconform.fuzz.workers.heartbeat import suspend_timeout


class WireTarget:
    unavailable_methods = dict.fromkeys(
        DLPACK_METHODS, "DLPack passes pointers, so it needs a Python adapter, not the wire"
    ) | {
        "is_thread_safe": "a server handles one request at a time, so threads need a Python adapter"
    }
    is_third_party = True

    def __init__(self, command: list[str], hello: Hello) -> None:
        self._command = command
        self.name, self.version, self.variant = hello.name, hello.version, hello.variant
        vars(self).update(asdict(hello.dialects))
        self._client: WireClient | None = None
        self._can_restart = "restart" in hello.methods
        self._restart_id = 1
        """The id of the request after which the server was in its initial state."""
        for name in {*hello.methods} - {"restart", PIPELINING}:
            setattr(self, name, True if name in CAPABILITIES else self._bind_method(name))

    def _bind_method(self, name: str) -> Callable[..., Any]:
        method = get_wire_method(name)
        if method.suite == "ops":
            from opconform.adapters.wire.backend_methods import get_backend_methods

            return partial(get_backend_methods()[name].call_remote, self._call_method)
        return partial(self._register if method.is_registration else self._call_method, name)

    def _get_client(self) -> WireClient:
        """Return the client of this process. A forked child starts a server of its own."""
        if self._client is None or self._client.parent_pid != os.getpid():
            with suspend_timeout():
                self._client = WireClient(self._command)
        return self._client

    def warm_up(self) -> None:
        self._get_client()

    def restart(self) -> bool:
        """Return the server to its initial state. Return False if it must be replaced instead."""
        if self._client is None or self._client.last_id == self._restart_id:
            return True
        if self._can_restart:
            self._client.call_method("restart")
            self._restart_id = self._client.last_id
        return self._can_restart

    def raised_by_runtime(self, error: Exception) -> bool:
        return isinstance(error, CrashedError)

    def _call_method(self, method: str, *arguments: Any) -> Any:
        return self._get_client().call_method(method, *arguments)

    def _register(self, method: str, *arguments: Any) -> Callable[[], object]:
        self._get_client().call_method(method, *arguments)
        return partial(self._call_method, "release", self._get_client().last_id)
