"""Merging of the reports of several shards, targets or rule selections."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from operator import attrgetter

from msgspec.structs import replace

from opconform.reports.discards import describe_discards, sum_discards
from opconform.reports.errors import UsageError
from opconform.reports.formatting import format_target
from opconform.reports.model import (
    Failure,
    Part,
    Report,
    Result,
    Status,
    TargetInfo,
    format_unreached_reason,
    get_signature,
    is_mostly_discarded,
)

# A merged result has the first of these statuses that any shard has. One shard's cases suffice
# to exercise a rule, but a rule that one shard could not run has not passed.
_STATUS_PRECEDENCE: list[Status] = [
    "error",
    "failed",
    "unsupported",
    "known",
    "passed",
    "unexercised",
]


def merge_reports(reports: Mapping[str, Report]) -> Report:
    """Merge `reports`, whose keys are the file names to use in error messages."""
    _check_same_run(reports)
    grouped_results: dict[tuple[str, str, str | None], list[Result]] = defaultdict(list)
    parts: dict[Part, None] = {}
    targets: dict[str, TargetInfo] = {}
    for report in sorted(reports.values(), key=attrgetter("interrupted", "shard")):
        for target in report.targets:
            earlier = targets.get(target.name, target)
            targets[target.name] = replace(
                target,
                libraries=dict(sorted((earlier.libraries | target.libraries).items())),
                implementations=earlier.implementations | target.implementations,
            )
        parts |= dict.fromkeys(_get_parts(report))
        for result in report.results:
            shard_result = replace(result, shards=result.shards or [report.shard])
            grouped_results[result.target, result.rule, result.subject].append(shard_result)
    # A complete rerun supersedes an interrupted part.
    current_parts = [
        part
        for part in parts
        if not (part.interrupted and replace(part, interrupted=False) in parts)
    ]
    first_report = next(iter(reports.values()))
    warnings = [warning for report in reports.values() for warning in report.warnings]
    merged = Report(
        seed=first_report.seed,
        engine=first_report.engine,
        interrupted=any(part.interrupted for part in current_parts),
        parts=current_parts,
        warnings=list(dict.fromkeys(warnings)),
        targets=list(targets.values()),
        results=[_merge_results(results) for results in grouped_results.values()],
    )
    if merged.interrupted:
        merged.saved_at = max(report.saved_at for report in reports.values())
    if not merged.missing_shards:
        merged.results = [_finalize_status(result) for result in merged.results]
    return merged


def _finalize_status(result: Result) -> Result:
    """Mark `result`, which includes all shards, as unexercised if they checked too little."""
    is_sharded_rule = not result.subject and any(count > 1 for _, count in result.shards)
    is_unchecked = result.is_deferred or is_mostly_discarded(result.cases, result.discarded)
    if is_sharded_rule and result.status == "passed" and is_unchecked:
        reason = describe_discards(result, verbose=False)
        return replace(result, status="unexercised", reason=reason, unreached="")
    if not result.unreached:
        return result
    reason = format_unreached_reason(result.cases, result.unreached)
    return replace(result, status="unexercised", reason=reason, unreached="")


def _check_same_run(reports: Mapping[str, Report]) -> None:
    """Raise `UsageError` if `reports` differ in a property that the parts of a run must share."""
    first_seen: dict[object, tuple[str, str]] = {}
    for name, report in reports.items():
        for key, value in _describe_run(report).items():
            first_name, first_value = first_seen.setdefault(key, (name, value))
            if value != first_value:
                raise UsageError(
                    f"{first_name} has {first_value} and {name} has {value}, so they are not one "
                    "run: render them separately, or compare them with `opconform diff`"
                )


def _describe_run(report: Report) -> dict[object, str]:
    """Return a description of each property of `report` that other parts of its run must share."""
    properties: dict[object, str] = {
        "seed": f"seed {report.seed}",
        "engine": f"the engine {report.engine}",
    }
    for target in report.targets:
        properties["target", target.name] = format_target(replace(target, libraries={}))
        for library, version in target.libraries.items():
            properties["library", target.name, library] = f"{library} {version}"
    for part in _get_parts(report):
        if part.options and part.shard[1] > 1:
            properties["options", part.run_key] = str(part.options)
        if part.configuration:
            properties["configuration", part.run_key] = part.configuration
    return properties


def _get_parts(report: Report) -> list[Part]:
    if report.parts:
        return report.parts
    targets = report.targets
    if report.interrupted and not targets:  # interrupted before any target was loaded
        targets = [TargetInfo("", "", "")]
    return [
        Part(
            target=target.name,
            selection=tuple(sorted(set(report.selection))),
            shard=report.shard,
            interrupted=report.interrupted,
            options=report.options,
            operators=target.operators,
            configuration=target.configuration,
        )
        for target in targets
    ]


def _merge_results(results: Sequence[Result]) -> Result:
    """Merge the `results` of one rule on one target. A repeated shard is counted once."""
    if len(results) == 1:
        return results[0]
    distinct_results = _deduplicate_shards(results)
    worst = min(
        results, key=lambda result: (_STATUS_PRECEDENCE.index(result.status), result.is_deferred)
    )
    reached = sum((Counter(result.reached) for result in distinct_results), Counter[str]())
    return replace(
        worst,
        cases=sum(result.cases for result in distinct_results),
        seconds=round(sum(result.seconds for result in distinct_results), 4),
        failures=_merge_failures(results, distinct_results),
        reached=dict(sorted(reached.items())),
        discarded=sum_discards(distinct_results),
        unreached="" if reached[worst.unreached] else worst.unreached,
        constraints=next(
            (result.constraints for result in (worst, *results) if result.constraints), {}
        ),
        lost=any(result.lost for result in results),
        mended=[case for case in worst.mended if all(case in result.mended for result in results)],
        shards=sorted(shard for result in distinct_results for shard in result.shards),
    )


def _merge_failures(results: Sequence[Result], distinct_results: Sequence[Result]) -> list[Failure]:
    """Return the smallest failure of each signature in `results`.

    A repeated shard, which is not in `distinct_results`, may add a failure but increases no count.
    """
    failures: dict[object, Failure] = {}
    for result in sorted(results, key=lambda result: result not in distinct_results):
        is_counted = any(result is distinct for distinct in distinct_results)
        for failure in result.failures:
            # The note of an intermittent failure may contain counts, which differ between shards.
            note = None if failure.intermittent else failure.note
            key = get_signature(failure), failure.known, note
            if previous := failures.get(key):
                count = previous.count + (failure.count if is_counted else 0)
                failures[key] = replace(min(previous, failure, key=_get_sort_key), count=count)
            else:
                failures[key] = failure
    return sorted(failures.values(), key=_get_sort_key)


def _deduplicate_shards(results: Sequence[Result]) -> list[Result]:
    """Return a subset of `results` that includes each shard exactly once."""
    subject = f"{results[0].title} on {results[0].target}"
    shard_counts = sorted({count for result in results for _, count in result.shards})
    if len(shard_counts) > 1:
        raise UsageError(
            f"{subject} was run in {shard_counts[0]} and in {shard_counts[1]} shards: "
            "merge one set of them"
        )
    distinct_results = []
    seen_shards: set[tuple[int, int]] = set()
    for result in sorted(results, key=lambda result: -len(result.shards)):
        if seen_shards.isdisjoint(result.shards):
            distinct_results.append(result)
            seen_shards.update(result.shards)
        elif not seen_shards.issuperset(result.shards):
            raise UsageError(
                f"two merged reports share some shards of {subject}, which would count twice: "
                "merge the original shard reports"
            )
    return distinct_results


def _get_sort_key(failure: Failure) -> tuple[bool, int, str]:
    return failure.known, len(failure.input), failure.input
