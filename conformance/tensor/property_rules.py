"""The `tensor.*` rules that do not compare with the reference: fixed examples and properties."""

from typing import Any

from opconform.conformance.call_checks import ANSWERED, NO, REFUSED, YES, MethodCallCheck
from opconform.conformance.tensor import properties
from opconform.conformance.tensor.differential_rules import (
    TENSOR_FLATTEN_HEADER,
    TENSOR_UTIL_HEADER,
)
from opconform.conformance.tensor.examples import EXAMPLES, TensorExample
from opconform.conformance.tensor.oracle import get_oracle
from opconform.fuzz.generators.tensor import check_arguments as checks
from opconform.fuzz.generators.tensor import index_arguments as indices
from opconform.fuzz.generators.tensor import storage_arguments as storage
from opconform.fuzz.generators.tensor import type_arguments as types
from opconform.fuzz.generators.tensor import values
from opconform.fuzz.generators.tensor.calls import (
    TensorCall,
    build_method_cases,
    build_multi_method_cases,
)
from opconform.fuzz.rule import define_rule
from opconform.reference_impl import Tensor

_COMPARISON_METHODS = ("same_dtype", "same_shape", "same_shape_and_dtype", "same_strides")
_METHODS_WITH_ASSERTION = {
    **{name: checks.COMPARISONS[name] for name in _COMPARISON_METHODS},
    "dim_is_valid": checks.generate_number_and_bound,
    "has_non_empty_dim": checks.generate_non_scalar_dim_query,
    "is_contiguous": checks.generate_nearly_contiguous,
    "extract_scalar": values.generate_scalar_extraction,
    "resize": storage.generate_resize,
}
_METHODS_WITH_DIM = {
    "has_dim": indices.generate_tensor_and_dim,
    "has_non_empty_dim": indices.generate_tensor_and_dim,
    "assert_has_non_empty_dim": indices.generate_tensor_and_dim,
    "dim_has_index": indices.generate_tensor_dim_and_index,
}
_INVERSE_METHODS = ("coordinate_to_index", "coordinate_to_index_memoised")
_THREE_TENSOR_METHODS = checks.TRIPLES | {
    f"assert_{name}": checks.TRIPLES[name] for name in _COMPARISON_METHODS
}
_RESIZE_METHODS = {"resize": storage.generate_resize, "resize_wide": storage.generate_int64_resize}
_BOOL_METHODS = checks.COMPARISONS | {
    "has_dtype": checks.generate_dtype_query,
    "has_dtype_class": checks.generate_dtype_class_query,
    "can_cast": checks.generate_cast_query,
    "has_rank": checks.generate_rank_query,
    "is_scalar": checks.generate_single_tensor,
    "dim_is_valid": checks.generate_number_and_bound,
    "has_dim": checks.generate_dim_query,
    "has_non_empty_dim": checks.generate_dim_query,
    "dim_has_index": indices.generate_tensor_dim_and_index,
    "has_sizes": checks.generate_sizes_query,
    "same_size_at_dims": checks.generate_dim_pair,
    "same_rank": checks.generate_rank_pair,
    "has_dim_order": checks.generate_dim_order_query,
    "is_contiguous": checks.generate_single_tensor,
}
_GROUPING_METHODS = {
    "take_tensors": types.generate_granularity_and_tensor_list,
    "take_tensors_within": types.generate_tensor_list,
}
_TYPE_COMPARISON_METHODS = ("same_type_id", "same_type_name")


def _get_arguments(call: TensorCall) -> tuple[Any, ...]:
    """Return the arguments of `call`, typed as `Any` so that they can be unpacked."""
    return call.arguments


@define_rule(
    "tensor.examples",
    "example",
    cases=EXAMPLES,
    needs=("|".join(dict.fromkeys(example.call.method for example in EXAMPLES.cases)),),
    rests_on=f"{TENSOR_UTIL_HEADER}; {TENSOR_FLATTEN_HEADER}",
)
def check_examples(example: TensorExample, target: Any) -> MethodCallCheck:
    """Fixed calls give their expected results, in any dialect."""
    return example.build_check()


