import pytest

from opconform.reference_impl import (
    AbortError,
    Build,
    BuildError,
    CallError,
    Dispatcher,
    KernelRegistry,
    OpSchema,
    OpsetDialect,
    OpsetError,
    RegistrationError,
    SchemaManager,
    SchemaRegistry,
    SchemaTable,
    Tensor,
    bind_node,
)


def make_registry(*opset):
    registry = SchemaRegistry()
    registry.register_opset(*opset)
    return registry


def test_registry_can_be_populated_after_it_is_added():
    manager, registry = SchemaManager(), SchemaRegistry()
    manager.add(registry)
    assert manager.resolve("d", "A", 1).schema is None
    registry.register_opset("d", 0, 1, [("A", 1)])
    assert manager.resolve("d", "A", 1).schema == OpSchema("d", "A", 1)


@pytest.mark.parametrize(("newest_wins", "expected_index"), [(True, 1), (False, 0)])
def test_dialect_breaks_tie_between_registries(newest_wins, expected_index):
    manager = SchemaManager(SchemaTable(dialect=OpsetDialect(newest_registry_wins=newest_wins)))
    for _ in range(2):
        manager.add(make_registry("d", 0, 1, [("A", 1)]))
    assert manager.resolve("d", "A", 1).registry == expected_index


def test_delta_extends_built_in_schemas_without_hiding_them():
    manager = SchemaManager(
        SchemaTable([OpSchema("", "Relu", 1), OpSchema("", "Relu", 14)], {"": 25})
    )
    manager.add(make_registry("", 1, 30, []))
    versions = [manager.resolve("", "Relu", opset).schema.since for opset in (13, 20, 30)]
    assert versions == [1, 14, 14]
    assert str(manager.resolve("", "Relu", 31)) == "asked for opset 31; no schema found"


def test_rejected_opset_leaves_its_domain_unregistered():
    registry = SchemaRegistry()
    with pytest.raises(RegistrationError, match="B-3 is outside the opsets 1 to 2"):
        registry.register_opset("d", 0, 2, [("A", 1), ("B", 3)])
    assert registry.find("d", "A", 1) is None
    registry.register_opset("d", 0, 2, [])


@pytest.mark.parametrize(
    ("imports", "message"),
    [([("", 2**32 + 11)], "32 bits"), ([("x", 1)], "does not import"), ([("", 0)], "has no Relu")],
)
def test_bind_node_reports_cause_of_failure(imports, message):
    with pytest.raises(OpsetError, match=message):
        bind_node(SchemaTable([OpSchema("", "Relu", 1)]), imports, "ai.onnx", "Relu")


def test_kernels_conflict_only_if_every_shared_parameter_overlaps():
    kernels = KernelRegistry()
    kernels.register("", "Cast", (1, 5, {"T": ["float"], "U": ["int8"]}))
    kernels.register("", "Cast", (5, None, {"T": ["float"], "U": ["int16"]}))
    with pytest.raises(RegistrationError, match=r"Cast\[3, open\] conflicts with \[1, 5\]"):
        kernels.register("", "Cast", (3, None, {"T": ["float", "double"]}))
    assert kernels.find(OpSchema("", "Cast", 5), {"T": "float", "U": "int16"})[0] == 5
    assert kernels.find(OpSchema("", "Cast", 6), {"T": "float", "U": "int16"}) is None


@pytest.mark.parametrize("forces_schemas", [False, True])
def test_selective_dispatcher_calls_only_listed_operators(forces_schemas):
    dispatcher = Dispatcher(build=Build("ns::f", forces_schemas=forces_schemas))
    with dispatcher.registrar() as registrar:
        for name in "ns::f", "ns::f.out", "ns::ff":
            registrar.define(f"{name}(Tensor x, int by=2) -> int").kernel(
                name, lambda x, by: by, "CPU"
            )
        assert (dispatcher["ns::f"](Tensor()), dispatcher["ns::f.out"](Tensor(), 5)) == (2, 5)
        assert ("ns::ff" in dispatcher) is forces_schemas
        with pytest.raises(CallError):
            dispatcher["ns::ff"](Tensor())
    assert list(dispatcher) == []


def test_build_rejects_missing_feature_and_malformed_operator_name():
    with pytest.raises(BuildError, match="'b' is not in this build"):
        Build(features="a").require_feature("b")
    for name in "f", "ns::f()":
        with pytest.raises(AbortError):
            Build().keeps_operator(name)
