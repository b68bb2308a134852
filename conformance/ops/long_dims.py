"""The check of a native kernel at a dim past 65,535, on a small call's tensors repeated."""

from math import ceil
from time import process_time

import numpy as np
from msgspec.structs import replace

from opconform.conformance.ops.buffers import POISON_BYTES, build_inputs, execute_cached
from opconform.conformance.ops.comparison import find_difference
from opconform.conformance.ops.contract import (
    ExecutionConfig,
    ExecutionResult,
    OperatorBackend,
    OutputValue,
)
from opconform.fuzz.operators.calls import Call, format_slot
from opconform.fuzz.operators.contents import Array, get_values
from opconform.fuzz.operators.integers import estimate_cost
from opconform.fuzz.operators.size_groups import SizeGroup, get_group_size, multiply_sizes
from opconform.fuzz.rule import InapplicableError, MismatchError

LONG_DIM = "dim past 65,535"
LONG_SIZE = 65536
_MAX_ELEMENTS = 2**21
_GROWTH_STEPS = {8: 0.05, 1024: 0.01, 4096: 0.015, 16384: 0.04}
"""The sizes at which a call runs first, each with the CPU seconds that allow a larger one."""
_POISONED = ExecutionConfig(allocation_poison=POISON_BYTES[0], guard_pages="around")
_ZEROED = ExecutionConfig(zeroes_allocations=True)


def get_repeat_count(call: Call, group: SizeGroup, size: int = LONG_SIZE) -> int:
    """Return the factor that brings the sizes of `group` to at least `size`."""
    return max(ceil(size / max(get_group_size(call, group), 1)), 2)


def check_long_dim(backend: OperatorBackend, call: Call, group: SizeGroup) -> None:
    """Raise `MismatchError` unless what holds for a few repetitions of `call` holds for many.

    That is either that its results repeat too, or that they do not depend on new memory.
    """

    def execute_repeated(size: int, config: ExecutionConfig) -> ExecutionResult:
        repeated = multiply_sizes(call, [group], get_repeat_count(call, group, size))
        values = {
            slot: _tile_values(get_values(call.operands[slot]), operand.sizes)
            for slot, operand in repeated.operands.items()
        }
        return backend.execute_call(repeated, build_inputs(repeated, values=values), config)

    base = execute_cached(backend, call)
    large_call = multiply_sizes(call, [group], get_repeat_count(call, group))
    if base.rejection or estimate_cost(large_call)[0] > _MAX_ELEMENTS:
        raise InapplicableError("a long dim would need too much memory")
    is_periodic = True
    for size, max_seconds in _GROWTH_STEPS.items():
        start_time = process_time()
        result = execute_repeated(size, _POISONED)
        if result.rejection or result.page_access or process_time() - start_time > max_seconds:
            raise InapplicableError("it rejects a long dim, or is too slow for one")
        is_periodic = is_periodic and not find_difference(call, _tile_result(base, result), result)
    if (actual := execute_repeated(LONG_SIZE, _POISONED)).rejection:
        return
    if any(output.is_too_large for output in actual.results):
        raise InapplicableError("a result is too large to compare")
    (slot, axis), *_ = (position for position in group if position[1] >= 0)
    condition = (
        f"when dim {axis} of {format_slot(slot)} is {large_call.operands[slot].sizes[axis]:,}"
    )
    if actual.page_access:
        raise MismatchError(LONG_DIM, "no out-of-bounds access", f"one {condition}")
    if backend.get_schema(call.operator).is_bitwise_nondeterministic:
        return  # its results may be equal at each smaller size by chance
    expected = _tile_result(base, actual) if is_periodic else execute_repeated(LONG_SIZE, _ZEROED)
    if difference := find_difference(call, expected, actual):
        if not is_periodic and find_difference(call, execute_repeated(size, _ZEROED), result):
            raise InapplicableError("its results vary at smaller sizes too")
        source = "for the same values in a small call" if is_periodic else "when new memory holds 0"
        expectation = f"{difference.expected}, as {source}"
        raise MismatchError(
            LONG_DIM, expectation, f"{difference.actual} {condition}", difference.marks
        )


def _tile_values(values: Array, sizes: tuple[int, ...]) -> Array:
    return np.tile(
        values, [size // max(old, 1) for size, old in zip(sizes, values.shape, strict=True)]
    )


def _tile_result(base: ExecutionResult, large: ExecutionResult) -> ExecutionResult:
    """Return `base` with each output repeated to the sizes that it has in `large`, if it can be."""

    def tile_output(output: OutputValue, model: OutputValue | None) -> OutputValue:
        if not model or output.values is None or model.values is None:
            return output
        if output.values.ndim != model.values.ndim:
            return output
        values = _tile_values(output.values, model.values.shape)
        return replace(output, values=values, sizes=values.shape)

    models = {output.slot: output for output in large.results}
    return ExecutionResult(
        results=[tile_output(output, models.get(output.slot)) for output in base.results],
        written={
            slot: tile_output(item, large.written.get(slot)) for slot, item in base.written.items()
        },
    )
