"""The Markdown page that lists the failures in the built-in baselines."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import get_args

from opconform.adapters.targets import BASELINE_DIRECTORY
from opconform.reports.baseline import BaselineEntry, Severity, TargetBaseline, read_baseline
from opconform.reports.formatting import format_count
from opconform.reports.render.markdown import escape_markdown, format_code_block
from opconform.runner.rule_registry import get_all_rules

_MAX_LINE_LENGTH = 140
_SEVERITIES: tuple[Severity, ...] = get_args(Severity)
_INTRODUCTION = """\
# Findings

This page is the output of `opconform findings`. It lists the [baselines](baselines.md) that ship
with opconform, grouped by reason, each with its smallest case. The reasons and
[severities](baselines.md#triage-fields) are model-labelled, and the runtimes' maintainers have not
confirmed them. A location is a path in the runtime's repository. For a reproducer of a fault,
run `opconform run TARGET --rule RULE --baseline builtin -v`, or under `RUNTIME.ops`,
`opconform ops --runtime RUNTIME --op OPERATOR --baseline builtin -v`. PyTorch's of
`quantized_decomposed` also need their module, `torch.ao.quantization.fx._decomposed`.
"""


@dataclass
class _Finding:
    """The baseline entries of one release that have the same reason."""

    entries: list[BaselineEntry] = field(default_factory=list)
    cases: list[tuple[str, str]] = field(default_factory=list)
    """The rule id and the formatted case of each entry."""

    @property
    def severity(self) -> Severity:
        """The highest severity of the entries."""
        return min((entry.severity for entry in self.entries), key=_SEVERITIES.index)

    @property
    def rule_ids(self) -> set[str]:
        return {rule_id for rule_id, _ in self.cases}


def render_findings_page() -> str:
    findings_by_release = _read_findings()
    lines = [
        _INTRODUCTION,
        "| release | findings | high | medium | low | rules broken |",
        "|---|---|---|---|---|---|",
        *(_format_summary_row(*item) for item in findings_by_release.items()),
    ]
    for release, findings in findings_by_release.items():
        lines += ["", f"## {release}", *(f"\n{_format_finding(item)}" for item in findings)]
    return "\n".join(lines)


def _read_findings() -> dict[str, list[_Finding]]:
    """Return the findings of each release in the built-in baselines, most severe first."""
    releases: dict[str, dict[str, _Finding]] = defaultdict(lambda: defaultdict(_Finding))
    for path in sorted(BASELINE_DIRECTORY.glob("*.json")):
        for name, baseline in read_baseline(path).baselines.items():
            # A variant, such as a sanitized build, shows the same faults in other ways.
            release = f"{name.partition('+')[0]} {baseline.version}"
            for entry, rule_id, case in _iterate_entries(baseline):
                finding = releases[release][entry.reason]
                finding.entries.append(entry)
                finding.cases.append((rule_id, case))
    return {
        release: sorted(findings.values(), key=lambda item: _SEVERITIES.index(item.severity))
        for release, findings in releases.items()
    }


def _iterate_entries(baseline: TargetBaseline) -> Iterator[tuple[BaselineEntry, str, str]]:
    """Yield each entry of `baseline` with its rule id and its formatted case."""
    for title, entries in baseline.rules.items():
        rule = title.partition(" ")[0]
        for entry in entries:
            yield entry, rule, str(get_all_rules()[rule].cases.kind.decode_case(entry.case))


def _format_summary_row(release: str, findings: list[_Finding]) -> str:
    anchor = release.replace(".", "").replace(" ", "-")
    counts = Counter(finding.severity for finding in findings)
    rule_ids = {rule_id for finding in findings for rule_id in finding.rule_ids}
    cells = [len(findings), counts["high"], counts["medium"], counts["low"], len(rule_ids)]
    return f"| [{release}](#{anchor}) | {' | '.join(map(str, cells))} |"


def _format_finding(finding: _Finding) -> str:
    """Format `finding` as a list item, with its shortest case."""
    rule, case = min(finding.cases, key=lambda item: (len(item[1]), item))
    other_rule_count = len(finding.rule_ids) - 1
    other_rules = f" and {format_count(other_rule_count, 'other rule')}" if other_rule_count else ""
    severity = f"**{finding.severity.capitalize()}.** " if finding.severity else ""
    lines = [
        line if len(line) <= _MAX_LINE_LENGTH else f"{line[:_MAX_LINE_LENGTH]} ..."
        for line in case.split("\n")
    ]
    paragraphs = [
        f"- {severity}{escape_markdown(finding.entries[0].reason)} (`{rule}`{other_rules})",
        _format_references(finding.entries),
        format_code_block("\n".join(lines)),
    ]
    # The indentation keeps each paragraph inside the list item.
    return "\n\n  ".join(text.replace("\n", "\n  ") for text in paragraphs if text)


def _format_references(entries: list[BaselineEntry]) -> str:
    """Format the distinct locations and upstream reports of `entries` as one paragraph."""
    locations = dict.fromkeys(f"`{entry.location}`" for entry in entries if entry.location)
    urls = dict.fromkeys(f"<{entry.upstream}>" for entry in entries if entry.upstream)
    sections = {"Location": locations, "Upstream report": urls}
    return " ".join(f"{label}: {', '.join(items)}." for label, items in sections.items() if items)
