"""Running calls for evidence on their validity. Nothing is reported from here."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from opconform.conformance.ops.buffers import apply_layouts, build_inputs
from opconform.conformance.ops.contract import ExecutionConfig
from opconform.conformance.ops.preconditions import load_precondition, meets_precondition
from opconform.conformance.ops.rules.fake import execute_fake_cached
from opconform.conformance.ops.rules.memory import (
    ALLOCATION_OVERFLOW,
)
from opconform.conformance.ops.rules.validation import (
    THOROUGH_CONFIGS,
    check_guards,
    check_redzones_and_poison,
)
from opconform.fuzz.cases import encode_json
from opconform.fuzz.operators.calls import Call, Layout, Slot
from opconform.fuzz.operators.constraints.confirmation import Verdict
from opconform.fuzz.outcomes import Failed, convert_to_crash
from opconform.fuzz.rule import MismatchError, UnexercisedError
from opconform.fuzz.workers.fork_server import AdapterError
from opconform.fuzz.workers.heartbeat import CASE_INDEX, IDLE
from opconform.fuzz.workers.requests import WorkerContext
from opconform.fuzz.workers.worker import IdleCrashError, Worker, WorkerCrash

_MAX_CACHED_REPLIES = 4096
_GUARD_AFTER = ExecutionConfig(guard_pages="after")


class Inspection(Struct, frozen=True):
    verdict: Verdict
    failure: Failed | None = None
    slot: Slot | None = None
    """The tensor whose guard page was accessed."""


class InspectMemory(Struct):
    """A request for the `Inspection` of each call. The reply ends early on a lost device."""

    calls: Sequence[Call]
    is_thorough: bool
    """Otherwise the calls are known to be accepted, and only run with guard pages after tensors."""
    keeps_alignment: bool
    """No tensor ends at a guard page, as its start would then be aligned only to its item size."""

    def run(self, context: WorkerContext) -> list[Inspection]:
        context.target.warm_up()
        inspections = []
        for index, call in enumerate(self.calls):
            context.heartbeat[CASE_INDEX] = index
            try:
                inspections.append(self._inspect_call(context.target, call))
            except Exception as error:
                inspections.append(Inspection("failed", convert_to_crash(context.target, error)))
            context.heartbeat[CASE_INDEX] = IDLE
            if context.has_lost_device:
                break
        return inspections

    def _inspect_call(self, backend: Any, call: Call) -> Inspection:
        if not (self.is_thorough or getattr(backend, "has_guard_pages", False)):
            return Inspection("clean")
        slot = None
        try:
            if backend.get_schema(call.operator).is_interpreted:
                result = backend.execute_call(call, build_inputs(call), _GUARD_AFTER)
                slot = result.page_access.slot if result.page_access else None
                check_guards(result, call)
                if self.is_thorough and not result.rejection:
                    check_redzones_and_poison(backend, call)
                return Inspection("rejected" if result.rejection else "clean")
            for config in THOROUGH_CONFIGS if self.is_thorough else (_GUARD_AFTER,):
                if self.keeps_alignment and config.guard_pages == "after":
                    config = replace(config, guard_pages="around")
                result = backend.execute_call(call, build_inputs(call), config)
                slot = result.page_access.slot if result.page_access else None
                check_guards(result, call)
            if self.is_thorough:
                if result.rejection:
                    return Inspection("rejected")
                check_redzones_and_poison(backend, call)
        except MismatchError as error:
            failure = Failed("wrong", error.what, error.expected, error.actual, marks=error.marks)
            return Inspection("failed", failure, slot)
        return Inspection("clean")


class Precheck(Struct, frozen=True):
    """What the code other than the kernel says about a call."""

    meets_precondition: bool = True
    fake_error: str | None = None
    """The message of the check with which the fake kernel rejects it."""


class RunPrechecks(Struct):
    """A request for the `Precheck` of each call. It runs no kernel."""

    calls: Sequence[Call]
    precondition: str
    uses_fake_kernel: bool

    def run(self, context: WorkerContext) -> list[Precheck]:
        backend, prechecks = context.target, []
        for index, call in enumerate(self.calls):
            if self.precondition:  # an import has no timeout
                load_precondition(self.precondition, backend.get_schema(call.operator))
            context.heartbeat[CASE_INDEX] = index
            if self.precondition and not meets_precondition(backend, self.precondition, call):
                prechecks.append(Precheck(meets_precondition=False))
            else:
                prechecks.append(Precheck(fake_error=self._find_fake_error(backend, call)))
            context.heartbeat[CASE_INDEX] = IDLE
        return prechecks

    def _find_fake_error(self, backend: Any, call: Call) -> str | None:
        if not (self.uses_fake_kernel and hasattr(backend, "execute_fake")):
            return None
        try:
            rejection = execute_fake_cached(backend, call).rejection
        except UnexercisedError:
            return None
        is_check = rejection and rejection.is_deliberate and not rejection.defect
        return rejection.message if rejection and is_check else None


class CallInspector:
    """Sends the requests above, survives their crashes, and remembers their replies."""

    def __init__(self, precondition: str, has_fake_kernel: bool) -> None:
        self.crash_count = 0
        self._keeps_alignment = self._has_hung = False
        self._precondition, self._uses_fake_kernel = precondition, has_fake_kernel
        self._inspections: dict[bytes, Inspection] = {}
        self._prechecks: dict[bytes, Precheck] = {}

    def inspect_call(self, worker: Worker, call: Call) -> Inspection:
        """Run `call` under every check of memory."""
        key = encode_json(call)
        if key not in self._inspections:
            self._store_inspection(key, *self.inspect_calls(worker, [call], True, worker.timeout))
        return self._inspections[key]

    def _store_inspection(self, key: bytes, inspection: Inspection) -> None:
        if len(self._inspections) > _MAX_CACHED_REPLIES:  # a failure may yet be reported
            failed = [item for item in self._inspections.items() if item[1].failure]
            self._inspections = dict(failed[: _MAX_CACHED_REPLIES // 2])
        self._inspections[key] = inspection

    def screen_calls(
        self, worker: Worker, calls: Sequence[Call], is_thorough: bool
    ) -> list[Inspection]:
        """Inspect `calls`, all of which have returned when their tensors were aligned."""
        inspections = self.inspect_calls(worker, calls, is_thorough)
        for call, inspection in zip(calls, inspections, strict=True):
            if inspection.failure and inspection.failure.kind == "crash":
                if not self._keeps_alignment and self._needs_alignment(worker, call):
                    return self.inspect_calls(worker, calls, is_thorough)
                break
        for call, inspection in zip(calls, inspections, strict=True):
            # A crash may have an earlier call as its cause, so `inspect_call` must repeat it.
            if is_thorough and inspection.failure and inspection.failure.kind == "wrong":
                self._store_inspection(encode_json(call), inspection)
        return inspections

    def _needs_alignment(self, worker: Worker, call: Call) -> bool:
        """Return whether a storage offset makes `call` crash, and if so keep tensors aligned."""
        self._keeps_alignment = True
        misaligned = apply_layouts(call, dict.fromkeys(call.operands, Layout("offset")))
        aligned, offset = self.inspect_calls(worker, [call, misaligned], True)
        self._keeps_alignment = aligned.verdict == "clean" and offset.verdict == "failed"
        return self._keeps_alignment

    def record_failure(self, call: Call, failure: Failed) -> None:
        self._inspections[encode_json(call)] = Inspection("failed", failure)

    def inspect_calls(
        self, worker: Worker, calls: Sequence[Call], is_thorough: bool, timeout: float | None = None
    ) -> list[Inspection]:
        inspections: list[Inspection] = []
        while remaining := calls[len(inspections) :]:
            if self._has_hung:  # garbage that a kernel reads as a length makes many calls hang
                timeout = worker.short_timeout
            try:
                reply = worker.send_request(
                    InspectMemory(remaining, is_thorough, self._keeps_alignment), timeout
                )
            except IdleCrashError as error:  # a call has corrupted the heap
                reply = WorkerCrash(error.failure, len(remaining) - 1)
            if isinstance(reply, WorkerCrash):
                self.crash_count += 1
                earlier = remaining[: reply.case_index]
                inspections += self.inspect_calls(worker, earlier, is_thorough, timeout)
                is_slow = reply.failure.kind == "hang" or reply.failure.exceeded_memory_limit
                self._has_hung |= reply.failure.kind == "hang"
                inspections.append(Inspection("unknown" if is_slow else "failed", reply.failure))
                continue
            inspections += reply
            if any(item.failure and item.failure.what == ALLOCATION_OVERFLOW for item in reply):
                worker.terminate_process()  # the write may have gone past the redzone
        return inspections

    def run_prechecks(self, worker: Worker, calls: Sequence[Call]) -> list[Precheck]:
        if not (self._precondition or self._uses_fake_kernel):
            return [Precheck()] * len(calls)
        if len(self._prechecks) > _MAX_CACHED_REPLIES:
            self._prechecks.clear()
        keys = [*map(encode_json, calls)]
        new_calls = {
            key: call for key, call in zip(keys, calls, strict=True) if key not in self._prechecks
        }
        if new_calls:
            prechecks = self._request_prechecks(worker, [*new_calls.values()])
            self._prechecks.update(zip(new_calls, prechecks, strict=True))
        return [self._prechecks[key] for key in keys]

    def _request_prechecks(self, worker: Worker, calls: list[Call]) -> list[Precheck]:
        for _ in range(2):  # the first crash may come from a heap that a kernel has corrupted
            request = RunPrechecks(calls, self._precondition, self._uses_fake_kernel)
            with suppress(IdleCrashError):
                if not isinstance(reply := worker.send_request(request), WorkerCrash):
                    return reply
        self._uses_fake_kernel = False  # `ops.fake` reports its crash
        reply = worker.send_request(RunPrechecks(calls, self._precondition, False))
        if isinstance(reply, WorkerCrash):
            raise AdapterError(f"the precondition gave no result: {reply.failure.actual}")
        return reply
