"""Measures each engine's cases per CPU second on the reference, for every generated rule."""

from statistics import geometric_mean
from time import process_time
from typing import NamedTuple

import engines
from tables import group_by_suite, print_table

from opconform.adapters.reference import ReferenceTarget
from opconform.fuzz.cases import GeneratedCases, IndexedCases, encode_json
from opconform.fuzz.outcomes import Failed, evaluate_case
from opconform.fuzz.rule import Rule


class Rate(NamedTuple):
    case_count: int
    distinct_count: int
    seconds: float

    @property
    def cases_per_second(self):
        return self.case_count / self.seconds

    @property
    def distinct_per_second(self):
        return self.distinct_count / self.seconds


class RateComparison(NamedTuple):
    rule: Rule
    fast_rate: Rate
    hypothesis_rate: Rate

    @property
    def speedup(self):
        return self.fast_rate.cases_per_second / self.hypothesis_rate.cases_per_second


def measure_fast_rate(_exit_with_result, rule, seed):
    """Measure the `fast` engine at the default case count of `rule`."""
    case_count = rule.default_case_count
    seconds = _time_engine(engines.run_fast_engine, rule, seed, case_count, lambda case: None)
    cases = map(IndexedCases(rule.cases, seed, rule.id).get_case, range(case_count))
    return Rate(case_count, len(set(map(encode_json, cases))), seconds)


def measure_hypothesis_rate(_exit_with_result, rule, seed, case_count):
    # These cases cannot be regenerated, so record them. Encoding adds about 1 part in 500.
    encoded_cases = []

    def record_case(case):
        encoded_cases.append(encode_json(case))

    seconds = _time_engine(engines.run_hypothesis_engine, rule, seed, case_count, record_case)
    return Rate(len(encoded_cases), len(set(encoded_cases)), seconds)


def _time_engine(engine, rule, seed, case_count, record_case):
    target = ReferenceTarget()

    def run_case(case, _index):
        record_case(case)
        outcome = evaluate_case(rule, target, case)
        assert type(outcome) is not Failed, outcome
        return outcome

    start_time = process_time()
    engine(rule, run_case, seed, case_count)
    return process_time() - start_time


def _compare_engines(rule, options):
    # Machine speed drifts, so measure the short run both before and after the long one.
    rate_before = engines.call_in_fork(measure_fast_rate, rule, options.seed)
    hypothesis_rate = engines.call_in_fork(
        measure_hypothesis_rate, rule, options.seed, options.hypothesis_cases
    )
    rate_after = engines.call_in_fork(measure_fast_rate, rule, options.seed)
    fast_rate = rate_before._replace(seconds=(rate_before.seconds + rate_after.seconds) / 2)
    return RateComparison(rule, fast_rate, hypothesis_rate)


def run_benchmark(rules, options):
    engines.warm_up_hypothesis()
    # A case of a concurrency rule is up to 150 runs, so its time is not that of either engine.
    rows = [
        _compare_engines(rule, options)
        for rule in rules
        if isinstance(rule.cases, GeneratedCases) and rule.case_cost == 1
    ]
    header = ["`fast`", "distinct", "`hypothesis`", "distinct", "ratio", "of distinct cases"]
    if options.verbose:
        print_table(
            ["rule", *header], [[f"`{row.rule.id}`", *_format_means([row])] for row in rows]
        )
    groups = group_by_suite(rows)
    groups["all"] = rows
    groups["all but agreement rules"] = [row for row in rows if row.rule.kind != "agreement"]
    table = [
        [label, str(len(group)), *_format_means(group), _format_lowest_speedup(group)]
        for label, group in groups.items()
        if group
    ]
    print_table(["suite", "rules", *header, "lowest ratio"], table)


def _format_means(rows):
    fast = geometric_mean(row.fast_rate.cases_per_second for row in rows)
    fast_distinct = geometric_mean(row.fast_rate.distinct_per_second for row in rows)
    hypothesis = geometric_mean(row.hypothesis_rate.cases_per_second for row in rows)
    hypothesis_distinct = geometric_mean(row.hypothesis_rate.distinct_per_second for row in rows)
    return [
        f"{fast:,.0f}",
        f"{fast_distinct / fast:.0%}",
        f"{hypothesis:,.0f}",
        f"{hypothesis_distinct / hypothesis:.0%}",
        f"{fast / hypothesis:.1f}",
        f"{fast_distinct / hypothesis_distinct:.1f}",
    ]


def _format_lowest_speedup(rows):
    row = min(rows, key=lambda row: row.speedup)
    return f"{row.speedup:.1f}, `{row.rule.id}`"
