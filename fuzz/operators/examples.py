"""Conversion of the user's example calls into the first calls of a search."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from opconform.fuzz.operators.calls import Atom, Call, Operand, Slot
from opconform.fuzz.operators.contents import (
    compute_unrounded_values,
    make_literal_fill,
    summarize_values,
)
from opconform.fuzz.operators.index_fitting import fit_indices
from opconform.fuzz.operators.integers import (
    SCALAR_AXIS,
    estimate_cost,
    get_integers,
    is_value_name,
    replace_integers,
)

_MAX_UNREDUCED_ELEMENTS = 2**14
_MAX_HALVED_ELEMENTS = 2**12


def derive_first_batch(
    examples: Sequence[Call], contiguous: list[Call], max_numel: int
) -> list[Call]:
    """Return reduced variants of the large `examples`, `contiguous`, and resizable small ones."""
    reduced: list[Call] = []
    resizable = []
    for example in examples:
        call = make_contiguous(summarize_literals(example))
        if estimate_cost(call)[0] > _MAX_UNREDUCED_ELEMENTS:
            reduced += list_reduced_calls(call, max_numel)
        else:
            resizable.append(call)
    return reduced + contiguous + resizable


def make_contiguous(call: Call) -> Call:
    """Return `call` with the same values in contiguous tensors."""
    operands: dict[Slot, Atom] = {}
    for slot, operand in call.operands.items():
        fill = operand.fill
        if operand.layout and operand.layout.kind == "broadcast":
            fill = make_literal_fill(compute_unrounded_values(operand).real)
        operands[slot] = Operand(operand.dtype, operand.sizes, fill)
    return call.with_atoms(operands)


def summarize_literals(call: Call) -> Call:
    """Replace each literal fill of `call` with a fill of similar values that suits any size."""
    return call.with_atoms(
        {
            slot: replace(operand, fill=summarize_values(compute_unrounded_values(operand).real))
            for slot, operand in call.operands.items()
            if operand.fill.kind == "given"
        }
    )


def list_small_versions(example: Call) -> list[Call]:
    """Return `example` if it is small, or else smaller calls, of which some may be invalid."""
    if not is_large_call(example, _MAX_UNREDUCED_ELEMENTS):
        return [example]
    call = halved = summarize_literals(example)
    while is_large_call(halved, _MAX_HALVED_ELEMENTS):
        integers = get_integers(halved)
        largest = max(value for (slot, _), value in integers.items() if not is_value_name(slot[0]))
        if largest <= 2:
            break
        changes = {position: largest // 2 for position in integers if integers[position] == largest}
        halved = replace_integers(halved, changes)
    reduced_calls = (halved, *list_reduced_calls(call, _MAX_UNREDUCED_ELEMENTS))
    fitted_calls = (fit_indices(example, reduced) for reduced in reduced_calls)
    return [*filter(None, fitted_calls), example]


def is_large_call(call: Call, max_numel: int) -> bool:
    """Return whether `call` has a large tensor, or an integer that may be the size of one."""
    return estimate_cost(call)[0] > max_numel or any(
        axis == SCALAR_AXIS and value * value > 64 * max_numel and not is_value_name(slot[0])
        for (slot, axis), value in get_integers(call).items()
    )


def list_reduced_calls(call: Call, max_numel: int) -> Iterator[Call]:
    """Yield variants of `call` with at most `max_numel` elements in each tensor.

    Integers that are equal in `call` stay equal.
    """
    integers = get_integers(call).items()
    variants = [
        {position: min(value, limit) for position, value in integers} for limit in (4, 16, 64, 256)
    ]
    variants += [
        {position: value // divisor for position, value in integers if value % divisor == 0}
        for divisor in (16, 128)
    ]
    innermost_sizes = {operand.sizes[-1] for operand in call.operands.values() if operand.sizes}
    variants.append(
        {
            (slot, axis): min(value, 2)
            for (slot, axis), value in integers
            if axis >= 0 and value not in innermost_sizes
        }
    )
    for changes in variants:
        reduced_call = replace_integers(call, changes)
        if estimate_cost(reduced_call)[0] <= max_numel:
            yield reduced_call
