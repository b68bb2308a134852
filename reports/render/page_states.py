"""The state that the HTML page shows for each result, and the totals of each target."""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from opconform.reports.model import INPUT_SEARCH_RULE_ID, Report, Result, TargetInfo
from opconform.reports.render.terminal import summarize_report


class State(Struct, frozen=True, rename="camel"):
    id: str
    label: str
    heading: str
    """The title of the rows whose worst result has this state."""
    symbol: str
    """It is empty if a cell shows its number of failures."""
    description: str
    is_failing: bool = False


STATES = (
    State(
        "failed",
        "new failures",
        "New failures",
        "",
        "failures that the baseline does not list",
        True,
    ),
    State(
        "invalid",
        "new failures on invalid calls",
        "Missing validation",
        "",
        "new crashes or memory errors on calls that should be rejected",
        True,
    ),
    State("error", "error", "Errors", "!", "the adapter or opconform failed", True),
    State("lost", "lost", "Lost", "↓", "ran when the baseline was recorded, and cannot now", True),
    State("unexercised", "unexercised", "Unexercised", "?", "ran, but checked too little", True),
    State("not-reached", "not reached", "Not reached", "…", "the time limit came first", True),
    State("known", "known failures", "Known failures", "", "failures that the baseline lists"),
    State("passed", "passed", "Passed", "✓", "cases were checked, and none failed"),
    State("unsupported", "unsupported", "Unsupported", "·", "does not apply, or cannot run"),
    State("not-run", "not run", "Not run", "", "the report has no result"),
)
"""Worst first."""
STATE_INDICES = {state.id: index for index, state in enumerate(STATES)}


class TargetTotals(Struct):
    target: TargetInfo
    status: str
    new_count: int
    invalid_count: int
    """The part of `new_count` that is on invalid calls."""
    known_count: int
    unit: str
    """What `state_counts` counts: `rule` or `operator`."""
    state_counts: dict[State, int]
    case_count: int
    discarded_count: int


def get_state_index(result: Result) -> int:
    if result.is_not_reached:
        return STATE_INDICES["not-reached"]
    is_invalid = result.status == "failed" and result.has_validation_failures
    return STATE_INDICES["invalid" if is_invalid else result.display_status]


def summarize_page(report: Report) -> tuple[str, str]:
    """Return the status and the summary line, which tell a run in progress from one that ended."""
    status, summary = summarize_report(report)
    if report.interrupted and report.saved_at:
        return "RUNNING", summary
    if report.interrupted and not report.targets:  # a run writes this before it loads its targets
        return "STARTING OR INTERRUPTED", "The run has not saved a result."
    return status, summary


def compute_totals(report: Report, target: TargetInfo) -> TargetTotals:
    results = report.get_results(target)
    parts = [part for part in report.parts if part.target == target.name]
    is_interrupted = any(part.interrupted for part in parts) if parts else report.interrupted
    target_report = replace(
        report, targets=[target], results=results, parts=parts, interrupted=is_interrupted
    )
    worst_states: dict[str, int] = {}
    failure_counts: Counter[tuple[bool, bool]] = Counter()
    for result in results:
        name = result.task_name
        worst_states[name] = min(worst_states.get(name, len(STATES)), get_state_index(result))
        for failure in result.failures:
            failure_counts[failure.known, not failure.known and result.has_validation_failures] += 1
    state_counts = Counter(worst_states.values())
    return TargetTotals(
        target=target,
        status=summarize_page(target_report)[0],
        new_count=failure_counts[False, False] + failure_counts[False, True],
        invalid_count=failure_counts[False, True],
        known_count=failure_counts[True, False],
        unit="operator" if any(result.subject for result in results) else "rule",
        state_counts={STATES[index]: state_counts[index] for index in sorted(state_counts)},
        case_count=sum(result.cases for result in results),
        discarded_count=sum(result.discarded_count for result in results),
    )


def explain_missing_results(report: Report, target: TargetInfo, results: Sequence[Result]) -> str:
    """Return why a rule has no result beside `results`, of one operator or else of `target`."""
    if report.interrupted:
        return "it has not finished" if report.saved_at else "the run was interrupted first"
    for result in results:
        if result.operator_unsupported:
            return result.reason
        if result.rule == INPUT_SEARCH_RULE_ID and result.status in ("unexercised", "error"):
            return f"it needs the accepted calls of `{INPUT_SEARCH_RULE_ID}`, which has too few"
    if len({part.selection for part in report.parts}) > 1:
        return "the merged runs selected different rules"
    if target.spec == "reference":
        return "it would compare the reference with itself"
    if report.missing_shards or report.shard[1] > 1:
        return "its cases are in another shard"
    return "it was not selected"
