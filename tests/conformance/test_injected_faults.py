import pytest
from adapter_runs import get_limited_case_count, run_with_case_limit
from injected_faults import (
    allowlist_faults,
    dispatch_faults,
    opset_faults,
    schema_faults,
    tensor_faults,
)
from injected_faults.reference_faults import FAULTS, ChangedReference
from msgspec.structs import asdict
from soak import IS_SOAK_RUN

import opconform
from opconform import AllowlistDialect, TensorDialect
from opconform.adapters.reference import ReferenceTarget
from opconform.fuzz.cases import FixedCases, IndexedCases
from opconform.fuzz.outcomes import Failed, evaluate_case
from opconform.runner.rule_registry import get_target_rules

TARGET = "injected_faults.reference_faults:ChangedReference"
# These faults can exhaust time or memory, so they run only in a worker process.
WORKER_ONLY_FAULTS = ["no-limits"]
IN_PROCESS_FAULTS = [name for name in FAULTS if name not in WORKER_ONLY_FAULTS]
# A complete run spends most of its time shrinking, so only a soak run does one for every fault.
END_TO_END_FAULTS = WORKER_ONLY_FAULTS + IN_PROCESS_FAULTS[4::12]
if IS_SOAK_RUN:
    END_TO_END_FAULTS = list(FAULTS)


def iter_default_cases(rule, target):
    """Return an iterable of the cases that a default run of `rule` tries on `target`."""
    if not isinstance(rule.cases, FixedCases):
        return map(IndexedCases(rule.cases, 0, rule.id).get_case, range(rule.default_case_count))
    if rule.cases.load_target_cases:
        return rule.cases.load_target_cases(target)
    return rule.cases.cases


@pytest.mark.filterwarnings("ignore:op.schema, function. is deprecated")
@pytest.mark.parametrize("name", IN_PROCESS_FAULTS)
def test_default_cases_detect_fault(name):
    for rule_id in FAULTS[name].caught_by.split():
        rule = get_target_rules()[rule_id]
        target = ChangedReference(name)
        outcomes = (evaluate_case(rule, target, case) for case in iter_default_cases(rule, target))
        assert any(isinstance(outcome, Failed) for outcome in outcomes), rule_id


@pytest.mark.parametrize("name", END_TO_END_FAULTS)
def test_default_run_reports_fault(name):
    pending_rules = FAULTS[name].caught_by.split()
    # The cases of a short run are a prefix of the default ones, and detect most faults.
    for case_count in 100, None:
        report = opconform.run(TARGET, rule=pending_rules, option=f"fault={name}", cases=case_count)
        pending_rules = [result.rule for result in report.results if result.status != "failed"]
        if not pending_rules:
            break
    assert pending_rules == []
    assert report.exit_code == 1


def test_every_rule_detects_a_fault():
    assert len(schema_faults.FAULTS) + len(dispatch_faults.FAULTS) >= 30
    assert len(tensor_faults.FAULTS) >= 30
    assert len(opset_faults.FAULTS) + len(allowlist_faults.FAULTS) >= 30
    rule_ids = {rule_id for fault in FAULTS.values() for rule_id in fault.caught_by.split()}
    assert rule_ids == set(get_target_rules())


def test_unmodified_reference_passes(other_seed):
    report = opconform.run("reference", seed=other_seed, cases=None if IS_SOAK_RUN else 600)
    assert {result.status for result in report.results} == {"passed"}


def test_unmodified_copy_passes_every_rule_and_reaches_every_label():
    reports = run_with_case_limit("opconform.adapters.reference:ReferenceTarget", case_limit=1500)
    results = [result for report in reports for result in report.results]
    assert sorted(result.rule for result in results) == sorted(get_target_rules())
    for result in results:
        rule = get_target_rules()[result.rule]
        assert result.status == "passed"
        assert set(rule.reaches) <= set(result.reached), rule.id
        assert result.cases == get_limited_case_count(rule, 1500) or isinstance(
            rule.cases, FixedCases
        )


@pytest.mark.parametrize(
    "dialect",
    [
        "overrides=False, explicit_disables_implicit=True",
        "implicit_conflict_raises=True, meta_after_implicit=False, legacy_warns=False",
        "int_serves_int_likes=False, reserved_fallbacks=frozenset({'CPU'})",
    ],
)
def test_declared_dispatch_dialect_passes(check, adapter, dialect):
    target = adapter(
        f"def __init__(self): super().__init__(dialect=DispatchDialect({dialect}))",
        "from opconform.reference_impl import DispatchDialect",
    )
    process = check(target, "--rule", "dispatch.*", "--cases", 500)
    assert process.exit_code == 0, process.stdout


@pytest.mark.parametrize(
    ("rule_id", "field"),
    [
        ("allowlist.name-admits-overloads", "name_includes_overloads"),
        ("allowlist.config-entry-removes-nothing", "config_types_accumulate"),
    ],
)
def test_declared_allowlist_dialect_is_enforced(rule_id, field):
    """A target that declares a difference from the reference, but has none, fails the rule."""
    rule, target = get_target_rules()[rule_id], ReferenceTarget()
    target.allowlist_dialect = AllowlistDialect(**{field: False})
    outcomes = (evaluate_case(rule, target, case) for case in iter_default_cases(rule, target))
    assert any(isinstance(outcome, Failed) for outcome in outcomes)


def test_declared_tensor_dialect_passes(check, adapter):
    inverted_flags = {
        name: not value for name, value in asdict(TensorDialect()).items() if type(value) is bool
    }
    fields = inverted_flags | {"size_bits": 32, "rank_limit": 8, "generator_state_bytes": 16}
    target = adapter(
        f"def __init__(self): super().__init__(tensor_dialect=TensorDialect(**{fields}))",
        "from opconform import TensorDialect",
    )
    process = check(target, "--rule", "tensor.*", "--cases", 1000)
    assert process.exit_code == 0, process.stdout
