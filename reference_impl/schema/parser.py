"""A recursive-descent parser for schema text."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice

from msgspec import UNSET

from ..errors import ParseError, SchemaError
from .literals import NAMED_CONSTANTS, Constant, Default, parse_number, parse_string
from .model import INT_LIKE, WRAPPERS, Alias, Argument, MisplacedArgumentError, Schema, Type

MAX_LENGTH = 100_000
MAX_NESTING = 64
MAX_REPEATED_DEFAULT = 1024

TOKEN = re.compile(
    r"""[A-Za-z_]\w* | [][(),?=] | -> | \.\.\.
      | 0[xX][0-9a-fA-F]+ | (?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?j?
      | "(?:[^"\\\n]|\\.)*+"? | '(?:[^'\\\n]|\\.)*+'? | \S""",
    re.VERBOSE | re.ASCII,
)
_CLOSED_STRING = re.compile(r"""(["'])(?:[^\\]|\\.)*\1""")
_TYPE_SUFFIXES = frozenset("(![?")
_END_TOKEN = " "
_IDENTIFIER_START = frozenset("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_")
_NUMBER_START = re.compile(r"\.?[0-9]")
_SIMPLE_TYPE_NAMES = INT_LIKE | {
    "Tensor", "int", "float", "complex", "bool", "str", "Scalar", "SymBool", "Device", "Stream",
    "Storage", "Generator", "QScheme", "Quantizer", "Capsule", "NoneType", "Any", "AnyClassType",
    "AnyEnumType",
}  # fmt: skip
_SIMPLE_TYPES = {name: Type(name) for name in _SIMPLE_TYPE_NAMES} | {
    "None": Type("NoneType"),
    "DeviceIndex": Type("int"),
    "ConstQuantizerPtr": Type("int"),
}
_PREFIXES_WITH_TYPE_VARIABLES = ("aten::", "prim::")
_INTENDED_TYPES = {"int64_t": "int or SymInt", "double": "float", "string": "str"}
_ANONYMOUS_WRITE = Alias(frozenset(), frozenset(), write=True)


@lru_cache(maxsize=512)
def parse_schema(text: str, allow_type_variables: bool = True) -> Schema:
    """Parse `text` as one schema, or raise a `ParseError` with the location of the error.

    An unknown lower-case type is a type variable if `allow_type_variables` is true, or if the
    operator is in the namespace `aten` or `prim`. Otherwise it is an error.
    """
    if len(text) > MAX_LENGTH:
        raise ParseError(f"the schema is longer than {MAX_LENGTH:,} characters", text, MAX_LENGTH)
    is_exempt = text.startswith(_PREFIXES_WITH_TYPE_VARIABLES)
    return _Parser(text, allow_type_variables or is_exempt).parse_schema()


