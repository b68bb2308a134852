"""The differential `tensor.*` rules: each contract method behaves as in the reference."""

from collections.abc import Callable
from typing import Any

from opconform.conformance.call_checks import ANSWERED, NO, YES, MethodCallCheck
from opconform.conformance.tensor.expectations import build_differential_check
from opconform.fuzz.generators.tensor import check_arguments as checks
from opconform.fuzz.generators.tensor import index_arguments as indices
from opconform.fuzz.generators.tensor import storage_arguments as storage
from opconform.fuzz.generators.tensor import type_arguments as types
from opconform.fuzz.generators.tensor import values
from opconform.fuzz.generators.tensor.calls import Arguments, TensorCall, build_method_cases
from opconform.fuzz.rule import Rule
from opconform.fuzz.source import Source

TENSOR_UTIL_HEADER = "ExecuTorch: runtime/core/exec_aten/util/tensor_util.h"
TENSOR_FLATTEN_HEADER = "PyTorch: torch/csrc/utils/tensor_flatten.h"
# The coverage labels that a rule must reach, for each kind of method.
_BOOL_LABELS = (YES, NO)
_ASSERTION_LABELS = (YES, "aborted")
_VALUE_LABELS = (ANSWERED,)
_VALUE_OR_REJECTION_LABELS = (ANSWERED, "refused")
_VALUE_OR_ABORT_LABELS = (ANSWERED, "aborted")
RULES: list[Rule[TensorCall]] = []


def _build_check(call: TensorCall, target: Any) -> MethodCallCheck:
    return build_differential_check(call.method, call.arguments, target)


def _add_rule(
    method: str,
    generate_arguments: Callable[[Source], Arguments],
    statement: str,
    reaches: tuple[str, ...] = _BOOL_LABELS,
    case_count: int = 10_000,
    rests_on: str = TENSOR_UTIL_HEADER,
) -> None:
    """Append the differential rule for `method` to `RULES`."""
    rule = Rule(
        id=f"tensor.{method.replace('_', '-')}",
        kind="agreement",
        statement=statement,
        rests_on=rests_on,
        cases=build_method_cases(method, generate_arguments),
        build_check=_build_check,
        needs=(method,),
        reaches=reaches,
        exercised_by=None,
        default_case_count=case_count,
    )
    RULES.append(rule)


def _add_check_and_assertion_rules(
    method: str,
    generate_arguments: Callable[[Source], Arguments],
    condition: str,
    case_count: int = 10_000,
) -> None:
    """Add the rules for `method` and `assert_<method>`, which both test `condition`."""
    _add_rule(
        method,
        generate_arguments,
        f"The check is true exactly when {condition}.",
        case_count=case_count,
    )
    _add_rule(
        f"assert_{method}",
        generate_arguments,
        f"The assertion aborts unless {condition}.",
        _ASSERTION_LABELS,
        case_count,
    )


