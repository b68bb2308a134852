"""The commands for adapter authors. Each imports its dependencies when it runs."""

import sys
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from opconform.reports.errors import UsageError
from opconform.runner.options import validate_options

if TYPE_CHECKING:
    from opconform.adapters.targets import ResolvedTarget

_SUITES = ("schema", "dispatch", "tensor", "opset", "allowlist")


@click.command()
@click.argument("directory", default=".", type=click.Path(file_okay=False))
@click.option("--suite", type=click.Choice(_SUITES), multiple=True, help="Repeatable. [all]")
def init(directory: str, suite: tuple[str, ...]) -> None:
    """Write a working adapter, a test file and a CI workflow."""
    from pathlib import Path

    from opconform.cli.install_source import find_requirement
    from opconform.cli.scaffold import write_scaffold
    from opconform.reports.formatting import escape_line

    suites = [name for name in _SUITES if name in suite or not suite]
    requirement = find_requirement()
    for path in write_scaffold(Path(directory), suites, requirement):
        click.echo(escape_line(f"wrote {path}"))
    click.echo("\nRun `opconform run` there. Then replace the stubs in opconform_adapter.py.")
    click.echo("In the workflow, install your runtime.")
    if not requirement:
        click.echo("The workflow fails until its REQUIREMENT is set to a URL or path of opconform.")


@click.command()
@click.argument("target", required=False)
@click.option("-o", "--option", metavar="KEY=VALUE", multiple=True, help="For the adapter.")
@click.option("--schema", is_flag=True, help="Print the protocol's JSON Schema, and exit.")
def serve(target: str | None, option: tuple[str, ...], schema: bool) -> None:
    """Serve a target over the wire protocol, on standard input and output.

    This is the server for `opconform run "exec:COMMAND"`. Use it to check a runtime in another
    environment or container.
    """
    if schema:
        import json

        from opconform.adapters.wire.json_schema import build_protocol_schema

        click.echo(json.dumps(build_protocol_schema(), indent=1, sort_keys=True))
        return
    if not target:
        raise UsageError("name the target to serve, as in `opconform serve reference`")
    import os

    from opconform.adapters.targets import resolve_targets
    from opconform.adapters.wire.server import serve_target

    resolved = resolve_targets([target], validate_options({"option": option}).option)[target]
    if any(os.environ.get(name) != value for name, value in resolved.get_environment().items()):
        os.execve(sys.executable, sys.orig_argv, {**os.environ, **resolved.get_environment()})
    try:
        serve_target(resolved.import_adapter, partial(_wrap_adapter, resolved), target)
    except OSError as error:
        raise UsageError(f"cannot use standard input and output: {error.strerror}") from None


def _wrap_adapter(target: "ResolvedTarget", adapter: Any) -> Any:
    """Return the `adapter` of `target`, with the methods of every contract that it implements."""
    from opconform.adapters.checked import CheckedAdapter

    if not target.is_third_party_adapter:
        return adapter
    served_target = CheckedAdapter(adapter)
    if hasattr(adapter, "list_operators") or hasattr(adapter, "execute_call"):
        from opconform.adapters.backends import add_backend_methods

        add_backend_methods(served_target, adapter, target.spec)
    return served_target


@click.command()
@click.argument("file")
@click.option("--rule", metavar="GLOB", multiple=True, help="Only the rules that match.")
@click.option("--seed", metavar="N", help="The seed, or 'random'. [0]")
@click.option("--cases", metavar="N", help="Cases for each generated rule. [1000]")
@click.option("--dialect", metavar="FIELD=JSON", multiple=True, help="Such as size_bits=32.")
def export(file: str, dialect: tuple[str, ...], **raw_options: Any) -> None:
    """Write cases with their expected answers as JSON lines, for a device's own test runner.

    FILE may be - for standard output.
    """
    from pathlib import Path

    from opconform.reports.files import check_writable, write_atomically
    from opconform.runner.export import generate_export_lines

    options = validate_options(raw_options)
    fields = [
        (name, value) for name, _, value in (assignment.partition("=") for assignment in dialect)
    ]
    lines = (
        line + b"\n"
        for line in generate_export_lines(options.rule, options.seed, options.cases, fields)
    )
    if file == "-":
        sys.stdout.buffer.writelines(lines)
    else:
        check_writable(Path(file))
        write_atomically(Path(file), b"".join(lines))
