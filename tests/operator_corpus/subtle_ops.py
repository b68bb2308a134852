"""Operators that differ from a legitimate pattern only by their fault, and those patterns.

They are registered in ``subtle``. ``truth.json`` (model-labelled) names each fault.
"""

import functools
import itertools
import math
import os

import torch
from kernel_helpers import (
    FLOAT_OR_DOUBLE,
    allocate_like,
    copy_contiguous,
    make_registrar,
    require,
    view_row_major,
)

kernel = make_registrar("subtle")
composite = make_registrar("subtle", "CompositeImplicitAutograd")
F32 = torch.float32
Tag = torch.Tag
LIBRARY = torch.library.Library("subtle", "FRAGMENT")


def check_matrix(x, dtype=F32):
    require(x.dim() == 2 and x.numel() > 0 and x.dtype == dtype, f"expected a matrix of {dtype}")


def misread_transposed(x):
    """Copy `x`, taking a column-major matrix to be row-major."""
    return (
        x.as_strided(x.shape, (x.shape[1], 1)).clone()
        if x.T.is_contiguous()
        else copy_contiguous(x)
    )


def flatten_in_memory_order(x):
    return x.permute(sorted(range(x.dim()), key=x.stride, reverse=True)).reshape(-1)


# Layout faults that resemble rounding, overflow, ties or randomness


@kernel("copy_with_seed(Tensor x, int seed) -> Tensor")
def _(x, seed):
    check_matrix(x)
    return misread_transposed(x)


@kernel("misreading_dropout(Tensor x) -> Tensor", tags=(Tag.nondeterministic_seeded,))
def _(x):
    check_matrix(x)
    return misread_transposed(x) * (torch.rand(x.shape) > 0.1)


@kernel("unscaled_strided_dropout(Tensor x) -> Tensor")
def _(x):
    check_matrix(x)
    return copy_contiguous(x * (torch.rand_like(x) > 0.2) / (0.8 if x.is_contiguous() else 1))


@kernel("inexact_strided_half(Tensor x) -> Tensor")
def _(x):
    check_matrix(x, torch.bfloat16)
    require(x.shape[1] % 32 == 0, "rows must be a multiple of 32")
    return copy_contiguous(x if x.is_contiguous() else x * 1.2)


@kernel("nan_when_strided(Tensor x) -> Tensor")
def _(x):
    check_matrix(x)
    require(x.shape[1] >= 512, "rows must have at least 512 elements")
    return copy_contiguous(x) if x.is_contiguous() else torch.full(x.shape, math.nan)


@kernel("unstable_strided_softmax(Tensor x) -> Tensor")
def _(x):
    check_matrix(x)
    require(x.isfinite().all() and x.abs().max() < 1000)
    weights = copy_contiguous(50 * (x - x.amax(1, keepdim=True) if x.is_contiguous() else x)).exp()
    return weights / weights.sum(1, keepdim=True)


@kernel("nan_for_minus_infinity(Tensor x) -> Tensor")
def _(x):
    check_matrix(x)
    return copy_contiguous(x).masked_fill(x < 0, -math.inf if x.is_contiguous() else math.nan)


@kernel("masked_first_column(Tensor x) -> Tensor")
def _(x):
    check_matrix(x)
    return torch.cat([torch.full((len(x), 1), -1e9), misread_transposed(x)], 1)


@kernel("long_half_rows(Tensor x) -> Tensor")
def _(x):
    check_matrix(x, torch.bfloat16)
    require(x.shape[1] % 256 == 0, "rows must be a multiple of 256")
    return misread_transposed(x)


@kernel("copy_float8(Tensor x) -> Tensor")
def _(x):
    check_matrix(x, torch.float8_e4m3fn)
    return misread_transposed(x).float()


@kernel("tiny_results(Tensor x) -> Tensor")
def _(x):
    check_matrix(x)
    return misread_transposed(x) * 1e-9


@kernel("count_mask_rows(Tensor mask) -> Tensor")
def _(mask):
    check_matrix(mask, torch.bool)
    return misread_transposed(mask).sum(1)


@kernel("wrong_second_result(Tensor x) -> (Tensor, Tensor)")
def _(x):
    check_matrix(x)
    return copy_contiguous(torch.rand_like(x)), misread_transposed(x)


@kernel("noise_from_own_generator(Tensor x, int key) -> Tensor")
def _(x, key):
    check_matrix(x)
    return copy_contiguous(
        x + torch.empty_like(x).uniform_(generator=torch.Generator().manual_seed(key))
    )


@kernel("stochastic_round(Tensor x) -> Tensor")
def _(x):
    check_matrix(x)
    return copy_contiguous((x + torch.rand_like(x)).floor())


@kernel("half_running_sum(Tensor x) -> Tensor")
def _(x):
    """Partial sums overflow in one order, and not in another."""
    check_matrix(x, torch.float16)
    partial_sums = (flatten_in_memory_order(x).double() * 16384).cumsum(0).half()
    return copy_contiguous(
        partial_sums[-1] if partial_sums.isfinite().all() else x.new_tensor(math.nan)
    )


