"""Cases with their expected answers, as JSON lines for a test runner that has no Python."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from opconform.adapters.reference import ReferenceTarget
from opconform.adapters.wire.messages import PROTOCOL_VERSION, encode
from opconform.conformance.call_checks import (
    ABORTED,
    REFUSED,
    EqualResultsCheck,
    SupportsCallChecks,
    call_method,
)
from opconform.conformance.dispatch import checks as dispatch
from opconform.conformance.dispatch.contract import Called
from opconform.conformance.methods import Dialects
from opconform.conformance.schema import checks as schema
from opconform.conformance.schema.unknown_type_rules import UnknownTypeCheck
from opconform.fuzz.cases import FixedCases, GeneratedCases, IndexedCases
from opconform.fuzz.generators.dispatch import steps
from opconform.fuzz.rule import Check, Rule
from opconform.reports.errors import UsageError, suggest_name
from opconform.runner.rule_registry import select_rules

DEFAULT_CASE_COUNT = 1000
ExpectedCall = tuple[str, Sequence[Any], Sequence[Any] | None]
"""A method, its arguments, and its allowed answers. None allows any answer."""


class _ExportedCall(Struct):
    id: int
    method: str
    arguments: Sequence[Any]
    allowed: list[Any] | None


def generate_export_lines(
    globs: Sequence[str],
    seed: int,
    case_count: int | None,
    dialect_fields: Sequence[tuple[str, str]],
) -> Iterator[bytes]:
    """Yield a header line, then one line for each case of the rules that match `globs`."""
    dialects = _parse_dialects(dialect_fields)
    target = ReferenceTarget(
        dialect=dialects.dispatch_dialect,
        tensor_dialect=dialects.tensor_dialect,
        opset_dialect=dialects.opset_dialect,
    )
    target.schema_dialect = dialects.schema_dialect
    target.allowlist_dialect = dialects.allowlist_dialect
    rules = [rule for rule in select_rules(globs) if _is_exportable(rule, target)]
    if not rules:
        raise UsageError("none of the selected rules has expected answers that can be exported")
    header = {
        "protocol": PROTOCOL_VERSION,
        "seed": seed,
        "dialects": dialects,
        "rules": [rule.id for rule in rules],
    }
    yield encode(header)
    for rule in rules:
        cases = rule.cases
        if isinstance(cases, GeneratedCases) and cases.generate_basic_case:
            cases = GeneratedCases(cases.kind, cases.generate_basic_case)
        indexed_cases = IndexedCases(cases, seed, rule.id)
        count = case_count or DEFAULT_CASE_COUNT
        if isinstance(rule.cases, FixedCases):
            count = len(rule.cases.cases)
        for index in range(count):
            check = rule.build_check(indexed_cases.get_case(index), target)
            calls = _encode_calls(_list_expected_calls(check, target) or ())
            yield encode({"rule": rule.id, "case": index, "calls": calls})


def _encode_calls(calls: Sequence[ExpectedCall]) -> list[_ExportedCall]:
    exported_calls = []
    for call_id, (method, arguments, answers) in enumerate(calls, 1):
        allowed = None if answers is None else [_encode_outcome(answer) for answer in answers]
        exported_calls.append(_ExportedCall(call_id, method, arguments, allowed))
    return exported_calls


def _parse_dialects(fields: Sequence[tuple[str, str]]) -> Dialects:
    """Build the dialects from `fields`, which are pairs of a field name and JSON text."""
    dialect_by_field = {
        field: dialect
        for dialect in Dialects.__struct_fields__
        for field in getattr(Dialects(), dialect).__struct_fields__
    }
    values: dict[str, dict[str, Any]] = {}
    for name, text in fields:
        if name not in dialect_by_field:
            hint = suggest_name(
                name, dialect_by_field, f"the fields are {', '.join(dialect_by_field)}"
            )
            raise UsageError(f"no dialect has the field {name!r}: {hint}")
        try:
            values.setdefault(dialect_by_field[name], {})[name] = json.loads(text)
        except ValueError:
            raise UsageError(
                f"--dialect {name} takes JSON, such as true, 32 or '\"text\"'"
            ) from None
    try:
        return msgspec.convert(values, Dialects)
    except msgspec.ValidationError as error:
        raise UsageError(f"--dialect: {error}") from None


def _is_exportable(rule: Rule[Any], target: Any) -> bool:
    """Return False if `rule` reads the target's own tables, or compares the target with itself."""
    if "list_schemas" in rule.needs or (
        isinstance(rule.cases, FixedCases) and rule.cases.get_missing_reason()
    ):
        return False
    first_case = IndexedCases(rule.cases, 0, rule.id).get_case(0)
    return _list_expected_calls(rule.build_check(first_case, target), target) is not None


def _encode_outcome(answer: Any) -> dict[str, Any]:
    return {answer.value: ""} if answer is REFUSED or answer is ABORTED else {"answer": answer}


def _list_expected_calls(check: Check, target: Any) -> list[ExpectedCall] | None:
    """Return the calls that `check` makes, or None if it cannot be expressed as fixed calls."""
    match check:
        case SupportsCallChecks():
            return [
                (call.method, call.arguments, call.allowed)
                for call in check.iter_call_checks(target)
            ]
        case EqualResultsCheck(method, first, second) if method != "bind_node":
            return [
                (method, arguments, [call_method(target, method, arguments)])
                for arguments in (first, second)
            ]
        case schema.ParseCheck(text, fields, may_reject):
            return [("parse", [text], [fields, REFUSED] if may_reject else [fields])]
        case schema.ParseRejectionCheck(text):
            return [("parse", [text], [REFUSED])]
        case UnknownTypeCheck(text):
            return [("parse_definition", [text], [REFUSED])]
        case schema.ErrorColumnCheck(text, column):
            return [("locate_error", [text], [column])]
        case schema.SignatureMatchCheck(declared, kernel, difference):
            return [("compare", [declared, kernel], [difference])]
        case dispatch.ProgramCheck():
            return [*_iterate_program_calls(check, target), ("reset", [], None)]
    return None


def _iterate_program_calls(check: dispatch.ProgramCheck, target: Any) -> Iterator[ExpectedCall]:
    outcomes = dispatch.run_program(check.program, target)
    call_ids: dict[int, int] = {}  # by step number; releasing a rejected step makes no call
    for step_number, step in enumerate(check.program.steps, 1):
        if isinstance(step, steps.ReleaseStep):
            if outcomes.pop(step.registration_number, None) == dispatch.ACCEPTED:
                yield "release", [call_ids[step.registration_number]], None
                call_ids[step_number] = len(call_ids) + 1
            continue
        call_ids[step_number] = len(call_ids) + 1
        expected: Any = check.expected.get(step_number)
        if isinstance(expected, dispatch.SameAsStep):
            expected = outcomes[expected.step_number]
        answers = None
        if expected is not None:
            alternatives = expected if type(expected) is tuple else (expected,)
            answers = [
                answer for outcome in alternatives for answer in _list_allowed_answers(outcome)
            ]
        yield *dispatch.convert_to_method_call(step), answers


def _list_allowed_answers(outcome: Any) -> list[Any]:
    if isinstance(outcome, str):
        return [None if outcome == dispatch.ACCEPTED else REFUSED]
    is_rejection = isinstance(outcome, Called) and outcome.results is None and not outcome.kernels
    return [outcome, REFUSED] if is_rejection else [outcome]
