"""Output files: no input is overwritten, no stale report survives, and modes are kept."""

import json
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from paths import TESTS_DIRECTORY
from runner_helpers import (
    ALLOWLIST_ADAPTER,
    assert_reports_invalidated,
    invoke_cli,
    wait_until,
    write_passing_project,
)

import opconform
from opconform.reports.files import lock_for_update, read_report
from opconform.runner.options import OUTPUT_FORMATS

STORED_REPORT = TESTS_DIRECTORY / "stored/report-1.json"
QUICK_FLAGS = ("--rule=allowlist.contains", "--cases=20", "--jobs=1")
OUTPUT_FLAGS = [f"--{name}=out.{name}" for name in OUTPUT_FORMATS]
COMMAND = (sys.executable, "-m", "opconform")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_passing_project()


def read_files():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.mark.parametrize(
    "arguments",
    [
        "run adapter.py --json=adapter.py",
        "run adapter.py:Adapter --json=missing/../adapter.py",
        "run adapter:Adapter --json=symlink",
        "run adapter.py --json=hardlink",
        "run exec:./program --json=program",
        "run adapter.py -o config=data --json=data",
        "run --json=pyproject.toml",
        "run --baseline=data --update-baseline --json=./data",
        "ops adapter --json=adapter.py",
        "ops adapter.py --examples=data --json=data",
        "ops adapter.py --json=library",
        "replay stored adapter.py --json=stored",
        "replay stored adapter.py --json=hardlink",
        "report stored --json=stored",
        "report stored --json=out.html",
    ],
)
def test_overwriting_an_input_is_rejected_before_any_change(arguments):
    Path("symlink").symlink_to("adapter.py")
    Path("hardlink").hardlink_to("adapter.py")
    Path("stored").write_bytes(STORED_REPORT.read_bytes())
    Path("library").write_bytes(b"\x7fELF")
    for name in ("program", "data", "pyproject.toml"):
        Path(name).write_text("# content\n")
    expected = read_files()
    outcome = invoke_cli(*arguments.split(), "--html=out.html")
    assert outcome.exit_code == 2 and "would overwrite" in outcome.stderr
    assert read_files() == expected


def test_hard_link_to_an_imported_module_is_not_overwritten():
    Path("main.py").write_text("import adapter\nclass Main(adapter.Adapter): pass\n")
    Path("hardlink").hardlink_to("adapter.py")
    outcome = invoke_cli("run", "main.py", *QUICK_FLAGS, "--json=hardlink")
    assert outcome.exit_code == 2 and "adapter.py" in outcome.stderr
    assert Path("hardlink").read_text() == ALLOWLIST_ADAPTER


def test_export_does_not_overwrite_source_code():
    assert invoke_cli("export", "adapter.py").exit_code == 2
    assert Path("adapter.py").read_text() == ALLOWLIST_ADAPTER


@pytest.mark.parametrize(
    "arguments",
    [
        "run no_such_module:Adapter",
        "run --cases=x",
        "run --no-such-option",
        "run --baseline=missing.json",
        "ops missing.py",
        "report missing.json",
        "replay missing.json",
    ],
)
def test_failed_command_leaves_no_passing_report(arguments):
    assert invoke_cli(*arguments.split(), *OUTPUT_FLAGS).exit_code == 2
    assert_reports_invalidated()


@pytest.mark.parametrize(
    ("table", "line"), [("opconform", "sead = 1"), ("opconform", "seed ="), ("opconfrom", "")]
)
def test_invalid_settings_leave_no_passing_report(table, line):
    outputs = "".join(f'{name} = "out.{name}"\n' for name in OUTPUT_FORMATS)
    Path("pyproject.toml").write_text(f"[tool.{table}]\n{line}\n{outputs}")
    assert invoke_cli("run").exit_code == 2
    assert_reports_invalidated()


