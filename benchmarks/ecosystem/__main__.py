"""Measure `opconform ops`, with no examples, on five operator libraries.

Arguments after `--` are passed to `opconform ops`.
"""

import argparse
import sys
from pathlib import Path
from time import perf_counter

from environments import PROJECT_DIRECTORY, create_environment
from failure_labels import read_labels
from libraries import read_ecosystem
from running import run_operators, split_arguments
from summary import measure_report, print_details, print_table

from opconform.reports.files import read_report

DEFAULT_CASE_COUNT = 100
MIN_VALID_CALLS = 50


def parse_arguments(ecosystem):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("libraries", nargs="*", help=f"any of {', '.join(ecosystem.libraries)}; the default is all")
    add(
        "--python",
        action="append",
        default=[],
        metavar="ENVIRONMENT=PATH",
        help=f"an existing interpreter for {' or '.join(ecosystem.environments)}",
    )
    add(
        "--reports",
        type=Path,
        default=PROJECT_DIRECTORY / ".venv" / "ecosystem-reports",
        metavar="DIRECTORY",
        help="where to keep each library's report and output",
    )
    add("--summarize", action="store_true", help="summarize the existing reports, and run nothing")
    add("--cases", type=int, default=DEFAULT_CASE_COUNT, help="accepted calls for each operator")
    add("--verbose", action="store_true", help="list unexercised operators and unlabelled failures")
    words, ops_arguments = split_arguments()
    arguments = parser.parse_args(words)
    arguments.ops_arguments = [f"--cases={arguments.cases}", *ops_arguments]
    for name in arguments.libraries:
        if name not in ecosystem.libraries:
            parser.error(f"there is no library {name!r}")
    arguments.interpreters = {}
    for option in arguments.python:
        name, _, path = option.partition("=")
        if name not in ecosystem.environments or not Path(path).is_file():
            parser.error(f"--python takes an environment and an existing file, not {option!r}")
        arguments.interpreters[name] = Path(path).absolute()
    return arguments


def main():
    ecosystem = read_ecosystem()
    arguments = parse_arguments(ecosystem)
    measurements, is_complete = {}, True
    for name in arguments.libraries or ecosystem.libraries:
        library, labels = ecosystem.libraries[name], read_labels(name)
        report_path = arguments.reports.absolute() / f"{name}.json"
        if not arguments.summarize:
            interpreter = arguments.interpreters.get(library.environment) or create_environment(
                library.environment, ecosystem.environments[library.environment]
            )
            start_time = perf_counter()
            command = [*library.list_arguments(), *arguments.ops_arguments]
            exit_code = run_operators(interpreter, command, report_path, library.variables)
            seconds = perf_counter() - start_time
            print(f"{name}: exit code {exit_code} after {seconds:,.0f} s", file=sys.stderr)
            is_complete &= exit_code in (0, 1)
        if report_path.exists():
            measurements[name] = measure_report(name, read_report(report_path), labels)
        else:
            print(f"{name}: no report: see {report_path.with_suffix('.log')}", file=sys.stderr)
            is_complete = False
    if arguments.verbose:
        for measurement in measurements.values():
            print_details(measurement, MIN_VALID_CALLS)
    print_table(measurements, MIN_VALID_CALLS)
    return 0 if is_complete else 2


if __name__ == "__main__":
    sys.exit(main())
