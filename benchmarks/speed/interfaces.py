"""Measures the wall time of the same cases on the reference, through each interface."""

import shlex
import sys
from collections import Counter
from statistics import mean, median

from commands import OPCONFORM, REPORT_FILE_NAME, time_command
from tables import group_by_suite, print_table

import opconform
from opconform.fuzz.cases import GeneratedCases

PYTEST = [sys.executable, "-m", "pytest", "-q"]
SERVED_TARGET = f"exec:{shlex.quote(OPCONFORM)} serve reference"


def build_commands(rules, seed, scale):
    """Return each interface's command for `rules`, with `scale` times the default case count."""
    settings = {"seed": seed, "json": REPORT_FILE_NAME}
    if scale != 1:
        # `--cases` is one number for all rules, so scale the suite's total.
        case_counts = [
            rule.default_case_count for rule in rules if isinstance(rule.cases, GeneratedCases)
        ]
        settings["cases"] = round(scale * mean(case_counts or [1]))
    rule_ids = [rule.id for rule in rules]
    options = [*settings.items(), *(("rule", rule_id) for rule_id in rule_ids)]
    cli_flags = [f"--{name}={value}" for name, value in options]
    pytest_flags = [f"--opconform-{name}={value}" for name, value in options]
    pytest_command = [*PYTEST, "--pyargs", "opconform.conformance", *pytest_flags]
    script = f"import opconform; exit(opconform.run(rule={rule_ids}, **{settings}).exit_code)"
    return {
        "command line": [OPCONFORM, "run", *cli_flags],
        "pytest": pytest_command,
        "pytest -n 2": [*pytest_command, "-n2"],
        "library": [sys.executable, "-c", script],
        "wire": [OPCONFORM, "run", SERVED_TARGET, *cli_flags],
    }


def time_interfaces(rules, seed, scale):
    """Return the case count, which must be equal for all interfaces, and the seconds of each."""
    case_counts = set()
    seconds = {}
    for interface, command in build_commands(rules, seed, scale).items():
        seconds[interface], case_count = time_command(command)
        case_counts.add(case_count)
    assert len(case_counts) == 1, f"the interfaces ran different case counts: {case_counts}"
    return case_counts.pop(), seconds


def run_benchmark(rules, options):
    # The target `reference` skips differential rules, so exclude them for the wire too.
    # The rules that pass Python objects, such as DLPack capsules, cannot run on the wire.
    served_results = opconform.run(SERVED_TARGET, rule=[rule.id for rule in rules], cases=1).results
    served_ids = {result.rule for result in served_results if result.status != "unsupported"}
    rules = [rule for rule in rules if rule.kind != "agreement" and rule.id in served_ids]
    rules_by_suite = group_by_suite(rules, get_rule=lambda rule: rule)
    first_suite_rules = next(iter(rules_by_suite.values()))
    time_interfaces(first_suite_rules[-1:], options.seed, scale=1)  # fills the bytecode cache
    startup_seconds = {
        interface: median(time_command([*PYTEST, *flags])[0] for _ in range(options.repeats))
        for interface, flags in {"pytest": [], "pytest -n 2": ["-n2"]}.items()
    }
    total_startup_seconds = {
        interface: len(rules_by_suite) * seconds for interface, seconds in startup_seconds.items()
    }
    table = []
    for scale in options.scale:
        total_seconds = Counter()
        total_case_count = 0
        for suite, suite_rules in rules_by_suite.items():
            case_count, seconds = time_interfaces(suite_rules, options.seed, scale)
            table.append(_format_row(suite, scale, case_count, seconds, startup_seconds))
            total_seconds.update(seconds)
            total_case_count += case_count
        table.append(
            _format_row("sum", scale, total_case_count, total_seconds, total_startup_seconds)
        )
    overhead_columns = [f"{interface} over the command line" for interface in startup_seconds]
    header = ["suite", "size", "cases", *total_seconds, *overhead_columns]
    print_table([*header, "wire over the command line"], table)
    print_table(
        ["one empty test", "seconds"],
        [[interface, f"{seconds:.2f}"] for interface, seconds in startup_seconds.items()],
    )


def _format_row(label, scale, case_count, seconds, startup_seconds):
    durations = [f"{duration:.2f}" for duration in seconds.values()]
    overheads = [
        f"{(seconds[interface] - startup) / seconds['command line'] - 1:+.0%}"
        for interface, startup in startup_seconds.items()
    ]
    wire_ratio = seconds["wire"] / seconds["command line"]
    return [label, f"{scale}x", f"{case_count:,}", *durations, *overheads, f"{wire_ratio:.1f}"]
