"""Rendering of reports in every format, and rejection of invalid reports."""

import json
import re
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import jsonschema
import msgspec
import pytest
from markdown_it import MarkdownIt
from paths import ROOT
from report_helpers import (
    ESCAPED_TEXT,
    FORMATS,
    MARKUP,
    REPORT_WITH_EVERY_STATUS,
    UNSAFE_TEXT,
    make_failure,
    make_report,
    make_result,
)
from runner_helpers import invoke_cli

from opconform.fuzz.cases import IndexedCases
from opconform.reports.files import read_report
from opconform.reports.render.drawings import OpsetSpan
from opconform.reports.render.outputs import write_outputs
from opconform.reports.schema import build_report_schema
from opconform.runner.figures import draw_failure
from opconform.runner.rule_registry import get_target_rules

STORED_REPORT = ROOT / "tests/stored/report-1.json"


class ParsedPage(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags = []
        self.attributes = []
        self.text = ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        if self.lasttag not in ("script", "style"):
            self.text += data

    def get_attribute_values(self, *names):
        return [value for name, value in self.attributes if name in names]


@pytest.fixture
def render_report(tmp_path):
    def render_report(report, output_format):
        write_outputs(report, **{output_format: tmp_path / output_format}, figure=draw_failure)
        return (tmp_path / output_format).read_text()

    return render_report


def parse_markdown(markdown):
    return ParsedPage(MarkdownIt("commonmark").enable("table").render(markdown))


def test_stored_report_renders_in_every_format_with_its_exit_code(tmp_path):
    outcome = invoke_cli(
        "report", STORED_REPORT, *(f"--{name}={tmp_path / name}" for name in FORMATS)
    )
    assert outcome.exit_code == 1 and "FAILED: " in outcome.output
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(FORMATS)
    stored_results, written_results = (
        read_report(path).results for path in (STORED_REPORT, tmp_path / "json")
    )
    assert [result.failures for result in written_results] == [
        result.failures for result in stored_results
    ]


def test_html_is_self_contained_and_shows_failures_without_scripts(render_report):
    text = render_report(REPORT_WITH_EVERY_STATUS, "html")
    page = ParsedPage(text)
    ids = page.get_attribute_values("id")
    assert len(ids) == len(set(ids)) and "url(" not in text
    assert all(url.startswith(("#", "data:")) for url in page.get_attribute_values("href", "src"))
    assert "<h1>ERROR" in text and page.tags.count("article") == 2
    assert all(part in page.text for part in ("It holds.", "a triaged reason", "print(1)"))


def test_terminal_table_has_one_unit_for_each_word(render_report, tmp_path):
    failures = [make_failure(what="a", count=132), make_failure(what="b")]
    render_report(make_report(make_result(status="failed", cases=300, failures=failures)), "json")
    output = invoke_cli("report", tmp_path / "json").output
    assert re.search(r"a\.rule +2 new +300\nnew and known count failures", output)


def test_junit_maps_each_status_to_an_outcome(render_report):
    root = ElementTree.fromstring(render_report(REPORT_WITH_EVERY_STATUS, "junit"))
    outcomes = {case.get("name"): [child.tag for child in case] for case in root.iter("testcase")}
    assert outcomes == {
        "a.passes": [],
        **{name: ["failure"] for name in ("a.fails", "b.lost", "b.unexercised")},
        **{name: ["skipped"] for name in ("a.known", "b.unsupported")},
        "b.error": ["error"],
    }
    assert [root.get(name) for name in ("tests", "failures", "errors")] == ["7", "3", "1"]
    assert "print(1)" in root.find(".//failure").text


@pytest.mark.parametrize("results", [[], [make_result()]])
def test_interrupted_run_does_not_pass_in_any_format(render_report, results):
    report = make_report(*results, interrupted=True)
    assert ElementTree.fromstring(render_report(report, "junit")).get("errors") == "1"
    assert all("INTERRUPTED" in render_report(report, name) for name in ("html", "markdown"))


def test_terminal_limits_described_results_unless_verbose(render_report, tmp_path):
    render_report(
        make_report(*(make_result(f"a.rule-{index}", "error") for index in range(203))), "json"
    )
    brief, full = (invoke_cli("report", tmp_path / "json", *flags).output for flags in ([], ["-v"]))
    assert (brief.count("ERROR a."), full.count("ERROR a.")) == (200, 203)
    assert "and 3 more" in brief


def test_markup_and_control_characters_are_escaped(render_report, tmp_path):
    text_fields = ("message", "repro", "what", "input", "expected", "actual", "reason", "note")
    failure = make_failure(
        **dict.fromkeys(text_fields, UNSAFE_TEXT), features=[UNSAFE_TEXT], case=UNSAFE_TEXT
    )
    result_fields = dict.fromkeys(("rule", "target", "subject", "statement", "reason"), UNSAFE_TEXT)
    report = make_report(
        make_result(status="failed", failures=[failure], reached={UNSAFE_TEXT: 1}, **result_fields),
        make_result(status="unsupported", reason=UNSAFE_TEXT),
        version=UNSAFE_TEXT,
    )
    outputs = {name: render_report(report, name) for name in FORMATS}
    for name, flags in (("terminal", ["-v"]), ("brief", [])):
        outputs[name] = invoke_cli("report", tmp_path / "json", *flags).output
    write_outputs(make_report(make_result(**result_fields)), json=tmp_path / "old")
    outputs["diff"] = invoke_cli("diff", tmp_path / "old", tmp_path / "json").output
    for name in outputs.keys() - {"json"}:
        assert not re.search("[\0\x1b\u202e\ufffe]", outputs[name]), name
    assert json.loads(outputs["json"])["results"][0]["statement"].startswith(MARKUP)
    assert ESCAPED_TEXT in outputs["terminal"] and ESCAPED_TEXT in outputs["diff"]
    assert ESCAPED_TEXT in ElementTree.fromstring(outputs["junit"]).find(".//failure").text
    page, summary = ParsedPage(outputs["html"]), parse_markdown(outputs["markdown"])
    assert page.tags.count("script") == 3 and "img" not in page.tags
    assert not {"img", "a", "em", "script"} & {*summary.tags}
    for document in (page, summary):
        assert document.text.count("<img src=x>") >= document.text.count(ESCAPED_TEXT) >= 10
    assert summary.tags.count("pre") == 2


def test_line_break_in_a_name_starts_no_markdown_block(render_report):
    name = "a\n# heading\n| x |"
    summary = parse_markdown(
        render_report(make_report(make_result(name, "error", name, reason=name)), "markdown")
    )
    assert (summary.tags.count("h1"), summary.tags.count("tr")) == (1, 2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (STORED_REPORT.read_bytes()[:500], "truncated"),
        (b'{"format": 1, "baselines": {}}', "not an opconform report"),
        (b"<testsuites/>", "not an opconform report"),
        (b'{"format": 2}', "needs a newer opconform"),
        (b'{"format": 1, "seed": "\xff"}', "not UTF-8"),
        (b'{"format":1,"seed":0,"shard":[3,2],"targets":[],"results":[]}', "no shard 3/2"),
        (
            b'{"format": 1, "seed": 0, "targets": [], "results":'
            b'[{"target": "x", "rule": "y", "status": "passed"}]}',
            "not in `targets`",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("command", ["report", "diff"])
def test_invalid_report_gets_a_one_line_error_and_is_unchanged(tmp_path, command, content, message):
    path = tmp_path / "bad.json"
    path.write_bytes(content)
    outcome = invoke_cli(command, STORED_REPORT, path)
    assert (outcome.exit_code, outcome.output.count("\n")) == (2, 1) and message in outcome.stderr
    assert path.read_bytes() == content


def test_no_output_overwrites_an_input_or_another_output(tmp_path):
    input_path = tmp_path / "in.json"
    input_path.write_bytes(STORED_REPORT.read_bytes())
    (tmp_path / "link").symlink_to(input_path)
    output_path = tmp_path / "out"
    for flags in (["--html", tmp_path / "link"], ["--json", output_path, "--junit", output_path]):
        outcome = invoke_cli("report", input_path, *flags)
        assert outcome.exit_code == 2 and "would overwrite" in outcome.stderr
    assert input_path.read_bytes() == STORED_REPORT.read_bytes() and not output_path.exists()


def test_writing_to_redirected_stdout_appends_to_the_log(tmp_path):
    log = tmp_path / "log"
    log.write_text("earlier\n")
    with log.open("a") as output:
        command = ["-m", "opconform", "report", STORED_REPORT, "--junit", "/dev/stdout"]
        subprocess.run([sys.executable, *command], stdout=output, check=False)
    assert re.match("earlier\n.*<testsuites", log.read_text(), re.DOTALL)


def test_layout_drawing_maps_elements_to_storage():
    tensor = {"sizes": [2, 2], "strides": [0, 2], "offset": 1}
    case = {"method": "is_contiguous", "arguments": [tensor]}
    (layout,) = draw_failure("tensor.is-contiguous", make_failure(case=case))
    assert [[cell.offset for cell in row.cells] for row in layout.rows] == [[1, 3], [1, 3]]
    assert [(cell.label, cell.style, cell.details) for cell in layout.storage] == [
        ("0", "unused", []),
        ("1", "used", ["[0,0]", "[1,0]"]),
        ("2", "unused", []),
        ("3", "used", ["[0,1]", "[1,1]"]),
    ]


def test_dispatch_table_marks_the_expected_and_the_actual_kernel():
    keys = ("CompositeImplicitAutograd", "SparseCPU", "AutogradCPU")
    steps = [
        {"do": "define", "schema": "ns::f(Tensor a) -> ()"},
        *(
            {"do": "register", "operator": "ns::f", "key": key, "kernel": {"name": key}}
            for key in keys
        ),
        {"do": "release", "step": 4},
        {"do": "call", "operator": "ns::f", "arguments": [{"tensor": "SparseCPU"}]},
    ]
    messages = {"expected": f"at step 6: {keys[1]!r} runs", "actual": f"{keys[0]!r} runs"}
    (table,) = draw_failure(
        "dispatch.kernel-choice", make_failure(case={"steps": steps}, **messages)
    )
    marked = [(style, row[1], row[3]) for style, row in table.rows if style != "muted"]
    assert marked == [("chosen", keys[1], "should run"), ("gap", keys[0], "ran instead")]


@pytest.mark.parametrize(
    ("rule", "case"),
    [
        (
            "opset.deltas-inherit-until-a-gap",
            {"layers": [[["d", 0, 2, []]], [["d", 4, 5, []]]], "request": ["d", "Foo", 5]},
        ),
        (
            "opset.covering-kernel-is-chosen",
            {"kernels": [[1, 2, None], [3, 4, "a"], [5, 2**40, "b"]], "opset": 3, "dtype": "b"},
        ),
    ],
)
def test_opset_spans_show_the_gap(render_report, rule, case):
    failure = make_failure(case=case)
    (spans,) = draw_failure(rule, failure)
    assert spans.lanes[-1][1] == [OpsetSpan(3, 4, "gap", "gap")]
    assert ">gap<" in render_report(
        make_report(make_result(rule, "failed", failures=[failure])), "html"
    )


def test_the_generated_cases_of_every_rule_can_be_drawn():
    drawn_suites = set()
    for rule in get_target_rules().values():
        if hasattr(rule.cases, "generate_case"):
            for case in map(IndexedCases(rule.cases, 0, rule.id).get_case, range(1, 20, 2)):
                failure = make_failure(case=json.loads(msgspec.json.encode(case)))
                drawn_suites |= {rule.id.split(".")[0] for _ in draw_failure(rule.id, failure)}
    assert drawn_suites >= {"tensor", "opset"}


@pytest.mark.parametrize("case", [None, [], {"steps": []}, {"method": "m", "arguments": [[{}]]}])
def test_malformed_case_is_rendered_without_a_drawing(render_report, case):
    rules = ("tensor.is-contiguous", "dispatch.kernel-choice", "opset.imports-agree", "tensor.new")
    failures = [make_failure(case=case, expected="at step 9: x")]
    page = ParsedPage(
        render_report(
            make_report(*(make_result(rule, "failed", failures=failures) for rule in rules)), "html"
        )
    )
    assert (page.tags.count("article"), page.tags.count("figure")) == (4, 0)


def test_published_schema_is_current_and_validates_old_and_merged_reports(tmp_path):
    published = (ROOT / "docs/schemas/report.json").read_text()
    assert published == build_report_schema() + "\n"
    validator = jsonschema.Draft202012Validator(json.loads(published))
    invoke_cli("report", STORED_REPORT, "--json", tmp_path / "merged.json")
    for path in (STORED_REPORT, tmp_path / "merged.json"):
        validator.validate(json.loads(path.read_text()))
    assert not validator.is_valid({"format": 1, "seed": 0, "targets": [], "results": [{}]})


def test_findings_page_is_current():
    assert invoke_cli("findings").output == (ROOT / "docs/findings.md").read_text()
