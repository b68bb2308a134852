"""Mutations of the sizes, the ranks and the integer arguments of a call."""

from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from opconform.fuzz.operators.calls import Atom, Call, Operand, OperatorSchema, Slot
from opconform.fuzz.operators.dictionary import BOUNDARY_SIZES, Dictionary, expand_weights
from opconform.fuzz.operators.error_hints import ErrorHints
from opconform.fuzz.operators.generation import GenerationContext, generate_related_shape
from opconform.fuzz.operators.integers import (
    SCALAR_AXIS,
    VALUE_BOUND_AXIS,
    IntegerPosition,
    SizeStep,
    derive_integers,
    get_integers,
    is_dim_name,
    replace_integers,
)
from opconform.fuzz.source import Source
from opconform.reference_impl.tensor.layout import Ints

_SMALL_BOUNDARY_SIZES = BOUNDARY_SIZES[:18]
_MULTIPLIED_AXES = expand_weights((-1, 3), (-2, 1), (-3, 1))
_COMPOSED_RANKS = expand_weights((2, 2), (1, 1), (3, 1))
_MAX_RANK = 6
_COUPLING_STRATEGIES = expand_weights(
    ("none", 1),
    ("all", 1),
    ("same-leading-axis", 1),
    ("same-trailing-axis", 1),
    ("same-leading-axis", 1),
    ("same-trailing-axis", 1),
    ("random", 2),
)
"""Which equal integers change together. The order determines the calls that a seed gives."""


class MutationContext(Struct):
    """The operator whose calls are mutated, and what the search has learned about it."""

    operator: OperatorSchema
    dictionary: Dictionary
    steps: list[SizeStep]


def choose_operand(source: Source, call: Call, hints: ErrorHints) -> tuple[Slot, Operand] | None:
    """Choose an operand of `call`, preferring one whose name is in `hints`."""
    operands = [*call.operands.items()]
    hinted = [(slot, operand) for slot, operand in operands if slot[0] in hints.words]
    options = hinted if hinted and not source.chance(0.3) else operands
    return source.choice(options) if options else None


def mutate_integer(context: MutationContext, source: Source, call: Call, hints: ErrorHints) -> Call:
    """Change one integer of `call`, and some others that a constraint may relate to it."""
    integers = {
        position: value
        for position, value in get_integers(call).items()
        if not _is_dim_argument(position, value)
    }
    if not integers:
        return call
    hinted = [position for position, value in integers.items() if value in hints.integers]
    target = source.choice(hinted if hinted and not source.chance(0.3) else [*integers])
    old = integers[target]
    new = _generate_replacement(source, old, [*integers.values()], context.dictionary, hints)
    coupled = _choose_coupled_positions(source, call, integers, target)
    changes = dict.fromkeys([target, *coupled], new)
    if source.chance(0.3):
        for position, value in derive_integers(integers, old, new).items():
            if integers[position] != old and source.chance(0.6):
                changes[position] = value
    return replace_integers(call, changes)


def _is_dim_argument(position: IntegerPosition, value: int) -> bool:
    (name, _), axis = position
    return axis < 0 and value < 2 and is_dim_name(name)


