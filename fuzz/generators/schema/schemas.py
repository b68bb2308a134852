"""Schema texts that are valid, reformatted, or of unspecified validity.

The generators build text directly, so that they are independent of the reference's printer.
"""

import re
import string
from collections.abc import Callable
from functools import lru_cache

from msgspec import Struct, field

from opconform.fuzz.generators.weights import expand_weights
from opconform.fuzz.source import Source
from opconform.reference_impl.schema.parser import TOKEN

_TYPES = (
    *expand_weights(("Tensor", 6), ("int", 3)), "float", "bool", "str", "Scalar",
    *expand_weights(("SymInt", 2)), "ScalarType", "Layout", "MemoryFormat", "SymBool", "complex",
    "Device", "Generator", "Storage", "Stream", "QScheme", "Any", "t",
)  # fmt: skip
_DICT_KEYS = ("str", "int", "float", "bool", "Tensor")
_UNION_MEMBERS = ("Tensor", "int", "str", "bool", "int[]", "Device")
_CONTAINER_KINDS = (*expand_weights(("Tuple", 2), ("Dict", 2)), "Future", "Union", "Await", "RRef")
_LIST_SIZES = (2, 1, 3, 0, 64, 2**31 - 1)
_ALIASES = (
    *expand_weights(("(a)", 2), ("(a!)", 2)), "(b)", "(b!)", "(a12!)", "(*)", "(a -> *)", "(a|b)",
    "(a! -> a|b)", "(b -> a)", "(*!)", "(a|b|c!)", "!", "(a|*)",
)  # fmt: skip
_ARGUMENT_NAMES = "abcdefghijklmnopqrstuvwxyz"
_UNUSUAL_ARGUMENT_NAMES = (
    "self",
    "_",
    "out",
    "Tensor",
    "int",
    "x1",
    "A_b",
    "__x",
    "e5",
    "inf",
    "j",
    "n" * 70,
)
_OPERATORS = ("f", "add_", "_f", "__iadd__", "F2", "int", "Tensor")
_NAMESPACES = ("ns::", "_test::", "A1::")
_OVERLOADS = (".out", ".Tensor", "._x", ".int_2", ".defaults")
_INTS = (
    "0", "1", "2", "-1", "100", "-100", str(2**31), str(2**53 + 1), str(2**63 - 1), str(-(2**63)),
)  # fmt: skip
_FLOATS = (
    "0.5", "1.0", "0.0", "-1.5", "0.1", "1e-05", "0.3333333333333333", "123456789.125", "-0.0",
    "1e10", "1e+22", "1.7976931348623157e308", "2.2250738585072014e-308",
)  # fmt: skip
_IMAGINARY = ("1j", "2.5j", "-1j")
_BOOLS = ("False", "True")
_LIST_ELEMENTS = (
    *expand_weights((("int", _INTS), 2)),
    ("SymInt", _INTS),
    ("float", _FLOATS),
    ("bool", _BOOLS),
)
_STRING_FRAGMENTS = (
    *expand_weights(("a", 2)), "mean", "B", "7", " ", ",", ")", "=", "->", "*", "#", "'", "\\n",
    "\\t", "\\\\", '\\"', "\\f", "\\001", "\\177", "é", "日", "\x80",
)  # fmt: skip
_DEVICES = ('"cpu"', '"meta"', '"cuda:1"')
_NAMED_DEFAULTS = (
    ("ScalarType", "float"), ("ScalarType?", "long"), ("int", "Mean"), ("Layout", "strided"),
    ("MemoryFormat", "contiguous_format"), ("ScalarType", "bfloat16"), ("ScalarType?", "float16"),
)  # fmt: skip


class SchemaParts(Struct):
    """The components of a schema text, which other generators may modify."""

    name: str
    arguments: list[str]
    results: list[str]
    bare_result: bool = False
    """Whether a single result is written without parentheses, where the grammar allows that."""

    def __str__(self) -> str:
        results = ", ".join(self.results)
        is_bare = self.bare_result and len(self.results) == 1 and results[0] != "("
        if not is_bare:
            results = f"({results})"
        return f"{self.name}({', '.join(self.arguments)}) -> {results}"


def _generate_alias(source: Source, probability: float) -> str:
    """Return an alias annotation with `probability`, and otherwise an empty string."""
    return source.choice(_ALIASES) if source.chance(probability) else ""


def _generate_type(source: Source, depth: int = 0) -> str:
    if depth < 2 and source.chance(0.1):
        text = _generate_container(source, depth + 1)
    else:
        text = source.choice(_TYPES)
        text += _generate_alias(source, 0.25 if text == "Tensor" else 0.04)
    for _ in source.repeat(3, 0.3):
        if not source.chance(0.45):
            text += "[]" + _generate_alias(source, 0.08)
        elif text[-1] != "?":
            text += "?"
    return text


