"""The adapter interface of the tensor suite. Every method is optional.

A runtime rejects an input in one of three ways: a check returns False, an error code or an
exception becomes `RefusedError`, and a failed assertion becomes `AbortedError`. An adapter raises
`UnexercisedError` for a tensor that the runtime cannot create. Sizes may be huge, so allocate
storage only if a method needs it.
"""

from typing import Literal, Protocol

from msgspec import Struct

from opconform.reference_impl import Tensor, TensorDialect
from opconform.reference_impl.tensor.checks import OrderKind, Relation
from opconform.reference_impl.tensor.layout import Ints
from opconform.reference_impl.tensor.model import Scalar

ViewOperation = Literal["select", "slice", "permute", "expand", "reshape"]
View = tuple[Ints, Ints, int]
"""Sizes, strides and offset, in elements."""


class Resized(Struct, frozen=True, array_like=True):
    """Whether the resize was accepted, and the tensor's layout afterwards."""

    accepted: bool
    sizes: Ints
    strides: Ints
    numel: int

    def __str__(self) -> str:
        state = f"sizes {list(self.sizes)}, strides {list(self.strides)}, numel {self.numel}"
        return f"{'accepted' if self.accepted else 'refused'}, leaving {state}"


class Moved(Struct, frozen=True, array_like=True):
    """The state of a destination tensor after a data operation.

    The destination's buffer starts filled with 0, and the source buffer is filled with 1.
    """

    accepted: bool
    points_at: Literal["own", "given", "nothing"]
    overwritten: int
    """The number of bytes that changed in the destination's original buffer."""

    def __str__(self) -> str:
        state = f"data pointer: {self.points_at}; {self.overwritten} bytes overwritten"
        return f"{'accepted' if self.accepted else 'refused'} ({state})"


class Guarded(Struct, frozen=True, array_like=True):
    """The outcome of a kernel that starts with an argument check."""

    error: str | None
    """The error in the kernel's context."""
    went_on: bool
    """Whether the kernel ran past its check."""

    @property
    def accepted(self) -> bool:
        return self.went_on

    def __str__(self) -> str:
        return f"the kernel {'went on' if self.went_on else 'returned'}, with error {self.error}"


class TensorChecks(Protocol):
    """Checks that return a bool. Each matches the `reference_impl.Checks` method of its name."""

    tensor_dialect: TensorDialect

    def has_dtype(self, tensor: Tensor, *one_to_three_dtypes: str) -> bool: ...
    def has_dtype_class(self, tensor: Tensor, name: str) -> bool: ...
    def can_cast(self, tensor: Tensor, dtype: str) -> bool: ...
    def has_rank(self, tensor: Tensor, relation: Relation, rank: int) -> bool: ...
    def is_scalar(self, tensor: Tensor) -> bool: ...
    def dim_is_valid(self, dim: int, rank: int) -> bool: ...
    def has_dim(self, tensor: Tensor, dim: int) -> bool: ...
    def has_non_empty_dim(self, tensor: Tensor, dim: int) -> bool: ...
    def dim_has_index(self, tensor: Tensor, dim: int, index: int) -> bool: ...
    def has_sizes(self, tensor: Tensor, sizes: Ints) -> bool: ...
    def same_size_at_dims(self, a: Tensor, dim_a: int, b: Tensor, dim_b: int) -> bool: ...
    def same_rank(self, a: Tensor, b: Tensor) -> bool: ...
    def same_dtype(self, *two_or_three: Tensor) -> bool: ...
    def same_shape(self, *two_or_three: Tensor) -> bool: ...
    def same_shape_and_dtype(self, *two_or_three: Tensor) -> bool: ...
    def same_strides(self, *two_or_three: Tensor) -> bool: ...
    def same_dim_order(self, *two_to_five: Tensor) -> bool: ...
    def has_dim_order(self, tensor: Tensor, kind: OrderKind) -> bool: ...
    def is_contiguous(self, tensor: Tensor) -> bool: ...

    def guard_kernel(self, a: Tensor, b: Tensor, dim: int, error: str, message: bool) -> Guarded:
        """Run a kernel whose only check is `same_dtype(a, b) and has_dim(a, dim)`.

        If the check fails, it sets `error` in the kernel's context. `message` selects the form of
        the check that takes a message.
        """


