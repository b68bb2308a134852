"""Fixed tensor calls with their expected results. None depends on a dialect."""

from typing import Any

from msgspec import Struct, field

from opconform.conformance.call_checks import MethodCallCheck, RejectionKind, convert_to_plain_data
from opconform.conformance.tensor.contract import Resized
from opconform.fuzz.cases import CaseKind, FixedCases
from opconform.fuzz.generators.tensor.calls import Argument, TensorCall
from opconform.reference_impl import Tensor


class TensorExample(Struct, frozen=True):
    call: TensorCall
    expected: Any = field(name="answer")
    """The result as JSON data, or the string "refused" or "aborted"."""

    def build_check(self) -> MethodCallCheck:
        expected: Any
        if isinstance(self.expected, str):
            expected = RejectionKind(self.expected)
        else:
            expected = convert_to_plain_data(self.expected)
        if self.call.method == "resize":
            expected = Resized(*expected)
        return MethodCallCheck(self.call.method, self.call.arguments, (expected,))

    def __str__(self) -> str:
        return str(self.call)


def _build_example(expected: Any, method: str, *arguments: Argument) -> TensorExample:
    return TensorExample(TensorCall(method, arguments), expected)


def _make_tensor(*sizes: int, **fields: Any) -> Tensor:
    return Tensor(sizes=sizes, **fields)


