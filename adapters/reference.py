"""The reference implementation, or a modified copy of it, as a target."""

from importlib.metadata import version
from traceback import walk_tb
from types import ModuleType

from opconform import reference_impl
from opconform.conformance.allowlist.oracle import ReferenceAllowlists
from opconform.conformance.dispatch.function_contract import ReferenceFunctions
from opconform.conformance.dispatch.kernel_keys import ReferenceKernelKeys
from opconform.conformance.dispatch.oracle import ReferenceDispatch
from opconform.conformance.opset.oracle import ReferenceOpsets
from opconform.conformance.schema.oracle import ReferenceSchemas
from opconform.conformance.tensor.dlpack.oracle import ReferenceDLPack
from opconform.conformance.tensor.oracle import ReferenceTensors
from opconform.reference_impl import DispatchDialect, OpsetDialect, TensorDialect


class ReferenceTarget(
    ReferenceSchemas,
    ReferenceDispatch,
    ReferenceFunctions,
    ReferenceKernelKeys,
    ReferenceTensors,
    ReferenceDLPack,
    ReferenceOpsets,
    ReferenceAllowlists,
):
    name = "reference"
    version = version("opconform")

    def __init__(
        self,
        implementation: ModuleType = reference_impl,
        dialect: DispatchDialect | None = None,
        tensor_dialect: TensorDialect | None = None,
        opset_dialect: OpsetDialect | None = None,
    ) -> None:
        ReferenceSchemas.__init__(self, implementation)
        ReferenceDispatch.__init__(self, implementation, dialect)
        ReferenceFunctions.__init__(self, implementation, dialect)
        ReferenceKernelKeys.__init__(self, implementation)
        ReferenceTensors.__init__(self, implementation, tensor_dialect)
        ReferenceOpsets.__init__(self, implementation, opset_dialect)
        ReferenceAllowlists.__init__(self, implementation)

    def raised_by_runtime(self, error: Exception) -> bool:
        """Return whether the innermost frame of `error` is in the implementation's package."""
        frame, _ = list(walk_tb(error.__traceback__))[-1]
        module_name = frame.f_globals.get("__name__")
        return f"{module_name}.".startswith(f"{self._implementation.__name__}.")
