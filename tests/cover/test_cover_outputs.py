"""`cover` overwrites no input, and leaves no passing report after it fails."""

import shutil
from pathlib import Path

import pytest
from paths import TESTS_DIRECTORY

from opconform.cover import cover
from opconform.reports.errors import UsageError

OPERATORS = "aten::linear;aten::relu;aten::add.Tensor"
REPORTS = {"json": "report.json", "junit": "report.xml"}


@pytest.fixture(autouse=True)
def _create_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(TESTS_DIRECTORY / "models" / "perceptron.pt2", "model.pt2")
    Path("list").write_text(OPERATORS)


def read_files():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.mark.parametrize("option", ["write", "json", "junit"])
@pytest.mark.parametrize("input_name", ["list", "model.pt2"])
@pytest.mark.parametrize("output", ["symlink", "hardlink", "absent/../{}", "absent/../hardlink"])
def test_no_alias_of_an_input_may_be_an_output(option, input_name, output):
    Path("symlink").symlink_to(input_name)
    Path("hardlink").hardlink_to(input_name)
    expected = read_files()
    outputs = {"write": "new", **REPORTS, option: output.format(input_name)}
    with pytest.raises(UsageError, match=f"would overwrite the input {input_name}"):
        cover("list", ["model.pt2"], **outputs)
    assert read_files() == expected


def test_two_outputs_may_not_be_one_new_file():
    Path("symlink").symlink_to("new")
    with pytest.raises(UsageError, match="would overwrite the file of --write"):
        cover("list", ["model.pt2"], write="new", junit="symlink")
    assert not Path("new").exists()


@pytest.mark.parametrize(
    ("source", "model", "write"),
    [("absent", "model.pt2", None), ("list", "absent", None), ("list", "model.pt2", "list")],
)
def test_a_failed_run_removes_earlier_reports(source, model, write):
    expected = read_files()
    Path(REPORTS["json"]).symlink_to("target.json")
    assert cover("list", ["model.pt2"], **REPORTS).covered
    assert len(read_files()) == len(expected) + 3
    with pytest.raises(UsageError):
        cover(source, [model], write=write, **REPORTS)
    assert read_files() == expected


def test_failed_run_keeps_inputs_and_files_that_are_not_reports():
    cover("list", ["model.pt2"], json="report.json")
    Path("weights").write_bytes(bytes(8))
    expected = read_files()
    with pytest.raises(UsageError, match="would overwrite the input"):
        cover("report.json", ["absent"], json="report.json", junit="weights")
    assert read_files() == expected
