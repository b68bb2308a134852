"""The tables at the end of terminal output: rules by targets, and one row for each operator."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec.structs import replace
from rich.text import Text

from opconform.reports.formatting import (
    format_count,
    format_table_status,
    format_target,
)
from opconform.reports.model import INPUT_SEARCH_RULE_ID, Report, Result
from opconform.reports.render.matrix import MatrixRow, build_suite_matrices
from opconform.reports.render.operator_notes import (
    group_by_operator,
    is_operator_not_reached,
    is_operator_unsupported,
)
from opconform.reports.render.styles import STATUS_STYLES, make_styled_line

MAX_EXPANDED_ROWS = 30
_TABLE_UNITS = "new and known count failures, passed counts rules, and the last number counts cases"


def _format_cell(result: Result | None) -> Text:
    if result is None:
        return Text("-", "dim")
    label = format_table_status(result)
    cases = f"{result.cases:,}" if result.cases else ""
    return Text.assemble(
        (f"{label:11}", STATUS_STYLES[result.display_status]), (f"{cases:>7}", "dim")
    )


def _format_collapsed_cell(rows: Sequence[MatrixRow], target_name: str) -> Text:
    results = [row.results[target_name] for row in rows if target_name in row.results]
    passed = [result for result in results if result.status == "passed"]
    if not passed:
        return _format_cell(results[0] if results else None)
    case_count = sum(result.cases for result in passed)
    return Text.assemble((f"{f'{len(passed)} passed':11}", "green"), (f"{case_count:>7,}", "dim"))


def format_rule_table(report: Report, verbose: bool) -> Iterator[Text]:
    """Format rules by targets. In a long table, a suite's rules without findings share a row."""
    rule_results = [result for result in report.results if not result.subject]
    suites = build_suite_matrices(replace(report, results=rule_results))
    should_collapse = not verbose and sum(len(suite.rows) for suite in suites) > MAX_EXPANDED_ROWS
    target_names = [target.name for target in report.targets]
    headers = ["rule", *map(format_target, report.targets)]
    rows = [[Text(header, "bold") for header in headers]]
    for suite in suites:
        for row in suite.rows:
            if row.has_findings or not should_collapse:
                cells = [_format_cell(row.results.get(name)) for name in target_names]
                rows.append([make_styled_line(row.title), *cells])
        if should_collapse and suite.collapsible_rows:
            cells = [_format_collapsed_cell(suite.collapsible_rows, name) for name in target_names]
            rows.append([make_styled_line(suite.collapsed_title), *cells])
    if suites:
        yield from _align_columns(rows)
        yield Text(_TABLE_UNITS, "dim")


def format_operator_table(report: Report, verbose: bool) -> Iterator[Text]:
    """Format a row for each operator. In a long table, those without findings share a row."""
    results_by_operator = group_by_operator(report.results)
    should_collapse = not verbose and len(results_by_operator) > MAX_EXPANDED_ROWS
    headers = "operator", "accepted", " refused", "checks", "discarded", ""
    rows = [[Text(header, "bold") for header in headers]]
    collapsed: dict[str, list[list[Result]]] = defaultdict(list)
    for (_, operator), results in results_by_operator.items():
        if should_collapse and (adjective := _classify_operator(results)):
            collapsed[adjective].append(results)
        else:
            rows.append(_format_operator_row(operator, results))
    for adjective, groups in sorted(collapsed.items()):
        title = format_count(len(groups), f"{adjective} operator")
        rows.append(_format_operator_row(title, [result for group in groups for result in group]))
    return _align_columns(rows if results_by_operator else [])


def _classify_operator(results: Sequence[Result]) -> str:
    """Return the adjective of the shared row for an operator's `results`, or "" for its own row."""
    if is_operator_not_reached(results):
        return "unchecked"
    if is_operator_unsupported(results):
        return "unsupported"
    return "" if any(result.is_failing or result.failures for result in results) else "other"


def _format_operator_row(title: str, results: Sequence[Result]) -> list[Text]:
    searches = [result for result in results if result.rule == INPUT_SEARCH_RULE_ID]
    counts = []
    for outcome in ("accepted", "refused"):
        call_count = sum(search.reached.get(outcome, 0) for search in searches)
        counts.append(f"{call_count:8,}" if searches else " " * 8)
    check_count = sum(result.cases for result in results if result.rule != INPUT_SEARCH_RULE_ID)
    discarded_count = sum(result.discarded_count for result in results)
    counts += [f"{check_count:6,}", f"{discarded_count:9,}"]
    cells = [Text(count, "dim") for count in counts]
    return [make_styled_line(title), *cells, _format_statuses(results)]


def _format_statuses(results: Sequence[Result]) -> Text:
    """Format the statuses of an operator's `results`, as in `failed: layout; known: fake`."""
    rules_by_status: dict[str, list[str]] = defaultdict(list)
    for result in results:
        status = "not reached" if result.is_not_reached else result.display_status
        rules_by_status[status].append(result.rule.partition(".")[2])
    labels = []
    for status in reversed(STATUS_STYLES):
        if status in rules_by_status and status not in ("passed", "unsupported"):
            rule_names = ", ".join(rules_by_status[status])
            label = status if status == "unexercised" else f"{status}: {rule_names}"
            labels.append(make_styled_line(label, STATUS_STYLES[status]))
    if is_operator_not_reached(results):
        labels.append(Text("not reached", "yellow"))
    elif "not reached" in rules_by_status:
        rule_names = ", ".join(rules_by_status["not reached"])
        labels.append(make_styled_line(f"not reached: {rule_names}", "yellow"))
    if labels:
        return Text("; ").join(labels)
    status = "passed" if "passed" in rules_by_status else "unsupported"
    return Text(status, STATUS_STYLES[status])


def _align_columns(rows: list[list[Text]]) -> Iterator[Text]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for cells in rows:
        for cell, width in zip(cells, widths, strict=True):
            cell.pad_right(width - len(cell))
        line = Text("  ").join(cells)
        line.rstrip()
        yield line
