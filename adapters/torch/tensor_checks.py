"""The PyTorch adapter's methods for the tensor suite."""

import ctypes
from functools import cache, partial
from pathlib import Path
from typing import Any

from opconform.adapters import native
from opconform.adapters.runtime_calls import make_adapter_method
from opconform.adapters.torch import runtime_api, runtime_api_checks
from opconform.reference_impl import Tensor, TensorDialect

# The methods that need grouping.cpp.
GROUPING_METHODS = ("same_type_id", "take_tensors")
_make_method = partial(make_adapter_method, runtime_api_checks)


@cache
def load_grouping_shim() -> ctypes.PyDLL:
    source = Path(__file__).with_name("grouping.cpp")
    return ctypes.PyDLL(str(native.build_shared_library(source, runtime_api.get_shim_flags())))


class TorchTensorChecks:
    tensor_dialect = TensorDialect(
        unnamed_backends=frozenset({"SparseCsrCPU", "MkldnnCPU"}), derives_standard_dim_order=False
    )

    has_dtype_class = _make_method(runtime_api_checks.has_dtype_class)
    can_cast = _make_method(runtime_api_checks.can_cast)
    has_dim = _make_method(runtime_api_checks.has_dim)
    dim_has_index = _make_method(runtime_api_checks.dim_has_index)
    is_contiguous = _make_method(runtime_api_checks.is_contiguous)
    derive_dim_order = _make_method(runtime_api_checks.derive_dim_order)
    view = _make_method(runtime_api_checks.view)
    same_type_name = _make_method(runtime_api_checks.same_type_name)
    has_type = _make_method(runtime_api_checks.has_type)
    convolves = _make_method(runtime_api_checks.convolves)
    restores_generator = _make_method(runtime_api_checks.restores_generator)
    take_tensors_within = _make_method(runtime_api_checks.take_tensors_within)
    _same_type_id = _make_method(runtime_api_checks.same_type_id)
    _take_tensors = _make_method(runtime_api_checks.take_tensors)

    def same_type_id(self, a: Tensor, b: Tensor) -> Any:
        return self._same_type_id(load_grouping_shim(), a, b)

    def take_tensors(self, fine_grained: bool, limit: int, *tensors: Tensor) -> Any:
        return self._take_tensors(load_grouping_shim(), fine_grained, limit, *tensors)
