"""The source fragments that the reproducers of several rules share."""

from functools import partial
from typing import NamedTuple

from opconform.adapters.torch.ops.devices import get_dispatch_key
from opconform.adapters.torch.ops.reproducer_arguments import ArgumentWriter, OperandFormatter
from opconform.conformance.ops.buffers import execute_call
from opconform.conformance.ops.comparison import get_absolute_tolerance
from opconform.conformance.ops.contract import OperatorBackend
from opconform.fuzz.operators.calls import Call
from opconform.fuzz.outcomes import DIED, HUNG
from opconform.fuzz.workers.forked import run_isolated

NO_POISON = -1
_DEFAULT_TOLERANCE = 1e-3


class ReproducerContext(NamedTuple):
    backend: OperatorBackend
    arguments: ArgumentWriter
    what: str
    """The aspect that has failed."""

    @property
    def is_fatal(self) -> bool:
        """Whether the call crashes or hangs, so that a writer must not run it."""
        return self.what in (DIED, HUNG)

    @property
    def dispatch_key(self) -> str:
        return get_dispatch_key(self.arguments.device)

    def format_call(
        self, call: Call, format_operand: OperandFormatter | None = None, only_results: bool = False
    ) -> str:
        """Return an expression that makes `call`, and exits successfully if that is rejected.

        Its value includes the arguments that the operator writes, unless `only_results` is set.
        """
        has_writes = any(parameter.is_written for parameter in self.arguments.operator.parameters)
        function = "call_and_collect_tensors" if has_writes and not only_results else "call_or_exit"
        arguments = self.arguments.format_arguments(call, format_operand)
        return f"{function}(op, {arguments})" if arguments else f"{function}(op)"

    def format_suppressed_call(self, call: Call) -> str:
        arguments = self.arguments.format_arguments(call)
        return f"with contextlib.suppress(Exception):\n    op({arguments})"

    def format_comparison(
        self, call: Call, actual: str = "actual", is_isolated: bool = False
    ) -> str:
        """Return an assertion that `actual` is close to `expected`, at the tolerance of `call`.

        With `is_isolated`, `call` is run in a child process to measure that tolerance.
        """
        if self.is_fatal:
            tolerance = _DEFAULT_TOLERANCE
        elif is_isolated:
            tolerance = run_isolated(partial(_measure_tolerance, call), self.backend)
        else:
            tolerance = _measure_tolerance(call, self.backend)
        options = f"rtol=0, atol={tolerance:.2g}, equal_nan=True"
        return f"torch.testing.assert_close({actual}, expected, {options})"

    def format_variables(self, call: Call, argument: str | None = None) -> str:
        """Return the variables of the tensors of `call`, or of its `argument`, with commas."""
        return ", ".join(
            self.arguments.declare_variable(slot, operand)
            for slot, operand in call.operands.items()
            if argument in (None, slot[0])
        )


def _measure_tolerance(call: Call, backend: OperatorBackend) -> float:
    return get_absolute_tolerance(call, execute_call(backend, call))
