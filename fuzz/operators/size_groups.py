"""Groups of a call's integers that keep their ratios when the call is resized."""

from collections.abc import Iterable
from math import gcd

from opconform.fuzz.operators.calls import Call
from opconform.fuzz.operators.integers import (
    VALUE_BOUND_AXIS,
    IntegerPosition,
    get_integers,
    is_dim_name,
    replace_integers,
)

SizeGroup = tuple[IntegerPosition, ...]


def group_equal_sizes(call: Call) -> list[SizeGroup]:
    """Group each size above 1 with the integers of `call` that equal it."""
    integers = get_integers(call)
    sizes = dict.fromkeys(size for (_, axis), size in integers.items() if axis >= 0 and size > 1)
    return [
        tuple(
            (slot, axis)
            for (slot, axis), value in integers.items()
            if value == size and (axis >= 0 or axis == VALUE_BOUND_AXIS or not is_dim_name(slot[0]))
        )
        for size in sizes
    ]


def get_group_size(call: Call, group: SizeGroup) -> int:
    """Return the greatest common divisor of the integers of `group`."""
    integers = get_integers(call)
    return gcd(*(integers.get(position, 0) for position in group))


def resize_group(call: Call, group: SizeGroup, size: int) -> Call:
    """Scale the integers of `group` so that their greatest common divisor becomes `size`."""
    integers, old_size = get_integers(call), get_group_size(call, group)
    changes = {
        position: integers[position] // old_size * size if old_size else size
        for position in group
        if position in integers
    }
    return replace_integers(call, changes)


def multiply_sizes(call: Call, groups: Iterable[SizeGroup], factor: int) -> Call:
    for group in groups:
        call = resize_group(call, group, factor * get_group_size(call, group))
    return call
