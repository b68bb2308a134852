"""Rendering of a report as one HTML page that needs no other file and no network.

The totals and the card of each failure are rendered here. The page's script builds the tables from
an index, one screen at a time, so that a large report opens quickly.
"""

import re
import zlib
from base64 import b64encode
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from hashlib import sha256
from importlib.resources import files
from urllib.parse import urlencode

import msgspec
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from opconform.reports.formatting import (
    escape_line,
    escape_multiline,
    format_count,
    format_libraries,
    format_names,
    format_target,
)
from opconform.reports.guidance import MAX_LISTED_SUGGESTIONS, suggest_methods
from opconform.reports.model import Failure, Report, Result
from opconform.reports.render.drawings import FigureBuilder
from opconform.reports.render.page_index import build_page_index, compute_digest, format_link
from opconform.reports.render.page_states import STATES, compute_totals, summarize_page
from opconform.reports.render.shared_causes import collapse_shared_causes
from opconform.reports.render.terminal import collect_notes, list_failure_details

MAX_DRAWN_FAILURES = 2000
MAX_STATIC_CARDS = 50
"""The number of failures that a browser without JavaScript shows."""
_TEMPLATE_PACKAGE = "opconform.reports.render"
_TEMPLATE_DIRECTORY = "page"
_STYLE_FILES = ("page.css", "tables.css", "drawer.css", "drawings.css")
_SCRIPT_FILES = ("dom.js", "route.js", "model.js", "matrix.js", "lists.js", "drawer.js", "page.js")
_CARD_BLOCK_SIZE = 32
_CODE_SPAN = re.compile(r"(?<!`)`([^`\n]+)`(?!`)")


def render_html(report: Report, figure: FigureBuilder | None = None) -> str:
    """Render `report` as a page. `figure` builds the drawings that accompany each failure."""
    failures = [(result, failure) for result in report.results for failure in result.failures]
    # The results with failures on invalid calls are last already.
    ranking = sorted(range(len(failures)), key=lambda index: failures[index][1].known)
    drawn_indices = set(ranking[:MAX_DRAWN_FAILURES])
    labels = {target.name: format_target(target) for target in report.targets}
    cards = [
        _render_card(result, failure, labels[result.target], figure, index in drawn_indices)
        for index, (result, failure) in enumerate(failures)
    ]
    status, summary = summarize_page(report)
    script = _read_assets(_SCRIPT_FILES)
    return (
        _create_environment()
        .get_template("page.html")
        .render(
            report=report,
            status=status,
            summary=summary,
            states=STATES,
            totals=[compute_totals(report, target) for target in report.targets],
            suggestions=[
                (target, suggestion)
                for target in report.targets
                for suggestion in suggest_methods(report.get_results(target))[
                    :MAX_LISTED_SUGGESTIONS
                ]
            ],
            notes=[note for note, _ in collect_notes(report)],
            shared_causes=[
                (result, failure)
                for result in collapse_shared_causes(
                    [item for item in report.results if item.failures]
                )
                for failure in result.failures
                if failure.cause
            ],
            static_cards=[Markup(cards[index]) for index in ranking[:MAX_STATIC_CARDS]],
            failure_count=len(failures),
            index=_embed_json(msgspec.json.encode(build_page_index(report))),
            cards=_compress_cards(cards),
            block_size=_CARD_BLOCK_SIZE,
            style=Markup(_read_assets(_STYLE_FILES)),
            script=Markup(script),
            script_hash=b64encode(sha256(script.encode()).digest()).decode(),
        )
    )


@cache
def _create_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(_TEMPLATE_PACKAGE, _TEMPLATE_DIRECTORY),
        autoescape=True,
        auto_reload=False,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_escape_value,
    )
    environment.filters |= {"code_spans": _render_code_spans, "number": "{:,}".format}
    environment.globals |= {
        "compute_digest": compute_digest,
        "format_count": format_count,
        "format_filter_link": _format_filter_link,
        "format_libraries": format_libraries,
        "format_link": format_link,
        "format_names": format_names,
        "list_failure_details": list_failure_details,
    }
    return environment


def _render_card(
    result: Result, failure: Failure, label: str, figure: FigureBuilder | None, is_drawn: bool
) -> str:
    get_template = _create_environment().get_template
    drawings = ""
    if figure and is_drawn:
        # A stored case may be malformed. Its failure is then shown without a drawing.
        with suppress(Exception):
            drawings = get_template("drawings.html").render(drawings=figure(result.rule, failure))
    return get_template("card.html").render(
        result=result,
        failure=failure,
        target_label=label,
        drawings=Markup(drawings),
        max_drawn_count=0 if is_drawn else MAX_DRAWN_FAILURES,
    )


def _read_assets(names: Sequence[str]) -> str:
    directory = files(_TEMPLATE_PACKAGE).joinpath(_TEMPLATE_DIRECTORY)
    return "\n".join(directory.joinpath(name).read_text("utf-8") for name in names)


def _compress_cards(cards: Sequence[str]) -> Markup:
    """Encode each block of `cards` as a line, which the script decodes only to show one of them.

    Reproducers are most of a large page, and as plain text they would double its loading time.
    """
    starts = range(0, len(cards), _CARD_BLOCK_SIZE)
    blocks = (msgspec.json.encode(cards[start : start + _CARD_BLOCK_SIZE]) for start in starts)
    return Markup(b"\n".join(b64encode(zlib.compress(block, level=4)) for block in blocks).decode())


def _embed_json(data: bytes) -> Markup:
    """Escape `data` so that no string in it can end its `script` element."""
    return Markup(data.replace(b"<", rb"\u003c").decode())


def _escape_value(value: object) -> object:
    """Escape the control characters in `value`. Jinja calls this for every expression."""
    return escape_multiline(value) if type(value) is str else value


def _render_code_spans(text: str) -> Markup:
    """Escape `text`, and render what is between single backticks as code."""
    escaped = str(Markup.escape(escape_multiline(text)))
    return Markup(_CODE_SPAN.sub(r"<code>\1</code>", escaped))


def _format_filter_link(**filters: str) -> str:
    return "#?" + urlencode({name: escape_line(value) for name, value in filters.items()})
