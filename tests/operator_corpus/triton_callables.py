"""Triton kernels behind plain callables. Run as a script, it calls each once.

Those whose name has `wrong` have one injected fault.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def scale_kernel(
    x_ptr,
    weight_ptr,
    y_ptr,
    row_stride,
    column_count,
    BLOCK: tl.constexpr,
    MASKS_WEIGHT: tl.constexpr,
    WIDENS: tl.constexpr,
    ROW_AXIS: tl.constexpr,
):
    row = tl.program_id(ROW_AXIS)
    if WIDENS:
        row = row.to(tl.int64)
    columns = tl.arange(0, BLOCK)
    mask = columns < column_count
    x = tl.load(x_ptr + row * row_stride + columns, mask)
    weight = tl.load(weight_ptr + columns, mask) if MASKS_WEIGHT else tl.load(weight_ptr + columns)
    tl.store(y_ptr + row * column_count + columns, x * weight, mask)


def launch_scale(x, weight, masks_weight=True, widens=True, row_axis=0):
    assert x.is_cuda
    x = x if x.stride(1) == 1 else x.contiguous()
    y = x.new_empty(x.shape)
    row_count, column_count = x.shape
    grid = (1,) * row_axis + (row_count,)
    block = triton.next_power_of_2(column_count)
    scale_kernel[grid](
        x, weight.contiguous(), y, x.stride(0), column_count, block, masks_weight, widens, row_axis
    )
    return y


def scale(x, weight):
    return launch_scale(x, weight)


def scale_wrong_mask(x, weight):
    return launch_scale(x, weight, masks_weight=False)


def scale_wrong_offsets(x, weight):
    return launch_scale(x, weight, widens=False)


def scale_wrong_grid(x, weight):
    return launch_scale(x, weight, row_axis=1)


class ScaleWrongBackwardOffsets(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return launch_scale(x, weight)

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        weight_gradient = (gradient.float() * x).sum(0).to(weight.dtype)
        return launch_scale(gradient, weight, widens=False), weight_gradient


@triton.autotune([triton.Config({"BLOCK": size}) for size in (64, 16)], key=["count"])
@triton.jit
def negate_kernel(x_ptr, y_ptr, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + offsets, -tl.load(x_ptr + offsets, offsets < count), offsets < count)


def negate(x):
    x, y = x.contiguous(), x.new_zeros(x.shape)
    negate_kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y, x.numel())
    return y


def negate_wrong_config(x):
    x, y = x.contiguous(), x.new_zeros(x.shape)
    negate_kernel[(triton.cdiv(x.numel(), 64),)](x, y, x.numel())
    return y


if __name__ == "__main__":
    import triton_callables

    matrix, vector = torch.randn(4, 16, device="cuda"), torch.randn(16, device="cuda")
    for name, value in vars(triton_callables).items():
        if name.startswith("scale") and name != "scale_kernel":
            value(matrix, vector)
    triton_callables.ScaleWrongBackwardOffsets.apply(matrix, vector)
    triton_callables.negate(vector)
    triton_callables.negate_wrong_config(vector)
