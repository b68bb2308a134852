"""Rendering of a report as text: its failures, a table of rules by targets, and a summary."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache

from rich.console import Console
from rich.text import Text

from opconform.reports.discards import describe_discards, format_case_counts, summarize_discards
from opconform.reports.formatting import (
    escape_line,
    format_count,
    format_libraries,
    format_target,
)
from opconform.reports.guidance import describe_dialect_changes, describe_missing_methods
from opconform.reports.model import (
    MISSING_METHOD_PREFIX,
    NOT_REACHED_REASON,
    REPLAYED_REASON,
    Failure,
    Report,
    Result,
    TargetInfo,
)
from opconform.reports.render.operator_notes import (
    collect_constraints,
    collect_operator_notes,
    group_by_operator,
    is_operator_not_reached,
    is_operator_unsupported,
)
from opconform.reports.render.shared_causes import collapse_shared_causes, count_findings
from opconform.reports.render.styles import STATUS_STYLES, make_styled_line
from opconform.reports.render.terminal_tables import format_operator_table, format_rule_table

_STATUS_BY_EXIT_CODE = {
    0: ("OK", "bold green"),
    1: ("FAILED", STATUS_STYLES["failed"]),
    2: ("ERROR", STATUS_STYLES["error"]),
    130: ("INTERRUPTED", "bold yellow"),
}
MAX_DETAILED_FAILURES = 3
MAX_LISTED_MISSING_METHODS = 3
MAX_DESCRIBED_RESULTS = 200
MAX_LINE_LENGTH = 400
MAX_CONSTRAINT_WIDTH = 60
ReplayCommand = Callable[[str, str], str]


def print_report(
    report: Report,
    seconds: float,
    verbose: bool = False,
    hints: Sequence[str] = (),
    replay: ReplayCommand | None = None,
) -> None:
    """Print `report` of a run that took `seconds`, followed by `hints`.

    `replay` returns the command that replays a failure, given a target name and a rule id.
    """
    targets = {target.name: target for target in report.targets}
    lines: list[Text] = []
    results = [
        result
        for result in collapse_shared_causes(report.results)
        if result.is_faulty or (verbose and result.failures)
    ]
    described_results = results if verbose else results[:MAX_DESCRIBED_RESULTS]
    for result in described_results:
        lines += _format_result(result, targets[result.target], verbose)
        if replay and result.failures and not verbose:
            lines.append(make_styled_line(f"  replay: {replay(result.target, result.rule)}", "dim"))
        lines.append(Text())
    if omitted_count := len(results) - len(described_results):
        notice = f"and {omitted_count:,} more, which are in the table: add -v to see them"
        lines += [make_styled_line(notice), Text()]
    lines += [
        *(format_constraints(report.results) if verbose else ()),
        *format_rule_table(report, verbose),
        *format_operator_table(report, verbose),
        Text(),
        *(make_styled_line(note, style) for note, style in collect_notes(report, verbose)),
    ]
    status, summary = summarize_report(report, seconds)
    _, style = _STATUS_BY_EXIT_CODE[report.exit_code]
    lines.append(Text.assemble((status, style), f": {summary}"))
    lines += [make_styled_line(hint, "dim") for hint in hints]
    print_lines(lines)


def format_constraints(results: Sequence[Result]) -> Iterator[Text]:
    for operator, constraints in collect_constraints(results).items():
        yield make_styled_line(f"Constraints of {operator}", "bold")
        yield from (make_styled_line(f"  {line}") for line in align_constraints(constraints))
        yield Text()


def align_constraints(constraints: Mapping[str, str]) -> list[str]:
    """Format each of `constraints` as a line, with the evidence in a second column."""
    rows = [(escape_line(text), escape_line(evidence)) for text, evidence in constraints.items()]
    width = min(max(len(text) for text, _ in rows), MAX_CONSTRAINT_WIDTH)
    return [f"{text:{width}}  {evidence}".rstrip() for text, evidence in rows]


def print_lines(lines: Sequence[Text]) -> None:
    console = Console(soft_wrap=True)
    if console.is_terminal:
        console.print(Text("\n").join(lines))
    else:
        # Rich takes seconds to lay out a long CI log, and the plain text would be the same.
        print("\n".join(line.plain for line in lines), flush=True)


def describe_result(result: Result, target: TargetInfo) -> str:
    """Format the failing `result` as plain text, with its new failures and their reproducers."""
    lines = _format_result(result, target, verbose=True, include_known=False)
    return "\n".join(line.plain for line in lines)


def describe_failing_results(results: Sequence[Result], target: TargetInfo) -> str:
    """Format the failing `results` of one operator or rule as plain text."""
    ordered = sorted(results, key=lambda result: result.has_validation_failures)
    blocks = [describe_result(result, target) for result in ordered if result.is_faulty]
    rules_by_reason = defaultdict(list)
    for result in results:
        if result.is_not_reached:
            rules_by_reason[result.reason].append(result.rule)
    blocks += [
        escape_line(f"{', '.join(rule_ids)}: {reason}")
        for reason, rule_ids in rules_by_reason.items()
    ]
    return "\n\n".join(blocks)


def _format_result(
    result: Result, target: TargetInfo, verbose: bool, include_known: bool = True
) -> Iterator[Text]:
    status = result.display_status.upper(), STATUS_STYLES[result.display_status]
    yield Text.assemble(
        status, " ", (escape_line(result.title), "bold"), f" · {format_target(target)}"
    )
    yield from (make_styled_line(f"  {line}") for line in _wrap_statement(result.statement))
    yield from (make_styled_line(f"  {line}") for line in explain_status(result).splitlines())
    if discards := describe_discards(result, verbose):
        yield make_styled_line(f"  {discards}", "dim")
    failures = [
        failure for failure in result.failures if not failure.known or (verbose and include_known)
    ]
    for failure in failures if verbose else failures[:MAX_DETAILED_FAILURES]:
        yield Text()
        yield from describe_failure(failure, verbose)
    if not verbose and (abbreviated := failures[MAX_DETAILED_FAILURES:]):
        yield Text()
        yield make_styled_line(f"  and {len(abbreviated)} more:")
        for failure in abbreviated:
            one_line = "; ".join(failure.input.split("\n"))
            summary = textwrap.shorten(escape_line(one_line), 110, placeholder=" ...")
            yield make_styled_line(
                f"    {summary} (intermittent)" if failure.intermittent else f"    {summary}"
            )


@cache
def _wrap_statement(statement: str) -> list[str]:
    return textwrap.wrap(statement, 96)


def explain_status(result: Result) -> str:
    """Return the reason for the status of `result` as a sentence, or an empty string."""
    if result.lost:
        return f"The rule ran when the baseline was recorded, and cannot run now: {result.reason}"
    if result.status == "error":
        return f"An error in the adapter or in opconform: {result.reason}"
    note = "; ".join(dict.fromkeys(filter(None, (result.reason, result.switched_off))))
    return f"Note: {note}" if note else ""


def list_failure_details(failure: Failure) -> list[tuple[str, str]]:
    """Return the label and the text of each detail that is shown below the input of `failure`."""
    note = failure.note + (f" ({len(failure.earlier)})" if failure.earlier else "")
    if failure.intermittent and not note.startswith("intermittent"):
        note = f"intermittent; {note}" if note else "intermittent"
    rows = {
        "expected": failure.expected,
        "got" if failure.kind == "wrong" else failure.kind: failure.actual,
        "cause": failure.cause,
        "reachable": failure.reachability,
        "dialect": describe_dialect_changes(failure),
        "note": note,
        "known": failure.reason,
    }
    return [(label, text) for label, text in rows.items() if text]


def describe_failure(failure: Failure, verbose: bool) -> Iterator[Text]:
    for line in failure.input.split("\n"):
        yield make_styled_line(f"  {line if verbose else line[:MAX_LINE_LENGTH]}", "cyan")
    for label, text in list_failure_details(failure):
        shown_text = text if label == "cause" else text[:MAX_LINE_LENGTH]
        yield Text.assemble((f"    {label:9} ", "dim"), escape_line(shown_text))
    if verbose:
        yield Text()
        yield from (
            make_styled_line(f"      {line}".rstrip())
            for line in failure.repro.rstrip().split("\n")
        )


def collect_notes(report: Report, verbose: bool = False) -> Iterator[tuple[str, str]]:
    """Yield the text and style of each note on unsupported rules, discards, fixes and warnings."""
    yield from ((line, "") for line in _describe_unsupported_rules(report))
    yield from ((line, "") for line in describe_missing_methods(report, verbose))
    yield from collect_operator_notes(report, verbose)
    yield from ((line, "") for line in summarize_discards(report.results, verbose))
    if replayed_count := sum(result.reason == REPLAYED_REASON for result in report.results):
        yield f"Note on {format_count(replayed_count, 'operator')}: {REPLAYED_REASON}", "yellow"
    for result in report.results:
        has_specific_reason = result.is_not_reached and result.reason != NOT_REACHED_REASON
        has_note = result.status == "passed" and result.reason not in ("", REPLAYED_REASON)
        if has_specific_reason or has_note:
            yield f"Note on {result.target}, {result.title}: {result.reason}", "yellow"
        if result.mended:
            fixed = format_count(len(result.mended), "stored failure")
            yield f"Mended on {result.target}: {fixed} of {result.title}", "green"
    yield from ((f"Warning: {warning}", "yellow") for warning in report.warnings)


def _describe_unsupported_rules(report: Report) -> Iterator[str]:
    """Yield a line for each target and reason. Many missing methods share one line."""
    rule_counts = Counter(
        (result.target, result.reason)
        for result in report.results
        if result.status == "unsupported" and not result.subject
    )
    for target in report.targets:
        missing_method_keys = [
            (name, reason)
            for name, reason in rule_counts
            if name == target.name and reason.startswith(MISSING_METHOD_PREFIX)
        ]
        if len(missing_method_keys) > MAX_LISTED_MISSING_METHODS:
            total = sum(rule_counts.pop(key) for key in missing_method_keys)
            rule_counts[target.name, f"{MISSING_METHOD_PREFIX} methods for them"] = total
    for (name, reason), count in rule_counts.items():
        yield f"Unsupported on {name} ({format_count(count, 'rule')}): {reason}"


def format_failure_count(failures: Sequence[Failure], noun: str) -> str:
    """Count `failures`, as in `3 new failures (1 intermittent)`. Return "" if there are none."""
    if intermittent_count := sum(failure.intermittent for failure in failures):
        return f"{format_count(len(failures), noun)} ({intermittent_count:,} intermittent)"
    return format_count(len(failures), noun) if failures else ""


def _summarize_failures(results: Sequence[Result], is_known: bool) -> list[str]:
    """Count the known or the new failures, and those on invalid calls apart if there are any."""
    failures: dict[bool, list[Failure]] = {False: [], True: []}
    for result in results:
        selected = [failure for failure in result.failures if failure.known == is_known]
        failures[result.has_validation_failures] += selected
    noun = "known failure" if is_known else "new failure"
    other_text, validation_text = (format_failure_count(group, noun) for group in failures.values())
    if not validation_text:
        return [other_text]
    if other_text and all(result.subject for result in results if result.failures):
        other_text += " on valid calls"
    return [other_text, f"{validation_text} on invalid calls"]


def summarize_results(results: Sequence[Result]) -> list[str]:
    """Return the non-zero counts of the summary line, such as `12 rules passed`."""
    status_counts = Counter(
        result.display_status for result in results if not result.is_not_reached
    )
    unit = "rule"
    if results and all(result.subject for result in results):
        unit = "operator"
        failing = {result.subject for result in results if result.is_failing or result.failures}
        passing = {result.subject for result in results if result.status == "passed"}
        status_counts["passed"] = len(passing - failing)
        status_counts["unexercised"] = len(
            {
                result.subject
                for result in results
                if result.status == "unexercised" and result.is_faulty
            }
        )
    parts = [*_summarize_failures(results, False), *_summarize_failures(results, True)]
    if status_counts["error"]:
        parts.append(format_count(status_counts["error"], "error"))
    operators = group_by_operator(results).values()
    not_reached_count = sum(map(is_operator_not_reached, operators))
    incomplete_count = sum(any(result.is_not_reached for result in group) for group in operators)
    for count, noun, label in (
        (status_counts["lost"], "rule", "lost"),
        (status_counts["unexercised"], unit, "unexercised"),
        (not_reached_count, "operator", "not reached"),
        (incomplete_count - not_reached_count, "operator", "partly checked"),
        (status_counts["passed"], unit, "passed"),
        (sum(map(is_operator_unsupported, operators)), "operator", "unsupported"),
    ):
        if count:
            parts.append(f"{format_count(count, noun)} {label}")
    return [part for part in parts if part]


def summarize_report(report: Report, seconds: float | None = None) -> tuple[str, str]:
    """Return the overall status of `report`, such as `FAILED`, and its summary line."""
    parts = summarize_results(report.results)
    new_count = sum(not failure.known for result in report.results for failure in result.failures)
    if (finding_count := count_findings(report.results)) < new_count:
        parts.insert(0, format_count(finding_count, "distinct finding"))
    if report.unchecked_targets and not report.interrupted:
        parts.insert(0, f"no rule could run on {', '.join(report.unchecked_targets)}")
    if missing_shards := report.missing_shards:
        parts.insert(0, f"missing {' and '.join(missing_shards)}")
    status, _ = _STATUS_BY_EXIT_CODE[report.exit_code]
    is_out_of_time = status == "FAILED" and not any(result.is_faulty for result in report.results)
    if is_out_of_time or (status == "ERROR" and missing_shards):
        status = "INCOMPLETE"
    cases = format_case_counts(report.results)
    details = [
        ", ".join(parts) or "no rule finished",
        cases if seconds is None else f"{cases} in {seconds:.1f} s",
        f"seed {report.seed}",
    ]
    details += filter(None, map(format_libraries, report.targets))
    shard_index, shard_count = report.shard
    if shard_count > 1:
        details.append(f"shard {shard_index}/{shard_count}")
    return status, escape_line(" · ".join(details))
