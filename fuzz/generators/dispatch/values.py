"""Argument values for a schema, and their conversion to and from Python objects."""

from collections.abc import Callable, Sequence
from math import isfinite
from typing import Any

from opconform.fuzz.generators.dispatch.steps import Value
from opconform.fuzz.generators.weights import expand_weights
from opconform.fuzz.source import Source
from opconform.reference_impl import Schema, Type

TENSORS: tuple[Value, ...] = (
    *expand_weights(({"tensor": "CPU"}, 3)),
    {"tensor": "SparseCPU"},
    {"tensor": "Meta"},
    {"tensor": "QuantizedCPU"},
    {"tensor": "SparseCsrCPU"},
    {"tensor": "MkldnnCPU"},
    {"tensor": "CPU", "autograd": False},
    {"tensor": "SparseCPU", "autograd": False},
    {"tensor": "Meta", "autograd": False},
    {"tensor": "NestedTensorCPU", "autograd": False},
)
"""Tensors that can be created without an accelerator."""
_INTS = (0, 1, -1, 2, 7, 2**31, 2**53 + 1, 2**63 - 1, -(2**63))
_FLOATS = (0.5, 0.0, 1.0, -0.0, 0.1, 1e300, 5e-324, {"float": "inf"}, {"float": "nan"})
_VALUES_BY_TYPE: dict[str, Sequence[Value]] = {
    "int": _INTS,
    "SymInt": _INTS,
    "float": _FLOATS,
    "bool": (False, True),
    "SymBool": (False, True),
    "str": ("", "a", "mean", "a\0b", "é日", '"\\'),
    "Scalar": (*_INTS[:4], *_FLOATS[:4], True, -0.0),
    "Any": (0, "a", 0.5),
    "NoneType": (None,),
    "Device": ("cpu", "meta"),
    "ScalarType": (6, 4, 11),
    "Layout": (0,),
    "MemoryFormat": (0, 1),
}


def generate_value(source: Source, type_: Type, tensors: Sequence[Value] = TENSORS) -> Value:
    """Generate a value of `type_`, choosing any tensor in it from `tensors`."""
    name, parts = type_.name, type_.parts
    if name == "Tensor":
        return source.choice(tensors)
    if name in _VALUES_BY_TYPE:
        return source.choice(_VALUES_BY_TYPE[name])
    if name == "Optional":
        return generate_value(source, parts[0], tensors) if source.chance(0.7) else None
    if name == "List":
        indices = source.repeat(4, 0.65) if type_.size is None else range(min(type_.size, 64))
        return [generate_value(source, parts[0], tensors) for _ in indices]
    if name == "Tuple":
        return {"tuple": [generate_value(source, part, tensors) for part in parts]}
    if name == "Dict":
        entries_by_key = {}
        for _ in source.repeat(3, 0.6):
            entry = [generate_value(source, part, tensors) for part in parts]
            entries_by_key[repr(entry[0])] = entry
        return {"dict": list(entries_by_key.values())}
    if name == "Union":
        return generate_value(source, source.choice(parts), tensors)
    raise ValueError(f"values of type {type_} cannot be generated")


def generate_arguments(
    source: Source, schema: Schema, tensors: Sequence[Value] = TENSORS
) -> list[Value]:
    """Generate one value for each argument of `schema`, choosing tensors from `tensors`."""
    return [generate_value(source, argument.type, tensors) for argument in schema.arguments]


def decode_value(value: Value, make_tensor: Callable[[str, bool], Any]) -> Any:
    """Convert `value` to a Python object. `make_tensor` takes a key and an autograd flag."""
    if type(value) is dict:
        if "tensor" in value:
            return make_tensor(value["tensor"], value.get("autograd", True))
        if "tuple" in value:
            return tuple(decode_value(value["tuple"], make_tensor))
        if "dict" in value:
            return dict(decode_value(value["dict"], make_tensor))
        return float(value["float"])
    if type(value) is list:
        return [decode_value(item, make_tensor) for item in value]
    return value


def encode_value(value: Any, describe_tensor: Callable[[Any], tuple[str, bool]]) -> Value:
    """Convert the Python object `value` to plain data, as the inverse of `decode_value`.

    `describe_tensor` returns a tensor's dispatch key and autograd flag.
    """
    if value is None or isinstance(value, (int, str)):
        return value
    if isinstance(value, float):
        return value if isfinite(value) else {"float": repr(value)}
    if isinstance(value, list):
        return [encode_value(item, describe_tensor) for item in value]
    if isinstance(value, tuple):
        return {"tuple": encode_value(list(value), describe_tensor)}
    if isinstance(value, dict):
        return {"dict": encode_value([list(entry) for entry in value.items()], describe_tensor)}
    key, autograd = describe_tensor(value)
    return {"tensor": key} if autograd else {"tensor": key, "autograd": False}
