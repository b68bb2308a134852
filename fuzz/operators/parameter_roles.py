"""The role that a tensor parameter's name suggests. It guides the search, never an outcome."""

import re
from functools import cache
from typing import Literal

Role = Literal[
    "offsets", "lengths", "permutation", "indices", "codes", "mask", "scalar", "result", "dense",
    "data",
]  # fmt: skip
"""What a tensor holds.

offsets: the boundaries of segments. lengths: the size of each segment. codes: integers that index
nothing. result: a row for each segment or for each value. dense: segments that are padded.
"""
SEGMENT_ROLES = frozenset({"offsets", "lengths", "permutation"})
INTEGER_ROLES = SEGMENT_ROLES | {"indices", "codes"}

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_ROLE_PATTERNS: dict[Role, str] = {
    "offsets": r"offsets?|\w*ptrs?|cumsum|cu|csr|splits|crow",
    "lengths": r"lengths?|\w*lens?|sizes?|counts?|num|numels|repeats|rows|columns|shapes?",
    "permutation": r"perms?|permutes?|permutation|order",
    "indices": r"index|indices|indexes|idx|ids?|labels?|targets?|positions?|pos|slots?|map|mapping"
    r"|locations?|tables?|segments?",
    "codes": r"types?|tys|kinds?|modes?|placements?|flags?",
    "mask": r"masks?|cond|condition",
    "scalar": r"rate|lr|eps|epsilon|step|threshold|seed",
    "result": r"grad|out|outputs?",
    "dense": r"dense|padded|y",
    "data": r"weights?|values?|vals|scores?|logits?|probs?|scales?|embeddings?|data|bias|state",
}


@cache
def split_words(name: str) -> tuple[str, ...]:
    return tuple([word.lower() for word in _WORD.findall(name)])


@cache
def infer_role(name: str) -> Role:
    """Return the role of the head noun of `name`: its last known word before any preposition."""
    words = split_words(name.partition("_per_")[0])
    if words[:1] == ("cu",):  # the usual abbreviation of "cumulative"
        return "offsets"
    if words == ("offset",):  # a shift, as in a deformable convolution or a quantizer
        return "data"
    if "num" in words:
        return "lengths"
    if "offset" in words or "offsets" in words:
        return "offsets"
    for word in reversed(words):
        for role, pattern in _ROLE_PATTERNS.items():
            if re.fullmatch(pattern, word):
                return role
    return "data"
