"""A reader of ONNX Runtime's `.ort` format. Field numbers are those of its `ort.fbs`.

The file holds the final graph: each node has its operator's version, and each value its type.
"""

import re
from collections import ChainMap
from collections.abc import Iterator
from mmap import ACCESS_READ, mmap
from pathlib import Path

from opconform.adapters.models.flatbuffer import CORRUPT_FILE_MESSAGE, FlatBuffer, FlatBufferTable
from opconform.adapters.models.model import (
    ModelRequirements,
    OptimizationOptions,
    UnreadableModelError,
)
from opconform.adapters.models.onnx.reading import build_requirements
from opconform.adapters.models.onnx.tables import (
    RUNTIME_NAME,
    find_schema,
    is_standard_domain,
    normalize_domain,
)
from opconform.adapters.models.onnx.traversal import MAX_DEPTH, resolve_kernel
from opconform.adapters.models.onnx.value_types import ValueType, ValueTypes, format_tensor_type
from opconform.reference_impl.oplists.model import KernelRequirement
from opconform.reports.formatting import format_names

_MIN_FORMAT_VERSION = 5
_OPERATOR_ID = re.compile(r"([\w.-]*):([\w.:-]+):([0-9]{1,10})")

# Field numbers, named after the table and the field.
_SESSION_VERSION = 0
_SESSION_MODEL = 1
_MODEL_GRAPH = 7
_GRAPH_VALUES = 1
_GRAPH_NODES = 2
_GRAPH_OPTIMIZATIONS = 8
_NODE_DOMAIN = 2
_NODE_SINCE = 3
_NODE_OPERATOR = 5
_NODE_INPUTS = 8
_NODE_OUTPUTS = 9
_NODE_ATTRIBUTES = 10
_ATTRIBUTE_GRAPH = 7
_ATTRIBUTE_GRAPHS = 12
_VALUE_NAME = 0
_VALUE_TYPE = 2
_TYPE_TAG = 1
_TYPE_VALUE = 2
_ELEMENT_TYPE = 0
_OPTIMIZATIONS_ENTRIES = 0
_ENTRY_RECORDS = 1
_RECORD_PRODUCED_IDS = 3

# Union tags of types.
_TENSOR = 1
_SEQUENCE = 2


def read_ort(path: Path, optimization: OptimizationOptions | None) -> ModelRequirements:
    """Read the model at `path`. `optimization` decides whether its saved optimizations apply."""
    kernels: set[KernelRequirement] = set()
    produced_kernels: set[KernelRequirement] = set()
    with path.open("rb") as file, mmap(file.fileno(), 0, access=ACCESS_READ) as data:
        session = FlatBuffer(data).root
        _check_format_version(session.read_string(_SESSION_VERSION))
        main_graph = session.read_table(_SESSION_MODEL).read_table(_MODEL_GRAPH)
        for graph, types in _walk_graphs(main_graph, ChainMap({"": ""})):
            kernels.update(_read_kernel(node, types) for node in graph.read_tables(_GRAPH_NODES))
            produced_kernels.update(map(_resolve_produced_kernel, _read_produced_ids(graph)))
    notes = []
    if optimization and not optimization.as_ort and optimization.level in ("extended", "all"):
        kernels |= produced_kernels
    elif produced_kernels:
        names = format_names(sorted(map(str, produced_kernels)), max_count=10)
        notes.append(
            f"A build that applies the optimizations saved in {path} also needs {names}: "
            "add --optimize all."
        )
    return build_requirements(kernels, notes, ())


def _check_format_version(version: str) -> None:
    if not re.fullmatch("[0-9]{1,4}", version):
        raise UnreadableModelError(CORRUPT_FILE_MESSAGE)
    if int(version) < _MIN_FORMAT_VERSION:
        raise UnreadableModelError(
            f"has ORT format {version}, which a minimal build cannot load: convert it again"
        )


