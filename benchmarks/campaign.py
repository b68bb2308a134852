"""Runs a long search of the installed runtimes under their baselines, and reports peak memory.

Unrecognized arguments are forwarded to `opconform run`.
"""

import argparse
import subprocess
import sys
from contextlib import suppress
from time import monotonic

import psutil

TARGETS = ("torch", "executorch", "onnx", "onnxruntime", "numpy")
PERIOD_COUNT = 6
SAMPLE_INTERVAL_SECONDS = 2


def measure_memory_mb(supervisor):
    """Return the resident memory of `supervisor`, and of its largest descendant process."""
    descendant_rss = 0
    for process in supervisor.children(recursive=True):
        with suppress(psutil.Error):
            descendant_rss = max(descendant_rss, process.memory_info().rss)
    return supervisor.memory_info().rss / 2**20, descendant_rss / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time", type=float, default=3600)
    parser.add_argument("--json", default="campaign.json")
    options, forwarded_arguments = parser.parse_known_args()
    command = [sys.executable, "-m", "opconform", "run", *TARGETS, "--baseline=builtin"]
    command += ["--seed=random", f"--time={options.time}", f"--json={options.json}"]

    supervisor_peaks = [0] * PERIOD_COUNT
    worker_peaks = [0] * PERIOD_COUNT
    start_time = monotonic()
    supervisor = psutil.Popen([*command, *forwarded_arguments], stdin=subprocess.DEVNULL)
    while supervisor.poll() is None:
        progress = (monotonic() - start_time) / options.time
        period = min(int(PERIOD_COUNT * progress), PERIOD_COUNT - 1)
        with suppress(psutil.Error):
            supervisor_mb, worker_mb = measure_memory_mb(supervisor)
            supervisor_peaks[period] = max(supervisor_peaks[period], supervisor_mb)
            worker_peaks[period] = max(worker_peaks[period], worker_mb)
            supervisor.wait(SAMPLE_INTERVAL_SECONDS)

    print("peak MB in each sixth of the run")
    for label, peaks in ("supervisor", supervisor_peaks), ("largest worker", worker_peaks):
        print(f"{label:16}", *(f"{peak:6.0f}" for peak in peaks))
    return supervisor.returncode


if __name__ == "__main__":
    sys.exit(main())
