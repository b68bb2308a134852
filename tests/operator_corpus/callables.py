"""Plain callables without Triton. Run as a script, it calls each once.

Those whose name has `wrong` have one injected fault.
"""

import ctypes

import torch
from torch import Tensor, nn


def scale_rows(x: Tensor, weight: Tensor, bias: float = 0.0) -> Tensor:
    torch._check(x.dim() == 2 and weight.shape == x.shape[1:] and x.is_floating_point())
    torch._check(weight.dtype == x.dtype)
    return x * weight + bias


def sum_rows_wrong_strides(x, scale):
    rows = x.as_strided(x.shape, (x.shape[1], 1))
    return rows.sum(1) * scale


def add_in_place(x, y, *, alpha=1.0):
    x.add_(y, alpha=alpha)


def gather_rows(table, indices):
    """Trust the arguments, as most extensions do."""
    table, output = table.contiguous(), table.new_empty(len(indices), table.shape[1])
    row_bytes = table.shape[1] * table.itemsize
    for row, index in enumerate(indices.tolist()):
        source = table.data_ptr() + index * row_bytes
        ctypes.memmove(output.data_ptr() + row * row_bytes, source, row_bytes)
    return output


def swap_halves(x):
    """Write nothing to the last column if the width is odd, which no caller passes."""
    half, output = x.shape[1] // 2, x.new_empty(x.shape)
    output[:, :half], output[:, half : 2 * half] = x[:, half : 2 * half], x[:, :half]
    return output


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor=1.0, negates=False):
        ctx.save_for_backward(x)
        ctx.factor = -factor if negates else factor
        return (ctx.factor * x.double() ** 3).to(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return (3 * ctx.factor * x.double() ** 2 * gradient).to(x.dtype), None, None


class CubeWrongSign(Cube):
    @staticmethod
    def forward(ctx, x, factor=1.0, negates=False):
        result = Cube.forward(ctx, x, factor, negates)
        ctx.factor = factor
        return result


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, reuses_gradient=False):
        ctx.reuses_gradient = reuses_gradient
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        may_reuse = ctx.reuses_gradient and gradient.is_contiguous()
        return gradient.data.mul_(2) if may_reuse else 2 * gradient, None


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(x, weight, averages):
        return x * weight

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs[:2])
        ctx.averages = inputs[2]

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        products = gradient * x
        return gradient * weight, products.mean(0) if ctx.averages else products.sum(0), None


class Gain(nn.Module):
    averages = False

    def __init__(self, size):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))

    def forward(self, x):
        return Scale.apply(x, self.weight, self.averages)


class GainWrongWeightGradient(Gain):
    @property
    def averages(self):
        return not self.training


if __name__ == "__main__":
    import callables

    matrix, vector = torch.randn(4, 6), torch.randn(6)
    callables.scale_rows(matrix, vector)
    callables.sum_rows_wrong_strides(matrix, 0.5)
    callables.add_in_place(matrix, vector)
    callables.gather_rows(matrix, torch.tensor([3, 0, 0, 2, 1]))
    callables.swap_halves(matrix)
    callables.Cube.apply(matrix)
    callables.CubeWrongSign.apply(matrix)
    callables.Double.apply(matrix, True)
    callables.Gain(6)(matrix)
    callables.GainWrongWeightGradient(6).eval()(matrix)
