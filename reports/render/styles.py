"""Colors of terminal output."""

from rich.text import Text

from opconform.reports.formatting import escape_line

STATUS_STYLES = {
    "passed": "green",
    "known": "yellow",
    "failed": "bold red",
    "lost": "bold red",
    "unsupported": "dim",
    "unexercised": "bold red",
    "error": "bold magenta",
}


def make_styled_line(text: str, style: str = "") -> Text:
    return Text(escape_line(text), style)
