"""Writing of a report in each requested format."""

from pathlib import Path

from opconform.reports.files import write_atomically, write_report
from opconform.reports.model import Report
from opconform.reports.render.drawings import FigureBuilder

Destination = str | Path | None


def write_outputs(
    report: Report,
    *,
    json: Destination = None,
    junit: Destination = None,
    html: Destination = None,
    markdown: Destination = None,
    sarif: Destination = None,
    figure: FigureBuilder | None = None,
) -> None:
    """Write `report` to the path given for each format. `figure` builds the HTML drawings.

    Renderers are imported lazily, because most runs write no file.
    """
    if json:
        write_report(report, json)
    if junit:
        from opconform.reports.render.junit import render_junit

        write_atomically(Path(junit), render_junit(report))
    if markdown:
        from opconform.reports.render.markdown import render_markdown

        write_atomically(Path(markdown), render_markdown(report).encode())
    if sarif:
        from opconform.reports.render.sarif import render_sarif

        write_atomically(Path(sarif), render_sarif(report))
    if html:
        from opconform.reports.render.html import render_html

        write_atomically(Path(html), render_html(report, figure).encode())
