"""Files that commit ac6b9c2 wrote still open and have the same meaning.

`stored/format_1/write_fixtures.sh` shows how they were written. Do not regenerate them.
"""

import json
import shutil
from pathlib import Path

import msgspec
import pytest
from paths import TESTS_DIRECTORY
from report_helpers import FORMATS
from runner_helpers import invoke_cli

from opconform.conformance.methods import Dialects
from opconform.fuzz.operators.calls import Call
from opconform.reports.baseline import read_baseline, write_baseline
from opconform.reports.files import read_report
from opconform.runner.rule_registry import get_all_rules

ADAPTER = "faulty_adapter:FaultyAdapter"
BASELINES = ["rules_baseline.json", "operators_baseline.json"]


@pytest.fixture(autouse=True)
def _copy_fixtures(tmp_path, monkeypatch):
    shutil.copytree(TESTS_DIRECTORY / "stored/format_1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def read_json(name):
    return json.loads(Path(name).read_text())


def assert_round_trip(case, case_type):
    """Compare as JSON text, because in Python -0.0 == 0.0 and 1 == True."""
    encoded = msgspec.json.encode(msgspec.convert(case, case_type))
    assert json.dumps(json.loads(encoded)) == json.dumps(case)


def list_failures(report_name):
    """Return the rule, the signature and the case of each failure in the report.

    The features of a crash are omitted, because they now also include its site and its trigger.
    """
    failures = []
    for result in read_report(report_name).results:
        for failure in result.failures:
            features = [] if failure.kind == "crash" else sorted(failure.features)
            signature = failure.kind, failure.what, features
            failures.append((result.title, signature, json.dumps(failure.case)))
    return sorted(failures)


def get_rule_flags():
    return [f"--rule={result.rule}" for result in read_report("rules_report.json").results]


@pytest.mark.parametrize("name", ["rules_report.json", "operators_report.json"])
def test_report_renders_in_every_format(name):
    outcome = invoke_cli("report", name, *(f"--{suffix}=out.{suffix}" for suffix in FORMATS))
    assert outcome.exit_code == 1 and "FAILED: 9 new failures" in outcome.output
    stored_results = read_json(name)["results"]
    for stored, written in zip(stored_results, read_json("out.json")["results"], strict=True):
        for field in stored.keys() - {"failures", "shards"}:
            assert written[field] == stored[field]
        for expected, actual in zip(stored["failures"], written["failures"], strict=True):
            assert expected.items() <= actual.items()
    assert Path("out.html").read_text().count("<article") == 9
    assert Path("out.markdown").read_text().count("<summary>Reproducer") == 9
    failed_count = sum(result["status"] == "failed" for result in stored_results)
    assert Path("out.junit").read_text().count("<failure") == failed_count
    assert "no change" in invoke_cli("diff", name, "out.json").output


def test_replay_reproduces_the_failures_of_a_report():
    assert invoke_cli("replay", "rules_report.json", ADAPTER, "--json=new.json").exit_code == 1
    assert list_failures("new.json") == list_failures("rules_report.json")
    outcome = invoke_cli("diff", "rules_report.json", "new.json")
    assert outcome.exit_code == 0 and "no change" in outcome.output


def test_generic_reproducer_still_runs(python):
    results = {result.rule: result for result in read_report("rules_report.json").results}
    (failure,) = results["dispatch.lifecycle-agrees"].failures
    outcome = python("-c", failure.repro)
    assert outcome.exit_code == 1 and failure.actual in outcome.stderr


@pytest.mark.parametrize("name", BASELINES)
def test_baseline_and_its_cases_round_trip(name):
    baseline = read_baseline(Path(name))
    write_baseline(baseline, Path("new.json"))
    assert Path("new.json").read_text() == Path(name).read_text()
    (target,) = baseline.baselines.values()
    for title, entries in target.rules.items():
        case_type = get_all_rules()[title.split()[0]].cases.kind.case_type
        for entry in entries:
            for case in (entry.case, *entry.earlier, *entry.passing):
                assert_round_trip(case, case_type)


def test_baseline_makes_the_failures_of_rules_known():
    flags = "--cases=60", "--jobs=1", "--baseline=rules_baseline.json", "--json=new.json"
    outcome = invoke_cli("run", ADAPTER, *get_rule_flags(), *flags)
    assert outcome.exit_code == 0 and "OK: 9 known failures" in outcome.output
    assert list_failures("new.json") == list_failures("rules_report.json")


def test_baseline_makes_the_failures_of_operators_known_and_recording_opens():
    sources = "faulty_operators", "record_calls", "--examples=recording.json"
    flags = "--cases=10", "--baseline=operators_baseline.json", "--json=new.json"
    expected = list_failures("operators_report.json")
    # Rules that were added later may find new failures.
    rule_flags = [f"--rule={title.split()[0]}" for title, _, _ in expected]
    outcome = invoke_cli("ops", *sources, *rule_flags, *flags)
    assert outcome.exit_code == 0 and "OK: 9 known failures" in outcome.output, outcome.output
    assert list_failures("new.json") == expected


def test_recording_has_the_same_calls(python):
    for call in read_json("recording.json")["calls"]:
        assert_round_trip(call, Call)
    assert python("record_calls.py", "new.json").exit_code == 0
    assert Path("new.json").read_text() == Path("recording.json").read_text()


def test_export_with_the_same_seed_gives_the_same_vectors():
    outcome = invoke_cli("export", "new.jsonl", *get_rule_flags(), "--seed=7", "--cases=4")
    assert outcome.exit_code == 0
    header_line, *vectors = Path("new.jsonl").read_text().splitlines()
    stored_header_line, *stored_vectors = Path("vectors.jsonl").read_text().splitlines()
    assert vectors == stored_vectors
    # A dialect field that the stored header predates takes its default value.
    stored_header = json.loads(stored_header_line)
    dialects = msgspec.convert(stored_header["dialects"], Dialects)
    expected_header = stored_header | {"dialects": json.loads(msgspec.json.encode(dialects))}
    assert json.loads(header_line) == expected_header
