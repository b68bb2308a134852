"""The opset contract on top of `reference_impl`, used as the oracle and as a target."""

from collections.abc import Mapping, Sequence
from functools import cache
from types import ModuleType
from typing import Any

from opconform import reference_impl
from opconform.conformance.errors import RefusedError
from opconform.conformance.opset.schema_table import read_schema_table
from opconform.fuzz.generators.opset.kernel_ranges import DTYPES, RangedKernel
from opconform.fuzz.generators.opset.opset_imports import Imports
from opconform.fuzz.generators.opset.opsets import Layers, Opset, Request, Version
from opconform.reference_impl import OpsetDialect
from opconform.reference_impl.opset.ranges import OpKernel, TypeConstraints

# As a target, the reference models a small runtime. The since-versions are those of ONNX.
_BUILT_IN_VERSIONS = {
    ("", "Gemm"): (1, 6, 7, 9, 11, 13),
    ("", "Relu"): (1, 6, 13, 14),
    ("", "Softmax"): (1, 11, 13),
    ("", "Upsample"): (1, 7, 9, 10),
    ("", "MemcpyToHost"): (1,),
    ("ai.onnx.ml", "ArrayFeatureExtractor"): (1,),
    ("ai.onnx.ml", "LabelEncoder"): (1, 2, 4),
}
_DEPRECATED_VERSIONS = {("Upsample", 10)}
_BUILT_IN_SCHEMAS = [
    (domain, name, since, (name, since) in _DEPRECATED_VERSIONS)
    for (domain, name), versions in _BUILT_IN_VERSIONS.items()
    for since in versions
]
_NEWEST_OPSETS = {"": 21, "ai.onnx.ml": 5}
_BUILT_IN_TYPES = {"T": ("float", "double")}


class ReferenceOpsets:
    copies_between_devices = True

    def __init__(
        self,
        implementation: ModuleType = reference_impl,
        dialect: OpsetDialect | None = None,
        schemas: Sequence[tuple[str, str, int, bool]] = _BUILT_IN_SCHEMAS,
        newest: Mapping[str, int] = _NEWEST_OPSETS,
    ) -> None:
        """Wrap `implementation`: the `reference_impl` package, or a modified copy of it.

        `schemas` are the built-in schemas, and `newest` maps each domain to its newest opset.
        """
        self._implementation = implementation
        self.opset_dialect = dialect or OpsetDialect()
        self._built_in_schemas = [implementation.OpSchema(*schema) for schema in schemas]
        self.schema_table = implementation.SchemaTable(
            self._built_in_schemas, newest, self.opset_dialect
        )
        self._get_built_in_kernels = cache(self._register_built_in_kernels)

    def list_schemas(self) -> list[tuple[str, str, int, bool]]:
        return [
            (schema.domain, schema.name, schema.since, schema.deprecated)
            for schema in self._built_in_schemas
        ]

    def newest_opsets(self) -> Mapping[str, int]:
        return dict(self.schema_table.newest)

    def find_schema(self, domain: str, name: str, opset: int) -> int | None:
        return _get_since_version(self.schema_table.find(domain, name, opset))

    def bind_node(self, imports: Imports, domain: str, name: str) -> int:
        try:
            return int(
                self._implementation.bind_node(self.schema_table, imports, domain, name).since
            )
        except self._implementation.OpsetError as error:
            raise RefusedError(error) from None

    def _build_schema_table(self, schemas: Sequence[Sequence[Any]]) -> Any:
        op_schemas = [self._implementation.OpSchema(*schema) for schema in schemas]
        try:
            return self._implementation.SchemaTable(op_schemas, None, self.opset_dialect)
        except self._implementation.RegistrationError as error:
            raise RefusedError(error) from None

    def find_registered(self, schemas: Sequence[Version], request: Request) -> int | None:
        return _get_since_version(self._build_schema_table(schemas).find(*request))

    def register_first(self, schema: Version, looks_first: bool) -> bool:
        self._build_schema_table([*self.list_schemas(), schema])
        return True

    def find_in_registry(
        self, opsets: Sequence[Opset], request: Request
    ) -> tuple[Sequence[bool], int | None]:
        registry = self._implementation.SchemaRegistry()
        accepted = []
        for opset in opsets:
            try:
                registry.register_opset(*opset)
                accepted.append(True)
            except self._implementation.RegistrationError:
                accepted.append(False)
        return tuple(accepted), _get_since_version(registry.find(*request))

    def find_layered(self, layers: Layers, request: Request) -> tuple[int | None, int] | None:
        manager = self._implementation.SchemaManager(self.schema_table)
        for opsets in layers:
            registry = self._implementation.SchemaRegistry()
            manager.add(registry)
            for opset in opsets:
                registry.register_opset(*opset)
        resolution = manager.resolve(*request)
        return (resolution.registry, resolution.schema.since) if resolution.schema else None

    def choose_kernel(self, kernels: Sequence[RangedKernel], opset: int, dtype: str) -> int | None:
        """Select among `kernels`, taking each kernel's first version as a version of the
        operator."""
        implementation = self._implementation
        registry = implementation.KernelRegistry()
        op_kernels = [
            (first, last, {"T": (kernel_dtype,) if kernel_dtype else DTYPES})
            for first, last, kernel_dtype in kernels
        ]
        try:
            for kernel in op_kernels:
                registry.register("", "Foo", kernel)
        except implementation.RegistrationError as error:
            raise RefusedError(error) from None
        since_versions = {first for first, _, _ in kernels}
        versions = [implementation.OpSchema("", "Foo", since) for since in since_versions]
        schema = implementation.SchemaTable(versions, {"": 1000}).find("", "Foo", opset)
        selected_kernel = schema and registry.find(schema, {"T": dtype})
        return op_kernels.index(selected_kernel) if selected_kernel else None

    def _register_built_in_kernels(self) -> Any:
        """Return a registry with two kernels for each operator and dtype.

        One covers all older versions, and an open-ended one starts at the newest version.
        """
        registry = self._implementation.KernelRegistry()
        for (domain, name), (*older_versions, newest) in _BUILT_IN_VERSIONS.items():
            for dtype in _BUILT_IN_TYPES["T"]:
                if older_versions:
                    registry.register(
                        domain, name, (older_versions[0], newest - 1, {"T": (dtype,)})
                    )
                registry.register(domain, name, (newest, None, {"T": (dtype,)}))
        return registry

    def list_kernels(self, domain: str, name: str) -> Sequence[OpKernel]:
        return list(self._get_built_in_kernels().kernels(domain, name))

    def list_types(self, domain: str, name: str) -> Mapping[int, TypeConstraints]:
        return dict.fromkeys(_BUILT_IN_VERSIONS[domain, name], _BUILT_IN_TYPES)

    def loads(self, domain: str, name: str, opset: int) -> bool:
        schema = self.schema_table.find(domain, name, opset)
        return bool(schema and self._get_built_in_kernels().find(schema, {"T": "float"}))


def _get_since_version(schema: Any) -> int | None:
    return schema.since if schema else None


@cache
def get_oracle(target: Any) -> ReferenceOpsets:
    """Return the reference in the dialect of `target`, with the schemas that `target` lists."""
    dialect = getattr(target, "opset_dialect", None)
    return ReferenceOpsets(reference_impl, dialect, *read_schema_table(target))
