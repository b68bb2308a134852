"""Settings and markers do not silently reduce what is checked, with or without xdist."""

import json
import subprocess
from pathlib import Path

import pytest
import yaml
from runner_helpers import (
    ALLOWLIST_ADAPTER,
    assert_reports_invalidated,
    invoke_cli,
    write_passing_project,
)

from opconform.reports.files import read_report
from opconform.runner.options import OUTPUT_FORMATS

SETTINGS = '[tool.opconform]\ntargets = ["adapter.py"]\ncases = 20\njobs = 1\n' + "".join(
    f'{name} = "out.{name}"\n' for name in OUTPUT_FORMATS
)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_passing_project()


@pytest.fixture
def run_pytest(python, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    Path("pyproject.toml").write_text(SETTINGS)
    Path("test_other.py").write_text("def test_other(): assert __name__\n")
    plugins = "-p", "no:cacheprovider", "-p", "no:hypothesispytest"
    return lambda *arguments: python("-m", "pytest", "-q", *plugins, *arguments)


def write_test(marker, body="opconform_rule()", name="test_rules.py"):
    source = f"import pytest\n@pytest.mark.{marker}\ndef test_rule(opconform_rule): {body}\n"
    Path(name).write_text(source)


@pytest.mark.parametrize(
    "header",
    ["tool.opconfrom", "opconform", "tools.opconform", "tool.OpConform", "tool.op-conform"],
)
def test_misspelled_table_is_an_error(header):
    Path("pyproject.toml").write_text(f'[{header}]\ntargets = ["adapter.py"]\n')
    outcome = invoke_cli("run")
    assert outcome.exit_code == 2 and f"[{header}] is not read" in outcome.stderr


def test_tables_of_other_tools_are_accepted():
    Path("pyproject.toml").write_text(
        "[tool.pyconform]\nstrict = true\n[tool.ruff]\njobs = 2\n"
        '[tool.uv.sources]\nopconform = { path = "x" }\n[dependency-groups]\nopconform = []\n'
    )
    assert invoke_cli("run", "--rule=allowlist.config-examples", "--jobs=1").exit_code == 0


def test_xdist_uses_the_settings_below_a_parent_pytest_ini(run_pytest):
    Path("pytest.ini").write_text("[pytest]\n")
    Path("inner").mkdir()
    Path("pyproject.toml").unlink()
    Path("inner/pyproject.toml").write_text(f'{SETTINGS}seed = "random"\n')
    discarding_body = "if len(item) % 2: raise UnexercisedError('odd length')\n        return item"
    source = ALLOWLIST_ADAPTER.replace("return item", discarding_body)
    Path("inner/adapter.py").write_text(f"from opconform import UnexercisedError\n{source}")
    write_test("opconform('allowlist.contains', 'allowlist.keeps-class')", name="inner/test_it.py")
    outcome = run_pytest("inner", "-n2", "--opconform-cases=200")
    checked, unsupported = read_report("inner/out.json").results
    assert (outcome.exit_code, checked.target, unsupported.status) == (0, "mine", "unsupported")
    assert f"{checked.discarded['odd length']} of 200 cases discarded: odd length" in outcome.stdout
    assert "run pytest on" in run_pytest().stdout


def test_xdist_fails_if_no_rule_is_supported(run_pytest):
    write_test("opconform('allowlist.keeps-class')")
    outcome = run_pytest("-n1")
    assert outcome.exit_code == 1 and "no rule could run on mine" in outcome.stdout
    assert read_report("out.json").unchecked_targets == ["mine"]


def test_invalid_markers_are_collection_errors(run_pytest):
    write_test("opconform('allowlist.contains')")
    write_test("opconform('allowlist.*', 'alowlist.*')", name="test_glob.py")
    write_test("opconfrom('allowlist.*')", name="test_name.py")
    outcome = run_pytest("-n1")
    assert outcome.exit_code == 1 and "no rule matches 'alowlist.*'" in outcome.stdout
    assert "its markers are: opconfrom" in outcome.stdout
    report = read_report("out.json")
    assert report.interrupted and [result.status for result in report.results] == ["passed"]


@pytest.mark.parametrize(
    ("body", "arguments", "expected"),
    [
        ("pass", (), "no result came from test_rules.py"),
        ("opconform_rule()", ("--opconform-rule=schema.*",), "no rule was run"),
        ("import", (), "SyntaxError"),
        ("opconform_rule()", ("--no-such-option",), "unrecognized arguments"),
    ],
)
def test_failed_pytest_run_leaves_no_passing_report(run_pytest, body, arguments, expected):
    write_test("opconform('allowlist.contains')", body)
    outcome = run_pytest(*arguments)
    assert outcome.exit_code != 0 and expected in outcome.stdout + outcome.stderr
    assert_reports_invalidated()


def test_run_of_unrelated_tests_keeps_the_report(run_pytest):
    write_test("opconform('allowlist.contains')")
    assert run_pytest("-k", "test_other").exit_code == 0
    assert read_report("out.json").exit_code == 0


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        ({"url": "file:///src/opconform", "dir_info": {}}, ""),
        ({"url": "https://example.com/opconform.whl?token=secret", "archive_info": {}}, ""),
        (
            {
                "url": "https://me:secret@example.com/o.git",
                "vcs_info": {"vcs": "git", "commit_id": "1a"},
            },
            "opconform @ git+https://example.com/o.git@1a",
        ),
    ],
)
def test_workflow_installs_from_the_origin_or_fails(monkeypatch, tmp_path, origin, expected):
    metadata = tmp_path / "site/opconform-1.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: opconform\nVersion: 1\n")
    (metadata / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.syspath_prepend(metadata.parent)
    assert invoke_cli("init").exit_code == 0
    workflow = yaml.safe_load(Path(".github/workflows/opconform.yml").read_text())
    (step,) = [step for step in workflow["jobs"]["conformance"]["steps"] if "env" in step]
    script = f'pip() {{ echo "$2"; }}; {step["run"]}'
    outcome = subprocess.run(
        ["/bin/sh", "-c", script], env=step["env"], capture_output=True, text=True
    )
    assert (outcome.stdout.strip(), outcome.returncode == 0) == (expected, bool(expected))
