"""The definition of a rule on operators, whose cases are derived from an operator's own calls."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import msgspec

from opconform.conformance.ops.snapshot import CorpusSnapshot
from opconform.fuzz.cases import CaseKind, FixedCases, encode_json
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.operators.triggers import list_regression_features
from opconform.fuzz.rule import Rule

ACCEPTED_CALL_COUNT = 400
"""The number of accepted calls in one round, which is also the size of a default run."""
CaseDeriver = Callable[[CorpusSnapshot], Iterable[OperatorCase]]
CaseConverter = Callable[[OperatorCase], list[OperatorCase]]


class _OperatorCaseKind(CaseKind[Any]):
    def encode_case(self, case: OperatorCase) -> Any:
        return msgspec.to_builtins(case.to_stored())

    def encode_case_json(self, case: OperatorCase) -> bytes:
        return encode_json(case.to_stored())

    def decode_case(self, data: Any) -> Any:
        return self.case_type.from_stored(data)


@dataclass(frozen=True, kw_only=True)
class OperatorRule(Rule[Any]):
    case_type: type[OperatorCase]
    derive_cases: CaseDeriver | None
    """None for the rules whose cases come from the input search and from constraint inference."""
    no_case_reason: str
    """Why the rule is unsupported for an operator from whose calls it derives no case."""
    report_order: float
    convert_deferred_case: CaseConverter | None
    """Turns another rule's failing case into the cases that show whether this rule is its cause."""
    mutates_passing_calls: bool
    """If nearly all cases are discarded, more are derived from mutations of those that passed."""
    needs_registration: bool
    """It checks what an operator declares, so it does not apply to a plain callable."""
    applies_by_chance: bool
    """Whether it has a case depends on the seed, so a baseline does not report it as lost."""


def define_operator_rule(
    name: str,
    case_type: type[OperatorCase],
    derive_cases: CaseDeriver | None,
    *,
    statement: str,
    rests_on: str,
    needs: tuple[str, ...] = ("execute_call",),
    no_case_reason: str = "",
    report_order: float = 50,
    runs_in_child_process: bool = False,
    convert_deferred_case: CaseConverter | None = None,
    mutates_passing_calls: bool = False,
    needs_registration: bool = False,
    applies_by_chance: bool = False,
) -> OperatorRule:
    """Return the rule `ops.NAME`, which checks a case by calling its `verify` method."""
    kind = _OperatorCaseKind(
        case_type,
        list_features=case_type.list_features,
        list_fine_features=lambda case: list_regression_features(case.call),
        list_crash_features=case_type.list_crash_features,
    )
    return OperatorRule(
        id=f"ops.{name}",
        kind="law",
        statement=statement,
        rests_on=rests_on,
        cases=FixedCases(kind, list),
        build_check=lambda case, _: case,
        needs=needs,
        reaches=(),
        exercised_by=None,
        default_case_count=ACCEPTED_CALL_COUNT,
        runs_in_child_process=runs_in_child_process,
        case_type=case_type,
        derive_cases=derive_cases,
        no_case_reason=no_case_reason,
        report_order=report_order,
        convert_deferred_case=convert_deferred_case,
        mutates_passing_calls=mutates_passing_calls,
        needs_registration=needs_registration,
        applies_by_chance=applies_by_chance,
    )