class _Parser:
    """A parser over `tokens`. `index` is the position of the next token to consume."""

    def __init__(self, text: str, allow_type_variables: bool) -> None:
        self.text, self.allow_type_variables = text, allow_type_variables
        self.tokens: list[str] = [*TOKEN.findall(text), _END_TOKEN, _END_TOKEN]
        self.index = 0

    def parse_schema(self) -> Schema:
        name = self.parse_identifier("an operator name")
        if self.accept_token(":"):
            self.expect_token(":")
            name += "::" + self.parse_identifier("an operator name")
        overload = self.parse_identifier("an overload name") if self.accept_token(".") else ""
        if overload == "default" or overload.startswith("__"):
            raise self.make_error(
                f"{overload!r} is reserved, and cannot name an overload", self.index - 1
            )

        tokens = self.tokens
        arguments, argument_starts = [], []
        keyword_only = variadic_arguments = False
        for _ in self.iter_items("(", ")"):
            if tokens[self.index] == "*":
                self.index += 1
                keyword_only = True
            elif tokens[self.index] == "...":
                variadic_arguments = self.parse_ellipsis()
            else:
                argument_starts.append(self.index)
                arguments.append(self.parse_argument(keyword_only))
        self.expect_token("->")

        results = []
        variadic_results = False
        if self.tokens[self.index] == "(":
            for _ in self.iter_items("(", ")"):
                if tokens[self.index] == "...":
                    variadic_results = self.parse_ellipsis()
                else:
                    results.append(self.parse_result())
        elif self.accept_token("..."):
            variadic_results = True
        else:
            results.append(self.parse_result())
        if self.tokens[self.index] != _END_TOKEN:
            raise self.make_token_error("the end of the schema")
        try:
            return Schema(
                name,
                overload,
                tuple(arguments),
                tuple(results),
                variadic_arguments,
                variadic_results,
            )
        except MisplacedArgumentError as error:
            raise self.make_error(str(error), argument_starts[error.position]) from None

    def parse_ellipsis(self) -> bool:
        """Consume `...`, which must end its list, and return True."""
        self.index += 1
        if self.tokens[self.index] != ")":
            raise self.make_token_error("')' after '...'")
        return True

    def parse_argument(self, keyword_only: bool) -> Argument:
        type_ = self.parse_outer_type()
        name = self.parse_identifier("an argument name")
        if self.tokens[self.index] != "=":
            return Argument(type_, name, UNSET, keyword_only)
        self.index += 1
        return Argument(type_, name, self.parse_default(type_.required), keyword_only)

    def parse_result(self) -> Argument:
        type_ = self.parse_outer_type()
        has_name = self.tokens[self.index][0] in _IDENTIFIER_START
        return Argument(type_, self.parse_identifier("a result name") if has_name else "")

    def parse_outer_type(self) -> Type:
        """Parse the type of an argument or result. Only this outermost list may have a size."""
        # Fast path: a simple type with no suffix.
        simple_type = _SIMPLE_TYPES.get(self.tokens[self.index])
        if simple_type and self.tokens[self.index + 1] not in _TYPE_SUFFIXES:
            self.index += 1
            return simple_type
        type_, _ = self.parse_type(0)
        if self.tokens[self.index] != "[":
            return type_
        self.index += 1
        size = self.parse_number("int") if _NUMBER_START.match(self.tokens[self.index]) else None
        if not isinstance(size, int):
            size_index = self.index if size is None else self.index - 1
            raise self.make_error("expected a list size or ']'", size_index)
        self.expect_token("]")
        type_ = Type("List", (type_,), self.parse_alias(), size)
        return Type("Optional", (type_,)) if self.accept_token("?") else type_

    def parse_type(self, depth: int) -> tuple[Type, int]:
        """Parse a type at nesting level `depth`. Return it and the deepest level it reaches."""
        tokens = self.tokens
        type_ = _SIMPLE_TYPES.get(tokens[self.index])
        if type_ is None:
            type_, depth = self.parse_compound_type(depth)
        else:
            self.index += 1
            if tokens[self.index] in ("(", "!"):
                type_ = Type(type_.name, (), self.parse_alias())
        while True:
            token = tokens[self.index]
            if token == "?":
                self.index += 1
                if type_.name != "Optional":
                    type_ = Type("Optional", (type_,))
            elif token == "[" and tokens[self.index + 1] == "]":
                depth = self.increment_depth(depth)
                self.index += 2
                type_ = Type("List", (type_,), self.parse_alias())
            else:
                return type_, depth

    def parse_compound_type(self, depth: int) -> tuple[Type, int]:
        """Parse a custom class, a type variable or a container, and return as `parse_type` does."""
        start = self.index
        name = "Tuple" if self.tokens[start] == "(" else self.parse_identifier("a type")
        if name == "__torch__":
            for expected in (".", "torch", ".", "classes", "."):
                self.expect_token(expected)
            namespace = self.parse_identifier("a class namespace")
            self.expect_token(".")
            class_name = self.parse_identifier("a class")
            return Type(f"{name}.torch.classes.{namespace}.{class_name}"), depth
        if name[0].islower() and self.allow_type_variables:
            return Type(name, (), self.parse_alias()), depth
        may_alias = name in ("Dict", "Union")
        if not (may_alias or name in WRAPPERS or self.index == start):
            hint = f": write {_INTENDED_TYPES[name]}" if name in _INTENDED_TYPES else ""
            raise self.make_error(f"{name!r} is not a type{hint}", start)
        inner_depth = self.increment_depth(depth)
        parts, max_depth = [], inner_depth
        for _ in self.iter_items("(", ")"):
            part, part_depth = self.parse_type(inner_depth)
            parts.append(part)
            max_depth = max(max_depth, part_depth)
        alias = self.parse_alias() if may_alias else None
        try:
            type_ = Type(name, tuple(parts), alias)
        except SchemaError as error:
            raise self.make_error(str(error), start) from None
        return type_, max_depth

    def increment_depth(self, depth: int) -> int:
        if depth == MAX_NESTING:
            raise self.make_error(f"the type is nested more than {MAX_NESTING} deep", self.index)
        return depth + 1

    def parse_alias(self) -> Alias | None:
        if self.tokens[self.index] not in ("(", "!"):
            return None
        if self.accept_token("!"):
            return _ANONYMOUS_WRITE
        self.index += 1
        before = self.parse_alias_sets()
        write = self.accept_token("!")
        after = self.parse_alias_sets() if self.accept_token("->") else before
        self.expect_token(")")
        return Alias(before, after, write)

    def parse_alias_sets(self) -> frozenset[str]:
        names: list[str] = []
        while not names or self.accept_token("|"):
            names.append("*" if self.accept_token("*") else self.parse_identifier("an alias set"))
        return frozenset(names)

    def parse_default(self, type_: Type) -> Default:
        if type_.name != "List":
            return self.parse_constant(type_.name)
        element_type_name = type_.parts[0].name
        if self.tokens[self.index] == "[":
            return tuple(self.parse_constant(element_type_name) for _ in self.iter_items("[", "]"))
        start = self.index
        value = self.parse_constant(element_type_name)
        if value is None:
            return None
        if type_.size is None:
            raise self.make_error("expected a list, as the type has no size to repeat to", start)
        if type_.size > MAX_REPEATED_DEFAULT:
            raise self.make_error(
                f"a default repeats at most {MAX_REPEATED_DEFAULT:,} times", start
            )
        return (value,) * type_.size

    def parse_constant(self, type_name: str) -> Constant:
        token = self.tokens[self.index]
        if token in NAMED_CONSTANTS:
            self.index += 1
            return NAMED_CONSTANTS[token]
        if token[0] not in "\"'":
            return self.parse_number(type_name)
        if not _CLOSED_STRING.fullmatch(token):
            raise self.make_error("the string is not closed", self.index)
        try:
            value = parse_string(token)
        except SchemaError as error:
            raise self.make_error(str(error), self.index) from None
        self.index += 1
        return value

    def parse_number(self, type_name: str) -> int | float | complex:
        sign = "-" if self.accept_token("-") else ""
        token = self.tokens[self.index]
        if not _NUMBER_START.match(token):
            raise self.make_token_error("a number" if sign else "a default value")
        try:
            value = parse_number(sign + token, type_name)
        except SchemaError as error:
            raise self.make_error(str(error), self.index) from None
        self.index += 1
        return value

    def iter_items(self, opener: str, closer: str) -> Iterator[None]:
        """Yield before each item of a comma-separated list between `opener` and `closer`."""
        tokens = self.tokens
        self.expect_token(opener)
        if tokens[self.index] != closer:
            yield
            while tokens[self.index] == ",":
                self.index += 1
                yield
            if tokens[self.index] != closer:
                raise self.make_token_error(f"',' or {closer!r}")
        self.index += 1

    def parse_identifier(self, description: str) -> str:
        """Consume and return an identifier. `description` names it in the error message."""
        token = self.tokens[self.index]
        if token[0] not in _IDENTIFIER_START:
            raise self.make_token_error(description)
        self.index += 1
        return token

    def accept_token(self, token: str) -> bool:
        """Consume the next token if it equals `token`, and return whether it did."""
        if self.tokens[self.index] != token:
            return False
        self.index += 1
        return True

    def expect_token(self, token: str) -> None:
        if self.tokens[self.index] != token:
            raise self.make_token_error(repr(token))
        self.index += 1

    def make_token_error(self, expected: str) -> ParseError:
        token = self.tokens[self.index]
        actual = "the end" if token == _END_TOKEN else repr(token[:40])
        return self.make_error(f"expected {expected}, found {actual}", self.index)

    def make_error(self, message: str, token_index: int) -> ParseError:
        # Character offsets are computed only here, to keep them off the hot path.
        token = next(islice(TOKEN.finditer(self.text), token_index, None), None)
        return ParseError(message, self.text, token.start() if token else len(self.text))
