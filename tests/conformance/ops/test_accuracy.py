"""`ops.reference` and `ops.precision` find their injected faults, and pass correct operators."""

import numpy as np
import pytest
from forked_reproducers import run_in_forks
from paths import TESTS_DIRECTORY
from soak import IS_SOAK_RUN

import opconform
from opconform.conformance.ops.accuracy.tolerance import MIN_EPSILON, Tolerance
from opconform.reports.errors import UsageError

CORPUS = TESTS_DIRECTORY / "operator_corpus" / "accuracy_ops.py"
REFERENCE_FAULTS = {
    "drop_tail": "result",
    "scale_gradient": "gradient of x",
    "zero_input": "mutation of x",
}
PRECISION_FAULTS = {"half_cumsum": "result"}
CORRECT_OPERATORS = ["multiply_in_tf32", "return_statistics", "round_intermediates"]
if IS_SOAK_RUN:
    REFERENCE_FAULTS |= dict.fromkeys(("drop_late_blocks", "change_one_element"), "result")
    REFERENCE_FAULTS |= dict.fromkeys(("omit_scale", "omit_maximum", "truncate_to_int8"), "result")
    REFERENCE_FAULTS |= dict.fromkeys(("return_zeros", "return_empty"), "result")
    REFERENCE_FAULTS |= dict.fromkeys(("return_float32", "keep_dim"), "metadata of result")
    REFERENCE_FAULTS["use_wrong_epsilon"] = "result"
    PRECISION_FAULTS["half_gradient"] = "gradient of x"
    PRECISION_FAULTS |= {
        f"half_{name}": "result" for name in ("mean", "norm", "matmul", "sum", "path")
    }
    CORRECT_OPERATORS = ["exact::*"]
OPERATORS = """
import torch

def define(schema, kernel):
    name, _, signature = schema.partition("(")
    torch.library.define(f"bound::{name}", f"({signature}")
    torch.library.impl(f"bound::{name}", "CPU", kernel)

define("shift(Tensor x, float amount=0.5, *, float scale=2.) -> Tensor",
       lambda x, amount=0.5, *, scale=2.0: x * scale + amount)
define("negate.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)",
       lambda x, *, out: out.resize_(x.shape).copy_(-x))
for name in ("clear", "reject", "misspell", "unmatched"):
    define(f"{name}(Tensor x) -> Tensor", torch.zeros_like)
"""
REFERENCES = """
def shift(values, offset, factor):
    return values * factor + offset

def negate(x):
    return -x

def clear(x):
    return x.new_zeros(x.shape)

def reject(x):
    raise ValueError("x is not supported")

def misspell(x):
    return torhc.zeros_like(x)
"""

pytestmark = pytest.mark.usefixtures("limit_shrinking")


@pytest.fixture
def sources(tmp_path):
    (tmp_path / "bound_ops.py").write_text(OPERATORS)
    (tmp_path / "bound_references.py").write_text(REFERENCES)
    return tmp_path / "bound_ops.py", tmp_path / "bound_references.py"


@pytest.mark.parametrize(
    ("rule", "faults"), [("ops.reference", REFERENCE_FAULTS), ("ops.precision", PRECISION_FAULTS)]
)
def test_only_faulty_operators_fail_and_their_reproducers_do_too(rule, faults, tmp_path):
    report = opconform.check_operators(
        CORPUS, op=[*faults, *CORRECT_OPERATORS], reference=CORPUS, rule=rule, cases=30
    )
    failing = {
        result.subject.partition("::")[2]: result for result in report.results if result.is_failing
    }
    assert {name: result.failures[0].what for name, result in failing.items()} == faults
    assert sum(result.status == "passed" for result in report.results) >= 2
    scripts = [result.failures[0].repro for result in failing.values()]
    assert not any("import opconform" in script or len(script) > 2000 for script in scripts)
    statuses, errors = run_in_forks(scripts, tmp_path, "torch")
    assert all(statuses) and errors.count("AssertionError") == len(scripts), errors


def test_reference_is_bound_by_position_and_its_errors_are_shown(sources):
    operators, references = sources
    report = opconform.check_operators(
        operators, reference=references, rule="ops.reference", cases=20
    )
    results = {result.subject.partition("::")[2]: result for result in report.results}
    assert {name: result.status for name, result in results.items()} == {
        "shift": "passed",
        "negate.out": "passed",
        "clear": "unexercised",
        "reject": "unexercised",
        "misspell": "failed",
        "unmatched": "unsupported",
    }
    assert "zeros would pass" in results["clear"].reason
    assert "ValueError: x is not supported" in results["reject"].reason
    assert "NameError: name 'torhc'" in results["misspell"].failures[0].actual


@pytest.mark.parametrize(
    ("suffix", "message"),
    [
        ("", "no plain function named unmatched"),
        (":absent", "no function named absent"),
        (":shift", "missing a required argument"),
        ("/absent.py", "there is no file"),
    ],
)
def test_unusable_reference_is_a_usage_error(sources, suffix, message):
    import torch

    from opconform.adapters.torch.ops import handles, references
    from opconform.fuzz.operators.calls import OperatorParameter, OperatorSchema

    tensor = OperatorParameter("x", "Tensor")
    operator = OperatorSchema("bound_ops:unmatched", (tensor,), (tensor,))
    handles.add_function(operator.name, torch.zeros_like)
    with pytest.raises(UsageError, match=message):
        references.add_references(f"{sources[1]}{suffix}", [operator], {})


def count_violations(expected, actual, dtype="float32"):
    tolerance = Tolerance.create(np.array(expected), np.array(actual), dtype, MIN_EPSILON, {})
    return np.count_nonzero(tolerance.find_violations())


def test_tolerance_bounds_one_element_and_the_rms():
    ones = np.ones(1000)
    assert count_violations(ones, [*ones[1:], 1.001]) == 1
    assert count_violations(ones, [*ones[1:], 1 + 3 * MIN_EPSILON]) == 0
    assert count_violations(ones, ones + 3 * MIN_EPSILON) == 1000


def test_mask_value_hides_no_error():
    assert count_violations([-1e9, 1.0], [-1e9, 1.01]) == 1


def test_non_finite_values_are_compared_only_where_they_are_defined():
    with np.errstate(all="ignore"):
        assert count_violations([np.nan, -np.inf, 1e5], [0.0, -65504.0, np.inf], "float16") == 0
        assert count_violations([1.0, -np.inf], [np.nan, 0.0]) == 2


def test_float8_result_may_differ_by_one_step():
    assert count_violations([1.0, 1.0], [1.125, 1.25], "float8_e4m3fn") == 1
