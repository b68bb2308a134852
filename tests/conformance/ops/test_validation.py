"""Constraints are inferred, `ops.validation` owns invalid calls, and the other rules avoid them."""

import json
from pathlib import Path

import pytest
from forked_reproducers import run_in_forks
from paths import TESTS_DIRECTORY
from runner_helpers import invoke_cli

import opconform
from opconform.reports.baseline import read_baseline

CORPUS_DIRECTORY = TESTS_DIRECTORY / "operator_corpus"
MODULE = CORPUS_DIRECTORY / "unchecked_ops.py"
RULES = ["ops.survives", "ops.layout", "ops.memory", "ops.validation"]
MISSING_CHECKS = {
    "add": "`y.shape` is not checked against `x.shape`",
    "scale_columns": "`weight.size(0)` is not checked against `x.size(1)`",
    "gather_rows": "`indices` is not checked against `table.size(0)`",
    "crop": "`boxes[:, 0]` is not checked against `images.size(0)`",
    "head": "`count` is not checked against `x.size(0)`",
    "pool": "`stride >= 1` is not checked",
    "sum_segments": "`values.size(0)` is not checked against `lengths.sum()`",
}
SETTINGS = {
    "pool.skipped": {"skip-rules": ["ops.validation"]},
    "pool.not_inferred": {"not-constraints": ["1 <= stride"]},
    "add.stated": {"constraints": ["y.numel() >= x.size(0) * x.size(1)"]},
    "sum_segments.precondition": {"precondition": "unchecked_ops:has_short_segments"},
    "sum_segments.misspelt": {"precondition": "unchecked_ops:has_misspelt_parameter"},
    "gather_rows.precondition": {"precondition": "unchecked_ops:admits_one_row_too_many"},
}

pytestmark = pytest.mark.xdist_group("validation")


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    example = tmp_path_factory.mktemp("examples") / "calls.json"
    arguments = {"x": {"type": "tensor", "dtype": "float32", "sizes": [2]}, "stride": 0}
    calls = [{"operator": "unchecked::pool.example", "arguments": arguments}]
    example.write_text(json.dumps({"format": 1, "calls": calls}))
    settings = {
        f"unchecked::{name}": {"reason": "a test"} | table for name, table in SETTINGS.items()
    }
    return opconform.check_operators(
        MODULE, rule=RULES, cases=40, operators=settings, exclude=["clear_far"], examples=[example]
    )


def list_results(report, name):
    return [result for result in report.results if result.subject == f"unchecked::{name}"]


def list_failures(report, name):
    return [
        (result.rule, failure)
        for result in list_results(report, name)
        for failure in result.failures
    ]


def list_failing_rules(report, name):
    return {rule for rule, _ in list_failures(report, name)}


def get_constraints(report, name):
    return list_results(report, name)[0].constraints


@pytest.mark.parametrize("name", MISSING_CHECKS)
def test_each_missing_check_is_one_failure_that_names_it(report, name):
    (failure,) = [
        failure for rule, failure in list_failures(report, name) if rule == "ops.validation"
    ]
    assert MISSING_CHECKS[name] in failure.message
    other_rules = list_failing_rules(report, name) - {"ops.validation"}
    assert other_rules == ({"ops.layout"} if name == "scale_columns" else set())


def test_message_shows_the_values_that_violate_the_constraint(report):
    ((_, failure),) = list_failures(report, "pool")
    assert "`stride` is 0" in failure.message


def test_fault_on_valid_calls_is_shrunk_to_a_valid_call(report):
    (failure,) = [
        failure for rule, failure in list_failures(report, "scale_columns") if rule == "ops.layout"
    ]
    arguments = failure.case["call"]["arguments"]
    assert arguments["weight"]["sizes"] == arguments["x"]["sizes"][1:]


@pytest.mark.parametrize("name", ["prefetch", "blocked_dot", "select_row"])
def test_access_out_of_bounds_that_no_constraint_explains_is_a_fault_on_valid_calls(report, name):
    assert list_failing_rules(report, name) == {"ops.memory"}


def test_reproducers_of_missing_checks_fail(report, tmp_path):
    scripts = [
        failure.repro for name in MISSING_CHECKS for _, failure in list_failures(report, name)
    ]
    statuses, errors = run_in_forks(scripts, tmp_path, "torch")
    assert all(statuses) and "NameError" not in errors, errors


def test_report_shows_checked_constraints_and_ignored_dims(report):
    assert not list_failures(report, "checked_matmul") and not list_failures(report, "copy_rows")
    constraints = get_constraints(report, "checked_matmul")
    for text in ("y.size(0) == x.size(1)", "x.dim() == 2", "x.dtype == float32"):
        assert constraints[text] == "checked by the kernel"
    assert get_constraints(report, "copy_rows")["x.dim() == 2"] == "the kernel ignores further dims"


