"""Runs the failing cases of a report again.

A report is untrusted input, so it never chooses code to run: the command line must name each
adapter, command and module, except for the built-in targets.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NoReturn

import msgspec
from msgspec import Struct

from opconform.adapters.operator_selection import (
    OperatorSelection,
    get_namespace,
    is_registered_name,
    parse_spec,
)
from opconform.adapters.targets import BUILT_IN_TARGETS
from opconform.reports.baseline import BaselineEntry
from opconform.reports.errors import UsageError
from opconform.reports.model import Report, Result, TargetInfo
from opconform.runner.operator_settings import OperatorSettings
from opconform.runner.options import Options
from opconform.runner.rule_registry import get_all_rules, select_rules
from opconform.runner.session import Session
from opconform.runner.target_pool import ProgressCallback


class ReplayArguments(Struct, frozen=True):
    report_file: str
    sources: tuple[str, ...]
    """One target, or the modules of a report on operators."""
    runtime: str | None
    backend_options: tuple[tuple[str, str], ...]
    """The `-o` flags. Unlike `Options.option`, they exclude the settings, which are for targets."""
    reference: str = ""


def replay_report(
    report: Report,
    arguments: ReplayArguments,
    options: Options,
    on_progress: ProgressCallback,
    inputs: Sequence[str] = (),
) -> Report:
    """Run the failures of `report` that `options.rule` selects, and return a new report."""
    failed_results = _select_failed_results(report, arguments.report_file, options.rule)
    targets = {target.name: target for target in report.targets}
    failed_targets = {result.target: targets[result.target] for result in failed_results}
    inputs = [arguments.report_file, *arguments.sources, *inputs]
    selection = None
    if failed_results[0].subject:
        selection = _create_selection(arguments, [*failed_targets.values()], failed_results)
        specs = dict.fromkeys(failed_targets, selection.spec)
        inputs += selection.input_names
    else:
        specs = {name: _choose_spec(arguments, target) for name, target in failed_targets.items()}
    replays: dict[str, dict[str, list[BaselineEntry]]] = defaultdict(lambda: defaultdict(list))
    for result in failed_results:
        replays[specs[result.target]][result.title] += [
            msgspec.convert(failure, BaselineEntry, from_attributes=True)
            for failure in result.failures
        ]
    tasks = [*dict.fromkeys((specs[result.target], result.task_name) for result in failed_results)]
    replay_options = options._replace(rule=(), cases=0, seed=report.seed)
    with Session(None if selection else [*specs.values()], replay_options, inputs) as session:
        if selection:
            session.add_operators(selection, OperatorSettings({}), on_progress)
        with session.save_periodically():
            results = session.run_tasks(tasks, on_progress, replays)
        return session.write_final_report(results)


def _select_failed_results(report: Report, path: str, globs: Sequence[str]) -> list[Result]:
    """Return the failed results that match `globs`: all of operators, or all of targets."""
    rule_ids = {rule.id for rule in select_rules(globs, get_all_rules())}
    results = [result for result in report.results if result.failures]
    for result in results:
        if not globs and result.rule not in rule_ids:
            raise UsageError(f"{path} has a rule that this version lacks: {result.rule}")
    results = [result for result in results if result.rule in rule_ids]
    if not results:
        raise UsageError(f"{path} has no failure to replay{' for that rule' if globs else ''}")
    if len({bool(result.subject) for result in results}) > 1:
        raise UsageError(f"{path} has failures of operators and of targets: choose with --rule")
    return results


def _choose_spec(arguments: ReplayArguments, target: TargetInfo) -> str:
    if arguments.runtime:
        raise UsageError("--runtime is for failures of operators: name the target after the report")
    if len(arguments.sources) > 1:
        raise UsageError("name one target")
    if arguments.sources:
        return arguments.sources[0]
    if target.spec not in BUILT_IN_TARGETS:
        _reject_unnamed_code(arguments, target, "name the target after the report")
    return target.spec


def _create_selection(
    arguments: ReplayArguments, targets: Sequence[TargetInfo], failed_results: Sequence[Result]
) -> OperatorSelection:
    """Select the operators of `failed_results`, from the code that `arguments` name."""
    if len(targets) > 1:
        names = " and ".join(target.name for target in targets)
        raise UsageError(f"{arguments.report_file} has failures of several backends: {names}")
    (target,) = targets
    stored = parse_spec(target.spec)
    is_built_in = stored.runtime in BUILT_IN_TARGETS
    if not (is_built_in or arguments.runtime):
        _reject_unnamed_code(arguments, target, "name its backend with --runtime")
    if stored.modules and not arguments.sources:
        _reject_unnamed_code(arguments, target, "name its modules after the report")
    runtime = arguments.runtime or stored.runtime
    operators = tuple(dict.fromkeys(result.task_name for result in failed_results))
    return OperatorSelection(
        modules=arguments.sources,
        namespaces=tuple(dict.fromkeys(map(get_namespace, filter(is_registered_name, operators)))),
        globs=operators,
        # The variant of a built-in backend is its device without an index.
        device=(target.variant or "cpu") if is_built_in else stored.device,
        runtime=runtime,
        options=arguments.backend_options,
        # The reference `cpu` runs no code that the report chooses.
        reference=arguments.reference or ("cpu" if stored.reference == "cpu" else ""),
    )


def _reject_unnamed_code(arguments: ReplayArguments, target: TargetInfo, advice: str) -> NoReturn:
    raise UsageError(
        f"{arguments.report_file} is about {target.spec}, "
        f"and a report does not get to run code: {advice}"
    )
