"""Schemas in which one type has a lower-case name that the schema language does not define."""

from collections.abc import Iterator

from msgspec import Struct

from opconform.fuzz.source import Source

_UNKNOWN_NAMES = {
    "C++ type": (
        "int64_t", "double", "long", "size_t", "int32_t", "uint8_t", "char", "unsigned", "void",
    ),
    "Python type": ("list", "tuple", "dict", "object", "bytes", "dtype", "float32", "int64"),
    "misspelt type": (
        "tensor", "string", "scalar", "symInt", "device", "boolean", "integer", "floats", "int_",
    ),
    "type variable": ("t", "t1", "tVal"),
}  # fmt: skip
_NAME_KINDS = tuple(_UNKNOWN_NAMES)
_KIND_BY_NAME = {name: kind for kind, names in _UNKNOWN_NAMES.items() for name in names}
PLACEHOLDER = "$"
_ENCLOSING_TYPES = (
    "$", "$[]", "$?", "$[2]", "$[]?", "$?[]", "$(a)", "(int, $)", "Dict(str, $)", "Future($)",
)  # fmt: skip
_POSITIONS = {
    "argument": "($ x) -> ()",
    "later argument": "(Tensor a, int b, $ x) -> Tensor",
    "keyword argument": "(Tensor a, *, $ x) -> Tensor",
    "argument before a default": "($ x, bool b=True) -> ()",
    "result": "(Tensor a) -> ($)",
    "named result": "(Tensor a) -> (Tensor values, $ x)",
}
_POSITION_NAMES = tuple(_POSITIONS)
# PyTorch exempts only the namespaces `aten` and `prim`, which these resemble.
_OPERATORS = ("ns::f", "ns::f.out", "aten_ns::f", "myprim::f", "ns::aten")


class UnknownTypeSchema(Struct, frozen=True):
    operator: str
    position: str
    enclosing_type: str
    """The type of the argument or result, with `PLACEHOLDER` for `type_name`."""
    type_name: str

    def format_schema(self, type_name: str) -> str:
        """Return the schema with `type_name` in place of the unknown type."""
        signature = _POSITIONS[self.position].replace(PLACEHOLDER, self.enclosing_type)
        return self.operator + signature.replace(PLACEHOLDER, type_name)

    def __str__(self) -> str:
        return self.format_schema(self.type_name)


def generate_unknown_type_schema(source: Source) -> UnknownTypeSchema:
    return UnknownTypeSchema(
        source.choice(_OPERATORS),
        source.choice(_POSITION_NAMES),
        source.choice(_ENCLOSING_TYPES),
        source.choice(_UNKNOWN_NAMES[source.choice(_NAME_KINDS)]),
    )


def extract_unknown_type_features(case: UnknownTypeSchema) -> Iterator[str]:
    """Yield a feature for each choice but the simplest, so that one cause is one failure."""
    yield "unknown-type"
    if (kind := _KIND_BY_NAME.get(case.type_name, "other name")) != _NAME_KINDS[0]:
        yield kind.replace(" ", "-")
    if case.enclosing_type != PLACEHOLDER:
        yield "nested"
    if "result" in case.position:
        yield "result"
    if case.operator != _OPERATORS[0]:
        yield "other-operator-name"
