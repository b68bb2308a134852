"""Advice for the author of an adapter: methods to add, and dialect fields to set."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opconform.reports.formatting import format_count
from opconform.reports.model import Failure, Report, Result

MAX_LISTED_SUGGESTIONS = 5


class MethodSuggestion(NamedTuple):
    methods: tuple[str, ...]
    results: list[Result]
    """The unsupported rules that run once the adapter has all of `methods`."""


def suggest_methods(results: Sequence[Result]) -> list[MethodSuggestion]:
    """Return sets of methods that together unlock each unsupported rule of one target's `results`.

    Single methods that extend the adapter's own come first, and then the suites that it has begun.
    Within each group, the next set is the one that unlocks the most further rules for each method.
    """
    alternatives = [
        (result, [*map(frozenset, result.missing_methods)])
        for result in results
        if result.status == "unsupported" and result.missing_methods
    ]
    unlocked: dict[tuple[str, ...], list[Result]] = defaultdict(list)
    for methods in sorted({tuple(sorted(names)) for _, sets in alternatives for names in sets}):
        for result, sets in alternatives:
            if any(names.issubset(methods) for names in sets):
                unlocked[methods].append(result)
    begun_suites = {result.suite for result in results if result.status != "unsupported"}
    remaining = {result.rule for result, _ in alternatives}

    def rank_methods(methods: tuple[str, ...]) -> tuple[bool, bool, float, int]:
        further = [result for result in unlocked[methods] if result.rule in remaining]
        is_begun = any(result.suite in begun_suites for result in further)
        is_extension = len(methods) == 1 and any(
            methods[0] in result.completing_methods for result in further
        )
        return is_extension, is_begun, len(further) / len(methods), len(further)

    suggestions = []
    while remaining:
        best = max(unlocked, key=rank_methods)
        suggestions.append(MethodSuggestion(best, unlocked[best]))
        remaining -= {result.rule for result in unlocked[best]}
    return suggestions


def describe_missing_methods(report: Report, verbose: bool) -> Iterator[str]:
    """Yield one line for each target that could run more rules, or with `verbose` for each set."""
    for target in report.targets:
        suggestions = suggest_methods(report.get_results(target))
        prefix = f"To run more rules on {target.name}, add"
        if verbose:
            for methods, results in suggestions:
                rule_ids = ", ".join(result.rule for result in results)
                yield f"{prefix} {' + '.join(methods)}: {rule_ids}"
        elif suggestions:
            parts = [
                f"{' + '.join(methods)} ({format_count(len(results), 'rule')})"
                for methods, results in suggestions[:MAX_LISTED_SUGGESTIONS]
            ]
            if omitted_count := len(suggestions) - len(parts):
                parts.append(f"or {omitted_count} others that -v lists")
            yield f"{prefix} {', '.join(parts)}"


def describe_dialect_changes(failure: Failure) -> str:
    """Return the advice on the dialect fields that explain `failure`, or an empty string."""
    changes = [f"{name} to {json.dumps(value)}" for name, value in failure.dialect_changes.items()]
    return f"if this is deliberate, set {' or '.join(changes)}" if changes else ""
