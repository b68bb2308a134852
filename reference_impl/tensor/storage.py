"""A mutable tensor, which can be resized and whose data buffer can be replaced."""

from math import prod
from typing import TYPE_CHECKING, TypeAlias

from msgspec.structs import replace

from ..errors import TensorError
from .checks import Checks
from .dtypes import DTYPES
from .layout import Ints, compute_dense_strides
from .model import Tensor

if TYPE_CHECKING:  # importing NumPy would take a third of the start-up time
    import numpy as np
    from numpy.typing import NDArray

Bytes: TypeAlias = "bytearray | NDArray[np.uint8]"


def count_bytes(tensor: Tensor) -> int:
    """Return the data size of `tensor`, including the int64 coordinates of a sparse tensor."""
    itemsize = DTYPES[tensor.dtype].itemsize
    if not tensor.is_sparse:
        return prod(tensor.sizes) * itemsize
    sparse_dims = len(tensor.sizes) - tensor.dense_dims
    return tensor.nnz * (8 * sparse_dims + prod(tensor.sizes[sparse_dims:]) * itemsize)


class MutableTensor:
    """Tensor metadata with a data buffer. A rejected operation changes neither."""

    def __init__(
        self, tensor: Tensor, data: "Bytes | None" = None, checks: Checks | None = None
    ) -> None:
        self.tensor, self.data = tensor, data
        self._capacity = prod(tensor.sizes)
        self._checks = checks or Checks()

    def resize(self, sizes: Ints) -> None:
        """Set the sizes to `sizes`, with dense strides. The rank and dim order do not change."""
        tensor, dialect = self.tensor, self._checks.dialect
        if len(sizes) != len(tensor.sizes):
            raise TensorError(f"the rank is {len(tensor.sizes)}, and cannot become {len(sizes)}")
        if len(sizes) > dialect.rank_limit:
            raise TensorError(f"{len(sizes)} dims are past the limit of {dialect.rank_limit}")
        if tensor.dynamism == "static" or not sizes:
            if sizes != tensor.sizes:
                raise TensorError(f"the static sizes {list(tensor.sizes)} cannot change")
            return
        if min(sizes) < 0:
            raise TensorError(f"the sizes {list(sizes)} include a negative one")
        if not (verdict := self._checks.has_dim_order(tensor, "valid")):
            raise TensorError(verdict.reason)
        can_grow = tensor.dynamism == "unbound" and dialect.unbound_grows
        capacity = 2**63 - 1 if can_grow else self._capacity
        if prod(sizes) > capacity:
            raise TensorError(f"{list(sizes)} makes more than the {capacity} elements that fit")
        strides = compute_dense_strides(sizes, tensor.dim_order)
        if max(sizes + strides) >= 2 ** (dialect.size_bits - 1):
            raise TensorError(f"{list(sizes)} or its strides do not fit int{dialect.size_bits}")
        self.tensor = replace(tensor, sizes=sizes, strides=strides)

    def share_data(self, source: "MutableTensor") -> None:
        self._validate_source(source)
        self.data = source.data if count_bytes(source.tensor) else None

    def copy_data(self, source: "MutableTensor") -> None:
        self._validate_source(source)
        if byte_count := count_bytes(source.tensor):
            if self.data is None or source.data is None:
                raise TensorError("there is no buffer to copy into")
            self.data[:byte_count] = source.data[:byte_count]

    def set_data(self, buffer: Bytes) -> None:
        byte_count = count_bytes(self.tensor)
        if len(buffer) < byte_count:
            raise TensorError(f"a buffer of {len(buffer)} bytes cannot hold {byte_count}")
        self.data = buffer

    def reset_data(self) -> None:
        self.data = None

    def _validate_source(self, source: "MutableTensor") -> None:
        destination_bytes, source_bytes = count_bytes(self.tensor), count_bytes(source.tensor)
        if destination_bytes != source_bytes:
            raise TensorError(f"the source has {source_bytes} bytes, expected {destination_bytes}")
        if source_bytes and source.data is None:
            raise TensorError("the source has no data")
