"""Constraints without a formula. Only a run of a call shows whether it meets one."""

from collections.abc import Iterator
from typing import Literal

from msgspec.structs import replace

from opconform.fuzz.operators.calls import INEXACT_DTYPES, Call, Fill, Operand, Slot, format_slot
from opconform.fuzz.operators.constraints.relations import Constraint
from opconform.fuzz.operators.constraints.terms import INDEX_DTYPES, get_atom
from opconform.fuzz.operators.integers import get_integers, replace_integers
from opconform.fuzz.operators.mutator import replace_dtype

_GROWTH_FACTOR = 16
_MIN_GROWN_SIZE = 256
# No block size above 1 divides all of the sizes that these give.
_GROWTH_OFFSETS = (0, 1, 3)
_MAX_VARIED_SIZES = 3
_BLOCK_SIZE = 64
_FAR_INDICES = (67, 2**12, 2**30)


def _round_up_to_block(size: int) -> int:
    return -(-size // _BLOCK_SIZE) * _BLOCK_SIZE


def widen_rows(call: Call, slot: Slot) -> Call | None:
    """Round the last size of the tensor in `slot` up to a block size, if it has several dims."""
    sizes = call.operands[slot].sizes
    if len(sizes) < 2:
        return None
    return replace_integers(call, {(slot, len(sizes) - 1): _round_up_to_block(sizes[-1])})


class SufficientSize(Constraint, frozen=True):
    """The tensor has all the elements that the other arguments make the kernel access."""

    slot: Slot

    def list_dims(self, call: Call) -> list[int]:
        """Return the dims that may be too short: the first and the last."""
        operand = get_atom(call, self.slot)
        if isinstance(operand, Operand) and operand.numel and operand.sizes:
            return sorted({0, len(operand.sizes) - 1})
        return []

    def list_enlarged_calls(self, call: Call, dim: int) -> list[Call]:
        size = max(_GROWTH_FACTOR * call.operands[self.slot].sizes[dim], _MIN_GROWN_SIZE)
        return [
            replace_integers(call, {(self.slot, dim): size + offset}) for offset in _GROWTH_OFFSETS
        ]

    def make_shortened_call(self, call: Call, dim: int) -> Call:
        return replace_integers(call, {(self.slot, dim): call.operands[self.slot].sizes[dim] - 1})

    def make_rounded_call(self, call: Call, dim: int) -> Call | None:
        """Round up to a block size the size of `dim`, if other tensors have it, and theirs."""
        size = call.operands[self.slot].sizes[dim]
        positions = [
            key for key, value in get_integers(call).items() if value == size and key[1] >= 0
        ]
        if size == 1 or all(slot == self.slot for slot, _ in positions):
            return None
        return replace_integers(call, dict.fromkeys(positions, _round_up_to_block(size)))

    def describe_missing_check(self) -> str:
        return f"the size of `{format_slot(self.slot)}` is not checked against the other arguments"

    def describe_violation(self, call: Call) -> str:
        return f"`{format_slot(self.slot)}` is too small"

    def __str__(self) -> str:
        return f"is_large_enough({format_slot(self.slot)})"


class ValuesInRange(Constraint, frozen=True):
    """The elements of an index tensor are within bounds that the other arguments determine."""

    slot: Slot

    def _fill_tensor(self, call: Call, value: int) -> Call | None:
        operand = get_atom(call, self.slot)
        if not (isinstance(operand, Operand) and operand.dtype in INDEX_DTYPES and operand.numel):
            return None
        return call.with_atoms({self.slot: replace(operand, fill=Fill("uniform", value, value))})

    def make_zeroed_call(self, call: Call) -> Call | None:
        return self._fill_tensor(call, 0)

    def list_far_calls(self, call: Call) -> list[Call]:
        """Return `call` with indices that no small call has room for."""
        return list(filter(None, (self._fill_tensor(call, index) for index in _FAR_INDICES)))

    def describe_missing_check(self) -> str:
        return (
            f"the values of `{format_slot(self.slot)}` are not checked against the other arguments"
        )

    def describe_violation(self, call: Call) -> str:
        return f"`{format_slot(self.slot)}` has values out of range"

    def __str__(self) -> str:
        return f"is_in_range({format_slot(self.slot)})"


class ConsistentArguments(Constraint, frozen=True):
    """Whatever else a kernel that checks little assumes of its arguments."""

    def list_valid_variants(self, call: Call) -> Iterator[Call]:
        """Yield `call` changed only in ways that cannot make an invalid call valid.

        If one of them runs cleanly, then `call` is valid too, and its failure is the kernel's.
        """
        integers = get_integers(call)
        sizes = {value for (_, axis), value in integers.items() if axis >= 0}
        first_operand = next(iter(call.operands.values()), None)
        if first_operand and first_operand.numel:
            sizes.discard(0)  # a valid empty call has an empty batch, and not just an empty table
        # A size of 1 is left alone, as it hides many a mismatch.
        for size in sorted(sizes - {1}, reverse=True)[:_MAX_VARIED_SIZES]:
            positions = [
                key for key, value in integers.items() if value == size and (size or key[1] >= 0)
            ]
            for other in dict.fromkeys((2, _round_up_to_block(size) or 1)):
                yield replace_integers(call, dict.fromkeys(positions, other))
        for slot, atom in call.iterate_atoms():
            if isinstance(atom, bool):
                yield call.with_atoms({slot: not atom})
            elif isinstance(atom, Operand) and atom.fill.special_value is not None:
                yield call.with_atoms(
                    {slot: replace(atom, fill=replace(atom.fill, special_value=None))}
                )
        dtypes = {operand.dtype for operand in call.operands.values()} & INEXACT_DTYPES
        if len(dtypes) == 1:  # making several equal would remove a mismatch
            yield replace_dtype(call, dtypes.pop(), "float32")

    def describe_missing_check(self) -> str:
        return "the arguments are not checked against one another"

    def describe_violation(self, call: Call) -> str:
        return "the arguments do not fit together"

    def __str__(self) -> str:
        return "the arguments are consistent"


class ExternalCheck(Constraint, frozen=True):
    """Whatever other code checks."""

    source: Literal["fake kernel", "precondition"]

    def describe_missing_check(self) -> str:
        return f"the kernel does not check what the {self.source} does"

    def describe_violation(self, call: Call) -> str:
        return f"the {self.source} rejects the call"

    def __str__(self) -> str:
        return f"the {self.source} accepts the call"


CONSISTENT_ARGUMENTS = ConsistentArguments()
FAKE_KERNEL_CHECK = ExternalCheck("fake kernel")
PRECONDITION_CHECK = ExternalCheck("precondition")
OpaqueConstraint = SufficientSize | ValuesInRange | ConsistentArguments | ExternalCheck
