"""Calls from the nodes of ONNX models, from which the search starts."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from opconform.adapters.onnxruntime.ops import schemas
from opconform.adapters.onnxruntime.ops.definitions import (
    DTYPE_NAMES,
    STRING,
    NodeDefinition,
    format_operator_name,
)
from opconform.fuzz.operators.calls import INEXACT_DTYPES, Call, Fill, Operand, Value
from opconform.fuzz.operators.contents import make_literal_fill, summarize_values
from opconform.reports.errors import UsageError

_MAX_LITERAL_ELEMENTS = 4096
_MAX_CALLS_PER_OPERATOR = 20
_SYMBOLIC_SIZE = 2
_SAMPLE_STRINGS = ("a sample text",)


def read_examples(paths: Sequence[str], definitions: Mapping[str, NodeDefinition]) -> list[Call]:
    """Return a call for each node of the models in `paths` whose inputs have known shapes."""
    calls: dict[str, list[Call]] = {}
    for path in paths:
        if not (model_calls := [*_list_calls(_load_model(path), definitions)]):
            raise UsageError(f"{path} has no node of a selected operator with known input shapes")
        for call in model_calls:
            calls.setdefault(call.operator, []).append(call)
    return [call for group in calls.values() for call in group[:_MAX_CALLS_PER_OPERATOR]]


def _load_model(path: str) -> onnx.ModelProto:
    try:
        return onnx.shape_inference.infer_shapes(onnx.load(path, format="protobuf"))
    except (DecodeError, OSError, onnx.shape_inference.InferenceError) as error:
        raise UsageError(f"--examples takes an ONNX model, which {path} is not: {error}") from None


def _list_calls(
    model: onnx.ModelProto, definitions: Mapping[str, NodeDefinition]
) -> Iterator[Call]:
    graph = model.graph
    declared = (*graph.input, *graph.value_info, *graph.output)
    values = {item.name: _convert_type(item.type.tensor_type) for item in declared}
    values |= {tensor.name: _convert_tensor(tensor) for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            values[node.output[0]] = _convert_tensor(node.attribute[0].t)
        definition = definitions.get(format_operator_name(node.domain, node.op_type))
        if definition and all(values.get(name) is not None for name in node.input if name):
            yield _convert_node(node, definition, values)


def _convert_node(node: Any, definition: NodeDefinition, values: Mapping[str, Any]) -> Call:
    arguments: dict[str, Value] = {}
    for index, formal in enumerate(definition.inputs[: len(node.input)]):
        if formal.arity == "Variadic":
            items = tuple([values[name] for name in node.input[index:]])
            arguments[schemas.get_input_name(formal)] = items
        elif node.input[index]:
            arguments[schemas.get_input_name(formal)] = values[node.input[index]]
    given = {proto.name: onnx.helper.get_attribute_value(proto) for proto in node.attribute}
    for attribute in definition.attributes:
        if attribute.name in given and attribute.type_name in schemas.ATTRIBUTE_KINDS:
            is_tensor = attribute.type_name == "TENSOR"
            convert = _convert_tensor if is_tensor else schemas.convert_attribute_value
            name = schemas.get_attribute_name(definition, attribute)
            arguments[name] = convert(given[attribute.name])
    for index, formal in enumerate(definition.outputs):
        if formal.arity == "Optional":
            arguments[schemas.get_output_option(formal)] = any(node.output[index : index + 1])
        elif formal.arity == "Variadic":
            arguments[schemas.OUTPUT_COUNT] = len(node.output) - index
    return Call(definition.name, arguments)


def _convert_type(tensor_type: Any) -> Value:
    dtype = DTYPE_NAMES.get(tensor_type.elem_type)
    if dtype == STRING:
        return _SAMPLE_STRINGS
    if not (dtype and tensor_type.HasField("shape")):
        return None
    sizes = [dim.dim_value or _SYMBOLIC_SIZE for dim in tensor_type.shape.dim]
    return Operand(dtype, tuple(sizes), Fill() if dtype in INEXACT_DTYPES else Fill("whole", 0, 2))


def _convert_tensor(tensor: Any) -> Value:
    if not (dtype := DTYPE_NAMES.get(tensor.data_type)):
        return None
    array = numpy_helper.to_array(tensor)
    if dtype == STRING:
        return tuple(array.ravel().tolist())
    numbers = array.astype(float if dtype in INEXACT_DTYPES else int)
    make_fill = make_literal_fill if array.size <= _MAX_LITERAL_ELEMENTS else summarize_values
    return Operand(dtype, array.shape, make_fill(numbers))
