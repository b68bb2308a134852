"""Notes on operators that all formats share: what was not checked, and what was learned."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from opconform.reports.formatting import format_count, format_names
from opconform.reports.model import Report, Result, TargetInfo

MAX_LISTED_OPERATORS = 20
_MAX_EXPLAINED_RULES = 3
_IMPLEMENTATION_LABELS = {
    "kernel": "Implemented by",
    "composite": "Composed of other operators on",
    "fallback": "Run by the fallback of",
    "missing": "Missing from",
}
Note = tuple[str, str]
"""A text and its terminal style."""


def group_by_operator(results: Sequence[Result]) -> dict[tuple[str, str], list[Result]]:
    """Map each target and operator in `results` to its results."""
    groups = defaultdict(list)
    for result in results:
        if result.subject:
            groups[result.target, result.subject].append(result)
    return dict(groups)


def is_operator_unsupported(results: Sequence[Result]) -> bool:
    """Return whether the `results` of one operator all say that it cannot run on the device."""
    return any(result.operator_unsupported for result in results) and not any(
        result.lost for result in results
    )


def is_operator_not_reached(results: Sequence[Result]) -> bool:
    """Return whether the time limit has left every rule of one operator without a verdict."""
    return any(result.is_not_reached for result in results) and all(
        result.is_not_reached or result.display_status == "unsupported" for result in results
    )


def collect_constraints(results: Sequence[Result]) -> dict[str, dict[str, str]]:
    """Map each operator that has constraints to them. Several targets qualify its name."""
    constraints: dict[str, dict[str, str]] = defaultdict(dict)
    has_several_targets = len({result.target for result in results if result.subject}) > 1
    for result in results:
        if result.constraints:
            suffix = f" on {result.target}" if has_several_targets else ""
            constraints[result.task_name + suffix] |= result.constraints
    return dict(constraints)


def collect_operator_notes(report: Report, verbose: bool) -> Iterator[Note]:
    yield from _collect_restriction_notes(report.results, verbose)
    max_count = len(report.results) if verbose else MAX_LISTED_OPERATORS
    for target in report.targets:
        yield from _collect_implementation_notes(target, verbose)
    operators_by_label: dict[Note, list[str]] = defaultdict(list)
    for (_, operator), results in group_by_operator(report.results).items():
        for styled_label in _list_labels(results):
            operators_by_label[styled_label].append(operator)
    for (label, style), operators in operators_by_label.items():
        count = format_count(len(operators), "operator")
        yield f"{label} ({count}): {format_names(operators, max_count)}", style


def _collect_implementation_notes(target: TargetInfo, verbose: bool) -> Iterator[Note]:
    """Yield a note for each way in which the device of `target` runs some operators."""
    for implementation, label in _IMPLEMENTATION_LABELS.items():
        if names := [
            name for name, kind in target.implementations.items() if kind == implementation
        ]:
            listing = format_names(names, len(names) if verbose else MAX_LISTED_OPERATORS)
            count = format_count(len(names), "operator")
            yield f"{label} {target.variant} ({count}): {listing}", ""


def _list_labels(results: Sequence[Result]) -> Iterator[Note]:
    """Yield a label for each way in which the operator of `results` was not fully checked."""
    if is_operator_unsupported(results):
        reason = next(result.reason for result in results if result.operator_unsupported)
        yield f"Unsupported, as {reason}", ""
    elif is_operator_not_reached(results):
        yield "Not reached before the time limit", "yellow"
    else:
        if rule_ids := [result.rule for result in results if result.is_not_reached]:
            yield f"Not reached before the time limit, {', '.join(rule_ids)}", "yellow"
        if any(result.time_limited and not result.is_not_reached for result in results):
            yield "Checked on fewer calls, because of the time limit", "dim"


def _collect_restriction_notes(results: Sequence[Result], verbose: bool) -> Iterator[Note]:
    """Yield notes on the rules that do not apply to an operator, or that its settings restrict."""
    reasons_by_rule: dict[str, Counter[str]] = defaultdict(Counter)
    skipped_rules: dict[tuple[str, str], list[str]] = {}
    for result in results:
        if result.operator_unsupported:
            continue
        if result.switched_off:
            rule_ids = skipped_rules.setdefault((result.task_name, result.switched_off), [])
            if result.reason == result.switched_off:  # the whole rule is skipped
                rule_ids.append(result.rule)
        elif result.subject and result.display_status == "unsupported":
            reasons_by_rule[result.rule][result.reason] += 1
    checked_ids = {result.rule for result in results if result.display_status != "unsupported"}
    unused_ids = [rule_id for rule_id in reasons_by_rule if rule_id not in checked_ids]
    if not verbose and checked_ids and len(unused_ids) > _MAX_EXPLAINED_RULES:
        yield f"These rules apply to no operator (-v says why): {', '.join(unused_ids)}", "dim"
        reasons_by_rule = {
            rule_id: reasons_by_rule[rule_id]
            for rule_id in reasons_by_rule
            if rule_id in checked_ids
        }
    for rule_id, reasons in reasons_by_rule.items():
        explanation = "; ".join(
            f"{reason} ({count})" if len(reasons) > 1 else reason
            for reason, count in reasons.most_common()
        )
        operators = format_count(reasons.total(), "operator")
        yield f"{rule_id} does not apply to {operators}: {explanation}", "dim"
    for (operator, restriction), rule_ids in skipped_rules.items():
        yield " ".join(filter(None, (f"{operator}:", ", ".join(rule_ids), restriction))), "yellow"
