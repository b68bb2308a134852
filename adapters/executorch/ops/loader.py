"""The work that precedes the first worker: loading kernels, and finding their schemas."""

import warnings
from typing import get_args

import ml_dtypes  # noqa: F401  (registers bfloat16 and the 8-bit floats once, before any fork)
import torch
from msgspec.structs import replace

from opconform.adapters.executorch.export import programs, running
from opconform.adapters.executorch.ops.backend import (
    SUPPORTED_LAYOUTS,
    ExecuTorchBackend,
    LoadedKernels,
)
from opconform.adapters.executorch.ops.execution import KernelExecutor
from opconform.adapters.executorch.ops.factory import ExecuTorchBackendFactory
from opconform.adapters.executorch.ops.kernel_calls import KernelRunner
from opconform.adapters.executorch.ops.signatures import (
    KernelSignature,
    find_signature,
    list_counterpart_parameters,
)
from opconform.adapters.executorch.package import parse_sanitize_option
from opconform.adapters.executorch.sources.loading import resolve_kernels
from opconform.adapters.operator_selection import is_file_name, select_operators
from opconform.adapters.torch.ops.schemas import build_parameter
from opconform.adapters.torch.ops.sources import import_source
from opconform.fuzz.operators.calls import LayoutKind, OperatorParameter, OperatorSchema
from opconform.reports.errors import UsageError

_MAX_RANK = 16
"""`kTensorDimensionLimit`."""
_CALL_COUNT = 100
_UNSUPPORTED_LAYOUTS = frozenset(get_args(LayoutKind)) - SUPPORTED_LAYOUTS
_NO_SCHEMA = "it has no schema: add the YAML file that declares it as a SOURCE"


class BackendLoader:
    """Loads the kernels once. Each worker then calls it to create a backend."""

    def __init__(self, factory: ExecuTorchBackendFactory) -> None:
        torch.set_num_threads(1)
        torch.backends.mkldnn.enabled = False  # it compiles code for each new shape
        warnings.simplefilter("ignore")
        selection = factory.selection
        options = dict(selection.options)
        is_sanitized = parse_sanitize_option(options.get("sanitize", "0"))
        python_sources = [source for source in selection.modules if _is_python_source(source)]
        for source in python_sources:
            import_source(source)
        sources = resolve_kernels(
            options.get("root"),
            [source for source in selection.modules if source not in python_sources],
            selection.selects_operator,
            is_sanitized,
            selection.lists_only,
        )
        runner = KernelRunner(sources)
        if not (kernel_names := sorted(sources.kernel_names or runner.kernel_names)):
            raise UsageError("it registers no kernel")
        names = select_operators(kernel_names, selection)
        if not selection.lists_only:
            # The exporter also defines the operators that specify the kernels outside ATen.
            programs.warm_up()
            running.build_runner(sources.package)
        found = {name: find_signature(name, sources.declarations.get(name, "")) for name in names}
        signatures = {name: signature for name, signature in found.items() if signature}
        operators = [_build_schema(name, signature) for name, signature in found.items()]
        references = [_build_reference(operator) for operator in operators if operator.reference]
        self._backend = ExecuTorchBackend(
            LoadedKernels(
                sources,
                KernelExecutor(runner),
                kernel_names,
                signatures,
                operators,
                references,
                factory.rejects_by_assertion,
                is_sanitized,
                selection.examples,
            )
        )

    def __call__(self) -> ExecuTorchBackend:
        return self._backend


def _is_python_source(source: str) -> bool:
    """Return whether `source` is a module that defines operators in PyTorch, and no library."""
    return source.endswith(".py") or not (
        is_file_name(source) or source.endswith((".yaml", ".yml"))
    )


def _build_schema(name: str, signature: KernelSignature | None) -> OperatorSchema:
    if not signature:
        return OperatorSchema(name, (), (), unsupported_reason=_NO_SCHEMA)
    schema = OperatorSchema(
        name,
        signature.stack,
        (),
        unsupported_layouts=_UNSUPPORTED_LAYOUTS,
        max_rank=_MAX_RANK,
        default_call_count=_CALL_COUNT,
    )
    if not (counterpart := signature.counterpart):
        return schema
    return replace(
        schema,
        parameters=tuple(list_counterpart_parameters(counterpart._schema)),
        results=_list_results(signature),
        reference=f"torch.ops.{counterpart}",
        has_specification=True,
        has_planned_outputs=True,
        has_data_dependent_results=torch.Tag.dynamic_output_shape in counterpart.tags,
        is_seeded=torch.Tag.nondeterministic_seeded in counterpart.tags,
    )


def _list_results(signature: KernelSignature) -> tuple[OperatorParameter, ...]:
    """Return the results of the counterpart, of which an in-place kernel has none."""
    results = signature.counterpart._schema.returns if signature.out_parameters else ()
    return tuple(replace(build_parameter(result), aliases=None) for result in results)


def _build_reference(operator: OperatorSchema) -> OperatorSchema:
    return replace(
        operator,
        name=operator.reference,
        reference="",
        has_specification=False,
        has_planned_outputs=False,
    )
