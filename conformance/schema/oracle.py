"""The schema contract on top of `reference_impl`, used as the oracle and as a target."""

from types import ModuleType

from msgspec import UNSET

from opconform import reference_impl
from opconform.conformance.errors import RefusedError
from opconform.conformance.schema.contract import Field, Fields, SchemaDialect
from opconform.fuzz.generators.schema.signatures import PythonKernel
from opconform.reference_impl import Argument, Schema, Type
from opconform.reference_impl.schema.matching import Aspect


class ReferenceSchemas:
    schema_dialect = SchemaDialect()

    def __init__(self, implementation: ModuleType = reference_impl) -> None:
        """Wrap `implementation`: the `reference_impl` package, or a modified copy of it."""
        self._implementation = implementation

    def parse(self, text: str) -> Fields:
        return convert_to_fields(self._parse_schema(text))

    def parse_definition(self, text: str) -> Fields:
        return convert_to_fields(self._parse_schema(text, allow_type_variables=False))

    def reprint(self, text: str) -> str:
        return str(self._parse_schema(text))

    def locate_error(self, text: str) -> int | None:
        try:
            self._implementation.parse_schema(text)
        except self._implementation.ParseError as error:
            return int(error.column)
        return None

    def infer(self, kernel: PythonKernel) -> Fields:
        function = kernel.build(self._implementation.Tensor)
        try:
            schema = self._implementation.infer_schema(function, "f", mutates=kernel.mutated)
        except self._implementation.SchemaError as error:
            raise RefusedError(error) from None
        return convert_to_fields(schema)

    def compare(self, declared: str, kernel: str) -> tuple[Aspect, int | None] | None:
        difference = self._implementation.first_difference(
            self._parse_schema(declared), self._parse_schema(kernel)
        )
        return (difference.aspect, difference.position) if difference else None

    def _parse_schema(self, text: str, allow_type_variables: bool = True) -> Schema:
        try:
            schema: Schema = self._implementation.parse_schema(text, allow_type_variables)
        except self._implementation.SchemaError as error:
            raise RefusedError(error) from None
        return schema


def convert_to_fields(schema: Schema) -> Fields:
    return Fields(
        schema.name,
        schema.overload,
        tuple([_convert_to_field(argument) for argument in schema.arguments]),
        tuple([_convert_to_field(result) for result in schema.results]),
        schema.variadic_arguments,
        schema.variadic_results,
    )


def _convert_to_field(argument: Argument) -> Field:
    value = argument.default
    default = None if value is UNSET else repr(list(value) if type(value) is tuple else value)
    type_name = _format_bare_type(argument.type)
    if not (argument.type.parts or argument.type.alias):
        return Field(type_name, argument.name, None, default, argument.keyword_only)
    required_type = argument.type.required
    alias = required_type.alias
    return Field(
        type=type_name,
        name=argument.name,
        size=required_type.size,
        default=default,
        keyword_only=argument.keyword_only,
        alias_before=tuple(sorted(alias.before)) if alias else (),
        alias_after=tuple(sorted(alias.after)) if alias else (),
        written=_is_written(required_type),
    )


def _is_written(type_: Type) -> bool:
    if type_.alias:
        return type_.alias.write
    return bool(type_.parts) and any(map(_is_written, type_.parts))


def _format_bare_type(type_: Type) -> str:
    """Format `type_` without alias annotations or list sizes, and with union members sorted."""
    name = type_.name
    if not type_.parts:
        return "()" if name == "Tuple" else name
    if name in ("List", "Optional"):
        return _format_bare_type(type_.parts[0]) + ("[]" if name == "List" else "?")
    parts = [_format_bare_type(part) for part in type_.parts]
    if name == "Union":
        parts.sort()
    return f"{name.removeprefix('Tuple')}({', '.join(parts)})"
