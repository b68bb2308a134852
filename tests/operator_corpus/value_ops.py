"""Operators for the rules on NaN, padding, in-place use and mutable arguments.

The argument of `register` is the rule that an operator must fail. A correct one has none.
"""

import torch
from torch import Tensor
from torch.library import custom_op

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def register(rule=None, mutates=()):
    return lambda function: custom_op(
        f"values::{function.__name__}", function, mutates_args=mutates
    )


def check_tensor(name, tensor, shape, dtypes=(torch.float32,)):
    if tensor.dtype not in dtypes:
        raise RuntimeError(f"{name} must have a dtype in {dtypes}")
    if tensor.dim() != len(shape):
        raise RuntimeError(f"{name} must have {len(shape)} dimensions, got {tensor.dim()}")
    for dim, (size, expected) in enumerate(zip(tensor.shape, shape, strict=True)):
        if size < 1 or expected not in (None, size):
            raise RuntimeError(f"{name}.size({dim}) must be {expected or 'positive'}, got {size}")


def check_matrices(first, *others, dtypes=(torch.float32,)):
    check_tensor("x", first, (None, None), dtypes)
    for other in others:
        check_tensor("each other tensor", other, first.shape, (first.dtype,))


def compute_length_mask(x, lengths):
    check_tensor("lengths", lengths, (x.size(0),), (torch.int64,))
    if lengths.min() < 1 or lengths.max() > x.size(1):
        raise RuntimeError(f"lengths must be in [1, {x.size(1)}]")
    return torch.arange(x.size(1)) < lengths[:, None]


def register_backward(operator, compute_gradient):
    def save_input(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])

    operator.register_autograd(
        lambda ctx, grad: compute_gradient(grad, *ctx.saved_tensors), setup_context=save_input
    )


# ops.finite


@register("finite")
def fake_quantize_int8(x: Tensor) -> Tensor:
    check_matrices(x, dtypes=FLOAT_DTYPES)
    scale = x.float().abs().amax(1, keepdim=True) / 127
    return ((x / scale).round() * scale).to(x.dtype)


@register("finite", mutates=("codes", "inverse_scale"))
def quantize_blocks(x: Tensor, codes: Tensor, inverse_scale: Tensor) -> None:
    check_matrices(x)
    check_tensor("codes", codes, x.shape, (torch.float8_e5m2,))
    check_tensor("inverse_scale", inverse_scale, (x.size(0),))
    inverse_scale.copy_(1024 / x.abs().amax(1))
    codes.copy_(x * inverse_scale[:, None])


