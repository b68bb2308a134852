"""Conversion of tensor metadata to NumPy arrays, for checks that need element values."""

from functools import cache
from typing import Any

import ml_dtypes  # noqa: F401  (registers bfloat16 and float8_* with NumPy)
import numpy as np
from numpy.typing import NDArray

from ..errors import TensorError
from .dtypes import DTYPES
from .layout import compute_extent
from .model import Tensor, decode_scalar

MAX_ELEMENTS = 2**26


@cache
def get_numpy_dtype(name: str) -> np.dtype[Any]:
    """Return the NumPy dtype for the dtype `name`.

    Quantised types, bits types and complex32 map to the unsigned integer of the same width.
    """
    dtype = DTYPES[name]
    if dtype.kind in ("quantised", "bits") or name == "complex32":
        return np.dtype(f"u{dtype.itemsize}")
    return np.dtype(name)


def allocate_storage(tensor: Tensor) -> NDArray[Any]:
    """Return the smallest flat array that backs `tensor`.

    It is filled with `tensor.value`, or with the repeating sequence 0 to 100 if that is None.
    """
    count = tensor.offset + compute_extent(tensor.sizes, tensor.strides)
    if count > MAX_ELEMENTS:
        raise TensorError(f"{tensor} spans {count:,} elements, past the limit of {MAX_ELEMENTS:,}")
    dtype = get_numpy_dtype(tensor.dtype)
    if tensor.value is not None:
        return np.full(count, decode_scalar(tensor.value), dtype)
    return np.resize(np.arange(101).astype(dtype), count).copy()


def to_numpy(tensor: Tensor) -> NDArray[Any]:
    """Return an array with the sizes, strides and offset of `tensor`, over new storage."""
    storage = allocate_storage(tensor)
    byte_strides = [stride * storage.itemsize for stride in tensor.strides]
    return np.ndarray(
        tensor.sizes, storage.dtype, storage, tensor.offset * storage.itemsize, byte_strides
    )
