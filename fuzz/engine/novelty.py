"""An estimate, in constant memory, of the share of a rule's recent cases that were new."""

from array import array
from collections.abc import Iterable
from typing import Any
from zlib import crc32

from opconform.fuzz.cases import encode_json
from opconform.fuzz.rule import Rule

_SAMPLING_INTERVAL = 16
_TABLE_SIZE = 2**13

Fingerprint = tuple[int, int]
"""A digest of a case, and one of its behaviour: its features and the labels that it reached."""


def compute_fingerprint(rule: Rule[Any], case: Any, reached: Iterable[str]) -> Fingerprint | None:
    """Return the fingerprint of `case`, or None if it is not in the sample.

    The sample is selected by content, so that every repeat of a sampled case is sampled too.
    """
    case_digest, remainder = divmod(crc32(encode_json(case)), _SAMPLING_INTERVAL)
    if remainder:
        return None
    behaviour = [sorted(rule.cases.kind.list_features(case)), sorted(reached)]
    return case_digest, crc32(encode_json(behaviour))


class NoveltyEstimator:
    def __init__(self) -> None:
        self._cases = _DigestTable()
        self._behaviours = _DigestTable()
        self._sample_count = self._new_case_count = self._new_behaviour_count = 0.0

    def add_fingerprints(self, fingerprints: Iterable[Fingerprint], case_count: int) -> None:
        """Add the `fingerprints` that were sampled from `case_count` cases."""
        self._sample_count += case_count / _SAMPLING_INTERVAL
        for case_digest, behaviour_digest in fingerprints:
            self._new_case_count += self._cases.insert_digest(case_digest)
            self._new_behaviour_count += self._behaviours.insert_digest(behaviour_digest)

    def estimate_novelty(self) -> float:
        """Return 0 if every case was a repeat, and up to 1. Each call halves the past's weight."""
        # Adding 1 to both counts keeps a small sample from giving an estimate of 0.
        case_share, behaviour_share = (
            min((new_count + 1) / (self._sample_count + 1), 1)
            for new_count in (self._new_case_count, self._new_behaviour_count)
        )
        self._sample_count /= 2
        self._new_case_count /= 2
        self._new_behaviour_count /= 2
        # Features are coarse, so a new case has value even if its behaviour is not new.
        return (case_share + behaviour_share) / 2


class _DigestTable:
    """A direct-mapped cache. A rule with more digests than it holds keeps counting as new."""

    def __init__(self) -> None:
        self._slots = array("I")

    def insert_digest(self, digest: int) -> bool:
        """Store `digest`, and return whether it was absent."""
        if not self._slots:
            self._slots = array("I", [0]) * _TABLE_SIZE
        index = digest % _TABLE_SIZE
        is_new = self._slots[index] != digest
        self._slots[index] = digest
        return is_new
