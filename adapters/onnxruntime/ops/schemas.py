"""The `OperatorSchema` of a node, whose parameters are its inputs, attributes and options."""

import re
from typing import Any, get_args

from msgspec.structs import replace

from opconform.adapters.onnxruntime.ops import documentation
from opconform.adapters.onnxruntime.ops.definitions import (
    ELEMENT_TYPES,
    STRING,
    Attribute,
    FormalParameter,
    NodeDefinition,
)
from opconform.fuzz.operators.calls import (
    LayoutKind,
    OperatorParameter,
    OperatorSchema,
    encode_float,
)
from opconform.fuzz.operators.features import SHARED_STORAGE

DECLARES_SHAPES = "declares_shapes"
"""The option that puts the shapes of the inputs in the model, where shape inference sees them."""
OUTPUT_COUNT = "output_count"
DEFAULT_CALL_COUNT = 72
ATTRIBUTE_KINDS = {
    "INT": "int", "INTS": "int", "FLOAT": "float", "FLOATS": "float", "STRING": "str",
    "STRINGS": "str", "TENSOR": "Tensor",
}  # fmt: skip
_SIZE_NAME = re.compile(
    r"shape|^ax[ei]s$|pads|^starts$|^ends$|^steps?$|^split$|^repeats$|size$|^sizes$|^k$|^depth$"
    r"|(dft|frame)_(length|step)|^num_"
)
_COUNT_NAME = re.compile(r"axis|size|length|num_|_dim$|_id$|_index$|^n_|type$|bits|ratio|^k$")
_DTYPE_DESCRIPTION = re.compile(r"data ?type|TensorProto|element type|precision", re.I)
_NUMERIC_DTYPES = tuple(dtype for dtype in ELEMENT_TYPES if dtype != STRING)


def get_input_name(formal: FormalParameter) -> str:
    return re.sub(r"\W", "_", formal.name)


def get_attribute_name(definition: NodeDefinition, attribute: Attribute) -> str:
    is_taken = any(formal.name == attribute.name for formal in definition.inputs)
    return f"{attribute.name}_attribute" if is_taken else attribute.name


def get_output_option(formal: FormalParameter) -> str:
    return f"with_{get_input_name(formal)}"


def build_schema(definition: NodeDefinition) -> OperatorSchema:
    parameters = [*map(_convert_input, definition.inputs)]
    parameters += [_convert_attribute(definition, item) for item in definition.attributes]
    parameters += _list_options(definition)
    results = [
        OperatorParameter(
            formal.name,
            "Tensor",
            is_optional=formal.arity == "Optional",
            is_list=formal.arity == "Variadic" or formal.is_sequence,
        )
        for formal in definition.outputs
    ]
    has_tensors = all(item.dtypes and not item.is_sequence for item in definition.outputs)
    descriptions = [formal.description for formal in definition.inputs]
    descriptions += [attribute.description for attribute in definition.attributes]
    return OperatorSchema(
        definition.name,
        tuple(parameters),
        tuple(results),
        unsupported_reason=definition.unsupported_reason
        or _explain_unsupported_type(definition, parameters),
        fake_kernel="registered" if definition.has_shape_inference and has_tensors else "none",
        is_seeded=definition.is_seeded,
        unsupported_layouts=frozenset((*get_args(LayoutKind), SHARED_STORAGE)),
        default_call_count=DEFAULT_CALL_COUNT,
        size_definitions=documentation.parse_definitions(
            ". ".join([*descriptions, definition.description])
        ),
    )


def _explain_unsupported_type(
    definition: NodeDefinition, parameters: list[OperatorParameter]
) -> str:
    for parameter in parameters:
        if parameter.kind not in (*ATTRIBUTE_KINDS.values(), "bool") and not parameter.has_default:
            return f"opconform generates no {parameter.kind}, which {parameter.name} must be"
    for formal in definition.outputs:
        if formal.types and all("map(" in text for text in formal.types):
            return f"opconform reads no map, which {formal.name} is"
    return ""


def _convert_input(formal: FormalParameter) -> OperatorParameter:
    name, is_optional = get_input_name(formal), formal.arity == "Optional"
    parameter = OperatorParameter(name, "Tensor", is_optional=is_optional, has_default=is_optional)
    dtypes = tuple([dtype for dtype in formal.dtypes if dtype != STRING])
    if formal.dtypes and not dtypes:  # the list becomes a tensor of rank 1
        return replace(parameter, kind="str", is_list=True)
    if not dtypes:
        return replace(parameter, kind=min(formal.types, default="value").partition("(")[0])
    is_index = {*dtypes} <= {"int32", "int64"}
    return replace(
        parameter,
        is_list=formal.arity == "Variadic" or formal.is_sequence,
        dtypes=dtypes,
        type_variable=formal.type_variable,
        shapes=documentation.parse_shapes(formal.description),
        holds_sizes=bool(_SIZE_NAME.search(name.lower())) and (is_index or name == "depth"),
    )


def _convert_attribute(definition: NodeDefinition, attribute: Attribute) -> OperatorParameter:
    kind = ATTRIBUTE_KINDS.get(attribute.type_name, attribute.type_name.lower())
    default = (
        convert_attribute_value(attribute.default) if kind in ("int", "float", "str") else None
    )
    choices: tuple[int | str, ...] = ()
    may_be_flag = attribute.type_name == "INT" and default in (0, 1, None)
    may_be_flag &= not _COUNT_NAME.search(attribute.name)
    if may_be_flag and documentation.describes_flag(attribute.description):
        kind, default, choices = "bool", default if default is None else bool(default), (0, 1)
    elif kind == "str":
        defaults = [default] if isinstance(default, str) else []
        words = documentation.parse_strings(
            attribute.name, attribute.description, definition.description
        )
        choices = tuple(dict.fromkeys((*defaults, *words)))
    elif attribute.type_name == "INT" and _DTYPE_DESCRIPTION.search(attribute.description):
        choices = tuple(ELEMENT_TYPES.values())
    elif attribute.type_name == "INT":
        choices = documentation.parse_integers(attribute.description)
        choices = choices if len(choices) > 1 else ()  # one number is the default, or an example
    return OperatorParameter(
        get_attribute_name(definition, attribute),
        kind,
        is_list=attribute.type_name.endswith("S"),
        has_default=not attribute.is_required,
        default=default,
        is_keyword_only=True,
        dtypes=_NUMERIC_DTYPES if kind == "Tensor" else (),
        shapes=(("1",), ("?",)) if kind == "Tensor" else (),
        choices=choices,
    )


def convert_attribute_value(value: Any) -> Any:
    """Return the argument for a value of `onnx.helper.get_attribute_value`."""
    if isinstance(value, list):
        return tuple(map(convert_attribute_value, value))
    if isinstance(value, float):
        return encode_float(float(f"{value:.7g}"))
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _list_options(definition: NodeDefinition) -> list[OperatorParameter]:
    """List the parameters that select the outputs, and the form of the model."""
    defaults: dict[str, bool | int] = {}
    for index, formal in enumerate(definition.outputs):
        if formal.arity == "Optional":
            defaults[get_output_option(formal)] = index == 0 or definition.is_custom
        elif formal.arity == "Variadic":
            defaults[OUTPUT_COUNT] = 2
    if definition.inputs:
        defaults[DECLARES_SHAPES] = False
    return [
        OperatorParameter(
            name, type(default).__name__, has_default=True, default=default, is_keyword_only=True
        )
        for name, default in defaults.items()
    ]
