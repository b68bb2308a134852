"""The terminal output of the commands that run rules: progress, the report and hints."""

import shlex
import sys
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import NoReturn

from opconform.adapters.operator_selection import DEFAULT_RUNTIME, parse_spec
from opconform.adapters.targets import BUILT_IN_TARGETS, has_baseline, list_release_warnings
from opconform.reports.model import Report
from opconform.reports.render.progress import display_progress
from opconform.reports.render.terminal import print_report
from opconform.runner.options import Options
from opconform.runner.rule_registry import is_operator_rule
from opconform.runner.target_pool import ProgressCallback


def run_and_exit(
    execute_run: Callable[[ProgressCallback], Report],
    options: Options,
    verbose: bool,
    report_file: str | None,
) -> NoReturn:
    """Call `execute_run` with a progress display, print its report, and exit with its code.

    `report_file` is the JSON report that the printed replay commands name, if there is one.
    """
    start_time = monotonic()
    with display_progress() as on_progress:
        report = execute_run(on_progress)
    hints = _list_hints(report, options, verbose, report_file)
    format_command = None
    if report_file:
        format_command = partial(_format_replay_command, report, options, report_file)
    print_report(report, monotonic() - start_time, verbose, hints, format_command)
    sys.exit(report.exit_code)


def _list_hints(
    report: Report, options: Options, verbose: bool, report_file: str | None
) -> list[str]:
    failed_targets = {result.target for result in report.results if result.status == "failed"}
    is_replay = report_file != options.json
    hints = [*list_release_warnings(report.targets)]
    if options.update_baseline and not report.interrupted:
        exception = ", except for the rules in error" if report.exit_code == 2 else ""
        hints.append(f"{options.baseline} is updated{exception}. Give each new entry its reason.")
    elif not (options.baseline or is_replay) and any(map(has_baseline, failed_targets)):
        hints.append("To see only what is not already triaged, add --baseline builtin.")
    if any(result.is_not_reached for result in report.results):
        hints.append("To reach the rest, raise --time or --jobs, or select fewer operators.")
    if failed_targets and not (verbose or report_file):
        hints.append("For a reproducer of each failure, add -v, or --json FILE.")
    return hints


def _format_replay_command(
    report: Report, options: Options, report_file: str, target_name: str, rule_id: str
) -> str:
    spec = next(target.spec for target in report.targets if target.name == target_name)
    if is_operator_rule(rule_id):
        selection = parse_spec(spec)
        spec = selection.runtime
        arguments = [*selection.modules]
        if selection.reference:
            arguments += ["--reference", selection.reference]
        if spec != DEFAULT_RUNTIME:
            arguments += ["--runtime", spec]
    else:
        arguments = [] if spec in BUILT_IN_TARGETS else [spec]
    built_in = BUILT_IN_TARGETS.get(spec)
    for key, value in options.option:
        if not built_in or key in built_in.options:
            arguments.append(f"-o{key}={value}")
    return shlex.join(["opconform", "replay", report_file, *arguments, "--rule", rule_id, "-v"])
