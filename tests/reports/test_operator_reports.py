"""Library versions, constraints, validation failures and the time limit in every output."""

from pathlib import Path

import pytest
from msgspec.structs import replace
from report_helpers import (
    ESCAPED_TEXT,
    FORMATS,
    UNSAFE_TEXT,
    make_failure,
    make_report,
    make_result,
)
from runner_helpers import invoke_cli

from opconform import UsageError
from opconform.reports.merge import merge_reports
from opconform.reports.model import NOT_REACHED_REASON, VALIDATION_RULE_ID
from opconform.reports.render.diff import compare_reports
from opconform.reports.render.outputs import write_outputs

pytestmark = pytest.mark.usefixtures("use_temporary_directory")
PASSED = make_result("ops.survives", subject="mine::a", cases=1)


def render_outputs(report):
    write_outputs(report, json="input.json")
    outcome = invoke_cli("report", "input.json", "-v", *(f"--{name}={name}" for name in FORMATS))
    return {"terminal": outcome.output} | {name: Path(name).read_text() for name in FORMATS}


def make_library_report(**libraries):
    report = make_report(PASSED)
    return replace(report, targets=[replace(report.targets[0], libraries=libraries)])


def test_every_output_names_the_library_version():
    for text in render_outputs(make_library_report(vision="0.29.1")).values():
        assert "vision" in text and "0.29.1" in text


def test_merge_joins_libraries_and_rejects_two_versions_of_one():
    reports = {"1": make_library_report(vision="1"), "2": make_library_report(audio="2")}
    assert merge_reports(reports).targets[0].libraries == {"audio": "2", "vision": "1"}
    with pytest.raises(UsageError, match="has vision 1 and 3 has vision 3"):
        merge_reports(reports | {"3": make_library_report(vision="3")})


def test_constraints_survive_a_merge_and_stay_text():
    constrained = replace(PASSED, constraints={UNSAFE_TEXT: "not checked"})
    merged = merge_reports({"1": make_report(PASSED), "2": make_report(constrained)})
    outputs = render_outputs(merged)
    assert "<img" not in outputs["html"]
    assert f"Constraints of mine::a\n  {ESCAPED_TEXT}  not checked" in outputs["terminal"]


def test_validation_failures_are_listed_last_and_counted_apart():
    report = make_report(
        *(
            make_result(rule, "failed", subject=subject, failures=[make_failure(input=text)])
            for rule, subject, text in (
                (VALIDATION_RULE_ID, "mine::a", "unchecked_input"),
                ("ops.layout", "mine::b", "strided_input"),
            )
        )
    )
    outputs = render_outputs(report)
    for text in outputs.values():
        assert text.index("strided_input") < text.index("unchecked_input")
    assert "1 new failure on valid calls, 1 new failure on invalid calls" in outputs["terminal"]


def test_rule_that_was_not_reached_neither_passes_nor_mends():
    not_reached = replace(
        PASSED, rule="ops.trace", status="unexercised", reason=NOT_REACHED_REASON, time_limited=True
    )
    report = make_report(PASSED, not_reached)
    outputs = render_outputs(report)
    assert all("not reached" in text for text in outputs.values())
    assert "INCOMPLETE: 1 operator partly checked ·" in outputs["terminal"]
    assert "<failure" in outputs["junit"]
    failed = make_result("ops.trace", "failed", subject="mine::a", failures=[make_failure()])
    report_diff = compare_reports(make_report(PASSED, failed), report)
    assert (report_diff.changes, report_diff.exit_code) == ([], 2)
