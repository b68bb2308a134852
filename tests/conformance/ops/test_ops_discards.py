"""Underflow and dense jumps discard a case, and do not hide a fault on the same inputs."""

import numpy as np
import pytest

from opconform.conformance.ops.contract import (
    REDZONE_BYTES,
    ExecutionResult,
    Gradients,
    OutputValue,
)
from opconform.conformance.ops.differential import compare_executions
from opconform.conformance.ops.execution import Execution
from opconform.conformance.ops.explanations import UNDERFLOW
from opconform.conformance.ops.rules.gradient import GradientCase
from opconform.fuzz.operators.calls import Call, Fill, Operand, OperatorParameter, OperatorSchema
from opconform.fuzz.rule import MismatchError, UnexercisedError

PARAMETER = OperatorParameter("x", "Tensor")
SCHEMA = OperatorSchema("sample::unary", (PARAMETER,), (PARAMETER,))
SLOT = ("x", -1)
# The product is 1.4 times the smallest subnormal float16.
FACTORS = (2.0**-7, 2.0**-7, 2.0**-7, 1.4 * 2.0**-3, 1.0)
DIVIDEND = 1.8672
# The first divisor divides `DIVIDEND` exactly, and the jumps around it are 3.4e-7 apart.
DIVISORS = (0.0008, 0.7, -1.3, 1.1, 0.52, -0.8)


def read_array(buffer):
    count = int(np.prod(buffer.sizes))
    return np.frombuffer(buffer.image, buffer.dtype, count, REDZONE_BYTES).reshape(buffer.sizes)


class UnaryBackend:
    """One operator on a contiguous tensor, with an optional elementwise `derivative`."""

    def __init__(self, kernel, derivative=None):
        self.kernel, self.derivative = kernel, derivative

    def get_schema(self, operator):
        return SCHEMA

    def execute_call(self, call, inputs, config):
        x = read_array(inputs[SLOT])
        values = self.kernel(x).astype(x.dtype)
        output = OutputValue((0, -1), "Tensor", x.dtype.name, values.shape, values=values)
        return ExecutionResult(results=[output])

    def differentiate(self, call, inputs, slots, weights):
        gradient = self.derivative(read_array(inputs[SLOT])) * read_array(weights[0])
        return Gradients(by_slot={SLOT: gradient}, differentiable_results=[0])


def make_call(dtype, values):
    return Call(SCHEMA.name, {"x": Operand(dtype, (len(values),), Fill("given", values=values))})


def divide_product(x):
    return x.prod() / x


def multiply_others(x):
    return x.astype(float).prod() / x


def compare_kernels(first, second):
    call = make_call("float16", FACTORS)
    executions = Execution(UnaryBackend(first), call), Execution(UnaryBackend(second), call)
    return compare_executions(executions, executions[0].run(), executions[1].run())


def test_subnormal_intermediate_is_discarded():
    with pytest.raises(UnexercisedError, match=UNDERFLOW):
        compare_kernels(divide_product, multiply_others)


@pytest.mark.parametrize(
    "kernel",
    [
        pytest.param(lambda x: 2 * multiply_others(x), id="always"),
        pytest.param(lambda x: multiply_others(x) * (1 + (x.itemsize == 2)), id="float16"),
        pytest.param(lambda x: multiply_others(x) * (1 + (abs(x) < 0.01)), id="small-values"),
        pytest.param(
            lambda x: multiply_others(x) + (x < 0.01) * (x.itemsize == 2), id="large-error"
        ),
    ],
)
def test_fault_is_reported_although_a_product_is_subnormal(kernel):
    assert compare_kernels(multiply_others, kernel)


def compute_remainder(x):
    return np.remainder(x.dtype.type(DIVIDEND), x)


def compute_remainder_slope(x):
    return -np.floor(DIVIDEND / x)


def verify_gradient(derivative, dtype):
    backend = UnaryBackend(compute_remainder, derivative)
    return list(GradientCase(make_call(dtype, DIVISORS), keeps_float32=True).verify(backend))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_correct_gradient_between_dense_jumps_is_discarded(dtype):
    with pytest.raises(UnexercisedError, match="non-differentiable point"):
        verify_gradient(compute_remainder_slope, dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("is_steep", [False, True])
def test_wrong_gradient_is_reported_despite_dense_jumps(dtype, is_steep):
    def compute_wrong_slope(x):
        return compute_remainder_slope(x) * np.where((abs(x) < 0.01) == is_steep, 9, 1)

    with pytest.raises(MismatchError):
        verify_gradient(compute_wrong_slope, dtype)
