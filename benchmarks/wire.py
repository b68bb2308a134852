"""Times the wire protocol and the pytest plugin, and compares served with in-process targets."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean, median
from time import perf_counter

import opconform
from opconform.adapters.wire.target import WireTarget
from opconform.fuzz.cases import GeneratedCases
from opconform.runner.rule_registry import get_target_rules

PEER_SOURCE = Path(__file__).parents[1] / "examples/peer.cpp"
# Unlike the target name `reference`, the class name also selects the differential rules.
REFERENCE_ADAPTER = "opconform.adapters.reference:ReferenceTarget"
PYTEST_RUN_COUNT = 21


def measure_throughput(directory):
    """Print the cases per second of the generated tensor rules on the C++ example server."""
    executable = directory / "peer"
    subprocess.run(["c++", "-O2", "-std=c++17", PEER_SOURCE, "-o", executable], check=True)
    rules = get_target_rules()
    for case_count in (None, 100_000):
        report = opconform.run(
            f"exec:{executable}", rule="tensor.*", jobs=1, seed=1234, cases=case_count
        )
        rates = [
            result.cases / result.seconds
            for result in report.results
            if result.cases and isinstance(rules[result.rule].cases, GeneratedCases)
        ]
        mean_rate, min_rate = geometric_mean(rates), min(rates)
        print(f"cases={case_count}: {mean_rate:,.0f} a second; the lowest rule {min_rate:,.0f}")


def time_pytest_ms(directory, *flags):
    start_time = perf_counter()
    command = [sys.executable, "-m", "pytest", *flags]
    subprocess.run(command, cwd=directory, capture_output=True, check=True)
    return 1000 * (perf_counter() - start_time)


def measure_plugin_overhead(directory):
    (directory / "test_unrelated.py").write_text("def test_sum(): assert 1 + 1 == 2\n")
    enabled_ms, disabled_ms = [], []
    for _ in range(PYTEST_RUN_COUNT):
        enabled_ms.append(time_pytest_ms(directory))
        disabled_ms.append(time_pytest_ms(directory, "-p", "no:opconform"))
    print(
        f"an unrelated pytest run: {median(enabled_ms):.0f} ms with the plugin, "
        f"{median(disabled_ms):.0f} ms without"
    )


def compare_statuses(_directory):
    """Print the rules whose status differs between a served target and the same one in-process."""
    local_only_reasons = WireTarget.unavailable_methods.values()
    for name, direct_target in ("reference", REFERENCE_ADAPTER), ("torch", "torch"):
        start_time = perf_counter()
        served_target = f"exec:{sys.executable} -m opconform serve {name}"
        served_results = opconform.run(served_target, baseline="builtin").results
        seconds = perf_counter() - start_time
        direct_results = opconform.run(direct_target, baseline="builtin").results
        mismatches = [
            (served.rule, served.status, direct.status, served.reason)
            for served, direct in zip(served_results, direct_results, strict=True)
            if served.status != direct.status and served.reason not in local_only_reasons
        ]
        rule_count = len(direct_results)
        print(f"{name}: {rule_count} rules, {seconds:.0f} s served, differing: {mismatches}")


PARTS = {
    "speed": measure_throughput,
    "plugin": measure_plugin_overhead,
    "statuses": compare_statuses,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    with tempfile.TemporaryDirectory() as directory:
        for part in parser.parse_args().parts:
            PARTS[part](Path(directory))


if __name__ == "__main__":
    main()