def test_failed_python_call_leaves_no_passing_report():
    with pytest.raises(opconform.UsageError, match="cases"):
        opconform.run(cases=0, **{name: Path(f"out.{name}") for name in OUTPUT_FORMATS})
    assert_reports_invalidated()


@pytest.mark.parametrize(
    "arguments",
    [
        "run --cases=x --json=notes --html=baseline",
        "run --help --json=out.json",
        "report --json=out.json",
        "report out.json --json=out.json --no-such-option",
    ],
)
def test_invalidation_leaves_other_files_unchanged(arguments):
    Path("notes").write_text("# opconform: notes\n")
    Path("baseline").write_text('{"format": 1, "baselines": {}}')
    expected = read_files()
    invoke_cli(*arguments.split())
    assert read_files() == expected


def test_sigkill_while_loading_leaves_no_passing_report():
    Path("adapter.py").write_text("import time\nopen('loading', 'w')\ntime.sleep(60)\n")
    with subprocess.Popen([*COMMAND, "run", "adapter.py", *OUTPUT_FLAGS]) as process:
        wait_until(Path("loading").exists)
        process.kill()
    assert_reports_invalidated()


@pytest.mark.parametrize("mode", [0o600, 0o666])
def test_report_and_baseline_keep_their_modes(mode):
    Path("baseline").write_text('{"format": 1, "baselines": {}}')
    paths = [Path("baseline"), *Path().glob("out.*")]
    for path in paths:
        path.chmod(mode)
    update = "--baseline=baseline", "--update-baseline"
    assert invoke_cli("run", "adapter.py", *QUICK_FLAGS, *update, *OUTPUT_FLAGS).exit_code == 0
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {mode}
    assert not list(Path().glob(".*"))


def test_baseline_update_waits_for_a_concurrent_one():
    Path("adapter.py").write_text(f"{ALLOWLIST_ADAPTER}\nopen('loaded', 'w')\n")
    update = [
        *COMMAND,
        "run",
        "adapter.py",
        *QUICK_FLAGS,
        "--baseline=baseline",
        "--update-baseline",
    ]
    with lock_for_update(Path("baseline")):
        process = subprocess.Popen(update, stdout=subprocess.DEVNULL)
        wait_until(Path("loaded").exists)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(1)
        other = {"other": {"version": "", "rules": {}}}
        Path("baseline").write_text(json.dumps({"format": 1, "baselines": other}))
    assert process.wait() == 0
    assert set(json.loads(Path("baseline").read_text())["baselines"]) == {"mine", "other"}


@pytest.mark.parametrize(
    "arguments", ["--help", "rules", "export -", "report out.json", "serve reference"]
)
def test_stdout_write_error_is_one_line(arguments):
    read_end, write_end = os.pipe()
    os.close(read_end)
    outcome = subprocess.run(
        [*COMMAND, *arguments.split()],
        input='{"id": 1, "method": "hello", "arguments": [1]}\n',
        stdout=write_end,
        stderr=subprocess.PIPE,
        text=True,
    )
    os.close(write_end)
    assert outcome.returncode == 2
    assert outcome.stderr.count("\n") == 1 and "output: Broken pipe" in outcome.stderr


@pytest.mark.parametrize(
    ("arguments", "expected_code"),
    [
        (["-m", "opconform", "run", "adapter.py", *QUICK_FLAGS, "--json=new.json"], 130),
        (["-c", "import opconform; opconform.run('adapter.py', json='new.json')"], -signal.SIGHUP),
    ],
    ids=["command", "python"],
)
def test_sighup_writes_the_report(arguments, expected_code):
    Path("adapter.py").write_text("import time\nopen('loading', 'w')\ntime.sleep(60)\n")
    process = subprocess.Popen(
        [sys.executable, *arguments],
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    )
    wait_until(Path("loading").exists)
    process.send_signal(signal.SIGHUP)
    assert process.wait() == expected_code
    assert read_report("new.json").interrupted
