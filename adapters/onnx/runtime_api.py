"""Calls into ONNX, shared by the adapter and its reproducers."""

import re
from typing import Any

import onnx

REJECTION_ERRORS = (onnx.defs.SchemaError, onnx.checker.ValidationError)


def make_single_node_model(imports: Any, node: Any, types: Any, ir_version: int = 10) -> Any:
    """Wrap `node` in a model. `types` covers its inputs, then any number of its outputs."""
    values = [onnx.ValueInfoProto(name=name) for name in [*node.input, *node.output]]
    for value, value_type in zip(values, types, strict=False):
        value.type.CopyFrom(value_type)
    inputs, outputs = values[: len(node.input)], values[len(node.input) :]
    graph = onnx.GraphProto(name="g", node=[node], input=inputs, output=outputs)
    opsets = [onnx.OperatorSetIdProto(domain=domain, version=opset) for domain, opset in imports]
    return onnx.ModelProto(ir_version=ir_version, opset_import=opsets, graph=graph)


def make_wrong_arity_model(
    imports: Any, domain: str, name: str, input_count: int = 0, output_count: int = 1
) -> Any:
    """Return a model whose node has an invalid arity, so that the error names the schema."""
    inputs = [f"x{index}" for index in range(input_count)]
    outputs = [f"y{index}" for index in range(output_count)]
    node = onnx.NodeProto(op_type=name, domain=domain, input=inputs, output=outputs)
    scalar_type = onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [])
    return make_single_node_model(imports, node, [scalar_type] * (input_count + output_count))


def parse_schema_version(error: Exception) -> int | None:
    """Return the since-version of the schema that `error` names, if it is an arity error."""
    # Such an error contains text like "schema(::Relu:14) has input size 0".
    match = re.search(r"schema\(.*?:(\d+)\) has (in|out)put size", str(error))
    return int(match[1]) if match else None


def list_schemas() -> list[tuple[str, str, int, bool]]:
    return [
        (schema.domain, schema.name, schema.since_version, schema.deprecated)
        for schema in onnx.defs.get_all_schemas_with_history()
    ]


def newest_opsets() -> dict[str, int]:
    return {domain: newest for domain, (_, newest) in onnx.defs.C.schema_version_map().items()}


def find_schema(domain: str, name: str, opset: int) -> int | None:
    try:
        return onnx.defs.get_schema(name, opset, domain).since_version
    except onnx.defs.SchemaError:
        return None


def bind_node(imports: Any, domain: str, name: str) -> int:
    try:
        onnx.checker.check_model(make_wrong_arity_model(imports, domain, name))
    except onnx.checker.ValidationError as error:
        if since_version := parse_schema_version(error):
            return since_version
        raise
    return 0  # the node was accepted without being checked against a schema


def find_registered(schemas: Any, request: Any) -> int | None:
    onnx.defs.has("Relu")  # loads the built-in schemas
    registered_schemas = []
    try:
        for domain, name, since_version in schemas:
            onnx.defs.register_schema(onnx.defs.OpSchema(name, domain, since_version))
            registered_schemas.append((name, since_version, domain))
        return find_schema(*request)
    finally:
        for schema in registered_schemas:
            onnx.defs.deregister_schema(*schema)


def register_first(schema: Any, looks_first: bool) -> bool:
    """Register `schema`. With `looks_first`, a lookup loads the built-in schemas beforehand."""
    domain, name, since_version = schema
    if looks_first:
        onnx.defs.has("Relu")
    onnx.defs.register_schema(onnx.defs.OpSchema(name, domain, since_version))
    return True
