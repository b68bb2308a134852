"""`ops.memory`: a kernel accesses only its own tensors, and reads nothing uninitialised."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from msgspec.structs import replace

from opconform.conformance.ops.buffers import (
    POISON_BYTES,
    build_inputs,
    describe_out_of_bounds_write,
    execute_cached,
    execute_call,
    find_stray_bytes,
    get_buffer,
)
from opconform.conformance.ops.comparison import require_readable
from opconform.conformance.ops.contract import (
    CallInputs,
    ExecutionConfig,
    ExecutionResult,
    GuardedBuffer,
    OperatorBackend,
    PageAccess,
)
from opconform.conformance.ops.differential import compare_executions, make_variation_error
from opconform.conformance.ops.execution import Execution
from opconform.conformance.ops.kernel_errors import make_kernel_error
from opconform.conformance.ops.marks import mark_buffer, summarize_stray_offsets
from opconform.conformance.ops.rule import define_operator_rule
from opconform.conformance.ops.snapshot import CorpusSnapshot
from opconform.fuzz.operators.calls import Call, Slot, format_slot
from opconform.fuzz.operators.cases import OperatorCase, StoredVariant
from opconform.fuzz.operators.corpus import make_contiguous
from opconform.fuzz.rule import MismatchError, UnexercisedError
from opconform.reports.marks import Marks, StrayAccess

OUT_OF_BOUNDS_WRITE = "stray write"
OUT_OF_BOUNDS_READ = "stray read"
ALLOCATION_OVERFLOW = "write past its own tensor"
UNINITIALISED_READ = "uninitialised memory"
PAGE_ACCESS = "guard page access"
OUT_OF_BOUNDS_ACCESSES = (OUT_OF_BOUNDS_WRITE, OUT_OF_BOUNDS_READ, PAGE_ACCESS)
MEMORY_ERRORS = (*OUT_OF_BOUNDS_ACCESSES, ALLOCATION_OVERFLOW, UNINITIALISED_READ)
_NO_WRITE = "no out-of-bounds write"
_GUARD_WEIGHTS = {True: 1, False: 2}  # guarding costs an extra, slow call
_VARIANTS = [
    (poison, guards_allocations)
    for guards_allocations, weight in _GUARD_WEIGHTS.items()
    for _ in range(weight)
    for poison in POISON_BYTES
]
"""The options of a case, by their stored index."""
_PAGE_VARIANT = len(_VARIANTS)
"""Added to the stored index of a case that uses guard pages."""
_REPEAT_COUNT = 3
_ZEROED = ExecutionConfig(zeroes_allocations=True)
_PAGE_CONFIGS = (ExecutionConfig(guard_pages="after"), ExecutionConfig(guard_pages="before"))


class MemoryCase(OperatorCase, frozen=True):
    poison: int = POISON_BYTES[0]
    guards_allocations: bool = True
    """Also run the call with redzones around the tensors that the kernel allocates."""
    guards_pages: bool = False
    """Also run it with guard pages, which detect a read even if no result depends on it."""

    def verify(self, backend: OperatorBackend) -> Iterator[str]:
        call, poison = self.call, self.poison
        # This comes first, as an overflow without redzones may end the process.
        if self.guards_allocations:
            config = ExecutionConfig(allocation_poison=poison, guards_allocations=True)
            check_allocations(backend.execute_call(call, build_inputs(call), config))
            yield "fenced"
        clean, poisoned = execute_cached(backend, call), execute_call(backend, call, poison)
        check_allocations(clean)
        check_allocations(poisoned)
        _check_redzones(build_inputs(call), clean)
        _check_redzones(build_inputs(call, poison), poisoned)
        execution = Execution(backend, call)
        if difference := compare_executions((execution, execution), clean, poisoned):
            self._check_each_region(execution)
            raise make_variation_error(difference)
        if clean.rejection:
            raise UnexercisedError("it rejects the call")
        if self.guards_pages and (access := find_page_access(backend, call)):
            raise make_page_error(access, call)
        require_readable(clean)
        yield "guarded"

    def _check_each_region(self, execution: Execution) -> None:
        """Raise `MismatchError` for the region of memory on which the result depends, if any."""
        backend, call, executions = execution.backend, self.call, (execution, execution)
        clean = execution.run(config=_ZEROED)
        for index, (what, region, inputs, config, marks) in enumerate(self._list_regions()):
            first = compare_executions(
                executions, clean, backend.execute_call(call, inputs, config)
            )
            # Each run is repeated, so that a result which varies by itself is not blamed on memory.
            if first and compare_executions(
                executions, clean, backend.execute_call(call, inputs, config)
            ):
                repeats = (execution.run(config=_ZEROED) for _ in range(_REPEAT_COUNT + index))
                if any(compare_executions(executions, clean, result) for result in repeats):
                    return
                expected = f"{first.expected}, as when {region} 0"
                actual = f"{first.actual} when {region} {self.poison:#x}"
                raise MismatchError(what, expected, actual, marks + first.marks)

    def _list_regions(self) -> Iterator[tuple[str, str, CallInputs, ExecutionConfig, Marks]]:
        """Yield each region's `what` and description, what poisons it, and its tensor."""
        call, poison = self.call, self.poison
        config = ExecutionConfig(allocation_poison=poison)
        yield UNINITIALISED_READ, "new memory holds", build_inputs(call), config, ()
        for slot, operand in call.operands.items():
            inputs = build_inputs(call) | {slot: get_buffer(operand, False, poison)}
            name = format_slot(slot)
            marks = (mark_buffer(name, inputs[slot], StrayAccess("read")),)
            yield OUT_OF_BOUNDS_READ, f"the bytes around {name} are", inputs, _ZEROED, marks
        inputs = build_inputs(call, poison)
        yield OUT_OF_BOUNDS_READ, "the bytes around its tensors are", inputs, _ZEROED, ()

    def list_simpler_options(self) -> list[Self]:
        simplest = [
            replace(self, poison=byte, guards_allocations=True) for byte in POISON_BYTES[:2]
        ]
        return [] if self in simplest else simplest

    def to_stored(self) -> StoredVariant:
        variant = _VARIANTS.index((self.poison, self.guards_allocations))
        if self.guards_pages:
            variant += _PAGE_VARIANT
        return StoredVariant(self.call, variant=variant)

    @classmethod
    def from_stored(cls, data: Any) -> Self:
        stored = StoredVariant.from_stored(data)
        guards_pages = stored.variant >= _PAGE_VARIANT
        index = stored.variant - _PAGE_VARIANT if guards_pages else stored.variant
        return cls(stored.call, *_VARIANTS[index], guards_pages)


