"""A rule: one statement, one source of cases, and one check of each case."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, Literal, Protocol

from opconform.fuzz.cases import CaseT, FixedCases, GeneratedCases
from opconform.reports.marks import Marks

RuleKind = Literal["example", "law", "agreement"]
"""Fixed examples, a property of the target alone, or a comparison with the reference."""


class MismatchError(Exception):
    """The target has violated a rule. `what` names the aspect, and holds no data of the case."""

    def __init__(self, what: str, expected: str, actual: str, marks: Marks = ()) -> None:
        super().__init__(f"{what}: expected {expected}, got {actual}")
        self.what, self.expected, self.actual = what, expected, actual
        self.marks = marks


class UnexercisedError(Exception):
    """The case says nothing about the rule on this target, and is counted as discarded."""


class InapplicableError(UnexercisedError):
    """The rule makes no statement about the case, so no check has been omitted."""


class Check(Protocol):
    """What must hold for one case. It is plain data, from which an adapter writes a reproducer."""

    def verify(self, target: Any) -> Iterable[str]:
        """Raise `MismatchError`, or return a label for each behaviour that the case reached."""


@dataclass(frozen=True)
class Rule(Generic[CaseT]):
    id: str
    kind: RuleKind
    statement: str
    rests_on: str
    """The documentation or source that makes the statement true."""
    cases: GeneratedCases[CaseT] | FixedCases[CaseT]
    build_check: Callable[[CaseT, Any], Check]
    """Takes a case and the target. It may read the target's dialect, and calls no method of it."""
    needs: tuple[str, ...]
    """The methods that the target must have. "a|b+c" asks for a, or else for both b and c."""
    reaches: tuple[str, ...]
    """The labels that a default run must reach on a correct target."""
    exercised_by: str | None
    """The label without which a run has checked nothing, and is `unexercised`."""
    default_case_count: int
    runs_in_child_process: bool = False
    """The check runs the target in child processes, so the worker must not initialize it."""
    case_cost: int = 1
    """The number of cases of `--cases` that one case of this rule counts as."""
    alternative_cases: GeneratedCases[CaseT] | None = None
    """Replaces `cases` on a target that lacks the first alternative of the first of `needs`."""

    def needs_alternative_cases(self, target: Any) -> bool:
        if self.alternative_cases is None:
            return False
        methods = self.needs[0].partition("|")[0].split("+")
        return not all(getattr(target, method, None) for method in methods)

    def with_alternative_cases(self) -> "Rule[CaseT]":
        return replace(self, cases=self.alternative_cases or self.cases)

    def with_cases(self, cases: Sequence[CaseT]) -> "Rule[CaseT]":
        return replace(self, cases=FixedCases(self.cases.kind, lambda: cases))


def parse_requirement(requirement: str) -> list[list[str]]:
    """Return the alternatives of an element of `Rule.needs`, each a list of method names."""
    return [alternative.split("+") for alternative in requirement.split("|")]


def define_rule(
    id: str,
    kind: RuleKind,
    *,
    cases: GeneratedCases[CaseT] | FixedCases[CaseT],
    needs: tuple[str, ...],
    rests_on: str,
    reaches: tuple[str, ...] = (),
    exercised_by: str | None = None,
    default_case_count: int = 5000,
) -> Callable[[Callable[[CaseT, Any], Check]], Rule[CaseT]]:
    """Return a decorator that turns a `build_check` function into a `Rule` with these fields.

    The docstring of the function becomes the rule's statement.
    """

    def create_rule(build_check: Callable[[CaseT, Any], Check]) -> Rule[CaseT]:
        return Rule(
            id=id,
            kind=kind,
            statement=" ".join((inspect.getdoc(build_check) or "").split()),
            rests_on=rests_on,
            cases=cases,
            build_check=build_check,
            needs=needs,
            reaches=reaches,
            exercised_by=exercised_by,
            default_case_count=default_case_count,
        )

    return create_rule
