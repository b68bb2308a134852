"""The requests that the input search of an operator sends to a worker."""

from math import prod
from time import process_time

from msgspec import Struct

from opconform.conformance.ops.buffers import build_inputs, cache_result, preload_inputs
from opconform.conformance.ops.contract import ExecutionConfig, ExecutionResult, Rejection
from opconform.conformance.ops.rules.survives import check_rejection
from opconform.fuzz.operators.calls import Call, OperatorSchema
from opconform.fuzz.operators.corpus import CallFeedback
from opconform.fuzz.outcomes import Failed, convert_to_crash
from opconform.fuzz.rule import MismatchError
from opconform.fuzz.workers.heartbeat import CASE_INDEX, IDLE
from opconform.fuzz.workers.requests import FindUnsupportedReason, WorkerContext

# The guard pages keep an invalid call from corrupting the heap through its arguments.
_PROBE_CONFIG = ExecutionConfig(traces_coverage=True, guard_pages="around")
_SLOW_CALL_SECONDS = 0.03
_LARGE_RESULT_ELEMENTS = {False: 2**18, True: 2**13}
"""By whether the operator has planned outputs, which makes each call run twice."""


class ListOperators(Struct):
    """A request for the schemas of the selected operators, and the examples of their calls."""

    def run(self, context: WorkerContext) -> tuple[list[OperatorSchema], list[Call]]:
        return context.target.list_operators(), context.target.list_examples()


class FindUnsupportedRules(Struct):
    """A request for the reason, by id, of each rule in `rule_ids` that the backend cannot run."""

    rule_ids: list[str]

    def run(self, context: WorkerContext) -> dict[str, str]:
        return {
            rule_id: reason
            for rule_id in self.rule_ids
            if (reason := FindUnsupportedReason(rule_id).run(context))
        }


class ProbeResult(Struct, kw_only=True):
    feedback: CallFeedback
    rejection: Rejection | None
    has_large_result: bool
    has_no_output: bool
    """Every result is an empty tensor, so the kernel may have accessed nothing."""
    has_resized_argument: bool
    cpu_seconds: float
    """Processor time, which the load of the machine hardly changes."""
    has_lost_device: bool
    failure: Failed | None

    @property
    def is_accepted(self) -> bool:
        return self.feedback.error_message is None

    @property
    def is_slow(self) -> bool:
        return self.cpu_seconds > _SLOW_CALL_SECONDS


class ProbeCalls(Struct):
    """A request to find out which `calls` are accepted. The reply ends early on a lost device."""

    calls: list[Call]
    stops_when_accepted: bool = False

    def run(self, context: WorkerContext) -> list[ProbeResult | Failed]:
        context.target.warm_up()
        if not self.stops_when_accepted:
            preload_inputs(self.calls)
        replies: list[ProbeResult | Failed] = []
        for index, call in enumerate(self.calls):
            context.heartbeat[CASE_INDEX] = index
            reply: ProbeResult | Failed
            try:
                reply = _probe_call(context, call)
            except Exception as error:
                reply = convert_to_crash(context.target, error)
            context.heartbeat[CASE_INDEX] = IDLE
            replies.append(reply)
            is_accepted = isinstance(reply, ProbeResult) and reply.is_accepted
            has_failed = isinstance(reply, Failed) or reply.failure is not None
            if context.is_reply_due(has_failed) or (is_accepted and self.stops_when_accepted):
                break
        return replies


def _probe_call(context: WorkerContext, call: Call) -> ProbeResult:
    inputs = build_inputs(call)
    for _ in range(2):  # a slow call is repeated, as the first in a process includes set-up
        start_time = process_time()
        result: ExecutionResult = context.target.execute_call(call, inputs, _PROBE_CONFIG)
        cpu_seconds = process_time() - start_time
        if result.rejection or cpu_seconds < _SLOW_CALL_SECONDS:
            break
    trace, rejection, failure = result.trace, result.rejection, None
    if not rejection:
        cache_result(context.target, call, result)
    try:
        check_rejection(rejection)
    except MismatchError as error:
        failure = Failed("wrong", error.what, error.expected, error.actual)
    element_counts = [prod(size or 1 for size in output.sizes) for output in result.results]
    is_planned = context.target.get_schema(call.operator).has_planned_outputs
    error_message = rejection.message if rejection else None
    return ProbeResult(
        feedback=CallFeedback(error_message, trace.path, trace.depth, trace.constants),
        rejection=rejection,
        has_large_result=max(element_counts, default=0) > _LARGE_RESULT_ELEMENTS[is_planned],
        has_no_output=bool(result.results)
        and not result.written
        and all(0 in output.sizes for output in result.results),
        has_resized_argument=bool(result.resized),
        cpu_seconds=cpu_seconds,
        has_lost_device=context.has_lost_device,
        failure=failure,
    )
