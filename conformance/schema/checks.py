"""The checks that the schema rules build for their cases."""

import re
from collections import Counter

from msgspec import Struct
from msgspec.structs import replace

from opconform.conformance.errors import RefusedError
from opconform.conformance.schema.contract import Field, Fields, SchemaTarget
from opconform.fuzz.generators.schema.malformed import RandomText
from opconform.fuzz.generators.schema.signatures import PythonKernel
from opconform.fuzz.rule import MismatchError
from opconform.reference_impl.schema.matching import Aspect

# The coverage labels that `verify` returns.
ACCEPTED = ("accepted",)
REFUSED = ("refused",)
# The `what` of a mismatch is the attribute's label, except for these. They describe one alias
# annotation, so they share a failure signature.
_WHAT_BY_ATTRIBUTE = {"alias_before": "alias", "alias_after": "alias", "written": "alias"}


def assert_fields_equal(actual: Fields, expected: Fields, context: str = "") -> None:
    """Raise `MismatchError` for the first difference between `actual` and `expected`.

    `context` is appended to the description of the actual value.
    """
    if actual == expected:
        return
    for attribute, noun in (("arguments", "argument"), ("results", "result")):
        expected_fields, actual_fields = getattr(expected, attribute), getattr(actual, attribute)
        if len(expected_fields) != len(actual_fields):
            raise MismatchError(
                "count", f"{len(expected_fields)} {attribute}", f"{len(actual_fields)}{context}"
            )
        for position, (expected_field, actual_field) in enumerate(
            zip(expected_fields, actual_fields, strict=True), 1
        ):
            _assert_attributes_equal(
                actual_field, expected_field, f"{noun} {position} with ", context
            )
    _assert_attributes_equal(actual, expected, "", context)


def _assert_attributes_equal(
    actual: Field | Fields, expected: Field | Fields, prefix: str, context: str
) -> None:
    """Compare every attribute but `arguments` and `results`. `prefix` starts the message."""
    for name in expected.__struct_fields__:
        expected_value, actual_value = getattr(expected, name), getattr(actual, name)
        if expected_value != actual_value and name not in ("arguments", "results"):
            label = name.replace("_", " ")
            what = _WHAT_BY_ATTRIBUTE.get(name, label)
            raise MismatchError(
                what, f"{prefix}{label} {expected_value}", f"{label} {actual_value}{context}"
            )


class ParseCheck(Struct, frozen=True):
    """Checks that `text` parses to `fields`. If `may_reject`, a rejection also passes."""

    text: str
    fields: Fields
    may_reject: bool = False

    def verify(self, target: SchemaTarget) -> tuple[str, ...]:
        try:
            actual = target.parse(self.text)
        except RefusedError as error:
            if self.may_reject:
                return REFUSED
            raise MismatchError(what="refused", expected="accepted", actual=error.summary) from None
        assert_fields_equal(actual, self.fields)
        return ACCEPTED


class EquivalentParseCheck(Struct, frozen=True):
    """Checks that if `text` parses, `other_text` parses to the same fields.

    If `other_text` is None, the target's printed form of `text` is used.
    """

    text: str
    other_text: str | None = None

    def verify(self, target: SchemaTarget) -> tuple[str, ...]:
        try:
            fields = target.parse(self.text)
        except RefusedError:
            return REFUSED
        try:
            other_text = target.reprint(self.text) if self.other_text is None else self.other_text
        except RefusedError as error:
            raise MismatchError("not printed", "its printed form", error.summary) from None
        context = f", printed as {other_text}" if self.other_text is None else ""
        try:
            other_fields = target.parse(other_text)
        except RefusedError as error:
            actual = f"{other_text}, which is refused" if context else error.summary
            raise MismatchError("refused", "text that parses", actual) from None
        assert_fields_equal(other_fields, fields, context)
        return ACCEPTED


# After a type: alias sets separated by "|", an optional "!", and optional sets after " -> ".
# It captures "a" in "Tensor(a)", and "a|b! -> *" in "Tensor[](a|b! -> *)".
ANNOTATION_PATTERN = r"\((?<=[\w)\]]\()((?:[a-z]\d*|\*)(?:\|(?:[a-z]\d*|\*))*!?(?: -> [\w|*]+)?)\)"
"""Captures the text inside the parentheses of each alias annotation in a generated schema."""
_ANNOTATION_REGEX = re.compile(ANNOTATION_PATTERN)
# Text that resembles an annotation: a type variable as in Future(t), or a string such as "x(a)".
_NON_ANNOTATION_REGEX = re.compile(r"(?:Future|Await|RRef)\(t\)|\"(?:\\.|[^\"\\])*\"")


