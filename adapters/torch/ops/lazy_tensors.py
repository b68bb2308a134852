"""Tensors of many gigabytes that commit no memory, because nothing touches their pages."""

import mmap
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from opconform.adapters.torch.ops.schemas import has_python_kernel

MAX_COMPUTED_ELEMENTS = 2**20
_MAP_NORESERVE = 0x4000
_MAX_OPERATION_COUNT = 3000
_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


class TooLargeError(BaseException):
    """The code needs the contents of a lazy tensor. No handler of the user's catches this."""


def _map_elements(element_count: int, dtype: torch.dtype, padding_count: int = 0) -> Any:
    """Return a flat tensor of zeros, whose pages become resident only when they are written."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", _MAP_NORESERVE)
    try:
        mapping = mmap.mmap(
            -1, (padding_count + max(element_count, 1)) * dtype.itemsize, flags=flags
        )
    except (OSError, OverflowError) as error:
        raise TooLargeError(f"the system maps no {element_count:,} elements: {error}") from None
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        mapping.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(mapping, dtype=dtype, offset=padding_count * dtype.itemsize)


def make_lazy_tensor(sizes: Sequence[int], dtype: torch.dtype) -> Any:
    return _make_lazy_like(torch.empty(sizes, dtype=dtype, device="meta"))


def _make_lazy_like(template: Any) -> Any:
    """Return a lazy tensor with the sizes, strides and dtype of the meta tensor `template`."""
    element_count = template.untyped_storage().nbytes() // template.itemsize
    flat = _map_elements(element_count, template.dtype)
    return flat.as_strided_(template.shape, template.stride(), template.storage_offset())


def spread_rows(tensor: Any, stride: int) -> Any:
    """Copy the contiguous `tensor` to one with `stride` in dim 0.

    Mapped zeros precede its storage, so that a native kernel survives an offset that has wrapped.
    """
    element_count = stride * len(tensor) + tensor[0].numel()
    flat = _map_elements(element_count, tensor.dtype, padding_count=2**31)
    return flat.as_strided_(tensor.shape, (stride, *tensor.stride()[1:])).copy_(tensor)


def _make_meta(tensor: Any) -> Any:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


class LazyTensorMode(TorchDispatchMode):  # type: ignore[misc]
    """Skips each PyTorch operation on more than `max_numel` elements. Its results are zeros."""

    def __init__(self, max_numel: int = MAX_COMPUTED_ELEMENTS) -> None:
        super().__init__()
        self._max_numel, self._operation_count = max_numel, 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._operation_count += 1
        if self._operation_count > _MAX_OPERATION_COUNT:
            raise TooLargeError("the number of operations grows with the sizes")
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        if has_python_kernel(op.name(), "CPU"):  # it may launch Triton kernels, which must run
            with self:
                return op.redispatch(_CPU_KEYS, *args, **kwargs)
        has_large_input = self._has_large_tensor((args, kwargs))
        meta_args, meta_kwargs = tree_map_only(torch.Tensor, _make_meta, (args, kwargs))
        if any(argument.name == "device" for argument in op._schema.arguments):
            meta_kwargs |= {"device": "meta"}
        try:
            templates = op(*meta_args, **meta_kwargs)
        except Exception:
            if has_large_input:
                raise TooLargeError(f"{op} needs the values of a large tensor") from None
            return op(*args, **kwargs)
        if not (has_large_input or self._has_large_tensor(templates)):
            return op(*args, **kwargs)
        inputs = dict(
            zip(
                map(id, tree_leaves((meta_args, meta_kwargs))),
                tree_leaves((args, kwargs)),
                strict=False,
            )
        )
        return tree_map_only(
            torch.Tensor,
            lambda result: inputs[id(result)] if id(result) in inputs else _make_lazy_like(result),
            templates,
        )

    def _has_large_tensor(self, values: Any) -> bool:
        return any(
            isinstance(value, torch.Tensor) and value.numel() > self._max_numel
            for value in tree_leaves(values)
        )
