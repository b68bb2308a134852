"""The family of an example: the calls that differ from it only in ways that keep it valid."""

from collections.abc import Iterator
from itertools import permutations
from math import inf, log, sqrt

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from opconform.fuzz.operators.calls import INEXACT_DTYPES, Atom, Call, Fill, Operand, Slot, Value
from opconform.fuzz.operators.contents import compute_unrounded_values
from opconform.fuzz.operators.index_fitting import fit_indices
from opconform.fuzz.operators.integers import (
    SCALAR_AXIS,
    IntegerPosition,
    estimate_cost,
    get_integers,
    is_value_name,
)
from opconform.fuzz.operators.limits import clamp_atom
from opconform.fuzz.operators.mutator import replace_dtype
from opconform.fuzz.operators.size_groups import SizeGroup, get_group_size, resize_group
from opconform.fuzz.source import Source

_FLOAT_DTYPES = ("float32", "bfloat16", "float16")
_KEPT_FILLS = ("simplex", "whole")
_SMALL_SIZES = (2, 3, 5, 1, 4, 7)
_EDGE_SIZES = (1, 2, 3, 5, 7, 8, 12, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 96, 100, 127, 129)
_LONG_SIZES = (192, 255, 257, 320, 513, 1000, 1025, 2051, 4097)
_MIN_BLOCK_SIZE = 16
_MAX_POSITIVE_VALUE = 10**4


