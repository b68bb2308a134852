"""Reductions and scans. A combiner is applied to whole blocks, in a logarithmic number of steps."""

from collections.abc import Callable
from typing import Any

import numpy as np
from triton.language import standard

from opconform.adapters.torch.triton.values import (
    INT32,
    BlockConditionError,
    Value,
    convert_value,
    merge_origins,
    to_value,
)

_UFUNCS: dict[Any, np.ufunc] = {
    standard._sum_combine.fn: np.add,
    standard._prod_combine.fn: np.multiply,
    standard._elementwise_max.fn: np.fmax,
    standard._elementwise_min.fn: np.fmin,
    standard._xor_combine.fn: np.bitwise_xor,
}

Values = tuple[Value, ...]


def _rearrange_all(values: Values, function: Callable[[Any], Any]) -> Values:
    return tuple(value.rearrange(function) for value in values)


def _select_all(values: Values, index: Any) -> Values:
    return _rearrange_all(values, lambda array: array[index])


def apply_elementwise(function: Any, operands: Values) -> Values:
    """Apply the scalar `function` to blocks of one shape: at once, or by lane if it branches."""
    shape = operands[0].shape

    def call_function(arguments: Values) -> Values:
        results = function(*arguments)
        return tuple(map(to_value, results if isinstance(results, tuple) else (results,)))

    try:
        return tuple(result.broadcast(shape) for result in call_function(operands))
    except BlockConditionError:
        lanes = [call_function(_select_all(operands, index)) for index in np.ndindex(shape)]
    origins = merge_origins(shape, *operands)
    return tuple(
        Value(np.reshape([lane.data for lane in column], shape), column[0].element_type, origins)
        for column in zip(*lanes, strict=True)
    )


def _apply_ufunc(value: Value, ufunc: np.ufunc, method: str, **options: Any) -> Value:
    """Call `method` of `ufunc`. Narrow floats round once, which approximates a GPU's tree."""
    element_type = value.element_type
    is_narrow = element_type.is_float and element_type.itemsize < 4
    data = value.data.astype(np.float32) if is_narrow else value.data
    result = getattr(ufunc, method)(data, dtype=data.dtype.type, **options)
    origins = value.origins
    if origins is not None:
        origins = getattr(np.maximum, method)(origins, **options)
    return Value(result.astype(value.data.dtype) if is_narrow else result, element_type, origins)


def reduce_blocks(input: Any, axis: int | None, combine_fn: Any, keep_dims: bool = False) -> Any:
    if not isinstance(input, tuple):
        if ufunc := _UFUNCS.get(combine_fn.fn):
            return _apply_ufunc(input, ufunc, "reduce", axis=axis, keepdims=bool(keep_dims))
        return reduce_blocks((input,), axis, combine_fn, keep_dims)[0]
    rank = input[0].data.ndim
    values = _rearrange_all(
        input, lambda array: array.ravel() if axis is None else np.moveaxis(array, axis, 0)
    )
    while values[0].shape[0] > 1:
        even, odd = (_select_all(values, slice(start, None, 2)) for start in range(2))
        values = apply_elementwise(combine_fn, even + odd)
    values = _select_all(values, 0)
    if keep_dims:
        axes = tuple(range(rank)) if axis is None else axis
        values = _rearrange_all(values, lambda array: np.expand_dims(array, axes))
    return values


def reduce_with_indices(input: Value, axis: int, combine_fn: Any, keep_dims: bool = False) -> Any:
    indices = Value(np.indices(input.shape, np.int32)[axis], INT32)
    return reduce_blocks((input, indices), axis, combine_fn, keep_dims)


def scan_blocks(input: Any, axis: int, combine_fn: Any, reverse: bool = False) -> Any:
    if not isinstance(input, tuple):
        return scan_blocks((input,), axis, combine_fn, reverse)[0]
    if reverse:
        flipped = _rearrange_all(input, lambda array: np.flip(array, axis))
        scanned = scan_blocks(flipped, axis, combine_fn)
        return _rearrange_all(scanned, lambda array: np.flip(array, axis))
    if ufunc := _UFUNCS.get(combine_fn.fn):
        return (_apply_ufunc(input[0], ufunc, "accumulate", axis=axis),)
    values = _rearrange_all(input, lambda array: np.moveaxis(array, axis, 0))
    positions = np.arange(values[0].shape[0])
    # Sklansky's scan: the upper half of each group receives the total of the lower half.
    for level in range(positions.size.bit_length() - 1):
        upper = positions[positions & (1 << level) != 0]
        totals = _select_all(values, (upper >> level << level) - 1)
        results = apply_elementwise(combine_fn, totals + _select_all(values, upper))
        pairs = zip(values, results, strict=True)
        values = tuple(_replace_rows(value, upper, result) for value, result in pairs)
    return _rearrange_all(values, lambda array: np.moveaxis(array, 0, axis))


def _replace_rows(value: Value, rows: Any, replacement: Value) -> Value:
    result = value.rearrange(np.copy)
    result.data[rows] = convert_value(replacement, value.element_type).data
    if result.origins is None and replacement.origins is not None:
        result.origins = np.zeros(value.shape, np.uint8)
    if result.origins is not None:
        result.origins[rows] = 0 if replacement.origins is None else replacement.origins
    return result
