"""The opset lookup of `onnx.reference`, the Python runtime that ships with ONNX.

It finds a bug: of two imports of a domain the last is used, but onnx.proto requires the highest.
"""

import onnx
from onnx import helper
from onnx.reference import ReferenceEvaluator

from opconform import RefusedError


class OnnxReference:
    name = "onnx.reference"
    version = onnx.__version__

    def bind_node(self, imports, domain, name):
        graph = helper.make_graph(
            [helper.make_node(name, ["x"], ["y"], domain=domain)], "g", [], []
        )
        opsets = [helper.make_opsetid(*opset_import) for opset_import in imports]
        try:
            evaluator = ReferenceEvaluator(helper.make_model(graph, opset_imports=opsets))
            return onnx.defs.get_schema(name, evaluator.opsets[domain], domain).since_version
        except (KeyError, RuntimeError, onnx.defs.SchemaError) as error:
            raise RefusedError(error) from None
