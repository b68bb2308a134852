"""Helpers for the tests of the runner, the command line and the pytest plugin."""

import time
from pathlib import Path

import psutil
from click.testing import CliRunner

from opconform.cli import main
from opconform.reports.files import read_report
from opconform.reports.model import Report, Result, TargetInfo
from opconform.reports.render.outputs import write_outputs
from opconform.runner.options import OUTPUT_FORMATS

ALLOWLIST_ADAPTER = """\
class Adapter:
    name = "mine"

    def contains(self, allowlist, item):
        return item in allowlist.split(";")
"""
PARSE_REJECTS_DICTS = (
    "def parse(self, text):\n"
    "    if 'Dict' in text: raise RefusedError\n"
    "    return super().parse(text)"
)
WAIT_TIMEOUT_SECONDS = 60


def invoke_cli(*arguments):
    """Run the command line in this process."""
    return CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False)


def write_passing_project():
    """Write adapter.py, and a passing report in each format, to the working directory."""
    Path("adapter.py").write_text(ALLOWLIST_ADAPTER)
    result = Result(target="mine", rule="a.rule", status="passed", cases=1)
    report = Report(seed=0, targets=[TargetInfo("mine", "1", "mine")], results=[result])
    write_outputs(report, **{name: f"out.{name}" for name in OUTPUT_FORMATS})


def assert_reports_invalidated():
    assert read_report("out.json").exit_code == 130
    for name in ("junit", "html", "markdown", "sarif"):
        assert "INTERRUPTED" in Path(f"out.{name}").read_text()


def summarize_json_results(report):
    """Return the parts of the JSON `report` that do not depend on timing."""
    return [
        (
            result["rule"],
            result["status"],
            result["cases"],
            [failure["case"] for failure in result["failures"]],
        )
        for result in report["results"]
    ]


def list_live_processes(directory):
    """List the processes whose working directory is `directory`."""
    processes = psutil.process_iter(["cwd"])
    return [process for process in processes if process.info["cwd"] == str(directory)]


def wait_until(condition):
    deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
