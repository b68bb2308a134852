"""The adapter for the installed ONNX Runtime and its CPU provider. `onnx` builds the models."""

from collections.abc import Sequence

import onnxruntime

from opconform.adapters.onnx import runtime_api as onnx_api
from opconform.adapters.onnxruntime import runtime_api, runtime_api_custom_ops
from opconform.adapters.runtime_calls import make_adapter_method, write_reproducer
from opconform.conformance.allowlist.contract import AllowlistDialect
from opconform.fuzz.rule import Check
from opconform.reference_impl import OpsetDialect
from opconform.reference_impl.opset import ranges


class OnnxRuntimeTarget:
    name = "onnxruntime"
    version = str(onnxruntime.__version__)
    opset_dialect = OpsetDialect(missing_import_is_newest=True)
    allowlist_dialect = AllowlistDialect(config_types_accumulate=False)
    copies_between_devices = True

    list_schemas = make_adapter_method(runtime_api, runtime_api.list_schemas)
    newest_opsets = make_adapter_method(runtime_api, runtime_api.newest_opsets)
    find_schema = make_adapter_method(runtime_api, runtime_api.find_schema)
    bind_node = make_adapter_method(runtime_api, runtime_api.bind_node)
    list_kernels = make_adapter_method(runtime_api, runtime_api.list_kernels)
    list_types = make_adapter_method(runtime_api, runtime_api.list_types)
    loads = make_adapter_method(runtime_api, runtime_api.loads)
    config_keeps = make_adapter_method(runtime_api, runtime_api.config_keeps)
    choose_kernel = make_adapter_method(
        runtime_api_custom_ops, runtime_api_custom_ops.choose_kernel
    )

    def repro(self, checks: Sequence[Check], what: str) -> str:
        return write_reproducer(checks, self, ranges, onnx_api, runtime_api, runtime_api_custom_ops)
