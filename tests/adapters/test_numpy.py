import pytest
from adapter_runs import build_passing_checks, generate_cases, run_with_case_limit

from opconform.adapters.numpy.target import NumPyTarget
from opconform.runner.rule_registry import get_target_rules


def test_numpy_passes_every_supported_rule():
    reports = run_with_case_limit("numpy", case_limit=2000)
    results = {
        result.rule: result
        for report in reports
        for result in report.results
        if result.status != "unsupported"
    }
    assert {result.status for result in results.values()} == {"passed"}
    assert {"tensor.is-contiguous", "tensor.view", "tensor.strided-index"} < results.keys()
    for rule_id, result in results.items():
        assert set(get_target_rules()[rule_id].reaches) <= set(result.reached), rule_id


def test_a_reproducer_passes_if_and_only_if_the_result_is_allowed():
    target = NumPyTarget()
    checks = []
    for rule in get_target_rules().values():
        if rule.id.startswith("tensor.") and rule.kind != "example" and "dlpack" not in rule.id:
            checks += build_passing_checks(rule, target, generate_cases(rule, range(401, 421)))
    assert len(checks) > 150
    for check in checks:
        reproducer = target.repro([check], "")
        assert "opconform" not in reproducer
        exec(reproducer, {})
        with pytest.raises(AssertionError):
            exec(reproducer.replace("assert actual in", "assert actual not in"), {})


def test_an_undeclared_dialect_is_a_failure(check, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from opconform.adapters.numpy.target import NumPyTarget\n"
        "class Mine(NumPyTarget):\n    tensor_dialect = None\n"
    )
    (failure,) = check("mine.py", "--rule", "tensor.has-dim").failures
    assert failure["input"] == "has_dim(<float32[]>, 0)"


def test_an_adapter_may_return_numpy_values_and_lists(check, adapter):
    target = adapter(
        "def index_to_coordinate(self, *args): "
        "return np.array(super().index_to_coordinate(*args))\n"
        "def same_shape(self, *args): return np.bool_(super().same_shape(*args))\n"
        "def trailing_counts(self, *args): return list(super().trailing_counts(*args))\n"
        "def extract_scalar(self, *args): return decode_scalar(super().extract_scalar(*args))",
        "import numpy as np; from opconform.reference_impl.tensor.model import decode_scalar",
    )
    process = check(target, "--rule", "tensor.*", "--cases", 300)
    assert process.exit_code == 0, process.stdout


def test_rejecting_every_call_leaves_the_rejection_properties_unexercised(check, adapter):
    target = adapter(
        "def fill_kernel_table(self, *_): raise RefusedError\n"
        "resize = resize_wide = fill_kernel_table"
    )
    process = check(target, "--rule", "*full-table*", "--rule", "*refused-resize*", "--cases", 300)
    assert [result["status"] for result in process.results.values()] == ["unexercised"] * 2
