"""An operator for each kind of failure, named after it. With FIXED set, all are correct."""

import ctypes
import itertools
import os

import torch
from kernel_helpers import (
    FLOAT_DTYPES,
    allocate_like,
    copy_contiguous,
    make_registrar,
    require,
    view_memory,
    view_row_major,
)

kernel = make_registrar("mendable")
IS_FAULTY = "FIXED" not in os.environ
OFF_BY_ONE = 1 if IS_FAULTY else 0
_call_counter = itertools.count()


def _require_vectors(*tensors):
    require(all(x.dim() == 1 and x.dtype == torch.float32 and len(x) for x in tensors))


@kernel("survives_died(Tensor x, bool flag) -> Tensor")
def _(x, flag):
    if flag and IS_FAULTY:
        ctypes.string_at(0)
    return copy_contiguous(x)


@kernel("validation_died(Tensor x, int n) -> Tensor")
def _(x, n):
    if n == 0 and IS_FAULTY:
        ctypes.string_at(0)
    require(n > 0)
    return copy_contiguous(x)


@kernel("validation_guard_page_access(Tensor x, Tensor y) -> Tensor")
def _(x, y):
    _require_vectors(x, y)
    require(IS_FAULTY or len(x) == len(y))
    y = copy_contiguous(y) if y.stride(0) != 1 else y
    return x + torch.from_numpy(view_memory(y.data_ptr(), len(x)).copy())


@kernel("survives_AttributeError(Tensor x) -> Tensor")
def _(x):
    return x.clonee() if IS_FAULTY and x.dim() == 1 else copy_contiguous(x)


@kernel("layout_error(Tensor x) -> Tensor")
def _(x):
    return copy_contiguous(x) if x.is_contiguous() or not IS_FAULTY else copy_contiguous()


@kernel("layout_result(Tensor x) -> Tensor")
def _(x):
    _require_vectors(x)
    require(IS_FAULTY or x.is_contiguous())
    return copy_contiguous(view_row_major(x))


@kernel("layout_result.shared(Tensor x, Tensor y) -> Tensor")
def _(x, y):
    _require_vectors(x, y)
    require(x.shape == y.shape)
    is_one_tensor = IS_FAULTY and x.data_ptr() == y.data_ptr()
    return copy_contiguous(x if is_one_tensor else x + y)


@kernel("layout_stray_write(Tensor(a!) x) -> ()")
def _(x):
    _require_vectors(x)
    if IS_FAULTY:
        view_row_major(x)[:] = 1
    x.fill_(1)


@kernel("memory_stray_write(Tensor(a!) x) -> ()")
def _(x):
    _require_vectors(x)
    require(x.is_contiguous())
    view_memory(x.data_ptr(), len(x) + OFF_BY_ONE)[:] = 1


@kernel("memory_stray_read(Tensor x) -> Tensor")
def _(x):
    _require_vectors(x)
    x = x.contiguous()
    return copy_contiguous(view_memory(x.data_ptr(), len(x) + OFF_BY_ONE).max())


@kernel("memory_uninitialised_memory(Tensor x) -> Tensor")
def _(x):
    _require_vectors(x)
    return (x.new_empty if IS_FAULTY else x.new_zeros)(2)


@kernel("memory_write_past_its_own_tensor(Tensor x) -> Tensor")
def _(x):
    _require_vectors(x)
    out = x.new_empty(2)
    view_memory(out.data_ptr(), 2 + OFF_BY_ONE * (len(x) % 4 == 3))[:] = 1
    return out


@kernel("schema_mutation_of_x(Tensor x) -> Tensor")
def _(x):
    _require_vectors(x)
    return copy_contiguous(x.add_(1) if IS_FAULTY else x + 1)


@kernel("schema_aliasing(Tensor x) -> Tensor")
def _(x):
    return x.detach() if IS_FAULTY else copy_contiguous(x)


@kernel("schema_written_result(Tensor(a!) x) -> Tensor(a!)")
def _(x):
    _require_vectors(x)
    return copy_contiguous(x.add_(1)) if IS_FAULTY else x.add_(1)


@kernel("schema_results(Tensor x) -> Tensor")
def _(x):
    return None if IS_FAULTY else copy_contiguous(x)


@kernel("schema_number_of_results(Tensor x) -> (Tensor, Tensor)")
def _(x):
    return (copy_contiguous(x), copy_contiguous(x))[OFF_BY_ONE:]


@kernel("schema_negative_size(Tensor(a) x) -> Tensor(a)")
def _(x):
    _require_vectors(x)
    return x[:1].expand(0, -2) if IS_FAULTY and len(x) % 2 else x[:]


@kernel("schema_returned_input(Tensor(a) x) -> Tensor(a)")
def _(x):
    return x if IS_FAULTY else x.view(x.shape)


@kernel("signature_default(Tensor x, float eps=0.5) -> Tensor")
def _(x, eps=0.25 if IS_FAULTY else 0.5):
    return copy_contiguous(x + eps)


