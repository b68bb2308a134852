"""Worker isolation: crashes, hangs, memory limits, adapter errors and interrupts."""

import json
import os
import signal
import subprocess
import sys

import pytest
from runner_helpers import list_live_processes, wait_until
from soak import IS_SOAK_RUN, soak_only

PARSE_RULE_OPTIONS = ("--rule", "schema.parse-agrees")
OTHER_RULE_OPTIONS = ("--rule", "dispatch.newest-kernel-wins")


def override_parse_for_dicts(action):
    """Return the source of a `parse` method that runs `action` for each schema with a Dict."""
    return (
        f"def parse(self, text):\n    if 'Dict' in text: {action}\n    return super().parse(text)"
    )


CRASHES = [
    ("os.kill(os.getpid(), signal.SIGSEGV)", "Segmentation fault"),
    ("print('bad dict', flush=True); os.abort()", "bad dict"),
    ("sys.exit(0)", "exited with status 0"),
    ("os._exit(7)", "exited with status 7"),
]
# Hypothesis is slow to import in each new worker, so only `make soak` runs it on every crash.
HYPOTHESIS_CRASHES = CRASHES if IS_SOAK_RUN else CRASHES[:1]


@pytest.mark.parametrize(
    ("engine", "action", "expected_message"),
    [("fast", *crash) for crash in CRASHES]
    + [("hypothesis", *crash) for crash in HYPOTHESIS_CRASHES],
)
def test_crash_is_shrunk_and_other_rules_run(check, adapter, action, expected_message, engine):
    run = check(
        adapter(override_parse_for_dicts(action)),
        *PARSE_RULE_OPTIONS,
        *OTHER_RULE_OPTIONS,
        "--cases",
        200,
        "--engine",
        engine,
    )
    assert run.exit_code == 1
    failure = run.failures[0]
    assert failure["kind"] == "crash"
    assert expected_message in failure["actual"]
    assert len(failure["input"]) <= len("f(*, Dict(Tensor, Tensor) a) -> ()")
    assert run.results["dispatch.newest-kernel-wins"]["status"] == "passed"
    assert not list_live_processes(run.directory)


@soak_only
def test_hang_is_shrunk_and_other_rules_run(check, adapter):
    run = check(
        adapter(override_parse_for_dicts("time.sleep(1000)")),
        *PARSE_RULE_OPTIONS,
        *OTHER_RULE_OPTIONS,
        "--timeout",
        0.1,
    )
    (failure,) = run.failures
    assert (run.exit_code, failure["kind"]) == (1, "hang")
    assert failure["features"] == ["argument-or-result", "container", "dict"]
    assert run.results["schema.parse-agrees"]["cases"] > 8000
    assert run.results["dispatch.newest-kernel-wins"]["status"] == "passed"


def test_excessive_memory_use_is_a_crash(check, adapter):
    allocation = "[bytearray(b'x') * 2**24 for _ in range(200)]; time.sleep(5)"
    run = check(
        adapter(override_parse_for_dicts(allocation)),
        *PARSE_RULE_OPTIONS,
        "--cases",
        60,
        "--memory",
        150,
        "--timeout",
        5,
    )
    assert {(failure["kind"], failure["actual"]) for failure in run.failures} == {
        ("crash", "used more than 150 MB")
    }


def test_warm_up_is_not_a_hang(check, adapter):
    sleep_once = "self.warm = getattr(self, 'warm', None) or time.sleep(1) or True"
    target = adapter(override_parse_for_dicts(sleep_once), preamble="time.sleep(1)")
    run = check(target, *PARSE_RULE_OPTIONS, "--timeout", 0.2)
    assert (run.exit_code, run.results["schema.parse-agrees"]["cases"]) == (0, 10_000)


def test_garbage_on_any_descriptor_has_no_effect(check, adapter):
    write_garbage = (
        "[os.write(fd, b'\\xff\\x1b[2J{' * 9000) for fd in (1, 2)]; os.closerange(3, 100)"
    )
    run = check(
        adapter(override_parse_for_dicts(write_garbage), preamble="print('noise')"),
        *PARSE_RULE_OPTIONS,
        "--cases",
        500,
    )
    assert (run.exit_code, run.stderr) == (0, "")
    assert "noise" not in run.stdout and "\x1b" not in run.stdout


