"""The PyTorch operator backend, which calls operators on tensors between redzones."""

import os
import random
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from msgspec import Struct

from opconform.adapters.heap_check import format_heap_check
from opconform.adapters.locations import CaseFunction
from opconform.adapters.torch.ops import (
    device_memory,
    devices,
    fakes,
    handles,
    introspection,
    locations,
    recording,
    runtime_api,
    tensors,
    tracing,
)
from opconform.adapters.torch.ops.autograd_methods import AutogradMethods
from opconform.adapters.torch.ops.factory import (
    TARGET_NAME,
)
from opconform.adapters.torch.ops.launch_methods import LaunchMethods
from opconform.adapters.torch.ops.reproducers import ReproducerWriter
from opconform.adapters.torch.triton.session import LaunchMonitor
from opconform.conformance.ops.buffers import build_inputs
from opconform.conformance.ops.contract import (
    CallInputs,
    ExecutionConfig,
    ExecutionResult,
    Rejection,
)
from opconform.fuzz.operators.calls import Call, LayoutKind, OperatorSchema, Slot
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.outcomes import Failed
from opconform.fuzz.rule import InapplicableError, Rule, UnexercisedError
from opconform.fuzz.workers.heartbeat import restart_timeout
from opconform.fuzz.workers.scripts import Script
from opconform.reports.errors import UsageError
from opconform.reports.model import SourceLocation

_CUDA_ERROR_ASSERT = 710
_HAS_OVERLAP = 1
_COMPILER_GRACE_SECONDS = 20


class DeviceFaultError(Exception):
    """A memory fault on a device: the equivalent of a segmentation fault."""