# Argument checks
_add_rule(
    "has_dtype",
    checks.generate_dtype_query,
    "A tensor has its own dtype, wherever that is in a list.",
)
_add_rule(
    "has_dtype_class",
    checks.generate_dtype_class_query,
    "Each dtype is in the classes that its kind says: integral, floating, real and so on.",
)
_add_rule(
    "can_cast",
    checks.generate_cast_query,
    "A cast is allowed unless it is complex to real, floating to integral, or other to bool.",
)
_add_rule(
    "has_rank",
    checks.generate_rank_query,
    "A rank is compared as a number: exactly, at least, or at most.",
)
_add_rule(
    "is_scalar", checks.generate_single_tensor, "Only a 0-dim tensor is a scalar.", case_count=5000
)
_add_check_and_assertion_rules(
    "dim_is_valid", checks.generate_number_and_bound, "-rank <= dim < rank", 5000
)
_add_rule(
    "assert_index_is_valid",
    checks.generate_number_and_bound,
    "The assertion aborts unless -size <= index < size.",
    _ASSERTION_LABELS,
    5000,
)
_add_rule("has_dim", checks.generate_dim_query, "A tensor has the dims from -rank to rank - 1.")
_add_check_and_assertion_rules(
    "has_non_empty_dim",
    checks.generate_non_empty_dim_query,
    "the tensor has the dim and its size is not 0",
)
_add_rule(
    "dim_has_index", checks.generate_index_query, "A dim has the indices from -size to size - 1."
)
_add_rule(
    "has_sizes", checks.generate_sizes_query, "A tensor has exactly its own sizes, and no others."
)
_add_rule(
    "same_size_at_dims",
    checks.generate_dim_pair,
    "Two dims have the same size if both exist and their sizes are equal.",
)
_add_rule(
    "same_rank",
    checks.generate_rank_pair,
    "Two tensors have the same rank if their ranks are equal.",
    case_count=5000,
)
_add_check_and_assertion_rules(
    "same_dtype", checks.COMPARISONS["same_dtype"], "all the dtypes are equal", 20_000
)
_add_check_and_assertion_rules(
    "same_shape",
    checks.COMPARISONS["same_shape"],
    "all the sizes are equal, or each tensor has one element",
    20_000,
)
_add_check_and_assertion_rules(
    "same_shape_and_dtype",
    checks.COMPARISONS["same_shape_and_dtype"],
    "the tensors have the same shape and the same dtype",
    20_000,
)
_add_check_and_assertion_rules(
    "same_strides", checks.COMPARISONS["same_strides"], "all the strides are equal", 20_000
)
_add_rule(
    "same_dim_order",
    checks.generate_dim_order_group,
    "Dim orders are the same if they are equal, all default, or all channels last.",
    case_count=20_000,
)
_add_rule(
    "has_dim_order",
    checks.generate_dim_order_query,
    "A dim order is valid if it names each dim once, within the rank limit. The default and "
    "channels-last orders are recognised, and no other is taken for them.",
)
_add_rule(
    "assert_default_or_channels_last",
    checks.generate_arbitrary_dim_order,
    "The assertion aborts unless the dim order is the default one or channels last.",
    _ASSERTION_LABELS,
)
_add_rule(
    "read_dim_order",
    checks.generate_dim_order_buffer,
    "A dim order is copied into an array of its own length, and no other.",
    _VALUE_OR_REJECTION_LABELS,
    2000,
)
_add_rule(
    "derive_dim_order",
    indices.generate_dense_strides,
    "The dim order of a dense tensor follows from its strides. The strides of the default or the "
    "channels-last order give one of those orders, also with size-1 dims.",
    _VALUE_LABELS,
    2000,
    "ExecuTorch: exir/tensor.py, dim_order_from_stride",
)
_add_check_and_assertion_rules(
    "is_contiguous",
    checks.generate_nearly_contiguous,
    "the strides are the dense, row-major ones for the sizes",
    20_000,
)
_add_rule(
    "guard_kernel",
    checks.generate_kernel_guard,
    "A check that fails in a kernel puts its error in the context and returns at once. "
    "One that holds does neither.",
    _VALUE_OR_REJECTION_LABELS,
    2000,
)

# Index arithmetic and views
_add_rule(
    "wrap_dim",
    checks.generate_valid_dim,
    "A negative dim counts from the end.",
    _VALUE_LABELS,
    2000,
)
_add_rule(
    "nonzero_rank",
    checks.generate_single_tensor,
    "A 0-dim tensor counts as having one dim.",
    _VALUE_LABELS,
    2000,
)
_add_rule(
    "nonempty_size",
    indices.generate_size_query,
    "A dim gives its size, a 0-dim tensor gives 1, and a dim out of range is rejected.",
    _VALUE_LABELS,
)
_add_rule(
    "leading_count",
    indices.generate_leading_count_query,
    "The leading count is the product of the sizes before a dim. It never wraps.",
    _VALUE_LABELS,
    20_000,
)
_add_rule(
    "trailing_count",
    indices.generate_trailing_count_query,
    "The trailing count is the product of the sizes after a dim. It never wraps.",
    _VALUE_LABELS,
    20_000,
)
_add_rule(
    "trailing_counts",
    indices.generate_memo_tensor,
    "The memo holds each dim's trailing count, or its stride if an index may follow the buffer.",
    _VALUE_LABELS,
    5000,
)
_add_rule(
    "coordinate_to_index",
    indices.generate_coordinate_query,
    "A coordinate's index is its position in row-major order or in the data buffer, as the "
    "dialect's `index_order` says.",
    _VALUE_LABELS,
)
_add_rule(
    "coordinate_to_index_memoised",
    indices.generate_coordinate_query,
    "With the memo, too, a coordinate's index is its position in the dialect's `index_order`.",
    _VALUE_LABELS,
)
_add_rule(
    "index_to_coordinate",
    indices.generate_flat_index,
    "An index gives its coordinate in row-major or dim order, and one past the end is rejected.",
    _VALUE_LABELS,
)
_add_rule(
    "strided_index",
    indices.generate_strided_coordinate_query,
    "An element lies at the sum of its coordinates times the strides.",
    _VALUE_LABELS,
)
_add_rule(
    "view",
    indices.generate_view_request,
    "A selection, slice, permutation, expansion or reshape reaches the right elements of the "
    "same storage, or is rejected if no layout does.",
    _VALUE_OR_REJECTION_LABELS,
    rests_on="NumPy: the pages on indexing and on copies and views; PyTorch: Tensor Views",
)

