"""The failures, statistics and status of one campaign. Several threads may add to them at once."""

import threading
from collections import Counter
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec.structs import replace

from opconform.fuzz.engine.novelty import NoveltyEstimator
from opconform.fuzz.engine.regression_corpus import RegressionCorpus
from opconform.fuzz.engine.statistics import RunStatistics
from opconform.fuzz.outcomes import Signature, compute_signature, find_covering_signature
from opconform.fuzz.rule import Rule
from opconform.fuzz.settings import Settings
from opconform.fuzz.triage.reproduction import Finding
from opconform.reports.model import (
    MISSING_METHOD_PREFIX,
    Failure,
    Result,
    Status,
    format_unreached_reason,
    is_mostly_discarded,
)

_CRASHES_BEFORE_AVOIDING = 20
_MIN_CASES_FOR_UNEXERCISED = 200
_STOPPED_EARLY = "the search stopped early, as it had found enough"


class Findings:
    def __init__(self, rule: Rule[Any], settings: Settings) -> None:
        self.rule = rule
        self.statistics = RunStatistics(
            regression_corpus=RegressionCorpus() if settings.is_recording else None
        )
        self.accepted: dict[Signature, str] = {}
        """The baseline's signatures, with their reasons."""
        self.fixed_cases: dict[Signature, Any] = {}
        """The baseline's cases that no longer fail, as stored."""
        self.error = ""
        self.unsupported_reason = ""
        self.missing_methods: list[list[str]] = []
        self.completing_methods: list[str] = []
        self.leak = ""
        """A description of the target's memory leak, if it has one."""
        self.has_stopped_early = False
        self.has_complete_round = False
        """Whether it has once run all of its cases for a round before the time limit."""
        self.stalled_seconds = 0.0
        """The duration of the longest call that had exceeded the timeout at a hard deadline."""
        self.replayed_count = 0
        """How many of the counted cases are stored ones."""
        self.known_signatures: tuple[Signature, ...] = ()
        """The signatures of the findings, the baseline's first. Their failures need no triage."""
        self._settings = settings
        self._findings: dict[Signature, Finding] = {}
        self._regressions: dict[tuple[Signature, str], Finding] = {}
        self._novelty = NoveltyEstimator()
        self._lock = threading.RLock()

    def list_findings(self) -> list[tuple[Signature, Finding]]:
        with self._lock:
            return list(self._findings.items())

    @property
    def avoided_features(self) -> tuple[frozenset[str], ...]:
        """The features of each known hang, and of each crash that has recurred often."""
        counts = self.statistics.failure_counts
        return tuple(
            signature.features
            for signature in self.known_signatures
            if signature.features
            and signature.kind != "wrong"
            and (signature.kind == "hang" or counts[signature] >= _CRASHES_BEFORE_AVOIDING)
        )

    @property
    def new_failure_count(self) -> int:
        with self._lock:
            new_count = sum(not finding.is_known for finding in self._findings.values())
            return new_count + len(self._regressions)

    @property
    def is_left_to_other_shards(self) -> bool:
        """Whether this shard has nothing to report for the rule."""
        has_result = (
            self.statistics.case_count or self.error or self.unsupported_reason or self._findings
        )
        return self._is_small_shard and not has_result

    @property
    def _is_small_shard(self) -> bool:
        """Whether this is a shard with too few cases to show that the rule is unexercised."""
        case_count = self.statistics.case_count + self.statistics.discarded.total()
        return self._settings.shard[1] > 1 and case_count < _MIN_CASES_FOR_UNEXERCISED

    def add_statistics(self, statistics: RunStatistics) -> None:
        with self._lock:
            self.statistics.merge(statistics)
            case_count = statistics.case_count + statistics.discarded.total()
            self._novelty.add_fingerprints(statistics.fingerprints or (), case_count)

    def estimate_novelty(self) -> float:
        """Return the share of the recent cases that were new, from 0 to 1."""
        with self._lock:
            return self._novelty.estimate_novelty()

    def add_regression_cases(self, signature: Signature, passing_cases: Iterable[Any]) -> None:
        """Offer `passing_cases` for the baseline entry with `signature`, if one is recorded."""
        if corpus := self.statistics.regression_corpus:
            with self._lock:
                for case in passing_cases:
                    corpus.add_case(self.rule, case, [signature])

    def get_signature(self, finding: Finding) -> Signature:
        signature = compute_signature(self.rule, finding.case, finding.failure)
        return replace(signature, features=finding.features or signature.features)

    def add_finding(self, finding: Finding) -> None:
        """Add `finding` under its signature, and merge into it the new findings that it covers."""
        signature = self.get_signature(finding)
        full_signature = compute_signature(self.rule, finding.case, finding.failure)
        counts = self.statistics.failure_counts
        with self._lock:
            if signature not in self.accepted:
                existing = [*self.accepted, *self._findings]
                signature = find_covering_signature(existing, full_signature) or signature
            if signature in self._findings:
                counts[signature] += 1
                return
            if signature in self.accepted:
                finding.is_known, finding.reason = True, self.accepted[signature]
                self.fixed_cases.pop(signature, None)
            for narrower, other in list(self._findings.items()):
                if signature.covers(narrower) and not other.is_known:
                    finding.count += other.count + counts.pop(narrower, 0)
                    del self._findings[narrower]
            self._findings[signature] = finding
            self.known_signatures = tuple(
                sorted(self._findings, key=lambda known: known not in self.accepted)
            )

    def remove_finding(self, signature: Signature) -> None:
        """Remove the finding with `signature`, and have a recorded baseline drop its entry."""
        with self._lock:
            finding = self._findings.pop(signature)
            if finding.is_known:
                self.fixed_cases[signature] = self.rule.cases.kind.encode_case(finding.case)
            self.known_signatures = tuple(
                known for known in self.known_signatures if known != signature
            )

    def add_regression(self, entry_signature: Signature, finding: Finding) -> None:
        """Add `finding`, whose case a baseline entry stores as passing. It is always new."""
        finding.note = "this case passed when the baseline was recorded"
        key = entry_signature, finding.failure.what
        with self._lock:
            if key in self._regressions:
                self._regressions[key].count += 1
            else:
                self._regressions[key] = finding

    def build_result(self, target_name: str) -> Result:
        statistics = self.statistics
        with self._lock:
            failures = [self._build_failure(*item) for item in self._findings.items()]
            failures += [
                self._build_failure(None, finding) for finding in self._regressions.values()
            ]
            failures.sort(key=lambda failure: (failure.known, len(failure.input), failure.input))
            status, reason = self._compute_status(failures)
            discarded = statistics.discarded + statistics.inapplicable + statistics.excluded
            return Result(
                target=target_name,
                rule=self.rule.id,
                status=status,
                cases=statistics.case_count,
                seconds=round(statistics.seconds, 4),
                failures=failures,
                statement=self.rule.statement,
                reached=dict(sorted(statistics.reached.items())),
                discarded=dict(discarded.most_common()),
                reason=reason,
                missing_methods=self.missing_methods,
                completing_methods=self.completing_methods,
                unreached=self._unreached_label if status == "passed" else "",
                mended=[
                    case
                    for signature, case in self.fixed_cases.items()
                    if not self._has_undefined_behaviour(signature.features)
                ],
            )

    def _compute_status(self, failures: list[Failure]) -> tuple[Status, str]:
        """Return the status of the rule, with the reason for it."""
        if self.error:
            return "error", self.error
        if self.unsupported_reason:
            return "unsupported", self.unsupported_reason
        if failures:
            are_known = all(failure.known for failure in failures)
            reason = _STOPPED_EARLY if self.has_stopped_early else ""
            return "known" if are_known else "failed", reason
        discarded, case_count = self.statistics.discarded, self.statistics.case_count
        if not case_count:
            return "unexercised", _get_main_reason(discarded)
        if self._is_small_shard:
            return "passed", self.leak
        is_applicable = discarded.total() > self.statistics.inapplicable.total()
        if is_applicable and is_mostly_discarded(case_count, discarded):
            share = f"{discarded.total():,} of {case_count + discarded.total():,} cases"
            return "unexercised", f"{share} were discarded: {_get_main_reason(discarded)}"
        if self._unreached_label:
            return "unexercised", format_unreached_reason(case_count, self._unreached_label)
        return "passed", self.leak

    @property
    def _unreached_label(self) -> str:
        """The rule's `exercised_by` label if no case has reached it, or else an empty string."""
        label = self.rule.exercised_by
        if not label or self._settings.case_count == 0 or self.statistics.reached[label]:
            return ""
        return label

    def _build_failure(self, signature: Signature | None, finding: Finding) -> Failure:
        """Convert `finding` for the report. `signature` is None for a regression."""
        failure, kind = finding.failure, self.rule.cases.kind
        features = signature.features if signature else kind.list_features(finding.case)
        description = str(finding.case)
        return Failure(
            kind=failure.kind,
            message=f"{description}: expected {failure.expected}, got {failure.actual}",
            case=kind.encode_case(finding.case),
            repro=finding.reproducer,
            what=failure.what,
            features=sorted(set(features)),
            input=description,
            expected=failure.expected,
            actual=failure.actual,
            count=finding.count + (self.statistics.failure_counts[signature] if signature else 0),
            known=finding.is_known,
            reason=finding.reason,
            note=finding.note,
            cause=finding.diagnosis.cause,
            reachability=finding.diagnosis.reachability,
            marks=failure.marks,
            source=finding.source,
            dialect_changes=finding.dialect_changes,
            intermittent=finding.is_intermittent,
            earlier=[kind.encode_case(case) for case in finding.earlier],
            passing=self._select_passing_cases(signature.case_features) if signature else [],
        )

    def _select_passing_cases(self, features: frozenset[str]) -> list[Any]:
        corpus = self.statistics.regression_corpus
        if not (corpus and features):
            return []
        # For a kind with crash features, the task has already removed the unsafe cases by testing.
        is_filtered = self.rule.cases.kind.list_crash_features is not None
        return [
            msgspec.json.decode(case)
            for case, case_features in corpus.select_cases(features).items()
            if is_filtered or not self._has_undefined_behaviour(case_features)
        ]

    def _has_undefined_behaviour(self, features: frozenset[str]) -> bool:
        """Return whether cases with `features` can cause a memory error, so may pass by chance."""
        return any(
            finding.failure.is_memory_error
            and signature.features
            and signature.features <= features
            for signature, finding in self._findings.items()
        )


def _get_main_reason(reasons: Counter[str]) -> str:
    """Return the most common of `reasons`, preferring those that are not a missing method."""
    return min(
        reasons,
        key=lambda reason: (reason.startswith(MISSING_METHOD_PREFIX), -reasons[reason]),
        default="no case ran",
    )
