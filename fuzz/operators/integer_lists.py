"""Lists of axes, pads or sizes that fit a tensor's shape. Names only guide the choice."""

from math import prod

from opconform.fuzz.operators.calls import Call, Fill, Operand, Slot
from opconform.fuzz.operators.integers import is_dim_name
from opconform.fuzz.source import Source
from opconform.reference_impl.tensor.layout import Ints

_SMALL_INTEGERS = (1, 2, 0, 1, 3, 2, 4, -1)


def generate_integers(source: Source, name: str, shape: Ints, length: int) -> Ints:
    """Generate the list `name` for a tensor of `shape`, usually of `length` or twice that."""
    rank, name = len(shape), name.lower()
    if source.chance(0.15):
        length = source.choice((1, 2, rank, max(rank - 2, 1), rank + 1))
    if source.chance(0.1):
        return tuple([source.choice(_SMALL_INTEGERS) for _ in range(length)])
    if "perm" in name:
        return tuple(source.shuffled(range(rank)))
    if is_dim_name(name):
        dims = source.shuffled(range(rank or 1))[: 1 if name == "axis" else length]
        return tuple([dim - rank if source.chance(0.3) else dim for dim in dims])
    if "pad" in name:
        options = source.choice(((0,), (0, 1), (1,), (0, 1, 2), (0, 1, -1)))
        count = length if "output" in name else 2 * length
        return tuple([source.choice(options) for _ in range(count)])
    if name.endswith("ids"):
        return (0,) * length if source.chance(0.7) else tuple(range(length))
    if "shape" in name or "size" in name or "split" in name:
        return _generate_sizes(source, shape, length)
    options = source.choice(((1,), (1, 2), (0, 1), (2,), (1, 2, 3), (*shape, 0, -1)))
    return tuple([source.choice(options) for _ in range(length)])


def _generate_sizes(source: Source, shape: Ints, length: int) -> Ints:
    split, total = source.integer(0, len(shape)), source.choice(shape or (1,))
    section = source.integer(0, total)
    trailing = shape[-length:]
    return source.choice(
        (
            trailing,
            tuple([source.integer(1, max(size, 1)) for size in trailing]),
            tuple([source.integer(1, 3) for _ in range(length)]),
            tuple([size * source.integer(1, 2) for size in trailing]),
            (source.integer(1, 2),) * length,
            shape[::-1],
            (*shape[:split], source.choice((prod(shape[split:]), -1))),
            (section, total - section),
        )
    )


def get_integer_lists(call: Call) -> dict[Slot, Ints]:
    """Return the list arguments of integers, and the literal integer vectors, of `call`."""
    lists: dict[Slot, Ints] = {}
    for name, value in call.arguments.items():
        is_literal = isinstance(value, Operand) and value.fill.kind == "given"
        items = value.fill.values if isinstance(value, Operand) and is_literal else value
        if isinstance(items, tuple) and items and all(type(item) is int for item in items):
            lists[name, -1] = items  # type: ignore[assignment]
    return lists


def replace_integer_list(call: Call, name: str, items: Ints) -> Call:
    """Return `call` with `items` in the list or the literal vector `name`."""
    old = call.arguments[name]
    if not isinstance(old, Operand):
        return call.with_argument(name, items)
    sizes = old.sizes if old.numel == len(items) else (len(items),)
    return call.with_argument(name, Operand(old.dtype, sizes, Fill("given", values=items)))
