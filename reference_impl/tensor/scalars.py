"""Extraction of the value of a one-element tensor as another dtype."""

from math import isfinite, prod

from ..errors import TensorError
from .dialect import TensorDialect, get_dtype_classes
from .dtypes import DTYPES
from .model import Scalar, Tensor, decode_scalar, encode_scalar


def extract_scalar(tensor: Tensor, dtype: str, dialect: TensorDialect | None = None) -> Scalar:
    """Return the only element of `tensor` as `dtype`, or raise `TensorError`.

    An integer may be converted to a float, and a float may be rounded. Any other lossy conversion
    is rejected.
    """
    if prod(tensor.sizes) != 1:
        raise TensorError(f"the sizes {list(tensor.sizes)} do not make one element")
    classes = get_dtype_classes(dialect or TensorDialect())
    source_dtype = tensor.dtype
    target = DTYPES[dtype]
    value = decode_scalar(tensor.value or 0)
    if target.kind == "bool":
        is_convertible = source_dtype == "bool"
    elif target.kind == "float":
        is_convertible = source_dtype in classes["integral"] or source_dtype in classes["floating"]
    else:
        is_convertible = source_dtype in classes["integral"]
    if not is_convertible:
        raise TensorError(f"{source_dtype} cannot be read as {dtype}")
    if not isfinite(value):
        return encode_scalar(value)
    if not target.min_value <= value <= target.max_value:
        raise TensorError(f"{value} does not fit {dtype}")
    if target.kind == "float":
        return encode_scalar(target.round_to_nearest(value))
    return bool(value) if target.kind == "bool" else value
