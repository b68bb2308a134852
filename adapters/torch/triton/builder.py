"""Triton's interpreter, extended with checked memory, origins and the GPU's number formats.

A builtin of `triton.language` runs on it unchanged, with a `Value` as the handle of each tensor.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from opconform.adapters.torch.triton.libdevice import FUNCTIONS, find_function
from opconform.adapters.torch.triton.memory import (
    load_elements,
    store_elements,
    update_atomically,
)
from opconform.adapters.torch.triton.monitor import UnsupportedKernelError
from opconform.adapters.torch.triton.values import (
    BOOL,
    ElementType,
    Value,
    broadcast_array,
    convert_value,
    get_element_type,
    merge_origins,
)

_ATOMIC_FUNCTIONS = {
    **dict.fromkeys(("ADD", "FADD"), np.add),
    **dict.fromkeys(("MIN", "UMIN"), np.minimum),
    **dict.fromkeys(("MAX", "UMAX"), np.maximum),
    "AND": np.bitwise_and,
    "OR": np.bitwise_or,
    "XOR": np.bitwise_xor,
    "XCHG": None,
}
_COMPARISONS = (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)
_MIN_DOT_DEPTHS = {8: 32, 16: 16, 32: 8, 64: 4}


def compute_elementwise(
    function: Callable[..., Any], element_type: ElementType, *operands: Any
) -> Value:
    data = function(*(operand.data for operand in operands))
    if data.dtype != element_type.numpy_dtype:
        data = data.astype(element_type.numpy_dtype)
    return Value(data, element_type, merge_origins(data.shape, *operands))


def select_origins(condition: Any, if_true: Any, if_false: Any, shape: tuple[int, ...]) -> Any:
    """Return the origins of a selection, on which unselected lanes have no effect."""
    first, second = (getattr(operand, "origins", None) for operand in (if_true, if_false))
    if first is None and second is None:
        return merge_origins(shape, condition)
    zero = np.uint8(0)
    selected = np.where(
        condition.data, zero if first is None else first, zero if second is None else second
    )
    origins = merge_origins(shape, condition, Value(selected, BOOL, selected))
    return origins if origins.any() else None


def multiply_blocks(left: Value, right: Value, accumulator: Any, result_type: ElementType) -> Value:
    """Compute `left @ right + accumulator`, with products and sums of at least 32 bits."""
    dtype = np.float32 if result_type.is_float and result_type.itemsize <= 4 else np.float64
    data = np.matmul(left.data.astype(dtype, copy=False), right.data.astype(dtype, copy=False))
    if accumulator is not None:
        data = data + accumulator.data
    origins = merge_origins(data.shape, accumulator)
    for operand, axis in ((left, -1), (right, -2)):
        if operand.origins is not None:
            reduced = broadcast_array(operand.origins.max(axis, keepdims=True), data.shape)
            origins = reduced if origins is None else np.maximum(origins, reduced)
    return Value(data.astype(result_type.numpy_dtype, copy=False), result_type, origins)


def _from_handle(handle: Any) -> Value:
    if type(handle) is Value:
        return handle
    return Value(handle.data, get_element_type(handle.dtype.scalar))


def _combine_blocks(function: Callable[[list[Any]], Any], *handles: Any) -> Value:
    """Apply `function`, which only moves elements, to the data and the origins of `handles`."""
    values = [_from_handle(handle) for handle in handles]
    result = Value(function([value.data for value in values]), values[0].element_type)
    if any(value.origins is not None for value in values):
        result.origins = function(
            [
                np.zeros(item.shape, np.uint8) if item.origins is None else item.origins
                for item in values
            ]
        )
    if all(value.region is values[0].region for value in values):
        result.region = values[0].region
    return result


def _attach_origins(handle: Any, *operands: Any) -> Value:
    """Make every lane of `handle` depend on every lane of `operands`."""
    value = _from_handle(handle)
    origins = [
        item.origins.max() for item in operands if getattr(item, "origins", None) is not None
    ]
    if origins:
        value.origins = np.full(value.shape, max(origins))
    return value


class _Builder(InterpreterBuilder):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        precisions = ("tf32", "tf32x3", "ieee", "bf16x3", "bf16x6")
        overrides = {"sanitize_overflow": False, "allowed_dot_input_precisions": precisions}
        self.options: Any = SimpleNamespace(**{**vars(self.options), **overrides})
        self.codegen_fns["min_dot_size"] = lambda left, right: (
            1,
            1,
            _MIN_DOT_DEPTHS[left.scalar.primitive_bitwidth],
        )

    def binary_op(self, left: Any, right: Any, function: Any) -> Value:
        element_type = BOOL if function in _COMPARISONS else _from_handle(left).element_type
        return compute_elementwise(function, element_type, left, right)

    def unary_op(self, operand: Any, function: Any) -> Value:
        return compute_elementwise(function, _from_handle(operand).element_type, operand)

    def ternary_op(self, first: Any, second: Any, third: Any, function: Any) -> Value:
        return compute_elementwise(function, _from_handle(third).element_type, first, second, third)

    def create_select(self, condition: Any, if_true: Any, if_false: Any) -> Value:
        result = self.ternary_op(condition, if_true, if_false, np.where)
        result.origins = select_origins(condition, if_true, if_false, result.shape)
        return result

    def create_fma(self, first: Any, second: Any, third: Any) -> Value:
        return self.ternary_op(first, second, third, FUNCTIONS["fma"])

    def create_fabs(self, operand: Any) -> Value:
        return self.unary_op(operand, np.abs)

    def create_umulhi(self, left: Any, right: Any) -> Value:
        result = _from_handle(super().create_umulhi(left, right))
        result.origins = merge_origins(result.shape, left, right)
        return result

    def create_extern_elementwise(
        self, library: str, path: str, symbol: str, operands: Any, result_type: Any, is_pure: bool
    ) -> Value:
        element_type = get_element_type(result_type.scalar)
        return compute_elementwise(find_function(symbol), element_type, *operands)

    def create_dot(self, left: Any, right: Any, accumulator: Any, *options: Any) -> Value:
        return multiply_blocks(left, right, accumulator, accumulator.element_type)

    def create_dot_scaled(self, *arguments: Any) -> Value:
        """Call Triton's implementation, which expects 8-bit floats as unsigned integers."""
        handles = [
            TensorHandle(item.data.view(np.uint8), item.dtype)
            if type(item) is Value and item.dtype.is_fp8()
            else item
            for item in arguments
        ]
        return _attach_origins(super().create_dot_scaled(*handles), *arguments)

    def create_histogram(self, *arguments: Any) -> Value:
        data, _, *masks = arguments
        result = _from_handle(super().create_histogram(*arguments))
        if masks and masks[0] is not None:
            data = self.create_select(masks[0], data, Value(data.data, data.element_type))
        return _attach_origins(result, data)

    def create_gather(self, source: Any, indices: Any, axis: int) -> Value:
        clipped = np.clip(indices.data, 0, source.shape[axis] - 1)
        result: Value = source.rearrange(lambda array: np.take_along_axis(array, clipped, axis))
        result.origins = merge_origins(result.shape, result, indices)
        return result

    def create_splat(self, block_type: Any, scalar: Any) -> Value:
        shape = tuple(block_type.shape)
        return _from_handle(scalar).rearrange(lambda array: broadcast_array(array, shape))

    def create_unsplat(self, block: Any) -> Value:
        return _from_handle(block).rearrange(lambda array: array.reshape(()))

    def create_broadcast(self, block: Any, shape: Any) -> Value:
        return _from_handle(block).broadcast(tuple(shape))

    def create_reshape(self, block: Any, shape: Any, can_reorder: bool) -> Value:
        return _from_handle(block).rearrange(lambda array: array.reshape(tuple(shape)))

    def create_expand_dims(self, block: Any, axis: int) -> Value:
        return _from_handle(block).rearrange(lambda array: np.expand_dims(array, axis))

    def create_trans(self, block: Any, axes: Any) -> Value:
        return _from_handle(block).rearrange(lambda array: array.transpose(tuple(axes)))

    def create_cat(self, first: Any, second: Any) -> Value:
        return _combine_blocks(np.concatenate, first, second)

    def create_join(self, first: Any, second: Any) -> Value:
        return _combine_blocks(functools.partial(np.stack, axis=-1), first, second)

    def create_split(self, block: Any) -> tuple[Value, Value]:
        return block.rearrange(lambda pair: pair[..., 0]), block.rearrange(
            lambda pair: pair[..., 1]
        )

    def create_masked_load(self, pointer: Any, mask: Any, other: Any, *options: Any) -> Value:
        return load_elements(pointer, _from_handle(mask), other)

    def create_masked_store(self, pointer: Any, value: Any, mask: Any, *options: Any) -> None:
        store_elements(pointer, value, _from_handle(mask))

    def create_atomic_load(self, pointer: Any, mask: Any, *options: Any) -> Value:
        return load_elements(pointer, self._match_mask(pointer, mask), None, is_volatile=True)

    def create_atomic_store(self, pointer: Any, value: Any, mask: Any, *options: Any) -> None:
        update_atomically(pointer, (value,), self._match_mask(pointer, mask), None)

    def create_atomic_poll(self, pointer: Any, expected: Any, *options: Any) -> Value:
        loaded = load_elements(pointer, None, None, is_volatile=True)
        if not np.all(loaded.data == expected.data):
            raise UnsupportedKernelError("a program waits for one that runs after it")
        return Value(np.ones(pointer.shape, np.bool_), BOOL)

    def create_atomic_rmw(
        self, operation: Any, pointer: Any, value: Any, mask: Any, *options: Any
    ) -> Value:
        combine = _ATOMIC_FUNCTIONS[operation.name]
        return update_atomically(pointer, (value,), self._match_mask(pointer, mask), combine)

    def create_atomic_cas(self, pointer: Any, expected: Any, value: Any, *options: Any) -> Value:
        def exchange_equal(old: Any, compared: Any, new: Any) -> Any:
            bits = f"u{old.itemsize}"
            return np.where(old.view(bits) == compared.view(bits), new, old)

        return update_atomically(pointer, (expected, value), None, exchange_equal)

    def _match_mask(self, pointer: Any, mask: Any) -> Value:
        """Triton's interpreter gives a constant scalar mask the shape (1,)."""
        return _from_handle(mask).rearrange(lambda array: array.reshape(pointer.shape))


