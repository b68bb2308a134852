"""The rules on backward passes, and on fake kernels that specialize, find each injected fault."""

import pytest
from forked_reproducers import run_in_forks
from paths import TESTS_DIRECTORY
from soak import IS_SOAK_RUN, sample_items, soak_only

import opconform

CORPUS_DIRECTORY = TESTS_DIRECTORY / "operator_corpus"
RULE_NAMES = ("backward", "autocast", "gradient", "fake")
EXPECTED_ASPECTS = {
    "backward_grad_output": {"overwrites grad_output"},
    "backward_second_grad_output": {"overwrites grad_output"},
    "backward_arguments": {"overwrites the argument x", "overwrites the argument y"},
    "backward_result": {"overwrites a result"},
    "backward_intermediate": {"overwrites a saved tensor"},
    "backward_unwritten": {"uninitialized gradient of x"},
    "backward_past_allocation": {"write past its own tensor"},
    "backward_past_argument": {"stray write"},
    "backward_stray_read": {"stray read"},
    "autocast_undecorated_backward": {"backward"},
    "autocast_wrong_gradient": {"gradient of weight"},
    "gradient_complex": {"gradient of x"},
    "gradient_in_place": {"gradient of x"},
    "gradient_without_result": {"gradient of x"},
    "gradient_half": {"gradient of x"},
    "fake_length": {"specialized size"},
    "fake_blocks": {"specialized size"},
}
# `make soak` checks every operator, with the correct ones.
SAMPLE = (
    "backward_arguments",
    "backward_grad_output",
    "backward_intermediate",
    "backward_unwritten",
    "backward_past_argument",
    "backward_correct_once",
    "autocast_undecorated_backward",
    "autocast_correct_for_cuda",
    "autocast_correct_cast_inputs",
    "gradient_complex",
    "gradient_in_place",
    "fake_length",
    "fake_correct_listed_widths",
)


def get_bare_name(result):
    return result.subject.rpartition(":")[2]


def select_rules(*names):
    """Return the settings of an operator that skip the rules other than `names`."""
    return {"reason": "time", "skip-rules": [f"ops.{x}" for x in RULE_NAMES if x not in names]}


@pytest.fixture(scope="module")
def results():
    """Return the result of each operator, by its bare name, under the rule that it is for."""
    settings = {f"backprop::{name}_*": select_rules(name) for name in RULE_NAMES}
    report = opconform.check_operators(
        CORPUS_DIRECTORY / "backward_ops.py",
        rule=[f"ops.{name}" for name in RULE_NAMES],
        op="*" if IS_SOAK_RUN else SAMPLE,
        cases=24 if IS_SOAK_RUN else 12,
        operators=settings,
    )
    return {
        get_bare_name(result): result for result in report.results if result.status != "unsupported"
    }


def test_each_fault_has_one_failure(results):
    aspects = {
        name: sorted(failure.what for failure in result.failures)
        for name, result in results.items()
        if "_correct_" not in name
    }
    names = [name for name in EXPECTED_ASPECTS if IS_SOAK_RUN or name in SAMPLE]
    assert aspects == {name: sorted(EXPECTED_ASPECTS[name]) for name in names}


def test_correct_operators_are_checked_and_pass(results):
    statuses = {name: result.status for name, result in results.items() if "_correct_" in name}
    assert len(statuses) == (14 if IS_SOAK_RUN else 4)
    assert statuses == dict.fromkeys(statuses, "passed")


def test_reproducers_pass_once_fixed(results, tmp_path):
    scripts = [failure.repro for result in results.values() for failure in result.failures]
    # The run itself has seen each fail, or it would have fallen back to `check_cases`.
    assert not any("check_cases" in script for script in scripts)
    # A script that needs glibc's heap check restarts its interpreter, which a fork cannot do.
    scripts = sample_items((script for script in scripts if "os.execve" not in script), 3)
    exit_codes, stderr = run_in_forks(scripts, tmp_path, "torch._dynamo", FIXED="1")
    assert not any(exit_codes), stderr


@soak_only
def test_faults_in_a_triton_backward_are_found():
    source = f"{CORPUS_DIRECTORY / 'backward_callables.py'}:Triton*"
    report = opconform.check_operators(source, rule="ops.backward", cases=12)
    aspects = {
        get_bare_name(result): [failure.what for failure in result.failures]
        for result in report.results
    }
    assert aspects == {
        "TritonStore": ["out-of-bounds store in double_kernel"],
        "TritonUnwritten": ["uninitialized gradient of x"],
        "TritonInPlace": ["overwrites grad_output"],
    }


def test_a_fault_of_the_backward_is_reported_once():
    """Overwriting an upstream gradient with stride 0 is also an error under `ops.gradient`."""
    report = opconform.check_operators(
        CORPUS_DIRECTORY / "backward_ops.py",
        op=["backward_second_grad_output", *["backward_past_allocation"] * IS_SOAK_RUN],
        rule=["ops.backward", "ops.gradient"],
        cases=40,
    )
    assert {result.rule for result in report.results if result.failures} == {"ops.backward"}
