"""The check that an error message states: a condition, or an expected rank, dtype or size."""

import re
from functools import lru_cache

from msgspec import Struct

from opconform.fuzz.operators.argument_properties import Attribute
from opconform.fuzz.operators.conditions import parse_condition
from opconform.fuzz.operators.error_hints import parse_dtype, strip_boilerplate

_QUOTED_CONDITION = re.compile(
    r"(?:Expected|Check failed:|[Aa]ssert\w* failed:|Error:) (.+?)"
    r"(?: to be true| \(\S+ vs\. | INTERNAL ASSERT|, but |, got |$)"
)
_TERM = r"[A-Za-z_]\w*(?:\[\w+\])?(?:\.\w+(?:\(-?\d*\)|\[-?\d+\])?)?"
_MUST = r"'? (?:must|should|needs to|has to|to) "
_PROSE_CONDITIONS = (
    (rf"({_TERM}){_MUST}be ([<>]=?) ?(-?\d+|{_TERM})", r"\1 \2 \3"),
    (rf"({_TERM}){_MUST}be (?:a )?positive", r"\1 > 0"),
    (rf"({_TERM}){_MUST}be non-?negative", r"\1 >= 0"),
    (rf"({_TERM}){_MUST}be (?:greater|larger) than (-?\d+|{_TERM})", r"\1 > \2"),
    (rf"({_TERM}){_MUST}be (?:less|smaller) than (-?\d+|{_TERM})", r"\1 < \2"),
    (rf"({_TERM}){_MUST}be (?:divisible by|a multiple of) (\d+|{_TERM})", r"\1 % \2 == 0"),
    (rf"({_TERM}){_MUST}(?:be equal to|equal|match|be) (-?\d+|{_TERM})", r"\1 == \2"),
    (rf"(\w+){_MUST}have the same (?:shape|size)s? as '?(\w+)", r"\1.shape == \2.shape"),
    (rf"(\w+){_MUST}have the same length as '?(\w+)", r"len(\1) == len(\2)"),
    (rf"(\w+){_MUST}have the same d?type as '?(\w+)", r"\1.dtype == \2.dtype"),
    (rf"(\w+) and (\w+){_MUST}have the same (?:shape|size)", r"\1.shape == \2.shape"),
    (rf"(\w+) and (\w+){_MUST}have the same length", r"len(\1) == len(\2)"),
    (rf"(\w+) and (\w+){_MUST}have the same d?type", r"\1.dtype == \2.dtype"),
    (r"mismatch between (\w+) and (\w+)", r"len(\1) == len(\2)"),
)
_SHAPE_PATTERN = re.compile(
    rf"(\w+){_MUST}(?:be|[a-z ]*shape[a-zA-Z ]*) ?[\[(](\w+(?:, ?\w+)+)[\])]"
)
_MISSING_DIM = re.compile(r"in range of \[-(\d), \d\], but got (\d)\)|specified as (\d) but")
_FOUND = re.compile(r"\b(?:but|[Ff]ound|[Gg]ot|not implemented for|[Uu]nsupported|not support)\b")
_RANK = re.compile(r"(?<![\w.])(\d)(?:-?[Dd]\b|[- ]dim)|rank (?:of |must be )?(\d)\b")
_SYNONYMS = {
    "one dim": "1 dim", "two dim": "2 dim", "three dim": "3 dim", "four dim": "4 dim",
    "one-dim": "1 dim", "two-dim": "2 dim", "a vector": "1 dim", "a matrix": "2 dim",
    "unsigned char": "uint8", "long int": "int64",
}  # fmt: skip
_SCALAR_CONVERSION = re.compile(r"Tensor with (\d+) elements cannot be converted")
_WORD = re.compile(r"[A-Za-z_]\w*")


class Mismatch(Struct, frozen=True):
    """A tensor, which the message may not name, has the wrong value of `attribute`."""

    attribute: Attribute
    expected: tuple[int | str, ...]
    """Empty if the message says only what is wrong."""
    found: int | str | None


class StatedCheck(Struct, frozen=True):
    conditions: tuple[str, ...]
    """Expressions that `parse_condition` accepts. They may name variables that are unknown."""
    mismatch: Mismatch | None
    words: tuple[str, ...]
    named_sizes: tuple[tuple[str, str], ...]
    """Pairs such as `("K", "x.size(0)")`, from a shape such as `[K, 5]`."""


@lru_cache(maxsize=4096)
def parse_stated_check(message: str) -> StatedCheck:
    message = strip_boilerplate(message)
    text = message.partition(": ")[2] or message  # without the type of the exception
    quoted = (_QUOTED_CONDITION.search(part) for part in (text, message))
    conditions = [match[1] for match in quoted if match and parse_condition(match[1])][:1]
    mismatch, named_sizes = None, []
    if not conditions:
        mismatch = _parse_mismatch(text)
        for pattern, template in _PROSE_CONDITIONS:
            if match := re.search(pattern, text):
                conditions.append(match.expand(template))
        if match := _SHAPE_PATTERN.search(text):
            name, sizes = match[1], match[2].replace(" ", "").split(",")
            conditions.append(f"{name}.dim() == {len(sizes)}")
            for axis, size in enumerate(sizes):
                conditions.append(f"{name}.size({axis}) == {size}")
                if size.isidentifier():
                    named_sizes.append((size, f"{name}.size({axis})"))
    return StatedCheck(
        tuple(filter(parse_condition, conditions)),
        mismatch,
        tuple(_WORD.findall(text)),
        tuple(named_sizes),
    )


def _parse_mismatch(text: str) -> Mismatch | None:
    if match := _SCALAR_CONVERSION.search(text):
        return Mismatch("numel", (1,), int(match[1]))
    if match := _MISSING_DIM.search(text):
        min_rank = int(match[2] or match[3]) + 1
        return Mismatch("rank", tuple(range(min_rank, max(min_rank, 4) + 1)), int(match[1] or 0))
    for phrase, replacement in _SYNONYMS.items():
        text = text.replace(phrase, replacement)
    separator = _FOUND.search(text)
    index = separator.start() if separator else len(text)
    expectation, finding = text[:index], text[index:]
    if ranks := [int(first or second) for first, second in _RANK.findall(expectation)]:
        found_rank = re.search(r"(?<![\w\[(])(\d)(?!\d)", finding.partition("[")[0])
        return Mismatch("rank", tuple(ranks), int(found_rank[1]) if found_rank else None)
    expected, found = _list_dtypes(expectation), _list_dtypes(finding)
    if expected or found:
        return Mismatch("dtype", expected, found[0] if found else None)
    return None


def _list_dtypes(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, map(parse_dtype, _WORD.findall(text)))))