def find_annotations(text: str) -> list[str]:
    """Return the alias annotations in `text`.

    The characters of each are sorted, because the order of alias sets is not significant.
    """
    body = _NON_ANNOTATION_REGEX.sub("", text.partition("(")[2])
    return ["".join(sorted(annotation)) for annotation in _ANNOTATION_REGEX.findall(body)]


class PrintedAnnotationsCheck(Struct, frozen=True):
    """Checks that the printed form of `text` has each of its alias annotations."""

    text: str

    def verify(self, target: SchemaTarget) -> tuple[str, ...]:
        try:
            printed = target.reprint(self.text)
        except RefusedError:
            return REFUSED
        expected = find_annotations(self.text)
        if not expected:
            return ("plain",)
        actual = find_annotations(printed)
        if actual != expected:
            missing_count = (Counter(expected) - Counter(actual)).total()
            if missing_count:
                raise MismatchError(
                    what="lost",
                    expected="every alias annotation",
                    actual=f"{printed}, which lacks {missing_count} alias annotation(s)",
                )
        return ("annotated",)


class ParseRejectionCheck(Struct, frozen=True):
    """Checks that `text`, which has an error of the kind `error_kind`, is rejected."""

    text: str
    error_kind: str

    def verify(self, target: SchemaTarget) -> tuple[str, ...]:
        try:
            target.parse(self.text)
        except RefusedError:
            return (self.error_kind,)
        raise MismatchError(
            what="accepted",
            expected=f"refused ({self.error_kind.replace('-', ' ')})",
            actual="accepted",
        )


class NoCrashCheck(Struct, frozen=True):
    """Checks that the target accepts or rejects `random_text` without a crash or a hang."""

    random_text: RandomText

    def verify(self, target: SchemaTarget) -> tuple[str, ...]:
        try:
            target.reprint(self.random_text.text)
        except RefusedError:
            return REFUSED
        return ACCEPTED


class ErrorColumnCheck(Struct, frozen=True):
    """Checks that the parse error for `text` points at `column`."""

    text: str
    column: int

    def verify(self, target: SchemaTarget) -> tuple[str, ...]:
        column = target.locate_error(self.text)
        if column != self.column:
            actual = "no such error" if column is None else f"column {column}"
            raise MismatchError("column", f"an error at column {self.column}", actual)
        return REFUSED


class InferenceCheck(Struct, frozen=True):
    """Checks that the schema inferred for `kernel` has `fields`, ignoring alias set names."""

    kernel: PythonKernel
    fields: Fields

    def verify(self, target: SchemaTarget) -> tuple[str, ...]:
        try:
            actual = target.infer(self.kernel)
        except RefusedError as error:
            raise MismatchError("refused", "a schema", error.summary) from None
        if not self.kernel.mutated:
            assert_fields_equal(actual, self.fields)
            return ("pure",)
        arguments_without_aliases = [
            replace(argument, alias_before=(), alias_after=()) for argument in actual.arguments
        ]
        assert_fields_equal(
            replace(actual, arguments=tuple(arguments_without_aliases)), self.fields
        )
        return ("mutating",)


class SignatureMatchCheck(Struct, frozen=True):
    """Checks that comparing the schemas `declared` and `kernel` reports `difference`."""

    declared: str
    kernel: str
    difference: tuple[Aspect, int | None] | None

    def verify(self, target: SchemaTarget) -> tuple[str, ...]:
        try:
            actual = target.compare(self.declared, self.kernel)
        except RefusedError as error:
            raise MismatchError(
                "refused", _format_difference(self.difference), error.summary
            ) from None
        if actual != self.difference:
            if not actual:
                what = "missed"
            elif self.difference:
                what = "misnamed"
            else:
                what = "false difference"
            raise MismatchError(
                what, _format_difference(self.difference), _format_difference(actual)
            )
        return (actual[0],) if actual else ("match",)


def _format_difference(difference: tuple[Aspect, int | None] | None) -> str:
    if difference is None:
        return "a match"
    aspect, position = difference
    return f"a difference in {aspect}" + (f" at position {position}" if position else "")
