"""Intentional differences between dispatchers."""

import re
from typing import Literal

from msgspec import Struct


class DispatchDialect(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    overrides: bool = True
    """If true, a second kernel for a key overrides the first. If false, it is rejected."""

    meta_after_implicit: bool = True
    """Whether a Meta kernel may be registered after a CompositeImplicitAutograd kernel."""

    implicit_conflict_raises: bool = False
    """If true, a call is rejected when it matches both a CompositeImplicitAutograd kernel and a
    sparse, quantised or other non-dense kernel. If false, the non-dense kernel runs."""

    explicit_disables_implicit: bool = False
    """If true, a CompositeExplicitAutograd kernel also disables the CompositeImplicitAutograd one
    for nested tensors, which it does not serve. If false, they use the implicit kernel."""

    reserved_fallbacks: frozenset[str] = frozenset()
    """Keys that have a built-in fallback, so that no other fallback can be registered."""

    overridable_fallbacks: frozenset[str] = frozenset()
    """Keys at which a fallback overrides an earlier or built-in one, until it is released."""

    calls_are_synchronized: bool = True
    """If false, a call must not run in parallel with a change to the operator that it calls."""

    int_serves_int_likes: bool = True
    """If true, a kernel's `int` matches ScalarType, Layout, MemoryFormat and SymInt, in arguments
    and results. If false, it matches only a SymInt argument."""

    legacy_warns: bool = True
    """Whether `Registrar.op` emits a deprecation warning."""

    # The remaining fields describe a registry that maps names to functions.

    duplicate_names: Literal["reject", "replace", "ignore"] = "reject"
    """What a registration does if its name is in use. `ignore` silently keeps the old function."""

    removal_restores_overridden: bool = False
    """If true, removing a name restores the function that the current one overrode."""

    names_ignore_case: bool = False
    """Whether names that differ only in case are the same name."""

    reserved_name_pattern: str = ""
    """A regular expression for the parts of a name that are syntax to the registry, such as a
    scope's separator. No name with a match is used."""

    handles_keep_function: bool = True
    """If true, a handle runs the function that it was looked up with. If false, then after a
    removal or an override it may also fail, or run the name's current function."""

    numbers_keep_type: bool = True
    """If false, a call may convert between equal booleans, integers and floats."""

    errors_keep_message: bool = True
    """Whether the error that a caller receives includes the message that the function raised."""

    def __post_init__(self) -> None:
        try:
            re.compile(self.reserved_name_pattern)
        except re.error as error:
            raise ValueError(f"reserved_name_pattern is not valid: {error}") from None
