"""JSON forms of the contract's values that JSON cannot hold directly.

An array becomes a `WireArray`. A mapping whose keys are not strings becomes a list of pairs.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import NoneType, UnionType
from typing import Any, NamedTuple, Union, get_args, get_origin

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

Array = NDArray[Any]


class WireArray(Struct, forbid_unknown_fields=True):
    """An array. `data` holds its elements in row-major order and the host's byte order."""

    dtype: str
    sizes: tuple[int, ...]
    data: bytes


class Codec(NamedTuple):
    wire_type: Any
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


@cache
def build_codec(annotation: Any) -> Codec:
    """Build the codec for values of the type `annotation`."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation == Array:
        return Codec(WireArray, _encode_array, _decode_array)
    if origin in (dict, Mapping) and arguments[0] is not str:
        return _build_mapping_codec(arguments[0], build_codec(arguments[1]))
    if inspect.isclass(annotation) and issubclass(annotation, Struct):
        if _needs_conversion([field.type for field in msgspec.structs.fields(annotation)]):
            return _build_struct_codec(annotation)
    elif origin in (list, Sequence, tuple, Union, UnionType) and _needs_conversion(arguments):
        codecs = [build_codec(argument) for argument in arguments if argument is not NoneType]
        if origin is tuple:
            return _build_tuple_codec(codecs)
        (codec,) = codecs
        return (
            _build_list_codec(codec) if origin in (list, Sequence) else _build_optional_codec(codec)
        )
    return Codec(annotation, _return_unchanged, _return_unchanged)


def _needs_conversion(annotations: Sequence[Any]) -> bool:
    return any(build_codec(annotation).wire_type != annotation for annotation in annotations)


def _return_unchanged(value: Any) -> Any:
    return value


def _encode_array(array: Array) -> WireArray:
    return WireArray(array.dtype.name, array.shape, array.tobytes())


def _decode_array(array: WireArray) -> Array:
    if array.dtype not in np.sctypeDict:
        raise ValueError(f"{array.dtype!r} is not a dtype")
    return np.frombuffer(array.data, array.dtype).reshape(array.sizes).copy()


def _build_optional_codec(codec: Codec) -> Codec:
    return Codec(
        codec.wire_type | None,
        lambda value: None if value is None else codec.encode(value),
        lambda value: None if value is None else codec.decode(value),
    )


def _build_list_codec(item_codec: Codec) -> Codec:
    return Codec(
        list.__class_getitem__(item_codec.wire_type),
        lambda items: [item_codec.encode(item) for item in items],
        lambda items: [item_codec.decode(item) for item in items],
    )


def _build_tuple_codec(codecs: Sequence[Codec]) -> Codec:
    return Codec(
        tuple.__class_getitem__(tuple(codec.wire_type for codec in codecs)),
        lambda items: tuple(codec.encode(item) for codec, item in zip(codecs, items, strict=True)),
        lambda items: tuple(codec.decode(item) for codec, item in zip(codecs, items, strict=True)),
    )


def _build_mapping_codec(key_type: Any, value_codec: Codec) -> Codec:
    return Codec(
        list.__class_getitem__(tuple.__class_getitem__((key_type, value_codec.wire_type))),
        lambda mapping: [(key, value_codec.encode(value)) for key, value in mapping.items()],
        lambda pairs: {key: value_codec.decode(value) for key, value in pairs},
    )


def _build_struct_codec(struct_type: type[Struct]) -> Codec:
    """Derive a struct with the name and the fields of `struct_type`, but with wire types."""
    codecs: dict[str, Codec] = {}
    wire_fields: list[Any] = []
    for field in msgspec.structs.fields(struct_type):
        codec = codecs[field.name] = build_codec(field.type)
        # The default of a list or a mapping is empty, and both are lists on the wire.
        default = field.default if field.default_factory is msgspec.NODEFAULT else []
        wire_fields.append((field.name, codec.wire_type, default))
    wire_type = msgspec.defstruct(
        struct_type.__name__,
        wire_fields,
        namespace={"__doc__": struct_type.__doc__},
        omit_defaults=True,
        forbid_unknown_fields=True,
    )

    def encode_struct(value: Struct) -> Struct:
        return wire_type(*[codec.encode(getattr(value, name)) for name, codec in codecs.items()])

    def decode_struct(value: Struct) -> Struct:
        return struct_type(*[codec.decode(getattr(value, name)) for name, codec in codecs.items()])

    return Codec(wire_type, encode_struct, decode_struct)
