"""Runs rules, or stored cases, from Python."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from opconform.adapters.operator_selection import DEFAULT_RUNTIME, OperatorSelection
from opconform.fuzz.outcomes import Discarded, Failed
from opconform.reports.errors import UsageError
from opconform.reports.model import Report
from opconform.runner.options import Options, validate_options
from opconform.runner.rule_registry import get_all_rules, is_operator_rule, select_rules
from opconform.runner.runs import run_targets
from opconform.runner.session import Session
from opconform.runner.stale_reports import invalidate_before_call


def run(*targets: str, **options: Any) -> Report:
    """Check `targets` as `opconform run` does. `options` take the values of its flags."""
    invalidate_before_call(targets, options)
    return raise_if_interrupted(run_targets(targets, parse_keyword_options(options)))


def check_cases(
    target: str,
    rule_id: str,
    cases: Sequence[Any],
    options: Mapping[str, str] | None = None,
    *,
    sources: Sequence[str] = (),
    device: str = "cpu",
    reference: str = "",
) -> None:
    """Run stored `cases` on `target` in one worker. Raise `AssertionError` if the last one fails.

    `options` are for the adapter. For an operator rule, `target` names the runtime, and `sources`,
    `device` and `reference` are those of `opconform ops`.
    """
    is_for_operators = is_operator_rule(rule_id)
    (rule,) = select_rules([rule_id], get_all_rules() if is_for_operators else None)
    adapter_options = tuple((options or {}).items())
    decoded_cases = [rule.cases.kind.decode_case(case) for case in cases]
    with Session(
        None if is_for_operators else [target], Options(option=adapter_options)
    ) as session:
        spec = target
        if is_for_operators:
            selection = OperatorSelection(
                tuple(sources),
                device=device,
                runtime=target,
                options=adapter_options,
                reference=reference,
            )
            if target != DEFAULT_RUNTIME:  # each selected kernel of a source tree is compiled
                names = dict.fromkeys(case.call.operator for case in decoded_cases)
                selection = replace(selection, globs=tuple(names))
            session.operators.add_backend(selection)
            spec = selection.spec
        outcome = session.run_cases(spec, rule, decoded_cases)
    if isinstance(outcome, Failed):
        raise AssertionError(f"{rule.statement} Expected {outcome.expected}, got {outcome.actual}")
    if isinstance(outcome, Discarded):
        raise UsageError(f"the case could not be run: {outcome.reason}")


def parse_keyword_options(keywords: dict[str, Any]) -> Options:
    if unknown_names := keywords.keys() - set(Options._fields):
        raise TypeError(f"there is no option {min(unknown_names)!r}")
    return validate_options(keywords, prefix="")


def raise_if_interrupted(report: Report) -> Report:
    """Return `report`, or raise `KeyboardInterrupt` if its run was interrupted."""
    if report.interrupted:
        raise KeyboardInterrupt
    return report
