"""Compares the wall time with one worker and with two, including start-up."""

from statistics import median

from commands import OPCONFORM, REPORT_FILE_NAME, time_command
from tables import print_table


def run_benchmark(_rules, options):
    time_command([OPCONFORM, "run", "--rule=opset.registry-examples"])  # fills the bytecode cache
    command = [OPCONFORM, "run", f"--seed={options.seed}", f"--json={REPORT_FILE_NAME}"]
    command += [f"--rule={glob}" for glob in options.rule]
    durations_by_worker_count = {1: [], 2: []}
    case_counts = set()
    for _ in range(options.repeats):
        for worker_count, durations in durations_by_worker_count.items():
            seconds, case_count = time_command([*command, f"-j{worker_count}"])
            durations.append(seconds)
            case_counts.add(case_count)
    assert len(case_counts) == 1, f"the runs have different case counts: {case_counts}"
    serial_seconds, parallel_seconds = map(median, durations_by_worker_count.values())
    speedup = serial_seconds / parallel_seconds
    row = [f"{case_count:,}", f"{serial_seconds:.2f}", f"{parallel_seconds:.2f}", f"{speedup:.2f}"]
    print_table(["cases", "one worker, s", "two workers, s", "ratio"], [row])
