"""Decoding of untrusted JSON, with limits on its size and depth and with precise errors."""

import re
from array import array
from collections.abc import Callable
from itertools import accumulate
from typing import TypeVar

import msgspec

MAX_DEPTH = 200
MAX_VALUES = 20_000_000
Decoded = TypeVar("Decoded")

_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'"[]{}'))
# As signed bytes: +1 for an opening bracket, and -1 for a closing one.
_DEPTH_DELTAS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_ESCAPE = re.compile(rb"\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f][0-9a-f]{2})|\\.", re.I | re.S)
"""Captures a lone surrogate. Before Python 3.11.5, one possessive match would miss it."""


class JsonError(ValueError):
    """Invalid or oversized JSON. The message is a clause, to be printed after a colon."""


def check_bounds(data: bytes) -> None:
    """Raise `JsonError` if `data` exceeds `MAX_VALUES` or `MAX_DEPTH`.

    Decoding a few megabytes of brackets would otherwise overflow the stack or use gigabytes.
    """
    if len(data) <= MAX_DEPTH:
        return
    bracket_count = data.count(b"[") + data.count(b"{")
    if bracket_count + data.count(b",") > MAX_VALUES:
        raise JsonError(f"it has over {MAX_VALUES:,} values")
    if bracket_count > MAX_DEPTH and _measure_depth(data) > MAX_DEPTH:
        raise JsonError(f"it is nested more than {MAX_DEPTH} deep")


def decode_json(data: bytes, decode: Callable[[bytes], Decoded]) -> Decoded:
    """Return `decode(data)`, and convert its errors to `JsonError`.

    `data`, or the document that contains it, must have passed `check_bounds`.
    """
    try:
        return decode(data)
    except msgspec.ValidationError as error:
        raise JsonError(str(error)[:400]) from None
    except UnicodeError:
        raise JsonError("it is not UTF-8") from None
    except msgspec.DecodeError as error:
        # msgspec reports a lone surrogate as truncated input.
        if surrogate := next((match for match in _ESCAPE.finditer(data) if match[1]), None):
            escape = surrogate[1].decode()
            cause = f"{escape} is half of a surrogate pair (byte {surrogate.start(1)})"
            raise JsonError(cause) from None
        raise JsonError(str(error)) from None


def _measure_depth(data: bytes) -> int:
    """Return the maximum nesting depth of the brackets that are outside strings in `data`."""
    without_escapes = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    quotes_and_brackets = without_escapes.translate(None, _NON_STRUCTURAL_BYTES)
    # After a split at the quotes, the segments with an even index are outside strings.
    brackets = b"".join(quotes_and_brackets.replace(b'""', b"").split(b'"')[::2])
    return max(accumulate(array("b", brackets.translate(_DEPTH_DELTAS))), default=0)
