import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path

import pytest
from adapter_runs import (
    build_passing_checks,
    generate_cases,
    get_limited_case_count,
    run_with_case_limit,
)
from cpp_reproducers import run_cpp_reproducer
from forked_reproducers import run_in_forks
from soak import IS_SOAK_RUN, soak_only

from opconform.runner.rule_registry import get_target_rules

pytestmark = pytest.mark.xdist_group("torch")
CASE_LIMIT = 1000
UNSUPPORTED_RULES = ("allowlist.keeps-key", "allowlist.only-listed-can-be-called")

# For each known defect: a rule that must find it, and a pattern of its shrunk case.
DEFECTS = {
    "uniform list": ("schema.print-parses-back", r"int\[\] a=\[(\S+), \1\]"),
    "alias on optional element": ("schema.print-parses-back", r"\(a\)\?\[\]"),
    "alias in nested list": ("schema.print-parses-back", r"\(a\)\[\]\[\]"),
    "anonymous write": ("schema.print-parses-back", r"Tensor!"),
    "device default": ("schema.print-parses-back", r'Device a="'),
    "non-ASCII default": ("schema.print-parses-back", r"é"),
    "complex default": ("schema.print-parses-back", r"=1j"),
    "list of another length": ("schema.print-parses-back", r"int\[[13]\] a=\[(\S+), \1\]"),
    "negative zero": ("schema.print-parses-back", r"=-0\.0"),
    "hexadecimal": ("schema.accepted-means-as-written", r"int x=0x"),
    "size wraps": ("schema.accepted-means-as-written", r"int\[\d{10,}\]"),
    "mutation in tuple": ("schema.parse-agrees", r"\(Tensor\(a!\)\)"),
    "SymInt in tuple": ("schema.parse-agrees", r"\(SymInt\)"),
    "stale table": ("dispatch.order-does-not-matter", r"(?s)(?=.*Implicit)(?=.*Explicit)"),
    "state in a stack": ("tensor.generator-takes-its-state", r"as row 1 of a stack"),
    "list is macro-expanded": ("allowlist.list-survives-the-build", r"^'ns::linux'"),
    "short bias": ("tensor.convolves", r"<float32\[2, 1, 3, 3\]>, <float32\[1\]>"),
    "sparse values counted wide": ("tensor.take-tensors", r"SparseCPU"),
    "sparse kernel bypassed": ("dispatch.own-kernel-is-not-bypassed", r"(?s)Implicit.*Sparse"),
}

# Features of cases that may crash PyTorch, and so cannot run in the test's process.
CRASHING_FEATURES = {
    "hold-function",
    "negative stride",
    "overloads-of-one-signature",
    "too-many-results",
    "deep-nesting",
    "short-bias",
    "offset",
    "release-definition",
    "collect-definition",
}
CACHING_COMPILER = """#!/bin/sh
cached="$SHIM_CACHE/$(cksum < shim.cpp | tr ' ' -)"
test -e "$cached" || { c++ "$@" && cp shim.so "$cached"; } && cp "$cached" shim.so
"""


@pytest.fixture(scope="module")
def reports():
    return run_with_case_limit("torch", case_limit=CASE_LIMIT)


@pytest.fixture(scope="module")
def results(reports):
    """The result of every rule, by rule id."""
    return {result.rule: result for report in reports for result in report.results}


@pytest.fixture(scope="module")
def run_python_reproducers(tmp_path_factory):
    """A function that returns each reproducer's status, and their combined stderr.

    PyTorch is imported once, and each shim is compiled once.
    """
    directory = tmp_path_factory.mktemp("reproducers")
    compiler = directory / "c++"
    compiler.write_text(CACHING_COMPILER)
    compiler.chmod(0o755)
    environment = {"CXX": str(compiler), "SHIM_CACHE": str(directory)}
    return lambda reproducers: run_in_forks(
        reproducers, directory, "torch.fx.operator_schemas", **environment
    )


def is_cpp(reproducer):
    return reproducer.startswith("//")


def run_reproducer(reproducer, directory):
    """Run a Python or C++ `reproducer` in a new process, and return its exit status."""
    if is_cpp(reproducer):
        return run_cpp_reproducer(reproducer, Path(tempfile.mkdtemp(dir=directory))).returncode
    command = [sys.executable, "-c", reproducer]
    return subprocess.run(command, cwd=directory, capture_output=True).returncode


def test_a_run_reports_each_defect_as_a_separate_failure(reports, results):
    matched_failures = set()
    for defect, (rule_id, pattern) in DEFECTS.items():
        inputs = [failure.input for failure in results[rule_id].failures]
        matching_inputs = [text for text in inputs if re.search(pattern, text)]
        assert matching_inputs, defect
        matched_failures.add((rule_id, matching_inputs[0]))
    assert len(matched_failures) == len(DEFECTS)
    assert reports[-1].exit_code == 1  # the last report has every rule that torch supports


