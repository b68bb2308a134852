"""Showing the failures of one cause, in any number of operators, as one finding."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from opconform.reports.formatting import format_count
from opconform.reports.model import Failure, Result

_Member = tuple[Result, Failure]


def collapse_shared_causes(results: Sequence[Result]) -> list[Result]:
    """Return `results` with one failure for each cause, whose `cause` then lists the operators.

    A result is left out if another shows all of its failures. Known failures are grouped apart.
    """
    shown: dict[int, Failure | None] = {}
    for members in _group_failures(results):
        _, best = min(members, key=_rank_member)
        shown |= {id(failure): None for _, failure in members}
        shown[id(best)] = replace(best, cause=_describe_group(members))
    collapsed = []
    for result in results:
        failures = [
            item for failure in result.failures if (item := shown.get(id(failure), failure))
        ]
        has_new_failure = any(not failure.known for failure in failures)
        if not result.failures or (has_new_failure if result.status == "failed" else failures):
            collapsed.append(replace(result, failures=failures))
    return collapsed


def count_findings(results: Sequence[Result]) -> int:
    """Count the new failures, and those of one cause once."""
    collapsed = collapse_shared_causes(results)
    return sum(not failure.known for result in collapsed for failure in result.failures)


def _group_failures(results: Sequence[Result]) -> list[list[_Member]]:
    groups = defaultdict(list)
    for result in results:
        for failure in result.failures:
            if failure.cause:
                groups[result.target, failure.cause, failure.known].append((result, failure))
    return [*groups.values()]


def _rank_member(member: _Member) -> tuple[bool, bool, bool, int]:
    """Return a key that is lowest for the failure that a maintainer should see first."""
    result, failure = member
    is_reachable = failure.reachability.startswith("yes")
    return (
        failure.intermittent,
        not is_reachable,
        result.has_validation_failures,
        len(failure.input),
    )


def _describe_group(members: Sequence[_Member]) -> str:
    operators = sorted({result.task_name for result, _ in members})
    if len(operators) == 1:
        return ""
    count = format_count(len(operators), "operator")
    return f"{members[0][1].cause}, in {count}: {', '.join(operators)}"
