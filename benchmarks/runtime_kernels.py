"""Measures `opconform ops` on a runtime's own kernels, against a plain loop in the same run."""

import argparse
import mmap
import resource
import tempfile
import time
from contextlib import suppress

import opconform
from opconform.adapters.backends import create_backend_factory
from opconform.adapters.operator_selection import OperatorSelection, get_namespace
from opconform.conformance.ops.buffers import execute_call
from opconform.conformance.ops.comparison import find_difference
from opconform.fuzz.operators.calls import Call
from opconform.fuzz.operators.dictionary import Dictionary
from opconform.fuzz.operators.generation import generate_call
from opconform.fuzz.operators.integers import estimate_cost
from opconform.fuzz.outcomes import CaughtCrashError
from opconform.fuzz.source import RandomSource
from opconform.fuzz.workers.forked import try_in_fork
from opconform.reports.render.shared_causes import count_findings

LOOP_SECONDS = 0.15
MAX_LOOP_WORK = 2**12
MIN_VALID_CALLS = 50


def get_cpu_seconds():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def run_plain_loop(backend, operator, counts):
    """Generate a call, execute it, and compare its result with the reference or with a rerun."""
    source, deadline = RandomSource(operator.name.encode()), time.monotonic() + LOOP_SECONDS
    while time.monotonic() < deadline:
        call = generate_call(source, operator, Dictionary())
        if estimate_cost(call)[1] > MAX_LOOP_WORK:
            continue
        counts[0] += 1
        with suppress(CaughtCrashError):
            if not (actual := execute_call(backend, call)).rejection:
                other = Call(operator.reference or operator.name, call.arguments)
                find_difference(call, execute_call(backend, other), actual)
                counts[1] += 1


def measure_plain_loop(runtime, step):
    """Return the operators, and the loop's calls, checked results and seconds. Loading is free."""
    with tempfile.TemporaryDirectory() as directory:
        factory = create_backend_factory(OperatorSelection(runtime=runtime), directory)
        create_backend = factory.import_target()
        operators = try_in_fork(lambda: create_backend().list_operators())
        operators = [item for item in operators if not item.unsupported_reason][::step]
        counts = memoryview(mmap.mmap(-1, 16)).cast("q")  # shared, so that a crash loses none
        start_time = time.monotonic()
        for operator in operators:
            try_in_fork(
                lambda operator=operator: run_plain_loop(create_backend(), operator, counts)
            )
        return operators, counts[0], counts[1], time.monotonic() - start_time


def print_coverage(report):
    searches = [item for item in report.results if item.rule == "ops.survives"]
    for namespace in sorted({get_namespace(item.subject) for item in searches}):
        results = [item for item in searches if get_namespace(item.subject) == namespace]
        runnable_count = sum(not item.operator_unsupported for item in results)
        exercised_count = sum(item.reached.get("valid", 0) >= MIN_VALID_CALLS for item in results)
        print(f"  {namespace}: {exercised_count} of {runnable_count} runnable have 50 valid calls")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runtimes", nargs="*", default=["executorch", "onnxruntime"])
    parser.add_argument("--step", type=int, default=1, help="take every STEP-th operator")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for runtime in arguments.runtimes:
        operators, loop_calls, loop_results, loop_seconds = try_in_fork(
            lambda runtime=runtime: measure_plain_loop(runtime, arguments.step)
        )
        names = [operator.name for operator in operators] if arguments.step > 1 else []
        start_time, start_cpu_seconds = time.monotonic(), get_cpu_seconds()
        report = opconform.check_operators(runtime=runtime, op=names, seed=arguments.seed)
        seconds, cpu_seconds = time.monotonic() - start_time, get_cpu_seconds() - start_cpu_seconds
        case_count = sum(result.cases for result in report.results)
        rejected_count = sum(result.reached.get("refused", 0) for result in report.results)
        print(f"{runtime}: {seconds:.0f} s, {cpu_seconds:.0f} CPU s, including loading and triage")
        print(f"  {count_findings(report.results)} findings")
        print_coverage(report)
        for label, count, loop_count in (
            ("cases", case_count, loop_calls),
            ("cases with a checked result", case_count - rejected_count, loop_results),
        ):
            rate, loop_rate = count / seconds, loop_count / loop_seconds
            print(f"  {label} per second: {rate:,.0f} / {loop_rate:,.0f} = {rate / loop_rate:.2f}")


if __name__ == "__main__":
    main()