class CallFamily(Struct):
    base: Call
    """A small example, in contiguous tensors."""
    groups: list[SizeGroup]
    """The integers that may be scaled together. All others keep their values."""
    options: dict[str, list[Value]]
    """For some arguments, values that are valid in place of that of `base`."""
    ranges: dict[str, tuple[float, float]]
    """The bounds of each tensor whose values all have one sign in the example."""
    even_groups: list[SizeGroup] = []
    """Those whose size must be even, as if a tensor were split in halves."""

    def contains_call(self, call: Call) -> bool:
        """Return whether the structure of `call` is valid. The values of tensors are ignored."""
        base = self.base
        grouped_names = {name for group in self.groups for (name, _), _ in group}
        for name in base.arguments.keys() | call.arguments.keys():
            expected, actual = (item.arguments.get(name, ...) for item in (base, call))
            is_option = any(repr(actual) == repr(option) for option in self.options.get(name, ()))
            if not (is_option or _has_same_structure(expected, actual, name in grouped_names)):
                return False
        old = {
            position: value
            for position, value in get_integers(base).items()
            if position[1] >= 0 or any(position in group for group in self.groups)
        }
        new = get_integers(call)
        changes = {position: (old[position], new[position]) for position in old.keys() & new.keys()}
        if any(get_group_size(call, group) % 2 for group in self.even_groups):
            return False
        return self._is_scaling(changes) and _keeps_relations(base, changes)

    def _is_scaling(self, changes: dict[IntegerPosition, tuple[int, int]]) -> bool:
        """Return whether one factor for each group explains all `changes`."""
        if all(before == after for before, after in changes.values()):
            return True
        if not self.groups or any(after < 0 or not before for before, after in changes.values()):
            return False
        # An empty dim is a factor of its own, which no other size shares.
        ratios = [log(after / before) if after else -100 for before, after in changes.values()]
        memberships = np.array(
            [[position in group for group in self.groups] for position in changes], float
        )
        factors = np.linalg.lstsq(memberships, ratios)[0]
        return bool(np.allclose(memberships @ factors, ratios, rtol=0, atol=1e-7))

    def repair_call(self, call: Call) -> Call | None:
        """Return `call` with values that are valid for its sizes, or None if it is no member."""
        if not self.contains_call(call):
            return None
        base_operands, operands = self.base.operands, call.operands
        dtype_pairs = {(base_operands[slot].dtype, operands[slot].dtype) for slot in operands}
        has_one_dtype = len({dtype for _, dtype in dtype_pairs if dtype in INEXACT_DTYPES}) == 1
        if len(dtype_pairs) != len(dict(dtype_pairs)) and not has_one_dtype:
            return None
        clamped = {
            slot: clamp_atom(operand, *self.ranges[slot[0]])
            for slot, operand in operands.items()
            if slot[0] in self.ranges
        }
        for slot, operand in operands.items():  # distributions and masks stay such
            if (
                operand.dtype in INEXACT_DTYPES
                and (fill := base_operands[slot].fill).kind in _KEPT_FILLS
            ):
                kept = replace(
                    operand.fill, kind=fill.kind, low=fill.low, high=fill.high, values=()
                )
                clamped[slot] = replace(operand, fill=kept)
        return fit_indices(self.base, call.with_atoms(clamped))

    def generate_call(self, source: Source, max_numel: int, max_outer_size: float) -> Call | None:
        """Generate a member. Only an innermost dim exceeds `max_outer_size`."""
        call = self._generate_sizes(source, max_outer_size)
        if estimate_cost(call)[0] > max(max_numel, estimate_cost(self.base)[0]):
            return None
        if self.options and source.chance(0.5):
            name = source.choice([*self.options])
            call = call.with_argument(name, source.choice(self.options[name]))
        operands = call.operands
        dtype = next((item.dtype for item in operands.values() if item.dtype in _FLOAT_DTYPES), "")
        if dtype and source.chance(0.3 if dtype == "float32" else 0.7):
            call = replace_dtype(call, dtype, source.choice(("float32", *_FLOAT_DTYPES)))
        varied: dict[Slot, Atom] = {
            slot: replace(operand, fill=_vary_fill(source, operand.fill))
            for slot, operand in call.operands.items()
            if operand.dtype in INEXACT_DTYPES
        }
        return self.repair_call(call.with_atoms(varied))

    def _generate_sizes(self, source: Source, max_outer_size: float) -> Call:
        """Give one group a size at the edge of a block, and some others a small one."""
        call = self.base
        if not self.groups:
            return call
        edge_group = source.choice(self.groups)
        sizes = _LONG_SIZES if source.chance(0.3) else _EDGE_SIZES
        may_be_empty = all(axis == 0 for _, axis in edge_group)  # as a batch may be
        size = 0 if may_be_empty and source.chance(0.05) else source.choice(sizes)
        if size > max_outer_size and not self._is_innermost(edge_group):
            size = source.choice(_EDGE_SIZES[:18])
        for group in self.groups:
            if group is not edge_group and source.chance(0.85 if size > 64 else 0.5):
                small_size = min(source.choice(_SMALL_SIZES), get_group_size(call, group) + 1)
                call = self._resize_group(call, group, small_size)
        return self._resize_group(call, edge_group, size)

    def list_long_calls(self, max_outer_size: float) -> list[Call]:
        """Return for each group a member with many blocks and a remainder, whatever the seed."""
        calls = []
        for long_group in self.groups:
            call = self.base
            for group in self.groups:
                size = min(get_group_size(call, group), 2)
                if group is long_group:
                    size = int(
                        min(_LONG_SIZES[-1], inf if self._is_innermost(group) else max_outer_size)
                    )
                call = self._resize_group(call, group, size)
            calls.append(self.repair_call(call))
        return [*filter(None, calls)]

    def _is_innermost(self, group: SizeGroup) -> bool:
        operands = self.base.operands
        return any(axis >= 0 and axis + 1 == len(operands[slot].sizes) for slot, axis in group)

    def _resize_group(self, call: Call, group: SizeGroup, size: int) -> Call:
        return resize_group(call, group, size + size % 2 if group in self.even_groups else size)


def _has_same_structure(expected: object, actual: object, may_scale: bool) -> bool:
    if isinstance(expected, tuple) and isinstance(actual, tuple):
        pairs = zip(expected, actual, strict=False)
        return len(expected) == len(actual) and all(
            _has_same_structure(*pair, may_scale) for pair in pairs
        )
    if isinstance(expected, Operand) and isinstance(actual, Operand):
        is_convertible = {expected.dtype, actual.dtype} <= {*_FLOAT_DTYPES, "float64"}
        has_dtype = is_convertible or expected.dtype == actual.dtype
        return has_dtype and len(expected.sizes) == len(actual.sizes)
    if getattr(expected, "kind", "") == getattr(actual, "kind", None) == "dtype":
        return True
    is_scaled = may_scale and type(expected) is int
    return type(expected) is type(actual) and (is_scaled or expected == actual)


