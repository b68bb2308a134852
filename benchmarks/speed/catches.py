"""Measures the CPU time that each engine needs to detect each injected fault."""

import math
import sys
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean, median
from tempfile import TemporaryDirectory
from time import process_time
from typing import NamedTuple

import engines
import guided
from tables import group_by_suite, print_table

from opconform.fuzz.cases import GeneratedCases
from opconform.fuzz.outcomes import Failed, Passed, evaluate_case
from opconform.fuzz.rule import Rule

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests"))
from injected_faults.reference_faults import FAULTS, ChangedReference

ENGINE_NAMES = ("`fast`", "Hypothesis", "Atheris")
_WARM_UP_CASE_COUNT = 20


class DetectionTimes(NamedTuple):
    fault_name: str
    rule: Rule
    seconds_by_seed: list[list[float]]
    """For each engine, the detection time with each seed. It is infinite after a timeout."""

    @property
    def median_seconds(self):
        """The median detection time of each engine."""
        return [median(seconds) for seconds in self.seconds_by_seed]


def time_first_failure(exit_with_result, engine, rule, target, seed, timeout):
    """Return the CPU seconds from the first draw to the first failure, or infinity on timeout."""

    def run_warm_up_case(case, _index):
        evaluate_case(rule, target, case)
        return Passed()  # report a pass, so that a failure does not end the warm-up

    # Exclude the page faults of the new process, which are start-up time.
    is_hypothesis = engine is engines.run_hypothesis_engine
    warm_up_engine = engine if is_hypothesis else engines.run_fast_engine
    warm_up_engine(rule, run_warm_up_case, -1, _WARM_UP_CASE_COUNT)
    start_time = None

    def generate_case(source):
        nonlocal start_time
        start_time = start_time or process_time()
        return rule.cases.generate_case(source)

    def run_case(case, _index):
        outcome = evaluate_case(rule, target, case)
        seconds = process_time() - start_time
        if seconds > timeout:
            exit_with_result(math.inf)
        if type(outcome) is Failed:
            exit_with_result(seconds)
        return outcome

    timed_rule = replace(rule, cases=GeneratedCases(rule.cases.kind, generate_case))
    engine(timed_rule, run_case, seed, 10**9)
    return math.inf


def measure_fault(_exit_with_result, fault_name, rule, generator_functions, options):
    """Return the detection times of `fault_name`, by engine and then by seed."""
    target = ChangedReference(fault_name)
    target_functions = guided.list_functions("changed_reference")
    engines.warm_up_hypothesis()

    def measure_engine(engine):
        return [
            engines.call_in_fork(time_first_failure, engine, rule, target, seed, options.cap)
            for seed in range(options.seed, options.seed + options.repeats)
        ]

    fast_seconds = measure_engine(engines.run_fast_engine)
    hypothesis_seconds = measure_engine(engines.run_hypothesis_engine)
    guided.instrument_functions([*generator_functions, *target_functions])
    with TemporaryDirectory() as directory:
        return [fast_seconds, hypothesis_seconds, measure_engine(guided.create_engine(directory))]


def run_benchmark(rules, options):
    generated_rules = {rule.id: rule for rule in rules if isinstance(rule.cases, GeneratedCases)}
    generator_functions = guided.list_functions("opconform.fuzz.generators")
    # Fill the instrumentation cache once, so that every fork inherits it.
    for function in (*generator_functions, *guided.list_functions("opconform.reference_impl")):
        guided.instrument_code(function.__code__)
    engines.warm_up_hypothesis()
    rows = []
    for name, fault in FAULTS.items():
        rule_ids = [rule_id for rule_id in fault.caught_by.split() if rule_id in generated_rules]
        if rule_ids:
            rule = generated_rules[rule_ids[0]]
            seconds = engines.call_in_fork(measure_fault, name, rule, generator_functions, options)
            rows.append(DetectionTimes(name, rule, seconds))
    rows.sort(key=lambda row: rules.index(row.rule))
    if options.verbose:
        print_table(
            ["fault", "rule", *(f"{name}, ms" for name in ENGINE_NAMES)],
            [
                [row.fault_name, f"`{row.rule.id}`", *map(_format_ms, row.median_seconds)]
                for row in rows
            ],
        )
    _print_medians(group_by_suite(rows) | {"all": rows})
    _print_misses(rows, options.cap)


def _print_medians(rows_by_suite):
    table = []
    for suite, rows in rows_by_suite.items():
        medians = [
            median(row.median_seconds[index] for row in rows) for index in range(len(ENGINE_NAMES))
        ]
        ratios = [f"{seconds / medians[0]:.1f}" for seconds in medians[1:]]
        table.append([suite, str(len(rows)), *map(_format_ms, medians), *ratios])
    time_columns = [f"{name}, ms" for name in ENGINE_NAMES]
    ratio_columns = [f"times sooner than {name}" for name in ENGINE_NAMES[1:]]
    print_table(["suite", "faults", *time_columns, *ratio_columns], table)


def _print_misses(rows, timeout):
    table = []
    for index, engine_name in enumerate(ENGINE_NAMES):
        miss_count = sum(row.median_seconds[index] > timeout for row in rows)
        ratio = geometric_mean(
            min(row.median_seconds[index], timeout) / min(row.median_seconds[0], timeout)
            for row in rows
        )
        # The faults that this engine detects with any seed, and that `fast` misses with most seeds.
        exclusive_faults = [
            row.fault_name
            for row in rows
            if min(row.seconds_by_seed[index]) <= timeout < row.median_seconds[0]
        ]
        exclusive_cell = "" if index == 0 else ", ".join(exclusive_faults) or "none"
        table.append([engine_name, str(miss_count), exclusive_cell, f"{ratio:.1f}"])
    header = ["engine", "faults missed", "caught, and missed by `fast`"]
    print_table([*header, "time against `fast`, geometric mean"], table)


def _format_ms(seconds):
    return "missed" if seconds == math.inf else f"{1000 * seconds:.2f}"
