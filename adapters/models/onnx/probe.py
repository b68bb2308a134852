"""Loads a single node in ONNX Runtime, to find the function bodies that its schemas omit."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

from opconform.adapters.models.model import OptimizationOptions
from opconform.adapters.models.onnx.optimizer import run_optimizer
from opconform.adapters.models.onnx.value_types import ValueTypes, encode_type

_IR_VERSION = 10
_UPCAST_NAME_PREFIX = "InsertedPrecisionFreeCast_"


def probe_function_body(
    node: NodeProto, inputs: ValueTypes, opsets: Mapping[str, int]
) -> FunctionProto | None:
    """Return the body that the runtime expands `node` to, or None if it keeps the node.

    `inputs` are the node's input types. Raise `UnreadableModelError` if the node does not load.
    """
    model = ModelProto(ir_version=_IR_VERSION, graph=GraphProto(name="probe", node=[node]))
    for domain, version in opsets.items():
        model.opset_import.add(domain="" if domain == "ai.onnx" else domain, version=version)
    probe_node = model.graph.node[0]
    probe_node.ClearField("name")  # it may be any bytes
    probe_node.input[:] = [f"input{index}" if name else "" for index, name in enumerate(node.input)]
    probe_node.output[:] = [
        f"output{index}" if name else "" for index, name in enumerate(node.output)
    ]
    for name, value_type in zip(probe_node.input, inputs, strict=True):
        if name:
            model.graph.input.add(name=name, type=encode_type(value_type))
    for name in filter(None, probe_node.output):
        model.graph.output.add(name=name)
    with TemporaryDirectory(prefix="opconform-") as directory:
        path = Path(directory, "probe.onnx")
        path.write_bytes(model.SerializeToString())
        (saved_path,) = run_optimizer(path, OptimizationOptions("disable"), Path(directory))
        graph = ModelProto.FromString(saved_path.read_bytes()).graph
    if any(saved_node.op_type == node.op_type for saved_node in graph.node):
        return None
    return _convert_to_function(graph, probe_node)


def _convert_to_function(graph: GraphProto, call: NodeProto) -> FunctionProto:
    """Convert `graph` to a function with the inputs and outputs of `call`.

    The float16 casts are removed, because their positions depend on the rest of the model.
    """
    cast_inputs = {
        node.output[0]: node.input[0]
        for node in graph.node
        if node.name.startswith(_UPCAST_NAME_PREFIX)
    }
    body = FunctionProto(
        input=call.input, output=[cast_inputs.get(name, name) for name in call.output]
    )
    for tensor in graph.initializer:
        constant = body.node.add(op_type="Constant", output=[tensor.name])
        constant.attribute.add(name="value", t=TensorProto(data_type=tensor.data_type))
    for node in graph.node:
        if not node.name.startswith(_UPCAST_NAME_PREFIX):
            node.input[:] = [cast_inputs.get(name, name) for name in node.input]
            body.node.append(node)
    return body
