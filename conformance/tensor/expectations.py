"""The allowed results of a tensor call.

The reference's result is always allowed. Where behaviour is unspecified, an `_allow_*` function
returns the alternatives.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import permutations
from math import prod
from typing import Any

from msgspec.structs import replace

from opconform.conformance.call_checks import ABORTED, REFUSED, MethodCallCheck, call_method
from opconform.conformance.tensor.contract import Moved, Resized, View
from opconform.conformance.tensor.oracle import ReferenceTensors, get_oracle
from opconform.reference_impl import DTYPES, Tensor, count_bytes, indexing
from opconform.reference_impl.tensor.indexing import COUNT_LIMIT
from opconform.reference_impl.tensor.layout import CHANNELS_LAST, Ints, get_default_order
from opconform.reference_impl.tensor.model import decode_scalar, encode_scalar

AlternativesFunction = Callable[..., Sequence[Any]]
"""Takes the oracle, its result and the call's arguments, and returns the other allowed results."""


def _allow_any_rejection(_: ReferenceTensors, expected: Any, *arguments: Any) -> Sequence[Any]:
    """Allow an error instead of an abort: a violated precondition may be reported either way."""
    return (REFUSED,) if expected is ABORTED else ()


def _allow_false_for_invalid_dim(
    _: ReferenceTensors, expected: Any, *arguments: Any
) -> Sequence[Any]:
    return (REFUSED, False) if expected is ABORTED else ()


def _allow_abort_for_scalar(
    _: ReferenceTensors, expected: Any, tensor: Tensor, dim: int
) -> Sequence[Any]:
    """Allow an abort for a 0-dim `tensor`, for which reading the size of `dim` is unspecified."""
    return () if tensor.sizes else (ABORTED,)


def _allow_intermediate_overflow(
    _: ReferenceTensors, expected: Any, tensor: Tensor, dim: int
) -> Sequence[Any]:
    """Allow a rejection if the product is 0, but a partial product may overflow first."""
    if expected is ABORTED:
        return (REFUSED,)
    if expected == 0 and prod(filter(None, tensor.sizes)) >= COUNT_LIMIT:
        return (ABORTED, REFUSED)
    return ()


def _allow_double_rounding(
    _: ReferenceTensors, expected: Any, tensor: Tensor, dtype: str
) -> Sequence[Any]:
    """Allow the value to be rounded to a wider floating type before it is rounded to `dtype`."""
    if type(expected) is not float or expected == tensor.value:
        return ()
    value = decode_scalar(tensor.value or 0)
    result_type = DTYPES[dtype]
    round_to_double = DTYPES["float64"].round_to_nearest
    round_to_single = DTYPES["float32"].round_to_nearest
    intermediates = [round_to_double(value)]
    if result_type.itemsize < 4:
        intermediates += [round_to_single(value), round_to_single(round_to_double(value))]
    results = {encode_scalar(result_type.round_to_nearest(number)) for number in intermediates}
    return list(results - {expected})


def _allow_no_op_above_rank_limit(
    oracle: ReferenceTensors, expected: Any, tensor: Tensor, *all_sizes: Ints
) -> Sequence[Any]:
    """Allow a no-op resize above the rank limit, since sizes of the native type are not copied."""
    if len(tensor.sizes) > oracle.tensor_dialect.rank_limit and all_sizes[-1] == tensor.sizes:
        return (Resized(True, tensor.sizes, tensor.strides, tensor.numel),)
    return ()


def _allow_any_pointer_when_empty(
    _: ReferenceTensors, expected: Moved, destination: Tensor, source: Tensor
) -> Sequence[Any]:
    """Allow either data pointer if `source` is empty, since no byte is accessible through it."""
    if expected.accepted and not count_bytes(source):
        return replace(expected, points_at="given"), replace(expected, points_at="own")
    return ()


def _allow_source_without_data(
    _: ReferenceTensors, expected: Moved, destination: Tensor, source: Tensor
) -> Sequence[Any]:
    """Allow a copy from a `source` without data to succeed as a no-op."""
    return () if source.has_data or expected.accepted else (replace(expected, accepted=True),)


def _allow_oversized_bias(
    oracle: ReferenceTensors, expected: Any, image: Any, weight: Any, bias: Any
) -> Sequence[Any]:
    """Allow a `bias` of any shape that has at least one element for each output channel."""
    if not (expected is REFUSED and isinstance(bias, Tensor) and isinstance(weight, Tensor)):
        return ()
    exact_bias = Tensor(bias.key, True, bias.dtype, weight.sizes[:1])
    if bias.numel < weight.sizes[0]:
        return ()
    result = call_method(oracle, "convolves", (image, weight, exact_bias))
    return (True,) if result is True else ()


def _allow_rejecting_unnamed_backend(
    oracle: ReferenceTensors, expected: Any, *arguments: Any
) -> Sequence[Any]:
    """Allow a rejection if a tensor's backend has no type name in the dialect."""
    unnamed_backends = oracle.tensor_dialect.unnamed_backends
    for argument in arguments:
        if isinstance(argument, Tensor) and argument.key in unnamed_backends:
            return (REFUSED,)
    return ()


