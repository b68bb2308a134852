import re
import subprocess
import sys

import pytest
from adapter_runs import build_passing_checks, generate_cases, run_with_case_limit
from forked_reproducers import run_in_forks

from opconform.fuzz.cases import FixedCases
from opconform.runner.rule_registry import get_target_rules

pytestmark = pytest.mark.xdist_group("onnx")

# For each known defect: its target, a rule that must find it, and a pattern of its shrunk case.
DEFECTS = {
    "first kernel's version": ("onnxruntime", "opset.covering-kernel-is-chosen", r"(?s)Foo.*Foo"),
    "kernel order": ("onnxruntime", "opset.kernel-order-does-not-matter", r"(?s)Foo.*Foo"),
    "no conflict": ("onnxruntime", "opset.conflicting-kernels-are-refused", r"Foo\[1, 1\]"),
    "last import wins": (
        "onnxruntime",
        "opset.import-order-does-not-matter",
        r"imports \('', 1[13]\), \('', 1[13]\)$",
    ),
    "opset wraps": ("onnxruntime", "opset.imports-agree", r"\('', 42949673\d\d\)$"),
    "built-in replaced": ("onnx", "opset.built-in-is-not-replaced", r"first of all.*Relu-14"),
    "node in ai.onnx": ("onnx", "opset.imports-agree", r"domain 'ai.onnx',"),
    "opsets shared": ("onnxruntime", "allowlist.config-entry-stays-in-its-opset", r";\d+,\d+;"),
}
# By opset, the operators that load at that opset but have no kernel at the next.
KERNEL_GAPS = {
    21: "GlobalLpPool MaxRoiPool Multinomial RoiAlign RandomNormal RandomNormalLike RandomUniform "
    "RandomUniformLike Bernoulli",
    24: "Swish",
    27: "QuantizeLinear DequantizeLinear Optional OptionalGetElement OptionalHasElement",
}


@pytest.fixture(scope="module")
def results():
    """The results of the supported rules, by (target, rule id)."""
    reports = run_with_case_limit("onnx", "onnxruntime", case_limit=1000)
    return {
        (result.target, result.rule): result
        for report in reports
        for result in report.results
        if result.status != "unsupported"
    }


def run_in_new_interpreter(source):
    return subprocess.run([sys.executable, "-"], input=source, capture_output=True, text=True)


def list_sample_cases(rule, target):
    if not isinstance(rule.cases, FixedCases):
        return generate_cases(rule, range(401, 407))
    if rule.cases.load_target_cases:
        return rule.cases.load_target_cases(target)[:3]
    return rule.cases.cases[:3]


@pytest.mark.parametrize("defect", DEFECTS)
def test_a_run_finds_and_shrinks_each_defect(results, defect):
    target, rule_id, pattern = DEFECTS[defect]
    assert any(re.search(pattern, failure.input) for failure in results[target, rule_id].failures)


def test_the_audit_finds_exactly_the_kernel_gaps_and_unreachable_kernels(results):
    load_result = results["onnxruntime", "opset.operator-keeps-loading"]
    gaps = {(failure.case["name"], failure.case["opset"]) for failure in load_result.failures}
    assert gaps == {(name, opset) for opset, names in KERNEL_GAPS.items() for name in names.split()}

    reachability_result = results["onnxruntime", "opset.no-kernel-is-unreachable"]
    kernels = [failure.case for failure in reachability_result.failures]
    assert sorted((kernel["name"], *kernel["types"]["T"]) for kernel in kernels) == [
        ("Equal", "tensor(double)"),
        ("Equal", "tensor(float)"),
        ("SkipLayerNormalization", "tensor(double)"),
        ("SkipSimplifiedLayerNormalization", "tensor(double)"),
    ]
    assert reachability_result.cases == 1517
    assert results["onnxruntime", "opset.no-kernels-conflict"].status == "passed"


def test_every_built_in_schema_resolves_as_in_the_reference(results):
    from opconform.adapters.onnx import runtime_api as onnx_api
    from opconform.adapters.onnxruntime import runtime_api as onnxruntime_api

    for target in "onnx", "onnxruntime":
        assert results[target, "opset.built-ins-resolve-alike"].status == "passed"
    assert (len(onnx_api.list_schemas()), len(onnxruntime_api.list_schemas())) == (675, 883)
    for domain, name, since_version, _ in onnx_api.list_schemas():
        assert onnx_api.find_schema(domain, name, since_version) == since_version
    unresolved_names = [
        name
        for domain, name, since_version, _ in onnxruntime_api.list_schemas()
        if onnxruntime_api.find_schema(domain, name, since_version) is NotImplemented
    ]
    assert (len(unresolved_names), set(unresolved_names)) == (11, {"Constant", "DynamicSlice"})


def test_capabilities_and_dialects_are_not_failures(results):
    assert ("onnx", "opset.device-copy-examples") not in results
    for rule_id in "opset.device-copy-examples", "allowlist.config-entry-removes-nothing":
        assert results["onnxruntime", rule_id].status == "passed"
    for target in "onnx", "onnxruntime":
        assert results[target, "opset.built-in-examples"].status == "passed"
    for result in results.values():
        rule = get_target_rules()[result.rule]
        assert "find_layered" not in rule.needs
        assert set(rule.reaches) <= set(result.reached), rule.id


def test_each_reproducer_fails_its_assertion_and_is_standalone(results, tmp_path):
    reproducers = [failure.repro for result in results.values() for failure in result.failures]
    assert not any("opconform" in reproducer for reproducer in reproducers)
    statuses, stderr = run_in_forks(
        reproducers, tmp_path, "onnx, onnxruntime", ORT_DISABLE_TELEMETRY="1"
    )
    assert all(statuses), stderr
    assert len(re.findall(r"(?m)^AssertionError", stderr)) == len(reproducers), stderr
    assert run_in_new_interpreter(reproducers[0]).returncode
    assert run_in_new_interpreter(reproducers[-1]).returncode


def test_reproducers_of_passing_cases_pass(results):
    from opconform.adapters.onnx.target import OnnxTarget
    from opconform.adapters.onnxruntime.target import OnnxRuntimeTarget

    targets = {"onnx": OnnxTarget(), "onnxruntime": OnnxRuntimeTarget()}
    reproducers = []
    for target_name, rule_id in results.keys() - {("onnx", "opset.built-in-is-not-replaced")}:
        rule, target = get_target_rules()[rule_id], targets[target_name]
        checks = build_passing_checks(rule, target, list_sample_cases(rule, target))
        reproducers += [target.repro([check], "") for check in checks]
    assert len(reproducers) > 60
    process = run_in_new_interpreter(f"for source in {reproducers!r}: exec(source, {{}})")
    assert process.returncode == 0, process.stderr