def test_guard_pages_do_not_misalign_the_tensors_of_a_kernel_that_needs_alignment(report):
    assert list_failing_rules(report, "aligned_copy") == {"ops.layout"}


def test_offsets_are_recognised_and_kept_sorted(report):
    assert get_constraints(report, "max_between")["is_sorted(offsets)"] == "the values are offsets"
    assert [rule for rule, _ in list_failures(report, "max_between")] == ["ops.validation"]
    assert "is_sorted(lengths)" not in get_constraints(report, "sum_segments")


def test_one_setting_turns_validation_off(report):
    statuses = {result.rule: result.status for result in list_results(report, "pool.skipped")}
    assert statuses == dict.fromkeys(RULES, "passed") | {"ops.validation": "unsupported"}


def test_stated_constraint_is_tested_as_stated(report):
    ((rule, failure),) = list_failures(report, "add.stated")
    assert rule == "ops.validation"
    assert "`y.numel()` is not checked against `x.size(0) * x.size(1)`" in failure.message


@pytest.mark.parametrize("name", ["pool.not_inferred", "pool.example"])
def test_setting_or_example_makes_the_crash_a_fault_on_valid_calls(report, name):
    assert list_failing_rules(report, name) == {"ops.survives"}


def test_precondition_is_one_missing_check(report):
    ((rule, failure),) = list_failures(report, "sum_segments.precondition")
    assert (
        rule == "ops.validation" and "does not check what the precondition does" in failure.message
    )


def test_call_that_meets_the_precondition_is_valid_whatever_is_inferred(report):
    rules = list_failing_rules(report, "gather_rows.precondition")
    assert rules - {"ops.survives"} == {"ops.memory", "ops.validation"}


def test_precondition_with_an_unknown_parameter_is_an_error(report):
    (result,) = list_results(report, "sum_segments.misspelt")
    assert result.status == "error" and "has the parameter 'value'" in result.reason


@pytest.mark.usefixtures("use_temporary_directory")
def test_older_baseline_keeps_its_meaning_and_an_update_moves_its_entries():
    stored = (TESTS_DIRECTORY / "stored/format_1/unchecked_baseline.json").read_text()
    Path("baseline.json").write_text(stored.replace('"reason": ""', '"reason": "accepted"'))
    rule_flags = [f"--rule={rule}" for rule in RULES]
    command = (
        "ops",
        str(MODULE),
        "--op=add.default",
        "--op=pool.default",
        *rule_flags,
        "--baseline=baseline.json",
    )
    outcome = invoke_cli(*command, "--cases=30")
    assert outcome.exit_code == 0, outcome.output
    assert invoke_cli(*command, "--cases=8", "--update-baseline").exit_code == 0
    rules = read_baseline(Path("baseline.json")).baselines["torch.ops"].rules
    titles = {title for title, entries in rules.items() if entries and "scale_columns" not in title}
    assert titles == {"ops.validation unchecked::add", "ops.validation unchecked::pool"}
    assert [entry.reason for entry in rules["ops.validation unchecked::pool"]] == ["accepted"]
    outcome = invoke_cli(*command, "--cases=20", "--seed=5")
    assert outcome.exit_code == 0 and "2 known failures" in outcome.output, outcome.output


@pytest.mark.usefixtures("use_temporary_directory")
def test_saved_corpus_starts_the_next_search_and_may_be_damaged():
    def count_rejections():
        options = {"op": ["checked_matmul"], "rule": ["ops.survives"], "cases": 10}
        (result,) = opconform.check_operators(MODULE, corpus="corpus", **options).results
        assert result.status == "passed"
        return result.reached.get("refused", 0)

    first_count = count_rejections()
    assert count_rejections() < first_count
    (path,) = Path("corpus").glob("*.json")
    saved = json.loads(path.read_text())
    saved["calls"] = [{"operator": "other::name", "arguments": {"x": "text", "z": [1]}}]
    path.write_text(json.dumps(saved))
    assert count_rejections() == first_count


def test_rules_without_validation_say_that_checks_are_missing_and_report_crashes():
    report = opconform.check_operators(
        MODULE,
        op=["add.default", "pool.default", "clear_far"],
        rule=["ops.survives", "ops.memory"],
        cases=20,
        operators={"unchecked::clear_far": {"reason": "a test", "skip-rules": ["ops.memory"]}},
    )
    _, memory_result = list_results(report, "add")
    assert memory_result.status == "passed" and "add --rule ops.validation" in memory_result.reason
    assert list_failing_rules(report, "pool") == {"ops.survives"}
    assert list_failing_rules(report, "clear_far") == {"ops.survives"}
