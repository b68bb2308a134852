"""Measures the wall time and peak memory of a complete run on each real runtime."""

import subprocess
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import psutil
from commands import ENVIRONMENT, OPCONFORM, REPORT_FILE_NAME, count_report_cases
from tables import print_table

import opconform

RUN_ARGUMENTS = (
    "numpy",
    "executorch",
    "executorch -o sanitize=1",
    "executorch --rule tensor.* --cases 100000",
    "onnx onnxruntime",
    "torch",
    "torch --baseline builtin",
)


def run_benchmark(_rules, options):
    # Compile the shims before timing.
    opconform.run("torch", rule=["*legacy-warns", "tensor.examples", "allowlist.list-*"])
    opconform.run("executorch", rule="tensor.examples", option="sanitize=1")
    command = [OPCONFORM, "run", f"--seed={options.seed}", f"--json={REPORT_FILE_NAME}"]
    table = []
    for arguments in RUN_ARGUMENTS:
        seconds, case_count, peak_rss = _measure_command([*command, *arguments.split()])
        table.append(
            [f"`{arguments}`", f"{seconds:.1f}", f"{case_count:,}", f"{peak_rss / 2**20:.0f}"]
        )
    print_table(["`opconform run`", "seconds", "cases", "MB"], table)


def _measure_command(command):
    """Return the seconds, the case count and the peak RSS of any single process of `command`."""
    with TemporaryDirectory() as directory:
        peak_rss = 0
        start_time = perf_counter()
        supervisor = psutil.Popen(
            command, cwd=directory, env=ENVIRONMENT, stdout=subprocess.DEVNULL
        )
        while supervisor.poll() is None:
            with suppress(psutil.Error):
                processes = [supervisor, *supervisor.children(recursive=True)]
                peak_rss = max(peak_rss, *(process.memory_info().rss for process in processes))
                supervisor.wait(0.05)
        seconds = perf_counter() - start_time
        assert supervisor.returncode in (0, 1), command
        return seconds, count_report_cases(Path(directory, REPORT_FILE_NAME)), peak_rss
