"""Calls into ONNX Runtime's Python API, shared by the adapter and its reproducers."""

import functools
import importlib
import itertools
import re
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import onnx
import onnxruntime as ort

from opconform.adapters.onnx.runtime_api import (
    make_single_node_model,
    make_wrong_arity_model,
    parse_schema_version,
)

PYBIND_STATE = ort.capi._pybind_state
REJECTION_ERRORS = (
    PYBIND_STATE.Fail,
    PYBIND_STATE.InvalidGraph,
    PYBIND_STATE.InvalidArgument,
    PYBIND_STATE.NotImplemented,
    PYBIND_STATE.RuntimeException,
    RuntimeError,
)
# A value for a required attribute, by attribute type.
ATTRIBUTE_VALUES = {
    "INT": 1,
    "FLOAT": 1.0,
    "STRING": "a",
    "INTS": [1, 1],
    "FLOATS": [1.0],
    "STRINGS": ["a"],
}
PREFERRED_TYPES = [
    "tensor(float)",
    "tensor(int64)",
    "tensor(uint8)",
    "tensor(int32)",
    "tensor(double)",
]
MAX_TYPES_PER_PARAMETER = 6


def get_load_error(model: Any) -> Exception | None:
    """Create a session for `model`, and return the error that this raises, if any."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4  # fatal errors only
    try:
        ort.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
        )
    except REJECTION_ERRORS as error:
        return error
    return None


@functools.cache
def get_schema_table() -> dict[tuple[str, str], dict[int, Any]]:
    """Return the schemas by (domain, name), then by since-version."""
    table: dict[tuple[str, str], dict[int, Any]] = {}
    for schema in PYBIND_STATE.get_all_operator_schema():
        table.setdefault((schema.domain, schema.name), {})[schema.since_version] = schema
    return table


def list_schemas() -> list[tuple[str, str, int, bool]]:
    return [
        (domain, name, since_version, schema.deprecated)
        for (domain, name), versions in get_schema_table().items()
        for since_version, schema in versions.items()
    ]


def newest_opsets() -> dict[str, int]:
    """Read each domain's newest opset from the error for a later one: no API reports it."""
    opsets = {}
    for domain in sorted({domain for domain, _ in get_schema_table()}):
        error = get_load_error(make_wrong_arity_model([(domain, 10**6)], domain, "Foo"))
        opsets[domain] = int(re.findall(r"till opset (\d+)", str(error))[0])
    return opsets


def bind_node(imports: Any, domain: str, name: str) -> int:
    error = get_load_error(make_wrong_arity_model(imports, domain, name))
    if error is None:
        return 0  # the node was accepted without being checked against a schema
    if since_version := parse_schema_version(error):
        return since_version
    raise error


def find_schema(domain: str, name: str, opset: int) -> Any:
    """Load invalid nodes until an error names the schema: ONNX Runtime has no lookup API.

    Return `NotImplemented` if no error names it.
    """
    invalid_models = (
        make_wrong_arity_model([(domain, opset)], domain, name, input_count, output_count)
        for input_count, output_count in ((0, 1), (40, 1), (1, 0))
    )
    # An experimental operator's arity is not checked, but a missing kernel names the schema too.
    valid_models = (
        model
        for schema in get_schema_table().get((domain, name), {}).values()
        for model in generate_valid_models(schema, opset)
    )
    for model in itertools.chain(invalid_models, valid_models):
        error = get_load_error(model)
        message = str(error)
        if error and (since_version := parse_schema_version(error)):
            return since_version
        if re.search(r"No Op registered|\(-1\) is not a registered|till opset", message):
            return None
        if "is deprecated in domain_version" in message:
            return "deprecated"
        if match := re.search(rf"{re.escape(name)}\((\d+)\) (node|is not a registered)", message):
            return int(match[1])
    return NotImplemented


def normalize_type(text: str) -> str:
    """Use the kernels' spelling of a map's value type: `tensor(float)`, not a schema's `float`."""
    return re.sub(r"map\((\w+), ?(\w+)\)", r"map(\1,tensor(\2))", text).replace(" ", "")


def parse_type(text: str) -> Any:
    """Convert a type string such as `seq(tensor(float))` to a `TypeProto`."""
    kind, _, inner = text.removesuffix(")").partition("(")
    if kind == "map":
        key, _, value = inner.partition(",")
        return onnx.helper.make_map_type_proto(get_element_type(key), parse_type(value))
    if kind in ("tensor", "sparse_tensor"):
        return getattr(onnx.helper, f"make_{kind}_type_proto")(get_element_type(inner), None)
    if kind == "seq":
        return onnx.helper.make_sequence_type_proto(parse_type(inner))
    return onnx.helper.make_optional_type_proto(parse_type(inner))


def get_element_type(name: str) -> Any:
    return onnx.TensorProto.DataType.Value(name.upper())


def rank_type(text: str) -> tuple[int, str]:
    """Return a sort key that puts `PREFERRED_TYPES` first, and the rest in alphabetical order."""
    return PREFERRED_TYPES.index(text) if text in PREFERRED_TYPES else len(PREFERRED_TYPES), text


