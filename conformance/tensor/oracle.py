"""The tensor contract on top of `reference_impl`, used as the oracle and as a target."""

from collections.abc import Callable
from functools import cache
from math import prod
from types import ModuleType
from typing import Any

from msgspec.structs import astuple

from opconform import reference_impl
from opconform.conformance.errors import AbortedError, RefusedError
from opconform.conformance.tensor.contract import (
    Guarded,
    Moved,
    Resized,
    TensorArithmetic,
    TensorAssertions,
    TensorChecks,
    View,
    ViewOperation,
)
from opconform.reference_impl import Tensor, TensorDialect, count_bytes
from opconform.reference_impl.tensor.layout import Ints
from opconform.reference_impl.tensor.model import Scalar

Method = Callable[..., Any]


class ReferenceTensors:
    """Implements the tensor contracts. `_add_delegating_methods` adds the remaining methods."""

    def __init__(
        self, implementation: ModuleType = reference_impl, dialect: TensorDialect | None = None
    ) -> None:
        """Wrap `implementation`: the `reference_impl` package, or a modified copy of it."""
        self._implementation = implementation
        self.tensor_dialect = dialect or TensorDialect()
        self._checks = implementation.Checks(self.tensor_dialect)
        self._indexing = implementation.indexing

    def _call_translating_errors(self, function: Method, *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except self._implementation.AbortError as error:
            raise AbortedError(error) from None
        except self._implementation.TensorError as error:
            raise RefusedError(error) from None

    def _convert_tensor(self, value: object) -> object:
        """Convert a tensor to the implementation's class, which differs in a modified copy."""
        tensor_class = self._implementation.Tensor
        if tensor_class is not Tensor and isinstance(value, Tensor):
            return tensor_class(*astuple(value))
        return value

    def guard_kernel(self, a: Tensor, b: Tensor, dim: int, error: str, message: bool) -> Guarded:
        context = self._implementation.KernelContext()
        checks = self._checks
        passed = (checks.same_dtype(a, b) and checks.has_dim(a, dim)).or_fail(context, error)
        return Guarded(context.error, passed)

    def assert_default_or_channels_last(self, tensor: Tensor) -> bool:
        self._call_translating_errors(
            self._checks.has_dim_order(tensor, "default_or_channels_last").or_abort
        )
        return True

    def coordinate_to_index(self, tensor: Tensor, coordinate: Ints) -> int:
        if self.tensor_dialect.index_order == "dim-order":
            return self.coordinate_to_index_memoised(tensor, coordinate)
        index: int = self._indexing.coordinate_to_index(tensor, coordinate)
        return index

    def coordinate_to_index_memoised(self, tensor: Tensor, coordinate: Ints) -> int:
        if self.tensor_dialect.index_order == "dim-order":
            memo = self._indexing.compute_buffer_strides(tensor)
        else:
            memo = self._indexing.trailing_counts(tensor)
        index: int = self._indexing.coordinate_to_index(tensor, coordinate, memo)
        return index

    def index_to_coordinate(self, tensor: Tensor, index: int) -> Ints:
        order = tensor.dim_order if self.tensor_dialect.index_order == "dim-order" else None
        function = self._indexing.index_to_coordinate
        coordinate: Ints = self._call_translating_errors(function, tensor, index, order)
        return coordinate

    def view(self, tensor: Tensor, operation: ViewOperation, numbers: Ints) -> View:
        function = getattr(self._implementation.views, operation.replace("slice", "slice_dim"))
        result = self._call_translating_errors(function, self._convert_tensor(tensor), *numbers)
        return result.sizes, result.strides, result.offset

    def extract_scalar(self, tensor: Tensor, dtype: str) -> Scalar:
        extract = self._implementation.extract_scalar
        value: Scalar = self._call_translating_errors(extract, tensor, dtype, self.tensor_dialect)
        return value

    def assert_extract_scalar(self, tensor: Tensor, dtype: str) -> Scalar:
        try:
            return self.extract_scalar(tensor, dtype)
        except RefusedError as error:
            raise AbortedError(error) from None

    def _is_accepted(self, action: Method, *arguments: Any) -> bool:
        try:
            action(*arguments)
        except self._implementation.TensorError:
            return False
        return True

    def resize(self, tensor: Tensor, *all_sizes: Ints) -> Resized:
        mutable_tensor = self._implementation.MutableTensor(tensor, None, self._checks)
        for sizes in all_sizes:
            accepted = self._is_accepted(mutable_tensor.resize, sizes)
        return Resized(
            accepted,
            mutable_tensor.tensor.sizes,
            mutable_tensor.tensor.strides,
            prod(mutable_tensor.tensor.sizes),
        )

    resize_wide = resize_unsigned = resize

    def assert_resize(self, tensor: Tensor, sizes: Ints) -> Resized:
        resized = self.resize(tensor, sizes)
        if not resized.accepted:
            raise AbortedError
        return resized

    def _make_filled_tensor(self, tensor: Tensor, byte: int) -> Any:
        data = bytearray([byte]) * count_bytes(tensor) if tensor.has_data else None
        return self._implementation.MutableTensor(tensor, data)

    def _run_data_operation(self, destination: Tensor, method: str, *arguments: Any) -> Moved:
        """Call `method` on a zero-filled `destination`, and report what happened to its buffer."""
        mutable_tensor = self._make_filled_tensor(destination, 0)
        original_buffer = mutable_tensor.data
        accepted = self._is_accepted(getattr(mutable_tensor, method), *arguments)
        overwritten = (
            0 if original_buffer is None else len(original_buffer) - original_buffer.count(0)
        )
        if mutable_tensor.data is None:
            return Moved(accepted, "nothing", overwritten)
        return Moved(
            accepted, "own" if mutable_tensor.data is original_buffer else "given", overwritten
        )

    def share_data(self, destination: Tensor, source: Tensor) -> Moved:
        return self._run_data_operation(
            destination, "share_data", self._make_filled_tensor(source, 1)
        )

    def copy_data(self, destination: Tensor, source: Tensor) -> Moved:
        return self._run_data_operation(
            destination, "copy_data", self._make_filled_tensor(source, 1)
        )

    def set_data(self, destination: Tensor, buffer_bytes: int) -> Moved:
        return self._run_data_operation(destination, "set_data", bytearray([1]) * buffer_bytes)

    def reset_data(self, destination: Tensor) -> Moved:
        return self._run_data_operation(destination, "reset_data")

    def same_type_id(self, a: Tensor, b: Tensor) -> bool:
        type_id = self._implementation.types.type_id
        return bool(type_id(a.key, a.dtype) == type_id(b.key, b.dtype))

    same_type_name = same_type_id

    def has_type(self, value: object, backend: str, dtype: str) -> bool:
        return bool(
            self._implementation.types.has_type(self._convert_tensor(value), backend, dtype)
        )

    def convolves(self, *arguments: object) -> bool:
        return _require_success(
            self._implementation.types.fits_convolution(*map(self._convert_tensor, arguments))
        )

    def restores_generator(self, state: object) -> bool:
        check = self._implementation.types.is_generator_state
        return _require_success(check(self._convert_tensor(state), self.tensor_dialect))

    def take_tensors(self, fine_grained: bool, limit: int, *tensors: Tensor) -> tuple[Ints, ...]:
        converted_tensors = [*map(self._convert_tensor, tensors)]
        return tuple(self._implementation.take_tensors(converted_tensors, limit, fine_grained))

    def take_tensors_within(self, limit: int, *tensors: Tensor) -> tuple[Ints, ...]:
        return tuple(self._implementation.take_tensors_within(tensors, limit))


def _require_success(check_result: Any) -> bool:
    if not check_result:
        raise RefusedError(check_result.reason)
    return True


def _make_check_method(name: str) -> Method:
    def run_check(self: ReferenceTensors, *arguments: Any) -> bool:
        check_result = self._call_translating_errors(getattr(self._checks, name), *arguments)
        # Only a failed check has a message template. Reading it is faster than `bool()`.
        return not check_result.template

    return run_check


def _make_assertion_method(name: str) -> Method:
    check_name = name.removeprefix("assert_")

    def run_assertion(self: ReferenceTensors, *arguments: Any) -> bool:
        check_result = getattr(self._checks, check_name)(*arguments)
        self._call_translating_errors(check_result.or_abort)
        return True

    return run_assertion


def _make_arithmetic_method(name: str) -> Method:
    def compute_result(self: ReferenceTensors, *arguments: Any) -> Any:
        return self._call_translating_errors(getattr(self._indexing, name), *arguments)

    return compute_result


def _add_delegating_methods() -> None:
    """Add each contract method that `ReferenceTensors` does not define, delegating by name."""
    method_factories = (
        (TensorChecks, _make_check_method),
        (TensorAssertions, _make_assertion_method),
        (TensorArithmetic, _make_arithmetic_method),
    )
    for contract, make_method in method_factories:
        for name in vars(contract):
            if not name.startswith("_") and not hasattr(ReferenceTensors, name):
                setattr(ReferenceTensors, name, make_method(name))


_add_delegating_methods()


@cache
def _get_dialect_oracle(dialect: TensorDialect | None) -> ReferenceTensors:
    return ReferenceTensors(reference_impl, dialect)


def get_oracle(target: Any) -> ReferenceTensors:
    """Return the reference in the dialect of `target`."""
    return _get_dialect_oracle(getattr(target, "tensor_dialect", None))