def test_stateful_failure_includes_the_earlier_cases(check, cli, adapter, python):
    target = adapter(
        "corrupted = False\n"
        "def parse(self, text):\n"
        "    if self.corrupted and 'Device' in text: raise RefusedError('corrupted')\n"
        "    fields = super().parse(text)\n"
        "    self.corrupted |= 'Future' in text\n"
        "    return fields"
    )
    run = check(target, *PARSE_RULE_OPTIONS, "--cases", 300)
    failure = run.failures[0]
    assert "Device" in failure["input"]
    assert ["Future" in case["text"] for case in failure["earlier"]] == [True]
    assert "only after earlier cases" in run.stdout
    assert cli("replay", "report.json", target).exit_code == 1
    assert "AssertionError" in python("-c", failure["repro"]).stderr


def test_thread_started_at_import_runs_in_the_worker(check, adapter):
    pool = "from concurrent.futures import ThreadPoolExecutor\npool = ThreadPoolExecutor(1)\n"
    target = adapter(
        "def parse(self, text): return pool.submit(super().parse, text).result()",
        preamble=pool + "pool.submit(int).result()",
    )
    assert check(target, *PARSE_RULE_OPTIONS, "--cases", 100).exit_code == 0


def test_adapter_error_names_its_file_and_line(check, adapter):
    run = check(
        adapter(override_parse_for_dicts("{}['missing']")),
        *PARSE_RULE_OPTIONS,
        *OTHER_RULE_OPTIONS,
        "--cases",
        300,
    )
    result = run.results["schema.parse-agrees"]
    assert (run.exit_code, result["status"], result["failures"]) == (2, "error", [])
    assert "KeyError: 'missing'" in result["reason"] and "mine.py, line 8" in result["reason"]
    assert run.results["dispatch.newest-kernel-wins"]["status"] == "passed"


@pytest.mark.parametrize(
    ("body", "preamble", "expected_message"),
    [
        ("", "import no_such_runtime", "No module named 'no_such_runtime'"),
        ("", "os.abort()", "Aborted"),
        ("", "sys.exit(3)", "SystemExit"),
        ("", "def broken(:", "SyntaxError"),
        ("def __init__(self): raise OSError('no device')", "", "no device"),
        ("def __init__(self): os.abort()", "", "Aborted"),
    ],
)
def test_target_that_cannot_be_loaded_exits_2(cli, adapter, body, preamble, expected_message):
    run = cli("run", adapter(body, preamble))
    assert run.exit_code == 2
    assert expected_message in run.stderr and run.stderr.count("\n") == 1
    assert not list_live_processes(run.directory)


