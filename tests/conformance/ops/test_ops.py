"""`opconform ops` end to end: the command, its settings, examples, and the pytest integration."""

import json
import textwrap
from functools import partial

import pytest
from conftest import run_cli_in_process
from soak import IS_SOAK_RUN, sample_items, soak_only

import opconform
from opconform.conformance.ops import input_search

PREAMBLE = """\
import os, sys, torch
from torch import Tensor

def operator(function):
    return torch.library.custom_op(f"mine::{function.__name__}", function, mutates_args=())
"""
DOUBLE = """
@operator
def double(x: Tensor) -> Tensor:
    assert x.dtype == torch.float32
    return 2 * x.contiguous()
"""
FLAT = """
@operator
def flat(x: Tensor) -> Tensor:
    assert x.dtype == torch.float32 and x.dim() == 1
    return x.as_strided(x.shape, (1,)).clone()
"""
NARROW = """
@operator
def narrow(x: Tensor, key: int) -> Tensor:
    if x.dim() != 2 or hash((key, x.shape[1])) != hash((70001 + x.dim(), 77 * x.dim())):
        raise ValueError("no")
    return x.as_strided(x.shape, (x.shape[1], 1)).clone()
"""


@pytest.fixture
def write_module(tmp_path):
    def write_sources(*sources, name="mine.py"):
        (tmp_path / name).write_text(PREAMBLE + "".join(map(textwrap.dedent, sources)))
        return name

    return write_sources


@pytest.fixture
def run_ops(tmp_path):
    return partial(run_cli_in_process, tmp_path, "ops", "--cases=40", "--json=report.json")


def get_results(process):
    return {(result["subject"], result["rule"]): result for result in process.report["results"]}


def test_failure_is_reported_replayed_and_recorded_without_hiding_a_new_one(
    run_ops, write_module, tmp_path
):
    process = run_ops(write_module(DOUBLE, FLAT), "--html=report.html", "--junit=report.xml")
    assert process.exit_code == 1
    assert "FAILED ops.layout mine::flat" in process.stdout
    assert "mine::flat(x=<float32[2] with gaps in dim 0>)" in process.stdout
    assert "replay: opconform replay report.json mine.py --rule ops.layout" in process.stdout
    reached = get_results(process)["mine::double", "ops.survives"]["reached"]
    assert reached["accepted"] == 40 and reached["refused"] > 0
    (marked,) = get_results(process)["mine::flat", "ops.layout"]["failures"][0]["marks"]
    assert [element["is_wrong"] for element in marked["elements"]] == [False, True]
    page = (process.directory / "report.html").read_text()
    assert 'class="slot wrong"' in page and "x: float32[2], strides [2]" in page

    replay = partial(run_cli_in_process, tmp_path, "replay", "report.json")
    assert "a report does not get to run code" in replay().stderr
    assert replay("mine.py").exit_code == 1

    update_options = "--baseline=known.json", "--update-baseline"
    assert run_ops("mine.py", "--rule=ops.layout", *update_options).exit_code == 0
    write_module(DOUBLE.replace("2 * x.contiguous()", "x.mul_(2).clone()"), FLAT)
    process = run_ops("mine.py", "--baseline=known.json", "--seed=3")
    statuses = {
        key: result["status"] for key, result in get_results(process).items() if result["failures"]
    }
    assert statuses == {
        ("mine::flat", "ops.layout"): "known",
        ("mine::double", "ops.schema"): "failed",
    }


@pytest.mark.parametrize(
    ("source", "arguments", "expected_message"),
    [
        ("import no_such_module", ["mine.py"], "No module named 'no_such_module' ("),
        ("import torch.ao.quantization.fx._decomposed", ["mine"], "registers no operator"),
        (
            DOUBLE,
            ["mine.py", "--op=triple"],
            "no operator matches 'triple'; there are mine::double",
        ),
        ("", ["absent.py"], "there is no file absent.py"),
        ("", [], "name a Python file"),
        ("", ["mine.py", "--rule=tensor.*"], "no rule on operators matches 'tensor.*'"),
    ],
)
def test_invalid_selection_exits_2(run_ops, write_module, source, arguments, expected_message):
    write_module(source)
    process = run_ops(*arguments)
    assert process.exit_code == 2 and expected_message in process.stderr


@pytest.mark.parametrize(
    ("table", "expected_message"),
    [
        ({"mine::f": {"skip-rules": ["ops.layout"]}}, "missing required field `reason`"),
        ({"f": {"reason": "r"}}, "needs its namespace"),
        ({"mine::f": {"reason": "r", "skip-rules": ["layout"]}}, "no rule matches 'layout'"),
        ({"mine::f": {"reason": "r", "skip-layouts": ["sideways"]}}, "'sideways'"),
        ({"mine::f": {"reason": "r", "skip-dtypes": ["half"]}}, "'half' is not a dtype"),
        ({"mine::f": {"reason": "r", "ranges": {"x": [2, 1]}}}, "from low to high"),
    ],
)
def test_invalid_settings_raise_a_specific_error(table, expected_message):
    with pytest.raises(opconform.UsageError, match=expected_message):
        opconform.check_operators("mine", operators=table)


