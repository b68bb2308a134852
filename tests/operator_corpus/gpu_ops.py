"""Faulty and correct Triton operators for CUDA, registered in ``gpu`` on import.

Two of them can leave the CUDA context unusable. ``truth.json`` (model-labelled) names each
fault.
"""

import torch
import triton
import triton.language as tl
from kernel_helpers import allocate_like, copy_contiguous, make_registrar, require

kernel = make_registrar("gpu", "CUDA")
BLOCK = 256


def _require_cuda_floats(*tensors):
    require(all(t.is_cuda for t in tensors), "expected CUDA tensors")
    require(all(t.dtype == torch.float32 for t in tensors), "expected float32 tensors", TypeError)


def _launch_kernel(program, block_count, *args):
    if block_count:
        program[(block_count,)](*args, BLOCK=BLOCK)


# Specialising on sizes or alignment would compile each kernel several times over.
def _jit_unspecialized(*names):
    return triton.jit(do_not_specialize=list(names))


@_jit_unspecialized("src", "dst", "n")
def _silu(src, dst, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(src + i, mask=i < n, other=0.0)
    tl.store(dst + i, x * tl.sigmoid(x), mask=i < n)


@_jit_unspecialized("src", "dst", "n")
def _square_unmasked_store(src, dst, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(src + i, mask=i < n, other=0.0)
    tl.store(dst + i, x * x)


@_jit_unspecialized("src", "dst", "width", "row_stride", "column_stride")
def _row_sum(src, dst, width, row_stride, column_stride, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    total = tl.zeros([BLOCK], dtype=tl.float32)
    for start in range(0, width, BLOCK):
        j = start + tl.arange(0, BLOCK)
        total += tl.load(src + row * row_stride + j * column_stride, mask=j < width, other=0.0)
    tl.store(dst + row, tl.sum(total, axis=0))


@_jit_unspecialized("src", "dst", "n")
def _block_energy(src, dst, n, BLOCK: tl.constexpr):
    block = tl.program_id(0)
    i = block * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(src + i, mask=i <= n, other=0.0)
    tl.store(dst + block, tl.sum(x * x, axis=0))


@_jit_unspecialized("table", "index", "dst", "n", "size")
def _lookup(table, index, dst, n, size, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(index + i, mask=i < n, other=0)
    # A slot outside the table lands far outside any allocation, as a stale page pointer would.
    is_out_of_range = ((slot < 0) | (slot >= size)).to(tl.int64)
    offset = slot * (1 - is_out_of_range) + (is_out_of_range << 44)
    tl.store(dst + i, tl.load(table + offset, mask=i < n, other=0.0), mask=i < n)


@kernel("silu(Tensor x) -> Tensor", allocate_like)
def silu(x):
    _require_cuda_floats(x)
    out = allocate_like(x)
    _launch_kernel(_silu, triton.cdiv(x.numel(), BLOCK), x.contiguous(), out, x.numel())
    return out


@kernel("silu_flat(Tensor x) -> Tensor", allocate_like)
def silu_flat(x):
    _require_cuda_floats(x)
    out = allocate_like(x)
    _launch_kernel(_silu, triton.cdiv(x.numel(), BLOCK), x, out, x.numel())
    return out


@kernel("silu_blocks(Tensor x) -> Tensor", allocate_like)
def silu_blocks(x):
    _require_cuda_floats(x)
    out, n = allocate_like(x), x.numel()
    _launch_kernel(_silu, max(n // BLOCK, min(n, 1)), x.contiguous(), out, n)
    return out


@kernel("square_into(Tensor x, Tensor(a!) out) -> ()")
def square_into(x, out):
    _require_cuda_floats(x, out)
    require(
        x.shape == out.shape and out.is_contiguous(), "out must be contiguous and shaped like x"
    )
    _launch_kernel(
        _square_unmasked_store, triton.cdiv(x.numel(), BLOCK), x.contiguous(), out, x.numel()
    )


def _sum_rows(x, assumes_unit_stride):
    _require_cuda_floats(x)
    require(x.dim() == 2 and x.shape[1] > 0, "x must be [rows, width]")
    out = x.new_empty(len(x))
    _launch_kernel(
        _row_sum, len(x), x, out, x.shape[1], x.stride(0), 1 if assumes_unit_stride else x.stride(1)
    )
    return out


@kernel("row_sum(Tensor x) -> Tensor", lambda x: x.new_empty(x.shape[0]))
def row_sum(x):
    return _sum_rows(x, assumes_unit_stride=False)


@kernel("token_sum(Tensor x) -> Tensor", lambda x: x.new_empty(x.shape[0]))
def token_sum(x):
    return _sum_rows(x, assumes_unit_stride=True)


@kernel("block_energy(Tensor x) -> Tensor", lambda x: x.new_empty((x.numel() + BLOCK - 1) // BLOCK))
def block_energy(x):
    _require_cuda_floats(x)
    out = x.new_empty(triton.cdiv(x.numel(), BLOCK))
    _launch_kernel(_block_energy, len(out), x.contiguous(), out, x.numel())
    return out


def _check_lookup(table, index):
    _require_cuda_floats(table)
    require(table.dim() == 1 and len(table) > 0, "table must be a non-empty vector")
    require(
        index.is_cuda and index.dim() == 1 and index.dtype == torch.int64, "index must be int64"
    )


@kernel("codebook_lookup(Tensor table, Tensor index) -> Tensor", lambda t, i: t.new_empty(i.shape))
def codebook_lookup(table, index):
    _check_lookup(table, index)
    out, n = table.new_empty(index.shape), len(index)
    table, index = table.contiguous(), index.contiguous()
    _launch_kernel(_lookup, triton.cdiv(n, BLOCK), table, index, out, n, len(table))
    return out


@kernel("checked_lookup(Tensor table, Tensor index) -> Tensor", lambda t, i: t.new_empty(i.shape))
def checked_lookup(table, index):
    """Reject an index that is out of range, with a device-side assertion."""
    _check_lookup(table, index)
    return copy_contiguous(torch.index_select(table, 0, index))