_TENSOR_3D = _make_tensor(2, 3, 4)
_CHANNELS_LAST = _make_tensor(2, 3, 4, 5, dim_order=(0, 2, 3, 1))
_HALF = _make_tensor(64, dtype="float16")
_FLOAT = _make_tensor(64)
_SPARSE = _make_tensor(9, 9, key="SparseCPU", nnz=3)  # 3 * (2 * 8 + 4) = 60 bytes
_BACKENDS = (
    "CPU",
    "CUDA",
    "SparseCPU",
    "SparseCUDA",
    "SparseCsrCPU",
    "SparseCsrCUDA",
    "XLA",
    "Meta",
    "QuantizedCPU",
    "QuantizedCUDA",
    "MkldnnCPU",
    "MPS",
    "Lazy",
)
_ONE_PER_BACKEND = [
    _make_tensor(2, 2, key=key, dtype="qint8" if "Quantized" in key else "float32")
    for key in _BACKENDS
]
_SMALLEST_SUBNORMALS = {"float16": 2.0**-24, "bfloat16": 2.0**-133, "float32": 2.0**-149}
_EXAMPLES = (
    _build_example(True, "has_dtype_class", _make_tensor(1, dtype="bfloat16"), "floating"),
    _build_example(False, "has_dtype_class", _make_tensor(1, dtype="bfloat16"), "realh"),
    _build_example(False, "has_dtype_class", _make_tensor(1, dtype="bool"), "integral"),
    _build_example(True, "has_dtype_class", _make_tensor(1, dtype="complex64"), "complex"),
    _build_example(True, "can_cast", _make_tensor(1, dtype="float64"), "float16"),
    _build_example(False, "can_cast", _make_tensor(1), "int64"),
    _build_example(False, "can_cast", _make_tensor(1, dtype="uint8"), "bool"),
    _build_example(False, "can_cast", _make_tensor(1, dtype="complex64"), "float64"),
    _build_example(True, "has_rank", _TENSOR_3D, "at_least", 3),
    _build_example(False, "has_rank", _TENSOR_3D, "at_most", 2),
    _build_example(False, "is_scalar", _make_tensor(1)),
    _build_example(True, "has_dim", _TENSOR_3D, -3),
    _build_example(False, "has_dim", _TENSOR_3D, 3),
    _build_example(False, "has_non_empty_dim", _make_tensor(2, 0), -1),
    _build_example(True, "dim_has_index", _TENSOR_3D, 1, -3),
    _build_example(False, "dim_has_index", _TENSOR_3D, 1, 3),
    _build_example(False, "same_shape", _make_tensor(2, 3), _make_tensor(3, 2)),
    _build_example(False, "same_shape", _make_tensor(0, 2), _make_tensor(0, 2), _make_tensor(0, 3)),
    _build_example("aborted", "assert_same_dtype", _FLOAT, _FLOAT, _HALF),
    _build_example(False, "has_sizes", _make_tensor(1), ()),
    _build_example(True, "has_dim_order", _CHANNELS_LAST, "channels_last"),
    _build_example(
        False, "has_dim_order", _make_tensor(2, 3, 4, dim_order=(0, 2, 1)), "channels_last"
    ),
    _build_example(
        False, "has_dim_order", _make_tensor(2, 2, strides=(2, 1), dim_order=(0, 0)), "valid"
    ),
    _build_example(True, "is_contiguous", _make_tensor(2, 3, 4, strides=(12, 4, 1), offset=5)),
    _build_example(False, "is_contiguous", _make_tensor(2, 3, strides=(4, 1))),
    _build_example(False, "is_contiguous", _CHANNELS_LAST),
    _build_example(6, "leading_count", _TENSOR_3D, 2),
    _build_example(24, "trailing_count", _TENSOR_3D, -1),
    _build_example([12, 4, 1], "trailing_counts", _TENSOR_3D),
    _build_example(23, "coordinate_to_index", _TENSOR_3D, (1, 2, 3)),
    _build_example([1, 0, 2], "index_to_coordinate", _TENSOR_3D, 14),
    _build_example(60 + 2 + 45 + 12, "strided_index", _CHANNELS_LAST, (1, 2, 3, 4)),
    _build_example([[2, 2, 4], [12, 8, 1], 0], "view", _TENSOR_3D, "slice", (1, 0, 3, 2)),
    _build_example([[2, 4], [12, 1], 8], "view", _TENSOR_3D, "select", (1, -1)),
    _build_example([[2, 3, 20], [60, 1, 3], 0], "view", _CHANNELS_LAST, "reshape", (2, 3, 20)),
    _build_example("refused", "view", _CHANNELS_LAST, "reshape", (6, 20)),
    _build_example(255, "extract_scalar", _make_tensor(dtype="int64", value=255), "uint8"),
    _build_example("refused", "extract_scalar", _make_tensor(dtype="int64", value=256), "uint8"),
    _build_example("refused", "extract_scalar", _make_tensor(value=1.0), "int64"),
    _build_example(
        "refused", "extract_scalar", _make_tensor(dtype="float64", value=1e39), "float32"
    ),
    _build_example(2048.0, "extract_scalar", _make_tensor(dtype="int32", value=2049), "float16"),
    _build_example(2052.0, "extract_scalar", _make_tensor(dtype="int32", value=2051), "float16"),
    _build_example(
        2.0**55 + 8, "extract_scalar", _make_tensor(dtype="int64", value=2**55 + 11), "float64"
    ),
    *(
        _build_example(
            smallest, "extract_scalar", _make_tensor(dtype="float64", value=1.375 * smallest), dtype
        )
        for dtype, smallest in _SMALLEST_SUBNORMALS.items()
    ),
    _build_example(
        [True, [3, 2], [2, 1], 6], "resize", _make_tensor(2, 3, dynamism="bound"), (3, 2)
    ),
    _build_example(
        [False, [2, 3], [3, 1], 6], "resize", _make_tensor(2, 3, dynamism="bound"), (7, 1)
    ),
    _build_example([False, [2, 3], [3, 1], 6], "resize", _make_tensor(2, 3), (1, 3)),
    _build_example(False, "has_type", _SPARSE, "CPU", "float32"),
    _build_example([[1], [0, 2]], "take_tensors", False, 256, _HALF, _FLOAT, _HALF),
    _build_example([[0], [1], [2]], "take_tensors", True, 256, _HALF, _FLOAT, _HALF),
    _build_example(
        [[0, 1], [2]], "take_tensors", False, 12, _make_tensor(2), _make_tensor(2), _make_tensor(2)
    ),
    _build_example(
        [[index] for index in range(len(_ONE_PER_BACKEND))],
        "take_tensors",
        False,
        256,
        *_ONE_PER_BACKEND,
    ),
    _build_example(
        [[0], [1], [2]],
        "take_tensors_within",
        12,
        _make_tensor(2),
        _make_tensor(2),
        _make_tensor(2),
    ),
    _build_example([[0, 1], [2]], "take_tensors_within", 120, _SPARSE, _SPARSE, _SPARSE),
    _build_example([[0], [1]], "take_tensors_within", 119, _SPARSE, _SPARSE),
)
EXAMPLES = FixedCases(CaseKind(TensorExample, lambda _: ()), lambda: _EXAMPLES)
