"""Fixtures that run opconform in a subprocess, in the test's temporary directory."""

import contextlib
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from preloaded_servers import start_preloaded_server
from runner_helpers import invoke_cli
from soak import IS_SOAK_RUN

from opconform.fuzz.triage import reproduction
from opconform.fuzz.workers import fork_server

# A test must not depend on the calls that an earlier run has saved.
os.environ["OPCONFORM_NO_CORPUS"] = "1"
if not IS_SOAK_RUN:
    fork_server.start_server_process = start_preloaded_server


def pytest_generate_tests(metafunc):
    """Parametrize `other_seed` with OTHER_SEEDS seeds: one by default, more in `make soak`."""
    if "other_seed" in metafunc.fixturenames:
        seed_count = int(os.environ.get("OTHER_SEEDS", 1))
        metafunc.parametrize("other_seed", range(1, 1 + seed_count))


def pytest_collection_modifyitems(items):
    """Run last the tests that install the Triton interpreter, which patches PyTorch permanently."""
    items.sort(key=lambda item: "use_interpreter" in getattr(item, "fixturenames", ()))


@dataclass
class ProcessResult:
    """The output of a finished process, and the JSON report that it wrote to `directory`."""

    exit_code: int
    stdout: str
    stderr: str
    directory: Path

    @property
    def report(self):
        return json.loads((self.directory / "report.json").read_text())

    @property
    def results(self):
        return {result["rule"]: result for result in self.report["results"]}

    @property
    def failures(self):
        return [failure for result in self.results.values() for failure in result["failures"]]


def run_python(directory, *arguments, **environment):
    process = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=directory,
        capture_output=True,
        text=True,
        env=os.environ | environment,
        timeout=240,
    )
    return ProcessResult(process.returncode, process.stdout, process.stderr, directory)


def run_cli_in_process(directory, *arguments):
    """Run the `opconform` command in `directory`, with preloaded servers."""
    with contextlib.chdir(directory):
        outcome = invoke_cli(*arguments)
    return ProcessResult(outcome.exit_code, outcome.stdout, outcome.stderr, directory)


@pytest.fixture
def use_temporary_directory(tmp_path, monkeypatch):
    """Make `tmp_path` the working directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def limit_shrinking(monkeypatch):
    """Shorten the shrinking of each failure, for a test that does not look at the shrunk case."""
    if not IS_SOAK_RUN:
        monkeypatch.setattr(reproduction, "SHRINK_SECONDS", 0.05)


@pytest.fixture
def python(tmp_path):
    """Return a function that runs Python in `tmp_path`. Keywords set environment variables."""
    return lambda *arguments, **environment: run_python(tmp_path, *arguments, **environment)


@pytest.fixture
def cli(python):
    """Return a function that runs the `opconform` command and asserts that it has no traceback."""

    def run_cli(*arguments, **environment):
        result = python("-m", "opconform", *arguments, **environment)
        assert "Traceback" not in result.stderr, result.stderr
        return result

    return run_cli


@pytest.fixture
def check(cli):
    """Return a function that runs `opconform run` and writes `report.json`."""
    return lambda *arguments, **environment: cli(
        "run", *arguments, "--json", "report.json", **environment
    )


@pytest.fixture
def adapter(tmp_path):
    """Return a function that writes an adapter module and returns its file name.

    The adapter subclasses the reference target, and `body` is the source of its class body.
    """

    def write_adapter(body, preamble="", name="mine.py"):
        (tmp_path / name).write_text(
            "import os, signal, sys, time\n"
            "from opconform import RefusedError\n"
            "from opconform.adapters.reference import ReferenceTarget\n"
            f"{preamble}\n"
            "class Mine(ReferenceTarget):\n"
            "    name = 'mine'\n" + "".join(f"    {line}\n" for line in body.splitlines())
        )
        return name

    return write_adapter