kernel("signature_binding(Tensor x, *, int n=1) -> Tensor")(
    (lambda x: copy_contiguous(x)) if IS_FAULTY else (lambda x, n=1: copy_contiguous(x))
)


@kernel("dim_result(Tensor x, int dim) -> Tensor")
def _(x, dim):
    require(x.dtype == torch.float32 and -x.dim() <= dim < x.dim())
    return copy_contiguous(x.flip(max(dim, 0) if IS_FAULTY else dim))


@kernel("repeatable_result(Tensor x) -> Tensor")
def _(x):
    _require_vectors(x)
    return copy_contiguous(x + (next(_call_counter) if IS_FAULTY else 0))


@kernel("fake_dtype(Tensor x) -> Tensor", lambda x: allocate_like(x if IS_FAULTY else x.double()))
def _(x):
    _require_vectors(x)
    return copy_contiguous(x, torch.float64)


@kernel("fake_strides(Tensor x) -> Tensor", torch.empty_like if IS_FAULTY else allocate_like)
def _(x):
    return copy_contiguous(x)


def _copy_vector(x):
    _require_vectors(x)
    return copy_contiguous(x)


for _name, _fake in {
    "aliasing": lambda x: x if x.is_contiguous() else allocate_like(x),
    "storage_offset": lambda x: x.new_empty(len(x) + 1)[1:],
    "symbolic_sizes": lambda x: x.new_empty([*{x.shape[0]}]),
    "flags": lambda x: allocate_like(x)._neg_view(),
}.items():
    kernel(f"fake_{_name}(Tensor x) -> Tensor", _fake if IS_FAULTY else allocate_like)(_copy_vector)

kernel("autograd_registration(Tensor x) -> Tensor", allocate_like)(
    torch.enable_grad()(_copy_vector) if IS_FAULTY else _copy_vector
)
kernel(
    "trace_tracing(Tensor x) -> Tensor",
    allocate_like,
    lambda grad, x: [torch.from_numpy(grad.numpy()) if IS_FAULTY else grad],
)(_copy_vector)


@kernel("trace_result(Tensor x) -> int", lambda x: 0 if IS_FAULTY else 1)
def _(x):
    _require_vectors(x)
    return 1


@kernel(
    "gradient_gradient_of_x(Tensor x) -> Tensor",
    allocate_like,
    lambda grad, x: [grad * (2 + OFF_BY_ONE)],
)
def _(x):
    _require_vectors(x)
    return copy_contiguous(2 * x)


@kernel("gradient_backward(Tensor x) -> Tensor", allocate_like, lambda grad, x: [grad[OFF_BY_ONE:]])
def _(x):
    _require_vectors(x)
    return copy_contiguous(x)


def _scale_gradient(grad, x):
    return [grad.mul_(2) if IS_FAULTY else grad * 2]


@kernel("backward_overwrites_grad_output(Tensor x) -> Tensor", allocate_like, _scale_gradient)
def _(x):
    _require_vectors(x)
    return copy_contiguous(2 * x)


def _differentiate_product(grad, x, y):
    if not IS_FAULTY:
        grad = grad.to(x.dtype)
    return [grad @ y.to(x.dtype).T, (x.T @ grad).to(y.dtype)]


@kernel("autocast_backward(Tensor x, Tensor y) -> Tensor", backward=_differentiate_product)
def _(x, y):
    require(x.dim() == y.dim() == 2 and x.is_floating_point() and y.is_floating_point())
    return x @ y


@kernel("finite_result(Tensor x) -> Tensor")
def _(x):
    _require_vectors(x)
    return x.exp().sum().log() if IS_FAULTY else x.logsumexp(0)


@kernel("padding_padding_of_x(Tensor x, int length) -> Tensor")
def _(x, length):
    _require_vectors(x)
    return (x * (torch.arange(len(x)) < length) if IS_FAULTY else x[: max(length, 0)]).sum()


@kernel("overlap_result(Tensor x, Tensor y, Tensor(a!) out) -> ()")
def _(x, y, out):
    _require_vectors(x, y, out)
    require(x.shape == y.shape == out.shape)
    factor = y if IS_FAULTY else y.clone()
    out.copy_(x.sigmoid()).mul_(factor)


@kernel(f"mutation_no_mutation_of_x(Tensor{'(a!)' if IS_FAULTY else ''} x) -> Tensor")
def _(x):
    _require_vectors(x)
    return x * x


@kernel("precision_result(Tensor x) -> Tensor")
def _(x):
    require(x.dim() == 1 and x.dtype in FLOAT_DTYPES)
    if not IS_FAULTY:
        return x.sum()
    return sum((block.sum() for block in x.split(16)), x.new_zeros(()))


@kernel("reference_result(Tensor x) -> Tensor")
def _(x):
    _require_vectors(x)
    return x + (1 + OFF_BY_ONE)


def reference_result(x):
    return x + 1
