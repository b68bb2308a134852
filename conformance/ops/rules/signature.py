"""`ops.signature`: a Python kernel binds every call that its schema allows."""

from collections.abc import Iterator
from typing import NamedTuple

from opconform.conformance.ops.contract import ExecutionResult, OperatorBackend
from opconform.conformance.ops.rule import define_operator_rule
from opconform.conformance.ops.rules.schema import execute_with_coverage
from opconform.conformance.ops.rules.survives import REJECTED
from opconform.conformance.ops.snapshot import CorpusSnapshot
from opconform.fuzz.operators.calls import OperatorSchema
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.rule import InapplicableError, MismatchError

BINDING = "binding"
DEFAULT = "default"


class WrongDefault(NamedTuple):
    name: str
    expected: object
    actual: object


class SignatureCase(OperatorCase, frozen=True):
    def verify(self, backend: OperatorBackend) -> Iterator[str]:
        operator = backend.get_schema(self.call.operator)
        if not operator.has_python_kernel:
            raise InapplicableError("its kernel is not a Python function")
        result = execute_with_coverage(backend, self.call)
        if result.rejection and result.rejection.stage == "binding":
            raise MismatchError(BINDING, "the kernel to be entered", result.rejection.message)
        if default := self.find_wrong_default(operator, result):
            expected = (
                f"the kernel to get {default.name}={default.expected!r}, the schema's default"
            )
            raise MismatchError(DEFAULT, expected, f"its own default, {default.actual!r}")
        yield REJECTED if result.rejection else "bound"

    def find_wrong_default(
        self, operator: OperatorSchema, result: ExecutionResult
    ) -> WrongDefault | None:
        """Return a parameter whose default in the kernel differs from that in the schema.

        The dispatcher omits a trailing argument that equals the schema's default, so the kernel
        then gets its own.
        """
        for parameter in operator.parameters:
            expected = self.call.arguments.get(parameter.name, parameter.default)
            actual = result.trace.bound_arguments.get(parameter.name, expected)
            # A kernel may represent None as a number, or a list of one value as that value.
            if expected in (None, ()) or isinstance(expected, tuple) != isinstance(actual, tuple):
                continue
            if expected == parameter.default != actual:
                return WrongDefault(parameter.name, expected, actual)
        return None


def derive_cases(snapshot: CorpusSnapshot) -> Iterator[SignatureCase]:
    """Yield one accepted call for each set of omitted arguments."""
    names = [parameter.name for parameter in snapshot.operator.parameters if parameter.has_default]
    calls_by_presence = {
        tuple(name in call.arguments for name in names): call
        for call in reversed(snapshot.accepted)
    }
    return map(SignatureCase, (*snapshot.rejected_by_runtime, *calls_by_presence.values()))


RULE = define_operator_rule(
    "signature",
    SignatureCase,
    derive_cases,
    statement=(
        "A Python kernel's signature binds every call that the schema allows, with its defaults."
    ),
    rests_on="`torch.library.impl`",
    needs_registration=True,
    report_order=4,
)
