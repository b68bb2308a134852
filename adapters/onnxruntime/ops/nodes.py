"""The node of one call, as the values from which a model or a reproducer is written."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from msgspec import Struct

from opconform.adapters.onnxruntime.ops.definitions import (
    ELEMENT_TYPES,
    STRING,
    Attribute,
    FormalParameter,
    NodeDefinition,
)
from opconform.adapters.onnxruntime.ops.schemas import (
    DECLARES_SHAPES,
    OUTPUT_COUNT,
    get_attribute_name,
    get_input_name,
    get_output_option,
)
from opconform.adapters.onnxruntime.runtime_api import ATTRIBUTE_VALUES
from opconform.fuzz.operators.calls import Call, Constant, OperatorSchema, Slot
from opconform.fuzz.operators.contents import Array
from opconform.fuzz.rule import UnexercisedError

_MAX_OUTPUT_COUNT = 64


class NodeInput(Struct):
    name: str
    """Its name in the graph."""
    dtype: str
    value: Array | list[Array]
    """A list is a sequence."""
    slot: Slot | None = None
    """None for strings and sequences."""

    @property
    def element_type(self) -> int:
        return ELEMENT_TYPES[self.dtype]


class Node(Struct):
    definition: NodeDefinition
    input_names: list[str]
    """An omitted optional input or output has an empty name."""
    inputs: list[NodeInput]
    attributes: list[tuple[Attribute, Any]]
    output_names: list[str]
    output_slots: dict[str, tuple[int, int]]
    """The `OutputValue.slot` of each output that is not omitted, by its name."""
    declares_shapes: bool


class NodeBuilder:
    def __init__(self, definition: NodeDefinition, schema: OperatorSchema) -> None:
        self._definition = definition
        self._inputs = [(get_input_name(formal), formal) for formal in definition.inputs]
        self._attributes = [
            (get_attribute_name(definition, attribute), attribute)
            for attribute in definition.attributes
        ]
        self._outputs = [(get_output_option(formal), formal) for formal in definition.outputs]
        self._defaults = {parameter.name: parameter.default for parameter in schema.parameters}

    def build_node(self, call: Call, arrays: Mapping[Slot, Array]) -> Node:
        """Return the node of `call`, whose tensors are `arrays`."""
        arguments = call.arguments
        if unknown := {operand.dtype for operand in call.operands.values()} - ELEMENT_TYPES.keys():
            raise UnexercisedError(f"no kernel takes {min(unknown)}")
        node = Node(self._definition, [], [], [], [], {}, bool(arguments.get(DECLARES_SHAPES)))
        for name, formal in self._inputs:
            inputs = _list_inputs(name, formal, arguments.get(name), arrays)
            node.inputs += inputs
            node.input_names += [item.name for item in inputs] or [""]
        for name, attribute in self._attributes:
            if (value := arguments.get(name)) is not None:
                is_tensor = attribute.type_name == "TENSOR"
                node.attributes.append(
                    (attribute, arrays[name, -1] if is_tensor else _decode(value))
                )
        self._add_outputs(node, call)
        for names in (node.input_names, node.output_names):
            while names and not names[-1]:
                names.pop()
        return node

    def _add_outputs(self, node: Node, call: Call) -> None:
        for index, (option, formal) in enumerate(self._outputs):
            if formal.arity == "Variadic":
                count: Any = call.arguments.get(OUTPUT_COUNT, self._defaults[OUTPUT_COUNT])
                if count > _MAX_OUTPUT_COUNT:
                    raise UnexercisedError(f"{OUTPUT_COUNT} is above {_MAX_OUTPUT_COUNT}")
                slots = {f"result{index}_{item}": (index, item) for item in range(count)}
            elif formal.arity == "Single" or call.arguments.get(option, self._defaults[option]):
                slots = {f"result{index}": (index, -1)}
            else:
                slots = {}
            node.output_slots |= slots
            node.output_names += slots or [""]
        if not node.output_slots:
            raise UnexercisedError("a model needs an output")


def build_sample_node(definition: NodeDefinition) -> Node:
    """Return a node that selects a kernel, with the required inputs and attributes."""
    formals = [formal for formal in definition.inputs if formal.arity != "Optional"]
    inputs = [
        NodeInput(
            item.name, (item.dtypes or ("float32",))[0], [] if item.is_sequence else np.ones(1)
        )
        for item in formals or definition.inputs
    ]
    names = {item.name for item in inputs}
    input_names = [formal.name if formal.name in names else "" for formal in definition.inputs]
    attributes = [
        (attribute, ATTRIBUTE_VALUES[attribute.type_name])
        for attribute in definition.attributes
        if attribute.is_required and attribute.type_name in ATTRIBUTE_VALUES
    ]
    slots = {
        f"result{index}": (index, -1)
        for index, formal in enumerate(definition.outputs)
        if not index or formal.arity != "Optional"
    }
    return Node(definition, input_names, inputs, attributes, [*slots], slots, False)


def list_constant_names(node: Node, parameter_names: Collection[str]) -> list[str]:
    """Return the names in the graph of the tensors of `node` for `parameter_names`."""
    slots: dict[str, Slot] = {item.name: item.slot for item in node.inputs if item.slot}
    return [name for name, slot in slots.items() if slot[0] in parameter_names]


def _list_inputs(
    name: str, formal: FormalParameter, value: Any, arrays: Mapping[Slot, Array]
) -> list[NodeInput]:
    if value is None:
        return []
    if not isinstance(value, tuple):
        return [NodeInput(name, value.dtype, arrays[name, -1], (name, -1))]
    if formal.dtypes == (STRING,):
        return [NodeInput(name, STRING, np.array(value, object))]
    if formal.is_sequence:
        dtypes = {operand.dtype for operand in value} or {"float32"}
        if len(dtypes) > 1 or not all(np.dtype(dtype).isbuiltin == 1 for dtype in dtypes):
            raise UnexercisedError("Python passes only sequences of one of NumPy's own dtypes")
        return [NodeInput(name, min(dtypes), [arrays[name, index] for index in range(len(value))])]
    return [
        NodeInput(f"{name}_{index}", operand.dtype, arrays[name, index], (name, index))
        for index, operand in enumerate(value)
    ]


def _decode(value: Any) -> Any:
    if isinstance(value, tuple):
        return [*map(_decode, value)]
    if isinstance(value, bool):
        return int(value)
    return float(value.name) if isinstance(value, Constant) else value
