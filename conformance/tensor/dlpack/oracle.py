"""The DLPack contract on top of `reference_impl`."""

from types import ModuleType
from typing import Any

from opconform.conformance.tensor.dlpack.scenarios import VALUE_FORMATS
from opconform.reference_impl.tensor.dlpack_abi import read_elements


class ReferenceDLPack:
    _implementation: ModuleType
    has_read_only_tensors = True

    def import_dlpack(self, producer: Any) -> Any:
        return self._implementation.import_dlpack(producer)

    def export_dlpack(self, tensor: Any, **keywords: Any) -> Any:
        return tensor.__dlpack__(**keywords)

    def read_values(self, tensor: Any) -> Any:
        import numpy as np  # slow, and no other rule on the reference needs it

        return np.frombuffer(read_elements(tensor), VALUE_FORMATS[tensor.dtype]).reshape(
            tensor.sizes
        )
