"""The search for a dialect field whose change makes a failing case pass."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Literal, get_args, get_origin

import msgspec
from msgspec import Struct
from msgspec.structs import FieldInfo

from opconform.fuzz.case_values import iterate_values
from opconform.fuzz.cases import FixedCases, IndexedCases
from opconform.fuzz.outcomes import CaseOutcome, Discarded, Failed, Passed, evaluate_case
from opconform.fuzz.rule import Rule
from opconform.fuzz.triage.reproduction import Finding
from opconform.fuzz.workers.fork_server import AdapterError
from opconform.fuzz.workers.heartbeat import CASE_INDEX, restart_timeout
from opconform.fuzz.workers.requests import WorkerContext
from opconform.fuzz.workers.worker import Worker, WorkerCrash

_SAMPLE_SIZE = 300
_SMALL_INTEGERS = range(1, 65)
_MAX_INTEGER = 2**16
"""A field may be an exponent or a length, so a larger value could exhaust memory."""


def find_dialect_changes(worker: Worker, rule: Rule[Any], finding: Finding) -> dict[str, Any]:
    """Return each `dialect.field` whose change alone explains `finding`, with its new value."""
    default_dialects = getattr(worker.fork_server.factory, "default_dialects", {})
    suite = rule.id.partition(".")[0]
    dialects = {name: value for name, value in default_dialects.items() if name.startswith(suite)}
    if (
        not dialects
        or finding.failure.kind != "wrong"
        or finding.earlier
        or finding.is_intermittent
    ):
        return {}
    for sample_size in (_SAMPLE_SIZE, 0):  # a case of the sample may crash the target
        request = _SearchDialects(
            rule.id, dialects, finding.case, finding.passing_cases, sample_size
        )
        with suppress(AdapterError):
            reply = worker.send_request(request, worker.timeout)
            if not isinstance(reply, WorkerCrash):
                worker.terminate_process()
                return reply
    return {}


class _TargetWithDialect:
    """Delegates to a target, and declares another dialect."""

    def __init__(self, target: Any, attribute: str, dialect: Struct) -> None:
        self._target = target
        setattr(self, attribute, dialect)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)


class _SearchDialects(Struct):
    rule_id: str
    default_dialects: dict[str, Struct]
    case: Any
    nearby_cases: list[Any]
    sample_size: int
    """The number of the rule's cases, of which a change may break none that passes."""

    def run(self, context: WorkerContext) -> dict[str, Any]:
        if hasattr(context.target, "warm_up"):
            context.target.warm_up()
        context.heartbeat[CASE_INDEX] = 0
        failure = self._evaluate_case(context, context.target, self.case)
        if not isinstance(failure, Failed):
            return {}
        values = [*iterate_values(self.case), *re.findall(r"\w+", failure.actual)]
        outcomes: list[tuple[Any, CaseOutcome]] | None = None
        changes = {}
        for attribute, default in self.default_dialects.items():
            dialect = getattr(context.target, attribute, None) or default
            for field in msgspec.structs.fields(dialect):
                explanations = []
                for value in _list_alternatives(field, getattr(dialect, field.name), values):
                    changed = msgspec.structs.replace(dialect, **{field.name: value})
                    target = _TargetWithDialect(context.target, attribute, changed)
                    if isinstance(self._evaluate_case(context, target, self.case), Passed):
                        explanations.append((value, target))
                if explanations and outcomes is None:
                    outcomes = self._evaluate_sample(context)
                for value in self._iterate_consistent_values(context, explanations, outcomes or ()):
                    is_set = isinstance(value, frozenset)
                    changes[f"{attribute}.{field.name}"] = sorted(value) if is_set else value
                    break
        return changes

    def _evaluate_case(self, context: WorkerContext, target: Any, case: Any) -> CaseOutcome:
        restart_timeout()
        try:
            return evaluate_case(context.rules[self.rule_id], target, case)
        except Exception as error:  # the reference need not accept every value of a field
            return Discarded(type(error).__name__)

    def _evaluate_sample(self, context: WorkerContext) -> list[tuple[Any, CaseOutcome]]:
        cases, count = context.resolve_rule(self.rule_id).cases, self.sample_size
        indices = range(count)
        if isinstance(cases, FixedCases):
            indices = range(0, len(cases.cases), 1 + len(cases.cases) // (count or 1))[:count]
        sample = [*self.nearby_cases, *IndexedCases(cases, 0, self.rule_id).get_cases(indices)]
        return [(case, self._evaluate_case(context, context.target, case)) for case in sample]

    def _iterate_consistent_values(
        self,
        context: WorkerContext,
        explanations: Sequence[tuple[Any, Any]],
        outcomes: Sequence[tuple[Any, CaseOutcome]],
    ) -> Iterator[Any]:
        """Yield each value that keeps the passing cases passing, by the most failures explained."""

        def count_failures(target: Any) -> int:
            cases = (case for case, outcome in outcomes if isinstance(outcome, Failed))
            return sum(type(self._evaluate_case(context, target, case)) is Failed for case in cases)

        if len(explanations) > 1:
            explanations = sorted(explanations, key=lambda item: count_failures(item[1]))
        for value, target in explanations:
            if not any(
                isinstance(self._evaluate_case(context, target, case), Failed)
                for case, outcome in outcomes
                if isinstance(outcome, Passed)
            ):
                yield value


def _list_alternatives(field: FieldInfo, current: Any, values: Sequence[Any]) -> list[Any]:
    """Return values of `field` other than `current`, nearest first, drawn from `values`."""
    if field.name.endswith("_pattern"):  # it would pass the case by excluding its input
        return []
    if get_origin(field.type) is Literal:
        return [value for value in get_args(field.type) if value != current]
    if isinstance(current, bool):
        return [not current]
    if isinstance(current, int):
        integers = {*_SMALL_INTEGERS, *(value for value in values if type(value) is int)}
        integers = {value for value in integers - {current} if 0 < value <= _MAX_INTEGER}
        return sorted(integers, key=lambda value: (abs(value - current), value))
    strings = sorted({value for value in values if isinstance(value, str)})
    if isinstance(current, frozenset):
        return [current ^ {string} for string in strings]
    return [string for string in strings if string != current] if isinstance(current, str) else []
