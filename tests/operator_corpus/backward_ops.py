"""Operators with a fault in the backward or the fake kernel, and unusual correct ones.

The name of each starts with the rule that it is for. With FIXED set, all are correct.
"""

import os
import random

import torch
from kernel_helpers import require, view_memory
from torch.amp import custom_bwd, custom_fwd

IS_FAULTY = "FIXED" not in os.environ
OFF_BY_ONE = 1 if IS_FAULTY else 0
HALF_DTYPES = (torch.float16, torch.bfloat16)
library = torch.library.Library("backprop", "FRAGMENT")


def define_operator(schema, forward, backward, decorators=(None, None)):
    """Register an ``autograd.Function``, whose ``ctx.inputs`` holds the arguments."""

    def run_forward(ctx, *inputs):
        ctx.inputs = inputs
        return forward(ctx, *inputs)

    def run_backward(ctx, *upstream):
        gradients = backward(ctx, *upstream, *ctx.inputs)
        gradients = gradients if isinstance(gradients, tuple) else (gradients,)
        return (*gradients, *[None] * (len(ctx.inputs) - len(gradients)))

    name = schema.partition("(")[0]
    methods = {
        key: staticmethod(decorate(method) if decorate else method)
        for key, method, decorate in zip(
            ("forward", "backward"), (run_forward, run_backward), decorators, strict=True
        )
    }
    function = type(name, (torch.autograd.Function,), methods)
    library.define(schema)
    has_results = not schema.endswith("()")
    library.impl(
        name,
        function.apply if has_results else lambda *inputs: (function.apply(*inputs), None)[1],
        "CompositeImplicitAutograd",
    )


def require_vectors(*tensors, dtypes=(torch.float32,)):
    for x in tensors:
        require(x.dim() == 1 and x.dtype in dtypes and x.shape == tensors[0].shape and len(x))


def view_elements(tensor, extra_count=0):
    """Return the memory of a contiguous vector, as a kernel sees it, with no version counter."""
    return view_memory(tensor.data_ptr(), len(tensor) + extra_count)


def copy_if_fixed(tensor):
    return tensor.contiguous() if IS_FAULTY else tensor.clone(memory_format=torch.contiguous_format)


def compute_double(ctx, x):
    require_vectors(x)
    return x * 2


def compute_exp(ctx, x):
    require_vectors(x)
    result = x.contiguous().exp()
    ctx.result, ctx.copy = result.detach(), result.clone()
    return result


def scale_in_place(tensor, factor):
    view_elements(tensor)[:] *= torch.as_tensor(factor).detach().numpy()
    return tensor


# ops.backward


def compute_sum_and_difference(ctx, x, bias):
    require_vectors(x, *([] if bias is None else [bias]))
    shift = 0 if bias is None else bias
    return x + shift, x - shift


def differentiate_sum_and_difference(ctx, first, second, x, bias):
    if bias is None:
        return first + second
    grad_x = first + second
    second = second if IS_FAULTY else second.clone()
    return grad_x, second.neg_().add_(first)


def compute_product(ctx, x, y):
    require_vectors(x, y)
    return x * y


def differentiate_product_in_place(ctx, grad, x, y):
    x, y = (copy_if_fixed(tensor.detach()) for tensor in (x, y))
    return scale_in_place(y, grad), scale_in_place(x, grad)


def compute_prefix(ctx, x, length):
    require_vectors(x)
    require(length > 0)
    return x[:length] * 2


def differentiate_prefix(ctx, grad, x, length):
    gradient = x.new_empty(len(x)) if IS_FAULTY else x.new_zeros(len(x))
    view_elements(gradient)[: len(grad)] = 2 * grad.numpy()
    return gradient


def differentiate_past_allocation(ctx, grad, x):
    gradient = x.new_empty(len(x))
    view_elements(gradient, OFF_BY_ONE)[:] = 1
    return gradient.copy_(2 * grad)


def differentiate_past_argument(ctx, grad, x):
    view_elements(x.detach().contiguous(), OFF_BY_ONE)[len(x) :] = 1
    return 2 * grad


def differentiate_with_stray_read(ctx, grad, x):
    tail = view_elements(grad := grad.contiguous(), OFF_BY_ONE)[len(x) :]
    return 2 * grad + float(tail.sum())


def differentiate_with_random_rounding(ctx, grad, x):
    return 2 * grad + (torch.rand_like(grad) + random.SystemRandom().random()) / 2**20


