"""Traversal of a model's graphs and functions, to collect the kernels that its nodes require."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from itertools import zip_longest

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, ValueInfoProto

from opconform.adapters.models.model import UnreadableModelError
from opconform.adapters.models.onnx import standard
from opconform.adapters.models.onnx.probe import probe_function_body
from opconform.adapters.models.onnx.tables import (
    RUNTIME_NAME,
    KernelRegistration,
    OnnxSchema,
    find_schema,
    get_latest_opsets,
    is_standard_domain,
    normalize_domain,
)
from opconform.adapters.models.onnx.type_strings import find_type_string
from opconform.adapters.models.onnx.value_types import (
    ValueType,
    ValueTypes,
    decode_type,
    format_tensor_type,
    get_constant_type,
    get_cpp_name,
)
from opconform.reference_impl.oplists.model import KernelRequirement

MAX_DEPTH = 64
MAX_EXPANDED_NODES = 100_000
MAX_PROBES = 200
_NO_KERNEL_ERROR = "NOT_IMPLEMENTED"
_KERNEL_INIT_ERROR = "Exception during initialization"
_FLOAT16 = "tensor(float16)"
_FLOAT32 = "tensor(float)"


@dataclass(frozen=True)
class _Scope:
    types: ChainMap[str, ValueType]
    opsets: Mapping[str, int]
    attributes: Mapping[str, AttributeProto]
    """Inside a function, the attributes of the calling node."""
    depth: int = 0
    is_expanded: bool = False


class KernelCollector:
    """Collects the kernels of a model. Value types decide between a kernel and a function body."""

    def __init__(self, model: ModelProto, has_loaded: bool = False) -> None:
        """Traverse `model`. `has_loaded` means that the runtime saved it, so no node is invalid."""
        self.kernels: set[KernelRequirement] = set()
        self._upcasts_float16 = False
        self.is_upper_bound = False
        """Whether `kernels` may include some that the runtime does not use."""
        self._functions = {
            (normalize_domain(function.domain), function.name, function.overload): function
            for function in model.functions
        }
        self._output_types_by_call: dict[object, ValueTypes] = {}
        self._has_loaded = has_loaded
        self._probed_bodies: dict[object, FunctionProto] = {}
        self._unexpanded_keys: set[object] = set()
        self._expanded_node_count = 0
        self._float32_kernels: set[KernelRequirement] = set()
        # The runtime imports its own domains by default, whatever the model's functions import.
        opsets = get_latest_opsets() | _get_opset_imports(model)
        self._visit_graph(model.graph, _Scope(ChainMap(), opsets, {}), ())
        # To avoid casts, the runtime may also upcast a node that has a float16 kernel.
        if self._upcasts_float16 and self._float32_kernels:
            self.kernels |= self._float32_kernels
            self.is_upper_bound = True

    def _visit_graph(self, graph: GraphProto, outer: _Scope, arguments: ValueTypes) -> ValueTypes:
        types = dict(zip((value.name for value in graph.input), arguments, strict=False))
        types |= _get_declared_types([*graph.input, *graph.value_info, *graph.output])
        for tensor in [*graph.initializer, *(value.values for value in graph.sparse_initializer)]:
            types[tensor.name] = format_tensor_type(tensor.data_type)
        scope = replace(outer, types=outer.types.new_child(types), depth=outer.depth + 1)
        self._visit_nodes(graph.node, scope)
        return [scope.types.get(value.name) for value in graph.output]

    def _visit_function(
        self, function: FunctionProto, node: NodeProto, inputs: ValueTypes, outer: _Scope
    ) -> ValueTypes:
        types: dict[str, ValueType] = dict.fromkeys(function.input, "")
        types |= _get_declared_types(function.value_info) | dict(
            zip(function.input, inputs, strict=False)
        )
        attributes = {
            attribute.name: attribute for attribute in [*function.attribute_proto, *node.attribute]
        }
        # The function is inlined, so the model's imports take precedence.
        opsets = {**_get_opset_imports(function), **outer.opsets}
        scope = _Scope(
            outer.types.new_child(types), opsets, attributes, outer.depth + 1, is_expanded=True
        )
        self._visit_nodes(function.node, scope)
        return [scope.types.get(name) for name in function.output]

    def _visit_nodes(self, nodes: Sequence[NodeProto], scope: _Scope) -> None:
        if scope.is_expanded:
            self._expanded_node_count += len(nodes)
        if scope.depth > MAX_DEPTH:
            raise UnreadableModelError(f"nests graphs or functions more than {MAX_DEPTH} deep")
        if self._expanded_node_count > MAX_EXPANDED_NODES:
            raise UnreadableModelError(
                f"has functions that expand past {MAX_EXPANDED_NODES:,} nodes"
            )
        for node in _sort_topologically(nodes):
            inputs = tuple(scope.types.get(name) if name else "" for name in node.input)
            outputs = self._visit_node(_resolve_attributes(node, scope.attributes), inputs, scope)
            # An unknown type must also shadow an outer value of the same name.
            local_types = scope.types.maps[0]
            for name, value_type in zip_longest(node.output, outputs[: len(node.output)]):
                local_types[name] = value_type or local_types.get(name)

    def _visit_node(
        self, node: NodeProto, inputs: tuple[ValueType, ...], scope: _Scope
    ) -> ValueTypes:
        domain, operator = normalize_domain(node.domain), node.op_type
        if (domain, operator) == ("ai.onnx", "Constant"):
            return [get_constant_type(node)]  # it becomes an initializer
        if (opset := scope.opsets.get(domain)) is None:
            raise UnreadableModelError(f"uses {operator} of {domain}, and imports no opset for it")
        schema = find_schema(domain, operator, opset)
        local_function = self._functions.get((domain, operator, node.overload))
        if local_function and _can_function_override(domain, schema):
            return self._expand_function(local_function, node, inputs, scope)
        outputs = self._visit_subgraphs(node, inputs, scope)
        if schema:
            return self._assign_kernel(schema, node, inputs, outputs, scope)
        if is_standard_domain(domain):
            raise UnreadableModelError(
                f"uses {domain};{opset};{operator}, which {RUNTIME_NAME} lacks"
            )
        self.kernels.add(KernelRequirement(domain, operator, opset, 1, None, always_built=True))
        return ()

    def _visit_subgraphs(self, node: NodeProto, inputs: ValueTypes, scope: _Scope) -> ValueTypes:
        """Visit the subgraphs of `node`, and return its output types if it is control flow."""
        outputs: ValueTypes = ()
        for attribute in node.attribute:
            for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                arguments: ValueTypes = ()
                if node.op_type == "Loop":
                    arguments = ["tensor(int64)", "tensor(bool)", *inputs[2:]]
                elif node.op_type == "Scan":
                    arguments = inputs[-len(graph.input) :]
                elif node.op_type == "SequenceMap":
                    arguments = [_get_sequence_element(value_type) for value_type in inputs]
                outputs = self._visit_graph(graph, scope, arguments)
        if node.op_type == "Loop":
            return outputs[1:]  # the first output of the body is the loop condition
        return outputs if node.op_type in ("If", "Scan") else ()

    def _assign_kernel(
        self,
        schema: OnnxSchema,
        node: NodeProto,
        inputs: tuple[ValueType, ...],
        subgraph_outputs: ValueTypes,
        scope: _Scope,
    ) -> ValueTypes:
        """Record the kernels that `node` requires, and return its output types.

        As in the runtime, try a matching kernel, then a function body, then float32 for float16.
        """
        outputs = _fill_unknown_types(
            schema.infer_output_types(inputs, len(node.output)), subgraph_outputs
        )
        outputs = _fill_unknown_types(
            outputs, [scope.types.maps[0].get(name) if name else "" for name in node.output]
        )
        if None in outputs:
            outputs = _fill_unknown_types(
                outputs, standard.infer_output_types(schema, node, inputs)
            )
        if schema.find_registration(inputs, outputs):
            self.kernels.add(resolve_kernel(schema, inputs, outputs))
            if _FLOAT16 in inputs and schema.find_registration(
                _upcast_float16(inputs), _upcast_float16(outputs)
            ):
                self._float32_kernels.add(
                    resolve_kernel(schema, _upcast_float16(inputs), _upcast_float16(outputs))
                )
            return outputs
        inputs = schema.infer_input_types(inputs, outputs)
        upcast_types = _upcast_float16(inputs), _upcast_float16(outputs)
        has_float16_input = _FLOAT16 in inputs or (None in inputs and _FLOAT16 in outputs)
        float32_kernel = schema.find_registration(*upcast_types) if has_float16_input else None
        if body := self._find_function_body(schema, node, inputs, float32_kernel, scope):
            return _fill_unknown_types(outputs, self._expand_function(body, node, inputs, scope))
        if not float32_kernel:  # the runtime loads the node nevertheless
            self.kernels.add(resolve_kernel(schema, inputs, outputs))
            return outputs
        self.kernels.add(resolve_kernel(schema, *upcast_types))
        self._upcasts_float16 = True
        if cast := find_schema("ai.onnx", "Cast", scope.opsets["ai.onnx"]):
            self.kernels.add(resolve_kernel(cast, [_FLOAT16], [_FLOAT32]))
            if _FLOAT16 in outputs:
                self.kernels.add(resolve_kernel(cast, [_FLOAT32], [_FLOAT16]))
        return outputs

    def _find_function_body(
        self,
        schema: OnnxSchema,
        node: NodeProto,
        inputs: tuple[ValueType, ...],
        float32_kernel: KernelRegistration | None,
        scope: _Scope,
    ) -> FunctionProto | None:
        """Return the body of `node`, which has no kernel, or None if it is not expanded."""
        opset = scope.opsets[schema.domain]
        if standard.has_body(schema, opset):
            body = standard.build_function_body(schema, opset, node, inputs)
            if not body.node:
                raise _make_unresolved_error(schema)
            # The runtime drops a branch whose condition is constant as it expands the body.
            self.is_upper_bound |= any(body_node.op_type == "If" for body_node in body.node)
            return body
        if self._has_loaded or (float32_kernel and standard.is_defined(schema)):
            return None
        # Float attributes become constants in a body, and do not affect its operators.
        attributes = tuple(
            attribute.SerializeToString()
            for attribute in node.attribute
            if attribute.type != attribute.FLOAT
        )
        node_key = schema.domain, schema.operator, inputs, tuple(map(bool, node.output))
        if (
            node_key not in self._unexpanded_keys
            and (node_key, attributes) not in self._probed_bodies
        ):
            if len(self._unexpanded_keys) + len(self._probed_bodies) >= MAX_PROBES:
                raise UnreadableModelError(
                    f"has over {MAX_PROBES} kinds of node without a kernel: add --optimize disable"
                )
            if probed_body := _probe_node(schema, node, inputs, float32_kernel, scope.opsets):
                self._probed_bodies[node_key, attributes] = probed_body
            else:
                self._unexpanded_keys.add(node_key)
        return self._probed_bodies.get((node_key, attributes))

    def _expand_function(
        self, function: FunctionProto, node: NodeProto, inputs: ValueTypes, scope: _Scope
    ) -> ValueTypes:
        """Visit `function` for the call `node`, once for each set of types and attributes."""
        attributes = tuple(attribute.SerializeToString() for attribute in node.attribute)
        used_outputs = tuple(map(bool, node.output))
        key = node.domain, node.op_type, node.overload, inputs, used_outputs, attributes
        if key not in self._output_types_by_call:
            self._output_types_by_call[key] = self._visit_function(function, node, inputs, scope)
        return self._output_types_by_call[key]


def _can_function_override(domain: str, schema: OnnxSchema | None) -> bool:
    """Return whether a model's function takes precedence over the operator of the same name.

    The runtime's operators come first, and the ONNX checker allows no others in its domains.
    """
    if schema:
        return schema.is_deprecated and not standard.is_defined(schema)
    return domain not in ("ai.onnx", "ai.onnx.ml")


def _probe_node(
    schema: OnnxSchema,
    node: NodeProto,
    inputs: ValueTypes,
    float32_kernel: KernelRegistration | None,
    opsets: Mapping[str, int],
) -> FunctionProto | None:
    """Load `node` alone, and return its function body, or None if it has a kernel.

    Only the runtime has the bodies of its own operators, and only it decides what can be loaded.
    """
    input_types = schema.choose_input_types(inputs, float32_kernel) if float32_kernel else inputs
    try:
        return probe_function_body(
            node, input_types, {domain: opsets[domain] for domain in ("ai.onnx", schema.domain)}
        )
    except UnreadableModelError as error:
        error_message = str(error)
    if float32_kernel and _KERNEL_INIT_ERROR in error_message:
        return None  # the kernel exists, but needs constants that the probe omits
    if _NO_KERNEL_ERROR not in error_message and not (
        schema.is_deprecated or standard.is_defined(schema)
    ):
        raise _make_unresolved_error(schema)
    types = ", ".join(dict.fromkeys(filter(None, inputs)))
    type_suffix = f" on {types}" if types else ""
    raise UnreadableModelError(
        f"uses {schema.domain};{opsets[schema.domain]};{schema.operator}"
        f"{type_suffix}, for which {RUNTIME_NAME} has no CPU kernel, "
        "so no list can cover it: export it with another opset or type"
    )


def _make_unresolved_error(schema: OnnxSchema) -> UnreadableModelError:
    return UnreadableModelError(
        f"has a {schema.operator} whose expansion depends on types or shapes "
        "that the model does not specify: add --optimize disable"
    )


def resolve_kernel(
    schema: OnnxSchema, inputs: ValueTypes, outputs: ValueTypes
) -> KernelRequirement:
    return _resolve_kernel_cached(schema, tuple(inputs), tuple(outputs))


@lru_cache(maxsize=4096)
def _resolve_kernel_cached(
    schema: OnnxSchema, inputs: tuple[ValueType, ...], outputs: tuple[ValueType, ...]
) -> KernelRequirement:
    registration = schema.find_registration(inputs, outputs)
    if registration:
        first_version, last_version = registration.first, registration.last
    else:
        first_version, last_version = schema.since, schema.last
    return KernelRequirement(
        schema.domain,
        schema.operator,
        schema.since,
        first_version,
        last_version,
        tuple(map(get_cpp_name, inputs)),
        tuple(map(get_cpp_name, outputs)),
        find_type_string(schema, inputs, outputs),
    )


def _get_opset_imports(proto: ModelProto | FunctionProto) -> dict[str, int]:
    """Map each imported domain to its opset. As in the runtime, the last import of one applies."""
    return {normalize_domain(opset.domain): opset.version for opset in proto.opset_import}


def _get_declared_types(values: Iterable[ValueInfoProto]) -> dict[str, ValueType]:
    return {value.name: value_type for value in values if (value_type := decode_type(value.type))}


def _fill_unknown_types(types: ValueTypes, fallbacks: ValueTypes) -> list[ValueType]:
    return [
        fallbacks[index] if value_type is None and index < len(fallbacks) else value_type
        for index, value_type in enumerate(types)
    ]


def _get_sequence_element(value_type: ValueType) -> ValueType:
    """Return the element type if `value_type` is a sequence, and otherwise `value_type`."""
    if value_type and value_type.startswith("seq("):
        return value_type.removeprefix("seq(").removesuffix(")")
    return value_type


def _upcast_float16(types: ValueTypes) -> ValueTypes:
    return [_FLOAT32 if value_type == _FLOAT16 else value_type for value_type in types]


def _resolve_attributes(
    node: NodeProto, call_attributes: Mapping[str, AttributeProto]
) -> NodeProto:
    """Return `node` with each attribute reference replaced by its value in `call_attributes`."""
    if not any(attribute.ref_attr_name for attribute in node.attribute):
        return node
    resolved = NodeProto()
    resolved.CopyFrom(node)
    del resolved.attribute[:]
    for attribute in node.attribute:
        reference_name = attribute.ref_attr_name
        source = call_attributes.get(reference_name) if reference_name else attribute
        if source:
            resolved.attribute.append(source)
            resolved.attribute[-1].name = attribute.name
    return resolved


def _sort_topologically(nodes: Sequence[NodeProto]) -> Sequence[NodeProto]:
    """Sort `nodes`. The standard requires sorted nodes, but the runtime accepts any order."""
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    dependencies = {
        index: [producers[name] for name in node.input if name in producers]
        for index, node in enumerate(nodes)
    }
    if all(producer < index for index in dependencies for producer in dependencies[index]):
        return nodes
    try:
        return [nodes[index] for index in TopologicalSorter(dependencies).static_order()]
    except CycleError:
        raise UnreadableModelError("has a cycle in its graph") from None
