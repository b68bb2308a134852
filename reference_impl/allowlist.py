"""Selective builds, which are configured by allowlists of the form `a;b;c`."""

from msgspec import Struct

from .errors import AbortError, BuildError


def contains(allowlist: str, item: str) -> bool:
    """Return whether `item` is an entry of `allowlist`.

    Entries are not trimmed, so an empty list or a trailing `;` contains the empty string.
    """
    return item in allowlist.split(";")


def contains_schema(allowlist: str, schema: str) -> bool:
    """Return whether `allowlist` contains the name of `schema`, including its overload name."""
    return contains(allowlist, schema.partition("(")[0])


class Build(Struct, frozen=True, omit_defaults=True):
    """The allowlists of a selective build. An allowlist that is None keeps everything."""

    operators: str | None = None
    classes: str | None = None
    features: str | None = None
    forces_schemas: bool = False
    """Whether unlisted operators are still defined. They get no kernels either way."""
    tracing: bool = False
    """Whether this build records the features that a model requires. It has every feature."""

    def keeps_operator(self, name: str) -> bool:
        """Return whether the build includes the operator `name`.

        An entry without an overload name matches every overload of that operator.
        """
        if "::" not in name or "(" in name:
            raise AbortError(f"{name!r} is not of the form namespace::name")
        allowlist = self.operators
        return (
            allowlist is None
            or contains(allowlist, name)
            or contains(allowlist, name.partition(".")[0])
        )

    def keeps_schema(self, schema: str) -> bool:
        return self.forces_schemas or self.keeps_operator(schema.partition("(")[0])

    def keeps_class(self, name: str) -> bool:
        return self.classes is None or contains(self.classes, name)

    def keeps_key(self, key: str) -> bool:
        """Return True: no build excludes a dispatch key."""
        return True

    def has_feature(self, name: str) -> bool:
        return self.tracing or self.features is None or contains(self.features, name)

    def require_feature(self, name: str, trace: list[str] | None = None) -> None:
        """Raise `BuildError` if the feature `name` is excluded.

        A tracing build appends `name` to `trace`.
        """
        if not self.has_feature(name):
            raise BuildError(f"the feature {name!r} is not in this build")
        if self.tracing and trace is not None:
            trace.append(name)

    def __str__(self) -> str:
        lists = {"operators": self.operators, "classes": self.classes, "features": self.features}
        parts = [f"{kind} {entries!r}" for kind, entries in lists.items() if entries is not None]
        if self.forces_schemas:
            parts.append("forced schemas")
        if self.tracing:
            parts.append("tracing")
        return f"<build with {', '.join(parts)}>" if parts else "<full build>"
