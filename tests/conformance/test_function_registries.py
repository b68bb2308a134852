"""The dispatch rules on registries that map names to functions."""

import shlex
import sys
from types import SimpleNamespace

import pytest
from injected_faults.function_faults import FAULTS, SHARED_RULE_FAULTS
from injected_faults.reference_faults import import_faulty_copy

from opconform import DispatchDialect
from opconform.conformance.dispatch.function_contract import ReferenceFunctions
from opconform.fuzz.cases import IndexedCases
from opconform.fuzz.outcomes import Failed, Passed, evaluate_case
from opconform.runner.rule_registry import get_target_rules

RULES = {
    rule.id: rule.with_alternative_cases()
    for rule in get_target_rules().values()
    if "register_function" in rule.needs[0] and "concurrent" not in rule.id
}
DICTIONARY_ADAPTER = """
from opconform import RefusedError

class Dictionary:
    name = "dictionary"

    def __init__(self):
        self._functions = {}

    def register_function(self, name, function):
        if name in self._functions:
            raise RefusedError(name)
        self._functions[name.rstrip()] = function

    def call_function(self, name, arguments):
        return arguments.apply(lambda *values: self._functions[name.rstrip()](*values))
"""
NAMED_FUNCTION_ADAPTER = """
from opconform import DispatchDialect

class Named:
    dispatch_dialect = DispatchDialect(duplicate_names="replace")
    _functions = {}

    def register_function(self, name, function):
        named_function = function.build(name)
        assert named_function() == function.label
        self._functions[named_function.__name__] = named_function

    def has_function(self, name):
        return name in self._functions

    def list_functions(self):
        return self._functions.keys()
"""


def iter_outcomes(rule, target, case_count):
    cases = IndexedCases(rule.cases, 0, rule.id)
    return (evaluate_case(rule, target, cases.get_case(index)) for index in range(case_count))


def list_failed_rules(target, case_count=100):
    return [
        rule.id
        for rule in RULES.values()
        if any(isinstance(outcome, Failed) for outcome in iter_outcomes(rule, target, case_count))
    ]


@pytest.mark.parametrize("name", SHARED_RULE_FAULTS)
def test_default_cases_detect_fault(name):
    fault = SHARED_RULE_FAULTS[name]
    implementation = import_faulty_copy(fault)
    for rule_id in fault.caught_by.split():
        rule = RULES[rule_id]
        outcomes = iter_outcomes(rule, ReferenceFunctions(implementation), rule.default_case_count)
        assert any(isinstance(outcome, Failed) for outcome in outcomes), rule_id


def test_every_shared_rule_detects_a_fault_and_reaches_its_labels():
    shared_ids = {rule.id for rule in RULES.values() if rule.alternative_cases}
    faults = SHARED_RULE_FAULTS.values()
    assert shared_ids == {rule_id for fault in faults for rule_id in fault.caught_by.split()}
    for rule in map(RULES.get, shared_ids):
        outcomes = list(iter_outcomes(rule, ReferenceFunctions(), 200))
        assert all(isinstance(outcome, Passed) for outcome in outcomes)
        assert rule.exercised_by in {None, *(label for it in outcomes for label in it.reached)}


@pytest.mark.parametrize(
    "fields",
    [
        {"duplicate_names": "replace"},
        {"duplicate_names": "ignore"},
        {"removal_restores_overridden": True},
        {"names_ignore_case": True},
    ],
    ids=str,
)
def test_dialect_passes_only_if_declared(fields):
    target = ReferenceFunctions(dialect=DispatchDialect(**fields))
    assert list_failed_rules(target) == []
    target.dispatch_dialect = DispatchDialect()
    assert any(
        isinstance(outcome, Failed)
        for outcome in iter_outcomes(RULES["dispatch.lifecycle-agrees"], target, 5000)
    )


@pytest.mark.parametrize("absent", ["remove", "override", "has", "remove override has"])
def test_registry_without_optional_methods_passes(absent):
    reference = ReferenceFunctions()
    absent_names = {f"{verb}_function" for verb in absent.split()}
    names = {name for name in dir(reference) if not name.startswith("_")} - absent_names
    target = SimpleNamespace(**{name: getattr(reference, name) for name in names})
    assert list_failed_rules(target) == []
    if "remove" not in absent:
        assert reference.list_functions() == []


def test_rules_about_changes_need_a_method_that_changes_a_name(check, tmp_path):
    members = "    is_thread_safe = True\n    hold_function = call_held_function = print\n"
    (tmp_path / "dictionary.py").write_text(DICTIONARY_ADAPTER + members)
    rule_flags = "--rule=dispatch.newest-kernel-wins", "--rule=dispatch.*handle*"
    process = check("dictionary.py", *rule_flags, "--cases=20", "--jobs=1")
    assert [result["status"] for result in process.results.values()] == ["unsupported"] * 3


def test_two_methods_give_a_shrunk_failure_that_reproduces(check, python, tmp_path):
    (tmp_path / "dictionary.py").write_text(DICTIONARY_ADAPTER)
    rule_flags = "--rule=dispatch.operators-are-independent", "--rule=dispatch.released-*"
    process = check("dictionary.py", *rule_flags, "--cases=300", "--jobs=1")
    assert process.results["dispatch.released-operator-is-gone"]["status"] == "unsupported"
    failure = process.failures[0]
    assert len(failure["input"].splitlines()) == 3 and "define" not in failure["input"]
    assert failure["actual"] in python("-c", failure["repro"]).stderr


@pytest.mark.parametrize(
    ("fault_name", "rule_id", "fields"),
    [
        ("function-handle-is-a-name", "held-handle-is-safe", {"handles_keep_function": False}),
        ("function-bool-as-integer", "values-arrive-and-return", {"numbers_keep_type": False}),
        ("function-error-is-stale", "errors-reach-the-caller", {"errors_keep_message": False}),
        ("function-name-ends-at-nul", "lookup-is-exact", {"reserved_name_pattern": "\0"}),
    ],
)
def test_dialect_permits_its_difference(fault_name, rule_id, fields):
    implementation = import_faulty_copy((FAULTS | SHARED_RULE_FAULTS)[fault_name])
    for dialect, should_fail in (DispatchDialect(), True), (DispatchDialect(**fields), False):
        target = ReferenceFunctions(implementation, dialect)
        outcomes = iter_outcomes(RULES[f"dispatch.{rule_id}"], target, 600)
        assert any(isinstance(outcome, Failed) for outcome in outcomes) == should_fail


def test_invalid_reserved_name_pattern_is_rejected():
    with pytest.raises(ValueError, match="reserved_name_pattern is not valid"):
        DispatchDialect(reserved_name_pattern="(")


def test_served_registry_that_reads_function_names_passes(check, tmp_path):
    """The server accepts pipelined requests, which must not interleave stateful cases."""
    (tmp_path / "named.py").write_text(NAMED_FUNCTION_ADAPTER)
    target = f"exec:{shlex.quote(sys.executable)} -m opconform serve named.py"
    process = check(target, "--rule=dispatch.l*-is-exact", "--cases=60", "--jobs=1")
    results = [(result["status"], result["cases"]) for result in process.results.values()]
    assert results == [("passed", 60)] * 2, process.stdout
