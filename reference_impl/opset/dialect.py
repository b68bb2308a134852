"""Intentional differences between runtimes in opset resolution."""

from msgspec import Struct


class OpsetDialect(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    newest_registry_wins: bool = True
    """If true, registries are searched from the last added to the first. If false, in order."""

    accepts_future_opsets: bool = False
    """If true, an opset above a domain's newest resolves to the newest. If false, to nothing."""

    binds_deprecated_operators: bool = False
    """If true, a node may have a deprecated schema. If false, such a node is rejected."""

    missing_import_is_newest: bool = False
    """If true, a node of an unimported domain uses the newest opset. If false, it is rejected."""
