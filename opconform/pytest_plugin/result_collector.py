"""Collects the results of a pytest run, from this process and from xdist workers."""

import json
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from opconform.reports.baseline import OperatorRecord
from opconform.reports.formatting import format_target
from opconform.reports.model import INPUT_SEARCH_RULE_ID, Result, TargetInfo
from opconform.runner.rule_registry import get_all_rules, get_target_rules
from opconform.runner.session import Session


class CollectionSummary(Struct):
    """The session state that results from collection, which the xdist controller does not run."""

    selection: list[str]
    warnings: list[str]
    operator_records: dict[str, OperatorRecord | None]
    output_conflict: str
    error_message: str


class RunUpdate(Struct):
    """A message from a test or a worker to the collector. It is sent as JSON text."""

    targets: list[TargetInfo] = []
    results: list[Result] = []
    tests: dict[str, tuple[str, str]] = {}
    """The target, and the rule or operator, of each collected test, by its node id."""
    collection: CollectionSummary | None = None

    def __str__(self) -> str:
        return json.dumps(msgspec.to_builtins(self))


def create_error_update(session: Session, spec: str, name: str, reason: str) -> RunUpdate:
    """Create an update in which the rule or operator `name` ends in an error on `spec`."""
    target = session.pool.targets.get(spec) or TargetInfo(spec, "", spec)
    rule_id, subject = (INPUT_SEARCH_RULE_ID, name) if ":" in name else (name, None)
    result = Result(
        target=target.name, rule=rule_id, subject=subject, status="error", reason=reason
    )
    result.statement = get_all_rules()[rule_id].statement
    return RunUpdate([target], [result])


class ResultCollector:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.error_message = ""
        self._tests: dict[str, tuple[str, str]] = {}
        self._finished_tests: set[str] = set()
        self._checked_or_skipped: set[str] = set()
        self._results: list[Result] = []
        self._partial_results: dict[str, list[Result]] = {}
        """By worker, the results so far of the task that it is running."""

    def receive_update(self, worker: str, text: str) -> None:
        self._partial_results[worker] = self._apply_update(text).results

    def record_test_report(self, report: Any) -> None:
        """Record `report`, which is pytest's report of one phase of a test."""
        if encoded_update := getattr(report, "opconform", None):
            self._results += self._apply_update(encoded_update).results
        if encoded_update or report.skipped:
            self._checked_or_skipped.add(report.nodeid)
        # xdist creates a report without a phase for the test that a lost worker was running.
        if report.when == "call" or (report.when == "setup" and not report.passed):
            self._finished_tests.add(report.nodeid)

    def list_unchecked_tests(self) -> list[str]:
        """List the node ids of the selected tests that were not skipped and gave no result."""
        return [node_id for node_id in self._tests if node_id not in self._checked_or_skipped]

    def fail_unfinished_tests(self, reason: str) -> None:
        """Record an error with `reason` for each unfinished test, and keep its partial result."""
        results = {
            (result.target, result.title): result
            for result in self.get_results(include_partial=True)
        }
        for node_id, (spec, name) in self._tests.items():
            if node_id not in self._finished_tests:
                update = create_error_update(self._session, spec, name, reason)
                (target,), (error,) = update.targets, update.results
                self._session.pool.targets[spec] = target
                self.error_message = reason
                partial_result = results.get((target.name, error.title), error)
                self._results.append(replace(partial_result, status="error", reason=reason))

    def get_results(self, include_partial: bool) -> list[Result]:
        """Return the results in the order of the command line.

        With `include_partial`, add the results that no test has reported yet.
        """
        session = self._session
        groups = [self._results]
        if include_partial:
            groups = [session.get_partial_results(), *self._partial_results.values(), *groups]
        latest = {(result.target, result.title): result for group in groups for result in group}
        target_order = {
            target.name: index for index, target in enumerate(session.pool.list_report_targets())
        }
        rule_order = {rule_id: index for index, rule_id in enumerate(get_target_rules(), 1)}

        def get_sort_key(result: Result) -> tuple[int, str, int]:
            return target_order[result.target], result.subject or "", rule_order.get(result.rule, 0)

        return sorted(latest.values(), key=get_sort_key)

    def _apply_update(self, text: str) -> RunUpdate:
        update = msgspec.convert(json.loads(text), RunUpdate)
        self._tests |= update.tests
        if summary := update.collection:
            session = self._session
            session.selection = summary.selection
            session.operators.warnings = summary.warnings
            session.operators.history.records = summary.operator_records
            session.guard.conflict = session.guard.conflict or summary.output_conflict
            self.error_message = self.error_message or summary.error_message
        for target in update.targets:
            self._register_target(target, update)
        return update

    def _register_target(self, target: TargetInfo, update: RunUpdate) -> None:
        """Record `target`. Fail the results of `update` if workers have different versions."""
        first = self._session.pool.targets.setdefault(target.spec, target)
        if target == first:
            return
        self.error_message = (
            f"{target.spec} is {format_target(first)} on one worker and "
            f"{format_target(target)} on another: install the same on each"
        )
        for result in update.results:
            result.target, result.status = first.name, "error"
            result.reason = result.reason or self.error_message
