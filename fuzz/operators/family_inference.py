"""Experiments that find how an example may vary: which sizes are related, and which options exist.

Sizes are only doubled and halved. That keeps them divisible by a block size, so a memory error
shows a broken relation between arguments, and not the fault of a kernel that lacks a mask.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, combinations, islice
from operator import eq

from msgspec import Struct

from opconform.fuzz.operators.calls import Call, Operand, OperatorParameter, OperatorSchema, Value
from opconform.fuzz.operators.constraints.confirmation import Verdict
from opconform.fuzz.operators.examples import list_small_versions, make_contiguous
from opconform.fuzz.operators.families import (
    CallFamily,
    list_signed_ranges,
    summarize_distributions,
)
from opconform.fuzz.operators.index_fitting import fit_indices
from opconform.fuzz.operators.integers import (
    SCALAR_AXIS,
    VALUE_BOUND_AXIS,
    get_integers,
    is_dim_name,
    is_value_name,
)
from opconform.fuzz.operators.size_groups import (
    SizeGroup,
    get_group_size,
    group_equal_sizes,
    resize_group,
)

_MAX_TESTED_UNIONS = 24
_MAX_TESTED_SPLITS = 16
_MAX_TESTED_STRINGS = 12
_MAX_CONSTANT_SIZE = 7


def infer_family(
    operator: OperatorSchema,
    example: Call,
    run_call: Callable[[Call], Verdict],
    words: Sequence[str],
) -> CallFamily | None:
    """Return the family of `example`, unless it is rejected. `words` are candidate strings."""
    contiguous = make_contiguous(example)
    versions = [*list_small_versions(summarize_distributions(contiguous)), contiguous]
    base = next((call for call in versions if run_call(call) == "clean"), None)
    base = base or next((call for call in versions if run_call(call) == "failed"), None)
    if not base:
        return None
    experiments = _Experiments(base, run_call)
    ranges = dict(list_signed_ranges(base, keeps_positive=not operator.reference))
    family = CallFamily(base, experiments.find_groups(), {}, ranges)
    family.even_groups = [*filter(experiments.needs_even_size, family.groups)]
    scaled_names = {name for (name, _), axis in chain(*family.groups) if axis == SCALAR_AXIS}
    for parameter in operator.parameters:
        if parameter.name not in scaled_names:
            values = _list_candidate_values(parameter, base, words)
            if options := experiments.select_options(family, parameter.name, values):
                family.options[parameter.name] = options
    return family


class _Experiments(Struct):
    base: Call
    run_call: Callable[[Call], Verdict]

    def _run_resized(self, call: Call) -> Verdict:
        fitted = fit_indices(self.base, call)
        return self.run_call(fitted) if fitted else "unknown"

    def _scale_group(self, group: SizeGroup) -> Iterator[Verdict]:
        size = get_group_size(self.base, group)
        for new_size in filter(None, (2 * size, size // 2)):
            yield self._run_resized(resize_group(self.base, group, new_size))

    def _is_scalable(self, group: SizeGroup) -> bool:
        """Return whether `group` can change with no memory error. A rejection does no harm."""
        is_accepted = False
        for verdict in self._scale_group(group):
            if verdict == "failed":
                return False
            is_accepted |= verdict == "clean"
        return is_accepted

    def _is_independent(self, group: SizeGroup) -> bool:
        return all(verdict == "clean" for verdict in self._scale_group(group))

    def needs_even_size(self, group: SizeGroup) -> bool:
        """Return whether `group` works at sizes that fill no block, but only at even ones."""
        size = get_group_size(self.base, group)
        verdicts = (
            self._run_resized(resize_group(self.base, group, size + step)) == "clean"
            for step in (1, 2, 3, 6)
        )
        return size % 2 == 0 and all(map(eq, verdicts, (False, True, False, True)))

    def find_groups(self) -> list[SizeGroup]:
        classes = [
            tuple(position for position in group if position[1] != VALUE_BOUND_AXIS)
            for group in group_equal_sizes(self.base)
        ]
        if self.run_call(self.base) != "clean":
            return [tuple(chain(*classes))] if classes else []
        groups: list[SizeGroup] = []
        related = []
        for equal_sizes in map(self._remove_independent_scalars, classes):
            if self._is_scalable(equal_sizes):
                groups += self._split_square(equal_sizes)
            else:
                related.append(equal_sizes)
        related += self._list_unmatched_scalars(classes) if related else []
        unions: list[tuple[SizeGroup, ...]] = []
        subsets = chain(combinations(related, 2), combinations(related, 3))
        for subset in [*islice(subsets, _MAX_TESTED_UNIONS), tuple(related)]:
            is_new = subset and not any(set(union) <= set(subset) for union in unions)
            if is_new and self._is_scalable(tuple(chain(*subset))):
                unions.append(subset)
        groups += [tuple(chain(*union)) for union in unions]
        # No relation explains the memory errors of the rest, so they are the kernel's.
        unexplained = [
            group
            for group in related
            if not any(group in union for union in unions) and self._may_be_faulty(group)
        ]
        return [*groups, tuple(chain(*unexplained))] if unexplained else groups

    def _list_unmatched_scalars(self, classes: list[SizeGroup]) -> list[SizeGroup]:
        """Return each integer argument that equals no size, but may be a product or a factor."""
        return [
            (position,)
            for position, value in get_integers(self.base).items()
            if position[1] == SCALAR_AXIS and value > 1 and not is_value_name(position[0][0])
            if not any(position in group for group in classes)
        ]

    def _remove_independent_scalars(self, group: SizeGroup) -> SizeGroup:
        """Remove the integer arguments that equal the sizes of `group` by coincidence."""
        for scalar in [position for position in group if position[1] == SCALAR_AXIS]:
            rest = tuple(position for position in group if position != scalar)
            if self._is_independent(rest):
                group = rest
        return group

    def _split_square(self, group: SizeGroup) -> list[SizeGroup]:
        """Split `group` if one tensor has its size twice, as square examples hide faults."""
        slots = [slot for slot, _ in group]
        if len(slots) > len(set(slots)):
            ranks = {slot: len(operand.sizes) for slot, operand in self.base.operands.items()}
            by_trailing_axis: dict[int, SizeGroup] = {}
            for slot, axis in group:
                key = axis - ranks.get(slot, 0)
                by_trailing_axis[key] = (*by_trailing_axis.get(key, ()), (slot, axis))
            parts = chain(by_trailing_axis.values(), combinations(group, 2))
            for part in islice(parts, _MAX_TESTED_SPLITS):
                rest = tuple(position for position in group if position not in part)
                if rest and self._is_independent(part) and self._is_independent(rest):
                    return [*self._split_square(part), *self._split_square(rest)]
        return [group]

    def _may_be_faulty(self, group: SizeGroup) -> bool:
        """Return whether `group` has memory errors that neither a constant nor a sum explains."""
        operands, size = self.base.operands, get_group_size(self.base, group)
        dims = [(operands[slot].sizes, axis) for slot, axis in group if axis >= 0]
        if not dims or "failed" not in self._scale_group(group):
            return False
        if size <= _MAX_CONSTANT_SIZE and any(0 < axis == len(sizes) - 1 for sizes, axis in dims):
            return False  # such as the four coordinates of a box
        others = {1, *(other for operand in operands.values() for other in operand.sizes)} - {size}
        return not any(
            size in (first + second, abs(first - second))
            for first, second in combinations(others, 2)
        )

    def select_options(self, family: CallFamily, name: str, values: list[Value]) -> list[Value]:
        """Return those of `values` that the argument `name` can have, whatever the sizes are."""
        distinct = equal = self.base
        for index, group in enumerate(family.groups):
            size = get_group_size(self.base, group)
            if size in [get_group_size(self.base, other) for other in family.groups[:index]]:
                distinct = resize_group(distinct, group, size * (index + 1))
        sizes = [get_group_size(self.base, group) for group in family.groups]
        for group in family.groups:
            equal = resize_group(equal, group, min(max(sizes), 32))
        options = []
        for value in values:
            verdict = self._run_resized(distinct.with_argument(name, value))
            # A flag that only gives the dims other roles does no harm if all sizes are equal.
            if verdict == "clean" or (
                verdict == "failed"
                and isinstance(value, bool)
                and self._run_resized(equal.with_argument(name, value)) == "failed"
            ):
                options.append(value)
        return options


def _list_candidate_values(
    parameter: OperatorParameter, base: Call, words: Sequence[str]
) -> list[Value]:
    value = base.arguments.get(parameter.name, parameter.default)
    if isinstance(value, Operand):
        return [None] if parameter.is_optional and parameter.has_default else []
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, str):
        return [word for word in words[:_MAX_TESTED_STRINGS] if word != value]
    if isinstance(value, float):
        return [value / 2 or 0.1]
    if isinstance(value, int) and is_dim_name(parameter.name):
        rank = max((len(operand.sizes) for operand in base.operands.values()), default=0)
        return [dim for dim in range(-rank, rank) if dim != value] if -rank <= value < rank else []
    return []
