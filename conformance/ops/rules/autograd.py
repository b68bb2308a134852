"""`ops.autograd`: an operator with differentiable results has an autograd kernel."""

from collections.abc import Iterator

from opconform.conformance.ops.buffers import build_inputs
from opconform.conformance.ops.contract import OperatorBackend
from opconform.conformance.ops.rule import define_operator_rule
from opconform.conformance.ops.rules.fake import NO_FAKE_KERNEL
from opconform.conformance.ops.rules.gradient import list_inexact_slots
from opconform.conformance.ops.rules.trace import can_be_traced
from opconform.conformance.ops.snapshot import CorpusSnapshot
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.rule import InapplicableError, MismatchError

REGISTRATION = "registration"
_NO_INEXACT_TENSOR = "it takes no floating-point tensor"
_CASE_COUNT = 40


class AutogradCase(OperatorCase, frozen=True):
    def verify(self, backend: OperatorBackend) -> Iterator[str]:
        call, slots = self.call, list_inexact_slots(self.call)
        if not slots:
            raise InapplicableError(_NO_INEXACT_TENSOR)
        if backend.get_schema(call.operator).has_autograd_kernel:
            yield "registered"
            return
        differentiation = backend.inspect_autograd(call, build_inputs(call), slots)
        if differentiation == "none":
            yield "not differentiable"
            return
        # Eager autograd records the kernel's operations, and only a compiler loses them.
        if differentiation == "recorded" and not can_be_traced(backend, call):
            raise InapplicableError(NO_FAKE_KERNEL)
        raise MismatchError(
            REGISTRATION,
            "an autograd kernel, or results that need no gradient",
            "results that are differentiable only eagerly, so a compiler drops their gradient. "
            "Register a backward, or run the kernel without recording gradients",
        )


def derive_cases(snapshot: CorpusSnapshot) -> Iterator[AutogradCase]:
    calls = list(filter(list_inexact_slots, snapshot.accepted))
    count = 1 if snapshot.operator.has_autograd_kernel else _CASE_COUNT
    yield from map(AutogradCase, filter(list_inexact_slots, snapshot.examples))
    yield from map(AutogradCase, snapshot.select_covering_calls(calls, count, count))


RULE = define_operator_rule(
    "autograd",
    AutogradCase,
    derive_cases,
    statement="An operator whose results are differentiable has a kernel for autograd.",
    rests_on="`torch.library.opcheck`, on autograd registration",
    needs=("inspect_autograd",),
    no_case_reason=_NO_INEXACT_TENSOR,
    needs_registration=True,
    report_order=9,
)
