"""Invalidation of an earlier run's reports, so that a run that fails leaves no passing one."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from opconform.reports.errors import UsageError
from opconform.reports.files import is_stream, read_report
from opconform.reports.model import Report
from opconform.reports.render.outputs import write_outputs

_HEADER_BYTES = 1024
_RENDERED_HEADER = re.compile(
    r'(<\?xml [^>]*>\s*)?<testsuites name="opconform"'
    r'|\{\s*"\$schema": "[^"]*sarif.*"name": "opconform"'
    r"|# opconform: [A-Z]+\n\n"
    r"|\s*<!doctype html>.*<title>[A-Z ]+ · opconform · ",
    re.DOTALL,
)


def invalidate_reports(outputs: Mapping[str, str]) -> None:
    """Replace each existing report with an empty, interrupted one. Leave other files unchanged.

    `outputs` maps a format to a file. Unlike deletion, replacement keeps the file's mode.
    """
    placeholder = Report(seed=0, interrupted=True, targets=[], results=[])
    for output_format, name in outputs.items():
        if _is_report(Path(name)):
            try:
                write_outputs(placeholder, **{output_format: name}, figure=None)
            except UsageError:  # the disk may be full
                with suppress(OSError):
                    Path(name).unlink()


def _is_report(path: Path) -> bool:
    try:
        if is_stream(path):
            return False
        with path.open("rb") as file:
            header = file.read(_HEADER_BYTES).decode(errors="replace")
        if not _RENDERED_HEADER.match(header):
            read_report(path)
    except (OSError, ValueError, UsageError):
        return False
    return True
