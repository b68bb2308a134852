"""Comparison of two reports, for `opconform diff`."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct
from rich.text import Text

from opconform.reports.errors import UsageError
from opconform.reports.formatting import escape_line, format_status, format_target
from opconform.reports.model import Failure, Report, Result, TargetInfo, get_signature
from opconform.reports.render.terminal import describe_failure, print_lines

ChangeKind = Literal["broke", "mended", "no longer runs", "newly runs"]
_STYLES: dict[ChangeKind, str] = {
    "broke": "bold red",
    "mended": "bold green",
    "no longer runs": "bold yellow",
    "newly runs": "dim",
}
_STATUS_BY_EXIT_CODE = {
    0: ("NOTHING BROKE", "bold green"),
    1: ("BROKEN", "bold red"),
    2: ("INCOMPLETE", "bold yellow"),
}


class ResultChange(Struct):
    kind: ChangeKind
    old: Result | None
    new: Result | None
    failures: list[Failure] = []


class ReportDiff(Struct):
    targets: list[tuple[TargetInfo, TargetInfo]]
    changes: list[ResultChange]
    warnings: list[str]
    is_incomplete: bool
    """The new report is interrupted, has only some of the shards, or ran out of time."""

    @property
    def exit_code(self) -> int:
        if any(change.kind in ("broke", "no longer runs") for change in self.changes):
            return 1
        return 2 if self.is_incomplete else 0


def compare_reports(old: Report, new: Report) -> ReportDiff:
    """Compare the results of `old` and `new`, pairing their targets by name.

    If each report has one target, the two are paired whatever their names, as for a fork.
    """
    pairs = [
        (old_target, new_target)
        for old_target in old.targets
        for new_target in new.targets
        if old_target.name == new_target.name
    ]
    if len(old.targets) == len(new.targets) == 1:
        pairs = [(old.targets[0], new.targets[0])]
    changes: list[ResultChange] = []
    common_rule_count = 0
    for old_target, new_target in pairs:
        old_results = {result.title: result for result in old.get_results(old_target)}
        new_results = {result.title: result for result in new.get_results(new_target)}
        common_rule_count += len(old_results.keys() & new_results.keys())
        for title in old_results | new_results:
            changes += _compare_results(old_results.get(title), new_results.get(title))
    if not common_rule_count:
        raise UsageError("the two reports have no rule of any target in common")
    paired_names = {target.name for target, _ in pairs}
    for result in old.results:
        if result.target not in paired_names:
            changes += _compare_results(result, None)
    has_other_shard = new.shard[1] > 1 and new.shard != old.shard
    is_incomplete = _is_incomplete(new) or has_other_shard
    changes.sort(
        key=lambda change: any(
            result and result.has_validation_failures for result in (change.old, change.new)
        )
    )
    return ReportDiff(pairs, changes, list(_collect_warnings(old, new, pairs)), is_incomplete)


def _is_incomplete(report: Report) -> bool:
    is_out_of_time = any(result.is_not_reached for result in report.results)
    return report.interrupted or bool(report.missing_shards) or is_out_of_time


def _has_run(result: Result | None) -> bool:
    return result is not None and result.status != "unsupported"


def _compare_results(old: Result | None, new: Result | None) -> Iterator[ResultChange]:
    if new and new.is_not_reached:
        return
    if old and old.is_not_reached:
        old = None
    if not (old and new and _has_run(old) and _has_run(new)):
        if _has_run(old) or _has_run(new):
            yield ResultChange("no longer runs" if _has_run(old) else "newly runs", old, new)
    elif new.status in ("error", "unexercised"):
        if old.status != new.status:
            yield ResultChange("broke", old, new)
    elif old.status in ("error", "unexercised"):
        # The old run did not check the target, so a failure now does not show a regression.
        yield ResultChange("newly runs" if new.failures else "mended", old, new)
    else:
        if new_failures := _subtract_failures(new, old):
            yield ResultChange("broke", old, new, new_failures)
        # A search that stopped early, and so has a reason, does not show that a failure is fixed.
        has_stopped_early = new.time_limited or (new.status != "passed" and new.reason)
        if not has_stopped_early and (fixed_failures := _subtract_failures(old, new)):
            yield ResultChange("mended", old, new, fixed_failures)


def _subtract_failures(result: Result, other: Result) -> list[Failure]:
    """Return the failures of `result` that `other` does not have."""
    return [
        failure
        for failure in result.failures
        if not any(_is_same_failure(failure, other_failure) for other_failure in other.failures)
    ]


def _is_same_failure(first: Failure, second: Failure) -> bool:
    """Compare signatures, and accept features that are a subset of the other failure's.

    Two runs may shrink a failure by different amounts, which leaves one with more features.
    """
    has_features = first.features and second.features
    if not has_features or (first.kind, first.what) != (second.kind, second.what):
        return get_signature(first) == get_signature(second)
    first_features, second_features = set(first.features), set(second.features)
    return first_features <= second_features or second_features <= first_features


def _collect_warnings(
    old: Report, new: Report, pairs: list[tuple[TargetInfo, TargetInfo]]
) -> Iterator[str]:
    if (old.seed, old.engine, old.shard) != (new.seed, new.engine, new.shard):
        yield "The seeds, engines or shards differ, so a rare failure may be in one report only."
    for index, (label, report) in enumerate((("old", old), ("new", new))):
        if _is_incomplete(report):
            yield f"The {label} report is incomplete."
        paired = [pair[index] for pair in pairs]
        if unpaired_names := [target.name for target in report.targets if target not in paired]:
            yield f"Only the {label} report has {', '.join(unpaired_names)}."


def print_diff(diff: ReportDiff) -> None:
    lines = [
        Text(f"{format_target(old)} -> {format_target(new)}", "bold") for old, new in diff.targets
    ]
    for kind in _STYLES:
        if changes := [change for change in diff.changes if change.kind == kind]:
            lines += [Text(), *(line for change in changes for line in _format_change(change))]
    lines += [Text(), *(Text(escape_line(warning), "yellow") for warning in diff.warnings)]
    counts = Counter(change.kind for change in diff.changes)
    detail = ", ".join(f"{kind}: {counts[kind]:,}" for kind in _STYLES if counts[kind])
    lines.append(Text.assemble(_STATUS_BY_EXIT_CODE[diff.exit_code], f" · {detail or 'no change'}"))
    print_lines(lines)


def _format_change(change: ResultChange) -> Iterator[Text]:
    result = change.new or change.old
    assert result
    old_status = format_status(change.old) if change.old else "not run"
    new_status = format_status(change.new) if change.new else "not run"
    reason = f" ({change.new.reason})" if change.new and change.new.reason else ""
    yield Text.assemble(
        (change.kind.upper(), _STYLES[change.kind]),
        escape_line(f" {result.title} · {result.target}: {old_status} -> {new_status}{reason}"),
    )
    for failure in change.failures:
        yield from describe_failure(failure, verbose=False)
