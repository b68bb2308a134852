"""The PyTorch expression that copies a tensor to each named layout."""

import torch

from opconform.fuzz.operators.calls import Operand
from opconform.fuzz.operators.layouts import compute_strides_and_offset
from opconform.reference_impl.tensor.layout import compute_extent

_LAYOUTS_WITHOUT_GAPS = ("permuted", "channels-last", "broadcast", "unit-strides")


def format_strided_copy(variable: str, operand: Operand, device: str = "cpu") -> str:
    """Return an expression that copies the contiguous `variable` to the layout of `operand`."""
    sizes, layout = operand.sizes, operand.layout
    strides, offset = compute_strides_and_offset(sizes, layout)
    if not layout or (strides, offset) == compute_strides_and_offset(sizes, None):
        return f"{variable}.clone()"
    if device != "cpu" and layout.kind not in _LAYOUTS_WITHOUT_GAPS:  # it may have no fill kernel
        base = f"torch.zeros({offset + compute_extent(sizes, strides)}, dtype={variable}.dtype)"
        return f"{base}.to({device!r}).as_strided({sizes}, {strides}, {offset}).copy_({variable})"
    if operand.numel and (idiom := _format_idiom(variable, operand)):
        return idiom
    if not offset:
        return f"{variable}.new_empty_strided({sizes}, {strides}).copy_({variable})"
    base = f"{variable}.new_zeros({offset + compute_extent(sizes, strides)})"
    return f"{base}[{offset}:].view_as({variable}).copy_({variable})"


def _format_idiom(variable: str, operand: Operand) -> str | None:
    """Return the usual expression for the layout of `operand`, if it gives exactly its strides."""
    assert operand.layout
    sizes, kind, rank = operand.sizes, operand.layout.kind, len(operand.sizes)
    dim = operand.layout.dim % max(rank, 1)
    leading_slices = ":, " * dim
    if kind == "channels-last":
        suffix = "_3d" if rank == 5 else ""
        return f"{variable}.clone(memory_format=torch.channels_last{suffix})"
    if kind == "broadcast":
        return f"{variable}[{leading_slices}:1].clone().expand_as({variable})"
    if kind in ("gaps", "padded"):
        strides = compute_strides_and_offset(sizes, operand.layout)[0]
        if kind == "gaps":
            length, index = 2 * sizes[dim], "::2"
        else:  # `dim` is not 0, since padding that dim changes no stride
            length, index = strides[dim - 1] // strides[dim], f":{sizes[dim]}"
        base_sizes = ", ".join(map(str, (*sizes[:dim], length, *sizes[dim + 1 :])))
        return f"{variable}.new_zeros({base_sizes})[{leading_slices}{index}].copy_({variable})"
    return _format_permutation(variable, operand, dim) if kind == "permuted" else None


def _format_permutation(variable: str, operand: Operand, dim: int) -> str | None:
    rank = len(operand.sizes)
    order = (*range(dim), *reversed(range(dim, rank)))
    # `contiguous` does not copy a tensor whose permutation moves only dims of size 1.
    permuted = torch.empty(operand.sizes, device="meta").permute(order).contiguous().permute(order)
    if permuted.stride() != compute_strides_and_offset(operand.sizes, operand.layout)[0]:
        return None
    if rank == 2:
        method = "t()"
    elif rank - dim <= 3:
        method = f"transpose({dim}, {rank - 1})"
    else:
        method = f"permute{order}"
    return f"{variable}.{method}.contiguous().{method}"
