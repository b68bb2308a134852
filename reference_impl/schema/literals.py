"""Parsing and formatting of default values."""

import math
import re

from ..errors import SchemaError

Constant = bool | int | float | complex | str | None
Default = Constant | tuple[Constant, ...]

# The names of each dtype, indexed by its ScalarType code.
_DTYPE_NAMES = (
    "uint8", "int8", "int16 short", "int32 int", "int64 long", "float16 half", "float32 float",
    "float64 double", "complex32 chalf", "complex64 cfloat complex", "complex128 cdouble", "bool",
    "qint8", "quint8", "qint32", "bfloat16",
)  # fmt: skip
NAMED_CONSTANTS: dict[str, Constant] = {
    "None": None,
    "True": True,
    "False": False,
    "Mean": 1,
    "strided": 0,
    "contiguous_format": 0,
    **{name: code for code, names in enumerate(_DTYPE_NAMES) for name in names.split()},
}

_INT64_RANGE = range(-(2**63), 2**63)
_ESCAPES = dict(zip("\\\"'abfnvt", "\\\"'\a\b\f\n\v\t", strict=True))
_ESCAPE_PATTERN = re.compile(rb"\\([0-3][0-7]{2}|.)", re.DOTALL)
_ESCAPE_TRANSLATION = {code: f"\\{code:03o}" for code in (*range(32), 127)} | {
    ord(char): f"\\{letter}" for letter, char in _ESCAPES.items() if char != "'"
}


def parse_number(text: str, type_name: str) -> int | float | complex:
    """Parse the optionally signed number `text` as a default of the type `type_name`."""
    digits = text.lstrip("-")
    is_hexadecimal = digits[:2] in ("0x", "0X")
    if len(digits) > 400:
        raise SchemaError("the number is too long")
    if is_hexadecimal or digits.isdigit():
        integer = int(text, 16 if is_hexadecimal else 10)
        if type_name not in ("float", "complex"):
            if integer not in _INT64_RANGE:
                raise SchemaError("the integer does not fit in 64 bits")
            return integer
        text = str(integer) if is_hexadecimal else text
    value = float(text.removesuffix("j"))
    if math.isinf(value):
        raise SchemaError("the number is too large for a float")
    if text.endswith("j"):
        return complex(0, value)
    return complex(value) if type_name == "complex" else value


def parse_string(token: str) -> str:
    """Parse the quoted string `token`. Octal escapes are UTF-8 bytes."""
    try:
        return _ESCAPE_PATTERN.sub(_decode_escape, token[1:-1].encode()).decode()
    except UnicodeError:
        raise SchemaError("the string is not valid UTF-8") from None


def _decode_escape(match: re.Match[bytes]) -> bytes:
    code = match[1].decode("latin-1")
    if len(code) == 3:
        return bytes([int(code, 8)])
    if code not in _ESCAPES:
        raise SchemaError(f"{code!r} is not a valid escape character")
    return _ESCAPES[code].encode()


def format_literal(value: Default) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(format_literal, value))}]"
    if isinstance(value, str):
        return f'"{value.translate(_ESCAPE_TRANSLATION)}"'
    if isinstance(value, complex):
        if value.real and value.imag:
            raise SchemaError(f"{value} cannot be written: a default is real or imaginary")
        return repr(value.real) if value.real else f"{value.imag!r}j"
    if (isinstance(value, float) and not math.isfinite(value)) or (
        isinstance(value, int) and value not in _INT64_RANGE
    ):
        raise SchemaError(f"{value} cannot be written as a default")
    return repr(value)
