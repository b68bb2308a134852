"""Functions, `autograd.Function` and `nn.Module` classes as operators, with and without Triton."""

import pytest
from forked_reproducers import run_in_forks
from paths import TESTS_DIRECTORY

import opconform

CALLABLES = TESTS_DIRECTORY / "operator_corpus/callables.py"
TRITON_CALLABLES = TESTS_DIRECTORY / "operator_corpus/triton_callables.py"
KERNELBENCH_PROBLEM = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.linear = nn.Linear(in_features, out_features)

    def forward(self, x):
        return self.linear(x).relu()

def get_inputs():
    return [torch.rand(2**16, 2**15)]

def get_init_inputs():
    return [2**15, 8192]
"""
KERNELBENCH_SOLUTION = """
class ModelNew(Model):
    def forward(self, x):
        whole = x.shape[1] // BLOCK * BLOCK
        return (x[:, :whole] @ self.linear.weight[:, :whole].T + self.linear.bias).relu()
"""


def get_failing_rules(report):
    failing_rules = {result.subject.partition(":")[2]: set() for result in report.results}
    for result in report.results:
        if result.is_failing:
            cause = result.rule if result.status == "failed" else result.reason
            failing_rules[result.subject.partition(":")[2]].add(cause)
    return failing_rules


def list_failures(report):
    return [failure for result in report.results for failure in result.failures]


def test_examples_give_schemas_and_valid_variants(tmp_path):
    report = opconform.check_operators(
        f"{CALLABLES}:*", exclude="Scale", examples=CALLABLES, cases=16
    )
    assert get_failing_rules(report) == {
        "scale_rows": set(),
        "sum_rows_wrong_strides": {"ops.layout"},
        "add_in_place": set(),
        "gather_rows": set(),
        "swap_halves": set(),
        "Cube": set(),
        "CubeWrongSign": {"ops.gradient"},
        "Double": set(),
        "Gain": set(),
        "GainWrongWeightGradient": {"ops.gradient"},
    }
    assert report.results[0].subject == "callables:scale_rows"
    failures = list_failures(report)
    assert [failure.note for failure in failures] == [""] * 3
    assert all(run_in_forks([failure.repro for failure in failures], tmp_path, "torch")[0])


def test_probing_needs_no_example_or_annotation():
    names = ["sum_rows_wrong_strides", "CubeWrongSign", "add_in_place"]
    report = opconform.check_operators(
        f"{CALLABLES}:*", op=names, rule=["ops.layout", "ops.gradient"], cases=60
    )
    failing_rules = get_failing_rules(report)
    assert failing_rules["sum_rows_wrong_strides"] == {"ops.layout"}
    assert failing_rules["CubeWrongSign"] == {"ops.gradient"}
    assert failing_rules["add_in_place"] == set()


def test_triton_kernels_are_checked_on_the_cpu():
    report = opconform.check_operators(
        f"{TRITON_CALLABLES}:*", exclude="launch_scale", examples=TRITON_CALLABLES, cases=12
    )
    assert get_failing_rules(report) == {
        "scale": set(),
        "scale_wrong_mask": {"ops.memory"},
        "scale_wrong_offsets": {"ops.large"},
        "scale_wrong_grid": {"ops.large"},
        "ScaleWrongBackwardOffsets": {"ops.large"},
        "negate": set(),
        "negate_wrong_config": {"ops.autotune"},
    }
    failures = list_failures(report)
    source_lines = TRITON_CALLABLES.read_text().splitlines()
    line_number = next(index for index, line in enumerate(source_lines, 1) if "if MASKS_W" in line)
    assert f"triton_callables.py:{line_number}: weight = tl.load(" in failures[0].actual
    assert failures[0].source.line == line_number
    assert all(failure.source.path.endswith("triton_callables.py") for failure in failures)
    (weight,) = failures[0].marks
    assert (weight.name, weight.stray.kind) == ("weight_ptr", "read")
    assert weight.stray.offsets[0] == weight.sizes[0]
    assert [failure.note for failure in failures] == [""] * 5


def test_a_triton_kernel_is_checked_with_no_example():
    report = opconform.check_operators(
        f"{TRITON_CALLABLES}:scale*", op=["scale", "scale_wrong_mask"], rule="ops.memory", cases=12
    )
    assert get_failing_rules(report) == {"scale": set(), "scale_wrong_mask": {"ops.memory"}}


@pytest.mark.parametrize(("block_size", "rules"), [(1, set()), (8, {"ops.reference"})])
def test_kernelbench_files_work_as_they_are(tmp_path, block_size, rules):
    (tmp_path / "problem.py").write_text(KERNELBENCH_PROBLEM)
    header = "from problem import Model" if rules else KERNELBENCH_PROBLEM
    (tmp_path / "solution.py").write_text(f"{header}\nBLOCK = {block_size}{KERNELBENCH_SOLUTION}")
    reference = tmp_path / "problem.py" if rules else None
    report = opconform.check_operators(
        tmp_path / "solution.py", reference=reference, rule="ops.reference", cases=12
    )
    assert get_failing_rules(report) == {"ModelNew": rules}
    assert report.results[0].cases


def test_a_pybind11_function_gets_its_schema_from_its_docstring():
    (operator,) = opconform.list_operators("torch._C:_is_alias_of")
    assert operator.schema.startswith("torch._C:_is_alias_of(Tensor arg0, Tensor arg1)")


def test_one_line_makes_a_test_for_each_callable(python, tmp_path):
    (tmp_path / "test_kernels.py").write_text(
        "import opconform\n"
        f"test_kernels = opconform.operator_tests('{CALLABLES}:Cube*', examples='{CALLABLES}')\n"
    )
    result = python("-m", "pytest", "--opconform-cases=16", "--opconform-rule=ops.gradient")
    assert "1 failed, 1 passed" in result.stdout
    assert "test_kernels[callables:CubeWrongSign]" in result.stdout


def test_a_raw_triton_kernel_is_rejected(cli):
    result = cli("ops", f"{TRITON_CALLABLES}:scale_kernel")
    assert result.exit_code == 2
    assert "name the function that launches it" in result.stderr
