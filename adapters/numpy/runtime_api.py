"""Calls into NumPy, shared by the adapter and its reproducers."""

import re
from typing import Any

import numpy as np

REJECTION_ERRORS = (ValueError, IndexError, OverflowError)
BASE_BUFFER = np.zeros(16, np.uint8)
# A dtype that NumPy lacks is replaced by an unsigned integer of this many bytes (default: 1).
SUBSTITUTE_ITEMSIZES = {"complex32": 4, "qint32": 4, "bits16": 2, "bfloat16": 2}
NUMPY_DTYPE_PATTERN = re.compile(r"bool|u?int\d+|float\d\d|complex(64|128)")


def make_tensor(
    sizes: Any = (), strides: Any = (), dtype: str = "float32", offset: int = 0, *_: object
) -> Any:
    """Return an array with this layout and no backing memory. No element may be read."""
    if not NUMPY_DTYPE_PATTERN.fullmatch(dtype):
        dtype = f"u{SUBSTITUTE_ITEMSIZES.get(dtype, 1)}"
    numpy_dtype = np.dtype(dtype)
    interface = {
        "version": 3,
        "typestr": numpy_dtype.str,
        "shape": sizes,
        "strides": tuple([stride * numpy_dtype.itemsize for stride in strides]),
        "data": (BASE_BUFFER.ctypes.data + offset * numpy_dtype.itemsize, True),
    }
    return np.asarray(ArrayInterface(interface))


class ArrayInterface:
    def __init__(self, interface: dict[str, Any]) -> None:
        self.__array_interface__ = interface


def get_offset(array: Any) -> int:
    return int((array.ctypes.data - BASE_BUFFER.ctypes.data) // array.itemsize)


def is_accepted(function: Any, *arguments: Any) -> bool:
    try:
        function(*arguments)
    except REJECTION_ERRORS:
        return False
    return True


def is_contiguous(array: Any) -> bool:
    return bool(array.flags.c_contiguous)


def dim_is_valid(dim: int, rank: int) -> Any:
    if rank >= 2**31:  # NumPy takes the rank as a C int
        return NotImplemented
    return is_accepted(wrap_dim, dim, rank)


def wrap_dim(dim: int, rank: int) -> int:
    return int(np.lib.array_utils.normalize_axis_index(dim, rank))


def has_dim(array: Any, dim: int) -> bool:
    return is_accepted(array.swapaxes, dim, dim)


def index_dim(array: Any, dim: int, key: Any) -> Any:
    """Index `array` with `key` along `dim`. The result is always a view, never a scalar."""
    return array[(slice(None),) * wrap_dim(dim, array.ndim) + (key, ...)]


def dim_has_index(array: Any, dim: int, index: int) -> bool:
    return is_accepted(index_dim, array, dim, index)


def coordinate_to_index(array: Any, coordinate: Any) -> int:
    return int(np.ravel_multi_index(coordinate, array.shape))


def index_to_coordinate(array: Any, index: int) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(index, array.shape)))


def strided_index(array: Any, coordinate: Any) -> int:
    return get_offset(array[(*coordinate, ...)]) - get_offset(array)


def view(array: Any, operation: str, parameters: Any) -> Any:
    if operation == "select":
        result = index_dim(array, *parameters)
    elif operation == "slice":
        result = index_dim(array, parameters[0], slice(*parameters[1:]))
    elif operation == "permute":
        result = array.transpose(parameters)
    elif operation == "expand":
        result = np.broadcast_to(array, parameters)
    else:
        result = array.reshape(parameters, copy=False)
    strides = tuple([stride // result.itemsize for stride in result.strides])
    return result.shape, strides, get_offset(result)
