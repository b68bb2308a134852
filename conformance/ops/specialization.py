"""Finding a size that a fake kernel makes a constant, although the real kernel takes any."""

from collections.abc import Callable, Iterator
from functools import partial

from msgspec.structs import replace

from opconform.conformance.ops.buffers import POISON_BYTES, build_inputs
from opconform.conformance.ops.contract import ExecutionConfig, ExecutionResult, OperatorBackend
from opconform.fuzz.operators.calls import Call, Slot

_INCREMENTS = (1, 2, 3)
_FACTORS = (2, 3, 11)
"""They keep a size divisible by a block size. No list of supported sizes has all the products."""
_MAX_ELEMENTS = 2**20
# The kernel may not check the size, and must then not corrupt the heap.
_GUARDED = ExecutionConfig(POISON_BYTES[0], guards_allocations=True, guard_pages="after")
_Resizer = Callable[[int], int]


def find_needless_specialization(
    backend: OperatorBackend, call: Call, fake: ExecutionResult
) -> tuple[Slot, int] | None:
    """Return the slot and the dim of a size that `fake` specializes, and that no check forces.

    The real kernel must accept three other values of that size, and the fake kernel must
    specialize each. That excludes a comparison with a constant, and a list of supported sizes.
    """
    positions: dict[int, tuple[Slot, int]] = {}
    for slot, dim in fake.specialized_sizes:
        positions.setdefault(call.operands[slot].sizes[dim], (slot, dim))
    for size, position in positions.items():
        for resizers in _list_resizers(size):
            calls = (_resize_call(call, resize) for resize in resizers)
            if all(_is_specialized(backend, resized, position, fake) for resized in calls):
                return position
    return None


def _list_resizers(size: int) -> Iterator[list[_Resizer]]:
    """Yield series of ways to change `size`, with the sizes that may have to change with it."""

    def add_increment(related_sizes: tuple[int, ...], increment: int, other: int) -> int:
        return other + increment if other in related_sizes else other

    def multiply_multiple(factor: int, other: int) -> int:
        return other if other % size else other * factor

    def multiply_equal(factor: int, other: int) -> int:
        return other * factor if other == size else other

    for related_sizes in ((size,), (size, size + 1), (size - 1, size)):
        yield [partial(add_increment, related_sizes, increment) for increment in _INCREMENTS]
    for multiply in (multiply_equal, multiply_multiple):
        yield [partial(multiply, factor) for factor in _FACTORS]


def _resize_call(call: Call, resize: _Resizer) -> Call:
    operands = call.operands.items()
    return call.with_atoms(
        {
            slot: replace(operand, sizes=tuple(map(resize, operand.sizes)))
            for slot, operand in operands
        }
    )


def _is_specialized(
    backend: OperatorBackend, call: Call, position: tuple[Slot, int], original: ExecutionResult
) -> bool:
    """Return whether `call` is valid, and its fake kernel specializes the size at `position`."""
    if any(operand.numel > _MAX_ELEMENTS for operand in call.operands.values()):
        return False
    inputs = build_inputs(call)
    fake = backend.execute_fake(call, inputs, is_symbolic=True)
    if position not in fake.specialized_sizes:
        return False
    # The number of results and their ranks cannot be symbolic, as for `unbind`.
    if _list_ranks(fake) != _list_ranks(original):
        return False
    real = backend.execute_call(call, inputs, _GUARDED)
    return not (
        real.rejection or real.page_access or real.overflowed_allocation or real.kernel_error
    )


def _list_ranks(result: ExecutionResult) -> list[int]:
    return [len(output.sizes) for output in result.results]
