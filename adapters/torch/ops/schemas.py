"""Conversion of an operator's registration in PyTorch to an `OperatorSchema`."""

from functools import cache
from typing import Any

import torch
from msgspec.structs import replace

from opconform.adapters.operator_listing import (
    MISSING_FAKE_KERNELS,
    OperatorListing,
    format_schema,
)
from opconform.adapters.torch.ops.handles import get_overload
from opconform.adapters.torch.ops.implementations import get_implementation, has_kernel
from opconform.adapters.torch.ops.loading import generated_autograd_operators
from opconform.fuzz.operators.calls import FakeKernel, OperatorParameter, OperatorSchema
from opconform.reports.model import Implementation

_KIND_ALIASES = {"number": "Scalar", "SymInt": "int", "SymFloat": "float", "SymBool": "bool"}
_PRIMITIVE_KINDS = ("int", "float", "bool", "str", "Scalar")
_IMPLICIT = "CompositeImplicitAutograd"
_DATA_DEPENDENT_TAGS = ("dynamic_output_shape", "data_dependent_output")
_LAYOUT_PREFIXES = ("", "Sparse", "SparseCsr", "Quantized", "NestedTensor", "Mkldnn")
_DEVICE_KEYS = (
    *("CPU", "CUDA", "HIP", "XLA", "MPS", "IPU", "XPU", "HPU", "VE", "Lazy", "MTIA", "MAIA"),
    *("Vulkan", "Metal", "PrivateUse1", "PrivateUse2", "PrivateUse3"),
)


@cache
def build_schema(name: str, dispatch_key: str) -> OperatorSchema:
    """Describe the operator `name` for the device whose key is `dispatch_key`."""
    operator = get_overload(name)
    tags = {tag.name for tag in operator.tags}
    parameters = tuple(map(build_parameter, operator._schema.arguments))
    has_autograd_kernel = has_kernel(name, "Autograd", f"Autograd{dispatch_key}", _IMPLICIT)
    if dispatch_key != "CPU" and all(parameter.kind != "Tensor" for parameter in parameters):
        parameters, has_autograd_kernel = tuple(map(_require_device, parameters)), False
    return OperatorSchema(
        name=name,
        parameters=parameters,
        results=tuple(map(build_parameter, operator._schema.returns)),
        has_python_kernel=has_python_kernel(name, dispatch_key),
        unsupported_reason=_get_unsupported_reason(name, dispatch_key),
        fake_kernel=_get_fake_kernel(name, dispatch_key),
        has_autograd_kernel=has_autograd_kernel,
        needs_contiguous_inputs="needs_contiguous_strides" in tags,
        # tags.yaml defines this tag only for operators that decompose.
        may_alias_or_mutate="maybe_aliasing_or_mutating" in tags and has_kernel(name, _IMPLICIT),
        is_seeded="nondeterministic_seeded" in tags,
        is_bitwise_nondeterministic="nondeterministic_bitwise" in tags,
        only_changes_metadata="inplace_view" in tags,
        has_data_dependent_results=not tags.isdisjoint(_DATA_DEPENDENT_TAGS),
    )


def _require_device(parameter: OperatorParameter) -> OperatorParameter:
    """Make `parameter` required if it is the device of a factory, whose default is the CPU."""
    if parameter.kind != "Device":
        return parameter
    return replace(parameter, is_optional=False, has_default=False)


def has_python_kernel(name: str, dispatch_key: str) -> bool:
    keys = (dispatch_key, "CompositeExplicitAutograd", _IMPLICIT, "")
    return any(f"{name.replace('::', '/')}/{key}" in torch.library._impls for key in keys)


def build_listing(schema: OperatorSchema, dispatch_key: str) -> OperatorListing:
    name = schema.name
    if not schema.is_registered:
        return OperatorListing(
            name=name,
            schema=format_schema(schema),
            unsupported_reason="",
            has_fake_kernel=False,
            has_backward=schema.has_autograd_kernel,
        )
    # `custom_op` registers an autograd kernel that only raises, until it is given a backward.
    definition = torch._library.custom_ops.OPDEFS.get(name)
    autograd_keys = "Autograd", f"Autograd{dispatch_key}"
    has_backward = schema.is_composite or has_kernel(name, *autograd_keys)
    return OperatorListing(
        name=name,
        schema=str(get_overload(name)._schema),
        unsupported_reason=schema.unsupported_reason,
        has_fake_kernel=schema.fake_kernel not in MISSING_FAKE_KERNELS,
        has_backward=definition._backward_fn is not None if definition else has_backward,
        implementation=None if dispatch_key == "CPU" else _get_implementation(schema, dispatch_key),
    )


