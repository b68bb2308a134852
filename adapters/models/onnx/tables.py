"""The installed ONNX Runtime's schemas and CPU kernels."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import onnx.defs
import onnxruntime
from onnxruntime.capi import _pybind_state

from opconform.adapters.models.model import UnreadableModelError
from opconform.adapters.models.onnx.value_types import ValueType, ValueTypes

RUNTIME_NAME = f"ONNX Runtime {onnxruntime.__version__}"
_UNBOUNDED_VERSION = 2**31 - 1


class FormalParameter(NamedTuple):
    name: str
    variable: str
    """A type variable such as `T`, or a type. Empty for a heterogeneous variadic parameter."""
    types: Sequence[str]

    @property
    def only_type(self) -> ValueType:
        return self.types[0] if len(self.types) == 1 else None


class KernelRegistration(NamedTuple):
    first: int
    last: int | None
    constraints: Mapping[str, Sequence[str]]

    def matches_version(self, since: int) -> bool:
        """Return whether the kernel implements the schema version `since`.

        A kernel without a last version implements only its first one.
        """
        return self.first == since or (self.last is not None and self.first < since <= self.last)


@dataclass(eq=False)
class OnnxSchema:
    domain: str
    operator: str
    since: int
    last: int | None
    _native: Any

    @property
    def is_deprecated(self) -> bool:
        return bool(self._native.deprecated)

    @cached_property
    def inputs(self) -> list[FormalParameter]:
        return list(map(_convert_parameter, self._native.inputs))

    @cached_property
    def outputs(self) -> list[FormalParameter]:
        return list(map(_convert_parameter, self._native.outputs))

    @cached_property
    def registrations(self) -> list[KernelRegistration]:
        registrations = []
        for kernel in _load_kernels()[self.domain, self.operator]:
            first, last = kernel.version_range
            last = None if last == _UNBOUNDED_VERSION else last
            registrations.append(KernelRegistration(first, last, kernel.type_constraints))
        return [kernel for kernel in registrations if kernel.matches_version(self.since)]

    def infer_output_types(self, inputs: ValueTypes, count: int) -> list[ValueType]:
        """Infer the types of `count` outputs from `inputs` and the signature alone."""
        bindings = self._bind_type_variables(inputs, ())
        parameters = [parameter for parameter, _ in _pair_arguments(self.outputs, [None] * count)]
        return [
            bindings.get(parameter.variable, parameter.only_type) for parameter in parameters
        ] or [None] * count

    def infer_input_types(self, inputs: ValueTypes, outputs: ValueTypes) -> tuple[ValueType, ...]:
        """Give each unknown type in `inputs` that of an argument with the same type variable."""
        bindings = self._bind_type_variables(inputs, outputs)
        inferred = (
            bindings.get(parameter.variable, parameter.only_type)
            if value_type is None
            else value_type
            for parameter, value_type in _pair_arguments(self.inputs, inputs)
        )
        return tuple(inferred) or tuple(inputs)

    def choose_input_types(self, inputs: ValueTypes, kernel: KernelRegistration) -> list[ValueType]:
        """Replace each unknown type in `inputs` with a type that `kernel` accepts."""
        input_types = []
        for parameter, value_type in _pair_arguments(self.inputs, inputs):
            allowed_types = kernel.constraints.get(parameter.variable) or parameter.types
            input_types.append(
                min(allowed_types, default=None) if value_type is None else value_type
            )
        return input_types

    def find_registration(
        self, inputs: ValueTypes, outputs: ValueTypes
    ) -> KernelRegistration | None:
        return next(iter(self.match_registrations(inputs, outputs)), None)

    def match_registrations(
        self, inputs: ValueTypes, outputs: ValueTypes
    ) -> list[KernelRegistration]:
        """Return the kernels that accept the known types in `inputs` and `outputs`."""
        # Schemas and kernels spell the other kinds of type differently.
        bindings = {
            name: value_type
            for name, value_type in self._bind_type_variables(inputs, outputs).items()
            if value_type.startswith("tensor")
        }
        return [
            kernel
            for kernel in self.registrations
            if all(
                bindings[key] in types
                for key, types in kernel.constraints.items()
                if key in bindings
            )
        ]

    def _bind_type_variables(self, inputs: ValueTypes, outputs: ValueTypes) -> dict[str, str]:
        """Map type variables and parameter names, which kernels also constrain, to types."""
        bindings: dict[str, str] = {}
        pairs = [*_pair_arguments(self.inputs, inputs), *_pair_arguments(self.outputs, outputs)]
        for parameter, value_type in reversed(pairs):
            if value_type and parameter.variable:
                bindings[parameter.variable] = value_type
        return {
            parameter.name: value_type
            for parameter, value_type in pairs
            if value_type and parameter.variable
        } | bindings


def normalize_domain(domain: str) -> str:
    return domain or "ai.onnx"


@cache
def find_schema(domain: str, operator: str, opset: int) -> OnnxSchema | None:
    """Return the schema of `operator` at `opset`, or None if the runtime does not define it."""
    versions = _load_schemas().get((domain, operator), {})
    if not (eligible_versions := [since for since in versions if since <= opset]):
        return None
    if opset > (latest_opset := get_latest_opsets()[domain]):
        raise UnreadableModelError(
            f"imports {domain} opset {opset}, and {RUNTIME_NAME} ends at {latest_opset}"
        )
    last = min((since - 1 for since in versions if since > opset), default=None)
    return OnnxSchema(
        domain, operator, max(eligible_versions), last, versions[max(eligible_versions)]
    )


def is_standard_domain(domain: str) -> bool:
    return domain in get_latest_opsets() or domain in onnx.defs.C.schema_version_map()


@cache
def get_operator_names() -> frozenset[str]:
    return frozenset(f"{domain};{operator}" for domain, operator in _load_schemas())


@cache
def _load_schemas() -> dict[tuple[str, str], dict[int, Any]]:
    schemas: dict[tuple[str, str], dict[int, Any]] = defaultdict(dict)
    for schema in _pybind_state.get_all_operator_schema():
        schemas[normalize_domain(schema.domain), schema.name][schema.since_version] = schema
    return dict(schemas)


@cache
def get_latest_opsets() -> dict[str, int]:
    sorted_versions = sorted(
        (max(versions), domain) for (domain, _), versions in _load_schemas().items()
    )
    return {domain: since for since, domain in sorted_versions}


@cache
def _load_kernels() -> dict[tuple[str, str], list[Any]]:
    kernels = defaultdict(list)
    for kernel in _pybind_state.get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider":
            kernels[normalize_domain(kernel.domain), kernel.op_name].append(kernel)
    return kernels


def _convert_parameter(native: Any) -> FormalParameter:
    is_heterogeneous = native.option.name == "Variadic" and not native.isHomogeneous
    return FormalParameter(
        native.name, "" if is_heterogeneous else native.typeStr, list(native.types)
    )


def _pair_arguments(
    parameters: list[FormalParameter], argument_types: ValueTypes
) -> Iterator[tuple[FormalParameter, ValueType]]:
    """Pair `argument_types` with `parameters`, the last of which takes all extra arguments."""
    for index, value_type in enumerate(argument_types if parameters else ()):
        yield parameters[min(index, len(parameters) - 1)], value_type
