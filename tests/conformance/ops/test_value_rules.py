"""The rules on NaN, padding, in-place use and mutable arguments fail only faulty operators."""

import re

import pytest
from paths import TESTS_DIRECTORY
from soak import IS_SOAK_RUN

import opconform

MODULE = TESTS_DIRECTORY / "operator_corpus" / "value_ops.py"
RULES = ["ops.finite", "ops.padding", "ops.overlap", "ops.mutation"]
DEFINITION = re.compile(r'^@register\((?:"(\w+)")?.*\)\ndef (\w+)', re.MULTILINE)
EXPECTED_RULES = {
    name: {f"ops.{rule}"} if rule else set()
    for rule, name in DEFINITION.findall(MODULE.read_text())
}
EVIDENCE = {
    "fake_quantize_int8": "its limit from every direction",
    "quantize_blocks": "a quantized value whose magnitude is in inverse_scale",
    "unstable_logsumexp": "as in float64",
    "sigmoid_with_unstable_gradient": "bounded and smooth for inputs scaled up to 88",
    "softmax_plus_mask": "as for every finite value of x[",
    "rotate_in_blocks": "in-place use is correct for",
    "scale_into": "a write to x,",
}
CORRECT_OPERATORS = [
    "split_direction_and_norm",
    "compute_undefined_values",
    "dequantize_float8",
    "attend_causally",
    "multiply_in_tiles",
]
# `make soak` checks every operator.
NAMES = list(EXPECTED_RULES) if IS_SOAK_RUN else [*EVIDENCE, *CORRECT_OPERATORS]


@pytest.fixture(scope="module")
def results():
    cases = 400 if IS_SOAK_RUN else 20
    report = opconform.check_operators(MODULE, op=NAMES, rule=RULES, cases=cases)
    return {
        (result.subject.removeprefix("values::"), result.rule): result for result in report.results
    }


def test_only_the_labelled_rule_fails(results):
    failing_rules = {
        name: {rule for rule in RULES if results[name, rule].is_failing} for name in NAMES
    }
    assert failing_rules == {name: EXPECTED_RULES[name] for name in NAMES}


def test_each_failure_states_its_evidence_and_has_a_plain_reproducer(results):
    for name, evidence in EVIDENCE.items():
        (rule,) = EXPECTED_RULES[name]
        failure = results[name, rule].failures[0]
        assert evidence in failure.expected, name
        assert not failure.note, name


def test_correct_operators_are_checked_where_a_rule_applies(results):
    assert results["dequantize_float8", "ops.finite"].status == "passed"
    assert results["attend_causally", "ops.padding"].status == "passed"
    assert results["multiply_in_tiles", "ops.mutation"].status == "passed"
    assert results["dequantize_float8", "ops.overlap"].status == "unsupported"