def start_blocked_run(tmp_path, adapter):
    """Start a run, and wait until one rule has finished and a worker and its child block."""
    blocking_code = (
        "subprocess.Popen(['sleep', '99']); open('blocked', 'w').close(); time.sleep(99)"
    )
    target = adapter(f"def infer(self, kernel): {blocking_code}", preamble="import subprocess")
    rules = ["--rule", "schema.parse-examples", "--rule", "schema.inference-*", "-j", "1"]
    command = ["run", target, *rules, "--timeout", "99", "--json", "report.json"]
    process = subprocess.Popen(
        [sys.executable, "-m", "opconform", *command],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_until((tmp_path / "blocked").exists)
    return process


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupt_leaves_a_valid_report_and_no_process(tmp_path, adapter, signal_number):
    process = start_blocked_run(tmp_path, adapter)
    os.killpg(process.pid, signal_number)
    output = process.communicate(timeout=30)[0].decode()
    assert process.returncode == 130
    assert "INTERRUPTED" in output and "Traceback" not in output
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["interrupted"]
    assert [(result["rule"], result["status"]) for result in report["results"]] == [
        ("schema.parse-examples", "passed")
    ]
    assert not list_live_processes(tmp_path)


def test_workers_exit_when_the_run_is_killed(tmp_path, adapter):
    process = start_blocked_run(tmp_path, adapter)
    process.kill()
    process.communicate()
    wait_until(lambda: not list_live_processes(tmp_path))


def test_reproducer_of_a_clean_exit_still_fails(check, adapter, python):
    run = check(
        adapter(override_parse_for_dicts("os._exit(0)")), *PARSE_RULE_OPTIONS, "--cases", 100
    )
    assert "exited with status 0" in python("-c", run.failures[0]["repro"]).stderr


def test_replay_fails_when_an_earlier_case_crashes(check, cli, adapter):
    counting = "calls = 0\ndef parse(self, text):\n    self.calls += 1\n"
    crashing = counting + "    if self.calls == {}: os.abort()\n    return super().parse(text)"
    assert check(adapter(crashing.format(4)), *PARSE_RULE_OPTIONS, "--cases", 5).failures[0][
        "earlier"
    ]
    assert cli("replay", "report.json", adapter(crashing.format(1))).exit_code == 1


def test_leak_is_a_crash_that_needs_earlier_cases(check, adapter):
    leak = "def parse(self, text): leaked.append(b'x' * 2**17); return super().parse(text)"
    run = check(adapter(leak, "leaked = []"), *PARSE_RULE_OPTIONS, "--memory", 100, "--cases", 1500)
    assert (run.exit_code, run.failures[0]["actual"]) == (1, "used more than 100 MB")
    assert run.failures[0]["earlier"]


@pytest.mark.parametrize("engine", ["fast", "hypothesis"])
@pytest.mark.parametrize(
    ("action", "kind"), [("time.sleep(1000)", "hang"), ("os.abort()", "crash")]
)
def test_failure_that_happens_once_is_intermittent(check, adapter, action, kind, engine):
    fail_once = f"os.path.exists('seen') or (open('seen', 'w').close(), {action})"
    options = "--cases", 200, "--timeout", 0.1, "--engine", engine
    run = check(adapter(override_parse_for_dicts(fail_once)), *PARSE_RULE_OPTIONS, *options)
    assert (
        run.exit_code,
        [(failure["kind"], failure["intermittent"]) for failure in run.failures],
    ) == (
        1,
        [(kind, True)],
    )


def test_intermittent_baseline_entry_is_not_removed_after_one_pass(check, adapter, tmp_path):
    target = adapter(
        override_parse_for_dicts(
            "os.path.exists('seen') or (open('seen', 'w').close(), os.abort())"
        )
    )
    options = *PARSE_RULE_OPTIONS, "--cases", 50, "--baseline", "known.json", "--update-baseline"
    check(target, *options)
    assert "Mended" not in check(target, *options).stdout
    assert '"intermittent": true' in (tmp_path / "known.json").read_text()


@pytest.mark.parametrize(("period", "status"), [(2, "passed"), (100, "unexercised")])
def test_discards_are_counted_and_too_many_are_unexercised(check, adapter, period, status):
    target = adapter(
        "def parse(self, text):\n"
        f"    if next(calls) % {period}: raise UnexercisedError('no backend')\n"
        "    return super().parse(text)",
        preamble="from opconform import UnexercisedError\ncalls = iter(range(1000))",
    )
    result = check(target, *PARSE_RULE_OPTIONS, "--cases", 200).results["schema.parse-agrees"]
    assert (result["status"], result["cases"]) == (status, 200 // period)
    assert result["discarded"] == {"no backend": 200 - 200 // period}


def test_native_thread_and_memory_from_the_import_are_leaked(check, adapter):
    preamble = (
        "import _thread, queue\n"
        "weights, requests, replies = b'x' * 2**28, queue.SimpleQueue(), queue.SimpleQueue()\n"
        "_thread.start_new_thread(lambda: [replies.put(x) for x in iter(requests.get, None)], ())"
    )
    body = "def parse(self, text): requests.put(text); return super().parse(replies.get())"
    options = "--cases", 2000, "--memory", 100, "--timeout", 0.1
    assert check(adapter(body, preamble), *PARSE_RULE_OPTIONS, *options).exit_code == 0
