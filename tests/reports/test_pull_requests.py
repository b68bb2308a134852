"""Source locations of failures, SARIF, and the job summary."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from msgspec.structs import replace
from paths import TESTS_DIRECTORY
from report_helpers import (
    REPORT_WITH_EVERY_STATUS,
    UNSAFE_TEXT,
    make_failure,
    make_report,
    make_result,
)

import opconform
from opconform.reports.model import VALIDATION_RULE_ID, SourceLocation
from opconform.reports.render.outputs import write_outputs
from opconform.reports.repository import find_declaration, make_relative, read_location

pytestmark = pytest.mark.usefixtures("use_temporary_directory")
ADAPTER = """
from opconform import RefusedError

def parse_names(allowlist):
    raise ValueError("no names")

class Mine:
    def has_dim(self, tensor, dim):
        return True

    def parse(self, text):
        try:
            return parse_names(text)
        except ValueError as error:
            raise RefusedError(error) from None
"""


def create_repository(**files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    subprocess.run("git init -q && git add .", shell=True, check=True)


def render_sarif_run(report):
    write_outputs(report, sarif="out.sarif")
    (run,) = json.loads(Path("out.sarif").read_text())["runs"]
    return run


def render_summary(report):
    write_outputs(report, markdown="summary.md")
    return Path("summary.md").read_text()


def get_location(sarif_result):
    location = sarif_result["locations"][0]["physicalLocation"]
    return location["artifactLocation"]["uri"], location["region"]["startLine"]


def make_failed_result(subject, rule="ops.layout", **fields):
    return make_result(rule, "failed", subject=subject, failures=[make_failure(**fields)])


def test_operator_failures_are_at_their_lines_relative_to_the_root(monkeypatch, limit_shrinking):
    text = (TESTS_DIRECTORY / "operator_corpus/located_ops.py").read_text()
    create_repository(**{"my src/located_ops.py": text})
    monkeypatch.chdir("my src")
    rules = ["ops.survives", "ops.layout", "ops.fake", "ops.gradient"]
    report = opconform.check_operators("located_ops.py", rule=rules, cases=8, sarif="out.sarif")
    expected = {
        (f"located::{match[1]}", match[2], SourceLocation("my src/located_ops.py", number, line))
        for number, line in enumerate(map(str.strip, text.splitlines()), 1)
        if (match := re.search(r"# (\w+) (ops\.\w+)$", line))
    }
    assert expected == {
        (result.subject, result.rule, failure.source)
        for result in report.results
        for failure in result.failures
    }
    (run,) = json.loads(Path("out.sarif").read_text())["runs"]
    assert {*map(get_location, run["results"])} == {
        ("my%20src/located_ops.py", source.line) for _, _, source in expected
    }


def test_adapter_failure_is_at_the_line_that_raised_or_at_the_method(limit_shrinking):
    create_repository(**{"mine.py": ADAPTER})
    report = opconform.run("mine.py", rule=["tensor.has-dim", "schema.parse-agrees"], cases=40)
    assert {
        result.rule: {(failure.source.path, failure.source.text) for failure in result.failures}
        for result in report.results
    } == {
        "tensor.has-dim": {("mine.py", "def has_dim(self, tensor, dim):")},
        "schema.parse-agrees": {("mine.py", 'raise ValueError("no names")')},
    }


def test_installed_and_compiled_files_map_to_the_repository(tmp_path):
    create_repository(**{"src/mine/ops.py": "a\nb\n", "csrc/add.cpp": "c\nd\n"})
    installed = tmp_path / ".venv/lib/site-packages/mine"
    shutil.copytree("src/mine", installed)
    (installed / "other.py").write_text("e\n")
    for file, line, expected in (
        (installed / "ops.py", 2, SourceLocation("src/mine/ops.py", 2, "b")),
        (installed / "other.py", 1, SourceLocation("mine/other.py", 1, "e")),
        ("/removed/build/csrc/add.cpp", 2, SourceLocation("csrc/add.cpp", 2, "d")),
        ("/removed/build/other/add.cpp", 2, None),
    ):
        assert make_relative(read_location(file, line)) == expected


def test_native_operator_is_at_its_declaration(tmp_path):
    create_repository(
        **{
            "functions.yaml": "- op: add.out_like\n- op: add.out\n- func: my::f.out() -> ()\n",
            "ops.cc": 'm.def("Add");\nauto name = "Fused";\nCreateLiteCustomOp("Fused");\n',
            "kernels.cpp": 'EXECUTORCH_LIBRARY(aten, "abs.out", abs_out);',
        }
    )
    operators = "aten::add.out", "my::f.out", "my::Fused", "aten::abs.out", "ai.onnx::Add"
    assert [str(find_declaration(tmp_path, operator)) for operator in operators] == [
        "functions.yaml:2",
        "functions.yaml:3",
        "ops.cc:3",
        "kernels.cpp:1",
        "None",
    ]


def test_sarif_has_everything_that_fails_the_run_and_no_known_failure():
    Path("mine").write_text("the file that the target's spec names")
    run = render_sarif_run(REPORT_WITH_EVERY_STATUS)
    assert [(item["ruleId"], item["level"], get_location(item)) for item in run["results"]] == [
        (rule, "error", ("mine", 1)) for rule in ("a.fails", "b.lost", "b.unexercised", "b.error")
    ]
    assert run["tool"]["driver"]["rules"][0]["help"] == {"text": "It holds."}
    assert not run["invocations"][0]["executionSuccessful"]


def test_fingerprints_are_distinct_and_survive_a_moved_line():
    def list_fingerprints(line, actual):
        source = SourceLocation("ops.py", line)
        results = [make_failed_result(name, source=source, actual=actual) for name in "aab"]
        run = render_sarif_run(make_report(*results))
        assert run["invocations"][0]["executionSuccessful"]
        return [item["partialFingerprints"]["primaryLocationLineHash"] for item in run["results"]]

    fingerprints = list_fingerprints(1, "0.5")
    assert len({*fingerprints}) == 3 and fingerprints == list_fingerprints(9, "0.25")


def test_sarif_escapes_text_and_has_no_absolute_path():
    source = SourceLocation("/opt/kernels/ops.py", 3)
    report = make_report(make_failed_result("a", actual=UNSAFE_TEXT, source=source))
    (result,) = render_sarif_run(report)["results"]
    message = result["message"]["text"]
    assert get_location(result) == ("pyproject.toml", 1) and message.endswith("source: ops.py:3")
    assert "{{{{ 7*7 }}}}" in message and "](" not in message and "\x1b" not in message


def test_outputs_for_thousands_of_operators_are_within_the_limits():
    text = "é|" * 1000
    fields = dict.fromkeys(("input", "expected", "actual", "repro"), text)
    results = [
        make_failed_result(f"mine::op{index}", rule, **fields)
        for index in range(2000)
        for rule in (VALIDATION_RULE_ID, "ops.layout", "ops.memory")
    ]
    report = make_report(*results)
    summary = render_summary(report)
    assert len(summary.encode()) < 150_000 and "| ops.layout | 2,000 | mine::op0, " in summary
    assert "20 of the 6,000 new failures" in summary
    assert re.findall(r"\| \d+ \| (\S+) \| ops.layout", summary) == [
        f"mine::op{index}" for index in range(20)
    ]
    run = render_sarif_run(report)
    assert len(run["results"]) == 5000 and "5,000 of 6,000" in str(run["invocations"])


def test_summary_links_a_failure_to_its_line_under_github_actions(monkeypatch):
    create_repository(**{"a (b).py": "x"})
    for name, value in {"SERVER_URL": "https://host", "REPOSITORY": "a/b", "SHA": "c"}.items():
        monkeypatch.setenv(f"GITHUB_{name}", value)
    failed = make_failed_result("mine::a", source=SourceLocation("a (b).py", 7))
    installed = make_failed_result("mine::b", source=SourceLocation("vision/ops.py", 1))
    known = replace(failed, subject="mine::c", status="known", failures=[make_failure(known=True)])
    page = (
        MarkdownIt().enable("table").render(render_summary(make_report(failed, installed, known)))
    )
    assert re.findall('href="(.*?)"', page) == ["https://host/a/b/blob/c/a%20%28b%29.py#L7"]
    assert "vision/ops.py:1" in page and "mine::c" not in page and "1 known failure" in page