def _generate_replacement(
    source: Source, old: int, call_integers: list[int], dictionary: Dictionary, hints: ErrorHints
) -> int:
    """Generate a value to replace the integer `old`."""
    nearby = [old + 1, 2 * old, old - 1, old // 2, old + 2, 3 * old]
    nearby.append(source.choice(call_integers))
    pools: tuple[Sequence[int], ...] = expand_weights(
        (nearby, 2),
        (_SMALL_BOUNDARY_SIZES, 1),
        (BOUNDARY_SIZES, 1),
        (dictionary.integers, 2 if hints.template else 1),
        ([value for value in hints.integers if value != old], 3),
    )
    return source.choice(source.choice([pool for pool in pools if pool]))


def _choose_coupled_positions(
    source: Source, call: Call, integers: Mapping[IntegerPosition, int], target: IntegerPosition
) -> list[IntegerPosition]:
    """Choose which of the `integers` that equal the one at `target` change together with it."""
    equal = [position for position, value in integers.items() if value == integers[target]]
    strategy = source.choice(_COUPLING_STRATEGIES)
    if strategy == "none":
        return []
    if strategy == "all":
        return equal
    if strategy == "random":
        return [position for position in equal if source.chance(0.5)]
    ranks = {slot: len(operand.sizes) for slot, operand in call.operands.items()}

    def align_axis(slot: Slot, axis: int) -> int:
        return axis - ranks.get(slot, 0) if strategy == "same-trailing-axis" else axis

    target_axis, target_rank = align_axis(*target), ranks.get(target[0])
    coupled = [
        (slot, axis) for slot, axis in equal if axis >= 0 and align_axis(slot, axis) == target_axis
    ]
    for slot, axis in equal:
        if (axis < 0 or ranks[slot] != target_rank) and source.chance(0.4):
            coupled.append((slot, axis))
    return coupled


def multiply_axis(context: MutationContext, source: Source, call: Call, hints: ErrorHints) -> Call:
    """Multiply one axis of several tensors by one factor, which keeps the ratios between them."""
    scalars = [value for (_, axis), value in get_integers(call).items() if axis == SCALAR_AXIS]
    factors = [value for value in (*scalars, *context.dictionary.integers) if 1 < value <= 256]
    factor = source.choice(factors if factors and source.chance(0.6) else (2, 4, 8, 16, 32))
    negative_axis = source.choice(_MULTIPLIED_AXES)
    probability = source.choice((1, 0.7))
    changes = {}
    for slot, operand in call.operands.items():
        axis = len(operand.sizes) + negative_axis
        if axis >= 0 and source.chance(probability):
            changes[slot, axis] = operand.sizes[axis] * factor
    return replace_integers(call, changes)


def propagate_change(source: Source, call: Call, parent: Call) -> Call:
    """Repeat at one more position a change that made the accepted `parent` the rejected `call`."""
    old, new = get_integers(parent), get_integers(call)
    changed = [position for position in new if position in old and old[position] != new[position]]
    if not changed:
        return call
    model = source.choice(changed)
    unchanged = {position: new[position] for position in new if position not in changed}
    derived = derive_integers(unchanged, old[model], new[model])
    if not derived:
        return call
    equal = [position for position in derived if unchanged[position] == old[model]]
    target = source.choice(equal if equal and not source.chance(0.3) else [*derived])
    positions = [target]
    # Tensors of equal shapes often have to stay equal.
    slot, axis = target
    operands = parent.operands
    if source.chance(0.4) and slot in operands and axis != VALUE_BOUND_AXIS:
        sizes = operands[slot].sizes
        positions += [(other, axis) for other in operands if operands[other].sizes == sizes]
    changes = {position: derived[target] for position in positions if position in new}
    return replace_integers(call, changes)


def mutate_rank(context: MutationContext, source: Source, call: Call, hints: ErrorHints) -> Call:
    """Insert or remove dims of one operand, or of all operands of its rank."""
    choice = choose_operand(source, call, hints)
    if not choice:
        return call
    target_slot, target = choice
    old_rank = len(target.sizes)
    hinted = [rank for rank in hints.integers if 0 <= rank <= _MAX_RANK and rank != old_rank]
    new_rank = source.choice(
        hinted if hinted and source.chance(0.6) else (old_rank + 1, abs(old_rank - 1))
    )
    dim = source.choice((0, old_rank, min(1, old_rank)))
    inserted_size = source.choice((2, 1, 3, *target.sizes))

    def change_rank(sizes: Ints) -> Ints:
        if new_rank > old_rank:
            return sizes[:dim] + (inserted_size,) * (new_rank - old_rank) + sizes[dim:]
        if dim == old_rank:
            return sizes[:new_rank]
        return sizes[:dim] + sizes[dim + old_rank - new_rank :]

    changes_all = source.chance(0.6)
    call = call.with_atoms(
        {
            slot: replace(operand, sizes=change_rank(operand.sizes))
            for slot, operand in call.operands.items()
            if slot == target_slot or (changes_all and len(operand.sizes) == old_rank)
        }
    )
    if changes_all and source.chance(0.5):
        call = _resize_integer_lists(context.operator, call, new_rank - old_rank)
    return call


def _resize_integer_lists(operator: OperatorSchema, call: Call, length_change: int) -> Call:
    """Add `length_change` to the length of each integer list whose length is not fixed."""
    for name, value in call.arguments.items():
        has_fixed_length = operator.get_parameter(name).length
        if not has_fixed_length and isinstance(value, tuple) and value and type(value[0]) is int:
            length = max(len(value) + length_change, 0)
            call = call.with_argument(name, (value * _MAX_RANK)[:length])
    return call


def mutate_shape(context: MutationContext, source: Source, call: Call, hints: ErrorHints) -> Call:
    """Replace the shape of one operand, and sometimes that of others with the same shape."""
    choice = choose_operand(source, call, hints)
    if not choice:
        return call
    target_slot, target = choice
    if hints.shapes and source.chance(0.6):
        sizes = source.choice(hints.shapes)
    else:
        generation_context = GenerationContext.from_call(call, context.dictionary)
        sizes = generate_related_shape(source, generation_context)
        if source.chance(0.35):
            sizes = _generate_composed_shape(source, call)
    operands: dict[Slot, Atom] = {target_slot: replace(target, sizes=sizes)}
    if source.chance(0.4):
        first_name = next(iter(call.arguments))
        for slot, operand in call.operands.items():
            if slot[0] != first_name and operand.sizes == target.sizes:
                operands[slot] = replace(operand, sizes=sizes)
    return call.with_atoms(operands)


def _generate_composed_shape(source: Source, call: Call) -> Ints:
    """Generate a shape from the integers of `call` and their quotients, as group scales have."""
    integers = [
        value
        for (_, axis), value in get_integers(call).items()
        if value > 0 and axis != VALUE_BOUND_AXIS
    ]
    integers = [*dict.fromkeys([*integers, 1])]
    sizes = []
    for _ in range(source.choice(_COMPOSED_RANKS)):
        size, divisor = source.choice(integers), source.choice(integers)
        sizes.append(size // divisor if size % divisor == 0 and source.chance(0.5) else size)
    return tuple(sizes)
