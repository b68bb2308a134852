"""Runs many cases in a few round trips, on a server that lists `pipelining`.

A check calls its target synchronously, so it is run more than once:

- If its methods keep no state, it runs until a call has no reply yet. Those calls of all cases are
  sent together, and each check starts again, with one more reply to read.
- If they keep state, the cases must not interleave. A check that knows its calls in advance first
  makes them all without replies, and runs after they were sent.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from msgspec import Struct

from opconform.adapters.wire.messages import WireRequest
from opconform.adapters.wire.replies import read_reply
from opconform.adapters.wire.target import WireTarget
from opconform.conformance.methods import needs_stateful_method
from opconform.fuzz.outcomes import CaseOutcome, evaluate_case
from opconform.fuzz.rule import Rule

_MAX_ROUND_COUNT = 8
"""Each round repeats the earlier calls of a check, so a longer check runs on its own."""


class _ReplyPending(BaseException):
    """Ends a check at a call that has no reply yet. No check catches it."""


class _PendingCase(Struct, gc=False):
    index: int
    check: Any
    requests: list[WireRequest]


class PipelinedTarget(WireTarget):
    _is_queueing = False
    """Whether a call only adds its request to `_queue`."""
    _sent_requests: Iterator[WireRequest] | None = None
    """The requests of the current case whose replies it has not read. None for direct calls."""

    def evaluate_cases(
        self, rule: Rule[Any], indices: Sequence[int], cases: Sequence[Any]
    ) -> dict[int, CaseOutcome]:
        """Return the outcomes of `cases` by index, without those that must run on their own."""
        is_stateful = needs_stateful_method(rule.needs)
        pending = []
        for index, case in zip(indices, cases, strict=True):
            with suppress(Exception):  # raised again when the case runs on its own
                check = rule.build_check(case, self)
                if not is_stateful or hasattr(check, "make_calls"):
                    pending.append(_PendingCase(index, check, []))
        self._pipelined_client = self._get_client()
        self._queue: list[WireRequest] = []
        self._case_indices: list[int] = []
        self._reply_lines: dict[int, bytes] = {}
        self._releases: dict[int, int] = {}
        """The id of the request that releases each registration."""
        try:
            if is_stateful:
                self._queue_all_calls(pending)
            return self._run_rounds(replace(rule, build_check=lambda check, _: check), pending)
        finally:
            self._is_queueing, self._sent_requests = False, None

    def _queue_all_calls(self, pending: list[_PendingCase]) -> None:
        self._is_queueing = True
        for case in pending:
            start = len(self._queue)
            case.check.make_calls(self)
            case.requests = self._queue[start:]
            self._case_indices += [case.index] * len(case.requests)
        self._is_queueing = False

    def _run_rounds(self, rule: Rule[Any], pending: list[_PendingCase]) -> dict[int, CaseOutcome]:
        outcomes: dict[int, CaseOutcome] = {}
        for _ in range(_MAX_ROUND_COUNT):
            lines = self._pipelined_client.exchange(self._queue, self._case_indices)
            if lines is None:
                break
            self._reply_lines.update(
                zip([request.id for request in self._queue], lines, strict=True)
            )
            self._queue, self._case_indices = [], []
            for case in pending:
                self._sent_requests = iter(case.requests)
                try:
                    outcomes[case.index] = evaluate_case(rule, self, case.check)
                except _ReplyPending:
                    case.requests.append(self._queue[-1])
                    self._case_indices.append(case.index)
            if not self._queue:
                break
            pending = [case for case in pending if case.index not in outcomes]
        return outcomes

    def _call_method(self, method: str, *arguments: Any) -> Any:
        if self._sent_requests is not None:
            # The skipped requests are releases, or follow a step that ended the case.
            for request in self._sent_requests:
                if request.method == method:
                    self._last_id = request.id
                    return read_reply(self._reply_lines[request.id], request.id, method)
        elif not self._is_queueing:
            return super()._call_method(method, *arguments)
        client = self._pipelined_client
        self._last_id = client.last_id = client.last_id + 1
        self._queue.append(WireRequest(self._last_id, method, arguments))
        if self._is_queueing:
            return ()
        raise _ReplyPending

    def _register(self, method: str, *arguments: Any) -> Callable[[], object]:
        if self._sent_requests is None and not self._is_queueing:
            return super()._register(method, *arguments)
        self._call_method(method, *arguments)
        return partial(self._release, self._last_id)

    def _release(self, registration_id: int) -> None:
        if self._is_queueing:
            self._call_method("release", registration_id)
            self._releases[registration_id] = self._last_id
        else:
            request_id = self._releases[registration_id]
            read_reply(self._reply_lines[request_id], request_id, "release")
