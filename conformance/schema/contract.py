"""The adapter interface of the schema suite. Every method is optional."""

from typing import Protocol

from msgspec import Struct

from opconform.fuzz.generators.schema.signatures import PythonKernel
from opconform.reference_impl.schema.matching import Aspect


class Field(Struct, frozen=True, omit_defaults=True):
    """An argument or a result of a parsed schema."""

    type: str
    """In schema syntax, without alias annotations or a list size. Union members are sorted."""
    name: str = ""
    size: int | None = None
    default: str | None = None
    """The `repr` of the value, with lists as lists. A default of `float` or `float?` is a float."""
    keyword_only: bool = False
    alias_before: tuple[str, ...] = ()
    """The sorted alias sets of the outer type, not of its elements. A bare `!` has none."""
    alias_after: tuple[str, ...] = ()
    written: bool = False
    """Whether the outer annotation has a `!` or, if there is none, an element type has one."""


class Fields(Struct, frozen=True, omit_defaults=True):
    """A parsed schema."""

    name: str
    overload: str = ""
    arguments: tuple[Field, ...] = ()
    results: tuple[Field, ...] = ()
    variadic_arguments: bool = False
    variadic_results: bool = False


class SchemaDialect(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    python_int: str = "int"
    """The schema type that is inferred for the annotation `int`."""


class SchemaTarget(Protocol):
    """A schema parser. Each method raises `RefusedError` for input that the runtime rejects."""

    schema_dialect: SchemaDialect

    def parse(self, text: str) -> Fields: ...

    def parse_definition(self, text: str) -> Fields:
        """Parse `text` as the schema of a custom operator, which has no type variables."""

    def reprint(self, text: str) -> str:
        """Parse `text`, and return the runtime's printed form of the schema."""

    def locate_error(self, text: str) -> int | None:
        """Return the column, from 1, of the parse error in `text`, or None if there is none."""

    def infer(self, kernel: PythonKernel) -> Fields:
        """Infer the schema of the Python function `f` that `kernel.build` creates."""

    def compare(self, declared: str, kernel: str) -> tuple[Aspect, int | None] | None:
        """Return the first difference between the schemas `declared` and `kernel`, or None.

        A difference is an aspect and, if it has one, a position counted from 1.
        """