@register("finite")
def quantize_asymmetric(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    check_matrices(x)
    minimum, maximum = x.aminmax(dim=1, keepdim=True)
    scale = (maximum - minimum) / 255
    return ((x - minimum) / scale).round(), scale, minimum


@register("finite")
def compute_entropy(x: Tensor) -> Tensor:
    check_matrices(x)
    return -(x * x.log()).sum(1)


@register("finite")
def unstable_softmax(x: Tensor) -> Tensor:
    check_matrices(x)
    return x.exp() / x.exp().sum(1, keepdim=True)


@register("finite")
def unstable_logsumexp(x: Tensor) -> Tensor:
    check_matrices(x, dtypes=FLOAT_DTYPES)
    return x.exp().sum(1).log()


@register("finite")
def unstable_softplus(x: Tensor) -> Tensor:
    check_matrices(x, dtypes=FLOAT_DTYPES)
    return x.float().exp().log1p().to(x.dtype)


@register("finite")
def sigmoid_with_unstable_gradient(x: Tensor) -> Tensor:
    check_matrices(x)
    return x.sigmoid()


register_backward(
    sigmoid_with_unstable_gradient, lambda grad, x: grad * (-x).exp() / (1 + (-x).exp()) ** 2
)


@register()
def quantize_int8(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    check_matrices(x)
    scale = (x.abs().amax(1, keepdim=True) / 127).clamp(min=eps)
    return (x / scale).round(), scale


@register()
def split_direction_and_norm(x: Tensor) -> tuple[Tensor, Tensor]:
    check_matrices(x, dtypes=FLOAT_DTYPES)
    norm = x.float().norm(dim=1, keepdim=True)
    return (x / norm).to(x.dtype), norm


@register()
def compute_undefined_values(x: Tensor, y: Tensor) -> list[Tensor]:
    check_matrices(x, y)
    return [x.log(), x / y, (x / 50).acos(), (60 - x).sqrt(), x.exp() * y, x / x.sum(1, True)]


@register()
def compute_remainder(x: Tensor, y: Tensor) -> Tensor:
    """It tends to 0 with `y`, but is undefined there."""
    check_matrices(x, y)
    return x.fmod(y)


@register()
def compute_norm(x: Tensor) -> Tensor:
    check_matrices(x)
    return x.norm(dim=1, keepdim=True)


register_backward(compute_norm, lambda grad, x: grad * x / x.norm(dim=1, keepdim=True))


@register()
def dequantize_float8(x: Tensor, scale: Tensor) -> Tensor:
    check_matrices(x, dtypes=(torch.float8_e4m3fnuz,))
    check_tensor("scale", scale, (x.size(0),))
    return x.float() * scale[:, None]


# ops.padding


@register("padding")
def mean_times_mask(x: Tensor, mask: Tensor) -> Tensor:
    check_matrices(x)
    check_tensor("mask", mask, x.shape, (torch.bool,))
    return (x * mask).sum(1) / mask.sum(1).clamp(min=1)


@register("padding")
def softmax_plus_mask(x: Tensor, lengths: Tensor) -> Tensor:
    check_matrices(x)
    return (x + compute_length_mask(x, lengths).float().log()).softmax(1)


@register("padding")
def clear_by_multiplying(x: Tensor, lengths: Tensor) -> Tensor:
    check_matrices(x)
    return x * compute_length_mask(x, lengths)


@register("padding")
def sum_prefix(x: Tensor, length: int) -> Tensor:
    check_matrices(x)
    return x @ (torch.arange(x.size(1)) < length).float()


@register()
def attend_causally(query: Tensor, key: Tensor, value: Tensor, lengths: Tensor) -> Tensor:
    """The first query, and the key of a sequence of length 1, are used but have no effect."""
    check_matrices(query, key, value)
    mask = compute_length_mask(query, lengths)
    is_visible = mask[:, None, :] & torch.ones(mask.size(1), mask.size(1)).tril().bool()
    scores = (query[:, :, None] * key[:, None, :]).where(is_visible, -torch.inf)
    return (scores.softmax(2) * value.where(mask, 0)[:, None, :]).sum(2).where(mask, 0)


@register()
def sum_weighted(x: Tensor, weight: Tensor, alpha: float) -> Tensor:
    """The weights may have any dtype, and rightly propagate NaN where they are 0."""
    check_matrices(x)
    torch._check(weight.shape == x.shape and not weight.is_complex())
    return (x * weight.float()).sum(1) + alpha * x[:, 0]


@register()
def multiply_int8(x: Tensor, weight: Tensor) -> Tensor:
    check_matrices(x)
    check_tensor("weight", weight, x.shape, (torch.int8,))
    return (x * weight).sum(1)


@register()
def sum_gated(x: Tensor, gate: Tensor, lengths: Tensor) -> Tensor:
    check_matrices(x, gate)
    return (x * gate.relu()).where(compute_length_mask(x, lengths), 0).sum(1)


@register()
def differentiate_dropout(grad: Tensor, mask: Tensor) -> Tensor:
    check_matrices(grad)
    check_tensor("mask", mask, grad.shape, (torch.bool,))
    return grad * mask * 2


@register()
def sum_squared_differences(x: Tensor, neighbors: Tensor) -> Tensor:
    """A column that is its own neighbor is used, and cancels."""
    check_matrices(x)
    check_tensor("neighbors", neighbors, (x.size(1),), (torch.int64,))
    return (x - x.index_select(1, neighbors)).square().sum()


# ops.overlap


@register("overlap", mutates=("out",))
def rotate_in_blocks(x: Tensor, out: Tensor) -> None:
    """Each block of 64 elements loads before it stores, and may end inside a row."""
    check_matrices(x, out)
    width = x.size(1)
    block_size = width if width & (width - 1) == 0 or width < 64 else 64
    for start in range(0, width, block_size):
        columns = slice(start, start + block_size)
        out[:, columns] = (0.6 * x + 0.8 * x.roll(width // 2, 1))[:, columns]


@register("overlap", mutates=("out",))
def multiply_in_two_steps(x: Tensor, y: Tensor, out: Tensor) -> None:
    check_matrices(x, y, out)
    out.copy_(x.sigmoid())
    out.mul_(y)


@register(mutates=("out",))
def multiply_in_tiles(x: Tensor, weight: Tensor, out: Tensor) -> None:
    """It works in place only while one tile holds a row."""
    check_matrices(x, out)
    check_tensor("weight", weight, (x.size(1), x.size(1)))
    for start in range(0, x.size(1), 128):
        out[:, start : start + 128] = x @ weight[:, start : start + 128]


@register(mutates=("out",))
def reverse_rows(x: Tensor, out: Tensor) -> None:
    check_matrices(x, out)
    half = x.size(0) // 2
    out[:half] = x.flip(0)[:half]
    out[half:] = x.flip(0)[half:]


@register(mutates=("average",))
def update_average(average: Tensor, x: Tensor) -> None:
    check_matrices(x, average)
    average.mul_(0.9).add_(x * 0.1)


# ops.mutation


@register("mutation", mutates=("x", "out"))
def scale_into(x: Tensor, out: Tensor, negates: bool) -> None:
    check_matrices(x, out)
    out.copy_(x * (-2 if negates else 2))


@register("mutation", mutates=("x",))
def square_out_of_place(x: Tensor) -> Tensor:
    check_matrices(x)
    return x * x


@register(mutates=("total", "found_inf", "workspace"))
def write_conditionally(
    x: Tensor, total: Tensor, found_inf: Tensor, workspace: Tensor, mode: int
) -> Tensor:
    check_matrices(x)
    for tensor in (total, found_inf, workspace):
        torch._check(tensor.dtype == torch.float32)
    if mode == 3:
        total.add_(1)
    if not x.isfinite().all():
        found_inf.fill_(1)
    if x.numel() > 1000:
        workspace.zero_()
    return x + 1