@define_rule(
    "tensor.assertion-agrees-with-check",
    "law",
    cases=build_multi_method_cases(**_METHODS_WITH_ASSERTION),
    needs=("|".join(f"{name}+assert_{name}" for name in _METHODS_WITH_ASSERTION),),
    rests_on=TENSOR_UTIL_HEADER,
    reaches=("aborted", "passed"),
    default_case_count=10_000,
)
def check_assertion_is_consistent(
    call: TensorCall, target: Any
) -> properties.AssertionConsistencyCheck:
    """The aborting form of a check aborts exactly when the returning form fails."""
    return properties.AssertionConsistencyCheck(call.method, call.arguments)


@define_rule(
    "tensor.negative-dim-is-same-dim",
    "law",
    cases=build_multi_method_cases(**_METHODS_WITH_DIM),
    needs=("|".join(_METHODS_WITH_DIM),),
    rests_on=TENSOR_UTIL_HEADER,
    reaches=(YES, NO),
)
def check_negative_dim_is_same_dim(call: TensorCall, target: Any) -> properties.NegativeDimCheck:
    """Dim `d` and dim `d - rank` give the same answers."""
    tensor, dim, *extra_arguments = _get_arguments(call)
    return properties.NegativeDimCheck(call.method, tensor, dim, tuple(extra_arguments))


@define_rule(
    "tensor.index-and-coordinate-are-inverses",
    "law",
    cases=build_multi_method_cases(
        **dict.fromkeys(_INVERSE_METHODS, indices.generate_valid_flat_index)
    ),
    needs=("index_to_coordinate", "|".join(_INVERSE_METHODS)),
    rests_on=TENSOR_UTIL_HEADER,
)
def check_index_and_coordinate_are_inverses(
    call: TensorCall, target: Any
) -> properties.IndexRoundTripCheck:
    """An index gives a coordinate inside the tensor, which gives that index back."""
    return properties.IndexRoundTripCheck(call.method, *_get_arguments(call))


@define_rule(
    "tensor.counts-multiply-to-numel",
    "law",
    cases=build_method_cases("leading_count", indices.generate_tensor_and_dim),
    needs=("leading_count", "trailing_count"),
    rests_on=TENSOR_UTIL_HEADER,
)
def check_counts_multiply_to_numel(call: TensorCall, target: Any) -> properties.CountProductCheck:
    """At any dim, leading count times size times trailing count is the element count."""
    return properties.CountProductCheck(*_get_arguments(call))


@define_rule(
    "tensor.three-is-pairwise",
    "law",
    cases=build_multi_method_cases(**_THREE_TENSOR_METHODS),
    needs=("|".join(_THREE_TENSOR_METHODS),),
    rests_on=TENSOR_UTIL_HEADER,
    reaches=(YES, NO),
    default_case_count=10_000,
)
def check_three_is_pairwise(call: TensorCall, target: Any) -> properties.PairwiseComparisonCheck:
    """Three tensors are alike exactly when the first two are and the last two are."""
    return properties.PairwiseComparisonCheck(call.method, call.arguments)


@define_rule(
    "tensor.refused-resize-changes-nothing",
    "law",
    cases=build_multi_method_cases(**_RESIZE_METHODS),
    needs=("|".join(_RESIZE_METHODS),),
    rests_on=TENSOR_UTIL_HEADER,
    reaches=(ANSWERED, "refused"),
    exercised_by="refused",
)
def check_rejected_resize_changes_nothing(
    call: TensorCall, target: Any
) -> properties.RejectedResizeCheck:
    """After a resize is rejected, the sizes, strides and element count are as they were."""
    return properties.RejectedResizeCheck(call.method, *_get_arguments(call))


