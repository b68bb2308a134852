"""The command line. Each command imports its dependencies when it runs, so `--help` is fast."""

import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from time import time
from typing import Any

import click

from opconform.cli import adapter_commands, report_commands
from opconform.cli.standard_output import wrap_standard_output
from opconform.reports.errors import UsageError
from opconform.runner.options import (
    CORPUS_FLAGS,
    FLAGS,
    OUTPUT_FORMATS,
    split_outputs,
    validate_options,
)
from opconform.runner.signals import interrupt_on_termination

Command = Callable[..., Any]


class _CommandGroup(click.Group):
    def main(self, *arguments: Any, **keywords: Any) -> Any:
        wrap_standard_output()
        try:
            try:
                return super().main(*arguments, **keywords)
            finally:
                sys.stdout.flush()
        except UsageError as error:
            from opconform.reports.formatting import escape_line

            with suppress(OSError):
                click.echo(f"opconform: {escape_line(str(error))}", err=True)
            sys.exit(2)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            # A CI server cancels a job with SIGTERM, and needs its report as much as Ctrl-C does.
            with interrupt_on_termination():
                return super().invoke(ctx)
        except KeyboardInterrupt:
            sys.exit(130)

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if not ctx.resilient_parsing and set(args).isdisjoint(ctx.help_option_names):
            _invalidate_stale_reports(args[0], args[1:])
        return super().resolve_command(ctx, args)


def _invalidate_stale_reports(command: str, arguments: list[str]) -> None:
    """Invalidate the reports before `arguments` are parsed, so a usage error leaves no old pass."""
    if command == "cover":
        from opconform.cover import remove_stale_reports

        outputs, other_arguments = split_outputs(arguments)
        remove_stale_reports([*outputs.values()], other_arguments)
    if command not in ("run", "ops", "replay", "report"):
        return
    if command == "ops" and "--list" in arguments:
        return
    from pathlib import Path

    from opconform.runner.stale_reports import invalidate_before_parsing

    outputs, other_arguments = split_outputs(arguments)
    reads_reports = command in ("replay", "report")
    if reads_reports and all(word.startswith("-") for word in other_arguments):
        outputs.pop("json", None)  # without REPORT, the user may have meant it as the input
    invalidate_before_parsing(outputs, other_arguments, [] if reads_reports else [Path.cwd()])


def _list_settings_files() -> list[str]:
    from pathlib import Path

    from opconform.runner.settings_file import find_nearest_pyproject

    path = find_nearest_pyproject(Path.cwd())
    return [str(path)] if path else []


def _add_run_flags(names: Collection[str] | None = None) -> Callable[[Command], Command]:
    """Return a decorator that adds `--verbose` and the flags in `names`, or all flags."""

    def add_flags(command: Command) -> Command:
        verbose_help = "Show every failure in full, with its reproducer."
        command = click.option("-v", "--verbose", is_flag=True, help=verbose_help)(command)
        for flag in reversed([flag for flag in FLAGS if names is None or flag.name in names]):
            command = click.option(
                *filter(None, (flag.short, f"--{flag.name}")),
                metavar=flag.metavar,
                multiple=flag.repeatable,
                is_flag=flag.parse is None,
                help=flag.help,
            )(command)
        return command

    return add_flags


@click.group(cls=_CommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="opconform")
def main() -> None:
    """Check a runtime's schemas, dispatch, tensor checks, opsets and allowlists, or operators."""


@main.command()
@click.argument("targets", nargs=-1, metavar="[TARGET]...")
@_add_run_flags({flag.name for flag in FLAGS} - {*CORPUS_FLAGS})
def run(targets: tuple[str, ...], verbose: bool, **raw_options: Any) -> None:
    """Check targets. The default is `reference`.

    A TARGET is a name from `opconform targets`, module:Name, file.py[:Name], or exec:COMMAND.
    Settings may also come from [tool.opconform] in pyproject.toml.

    Exits 0 if there is no new failure, 1 if there is one, and 2 for a usage or adapter error.
    """
    from pathlib import Path

    from opconform.cli.run_output import run_and_exit
    from opconform.runner.runs import run_targets
    from opconform.runner.settings_file import apply_settings

    specs, raw_options = apply_settings(targets, raw_options, Path.cwd())
    options = validate_options(raw_options)
    run_and_exit(
        lambda on_progress: run_targets(specs, options, on_progress, _list_settings_files()),
        options,
        verbose,
        options.json,
    )


