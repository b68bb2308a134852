"""The counts of a rule's outcomes."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from msgspec import Struct, field

from opconform.fuzz.engine.novelty import Fingerprint, compute_fingerprint
from opconform.fuzz.engine.regression_corpus import RegressionCorpus
from opconform.fuzz.outcomes import (
    CaseOutcome,
    Discarded,
    Passed,
    Signature,
    compute_signature,
    find_covering_signature,
)
from opconform.fuzz.rule import Rule
from opconform.fuzz.settings import Settings

_MAX_DISCARD_REASONS = 100
_OTHER_REASONS = "other reasons"


class RunStatistics(Struct):
    """The outcomes of some cases of one rule."""

    case_count: int = 0
    """The cases that passed or failed."""
    seconds: float = 0.0
    pass_counts: dict[tuple[str, ...], int] = field(default_factory=dict)
    """By the labels that the passing cases reached."""
    discarded: Counter[str] = field(default_factory=Counter)
    inapplicable: Counter[str] = field(default_factory=Counter)
    excluded: Counter[str] = field(default_factory=Counter)
    """Inputs from which no case was derived. They are reported, and affect no status."""
    failure_counts: Counter[Signature] = field(default_factory=Counter)
    regression_corpus: RegressionCorpus | None = None
    """None unless a baseline is being recorded."""
    fingerprints: set[Fingerprint] | None = None
    """None unless there is a time limit, which is shared out by novelty."""

    @classmethod
    def create(cls, settings: Settings) -> "RunStatistics":
        """Return empty statistics that collect what a run with `settings` needs."""
        return cls(
            regression_corpus=RegressionCorpus() if settings.is_recording else None,
            fingerprints=set() if settings.time_limit else None,
        )

    @property
    def reached(self) -> Counter[str]:
        """The number of passing cases that reached each label."""
        reached: Counter[str] = Counter()
        for labels, count in self.pass_counts.items():
            reached.update(dict.fromkeys(labels, count))
        return reached

    def add_outcome(
        self, rule: Rule[Any], case: Any, outcome: CaseOutcome, known: Sequence[Signature]
    ) -> bool:
        """Count `outcome` and return True, unless it is a failure that `known` does not cover."""
        if type(outcome) is Passed:
            labels = outcome.reached
            self.case_count += 1
            self.pass_counts[labels] = self.pass_counts.get(labels, 0) + 1
            if self.regression_corpus and known:
                self.regression_corpus.add_case(rule, case, known)
            if self.fingerprints is not None and (
                fingerprint := compute_fingerprint(rule, case, labels)
            ):
                self.fingerprints.add(fingerprint)
            return True
        if isinstance(outcome, Discarded):
            counts = self.inapplicable if outcome.is_inapplicable else self.discarded
            counts[outcome.reason] += 1
            return True
        assert not isinstance(outcome, Passed)
        signature = find_covering_signature(known, compute_signature(rule, case, outcome))
        if signature is None:
            return False
        self.case_count += 1
        self.failure_counts[signature] += 1
        return True

    def merge(self, other: "RunStatistics") -> None:
        """Add the counts of `other`, in bounded memory."""
        self.case_count += other.case_count
        self.seconds += other.seconds
        # Combinations of labels are counted label by label, as there can be very many.
        for label, count in other.reached.items():
            self.pass_counts[label,] = self.pass_counts.get((label,), 0) + count
        self.discarded.update(other.discarded)
        if len(self.discarded) > _MAX_DISCARD_REASONS:  # a reason may quote its case
            common = Counter(dict(self.discarded.most_common(_MAX_DISCARD_REASONS - 1)))
            common[_OTHER_REASONS] += self.discarded.total() - common.total()
            self.discarded = common
        self.inapplicable.update(other.inapplicable)
        self.excluded.update(other.excluded)
        self.failure_counts.update(other.failure_counts)
        if self.regression_corpus and other.regression_corpus:
            self.regression_corpus.merge(other.regression_corpus)
