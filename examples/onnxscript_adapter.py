"""The opsets of ONNX Script (`pip install onnxscript`), and the opset imports of its IR."""

import inspect
from contextlib import ExitStack, suppress
from types import SimpleNamespace
from unittest.mock import patch

import onnx
from onnx.defs import OpSchema, SchemaError, get_all_schemas_with_history, get_schema
from onnx_ir.passes.common import AddDefaultAttributesPass
from onnxscript import __version__, evaluator, ir, values
from onnxscript.onnx_opset import all_opsets

from opconform import OpsetDialect, RefusedError


class OnnxScript:
    name = "onnxscript"
    version = __version__
    opset_dialect = OpsetDialect(accepts_future_opsets=True, binds_deprecated_operators=True)

    def list_schemas(self):
        schemas = get_all_schemas_with_history()
        return [(item.domain, item.name, item.since_version, item.deprecated) for item in schemas]

    def find_schema(self, domain, name, opset):
        """Make a call such as `opset18.Relu(x)`, with an evaluator that returns its version."""
        function = getattr(all_opsets.get((domain, opset), values.Opset(domain, opset)), name, None)
        if function is None:
            return None
        parameters = inspect.getfullargspec(function)
        version_evaluator = SimpleNamespace(eval_op=lambda op, *_: op.op_schema.since_version)
        with evaluator.default_as(version_evaluator):
            return function(**dict.fromkeys(parameters.args[1:] + parameters.kwonlyargs))

    def bind_node(self, imports, domain, name):
        """Run a pass that needs the node's schema, and observe which one it requests."""
        graph = onnx.GraphProto(node=[onnx.NodeProto(op_type=name, domain=domain)])
        opsets = [onnx.helper.make_opsetid(*opset_import) for opset_import in imports]
        model = ir.from_proto(onnx.ModelProto(graph=graph, opset_import=opsets))
        rejections = SchemaError, TypeError  # TypeError is for an opset of more than 32 bits
        with patch("onnx.defs.get_schema", wraps=get_schema) as spy, suppress(*rejections):
            AddDefaultAttributesPass()(model)
            if call := spy.call_args:
                return get_schema(*call.args, **call.kwargs).since_version
        raise RefusedError("the pass found no schema")

    def find_registered(self, schemas, request):
        with ExitStack() as cleanup:
            for domain, name, since in schemas:
                try:
                    onnx.defs.register_schema(OpSchema(name, domain, since))
                except SchemaError as error:
                    raise RefusedError(error) from None
                cleanup.callback(onnx.defs.deregister_schema, name, since, domain)
            return self.find_schema(*request)