@main.command()
@click.argument("modules", nargs=-1, metavar="[SOURCE]...")
@click.option(
    "--runtime",
    metavar="NAME",
    help="torch, executorch, onnxruntime, or a backend named as a TARGET of `run`. [torch]",
)
@click.option("--namespace", multiple=True, metavar="NS", help="Every operator in it. Repeatable.")
@click.option("--op", multiple=True, metavar="GLOB", help="Only these operators. Repeatable.")
@click.option("--exclude", multiple=True, metavar="GLOB", help="Not these operators. Repeatable.")
@click.option(
    "--list", "lists_only", is_flag=True, help="List the selected operators, and run nothing."
)
@click.option("--tag", multiple=True, metavar="TAG", help="Only those with a tag, such as core.")
@click.option("--device", metavar="DEV", help="Any of PyTorch's, such as cuda:0. [cpu]")
@click.option(
    "--examples",
    multiple=True,
    metavar="FILE",
    help="A script or tests whose calls are recorded, or a recording. Repeatable.",
)
@click.option(
    "--reference",
    metavar="SOURCE[:NAME]",
    help="A plain implementation to compare with: the function with the operator's name, or NAME. "
    "`cpu` compares a --device with the same operator on the CPU.",
)
@_add_run_flags()
def ops(modules: tuple[str, ...], verbose: bool, lists_only: bool, **raw_options: Any) -> None:
    """Fuzz the operators of a runtime.

    With the default runtime, these are the operators that importing each SOURCE registers. A SOURCE
    is a file, a module or a shared library. Accepted calls are learned from each schema, so no
    example is needed. --cases counts the accepted calls of each operator.

    Exits 0 if there is no new failure, 1 if there is one, and 2 for a usage or adapter error.
    """
    start_time = time()  # before the slow imports, which `--time` includes
    from pathlib import Path

    from opconform.api.operators import create_selection
    from opconform.cli.operator_list import print_operator_list
    from opconform.cli.run_output import run_and_exit
    from opconform.runner.corpus_directory import apply_default_corpus
    from opconform.runner.rule_registry import selects_operator_rule
    from opconform.runner.runs import describe_operators, run_operators
    from opconform.runner.settings_file import (
        apply_settings,
        find_project_root,
        read_operator_settings,
    )

    selector_names = "runtime", "namespace", "op", "exclude", "tag", "device", "examples"
    selectors = {name: raw_options.pop(name) for name in (*selector_names, "reference")}
    operator_settings = read_operator_settings(Path.cwd())
    # The adapter options in the settings are for the targets of `run`.
    configured_options = apply_settings((), raw_options, Path.cwd())[1]
    project_root = find_project_root([Path.cwd()], Path.cwd())
    configured_options = apply_default_corpus(configured_options, project_root)
    options = validate_options(configured_options | {"option": raw_options["option"]})
    selection = create_selection(modules, options=options.option, **selectors)
    if lists_only:
        target, operators = describe_operators(selection, options.shard)
        print_operator_list(target, selection.device, operators)
        return
    if not raw_options["rule"]:  # the rules in the settings may be for targets
        options = options._replace(rule=tuple(filter(selects_operator_rule, options.rule)))
    run_and_exit(
        lambda on_progress: run_operators(
            selection,
            operator_settings,
            options,
            on_progress,
            _list_settings_files(),
            start_time,
        ),
        options,
        verbose,
        options.json,
    )


