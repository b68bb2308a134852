"""Calls into PyTorch's tensor checks and operator list parser, shared with reproducers.

A reproducer gets a copy of the definitions that it uses, from here and from `runtime_api`.
"""

import ctypes
import json
from typing import Any

import torch
from torchgen.selective_build.selector import SelectiveBuilder  # type: ignore[import-untyped]

from opconform.adapters.torch.runtime_api import REJECTION_ERRORS as REJECTION_ERRORS
from opconform.adapters.torch.runtime_api import is_accepted


def make_tensor(
    sizes: Any = (), strides: Any = (), dtype: str = "float32", offset: int = 0, key: str = "CPU"
) -> Any:
    last_offset = sum([(size - 1) * stride for size, stride in zip(sizes, strides, strict=True)])
    element_count = offset + (0 if 0 in sizes else last_offset + 1)
    # A large tensor goes on the meta device. From rank 5 on, only its layout is ever checked.
    max_element_count = 2**21 if len(sizes) < 5 else 2**10
    device = "meta" if element_count > max_element_count else key.lower()
    allocate = torch._empty_affine_quantized if dtype[0] == "q" else torch.empty
    buffer = allocate([element_count], dtype=getattr(torch, dtype), device=device)
    return buffer.as_strided(sizes, strides, offset)


def make_backend_tensor(
    key: str, sizes: Any = (), dtype: str = "float32", nnz: int = 0, dense_dims: int = 0
) -> Any:
    torch_dtype = getattr(torch, dtype)
    if key == "SparseCPU":
        rank = len(sizes) - dense_dims
        indices = torch.zeros(rank, nnz, dtype=torch.int64)
        values = torch.zeros(nnz, *sizes[rank:], dtype=torch_dtype)
        return torch.sparse_coo_tensor(indices, values, sizes, check_invariants=False)
    if key == "QuantizedCPU":
        return torch.quantize_per_tensor(torch.zeros(sizes), 1.0, 0, torch_dtype)
    dense = torch.zeros(sizes, dtype=torch_dtype)
    if key == "MkldnnCPU":
        return dense.to_mkldnn()
    if key == "SparseCsrCPU":
        return dense.to_sparse_csr()
    raise RuntimeError(f"{key} tensors are not created: outcomes must not depend on the hardware")


def has_dtype_class(tensor: Any, name: str) -> Any:
    check = {"floating": tensor.is_floating_point, "complex": tensor.is_complex}.get(name)
    return check() if check else NotImplemented


def can_cast(tensor: Any, dtype: str) -> Any:
    return torch.can_cast(tensor.dtype, getattr(torch, dtype))


def has_dim(tensor: Any, dim: int) -> bool:
    return is_accepted(lambda: tensor.transpose(dim, dim))


def dim_has_index(tensor: Any, dim: int, index: int) -> bool:
    return is_accepted(lambda: tensor.select(dim, index))


def derive_dim_order(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor.dim_order())


def is_contiguous(tensor: Any) -> Any:
    return tensor.is_contiguous()


def view(tensor: Any, operation: str, parameters: Any) -> Any:
    if operation == "select":
        result = tensor.select(*parameters)
    elif operation == "slice":
        result = torch.ops.aten.slice(tensor, *parameters)
    elif operation == "permute":
        result = tensor.permute(parameters)
    elif operation == "expand":
        result = tensor.expand(parameters)
    else:
        result = tensor.view(parameters)
    return tuple(result.shape), result.stride(), result.storage_offset()


def same_type_name(first: Any, second: Any) -> Any:
    return first.type() == second.type()


def has_type(value: Any, backend: str, dtype: str) -> Any:
    module = {"CPU": torch, "SparseCPU": torch.sparse, "CUDA": torch.cuda}.get(backend)
    for tensor_class in torch._tensor_classes:
        if tensor_class.dtype == getattr(torch, dtype) and hasattr(module, tensor_class.__name__):
            return isinstance(value, getattr(module, tensor_class.__name__))
    return NotImplemented


def convolves(image: Any, weight: Any, bias: Any) -> bool:
    torch._nnpack_available()  # initializes NNPACK
    torch._nnpack_spatial_convolution(image, weight, bias, [0, 0])
    return True


def restores_generator(state: Any) -> Any:
    """Copy a valid generator state into `state`, and return whether set_rng_state restores it."""
    expected_state = torch.default_generator.manual_seed(1).get_state()
    if isinstance(state, torch.Tensor) and state.is_cpu and state.layout == torch.strided:
        state.untyped_storage().fill_(0)
        count = min(len(expected_state), state.shape[-1])
        state[..., :count] = expected_state[:count]
    torch.default_generator.manual_seed(2)
    torch.set_rng_state(state)
    return torch.equal(torch.get_rng_state(), expected_state)


def take_tensors_within(limit: int, *tensors: Any) -> Any:
    indices = {id(tensor): index for index, tensor in enumerate(tensors)}
    groups = torch._utils._take_tensors(tensors, limit)
    return tuple([tuple([indices[id(tensor)] for tensor in group]) for group in groups])


def same_type_id(grouping_shim: Any, first: Any, second: Any) -> Any:
    first_id = grouping_shim.type_id(ctypes.c_void_p(first._cdata))
    second_id = grouping_shim.type_id(ctypes.c_void_p(second._cdata))
    return first_id == second_id


def take_tensors(grouping_shim: Any, fine_grained: bool, limit: int, *tensors: Any) -> Any:
    impls = (ctypes.c_void_p * len(tensors))(*[tensor._cdata for tensor in tensors])
    grouping_shim.take_tensors.restype = ctypes.c_char_p
    response = grouping_shim.take_tensors(impls, len(tensors), ctypes.c_size_t(limit), fine_grained)
    if response is None:
        raise RuntimeError("take_tensors threw an exception")
    return tuple(map(tuple, json.loads(response)))


def selection_keeps(text: str, name: str) -> Any:
    try:
        selector = SelectiveBuilder.from_yaml_str(text)
    except Exception as error:  # the parser rejects some files with a bare `Exception`
        raise ValueError(error) from None
    return selector.is_operator_selected(name)