def check_kernels(result: ExecutionResult) -> None:
    if result.kernel_error:
        raise make_kernel_error(result.kernel_error)


def check_allocations(result: ExecutionResult) -> None:
    check_kernels(result)
    if allocation := result.overflowed_allocation:
        raise MismatchError(ALLOCATION_OVERFLOW, _NO_WRITE, f"one outside a new {allocation}")


def find_page_access(backend: OperatorBackend, call: Call) -> PageAccess | None:
    """Run `call` with guard pages directly after, then directly before, each of its tensors."""
    inputs = build_inputs(call)
    results = (backend.execute_call(call, inputs, config) for config in _PAGE_CONFIGS)
    return next((result.page_access for result in results if result.page_access), None)


def make_page_error(access: PageAccess, call: Call) -> MismatchError:
    location = "past the end of" if access.is_after else "before the start of"
    name, buffer = format_slot(access.slot), build_inputs(call).get(access.slot)
    stray = StrayAccess("access", side="after" if access.is_after else "before")
    marks = (mark_buffer(name, buffer, stray),) if buffer else ()
    actual = f"an access {location} {name}"
    return MismatchError(PAGE_ACCESS, "no out-of-bounds access", actual, marks)


def _check_redzones(inputs: CallInputs, result: ExecutionResult) -> None:
    for slot, image in result.images.items():
        # A tensor that the kernel has resized may rightly extend further.
        if slot not in result.resized and describe_out_of_bounds_write(inputs[slot], image):
            raise make_write_error(slot, inputs[slot], image)


def make_write_error(slot: Slot, buffer: GuardedBuffer, image: bytes) -> MismatchError:
    """Return the error for the out-of-bounds write that has changed `buffer` to `image`."""
    name, item_bytes = format_slot(slot), np.dtype(buffer.dtype).itemsize
    stray = summarize_stray_offsets("write", find_stray_bytes(buffer, image), item_bytes)
    actual = f"one {describe_out_of_bounds_write(buffer, image)} {name}"
    return MismatchError(
        OUT_OF_BOUNDS_WRITE, _NO_WRITE, actual, (mark_buffer(name, buffer, stray),)
    )


def derive_cases(snapshot: CorpusSnapshot) -> Iterator[MemoryCase]:
    yield from map(MemoryCase, snapshot.aborted)
    for call in snapshot.accepted:
        yield MemoryCase(call, *snapshot.source.choice(_VARIANTS))
    # These come last, as a result that depends on the access is the better evidence.
    yield from (MemoryCase(call, guards_pages=True) for call in snapshot.suspects)


def _convert_deferred_case(case: OperatorCase) -> list[OperatorCase]:
    return [MemoryCase(make_contiguous(case.call), poison) for poison in POISON_BYTES]


RULE = define_operator_rule(
    "memory",
    MemoryCase,
    derive_cases,
    statement=(
        "The bytes around every tensor stay intact, and no result depends on them, or on what "
        "newly allocated memory held."
    ),
    rests_on="the documentation of `torch.empty` and of storages",
    report_order=2,
    convert_deferred_case=_convert_deferred_case,
)
