"""Selecting the reproducer of a finding, by running a target's candidates in new workers."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

from opconform.fuzz.outcomes import Diagnosis, Failed
from opconform.fuzz.rule import Rule
from opconform.fuzz.triage.reproduction import Finding, Triage
from opconform.fuzz.workers.fork_server import describe_exit
from opconform.fuzz.workers.requests import (
    DiagnoseFailure,
    ReproducerCandidates,
    RunScript,
    WriteReproducers,
)
from opconform.fuzz.workers.scripts import Script, ScriptError
from opconform.fuzz.workers.worker import IdleCrashError, Worker, WorkerCrash

NEEDS_OPCONFORM = "no standalone reproducer showed this failure, so its reproducer uses opconform"
NOT_SHOWN = "its reproducer did not show this failure when it was run"
_HANG_TIMEOUT_SECONDS = 0.5
_COMPARED_MESSAGE_LENGTH = 48
_ALLOCATOR_MESSAGE = re.compile(r"free\(\)|alloc|corrupt|munmap")


class SelectedReproducer(NamedTuple):
    source: str
    note: str = ""


def select_reproducer(
    worker: Worker, rule: Rule[Any], finding: Finding, is_known: bool
) -> SelectedReproducer:
    """Return the first candidate that shows the failure of `finding`, or else a fallback.

    With `is_known`, only the first candidate is run, and the fallback is the last one.
    """
    cases, failure = [*finding.earlier, finding.case], finding.failure
    try:
        candidates = worker.send_query(WriteReproducers(rule.id, cases, failure))
    except IdleCrashError as error:  # the case had corrupted the heap, or did when run again
        failure = error.failure
        candidates = None
        with suppress(IdleCrashError):
            candidates = worker.send_query(WriteReproducers(rule.id, cases, failure))
    if isinstance(candidates, str):
        return SelectedReproducer(candidates)
    if not (candidates and candidates.scripts):
        return SelectedReproducer(write_generic_reproducer(worker, rule, cases))
    scripts = candidates.scripts
    if is_known and failure.kind == "hang":
        return SelectedReproducer(scripts[0].source)
    for script in scripts[:1] if is_known else scripts:
        outcome = _run_in_new_worker(worker, script, failure)
        if _shows_failure(script, outcome, failure):
            return SelectedReproducer(_add_heap_check(candidates, script, outcome))
    fallback = _add_heap_check(candidates, scripts[-1], failure)
    if is_known:
        return SelectedReproducer(fallback)
    if not finding.is_intermittent:
        case_outcome = Triage(rule, worker, ()).run_in_new_worker(cases, worker.timeout)
        worker.terminate_process()
        if finding.failure.matches(case_outcome):
            generic = write_generic_reproducer(worker, rule, cases)
            return SelectedReproducer(generic, NEEDS_OPCONFORM)
    return SelectedReproducer(fallback, NOT_SHOWN)


def diagnose_finding(worker: Worker, rule: Rule[Any], finding: Finding) -> Diagnosis:
    """Return the target's diagnosis. Shrinking may have made a reachable failure unreachable."""
    diagnosis = _request_diagnosis(worker, DiagnoseFailure(rule.id, finding.case, finding.failure))
    if diagnosis.depends_on_size and (original := finding.original_case):
        other = _request_diagnosis(worker, DiagnoseFailure(rule.id, original, finding.failure))
        if other.reachability.startswith("yes"):
            return Diagnosis(diagnosis.cause, f"{other.reachability}, for the larger {original}")
    return diagnosis


def _request_diagnosis(worker: Worker, request: DiagnoseFailure) -> Diagnosis:
    for _ in range(2):  # an earlier case may have corrupted the heap
        with suppress(IdleCrashError):
            return worker.send_query(request)
    return Diagnosis()


def write_generic_reproducer(worker: Worker, rule: Rule[Any], cases: list[Any]) -> str:
    stored_cases = [rule.cases.kind.encode_case(case) for case in cases]
    return worker.fork_server.factory.write_reproducer(rule.id, stored_cases)


def _run_in_new_worker(
    worker: Worker, script: Script, failure: Failed
) -> Failed | ScriptError | None:
    """Return the crash, hang or exception that ends `script`, or None if it succeeds."""
    expects_hang, timeout = failure.kind == "hang", worker.timeout
    if expects_hang:
        timeout = _HANG_TIMEOUT_SECONDS + 2 * worker.timeout_policy.longest_case_seconds
    request = RunScript(script, has_grace_period=not expects_hang, needs_warm_up=failure.is_abort)
    worker.terminate_process()
    try:
        reply = worker.send_request(request, timeout)
    except IdleCrashError as error:
        return error.failure
    finally:
        worker.terminate_process()
    return reply.failure if isinstance(reply, WorkerCrash) else reply


def _shows_failure(script: Script, outcome: Failed | ScriptError | None, failure: Failed) -> bool:
    """Return whether `outcome` of `script` has the cause that `failure` reports."""
    if outcome is None:
        return False
    if isinstance(outcome, Failed):
        return _is_same_crash(script, outcome, failure)
    if script.error_pattern:
        return bool(re.match(script.error_pattern, outcome.description))
    if outcome.is_failed_assertion:
        return (
            failure.kind == "wrong" or failure.exceeded_memory_limit or script.detects_memory_error
        )
    return _is_same_error(outcome.description, failure.actual)


def _is_same_crash(script: Script, outcome: Failed, failure: Failed) -> bool:
    if outcome.exceeded_memory_limit:
        # Outside a worker there is no limit, so the script must check its own memory use.
        return failure.exceeded_memory_limit and "assert " in script.source
    # Corrupted memory ends a process by either signal.
    if script.detects_memory_error or failure.is_memory_error or failure.is_abort:
        return outcome.is_memory_error or outcome.is_abort
    if "hang" in (outcome.kind, failure.kind):
        return outcome.kind == failure.kind
    exit_description = outcome.actual.partition(" after printing ")[0]
    return exit_description != describe_exit(0) and failure.actual.startswith(exit_description)


def _is_same_error(description: str, reported: str) -> bool:
    """Return whether `reported` quotes the error with `description`, apart from any numbers."""
    description, reported = (re.sub(r"\d+", "0", text) for text in (description, reported))
    type_name, _, message = description.partition(": ")
    if reported.startswith("DeviceFaultError: "):  # the runtime's own error has another type
        return message.startswith(reported.partition(": ")[2][:_COMPARED_MESSAGE_LENGTH])
    # A failure quotes only the first paragraph of a message, or only the type.
    _, separator, quoted = reported.partition(type_name)
    quoted = quoted.removeprefix(":").strip()
    return bool(separator) and message.startswith(quoted[:_COMPARED_MESSAGE_LENGTH])


def _add_heap_check(
    candidates: ReproducerCandidates, script: Script, outcome: Failed | ScriptError | None
) -> str:
    """Return the source of `script`, with the worker's heap check if that caused `outcome`."""
    if not (isinstance(outcome, Failed) and outcome.is_abort):
        return script.source
    is_from_allocator = outcome.is_worker_error or _ALLOCATOR_MESSAGE.search(outcome.actual)
    return candidates.heap_check + script.source if is_from_allocator else script.source