def list_type_bindings(schema: Any) -> list[dict[str, str]]:
    """Bind the input type parameters of `schema`: to preferred types, then as each kernel does."""
    allowed_types = {
        parameter.typeStr: sorted(map(normalize_type, parameter.types), key=rank_type)
        for parameter in schema.inputs
    }
    type_count = max(map(len, allowed_types.values()), default=1)
    bindings = [
        {name: types[index % len(types)] for name, types in allowed_types.items()}
        for index in range(min(type_count, MAX_TYPES_PER_PARAMETER))
    ]
    for first_version, last_version, kernel_types in list_kernels(schema.domain, schema.name):
        if first_version <= schema.since_version <= (last_version or first_version):
            bindings.append(
                {name: kernel_types.get(name, types)[0] for name, types in allowed_types.items()}
            )
    return bindings


def generate_valid_models(schema: Any, opset: int) -> Iterator[Any]:
    """Yield models of `schema` at `opset`: each type binding, without and with optional inputs."""
    attributes: dict[str, Any] = {}
    for name, attribute in schema.attributes.items():
        if attribute.required:
            if attribute.type.name not in ATTRIBUTE_VALUES:
                return
            attributes[name] = ATTRIBUTE_VALUES[attribute.type.name]
    outputs = [f"y{index}" for index in range(max(schema.min_output, 1))]
    for binding in list_type_bindings(schema):
        for input_count in sorted({schema.min_input, len(schema.inputs)}):
            inputs = [f"x{index}" for index in range(input_count)]
            node = onnx.helper.make_node(
                schema.name, inputs, outputs, domain=schema.domain, **attributes
            )
            # The last parameter may be variadic.
            last_index = len(schema.inputs) - 1
            parameters = [schema.inputs[min(index, last_index)] for index in range(input_count)]
            types = [parse_type(binding[parameter.typeStr]) for parameter in parameters]
            yield make_single_node_model([(schema.domain, opset)], node, types)


@functools.cache
def loads(domain: str, name: str, opset: int) -> Any:
    """Return whether any valid node of the operator gets a kernel at `opset`."""
    versions = get_schema_table()[domain, name]
    schema = versions[max(version for version in versions if version <= opset)]
    result: Any = NotImplemented
    for model in generate_valid_models(schema, opset):
        error = get_load_error(model)
        # A kernel that rejects the attribute values was still found.
        if error is None or "Exception during initialization" in str(error):
            return True
        if isinstance(error, PYBIND_STATE.NotImplemented):
            result = False
    return result


@functools.cache
def get_kernel_table() -> dict[tuple[str, str], list[Any]]:
    """Return the CPU kernels by (domain, name), as (first version, last version or None, types)."""
    table: dict[tuple[str, str], list[Any]] = {}
    for definition in PYBIND_STATE.get_all_opkernel_def():
        if definition.provider == "CPUExecutionProvider":
            first_version, last_version = definition.version_range
            if last_version == 2**31 - 1:
                last_version = None
            constraints = {
                name: tuple(sorted(types)) for name, types in definition.type_constraints.items()
            }
            kernel = first_version, last_version, constraints
            table.setdefault((definition.domain, definition.op_name), []).append(kernel)
    return table


def list_kernels(domain: str, name: str) -> list[Any]:
    return get_kernel_table().get((domain, name), [])


def list_types(domain: str, name: str) -> dict[int, dict[str, list[str]]]:
    """Return each version's allowed types, by type parameter and by input or output name.

    A kernel's type constraint may use either key.
    """
    return {
        since_version: {
            key: sorted(map(normalize_type, parameter.types))
            for parameter in [*schema.inputs, *schema.outputs]
            for key in (parameter.name, parameter.typeStr)
        }
        for since_version, schema in get_schema_table()[domain, name].items()
    }


@functools.cache
def import_config_parser() -> Any:
    """Import the parser without PyTorch, which its package would spend seconds importing."""
    blocked_modules = {} if "torch" in sys.modules else {"torch": None}
    sys.modules.update(blocked_modules)  # type: ignore[arg-type]  # None makes an import fail
    try:
        return importlib.import_module("onnxruntime.tools.reduced_build_config_parser")
    finally:
        for name in blocked_modules:
            del sys.modules[name]


def config_keeps(text: str, kernel: Any) -> bool:
    """Return whether a reduced build with the configuration `text` includes `kernel`."""
    domain, operator, opset, input_type = kernel
    with tempfile.NamedTemporaryFile("w", suffix=".config", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        try:
            operators, type_filter = import_config_parser().parse_config(
                file.name, bool(input_type)
            )
        except (TypeError, ValueError) as error:
            raise RuntimeError(error) from None
    # The parser returns None for a configuration that includes every operator.
    is_listed = operators is None or operator in operators.get(domain, {}).get(opset, ())
    return is_listed and (
        not type_filter or type_filter.is_typed_registration_needed(domain, operator, input_type)
    )
