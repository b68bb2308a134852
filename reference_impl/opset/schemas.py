"""Versioned schemas: the built-in table, and registries that each cover a range of opsets."""

from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct

from ..errors import RegistrationError
from .dialect import OpsetDialect

_RegisteredOpset = tuple[int, int, tuple[tuple[str, int], ...]]
"""The baseline opset, the top opset, and the (name, since-version) of each schema."""
_NO_OPSET: _RegisteredOpset = (0, -1, ())
_DEFAULT_DIALECT = OpsetDialect()


class OpSchema(Struct, frozen=True, gc=False):
    domain: str
    name: str
    since: int
    """The first opset that resolves to this version."""
    deprecated: bool = False

    def __str__(self) -> str:
        return f"{self.domain or 'ai.onnx'}::{self.name}-{self.since}"


class SchemaTable:
    """A runtime's built-in schemas.

    `newest` maps each domain to its newest opset. Registering a later schema raises that opset.
    """

    def __init__(
        self,
        schemas: Iterable[OpSchema] = (),
        newest: Mapping[str, int] | None = None,
        dialect: OpsetDialect | None = None,
    ) -> None:
        self.dialect = dialect or _DEFAULT_DIALECT
        self.newest = dict(newest or {})
        self._versions: dict[tuple[str, str], dict[int, OpSchema]] = {}
        for schema in schemas:
            self.register(schema)

    def register(self, schema: OpSchema) -> None:
        versions = self._versions.setdefault((schema.domain, schema.name), {})
        if schema.since in versions:
            raise RegistrationError(f"{schema} is already registered")
        versions[schema.since] = schema
        if schema.since > self.newest.get(schema.domain, 0):
            self.newest[schema.domain] = schema.since

    def find(self, domain: str, name: str, opset: int) -> OpSchema | None:
        """Return the newest version of `domain::name` not above `opset`, even if deprecated."""
        versions = self._versions.get((domain, name))
        if not versions or (opset > self.newest[domain] and not self.dialect.accepts_future_opsets):
            return None
        return versions.get(_find_newest_version(versions, opset))

    def __iter__(self) -> Iterator[OpSchema]:
        return (schema for versions in self._versions.values() for schema in versions.values())


def _find_newest_version(versions: Iterable[int], opset: int) -> int:
    """Return the highest of `versions` that is not above `opset`, or 0 if there is none."""
    newest = 0
    for since in versions:
        if newest < since <= opset:
            newest = since
    return newest


class SchemaRegistry:
    """For each domain, the schemas that changed between a baseline opset and a top opset."""

    __slots__ = ("_opsets",)

    def __init__(self) -> None:
        self._opsets: dict[str, _RegisteredOpset] = {}

    def register_opset(
        self, domain: str, baseline: int, top: int, schemas: Iterable[tuple[str, int]]
    ) -> None:
        """Register the `schemas` of `domain` for the opsets from `baseline` to `top`.

        Each schema is a (name, since-version) pair. A rejected call leaves the registry unchanged.
        """
        if domain in self._opsets:
            raise RegistrationError(f"this registry already has an opset for {domain!r}")
        if not 0 <= baseline < top:
            raise RegistrationError(f"the baseline {baseline} must lie in [0, {top})")
        entries = tuple(schemas)
        for name, since in entries:
            if not 1 <= since <= top:
                raise RegistrationError(f"{name}-{since} is outside the opsets 1 to {top}")
        self._opsets[domain] = baseline, top, entries

    def find(self, domain: str, name: str, opset: int) -> OpSchema | None:
        _, top, schemas = self._opsets.get(domain, _NO_OPSET)
        if opset > top:
            return None
        since = _find_newest_version(
            [since for schema_name, since in schemas if schema_name == name], opset
        )
        return OpSchema(domain, name, since) if since else None

    def get_unchanged_since(self, domain: str, opset: int) -> int:
        """Return the earliest opset equivalent to `opset` for operators that `domain` omits."""
        baseline, top, _ = self._opsets.get(domain, _NO_OPSET)
        # Never down to 0: an experimental operator may join version 1 from a later registry.
        return max(baseline, 1) if baseline <= opset <= top else opset