def _keeps_relations(base: Call, changes: dict[IntegerPosition, tuple[int, int]]) -> bool:
    """Return whether `changes` keep the relations that doubling and halving cannot reveal.

    An integer argument stays within each size that bounds it, as `k` does in top-k. One that may
    be a count of groups, as it is too small for a block size, still divides the same sizes. A size
    stays a multiple of that of the same dim in another tensor, as in grouped attention.
    """
    ranks = {slot: len(operand.sizes) for slot, operand in base.operands.items()}
    sizes = {position: change for position, change in changes.items() if position[1] >= 0}
    for (slot, axis), value in get_integers(base).items():
        is_fixed = axis == SCALAR_AXIS and (slot, axis) not in changes
        if is_fixed and value > 1 and not is_value_name(slot[0]):
            for before, after in sizes.values():
                has_remainder = value < _MIN_BLOCK_SIZE and after % value > 0 == before % value
                if after < value < before or has_remainder:
                    return False
    for (first, axis), (second, other_axis) in permutations(sizes, 2):
        if axis == other_axis and ranks[first] == ranks[second] > 2 and 0 < axis < ranks[first] - 1:
            (before, after), (old_divisor, divisor) = sizes[first, axis], sizes[second, axis]
            if before > old_divisor > 0 == before % old_divisor and (
                not divisor or after % divisor
            ):
                return False
    return True


def _vary_fill(source: Source, fill: Fill) -> Fill:
    fill = replace(fill, seed=source.integer(0, 99))
    if fill.kind != "uniform" or source.chance(0.7):
        return fill
    if source.chance(0.2):
        return replace(fill, special_value=0, fills_row=True)
    if source.chance(0.4):
        return Fill(seed=fill.seed)
    factor = source.choice((4, 0.125))
    return replace(fill, low=factor * fill.low, high=factor * fill.high)


def summarize_distributions(example: Call) -> Call:
    """Give each floating-point tensor of `example` random values with its mean and spread."""
    operands: dict[Slot, Atom] = {}
    for slot, operand in example.operands.items():
        is_summarized = operand.fill.kind != "given" and not operand.fill.is_constant
        if operand.dtype in INEXACT_DTYPES and operand.numel and not is_summarized:
            sample = replace(operand, sizes=(1,)) if operand.fill.is_constant else operand
            fill = replace(_summarize_distribution(sample), seed=len(operands))
            operands[slot] = replace(operand, fill=fill)
    return example.with_atoms(operands)


def _summarize_distribution(operand: Operand) -> Fill:
    values = compute_unrounded_values(operand).real
    if values.shape[-1:] > (1,) and values.min() >= 0 and np.allclose(values.sum(-1), 1, atol=0.01):
        return Fill("simplex", 0, 1)
    if not (finite := values[np.isfinite(values)]).size:
        return operand.fill
    if set(np.unique(finite)) == {0, 1}:
        return Fill("whole", 0, 2)
    # Weights are often initialized to 0 or 1, which would hide a kernel that ignores them.
    if (value := float(finite.min())) == finite.max():
        bounds = value / 2, value * 1.5
        return Fill("uniform", min(bounds), max(bounds)) if value else Fill()
    radius = sqrt(3) * finite.std()
    low, high = max(finite.mean() - radius, finite.min()), min(finite.mean() + radius, finite.max())
    return Fill("uniform", float(f"{low:.2g}"), float(f"{high:.2g}"))


def list_signed_ranges(
    base: Call, keeps_positive: bool
) -> Iterator[tuple[str, tuple[float, float]]]:
    """Yield bounds for each tensor of `base` that has one sign, as log-probabilities have."""
    for (name, index), operand in base.operands.items():
        fill = operand.fill
        if index < 0 and operand.dtype in INEXACT_DTYPES and fill.kind == "uniform":
            if fill.low < 0 >= fill.high and operand.numel > 1:
                yield name, (-inf, 0)
            elif keeps_positive and fill.low >= 0 < fill.high:
                yield name, (fill.low / 8, 1 if fill.high <= 1 else _MAX_POSITIVE_VALUE)
