"""Operators that violate each `ops` rule of format 1. The stored files depend on their behavior."""

import itertools
import os

import torch

LIBRARY = torch.library.Library("format1", "FRAGMENT")
CALL_COUNTER = itertools.count()


def register_operator(schema):
    def register_kernel(kernel):
        LIBRARY.define(schema)
        dispatch_key = "CPU" if "Tensor" in schema else "CompositeExplicitAutograd"
        LIBRARY.impl(kernel.__name__, kernel, dispatch_key)
        return kernel

    return register_kernel


def check_input(x, rank=1):
    if x.dim() != rank or x.dtype != torch.float32 or x.numel() == 0:
        raise ValueError(f"expected a non-empty float32 tensor with {rank} dimensions")


@register_operator("abort_on_flag(bool flag) -> bool")
def abort_on_flag(flag):
    if flag:
        os.abort()
    return flag


@register_operator("ignore_strides(Tensor x) -> Tensor")
def ignore_strides(x):
    check_input(x)
    return x.as_strided(x.shape, (min(x.stride(0), 1),)).clone()


@register_operator("skip_last_element(Tensor x) -> Tensor")
def skip_last_element(x):
    check_input(x)
    output = torch.empty(x.shape)
    output[:-1] = x[:-1]
    return output


@register_operator("return_input(Tensor x) -> Tensor")
def return_input(x):
    check_input(x)
    return x


@register_operator("require_default(bool flag=False) -> bool")
def require_default(flag):
    return flag


@register_operator("clamp_dim(Tensor x, int dim) -> Tensor")
def clamp_dim(x, dim):
    check_input(x, rank=2)
    if not -2 <= dim < 2:
        raise IndexError("dim is out of range")
    return x.contiguous().flip(max(dim, 0))


@register_operator("count_calls(int start) -> int")
def count_calls(start):
    return start % 8 + next(CALL_COUNTER)


@register_operator("double_values(Tensor x) -> Tensor")
def double_values(x):
    check_input(x)
    return x.contiguous() * 2


# The fake kernel has the wrong dtype, and the backward omits the factor of 2.
torch.library.register_fake(
    "format1::double_values", lambda x: x.new_empty(x.shape, dtype=torch.float64), lib=LIBRARY
)
torch.library.register_autograd(
    "format1::double_values", lambda context, gradient: gradient, lib=LIBRARY
)
