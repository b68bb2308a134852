"""The ONNX Runtime operator backend, which runs one-node models on tensors between redzones."""

import os
import re
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from msgspec import Struct

from opconform.adapters.guard_pages import GuardedMemory
from opconform.adapters.heap_check import format_heap_check, set_allocation_poison
from opconform.adapters.onnxruntime.ops import models, specification
from opconform.adapters.onnxruntime.ops.crash_sites import find_crash_site
from opconform.adapters.onnxruntime.ops.definitions import (
    ELEMENT_TYPES,
    STRING,
    NodeDefinition,
    parse_dtypes,
)
from opconform.adapters.onnxruntime.ops.factory import TARGET_NAME
from opconform.adapters.onnxruntime.ops.nodes import Node, NodeBuilder, list_constant_names
from opconform.adapters.onnxruntime.ops.reproducers import ReproducerWriter
from opconform.adapters.onnxruntime.ops.sessions import (
    CPU_PROVIDER,
    FALLBACK_MESSAGE,
    RUNTIME_ERRORS,
    SessionFactory,
    read_objects,
    read_tensor,
    wrap_array,
)
from opconform.adapters.onnxruntime.runtime_api import PYBIND_STATE
from opconform.conformance.ops.comparison import find_difference, format_metadata
from opconform.conformance.ops.contract import (
    REDZONE_BYTES,
    CallInputs,
    ExecutionConfig,
    ExecutionResult,
    GuardedBuffer,
    OutputValue,
    PageAccess,
    Rejection,
)
from opconform.conformance.ops.rules.fake import UNKNOWN_KIND
from opconform.fuzz.operators.calls import Call, LayoutKind, OperatorSchema
from opconform.fuzz.operators.candidates import FALLS_BACK
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.operators.contents import Array
from opconform.fuzz.outcomes import Diagnosis, Failed
from opconform.fuzz.rule import UnexercisedError
from opconform.fuzz.workers.heartbeat import restart_timeout
from opconform.fuzz.workers.scripts import Script
from opconform.reports.errors import UsageError

FUNCTION_SUFFIX = ".function"
CPU_SUFFIX = ".cpu"
"""The overloads that name an operator's specification: its function body, or its CPU kernel."""
_MESSAGE_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : |Non-zero status code returned.*?Status Message: "
    r"|Exception during initialization: |(?<!\S)/\S*/(?=\w+\.\w+:\d+)"
)
_SIGNATURE = re.compile(
    r"(?<=:\d)(\d*) (?:[\w:<>,*& ]+? )?[\w:<>,~ {}#]*::\S*?\(.*?\)(?:::\S+)?(?: const)?"
    r"(?: \[with .*?\])? "
)
_DEFAULT_CONFIG = ExecutionConfig()
_OUTPUT_REDZONE_BYTES = 4096


class LoadedBackend(Struct):
    """What the backends of all workers share."""

    provider: str
    libraries: tuple[str, ...]
    scratch_directory: str
    registered_operators: frozenset[str]
    definitions: dict[str, NodeDefinition]
    """Those of the selected operators."""
    schemas: dict[str, OperatorSchema]
    """Those of the selected operators, and of their specifications."""
    examples: list[Call]