class TensorAssertions(Protocol):
    """The asserting forms of the checks. Each returns True, or raises `AbortedError`."""

    def assert_dim_is_valid(self, dim: int, rank: int) -> bool: ...
    def assert_index_is_valid(self, index: int, size: int) -> bool: ...
    def assert_has_non_empty_dim(self, tensor: Tensor, dim: int) -> bool: ...
    def assert_same_dtype(self, *two_or_three: Tensor) -> bool: ...
    def assert_same_shape(self, *two_or_three: Tensor) -> bool: ...
    def assert_same_shape_and_dtype(self, *two_or_three: Tensor) -> bool: ...
    def assert_same_strides(self, *two_or_three: Tensor) -> bool: ...
    def assert_is_contiguous(self, tensor: Tensor) -> bool: ...
    def assert_default_or_channels_last(self, tensor: Tensor) -> bool: ...

    def assert_extract_scalar(self, tensor: Tensor, dtype: str) -> Scalar:
        """Return the value of `tensor` as `dtype`, or raise `AbortedError`."""

    def assert_resize(self, tensor: Tensor, sizes: Ints) -> Resized:
        """Resize `tensor` to `sizes` and return its new layout, or raise `AbortedError`."""


class TensorArithmetic(Protocol):
    """Index arithmetic. Most methods match the `reference_impl.indexing` function of their name."""

    def wrap_dim(self, dim: int, rank: int) -> int: ...
    def nonzero_rank(self, tensor: Tensor) -> int: ...
    def nonempty_size(self, tensor: Tensor, dim: int) -> int: ...
    def leading_count(self, tensor: Tensor, dim: int) -> int: ...
    def trailing_count(self, tensor: Tensor, dim: int) -> int: ...
    def trailing_counts(self, tensor: Tensor) -> Ints: ...
    def coordinate_to_index(self, tensor: Tensor, coordinate: Ints) -> int: ...
    def coordinate_to_index_memoised(self, tensor: Tensor, coordinate: Ints) -> int: ...
    def index_to_coordinate(self, tensor: Tensor, index: int) -> Ints: ...
    def strided_index(self, tensor: Tensor, coordinate: Ints) -> int: ...
    def read_dim_order(self, tensor: Tensor, room: int) -> Ints: ...

    def derive_dim_order(self, tensor: Tensor) -> Ints:
        """Return the dims from outermost to innermost, given only the sizes and the strides."""

    def view(self, tensor: Tensor, operation: ViewOperation, numbers: Ints) -> View:
        """Apply `operation` to `tensor`. Raise `RefusedError` if the result would be a copy.

        `numbers` are the arguments of the corresponding function in `reference_impl.views`.
        """


class TensorStorage(Protocol):
    def extract_scalar(self, tensor: Tensor, dtype: str) -> Scalar:
        """Read the tensor's `value` as a C++ scalar of the dtype, or raise `RefusedError`."""

    def resize(self, tensor: Tensor, *one_or_two_sizes: Ints) -> Resized:
        """Resize `tensor` to each of the sizes in order, and return the outcome of the last.

        Sizes are passed in the runtime's native size type. Return a rejection as a `Resized` too,
        so that the rule can check that the tensor is unchanged.
        """

    def resize_wide(self, tensor: Tensor, sizes: Ints) -> Resized:
        """Resize `tensor` to `sizes`, passed as int64."""

    def resize_unsigned(self, tensor: Tensor, sizes: Ints) -> Resized:
        """Resize `tensor` to `sizes`, passed as size_t."""

    def share_data(self, destination: Tensor, source: Tensor) -> Moved: ...
    def copy_data(self, destination: Tensor, source: Tensor) -> Moved: ...
    def set_data(self, destination: Tensor, buffer_bytes: int) -> Moved: ...
    def reset_data(self, destination: Tensor) -> Moved: ...


class TensorTypes(Protocol):
    """Tensor type checks. A parameter of type `object` may receive a value that is not a tensor."""

    def same_type_id(self, a: Tensor, b: Tensor) -> bool: ...
    def same_type_name(self, a: Tensor, b: Tensor) -> bool: ...
    def has_type(self, value: object, backend: str, dtype: str) -> bool: ...

    def convolves(self, image: object, weight: object, bias: object) -> bool:
        """Run a convolution that supports only CPU floats. Return True, or raise `RefusedError`."""

    def restores_generator(self, state: object) -> bool:
        """Save a random generator's state into a tensor like `state`, and restore it from there.

        Return whether the state was restored, or raise `RefusedError`.
        """

    def take_tensors(self, fine_grained: bool, limit: int, *tensors: Tensor) -> tuple[Ints, ...]:
        """Group `tensors` as `reference_impl.take_tensors` does, and return groups of indices."""

    def take_tensors_within(self, limit: int, *tensors: Tensor) -> tuple[Ints, ...]: ...
