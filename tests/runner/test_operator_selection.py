"""Which operators a run covers: its modules, settings, shards and baseline."""

import json
import shutil
from pathlib import Path

import pytest
from runner_helpers import invoke_cli
from soak import soak_only

from opconform import UsageError
from opconform.adapters.operator_selection import ImportedModule
from opconform.reports.files import read_report
from opconform.runner.operator_settings import OperatorSettings
from opconform.runner.shard_identity import describe_operators

QUICK_FLAGS = ("--rule=ops.survives", "--cases=1", "--jobs=1")
BASELINE_FLAG = "--baseline=baseline.json"
# The tests share one recorded baseline.
pytestmark = pytest.mark.xdist_group("operator_selection")


def write_module(file, *names, imports=""):
    lines = [f"import torch\n{imports}\nlibrary = torch.library.Library('mine', 'FRAGMENT')"]
    for name in names:
        tags = "[torch.Tag.pointwise]" if name.startswith("tagged") else "[]"
        lines.append(f"library.define('{name}(Tensor x) -> Tensor', tags={tags})")
        lines.append(f"library.impl('{name}', torch.clone, 'CPU')")
    Path(file).write_text("\n".join(lines))


@pytest.fixture(scope="module")
def recorded_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("recorded")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        write_module("first.py", "tagged_kept", "tagged_removed", "removed")
        write_module("second.py", "second", imports="import first")
        write_module("third.py", "third")
        modules = "second.py", "first.py", "third.py"
        outcome = invoke_cli("ops", *modules, *QUICK_FLAGS, BASELINE_FLAG, "--update-baseline")
        assert outcome.exit_code == 0, outcome.output
    return directory


@pytest.fixture
def project(recorded_directory, tmp_path, monkeypatch):
    """Another checkout, in which two operators of first.py have been removed."""
    shutil.copytree(recorded_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    write_module("first.py", "tagged_kept")


def list_lost_operators(report_name="report.json"):
    return [result.subject for result in read_report(report_name).results if result.lost]


@pytest.mark.usefixtures("project")
def test_removed_operator_is_lost_only_if_selected_and_until_the_update():
    outcome = invoke_cli(
        "ops", "first", "--tag=pointwise", *QUICK_FLAGS, BASELINE_FLAG, "--json=report.json"
    )
    assert (outcome.exit_code, list_lost_operators()) == (1, ["mine::tagged_removed"])
    assert "first.py no longer registers mine::tagged_removed" in outcome.output
    update = invoke_cli(
        "ops", "second.py", "--op=[rs]*", *QUICK_FLAGS, BASELINE_FLAG, "--update-baseline"
    )
    assert update.exit_code == 0
    stored = json.loads(Path("baseline.json").read_text())["baselines"]["torch.ops"]
    expected = {f"mine::{name}" for name in ("tagged_kept", "tagged_removed", "second", "third")}
    assert {title.split()[1] for title in stored["rules"]} == set(stored["operators"]) == expected


@soak_only
@pytest.mark.usefixtures("project")
def test_xdist_reports_lost_operators_and_unused_tables(python):
    test = "import opconform\ntest_operators = opconform.operator_tests('first.py')\n"
    Path("test_operators.py").write_text(test)
    Path("pyproject.toml").write_text(
        "[tool.opconform]\nbaseline = 'baseline.json'\njson = 'report.json'\ncases = 1\n"
        "rule = 'ops.survives'\n[tool.opconform.operators.'mine::third']\nreason = 'reason'\n"
    )
    outcome = python("-m", "pytest", "-n1")
    assert "2 failed, 1 passed" in outcome.stdout
    assert "warning: the operator settings for 'mine::third' match no operator" in outcome.stdout
    assert list_lost_operators() == ["mine::removed", "mine::tagged_removed"]


@pytest.mark.usefixtures("project")
def test_shards_of_different_modules_are_incomplete():
    assert invoke_cli("ops", "first.py", *QUICK_FLAGS, "--shard=1/2", "--json=1").exit_code == 0
    # The report of the other shard is derived from this one, which saves an import of PyTorch.
    report = json.loads(Path("1").read_text())
    module = ImportedModule("third.py", "third", "third.py", frozenset(), True)
    report["shard"] = [2, 2]
    report["targets"][0]["operators"] = describe_operators([module], ["mine::third"])
    Path("2").write_text(json.dumps(report))
    outcome = invoke_cli("report", "1", "2")
    assert outcome.exit_code == 2 and "missing shard 2/2 of torch.ops first" in outcome.output


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("first.py empty.py", "empty.py: importing it registers no operator"),
        ("first.py --tag=pointwise --tag=core", "none of the operators has the tag core"),
        ("first.py --rule=schema.*", "no rule on operators matches 'schema.*'"),
    ],
)
def test_selector_without_a_match_is_an_error(arguments, expected):
    Path("empty.py").touch()
    outcome = invoke_cli("ops", *arguments.split(), *QUICK_FLAGS)
    assert outcome.exit_code == 2 and expected in outcome.stderr


def find_unused_tables(glob):
    settings = OperatorSettings({glob: {"reason": "reason"}})
    return settings.find_unused_tables(
        ["mine::total"], ["mine::total", "aten::add.Tensor"], ["aten"]
    )


@pytest.mark.parametrize("glob", ["mine::Total", "mine::a-b", "aten::ad"])
def test_table_that_can_match_no_operator_is_an_error(glob):
    with pytest.raises(UsageError, match=glob):
        find_unused_tables(glob)


@pytest.mark.parametrize("glob", ["mine::total2", "other::*", "aten::add"])
def test_table_that_may_be_for_another_run_is_a_warning(glob):
    (warning,) = find_unused_tables(glob)
    assert glob in warning