def test_settings_exclude_rules_and_inputs_and_are_reported(run_ops, write_module, tmp_path):
    source = """
    @operator
    def strict(x: Tensor, n: int) -> Tensor:
        assert x.dtype == torch.float32
        if n < 1 or not x.numel() or x.abs().max() > 1:
            os.abort()
        return x.clone()
    """
    (tmp_path / "pyproject.toml").write_text("""
        [tool.opconform.operators."mine::flat"]
        reason = "callers pass whole buffers"
        skip-layouts = ["gaps", "broadcast"]

        [tool.opconform.operators."mine::str*"]
        reason = "checked by the caller"
        skip-rules = ["ops.layout"]
        skip-inputs = ["empty", "non-finite"]
        ranges = { n = [1, 9], x = [-1, 1] }
    """)
    process = run_ops(write_module(FLAT, source))
    assert process.exit_code == 0, process.stdout
    assert "mine::flat: narrowed in settings to no gaps layout" in process.stdout
    assert (
        "mine::strict: ops.layout switched off in settings: checked by the caller" in process.stdout
    )
    assert get_results(process)["mine::strict", "ops.layout"]["status"] == "unsupported"


def test_operator_that_rejects_every_call_is_unexercised_without_an_example(
    run_ops, write_module, python, tmp_path, monkeypatch
):
    if not IS_SOAK_RUN:
        monkeypatch.setattr(input_search, "_MAX_CANDIDATES_UNTIL_ACCEPTED", 2000)
    process = run_ops(write_module(NARROW), "--rule=ops.survives")
    assert process.exit_code == 1 and "UNEXERCISED ops.survives mine::narrow" in process.stdout
    assert "ValueError: no" in process.stdout and "--examples FILE" in process.stdout

    call = "torch.ops.mine.narrow(torch.randn(3, 154), 70003)"
    (tmp_path / "test_model.py").write_text(f"import mine, torch\ndef test_model():\n    {call}\n")
    recording_script = (
        f"import mine, torch, opconform\nwith opconform.recording('calls.json'):\n    {call}"
    )
    assert python("-c", recording_script).exit_code == 0
    for examples in sample_items(["calls.json", "test_model.py"], 2):
        process = run_ops("mine.py", "--examples", examples, "--rule=ops.layout", "--cases=5")
        assert get_results(process)["mine::narrow", "ops.layout"]["status"] == "failed"


def test_files_stay_in_a_scratch_directory_and_excessive_memory_use_is_a_crash(
    run_ops, write_module, tmp_path
):
    source = """
    @operator
    def allocate(x: Tensor, is_endless: bool) -> Tensor:
        open("output.txt", "w").close()
        blocks = []
        while is_endless:
            blocks.append(bytearray(b"x") * 2**24)
        return x.clone()
    """
    process = run_ops(
        write_module(source), "--memory=150", "--cases=3", "--rule=ops.survives", "--timeout=20"
    )
    (failure,) = get_results(process)["mine::allocate", "ops.survives"]["failures"]
    assert (failure["kind"], failure["actual"]) == ("crash", "used more than 150 MB")
    assert not list(tmp_path.glob("**/output.txt"))


@soak_only
def test_shards_divide_the_operators_and_hypothesis_finds_the_fault(run_ops, write_module):
    name = write_module(DOUBLE, FLAT)
    first_subjects = {
        subject for subject, _ in get_results(run_ops(name, "--shard=1/2", "--rule=ops.survives"))
    }
    process = run_ops(name, "--shard=2/2", "--engine=hypothesis", "--rule=ops.layout")
    assert (first_subjects, {subject for subject, _ in get_results(process)}) == (
        {"mine::double"},
        {"mine::flat"},
    )
    assert process.exit_code == 1


@pytest.mark.parametrize("worker_option", ["-n0", pytest.param("-n1", marks=soak_only)])
def test_operator_tests_collects_one_test_for_each_operator(
    python, write_module, tmp_path, worker_option
):
    write_module(DOUBLE, FLAT)
    line = "test_operators = opconform.operator_tests('mine.py')"
    (tmp_path / "test_mine.py").write_text(f"import opconform\n{line}\n")
    flags = "--opconform-cases=30", "--opconform-rule=ops.l*", "--opconform-json=report.json"
    process = python("-m", "pytest", "-v", worker_option, *flags)
    assert "1 failed, 1 passed" in process.stdout and "test_operators[mine::flat]" in process.stdout
    assert "torch.ops.mine.flat" in process.stdout
    report = json.loads((tmp_path / "report.json").read_text())
    assert {result["subject"] for result in report["results"]} == {"mine::double", "mine::flat"}
