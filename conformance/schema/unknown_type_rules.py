"""The rules on unknown lower-case types, such as `int64_t`, when parsing and when defining."""

from typing import Any

from msgspec import Struct

from opconform.conformance.dispatch import checks as dispatch_checks
from opconform.conformance.dispatch.checks import ProgramCheck
from opconform.conformance.dispatch.programs import REGISTRATION_REFUSED
from opconform.conformance.errors import RefusedError
from opconform.conformance.schema.checks import REFUSED
from opconform.conformance.schema.contract import SchemaTarget
from opconform.fuzz.cases import CaseKind, GeneratedCases
from opconform.fuzz.generators.dispatch.steps import DefineStep, Program
from opconform.fuzz.generators.schema.unknown_types import (
    UnknownTypeSchema,
    extract_unknown_type_features,
    generate_unknown_type_schema,
)
from opconform.fuzz.rule import MismatchError, UnexercisedError, define_rule

_CASES = GeneratedCases(
    CaseKind(UnknownTypeSchema, extract_unknown_type_features), generate_unknown_type_schema
)
_SOURCE = "PyTorch: allow_typevars in torch/csrc/jit/frontend/function_schema_parser.h"
_KNOWN_TYPE = "int"


class UnknownTypeCheck(Struct, frozen=True):
    """Checks that `text` is rejected, while `corrected_text` shows that its type is the cause."""

    text: str
    corrected_text: str

    def verify(self, target: SchemaTarget) -> tuple[str, ...]:
        if _is_accepted(target, self.text):
            raise MismatchError("accepted", "refused (unknown type)", "accepted")
        if not _is_accepted(target, self.corrected_text):
            raise UnexercisedError("the schema is rejected with a known type too")
        return REFUSED


def _is_accepted(target: SchemaTarget, text: str) -> bool:
    try:
        target.parse_definition(text)
    except RefusedError:
        return False
    return True


@define_rule(
    "schema.unknown-type-is-refused",
    "law",
    cases=_CASES,
    needs=("parse_definition",),
    rests_on=_SOURCE,
    reaches=REFUSED,
    default_case_count=1000,
)
def check_unknown_type_is_rejected(case: UnknownTypeSchema, _: Any) -> UnknownTypeCheck:
    """In a custom operator's schema, an unknown lower-case type such as `int64_t` or `double` is
    rejected at any position, and is not read as a type variable."""
    return UnknownTypeCheck(str(case), case.format_schema(_KNOWN_TYPE))


@define_rule(
    "dispatch.unknown-type-is-refused",
    "law",
    cases=_CASES,
    needs=("define",),
    rests_on=_SOURCE,
    reaches=(REGISTRATION_REFUSED,),
    default_case_count=1000,
)
def check_unknown_type_is_not_defined(case: UnknownTypeSchema, _: Any) -> ProgramCheck:
    """Defining an operator with an unknown lower-case type is rejected, and leaves its name free
    for the corrected schema."""
    program = Program((DefineStep(str(case)), DefineStep(case.format_schema(_KNOWN_TYPE))))
    return ProgramCheck(program, {1: dispatch_checks.REFUSED, 2: dispatch_checks.ACCEPTED})
