"""Discarded cases and intermittent failures in every output, and shards that do not match."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from report_helpers import (
    FORMATS,
    REPORT_WITH_EVERY_STATUS,
    UNSAFE_TEXT,
    make_failure,
    make_report,
    make_result,
)
from runner_helpers import invoke_cli

from opconform.reports.baseline import Baseline, read_baseline, write_baseline
from opconform.reports.files import read_report, write_report

ADAPTER_SOURCE = """\
class Adapter:
    name = "mine"

    def contains(self, allowlist, item):
        return item in allowlist.split(";")
"""
RUN_FLAGS = ("--rule=allowlist.contains", "--cases=20", "--jobs=1")
# From junit-10.xsd of Jenkins's xUnit plugin: required attributes, optional ones, and children.
JUNIT_ELEMENTS = {
    "testsuites": ("", "name time tests failures errors", "testsuite"),
    "testsuite": ("name tests failures errors", "time skipped", "testcase system-out system-err"),
    "testcase": ("name", "time classname", "skipped error failure system-out system-err"),
    **dict.fromkeys(("skipped", "error", "failure"), ("", "type message", "")),
    **dict.fromkeys(("system-out", "system-err"), ("", "", "")),
}


@pytest.fixture(autouse=True)
def enter_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_command(command, reports, *flags):
    for index, report in enumerate(reports):
        write_report(report, f"{index}.json")
    return invoke_cli(command, *(f"{index}.json" for index in range(len(reports))), *flags)


def render_outputs(report):
    outcome = run_command("report", [report], "-v", *(f"--{name}={name}" for name in FORMATS))
    return {name: Path(name).read_text() for name in FORMATS} | {"terminal": outcome.output}


def test_every_output_shows_discards_intermittent_failures_and_warnings():
    flaky = make_result("a.flaky", "known", failures=[make_failure(intermittent=True, known=True)])
    discarding = make_result(
        cases=50, discarded={"no sparse tensors": 731, f"rare {UNSAFE_TEXT}": 2}
    )
    outputs = render_outputs(make_report(discarding, flaky, warnings=["unused table"]))
    for name, text in outputs.items():
        rare_reason = "1 other reason" if name == "markdown" else "rare"
        for expected in ("no sparse tensors", "731", rare_reason, "intermittent", "unused table"):
            assert expected in text
        assert "\x1b" not in text


def test_terminal_summarizes_the_discards_of_many_operators():
    results = [
        make_result(subject=f"mine::f{index}", cases=900, discarded={"overflow": 1 + index})
        for index in range(200)
    ]
    output = run_command("report", [make_report(*results)]).output
    assert output.count("\n") < 15 and "(20,100 more discarded)" in output
    assert "mine::f199 on mine: 200 of 1,100 cases discarded: overflow" in output
    assert run_command("report", [make_report(*results)], "-v").output.count("overflow") == 200


def test_junit_has_only_what_the_schema_allows():
    results = (
        *REPORT_WITH_EVERY_STATUS.results,
        make_result(discarded={"reason": 1}, cases=1, seconds=1e-5),
    )
    report = make_report(*results, warnings=["warning"], interrupted=True)
    for element in ElementTree.fromstring(render_outputs(report)["junit"]).iter():
        required, optional, children = (set(names.split()) for names in JUNIT_ELEMENTS[element.tag])
        assert required <= element.attrib.keys() <= required | optional
        assert {child.tag for child in element} <= children
        assert re.fullmatch(r"\d+(\.\d{1,3})?", element.get("time", "0"))


def test_baseline_stores_the_intermittent_flag_only_if_set():
    failures = [make_failure(intermittent=True), make_failure(features=["g"])]
    baseline = Baseline(baselines={}).merge_report(
        make_report(make_result(status="failed", failures=failures))
    )
    write_baseline(baseline, Path("baseline"))
    entries = read_baseline(Path("baseline")).baselines["mine"].rules["a.rule"]
    assert [entry.intermittent for entry in entries] == [True, False]
    assert Path("baseline").read_text().count("intermittent") == 1


@pytest.mark.parametrize(("case_count", "expected"), [(1, "unexercised"), (2, "passed")])
def test_merge_sums_discards_and_sets_the_status(case_count, expected):
    first = make_report(make_result(cases=case_count, discarded={"reason": 15}), shard=(1, 2))
    second = make_report(make_result(cases=0, discarded={"reason": 15}), shard=(2, 2))
    run_command("report", [first, second, second], "--json=merged")
    (merged,) = read_report("merged").results
    assert (merged.status, merged.discarded) == (expected, {"reason": 30})


def test_small_shards_that_discard_everything_merge_as_unexercised():
    source = ADAPTER_SOURCE.replace(
        'return item in allowlist.split(";")', "raise UnexercisedError('no')"
    )
    Path("adapter.py").write_text(f"from opconform import UnexercisedError\n{source}")
    for index in (1, 2):
        invoke_cli("run", "adapter.py", *RUN_FLAGS, f"--shard={index}/2", f"--json={index}")
    assert invoke_cli("report", "1", "2", "--json=merged").exit_code == 1
    (merged,) = read_report("merged").results
    assert (merged.status, merged.discarded) == ("unexercised", {"no": 20})


def test_shards_merge_across_checkouts_but_not_across_configurations(tmp_path, monkeypatch):
    def run_shard(checkout, index, *arguments):
        directory = tmp_path / checkout
        directory.mkdir(exist_ok=True)
        monkeypatch.chdir(directory)
        for name in ("adapter.py", "other.py"):
            Path(name).write_text(f"{ADAPTER_SOURCE}\n    def __init__(self, **options): pass\n")
        expanded_arguments = [argument.format(directory) for argument in arguments]
        assert (
            invoke_cli(
                "run", *expanded_arguments, *RUN_FLAGS, f"--shard={index}/2", "--json=shard"
            ).exit_code
            == 0
        )
        return directory / "shard"

    arguments = "{}/adapter.py", "-oroot={}/build", "-okey=secret"
    first = run_shard("first", 1, *arguments)
    assert "secret" not in json.dumps(json.loads(first.read_text()))
    assert invoke_cli("report", first, run_shard("second", 2, *arguments)).exit_code == 0
    for changed in (*arguments, "-okey=x"), (*arguments, "--time=9"), ("other.py", *arguments[1:]):
        outcome = invoke_cli("report", first, run_shard("second", 2, *changed))
        assert outcome.exit_code == 2 and "not one run" in outcome.stderr


@pytest.mark.parametrize(
    ("new", "expected_code"),
    [
        (make_report(make_result()), 1),
        (make_report(make_result(), make_result(target="other"), interrupted=True), 2),
        (make_report(make_result(), make_result(target="other"), shard=(1, 2)), 2),
        (make_report(make_result(), make_result(target="other"), make_result(target="third")), 0),
    ],
)
def test_diff_fails_if_the_new_report_checks_less(new, expected_code):
    old = make_report(make_result(), make_result(target="other"))
    assert run_command("diff", [old, new]).exit_code == expected_code
