"""An operator as the runtime defines it: the inputs, attributes and outputs of its node."""

import re
from collections.abc import Iterable
from typing import Any, Literal

import onnx
from msgspec import Struct

STRING = "string"
ELEMENT_TYPES = {
    "float32": 1, "int64": 7, "int32": 6, "uint8": 2, "int8": 3, "float64": 11, "float16": 10,
    "bool": 9, "int16": 5, "uint16": 4, "uint32": 12, "uint64": 13, "bfloat16": 16,
    "float8_e4m3fn": 17, "float8_e4m3fnuz": 18, "float8_e5m2": 19, "float8_e5m2fnuz": 20,
    STRING: 8,
}  # fmt: skip
"""The `TensorProto.DataType` of each dtype, with the most common first."""
DTYPE_NAMES = {element_type: dtype for dtype, element_type in ELEMENT_TYPES.items()}
DEFAULT_NAMESPACE = "ai.onnx"
_TYPE_PATTERN = re.compile(r"(seq\()?tensor\((\w+)\)\)?")

Arity = Literal["Single", "Optional", "Variadic"]


class FormalParameter(Struct, frozen=True):
    """An input or an output."""

    name: str
    arity: Arity
    type_variable: str
    types: frozenset[str]
    """As schemas spell them, such as `tensor(float)`."""
    description: str = ""

    @property
    def is_sequence(self) -> bool:
        return bool(self.types) and all(text.startswith("seq(") for text in self.types)

    @property
    def dtypes(self) -> tuple[str, ...]:
        """The dtypes of the tensor or, if it must be a sequence, of the items."""
        return parse_dtypes(self.types, self.is_sequence)


class Attribute(Struct, frozen=True):
    name: str
    type_name: str
    """The name of its `AttributeProto.AttributeType`."""
    is_required: bool = False
    default: Any = None
    description: str = ""


class NodeDefinition(Struct, frozen=True):
    domain: str
    op_type: str
    opset: int
    inputs: tuple[FormalParameter, ...]
    outputs: tuple[FormalParameter, ...]
    attributes: tuple[Attribute, ...]
    description: str = ""
    unsupported_reason: str = ""
    has_shape_inference: bool = False
    is_custom: bool = False
    """It is from a library, some of which declare every input and output to be optional."""
    function_schema: Any = None
    """The `onnx.defs.OpSchema` with the function body, if the operator also has a kernel."""

    @property
    def name(self) -> str:
        return format_operator_name(self.domain, self.op_type)

    @property
    def is_seeded(self) -> bool:
        return any(attribute.name == "seed" for attribute in self.attributes)


def format_operator_name(domain: str, op_type: str) -> str:
    return f"{domain or DEFAULT_NAMESPACE}::{op_type}"


def format_tensor_type(element_type: int) -> str:
    return f"tensor({onnx.TensorProto.DataType.Name(element_type).lower()})"


_DTYPES_BY_TYPE = {format_tensor_type(value): dtype for dtype, value in ELEMENT_TYPES.items()}
TENSOR_TYPES = frozenset(_DTYPES_BY_TYPE)


def parse_dtypes(types: Iterable[str], is_sequence: bool = False) -> tuple[str, ...]:
    """Return the dtypes of the tensor types, or of the sequence types, among `types`."""
    matches = filter(None, map(_TYPE_PATTERN.fullmatch, types))
    tensor_types = {f"tensor({match[2]})" for match in matches if bool(match[1]) == is_sequence}
    return tuple([dtype for text, dtype in _DTYPES_BY_TYPE.items() if text in tensor_types])
