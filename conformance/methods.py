"""The methods of the contracts of `opconform run`, for validating adapters and wire messages.

`OperatorBackend`, the contract of `opconform ops`, is described in `adapters.wire.backend_methods`.
"""

import inspect
import re
from functools import cache
from typing import Any, get_type_hints

from msgspec import Struct

from opconform.conformance.allowlist.contract import AllowlistDialect, Allowlists, ListFiles
from opconform.conformance.dispatch.contract import DispatchTarget, Undo
from opconform.conformance.dispatch.function_contract import FunctionRegistryTarget
from opconform.conformance.dispatch.kernel_keys import KernelKeyTarget
from opconform.conformance.opset.contract import BuiltInSchemas, Kernels, Registering
from opconform.conformance.schema.contract import SchemaDialect, SchemaTarget
from opconform.conformance.tensor import contract as tensor
from opconform.fuzz.generators.tensor.calls import Argument
from opconform.reference_impl import DispatchDialect, OpsetDialect, TensorDialect

CONTRACTS: dict[str, tuple[type, ...]] = {
    "schema": (SchemaTarget,),
    "dispatch": (DispatchTarget, FunctionRegistryTarget, KernelKeyTarget),
    "tensor": (
        tensor.TensorChecks,
        tensor.TensorAssertions,
        tensor.TensorArithmetic,
        tensor.TensorStorage,
        tensor.TensorTypes,
    ),
    "opset": (BuiltInSchemas, Registering, Kernels),
    "allowlist": (Allowlists, ListFiles),
}
CAPABILITIES = (
    "copies_between_devices",
    "has_namespaces",
    "has_private_use_keys",
    "has_read_only_tensors",
)
"""Boolean adapter attributes that a rule may require, as it requires methods."""


class Dialects(Struct, frozen=True, forbid_unknown_fields=True):
    """The dialect of each suite. Each field has the name of the adapter's attribute."""

    schema_dialect: SchemaDialect = SchemaDialect()
    dispatch_dialect: DispatchDialect = DispatchDialect()
    tensor_dialect: TensorDialect = TensorDialect()
    opset_dialect: OpsetDialect = OpsetDialect()
    allowlist_dialect: AllowlistDialect = AllowlistDialect()


class ContractMethod(Struct, frozen=True):
    """The signature and docstring of one method that an adapter may implement."""

    name: str
    suite: str
    parameters: dict[str, Any]
    variadic_type: Any
    """The type of the method's `*args`, or None if it has none."""
    return_type: Any
    description: str

    @property
    def is_registration(self) -> bool:
        """Whether the method returns a function that undoes its effect."""
        return bool(self.return_type == Undo)

    def get_argument_types(self, argument_count: int) -> list[Any]:
        """Return the type of each argument in a call with `argument_count` arguments."""
        variadic_count = argument_count - len(self.parameters)
        return [*self.parameters.values()] + [self.variadic_type] * variadic_count

    def __str__(self) -> str:
        names = ["self", *self.parameters]
        if self.variadic_type:
            names.append("*args")
        return f"{self.name}({', '.join(names)})"


@cache
def get_contract_methods() -> dict[str, ContractMethod]:
    """Return the public methods of `CONTRACTS`, by name."""
    return {
        name: _describe_method(name, suite, function)
        for suite, contracts in CONTRACTS.items()
        for contract in contracts
        for name, function in vars(contract).items()
        if inspect.isfunction(function) and not name.startswith("_")
    }


@cache
def needs_stateful_method(needs: tuple[str, ...]) -> bool:
    """Return whether a rule's `needs` name a method of a contract that has registrations."""
    methods = get_contract_methods()
    names = set(re.findall(r"\w+", " ".join(needs)))
    return any(
        not names.isdisjoint(vars(contract))
        and (
            contract is FunctionRegistryTarget
            or any(methods[name].is_registration for name in vars(contract) if name in methods)
        )
        for contracts in CONTRACTS.values()
        for contract in contracts
    )


def _describe_method(name: str, suite: str, function: Any) -> ContractMethod:
    # `object` cannot be serialized, so it is narrowed to the types that generators produce.
    type_hints = {
        parameter: Argument if hint is object else hint
        for parameter, hint in get_type_hints(function).items()
    }
    return_type = type_hints.pop("return")
    variadic_name = inspect.getfullargspec(function).varargs
    variadic_type = type_hints.pop(variadic_name) if variadic_name else None
    description = " ".join((function.__doc__ or "").split())
    return ContractMethod(name, suite, type_hints, variadic_type, return_type, description)