def _allow_buffer_index(
    oracle: ReferenceTensors, expected: int, tensor: Tensor, coordinate: Ints
) -> Sequence[Any]:
    """Allow an index into the buffer, by dim order or by strides, unless it is row-major."""
    if oracle.tensor_dialect.index_order == "row-major":
        return ()
    indices = {indexing.strided_index(tensor, coordinate)}
    if tensor.dim_order != get_default_order(len(coordinate)):
        memo = indexing.compute_buffer_strides(tensor)
        indices.add(indexing.coordinate_to_index(tensor, coordinate, memo))
    return list(indices - {expected})


def _allow_strides_as_memo(
    oracle: ReferenceTensors, expected: Ints, tensor: Tensor
) -> Sequence[Any]:
    if oracle.tensor_dialect.index_order == "row-major":
        return ()
    return list({tensor.strides, indexing.compute_buffer_strides(tensor)} - {expected})


def _allow_other_index_order(
    oracle: ReferenceTensors, expected: Any, tensor: Tensor, index: int
) -> Sequence[Any]:
    """Allow a kernel's loop counter to visit the elements in either order."""
    if expected is ABORTED:
        return (REFUSED,)
    index_order = oracle.tensor_dialect.index_order
    if index_order == "row-major" or tensor.dim_order == get_default_order(len(expected)):
        return ()
    other = indexing.index_to_coordinate(tensor, index, None if index_order else tensor.dim_order)
    return () if other == expected else (other,)


def _allow_equivalent_dim_order(
    oracle: ReferenceTensors, expected: Ints, tensor: Tensor
) -> Sequence[Any]:
    """Allow an order that differs only in size-1 dims, if it is standard or need not be."""
    size_one_dims = frozenset([dim for dim, size in enumerate(tensor.sizes) if size == 1])
    is_standard = oracle.tensor_dialect.derives_standard_dim_order
    return _list_equivalent_orders(expected, size_one_dims, is_standard)


@cache
def _list_equivalent_orders(
    order: Ints, size_one_dims: frozenset[int], is_standard: bool
) -> list[Ints]:
    def remove_size_one_dims(dims: Ints) -> list[int]:
        return [dim for dim in dims if dim not in size_one_dims]

    standard_orders = (get_default_order(len(order)), CHANNELS_LAST.get(len(order), order))
    return [
        other
        for other in (standard_orders if is_standard else permutations(order))
        if other != order and remove_size_one_dims(other) == remove_size_one_dims(order)
    ]


_ALTERNATIVES: dict[str, AlternativesFunction] = {
    "dim_has_index": _allow_false_for_invalid_dim,
    "assert_has_non_empty_dim": _allow_abort_for_scalar,
    "nonempty_size": _allow_any_rejection,
    "coordinate_to_index": _allow_buffer_index,
    "coordinate_to_index_memoised": _allow_buffer_index,
    "trailing_counts": _allow_strides_as_memo,
    "index_to_coordinate": _allow_other_index_order,
    "derive_dim_order": _allow_equivalent_dim_order,
    "leading_count": _allow_intermediate_overflow,
    "trailing_count": _allow_intermediate_overflow,
    "extract_scalar": _allow_double_rounding,
    "assert_extract_scalar": _allow_double_rounding,
    "resize": _allow_no_op_above_rank_limit,
    "assert_resize": _allow_no_op_above_rank_limit,
    "share_data": _allow_any_pointer_when_empty,
    "copy_data": _allow_source_without_data,
    "convolves": _allow_oversized_bias,
    "same_type_name": _allow_rejecting_unnamed_backend,
    "take_tensors_within": _allow_rejecting_unnamed_backend,
}


def normalize_view(view: View) -> View:
    """Return `view` with 0 for each stride or offset that does not affect any element's address."""
    sizes, strides, offset = view
    is_empty = 0 in sizes
    normalized_strides = [
        stride if size > 1 and not is_empty else 0
        for size, stride in zip(sizes, strides, strict=False)
    ]
    return sizes, tuple(normalized_strides), 0 if is_empty else offset


class ViewCheck(MethodCallCheck):
    """Compares views after `normalize_view`."""

    def normalize_result(self, result: Any) -> Any:
        return normalize_view(result) if isinstance(result, tuple) else result


def build_differential_check(method: str, arguments: Sequence[Any], target: Any) -> MethodCallCheck:
    """Expect the reference's result in the dialect of `target`, or an allowed alternative."""
    oracle = get_oracle(target)
    expected = call_method(oracle, method, arguments)
    if method == "view":
        if expected is not REFUSED:
            expected = normalize_view(expected)
        return ViewCheck(method, arguments, (expected,))
    list_alternatives = _ALTERNATIVES.get(method)
    if list_alternatives:
        allowed = (expected, *list_alternatives(oracle, expected, *arguments))
    else:
        allowed = (expected,)
    if type(expected) in (Resized, Moved) and not expected.accepted:
        allowed += (REFUSED,)
    return MethodCallCheck(method, arguments, allowed)


def iter_differential_checks(
    target: Any, *calls: tuple[str, Sequence[Any]]
) -> Iterator[MethodCallCheck]:
    """Yield a differential check for each of `calls`, for the reproducer of a property.

    The reference satisfies the property, so a target that violates it differs in some call.
    """
    for method, arguments in calls:
        yield build_differential_check(method, arguments, target)
