"""Resolution of a node to its schema through the model's opset imports."""

from collections.abc import Iterable

from ..errors import OpsetError
from .schemas import OpSchema, SchemaTable

MAX_OPSET = 2**31 - 1


def canonicalize_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def bind_node(
    table: SchemaTable, imports: Iterable[tuple[str, int]], domain: str, name: str
) -> OpSchema:
    """Return the schema in `table` for the node `domain::name`, or raise `OpsetError`.

    `imports` holds (domain, version) pairs. If several import `domain`, the highest version
    applies.
    """
    domain = canonicalize_domain(domain)
    opset = None
    for imported_domain, version in imports:
        if not -MAX_OPSET - 1 <= version <= MAX_OPSET:
            raise OpsetError(f"opset {version} of {imported_domain!r} does not fit 32 bits")
        if canonicalize_domain(imported_domain) == domain and (opset is None or version > opset):
            opset = version
    if opset is None:
        if not table.dialect.missing_import_is_newest:
            raise OpsetError(f"the model does not import the domain {domain!r}")
        opset = table.newest.get(domain, 0)
    schema = table.find(domain, name, opset)
    if schema is None:
        raise OpsetError(f"opset {opset} of {domain!r} has no {name}")
    if schema.deprecated and not table.dialect.binds_deprecated_operators:
        raise OpsetError(f"{name} is deprecated from opset {schema.since} on")
    return schema
