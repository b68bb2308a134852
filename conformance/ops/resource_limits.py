"""Telling a hang or a memory blow-up from an operator whose cost grows with an argument."""

from opconform.conformance.ops.requests import ProbeCalls, ProbeResult
from opconform.fuzz.engine.campaign import CaseResult
from opconform.fuzz.operators.calls import Call, Operand
from opconform.fuzz.operators.integers import estimate_cost, get_integers, replace_integers
from opconform.fuzz.outcomes import Discarded, Failed
from opconform.fuzz.triage.reproduction import Finding
from opconform.fuzz.workers.worker import Worker, WorkerCrash

TOO_EXPENSIVE = "time or memory grows with a large argument"
_MAX_SMALL_WORK = 4096
_MIN_ORDINARY_MAGNITUDE = 0.1
_MAX_ORDINARY_MAGNITUDE = 8


def is_small_call(call: Call) -> bool:
    """Return whether no size or value in `call` can justify much time or memory."""
    for _, atom in call.iterate_atoms():
        if isinstance(atom, Operand):
            if max(-atom.fill.low, atom.fill.high) > _MAX_ORDINARY_MAGNITUDE:
                return False
        elif isinstance(atom, int | float):
            is_ordinary = _MIN_ORDINARY_MAGNITUDE <= abs(atom) <= _MAX_ORDINARY_MAGNITUDE
            if atom and not is_ordinary:
                return False
    return estimate_cost(call)[1] <= _MAX_SMALL_WORK


def discard_if_too_large(result: CaseResult) -> CaseResult:
    """Return `result`, as a discard if its case has enlarged a call beyond the limits."""
    outcome = result.outcome
    is_beyond_limits = isinstance(outcome, Failed) and (
        outcome.exceeded_memory_limit or outcome.kind == "hang"
    )
    if is_beyond_limits and result.case.enlarges_tensors:
        return CaseResult(result.case, Discarded(TOO_EXPENSIVE, is_inapplicable=True))
    return result


def is_legitimately_expensive(worker: Worker, finding: Finding, was_shrunk: bool) -> bool:
    """Return whether the cost of the call of `finding` grows with an argument, as in `2**bits`.

    A hang that `was_shrunk` to a smaller call is never legitimate.
    """
    call, failure = finding.case.call, finding.failure
    is_expensive = failure.exceeded_memory_limit or (failure.kind == "hang" and not was_shrunk)
    if not is_expensive or finding.is_intermittent or is_small_call(call):
        return False
    # If the cost grows steadily, then a call with one integer lowered by 1 is expensive too.
    for position, value in get_integers(call).items():
        if value > _MAX_ORDINARY_MAGNITUDE:
            request = ProbeCalls([replace_integers(call, {position: value - 1})])
            reply = worker.send_request(request, worker.timeout)
            probe = None if isinstance(reply, WorkerCrash) else reply[0]
            if isinstance(probe, ProbeResult) and probe.is_accepted and not probe.is_slow:
                return False
    return True
