"""The `dispatch.concurrent-*` rules, and the adapters that cannot run them or lack PrivateUse1."""

import gc
import sys
import threading
import time

import pytest
from injected_faults.concurrency_faults import ATOMIC, DEADLOCKS, FUNCTION_FAULTS, STRESS
from injected_faults.reference_faults import import_faulty_copy
from soak import sample_items

from opconform import DispatchDialect
from opconform.adapters.reference import ReferenceTarget
from opconform.conformance.dispatch.function_contract import ReferenceFunctions
from opconform.conformance.dispatch.histories import find_violation
from opconform.fuzz.cases import IndexedCases
from opconform.fuzz.outcomes import Discarded, Failed, Passed, evaluate_case
from opconform.reference_impl import Dispatcher
from opconform.runner.rule_registry import get_target_rules

RULES = {name: rule for name, rule in get_target_rules().items() if ".concurrent-" in name}


def iter_outcomes(rule, target, indices=None):
    cases = IndexedCases(rule.cases, 0, rule.id)
    for index in indices or range(rule.default_case_count):
        yield evaluate_case(rule, target, cases.get_case(index))


@pytest.mark.parametrize("name", FUNCTION_FAULTS)
def test_default_cases_detect_race_in_function_registry(name):
    fault = FUNCTION_FAULTS[name]
    target = ReferenceFunctions(import_faulty_copy(fault))
    outcomes = iter_outcomes(RULES[fault.caught_by].with_alternative_cases(), target)
    failure = next(outcome for outcome in outcomes if isinstance(outcome, Failed))
    assert failure.what == "not linearizable"
    assert ".function_registry:" in failure.actual


@pytest.mark.parametrize(
    "dialect",
    [
        DispatchDialect(),
        DispatchDialect(duplicate_names="replace", removal_restores_overridden=True),
    ],
)
def test_thread_safe_function_registry_passes(dialect):
    target = ReferenceFunctions(dialect=dialect)
    for rule in RULES.values():
        if rule.alternative_cases:
            outcomes = iter_outcomes(rule.with_alternative_cases(), target, range(1, 20, 2))
            assert {type(outcome) for outcome in outcomes} == {Passed}, rule.id


@pytest.mark.parametrize("name", sample_items(DEADLOCKS, 2))
def test_deadlock_is_a_hang(name, check, adapter):
    target = adapter(
        f"def __init__(self): super().__init__(import_faulty_copy(DEADLOCKS[{name!r}]))",
        f"sys.path += {sys.path!r}\n"
        "from injected_faults.concurrency_faults import DEADLOCKS\n"
        "from injected_faults.reference_faults import import_faulty_copy",
    )
    rule_id = DEADLOCKS[name].caught_by
    process = check(target, "--rule", rule_id, "--timeout", 0.05, "--cases", 350, "-j", 1)
    assert {failure["kind"] for failure in process.results[rule_id]["failures"]} == {"hang"}


def test_slow_target_with_one_lock_passes():
    class SerializedFunctions(ReferenceFunctions):
        lock = threading.Lock()

        def _call_registry(self, method, *arguments):
            with self.lock:
                time.sleep(0.0003)
                super()._call_registry(method, *arguments)

    outcomes = iter_outcomes(RULES[ATOMIC].with_alternative_cases(), SerializedFunctions(), (0, 6))
    assert [type(outcome) for outcome in outcomes] == [Passed, Passed]


def test_order_must_respect_real_time():
    """The first run has no overlap, so an explanation with the opposite order does not count."""
    allowed = [("a",), ("b",), ("done",)]

    def create_steps():
        return [lambda: "a", lambda: "b", lambda: "done"]

    history = find_violation(create_steps, ((0,), (1,)), "preempt", [((1, 0), allowed)])
    assert history.is_sequential
    both_orders = [((0, 1), allowed), ((1, 0), allowed)]
    assert find_violation(create_steps, ((0,), (1,)), "preempt", both_orders) is None


def test_check_restores_the_interpreter_settings():
    def get_settings():
        return gc.isenabled(), sys.getswitchinterval(), sys.gettrace(), threading.active_count()

    expected = get_settings()
    for rule in RULES.values():
        assert isinstance(next(iter_outcomes(rule, ReferenceTarget())), Passed)
    assert get_settings() == expected


def test_unsynchronized_calls_are_discarded_only_in_parallel_runs():
    target = ReferenceTarget(dialect=DispatchDialect(calls_are_synchronized=False))
    indices = 0, 10  # two definitions; a registration and a call
    for rule_id, expected in (STRESS, [Passed, Discarded]), (ATOMIC, [Passed, Passed]):
        assert list(map(type, iter_outcomes(RULES[rule_id], target, indices))) == expected


def test_adapter_that_is_not_thread_safe_and_wire_target_are_unsupported(check, adapter):
    for target in (
        adapter("is_thread_safe = False"),
        f"exec:{sys.executable} -m opconform serve reference",
    ):
        results = check(target, "--rule", "dispatch.concurrent-*").results
        assert [result["status"] for result in results.values()] == ["unsupported"] * len(RULES)


def test_adapter_without_private_use_keys_never_receives_them():
    class OlderTarget(ReferenceTarget):
        has_private_use_keys = False

        def register(self, operator, key, kernel):
            assert "PrivateUse1" not in key
            return super().register(operator, key, kernel)

    rule = get_target_rules()["dispatch.key-priority"]
    outcome_types = [type(outcome) for outcome in iter_outcomes(rule, OlderTarget(), range(600))]
    assert 0 < outcome_types.count(Discarded) < 150
    assert Failed not in outcome_types


def test_registrar_is_released_by_collection_only_on_request():
    dispatcher = Dispatcher()
    dispatcher.registrar().define("ns::kept() -> ()")
    dispatcher.registrar().define("ns::dropped() -> ()").release_on_collection()
    assert list(dispatcher) == ["ns::kept"]
