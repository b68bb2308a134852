"""`opconform ops --device` and `--reference cpu`, on backends that are set up from Python."""

import pytest
from forked_reproducers import run_in_forks
from paths import ROOT
from runner_helpers import invoke_cli

import opconform
from opconform.reports.errors import UsageError
from opconform.reports.files import read_report

pytestmark = [
    pytest.mark.usefixtures("use_temporary_directory"),
    pytest.mark.xdist_group("devices"),
]

EXAMPLE = ROOT / "examples/python_device.py"
RULES_BY_FAULTY_OPERATOR = {
    "aten::abs": "ops.layout",
    "aten::hardsigmoid": "ops.reference",
    "aten::maximum": "ops.reference",
    "aten::neg_": "ops.memory",
    "aten::sigmoid": "ops.reference",
    "aten::tril": "ops.memory",
}
# Its tensors have no data pointer and no views, it cannot run a backward, and it keeps the name
# privateuseone. Its `mul` broadcasts as NumPy's `resize` does, so it accepts invalid shapes.
MINIMAL_BACKEND = """
import numpy as np
import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend()
library = torch.library.Library("aten", "IMPL", "PrivateUse1")

def get_values(tensor):
    return tensor.detach().numpy() if tensor.is_cpu else tensor.untyped_storage().values

def allocate(size, stride=None, *, dtype=None, **options):
    torch._check(dtype in (None, torch.float32))
    tensor = torch._C._acc.create_empty_tensor(tuple(size), torch.float32)
    tensor.untyped_storage().values = np.zeros(size, np.float32)
    return tensor

def copy_values(source, destination, non_blocking=False):
    get_values(destination)[...] = get_values(source)
    return destination

def multiply(self, other):
    left, right = get_values(self), get_values(other)
    try:
        values = left * right
    except ValueError:
        values = left * np.resize(right, left.shape)
    return torch.from_numpy(np.array(values)).to("privateuseone")

library.impl("empty.memory_format", allocate)
library.impl("empty_strided", allocate)
library.impl("mul.Tensor", multiply)
library.impl("_copy_from", copy_values)
"""


def check_example(**options):
    return opconform.check_operators(EXAMPLE, device="mydev", reference="cpu", jobs=1, **options)


@pytest.mark.usefixtures("limit_shrinking")
def test_each_fault_is_found_and_its_reproducer_fails_until_it_is_fixed(tmp_path, monkeypatch):
    monkeypatch.setenv("MYDEV_FAULTS", "all")
    rules = [*{*RULES_BY_FAULTY_OPERATOR.values()}]
    operators = [f"{name}.default" for name in RULES_BY_FAULTY_OPERATOR]
    report = check_example(op=operators, rule=rules, cases=16, json="report.json")
    assert [target.baseline_name for target in report.targets] == ["torch.ops+mydev"]
    failures = {(result.subject, result.rule): result.failures for result in report.results}
    causes = {name: failures[name, rule][0] for name, rule in RULES_BY_FAULTY_OPERATOR.items()}
    assert causes["aten::sigmoid"].what == "gradient of self"
    assert causes["aten::maximum"].what == "metadata of result"
    scripts = [failure.repro for failure in causes.values()]
    assert not any("opconform" in script.replace(str(ROOT), "") for script in scripts)
    reset_faults = "import os; os.environ['MYDEV_FAULTS'] = ''\n"
    fixed_scripts = [reset_faults + script for script in scripts]
    statuses, errors = run_in_forks([*scripts, *fixed_scripts], tmp_path, "torch._dynamo")
    assert [*map(bool, statuses)] == [True] * len(scripts) + [False] * len(scripts), errors
    assert errors.count("\nAssertionError") == len(scripts), errors

    arguments = "replay", "report.json", EXAMPLE, "-j", 1
    assert invoke_cli(*arguments, "--rule", "ops.reference").exit_code == 1


