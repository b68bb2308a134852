"""The adapter for the installed ONNX."""

import os
from collections.abc import Sequence

import onnx

from opconform.adapters.onnx import runtime_api
from opconform.adapters.runtime_calls import make_adapter_method, write_reproducer
from opconform.conformance.errors import RefusedError
from opconform.fuzz.generators.opset.opsets import Version
from opconform.fuzz.rule import Check
from opconform.fuzz.workers.forked import exit_with_status
from opconform.reference_impl import OpsetDialect

_REJECTED_EXIT_STATUS = 3


class OnnxTarget:
    name = "onnx"
    version = onnx.__version__
    opset_dialect = OpsetDialect(accepts_future_opsets=True)

    list_schemas = make_adapter_method(runtime_api, runtime_api.list_schemas)
    newest_opsets = make_adapter_method(runtime_api, runtime_api.newest_opsets)
    find_schema = make_adapter_method(runtime_api, runtime_api.find_schema)
    bind_node = make_adapter_method(runtime_api, runtime_api.bind_node)
    find_registered = make_adapter_method(runtime_api, runtime_api.find_registered)

    def register_first(self, schema: Version, looks_first: bool) -> bool:
        """Register `schema` in a child process: a process loads the built-in schemas only once."""
        child_pid = os.fork()
        if child_pid == 0:
            status = 1
            try:
                runtime_api.register_first(schema, looks_first)
                status = 0
            except runtime_api.REJECTION_ERRORS:
                status = _REJECTED_EXIT_STATUS
            finally:
                os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
        if status < 0:
            exit_with_status(status)
        if status == _REJECTED_EXIT_STATUS:
            raise RefusedError
        if status:
            raise RuntimeError(f"register_schema raised an unexpected exception for {schema}")
        return True

    def repro(self, checks: Sequence[Check], what: str) -> str:
        return write_reproducer(checks, self, runtime_api)
