"""The source location of a finding, from its crash or from its target's `locate_failure`."""

from contextlib import suppress
from functools import partial
from typing import Any

from msgspec import Struct

from opconform.fuzz.outcomes import Failed, evaluate_case
from opconform.fuzz.rule import Rule
from opconform.fuzz.triage.reproduction import Finding
from opconform.fuzz.workers.heartbeat import CASE_INDEX, IDLE
from opconform.fuzz.workers.requests import WorkerContext
from opconform.fuzz.workers.worker import IdleCrashError, Worker, WorkerCrash
from opconform.reports.model import SourceLocation
from opconform.reports.repository import find_declaration, find_repository_root, make_relative


class LocateFailure(Struct):
    """A worker request for the location of `failure`, with the path that the worker sees."""

    rule_id: str
    case: Any
    failure: Failed
    may_run_case: bool

    def run(self, context: WorkerContext) -> SourceLocation | None:
        target, rule = context.target, context.rules[self.rule_id]
        if not hasattr(target, "locate_failure"):
            return None
        run_case = partial(evaluate_case, rule, target, self.case) if self.may_run_case else None
        context.make_case_runner(rule)  # this warms up the target, outside the timeout
        context.heartbeat[CASE_INDEX] = 0
        location: SourceLocation | None = target.locate_failure(
            rule, self.case, self.failure, run_case
        )
        context.heartbeat[CASE_INDEX] = IDLE
        return location


def locate_finding(worker: Worker, rule: Rule[Any], finding: Finding) -> SourceLocation | None:
    """Return the line that `finding` is reported at, relative to the repository's root."""
    location = finding.failure.source or _request_location(worker, rule, finding)
    location = location and make_relative(location)
    if not location and rule.id.startswith("ops."):
        return find_declaration(find_repository_root(), finding.case.call.operator)
    return location


def _request_location(worker: Worker, rule: Rule[Any], finding: Finding) -> SourceLocation | None:
    for may_run_case in (False,) if rule.runs_in_child_process else (True, False):
        with suppress(IdleCrashError):  # an earlier case may have corrupted the heap
            request = LocateFailure(rule.id, finding.case, finding.failure, may_run_case)
            if not isinstance(reply := worker.send_request(request), WorkerCrash):
                return reply
    return None