def _generate_container(source: Source, depth: int) -> str:
    kind = source.choice(_CONTAINER_KINDS)
    if kind == "Tuple":
        elements = [_generate_type(source, depth) for _ in source.repeat(3, 0.75)]
        return f"({', '.join(elements)})"
    if kind == "Dict":
        key_type = source.choice(_DICT_KEYS)
        value_type = _generate_type(source, depth)
        return f"Dict({key_type}, {value_type}){_generate_alias(source, 0.1)}"
    if kind == "Union":
        unused_members = list(_UNION_MEMBERS)
        members = [source.take(unused_members) for _ in source.repeat(3, 0.3, min_count=2)]
        return f"Union({', '.join(members)})"
    return f"{kind}({_generate_type(source, depth)})"


def _generate_outer_type(source: Source) -> str:
    """Generate the type of an argument or result. Unlike a nested type, it may be a sized list."""
    text = _generate_type(source)
    if source.chance(0.07):
        text += f"[{source.choice(_LIST_SIZES)}]{_generate_alias(source, 0.1)}"
        if source.chance(0.3):
            text += "?"
    return text


def _generate_string(source: Source) -> str:
    fragments = [source.choice(_STRING_FRAGMENTS) for _ in source.repeat(5, 0.6)]
    return '"' + "".join(fragments) + '"'


def _generate_list_default(source: Source) -> tuple[str, str]:
    """Generate a list type and a default for it."""
    element_type, values = source.choice(_LIST_ELEMENTS)
    size = source.integer(1, 4) if source.chance(0.5) else ""
    list_type = f"{element_type}[{size}]"
    repeated_value = source.choice(values)
    if size and source.chance(0.3):
        return list_type, repeated_value
    is_varied = source.chance(0.6)
    items = [source.choice(values) if is_varied else repeated_value for _ in source.repeat(4, 0.75)]
    return list_type, f"[{', '.join(items)}]"


def _generate_uncommon_default(source: Source) -> tuple[str, str]:
    """Generate a type with an integer-for-float, named, device or imaginary default."""
    candidates = (
        ("float", source.choice(_INTS)),
        source.choice(_NAMED_DEFAULTS),
        (source.choice(("Device", "Device?")), source.choice(_DEVICES)),
        (source.choice(("complex", "Scalar")), source.choice(_IMAGINARY)),
    )
    return source.choice(candidates)


# Each entry generates a type and a default for it.
_DEFAULT_GENERATORS: tuple[Callable[[Source], tuple[str, str]], ...] = (
    lambda source: (
        source.choice(("int", "SymInt", "Scalar", "int?")),
        source.choice(_INTS),
    ),
    lambda source: (source.choice(("float", "Scalar", "float?")), source.choice(_FLOATS)),
    lambda source: (source.choice(("bool", "Scalar", "bool?")), source.choice(_BOOLS)),
    lambda source: (_generate_type(source, depth=1).removesuffix("?") + "?", "None"),
    lambda source: (source.choice(("str", "str?")), _generate_string(source)),
    *expand_weights((_generate_list_default, 2)),
    _generate_uncommon_default,
)


def _generate_argument(source: Source, name: str, has_default: bool) -> str:
    if not has_default:
        return f"{_generate_outer_type(source)} {name}"
    type_, default = source.choice(_DEFAULT_GENERATORS)(source)
    return f"{type_} {name}={default}"


def generate_schema_parts(source: Source, allow_variadic: bool = True) -> SchemaParts:
    """Generate a valid schema. With `allow_variadic`, arguments or results may end in `...`."""
    names = iter(_ARGUMENT_NAMES)
    unusual_names = list(_UNUSUAL_ARGUMENT_NAMES) if source.chance(0.1) else None

    def generate_name() -> str:
        return source.take(unusual_names) if unusual_names else next(names)

    arguments = [
        _generate_argument(source, generate_name(), has_default=False)
        for _ in source.repeat(6, 0.55)
    ]
    required_count = len(arguments)
    arguments += [
        _generate_argument(source, generate_name(), has_default=True) for _ in source.repeat(4, 0.4)
    ]
    keyword_arguments = [
        _generate_argument(source, generate_name(), has_default=source.chance(0.5))
        for _ in source.repeat(4, 0.25)
    ]
    if keyword_arguments:
        arguments += ["*", *keyword_arguments]
    elif allow_variadic and source.chance(0.08) and len(arguments) == required_count:
        arguments.append("...")

    has_named_results = source.chance(0.2)
    results = []
    for _ in source.repeat(4, 0.45):
        type_ = _generate_outer_type(source)
        results.append(f"{type_} {next(names)}" if has_named_results else type_)
    if allow_variadic and source.chance(0.03):
        results.append("...")

    operator = source.choice(_OPERATORS) if source.chance(0.1) else "f"
    if source.chance(0.3):
        operator = source.choice(_NAMESPACES) + operator
    if source.chance(0.25):
        operator += source.choice(_OVERLOADS)
    return SchemaParts(operator, arguments, results, bare_result=source.chance(0.6))


