"""A report as a short job summary in Markdown: what is new, and where.

Every table, list and text has a limit, so the summary stays far below GitHub's 1 MiB.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from html import escape as escape_html
from urllib.parse import quote

from opconform.reports.formatting import (
    escape_line,
    escape_multiline,
    format_count,
    format_names,
    format_table_status,
    format_target,
    truncate_text,
)
from opconform.reports.model import Failure, Report, Result, SourceLocation
from opconform.reports.render.shared_causes import collapse_shared_causes
from opconform.reports.render.terminal import (
    collect_notes,
    list_failure_details,
    summarize_report,
    summarize_results,
)
from opconform.reports.repository import find_repository_root

MAX_TABLE_ROWS = 20
MAX_REPRODUCERS = 10
_MAX_NOTES = 30
_MAX_CELL_LENGTH = 160
_MAX_LINE_LENGTH = 500
_MAX_CODE_LENGTH = 6000
# An underscore inside a word is not escaped: it is common in names, and is not markup there.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~#$]|\b_+|_+\b|^[-+]|:(?=//)")
_ResultFailure = tuple[Result, Failure]


def render_markdown(report: Report) -> str:
    status, detail = summarize_report(report)
    blocks = [f"# opconform: {status}", _format_text(detail, _MAX_LINE_LENGTH)]
    if len(report.targets) > 1:
        rows = [
            [
                _format_text(format_target(target)),
                ", ".join(summarize_results(report.get_results(target))) or "no rule ran",
            ]
            for target in report.targets
        ]
        blocks += _format_table(["target", "results"], rows, "target")
    blocks += [*_format_new_failures(report), *_format_unchecked_rules(report)]
    if notes := [note for note, _ in collect_notes(report)]:
        if len(notes) > _MAX_NOTES:
            notes[_MAX_NOTES:] = [f"and {format_count(len(notes) - _MAX_NOTES, 'more note')}"]
        listing = "\n".join(f"- {_format_text(note, _MAX_LINE_LENGTH)}" for note in notes)
        blocks.append(_format_details("Notes", listing))
    return "\n\n".join(blocks) + "\n"


def escape_markdown(text: str) -> str:
    """Escape `text` so that it renders as one line without markup."""
    return _MARKUP.sub(lambda match: "".join(f"\\{char}" for char in match[0]), escape_line(text))


def format_code_block(text: str, language: str = "") -> str:
    """Wrap `text` in a fence that is longer than any run of backticks in it."""
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}{language}\n{escape_multiline(text)}\n{fence}"


def _format_text(text: str, max_length: int = _MAX_CELL_LENGTH) -> str:
    return escape_markdown(truncate_text(escape_line(text), max_length))


def _format_details(title: str, body: str) -> str:
    summary = escape_html(truncate_text(escape_line(title), _MAX_CELL_LENGTH))
    return f"<details><summary>{summary}</summary>\n\n{body}\n\n</details>"


def _format_table(header: Sequence[str], rows: Sequence[Sequence[str]], noun: str) -> Iterator[str]:
    """Yield a table of the first `rows`, and a count of the others, each of which is a `noun`."""
    lines = (header, ["---"] * len(header), *rows[:MAX_TABLE_ROWS])
    yield "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    if len(rows) > MAX_TABLE_ROWS:
        yield f"And {format_count(len(rows) - MAX_TABLE_ROWS, f'more {noun}')}."


def _list_new_failures(results: Sequence[Result]) -> list[_ResultFailure]:
    return [
        (result, failure) for result in results for failure in result.failures if not failure.known
    ]


def _select_failures(results: Sequence[Result]) -> list[_ResultFailure]:
    """Select new failures of as many operators or rules as fit, those on valid calls first."""
    failures = _list_new_failures(collapse_shared_causes(results))
    counts: Counter[tuple[str, str]] = Counter()
    priorities = []
    for index, (result, _) in enumerate(failures):
        counts[key := (result.target, result.task_name)] += 1
        priorities.append((result.has_validation_failures, counts[key], index))
    indices = sorted(index for *_, index in sorted(priorities)[:MAX_TABLE_ROWS])
    return [failures[index] for index in indices]


def _format_new_failures(report: Report) -> Iterator[str]:
    if not (all_failures := _list_new_failures(report.results)):
        return
    yield "## New failures"
    selected = _select_failures(report.results)
    if len(all_failures) > MAX_TABLE_ROWS:
        yield from _format_rule_counts(all_failures, report)
    if len(selected) < len(all_failures):
        yield (
            f"Below are {len(selected):,} of the {len(all_failures):,} new failures, no two with "
            "the same known cause. The HTML and JSON reports have all of them."
        )
    columns = {
        "target": [_format_text(result.target) for result, _ in selected],
        "operator": [_format_text(result.subject or "") for result, _ in selected],
        "rule": [_format_text(result.rule) for result, _ in selected],
        "source": [_format_location(failure.source) for _, failure in selected],
        "failure": [_format_outcome(failure) for _, failure in selected],
    }
    if len(report.targets) == 1:
        del columns["target"]
    columns = {"#": [str(index + 1) for index in range(len(selected))]} | {
        name: cells for name, cells in columns.items() if any(cells)
    }
    yield from _format_table([*columns], [*zip(*columns.values(), strict=True)], "failure")
    for number, (result, failure) in enumerate(selected[:MAX_REPRODUCERS], 1):
        yield _format_details(f"Reproducer {number}: {result.title}", _format_failure(failure))


def _format_rule_counts(failures: Sequence[_ResultFailure], report: Report) -> Iterator[str]:
    """Yield a table of the number of `failures` of each rule, and of where they are."""
    names_by_rule = defaultdict(list)
    for result, _ in failures:
        names_by_rule[result.rule].append(result.subject or result.target)
    rows = [
        [_format_text(rule), f"{len(names):,}", _format_names(names)]
        for rule, names in sorted(names_by_rule.items(), key=lambda item: -len(item[1]))
    ]
    has_operators = any(result.subject for result in report.results)
    yield from _format_table(
        ["rule", "new failures", "operators" if has_operators else "targets"], rows, "rule"
    )


def _format_names(names: Sequence[str]) -> str:
    return format_names([*map(_format_text, dict.fromkeys(names))], 3)


def _format_location(location: SourceLocation | None) -> str:
    """Format `location`, as a link to the checked commit under GitHub Actions."""
    if not location:
        return ""
    text = _format_text(str(location))
    server, repository, commit = (
        os.environ.get(f"GITHUB_{name}") for name in ("SERVER_URL", "REPOSITORY", "SHA")
    )
    # `Path.is_file` raises `OSError` for a name that is too long.
    is_in_repository = os.path.isfile(f"{find_repository_root()}/{location.path}")  # noqa: PTH113
    if not (server and repository and commit and is_in_repository):
        return text
    path = quote(location.path, errors="backslashreplace")
    return f"[{text}]({server}/{repository}/blob/{commit}/{path}#L{location.line})"


def _format_outcome(failure: Failure) -> str:
    if failure.kind == "wrong":
        outcome = f"expected {_format_text(failure.expected)}, got {_format_text(failure.actual)}"
    else:
        outcome = f"{failure.kind}: {_format_text(failure.actual)}"
    return f"intermittent: {outcome}" if failure.intermittent else outcome


def _format_failure(failure: Failure) -> str:
    details = list_failure_details(failure)
    if failure.source:
        details.append(("source", f"{failure.source}: {failure.source.text}"))
    lines = [
        truncate_text(escape_multiline(failure.input), 4 * _MAX_LINE_LENGTH),
        *(
            f"  {label:9} {truncate_text(escape_line(text), _MAX_LINE_LENGTH)}"
            for label, text in details
        ),
    ]
    description = format_code_block("\n".join(lines))
    if len(escape_multiline(failure.repro)) > _MAX_CODE_LENGTH:
        return f"{description}\n\nThe reproducer is long: see the HTML or JSON report."
    language = "cpp" if failure.repro.startswith(("//", "#include")) else "python"
    return f"{description}\n\n{format_code_block(failure.repro, language)}"


def _format_unchecked_rules(report: Report) -> Iterator[str]:
    """Yield a table of the rules that fail the run by an error, or by checking nothing."""
    groups = defaultdict(list)
    for result in report.results:
        if result.is_failing and result.display_status != "failed":
            groups[format_table_status(result), result.reason].append(result)
    rows = [
        [
            status,
            _format_names([result.rule for result in results]),
            _format_names([result.subject or result.target for result in results]),
            _format_text(reason, _MAX_LINE_LENGTH),
        ]
        for (status, reason), results in sorted(groups.items(), key=lambda item: item[0][0])
    ]
    if rows:
        yield "## Not checked"
        yield from _format_table(["status", "rules", "on", "reason"], rows, "reason")
