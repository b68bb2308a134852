"""Hints parsed from an operator's error messages. They guide the search, never an outcome."""

import re
from functools import lru_cache

from msgspec import Struct

from opconform.reference_impl.tensor.dtypes import DTYPES, get_dtypes_of_kind
from opconform.reference_impl.tensor.layout import Ints

USABLE_DTYPES = DTYPES.keys() - get_dtypes_of_kind("quantised", "bits") - {"complex32"}
MAX_HINTED_INTEGER = 4096
_DTYPE_ALIASES = {name: name for name in USABLE_DTYPES} | {
    "float": "float32", "fp32": "float32", "double": "float64", "half": "float16",
    "fp16": "float16", "bf16": "bfloat16", "fp8": "float8_e4m3fn", "long": "int64",
    "int": "int32", "integer": "int64", "short": "int16", "char": "int8", "byte": "uint8",
    "boolean": "bool", "complex": "complex64", "complexfloat": "complex64",
    "complexdouble": "complex128", "float8": "float8_e4m3fn", "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2", "fp8e4nv": "float8_e4m3fn", "fp8e5": "float8_e5m2",
}  # fmt: skip
_WORD = re.compile(r"[A-Za-z_][\w-]*")
_INTEGER = re.compile(r"(?<![\w.])-?\d{1,9}(?![\d.]\d)")
_SHAPE = re.compile(r"[\[(](\d{1,4}(?:(?:, ?| ?x ?)\d{1,4})*),?[\])]")
_LOCATION = re.compile(r"\w+\.(?:cpp|cc|cu|cuh|h|hpp):\d+")
_BOILERPLATE = re.compile(
    rf"\[[A-Z]\d+ [\d:.]+ \S+:\d+\] |{_LOCATION.pattern},?"
    r"|\s*\((?:Could this error message be|originally from) .*"
)
"""A log prefix, a source location, and the suffixes that PyTorch's macros add."""


class ErrorHints(Struct, frozen=True):
    template: str = ""
    """The source location, and the words except dtypes. It identifies the check that failed."""
    integers: Ints = ()
    shapes: tuple[Ints, ...] = ()
    dtypes: tuple[str, ...] = ()
    words: tuple[str, ...] = ()
    message: str = ""


def parse_dtype(word: str) -> str | None:
    return _DTYPE_ALIASES.get(word.lower().removesuffix("tensor"))


def strip_boilerplate(message: str) -> str:
    return _BOILERPLATE.sub("", message)


@lru_cache(maxsize=4096)
def parse_error_hints(message: str) -> ErrorHints:
    locations = _LOCATION.findall(message)
    message = strip_boilerplate(message)
    words = _WORD.findall(message)
    template_words = [
        word for word in words if not parse_dtype(word) and word.replace("_", "").isalpha()
    ]
    integers = [
        integer
        for integer in map(int, _INTEGER.findall(message))
        if abs(integer) <= MAX_HINTED_INTEGER
    ]
    shapes = [tuple(map(int, re.findall(r"\d+", shape))) for shape in _SHAPE.findall(message)]
    return ErrorHints(
        template=" ".join(locations + template_words),
        integers=tuple(dict.fromkeys(integers)),
        shapes=tuple(shapes),
        dtypes=tuple(dict.fromkeys(filter(None, map(parse_dtype, words)))),
        words=tuple(dict.fromkeys(words[1:])),  # the first word is the type of the exception
        message=message,
    )
