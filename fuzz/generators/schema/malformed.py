"""Invalid schema texts: schemas with exactly one error, and random token sequences."""

from collections.abc import Callable
from typing import Annotated

from msgspec import Meta, Struct, field

from opconform.fuzz.generators.schema.schemas import SchemaParts, generate_schema_parts
from opconform.fuzz.generators.weights import expand_weights
from opconform.fuzz.source import Source
from opconform.reference_impl.schema.parser import TOKEN

_INVALID_ARGUMENTS = {
    "argument-without-name": ("int", "Tensor[]", "Tensor(a)?"),
    "argument-without-comma": ("int x int y", "Tensor x y"),
    "empty-argument": (", int x", "int x,, int y"),
    "name-is-not-a-word": ("int 1x", "int x-y", 'int "x"'),
    "unknown-type": ("Tensr x", "Int[] x", "(int, Tensors) x", "Optional(int) x"),
    "size-on-inner-list": ("int[2][] x", "(int[2], int) x", "int[2][3] x"),
    "bad-list-size": ("int[-1] x", "int[n] x", "int[1, 2] x"),
    "fractional-list-size": ("int[1.5] x", "int[2.] x"),
    "unclosed-list": ("int[ x", "int[2 x", "int] x"),
    "alias-after-optional": ("Tensor?(a) x", "Tensor[]?(a!) x"),
    "empty-alias": ("Tensor() x", "Tensor(!) x", "Tensor(a|) x", "Tensor(a -> ) x"),
    "malformed-alias": ("Tensor(a x", "Tensor(a!!) x", "Tensor(a, b) x", "Tensor(a)(b) x"),
    "dict-parts": ("Dict(str) x", "Dict(str, int, int) x", "Dict x"),
    "dict-key": ("Dict(int[], int) x", "Dict(str?, int) x", "Dict((int, int), int) x"),
    "wrapper-parts": ("Future() x", "Future(int, int) x", "RRef x"),
    "tuple-comma": ("(int,) x", "(int int) x", "(, int) x"),
    "ellipsis-not-last": ("..., int x", "..., ..."),
    "default-before-required": ("int x=1, int y", "bool x=True, Tensor? y"),
}
_INVALID_DEFAULTS = {
    "missing-default": ("int x=", "int x==1", "int x=-"),
    "unknown-constant": ("int x=one", "bool x=true", "float x=half_"),
    "two-defaults": ("int x=1 2", "int x=1=2"),
    "integer-overflow": (f"int x={2**63}", f"int x={-(2**63) - 1}", f"int[] x=[{2**64}]"),
    "float-overflow": ("float x=1e999",),
    "malformed-list-default": ("int[] x=[1", "int[] x=[1 2]", "int[] x=[,]", "int[] x=[[1]]"),
    "one-value-for-unsized-list": ("int[] x=1",),
    "bad-escape": ('str x="\\q"', 'str x="\\1"', 'str x="\\400"'),
}
_INVALID_RESULTS = {
    "default-on-result": ("int r=1",),
    "star-in-results": ("*, int",),
    "unknown-result-type": ("Tensr", "(int, Strs)"),
    "result-ellipsis-not-last": ("..., int",),
}
_INVALID_NAMES = {
    "no-name": ("", "::f", "ns::", ".out"),
    "operator-is-not-a-word": ("1f", "my op", "f-g", "ns:f"),
    "too-many-name-parts": ("a::b::c", "f.a.b"),
    "empty-overload": ("f.",),
    "reserved-overload": ("f.default", "f.__x"),
}
# Each entry joins `head` (the name and arguments) with the parenthesized `results` incorrectly.
_INVALID_STRUCTURES: dict[str, Callable[[str, str], str]] = {
    "no-arrow": lambda head, results: f"{head} {results}",
    "wrong-arrow": lambda head, results: f"{head} - > {results}",
    "no-results": lambda head, _: f"{head} ->",
    "only-arguments": lambda head, _: head,
    "unclosed-arguments": lambda head, results: f"{head[:-1]} -> {results}",
    "unclosed-results": lambda head, results: f"{head} -> {results[:-1]}",
    "trailing-comma": lambda head, results: f"{head[:-1]},) -> {results}",
    "trailing-result-comma": lambda head, results: f"{head} -> {results[:-1]},)",
    "trailing-text": lambda head, results: f"{head} -> {results} x",
    "second-schema": lambda head, results: f"{head} -> {results} g() -> ()",
}
_ERROR_KINDS = (
    *_INVALID_ARGUMENTS,
    *_INVALID_DEFAULTS,
    *_INVALID_RESULTS,
    *_INVALID_NAMES,
    *_INVALID_STRUCTURES,
    "unclosed-string",
    "default-with-ellipsis",
)


class MalformedSchema(Struct, frozen=True):
    text: str
    error_kind: str = field(name="mistake")

    def __str__(self) -> str:
        return self.text


