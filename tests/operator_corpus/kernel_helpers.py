"""Helpers for the operator corpus: raw-pointer access to tensors, and operator registration."""

import ctypes
import math

import numpy as np
import torch

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
FLOAT_OR_DOUBLE = (torch.float32, torch.float64)


def view_memory(address, *shape, dtype=np.float32):
    """Return the row-major array that starts at ``address``."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size == 0:
        return np.empty(shape, dtype)
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)


def view_row_major(tensor):
    """Return the memory at a tensor's data pointer, read as if it were row-major."""
    dtype = str(tensor.dtype).removeprefix("torch.")
    return view_memory(tensor.data_ptr(), *tensor.shape, dtype=dtype)


def view_strided(tensor, strides):
    """Return the memory at a tensor's data pointer, read with these element strides."""
    byte_strides = [stride * tensor.element_size() for stride in strides]
    return np.lib.stride_tricks.as_strided(
        view_row_major(tensor), tuple(tensor.shape), byte_strides
    )


def copy_contiguous(value, dtype=None):
    """Return a new row-major copy of a tensor or an array."""
    if not isinstance(value, torch.Tensor):
        value = torch.from_numpy(np.array(value, order="C"))
    return value.new_empty(value.shape, dtype=dtype).copy_(value)


def allocate_like(x, *args, **kwargs):
    """Allocate a contiguous tensor like ``x``. Many operators use this as their fake kernel."""
    return x.new_empty(x.shape)


def require(condition, message="invalid argument", error=RuntimeError):
    """Reject the call with ``error`` unless ``condition`` holds."""
    if not condition:
        raise error(message)


def make_registrar(namespace, dispatch_key="CPU"):
    """Return a decorator factory that defines operators in ``namespace`` from their schemas.

    ``backward(grad, *inputs)`` returns the gradients of the leading inputs. Keep a reference
    to the factory: the operators are unregistered when it is collected.
    """
    library = torch.library.Library(namespace, "FRAGMENT")

    def define_operator(schema, fake=None, backward=None, tags=()):
        name = schema.partition("(")[0]

        def save_inputs(ctx, inputs, output):
            ctx.inputs = inputs

        def differentiate(ctx, grad):
            gradients = backward(grad, *ctx.inputs)
            return (*gradients, *[None] * (len(ctx.inputs) - len(gradients)))

        def register_kernel(function):
            library.define(schema, tags=tags)
            silenced = np.errstate(all="ignore")(function)
            is_differentiable = backward or dispatch_key == "CompositeImplicitAutograd"
            library.impl(
                name, silenced if is_differentiable else torch.no_grad()(silenced), dispatch_key
            )
            if fake:
                torch.library.register_fake(f"{namespace}::{name}", fake, lib=library)
            if backward:
                torch.library.register_autograd(
                    f"{namespace}::{name}", differentiate, setup_context=save_inputs, lib=library
                )
            return function

        return register_kernel

    return define_operator
