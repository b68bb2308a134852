"""Reading a target's built-in schemas, and rejecting listings that contradict each other."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from opconform.fuzz.adapter_errors import format_method
from opconform.reports.errors import UsageError

SchemaListing = Sequence[tuple[str, str, int, bool]]
MAX_LISTED_OPSET = 10_000
"""The rules look up each operator at every opset of its domain."""


def has_newest_opsets(target: Any) -> bool:
    return bool(getattr(target, "newest_opsets", None))


def read_schema_table(target: Any) -> tuple[SchemaListing, Mapping[str, int]]:
    """Return the results of `list_schemas` and `newest_opsets`, each empty if it is missing."""
    if not getattr(target, "list_schemas", None):
        return (), {}
    schemas = target.list_schemas()
    newest_opsets = target.newest_opsets() if has_newest_opsets(target) else None
    if getattr(target, "is_third_party", False):
        _validate_listings(target, schemas, newest_opsets)
    return schemas, newest_opsets or {}


def _validate_listings(
    target: Any, schemas: SchemaListing, newest_opsets: Mapping[str, int] | None
) -> None:
    def reject_listing(method: str, problem: str) -> NoReturn:
        raise UsageError(f"{format_method(target, method)} {problem}")

    seen = set()
    for domain, name, since, _ in schemas:
        schema = f"{name}-{since} in the domain {domain!r}"
        if schema in seen:
            reject_listing("list_schemas", f"lists {schema} twice")
        seen.add(schema)
        if not 1 <= since <= MAX_LISTED_OPSET:
            reject_listing("list_schemas", f"lists {schema}, outside 1 to {MAX_LISTED_OPSET:,}")
        if newest_opsets is None:
            continue
        if domain not in newest_opsets:
            problem = f"omits the domain {domain!r}, in which list_schemas lists {name}-{since}"
            reject_listing("newest_opsets", problem)
        if not since <= newest_opsets[domain] <= MAX_LISTED_OPSET:
            reject_listing(
                "newest_opsets",
                f"gives {newest_opsets[domain]} for the domain {domain!r}, outside {since} to "
                f"{MAX_LISTED_OPSET:,}: list_schemas lists {name}-{since}",
            )
