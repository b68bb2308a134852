"""The operator backend, which calls ExecuTorch's kernels through its registry."""

from collections.abc import Sequence

from msgspec import Struct

from opconform.adapters.executorch.ops.causes import describe_cause
from opconform.adapters.executorch.ops.execution import KernelExecutor
from opconform.adapters.executorch.ops.factory import TARGET_NAME
from opconform.adapters.executorch.ops.reachability import describe_reachability
from opconform.adapters.executorch.ops.reproducers import write_reproducer
from opconform.adapters.executorch.ops.scenarios import find_scenario
from opconform.adapters.executorch.ops.signatures import KernelSignature
from opconform.adapters.executorch.ops.specification import Specification
from opconform.adapters.executorch.ops.stack import StackValue, UnrepresentableError, build_stack
from opconform.adapters.executorch.sources.loading import KernelSources
from opconform.adapters.torch.ops import recording
from opconform.conformance.ops.contract import (
    CallInputs,
    ExecutionConfig,
    ExecutionResult,
    OutputPlan,
    Rejection,
)
from opconform.fuzz.operators.calls import Call, LayoutKind, OperatorSchema
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.outcomes import HUNG, CaughtCrashError, Diagnosis, Failed
from opconform.fuzz.workers.heartbeat import restart_timeout
from opconform.reports.errors import UsageError

SUPPORTED_LAYOUTS: frozenset[LayoutKind] = frozenset(("permuted", "channels-last"))


class LoadedKernels(Struct):
    """What the backends of all workers share."""

    sources: KernelSources
    executor: KernelExecutor
    registered_names: list[str]
    signatures: dict[str, KernelSignature]
    """Those of the selected kernels that have a schema."""
    operators: list[OperatorSchema]
    references: list[OperatorSchema]
    rejects_by_assertion: bool
    is_sanitized: bool
    example_files: tuple[str, ...]


class ExecuTorchBackend:
    name = TARGET_NAME
    supported_layouts = SUPPORTED_LAYOUTS
    has_guard_pages = True

    def __init__(self, loaded: LoadedKernels) -> None:
        self.loaded = loaded
        self.version = loaded.sources.package.version
        self._schemas = {schema.name: schema for schema in (*loaded.operators, *loaded.references)}
        self._specification = Specification(
            {
                operator.reference: loaded.signatures[operator.name].counterpart
                for operator in loaded.operators
                if operator.reference
            }
        )

    def warm_up(self) -> None:
        """The fork server has done all of the set-up."""

    def list_operators(self) -> list[OperatorSchema]:
        return self.loaded.operators

    def list_examples(self) -> list[Call]:
        """Return the calls of the kernels' counterparts that the example files make."""
        kernel_names = {
            signature.counterpart.name(): name
            for name, signature in self.loaded.signatures.items()
            if signature.counterpart
        }
        calls = recording.load_examples(self.loaded.example_files, kernel_names).calls
        return [
            self.get_schema(kernel_names[call.operator]).order_arguments(call) for call in calls
        ]

    def get_schema(self, operator: str) -> OperatorSchema:
        if operator not in self._schemas:  # a stored case must not call any other
            raise UsageError(f"{operator} is not one of the operators that are being checked")
        return self._schemas[operator]

    def execute_calls(self, calls: Sequence[tuple[Call, CallInputs]]) -> list[ExecutionResult]:
        return [self.execute_call(call, inputs, ExecutionConfig()) for call, inputs in calls]

    def execute_call(
        self, call: Call, inputs: CallInputs, config: ExecutionConfig
    ) -> ExecutionResult:
        restart_timeout()
        schema = self.get_schema(call.operator)
        if not (signature := self.loaded.signatures.get(call.operator)):
            if config.allocation_poison:
                return self._specification.execute_call(schema, call, inputs, config)
            return self._specification.get_result(schema, call, inputs)
        try:
            stack = self.build_stack(call, inputs, config.outputs)
            if isinstance(stack, Rejection):
                return ExecutionResult(stack)
            result = self.loaded.executor.execute_kernel(signature, stack, inputs, config)
        except UnrepresentableError as error:
            return ExecutionResult(Rejection(str(error), is_not_implemented=True))
        except CaughtCrashError as error:
            if not error.is_abort:
                raise
            if self.loaded.rejects_by_assertion:
                return ExecutionResult(Rejection(str(error)))
            if schema.has_specification and config.outputs is None:
                raise
            # Nothing shows that the call is valid, and the assertion says that it is not.
            return ExecutionResult(Rejection(str(error), abort_site=error.site))
        if schema.is_seeded and self._draws_random_numbers(schema, call, inputs):
            result.used_random_generator = True
            for output in result.results:  # a kernel has no seed to set, so they never repeat
                output.values = None
        return result

    def _draws_random_numbers(self, schema: OperatorSchema, call: Call, inputs: CallInputs) -> bool:
        reference = self.get_schema(schema.reference)
        return self._specification.get_result(reference, call, inputs).used_random_generator

    def repro(self, cases: Sequence[OperatorCase], what: str) -> str:
        # No case is running, so no timeout would end a hang, and a sanitizer would end the worker.
        is_repeatable = len(cases) == 1 and what != HUNG and not self.loaded.is_sanitized
        scenario = find_scenario(self, cases[-1]) if is_repeatable else None
        if not scenario:
            return ""
        return write_reproducer(scenario, self.loaded.sources, self.loaded.rejects_by_assertion)

    def diagnose_failure(self, rule_id: str, case: OperatorCase, failure: Failed) -> Diagnosis:
        reachability = describe_reachability(self, case, failure)
        # Export takes dim orders from strides, which dims of size 1 make ambiguous.
        has_layout = any(operand.layout for operand in case.call.operands.values())
        may_differ = has_layout and reachability.startswith("no")
        return Diagnosis(describe_cause(case, failure), reachability, may_differ)

    def build_stack(
        self, call: Call, inputs: CallInputs, plans: Sequence[OutputPlan] | None
    ) -> list[StackValue] | Rejection:
        """Return the kernel's arguments. Without `plans`, the specification may reject `call`."""
        if plans is None and (reference := self.get_schema(call.operator).reference):
            planned = self._specification.get_plans(self.get_schema(reference), call, inputs)
            if isinstance(planned, Rejection):
                return planned
            plans = planned
        return build_stack(self.loaded.signatures[call.operator], call, inputs, plans)
