"""A SARIF 2.1.0 log within the limits of GitHub code scanning."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any, NamedTuple
from urllib.parse import quote

from opconform.reports.formatting import escape_line, escape_multiline, truncate_text
from opconform.reports.model import SourceLocation

MAX_RESULTS = 5000
"""GitHub shows no more results of one run."""
_MAX_TEXT_LENGTH = 1024
"""GitHub's limit for the description of a rule. It also keeps an upload under 10 MB."""
_SCHEMA = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)


class Annotation(NamedTuple):
    rule_id: str
    message: str
    location: SourceLocation
    identity: object
    """JSON data that is equal for the same problem in another run, and has no line number."""
    level: str = "error"


def serialize_log(
    annotations: Sequence[Annotation],
    statements: Mapping[str, str],
    warnings: Sequence[str] = (),
    error: str = "",
) -> bytes:
    """Encode `annotations`. `statements` describes each rule, and `error` an incomplete run."""
    notifications = [("error", error)] if error else []
    notifications += [("warning", warning) for warning in warnings]
    if len(annotations) > MAX_RESULTS:
        omission = f"This file has the first {MAX_RESULTS:,} of {len(annotations):,} results."
        notifications.append(("warning", omission))
    rule_ids = sorted({annotation.rule_id for annotation in annotations})
    occurrences: Counter[str] = Counter()
    results = []
    for annotation in annotations[:MAX_RESULTS]:
        identity = json.dumps([annotation.rule_id, annotation.identity])
        occurrences[digest := sha256(identity.encode()).hexdigest()[:16]] += 1
        results.append(_build_result(annotation, f"{digest}:{occurrences[digest]}"))
    rules = [_build_rule(rule_id, statements.get(rule_id) or rule_id) for rule_id in rule_ids]
    invocation = {
        "executionSuccessful": not error,
        "toolExecutionNotifications": [
            {"level": level, "message": _build_message(text)} for level, text in notifications
        ],
    }
    run = {
        "tool": {"driver": {"name": "opconform", "rules": rules}},
        "invocations": [invocation],
        "results": results,
    }
    log = {"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}
    return json.dumps(log, indent=1, ensure_ascii=False).encode() + b"\n"


def _build_message(text: str) -> dict[str, str]:
    """Escape `text`. In SARIF, `{0}` is a placeholder and `[text](target)` is a link."""
    text = escape_multiline(text).replace("{", "{{").replace("}", "}}").replace("](", "] (")
    return {"text": truncate_text(text, _MAX_TEXT_LENGTH)}


def _build_rule(rule_id: str, statement: str) -> dict[str, Any]:
    return {
        "id": escape_line(rule_id),
        "shortDescription": _build_message(statement.partition(". ")[0].removesuffix(".")),
        "fullDescription": _build_message(statement),
        "help": _build_message(statement),
        "properties": {"tags": ["correctness"]},
    }


def _build_result(annotation: Annotation, fingerprint: str) -> dict[str, Any]:
    location = annotation.location
    uri = quote(location.path, errors="backslashreplace")
    physical_location = {
        "artifactLocation": {"uri": uri, "uriBaseId": "%SRCROOT%"},
        "region": {"startLine": location.line},
    }
    return {
        "ruleId": escape_line(annotation.rule_id),
        "level": annotation.level,
        "message": _build_message(annotation.message),
        "locations": [{"physicalLocation": physical_location}],
        # GitHub reads only this key.
        "partialFingerprints": {"primaryLocationLineHash": fingerprint},
    }
