"""How a device's backend implements each operator, as the dispatcher's tables show it."""

from typing import Any

import torch

from opconform.adapters.torch.ops.handles import get_overload
from opconform.reports.model import Implementation

_STRUCTURED_KEY = "CompositeExplicitAutogradNonFunctional"
_COMPOSITE_KEYS = ("CompositeImplicitAutograd", "CompositeExplicitAutograd", _STRUCTURED_KEY)


def has_kernel(name: str, *dispatch_keys: str) -> bool:
    """Return whether the operator `name` has a kernel for any of the existing `dispatch_keys`."""
    keys = filter(torch._C._parse_dispatch_key, dispatch_keys)
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(name, key) for key in keys)


def get_implementation(name: str, dispatch_key: str) -> Implementation:
    """Return what runs when the operator `name` gets dense tensors of `dispatch_key`."""
    if has_kernel(name, dispatch_key, f"Autograd{dispatch_key}"):
        return "kernel"
    if delegate := _find_delegate(name, dispatch_key):
        implementation = get_implementation(delegate, dispatch_key)
        return "composite" if implementation == "kernel" else implementation
    if has_kernel(name, *_COMPOSITE_KEYS):
        return "composite"
    has_fallback = torch._C._dispatch_has_computed_kernel_for_dispatch_key(name, dispatch_key)
    return "fallback" if has_fallback else "missing"


def _find_delegate(name: str, dispatch_key: str) -> str:
    """Return the `out` overload that computes the structured operator `name`, or ""."""
    if has_kernel(name, dispatch_key) or not has_kernel(name, _STRUCTURED_KEY):
        return ""
    operator = get_overload(name)
    if operator.namespace != "aten" or any(item.is_out for item in operator._schema.arguments):
        return ""
    packet_name = operator._opname.removesuffix("_")
    for schema in torch._C._jit_get_schemas_for_operator(f"aten::{packet_name}"):
        has_out = any(argument.is_out for argument in schema.arguments)
        if has_out and _list_inputs(schema) == _list_inputs(operator._schema):
            return f"{schema.name}.{schema.overload_name}"
    return ""


def _list_inputs(schema: Any) -> list[tuple[str, str]]:
    return [(item.name, str(item.type)) for item in schema.arguments if not item.is_out]