@main.command()
@click.argument("source", metavar="LIST")
@click.argument("models", nargs=-1, required=True, metavar="MODEL...")
@click.option(
    "--optimize",
    type=click.Choice(["disable", "basic", "extended", "all"]),
    help="Load each .onnx in ONNX Runtime at this level, to see which nodes it inserts.",
)
@click.option(
    "--as-ort",
    is_flag=True,
    help="The models will be converted to .ort: need only what is left after optimising.",
)
@click.option("--ignore-types", is_flag=True, help="The build does not reduce types.")
@click.option("--write", metavar="FILE", help="Write the smallest list that covers the models.")
@click.option("--json", metavar="FILE", help="Write the findings as JSON.")
@click.option("--junit", metavar="FILE", help="Write the findings as JUnit XML.")
@click.option("--sarif", metavar="FILE", help="Write the findings as SARIF.")
@click.option("-v", "--verbose", is_flag=True, help="Show every unused entry.")
def cover(source: str, models: tuple[str, ...], verbose: bool, **raw_options: Any) -> None:
    """Check that an operator list covers the models.

    LIST is ONNX Runtime's reduced-operator config, PyTorch's or ExecuTorch's selected-operators
    YAML, ExecuTorch's functions.yaml, a,b,c or JSON, or an a;b;c string. A MODEL is an .onnx,
    .ort, .pt2 or .pte file.

    Exits 0 if they are covered, 1 if something is missing, and 2 for invalid input.
    """
    from opconform.cover import cover
    from opconform.reports.render.coverage_terminal import print_coverage

    coverage = cover(source, models, **raw_options)
    hints = []
    if raw_options["write"]:
        hints.append(f"{raw_options['write']} now holds the smallest list that covers the models.")
    elif not coverage.covered:
        hints.append("For the smallest list that covers the models, add --write FILE.")
    print_coverage(coverage, verbose, hints)
    sys.exit(0 if coverage.covered else 1)


@main.command()
@click.argument("report")
@click.argument("sources", nargs=-1, metavar="[TARGET]")
@click.option("--runtime", metavar="NAME", help="For operators: the backend, unless built in.")
@click.option(
    "--reference", default="", metavar="SOURCE[:NAME]", help="For operators: as for `ops`."
)
@_add_run_flags({"rule", "jobs", "timeout", "memory", "option", "corpus", *OUTPUT_FORMATS})
def replay(
    report: str,
    sources: tuple[str, ...],
    runtime: str | None,
    reference: str,
    verbose: bool,
    **raw_options: Any,
) -> None:
    """Run a report's failing cases again.

    A file or a module is run only if TARGET names it. For operators, name each module.
    """
    from pathlib import Path

    from opconform.cli.run_output import run_and_exit
    from opconform.reports.files import read_report
    from opconform.runner.replay import ReplayArguments, replay_report
    from opconform.runner.settings_file import apply_settings

    stored_report = read_report(report)
    specs = sources or [target.spec for target in stored_report.targets]
    configured_options = apply_settings(specs, raw_options, Path.cwd())[1]
    options = validate_options(
        raw_options | {key: configured_options[key] for key in ("option", "timeout", "memory")}
    )
    arguments = ReplayArguments(
        report, sources, runtime, validate_options(raw_options).option, reference
    )
    run_and_exit(
        lambda on_progress: replay_report(
            stored_report, arguments, options, on_progress, _list_settings_files()
        ),
        options,
        verbose,
        report,
    )


@main.command()
@click.argument("glob", required=False)
@click.option("--markdown", is_flag=True, help="Write the list as Markdown.")
def rules(glob: str | None, markdown: bool) -> None:
    """List the rules, or those that match GLOB."""
    from opconform.runner.rule_registry import format_rules_markdown, get_all_rules, select_rules

    selected_rules = select_rules([glob] if glob else [], get_all_rules())
    if markdown:
        click.echo(format_rules_markdown(selected_rules))
        return
    for rule in selected_rules:
        click.echo(f"{click.style(rule.id, bold=True)} ({rule.kind})")
        click.echo(click.wrap_text(rule.statement, 100, "  ", "  "))


@main.command()
@click.option("--installed", is_flag=True, help="Print only the names of the built-in ones.")
def targets(installed: bool) -> None:
    """List the targets, the releases that they support, and how to install the missing ones."""
    from importlib.metadata import entry_points

    from opconform.adapters.targets import BUILT_IN_TARGETS, ENTRY_POINT_GROUP

    if installed:
        click.echo(
            " ".join(name for name, target in BUILT_IN_TARGETS.items() if target.is_installed)
        )
        return
    for name, target in BUILT_IN_TARGETS.items():
        state = f"not installed: {target.install_command}"
        if target.is_installed:
            state = f"installed: {target.get_version({})}".removesuffix(": ")
        supported = f"supports {target.releases}" if target.releases else ""
        click.echo(f"{name:12} {supported:22} {state}")
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        click.echo(f"{entry.name:35} installed, from {entry.value}")
    click.echo("\nYour own adapter is a target too: module:Name, file.py[:Name] or exec:COMMAND.")


main.add_command(adapter_commands.init)
main.add_command(adapter_commands.serve)
main.add_command(adapter_commands.export)
main.add_command(report_commands.report)
main.add_command(report_commands.diff)
main.add_command(report_commands.findings)
