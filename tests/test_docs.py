"""Runs each page's `python` and `sh` blocks, in order, in a temporary directory.

A Python block that starts with `# name.py` is saved under that name and not run. A command must
exit with 0 unless it ends with `# exits N`. A `text` block must be in the output of the preceding
block.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from paths import ROOT

from opconform.runner.options import FLAGS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK_REGEX = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


def run_shell(command, directory):
    """Run `command` in `directory`, assert its exit code, and return its stdout."""
    environment = os.environ | {"PATH": PATH}
    process = subprocess.run(
        command, shell=True, cwd=directory, env=environment, capture_output=True, text=True
    )
    exit_code_match = re.search(r"# exits (\d+)$", command)
    expected_exit_code = int(exit_code_match[1]) if exit_code_match else 0
    assert process.returncode == expected_exit_code, process.stdout + process.stderr
    return process.stdout


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if re.search("```(sh|python)", page.read_text())],
    ids=lambda page: page.name,
)
def test_examples_run(page, tmp_path):
    (tmp_path / "benchmarks").symlink_to(ROOT / "benchmarks")
    output = ""
    for language, code in CODE_BLOCK_REGEX.findall(page.read_text()):
        if language == "sh":
            output = "".join(run_shell(line, tmp_path) for line in code.splitlines())
        elif language == "python":
            file_name_match = re.match(r"# (\w+\.py)\n", code)
            if file_name_match:
                (tmp_path / file_name_match[1]).write_text(code)
                output = ""
            else:
                (tmp_path / "example.py").write_text(code)
                output = run_shell("python example.py", tmp_path)
        elif language == "text":
            assert all(part in output for part in code.split("\n\n")), output


def test_demo_passes():
    """Run only the example rules. test_builtin_baselines.py runs the others on each target."""
    assert "OK: " in run_shell("make demo FLAGS='--rule=*examples'", ROOT)


def test_rule_list_is_current(cli):
    assert cli("rules", "--markdown").stdout == (ROOT / "docs/rules.md").read_text()


def test_every_option_is_documented():
    page = (ROOT / "docs/running.md").read_text()
    assert [flag.name for flag in FLAGS if f"`--{flag.name}" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    links = re.findall(r"\]\(([\w./]+\.(?:md|py|json))", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
