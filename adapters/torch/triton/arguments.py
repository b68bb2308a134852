"""Conversion of a launch's arguments to the types that they have on a device."""

from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.jit import JITFunction, TensorWrapper, mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

from opconform.adapters.torch.triton.definedness import has_host_memory
from opconform.adapters.torch.triton.execution import Launch
from opconform.adapters.torch.triton.frontend import map_tuple, translate
from opconform.adapters.torch.triton.monitor import UnsupportedKernelError
from opconform.adapters.torch.triton.tiles import make_descriptor
from opconform.adapters.torch.triton.values import (
    FLOAT32,
    INT32,
    ElementType,
    Value,
    get_element_type,
)

_pointer_types: dict[Any, ElementType] = {}


def has_device_tensor(argument: Any) -> bool:
    """Return whether `argument` contains a tensor that is on an accelerator."""
    if isinstance(argument, tuple):
        return any(map(has_device_tensor, argument))
    if isinstance(argument, TensorWrapper | TensorDescriptor):
        argument = argument.base
    return isinstance(argument, torch.Tensor) and not argument.is_cpu and not argument.is_meta


def _parse_type(name: str) -> ElementType:
    # Later versions of `str_to_ty` have a second parameter, for the value of a constant.
    padding = [None] * (tl.str_to_ty.__code__.co_argcount - 1)
    return get_element_type(tl.str_to_ty(name, *padding))


def _convert_tensor(launch: Launch, name: str, argument: Any) -> Value:
    tensor = argument.base if isinstance(argument, TensorWrapper) else argument
    if not has_host_memory(tensor):
        raise UnsupportedKernelError(f"{name} has no memory on the CPU")
    pointer_type = _pointer_types.get(argument.dtype)
    if pointer_type is None:
        pointer_type = _pointer_types[argument.dtype] = _parse_type(mangle_type(argument))
    region = launch.add_region(name, tensor)
    return Value(np.int64(region.buffer.address + region.start), pointer_type, None, region)


def _convert_value(launch: Launch, name: str, argument: Any, is_specialized: bool) -> Any:
    if type(argument) is int:
        # Triton compiles a separate kernel for the value 1, in which it is a constant.
        if argument == 1 and is_specialized:
            return 1
        if -(2**31) <= argument < 2**31:
            return Value(np.int32(argument), INT32)
    if isinstance(argument, torch.Tensor | TensorWrapper):
        return _convert_tensor(launch, name, argument)
    if isinstance(argument, float):
        return Value(np.float32(argument), FLOAT32)
    if argument is None or isinstance(argument, tl.constexpr | JITFunction):
        return translate(argument)
    if isinstance(argument, tuple):
        indices = iter(range(len(argument)))
        return map_tuple(
            lambda item: _convert_value(launch, f"{name}[{next(indices)}]", item, True), argument
        )
    if isinstance(argument, TensorDescriptor):
        return make_descriptor(
            _convert_tensor(launch, name, argument.base),
            [Value(np.int32(size), INT32) for size in argument.shape],
            argument.strides,
            argument.block_shape,
            getattr(argument, "padding", "zero"),
        )
    type_name = mangle_type(argument)
    if type_name == "constexpr":
        return translate(argument)
    element_type = _parse_type(type_name)
    return Value(element_type.create_scalar(argument), element_type)


def convert_argument(launch: Launch, parameter: Any, argument: Any) -> Any:
    """Return the value of `parameter`, a `KernelParam`, in a kernel that receives `argument`."""
    if parameter.is_constexpr:
        return translate(argument)
    if parameter.annotation_type and isinstance(argument, int | float):
        element_type = _parse_type(parameter.annotation_type)
        return Value(element_type.create_scalar(argument), element_type)
    return _convert_value(launch, parameter.name, argument, not parameter.do_not_specialize)