class OnnxRuntimeBackend:
    name = TARGET_NAME
    version = str(onnxruntime.__version__)
    supported_layouts: frozenset[LayoutKind] = frozenset()
    uses_shape_inference = True

    def __init__(self, loaded: LoadedBackend) -> None:
        self._loaded, self.registered_operators = loaded, loaded.registered_operators
        self.provider, self.libraries = loaded.provider, loaded.libraries
        self.has_guard_pages = loaded.provider == CPU_PROVIDER
        short_name = loaded.provider.removesuffix("ExecutionProvider").lower()
        self.variant = "" if self.has_guard_pages else short_name
        self._builders: dict[str, NodeBuilder] = {}
        self._overflowed_values: list[Any] = []
        self._run_options = PYBIND_STATE.RunOptions()
        os.chdir(tempfile.mkdtemp(dir=loaded.scratch_directory))

    @cached_property
    def _sessions(self) -> SessionFactory:
        return SessionFactory(self.provider, self.libraries)

    @cached_property
    def _cpu_sessions(self) -> SessionFactory:
        return SessionFactory(CPU_PROVIDER, self.libraries)

    @cached_property
    def _optimizing_sessions(self) -> SessionFactory:
        return SessionFactory(self.provider, self.libraries, optimizes=True)

    def list_operators(self) -> list[OperatorSchema]:
        return [*map(self.get_schema, self._loaded.definitions)]

    def list_examples(self) -> list[Call]:
        return self._loaded.examples

    def get_schema(self, operator: str) -> OperatorSchema:
        if operator not in self._loaded.schemas:  # a stored case must not call any other
            raise UsageError(f"{operator} is not one of the operators that are being checked")
        return self._loaded.schemas[operator]

    def warm_up(self) -> None:
        set_allocation_poison(0)

    def list_reproducers(self, cases: Sequence[OperatorCase], failure: Failed) -> list[Script]:
        return ReproducerWriter(self, cases, failure).list_scripts()

    def diagnose_failure(self, rule_id: str, case: OperatorCase, failure: Failed) -> Diagnosis:
        """Identify a crash by its native frames, which operators that share code have in common."""
        if failure.kind != "crash" or not self.has_guard_pages:
            return Diagnosis()
        names = [Path(library).name.partition(".")[0] for library in self.libraries]
        return Diagnosis(find_crash_site(lambda: [*case.verify(self)], ("onnxruntime", *names)))

    def format_heap_check(self) -> str:
        return format_heap_check()

    def build_node(self, call: Call, inputs: CallInputs) -> Node:
        """Return the node of `call`, with tensors that view the read-only images of `inputs`."""
        arrays = {slot: _view_array(item, item.image) for slot, item in inputs.items()}
        return self._get_builder(call.operator).build_node(call, arrays)

    def _get_builder(self, operator: str) -> NodeBuilder:
        if operator not in self._builders:
            schema = self.get_schema(operator)
            name = operator.removesuffix(FUNCTION_SUFFIX).removesuffix(CPU_SUFFIX)
            self._builders[operator] = NodeBuilder(self._loaded.definitions[name], schema)
        return self._builders[operator]

    def execute_call(
        self, call: Call, inputs: CallInputs, config: ExecutionConfig
    ) -> ExecutionResult:
        schema = self.get_schema(call.operator)
        is_specification = call.operator not in self._loaded.definitions
        if is_specification and (name := specification.find_invalid_flag(schema, call)):
            return ExecutionResult(Rejection(f"{name} must be 0 or 1"))
        if call.operator.endswith(FUNCTION_SUFFIX):
            return self._execute_body(call, inputs, config)
        factory = self._cpu_sessions if call.operator.endswith(CPU_SUFFIX) else self._sessions

        def create_session(node: Node) -> Any:
            # A kernel reads the seed when it is created.
            create = factory.create_session if node.definition.is_seeded else factory.get_session
            return create(models.build_model(node).SerializeToString())

        result = self._execute_node(call, inputs, config, create_session)
        if result.rejection and schema.fake_kernel == "registered":
            # Shape inference must survive the call too. `ops.fake` gives it only accepted ones.
            with suppress(UnexercisedError, *RUNTIME_ERRORS):
                self._load_static_model(call, self.build_node(call, inputs))
        return result

    def _execute_body(
        self, call: Call, inputs: CallInputs, config: ExecutionConfig
    ) -> ExecutionResult:
        def create_session(node: Node) -> Any:
            model = models.build_function_model(node)
            return self._sessions.create_session(model.SerializeToString())

        if name := specification.find_non_scalar(self.get_schema(call.operator), call):
            return ExecutionResult(Rejection(f"{name} must be a scalar"))
        body = self._execute_node(call, inputs, config, create_session)
        if body.rejection:
            return body
        kernel_call = Call(call.operator.removesuffix(FUNCTION_SUFFIX), call.arguments)
        kernel = self.execute_call(kernel_call, inputs, config)
        if kernel.rejection or not find_difference(call, body, kernel):
            return body
        if specification.has_spurious_non_finite(call, body, kernel):
            return ExecutionResult(Rejection("the function body overflows, or spreads a NaN"))
        if specification.is_contradicted(call, self.build_node(call, inputs), body, kernel):
            return ExecutionResult(Rejection("onnx.reference contradicts the function body"))
        return body

    def execute_calls(self, calls: Sequence[tuple[Call, CallInputs]]) -> list[ExecutionResult]:
        return [self.execute_call(call, inputs, _DEFAULT_CONFIG) for call, inputs in calls]

    def execute_optimized(
        self, call: Call, inputs: CallInputs, config: ExecutionConfig, constants: Sequence[str]
    ) -> ExecutionResult:
        def create_session(node: Node) -> Any:
            node.declares_shapes = True
            names = list_constant_names(node, constants)
            model = models.build_model(node, names).SerializeToString()
            node.inputs = [item for item in node.inputs if item.name not in names]
            return self._optimizing_sessions.create_session(model)

        if name := specification.find_invalid_flag(self.get_schema(call.operator), call):
            return ExecutionResult(Rejection(f"{name} must be 0 or 1"))
        return self._execute_node(call, inputs, config, create_session)

    def execute_fake(self, call: Call, inputs: CallInputs, is_symbolic: bool) -> ExecutionResult:
        """Run the runtime's shape inference, which also gets the values of sizes and axes."""
        restart_timeout()
        node = self.build_node(call, inputs)
        if name := specification.find_invalid_flag(self.get_schema(call.operator), call):
            raise UnexercisedError(f"the flag {name} is neither 0 nor 1")
        try:
            session = self._load_static_model(call, node)
        except RUNTIME_ERRORS as error:
            return ExecutionResult(_convert_error(error))
        outputs = {output.name: (output.type, output.shape) for output in session.outputs_meta}
        results = []
        for name in node.output_slots:
            type_text, shape = outputs[name]
            (dtype,) = parse_dtypes([type_text]) or [type_text]
            is_rank_known = outputs[f"{name}_shape"][1] == [len(shape)]
            sizes = tuple([size if isinstance(size, int) and size >= 0 else None for size in shape])
            kind = "Tensor" if is_rank_known else UNKNOWN_KIND
            results.append(OutputValue(node.output_slots[name], kind, dtype, sizes))
        return ExecutionResult(results=results)

    def _load_static_model(self, call: Call, node: Node) -> Any:
        node.declares_shapes = True
        model = models.build_model(node, self.list_size_inputs(call, node))
        models.add_rank_outputs(model, node.output_slots)
        return self._sessions.load_model(model.SerializeToString())

    def list_size_inputs(self, call: Call, node: Node) -> list[str]:
        """Return the names of the inputs of `node` whose values shape inference gets."""
        parameters = self.get_schema(call.operator).parameters
        return list_constant_names(node, [item.name for item in parameters if item.holds_sizes])

    def _execute_node(
        self,
        call: Call,
        inputs: CallInputs,
        config: ExecutionConfig,
        create_session: Callable[[Node], Any],
    ) -> ExecutionResult:
        restart_timeout()
        side = config.guard_pages if self.has_guard_pages else None
        memory = {slot: _InputMemory(buffer, side) for slot, buffer in inputs.items()}
        arrays = {slot: item.array for slot, item in memory.items()}
        result = ExecutionResult()
        try:
            node = self._get_builder(call.operator).build_node(call, arrays)
            if node.definition.is_seeded:
                PYBIND_STATE.set_seed(config.seed)
                result.used_random_generator = True
            set_allocation_poison(0)
            session = create_session(node)
            set_allocation_poison(config.allocation_poison)
            result.results, values = self._run_session(session, node)
            if config.guards_allocations and not _uses_objects(node):
                result.overflowed_allocation = self._find_overflow(session, node, result.results)
            if result.overflowed_allocation:  # to free them would abort the process
                self._overflowed_values.append(values)
        except UnexercisedError as error:
            result.rejection = Rejection(str(error))
        except RUNTIME_ERRORS as error:
            result.rejection = _convert_error(error)
        finally:
            set_allocation_poison(0)
        for slot, item in memory.items():
            result.images[slot] = bytes(item.view)
            if item.guarded and (accessed_side := item.guarded.find_accessed_side()):
                result.page_access = result.page_access or PageAccess(
                    slot, accessed_side == "after"
                )
        return result

    def _run_session(self, session: Any, node: Node) -> tuple[list[OutputValue], Any]:
        """Return the outputs of `session`, and the runtime's values that own their memory."""
        slots = node.output_slots
        if _uses_objects(node):
            feeds = {item.name: item.value for item in node.inputs}
            return [*read_objects(slots, session.run([*slots], feeds, None))], None
        feeds = {item.name: wrap_array(item.value, item.element_type) for item in node.inputs}
        values = session.run_with_ort_values(feeds, [*slots], self._run_options)
        indexed_slots = enumerate(slots.values())
        return [read_tensor(slot, values[index]) for index, slot in indexed_slots], values

    def _find_overflow(self, session: Any, node: Node, outputs: list[OutputValue]) -> str:
        """Run `session` again into buffers like `outputs`, and describe one that it overflows."""
        # The runtime gives an empty output a null pointer, on which a kernel may rely.
        if any(item.values is None or item.dtype == STRING or 0 in item.sizes for item in outputs):
            return ""
        binding = PYBIND_STATE.SessionIOBinding(session)
        feeds = {item.name: wrap_array(item.value, item.element_type) for item in node.inputs}
        for name, value in feeds.items():
            binding.bind_ortvalue_input(name, value)
        buffers, redzone = [], b"\xa5" * _OUTPUT_REDZONE_BYTES
        for name, output in zip(node.output_slots, outputs, strict=True):
            assert output.values is not None
            buffer = bytearray(redzone + bytes(output.values.nbytes) + redzone)
            array = np.ndarray(output.values.shape, output.dtype, buffer, len(redzone))
            value = wrap_array(array, ELEMENT_TYPES[output.dtype])
            binding.bind_ortvalue_output(name, value)
            buffers.append((output, buffer, value))
        try:
            session.run_with_iobinding(binding, self._run_options)
        except RUNTIME_ERRORS:
            return ""  # the shapes of the outputs are random, or differ from the inferred ones
        for output, buffer, _ in buffers:
            if not (buffer.startswith(redzone) and buffer.endswith(redzone)):
                return format_metadata(output)
        return ""


