"""The compact data from which the script of the HTML page builds its tables and lists."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from hashlib import sha256
from typing import Any
from urllib.parse import quote

from msgspec import Struct

from opconform.reports.formatting import escape_line, escape_multiline, format_target
from opconform.reports.model import Failure, Report, Result, get_signature
from opconform.reports.render.operator_notes import group_by_operator
from opconform.reports.render.page_states import (
    STATE_INDICES,
    STATES,
    explain_missing_results,
    get_state_index,
)

_MAX_INPUT_LENGTH = 2000
_MAX_OPERATOR_RULES = 100
"""With more, empty cells are not explained, as their number is quadratic in the file's size."""
_TIME_LIMITED_REASON = "it was checked on fewer calls, because of the time limit"


class _FailureEntry(Struct, rename="camel"):
    digest: str
    is_known: bool
    kind: str
    case_count: int
    input: str
    expected: str
    actual: str
    cause: str
    other_text: str
    """The rest of what the search covers."""


class _ResultEntry(Struct, array_like=True, omit_defaults=True):
    """`model.js` reads the fields in this order. Names and reasons are indices of strings."""

    target: int
    rule: int
    subject: int
    state: int
    reason: int
    case_count: int = 0
    seconds: float = 0.0
    reached: tuple[int, ...] = ()
    """Alternately a string and its count, as in `discarded`."""
    discarded: tuple[int, ...] = ()
    failures: tuple[_FailureEntry, ...] = ()
    constraints: tuple[int, ...] = ()
    """Alternately a constraint and its evidence."""
    mended_count: int = 0


class _StringTable(dict[str, int]):
    def __missing__(self, text: str) -> int:
        self[text] = len(self)
        return self[text]

    def flatten_counts(self, counts: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(item for text, count in counts.items() for item in (self[text], count))


def compute_digest(failure: Failure) -> str:
    """Derive an id from the signature of `failure`, so that it is stable across runs."""
    # Regressions of a baseline's passing cases, which have a note, may share a signature.
    identity = get_signature(failure), failure.input if failure.note else ""
    return sha256(ascii(identity).encode()).hexdigest()[:8]


def format_link(*segments: str) -> str:
    """Return the URL fragment that selects a rule or an operator, a target and a failure."""
    return "#" + "/".join(quote(escape_line(segment), safe=":") for segment in segments)


def build_page_index(report: Report) -> dict[str, Any]:
    """Describe `report`. Failures are in the order of its results, as the page's cards are."""
    strings = _StringTable({"": 0})
    target_indices = {target.name: index for index, target in enumerate(report.targets)}
    statements: dict[str, str] = {}
    for result in report.results:
        statements[result.rule] = statements.get(result.rule) or result.statement
    rule_indices = {rule_id: index for index, rule_id in enumerate(statements)}
    entries = [
        _build_entry(result, target_indices[result.target], rule_indices[result.rule], strings)
        for result in report.results
    ]
    state = STATE_INDICES["not-run"]
    entries += [
        _ResultEntry(
            target_indices[name], rule_indices[rule_id], strings[subject], state, strings[reason]
        )
        for name, rule_id, subject, reason in _list_missing_results(report)
    ]
    return {
        "states": STATES,
        "targets": [
            {
                "name": escape_line(target.name),
                "label": format_target(target),
                "implementations": {
                    escape_line(name): kind for name, kind in target.implementations.items()
                },
            }
            for target in report.targets
        ],
        "rules": [
            {"id": escape_line(rule_id), "statement": escape_line(statement)}
            for rule_id, statement in statements.items()
        ],
        "results": entries,
        "strings": [*map(escape_multiline, strings)],
    }


def _build_entry(result: Result, target: int, rule: int, strings: _StringTable) -> _ResultEntry:
    reason = result.reason or (_TIME_LIMITED_REASON if result.time_limited else "")
    if result.switched_off not in reason:
        reason = "; ".join(filter(None, (reason, result.switched_off)))
    subject = strings[escape_line(result.subject or "")]
    entry = _ResultEntry(target, rule, subject, get_state_index(result), strings[reason])
    if result.cases or result.discarded:
        entry.case_count, entry.seconds = result.cases, round(result.seconds, 2)
        entry.discarded = strings.flatten_counts(result.discarded)
    if result.reached:
        entry.reached = strings.flatten_counts(result.reached)
    if result.failures:
        entry.failures = tuple(map(_build_failure_entry, result.failures))
    if result.constraints:
        pairs = result.constraints.items()
        entry.constraints = tuple(strings[text] for pair in pairs for text in pair)
    entry.mended_count = len(result.mended)
    return entry


def _build_failure_entry(failure: Failure) -> _FailureEntry:
    other_texts = failure.what, failure.reason, failure.note, *failure.features
    return _FailureEntry(
        digest=compute_digest(failure),
        is_known=failure.known,
        kind=failure.kind,
        case_count=failure.count,
        input=escape_multiline(failure.input[:_MAX_INPUT_LENGTH]),
        expected=escape_multiline(failure.expected),
        actual=escape_multiline(failure.actual),
        cause=escape_line(failure.cause),
        other_text=escape_multiline("\n".join((*other_texts, str(failure.source or "")))),
    )


def _list_missing_results(report: Report) -> Iterator[tuple[str, str, str, str]]:
    """Yield the target, the rule, the operator and the reason for each empty cell of a table."""
    targets = {target.name: target for target in report.targets}
    groups = group_by_operator(report.results)
    operator_targets = {name for name, _ in groups}
    rule_ids: dict[bool, dict[str, None]] = defaultdict(dict)
    for result in report.results:
        rule_ids[bool(result.subject)][result.rule] = None
    for name, target in targets.items():
        results = [result for result in report.get_results(target) if not result.subject]
        if results or name not in operator_targets:
            groups[name, ""] = results
    if len(rule_ids[True]) > _MAX_OPERATOR_RULES:
        rule_ids[True].clear()
    for (name, subject), results in groups.items():
        present_ids = {result.rule for result in results}
        if missing_ids := [item for item in rule_ids[bool(subject)] if item not in present_ids]:
            reason = explain_missing_results(report, targets[name], results)
            yield from ((name, rule_id, escape_line(subject), reason) for rule_id in missing_ids)
