"""The values of a running kernel, and their operators.

Triton's own semantic layer decides the types of each operation once, and NumPy computes it.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import InterpreterBuilder

from opconform.adapters.torch.triton.buffers import Region
from opconform.adapters.torch.triton.execution import running_launches
from opconform.adapters.torch.triton.monitor import UnsupportedKernelError

MAX_BLOCK_ELEMENTS: int = tl.TRITON_MAX_TENSOR_NUMEL
_NUMPY_TYPES = {
    "int1": np.bool_,
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "fp32": np.float32,
    "fp64": np.float64,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e4b8": ml_dtypes.float8_e4m3fnuz,
    "fp8e5": ml_dtypes.float8_e5m2,
    "fp8e5b16": ml_dtypes.float8_e5m2fnuz,
}
_type_rules = TritonSemantic(InterpreterBuilder())


class ElementType:
    """A scalar type of Triton, with its NumPy representation. There is one instance for each."""

    def __init__(self, dtype: Any) -> None:
        if dtype.name == "fp8e4b15":
            raise UnsupportedKernelError("the type fp8e4b15 is not implemented")
        self.dtype = dtype
        self.pointee = get_element_type(dtype.element_ty) if dtype.is_ptr() else None
        self.is_float: bool = dtype.is_floating()
        name = "int64" if self.pointee else dtype.name
        self.numpy_dtype: np.dtype[Any] = np.dtype(_NUMPY_TYPES.get(name, name))
        self.create_scalar: Callable[[Any], Any] = self.numpy_dtype.type
        self.itemsize = np.int64(self.numpy_dtype.itemsize)


_element_types: dict[str, ElementType] = {}


def get_element_type(dtype: Any) -> ElementType:
    element_type = _element_types.get(dtype.name)
    if element_type is None:
        element_type = _element_types[dtype.name] = ElementType(dtype)
    return element_type


BOOL, INT32, INT64, FLOAT32 = map(get_element_type, (tl.int1, tl.int32, tl.int64, tl.float32))


class BlockConditionError(TypeError):
    """A branch has a condition with more than one element."""


class Value:
    """A scalar or a block. A constant expression is a plain Python object instead.

    `origins` is None or has the shape of `data` (see `definedness`). A pointer holds addresses,
    and `region` is the argument that it derives from, if that is known.
    """

    __slots__ = ("data", "element_type", "origins", "region")

    def __init__(
        self,
        data: Any,
        element_type: ElementType,
        origins: Any = None,
        region: Region | None = None,
    ) -> None:
        self.data = data
        self.element_type = element_type
        self.origins = origins
        self.region = region

    @property
    def dtype(self) -> Any:
        return self.element_type.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        shape: tuple[int, ...] = self.data.shape
        return shape

    @property
    def type(self) -> Any:
        return _get_block_type(self.element_type, self.data.shape)

    def rearrange(self, function: Callable[[Any], Any]) -> "Value":
        """Apply `function`, which only moves or copies elements, to the data and the origins."""
        origins = None if self.origins is None else function(self.origins)
        return Value(function(self.data), self.element_type, origins, self.region)

    def broadcast(self, shape: tuple[int, ...]) -> "Value":
        if self.data.shape == shape:
            return self
        return self.rearrange(lambda array: broadcast_array(array, shape))

    def get_item(self, use: str) -> Any:
        """Return the only element as a Python number, which `use` depends on."""
        if self.origins is not None:
            running_launches[-1].report_use(self.origins, use)
        return self.data.item()

    def __bool__(self) -> bool:
        if self.data.size != 1:
            raise BlockConditionError(f"a condition must be a scalar, and has shape {self.shape}")
        return bool(self.get_item("a branch"))

    def __getitem__(self, slices: Any) -> "Value":
        for item in slices if type(slices) is tuple else (slices,):
            if item is not None and item != slice(None):
                raise ValueError(f"unsupported tensor index: {item}")
        origins = None if self.origins is None else self.origins[slices]
        return Value(self.data[slices], self.element_type, origins, self.region)

    def __neg__(self) -> "Value":
        data = self.data if self.element_type is BOOL else -self.data
        return Value(data, self.element_type, self.origins)

    def __pos__(self) -> "Value":
        return self

    def __invert__(self) -> "Value":
        return Value(~self.data, self.element_type, self.origins)


@functools.cache
def _get_block_type(element_type: ElementType, shape: tuple[int, ...]) -> Any:
    return tl.block_type(element_type.dtype, list(shape)) if shape else element_type.dtype


def broadcast_array(array: Any, shape: tuple[int, ...]) -> Any:
    """Like `np.broadcast_to`, which is slower for a block."""
    result = np.empty(shape, array.dtype)
    result[...] = array
    return result


def _get_constant_type(constant: Any) -> ElementType:
    if type(constant) is int and -(2**31) <= constant < 2**31:
        return INT32
    if type(constant) is float and (constant == 0 or 2e-38 < abs(constant) < 3e38):
        return FLOAT32
    return _infer_constant_type(constant)


@functools.lru_cache(maxsize=256, typed=True)
def _infer_constant_type(constant: Any) -> ElementType:
    return get_element_type(_type_rules.to_tensor(constant).dtype)


def to_value(operand: Any) -> Value:
    """Return `operand`, or convert a Python number to a scalar of the type that Triton gives it."""
    if type(operand) is Value:
        return operand
    element_type = _get_constant_type(operand)
    return Value(element_type.create_scalar(operand), element_type)


def merge_origins(shape: tuple[int, ...], *operands: Any) -> Any:
    """Return the origins of a result with `shape`, each lane of which depends on all `operands`."""
    merged = None
    for operand in operands:
        origins = getattr(operand, "origins", None)
        if origins is not None:
            merged = origins if merged is None else np.maximum(merged, origins)
    return merged if merged is None or merged.shape == shape else broadcast_array(merged, shape)


def convert_value(value: Value, target: ElementType, rounds_to_zero: bool = False) -> Value:
    """Convert `value` as an NVIDIA GPU does, which saturates integers and 8-bit floats."""
    source, data = value.element_type, value.data
    if source is target:
        return value
    if target.pointee:
        region = value.region
        if not source.pointee and data.size == 1:
            region = running_launches[-1].find_region(data.item())
        return Value(data.astype(np.int64), target, value.origins, region)
    if source.is_float and source.itemsize < 4:
        data = data.astype(np.float32)
    if source.is_float and not target.is_float and target is not BOOL:
        limits = np.iinfo(target.numpy_dtype)
        converted = np.where(data == data, np.maximum(data, limits.min), 0).astype(limits.dtype)
        data = np.where(data >= limits.max, target.create_scalar(limits.max), converted)
    elif target.is_float and (target.itemsize == 1 or rounds_to_zero):
        largest = float(ml_dtypes.finfo(target.numpy_dtype).max)  # type: ignore[no-untyped-call]
        saturated = np.clip(data, -largest, largest)
        data = saturated if target.itemsize == 1 else np.where(np.isinf(data), data, saturated)
    result = data.astype(target.numpy_dtype)
    if rounds_to_zero:
        is_rounded_up = np.abs(result.astype(np.float64)) > np.abs(data)
        result = (result.view(f"u{target.itemsize}") - is_rounded_up).view(target.numpy_dtype)
    if target is INT32 and source is INT64 and running_launches[-1].detects_overflow:
        running_launches[-1].has_overflowed |= bool(np.any(result != data))
    return Value(result, target, value.origins)


def _divide_integers(dividend: Any, divisor: Any) -> Any:
    """Divide with truncation, as C does."""
    if dividend.ndim == 0 and divisor.ndim == 0 and dividend >= 0 and divisor > 0:
        return dividend // divisor
    return (dividend - np.fmod(dividend, divisor)) // divisor


def infer_common_type(left: Any, right: Any, is_division: bool = False) -> ElementType:
    """Return the type to which Triton promotes two operands, each a `Value` or a number."""
    dtype = _type_rules.computation_type_impl(
        to_value(left).dtype,
        type(left) is not Value,
        to_value(right).dtype,
        type(right) is not Value,
        is_division,
    )
    return get_element_type(dtype)


def get_type_key(operand: Any) -> Any:
    """Return what the type of an operation on `operand` depends on."""
    return operand.element_type if type(operand) is Value else (_get_constant_type(operand),)


def convert_operand(operand: Any, target: ElementType) -> Any:
    """Return the data of `operand`, a `Value` or a number, as `target`."""
    if type(operand) is not Value:
        return target.create_scalar(operand)
    return operand.data if operand.element_type is target else convert_value(operand, target).data


def _offset_pointer(pointer: Value, offset: Any, scale: Any) -> Value:
    if type(offset) is not Value:
        data = pointer.data + scale * operator.index(offset)
        return Value(data, pointer.element_type, pointer.origins, pointer.region)
    if offset.element_type.is_float or offset.element_type.pointee:
        raise TypeError(f"cannot add a value of type {offset.dtype} to a pointer")
    offsets = offset.data if offset.element_type is INT32 else offset.data.astype(np.int64)
    data = pointer.data + offsets * scale
    if data.size > MAX_BLOCK_ELEMENTS:
        raise ValueError(f"a block of shape {data.shape} exceeds Triton's maximum size")
    origins = None
    if pointer.origins is not None or offset.origins is not None:
        origins = merge_origins(data.shape, pointer, offset)
    return Value(data, pointer.element_type, origins, pointer.region)


def _mask_origins(function: Any, result: Value, operand: Any) -> None:
    """Mark the lanes of `result` as defined where `operand` alone determines them."""
    if function is operator.or_ and result.element_type is BOOL:
        absorbing = True
    elif function in (operator.and_, operator.mul) and not result.element_type.is_float:
        absorbing = False
    else:
        return
    value = to_value(operand)
    is_decisive = value.data == absorbing
    if value.origins is not None:
        is_decisive = is_decisive & (value.origins == 0)
    result.origins = result.origins * ~is_decisive


_COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
_DIVISIONS = (operator.truediv, _divide_integers, np.fmod)
_WRAPPING = (operator.add, operator.sub, operator.mul, operator.lshift)


def define_operation(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Value]:
    """Return `function` with Triton's type promotion, for operands that are values or numbers."""
    plans: dict[Any, tuple[Any, ElementType, ElementType]] = {}
    is_additive = function in (operator.add, operator.sub)
    can_wrap = function in _WRAPPING

    def create_plan(left: Any, right: Any) -> tuple[Any, ElementType, ElementType]:
        common = infer_common_type(left, right, function in _DIVISIONS)
        if function is operator.truediv and not common.is_float:
            common = FLOAT32
        if function is _divide_integers and common.is_float:
            raise TypeError(f"the operands of // must be integers, and have type {common.dtype}")
        implementation = operator.xor if common is BOOL and is_additive else function
        return implementation, common, BOOL if function in _COMPARISONS else common

    def apply_operation(left: Any, right: Any) -> Value:
        is_left_value, is_right_value = type(left) is Value, type(right) is Value
        if is_additive:
            if is_left_value and (pointee := left.element_type.pointee):
                scale = pointee.itemsize if function is operator.add else -pointee.itemsize
                return _offset_pointer(left, right, scale)
            if is_right_value and function is operator.add and right.element_type.pointee:
                return _offset_pointer(right, left, right.element_type.pointee.itemsize)
        key = (
            left.element_type if is_left_value else (_get_constant_type(left),),
            right.element_type if is_right_value else (_get_constant_type(right),),
        )
        plan = plans.get(key)
        if plan is None:
            plan = plans[key] = create_plan(left, right)
        implementation, common, result_type = plan
        left_data = left.data if key[0] is common else convert_operand(left, common)
        right_data = right.data if key[1] is common else convert_operand(right, common)
        data = implementation(left_data, right_data)
        if data.dtype != result_type.numpy_dtype:
            data = data.astype(result_type.numpy_dtype)
        if data.size > MAX_BLOCK_ELEMENTS:
            raise ValueError(f"a block of shape {data.shape} exceeds Triton's maximum size")
        if can_wrap and common is INT32 and running_launches[-1].detects_overflow:
            exact = function(left_data.astype(np.int64), right_data.astype(np.int64))
            running_launches[-1].has_overflowed |= bool(np.any(exact != data))
        result = Value(data, result_type)
        if (is_left_value and left.origins is not None) or (
            is_right_value and right.origins is not None
        ):
            result.origins = merge_origins(data.shape, left, right)
            _mask_origins(function, result, left)
            _mask_origins(function, result, right)
        return result

    return apply_operation


def _swap_operands(operation: Callable[[Any, Any], Value]) -> Callable[[Any, Any], Value]:
    return lambda right, left: operation(left, right)


def _define_operators() -> None:
    for function in _COMPARISONS:
        setattr(Value, f"__{function.__name__}__", define_operation(function))
    special: dict[str, Any] = {"floordiv": _divide_integers, "mod": np.fmod}
    for name in ("add", "sub", "mul", "truediv", "and", "or", "xor", "lshift", "rshift", *special):
        operation = define_operation(special.get(name) or getattr(operator, f"__{name}__"))
        setattr(Value, f"__{name}__", operation)
        setattr(Value, f"__r{name}__", _swap_operands(operation))


_define_operators()
