"""Validation of what pytest collects: its markers, and the settings of its test files."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from opconform import conformance
from opconform.reports.errors import UsageError
from opconform.runner.rule_registry import select_rules, selects_operator_rule
from opconform.runner.settings_file import find_settings_file

_SUITE_DIRECTORY = Path(conformance.__file__).resolve().parent


def get_marker_globs(item: pytest.Item) -> list[str]:
    """Return the globs of the `opconform` markers closest to `item`. Each must match a rule."""
    markers = list(item.iter_markers_with_node("opconform"))
    globs = []
    for marker in (marker for node, marker in markers if node is markers[0][0]):
        arguments = [*marker.args, *marker.kwargs.values()]
        if marker.kwargs.keys() - {"glob"} or not all(isinstance(glob, str) for glob in arguments):
            raise UsageError(f"the opconform marker of {item.name} takes only globs, as strings")
        globs += arguments or ["*"]
    select_rules(globs)
    return globs


def check_settings_file(test_file: Path, settings_file: Path | None) -> None:
    """Raise `UsageError` if `test_file` belongs to a project other than `settings_file`'s."""
    if test_file.resolve().is_relative_to(_SUITE_DIRECTORY):
        return
    nearest = find_settings_file([test_file.parent])
    if nearest and not (settings_file and nearest.samefile(settings_file)):
        raise UsageError(
            f"{test_file} has its settings in {nearest}, but this run uses "
            f"{settings_file or 'none'}: run pytest on {nearest.parent} alone"
        )


def find_uncollected_glob(globs: Sequence[str], tasks: Sequence[str]) -> str | None:
    """Return one of `globs` that selects none of `tasks`, the rule ids and operator names."""
    has_operators = any(":" in task for task in tasks)
    for glob in globs:
        is_collected = any(fnmatchcase(task, glob) for task in tasks)
        if not (is_collected or (has_operators and selects_operator_rule(glob))):
            return glob
    return None
