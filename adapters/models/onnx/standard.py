"""Function bodies and output type inference of standard operators, from the `onnx` package."""

from collections.abc import Iterable
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, NodeProto

from opconform.adapters.models.onnx.tables import OnnxSchema, find_schema
from opconform.adapters.models.onnx.value_types import (
    ValueType,
    ValueTypes,
    decode_type,
    encode_type,
)

_ONNX_ERRORS = (
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
    RuntimeError,
    ValueError,
    IndexError,
    TypeError,  # protobuf gives a name that is not UTF-8 as bytes
)


def is_defined(schema: OnnxSchema) -> bool:
    """Return whether the ONNX standard defines `schema`, which is otherwise a runtime extension."""
    return _find_definition(schema) is not None


def has_body(schema: OnnxSchema, opset: int) -> bool:
    """Return whether the runtime can expand `schema` to a function body at `opset`.

    It does not use a static body if an operator in that body has a newer version.
    """
    definition = _find_definition(schema)
    if not definition or (version := _find_body_version(definition, opset)) is None:
        return False
    if version not in definition.function_opset_versions:
        return True
    body = FunctionProto.FromString(definition.get_function_with_opset_version(version))
    body_operators = {node.op_type for node in body.node if node.domain == definition.domain}
    body_schemas = (find_schema(schema.domain, operator, opset) for operator in body_operators)
    return all(body_schema and body_schema.since <= version for body_schema in body_schemas)


def build_function_body(
    schema: OnnxSchema, opset: int, node: NodeProto, inputs: ValueTypes
) -> FunctionProto:
    """Return the body of `node`, which is empty if it depends on an unknown type or shape."""
    definition = _find_definition(schema)
    version = _find_body_version(definition, opset)
    try:
        if version in definition.function_opset_versions:
            body = definition.get_function_with_opset_version(version)
        else:
            types = [encode_type(value_type).SerializeToString() for value_type in inputs]
            build_body = definition.get_context_dependent_function_with_opset_version
            body = build_body(version, node.SerializeToString(), types)
    except _ONNX_ERRORS:
        return FunctionProto()
    function = FunctionProto.FromString(body)
    function.attribute_proto.extend(_get_default_attributes(definition))
    return function


def infer_output_types(schema: OnnxSchema, node: NodeProto, inputs: ValueTypes) -> list[ValueType]:
    """Infer the output types of `node`, including those that depend on an attribute."""
    definition = _find_definition(schema)
    types = {
        name: encode_type(value_type)
        for name, value_type in zip(node.input, inputs, strict=True)
        if name
    }
    try:
        inferred = (
            onnx.shape_inference.infer_node_outputs(definition, node, types) if definition else {}
        )
    except _ONNX_ERRORS:
        inferred = {}
    return [decode_type(inferred[name]) if name in inferred else None for name in node.output]


def _find_definition(schema: OnnxSchema) -> Any:
    """Return the `OpSchema` for `schema`, or None. Its type stubs omit function bodies."""
    domain = "" if schema.domain == "ai.onnx" else schema.domain
    if onnx.defs.has(schema.operator, schema.since, domain):
        return onnx.defs.get_schema(schema.operator, schema.since, domain)
    return None


def _find_body_version(definition: Any, opset: int) -> int | None:
    versions = [
        *definition.function_opset_versions,
        *definition.context_dependent_function_opset_versions,
    ]
    return max((version for version in versions if version <= opset), default=None)


def _get_default_attributes(definition: Any) -> Iterable[AttributeProto]:
    return (
        attribute.default_value
        for attribute in definition.attributes.values()
        if attribute.default_value.name
    )
