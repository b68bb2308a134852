"""Detection of misspelt operator names."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

_NAMESPACE = re.compile(r".*?(::|;)")
_MAX_NAME_LENGTH = 200


def find_similar_name(name: str, candidates: Iterable[str]) -> str | None:
    """Return one of `candidates` that is a likely correction of `name`, or None.

    It may differ by one letter, by case, by its namespace, or by a `.default` suffix.
    """
    if not 0 < len(name) <= _MAX_NAME_LENGTH:
        return None
    by_lowercase = {candidate.lower(): candidate for candidate in candidates if candidate != name}
    normalized_name = _normalize_name(name)
    for candidate in by_lowercase.values():
        if candidate and _normalize_name(candidate) == normalized_name:
            return candidate
    # A wrong, missing or swapped letter leaves at most two characters unmatched in the two names.
    cutoff = 1 - 1.1 / max(2, len(name))
    of_similar_length = [key for key in by_lowercase if abs(len(key) - len(name)) <= 1]
    matches = get_close_matches(name.lower(), of_similar_length, n=1, cutoff=cutoff)
    return by_lowercase[matches[0]] if matches else None


def _normalize_name(name: str) -> str:
    namespace = _NAMESPACE.match(name)
    return name[namespace.end() if namespace else 0 :].lower().removesuffix(".default")
