"""The immutable tensor metadata that dispatchers and checks operate on."""

from collections.abc import Collection
from difflib import get_close_matches
from math import isfinite, prod
from typing import Literal

from msgspec import Struct
from msgspec.structs import force_setattr

from ..errors import TensorError
from ..keys import KeySet, get_tensor_keys
from .dtypes import DTYPES
from .layout import Ints, compute_dense_strides, get_default_order

Dynamism = Literal["static", "bound", "unbound"]
Scalar = bool | int | float | str
"""A JSON-safe number. The floats "nan", "inf", "-inf" and "-0.0" are encoded as strings."""


def encode_scalar(number: float) -> Scalar:
    """Return `number`, as a string if it is non-finite or negative zero."""
    return number if isfinite(number) and (number or str(number) == "0.0") else str(number)


def decode_scalar(scalar: Scalar) -> int | float:
    return float(scalar) if isinstance(scalar, str) else scalar


def validate_name(name: str, valid_names: Collection[str], category: str) -> str:
    """Return `name` if it is in `valid_names`, else raise a `TensorError` that names `category`."""
    if name not in valid_names:
        matches = get_close_matches(str(name), valid_names, 1)
        hint = f"; did you mean {matches[0]!r}?" if matches else ""
        raise TensorError(f"{name!r} is not the name of a {category}{hint}")
    return name


class Tensor(Struct, frozen=True, omit_defaults=True, gc=False):
    """Tensor metadata. `dim_order` defaults to row-major, and `strides` to dense in that order."""

    key: str = "CPU"
    """The backend, by its dispatch key: CPU, Meta, SparseCPU and so on."""
    autograd: bool = True
    """False for an inference tensor, which has no autograd key."""
    dtype: str = "float32"
    sizes: Ints = ()
    strides: Ints = ()
    dim_order: Ints = ()
    """The dims from outermost to innermost. It is not validated if `strides` is given."""
    offset: int = 0
    dynamism: Dynamism = "static"
    value: Scalar | None = None
    """The value of every element, or None if the values are irrelevant."""
    has_data: bool = True
    """False if the data pointer is null."""
    nnz: int = 0
    """The number of entries that a sparse tensor stores."""
    dense_dims: int = 0
    """The number of trailing dims that a sparse tensor stores densely."""

    def __post_init__(self) -> None:
        if self.key != "CPU":
            get_tensor_keys(self.key, self.autograd)  # raises if `key` is not a backend key
        if self.dtype not in DTYPES:
            validate_name(self.dtype, DTYPES, "dtype")
        sizes = self.sizes
        if not len(sizes) == len(self.strides) == len(self.dim_order):
            self._fill_default_layout()
        for size in sizes:
            if size < 0:
                raise TensorError(f"the sizes {list(sizes)} include a negative one")

    def _fill_default_layout(self) -> None:
        rank = len(self.sizes)
        order = self.dim_order or get_default_order(rank)
        if len(order) != rank or len(self.strides) not in (0, rank):
            raise TensorError(f"{rank} sizes need {rank} strides and a dim order of {rank}")
        if not self.strides and sorted(order) != list(range(rank)):
            raise TensorError(f"no strides follow from the dim order {list(order)}: pass `strides`")
        force_setattr(self, "dim_order", order)
        force_setattr(self, "strides", self.strides or compute_dense_strides(self.sizes, order))

    @property
    def keys(self) -> KeySet:
        return get_tensor_keys(self.key, self.autograd)

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def numel(self) -> int:
        return prod(self.sizes)

    @property
    def is_sparse(self) -> bool:
        """Whether the tensor is in sparse COO format: coordinates and values."""
        return self.key.startswith("Sparse") and not self.key.startswith("SparseCsr")

    def __str__(self) -> str:
        order = get_default_order(self.rank)
        annotations = {
            self.key: self.key != "CPU",
            "inference": not self.autograd,
            f"strides {list(self.strides)}": 0 in self.sizes
            or self.strides != compute_dense_strides(self.sizes, order),
            f"dim order {list(self.dim_order)}": self.dim_order != order,
            f"offset {self.offset}": self.offset,
            self.dynamism: self.dynamism != "static",
            f"holding {self.value}": self.value is not None,
            "no data": not self.has_data,
            f"nnz {self.nnz}": self.is_sparse,
            f"dense dims {self.dense_dims}": self.dense_dims,
        }
        parts = [annotation for annotation, applies in annotations.items() if applies]
        return f"<{', '.join([f'{self.dtype}{list(self.sizes)}', *parts])}>"
