"""`opconform ops --device cuda`. Every test is skipped without a CUDA device."""

import ctypes
import json
import subprocess
import sys

import pytest
from paths import TESTS_DIRECTORY

import opconform

CORPUS_DIRECTORY = TESTS_DIRECTORY / "operator_corpus"
CALLABLES = CORPUS_DIRECTORY / "callables.py"
TRITON_CALLABLES = CORPUS_DIRECTORY / "triton_callables.py"


def has_cuda():
    """Return whether PyTorch finds a device. Without a driver, PyTorch is not imported."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    query = "import torch; assert torch.cuda.is_available()"
    return subprocess.run([sys.executable, "-c", query], capture_output=True).returncode == 0


pytestmark = pytest.mark.skipif(not has_cuda(), reason="PyTorch finds no CUDA device")


def get_failing_rules(report):
    """Return the failed rules of each operator, and the reasons of its other failing results."""
    failing_rules = {result.subject.rpartition(":")[2]: set() for result in report.results}
    for result in report.results:
        if result.is_failing:
            cause = result.rule if result.status == "failed" else result.reason
            failing_rules[result.subject.rpartition(":")[2]].add(cause)
    return failing_rules


def assert_reproducers_fail(report, python):
    """Assert that each reproducer uses the GPU, and fails by an assertion or a device error."""
    for result in report.results:
        for failure in result.failures:
            assert "cuda" in failure.repro
            process = python("-c", failure.repro)
            assert process.exit_code, failure.repro
            errors = "AssertionError", "GradcheckError", "illegal memory access"
            assert any(error in process.stderr for error in errors), (failure.repro, process.stderr)


def test_registered_operators_match_their_labels(python):
    labels = json.loads((CORPUS_DIRECTORY / "truth.json").read_text())
    report = opconform.check_operators(CORPUS_DIRECTORY / "gpu_ops.py", device="cuda")
    failing_rules = {f"gpu::{name}": rules for name, rules in get_failing_rules(report).items()}
    assert failing_rules.keys() == {name for name in labels if name.startswith("gpu::")}
    for name, rules in failing_rules.items():
        if label := labels[name]:
            assert f"ops.{label['rule']}" in rules, (name, rules)
        else:
            assert not rules, (name, rules)
    assert_reproducers_fail(report, python)


def test_plain_callables_fail_only_for_their_faults(python):
    # `gather_rows` copies with the host's `memmove`, and `Scale` has no example.
    report = opconform.check_operators(
        f"{CALLABLES}:*",
        exclude=["gather_rows", "Scale"],
        examples=CALLABLES,
        device="cuda",
        cases=60,
    )
    assert get_failing_rules(report) == {
        "scale_rows": set(),
        "sum_rows_wrong_strides": {"ops.layout"},
        "add_in_place": set(),
        "Cube": set(),
        "CubeWrongSign": {"ops.gradient"},
        "Gain": set(),
        "GainWrongWeightGradient": {"ops.gradient"},
    }
    assert_reproducers_fail(report, python)


def test_correct_triton_callables_cause_no_false_positive():
    report = opconform.check_operators(
        f"{TRITON_CALLABLES}:*",
        op=["scale", "negate"],
        examples=TRITON_CALLABLES,
        device="cuda",
        cases=40,
    )
    assert get_failing_rules(report) == {"scale": set(), "negate": set()}