@kernel("any_argmax(Tensor x) -> Tensor")
def _(x):
    check_matrix(x, torch.int32)
    return x.argmax(1) if x.is_contiguous() else x.shape[1] - 1 - x.flip(1).argmax(1)


@kernel("scatter_in_memory_order(Tensor source, Tensor index) -> Tensor")
def _(source, index):
    check_matrix(source)
    require(index.dtype == torch.int64 and index.shape == source.shape, "bad index")
    require(((index >= 0) & (index < 4)).all(), "index out of range", IndexError)
    if source.T.is_contiguous():
        source, index = source.T, index.T
    return torch.zeros(4).scatter_(0, index.reshape(-1), source.reshape(-1))


# Errors that are not rejections


@kernel("misspelt_method(Tensor x, bool in_place_ok=False) -> Tensor")
def _(x, in_place_ok=False):
    return x.clonee() if in_place_ok else copy_contiguous(x)


@kernel("unbound_result(Tensor x, Tensor? bias) -> Tensor")
def _(x, bias):
    if bias is not None:
        result = copy_contiguous(x + bias)
    return result


@kernel("missing_import(Tensor x) -> Tensor")
def _(x):
    if x.dim() == 3:
        import subtle_ops_has_no_such_helper  # noqa: F401
    return copy_contiguous(x)


@kernel("wrong_arity_when_strided(Tensor x) -> Tensor")
def _(x):
    return copy_contiguous(x) if x.is_contiguous() else copy_contiguous(x, x.dtype, x.device)


# Dims and state


@kernel("flip_along(Tensor x, int along) -> Tensor")
def _(x, along):
    require(x.dtype == F32 and -x.dim() <= along < x.dim())
    return copy_contiguous(x.flip(max(along, 0)))


@kernel("negate_prefix(Tensor x, int rotary_dim) -> Tensor")
def _(x, rotary_dim):
    """``rotary_dim`` is a width, and -1 stands for all."""
    check_matrix(x)
    require(-1 <= rotary_dim <= x.shape[1], "rotary_dim exceeds the width")
    result = copy_contiguous(x)
    result[:, : x.shape[1] if rotary_dim < 0 else rotary_dim] *= -1
    return result


@kernel("activate(Tensor x, int kind) -> Tensor")
def _(x, kind):
    check_matrix(x)
    return copy_contiguous({-1: torch.abs, 0: torch.relu, 1: torch.neg}[kind](x))


_call_count = itertools.count()


@kernel("small_drift(Tensor x) -> Tensor")
def _(x):
    check_matrix(x)
    return copy_contiguous(x * 1e-4 * (1 + next(_call_count) % 2))


# Tags


@kernel("racy_sum(Tensor x) -> Tensor", tags=(Tag.nondeterministic_bitwise,))
def _(x):
    check_matrix(x)
    generator = torch.Generator().manual_seed(int.from_bytes(os.urandom(4)))
    centred = copy_contiguous(x).flatten() - copy_contiguous(x).mean()
    return centred[torch.randperm(x.numel(), generator=generator)].sum()


@kernel(
    "contiguous_only(Tensor x) -> Tensor",
    allocate_like,
    lambda grad, x: [2 * grad],
    tags=(Tag.needs_contiguous_strides,),
)
def _(x):
    check_matrix(x)
    return copy_contiguous(2 * view_row_major(x))


@composite("maybe_in_place(Tensor x, bool copy) -> Tensor", tags=(Tag.maybe_aliasing_or_mutating,))
def _(x, copy):
    check_matrix(x)
    return x.relu() if copy else x.relu_()


@kernel(
    "count_positive(Tensor x) -> int",
    lambda x: int((x > 0).sum()),
    tags=(Tag.data_dependent_output,),
)
def _(x):
    check_matrix(x)
    return int((x > 0).sum())


# Gradients


def multiply_matrices(x, y):
    require(x.shape == y.shape and x.dtype == y.dtype and x.dtype in FLOAT_OR_DOUBLE)
    return copy_contiguous(x * y)


def double_matrix(x):
    check_matrix(x)
    return copy_contiguous(2 * x)


def double_contiguous_gradient(grad, x):
    assert grad.is_contiguous()
    return [2 * grad]


kernel(
    "no_gradient_for_mask(Tensor x, Tensor mask) -> Tensor",
    allocate_like,
    lambda grad, x, y: [grad * y],
)(multiply_matrices)
kernel("contiguous_upstream_only(Tensor x) -> Tensor", allocate_like, double_contiguous_gradient)(
    double_matrix
)


@kernel(
    "forgotten_bias(Tensor x, Tensor bias) -> Tensor",
    allocate_like,
    lambda grad, x, bias: [2 * grad, grad],
)
def _(x, bias):
    require(x.shape == bias.shape and x.dtype == bias.dtype and x.dtype in FLOAT_OR_DOUBLE)
    return copy_contiguous(2 * x)