def convert_tensor(tensor: Any) -> Value:
    """Return the `Value` of a `tl.tensor`."""
    value, element_type = _from_handle(tensor.handle), get_element_type(tensor.dtype)
    if not tensor.type.is_block() and value.data.ndim:
        value = value.rearrange(lambda array: array.reshape(()))
    if value.element_type is element_type:
        return value
    return Value(
        value.data.astype(element_type.numpy_dtype), element_type, value.origins, value.region
    )


def cast_value(
    input: Value, dtype: Any, fp_downcast_rounding: str | None = None, bitcast: bool = False
) -> Value:
    source, target = input.element_type, get_element_type(dtype.scalar)
    if not bitcast or source.pointee or target.pointee:
        return convert_value(input, target, fp_downcast_rounding == "rtz")
    if source.dtype.primitive_bitwidth != target.dtype.primitive_bitwidth:
        raise ValueError(f"cannot bitcast {source.dtype} to {target.dtype}, whose sizes differ")
    return Value(np.asarray(input.data).view(target.numpy_dtype), target, input.origins)


class _Semantic(TritonSemantic):  # type: ignore[misc]
    """Bypasses the builder wherever its types would lose their signedness or number format."""

    def scalar_constant(self, value: Any, dtype: Any) -> Any:
        element_type = get_element_type(dtype)
        return tl.tensor(Value(element_type.create_scalar(value), element_type), dtype)

    def cast(self, input: Any, dst_ty: Any, fp_downcast_rounding: str | None = None) -> Any:
        if input.dtype == dst_ty.scalar:
            return input
        result = cast_value(convert_tensor(input), dst_ty, fp_downcast_rounding)
        return tl.tensor(result, result.type)

    def bitcast(self, input: Any, dst_ty: Any) -> Any:
        result = cast_value(convert_tensor(input), dst_ty, bitcast=True)
        return tl.tensor(result, result.type)


semantic = _Semantic(_Builder())
