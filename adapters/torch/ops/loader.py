"""The work that precedes the first worker: imports, schemas, and the examples of callables."""

import inspect
import sys
import warnings
from pathlib import Path
from typing import get_args

import ml_dtypes  # noqa: F401  (registers bfloat16 and the 8-bit floats once, before any fork)
import torch
from msgspec.structs import replace

from opconform.adapters.operator_selection import split_source
from opconform.adapters.torch.ops import (
    cpu_reference,
    device_memory,
    devices,
    fakes,
    handles,
    introspection,
    loading,
    recording,
    references,
    schemas,
    tracing,
)
from opconform.adapters.torch.ops.backend import LoadedBackend, TorchBackend
from opconform.adapters.torch.ops.callables import kernelbench, probing
from opconform.adapters.torch.ops.callables.binding import bind_callable
from opconform.adapters.torch.ops.callables.discovery import PlainCallable
from opconform.adapters.torch.ops.callables.interception import intercept_callables
from opconform.adapters.torch.ops.callables.signatures import infer_parameters
from opconform.adapters.torch.ops.factory import TorchBackendFactory
from opconform.adapters.torch.triton import callers, monitor, session
from opconform.fuzz.operators.calls import LayoutKind, OperatorParameter, OperatorSchema
from opconform.fuzz.operators.features import SHARED_STORAGE
from opconform.fuzz.workers.collection import suspend_collection
from opconform.fuzz.workers.forked import run_in_fork
from opconform.reports.errors import UsageError


class BackendLoader:
    """Imports the operators once. Each worker then calls it to create a backend."""

    _backend_class = TorchBackend

    def __init__(self, factory: TorchBackendFactory) -> None:
        # An OpenMP pool that is started here would be gone after a fork.
        torch.set_num_threads(1)
        self._selection = selection = factory.selection
        if devices.get_device_type(selection.device) == "cpu":
            if selection.reference == cpu_reference.CPU_REFERENCE:
                raise UsageError("--reference cpu would compare the CPU with itself: add --device")
            session.enable_interpreter()
            if not any(split_source(source)[1] for source in selection.modules):
                callers.restrict_emulation(lambda: bool(monitor.active_monitors))
        loaded = loading.load_operators(selection)
        device = devices.resolve_device(selection.device)
        introspection.user_files.update(loaded.files)
        warnings.simplefilter("ignore")
        torch.set_num_threads(1)  # the import may have set another number
        self.is_fork_safe = device == "cpu" or device_memory.probe_device(device)
        with suspend_collection():
            fakes.warm_up()
        self._state = state = LoadedBackend(
            device, factory.scratch_directory, loaded.operators, loaded.import_lines
        )
        dispatch_key = devices.get_dispatch_key(device)
        for name in loaded.operators:
            if name not in loaded.callables:
                schema = schemas.build_schema(name, dispatch_key)
                is_interpreted = schema.has_python_kernel and self._may_launch(name, loaded)
                state.schemas[name] = replace(schema, is_interpreted=is_interpreted)
        if loaded.callables:
            examples = run_in_fork(lambda: self._record_examples(loaded))
            state.examples = examples.calls
            for operator in loaded.callables.values():
                self._add_callable(operator, examples)
        else:
            state.example_files, state.start_directory = selection.examples, Path.cwd()
        operators = [*state.schemas.values()]
        if not device_memory.has_layouts(device):
            layouts = frozenset((*get_args(LayoutKind), SHARED_STORAGE))
            operators = [replace(operator, unsupported_layouts=layouts) for operator in operators]
        if selection.reference == cpu_reference.CPU_REFERENCE:
            operators = cpu_reference.add_references(operators)
            self._backend_class = cpu_reference.ComparingBackend
        elif source := selection.reference or loaded.default_reference:
            operators = references.add_references(source, operators, loaded.callables)
        state.schemas = {operator.name: operator for operator in operators}
        if any(operator.fake_kernel != "none" for operator in state.schemas.values()):
            with suspend_collection():
                tracing.warm_up()

    def _has_interpreted_kernels(self) -> bool:
        return self._state.device == "cpu" and session.has_user_kernels()

    def _may_launch(self, name: str, loaded: loading.LoadedOperators) -> bool:
        """Return whether the module of the registered operator `name` has Triton kernels."""
        if not self._has_interpreted_kernels():
            return False
        if definition := torch._library.custom_ops.OPDEFS.get(name):
            function = inspect.unwrap(definition._init_fn)
            if callers.get_user_package(namespace := getattr(function, "__globals__", {})):
                return callers.reaches_kernels(namespace)
        modules = [sys.modules.get(module.name) for module in loaded.imports.modules]
        return any(callers.reaches_kernels(vars(module)) for module in modules if module)

    def _record_examples(self, loaded: loading.LoadedOperators) -> recording.Examples:
        """Run the user's examples, whose arguments also show the schemas of callables."""
        callables = [*loaded.callables.values()]
        examples = recording.load_examples(
            self._selection.examples,
            loaded.operators,
            lambda recorder: intercept_callables(callables, recorder),
        )
        recorder = recording.Recorder(lambda _: True)
        for operator in callables:
            if not any(call.operator == operator.name for call in examples.calls):
                kernelbench.record_inputs(operator, self._selection.reference, recorder)
        examples.calls += recorder.list_calls()
        return examples

    def _add_callable(self, operator: PlainCallable, recorded: recording.Examples) -> None:
        """Infer the schema of `operator`, and probe it for what no declaration shows."""
        state, name = self._state, operator.name
        function, state.expressions[name] = bind_callable(operator)
        state.callable_imports[name] = operator.import_lines
        handles.add_function(name, function)
        examples = [call for call in state.examples if call.operator == name]
        parameters, guessed_names = infer_parameters(operator, examples)
        schema = OperatorSchema(
            name,
            tuple(parameters),
            (OperatorParameter("", "Tensor"),),
            has_python_kernel=hasattr(operator.body, "__code__"),
            has_autograd_kernel=operator.kind == "autograd",
            is_registered=False,
            is_interpreted=self._has_interpreted_kernels(),
        )
        if not examples and name in recorded.omissions:
            schema = replace(schema, unsupported_reason=recorded.omissions[name])
        elif not self._selection.lists_only:
            has_family = bool(examples) or schema.is_interpreted
            if not examples:
                schema, examples = probing.find_first_call(schema, guessed_names, self._get_backend)
                # An interpreter is too slow for the search, and its evidence on this call is exact.
                state.examples += examples if has_family else []
            optional_gradients = [
                parameter.name
                for parameter in schema.parameters
                if has_family and (name, parameter.name) not in recorded.differentiated_arguments
            ]
            schema = probing.observe_effects(
                schema, examples, optional_gradients, self._get_backend
            )
        state.schemas[name] = schema

    def _get_backend(self, schema: OperatorSchema) -> TorchBackend:
        """Return a backend that executes calls under `schema`. This runs in a fork."""
        self._state.schemas[schema.name] = schema
        return self()

    def __call__(self) -> TorchBackend:
        return self._backend_class(self._state)
