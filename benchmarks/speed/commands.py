"""Measures the wall time of a command."""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from opconform.reports.files import read_report

OPCONFORM = str(Path(sys.executable).with_name("opconform"))
REPORT_FILE_NAME = "report.json"
# Enable the bytecode cache, as in an installed package, so that compilation is not timed.
ENVIRONMENT = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}


def time_command(command):
    """Return the seconds that `command` takes, and the case count of its report, or 0."""
    with TemporaryDirectory() as directory:
        Path(directory, "test_nothing.py").write_text("def test_nothing(): pass\n")
        start_time = perf_counter()
        process = subprocess.run(
            command, cwd=directory, env=ENVIRONMENT, capture_output=True, text=True
        )
        seconds = perf_counter() - start_time
        assert process.returncode == 0, process.stdout + process.stderr
        return seconds, count_report_cases(Path(directory, REPORT_FILE_NAME))


def count_report_cases(path):
    return sum(result.cases for result in read_report(path).results) if path.exists() else 0