class _InputMemory:
    """A writable copy of a tensor argument, with its redzones or next to guard pages."""

    def __init__(self, buffer: GuardedBuffer, side: str | None) -> None:
        content, start = buffer.image, REDZONE_BYTES
        if side in ("before", "after"):
            content, start = content[start : start + buffer.storage_bytes], 0
        self.guarded = None
        if side:
            self.guarded = GuardedMemory(content, "after" if side == "after" else "before")
        self.view = self.guarded.view if self.guarded else memoryview(bytearray(content))
        self.array = _view_array(buffer, self.view, start)


def _view_array(buffer: GuardedBuffer, memory: Any, start: int = REDZONE_BYTES) -> Array:
    return np.ndarray(buffer.sizes, buffer.dtype, memory, start)


def _uses_objects(node: Node) -> bool:
    """Return whether `node` has a string input or a sequence, which no `OrtValue` can pass."""
    return any(item.slot is None for item in node.inputs) or any(
        not formal.dtypes or formal.is_sequence for formal in node.definition.outputs
    )


def _convert_error(error: Exception) -> Rejection:
    message = str(error)
    if FALLBACK_MESSAGE in message:
        return Rejection(FALLS_BACK)
    message = _SIGNATURE.sub(r"\1 ", _MESSAGE_NOISE.sub("", message), count=1)
    return Rejection(" ".join(message.split()))