def test_every_rule_runs_enough_cases_and_reaches_every_declared_outcome(reports, results):
    assert results.keys() == get_target_rules().keys()
    for report in reports:
        rule_ids = [result.rule for result in report.results]
        assert rule_ids == sorted(rule_ids, key=list(get_target_rules()).index)
    for result in results.values():
        rule = get_target_rules()[result.rule]
        if result.status == "unsupported":
            assert rule.id in UNSUPPORTED_RULES or not rule.rests_on.startswith("PyTorch"), rule.id
            continue
        assert result.status in ("passed", "failed")
        if rule.kind != "example":
            min_case_count = 1000 if "tensor." in rule.id else 2000
            if rule.needs[0] == "register_function":  # most cases of one rule resemble a crash
                min_case_count = rule.default_case_count // 4
            if "dlpack" in rule.id:  # cases like a known crash are discarded
                min_case_count = 100
            if rule.case_cost > 1:
                min_case_count = rule.default_case_count // 4
            min_case_count = min(min_case_count, rule.default_case_count * 9 // 10)
            fraction_run = get_limited_case_count(rule, CASE_LIMIT) / rule.default_case_count
            assert result.cases >= min_case_count * fraction_run, rule.id
        assert set(rule.reaches) <= set(result.reached), rule.id


def test_the_corpus_has_every_schema_that_pytorch_registers(results):
    corpus = results["schema.pytorch-corpus"]
    assert (corpus.status, corpus.cases) == ("passed", 4374)


def test_each_reproducer_fails_and_is_standalone(results, run_python_reproducers, tmp_path):
    from opconform.adapters.torch.reproducers import GROUPING_LOADER

    # A race between free-running threads need not recur.
    reproducers = [
        failure.repro
        for result in results.values()
        for failure in result.failures
        if result.rule != "dispatch.concurrent-stress"
    ]
    for reproducer in reproducers:
        # The paths in a build command may contain any name.
        assert "opconform" not in re.sub(r"(?m)^// c\+\+.*", "", reproducer)
    python_reproducers = [reproducer for reproducer in reproducers if not is_cpp(reproducer)]
    if not IS_SOAK_RUN:  # grouping.cpp is slow to compile
        python_reproducers = [text for text in python_reproducers if GROUPING_LOADER not in text]
    statuses, stderr = run_python_reproducers(python_reproducers)
    for reproducer, status in zip(python_reproducers, statuses, strict=True):
        # What an out-of-bounds read finds may differ in a fork, whose heap has another layout.
        assert status or run_reproducer(reproducer, tmp_path), reproducer
    assert not re.search(r"NameError|SyntaxError|ImportError|CalledProcessError", stderr)
    for reproducer in {python_reproducers[0], *filter(is_cpp, reproducers)}:
        assert run_reproducer(reproducer, tmp_path), reproducer


@soak_only
def test_reproducers_of_passing_cases_pass(run_python_reproducers):
    """A reproducer that fails regardless of PyTorch's behaviour would prove nothing."""
    from opconform.adapters.torch.reproducers import GROUPING_LOADER
    from opconform.adapters.torch.target import TorchTarget

    target = TorchTarget()
    what_values = cycle(["died", "type", "size", "default", "keyword only", "alias", "count"])
    reproducers = []
    for rule in get_target_rules().values():
        has_cpp_reproducers = rule.id.startswith("allowlist.") and "selection" not in rule.id
        first_method = re.split(r"[+|]", rule.needs[0])[0]
        is_supported = rule.id.startswith("tensor.") or hasattr(target, first_method)
        if has_cpp_reproducers or not is_supported:
            continue
        cases = [
            case
            for case in generate_cases(rule, [0] if rule.kind == "example" else range(401, 421))
            if CRASHING_FEATURES.isdisjoint(rule.cases.kind.list_features(case))
        ]
        for check in build_passing_checks(rule, target, cases):
            reproducers.append(target.repro([check], next(what_values)))
    # grouping.cpp is slow to compile, and in a soak run a known defect covers it.
    reproducers = [reproducer for reproducer in reproducers if GROUPING_LOADER not in reproducer]
    assert len(reproducers) > 600
    statuses, stderr = run_python_reproducers(reproducers)
    assert not any(statuses), stderr[-3000:]


@soak_only
def test_allowlist_reproducers_of_passing_cases_pass_in_real_builds(tmp_path):
    """This also shows that a list set at run time behaves like one defined at compile time."""
    from opconform.adapters.torch.target import TorchTarget

    target = TorchTarget()
    reproducers = []
    for name in "contains", "keeps-schema", "keeps-class", "require-feature":
        rule = get_target_rules()[f"allowlist.{name}"]
        for case in generate_cases(rule, [401, 402]):
            reproducers.append(target.repro([rule.build_check(case, target)], ""))
    with ThreadPoolExecutor(2) as pool:
        statuses = pool.map(lambda reproducer: run_reproducer(reproducer, tmp_path), reproducers)
        assert list(statuses) == [0] * len(reproducers)


def test_each_allowlist_defect_is_one_failure(results):
    failure_counts = [
        len(result.failures)
        for result in results.values()
        if result.rule.startswith("allowlist.") and result.failures
    ]
    assert failure_counts == [1]


def test_without_a_compiler_other_rules_run_and_the_summary_gives_the_reason(check):
    process = check(
        "torch", "--cases", 50, "--rule", "*.match*", "--rule", "*newest-kernel*", CXX="no-such-c++"
    )
    assert process.exit_code == 0
    assert {rule_id: result["status"] for rule_id, result in process.results.items()} == {
        "schema.match-names-the-difference": "unsupported",
        "schema.match-agrees": "unsupported",
        "schema.match-examples": "unsupported",
        "dispatch.newest-kernel-wins": "passed",
    }
    assert "Unsupported on torch (3 rules): it needs a C++ compiler" in process.stdout


def test_a_missing_compiler_fails_against_the_baseline(check):
    rule_flags = ("--rule", "schema.match-agrees", "--rule", "schema.parse-examples")
    process = check("torch", *rule_flags, "--baseline", "builtin", CXX="no-such-c++")
    assert process.exit_code == 1
    assert "LOST schema.match-agrees" in process.stdout
