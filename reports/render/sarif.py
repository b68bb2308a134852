"""A report as SARIF: an annotation for each new failure, and for each rule that checked nothing."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from opconform.reports.formatting import escape_line, truncate_text
from opconform.reports.model import (
    Failure,
    Report,
    Result,
    SourceLocation,
    TargetInfo,
    get_signature,
)
from opconform.reports.render.sarif_document import Annotation, serialize_log
from opconform.reports.render.terminal import (
    explain_status,
    list_failure_details,
    summarize_report,
)
from opconform.reports.repository import find_repository_root, locate_file

_MAX_DETAIL_LENGTH = 300


def render_sarif(report: Report) -> bytes:
    fallbacks = {target.name: _locate_target(target) for target in report.targets}
    annotations = [
        annotation
        for result in report.results
        if result.is_faulty
        for annotation in _list_annotations(result, fallbacks[result.target])
    ]
    statements = {result.rule: result.statement for result in report.results if result.statement}
    # Code scanning closes the alerts that a successful run omits.
    is_complete = report.exit_code in (0, 1) and not any(
        result.is_not_reached for result in report.results
    )
    error = "" if is_complete else ": ".join(summarize_report(report))
    return serialize_log(annotations, statements, report.warnings, error)


def _list_annotations(result: Result, fallback: SourceLocation) -> Iterator[Annotation]:
    subject = escape_line(result.subject or result.target)
    new_failures = [failure for failure in result.failures if not failure.known]
    for failure in new_failures:
        location = failure.source
        lines = [f"{subject} fails {result.rule}.", *_describe_failure(failure)]
        if location and Path(location.path).is_absolute():
            lines.append(f"source: {Path(location.path).name}:{location.line}")
            location = None
        identity = result.target, result.subject, get_signature(failure)
        yield Annotation(result.rule, "\n".join(lines), location or fallback, identity)
    if result.display_status != "failed" or not new_failures:
        status = result.display_status
        message = f"{result.rule} on {subject}: {status}. {explain_status(result)}".strip()
        yield Annotation(result.rule, message, fallback, (result.target, result.subject, status))


def _describe_failure(failure: Failure) -> list[str]:
    details = [("input", failure.input.replace("\n", "; ")), *list_failure_details(failure)]
    return [
        f"{label}: {truncate_text(escape_line(text), _MAX_DETAIL_LENGTH)}"
        for label, text in details
    ]


def _locate_target(target: TargetInfo) -> SourceLocation:
    """Return the file of the repository that names or defines `target`, or else its settings."""
    words = [target.spec]
    with suppress(ValueError):
        words += reversed(shlex.split(target.spec.removeprefix("exec:")))
    names = [name for word in words for name in (word, word.rpartition(":")[0])]
    root = find_repository_root()
    # The variable holds `owner/repository/PATH@REF`.
    workflow = re.search(r"\.github/[^@]+", os.environ.get("GITHUB_WORKFLOW_REF", ""))
    names += [str(root / workflow[0])] if workflow else []
    names += ["pyproject.toml", str(root / "pyproject.toml")]
    return next(filter(None, map(locate_file, names)), SourceLocation("pyproject.toml", 1))
