"""Coverage as SARIF: annotations in the operator list, for missing operators and unused entries."""

from opconform.reports.coverage import CoverageReport
from opconform.reports.formatting import format_names
from opconform.reports.model import SourceLocation
from opconform.reports.render.sarif_document import Annotation, serialize_log
from opconform.reports.repository import locate_file

_STATEMENTS = {
    "cover.missing": "The operator list covers each operator of the models.",
    "cover.unused": "A model needs each entry of the operator list.",
}


def render_coverage_sarif(coverage: CoverageReport) -> bytes:
    files = filter(None, map(locate_file, (coverage.source, *coverage.models)))
    list_location = locate_file(coverage.source)
    location = next(files, SourceLocation("pyproject.toml", 1))
    annotations = [
        Annotation(
            "cover.missing",
            f"{missing.operator}: {missing.reason}. Needed by {format_names(missing.models)}.",
            location,
            (missing.operator, missing.reason),
        )
        for missing in coverage.missing
    ]
    for unused in coverage.unused:
        hint = f" Did you mean {unused.suggestion}?" if unused.suggestion else ""
        line = max(unused.line, 1) if list_location else 1
        message = f"No model needs {unused.entry}.{hint}"
        entry_location = SourceLocation(location.path, line)
        annotations.append(
            Annotation("cover.unused", message, entry_location, unused.entry, "note")
        )
    return serialize_log(annotations, _STATEMENTS, coverage.notes)