class SchemaText(Struct, frozen=True):
    text: str

    def __str__(self) -> str:
        return self.text


def generate_valid_schema(source: Source) -> SchemaText:
    """Generate a schema that every parser must accept."""
    return SchemaText(str(generate_schema_parts(source)))


class ReformattedSchema(Struct, frozen=True):
    text: str
    reformatted_text: str = field(name="odd")

    def __str__(self) -> str:
        return f"{self.reformatted_text!r}, another spelling of {self.text!r}"


_WORD_CHARACTERS = frozenset(string.ascii_letters + string.digits + "_")
_SPACINGS = ("", " ", "   ", "\t")
_SYNONYMS = {
    "0.5": (".5", "5e-1", "0.50", "5E-1"), "1.0": ("1.", "1e0", "10E-1"), "0.0": ("0.", "0e0"),
    "1e-05": ("0.00001", "1E-5"), "1e10": ("1e+10", "10000000000.0"), "?": ("??",),
    "(a)": ("(a -> a)", "(a|a)"), "(a|b)": ("(b|a)", "(a|b -> b|a)"), "(a!)": ("(a! -> a)",),
}  # fmt: skip
# The pieces that reformatting never splits: an alias annotation that has synonyms; a `?` with its
# preceding character where `??` is not allowed, such as after a sized list; or else one token.
_LEXEME = re.compile(r"\((?:a|a!|a\|b)\)(?!\?)|(?:(?<=\d)\]|\)|!)\?|" + TOKEN.pattern, TOKEN.flags)


def generate_reformatted_schema(source: Source) -> ReformattedSchema:
    """Generate a valid schema, and an equivalent with other whitespace, quotes and literals."""
    spacing = source.choice(_SPACINGS)
    line_break = source.choice(("\n", "\n    ", "\r\n")) if source.chance(0.25) else ""
    synonym_number = source.integer(1, 4) if source.chance(0.6) else 0
    text = str(generate_schema_parts(source))
    fragments = []
    previous_lexeme = " "
    for lexeme in _LEXEME.findall(text):
        if line_break and previous_lexeme in (",", "("):
            fragments.append(line_break)
        elif spacing:
            fragments.append(spacing)
        elif previous_lexeme[-1] in _WORD_CHARACTERS and lexeme[0] in _WORD_CHARACTERS:
            fragments.append(" ")
        fragments.append(_get_synonym(lexeme, synonym_number) if synonym_number else lexeme)
        previous_lexeme = lexeme
    return ReformattedSchema(text, "".join(fragments) + spacing)


@lru_cache(maxsize=1024)
def _get_synonym(lexeme: str, synonym_number: int) -> str:
    """Return the 1-based synonym `synonym_number` of `lexeme`, or `lexeme` if there is none."""
    if lexeme[0] == '"':
        if synonym_number % 2 == 1:
            return "'" + lexeme[1:-1].replace("'", "\\'") + "'"
        return lexeme.replace("B", "\\102")
    synonyms = _SYNONYMS.get(lexeme, ())
    return synonyms[synonym_number - 1] if synonym_number <= len(synonyms) else lexeme


_UNSPECIFIED_ARGUMENT_GENERATORS: tuple[Callable[[Source], str], ...] = (
    lambda source: f"int x={source.integer(1, 255):#{source.choice('xX')}}",
    lambda source: f"int[{source.choice((2**31, 2**32, 2**32 + 2, 2**40))}] x",
    lambda source: f"int[0x{source.integer(1, 16):x}] x",
    lambda source: f"complex x={source.choice(('25', '1.5', '0', '-2', '1e3'))}",
    lambda source: (
        f"float x={source.choice(('0x10', '5e-324', '1e-310', '007.5', '1' + '0' * 30))}"
    ),
    lambda source: f"int x={source.choice(('00', '-0', '- 1', '0001'))}",
    lambda source: f"int[]? x=[{source.choice(('', '1', '1, 2'))}]",
    lambda source: source.choice(('str[] x=["a"]', "Tensor[] x=[]", "int[] x=None", "Any x=None")),
    lambda source: f"{source.choice(('DeviceIndex', 'None', 'NoneType', 'Capsule'))} x",
    lambda source: f"int {source.choice(('if', 'in', 'None', 'class', 'a'))}",
)


def generate_unspecified_schema(source: Source) -> SchemaText:
    """Generate a schema that has one obvious meaning, but that a parser is free to reject."""
    unspecified_argument = source.choice(_UNSPECIFIED_ARGUMENT_GENERATORS)(source)
    arguments = [
        f"{source.choice(_TYPES)} {_ARGUMENT_NAMES[index]}" for index in source.repeat(3, 0.5)
    ]
    if source.chance(0.2):
        arguments.append("*")
    arguments.append(unspecified_argument)
    results = [source.choice(_TYPES) for _ in source.repeat(2, 0.4)]
    return SchemaText(str(SchemaParts("f", arguments, results)))