# Scalar extraction and storage
_add_rule(
    "extract_scalar",
    values.generate_scalar_extraction,
    "The one value of a tensor is read as a type that it fits, and rejected as any other.",
    _VALUE_OR_REJECTION_LABELS,
    30_000,
)
_add_rule(
    "assert_extract_scalar",
    values.generate_scalar_extraction,
    "The assertion reads a value that fits the type, and aborts on any other.",
    _VALUE_OR_ABORT_LABELS,
)
_add_rule(
    "resize",
    storage.generate_repeated_resize,
    "A resize keeps the rank, a static shape and the first capacity, and leaves dense strides.",
    _VALUE_OR_REJECTION_LABELS,
)
_add_rule(
    "resize_wide",
    storage.generate_int64_resize,
    "A resize to int64 sizes does the same, and rejects what it cannot hold.",
    _VALUE_OR_REJECTION_LABELS,
)
_add_rule(
    "resize_unsigned",
    storage.generate_unsigned_resize,
    "A resize to size_t sizes does the same.",
    _VALUE_OR_REJECTION_LABELS,
    5000,
)
_add_rule(
    "assert_resize",
    storage.generate_resize,
    "The assertion resizes, or aborts if it cannot.",
    _VALUE_OR_ABORT_LABELS,
    5000,
)
_add_rule(
    "share_data",
    storage.generate_data_transfer,
    "A tensor takes the data pointer of another that has as many bytes.",
    _VALUE_OR_REJECTION_LABELS,
    2000,
)
_add_rule(
    "copy_data",
    storage.generate_data_transfer,
    "A tensor's buffer is filled from another that has as many bytes.",
    _VALUE_OR_REJECTION_LABELS,
    2000,
)
_add_rule(
    "set_data",
    storage.generate_tensor_and_buffer_size,
    "A tensor takes a buffer that is large enough for it.",
    _VALUE_OR_REJECTION_LABELS,
    2000,
)
_add_rule(
    "reset_data",
    storage.generate_single_small_tensor,
    "A reset leaves no data pointer, and writes nothing.",
    _VALUE_LABELS,
    2000,
)

# Tensor types and grouping
_add_rule(
    "has_type",
    types.generate_type_query,
    "A value has a type if it is a tensor of that backend and that dtype.",
    case_count=3000,
    rests_on="PyTorch: the table of tensor types in the docs of torch.Tensor",
)
_add_rule(
    "convolves",
    types.generate_convolution,
    "A CPU float convolution takes only CPU float tensors, and a bias, if it is given, with an "
    "element for each output channel.",
    (YES, "refused"),
    2000,
    rests_on="PyTorch: aten/src/ATen/native/NNPACK.cpp, and the docs of conv2d",
)
_add_rule(
    "take_tensors",
    types.generate_granularity_and_tensor_list,
    "A group closes once its bytes reach the limit, or all close together if fine-grained. "
    "The rest close in order of type.",
    _VALUE_LABELS,
    2000,
    TENSOR_FLATTEN_HEADER,
)
_add_rule(
    "take_tensors_within",
    types.generate_tensor_list,
    "A group closes before its bytes would pass the limit. The rest close in the order in "
    "which their types came.",
    _VALUE_LABELS,
    2000,
    "PyTorch: _take_tensors in torch/_utils.py",
)
