"""Descriptions of the drawings that a suite attaches to a failure. `html` renders them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal

from msgspec import Struct

from opconform.reports.model import Failure

MAX_AXIS_LENGTH = 20
HighlightStyle = Literal["plain", "chosen", "muted", "gap"]
StorageStyle = Literal["used", "wrong", "unused", "outside", "stray", "ellipsis"]


class ElementCell(Struct):
    label: str
    """The index of the element."""
    offset: int | None = None
    actual: str = ""
    """Its value, if a check has compared it."""
    expected: str = ""
    is_wrong: bool = False


class ElementRow(Struct, frozen=True):
    label: str
    cells: Sequence[ElementCell | None]


class StorageCell(Struct, frozen=True):
    label: str
    style: StorageStyle
    details: Sequence[str] = ()
    """The indices of the elements that are stored there, or the kind of a stray access."""
    offset: int | None = None


class LayoutDrawing(Struct, frozen=True):
    """A tensor's elements and its storage. None stands for omitted columns, rows or cells."""

    caption: str
    columns: Sequence[int | None]
    rows: Sequence[ElementRow | None]
    storage: Sequence[StorageCell]
    note: str = ""


class TableDrawing(Struct, frozen=True):
    caption: str
    header: Sequence[str]
    rows: Sequence[tuple[HighlightStyle, Sequence[str]]]
    note: str = ""


class OpsetSpan(Struct):
    first: int
    last: int
    label: str = ""
    style: HighlightStyle = "plain"


class SpansDrawing(Struct, frozen=True):
    """Labeled rows of opset ranges on a shared axis, with one opset marked."""

    caption: str
    lanes: Sequence[tuple[str, Sequence[OpsetSpan]]]
    marked: int | None = None
    note: str = ""

    @property
    def axis(self) -> Sequence[int]:
        """The opsets to draw: the whole range, or only the endpoints if it is too long."""
        spans = [span for _, lane_spans in self.lanes for span in lane_spans]
        endpoints = {span.first for span in spans} | {span.last for span in spans}
        if self.marked is not None:
            endpoints.add(self.marked)
        opsets = sorted(endpoints)
        if not opsets or opsets[-1] - opsets[0] >= MAX_AXIS_LENGTH:
            return opsets
        return range(opsets[0], opsets[-1] + 1)


Drawing = LayoutDrawing | TableDrawing | SpansDrawing
FigureBuilder = Callable[[str, Failure], Iterable[Drawing]]
"""Takes a rule id and a failure of that rule. It may raise if the case is malformed."""