def differentiate_once(ctx, grad, x):
    require(ctx.copy is not None, "the backward has already run")
    buffer, ctx.copy = ctx.copy, None
    return scale_in_place(buffer, grad)


def differentiate_with_scratch(ctx, grad, x):
    scratch = x.new_empty(len(x) + 3)
    scratch[: len(x)] = grad
    return (scratch * 2)[: len(x)]


VECTOR = "(Tensor x) -> Tensor"
define_operator(
    "backward_grad_output" + VECTOR,
    compute_double,
    lambda ctx, grad, x: scale_in_place(copy_if_fixed(grad), 2),
)
define_operator(
    "backward_second_grad_output(Tensor x, Tensor? bias) -> (Tensor, Tensor)",
    compute_sum_and_difference,
    differentiate_sum_and_difference,
)
define_operator(
    "backward_arguments(Tensor x, Tensor y) -> Tensor",
    compute_product,
    differentiate_product_in_place,
)
define_operator(
    "backward_result" + VECTOR,
    compute_exp,
    lambda ctx, grad, x: scale_in_place(copy_if_fixed(ctx.result), grad),
)
define_operator(
    "backward_intermediate" + VECTOR,
    compute_exp,
    lambda ctx, grad, x: scale_in_place(copy_if_fixed(ctx.copy), grad),
)
define_operator(
    "backward_unwritten(Tensor x, int length) -> Tensor", compute_prefix, differentiate_prefix
)
define_operator("backward_past_allocation" + VECTOR, compute_double, differentiate_past_allocation)
define_operator("backward_past_argument" + VECTOR, compute_double, differentiate_past_argument)
define_operator("backward_stray_read" + VECTOR, compute_double, differentiate_with_stray_read)
define_operator(
    "backward_correct_random" + VECTOR, compute_double, differentiate_with_random_rounding
)
define_operator("backward_correct_once" + VECTOR, compute_exp, differentiate_once)
define_operator("backward_correct_scratch" + VECTOR, compute_double, differentiate_with_scratch)


# ops.autocast


def compute_linear(ctx, x, weight):
    require(x.dim() == weight.dim() == 2 and x.is_floating_point() and weight.is_floating_point())
    ctx.inputs = x, weight
    return x @ weight.T


def differentiate_linear(ctx, grad, x, weight):
    return grad @ weight, grad.T @ x


def compute_scaled(ctx, x, weight):
    require_vectors(x, weight, dtypes=(torch.float32, *HALF_DTYPES))
    ctx.is_mixed_precision = torch.is_autocast_enabled("cpu")
    return x * weight


def differentiate_scaled(ctx, grad, x, weight):
    # The path for mixed precision omits a factor.
    return grad * weight, grad if ctx.is_mixed_precision and IS_FAULTY else grad * x


def compute_normalized(ctx, x, weight):
    """Return the rows of a product at unit length, whose gradient cancels in half precision."""
    return torch.nn.functional.normalize(compute_linear(ctx, x, weight).relu() + 0.01, dim=1)


def differentiate_normalized(ctx, grad, x, weight):
    with torch.enable_grad():
        leaves = [tensor.detach().requires_grad_() for tensor in (x, weight)]
        result = torch.nn.functional.normalize((leaves[0] @ leaves[1].T).relu() + 0.01, dim=1)
    return torch.autograd.grad(result, leaves, grad)


LINEAR = "(Tensor x, Tensor weight) -> Tensor"
CUDA_FORWARD, CUDA_BACKWARD = custom_fwd(device_type="cuda"), custom_bwd(device_type="cuda")
define_operator(
    "autocast_undecorated_backward" + LINEAR,
    compute_linear,
    differentiate_linear,
    (custom_fwd(device_type="cpu"), None if IS_FAULTY else custom_bwd(device_type="cpu")),
)
define_operator("autocast_wrong_gradient" + LINEAR, compute_scaled, differentiate_scaled)
define_operator(
    "autocast_correct_for_cuda" + LINEAR,
    compute_linear,
    differentiate_linear,
    (CUDA_FORWARD, CUDA_BACKWARD),
)
define_operator(
    "autocast_correct_cast_inputs" + LINEAR,
    compute_linear,
    differentiate_linear,
    (custom_fwd(device_type="cuda", cast_inputs=torch.float32), CUDA_BACKWARD),
)
define_operator(
    "autocast_correct_disabled" + LINEAR,
    compute_linear,
    differentiate_linear,
    (torch.autocast("cuda", enabled=False), None),
)
define_operator(
    "autocast_correct_ill_conditioned" + LINEAR,
    compute_normalized,
    differentiate_normalized,
    (CUDA_FORWARD, CUDA_BACKWARD),
)


