"""The commands that read stored reports and baselines. None of them runs a target."""

import sys

import click


@click.command()
@click.argument("reports", nargs=-1, required=True, metavar="REPORT...")
@click.option("--json", metavar="FILE", help="Write the merged report.")
@click.option("--junit", metavar="FILE", help="Write it as JUnit XML.")
@click.option("--html", metavar="FILE", help="Write it as one web page.")
@click.option("--markdown", metavar="FILE", help="Write a short job summary in Markdown.")
@click.option("--sarif", metavar="FILE", help="Write its new failures as SARIF.")
@click.option("-v", "--verbose", is_flag=True, help="Show each failure and its reproducer.")
def report(reports: tuple[str, ...], verbose: bool, **outputs: str | None) -> None:
    """Merge the JSON reports of shards and targets, and render them.

    Exits as `run` would have, and 2 if a shard is missing.
    """
    from opconform.reports.files import check_outputs, read_report
    from opconform.reports.merge import merge_reports
    from opconform.reports.render.outputs import write_outputs
    from opconform.reports.render.terminal import print_report
    from opconform.runner.figures import draw_failure

    files = {option: name for option, name in outputs.items() if name}
    check_outputs(files, {name: f"the input {name}" for name in reports})
    merged = merge_reports({name: read_report(name) for name in reports})
    write_outputs(merged, figure=draw_failure, **outputs)
    print_report(merged, merged.seconds, verbose)
    sys.exit(merged.exit_code)


@click.command()
@click.argument("old")
@click.argument("new")
def diff(old: str, new: str) -> None:
    """Show the new and the fixed failures between two JSON reports.

    Exits 1 if a failure is new or a rule no longer runs, and 2 if NEW is incomplete or unreadable.
    """
    from opconform.reports.files import read_report
    from opconform.reports.render.diff import compare_reports, print_diff

    report_diff = compare_reports(read_report(old), read_report(new))
    print_diff(report_diff)
    sys.exit(report_diff.exit_code)


@click.command()
def findings() -> None:
    """Print the faults found in current releases, as Markdown."""
    from opconform.cli.findings_page import render_findings_page

    click.echo(render_findings_page())
