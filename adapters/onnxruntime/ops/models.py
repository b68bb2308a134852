"""The serialized one-node model of a call."""

from collections.abc import Collection
from typing import Any

import onnx
from onnx import helper, numpy_helper

from opconform.adapters.onnxruntime.ops.definitions import Attribute
from opconform.adapters.onnxruntime.ops.nodes import Node, NodeInput
from opconform.fuzz.rule import UnexercisedError

IR_VERSION = 10
FUNCTION_DOMAIN = "body"
DEFAULT_OPSET = 17
_SCALAR_FIELDS = {"INT": "i", "FLOAT": "f", "STRING": "s"}
_ATTRIBUTE_TYPES = dict(onnx.AttributeProto.AttributeType.items())


def build_model(node: Node, constants: Collection[str] = ()) -> onnx.ModelProto:
    """Return the model of `node`, in which the inputs named in `constants` are initializers."""
    definition, model = node.definition, onnx.ModelProto(ir_version=IR_VERSION)
    model.opset_import.add(domain=definition.domain, version=definition.opset)
    if definition.domain:  # for the nodes that the runtime inserts, such as casts
        model.opset_import.add(domain="", version=DEFAULT_OPSET)
    graph = model.graph
    graph.name = "graph"
    proto = graph.node.add(
        op_type=definition.op_type,
        domain=definition.domain,
        input=node.input_names,
        output=node.output_names,
    )
    for attribute, value in node.attributes:
        _add_attribute(proto, attribute, value)
    for item in node.inputs:
        if item.name in constants and not isinstance(item.value, list):
            graph.initializer.append(numpy_helper.from_array(item.value, item.name))
        else:
            _set_type(graph.input.add(name=item.name).type, item, node.declares_shapes)
    for name in node.output_slots:
        graph.output.add(name=name)
    return model


def _add_attribute(node: onnx.NodeProto, attribute: Attribute, value: Any) -> None:
    type_name = attribute.type_name
    proto = node.attribute.add(name=attribute.name, type=_ATTRIBUTE_TYPES[type_name])
    if type_name == "TENSOR":
        proto.t.CopyFrom(numpy_helper.from_array(value))
    elif type_name in _SCALAR_FIELDS:
        setattr(proto, _SCALAR_FIELDS[type_name], _encode_item(value))
    else:
        getattr(proto, type_name.lower()).extend(map(_encode_item, value))


def _encode_item(value: Any) -> Any:
    return value.encode() if isinstance(value, str) else value


def _set_type(proto: onnx.TypeProto, item: NodeInput, declares_shape: bool) -> None:
    if isinstance(item.value, list):
        proto.sequence_type.elem_type.tensor_type.elem_type = item.element_type
        return
    proto.tensor_type.elem_type = item.element_type
    if declares_shape:
        shape = proto.tensor_type.shape
        shape.SetInParent()
        for size in item.value.shape:
            shape.dim.add(dim_value=size)


def add_rank_outputs(model: onnx.ModelProto, names: Collection[str]) -> None:
    """Add the `Shape` of each output in `names`, whose inferred size is that output's rank.

    The Python API gives the same shape for a scalar as for a tensor of unknown rank.
    """
    for name in names:
        model.graph.node.add(op_type="Shape", input=[name], output=[f"{name}_shape"])
        model.graph.output.add(name=f"{name}_shape")


def add_default_attributes(node: Node) -> None:
    """Make the defaults of `node` explicit, as a function body has none of its own."""
    given_names = {attribute.name for attribute, _ in node.attributes}
    for attribute in node.definition.attributes:
        if attribute.default is not None and attribute.name not in given_names:
            node.attributes.append((attribute, attribute.default))


def build_function_model(node: Node) -> onnx.ModelProto:
    """Return the model of `node` with a call of its function body in place of its kernel."""
    add_default_attributes(node)
    definition, model = node.definition, build_model(node)
    schema, (proto,) = definition.function_schema, model.graph.node
    if schema.has_function:
        body = schema.get_function_with_opset_version(definition.opset)
    else:
        types = dict.fromkeys(node.input_names, b"")
        for item in node.inputs:
            _set_type(type_proto := onnx.TypeProto(), item, declares_shape=True)
            types[item.name] = type_proto.SerializeToString()
        try:
            body = schema.get_context_dependent_function_with_opset_version(
                definition.opset, proto.SerializeToString(), [*map(types.get, node.input_names)]
            )
        except (RuntimeError, ValueError, onnx.shape_inference.InferenceError) as error:
            raise UnexercisedError(f"the function body cannot be built: {error}") from None
    function = model.functions.add()
    function.ParseFromString(body)
    if not function.node:
        raise UnexercisedError("the operator has no function body for the call")
    function.domain = proto.domain = FUNCTION_DOMAIN
    model.opset_import.append(helper.make_opsetid(FUNCTION_DOMAIN, 1))
    return model
