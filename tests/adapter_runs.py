"""Helpers for the tests of the built-in adapters."""

from soak import IS_SOAK_RUN

import opconform
from opconform.fuzz.cases import IndexedCases
from opconform.fuzz.outcomes import Discarded, Failed, evaluate_case
from opconform.runner.rule_registry import get_target_rules


def get_limited_case_count(rule, case_limit):
    """Return the default case count of `rule`, capped at `case_limit` except in a soak test."""
    if IS_SOAK_RUN:
        return rule.default_case_count
    return min(rule.default_case_count, case_limit)


def run_with_case_limit(*targets, case_limit):
    """Run a prefix of each rule's default cases on `targets`, and return one or two reports.

    `cases=` would also raise the count of slow rules with a lower default, so those run separately.
    """
    default_rule_ids = []
    limited_rule_ids = []
    for rule in get_target_rules().values():
        if get_limited_case_count(rule, case_limit) == rule.default_case_count:
            default_rule_ids.append(rule.id)
        else:
            limited_rule_ids.append(rule.id)
    reports = [opconform.run(*targets, rule=default_rule_ids)]
    if limited_rule_ids:
        reports.append(opconform.run(*targets, rule=limited_rule_ids, cases=case_limit))
    return reports


def generate_cases(rule, indices):
    """Return the cases of `rule` at `indices`, for seed 0."""
    cases = IndexedCases(rule.cases, 0, rule.id)
    return [cases.get_case(index) for index in indices]


def build_passing_checks(rule, target, cases):
    """Return the check of each of `cases` that passes on `target`."""
    return [
        rule.build_check(case, target)
        for case in cases
        if not isinstance(evaluate_case(rule, target, case), Failed | Discarded)
    ]
