"""The adapter interface of the opset suite. Every method is optional.

The default domain is "". Every call starts from the runtime's initial state, and leaves nothing
registered.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, Protocol

from opconform.fuzz.generators.opset.kernel_ranges import RangedKernel
from opconform.fuzz.generators.opset.opset_imports import Imports
from opconform.fuzz.generators.opset.opsets import Layers, Opset, Request, Version
from opconform.reference_impl import OpsetDialect
from opconform.reference_impl.opset.ranges import OpKernel, TypeConstraints


class BuiltInSchemas(Protocol):
    opset_dialect: OpsetDialect

    copies_between_devices: bool
    """Whether the runtime has the non-standard operator MemcpyToHost."""

    def list_schemas(self) -> Sequence[tuple[str, str, int, bool]]:
        """Return the domain, name, since-version and deprecation flag of each built-in schema."""

    def newest_opsets(self) -> Mapping[str, int]:
        """Return the newest opset of each domain in `list_schemas`.

        Without it, no opset above a domain's highest since-version is checked.
        """

    def find_schema(self, domain: str, name: str, opset: int) -> int | Literal["deprecated"] | None:
        """Return the since-version of the operator's schema at `opset`, or None if it has none.

        A runtime that does not expose the since-version of a deprecated schema returns
        "deprecated".
        """

    def bind_node(self, imports: Imports, domain: str, name: str) -> int:
        """Return the since-version of the schema of a model's only node, or raise
        `RefusedError`."""


class Registering(Protocol):
    def find_registered(self, schemas: Sequence[Version], request: Request) -> int | None:
        """Add `schemas` to the built-in table, or raise `RefusedError`, and look up `request`."""

    def register_first(self, schema: Version, looks_first: bool) -> bool:
        """Add `schema` to the built-in table in a new process. Return True or raise `RefusedError`.

        If `looks_first`, perform one lookup before the registration.
        """

    def find_in_registry(
        self, opsets: Sequence[Opset], request: Request
    ) -> tuple[Sequence[bool], int | None]:
        """Add `opsets` to one registry in order, and look up `request`.

        Return whether each opset was accepted, and the since-version found.
        """

    def find_layered(self, layers: Layers, request: Request) -> tuple[int | None, int] | None:
        """Look up `request` in a manager that has one registry for each of `layers`.

        Return the index of the registry that holds the schema (None for the built-in table) and the
        schema's since-version.
        """


class Kernels(Protocol):
    def choose_kernel(self, kernels: Sequence[RangedKernel], opset: int, dtype: str) -> int | None:
        """Add a custom operator's `kernels`, or raise `RefusedError`, and load a one-node model.

        Return the index of the kernel that is selected for `opset` and `dtype`.
        """

    def list_kernels(self, domain: str, name: str) -> Sequence[OpKernel]: ...

    def list_types(self, domain: str, name: str) -> Mapping[int, TypeConstraints]:
        """Return the types that each schema version allows, named as in `list_kernels`."""

    def loads(self, domain: str, name: str, opset: int) -> bool:
        """Return whether a valid node of the operator gets a kernel or a function body.

        One choice of types that loads is sufficient. Raise `UnexercisedError` if no valid node can
        be built.
        """
