"""A builder for a reproducer that defines no helper function."""

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from opconform.adapters.torch.ops.reproducer_context import ReproducerContext
from opconform.adapters.torch.ops.reproducer_layouts import format_strided_copy
from opconform.conformance.ops.buffers import get_storage_owner
from opconform.conformance.ops.comparison import get_absolute_tolerance, get_named_outputs
from opconform.conformance.ops.contract import ExecutionResult
from opconform.fuzz.operators.calls import INEXACT_DTYPES, Call, Operand, Slot
from opconform.fuzz.outcomes import Failed

_REJECTION_COMMENT = "# rejecting the call is correct"


class NotExpressibleError(Exception):
    """The writer has no reproducer for this case."""


class PlainScript:
    """The lines of a reproducer, and the fields of its `Script`."""

    def __init__(self, context: ReproducerContext, failure: Failed) -> None:
        self.backend, self.arguments = context.backend, context.arguments
        self.operator, self.failure = context.arguments.operator, failure
        self.imports: list[str] = []
        self.lines: list[str] = []
        self.variables: dict[Slot, str] = {}
        self.detects_memory_error = False
        self.error_pattern = ""

    def add_lines(self, *lines: str) -> None:
        self.lines += lines

    def define_variable(self, name: str, expression: str) -> str:
        """Assign `expression` to a new variable that is named after `name`, and return that."""
        variable = self.arguments.allocate_name((name, -1))
        self.add_lines(f"{variable} = {expression}")
        return variable

    def define_tensor(
        self, slot: Slot, operand: Operand, has_layout: bool = True, requires_grad: bool = False
    ) -> str:
        """Define a new variable for `operand`, which is contiguous unless `has_layout` is set."""
        variable = self.arguments.allocate_name(slot)
        self.add_lines(f"{variable} = {self.arguments.format_values(operand)}")
        if has_layout and operand.layout:
            self.add_lines(f"{variable} = {self.format_copy(variable, operand)}")
        if requires_grad:
            self.lines[-1] += ".requires_grad_()"
        return variable

    def define_tensors(
        self,
        call: Call,
        contiguous_slots: Collection[Slot] = (),
        gradient_slots: Collection[Slot] = (),
    ) -> None:
        """Define `variables` for `call`. Arguments that share a storage share a variable."""
        for slot, operand in call.operands.items():
            if owner := get_storage_owner(call, slot):
                self.variables[slot] = self.variables[owner]
            else:
                self.variables[slot] = self.define_tensor(
                    slot, operand, slot not in contiguous_slots, slot in gradient_slots
                )

    def format_call(self, call: Call, overrides: Mapping[Slot, str] | None = None) -> str:
        """Return `call` on `variables`, or on the expressions that `overrides` has for a slot."""
        expressions = {**self.variables, **(overrides or {})}
        return f"op({self.arguments.format_arguments(call, lambda slot, _: expressions[slot])})"

    def format_copy(self, variable: str, operand: Operand) -> str:
        """Return an expression that copies the contiguous `variable` to the layout of `operand`."""
        return format_strided_copy(variable, operand, self.arguments.device)

    def format_cpu_call(self, call: Call, copies: Mapping[Slot, str]) -> str:
        """Return `call` on the CPU tensors in `copies`, with the CPU for each device argument."""
        device, self.arguments.device = self.arguments.device, "cpu"
        try:
            return self.format_call(call, copies)
        finally:
            self.arguments.device = device

    @staticmethod
    def format_tuple(items: Sequence[str]) -> str:
        return items[0] if len(items) == 1 else f"({', '.join(items)})"

    def format_opcheck(self, call: Call, test_name: str) -> str:
        """Return a call of `torch.library.opcheck` that runs only `test_name`."""
        args, kwargs = self.arguments.build_arguments(call, lambda slot, _: self.variables[slot])
        arguments = f"{tuple(args)}, {kwargs}" if kwargs else str(tuple(args))
        return f"torch.library.opcheck(op, {arguments}, test_utils={test_name!r})"

    def format_result(self, variable: str, slot: tuple[int, int]) -> str:
        """Return the expression for the output in `slot`, if `variable` holds all the results."""
        result = f"{variable}[{slot[0]}]" if len(self.operator.results) > 1 else variable
        return f"{result}[{slot[1]}]" if slot[1] >= 0 else result

    def add_suppressed(self, *statements: str) -> None:
        """Add `statements`, which may raise any exception."""
        self.add_lines(f"with contextlib.suppress(Exception):  {_REJECTION_COMMENT}")
        self.add_lines(*(f"    {statement}" for statement in statements))

    def add_rejectable(self, *statements: str) -> None:
        """Add `statements`. The script exits with status 0 if they raise an exception."""
        self.add_lines("try:", *(f"    {statement}" for statement in statements))
        self.add_lines("except Exception:", f"    raise SystemExit  {_REJECTION_COMMENT}")

    def list_seeding(self, result: ExecutionResult) -> list[str]:
        """Return the statements that must precede a call with `result` to make it repeatable."""
        is_random = result.used_random_generator or self.operator.is_seeded
        return ["torch.manual_seed(0)"] if is_random else []

    def add_comparison(
        self, call: Call, result: ExecutionResult, actual: str, expected: str
    ) -> None:
        """Assert that `actual` is close to `expected`, at the tolerance of `result`."""
        options = f"rtol=0, atol={get_absolute_tolerance(call, result):.2g}"
        if any(
            np.isnan(output.values).any()
            for output in get_named_outputs(result).values()
            if output.values is not None and output.dtype in INEXACT_DTYPES
        ):
            options += ", equal_nan=True"
        is_tensor = [output.kind for output in get_named_outputs(result).values()] == ["Tensor"]
        is_list = any(parameter.is_list for parameter in self.operator.results)
        if self.arguments.device != "cpu" and is_tensor and actual.isidentifier() and not is_list:
            actual, expected = f"{actual}.cpu()", f"{expected}.cpu()"
        if any(output.dtype.startswith("float8") for output in get_named_outputs(result).values()):
            # `assert_close` raises an error for any tolerance on an 8-bit float.
            convert = "torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.double, {})"
            actual, expected = convert.format(actual), convert.format(expected)
        self.add_lines(f"torch.testing.assert_close({actual}, {expected}, {options})")


PlainWriter = Callable[[PlainScript], None]
"""Fills an empty script, or raises `NotExpressibleError`."""
