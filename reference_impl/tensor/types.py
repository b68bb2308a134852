"""Checks of a tensor's type, which is its backend and dtype. A non-tensor fails every check."""

from math import prod

from .checks import Checks
from .dialect import TensorDialect
from .dtypes import DTYPES
from .model import Tensor
from .verdict import PASSED, Verdict, make_failure

# In the order of PyTorch's backend numbers.
_BACKENDS = (
    *("CPU", "CUDA", "SparseCPU", "SparseCUDA", "SparseCsrCPU", "SparseCsrCUDA", "XLA", "Meta"),
    *("QuantizedCPU", "QuantizedCUDA", "MkldnnCPU", "MPS", "Lazy"),
)
_BACKEND_INDICES = {name: index for index, name in enumerate(_BACKENDS)}
_DTYPE_INDICES = {name: index for index, name in enumerate(DTYPES)}
TypeId = tuple[int, str, int]


def type_id(backend: str, dtype: str) -> TypeId:
    """Return a unique id for `backend` and `dtype`. Ids sort by backend, then by dtype."""
    return _BACKEND_INDICES.get(backend, len(_BACKENDS)), backend, _DTYPE_INDICES[dtype]


def has_type(value: object, backend: str, dtype: str) -> Verdict:
    if not isinstance(value, Tensor):
        return make_failure("expected a tensor, not {}", type(value).__name__)
    if type_id(value.key, value.dtype) != type_id(backend, dtype):
        return make_failure("expected {} {}, not {} {}", backend, dtype, value.key, value.dtype)
    return PASSED


def are_all_cpu_float(*required: object, bias: object = None) -> Verdict:
    """Check that every value in `required`, and `bias` if given, is a CPU float32 tensor."""
    for value in required if bias is None else (*required, bias):
        if not (verdict := has_type(value, "CPU", "float32")):
            return verdict
    return PASSED


def fits_convolution(image: object, weight: object, bias: object = None) -> Verdict:
    """Check that the operands are CPU float32, and `bias` has one value per output channel."""
    verdict = are_all_cpu_float(image, weight, bias=bias)
    if verdict and isinstance(weight, Tensor) and isinstance(bias, Tensor):
        return Checks().has_sizes(bias, weight.sizes[:1])
    return verdict


def is_generator_state(value: object, dialect: TensorDialect | None = None) -> Verdict:
    """Check that `value` is a contiguous CPU uint8 tensor of the state size in `dialect`."""
    checks = Checks(dialect)
    if not (verdict := has_type(value, "CPU", "uint8")):
        return verdict
    assert isinstance(value, Tensor)
    expected_bytes = checks.dialect.generator_state_bytes
    if prod(value.sizes) != expected_bytes:
        return make_failure("a state has {} bytes, not {}", expected_bytes, prod(value.sizes))
    return checks.is_contiguous(value)
