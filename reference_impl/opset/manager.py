"""Schema lookup through registries that are layered, as deltas, over the built-in schemas."""

from msgspec import Struct

from .schemas import OpSchema, SchemaRegistry, SchemaTable


class Resolution(Struct, frozen=True, gc=False):
    """The result of a lookup. `str()` describes the steps that led to it."""

    schema: OpSchema | None
    registry: int | None
    """The index, in order of addition, of the registry with the schema. None for a built-in."""
    opset: int
    inherited_opsets: tuple[tuple[int, int], ...]
    """A (registry index, opset) pair for each registry that lowered the opset of the lookup."""

    def __str__(self) -> str:
        steps = [f"asked for opset {self.opset}"]
        steps += [
            f"registry {index} has no change since opset {opset}"
            for index, opset in self.inherited_opsets
        ]
        source = "the built-in table" if self.registry is None else f"registry {self.registry}"
        steps.append(f"{source} has {self.schema}" if self.schema else "no schema found")
        return "; ".join(steps)


class SchemaManager:
    __slots__ = ("_built_in", "_registries")

    def __init__(self, built_in: SchemaTable | None = None) -> None:
        """Layer registries over the table `built_in`, whose dialect applies to every lookup."""
        self._built_in = SchemaTable() if built_in is None else built_in
        self._registries: list[SchemaRegistry] = []

    def add(self, registry: SchemaRegistry) -> None:
        self._registries.append(registry)

    def resolve(self, domain: str, name: str, opset: int) -> Resolution:
        """Find the schema of `domain::name` at `opset`, in the registries and then built-ins."""
        table = self._built_in
        current_opset = opset
        inherited_opsets: tuple[tuple[int, int], ...] = ()
        pending = list(range(len(self._registries)))  # a stack: the last index is searched first
        if not table.dialect.newest_registry_wins:
            pending.reverse()
        searched: list[int] = []
        while pending:
            index = pending.pop()
            registry = self._registries[index]
            if schema := registry.find(domain, name, current_opset):
                return Resolution(schema, index, opset, inherited_opsets)
            if (since := registry.get_unchanged_since(domain, current_opset)) < current_opset:
                # Search again the registries that missed: one may cover the lower opset.
                current_opset = since
                pending += searched
                searched = []
                inherited_opsets += ((index, since),)
            searched.append(index)
        # A delta extends the built-in schemas past their newest opset, and never hides one.
        newest = table.newest.get(domain, 0)
        built_in_opset = min(opset, newest) if current_opset <= newest else opset
        return Resolution(table.find(domain, name, built_in_opset), None, opset, inherited_opsets)
