"""Property checks, which compare a target's results with each other and not with the reference."""

from collections.abc import Iterator
from itertools import chain, pairwise
from math import prod
from typing import Any

from msgspec import Struct

from opconform.conformance.call_checks import (
    ABORTED,
    REFUSED,
    MethodCallCheck,
    RejectionKind,
    call_method,
    classify_result,
    convert_to_plain_data,
)
from opconform.conformance.tensor.contract import Resized
from opconform.conformance.tensor.expectations import iter_differential_checks
from opconform.conformance.tensor.oracle import get_oracle
from opconform.fuzz.generators.tensor.calls import format_argument
from opconform.fuzz.rule import MismatchError
from opconform.reference_impl import Tensor
from opconform.reference_impl.tensor.layout import Ints

Arguments = tuple[Any, ...]
_HELD_LABELS = ("held",)


class AssertionConsistencyCheck(Struct, gc=False):
    """Checks that `assert_<method>` aborts if `method` fails, and otherwise has the same result."""

    method: str
    arguments: Arguments

    def verify(self, target: Any) -> tuple[str, ...]:
        check_result = call_method(target, self.method, self.arguments)
        actual = call_method(target, f"assert_{self.method}", self.arguments)
        # For `extract_scalar`, False or 0 is an extracted value and not a failure.
        check_failed = classify_result(check_result) in ("refused", "aborted") or (
            not check_result and self.method != "extract_scalar"
        )
        expected = ABORTED if check_failed else check_result
        if actual != expected and convert_to_plain_data(actual) != convert_to_plain_data(expected):
            what = "assertion aborted" if actual is ABORTED else "assertion passed"
            raise MismatchError(what, f"{expected}, as the check gave {check_result}", str(actual))
        return ("aborted" if check_failed else "passed",)

    def iter_call_checks(self, target: Any) -> Iterator[MethodCallCheck]:
        calls = [(name, self.arguments) for name in (self.method, f"assert_{self.method}")]
        return iter_differential_checks(target, *calls)


class NegativeDimCheck(Struct, gc=False):
    """Checks that `method` gives the same result for `dim` and `dim - rank`."""

    method: str
    tensor: Tensor
    dim: int
    extra_arguments: Arguments

    def _list_calls(self) -> list[tuple[str, Arguments]]:
        dims = self.dim, self.dim - len(self.tensor.sizes)
        return [(self.method, (self.tensor, dim, *self.extra_arguments)) for dim in dims]

    def verify(self, target: Any) -> tuple[str, ...]:
        expected, actual = [call_method(target, *call) for call in self._list_calls()]
        if expected != actual:
            negative_dim = self.dim - len(self.tensor.sizes)
            raise MismatchError("differs", f"{expected} at dim {negative_dim} too", str(actual))
        return (classify_result(expected),)

    def iter_call_checks(self, target: Any) -> Iterator[MethodCallCheck]:
        return iter_differential_checks(target, *self._list_calls())


class IndexRoundTripCheck(Struct, gc=False):
    """Checks that `index` converts to an in-bounds coordinate that converts back to `index`."""

    method: str
    """The method that converts a coordinate to an index."""
    tensor: Tensor
    index: int

    def verify(self, target: Any) -> tuple[str, ...]:
        coordinate = call_method(target, "index_to_coordinate", (self.tensor, self.index))
        sizes = self.tensor.sizes
        if isinstance(coordinate, RejectionKind) or not _is_in_bounds(coordinate, sizes):
            raise MismatchError(
                "coordinate",
                f"a coordinate in {format_argument(sizes)}",
                format_argument(coordinate),
            )
        actual_index = call_method(target, self.method, (self.tensor, tuple(coordinate)))
        if actual_index != self.index:
            raise MismatchError(
                "index", str(self.index), f"{actual_index}, by way of {format_argument(coordinate)}"
            )
        return _HELD_LABELS

    def iter_call_checks(self, target: Any) -> Iterator[MethodCallCheck]:
        forward_call = "index_to_coordinate", (self.tensor, self.index)
        coordinate = call_method(get_oracle(target), *forward_call)
        inverse_call = self.method, (self.tensor, coordinate)
        return iter_differential_checks(target, forward_call, inverse_call)


def _is_in_bounds(coordinate: Ints, sizes: Ints) -> bool:
    pairs = zip(coordinate, sizes, strict=False)
    return len(coordinate) == len(sizes) and all(0 <= index < size for index, size in pairs)


class CountProductCheck(Struct, gc=False):
    """Checks that leading count * size of `dim` * trailing count equals the element count."""

    tensor: Tensor
    dim: int

    def verify(self, target: Any) -> tuple[str, ...]:
        arguments = self.tensor, self.dim
        leading = call_method(target, "leading_count", arguments)
        trailing = call_method(target, "trailing_count", arguments)
        size = self.tensor.sizes[self.dim]
        element_count = prod(self.tensor.sizes)
        is_rejected = isinstance(leading, RejectionKind) or isinstance(trailing, RejectionKind)
        if is_rejected or leading * size * trailing != element_count:
            raise MismatchError("product", str(element_count), f"{leading} * {size} * {trailing}")
        return _HELD_LABELS

    def iter_call_checks(self, target: Any) -> Iterator[MethodCallCheck]:
        calls = [(f"{side}_count", (self.tensor, self.dim)) for side in ("leading", "trailing")]
        return iter_differential_checks(target, *calls)


