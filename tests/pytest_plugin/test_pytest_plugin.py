import json

import pytest
from paths import ROOT
from runner_helpers import PARSE_REJECTS_DICTS, list_live_processes, summarize_json_results

from opconform.runner.rule_registry import get_target_rules


@pytest.fixture
def run_suite(python):
    def run_pytest(*arguments):
        base_arguments = ("--pyargs", "opconform.conformance", "-p", "no:cacheprovider")
        return python("-m", "pytest", *base_arguments, *arguments)

    return run_pytest


def test_each_rule_is_collected_once_in_a_checkout(python, adapter, tmp_path):
    target = ("--opconform-target", f"{tmp_path / adapter('')}")
    outcome = python("-m", "pytest", ROOT / "conformance", "--collect-only", "-q", *target)
    collected = [
        line.rpartition(".py-")[2][:-1] for line in outcome.stdout.splitlines() if "::" in line
    ]
    assert sorted(collected) == sorted(get_target_rules())


@pytest.mark.parametrize("workers", ["0", "auto"])
def test_pytest_and_the_command_line_write_the_same_report(run_suite, check, adapter, workers):
    rules = [
        "schema.parse-*",
        "dispatch.fallbacks",
        "tensor.has-*",
        "opset.imports-*",
        "*.contains",
    ]
    rule_flags = [f"--rule={rule}" for rule in rules]
    expected = check(adapter(PARSE_REJECTS_DICTS), *rule_flags, "--cases", 200).report
    flags = ("--opconform-target=mine.py", "--opconform-cases=200", "--opconform-json=report.json")
    outcome = run_suite(*flags, *(f"--opconform-rule={rule}" for rule in rules), "-n", workers)
    assert outcome.exit_code == 1
    assert (
        "FAILED schema.parse-agrees · mine" in outcome.stdout
        and "opconform.check_cases" in outcome.stdout
    )
    assert summarize_json_results(outcome.report) == summarize_json_results(expected)
    assert outcome.report["targets"] == expected["targets"]


def test_a_baseline_is_recorded_and_used_under_xdist(run_suite, adapter, tmp_path):
    options = [
        f"--opconform-target={adapter(PARSE_REJECTS_DICTS)}",
        "--opconform-rule=schema.parse-*",
    ]
    options += ["--opconform-baseline=known.json", "--opconform-cases=200"]
    assert run_suite(*options, "--opconform-update-baseline", "-n2").exit_code == 0
    rules = json.loads((tmp_path / "known.json").read_text())["baselines"]["mine"]["rules"]
    assert set(rules) == {"schema.parse-agrees", "schema.parse-examples"}
    outcome = run_suite(*options, "--opconform-seed=random")
    assert (
        outcome.exit_code == 0 and "2 xfailed" in outcome.stdout and "skipped" not in outcome.stdout
    )


def test_run_without_a_supported_rule_fails(run_suite, tmp_path):
    (tmp_path / "empty.py").write_text("class Empty: pass\n")
    outcome = run_suite("--opconform-target=empty.py", "--opconform-rule=schema.*")
    assert outcome.exit_code == 1 and "no rule could run on empty.py" in outcome.stdout


@pytest.mark.parametrize(
    ("option", "expected_message"),
    [("--opconform-target=torhc", "did you mean torch"), ("--opconform-rule=x", "no rule matches")],
)
def test_bad_usage_is_a_usage_error(run_suite, option, expected_message):
    outcome = run_suite(option)
    assert outcome.exit_code == pytest.ExitCode.USAGE_ERROR and expected_message in outcome.stderr


def test_unrelated_project_does_not_import_the_runner(python, tmp_path):
    (tmp_path / "test_own.py").write_text(
        "import sys\n"
        "def test_own():\n"
        "    modules = {name for name in sys.modules if name.startswith('opconform')}\n"
        "    packages = {'opconform', 'opconform.pytest_plugin', 'opconform.runner'}\n"
        "    assert modules == packages | {'opconform.runner.options'}\n"
    )
    outcome = python("-m", "pytest")
    assert outcome.exit_code == 0 and "1 passed" in outcome.stdout


def test_run_with_options_and_no_collected_rule_fails(python, tmp_path):
    (tmp_path / "test_own.py").write_text("def test_own(): assert __name__\n")
    outcome = python("-m", "pytest", "--opconform-baseline=builtin")
    assert outcome.exit_code == 1 and "no rule was run" in outcome.stdout


def test_a_target_that_does_not_load_is_an_error_in_the_report(run_suite, adapter):
    targets = ("--opconform-target=reference", f"--opconform-target={adapter('', 'import nope')}")
    outcome = run_suite(
        *targets, "--opconform-rule=*examples", "--opconform-json=report.json", "-x", "-n2"
    )
    assert outcome.exit_code != 0 and not outcome.report["interrupted"]
    assert outcome.report["results"][-1]["status"] == "error"


def test_background_run_follows_keyword_filter_and_exitfirst(run_suite, adapter, tmp_path):
    hanging_method = "\ndef infer(self, kernel): time.sleep(999)"
    target = adapter(
        PARSE_REJECTS_DICTS + hanging_method + "\ndef reprint(self, text): open('deselected', 'w')"
    )
    options = [f"--opconform-target={target}", "--opconform-json=report.json", "--opconform-jobs=2"]
    outcome = run_suite(
        *options, "--opconform-timeout=999", "-x", "-k", "parse-examples or inference"
    )
    assert outcome.exit_code == 1 and not outcome.report["interrupted"]
    assert list(outcome.results) == ["schema.parse-examples"]
    assert not list_live_processes(tmp_path) and not (tmp_path / "deselected").exists()
