"""The arguments of each registered kernel, and the PyTorch operator that specifies its results."""

from typing import Any

import torch
from msgspec import Struct
from msgspec.structs import replace

from opconform.adapters.torch.ops.schemas import build_parameter
from opconform.fuzz.operators.calls import OperatorParameter

# An exported program has only dense CPU tensors.
_TENSOR_OPTIONS = ("layout", "device", "pin_memory")


class KernelSignature(Struct, frozen=True):
    name: str
    text: str
    """The schema in PyTorch's notation."""
    stack: tuple[OperatorParameter, ...]
    """The arguments of the kernel, in order."""
    results: tuple[OperatorParameter, ...]
    counterpart: Any = None
    """The functional `OpOverload` that export replaces by this kernel, if PyTorch has one."""

    @property
    def out_parameters(self) -> list[OperatorParameter]:
        return [parameter for parameter in self.stack if is_out_parameter(parameter)]


def is_out_parameter(parameter: OperatorParameter) -> bool:
    return parameter.is_written and parameter.is_keyword_only


def find_signature(name: str, declaration: str) -> KernelSignature | None:
    """Describe the kernel `name` from the schema `declaration`, or else from PyTorch's schema."""
    base_name, _, overload_name = name.partition(".")
    overloads = torch._C._jit_get_schemas_for_operator(base_name)
    if declaration:
        schema = torch._C.parse_schema(declaration)
    else:
        schema = next((item for item in overloads if item.overload_name == overload_name), None)
    if schema is None:
        return None
    stack = tuple(map(build_parameter, schema.arguments))
    inputs = [parameter for parameter in stack if not is_out_parameter(parameter)]
    matches = [item for item in overloads if _is_counterpart(item, inputs)]
    counterpart = None
    if matches:
        namespace, _, operator = base_name.partition("::")
        best = min(matches, key=lambda item: len(item.arguments))
        packet = getattr(getattr(torch.ops, namespace), operator)
        counterpart = getattr(packet, best.overload_name or "default")
    results = tuple(map(build_parameter, schema.returns))
    return KernelSignature(name, str(schema), stack, results, counterpart)


def list_counterpart_parameters(schema: Any) -> list[OperatorParameter]:
    """Return the parameters of the functional `schema` that an exported program can vary."""
    return [
        build_parameter(argument)
        for argument in schema.arguments
        if not (argument.kwarg_only and argument.name in _TENSOR_OPTIONS)
    ]


def _is_counterpart(schema: Any, inputs: list[OperatorParameter]) -> bool:
    """Return whether `schema` takes `inputs`, and at most a `dtype`, which the out tensor gives."""
    name = f"{schema.name}.{schema.overload_name}".removesuffix(".")
    if not torch._C._dispatch_has_kernel(name):  # it exists only in TorchScript
        return False
    names = {parameter.name for parameter in inputs}
    parameters = [
        parameter
        for parameter in list_counterpart_parameters(schema)
        if parameter.name != "dtype" or "dtype" in names
    ]
    is_implemented = torch._C._dispatch_has_computed_kernel_for_dispatch_key(name, "CPU")
    return is_implemented and [*map(_get_type, parameters)] == [*map(_get_type, inputs)]


def _get_type(parameter: OperatorParameter) -> OperatorParameter:
    return replace(parameter, has_default=False, default=None, is_keyword_only=False, length=None)
