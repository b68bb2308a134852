"""Feature extraction for schema texts.

The simplest choice of each kind (a Tensor, a tuple, an argument) has no feature, and types that
fail in the same way share a feature. Otherwise one bug would produce many failure signatures.
"""

import math
import re
from collections.abc import Iterator

from opconform.fuzz.generators.schema.malformed import RandomText
from opconform.fuzz.generators.schema.schemas import ReformattedSchema
from opconform.reference_impl import Alias, Argument, SchemaError, Type, parse_schema
from opconform.reference_impl.schema.model import CONTAINERS, INT_LIKE, Constant

_SYNTAX_PATTERNS = {
    # An operator that is not named f, or an argument name of more than one character.
    "odd-name": re.compile(r"^(?!(?:\w+::)?f\b)|(?<=[\w)\]?!]) \w\w"),
    "hexadecimal": re.compile(r"\b0[xX]"),
    "named-constant": re.compile(r"=(?!None|True|False)[A-Za-z]"),
    "escape": re.compile(r"\\"),
    # A default without an imaginary part, as in "complex a=1.5".
    "real-for-complex": re.compile(r"complex \w+=[-\d.e]+(?![\d.ej])"),
}
_REFORMATTING_PATTERNS = {
    "line-break": re.compile("\n"),
    "tab": re.compile("\t"),
    "single-quotes": re.compile(r"=\s*'"),
    "double-optional": re.compile(r"\?\?"),
    "capital-exponent": re.compile(r"\dE"),
}
_RANDOM_TEXT_PATTERNS = {
    "control-character": re.compile(r"[\x00-\x1f]"),
    "non-ascii": re.compile(r"[^\x00-\x7f]"),
    "quote": re.compile(r"[\"']"),
    "class-type": re.compile("__torch__"),
}


def extract_schema_features(text: str) -> Iterator[str]:
    try:
        schema = parse_schema(text)
    except SchemaError:
        yield "malformed"
        return
    yield from (name for name, pattern in _SYNTAX_PATTERNS.items() if pattern.search(text))
    flags = {
        "namespace": "::" in schema.name,
        "overload": schema.overload,
        "variadic": schema.variadic_arguments or schema.variadic_results,
        "argument-or-result": schema.arguments or schema.results,
        "keyword-only": any(argument.keyword_only for argument in schema.arguments),
        "named-result": any(result.name for result in schema.results),
    }
    yield from (name for name, is_present in flags.items() if is_present)
    for argument in (*schema.arguments, *schema.results):
        yield from extract_type_features(
            argument.type, include_name=argument.default is None or not argument.has_default
        )
        if argument.has_default:
            yield from _extract_default_features(argument)


def extract_reformatting_features(case: ReformattedSchema) -> Iterator[str]:
    yield "respelt"
    yield from extract_schema_features(case.text)
    yield from (
        name
        for name, pattern in _REFORMATTING_PATTERNS.items()
        if pattern.search(case.reformatted_text)
    )


def extract_random_text_features(case: RandomText) -> Iterator[str]:
    if any(count > 1000 for _, count in case.pieces):
        yield "deep-nesting"
        return
    text = case.text
    # A default for a list whose size has at least 8 digits, as in "int[10000000] a=1".
    if re.search(r"\[ ?\d{8,} ?\][^,]*=", text):
        yield "huge-repeated-default"
        return
    yield from extract_schema_features(text)
    yield from (name for name, pattern in _RANDOM_TEXT_PATTERNS.items() if pattern.search(text))


def extract_type_features(
    type_: Type, include_name: bool = True, enclosing_types: tuple[str, ...] = ()
) -> Iterator[str]:
    """Yield the features of `type_`, which is nested in `enclosing_types`, outermost first.

    `include_name` is false for an argument with a default other than None, because the features
    of the default are more specific than the name of the type.
    """
    name = type_.name
    is_in_container = not CONTAINERS.isdisjoint(enclosing_types)
    if name in ("List", "Optional"):
        yield name.lower()
        if "List" in enclosing_types:
            yield f"{name.lower()}-in-list"
        if type_.size is not None:
            yield "sized-list"
            if type_.size >= 2**31:
                yield "huge-size"
    elif name in CONTAINERS:
        yield "container"
        if name != "Tuple":
            yield name.lower()
    elif name in INT_LIKE:
        yield "int-like-in-container" if is_in_container else "int-like"
    elif include_name and name != "Tensor":
        yield name
    if type_.alias:
        yield from _extract_alias_features(type_.alias)
        if is_in_container:
            yield "alias-in-container"
        elif "List" in enclosing_types and enclosing_types[-1] != "List":
            yield "alias-on-optional-element"
        elif enclosing_types.count("List") > 1:
            yield "alias-in-nested-list"
    for part in type_.parts:
        yield from extract_type_features(part, include_name, (*enclosing_types, name))


def _extract_alias_features(alias: Alias) -> Iterator[str]:
    yield "alias"
    if alias.write:
        yield "write"
    if not alias.before:
        yield "anonymous-alias"
    if alias.before != alias.after:
        yield "alias-changes"
    for alias_sets in (alias.before, alias.after):
        if len(alias_sets) > 1:
            yield "wildcard-among-sets" if "*" in alias_sets else "several-sets"
        elif "*" in alias_sets:
            yield "wildcard"


def _extract_default_features(argument: Argument) -> Iterator[str]:
    yield "default"
    type_, default = argument.type.required, argument.default
    if isinstance(default, tuple):
        yield "list-default"
        if len(default) > 1 and len(set(default)) == 1:
            yield "uniform-list-default"
        if type_.size not in (None, len(default)):
            yield "default-length-differs"
        for item in default:
            yield from extract_constant_features(item)
    elif type_.name == "Device" and default is not None:
        yield "device-default"
    elif isinstance(default, Constant):
        yield from extract_constant_features(default)


def extract_constant_features(value: Constant) -> Iterator[str]:
    if value is not None:
        yield f"{type(value).__name__}-value"
    if isinstance(value, float):
        if value == 0 and math.copysign(1, value) < 0:
            yield "negative-zero"
        if abs(value) >= 1e10:
            yield "large-float"
    elif isinstance(value, int) and abs(value) >= 2**31:
        yield "large-int"
    elif isinstance(value, str) and not value.isascii():
        yield "non-ascii"
