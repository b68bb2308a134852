"""Runs `opconform ops` on a library."""

import os
import subprocess
import sys
from tempfile import TemporaryDirectory

from environments import PROJECT_DIRECTORY


def split_arguments():
    """Return the benchmark's own command-line arguments, and those after `--`."""
    words = sys.argv[1:]
    separator_index = words.index("--") if "--" in words else len(words)
    return words[:separator_index], words[separator_index + 1 :]


def run_operators(interpreter, arguments, report_path, variables, search_path=()):
    """Run in a new directory, so that no saved state is reused, and return the exit code."""
    report_path.parent.mkdir(parents=True, exist_ok=True)
    report_path.unlink(missing_ok=True)
    python_path = os.pathsep.join(map(str, (PROJECT_DIRECTORY, *search_path)))
    with TemporaryDirectory() as directory, report_path.with_suffix(".log").open("w") as log:
        return subprocess.run(
            [interpreter, "-P", "-m", "opconform", "ops", *arguments, f"--json={report_path}"],
            cwd=directory,
            env=os.environ | variables | {"PYTHONPATH": python_path},
            stdout=log,
            stderr=subprocess.STDOUT,
        ).returncode