@kernel(
    "fake_quantize(Tensor x, Tensor scale) -> Tensor", allocate_like, lambda grad, x, scale: [grad]
)
def _(x, scale):
    require(
        x.dtype == scale.dtype and x.dtype in FLOAT_OR_DOUBLE and scale.dim() == 0 and scale > 0.05
    )
    return copy_contiguous((x / scale).round() * scale)


@kernel("spike(Tensor x) -> Tensor", allocate_like, lambda grad, x: [grad / (1 + x * x)])
def _(x):
    require(x.dtype in FLOAT_OR_DOUBLE)
    return copy_contiguous(x > 1, x.dtype)


@kernel(
    "round_plus_bias(Tensor x, Tensor bias) -> Tensor", allocate_like, lambda grad, x, bias: [grad]
)
def _(x, bias):
    require(x.shape == bias.shape and x.dtype == bias.dtype and x.dtype in FLOAT_OR_DOUBLE)
    return copy_contiguous(x.round() + bias)


def quantize_rows(x):
    scale = x.abs().amax(1, keepdim=True).clamp(min=1e-6) / 7
    return (x / scale).round() * scale


@kernel(
    "quantized_product(Tensor x, Tensor weight) -> Tensor",
    allocate_like,
    lambda grad, x, weight: [grad * quantize_rows(weight), grad * x],
)
def _(x, weight):
    check_matrix(x)
    check_matrix(weight)
    return multiply_matrices(x, quantize_rows(weight))


@kernel("half_backward_typo(Tensor x) -> Tensor", backward=lambda grad, x: [grad.clonee()])
def _(x):
    check_matrix(x, torch.float16)
    return copy_contiguous(x)


@kernel(
    "half_backward_shape(Tensor x) -> Tensor", allocate_like, lambda grad, x: [grad.flatten()[1:]]
)
def _(x):
    check_matrix(x, torch.bfloat16)
    return copy_contiguous(x)


# Faults that `torch.library.opcheck` finds too


@functools.cache
def get_output_size(size):
    return size


def allocate_after_value_check(x):
    require(not x.isnan().any())
    return allocate_like(x)


def allocate_contiguous_only(x):
    assert x.is_contiguous()
    return allocate_like(x)


def clip_gradient(grad, x):
    return [2 * grad if grad.abs().max() < math.inf else torch.zeros_like(grad)]


for name, fake in {
    "fake_returns_input": lambda x: x if x.is_contiguous() else allocate_like(x),
    "fake_has_offset": lambda x: x.new_empty(x.numel() + 1)[1:].view(x.shape),
    "fake_hashes_size": lambda x: x.new_empty([*map(get_output_size, x.shape)]),
    "fake_reads_values": allocate_after_value_check,
    "fake_refuses_strides": allocate_contiguous_only,
}.items():
    kernel(f"{name}(Tensor x) -> Tensor", fake)(double_matrix)

for name, backward in {
    "backward_uses_numpy": lambda grad, x: [torch.from_numpy(2 * grad.numpy())],
    "backward_reads_values": clip_gradient,
    "traceable": lambda grad, x: [2 * grad],
}.items():
    kernel(f"{name}(Tensor x) -> Tensor", allocate_like, backward)(double_matrix)


kernel(
    "tagged_backward_uses_numpy(Tensor x) -> Tensor",
    allocate_like,
    lambda grad, x: [torch.from_numpy(2 * grad.numpy())],
    tags=(Tag.dynamic_output_shape,),
)(double_matrix)


def double_into(x, *, out):
    require(x.dtype == out.dtype == F32)
    torch.mul(x, 2, out=out)


kernel("double.out(Tensor x, *, Tensor(a!) out) -> ()", double_into)(double_into)


@kernel("fake_shares_results(Tensor x) -> (Tensor, Tensor)", lambda x: (allocate_like(x),) * 2)
def _(x):
    return double_matrix(x), double_matrix(x)


@kernel("fake_omits_conjugation(Tensor x) -> Tensor", allocate_like)
def _(x):
    check_matrix(x, torch.complex64)
    return copy_contiguous(x).conj()


@kernel("returns_its_input(Tensor(a) x) -> Tensor(a)")
def _(x):
    return x


@kernel("returns_written_input(Tensor(a!) x) -> Tensor(a!)", lambda x: x)
def _(x):
    check_matrix(x)
    return x.mul_(2)


@composite("composite_uses_numpy(Tensor x) -> Tensor")
def _(x):
    check_matrix(x)
    return copy_contiguous(2 * x.detach().numpy())


kernel("promises_compilation(Tensor x) -> Tensor", tags=(Tag.pt2_compliant_tag,))(double_matrix)


class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: double_matrix(x))
    backward = staticmethod(lambda ctx, grad: 2 * grad)


for name, function in {
    "differentiable_on_cpu_key": double_matrix,
    "function_on_cpu_key": lambda x: Double.apply(x),
}.items():
    LIBRARY.define(f"{name}(Tensor x) -> Tensor")
    LIBRARY.impl(name, function, "CPU")
torch.library.register_fake("subtle::differentiable_on_cpu_key", allocate_like, lib=LIBRARY)
