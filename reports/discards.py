"""Descriptions of the cases that were generated but not checked."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from opconform.reports.formatting import format_count
from opconform.reports.model import Result

MAX_SUMMARY_RESULTS = 5
MAX_SUMMARY_REASON_LENGTH = 120


def sum_discards(results: Sequence[Result]) -> dict[str, int]:
    """Return the number of discarded cases in `results` by reason, in descending order."""
    counts: Counter[str] = Counter()
    for result in results:
        counts.update(result.discarded)
    return dict(counts.most_common())


def format_case_counts(results: Sequence[Result]) -> str:
    """Format the totals of `results`, for example `900 cases (100 more discarded)`."""
    checked_text = format_count(sum(result.cases for result in results), "case")
    discarded_count = sum(result.discarded_count for result in results)
    return (
        f"{checked_text} ({discarded_count:,} more discarded)" if discarded_count else checked_text
    )


def describe_discards(result: Result, verbose: bool = True) -> str:
    """Format the discard count of `result`, with all reasons if `verbose` or else the top one."""
    if not result.discarded_count:
        return ""
    total = format_count(result.cases + result.discarded_count, "case")
    reasons = _format_reasons(sum_discards([result]), verbose)
    return f"{result.discarded_count:,} of {total} discarded: {reasons}"


def summarize_discards(results: Sequence[Result], verbose: bool) -> Iterator[str]:
    """Yield a line for each of `results` that discarded cases.

    Unless `verbose`, only the `MAX_SUMMARY_RESULTS` highest rates of each target get a line.
    """
    by_target = defaultdict(list)
    for result in sorted(results, key=_get_check_rate):
        if result.discarded_count:
            by_target[result.target].append(result)
    for target, target_results in by_target.items():
        listed = target_results if verbose else target_results[:MAX_SUMMARY_RESULTS]
        for result in listed:
            yield f"{result.title} on {target}: {describe_discards(result, verbose)}"
        if omitted := target_results[len(listed) :]:
            count = format_count(sum(result.discarded_count for result in omitted), "case")
            yield f"{format_count(len(omitted), 'other result')} on {target}: {count} discarded"


def _get_check_rate(result: Result) -> float:
    return result.cases / max(result.cases + result.discarded_count, 1)


def _format_reasons(counts: Mapping[str, int], verbose: bool) -> str:
    if verbose:
        return "; ".join(f"{reason} ({count:,})" for reason, count in counts.items())
    reason, count = next(iter(counts.items()))
    shortened = reason
    if len(reason) > MAX_SUMMARY_REASON_LENGTH:
        shortened = f"{reason[:MAX_SUMMARY_REASON_LENGTH]}..."
    if len(counts) == 1:
        return shortened
    return f"{shortened} ({count:,}), and {format_count(len(counts) - 1, 'other reason')}"
