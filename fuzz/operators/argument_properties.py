"""Reads and changes the properties of an argument that an error message can name."""

from itertools import cycle, islice
from math import prod
from typing import Literal, NamedTuple

from msgspec.structs import replace

from opconform.fuzz.operators.calls import Atom, Call, Operand, Value
from opconform.fuzz.operators.error_hints import MAX_HINTED_INTEGER
from opconform.fuzz.operators.mutator import change_dtype
from opconform.fuzz.source import Source
from opconform.reference_impl.tensor.layout import Ints

Attribute = Literal["rank", "size", "shape", "numel", "dtype", "length", "value", "presence"]
PropertyValue = int | float | str | Ints
_MAX_RANK = 8
_MAX_LIST_LENGTH = 16


class Property(NamedTuple):
    name: str
    attribute: Attribute
    axis: int = 0
    """The dim of the attribute "size"."""


def get_property(call: Call, target: Property) -> PropertyValue | None:
    """Return the value of `target`, or None if `call` has none. A list gives its first item's."""
    value, attribute = call.arguments.get(target.name), target.attribute
    if attribute == "presence":
        return value is not None
    if isinstance(value, tuple):
        if attribute == "length":
            return len(value)
        value = value[0] if value else None
    if not isinstance(value, Operand):
        return value if attribute == "value" and isinstance(value, int | float) else None
    sizes = value.sizes
    if attribute == "size":
        return sizes[target.axis] if -len(sizes) <= target.axis < len(sizes) else None
    if attribute == "length":
        return sizes[0] if sizes else None
    if attribute == "dtype":
        return value.dtype
    if attribute == "shape":
        return sizes
    return {"rank": len(sizes), "numel": value.numel}.get(attribute)


def set_property(source: Source, call: Call, target: Property, new: PropertyValue) -> Call:
    """Return `call` with `target` set to `new`, in every item of a list, if that is possible."""
    name, attribute = target.name, target.attribute
    old: Value = call.arguments.get(name)
    if attribute == "presence":
        return call if new or old is None else call.with_argument(name, None)
    if not isinstance(old, tuple):
        return (
            call
            if old is None
            else call.with_argument(name, _set_in_atom(source, old, target, new))
        )
    if attribute != "length":
        return call.with_argument(
            name, tuple([_set_in_atom(source, atom, target, new) for atom in old])
        )
    if isinstance(new, int) and 0 <= new <= _MAX_LIST_LENGTH:
        return call.with_argument(name, tuple(islice(cycle(old), new)))
    return call


def _set_in_atom(source: Source, atom: Atom, target: Property, new: PropertyValue) -> Atom:
    attribute = target.attribute
    if not isinstance(atom, Operand):
        if attribute != "value" or not isinstance(atom, int | float):
            return atom
        if isinstance(new, int | float) and abs(new) <= MAX_HINTED_INTEGER:
            return type(atom)(new)
        return atom
    if isinstance(new, str):
        return change_dtype(atom, new) if attribute == "dtype" else atom
    if isinstance(new, tuple):
        return replace(atom, sizes=new) if attribute == "shape" else atom
    if type(new) is not int or not 0 <= new <= MAX_HINTED_INTEGER:
        return atom
    sizes = [*atom.sizes]
    axis = target.axis if attribute == "size" else 0
    if attribute == "rank" and new <= _MAX_RANK:
        return replace(atom, sizes=_change_rank(source, atom.sizes, new))
    if attribute == "numel":
        sizes = [*(1 for _ in sizes[1:]), new]
    elif attribute in ("size", "length") and -len(sizes) <= axis < len(sizes):
        sizes[axis] = new
    return replace(atom, sizes=tuple(sizes))


def _change_rank(source: Source, sizes: Ints, rank: int) -> Ints:
    if rank >= len(sizes):
        added = (source.choice((1, 1, 1, 2, *sizes[-1:])),) * (rank - len(sizes))
        return sizes + added if source.chance(0.3) else added + sizes
    if not rank:
        return ()
    flattened = (*sizes[: rank - 1], prod(sizes[rank - 1 :]))
    return source.choice((sizes[:rank], sizes[-rank:], flattened))
