"""The work that precedes the first worker: the provider, the libraries and the schemas."""

from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (registers bfloat16 and the 8-bit floats once, before any fork)
import numpy as np
import onnxruntime
from msgspec.structs import replace

from opconform.adapters.heap_check import find_mallopt
from opconform.adapters.onnxruntime.ops import registry
from opconform.adapters.onnxruntime.ops.backend import (
    CPU_SUFFIX,
    FUNCTION_SUFFIX,
    LoadedBackend,
    OnnxRuntimeBackend,
)
from opconform.adapters.onnxruntime.ops.custom_ops import list_custom_definitions
from opconform.adapters.onnxruntime.ops.definitions import NodeDefinition
from opconform.adapters.onnxruntime.ops.examples import read_examples
from opconform.adapters.onnxruntime.ops.factory import OnnxRuntimeBackendFactory
from opconform.adapters.onnxruntime.ops.models import build_model
from opconform.adapters.onnxruntime.ops.nodes import build_sample_node
from opconform.adapters.onnxruntime.ops.schemas import build_schema
from opconform.adapters.onnxruntime.ops.sessions import (
    CPU_PROVIDER,
    FALLBACK_MESSAGE,
    FATAL_SEVERITY,
    RUNTIME_ERRORS,
    SessionFactory,
)
from opconform.adapters.operator_selection import select_operators
from opconform.fuzz.operators.calls import OperatorSchema
from opconform.fuzz.workers.forked import run_in_fork
from opconform.reports.errors import UsageError


class BackendLoader:
    """Reads the operators once. Each worker then calls it to create a backend."""

    def __init__(self, factory: OnnxRuntimeBackendFactory) -> None:
        onnxruntime.set_default_logger_severity(FATAL_SEVERITY)
        _warm_up_runtime()
        selection = factory.selection
        provider = _resolve_provider(selection.device)
        if provider != CPU_PROVIDER and (
            error := run_in_fork(lambda: _find_provider_error(provider))
        ):
            raise UsageError(f"{provider} does not start here: {error}")
        libraries = tuple([str(Path(library).resolve()) for library in selection.modules])
        keys = {} if libraries else registry.list_operator_keys()
        custom = {
            definition.name: definition
            for library in libraries
            for definition in list_custom_definitions(library, provider)
        }
        names = [*keys, *custom]
        definitions = {
            name: custom.get(name) or registry.build_definition(*keys[name], provider)
            for name in select_operators(names, selection)
        }
        schemas = {
            schema.name: schema
            for definition in definitions.values()
            for schema in _list_schemas(definition, provider)
        }
        self._state = LoadedBackend(
            provider,
            libraries,
            factory.scratch_directory,
            frozenset(names),
            definitions,
            schemas,
            read_examples(selection.examples, definitions),
        )

    def __call__(self) -> OnnxRuntimeBackend:
        return OnnxRuntimeBackend(self._state)


def _list_schemas(definition: NodeDefinition, provider: str) -> list[OperatorSchema]:
    """Return the schema of `definition`, and that of its specification if it has one."""
    schema = build_schema(definition)
    if provider == CPU_PROVIDER and not definition.function_schema:
        return [schema]
    reference = schema.name + (FUNCTION_SUFFIX if provider == CPU_PROVIDER else CPU_SUFFIX)
    return [
        replace(schema, reference=reference, has_specification=True),
        replace(schema, name=reference),
    ]


def _create_sample_session(provider: str, optimizes: bool = False) -> Any:
    node = build_sample_node(registry.build_definition("", "Relu", CPU_PROVIDER))
    model = build_model(node).SerializeToString()
    return SessionFactory(provider, (), optimizes).create_session(model)


def _warm_up_runtime() -> None:
    """Build the runtime's static tables, so that no worker has to do that after each crash."""
    session = _create_sample_session(CPU_PROVIDER, optimizes=True)
    session.run(["result0"], {"X": np.zeros(1, "float32")}, None)
    find_mallopt()


def _find_provider_error(provider: str) -> str:
    """Return why `provider` does not start. The runtime would use the CPU in its place."""
    try:
        session = _create_sample_session(provider)
    except RUNTIME_ERRORS as error:
        return "" if FALLBACK_MESSAGE in str(error) else str(error)
    return "" if provider in session.get_providers() else "the runtime could not load it"


def _resolve_provider(device: str) -> str:
    """Return the provider that `device` names, in any case and with or without its suffix."""
    available = onnxruntime.get_available_providers()
    for provider in available:
        if device.lower() in (provider.lower(), provider.lower().removesuffix("executionprovider")):
            return str(provider)
    raise UsageError(
        f"ONNX Runtime {onnxruntime.__version__} has no execution provider {device!r} here: "
        f"--device takes {', '.join(available)}"
    )
