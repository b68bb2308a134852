"""Rendering of a coverage report as text: unused entries, missing operators and a summary."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from opconform.reports.coverage import CoverageReport
from opconform.reports.formatting import escape_line, format_count
from opconform.reports.render.terminal import print_lines

MAX_UNUSED_ENTRIES = 20


def print_coverage(coverage: CoverageReport, verbose: bool, hints: Sequence[str] = ()) -> None:
    lines = [
        *_format_unused_entries(coverage, verbose),
        *_format_missing_operators(coverage),
        _format_summary(coverage),
    ]
    lines += [Text(escape_line(note), "dim") for note in (*coverage.notes, *hints)]
    print_lines(lines)


def _format_unused_entries(coverage: CoverageReport, verbose: bool) -> Iterator[Text]:
    listed = [
        entry
        for index, entry in enumerate(coverage.unused)
        if verbose or entry.suggestion or index < MAX_UNUSED_ENTRIES
    ]
    for entry in listed:
        hint = f": did you mean {entry.suggestion}?" if entry.suggestion else ""
        yield Text.assemble(
            ("UNUSED  ", "yellow"), escape_line(f"{entry.entry} (line {entry.line}){hint}")
        )
    if omitted_count := len(coverage.unused) - len(listed):
        yield Text(f"        and {omitted_count:,} more: add -v to see them", "dim")
    if listed:
        yield Text()


def _format_missing_operators(coverage: CoverageReport) -> Iterator[Text]:
    for missing in coverage.missing:
        operator, reason = escape_line(missing.operator), escape_line(missing.reason)
        yield Text.assemble(("MISSING ", "bold red"), (operator, "bold"), f": {reason}")
        yield Text(escape_line(f"        needed by {', '.join(missing.models)}"), "dim")
    if coverage.missing:
        yield Text()


def _format_summary(coverage: CoverageReport) -> Text:
    needed = format_count(len(coverage.needed), "operator")
    missing_count = len({missing.operator for missing in coverage.missing})
    parts = [
        f"{missing_count:,} of {needed} missing"
        if missing_count
        else f"{needed} needed, none missing",
        f"{len(coverage.unused):,} unused",
        f"{format_count(len(coverage.models), 'model')} for {coverage.runtime}",
    ]
    status = ("COVERED", "bold green") if coverage.covered else ("NOT COVERED", "bold red")
    return Text.assemble(status, f": {' · '.join(parts)}")