class _ZeroingMode(runtime_api.RedzoneMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = op(*args, **kwargs or {})
        if "empty" in op._schema.name and output.layout is torch.strided and not output.is_meta:
            if output.is_cpu:
                output.untyped_storage().fill_(0)
            elif torch._debug_has_internal_overlap(output) != _HAS_OVERLAP:
                output.copy_(torch.zeros(output.shape, dtype=output.dtype))
        return output


class _RandomDetectionMode(runtime_api.RedzoneMode):
    has_used_generator = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.initial_seed() != runtime_api.MODULE_SEED:  # initial weights are always the same
            self.has_used_generator |= torch.Tag.nondeterministic_seeded in op.tags
        return op(*args, **kwargs or {})


class LoadedBackend(Struct):
    """What the backends of all workers share."""

    device: str
    scratch_directory: str
    operators: list[str]
    import_lines: list[str]
    """The lines of a reproducer that import the operators."""
    schemas: dict[str, OperatorSchema] = {}
    """Those of `operators`, and of their references."""
    expressions: dict[str, str] = {}
    """For each plain callable, the source text of the function that executes it."""
    callable_imports: dict[str, list[str]] = {}
    """For each plain callable, those of `import_lines` that it needs."""
    examples: list[Call] = []
    example_files: tuple[str, ...] = ()
    """Files of examples that are yet to be run, in `start_directory`."""
    start_directory: Path = Path()


class TorchBackend(AutogradMethods, LaunchMethods):
    name = TARGET_NAME
    supported_layouts: frozenset[LayoutKind] = frozenset(get_args(LayoutKind))
    library_pattern = introspection.LIBRARY_PATTERN
    version = str(torch.__version__).partition("+")[0]

    def __init__(self, loaded: LoadedBackend) -> None:
        self._loaded, self._device = loaded, loaded.device
        self._dispatch_key = devices.get_dispatch_key(self._device)
        self.variant = "" if self._device == "cpu" else devices.get_device_type(self._device)
        self.has_lost_device = False
        self.has_guard_pages = self._device == "cpu"
        self._initial_states: list[bytes] = []
        self._fakes = fakes.FakeExecutor(self._device)
        os.chdir(tempfile.mkdtemp(dir=loaded.scratch_directory))

    def list_operators(self) -> list[OperatorSchema]:
        return [*map(self.get_schema, self._loaded.operators)]

    def list_examples(self) -> list[Call]:
        loaded = self._loaded
        os.chdir(loaded.start_directory)
        calls = (
            loaded.examples + recording.load_examples(loaded.example_files, loaded.operators).calls
        )
        return [self.get_schema(call.operator).order_arguments(call) for call in calls]

    def get_schema(self, operator: str) -> OperatorSchema:
        if operator not in self._loaded.schemas:  # a stored case must not call any other
            raise UsageError(f"{operator} is not one of the operators that are being checked")
        return self._loaded.schemas[operator]

    def raised_by_runtime(self, error: Exception) -> bool:
        return isinstance(error, DeviceFaultError)

    def list_reproducers(self, cases: Sequence[OperatorCase], failure: Failed) -> list[Script]:
        loaded = self._loaded
        import_lines = loaded.callable_imports.get(cases[-1].call.operator, loaded.import_lines)
        writer = ReproducerWriter(self, self._device, import_lines, loaded.expressions)
        return list(writer.list_scripts(cases, failure))

    def locate_failure(
        self, rule: Rule[Any], case: OperatorCase, failure: Failed, run_case: CaseFunction | None
    ) -> SourceLocation | None:
        def execute_call() -> None:
            self.execute_call(case.call, build_inputs(case.call), ExecutionConfig())

        operator = self.get_schema(case.call.operator)
        return locations.locate_failing_line(failure, run_case) or locations.locate_operator(
            operator, rule.id, self._dispatch_key, execute_call if run_case else None
        )

    def format_heap_check(self) -> str:
        return format_heap_check()

    def execute_call(
        self, call: Call, inputs: CallInputs, config: ExecutionConfig
    ) -> ExecutionResult:
        return self._start_call(call, inputs, config)()

    def probe_call(self, call: Call) -> tuple[ExecutionResult, str]:
        """Execute `call`, and also return any evidence that it is invalid although accepted."""
        config = ExecutionConfig(traces_coverage=True, guard_pages="around")
        inputs = build_inputs(call)
        result = self._start_call(call, inputs, config, reports_unread=True)()
        if result.kernel_error and result.kernel_error.kind != "race":
            return result, result.kernel_error.description
        if not (result.rejection or self._unread_argument):
            guarded = self.execute_call(call, inputs, ExecutionConfig(guard_pages="after"))
            return result, f"{access.slot[0]} is too small" if (
                access := guarded.page_access
            ) else ""
        return result, f"{self._unread_argument} is too large"

    def execute_calls(self, calls: Sequence[tuple[Call, CallInputs]]) -> list[ExecutionResult]:
        readers = [self._start_call(call, inputs, ExecutionConfig()) for call, inputs in calls]
        return [read_result() for read_result in readers]

    def convert_arguments(self, call: Call, inputs: CallInputs) -> dict[str, Any]:
        """Return the arguments of `call` by name, as the kernel would get them."""
        operator = self.get_schema(call.operator)
        # The built-in preconditions call operators that a device may lack.
        device = "cpu" if call.operator.startswith("aten::") else self._device
        convert = tensors.make_converter(tensors.build_input_tensors(inputs, device), device)
        positional, keywords = tensors.build_arguments(operator, call, convert)
        names = [parameter.name for parameter in operator.parameters]
        return dict(zip(names, positional, strict=False)) | keywords

    def execute_fake(self, call: Call, inputs: CallInputs, is_symbolic: bool) -> ExecutionResult:
        restart_timeout(_COMPILER_GRACE_SECONDS if is_symbolic else 0)
        return self._fakes.execute_call(self.get_schema(call.operator), call, inputs, is_symbolic)

    def execute_with_backward(
        self, call: Call, inputs: CallInputs, slots: Sequence[Slot], is_traced: bool
    ) -> ExecutionResult:
        with self._use_device(call) as operator:
            restart_timeout(_COMPILER_GRACE_SECONDS if is_traced else 0)
            return tracing.run_with_backward(operator, call, inputs, slots, is_traced, self._device)

    @contextmanager
    def _use_device(
        self, call: Call, monitor: LaunchMonitor | None = None
    ) -> Iterator[OperatorSchema]:
        operator, monitor = self._prepare_call(call, 0), monitor or LaunchMonitor()
        try:
            with monitor:
                yield operator
        finally:
            self._synchronize()
            self._kernel_error = monitor.error
        if monitor.unsupported_reason:
            raise InapplicableError(monitor.unsupported_reason)

    def warm_up(self) -> None:
        """Initialize the device. A worker that only forks does not call this, so never uses it."""
        if self._initial_states:
            return
        if self._device != "cpu":
            devices.select_device(self._device)
            torch.zeros(1, dtype=torch.float32).to(self._device)
        devices.seed_generators(self._device, 0)
        self._initial_states = devices.read_generator_states(self._device)
        if runtime_api.MALLOPT:
            runtime_api.MALLOPT(runtime_api.M_PERTURB, 0xFF)  # new memory then holds zeros

    def _prepare_call(self, call: Call, seed: int) -> OperatorSchema:
        restart_timeout()
        if self.has_lost_device:
            raise UnexercisedError("a device-side assertion has made the device unusable")
        if not self._initial_states:
            self.warm_up()
        devices.seed_generators(self._device, seed)
        operator = self.get_schema(call.operator)
        # On a device, a composite operator may reach a Python kernel.
        if operator.is_seeded and (operator.has_python_kernel or self._device != "cpu"):
            random.seed(seed)
            np.random.seed(seed)
        return operator

    def _synchronize(self) -> Exception | None:
        """Wait for the device. Return a device-side assertion, and raise any other device error.

        After either, this process cannot use the device.
        """
        try:
            devices.synchronize_device(self._device)
        except RuntimeError as error:
            self.has_lost_device = True
            if getattr(error, "error_code", None) != _CUDA_ERROR_ASSERT:
                raise DeviceFaultError(str(error).partition("\n")[0]) from None
            return error
        return None

    def _start_call(
        self, call: Call, inputs: CallInputs, config: ExecutionConfig, reports_unread: bool = False
    ) -> Callable[[], ExecutionResult]:
        """Execute `call`, and return a function that reads its result."""
        operator = self._prepare_call(call, config.seed)
        function = handles.get_function(call.operator)
        guarded = None
        if config.guard_pages and self.has_guard_pages:
            guarded = tensors.GuardedTensors(config.guard_pages)
        try:
            buffers = tensors.build_tensors(inputs, self._device, guarded)
        except device_memory.TransferError as error:
            return partial(ExecutionResult, Rejection(str(error), is_not_implemented=True))
        arguments = {slot: tensor for slot, (tensor, _) in buffers.items()}
        reads_outputs = config.guard_pages not in ("before", "after")
        geometries = [*map(tensors.get_geometry, arguments.values())] if reads_outputs else []
        positional, keywords = tensors.build_arguments(
            operator, call, tensors.make_converter(arguments, self._device)
        )
        tracer = (
            introspection.CoverageTracer()
            if config.traces_coverage and operator.has_python_kernel
            else None
        )
        redzones = None
        if config.guards_allocations and device_memory.transfers[self._device] == "sliced":
            redzones = runtime_api.RedzoneMode(config.allocation_poison)
        detector = _RandomDetectionMode(0) if config.detects_random else None
        if mode := redzones or detector:
            function = partial(mode.call_kernel, function, self._dispatch_key)
        elif config.zeroes_allocations and not (
            self._dispatch_key == "CPU" and runtime_api.MALLOPT
        ):
            function = partial(_ZeroingMode(0).call_kernel, function, self._dispatch_key)
        returned, failure = None, None
        monitor = LaunchMonitor(poison=config.allocation_poison)
        monitor.tracks_reads = reports_unread
        with (
            runtime_api.poison_allocations(config.allocation_poison)
            if config.allocation_poison
            else nullcontext()
        ):
            try:
                with monitor, tracer or nullcontext():
                    returned = function(*positional, **keywords)
            except RecursionError:
                raise
            except Exception as error:
                failure = error
        result = ExecutionResult(kernel_error=monitor.error)
        if reports_unread:
            unread = (
                slot
                for slot, tensor in arguments.items()
                if monitor.count_unread_elements(tensor) and tensor.is_floating_point()
            )
            self._unread_argument = next(unread, ("", -1))[0]
        if failure := self._synchronize() or failure:
            result.rejection = introspection.classify_error(
                failure, operator.has_python_kernel, bool(tracer and tracer.has_entered)
            )
        del failure  # its traceback refers to this frame, and the cycle would keep the tensors
        if monitor.unsupported_reason:
            result.rejection = Rejection(monitor.unsupported_reason)
        if tracer:
            result.trace = tracer.get_trace()
        if redzones and not self.has_lost_device:
            result.overflowed_allocation = redzones.find_overflow()
        if guarded:
            result.page_access = guarded.find_access()
        if result.rejection or redzones or not reads_outputs:
            return lambda: result
        outputs = dict(tensors.flatten_results(operator, returned))
        states = devices.read_generator_states(self._device)
        result.used_random_generator = states != self._initial_states or bool(
            detector and detector.has_used_generator
        )
        result.resized = [
            slot
            for (slot, tensor), geometry in zip(arguments.items(), geometries, strict=True)
            if tensors.get_geometry(tensor) != geometry
        ]
        return partial(_read_outputs, result, operator, buffers, outputs)


def _read_outputs(
    result: ExecutionResult,
    operator: OperatorSchema,
    buffers: Mapping[Slot, Any],
    outputs: Mapping[Any, Any],
) -> ExecutionResult:
    arguments = {slot: tensor for slot, (tensor, _) in buffers.items()}
    read_output = partial(
        tensors.read_output, input_size=sum(tensor.numel() for tensor in arguments.values())
    )
    result.results = tensors.describe_results(outputs, arguments, read_output)
    for slot, (tensor, read_image) in buffers.items():
        result.images[slot] = read_image()
        if operator.reports_write(slot[0]):
            result.written[slot] = read_output((0, -1), tensor)
    return result