def _walk_graphs(
    graph: FlatBufferTable, outer_types: ChainMap[str, ValueType]
) -> Iterator[tuple[FlatBufferTable, ChainMap[str, ValueType]]]:
    """Yield `graph` and each of its subgraphs, with the types of the values in its scope."""
    if len(outer_types.maps) > MAX_DEPTH:
        raise UnreadableModelError(f"nests graphs more than {MAX_DEPTH} deep")
    types = outer_types.new_child(
        {
            name: value_type
            for value in graph.read_tables(_GRAPH_VALUES)
            if (name := value.read_string(_VALUE_NAME))
            and (value_type := _read_type(value.find_table(_VALUE_TYPE)))
        }
    )
    yield graph, types
    for node in graph.read_tables(_GRAPH_NODES):
        for attribute in node.read_tables(_NODE_ATTRIBUTES):
            subgraph = attribute.find_table(_ATTRIBUTE_GRAPH)
            for child in [subgraph] if subgraph else attribute.read_tables(_ATTRIBUTE_GRAPHS):
                yield from _walk_graphs(child, types)


def _read_type(type_info: FlatBufferTable | None, is_element: bool = False) -> ValueType:
    """Return the type of a tensor or of a sequence of tensors, and otherwise None."""
    tag = type_info.read_scalar(_TYPE_TAG, "B") if type_info else 0
    if not type_info or tag not in ((_TENSOR,) if is_element else (_TENSOR, _SEQUENCE)):
        return None
    value = type_info.read_table(_TYPE_VALUE)
    if tag == _TENSOR:
        return format_tensor_type(value.read_scalar(_ELEMENT_TYPE, "i"))
    element_type = _read_type(value.find_table(_ELEMENT_TYPE), is_element=True)
    return f"seq({element_type})" if element_type else None


def _read_kernel(node: FlatBufferTable, types: ChainMap[str, ValueType]) -> KernelRequirement:
    domain, operator = node.read_string(_NODE_DOMAIN), node.read_string(_NODE_OPERATOR)
    inputs, outputs = (
        [types.get(name) for name in node.read_strings(field)]
        for field in (_NODE_INPUTS, _NODE_OUTPUTS)
    )
    operator_id = f"{domain}:{operator}:{node.read_scalar(_NODE_SINCE, 'i')}"
    return _resolve_operator_id(operator_id, inputs, outputs)


def _read_produced_ids(graph: FlatBufferTable) -> Iterator[str]:
    """Yield the operators that the saved optimizations of `graph` insert when it is loaded."""
    optimizations = graph.find_table(_GRAPH_OPTIMIZATIONS)
    for entry in optimizations.read_tables(_OPTIMIZATIONS_ENTRIES) if optimizations else ():
        for record in entry.read_tables(_ENTRY_RECORDS):
            yield from record.read_strings(_RECORD_PRODUCED_IDS)


def _resolve_produced_kernel(operator_id: str) -> KernelRequirement:
    """Return the kernel of a node that a saved optimization inserts. Its types are not saved."""
    return _resolve_operator_id(operator_id, (None, None, None), (None,))


def _resolve_operator_id(
    operator_id: str, inputs: ValueTypes, outputs: ValueTypes
) -> KernelRequirement:
    """Return the kernel for `operator_id`, which has the form `domain:operator:since`."""
    if not (match := _OPERATOR_ID.fullmatch(operator_id)):
        raise UnreadableModelError(f"{CORRUPT_FILE_MESSAGE}: it uses {operator_id[:100]!r}")
    domain, operator, since = normalize_domain(match[1]), match[2], int(match[3])
    schema = find_schema(domain, operator, since)
    if schema and schema.since == since:
        return resolve_kernel(schema, inputs, outputs)
    if is_standard_domain(domain):
        raise UnreadableModelError(f"uses {domain};{since};{operator}, which {RUNTIME_NAME} lacks")
    return KernelRequirement(domain, operator, since, 1, None, always_built=True)
