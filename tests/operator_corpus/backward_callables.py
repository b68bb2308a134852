"""Plain ``autograd.Function`` classes with a Triton backward. With FIXED set, all are correct."""

import os

import torch
import triton
import triton.language as tl

IS_FAULTY = "FIXED" not in os.environ


@triton.jit
def double_kernel(x_ptr, y_ptr, load_count, store_count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x_ptr + offsets, offsets < load_count, other=0)
    tl.store(y_ptr + offsets, 2 * values, offsets < store_count)


def launch_double(x, y, store_count):
    double_kernel[(triton.cdiv(len(x) + 1, 256),)](x.contiguous(), y, len(x), store_count, 256)
    return y


class _Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x: torch.Tensor) -> torch.Tensor:
        assert x.dim() == 1 and x.dtype == torch.float32
        return x * 2


class TritonStore(_Double):
    @staticmethod
    def backward(ctx, grad):
        return launch_double(grad, grad.new_empty(len(grad)), len(grad) + IS_FAULTY)


class TritonUnwritten(_Double):
    @staticmethod
    def backward(ctx, grad):
        return launch_double(grad, grad.new_empty(len(grad)), len(grad) - IS_FAULTY)


class TritonInPlace(_Double):
    @staticmethod
    def backward(ctx, grad):
        grad = grad.contiguous()
        return launch_double(grad, grad if IS_FAULTY else torch.empty_like(grad), len(grad))
