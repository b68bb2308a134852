"""The immutable data model of a schema. `str()` gives text that parses back to an equal value."""

from msgspec import UNSET, Struct, UnsetType

from ..errors import SchemaError
from .literals import Constant as Constant
from .literals import Default, format_literal

INT_LIKE = frozenset({"SymInt", "ScalarType", "Layout", "MemoryFormat"})
"""Types that a kernel receives as a plain integer."""
WRAPPERS = frozenset({"Future", "Await", "RRef"})
CONTAINERS = WRAPPERS | {"Tuple", "Dict", "Union"}
_DICT_KEY_TYPES = INT_LIKE | {"int", "float", "complex", "bool", "str", "Tensor", "Device", "Any"}


class Alias(Struct, frozen=True, gc=False):
    """The alias sets of a value before and after the call. Both are empty for a bare `!`."""

    before: frozenset[str]
    after: frozenset[str]
    write: bool = False


class Type(Struct, frozen=True, gc=False):
    """A schema type. For a List, an Optional or one of `CONTAINERS`, `parts` are its members."""

    name: str
    parts: "tuple[Type, ...]" = ()
    alias: Alias | None = None
    size: int | None = None

    def __post_init__(self) -> None:
        if self.name not in CONTAINERS:
            return
        if self.name == "Dict" and (
            len(self.parts) != 2 or self.parts[0].name not in _DICT_KEY_TYPES
        ):
            raise SchemaError("a Dict takes a hashable key type and a value type")
        if self.name in WRAPPERS and len(self.parts) != 1:
            raise SchemaError(f"{self.name} takes one type")
        if self.name == "Union" and len(self.parts) < 2:
            raise SchemaError("a Union takes two or more types")

    @property
    def required(self) -> "Type":
        """The wrapped type of an Optional, or this type itself."""
        return self.parts[0] if self.name == "Optional" else self

    def __str__(self) -> str:
        return _format_type(self)


class Argument(Struct, frozen=True, gc=False):
    """An argument or a result. The name of a result may be empty."""

    type: Type
    name: str = ""
    default: Default | UnsetType = UNSET
    keyword_only: bool = False

    @property
    def has_default(self) -> bool:
        return self.default is not UNSET

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Argument)
            and self._get_comparison_key() == other._get_comparison_key()
        )

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._get_comparison_key())

    def _get_comparison_key(self) -> tuple[object, ...]:
        # Use `repr`: 1, 1.0 and True are different defaults, and so are 0.0 and -0.0.
        return self.type, self.name, repr(self.default), self.keyword_only

    def __str__(self) -> str:
        return _format_argument(self)


class MisplacedArgumentError(SchemaError):
    """The argument at the 0-based `position` violates an ordering rule."""

    def __init__(self, message: str, position: int) -> None:
        super().__init__(message)
        self.position = position


class Schema(Struct, frozen=True, gc=False):
    """An operator's declaration. `name` includes the namespace, if there is one."""

    name: str
    overload: str = ""
    arguments: tuple[Argument, ...] = ()
    results: tuple[Argument, ...] = ()
    variadic_arguments: bool = False
    variadic_results: bool = False

    def __post_init__(self) -> None:
        after_default = after_star = False
        for position, argument in enumerate(self.arguments):
            message = ""
            if argument.keyword_only:
                after_star = True
            elif after_star:
                message = "is positional, but follows a keyword-only argument"
            if argument.default is not UNSET:
                after_default = True
                if self.variadic_arguments:
                    message = "has a default, which is not allowed with '...'"
            # PyTorch exempts lists: its older schemas left their defaults out.
            elif after_default and not after_star and argument.type.name != "List":
                message = "has no default, but follows an argument that has one"
            if message:
                raise MisplacedArgumentError(f"argument {argument.name!r} {message}", position)

    @property
    def operator(self) -> str:
        """The name under which the operator is registered: `namespace::name.overload`."""
        return f"{self.name}.{self.overload}" if self.overload else self.name

    def __str__(self) -> str:
        return _format_schema(self)


def _format_schema(schema: Schema) -> str:
    arguments = []
    has_star = False
    for argument in schema.arguments:
        if argument.keyword_only and not has_star:
            has_star = True
            arguments.append("*")
        arguments.append(_format_argument(argument))
    if schema.variadic_arguments:
        arguments.append("...")
    results = [_format_argument(result) for result in schema.results]
    if schema.variadic_results:
        results.append("...")
    results_text = ", ".join(results)
    # A single tuple result needs outer parentheses, or it would parse as several results.
    if len(results) != 1 or results_text.startswith("("):
        results_text = f"({results_text})"
    return f"{schema.operator}({', '.join(arguments)}) -> {results_text}"


def _format_argument(argument: Argument) -> str:
    text = _format_type(argument.type)
    if argument.name:
        text = f"{text} {argument.name}"
    return text if argument.default is UNSET else f"{text}={format_literal(argument.default)}"


def _format_type(type_: Type) -> str:
    name = type_.name
    if name == "Optional":
        return _format_type(type_.parts[0]) + "?"
    if name == "List":
        text = f"{_format_type(type_.parts[0])}[{'' if type_.size is None else type_.size}]"
    elif type_.parts or name == "Tuple":
        text = f"{'' if name == 'Tuple' else name}({', '.join(map(_format_type, type_.parts))})"
    else:
        text = name
    return text + _format_alias(type_.alias) if type_.alias else text


def _format_alias(alias: Alias) -> str:
    if not alias.before:
        return "!"
    transition = "" if alias.after == alias.before else f" -> {_format_alias_sets(alias.after)}"
    return f"({_format_alias_sets(alias.before)}{'!' if alias.write else ''}{transition})"


def _format_alias_sets(names: frozenset[str]) -> str:
    # PyTorch ignores every set after a wildcard, so the wildcard goes last.
    return "|".join(sorted(names, key=lambda name: (name == "*", name)))
