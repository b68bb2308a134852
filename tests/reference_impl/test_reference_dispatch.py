import pytest
from hypothesis import given, settings

from opconform import strategies
from opconform.fuzz.generators.dispatch.values import decode_value
from opconform.reference_impl import (
    FALLTHROUGH,
    Boxed,
    CallError,
    DispatchDialect,
    Dispatcher,
    KeySet,
    RefusalError,
    RegistrationError,
    Tensor,
)

SCHEMA = "ns::f(Tensor x, int by=1) -> int"


@pytest.fixture
def dispatcher():
    return Dispatcher()


def increment(x: Tensor, by: int) -> int:
    return by + 1


def test_registrar_releases_chained_calls_on_exit(dispatcher):
    with dispatcher.registrar().define(SCHEMA).kernel("ns::f", increment, "CPU"):
        operator = dispatcher["ns::f"]
        assert (operator(Tensor()), operator(Tensor(), by=5)) == (2, 6)
    assert dispatcher.find("ns::f") is None
    dispatcher.registrar().define(SCHEMA).kernel("ns::f", increment, "CPU")
    with pytest.raises(CallError, match="has been released"):
        operator(Tensor())


def test_rejected_call_rolls_back_its_chain(dispatcher):
    def unresolvable_annotation(x: "pytest.Nope") -> int: ...

    def missing_argument(x: Tensor) -> int: ...

    for invalid_kernel in (missing_argument, unresolvable_annotation):
        try:
            dispatcher.registrar().define(SCHEMA).kernel("ns::f", invalid_kernel)
        except RefusalError:
            assert "ns::f" not in dispatcher
        else:
            pytest.fail(f"the kernel {invalid_kernel.__name__} was accepted")


def test_rejected_call_inside_with_block_keeps_earlier_registrations(dispatcher):
    with dispatcher.registrar() as registrar:
        registrar.define(SCHEMA)
        with pytest.raises(RegistrationError, match="already defined"):
            registrar.define(SCHEMA)
        registrar.kernel("ns::f", increment)
        assert dispatcher["ns::f"](Tensor()) == 2
        registrar.release()
    assert "ns::f" not in dispatcher


def test_functor_keeps_state_and_has_its_signature_checked(dispatcher):
    class Counter:
        calls = 0

        def __call__(self, x: Tensor, *, step: int) -> int:
            self.calls += step
            return self.calls

    dispatcher.registrar().define(SCHEMA).kernel("ns::f", Counter())
    assert [dispatcher["ns::f"](Tensor(), 2) for _ in range(2)] == [2, 4]
    with pytest.raises(RegistrationError, match="argument count: the schema has 0, the kernel 2"):
        dispatcher.registrar().define("ns::g() -> int").kernel("ns::g", Counter())


def test_boxed_kernel_and_boxed_call_share_the_stack(dispatcher):
    swap = Boxed(lambda operator, keys, stack: stack.reverse())
    dispatcher.registrar().define("ns::swap(int a, str b) -> (str, int)").kernel("ns::swap", swap)
    stack = [1, "b"]
    dispatcher["ns::swap"].call_boxed(stack)
    assert stack == ["b", 1]
    assert dispatcher["ns::swap"](2, "c") == ("c", 2)


def test_redispatch_continues_below_the_current_key(dispatcher):
    def autograd(keys: KeySet, x: Tensor, by: int) -> int:
        return 10 * dispatcher["ns::f"].redispatch(keys.below_top(), x, by)

    registrar = dispatcher.registrar().define(SCHEMA).kernel("ns::f", increment, "CPU")
    registrar.kernel("ns::f", autograd, "Autograd", with_keys=True)
    assert dispatcher["ns::f"](Tensor()) == 20
    assert dispatcher["ns::f"](Tensor(autograd=False)) == 2


def test_legacy_op_warns_infers_a_schema_and_takes_no_key(dispatcher):
    with pytest.warns(DeprecationWarning, match="use define") as warning_records:
        dispatcher.registrar().op("ns::increment.int", increment)
    assert warning_records[0].filename == __file__
    assert (
        str(dispatcher["ns::increment.int"].schema) == "ns::increment.int(Tensor x, int by) -> int"
    )
    assert dispatcher["ns::increment.int"](Tensor("SparseXLA"), 1) == 2
    with pytest.raises(TypeError):
        dispatcher.registrar().op(SCHEMA, increment, key="CPU")


def test_table_shows_kernel_and_reason(dispatcher):
    registrar = dispatcher.registrar().define(SCHEMA).kernel("ns::f", increment, "SparseCPU")
    registrar.kernel("ns::f", lambda x, by: 0).fallback(FALLTHROUGH, "BackendSelect")
    rows = {}
    for line in str(dispatcher["ns::f"].table()).splitlines():
        key, *words = line.split()
        rows[key] = " ".join(words)
    assert rows["SparseCPU"] == "increment registered for this key"
    assert rows["CUDA"] == "<lambda> through CompositeImplicitAutograd"
    assert rows["BackendSelect"] == "Fallthrough the fallback of this key"
    assert rows["AutogradOther"] == "- CompositeImplicitAutograd would hide a backend's own kernel"


def test_key_set_combines_layers_and_devices_independently():
    assert KeySet.of("Meta", "SparseCPU").top == "SparseMeta"
    assert repr(Tensor("SparseCUDA").keys) == "KeySet(AutogradCUDA, SparseCUDA)"


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda registrar: registrar.kernel("ns::f", increment, "Cuda"), "is not a dispatch key"),
        (
            lambda registrar: registrar.kernel("ns::f", increment, "SparseCpu"),
            "did you mean 'SparseCPU'",
        ),
        (lambda registrar: registrar.kernel("ns::f", 3), "cannot be called"),
        (lambda registrar: registrar.define("f() -> ()"), "such as 'mine::add'"),
        (lambda registrar: registrar.kernel(SCHEMA, increment), "is not an operator name"),
        (lambda registrar: registrar.fallback(increment, "CPU"), "pass Boxed"),
    ],
)
def test_invalid_registration_reports_its_cause(dispatcher, action, message):
    with pytest.raises(RefusalError, match=message):
        action(dispatcher.registrar())


COMPOUND_SCHEMA = (
    "ns::f(Tensor?[] a, Dict(str, (int, float[])) b, Union(int, str) c, *, Scalar? d) -> ()"
)


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(strategies.argument_values(COMPOUND_SCHEMA))
def test_generated_values_match_their_schema(values):
    dispatcher, argument_counts = Dispatcher(), []
    dispatcher.registrar().define(COMPOUND_SCHEMA).kernel(
        "ns::f", lambda *values, d: argument_counts.append(len(values))
    )
    dispatcher["ns::f"].call_boxed(decode_value(values, Tensor))
    assert argument_counts == [3]


@pytest.mark.parametrize(("is_disabled", "reason"), [(False, "implicit"), (True, "missing")])
def test_dialect_selects_the_composite_kernel_for_nested_tensors(is_disabled, reason):
    dispatcher = Dispatcher(DispatchDialect(explicit_disables_implicit=is_disabled))
    registrar = dispatcher.registrar().define(SCHEMA)
    for key in "CompositeExplicitAutograd", "CompositeImplicitAutograd":
        registrar.kernel("ns::f", increment, key)
    table = dispatcher["ns::f"].table()
    assert (table["NestedTensorCPU"].reason, table["CPU"].reason) == (reason, "explicit")