# ops.gradient


def compute_complex_square(ctx, x):
    require_vectors(x, dtypes=(torch.complex64, torch.complex128))
    return x * x


def compute_magnitude(ctx, x):
    require_vectors(x, dtypes=(torch.complex64,))
    return x.abs()


def square_in_place(ctx, x):
    require_vectors(x)
    ctx.copy = x.clone()
    ctx.mark_dirty(x)
    return x.mul_(ctx.copy)


def accumulate_product(ctx, total, x):
    require_vectors(total, x)
    ctx.mark_dirty(total)
    return total.add_(x * x)


def scale_by_running_mean(ctx, x, mean):
    require_vectors(x, mean)
    ctx.copy = mean.clone()
    mean.data.lerp_(x, 0.1)
    return x * ctx.copy


def compute_half_silu(ctx, x):
    require_vectors(x, dtypes=HALF_DTYPES)
    return torch.nn.functional.silu(x.float()).to(x.dtype)


def differentiate_half_silu(ctx, grad, x, is_faulty=False):
    sigmoid = x.float().sigmoid()
    return grad * sigmoid * (1 if is_faulty else 1 + x * (1 - sigmoid))


def quantize_half(ctx, x):
    require_vectors(x, dtypes=HALF_DTYPES)
    return (x * 8).round() / 8


define_operator(
    "gradient_complex" + VECTOR,
    compute_complex_square,
    lambda ctx, grad, x: 2 * grad * (x if IS_FAULTY else x.conj()),
)
define_operator(
    "gradient_in_place(Tensor(a!) x) -> Tensor(a!)",
    square_in_place,
    lambda ctx, grad, x: 2 * grad * (x if IS_FAULTY else ctx.copy),
)
define_operator(
    "gradient_without_result(Tensor(a!) total, Tensor x) -> ()",
    accumulate_product,
    lambda ctx, grad, total, x: (grad, (2 - OFF_BY_ONE) * grad * x),
)
define_operator(
    "gradient_half" + VECTOR,
    compute_half_silu,
    lambda ctx, grad, x: differentiate_half_silu(ctx, grad, x, IS_FAULTY),
)
define_operator(
    "gradient_correct_complex" + VECTOR, compute_magnitude, lambda ctx, grad, x: grad * x.sgn()
)
define_operator(
    "gradient_correct_state(Tensor x, Tensor(a!) mean) -> Tensor",
    scale_by_running_mean,
    lambda ctx, grad, x, mean: grad * ctx.copy,
)
define_operator("gradient_correct_half" + VECTOR, compute_half_silu, differentiate_half_silu)
define_operator("gradient_correct_quantizer" + VECTOR, quantize_half, lambda ctx, grad, x: grad)


# ops.fake


def define_row_sum(name, is_supported_width, fake):
    """Register an operator that sums the rows of a matrix whose width is supported."""

    def sum_rows(x):
        require(x.dim() == 2 and x.dtype == torch.float32)
        require(is_supported_width(x.size(1)), "x.size(1) must be 4")
        return x.sum(1)

    library.define(name + VECTOR)
    library.impl(name, sum_rows, "CPU")
    torch.library.register_fake(f"backprop::{name}", fake, lib=library)


def allocate_by_length(x):
    return x.new_empty(len(x) if IS_FAULTY else x.size(0))


def allocate_by_blocks(x):
    block_count = len(range(0, x.size(1), 4)) if IS_FAULTY else x.size(1) // 4
    return x.new_empty(x.size(0), block_count).sum(1)


def allocate_for_known_width(x):
    return x.new_empty(x.size(0), int(x.size(1))).sum(1)


def allocate_with_guards(x):
    require(x.size(1) % 2 == 0)
    return x.new_empty(2 if x.size(0) == 2 else x.size(0))


define_row_sum("fake_length", lambda width: True, allocate_by_length)
define_row_sum("fake_blocks", lambda width: width and width % 4 == 0, allocate_by_blocks)
define_row_sum("fake_correct_fixed_width", lambda width: width == 4, allocate_for_known_width)
define_row_sum(
    "fake_correct_listed_widths", lambda width: width in (2, 4, 8, 12, 16), allocate_for_known_width
)
define_row_sum("fake_correct_guards", lambda width: width % 2 == 0, allocate_with_guards)
