"""Invalidation of stale reports before the arguments and settings are validated."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from opconform.reports.errors import UsageError
from opconform.reports.files import check_overwrites
from opconform.reports.render.invalidation import invalidate_reports
from opconform.runner.options import OUTPUT_FORMATS
from opconform.runner.run_files import list_named_files
from opconform.runner.settings_file import read_file_settings


def invalidate_before_parsing(
    outputs: Mapping[str, str], arguments: Iterable[str], settings_directories: Sequence[Path] = ()
) -> None:
    """Invalidate the reports in `outputs`, and those that the settings name.

    Every file in the other `arguments` counts as an input. If an output would overwrite one,
    nothing is changed, and the command's own validation reports the conflict.
    """
    configured = next(filter(None, map(read_file_settings, settings_directories)), {})
    arguments = [*arguments, configured.pop("baseline", "")]
    outputs = {option: name for option, name in {**configured, **outputs}.items() if name}
    try:
        check_overwrites(outputs, dict.fromkeys(list_named_files(arguments), "an input"))
    except UsageError:
        return
    invalidate_reports(outputs)


def invalidate_before_call(arguments: Iterable[Any], keywords: Mapping[str, Any]) -> None:
    """Invalidate the reports of a Python API call with `arguments` and `keywords`."""
    outputs = {
        key: str(value)
        for key, value in keywords.items()
        if key in OUTPUT_FORMATS and isinstance(value, str | PathLike)
    }
    words: list[str] = []
    for value in (*arguments, *(keywords[key] for key in keywords if key not in outputs)):
        words += map(str, value if isinstance(value, list | tuple | set) else [value])
    invalidate_before_parsing(outputs, words)
