"""Programs for a registry that maps names to functions, as plain data."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from math import isfinite
from typing import Any, Literal

from msgspec import Struct

from opconform.fuzz.generators.dispatch.steps import Value
from opconform.fuzz.generators.schema.features import extract_constant_features

Action = Literal["register", "override", "remove", "find", "list", "call", "hold", "call_held"]
ValueType = Literal["none", "bool", "int", "float", "str", "list"]
UNPREFIXED_NAMES = ("", "0", ".", "name", "constructor", "__proto__", "__class__")
"""Names that are special only as a whole, such as the attributes of a lookup table's object."""
_PORTABLE_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,15}")
_MAX_SHOWN_LENGTH = 40


class FunctionError(Exception):
    """The exception that a `RegistryFunction` raises."""


class RegistryFunction(Struct, frozen=True, omit_defaults=True, gc=False):
    """A function to register. In Python, it can be called as it is."""

    label: str
    action: Literal["return_label", "return_argument", "raise_label"] = "return_label"
    """`raise_label` raises an error whose message is `label`."""
    argument_types: tuple[ValueType, ...] = ()
    """The types of the arguments in each call, for a registry that needs a signature."""
    argument_index: int = 0
    """The argument that `return_argument` returns."""

    def __call__(self, *arguments: Any) -> Any:
        if self.action == "return_label":
            return self.label
        if self.action == "raise_label":
            raise FunctionError(self.label)
        return arguments[self.argument_index]

    def build(self, name: str) -> Callable[..., Any]:
        """Return an equivalent Python function whose `__name__` is `name`."""

        def function(*arguments: Any) -> Any:
            return self(*arguments)

        function.__name__ = function.__qualname__ = name
        return function

    def __str__(self) -> str:
        if self.action == "return_argument":
            return f"a function that returns argument {self.argument_index}"
        verb = "raises" if self.action == "raise_label" else "returns"
        return f"a function that {verb} {abbreviate_text(repr(self.label))}"


class FunctionStep(Struct, frozen=True, omit_defaults=True, gc=False):
    action: Action
    name: str = ""
    """For `call_held`, the name under which the handle was looked up."""
    function: RegistryFunction | None = None
    arguments: tuple[Value, ...] = ()
    namespace: str | None = None

    def __str__(self) -> str:
        name = abbreviate_text(repr(self.name))
        suffix = "" if self.namespace is None else f" in namespace {self.namespace!r}"
        match self.action:
            case "register":
                return f"register {name}{suffix} as {self.function}"
            case "override":
                return f"override {name}{suffix} with {self.function}"
            case "list":
                return f"list the names{suffix}"
            case "hold":
                return f"hold a handle to {name}"
            case "call_held":
                return f"call the handle to {name}"
            case "call" if self.arguments:
                values = [repr(decode_plain_value(value)) for value in self.arguments]
                return f"call {name}{suffix} with {', '.join(map(abbreviate_text, values))}"
        return f"{self.action} {name}{suffix}"


class FunctionProgram(Struct, frozen=True, gc=False):
    function_steps: tuple[FunctionStep, ...]

    def __str__(self) -> str:
        return "\n".join(f"{number}. {step}" for number, step in enumerate(self.function_steps, 1))


def abbreviate_text(text: str) -> str:
    """Replace each long run of one character in `text` with that character and its count."""
    if len(text) <= _MAX_SHOWN_LENGTH:
        return text
    return re.sub(r"(.)\1{19,}", lambda run: f"<{len(run[0])} times {run[1]}>", text)


@lru_cache(maxsize=256)
def is_portable_name(name: str) -> bool:
    """Return whether `name` is a short ASCII identifier, which every registry must accept."""
    return name not in UNPREFIXED_NAMES and _PORTABLE_NAME.fullmatch(name) is not None


def decode_plain_value(value: Value) -> Any:
    """Convert `value` to a Python object. A float has the form {"float": TEXT}."""
    if type(value) is list:
        return [decode_plain_value(item) for item in value]
    return float(value["float"]) if type(value) is dict and "float" in value else value


def encode_plain_value(value: Any) -> Value:
    """The inverse of `decode_plain_value`. It also takes subclasses, and any sequence as a list."""
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, float):
        return {"float": repr(float(value))}
    if isinstance(value, int):
        return int(value)
    if isinstance(value, str):
        return "".join(value)
    if hasattr(value, "tolist"):
        return encode_plain_value(value.tolist())
    if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray):
        return [encode_plain_value(item) for item in value]
    return {"object": type(value).__name__}


def extract_function_features(program: FunctionProgram) -> set[str]:
    features: set[str] = set()
    registered: set[str] = set()
    for step in program.function_steps:
        if step.action != "list":
            features.update(f"name-{label}" for label in _classify_name(step.name))
        if step.namespace is not None:
            # The names determine whether namespaces are confused, and the actions do not.
            features.add("namespace")
            features.update(f"namespace-{label}" for label in _classify_name(step.namespace))
            continue
        features.add(f"{step.action.replace('_', '-')}-function")
        if step.action == "register":
            if registered:
                features.add("duplicate-name" if step.name in registered else "several-names")
            registered.add(step.name)
        elif step.action == "remove":
            registered.discard(step.name)
        if step.function and step.function.action == "raise_label":
            features.add("raising-function")
            features.update(f"message-{label}" for label in _classify_text(step.function.label))
        features.update(_extract_value_features(decode_plain_value([*step.arguments])))
    return features


def _classify_name(name: str) -> Iterator[str]:
    if name in UNPREFIXED_NAMES:
        yield "is-attribute" if name.isidentifier() else f"is-{name or 'empty'}"
        return
    yield from _classify_text(name)
    if "_" in name:
        yield "underscore"
    if name != name.lower():
        yield "upper-case"


_TEXT_PATTERNS = {
    "nul": re.compile("\0"),
    "dot": re.compile(r"\."),
    "whitespace": re.compile(r"\s"),
    "punctuation": re.compile(r"[^\w\s.\0\x80-\U0010ffff]"),
    "non-ascii": re.compile(r"[^\0-\x7f]"),
    "long": re.compile(r"\A.{100}"),
}


def _classify_text(text: str) -> list[str]:
    return [label for label, pattern in _TEXT_PATTERNS.items() if pattern.search(text)]


def _extract_value_features(values: list[Any]) -> Iterator[str]:
    for value in values:
        if isinstance(value, list):
            yield "list-value"
            yield from _extract_value_features(value)
            continue
        yield from extract_constant_features(value)
        if value is None:
            yield "none-value"
        elif isinstance(value, str):
            yield from (f"str-{label}" for label in _classify_text(value))
        elif isinstance(value, float) and not isfinite(value):
            yield "non-finite"
