"""Passing cases that a baseline stores with a known failure, so that it hides no new one."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

from opconform.fuzz.outcomes import Signature
from opconform.fuzz.rule import Rule

REGRESSION_CASE_COUNT = 50
"""A baseline entry stores this many of the smallest cases, and up to as many varied ones."""
_MAX_CANDIDATES = 4 * REGRESSION_CASE_COUNT
FeaturesByCase = dict[bytes, frozenset[str]]
"""The features of each case, by its stored JSON."""


class RegressionCorpus:
    """For each set of required features, the best passing cases that have them all."""

    def __init__(self) -> None:
        self._cases: dict[frozenset[str], FeaturesByCase] = {}

    def add_case(self, rule: Rule[Any], case: Any, signatures: Iterable[Signature]) -> None:
        """Keep the passing `case` as a candidate for each of `signatures` that it would match."""
        kind = rule.cases.kind
        features = frozenset((kind.list_fine_features or kind.list_features)(case))
        for signature in signatures:
            required = signature.case_features
            if required and required <= features:
                self._add_candidates(required, {kind.encode_case_json(case): features})

    def merge(self, other: "RegressionCorpus") -> None:
        for required, cases in other._cases.items():
            self._add_candidates(required, cases)

    def remove_case(self, encoded_case: bytes) -> None:
        for cases in self._cases.values():
            cases.pop(encoded_case, None)

    def select_cases(self, required: frozenset[str]) -> FeaturesByCase:
        """Select the smallest cases with `required`, then those that add the most features."""
        pool = {
            case: features
            for common_features, cases in self._cases.items()
            if required <= common_features
            for case, features in cases.items()
        }
        by_size = sorted(pool, key=lambda case: (len(case), case))
        smallest_by_features = {pool[case]: case for case in reversed(by_size)}
        selected = by_size[:REGRESSION_CASE_COUNT]
        remaining = [
            case
            for case in by_size[REGRESSION_CASE_COUNT:]
            if smallest_by_features[pool[case]] == case
        ]
        remaining.sort(key=lambda case: len(pool[case]))
        uncovered = set(chain(*pool.values())).difference(*(pool[case] for case in selected))
        while remaining and len(selected) < 2 * REGRESSION_CASE_COUNT:
            best = max(remaining, key=lambda case: len(pool[case] & uncovered))
            selected.append(best)
            remaining.remove(best)
            uncovered -= pool[best]
        return {case: pool[case] for case in selected}

    def _add_candidates(self, required: frozenset[str], cases: FeaturesByCase) -> None:
        candidates = self._cases.setdefault(required, {})
        candidates.update(cases)
        if len(candidates) > _MAX_CANDIDATES:
            self._cases[required] = self.select_cases(required)
