"""Baselines: the failures that have been triaged, and the rules that ran."""

import json
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from opconform.reports.files import encode_json_text, read_versioned_json, write_atomically
from opconform.reports.model import FailureKind, HasSignature, Report, Result, get_signature

FORMAT = 1
# Nesting depths in the JSON document.
_TARGET_FIELD_DEPTH = 3
_ENTRY_FIELD_DEPTH = 6
# The fields of `BaselineEntry` that its author fills in, and that an update preserves.
_TRIAGE_FIELDS = ("reason", "severity", "location", "upstream")

Severity = Literal["high", "medium", "low", ""]
"""In descending order. The empty string means that the entry is not rated."""


class BaselineEntry(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """A known failure: its signature, its smallest case and its regression cases."""

    reason: str
    severity: Severity = ""
    location: str = ""
    """The file path and function of the fault in the target's source."""
    upstream: str = ""
    """The URL of an issue or pull request that reports the fault."""
    kind: FailureKind
    what: str
    features: list[str]
    case: Any
    intermittent: bool = False
    """The case does not fail on every run."""
    earlier: list[Any] = []
    """Cases that must run first, if the failure depends on order."""
    passing: list[Any] = []
    """Passing cases with the same features. If one fails, that is a new failure."""


class OperatorSource(Struct, frozen=True, order=True, omit_defaults=True):
    """A module or shared library whose import registers an operator."""

    module: str
    file: str = ""
    """Relative to the baseline's directory. Empty for an installed module."""


class OperatorRecord(Struct, omit_defaults=True):
    """The sources and tags that select an operator, used to detect its removal."""

    sources: list[OperatorSource]
    tags: list[str] = []


class TargetBaseline(Struct, omit_defaults=True, forbid_unknown_fields=True):
    version: str
    rules: dict[str, list[BaselineEntry]]
    """The known failures of every rule that ran, keyed by `Result.title`."""
    operators: dict[str, OperatorRecord] = {}


class Baseline(Struct, kw_only=True, forbid_unknown_fields=True):
    format: int = FORMAT
    baselines: dict[str, TargetBaseline]
    """Keyed by `TargetInfo.baseline_name`."""

    @property
    def digest(self) -> str:
        """A hash of the content, or an empty string if the baseline has no targets."""
        return sha256(msgspec.json.encode(self)).hexdigest()[:12] if self.baselines else ""

    def merge_report(
        self, report: Report, operators: Mapping[str, OperatorRecord | None] | None = None
    ) -> "Baseline":
        """Return a copy that accepts the failures of `report`, and keeps rules that did not run.

        An operator whose record in `operators` is None was removed, and loses its entries.
        """
        baselines = dict(self.baselines)
        for target in report.targets:
            previous = baselines.get(target.baseline_name, TargetBaseline("", {}))
            rules = dict(previous.rules)
            records: dict[str, OperatorRecord | None] = dict(previous.operators)
            for result in report.get_results(target):
                if result.status in ("passed", "known", "failed"):
                    rules[result.title] = _merge_entries(rules.get(result.title, []), result)
                if operators and result.subject in operators:
                    records[result.task_name] = operators[result.task_name]
            removed = {name for name, record in records.items() if record is None}
            # A key of `rules` is a rule id, followed by a space and the operator if there is one.
            titles = [title for title in sorted(rules) if title.partition(" ")[2] not in removed]
            baselines[target.baseline_name] = TargetBaseline(
                target.version,
                {title: rules[title] for title in titles},
                {name: record for name in sorted(records) if (record := records[name])},
            )
        return Baseline(baselines=dict(sorted(baselines.items())))


def _merge_entries(old_entries: list[BaselineEntry], result: Result) -> list[BaselineEntry]:
    """Add the failures of `result` to `old_entries`, and drop the entries that it shows fixed."""
    # Cases are compared as JSON text, because in Python -0.0 == 0.0 and 1 == True.
    fixed_cases = {json.dumps(case) for case in result.mended}
    failing_keys = {_get_case_key(failure) for failure in result.failures}
    failing_signatures = {get_signature(failure) for failure in result.failures}
    entries = {}
    for entry in old_entries:
        signature = get_signature(entry)
        # A newer opconform may compute other features, and so another signature, for one case.
        is_superseded = _get_case_key(entry) in failing_keys and signature not in failing_signatures
        if json.dumps(entry.case) not in fixed_cases and not is_superseded:
            entries[signature] = entry

    entries_by_case = {_get_case_key(entry): entry for entry in old_entries}
    entries_by_reason = {entry.reason: entry for entry in old_entries if entry.reason}
    for failure in result.failures:
        entry = msgspec.convert(failure, BaselineEntry, from_attributes=True)
        signature = get_signature(entry)
        if stored_entry := entries.get(signature):
            entry.intermittent |= stored_entry.intermittent
        # If both the signature and the case changed, only `reason` identifies the old entry.
        old_entry = (
            stored_entry
            or entries_by_case.get(_get_case_key(entry))
            or entries_by_reason.get(entry.reason)
        )
        if old_entry:
            _copy_triage_fields(old_entry, entry)
        entries[signature] = entry
    return [entries[signature] for signature in sorted(entries)]


def _copy_triage_fields(source: BaselineEntry, destination: BaselineEntry) -> None:
    """Copy the non-empty triage fields of `source`, which may have been edited during the run."""
    for name in _TRIAGE_FIELDS:
        setattr(destination, name, getattr(source, name) or getattr(destination, name))


def _get_case_key(failure: HasSignature) -> tuple[str, str, str]:
    """Return a key that identifies `failure` by its case, independently of its features."""
    return json.dumps(failure.case), failure.kind, failure.what


def read_baseline(path: Path) -> Baseline:
    return read_versioned_json(path, Baseline, "baseline", FORMAT)


def write_baseline(baseline: Baseline, path: Path) -> None:
    write_atomically(path, encode_json_text(_format_json(msgspec.to_builtins(baseline))))


def _format_json(value: Any, depth: int = 0, key: str = "") -> str:
    """Format `value` as JSON with one case on each line, so that a diff is easy to review.

    `depth` is the nesting depth of `value`, and `key` is its key in the parent object.
    """
    is_case_list = depth == _ENTRY_FIELD_DEPTH and key in ("passing", "earlier")
    is_single_line = depth >= _ENTRY_FIELD_DEPTH and not is_case_list
    if is_single_line or not value or not isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, list):
        lines = [_format_json(item, depth + 1) for item in value]
    elif depth == _TARGET_FIELD_DEPTH and key == "operators":
        lines = [f"{json.dumps(name)}: {json.dumps(record)}" for name, record in value.items()]
    else:
        lines = [
            f"{json.dumps(name)}: {_format_json(item, depth + 1, name)}"
            for name, item in value.items()
        ]
    opening, closing = ("{", "}") if isinstance(value, dict) else ("[", "]")
    line_break = "\n" + " " * depth
    return f"{opening}{line_break} " + f",{line_break} ".join(lines) + line_break + closing
