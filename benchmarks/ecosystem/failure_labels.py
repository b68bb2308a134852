"""The model-labelled verdicts on each library's failures, from labels/LIBRARY.toml.

[[label]]
operator = "library::pool"      # the result's subject, or a glob
rule = "ops.gradient"
what = "gradient of input"      # the failure's `what`
verdict = "valid"               # or "validation", or "false-alarm"
cause = "pool-border-gradient"  # equal for all failures with one root cause
upstream = "csrc/cpu/pool.cpp, pool_backward"

A label of `ops.validation` needs no `what`. Any label may have `message`, a substring of the
failure's message. The first label that matches a failure applies. A `note` that starts with
"inexact" marks a missing check whose inferred constraint is not the real one.
"""

from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

import msgspec

from opconform.reports.model import VALIDATION_RULE_ID


class Label(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    operator: str
    rule: str
    what: str | None = None
    message: str = ""
    verdict: Literal["valid", "validation", "false-alarm"]
    """Whether the operator is wrong on a valid call, lacks a check of its input, or is correct."""
    cause: str
    upstream: str
    """The location in the library's source that supports the verdict."""
    note: str = ""

    def __post_init__(self):
        if self.what is None and self.rule != VALIDATION_RULE_ID:
            raise ValueError(f"a label of {self.rule} needs `what`")

    def matches_failure(self, result, failure):
        return (
            fnmatchcase(result.subject, self.operator)
            and result.rule == self.rule
            and self.what in (None, failure.what)
            and self.message in failure.message
        )


class _LabelFile(msgspec.Struct, forbid_unknown_fields=True):
    label: list[Label] = []


def read_labels(library_name):
    path = Path(__file__).with_name("labels") / f"{library_name}.toml"
    return msgspec.toml.decode(path.read_bytes(), type=_LabelFile).label


def find_label(labels, result, failure):
    return next((label for label in labels if label.matches_failure(result, failure)), None)