def _get_implementation(schema: OperatorSchema, dispatch_key: str) -> Implementation:
    implementation = get_implementation(schema.name, dispatch_key)
    # An operator without a backend kernel may be computed by one that runs earlier.
    return (
        "composite"
        if implementation == "missing" and not schema.unsupported_reason
        else implementation
    )


def _get_unsupported_reason(name: str, dispatch_key: str) -> str:
    """Return why no call with dense tensors can reach a kernel for `dispatch_key`, or ""."""
    is_missing = dispatch_key != "CPU" and get_implementation(name, dispatch_key) == "missing"
    if is_missing and name.startswith("aten::"):
        return f"it has no kernel for {dispatch_key}"
    # This covers composite and catch-all kernels, and a fallback for the backend.
    if torch._C._dispatch_has_computed_kernel_for_dispatch_key(name, dispatch_key):
        return ""
    backend_keys = [key for key in _list_backend_keys() if has_kernel(name, key)]
    # A factory function selects a sparse or quantized kernel by its layout or dtype argument.
    has_variant = any(key.endswith(dispatch_key) for key in backend_keys)
    if has_variant and has_kernel(name, "BackendSelect"):
        return ""
    if _may_compute_above_backend(name, dispatch_key):
        return ""
    if not backend_keys:
        return f"it has no kernel for {dispatch_key} or any other device"
    reason = f"it has no kernel for {dispatch_key}, only for {', '.join(backend_keys)}"
    devices = [key.lower() for key in ("CPU", "CUDA") if key in backend_keys]
    return f"{reason}: add --device {devices[0]}" if devices else reason


def _may_compute_above_backend(name: str, dispatch_key: str) -> bool:
    """Return whether a kernel that runs before the backend's may compute the result itself.

    Those that PyTorch generates only redispatch. Only a call can tell what any other does.
    """
    utilities = torch._library.utils
    if name in torch._library.custom_ops.OPDEFS or utilities.is_builtin(get_overload(name)):
        return False
    keys = [f"Autograd{dispatch_key}", "ADInplaceOrView", "BackendSelect"]
    if name not in generated_autograd_operators:
        keys.append("Autograd")
    return has_kernel(name, *keys)


@cache
def _list_backend_keys() -> list[str]:
    """List the dispatch keys of this release that name a device, with or without a layout."""
    keys = [layout + device for layout in _LAYOUT_PREFIXES for device in _DEVICE_KEYS]
    return [key for key in keys if torch._C._parse_dispatch_key(key) is not None]


def _unwrap_type(jit_type: Any, wrapper_kind: str) -> tuple[Any, bool]:
    """Return the element type and True if `jit_type` is of `wrapper_kind`, or else it and False."""
    if jit_type.kind() == wrapper_kind:
        return jit_type.getElementType(), True
    return jit_type, False


def build_parameter(argument: Any) -> OperatorParameter:
    jit_type, is_optional = _unwrap_type(argument.real_type, "OptionalType")
    jit_type, is_list = _unwrap_type(jit_type, "ListType")
    jit_type, has_optional_items = _unwrap_type(jit_type, "OptionalType")
    kind = _KIND_ALIASES.get(str(jit_type), str(jit_type))
    default = argument.default_value if kind in _PRIMITIVE_KINDS else None
    alias_info = argument.alias_info
    is_wildcard = alias_info and "*" in alias_info.after_set
    return OperatorParameter(
        argument.name,
        kind,
        is_optional=is_optional,
        is_list=is_list,
        length=argument.N if argument.N != 1 else None,
        has_optional_items=has_optional_items,
        has_default=argument.has_default_value(),
        default=tuple(default) if isinstance(default, list) else default,
        is_keyword_only=argument.kwarg_only,
        aliases=alias_info and frozenset(() if is_wildcard else alias_info.before_set),
        is_written=bool(alias_info and alias_info.is_write),
    )


def _get_fake_kernel(name: str, dispatch_key: str) -> FakeKernel:
    operator, utilities = get_overload(name), torch._library.utils
    # `custom_op` registers one that only raises, until its author gives it a real one.
    definition = torch._library.custom_ops.OPDEFS.get(name)
    is_registered = definition._abstract_fn is not None if definition else has_kernel(name, "Meta")
    if is_registered:
        return "registered"
    if has_kernel(name, _IMPLICIT) and not has_kernel(name, dispatch_key):
        return "decomposition"
    if utilities.can_generate_trivial_fake_impl(operator):
        return "derived"
    if definition:
        return "none"
    if has_kernel(name, "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"):
        return "derived"
    # PyTorch gives this tag to each `custom_op` and to each operator of its own.
    is_tagged = torch.Tag.pt2_compliant_tag in operator.tags
    return "promised" if is_tagged and not utilities.is_builtin(operator) else "none"