@define_rule(
    "tensor.resized-stays-contiguous",
    "law",
    cases=build_method_cases("resize", storage.generate_dense_resize),
    needs=("resize", "is_contiguous"),
    rests_on="ExecuTorch: internal_resize_contiguous in runtime/core/portable_type/tensor_impl.h",
    exercised_by="held",
)
def check_resized_stays_contiguous(
    call: TensorCall, target: Any
) -> properties.ContiguousResizeCheck:
    """A runtime calls the result of its own resize of a contiguous tensor contiguous."""
    return properties.ContiguousResizeCheck(*_get_arguments(call))


@define_rule(
    "tensor.check-does-not-abort",
    "law",
    cases=build_multi_method_cases(**_BOOL_METHODS),
    needs=("|".join(_BOOL_METHODS),),
    rests_on=TENSOR_UTIL_HEADER,
    reaches=(YES, NO),
    default_case_count=10_000,
)
def check_bool_check_does_not_abort(call: TensorCall, target: Any) -> MethodCallCheck:
    """A check that returns a bool returns one, on any input that its contract allows."""
    return MethodCallCheck(call.method, call.arguments, (True, False))


@define_rule(
    "tensor.type-is-backend-and-dtype",
    "law",
    cases=build_multi_method_cases(
        **dict.fromkeys(_TYPE_COMPARISON_METHODS, types.generate_type_pair)
    ),
    needs=("|".join(_TYPE_COMPARISON_METHODS),),
    rests_on=f"{TENSOR_FLATTEN_HEADER}, and Tensor.type",
    reaches=(YES, NO),
    default_case_count=3000,
)
def check_type_is_backend_and_dtype(call: TensorCall, target: Any) -> MethodCallCheck:
    """Two tensors have one type id, and one type name, exactly when they have one backend and
    one dtype."""
    first, second = _get_arguments(call)
    unnamed_backends = get_oracle(target).tensor_dialect.unnamed_backends
    may_reject = call.method == "same_type_name" and not unnamed_backends.isdisjoint(
        (first.key, second.key)
    )
    is_same_type = first.key == second.key and first.dtype == second.dtype
    return MethodCallCheck(
        call.method, call.arguments, (is_same_type, REFUSED) if may_reject else (is_same_type,)
    )


@define_rule(
    "tensor.generator-takes-its-state",
    "law",
    cases=types.STATE_VIEWS,
    needs=("restores_generator",),
    rests_on="PyTorch: set_rng_state, and check_rng_state in ATen/core/Generator.h",
    reaches=(YES, "refused"),
    exercised_by=YES,
    default_case_count=2000,
)
def check_generator_state_is_restored(view: types.StateView, target: Any) -> MethodCallCheck:
    """A generator's state is restored from any contiguous CPU byte tensor that holds it. Another
    type or length is rejected."""
    state = view.build_argument(get_oracle(target).tensor_dialect.generator_state_bytes)
    is_cpu_byte_tensor = isinstance(state, Tensor) and view.key == "CPU" and view.dtype == "uint8"
    allowed: tuple[object, ...]
    if not is_cpu_byte_tensor or view.extra_bytes != 0:
        allowed = (REFUSED,)
    elif view.step == 1 and not view.as_row:
        allowed = (True,)
    else:
        allowed = (True, REFUSED)
    return properties.GeneratorStateCheck("restores_generator", (state,), allowed)


@define_rule(
    "tensor.groups-partition-the-input",
    "law",
    cases=build_multi_method_cases(**_GROUPING_METHODS),
    needs=("|".join(_GROUPING_METHODS),),
    rests_on=f"{TENSOR_FLATTEN_HEADER}, and _take_tensors in torch/_utils.py",
    reaches=("split", "whole"),
    default_case_count=3000,
)
def check_groups_partition_the_input(call: TensorCall, target: Any) -> properties.PartitionCheck:
    """Each tensor lands in exactly one group, a group holds one type, and each type keeps its
    order."""
    return properties.PartitionCheck(call.method, call.arguments)