class PairwiseComparisonCheck(Struct, gc=False):
    """Checks that `method` is true for three `tensors` exactly when it is for both adjacent
    pairs."""

    method: str
    tensors: Arguments

    def verify(self, target: Any) -> tuple[str, ...]:
        triple_result = call_method(target, self.method, self.tensors)
        pair_results = [call_method(target, self.method, pair) for pair in pairwise(self.tensors)]
        if (triple_result is True) != (pair_results == [True, True]):
            raise MismatchError(
                classify_result(triple_result),
                f"what its pairs give: {format_argument(pair_results)}",
                str(triple_result),
            )
        return (classify_result(triple_result),)

    def iter_call_checks(self, target: Any) -> Iterator[MethodCallCheck]:
        groups = self.tensors, *pairwise(self.tensors)
        return iter_differential_checks(target, *((self.method, group) for group in groups))


class RejectedResizeCheck(Struct, gc=False):
    """Checks that a rejected resize leaves the sizes, strides and element count unchanged."""

    method: str
    tensor: Tensor
    sizes: Ints

    def verify(self, target: Any) -> tuple[str, ...]:
        tensor = self.tensor
        actual = call_method(target, self.method, (tensor, self.sizes))
        if isinstance(actual, RejectionKind):
            return ("stopped, with no tensor to see",)
        if isinstance(actual, Resized) and not actual.accepted:
            expected = Resized(False, tensor.sizes, tensor.strides, prod(tensor.sizes))
            if actual != expected and convert_to_plain_data(actual) != expected:
                raise MismatchError("changed", str(expected), str(actual))
        return (classify_result(actual),)

    def iter_call_checks(self, target: Any) -> Iterator[MethodCallCheck]:
        return iter_differential_checks(target, (self.method, (self.tensor, self.sizes)))


class ContiguousResizeCheck(Struct, gc=False):
    """Checks that the target's `is_contiguous` is true for the result of its own `resize`."""

    tensor: Tensor
    sizes: Ints

    def _build_resized_tensor(self, resized: Resized) -> Tensor:
        return Tensor("CPU", True, self.tensor.dtype, tuple(resized.sizes), tuple(resized.strides))

    def verify(self, target: Any) -> tuple[str, ...]:
        resized = call_method(target, "resize", (self.tensor, self.sizes))
        if classify_result(resized) != "answered":
            return ("refused",)
        resized_tensor = self._build_resized_tensor(resized)
        actual = call_method(target, "is_contiguous", (resized_tensor,))
        if actual is not True:
            raise MismatchError("not contiguous", "True", f"{actual} for {resized_tensor}")
        return _HELD_LABELS

    def iter_call_checks(self, target: Any) -> Iterator[MethodCallCheck]:
        resize_call = "resize", (self.tensor, self.sizes)
        resized_tensor = self._build_resized_tensor(call_method(get_oracle(target), *resize_call))
        return iter_differential_checks(target, resize_call, ("is_contiguous", (resized_tensor,)))


class PartitionCheck(Struct, gc=False):
    """Checks that `method` partitions the tensors into groups of one type, preserving order."""

    method: str
    arguments: Arguments

    def verify(self, target: Any) -> tuple[str, ...]:
        types = [
            (argument.key, argument.dtype)
            for argument in self.arguments
            if isinstance(argument, Tensor)
        ]
        groups = call_method(target, self.method, self.arguments)
        unnamed_backends = get_oracle(target).tensor_dialect.unnamed_backends
        if groups is REFUSED and any(backend in unnamed_backends for backend, _ in types):
            return ("refused",)
        indices = [] if isinstance(groups, RejectionKind) else [*chain.from_iterable(groups)]
        if isinstance(groups, RejectionKind) or sorted(indices) != [*range(len(types))]:
            raise MismatchError(
                "not a partition", "each tensor in one group", format_argument(groups)
            )
        if any(len({types[index] for index in group}) != 1 for group in groups):
            raise MismatchError("mixed types", "one type in each group", format_argument(groups))
        # The sort is stable, so the two lists are equal only if each type's indices are ascending.
        get_type = types.__getitem__
        if sorted(indices, key=get_type) != sorted(range(len(types)), key=get_type):
            raise MismatchError(
                "order", "the input order within each type", format_argument(groups)
            )
        return ("split" if len(groups) > len(set(types)) else "whole",)

    def iter_call_checks(self, target: Any) -> Iterator[MethodCallCheck]:
        return iter_differential_checks(target, (self.method, self.arguments))


class GeneratorStateCheck(MethodCallCheck):
    """A `MethodCallCheck` whose failure signature does not depend on the actual result.

    After an invalid memory read the result is arbitrary, so it does not distinguish causes.
    """

    def verify(self, target: Any) -> tuple[str, ...]:
        try:
            return super().verify(target)
        except MismatchError as error:
            what = "not restored" if self.allowed[0] is True else "not refused"
            raise MismatchError(what, error.expected, error.actual) from None
