"""The definitions of the built-in operators, from the runtime's tables of schemas and kernels."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import onnx
from msgspec.structs import replace

from opconform.adapters.onnxruntime.ops.definitions import (
    Attribute,
    FormalParameter,
    NodeDefinition,
    format_operator_name,
)
from opconform.adapters.onnxruntime.ops.models import build_model
from opconform.adapters.onnxruntime.ops.nodes import build_sample_node
from opconform.adapters.onnxruntime.ops.sessions import CPU_PROVIDER, RUNTIME_ERRORS, SessionFactory
from opconform.adapters.onnxruntime.runtime_api import PYBIND_STATE, get_schema_table
from opconform.fuzz.workers.forked import try_in_fork

_OPEN_END = 2**31 - 1
_MIN_OPSET = 7  # the runtime guarantees no earlier opset of the default domain


def list_operator_keys() -> dict[str, tuple[str, str]]:
    """Return the domain and the type of each operator, by its name."""
    return dict(sorted((format_operator_name(*key), key) for key in get_schema_table()))


class _Kernel(NamedTuple):
    version_range: tuple[int, int]
    type_constraints: dict[str, list[str]]


_KernelTable = dict[tuple[str, str], list[_Kernel]]


def _read_kernel_tables() -> dict[str, _KernelTable]:
    tables: dict[str, _KernelTable] = {}
    for kernel in PYBIND_STATE.get_all_opkernel_def():
        kernels = tables.setdefault(kernel.provider, {})
        entry = _Kernel(kernel.version_range, kernel.type_constraints)
        kernels.setdefault((kernel.domain, kernel.op_name), []).append(entry)
    return tables


@cache
def _get_kernel_tables() -> dict[str, _KernelTable]:
    """Return the kernels by provider. Listing them starts each provider, and crashes with some."""
    return try_in_fork(_read_kernel_tables) or {}


def build_definition(domain: str, op_type: str, provider: str) -> NodeDefinition:
    """Define the operator at its newest version that has a kernel or a usable function body."""
    # A provider that compiles subgraphs registers no kernels, and is offered all of the CPU's.
    tables = _get_kernel_tables()
    table = tables.get(provider) or tables.get(CPU_PROVIDER, {})
    versions = get_schema_table()[domain, op_type]
    current = [versions[key] for key in sorted(versions)[::-1] if not versions[key].deprecated]
    for schema in current:
        version = schema.since_version
        next_version = min((key for key in versions if key > version), default=_OPEN_END)
        opset = version if domain else min(max(version, _MIN_OPSET), next_version - 1)
        kernels = [
            item for item in table.get((domain, op_type), []) if _serves_version(item, version)
        ]
        function_schema = _find_function_schema(domain, op_type, version)
        definition = _convert_schema(schema, opset, kernels)
        if kernels:
            return replace(definition, function_schema=function_schema)
        if (function_schema or not table) and _is_implemented(definition):
            return definition
    schema = current[0] if current else versions[max(versions)]
    reason = f"{provider} has no kernel for it, and it has no function body that loads"
    return replace(_convert_schema(schema, schema.since_version, []), unsupported_reason=reason)


def _serves_version(kernel: _Kernel, version: int) -> bool:
    start, end = kernel.version_range
    return start == version or (end != _OPEN_END and start <= version <= end)


def _is_implemented(definition: NodeDefinition) -> bool:
    """Return whether the CPU has a kernel for a sample node, or for each node of its body."""
    model = build_model(build_sample_node(definition)).SerializeToString()

    def create_session() -> bool:
        try:
            SessionFactory(CPU_PROVIDER, ()).create_session(model)
        except RUNTIME_ERRORS as error:  # any other error is about the sample's own values
            return not isinstance(error, PYBIND_STATE.NotImplemented)
        return True

    return try_in_fork(create_session) is not False


def _find_function_schema(domain: str, op_type: str, version: int) -> Any:
    try:
        schema: Any = onnx.defs.get_schema(op_type, version, domain)
    except onnx.defs.SchemaError:
        return None
    has_body = schema.has_function or schema.has_context_dependent_function
    return schema if has_body and schema.since_version == version else None


def _convert_schema(schema: Any, opset: int, kernels: Sequence[_Kernel]) -> NodeDefinition:
    constraints = [kernel.type_constraints for kernel in kernels]
    attributes = schema.attributes
    return NodeDefinition(
        domain=schema.domain,
        op_type=schema.name,
        opset=opset,
        inputs=tuple(_convert_parameter(item, constraints) for item in schema.inputs),
        outputs=tuple(_convert_parameter(item, []) for item in schema.outputs),
        attributes=tuple(_convert_attribute(attributes[name]) for name in sorted(attributes)),
        description=schema.doc or "",
        has_shape_inference=schema.has_type_and_shape_inference_function,
    )


def _convert_parameter(parameter: Any, constraints: Sequence[Any]) -> FormalParameter:
    """Convert an input or an output, with only the types that some kernel takes."""
    types, variable = frozenset(parameter.types), parameter.typeStr
    kernel_types = {text for constraint in constraints for text in constraint.get(variable, types)}
    if "tensor(float)" in kernel_types:  # the runtime casts around a kernel that lacks float16
        kernel_types.add("tensor(float16)")
    arity = parameter.option.name
    is_tied = arity != "Variadic" or parameter.isHomogeneous
    return FormalParameter(
        parameter.name,
        arity,
        variable if is_tied else "",
        types & kernel_types or types,
        parameter.description,
    )


def _convert_attribute(attribute: Any) -> Attribute:
    proto = onnx.AttributeProto.FromString(attribute._default_value)
    default = onnx.helper.get_attribute_value(proto) if proto.type else None
    type_name = onnx.AttributeProto.AttributeType.Name(int(attribute.type))
    description = attribute.description or _get_attribute_descriptions().get(attribute.name, "")
    return Attribute(attribute.name, type_name, attribute.required, default, description)


@cache
def _get_attribute_descriptions() -> dict[str, str]:
    """Return a description for each name, for the variants of operators that omit theirs."""
    return {
        name: attribute.description
        for _, versions in sorted(get_schema_table().items(), reverse=True)
        for name, attribute in versions[max(versions)].attributes.items()
        if attribute.description
    }
