"""Each operator with an injected fault fails the labelled rule, and each correct one passes."""

import json
import os
import re
import statistics

import pytest
from forked_reproducers import run_in_forks
from paths import TESTS_DIRECTORY
from soak import IS_SOAK_RUN, sample_items, soak_only

import opconform
from opconform.adapters import native
from opconform.conformance.ops.resource_limits import TOO_EXPENSIVE
from opconform.conformance.ops.rules import get_operator_rules
from opconform.fuzz.triage import reproduction

CORPUS_DIRECTORY = TESTS_DIRECTORY / "operator_corpus"
LABELS = json.loads((CORPUS_DIRECTORY / "truth.json").read_text())
EXPECTED_RULES = {name: f"ops.{label['rule']}" for name, label in LABELS.items() if label}
TRITON_RULES = {"ops.autotune", "ops.large"}
# test_executorch_ops.py and test_onnxruntime_ops.py have faults for these.
OTHER_RUNTIME_RULES = {"ops.optimization", "ops.out", "ops.rank"}
# `make soak` runs every rule at its default size, and under other seeds.
SEEDS = range(int(os.environ.get("OTHER_SEEDS", 0)) // 5 + 1)


def select_only_rule(rule_id):
    """Return the settings of an operator that skip every rule but `rule_id`."""
    return {"reason": "time", "skip-rules": [*get_operator_rules().keys() - {rule_id}]}


def find_failing_rules(module, **options):
    """Return the failed rules of each operator, and the reasons of its other failing results."""
    if not IS_SOAK_RUN:
        settings = {name: select_only_rule(rule_id) for name, rule_id in EXPECTED_RULES.items()}
        options |= {"operators": settings, "timeout": 0.5}
    report = opconform.check_operators(module, **options)
    failing_rules = {result.subject: set() for result in report.results}
    for result in report.results:
        if result.is_failing:
            cause = result.rule if result.status == "failed" else result.reason
            failing_rules[result.subject].add(cause)
    return failing_rules


def assert_matches_labels(module, namespace, case_count, seed=0, step=1):
    """Check the operators of `module`. Outside a soak run, check every `step`-th."""
    names = sample_items((name for name in LABELS if name.startswith(namespace)), step)
    options = {} if IS_SOAK_RUN else {"cases": case_count}
    if step > 1 and not IS_SOAK_RUN:
        options["op"] = names
    failing_rules = find_failing_rules(module, seed=seed, **options)
    assert failing_rules.keys() == set(names)
    # Most faults need far fewer calls than a default run makes, so only the others get one.
    missed = [name for name, rules in failing_rules.items() if LABELS[name] and not rules]
    if missed:
        failing_rules |= find_failing_rules(module, seed=seed, op=missed)
    for name, rules in failing_rules.items():
        if name in EXPECTED_RULES:
            assert EXPECTED_RULES[name] in rules, (name, rules)
        else:
            assert not rules, (name, rules)


@soak_only
@pytest.mark.parametrize("seed", SEEDS)
def test_basic_operators_match_their_labels(seed):
    assert_matches_labels(CORPUS_DIRECTORY / "basic_ops.py", "zoo::", 60, seed)


@pytest.mark.parametrize("seed", SEEDS)
@soak_only
def test_each_injected_fault_is_found(seed):
    assert_matches_labels(CORPUS_DIRECTORY / "faulty_ops.py", "faulty::", 60, seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_correct_operators_cause_no_false_positive(seed):
    assert_matches_labels(CORPUS_DIRECTORY / "correct_ops.py", "sound::", 30, seed, step=4)


@pytest.mark.usefixtures("limit_shrinking")
@pytest.mark.parametrize("seed", SEEDS)
def test_faults_are_distinguished_from_legitimate_patterns(seed):
    assert_matches_labels(CORPUS_DIRECTORY / "subtle_ops.py", "subtle::", 30, seed, step=3)


@soak_only
def test_cpp_extension_matches_its_labels():
    from opconform.adapters.torch.runtime_api import get_shim_flags

    library = native.build_shared_library(CORPUS_DIRECTORY / "extension.cpp", get_shim_flags())
    assert_matches_labels(library, "native::", 60)


@pytest.mark.parametrize(
    ("module_name", "rule_ids", "options"),
    [
        (
            "fixable_ops.py",
            get_operator_rules().keys() - TRITON_RULES - OTHER_RUNTIME_RULES,
            {"cases": 50 if IS_SOAK_RUN else 20, "reference": CORPUS_DIRECTORY / "fixable_ops.py"},
        ),
        ("fixable_kernels.py", TRITON_RULES, {"cases": 10}),
    ],
    ids=["pytorch", "triton"],
)
def test_each_kind_of_failure_has_a_reproducer_that_fails_until_fixed(
    module_name, rule_ids, options, tmp_path, monkeypatch
):
    if not IS_SOAK_RUN:
        monkeypatch.setattr(reproduction, "SHRINK_SECONDS", 0.5)
    prefixes = {rule_id: f"mendable::{rule_id.removeprefix('ops.')}_" for rule_id in rule_ids}
    settings = {f"{prefix}*": select_only_rule(rule_id) for rule_id, prefix in prefixes.items()}
    module = CORPUS_DIRECTORY / module_name
    report = opconform.check_operators(module, operators=settings, **options)
    # Each operator is named after its rule and the `what` of its failure.
    reproducers = {
        result.subject: failure.repro
        for result in report.results
        for failure in result.failures
        if result.subject.partition(".")[0]
        == prefixes[result.rule] + re.sub(r"\W+", "_", failure.what)
    }
    assert reproducers.keys() == {result.subject for result in report.results}
    assert {result.rule for result in report.results if result.failures} == rule_ids
    scripts = [reproducers[name] for name in sorted(reproducers)]
    assert statistics.median(len(script.splitlines()) for script in scripts) <= 15
    # Only opconform's interpreter runs a Triton kernel on the CPU.
    for script in scripts:
        assert ("opconform" in script.replace(str(CORPUS_DIRECTORY), "")) == ("triton" in script)
    exit_codes, stderr = run_in_forks(scripts, tmp_path, "torch._dynamo, functorch.compile")
    assert all(exit_codes) and "NameError" not in stderr, (exit_codes, stderr)
    exit_codes, stderr = run_in_forks(
        scripts, tmp_path, "torch._dynamo, functorch.compile", FIXED="1"
    )
    assert not any(exit_codes), stderr


def test_correct_operators_pass_at_sizes_beyond_the_limits():
    """`copy` allocates the gaps between the rows of its input, and `pad` has a larger result."""
    report = opconform.check_operators(
        op=["aten::copy.default", "aten::constant_pad_nd.default"],
        rule="ops.large",
        cases=24,
        memory=100,
    )
    assert report.exit_code == 0
    assert TOO_EXPENSIVE in report.results[1].discarded


def test_builtin_operators_have_only_known_failures():
    """Check four operators. `benchmarks/operators.py` checks all the core ones."""
    report = opconform.check_operators(
        "torch.ao.quantization.fx._decomposed",
        namespace=["aten", "quantized_decomposed"],
        op=["native_layer_norm", "scatter_reduce.two", "as_strided", "choose_qparams_per_token"],
        baseline="builtin",
        cases=80,
    )
    assert report.exit_code == 0
    for result in report.results:
        if result.rule == "ops.survives":
            assert result.reached["accepted with no empty tensor"] >= 50
    failures = {
        (result.subject, result.rule, failure.what)
        for result in report.results
        for failure in result.failures
    }
    assert ("quantized_decomposed::choose_qparams_per_token", "ops.fake", "dtype") in failures
