"""What `fixable_ops.py` is to the rules that only Triton kernels can fail."""

import os

import torch
import triton
import triton.language as tl

IS_FAULTY = "FIXED" not in os.environ


@triton.autotune([triton.Config({"BLOCK": size}) for size in (1024, 2)], key=["count"])
@triton.jit
def negate_kernel(x_ptr, y_ptr, count, BLOCK: tl.constexpr, WIDENS: tl.constexpr):
    block_index = tl.program_id(0).to(tl.int64) if WIDENS else tl.program_id(0)
    offsets = block_index * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + offsets, -tl.load(x_ptr + offsets, offsets < count), offsets < count)


def launch_negate(x, widens=True, block_sizes=None):
    assert x.dim() == 1 and x.dtype == torch.float32 and len(x)
    x, y = x.contiguous(), x.new_zeros(x.shape)

    def compute_grid(config):
        return (
            triton.cdiv(len(x), block_sizes[config["BLOCK"]] if block_sizes else config["BLOCK"]),
        )

    negate_kernel[compute_grid](x, y, len(x), WIDENS=widens)
    return y


@torch.library.custom_op("mendable::autotune_result", mutates_args=())
def negate_with_fixed_grid(x: torch.Tensor) -> torch.Tensor:
    return launch_negate(x, block_sizes={1024: 1024, 2: 1024} if IS_FAULTY else None)


@torch.library.custom_op("mendable::autotune_error", mutates_args=())
def negate_with_grid_table(x: torch.Tensor) -> torch.Tensor:
    return launch_negate(x, block_sizes={1024: 1024} if IS_FAULTY else None)


@torch.library.custom_op("mendable::large_offset_past_2_31_in_negate_kernel", mutates_args=())
def negate_with_narrow_offsets(x: torch.Tensor) -> torch.Tensor:
    return launch_negate(x, widens=not IS_FAULTY)
