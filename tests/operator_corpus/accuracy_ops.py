"""Operators for `ops.reference` and `ops.precision`, each with a function that is its reference.

The operators in `inexact` are wrong or lose precision, and those in `exact` are correct.
"""

import torch
from torch.nn import functional

BLOCK_SIZE = 128
FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def define_operator(name, reference, results="Tensor", backward=None, dtypes=FLOAT_DTYPES):
    """Register the decorated kernel for a matrix, and make `reference` its reference."""

    def register(kernel):
        def run_checked(x):
            if x.dim() != 2 or not x.numel() or x.dtype not in dtypes:
                raise ValueError("x must be a non-empty floating-point matrix")
            return kernel(x)

        torch.library.define(name, f"(Tensor x) -> {results}")
        torch.library.impl(name, "CPU", run_checked)
        if backward:
            torch.library.register_autograd(
                name,
                lambda ctx, grad: backward(*ctx.saved_tensors, grad),
                setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
            )
        globals()[name.partition("::")[2]] = reference

    return register


def upcast(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def sum_rows(x):
    return x.sum(1)


def apply_softmax(x):
    return x.softmax(1)


def normalize_rows(x, eps=1e-5):
    return (upcast(x) * (upcast(x).square().mean(1, keepdim=True) + eps).rsqrt()).to(x.dtype)


def multiply_gram(x):
    return x[:8] @ x[:8].T


def quantize_to_int8(x):
    return (x * 20).round().clamp(-127, 127).to(torch.int8)


def sum_blocks(x, accumulator_dtype, block_size=BLOCK_SIZE):
    total = x.new_zeros(x.size(0), dtype=accumulator_dtype)
    for block in x.split(block_size, 1):
        total += upcast(block).sum(1)
    return total


def truncate_to_tf32(x):
    return (x.contiguous().view(torch.int32) & -(2**13)).view(torch.float32)


# Operators that disagree with their reference


@define_operator("inexact::drop_tail", sum_rows)
def _(x):
    length = x.size(1) // BLOCK_SIZE * BLOCK_SIZE or x.size(1)
    return x[:, :length].sum(1)


@define_operator("inexact::drop_late_blocks", sum_rows)
def _(x):
    return x[:, :4096].sum(1)


@define_operator("inexact::use_wrong_epsilon", normalize_rows)
def _(x):
    return normalize_rows(x, 1e-6)


@define_operator("inexact::omit_scale", lambda x: (x * x.size(1) ** -0.5).softmax(1))
def _(x):
    return x.softmax(1)


@define_operator("inexact::change_one_element", torch.sin)
def _(x):
    result = x.sin().contiguous()
    result.view(-1)[3000:3001] *= 1.01
    return result


@define_operator("inexact::omit_maximum", apply_softmax)
def _(x):
    return (upcast(x).exp() / upcast(x).exp().sum(1, keepdim=True)).to(x.dtype)


@define_operator(
    "inexact::scale_gradient", torch.sin, backward=lambda x, grad: grad * x.cos() * 1.02
)
def _(x):
    return x.sin()


@define_operator("inexact::return_zeros", lambda x: x.softmax(1) / 1000)
def _(x):
    return torch.zeros_like(x)


@define_operator("inexact::zero_input", torch.relu)
def _(x):
    return x.data.zero_().clone()


@define_operator("inexact::return_empty", torch.relu)
def _(x):
    return torch.empty_like(x)


@define_operator("inexact::keep_dim", sum_rows)
def _(x):
    return x.sum(1, keepdim=True)


@define_operator("inexact::return_float32", torch.relu)
def _(x):
    return x.relu().float()


@define_operator("inexact::truncate_to_int8", quantize_to_int8)
def _(x):
    return (x * 20).clamp(-127, 127).to(torch.int8)


# Operators that lose precision in half-precision dtypes


@define_operator("inexact::half_sum", sum_rows)
def _(x):
    return sum_blocks(x, x.dtype)


@define_operator("inexact::half_mean", lambda x: x.mean(1), dtypes=(torch.float16, torch.float32))
def _(x):
    return sum_blocks(x, x.dtype, 8) / x.size(1)


@define_operator("inexact::half_norm", normalize_rows)
def _(x):
    variance = upcast(sum_blocks(x * x, x.dtype, 32))[:, None] / x.size(1)
    return (x * (variance + 1e-5).rsqrt()).to(x.dtype)


@define_operator("inexact::half_matmul", multiply_gram)
def _(x):
    return sum(multiply_gram(block) for block in x.split(32, 1))


@define_operator("inexact::half_cumsum", lambda x: x.cumsum(1))
def _(x):
    blocks = [x.new_zeros(x.size(0), 1)]
    for block in x.split(16, 1):
        blocks.append(block.cumsum(1) + blocks[-1][:, -1:])
    return torch.cat(blocks[1:], 1)


@define_operator("inexact::half_path", functional.silu)
def _(x):
    return x * (1.702 * x).sigmoid() if x.dtype == torch.float16 else functional.silu(x)


def differentiate_shift(x, grad):
    """Return the gradient of `x + x[:, :1]`, whose first column is a sum in the dtype of `x`."""
    return torch.cat([grad[:, :1] + sum_blocks(grad, x.dtype, 32)[:, None], grad[:, 1:]], 1)


@define_operator("inexact::half_gradient", lambda x: x + x[:, :1], backward=differentiate_shift)
def _(x):
    return x + x[:, :1]


# Correct operators


@define_operator("exact::sum_reversed_blocks", sum_rows)
def _(x):
    return sum_blocks(x.flip(1), upcast(x).dtype).to(x.dtype)


@define_operator("exact::sum_in_float32", sum_rows)
def _(x):
    return torch.from_numpy(x.float().numpy().cumsum(1)[:, -1].copy()).to(x.dtype)


def differentiate_softmax(x, grad):
    probabilities = x.softmax(1)
    return probabilities * (grad - (grad * probabilities).sum(1, keepdim=True))


@define_operator("exact::apply_online_softmax", apply_softmax, backward=differentiate_softmax)
def _(x):
    maximum, total = upcast(x[:, :1]), 0
    for block in upcast(x).split(BLOCK_SIZE, 1):
        previous, maximum = maximum, torch.maximum(maximum, block.amax(1, keepdim=True))
        total = total * (previous - maximum).exp() + (block - maximum).exp().sum(1, keepdim=True)
    return ((x - maximum).exp() / total).to(x.dtype)


@define_operator(
    "exact::approximate_tanh", torch.tanh, backward=lambda x, g: g * (1 - x.tanh() ** 2)
)
def _(x):
    return (2 * (2 * x.float()).sigmoid() - 1).to(x.dtype)


@define_operator("exact::round_intermediates", lambda x: functional.layer_norm(x, x.shape[1:]))
def _(x):
    centered = x - x.mean(1, keepdim=True)
    return centered * ((centered * centered).mean(1, keepdim=True) + 1e-5).rsqrt()


@define_operator("exact::multiply_in_tf32", multiply_gram, dtypes=(torch.float32,))
def _(x):
    return multiply_gram(truncate_to_tf32(x))


@define_operator("exact::select_last_maximum", lambda x: x.argmax(1))
def _(x):
    return x.size(1) - 1 - x.flip(1).argmax(1)


@define_operator("exact::round_ties_up", quantize_to_int8)
def _(x):
    return (upcast(x) / 0.05 + 0.5).floor().clamp(-127, 127).to(torch.int8)


@define_operator("exact::quantize_to_float8", lambda x: (x / 0.3).to(torch.float8_e4m3fn))
def _(x):
    return (upcast(x) * (1 / 0.3)).clamp(-448, 448).to(torch.float8_e4m3fn)


@define_operator("exact::return_statistics", apply_softmax, results="(Tensor, Tensor)")
def _(x):
    return x.softmax(1), upcast(x).logsumexp(1)


@define_operator("exact::drop_out", lambda x: functional.dropout(x, 0.5))
def _(x):
    return x * (torch.rand(x.shape[::-1]).T < 0.5) * 2
