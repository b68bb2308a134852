"""A conformance suite and fuzzer for the operator layer of ML runtimes.

pytest imports this package in every project that has it installed, so names load on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opconform.adapters.torch.ops.recording import recording as recording
    from opconform.adapters.torch.ops.triton_api import check_triton as check_triton
    from opconform.adapters.torch.ops.triton_api import interpret_triton as interpret_triton
    from opconform.api.operators import check_operators as check_operators
    from opconform.api.operators import list_operators as list_operators
    from opconform.api.operators import operator_tests as operator_tests
    from opconform.api.targets import check_cases as check_cases
    from opconform.api.targets import run as run
    from opconform.conformance.allowlist.contract import AllowlistDialect as AllowlistDialect
    from opconform.conformance.dispatch.contract import Called as Called
    from opconform.conformance.dispatch.function_contract import FunctionResult as FunctionResult
    from opconform.conformance.errors import AbortedError as AbortedError
    from opconform.conformance.errors import RefusedError as RefusedError
    from opconform.conformance.schema.contract import Field as Field
    from opconform.conformance.schema.contract import Fields as Fields
    from opconform.conformance.schema.contract import SchemaDialect as SchemaDialect
    from opconform.conformance.tensor.contract import Guarded as Guarded
    from opconform.conformance.tensor.contract import Moved as Moved
    from opconform.conformance.tensor.contract import Resized as Resized
    from opconform.fuzz.rule import UnexercisedError as UnexercisedError
    from opconform.reference_impl import DispatchDialect as DispatchDialect
    from opconform.reference_impl import OpsetDialect as OpsetDialect
    from opconform.reference_impl import TensorDialect as TensorDialect
    from opconform.reports.errors import UsageError as UsageError
    from opconform.reports.model import Report as Report

_MODULE_BY_NAME = {
    "AbortedError": "conformance.errors",
    "AllowlistDialect": "conformance.allowlist.contract",
    "Called": "conformance.dispatch.contract",
    "DispatchDialect": "reference_impl",
    "Field": "conformance.schema.contract",
    "Fields": "conformance.schema.contract",
    "FunctionResult": "conformance.dispatch.function_contract",
    "Guarded": "conformance.tensor.contract",
    "Moved": "conformance.tensor.contract",
    "OpsetDialect": "reference_impl",
    "RefusedError": "conformance.errors",
    "Report": "reports.model",
    "Resized": "conformance.tensor.contract",
    "SchemaDialect": "conformance.schema.contract",
    "TensorDialect": "reference_impl",
    "UnexercisedError": "fuzz.rule",
    "UsageError": "reports.errors",
    "check_cases": "api.targets",
    "check_operators": "api.operators",
    "check_triton": "adapters.torch.ops.triton_api",
    "interpret_triton": "adapters.torch.ops.triton_api",
    "list_operators": "api.operators",
    "operator_tests": "api.operators",
    "recording": "adapters.torch.ops.recording",
    "run": "api.targets",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
