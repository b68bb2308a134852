"""The adapter for the installed NumPy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opconform.adapters.dlpack import write_dlpack_reproducer
from opconform.adapters.numpy import runtime_api
from opconform.adapters.runtime_calls import make_adapter_method, write_reproducer
from opconform.fuzz.rule import Check
from opconform.reference_impl import TensorDialect


class NumPyTarget:
    name = "numpy"
    version = np.__version__
    tensor_dialect = TensorDialect(scalar_has_dim=False, index_order="row-major")
    has_read_only_tensors = True

    is_contiguous = make_adapter_method(runtime_api, runtime_api.is_contiguous)
    dim_is_valid = make_adapter_method(runtime_api, runtime_api.dim_is_valid)
    wrap_dim = make_adapter_method(runtime_api, runtime_api.wrap_dim)
    has_dim = make_adapter_method(runtime_api, runtime_api.has_dim)
    dim_has_index = make_adapter_method(runtime_api, runtime_api.dim_has_index)
    coordinate_to_index = make_adapter_method(runtime_api, runtime_api.coordinate_to_index)
    index_to_coordinate = make_adapter_method(runtime_api, runtime_api.index_to_coordinate)
    strided_index = make_adapter_method(runtime_api, runtime_api.strided_index)
    view = make_adapter_method(runtime_api, runtime_api.view)

    def import_dlpack(self, producer: Any) -> Any:
        return np.from_dlpack(producer)

    def export_dlpack(self, tensor: Any, **keywords: Any) -> Any:
        return tensor.__dlpack__(**keywords)

    def read_values(self, tensor: Any) -> Any:
        return tensor.tolist()

    def repro(self, checks: Sequence[Check], what: str) -> str:
        return write_dlpack_reproducer(checks, self) or write_reproducer(checks, self, runtime_api)
