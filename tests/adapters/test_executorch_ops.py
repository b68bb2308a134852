"""`opconform ops --runtime executorch`, on the wheel's kernels and on a kernel library."""

import re
import shutil

import pytest
from cpp_reproducers import run_cpp_reproducer
from paths import ROOT
from runner_helpers import invoke_cli

import opconform
from opconform.adapters import native
from opconform.adapters.executorch.package import Package, get_header_flags
from opconform.reports.render.html import render_html
from opconform.reports.render.markdown import render_markdown

pytestmark = pytest.mark.xdist_group("executorch-ops")

EXAMPLE = ROOT / "examples/executorch_kernels"
WHEEL_OPERATORS = ["amax", "amin", "_log_softmax", "eq.Tensor_out", "convolution", "view_copy"]
DEFINITION = """
import torch

@torch.library.custom_op("example::divide", mutates_args=())
def divide(self: torch.Tensor, divisor: int) -> torch.Tensor:
    return self / divisor
"""


def get_failures(report, operator, rule):
    (result,) = [item for item in report.results if (item.subject, item.rule) == (operator, rule)]
    return result.failures


@pytest.fixture(scope="module")
def wheel_report():
    operators = [*WHEEL_OPERATORS, "quantized_decomposed::add.out"]
    return opconform.check_operators(runtime="executorch", op=operators, seed=0, jobs=1)


@pytest.fixture(scope="module")
def library_report(tmp_path_factory):
    directory, package = tmp_path_factory.mktemp("library"), Package.locate(None)
    kernels = native.build_object(
        EXAMPLE / "kernels.cpp", get_header_flags(package.root / "include")
    )
    library = native.build_shared_library(native.write_cached_source("example", ""), [str(kernels)])
    shutil.copy(library, directory / "libkernels.so")
    shutil.copy(EXAMPLE / "functions.yaml", directory)
    (directory / "definition.py").write_text(DEFINITION)
    return opconform.check_operators(
        str(directory / "libkernels.so"),
        str(directory / "definition.py"),
        runtime="executorch",
        option="assertions=reject",
        cases=30,
        seed=0,
        jobs=1,
    )


def test_correct_kernel_passes_on_valid_calls(wheel_report):
    results = {item.rule: item for item in wheel_report.results if "convolution" in item.subject}
    assert not any(result.is_failing for result in results.values())
    assert results["ops.survives"].reached["valid"] >= 50
    checked_rules = {rule for rule, result in results.items() if result.status == "passed"}
    assert checked_rules >= {"ops.reference", "ops.out", "ops.layout", "ops.validation"}


def test_crashes_on_valid_calls_are_reachable_through_export(wheel_report):
    (abort,) = get_failures(wheel_report, "aten::amax.out", "ops.survives")
    (signal,) = get_failures(wheel_report, "aten::_log_softmax.out", "ops.survives")
    assert (abort.kind, signal.kind) == ("crash", "crash")
    assert "in.numel() > 0" in abort.actual
    assert abort.reachability == "yes: the exported program ends with SIGABRT"
    assert signal.reachability == "yes: the exported program ends with SIGFPE"


def test_crash_on_invalid_call_quotes_the_reference(wheel_report):
    (failure,) = get_failures(wheel_report, "aten::view_copy.out", "ops.validation")
    assert failure.expected.startswith("a rejection, as from the reference (")
    assert failure.reachability.startswith("no: export rejects the call")


def test_kernel_without_reference_has_one_failure_for_its_assertions(wheel_report):
    (failure,) = get_failures(wheel_report, "quantized_decomposed::add.out", "ops.validation")
    assert "assert failed" in failure.actual
    assert failure.reachability.startswith("unknown")


def test_one_cause_in_two_operators_is_one_finding(wheel_report):
    listing = "in 2 operators: aten::amax.out, aten::amin.out"
    markdown = render_markdown(wheel_report)
    assert markdown.count(listing) == render_html(wheel_report).count(listing) == 1
    assert len(re.findall(r"^\| \d+ \| aten::am(ax|in)", markdown, re.MULTILINE)) == 1
    assert "distinct findings" in markdown.splitlines()[2]


def test_reproducer_shows_wrong_result_for_a_dim_order(wheel_report, tmp_path):
    (failure,) = get_failures(wheel_report, "aten::eq.Tensor_out", "ops.layout")
    assert "broadcast" in failure.cause
    process = run_cpp_reproducer(failure.repro, tmp_path)
    assert process.returncode == 1
    assert ": expected " in process.stdout


def test_each_injected_fault_fails_its_rule(library_report):
    failing = {
        (result.subject, result.rule) for result in library_report.results if result.is_failing
    }
    assert failing == {
        ("aten::abs.out", "ops.out"),
        ("aten::ceil.out", "ops.rank"),
        ("aten::floor.out", "ops.memory"),
        ("aten::mul.out", "ops.layout"),
        ("aten::round.out", "ops.reference"),
    }


def test_python_definition_is_the_reference_and_assertion_is_a_rejection(library_report):
    results = {item.rule: item for item in library_report.results if "divide" in item.subject}
    assert results["ops.reference"].status == "passed"
    assert results["ops.survives"].reached["refused"]


def test_export_does_not_reach_a_rank_past_the_limit(library_report):
    (failure,) = get_failures(library_report, "aten::ceil.out", "ops.rank")
    assert failure.reachability.startswith("no: the exported program fails to load")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "assertions=maybe"], "-o assertions takes crash or reject, not 'maybe'"),
        (["--device", "cuda"], "--runtime executorch does not take --device"),
        (["missing.so"], "there is no file missing.so"),
    ],
)
def test_bad_arguments_are_usage_errors(arguments, message):
    result = invoke_cli("ops", "--runtime", "executorch", *arguments)
    assert result.exit_code == 2
    assert message in result.output
