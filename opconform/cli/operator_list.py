"""The output of `opconform ops --list`."""

from collections import Counter
from collections.abc import Sequence
from typing import get_args

from rich.text import Text

from opconform.adapters.operator_listing import OperatorListing
from opconform.reports.formatting import format_count, format_target
from opconform.reports.model import Implementation, TargetInfo
from opconform.reports.render.styles import make_styled_line
from opconform.reports.render.terminal import print_lines

_HEADERS = ("kernel", "fake", "backward")
_SUMMARIES = {
    "kernel": "implemented",
    "composite": "composite",
    "fallback": "by the fallback",
    "missing": "missing",
}


def print_operator_list(
    target: TargetInfo, device: str, operators: Sequence[OperatorListing]
) -> None:
    rows = [*map(_list_cells, operators)]
    widths = [max(map(len, column)) for column in zip(_HEADERS, *rows, strict=True)]
    lines = [Text("  ".join((*map(str.ljust, _HEADERS, widths), "schema")), "bold")]
    for operator, cells in zip(operators, rows, strict=True):
        text = "  ".join((*map(str.ljust, cells, widths), operator.schema))
        lines.append(make_styled_line(text, "" if operator.has_kernel else "dim"))
    summary = f"{_summarize_kernels(operators)} for {device} · {format_target(target)}"
    print_lines([*lines, Text(), make_styled_line(summary)])


def _list_cells(operator: OperatorListing) -> list[str]:
    flags = operator.has_kernel, operator.has_fake_kernel, operator.has_backward
    kernel, *others = ("yes" if flag else "no" for flag in flags)
    if operator.implementation in ("composite", "fallback"):
        kernel = operator.implementation
    return [kernel, *others]


def _summarize_kernels(operators: Sequence[OperatorListing]) -> str:
    counts = Counter(operator.implementation for operator in operators)
    parts = [
        f"{counts[kind]:,} {_SUMMARIES[kind]}" for kind in get_args(Implementation) if counts[kind]
    ]
    if not parts:
        parts = [f"{sum(operator.has_kernel for operator in operators):,} with a kernel"]
    return ", ".join([format_count(len(operators), "operator"), *parts])
