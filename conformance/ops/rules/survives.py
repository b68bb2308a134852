"""`ops.survives`: no call crashes or hangs. Its cases are those of the input search."""

from collections.abc import Iterator

from opconform.conformance.ops.buffers import execute_call
from opconform.conformance.ops.contract import OperatorBackend, Rejection
from opconform.conformance.ops.rule import define_operator_rule
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.rule import MismatchError

ACCEPTED = "accepted"
REJECTED = "refused"
"""The label, under any rule, of a call that the operator rejects cleanly."""


class SurvivalCase(OperatorCase, frozen=True):
    def verify(self, backend: OperatorBackend) -> Iterator[str]:
        rejection = execute_call(backend, self.call).rejection
        check_rejection(rejection)
        yield REJECTED if rejection else ACCEPTED


def check_rejection(rejection: Rejection | None) -> None:
    """Raise `MismatchError` if `rejection` is an error that no correct kernel raises."""
    if rejection and rejection.defect:
        raise MismatchError(rejection.defect, "a result, or a clean rejection", rejection.message)


RULE = define_operator_rule(
    "survives",
    SurvivalCase,
    None,
    statement="No input crashes the operator, hangs it, or reaches an undefined name or attribute.",
    rests_on="`TORCH_CHECK` in c10/util/Exception.h",
    report_order=0,
)
