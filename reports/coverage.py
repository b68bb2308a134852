"""The JSON report of `opconform cover`."""

import json

import msgspec

from opconform.reports.files import encode_json_text

FORMAT = 1


class NeededOperator(msgspec.Struct, frozen=True):
    operator: str
    models: list[str]


class MissingOperator(msgspec.Struct, frozen=True):
    """One reason why the list does not cover an operator. An operator may have several."""

    operator: str
    reason: str
    models: list[str]


class UnusedEntry(msgspec.Struct, frozen=True):
    entry: str
    line: int
    suggestion: str | None


class CoverageReport(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    covered: bool
    runtime: str
    source: str = msgspec.field(name="list")
    models: list[str]
    needed: list[NeededOperator]
    missing: list[MissingOperator]
    unused: list[UnusedEntry]
    notes: list[str]


def encode_coverage_report(coverage: CoverageReport) -> bytes:
    return encode_json_text(json.dumps(msgspec.to_builtins(coverage), indent=2, ensure_ascii=False))