def generate_malformed_schema(source: Source) -> MalformedSchema:
    """Generate a valid schema, and introduce exactly one error."""
    error_kind = source.choice(_ERROR_KINDS)
    schema = generate_schema_parts(source, allow_variadic=False)
    if error_kind in _INVALID_ARGUMENTS:
        schema.arguments.insert(0, source.choice(_INVALID_ARGUMENTS[error_kind]))
    elif error_kind in _INVALID_DEFAULTS:
        schema.arguments.append(source.choice(_INVALID_DEFAULTS[error_kind]))
    elif error_kind in _INVALID_RESULTS:
        schema.results.append(source.choice(_INVALID_RESULTS[error_kind]))
    elif error_kind in _INVALID_NAMES:
        schema.name = source.choice(_INVALID_NAMES[error_kind])
    elif error_kind == "unclosed-string":
        schema.arguments.append(source.choice(('str x="a', "str x='a\"", 'str x="a\\"')))
    elif error_kind == "default-with-ellipsis":
        schema.arguments += ["int x=1", "..."]
    else:
        valid_text = str(SchemaParts(schema.name, schema.arguments, schema.results))
        head = f"{schema.name}({', '.join(schema.arguments)})"
        results = valid_text.removeprefix(f"{head} -> ")
        return MalformedSchema(_INVALID_STRUCTURES[error_kind](head, results), error_kind)
    return MalformedSchema(str(schema), error_kind)


class CorruptedSchema(Struct, frozen=True):
    """A valid schema with an `@` inserted at the 1-based `column` of one line."""

    text: str
    column: int

    @property
    def original_text(self) -> str:
        return self.text.replace("@ ", "", 1)

    def __str__(self) -> str:
        return self.text


def _insert_invalid_token(text: str, token_index: int) -> str:
    """Insert `@` before the token at `token_index` of `text`, modulo the token count."""
    # Directly after `[`, a parser may report either the `@` or the `[`, so skip these offsets.
    offsets = [token.start() for token in TOKEN.finditer(text)]
    offsets = [offset for offset in offsets if text[offset - 1 : offset] != "["]
    offset = offsets[token_index % len(offsets)]
    return f"{text[:offset]}@ {text[offset:]}"


_CORRUPTION_SITES = expand_weights(("anywhere", 1), ("arguments", 2), ("results", 1))


def generate_corrupted_schema(source: Source) -> CorruptedSchema:
    site = source.choice(_CORRUPTION_SITES)
    entry_index = source.integer(0, 5)
    token_index = source.integer(0, 11)
    schema = generate_schema_parts(source)
    is_multiline = source.chance(0.2)
    if is_multiline:
        schema.arguments = [f"\n{argument}" for argument in schema.arguments]

    entries = schema.results if site == "results" else schema.arguments
    if site != "anywhere" and entries:
        entry_index %= len(entries)
        entries[entry_index] = _insert_invalid_token(entries[entry_index], token_index)
        schema.bare_result = False
        text = str(schema)
    else:
        text = _insert_invalid_token(str(schema), token_index)
    if is_multiline:
        text = f"\n{text}"
    line_prefix = text.partition("@")[0].rpartition("\n")[2]
    return CorruptedSchema(text, column=len(line_prefix) + 1)


class RandomText(Struct, frozen=True):
    """Run-length encoded text, which keeps a deeply nested schema compact."""

    pieces: tuple[tuple[str, Annotated[int, Meta(ge=0, le=10**6)]], ...]
    """Each substring with its repeat count."""

    @property
    def text(self) -> str:
        return "".join([piece * count for piece, count in self.pieces])

    def __str__(self) -> str:
        """Return a Python expression for the text, which reproducers embed unchanged."""
        terms = [
            repr(piece) if count == 1 else f"{piece!r} * {count}" for piece, count in self.pieces
        ]
        return " + ".join(terms) or "''"


_RANDOM_TOKENS = (
    "", "(", ")", "[", "]", ",", "*", "?", "!", "=", "->", "...", ".", "::", "|", "-", '"', "'",
    "\\", "\n", "\0", "#", "$", "é", "0", "1e", "0x", "1j", "1.5", "None", "True", '"a"', "Tensor",
    "Dict", "Union", "__torch__", "__torch__.torch.classes.a.B", "[0]", "[]", "(a)", '"\\351"',
)  # fmt: skip
_BRACKET_PAIRS = (("(", ")"), ("Future(", ")"), ("Dict(str, ", ")"), ("(", ""))
_EXTREME_ARGUMENTS = (
    "int a=" + "9" * 5000, "float a=0x" + "f" * 300, "int[5000] a=1", 'str a="\\351"',
    "Union(int) a", "Union() a",
)  # fmt: skip


def generate_random_text(source: Source) -> RandomText:
    """Generate a schema with random token edits, extreme nesting or an extreme literal."""
    if source.chance(0.02):
        opening, closing = source.choice(_BRACKET_PAIRS)
        depth = source.choice((10, 65, 300, 100_000, 2000))
        pieces = ("f(", 1), (opening, depth), ("int", 1), (closing, depth), (" a) -> ()", 1)
        return RandomText(pieces)
    if source.chance(0.01):
        text = f"f({source.choice(_EXTREME_ARGUMENTS)}) -> ()"
        return RandomText(((text, 1),))
    tokens = TOKEN.findall(str(generate_schema_parts(source)))
    for _ in source.repeat(4, 0.5, min_count=1):
        index = source.integer(0, len(tokens) - 1)
        token = source.choice(tokens if source.chance(0.3) else _RANDOM_TOKENS)
        if source.chance(0.6):
            tokens[index] = token
        else:
            tokens.insert(index, token)
    return RandomText(((" ".join(tokens), 1),))
