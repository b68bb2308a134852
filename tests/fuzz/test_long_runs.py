"""Runs with a time limit, and runs that are killed."""

import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter

import pytest
from test_supervision import (
    PARSE_RULE_OPTIONS,
    list_live_processes,
    override_parse_for_dicts,
    wait_until,
)

from opconform.fuzz.engine.batches import Batch, run_batch
from opconform.fuzz.engine.schedule import Job, TimedSchedule
from opconform.fuzz.engine.tasks import RuleTask
from opconform.fuzz.outcomes import Passed
from opconform.fuzz.settings import Settings
from opconform.runner.rule_registry import get_target_rules

LEAKING_PARSER = "def parse(self, text): leaked.append(b'x' * 2**15); return super().parse(text)"
COMMAND = ("-m", "opconform", "run", "mine.py", *PARSE_RULE_OPTIONS, "-j1", "--timeout=99")
PYTEST = (
    *("-m", "pytest", "--pyargs", "opconform.conformance.schema", "-p", "no:cacheprovider"),
    *("--opconform-target=mine.py", "--opconform-rule=schema.parse-agrees"),
    *("--opconform-timeout=99", "--opconform-json=report.json"),
)


def simulate_schedule(seconds_per_case):
    """Return the seconds, out of 60, that each rule of `seconds_per_case` is given."""
    settings, rules = Settings(time_limit=60), get_target_rules()
    jobs = [Job(RuleTask(rules[rule_id], settings, []), None) for rule_id in seconds_per_case]
    schedule, seconds_by_rule = TimedSchedule(jobs, settings, time.time()), Counter()
    while seconds_by_rule.total() < 60:
        job, indices, deadline, _ = item = next(schedule.work_items)
        rule = rules[job.task.name]
        while indices:
            batch = Batch(indices, settings, (), (), deadline)
            result = run_batch(rule, batch, lambda *_: Passed())
            result.statistics.seconds = result.completed_count * seconds_per_case[rule.id]
            job.task.findings.add_statistics(result.statistics)
            indices = indices[result.completed_count :]
        seconds = len(item.indices) * seconds_per_case[rule.id]
        seconds_by_rule[rule.id] += seconds
        schedule.complete_item(item, seconds)
    return [seconds_by_rule[rule_id] for rule_id in seconds_per_case]


def test_rule_that_repeats_its_cases_gets_little_time():
    repetitive_seconds, novel_seconds = simulate_schedule(
        {"dispatch.released-operator-is-gone": 0.02, "schema.parse-agrees": 0.02}
    )
    assert 0 < 2 * repetitive_seconds < novel_seconds


def test_slow_rule_gets_no_more_time_than_a_fast_one():
    slow_seconds, fast_seconds = simulate_schedule(
        {"schema.parse-agrees": 0.2, "schema.print-parses-back": 0.01}
    )
    assert slow_seconds < 2 * fast_seconds


def test_leak_is_noted_and_is_no_crash_under_a_time_limit(check, adapter):
    target = adapter(LEAKING_PARSER, "leaked = []")
    process = check(target, *PARSE_RULE_OPTIONS, "--memory=100", "--time=99", "--cases=6000")
    result = process.results["schema.parse-agrees"]
    assert (process.exit_code, result["cases"]) == (0, 6000)
    assert "it leaks" in result["reason"] and "it leaks" in process.stdout


def test_case_that_exceeds_the_memory_limit_alone_is_a_crash_under_a_time_limit(check, adapter):
    target = adapter(
        "def parse(self, text):\n"
        "    if text.count('Dict') > 1: x = b'x' * 2**27; time.sleep(5)\n"
        "    return super().parse(text)"
    )
    process = check(target, *PARSE_RULE_OPTIONS, "--memory=100", "--time=0.3", "--timeout=9")
    assert {failure["actual"] for failure in process.failures} == {"used more than 100 MB"}


@pytest.mark.parametrize("engine", ["fast", "hypothesis"])
def test_crash_that_is_detected_after_the_time_limit_is_reported(check, adapter, engine):
    target = adapter(
        "def parse(self, text):\n"
        "    open('calls', 'a').write('.')\n"
        "    if os.path.getsize('calls') == 60: time.sleep(4); os._exit(3)\n"
        "    return super().parse(text)"
    )
    process = check(target, *PARSE_RULE_OPTIONS, "--time=3", "-j1", "--engine", engine)
    assert process.exit_code == 1
    assert [failure["kind"] for failure in process.failures] == ["crash"]


def start_failing_then_hanging_run(tmp_path, adapter, *arguments):
    adapter(
        "def parse(self, text):\n"
        "    if os.path.exists('reported'): open('hanging', 'w').close(); time.sleep(99)\n"
        "    if 'Dict' in text: raise RefusedError\n"
        "    return super().parse(text)\n"
        "def repro(self, checks, what): open('reported', 'w').close(); return 'assert False'"
    )
    return subprocess.Popen(
        [sys.executable, *arguments],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )


def assert_report_has_failure(directory, is_final=False):
    wait_until(lambda: not list_live_processes(directory))
    report = json.loads((directory / "report.json").read_text())
    assert report["interrupted"]
    assert report["saved_at"] == "" if is_final else report["saved_at"].endswith(" UTC")
    assert "Dict" in report["results"][0]["failures"][0]["input"]


@pytest.mark.parametrize(
    "arguments",
    [(*COMMAND, "--json=report.json", "--markdown=/dev/stdout"), (*PYTEST, "-n1")],
    ids=["command", "xdist"],
)
def test_killed_run_leaves_its_findings(tmp_path, adapter, arguments):
    process = start_failing_then_hanging_run(tmp_path, adapter, *arguments)
    wait_until((tmp_path / "report.json").exists)
    os.killpg(process.pid, signal.SIGKILL)
    assert b"INTERRUPTED" not in process.communicate()[0]
    assert_report_has_failure(tmp_path)


def test_sigterm_under_pytest_leaves_a_report(tmp_path, adapter):
    process = start_failing_then_hanging_run(tmp_path, adapter, *PYTEST)
    wait_until((tmp_path / "hanging").exists)
    process.terminate()
    process.communicate()
    assert process.returncode == pytest.ExitCode.INTERRUPTED
    assert_report_has_failure(tmp_path, is_final=True)


def test_run_that_is_killed_with_no_result_leaves_the_earlier_report(tmp_path, adapter):
    (tmp_path / "report.json").write_text("earlier")
    adapter(
        override_parse_for_dicts("time.sleep(0.7); open('hanging', 'w').close(); time.sleep(99)")
    )
    process = subprocess.Popen([sys.executable, *COMMAND, "--json=report.json"], cwd=tmp_path)
    wait_until((tmp_path / "hanging").exists)
    process.kill()
    process.wait()
    assert (tmp_path / "report.json").read_text() == "earlier"
