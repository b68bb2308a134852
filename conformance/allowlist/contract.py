"""The adapter interface of the allowlist suite. Every method is optional."""

from collections.abc import Sequence
from typing import Literal, Protocol

from msgspec import Struct

from opconform.fuzz.generators.allowlist.list_files import KernelName
from opconform.reference_impl import Build

CallStatus = Literal["ran", "no kernel", "not defined"]


class AllowlistDialect(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Intentional differences between runtimes in the meaning of an operator list."""

    name_includes_overloads: bool = True
    """If true, an entry without an overload name keeps every overload of its operator. If false,
    each overload must be listed."""

    config_types_accumulate: bool = True
    """If true, a reduced-operator config keeps the types of every entry for an operator. If false,
    the operator's last entry that has types determines them."""


class Allowlists(Protocol):
    """Queries on allowlists and selective builds.

    Most methods correspond to the function of `reference_impl.allowlist`, or the method of `Build`,
    with the same name. An adapter raises `UnexercisedError` for a build that it cannot configure.
    """

    def contains(self, allowlist: str, item: str) -> bool: ...
    def contains_schema(self, allowlist: str, schema: str) -> bool: ...
    def keeps_operator(self, build: Build, name: str) -> bool: ...
    def keeps_schema(self, build: Build, schema: str) -> bool: ...
    def keeps_class(self, build: Build, name: str) -> bool: ...
    def keeps_key(self, build: Build, key: str) -> bool: ...
    def has_feature(self, build: Build, name: str) -> bool: ...

    def require_feature(self, build: Build, name: str) -> Sequence[str]:
        """Require the feature `name`. Return the traced features, or raise `RefusedError`."""

    def keeps_when_compiled(self, operators: str, name: str) -> bool:
        """Like `keeps_operator`, but with the list `operators` set at compile time."""

    def call_in_build(
        self, build: Build, defined: Sequence[str], name: str
    ) -> tuple[CallStatus, str]:
        """Register the operators in `defined`, call the operator `name`, and report the outcome.

        Each operator has no arguments, and a kernel that returns the operator's name. Return the
        status of the call and the string that it returned.
        """


class ListFiles(Protocol):
    """Queries on operator list files. Each method raises `RefusedError` for malformed `text`."""

    def config_keeps(self, text: str, kernel: KernelName) -> bool:
        """Return whether `text`, an ONNX Runtime reduced-operator config, keeps `kernel`.

        The operator must be listed for exactly this opset, and the input type must not be excluded.
        """

    def selection_keeps(self, text: str, name: str) -> bool:
        """Return whether `text`, a PyTorch selected-operators YAML file, keeps the operator
        `name`."""
