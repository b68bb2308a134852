"""Convert a tensor description to a `torch.Tensor`, for users' tests."""

from typing import Any

import torch

from opconform.reference_impl import DTYPES, Tensor, TensorError
from opconform.reference_impl.tensor.arrays import allocate_storage
from opconform.reference_impl.tensor.layout import compute_extent


def to_torch(tensor: Tensor) -> Any:
    """Return a CPU or Meta `torch.Tensor` with the dtype and layout of `tensor`."""
    dtype = getattr(torch, tensor.dtype)
    is_quantised = DTYPES[tensor.dtype].kind == "quantised"
    if tensor.key == "Meta":
        if is_quantised:
            raise TensorError(f"PyTorch has no {tensor.dtype} tensors on the meta device")
        element_count = tensor.offset + compute_extent(tensor.sizes, tensor.strides)
        buffer = torch.empty(element_count, dtype=dtype, device="meta")
        return buffer.as_strided(tensor.sizes, tensor.strides, tensor.offset)
    if tensor.key != "CPU":
        raise TensorError(f"only CPU and Meta tensors can be created, not {tensor.key} tensors")
    storage = torch.from_numpy(allocate_storage(tensor).view("u1")).clone().untyped_storage()
    allocate = torch._empty_affine_quantized if is_quantised else torch.empty
    return allocate([0], dtype=dtype).set_(storage, tensor.offset, tensor.sizes, tensor.strides)
