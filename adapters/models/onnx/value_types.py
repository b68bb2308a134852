"""The types of values, written as schemas write them: `tensor(float)`, `seq(tensor(int64))`."""

import re
from collections.abc import Sequence

from onnx import AttributeProto, NodeProto, TensorProto, TypeProto, helper

from opconform.reference_impl.oplists.kernel_types import KERNEL_TYPES

ValueType = str | None
"""None is an unknown type, and "" is the type of an omitted argument."""
ValueTypes = Sequence[ValueType]

_ELEMENT_NAMES = {number: name.lower() for name, number in TensorProto.DataType.items() if number}
_ELEMENT_NUMBERS = {name: number for number, name in _ELEMENT_NAMES.items()}
_TENSOR = re.compile(r"tensor\((\w+)\)")
_ATTRIBUTE_TYPES: dict[int, str] = {
    **dict.fromkeys((AttributeProto.FLOAT, AttributeProto.FLOATS), "tensor(float)"),
    **dict.fromkeys((AttributeProto.INT, AttributeProto.INTS), "tensor(int64)"),
    **dict.fromkeys((AttributeProto.STRING, AttributeProto.STRINGS), "tensor(string)"),
}


def format_tensor_type(element: int) -> ValueType:
    return f"tensor({_ELEMENT_NAMES[element]})" if element in _ELEMENT_NAMES else None


def decode_type(proto: TypeProto) -> ValueType:
    match proto.WhichOneof("value"):
        case "tensor_type":
            return format_tensor_type(proto.tensor_type.elem_type)
        case "sequence_type":
            inner = decode_type(proto.sequence_type.elem_type)
            return f"seq({inner})" if inner else None
        case "optional_type":
            inner = decode_type(proto.optional_type.elem_type)
            return f"optional({inner})" if inner else None
    return None


def encode_type(value_type: ValueType) -> TypeProto:
    kind, _, inner = (value_type or "").removesuffix(")").partition("(")
    match kind:
        case "tensor" if inner in _ELEMENT_NUMBERS:
            return helper.make_tensor_type_proto(_ELEMENT_NUMBERS[inner], None)
        case "seq":
            return helper.make_sequence_type_proto(encode_type(inner))
        case "optional":
            return helper.make_optional_type_proto(encode_type(inner))
    return TypeProto()


def get_constant_type(node: NodeProto) -> ValueType:
    for attribute in node.attribute:
        tensor = attribute.t if attribute.HasField("t") else attribute.sparse_tensor.values
        return _ATTRIBUTE_TYPES.get(attribute.type) or format_tensor_type(tensor.data_type)
    return None


def get_cpp_name(value_type: ValueType) -> str | None:
    """Return the name of `value_type` in an operator list. A sequence has that of its elements."""
    if not value_type:
        return value_type
    match = _TENSOR.search(value_type)
    return KERNEL_TYPES.get(match[1], match[1]) if match else None