def test_correct_kernels_pass():
    rules = ["ops.reference", "ops.layout", "ops.memory", "ops.schema", "ops.backward"]
    report = check_example(rule=rules, cases=8)
    assert report.exit_code == 0, [result for result in report.results if result.is_failing]
    compared = {
        result.subject
        for result in report.results
        if result.rule == "ops.reference" and result.status == "passed"
    }
    assert compared >= {*RULES_BY_FAULTY_OPERATOR, "aten::view", "aten::as_strided"}
    assert "aten::add.Tensor" not in {result.subject for result in report.results}


def test_listing_says_what_runs_each_operator(monkeypatch):
    selection = [f"--op=aten::{name}" for name in ("abs.default", "mul.Tensor", "square.default")]
    output = invoke_cli("ops", EXAMPLE, "--device", "mydev:0", "--list", *selection).stdout
    assert [line.split()[0] for line in output.splitlines()[1:4]] == ["yes", "no", "composite"]
    assert "3 operators, 1 implemented, 1 composite, 1 missing for mydev:0" in output
    monkeypatch.setenv("MYDEV_FALLBACK", "1")
    (listing,) = opconform.list_operators(EXAMPLE, device="privateuseone", op="aten::flip.default")
    assert listing.implementation == "fallback"


def test_each_report_says_what_runs_each_operator(tmp_path, monkeypatch):
    names = "abs.default", "clone.default", "flip.default", "square.default"
    selection = [f"--op=aten::{name}" for name in names]
    arguments = "ops", EXAMPLE, "--device=mydev", "--rule=ops.survives", "--cases=4", "-j1"
    files = "--json=report.json", "--html=report.html", "--markdown=report.md"
    outcome = invoke_cli(*arguments, *selection, *files)
    assert outcome.exit_code == 0, outcome.stdout
    assert read_report("report.json").targets[0].implementations == {
        "aten::abs": "kernel",
        "aten::clone": "composite",
        "aten::flip": "missing",
        "aten::square": "missing",
    }
    pages = [(tmp_path / name).read_text() for name in ("report.html", "report.md")]
    for text in (outcome.stdout, *pages):
        assert "Implemented by mydev (1 operator): aten::abs" in text
        assert "Missing from mydev (2 operators): aten::flip, aten::square" in text
    monkeypatch.setenv("MYDEV_FALLBACK", "1")
    outcome = invoke_cli(*arguments, "--op=aten::flip.default")
    assert outcome.exit_code == 0, outcome.stdout
    assert "Run by the fallback of mydev (1 operator): aten::flip" in outcome.stdout


def test_minimal_backend_is_checked_until_it_loses_a_kernel(tmp_path):
    def check_backend(source, **options):
        (tmp_path / "minimal.py").write_text(source)
        rules = ["ops.reference", "ops.layout", "ops.gradient"]
        options |= {"rule": rules, "cases": 12, "jobs": 1, "baseline": "baseline.json"}
        return opconform.check_operators(
            "minimal.py", device="privateuseone", reference="cpu", **options
        )

    report = check_backend(MINIMAL_BACKEND, update_baseline=True)
    results = {result.rule: result for result in report.results if "mul" in result.subject}
    assert results["ops.reference"].status == "passed"
    assert results["ops.layout"].status == results["ops.gradient"].status == "unsupported"
    report = check_backend(MINIMAL_BACKEND.replace('library.impl("mul.Tensor"', "(0"))
    assert {result.subject for result in report.results if result.lost} == {"aten::mul.Tensor"}
    with pytest.raises(UsageError, match="has no kernel for aten::_copy_from"):
        check_backend(MINIMAL_BACKEND.replace('library.impl("_copy_from"', "(0.0"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--op abs --reference cpu", "would compare the CPU with itself"),
        ("--op abs --device meta", "meta holds no values"),
        ("--op abs --device mydev", "has no device named 'mydev'"),
        ("--op abs --device privateuseone", "finds no device privateuseone here"),
        (f"{EXAMPLE} --device mydev:1", "it has 1 of that type"),
        (f"{EXAMPLE}", "add --device mydev"),
    ],
)
def test_unusable_device_is_a_usage_error(arguments, message):
    outcome = invoke_cli("ops", *arguments.split())
    assert outcome.exit_code == 2
    assert message in outcome.stderr
