"""The operators of a custom-op library, which no table of the runtime lists.

The library's `RegisterCustomOps` gets a copy of the C API whose functions record each `OrtCustomOp`
that it adds, and each attribute that a kernel reads. This happens in a fork, because a library
keeps the API that it was given.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from opconform.adapters.onnxruntime.ops.definitions import (
    TENSOR_TYPES,
    Arity,
    Attribute,
    FormalParameter,
    NodeDefinition,
    format_tensor_type,
)
from opconform.adapters.onnxruntime.ops.models import build_model
from opconform.adapters.onnxruntime.ops.nodes import build_sample_node
from opconform.adapters.onnxruntime.ops.sessions import CPU_PROVIDER, FATAL_SEVERITY
from opconform.adapters.onnxruntime.runtime_api import ATTRIBUTE_VALUES
from opconform.adapters.onnxruntime.runtime_api_custom_ops import (
    API_FUNCTION_INDICES,
    WORD,
    call_api,
    create_object,
    get_api_base,
)
from opconform.fuzz.workers.forked import try_in_fork
from opconform.reports.errors import UsageError

_ATTRIBUTE_READERS = {
    85: ("FLOAT", 3), 86: ("INT", 3), 87: ("STRING", 4), 162: ("FLOATS", 4), 163: ("INTS", 4),
}  # fmt: skip
"""By its index in `OrtApi`, the type that each reads, and the number of its arguments."""
_OP_FIELDS = {
    "GetName": 2, "GetExecutionProviderType": 3, "GetInputType": 4, "GetInputTypeCount": 5,
    "GetOutputType": 6, "GetOutputTypeCount": 7, "GetInputCharacteristic": 10,
    "GetOutputCharacteristic": 11, "InferOutputShapeFn": 19, "GetStartVersion": 20,
}  # fmt: skip
"""The index of each function among the words of an `OrtCustomOp`."""
_FIRST_API_VERSIONS = {"Characteristic": 8, "InferOutputShapeFn": 17, "GetStartVersion": 17}
_ARITIES: tuple[Arity, ...] = ("Single", "Optional", "Variadic")
_API_WORD_COUNT = 1024  # more than any release has; the rest is other constant data
_INT_MASK = 2**32 - 1
_MAX_ATTRIBUTE_ROUNDS = 8


def list_custom_definitions(library: str, provider: str) -> list[NodeDefinition]:
    definitions = try_in_fork(lambda: _LibraryInspector(library).list_definitions(provider))
    if definitions is None:
        raise UsageError(f"RegisterCustomOps of {library} has crashed")
    if not definitions:
        raise UsageError(f"RegisterCustomOps of {library} adds no operator")
    return definitions


class _LibraryInspector:
    def __init__(self, library: str) -> None:
        try:
            register = ctypes.CDLL(library).RegisterCustomOps
        except (OSError, AttributeError) as error:
            raise UsageError(f"{library} is not a custom-op library: {error}") from None
        self._environment = create_object("CreateEnv", FATAL_SEVERITY, b"opconform")
        self._options = create_object("CreateSessionOptions")
        call_api("SetSessionGraphOptimizationLevel", self._options, 0)
        call_api("SetIntraOpNumThreads", self._options, 1)
        self._domain_names: dict[int, str] = {}
        self._operators: list[tuple[str, int]] = []
        self._attribute_types: dict[str, str] = {}
        self._callbacks: list[Any] = []
        self._table = (WORD * _API_WORD_COUNT)()
        get_api = ctypes.CFUNCTYPE(WORD, WORD)(self._get_api)
        api_base = (WORD * 2)(ctypes.cast(get_api, WORD), get_api_base()[1])
        self._callbacks += [get_api, api_base]
        register.restype, register.argtypes = WORD, [WORD, WORD]
        if register(self._options, api_base):
            raise UsageError(f"RegisterCustomOps of {library} has returned an error")

    def _get_api(self, version: int) -> int | None:
        address = _call_function(get_api_base()[0], version & _INT_MASK)
        if address and not self._table[0]:
            ctypes.memmove(self._table, address, ctypes.sizeof(self._table))
            self._observe(API_FUNCTION_INDICES["CreateCustomOpDomain"], 2, self._record_domain)
            self._observe(API_FUNCTION_INDICES["CustomOpDomain_Add"], 2, self._record_operator)
            for index, (type_name, count) in _ATTRIBUTE_READERS.items():
                self._observe(index, count, partial(self._record_attribute, type_name))
        return ctypes.addressof(self._table) if address else None

    def _observe(self, index: int, argument_count: int, record: Callable[..., None]) -> None:
        """Call `record` with the arguments of the API function at `index`, after that function."""
        original = self._table[index] or 0

        def call_and_record(*arguments: int) -> int:
            status = _call_function(original, *arguments)
            record(*arguments)
            return status

        self._callbacks.append(ctypes.CFUNCTYPE(WORD, *[WORD] * argument_count)(call_and_record))
        self._table[index] = ctypes.cast(self._callbacks[-1], WORD)

    def _record_domain(self, name: int, output: int) -> None:
        self._domain_names[WORD.from_address(output).value or 0] = _read_string(name)

    def _record_operator(self, domain: int, operator: int) -> None:
        self._operators.append((self._domain_names[domain], operator))

    def _record_attribute(self, type_name: str, _: int, name: int, *outputs: int) -> None:
        self._attribute_types.setdefault(_read_string(name), type_name)

    def list_definitions(self, provider: str) -> list[NodeDefinition]:
        overloads: dict[str, list[NodeDefinition]] = {}
        for domain, address in self._operators:
            definition = _read_definition(domain, address, provider)
            overloads.setdefault(definition.name, []).append(definition)
        definitions = []
        for candidates in map(overloads.__getitem__, sorted(overloads)):
            usable = [item for item in candidates if not item.unsupported_reason]
            definition = _merge_overloads(usable) if usable else candidates[0]
            # A kernel may crash on the placeholder value of an attribute.
            attributes = try_in_fork(partial(self._find_attributes, usable[0])) if usable else ()
            definitions.append(replace(definition, attributes=attributes or ()))
        return definitions

    def _find_attributes(self, definition: NodeDefinition) -> tuple[Attribute, ...]:
        """Create the kernel of `definition`, with more attributes for as long as that fails."""
        node = build_sample_node(definition)
        attributes: tuple[Attribute, ...] = ()
        for _ in range(_MAX_ATTRIBUTE_ROUNDS):
            model = build_model(node).SerializeToString()
            try:
                create_object(
                    "CreateSessionFromArray", self._environment, model, len(model), self._options
                )
            except RuntimeError:
                is_complete = len(attributes) == len(self._attribute_types)
            else:
                is_complete = True
            attributes = tuple([Attribute(*item) for item in self._attribute_types.items()])
            if is_complete:
                break
            node.attributes = [(item, ATTRIBUTE_VALUES[item.type_name]) for item in attributes]
        return attributes


def _call_function(address: int, *arguments: Any) -> int:
    return ctypes.CFUNCTYPE(WORD, *[WORD] * len(arguments))(address)(*arguments) or 0


def _read_string(address: int) -> str:
    return ctypes.string_at(address).decode(errors="replace") if address else ""


def _get_op_field(operator: int, name: str) -> int:
    """Return the address of the function `name` of an `OrtCustomOp`, or 0 if it has none."""
    version = ctypes.c_uint32.from_address(operator).value
    if any(key in name and version < first for key, first in _FIRST_API_VERSIONS.items()):
        return 0
    return WORD.from_address(operator + _OP_FIELDS[name] * ctypes.sizeof(WORD)).value or 0


def _query_op(operator: int, name: str, *arguments: int) -> int:
    address = _get_op_field(operator, name)
    return _call_function(address, operator, *arguments) if address else 0


def _read_definition(domain: str, operator: int, provider: str) -> NodeDefinition:
    kernel_provider = _read_string(_query_op(operator, "GetExecutionProviderType")) or CPU_PROVIDER
    return NodeDefinition(
        domain=domain,
        op_type=_read_string(_query_op(operator, "GetName")),
        opset=_query_op(operator, "GetStartVersion") & _INT_MASK or 1,
        inputs=_read_parameters(operator, "Input"),
        outputs=_read_parameters(operator, "Output"),
        attributes=(),
        is_custom=True,
        unsupported_reason=""
        if kernel_provider == provider
        else f"{provider} has no kernel for it",
        has_shape_inference=bool(_get_op_field(operator, "InferOutputShapeFn")),
    )


def _read_parameters(operator: int, side: str) -> tuple[FormalParameter, ...]:
    parameters = []
    for index in range(_query_op(operator, f"Get{side}TypeCount")):
        element_type = _query_op(operator, f"Get{side}Type", index) & _INT_MASK
        arity = _ARITIES[_query_op(operator, f"Get{side}Characteristic", index) & _INT_MASK]
        types = frozenset([format_tensor_type(element_type)]) if element_type else TENSOR_TYPES
        parameters.append(FormalParameter(f"{side.lower()}{index}", arity, "", types))
    return tuple(parameters)


def _merge_overloads(overloads: Sequence[NodeDefinition]) -> NodeDefinition:
    """Return the newest of `overloads`, with the input types of each kernel of that version."""
    newest = max(overloads, key=lambda definition: definition.opset)
    peers = [item.inputs for item in overloads if item.opset == newest.opset]
    inputs = []
    for index, formal in enumerate(newest.inputs):
        types = [sorted(peer[index].types) for peer in peers if index < len(peer)]
        # Inputs that have the same type in each of several kernels vary together.
        variable = repr(types) if len(peers) > 1 else ""
        inputs.append(replace(formal, types=frozenset().union(*types), type_variable=variable))
    return replace(newest, inputs=tuple(inputs))
