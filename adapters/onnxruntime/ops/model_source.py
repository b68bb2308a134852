"""Python source that builds the one-node model of a call, and a session for it."""

from collections.abc import Collection, Sequence
from math import isfinite
from typing import Any

import numpy as np
import onnx

from opconform.adapters.onnxruntime.ops.models import DEFAULT_OPSET, FUNCTION_DOMAIN, IR_VERSION
from opconform.adapters.onnxruntime.ops.nodes import Node, NodeInput
from opconform.adapters.onnxruntime.ops.sessions import CPU_PROVIDER, FALLBACK_OPTION
from opconform.fuzz.operators.calls import Call, Operand
from opconform.fuzz.operators.contents import RAMP_PERIOD, Array, format_uniform_values

_MAX_SHORT_LITERAL = 64


def format_inputs(node: Node, call: Call, variable: str = "inputs") -> list[str]:
    operands, lines = call.operands, [f"{variable} = {{"]
    for item in node.inputs:
        if isinstance(item.value, list):
            text = f"[{', '.join(map(_format_array, item.value))}]"
        else:
            text = _format_array(item.value, operands[item.slot] if item.slot else None)
        lines.append(f"    {item.name!r}: {text},")
    return [*lines, "}"] if node.inputs else [f"{variable} = {{}}"]


def _format_array(array: Array, operand: Operand | None = None) -> str:
    dtype, shape, items = repr(array.dtype.name), array.shape, array.ravel().tolist()
    if not items:
        return f"np.zeros({shape}, {dtype})"
    if len(set(map(repr, items))) == 1:
        return f"np.full({shape}, {_format_value(items[0], array.dtype)}, {dtype})"
    if operand and array.size > _MAX_SHORT_LITERAL and (formula := _format_formula(operand)):
        return f"({formula}).astype({dtype}).reshape{shape}"
    text = f"np.array({_format_value(items, array.dtype)}, {dtype})"
    return text if array.ndim == 1 else f"{text}.reshape{shape}"


def _format_formula(operand: Operand) -> str:
    fill = operand.fill
    if fill.special_value is not None or np.dtype(operand.dtype).kind != "f":
        return ""
    if fill.kind == "ramp":
        step = (fill.high - fill.low) / RAMP_PERIOD
        return f"{fill.low!r} + np.arange({operand.numel}) % {RAMP_PERIOD} * {step!r}"
    if fill.kind == "uniform":
        return format_uniform_values(fill, operand.numel).replace("numpy.", "np.")
    return ""


def _format_value(value: Any, dtype: Any = np.dtype(float)) -> str:  # noqa: B008
    if isinstance(value, list):
        return f"[{', '.join(_format_value(item, dtype) for item in value)}]"
    if isinstance(value, np.ndarray):
        return f"onnx.numpy_helper.from_array({_format_array(value)})"
    if isinstance(value, float):  # NumPy prints the shortest text that gives the same element
        return str(dtype.type(value)) if isfinite(value) else f"float('{value}')"
    return repr(value)


def format_node(node: Node, variable: str = "node") -> list[str]:
    definition = node.definition
    arguments = [repr(definition.op_type), repr(node.input_names), repr(node.output_names)]
    if definition.domain:
        arguments.append(f"domain={definition.domain!r}")
    lines = []
    for attribute, value in node.attributes:
        if isinstance(value, list) and not value:  # `make_node` cannot infer its type
            attribute_type = f"attr_type=onnx.AttributeProto.{attribute.type_name}"
            empty = f"helper.make_attribute({attribute.name!r}, [], {attribute_type})"
            lines.append(f"{variable}.attribute.append({empty})")
        elif attribute.name.isidentifier():
            arguments.append(f"{attribute.name}={_format_value(value)}")
        else:
            arguments.append(f"**{{{attribute.name!r}: {_format_value(value)}}}")
    return [f"{variable} = helper.make_node({', '.join(arguments)})", *lines]


def format_model(
    node: Node,
    variable: str = "model",
    declares_shapes: bool = False,
    constants: Collection[str] = (),
) -> list[str]:
    """Format the model of the variable `node`, with the inputs in `constants` as initializers."""
    definition, declares_shapes = node.definition, declares_shapes or node.declares_shapes
    variables = [item for item in node.inputs if item.name not in constants]
    declarations = ", ".join(_format_value_info(item, declares_shapes) for item in variables)
    outputs = f"map(helper.make_empty_tensor_value_info, {[*node.output_slots]})"
    arguments = ["[node]", "'graph'", f"[{declarations}]", f"[*{outputs}]"]
    if constants:
        initializer = "onnx.numpy_helper.from_array(inputs[name], name)"
        arguments.append(f"[{initializer} for name in {[*constants]}]")
    opsets = {"": DEFAULT_OPSET} | {definition.domain: definition.opset}
    imports = ", ".join(f"helper.make_opsetid{item!r}" for item in opsets.items())
    return [
        f"graph = helper.make_graph({', '.join(arguments)})",
        f"{variable} = helper.make_model(graph, opset_imports=[{imports}], "
        f"ir_version={IR_VERSION})",
    ]


def _format_value_info(item: NodeInput, declares_shape: bool) -> str:
    element_type = f"onnx.TensorProto.{onnx.TensorProto.DataType.Name(item.element_type)}"
    if isinstance(item.value, list):
        return f"helper.make_tensor_sequence_value_info({item.name!r}, {element_type}, None)"
    shape = list(item.value.shape) if declares_shape else None
    return f"helper.make_tensor_value_info({item.name!r}, {element_type}, {shape})"


def format_function_model(node: Node) -> list[str]:
    """Format `body_model`, which is `model` with a call of the operator's function body."""
    definition = node.definition
    lines = [f"schema = onnx.defs.get_schema({definition.op_type!r}, {definition.opset})"]
    if definition.function_schema.has_function:
        body = f"schema.get_function_with_opset_version({definition.opset})"
    else:
        types = {
            item.name: f"helper.make_tensor_type_proto({item.element_type}, {np.shape(item.value)})"
            for item in node.inputs
        }
        listed = ", ".join(types.get(name, "onnx.TypeProto()") for name in node.input_names)
        lines.append(f"types = [proto.SerializeToString() for proto in [{listed}]]")
        arguments = f"{definition.opset}, node.SerializeToString(), types"
        body = f"schema.get_context_dependent_function_with_opset_version({arguments})"
    return [
        *lines,
        "body_model = onnx.ModelProto.FromString(model.SerializeToString())",
        f"body_model.functions.add().ParseFromString({body})",
        f"body_model.functions[0].domain = body_model.graph.node[0].domain = {FUNCTION_DOMAIN!r}",
        f"body_model.opset_import.append(helper.make_opsetid({FUNCTION_DOMAIN!r}, 1))",
    ]


def format_options(libraries: Sequence[str]) -> list[str]:
    return [
        "options = ort.SessionOptions()",
        "options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL",
        "options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False",
        *[f"options.register_custom_ops_library({library!r})" for library in libraries],
    ]


def format_session(provider: str, model: str = "model") -> list[str]:
    """Format the statements that assign a session for the variable `model` to `session`."""
    line = f"session = ort.InferenceSession({model}.SerializeToString(), options, [{provider!r}])"
    if provider == CPU_PROVIDER:
        return [line]
    return [f"options.add_session_config_entry({FALLBACK_OPTION!r}, '1')", line]
