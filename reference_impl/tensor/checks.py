"""The argument checks that keep a kernel within its buffers. Each returns a `Verdict`.

The method names are those of the adapter contract.
"""

import operator
from collections.abc import Sequence
from math import prod
from typing import Literal, get_args

from .dialect import TensorDialect, get_dtype_classes
from .dtypes import DTYPES
from .layout import CHANNELS_LAST, Ints, compute_dense_strides, get_default_order
from .model import Tensor, validate_name
from .verdict import PASSED, Verdict, make_failure

Relation = Literal["exactly", "at_least", "at_most"]
OrderKind = Literal["valid", "default", "channels_last", "default_or_channels_last"]
_ORDER_KINDS = get_args(OrderKind)
_RELATIONS = {"exactly": operator.eq, "at_least": operator.ge, "at_most": operator.le}


class Checks:
    def __init__(self, dialect: TensorDialect | None = None) -> None:
        self.dialect = dialect or TensorDialect()
        self._dtype_classes = get_dtype_classes(self.dialect)

    def has_dtype(self, tensor: Tensor, *dtypes: str) -> Verdict:
        if tensor.dtype in dtypes:
            return PASSED
        return make_failure("the dtype is {}, not {}", tensor.dtype, " or ".join(dtypes))

    def has_dtype_class(self, tensor: Tensor, name: str) -> Verdict:
        if (
            tensor.dtype
            in self._dtype_classes[validate_name(name, self._dtype_classes, "dtype class")]
        ):
            return PASSED
        return make_failure("{} is not of the class {}", tensor.dtype, name)

    def can_cast(self, tensor: Tensor, dtype: str) -> Verdict:
        classes, source_dtype = self._dtype_classes, tensor.dtype
        validate_name(dtype, DTYPES, "dtype")
        if source_dtype in classes["complex"] and dtype not in classes["complex"]:
            return make_failure("{} would lose its imaginary part as {}", source_dtype, dtype)
        if source_dtype in classes["floating"] and dtype in classes["integral"]:
            return make_failure("{} would lose its fraction as {}", source_dtype, dtype)
        if dtype == "bool" and source_dtype != "bool":
            return make_failure("only bool casts to bool, and this is {}", source_dtype)
        return PASSED

    def has_rank(self, tensor: Tensor, relation: Relation, rank: int) -> Verdict:
        if _RELATIONS[validate_name(relation, _RELATIONS, "relation")](len(tensor.sizes), rank):
            return PASSED
        return make_failure(
            "the rank is {}, not {} {}", len(tensor.sizes), relation.replace("_", " "), rank
        )

    def is_scalar(self, tensor: Tensor) -> Verdict:
        if not tensor.sizes:
            return PASSED
        return make_failure("the sizes are {}, and a scalar has none", tensor.sizes)

    def dim_is_valid(self, dim: int, rank: int) -> Verdict:
        if -rank <= dim < rank:
            return PASSED
        return make_failure("dim {0} is outside [-{1}, {1})", dim, rank)

    def index_is_valid(self, index: int, size: int) -> Verdict:
        if -size <= index < size:
            return PASSED
        return make_failure("index {0} is outside [-{1}, {1})", index, size)

    def has_dim(self, tensor: Tensor, dim: int) -> Verdict:
        return self.dim_is_valid(dim, len(tensor.sizes) or int(self.dialect.scalar_has_dim))

    def has_non_empty_dim(self, tensor: Tensor, dim: int) -> Verdict:
        verdict = self.has_dim(tensor, dim)
        if verdict and tensor.sizes and tensor.sizes[dim] == 0:
            return make_failure("dim {} of {} is empty", dim, tensor.sizes)
        return verdict

    def dim_has_index(self, tensor: Tensor, dim: int, index: int) -> Verdict:
        """Check `index` against the size of `dim`. Abort if `dim` is invalid or the rank is 0."""
        self.dim_is_valid(dim, len(tensor.sizes)).or_abort()
        return self.index_is_valid(index, tensor.sizes[dim])

    def has_sizes(self, tensor: Tensor, sizes: Sequence[int]) -> Verdict:
        if tensor.sizes == tuple(sizes):
            return PASSED
        return make_failure("the sizes are {}, not {}", tensor.sizes, sizes)

    def same_size_at_dims(self, a: Tensor, dim_a: int, b: Tensor, dim_b: int) -> Verdict:
        """Check that `a.sizes[dim_a]` equals `b.sizes[dim_b]`. A negative dim fails the check."""
        for sizes, dim in (a.sizes, dim_a), (b.sizes, dim_b):
            if not 0 <= dim < len(sizes):
                return make_failure("{} has no dim {}", sizes, dim)
        if a.sizes[dim_a] == b.sizes[dim_b]:
            return PASSED
        return make_failure(
            "dim {} of {} differs from dim {} of {}", dim_a, a.sizes, dim_b, b.sizes
        )

    def same_rank(self, a: Tensor, b: Tensor) -> Verdict:
        if len(a.sizes) == len(b.sizes):
            return PASSED
        return make_failure("the ranks {} and {} differ", len(a.sizes), len(b.sizes))

    def same_dtype(self, first: Tensor, *others: Tensor) -> Verdict:
        for other in others:
            if other.dtype != first.dtype:
                return make_failure("the dtypes {} and {} differ", first.dtype, other.dtype)
        return PASSED

    def same_shape(self, first: Tensor, *others: Tensor) -> Verdict:
        for other in others:
            if other.sizes != first.sizes and not (
                self.dialect.one_element_shapes_match
                and prod(first.sizes) == prod(other.sizes) == 1
            ):
                return make_failure("the sizes {} and {} differ", first.sizes, other.sizes)
        return PASSED

    def same_shape_and_dtype(self, *tensors: Tensor) -> Verdict:
        return self.same_shape(*tensors) and self.same_dtype(*tensors)

    def same_strides(self, first: Tensor, *others: Tensor) -> Verdict:
        for other in others:
            if other.strides != first.strides:
                return make_failure("the strides {} and {} differ", first.strides, other.strides)
        return PASSED

    def same_dim_order(self, first: Tensor, *others: Tensor) -> Verdict:
        """Check that all dim orders match. Default and channels-last each match across ranks."""
        expected = _classify_dim_order(first.dim_order)
        for other in others:
            if _classify_dim_order(other.dim_order) != expected:
                return make_failure(
                    "the dim orders {} and {} differ", first.dim_order, other.dim_order
                )
        return PASSED

    def has_dim_order(self, tensor: Tensor, kind: OrderKind) -> Verdict:
        order = tensor.dim_order
        if validate_name(kind, _ORDER_KINDS, "kind of dim order") != "valid":
            if _classify_dim_order(order) in kind.split("_or_"):
                return PASSED
            return make_failure("the dim order {} is not {}", order, kind.replace("_", " "))
        if len(order) > self.dialect.rank_limit:
            return make_failure(
                "{} dims are past the limit of {}", len(order), self.dialect.rank_limit
            )
        if tuple(sorted(order)) != get_default_order(len(order)):
            return make_failure("the dim order {} does not name each dim once", order)
        return PASSED

    def is_contiguous(self, tensor: Tensor) -> Verdict:
        sizes, strides = tensor.sizes, tensor.strides
        order = get_default_order(len(sizes))
        dense_strides = compute_dense_strides(sizes, order)
        if strides == dense_strides:
            return PASSED
        if self.dialect.every_stride_counts:
            # A resize treats a size of 0 as 1, and a plain product does not. Accept both.
            if 0 in sizes and strides == compute_dense_strides(sizes, order, empty_dim_size=0):
                return PASSED
        elif 0 in sizes or all(
            strides[dim] == dense_strides[dim] for dim in order if sizes[dim] > 1
        ):
            return PASSED
        return make_failure(
            "the sizes {} need the strides {}, not {}", sizes, dense_strides, strides
        )


def _classify_dim_order(order: Ints) -> str | Ints:
    """Return "default" or "channels_last" if `order` is one of those, else `order` itself."""
    if order == get_default_order(len(order)):
        return "default"
    return "channels_last" if order == CHANNELS_LAST.get(len(order)) else order
