"""`--reference cpu`: the same operator on the CPU is the specification of a device's kernel."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from opconform.adapters.torch.ops import schemas
from opconform.adapters.torch.ops.backend import LoadedBackend, TorchBackend
from opconform.conformance.ops.buffers import describe_out_of_bounds_write
from opconform.conformance.ops.contract import (
    BackwardConfig,
    BackwardResult,
    CallInputs,
    ExecutionConfig,
    ExecutionResult,
    Gradients,
    GuardedBuffer,
    Rejection,
)
from opconform.fuzz.operators.calls import Call, OperatorSchema, Slot
from opconform.reports.errors import UsageError

CPU_REFERENCE = "cpu"
_NAME_PREFIX = "CPU reference of "


def add_references(operators: Sequence[OperatorSchema]) -> list[OperatorSchema]:
    """Return `operators` with their `reference` set, followed by the schemas of the references."""
    updated, references = [], []
    for operator in operators:
        on_cpu = schemas.build_schema(operator.name, "CPU") if operator.is_registered else operator
        if not on_cpu.unsupported_reason:
            references.append(replace(on_cpu, name=_NAME_PREFIX + operator.name))
            operator = replace(operator, reference=references[-1].name, has_specification=True)
        updated.append(operator)
    if not references:
        raise UsageError("--reference cpu: none of the selected operators has a kernel for the CPU")
    return updated + references


class ComparingBackend(TorchBackend):
    """Executes the calls of a reference in a second backend, whose device is the CPU."""

    _last_valid_call: Call | None = None

    def __init__(self, loaded: LoadedBackend) -> None:
        super().__init__(loaded)
        cpu_schemas = {
            name: replace(loaded.schemas[operator.reference], name=name)
            for name, operator in loaded.schemas.items()
            if operator.reference
        }
        self._cpu_backend = TorchBackend(replace(loaded, device="cpu", schemas=cpu_schemas))

    def execute_call(
        self, call: Call, inputs: CallInputs, config: ExecutionConfig
    ) -> ExecutionResult:
        if cpu_call := _find_cpu_call(call):
            return self._cpu_backend.execute_call(cpu_call, inputs, config)
        result = super().execute_call(call, inputs, config)
        if result.rejection or _has_memory_error(inputs, result):
            return result
        rejection = self._find_cpu_rejection(call, inputs)
        return ExecutionResult(rejection, trace=result.trace) if rejection else result

    def _find_cpu_rejection(self, call: Call, inputs: CallInputs) -> Rejection | None:
        """Return the error by which the CPU shows that `call` is invalid, so no rule may use it."""
        if call == self._last_valid_call or not self.get_schema(call.operator).reference:
            return None
        rejection = self._cpu_backend.execute_call(call, inputs, ExecutionConfig()).rejection
        # A device may have kernels for more dtypes than the CPU.
        if rejection and not rejection.is_not_implemented:
            return Rejection(rejection.message)
        self._last_valid_call = call
        return None

    def differentiate(
        self,
        call: Call,
        inputs: CallInputs,
        slots: Sequence[Slot],
        weights: Mapping[int, GuardedBuffer],
    ) -> Gradients:
        if cpu_call := _find_cpu_call(call):
            return self._cpu_backend.differentiate(cpu_call, inputs, slots, weights)
        return super().differentiate(call, inputs, slots, weights)

    def inspect_backward(
        self,
        call: Call,
        inputs: CallInputs,
        slots: Sequence[Slot],
        weights: Mapping[int, GuardedBuffer],
        config: BackwardConfig,
    ) -> BackwardResult:
        if cpu_call := _find_cpu_call(call):
            return self._cpu_backend.inspect_backward(cpu_call, inputs, slots, weights, config)
        return super().inspect_backward(call, inputs, slots, weights, config)


def _has_memory_error(inputs: CallInputs, result: ExecutionResult) -> bool:
    """Return whether `result` shows an out-of-bounds write, a fault even for an invalid call."""
    return bool(result.overflowed_allocation) or any(
        slot not in result.resized and describe_out_of_bounds_write(inputs[slot], image)
        for slot, image in result.images.items()
    )


def _find_cpu_call(call: Call) -> Call | None:
    """Return the call of the operator itself, if `call` is one of its reference."""
    name = call.operator.removeprefix(_NAME_PREFIX)
    return None if name == call.operator else Call(name, call.arguments)
