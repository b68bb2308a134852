"""Checks operators from Python: as a function call, or as pytest tests."""

import sys
from collections.abc import Callable, Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from opconform.adapters.operator_listing import OperatorListing
from opconform.adapters.operator_selection import DEFAULT_RUNTIME, OperatorSelection, is_file_name
from opconform.adapters.targets import EXEC_PREFIX
from opconform.api.targets import parse_keyword_options, raise_if_interrupted
from opconform.reports.model import Report
from opconform.runner.operator_settings import OperatorSettings
from opconform.runner.runs import describe_operators, run_operators
from opconform.runner.stale_reports import invalidate_before_call

Name = str | PathLike[str]
Names = Name | Sequence[Name]


def check_operators(
    *modules: Name,
    runtime: Name = DEFAULT_RUNTIME,
    namespace: Names = (),
    op: Names = (),
    exclude: Names = (),
    tag: Names = (),
    device: str = "cpu",
    examples: Names = (),
    reference: Name | None = None,
    operators: Mapping[str, Any] | None = None,
    **options: Any,
) -> Report:
    """Check operators as `opconform ops` does. The keywords take the values of its flags.

    `operators` has the form of `[tool.opconform.operators]` in the settings.
    """
    invalidate_before_call([*modules, runtime, examples, reference or ()], options)
    operator_settings = OperatorSettings(operators or {})
    parsed_options = parse_keyword_options(options)
    adapter_options = parsed_options.option
    selection = create_selection(
        modules, runtime, namespace, op, tag, device, examples, adapter_options, exclude, reference
    )
    return raise_if_interrupted(run_operators(selection, operator_settings, parsed_options))


def list_operators(
    *modules: Name,
    runtime: Name = DEFAULT_RUNTIME,
    namespace: Names = (),
    op: Names = (),
    exclude: Names = (),
    tag: Names = (),
    device: str = "cpu",
    option: str | Sequence[str] = (),
) -> list[OperatorListing]:
    """Describe the selected operators as `opconform ops --list` does, without calling them."""
    options = parse_keyword_options({"option": option}).option
    selection = create_selection(modules, runtime, namespace, op, tag, device, (), options, exclude)
    return describe_operators(selection)[1]


def operator_tests(
    *modules: Name,
    runtime: Name = DEFAULT_RUNTIME,
    namespace: Names = (),
    op: Names = (),
    exclude: Names = (),
    tag: Names = (),
    device: str = "cpu",
    examples: Names = (),
    reference: Name | None = None,
    option: str | Sequence[str] = (),
) -> Callable[..., None]:
    """Return a pytest test for each selected operator. Assign it to a name that starts with `test`.

    The arguments are those of `check_operators`. A relative path is looked up in the directory of
    the calling file first.
    """
    import pytest

    directory = Path(sys._getframe(1).f_globals.get("__file__", ".")).parent
    options = parse_keyword_options({"option": option}).option
    selection = create_selection(
        modules, runtime, namespace, op, tag, device, examples, options, exclude, reference
    )
    selection = replace(
        selection,
        runtime=_resolve_source(selection.runtime, directory),
        reference=_resolve_source(selection.reference, directory),
        modules=_convert_names([_resolve_source(name, directory) for name in selection.modules]),
        examples=_convert_names([_resolve_file(name, directory) for name in selection.examples]),
    )

    @pytest.mark.opconform_operators.with_args(selection)
    def test_operator(opconform_rule: Callable[[], None]) -> None:
        opconform_rule()

    return test_operator


def create_selection(
    modules: Names,
    runtime: Name | None,
    namespace: Names,
    op: Names,
    tag: Names,
    device: str | None,
    examples: Names,
    options: tuple[tuple[str, str], ...],
    exclude: Names = (),
    reference: Name | None = None,
) -> OperatorSelection:
    """Build a selection from the values of the flags of `opconform ops`."""
    return OperatorSelection(
        modules=_convert_names(modules),
        namespaces=_convert_names(namespace),
        globs=_convert_names(op),
        tags=_convert_names(tag),
        device=device or "cpu",
        examples=_convert_names(examples),
        runtime=fspath(runtime or DEFAULT_RUNTIME),
        options=options,
        excluded_globs=_convert_names(exclude),
        reference=fspath(reference or ""),
    )


def _convert_names(names: Names) -> tuple[str, ...]:
    """Convert one name or several to a tuple of distinct strings."""
    sequence = [names] if isinstance(names, str | PathLike) else names
    return tuple(dict.fromkeys(fspath(name) for name in sequence))


def _resolve_file(name: str, directory: Path) -> str:
    """Return the path of the file `name` in `directory` if it exists there, or else `name`."""
    is_file = is_file_name(name) or name.endswith((".json", ".yaml", ".yml"))
    return str(directory / name) if is_file and (directory / name).exists() else name


def _resolve_source(source: str, directory: Path) -> str:
    """Apply `_resolve_file` to the file of a `source` of the form `file.py[:Name]`."""
    if source.startswith(EXEC_PREFIX):
        return source
    file, colon, attribute = source.partition(":")
    return _resolve_file(file, directory) + colon + attribute
