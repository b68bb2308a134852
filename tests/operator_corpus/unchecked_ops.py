"""Operators that omit checks of their arguments, as C++ kernels do. They access raw memory."""

import itertools
import os

import numpy as np
import torch
from kernel_helpers import allocate_like, make_registrar, require, view_memory

define_operator = make_registrar("unchecked")


def require_floats(*tensors, rank=None):
    require(all(tensor.dtype == torch.float32 for tensor in tensors), "expected float32")
    require(all(rank in (None, tensor.dim()) for tensor in tensors), f"expected rank {rank}")


def require_indices(tensor):
    require(tensor.dtype == torch.int64 and tensor.dim() == 1, "expected an int64 vector")


def read_floats(tensor, start, count):
    """Copy `count` elements from the index `start` of a contiguous tensor, with no check."""
    return view_memory(tensor.data_ptr() + 4 * start, count).copy()


@define_operator("add(Tensor x, Tensor y) -> Tensor")
def add(x, y):
    require_floats(x, y, rank=2)
    addend = read_floats(y.contiguous(), 0, x.numel())
    return x.contiguous() + torch.from_numpy(addend).reshape(x.shape)


@define_operator("scale_columns(Tensor x, Tensor weight) -> Tensor")
def scale_columns(x, weight):
    """It also ignores the strides of `x`, which is a fault on valid calls."""
    require_floats(x, rank=2)
    require_floats(weight, rank=1)
    rows = read_floats(x, 0, x.numel()).reshape(x.shape)
    return torch.from_numpy(rows * read_floats(weight.contiguous(), 0, x.size(1)))


@define_operator("gather_rows(Tensor table, Tensor indices) -> Tensor")
def gather_rows(table, indices):
    require_floats(table, rank=2)
    require_indices(indices)
    table, width = table.contiguous(), table.size(1)
    rows = [read_floats(table, index * width, width) for index in indices.tolist()]
    return torch.from_numpy(np.array(rows, np.float32).reshape(len(rows), width))


@define_operator("crop(Tensor images, Tensor boxes) -> Tensor")
def crop(images, boxes):
    require_floats(images, boxes, rank=2)
    require(boxes.size(1) == 3 and boxes.isfinite().all(), "expected finite rows of 3 numbers")
    images, width = images.contiguous(), images.size(1)
    rows = [read_floats(images, int(box[0]) * width, width) * box[1] for box in boxes.tolist()]
    return torch.from_numpy(np.array(rows, np.float32).reshape(len(rows), width))


@define_operator("pool(Tensor x, int stride) -> Tensor")
def pool(x, stride):
    if stride == 0:
        os.abort()  # as a division by 0 ends the process
    require_floats(x, rank=1)
    require(stride > 0, "stride must be positive")
    return x[::stride].clone()


@define_operator("sum_segments(Tensor values, Tensor lengths) -> Tensor")
def sum_segments(values, lengths):
    require_floats(values, rank=1)
    require_indices(lengths)
    require((lengths >= 0).all(), "lengths must not be negative")
    values, start, sums = values.contiguous(), 0, []
    for length in lengths.tolist():
        sums.append(read_floats(values, start, length).max(initial=-3))
        start += length
    return torch.tensor(sums, dtype=torch.float32)


@define_operator("max_between(Tensor values, Tensor offsets) -> Tensor")
def max_between(values, offsets):
    require_floats(values, rank=1)
    require_indices(offsets)
    values, bounds = values.contiguous(), itertools.pairwise(offsets.tolist())
    segments = [read_floats(values, start, max(end - start, 0)) for start, end in bounds]
    return torch.tensor([segment.max(initial=-3) for segment in segments], dtype=torch.float32)


@define_operator("prefetch(Tensor x) -> Tensor", fake=allocate_like)
def prefetch(x):
    """It reads one element too many from every tensor, and does not use it. No call is invalid."""
    require_floats(x)
    x = x.contiguous()
    if x.numel():
        read_floats(x, x.numel(), 1)
    return x.clone()


@define_operator("blocked_dot(Tensor x, Tensor y) -> Tensor")
def blocked_dot(x, y):
    """It reads whole blocks of 4 from `x`, whatever the size of `y`. No call is invalid."""
    require_floats(x, y, rank=1)
    blocks = read_floats(x.contiguous(), 0, -(-x.numel() // 4) * 4)
    return y.contiguous() * float(blocks.max(initial=0))


@define_operator("clear_far(Tensor x) -> Tensor")
def clear_far(x):
    """It overwrites much of what follows `x`, which guard pages absorb and the heap does not."""
    require_floats(x, rank=1)
    if x.numel() > 2:
        view_memory(x.data_ptr(), 2**19)[...] = 1
    return x.clone()


@define_operator("select_row(Tensor x, int row) -> Tensor")
def select_row(x, row):
    """It checks `row`, and reads whole blocks of 4 from it. No accepted call is invalid."""
    require_floats(x, rank=2)
    require(0 <= row < x.size(0), "row is out of range")
    x, width = x.contiguous(), x.size(1)
    return torch.from_numpy(read_floats(x, row * width, -(-width // 4) * 4)[:width].copy())


@define_operator("head(Tensor x, int count=4) -> Tensor")
def head(x, count=4):
    require_floats(x, rank=1)
    require(count >= 0, "count must not be negative")
    return torch.from_numpy(read_floats(x.contiguous(), 0, count))


@define_operator("aligned_copy(Tensor x) -> Tensor")
def aligned_copy(x):
    """It needs aligned data, as a vector load may."""
    require_floats(x)
    if x.data_ptr() % 16:
        os.abort()
    return x.clone()


@define_operator("copy_rows(Tensor x) -> Tensor")
def copy_rows(x):
    """It uses two sizes and the data pointer, so it ignores any further dims."""
    require_floats(x)
    row_count, width = x.size(0), x.size(1)
    require(x.numel() >= row_count * width, "too few elements")
    return torch.from_numpy(read_floats(x.contiguous(), 0, row_count * width)).reshape(
        row_count, width
    )


@define_operator("checked_matmul(Tensor x, Tensor y, str mode) -> Tensor")
def checked_matmul(x, y, mode):
    require_floats(x, y, rank=2)
    require(x.size(1) == y.size(0), "the inner sizes differ")
    require(mode in ("sum", "mean"), "unknown mode")
    return (x.double() @ y.double()).float()


def has_short_segments(values, lengths):
    return int(lengths.sum()) <= len(values)


def admits_one_row_too_many(table, indices):
    return bool(((indices >= 0) & (indices <= len(table))).all())


def has_misspelt_parameter(value):
    return True


# Each overload has the same kernel, so that one run can try it under other settings.
for overload in ("skipped", "not_inferred", "example"):
    define_operator(f"pool.{overload}(Tensor x, int stride) -> Tensor")(pool)
for overload in ("precondition", "misspelt"):
    define_operator(f"sum_segments.{overload}(Tensor values, Tensor lengths) -> Tensor")(
        sum_segments
    )
define_operator("add.stated(Tensor x, Tensor y) -> Tensor")(add)
define_operator("gather_rows.precondition(Tensor table, Tensor indices) -> Tensor")(gather_rows)
