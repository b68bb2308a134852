"""Mutations that vary an accepted call, or try to repair a rejected one."""

from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice

from msgspec.structs import replace

from opconform.fuzz.operators.calls import (
    INEXACT_DTYPES,
    Atom,
    Call,
    Constant,
    Layout,
    Operand,
    OperatorParameter,
    OperatorSchema,
    Slot,
)
from opconform.fuzz.operators.dictionary import (
    BOUNDARY_SIZES,
    COMMON_DTYPES,
    SPECIAL_VALUES,
    SUPPORTED_KINDS,
    expand_weights,
    generate_fill,
    list_fills,
    list_scalars,
)
from opconform.fuzz.operators.error_hints import ErrorHints
from opconform.fuzz.operators.generation import GenerationContext, generate_argument, generate_dtype
from opconform.fuzz.operators.integers import SizeStep, get_integers, replace_integers
from opconform.fuzz.operators.shape_mutations import (
    MutationContext,
    choose_operand,
    multiply_axis,
    mutate_integer,
    mutate_rank,
    mutate_shape,
)
from opconform.fuzz.source import Source

Mutation = Callable[[MutationContext, Source, Call, ErrorHints], Call]
_SCALED_SIZES = (0, 1, 3, 8, 13, 33, 64, 70, 130, 260, 1030, 4100)
_STEP_ATTEMPT_COUNT = 3
_MAX_LIST_LENGTH = 8


class Mutator(MutationContext):
    def mutate_call(self, source: Source, call: Call) -> Call:
        """Apply one random mutation to the accepted `call`."""
        return source.choice(_EXPLORATION_MUTATIONS)(self, source, call, ErrorHints())

    def diversify_call(self, source: Source, call: Call) -> Call:
        """Mutate `call` towards a higher `score_call`: float32, and small distinct sizes."""
        first_operand = next(iter(call.operands.values()), None)
        if first_operand and first_operand.dtype != "float32" and source.chance(0.2):
            return replace_dtype(call, first_operand.dtype, "float32")
        if source.chance(0.25):
            return self.mutate_call(source, call)
        sizes = [size for operand in call.operands.values() for size in operand.sizes]
        size_to_replace = 1 if 1 in sizes else max(sizes, key=sizes.count, default=1)
        hints = ErrorHints(integers=(size_to_replace, 2, 3, 4, 5))
        return mutate_integer(self, source, call, hints)

    def repair_call(self, source: Source, call: Call, hints: ErrorHints) -> Call:
        """Apply one random mutation to the rejected `call`, guided by the `hints` of its error."""
        return source.choice(_REPAIR_MUTATIONS)(self, source, call, hints)

    def mutate_layout(self, source: Source, call: Call, hints: ErrorHints) -> Call:
        """Make one operand column-major or channels-last, which some kernels require."""
        choice = choose_operand(source, call, hints)
        if not choice:
            return call
        slot, operand = choice
        rank = len(operand.sizes)
        if rank < 2:
            return call
        is_channels_last = rank > 3 and source.chance(0.7)
        layout = Layout("channels-last") if is_channels_last else Layout("permuted", rank - 2)
        return call.with_atoms({slot: replace(operand, layout=layout)})

    def list_edge_cases(self, call: Call, names: Sequence[str]) -> Iterator[Call]:
        """Yield `call` with every edge value of each argument in `names`, one at a time."""
        shape = GenerationContext.from_call(call, self.dictionary).shape
        for parameter in map(self.operator.get_parameter, names):
            if parameter.has_default:
                yield call.without_argument(parameter.name)
            if parameter.is_optional:
                yield call.with_argument(parameter.name, None)
            if parameter.is_list:
                yield call.with_argument(parameter.name, ())
            elif parameter.kind != "Tensor":
                for value in dict.fromkeys(list_scalars(parameter, shape, self.dictionary)):
                    yield call.with_argument(parameter.name, value)
        for slot, atom in call.iterate_atoms():
            name, index = slot
            if name in names and index < 1 and isinstance(atom, Operand):
                yield from self._list_operand_edge_cases(call, slot, atom)
            elif name in names and index == 0 and type(atom) is int:
                yield from (call.with_atoms({slot: value}) for value in (0, -1, atom + 1))

    def _list_operand_edge_cases(self, call: Call, slot: Slot, operand: Operand) -> Iterator[Call]:
        for variant in _list_fill_variants(operand, operand.fill.seed):
            yield call.with_atoms({slot: variant})
        for dtype in dict.fromkeys((*COMMON_DTYPES, *self.dictionary.dtypes)):
            yield call.with_atoms({slot: change_dtype(operand, dtype)})
            yield replace_dtype(call, operand.dtype, dtype)
        yield call.with_atoms({slot: replace(operand, sizes=())})
        integers = get_integers(call)
        for axis, size in enumerate(operand.sizes):
            yield replace_integers(call, {(slot, axis): size + 1})
            yield replace_integers(call, {(slot, axis): size - 1})
            equal = [position for position, value in integers.items() if value == size]
            yield replace_integers(call, dict.fromkeys(equal, 0))

    def list_scaled_calls(
        self, call: Call, step: SizeStep, sizes: Sequence[int] = _SCALED_SIZES
    ) -> Iterator[Call]:
        """Yield `call` scaled along `step` to each of `sizes`."""
        return filter(None, (apply_size_step(call, step, size) for size in sizes))


def apply_size_step(call: Call, step: SizeStep, size: int) -> Call | None:
    """Add to `call` the multiple of `step` that brings the step's first integer nearest to `size`.

    Return None if `call` lacks a position of `step`.
    """
    integers = get_integers(call)
    if not step.keys() <= integers.keys():
        return None
    first_position = next(iter(step))
    multiple = round((size - integers[first_position]) / step[first_position])
    changes = {position: integers[position] + multiple * delta for position, delta in step.items()}
    return replace_integers(call, changes)


def change_dtype(operand: Operand, dtype: str) -> Operand:
    """Return `operand` with `dtype`, and with a new fill if the old one does not suit it."""
    if _classify_dtype(dtype) == _classify_dtype(operand.dtype):
        return replace(operand, dtype=dtype)
    fills = list_fills(dtype, max(operand.sizes, default=2), operand.fill.seed)
    # A narrow integer tensor holds data and not indices, so it gets distinct values up to 100.
    is_narrow_integer = _classify_dtype(dtype) == "integer" and dtype not in ("int64", "int32")
    return replace(operand, dtype=dtype, fill=fills[3 if is_narrow_integer else 0])


def _classify_dtype(dtype: str) -> str:
    if dtype in INEXACT_DTYPES:
        return "inexact"
    return "bool" if dtype == "bool" else "integer"


def replace_dtype(call: Call, old: str, new: str) -> Call:
    """Replace the dtype `old` with `new` in every operand and dtype argument of `call`."""
    atoms: dict[Slot, Atom] = {}
    for slot, atom in call.iterate_atoms():
        if isinstance(atom, Operand) and atom.dtype == old:
            atoms[slot] = change_dtype(atom, new)
        elif atom == Constant("dtype", old):
            atoms[slot] = Constant("dtype", new)
    return call.with_atoms(atoms)


def _list_fill_variants(operand: Operand, seed: int, bound: int | None = None) -> list[Operand]:
    is_inexact = operand.dtype in INEXACT_DTYPES
    if bound is None:
        bound = 4 if is_inexact else int(operand.fill.high)
    fills = list_fills(operand.dtype, bound, seed)
    if is_inexact:
        fills += [
            replace(operand.fill, special_value=value, fills_row=fills_row)
            for value, fills_row in SPECIAL_VALUES
        ]
    return [replace(operand, fill=fill) for fill in fills]


def _choose_parameter(
    source: Source, operator: OperatorSchema, hints: ErrorHints
) -> OperatorParameter | None:
    """Choose a parameter of a supported kind, preferring one whose name is in `hints`."""
    supported = [
        parameter for parameter in operator.parameters if parameter.kind in SUPPORTED_KINDS
    ]
    hinted = [parameter for parameter in supported if parameter.name in hints.words]
    options = hinted if hinted and not source.chance(0.4) else supported
    return source.choice(options) if options else None


def _mutate_along_step(
    context: MutationContext, source: Source, call: Call, hints: ErrorHints
) -> Call:
    """Scale `call` along a learned size step. If none applies, mutate one integer."""
    if context.steps:
        for _ in range(_STEP_ATTEMPT_COUNT):
            step = source.choice(context.steps)
            size = source.choice((*BOUNDARY_SIZES, 0))
            if scaled_call := apply_size_step(call, step, size):
                return scaled_call
    return mutate_integer(context, source, call, hints)


def _mutate_dtype(context: MutationContext, source: Source, call: Call, hints: ErrorHints) -> Call:
    choice = choose_operand(source, call, hints)
    if not choice:
        return call
    slot, operand = choice
    if hints.dtypes and source.chance(0.7):
        dtype = source.choice(hints.dtypes)
    else:
        dtype = generate_dtype(source, context.dictionary)
    if source.chance(0.5):
        return replace_dtype(call, operand.dtype, dtype)
    return call.with_atoms({slot: change_dtype(operand, dtype)})


def _mutate_fill(context: MutationContext, source: Source, call: Call, hints: ErrorHints) -> Call:
    choice = choose_operand(source, call, hints)
    if not choice:
        return call
    slot, operand = choice
    bounds = [*(value for value in get_integers(call).values() if value > 0), *hints.integers, 2]
    if source.chance(0.3):
        fill = generate_fill(source, slot[0], operand.dtype, bounds)
        return call.with_atoms({slot: replace(operand, fill=fill)})
    bound = source.choice(bounds) if source.chance(0.6) else None
    variants = _list_fill_variants(operand, source.integer(0, 99), bound)
    return call.with_atoms({slot: source.choice(variants)})


def _regenerate_argument(
    context: MutationContext, source: Source, call: Call, hints: ErrorHints
) -> Call:
    """Omit one argument of `call`, or generate a new value for it."""
    parameter = _choose_parameter(source, context.operator, hints)
    if not parameter:
        return call
    name = parameter.name
    can_be_omitted = parameter.has_default or parameter.is_optional
    if can_be_omitted and call.arguments.get(name) is not None and source.chance(0.15):
        if parameter.has_default:
            return call.without_argument(name)
        return call.with_argument(name, None)
    is_scalar = parameter.kind != "Tensor" and not parameter.is_list
    if is_scalar and parameter.kind == "str" and hints.words and source.chance(0.7):
        return call.with_argument(name, source.choice(hints.words))
    generation_context = GenerationContext.from_call(call, context.dictionary)
    if is_scalar and source.chance(0.5):
        options = list_scalars(parameter, generation_context.shape, context.dictionary)
        return call.with_argument(name, source.choice(options))
    value = generate_argument(source, parameter, generation_context)
    if isinstance(value, Operand) and source.chance(0.3):
        # Optional tensors often come in pairs, such as a weight and a bias.
        for other in context.operator.parameters:
            is_absent = call.arguments.get(other.name) is None
            if is_absent and other.kind == "Tensor" and not other.is_list:
                fill = replace(value.fill, seed=source.integer(0, 99))
                call = call.with_argument(other.name, replace(value, fill=fill))
    return call.with_argument(name, value)


def _mutate_list_length(
    context: MutationContext, source: Source, call: Call, hints: ErrorHints
) -> Call:
    """Change the length of one list, and usually that of all lists of the same length."""
    lists = {
        name: value for name, value in call.arguments.items() if isinstance(value, tuple) and value
    }
    if not lists:
        return _regenerate_argument(context, source, call, hints)
    target_name = source.choice([*lists])
    old_length = len(lists[target_name])
    new_length = min(max(old_length + source.choice((1, -1, 2)), 1), _MAX_LIST_LENGTH)
    changes_all = source.chance(0.7)
    for name, items in lists.items():
        if name == target_name or (changes_all and len(items) == old_length):
            call = call.with_argument(name, tuple(islice(cycle(items), new_length)))
    return call.reseed_fills(1)


_EXPLORATION_MUTATIONS: tuple[Mutation, ...] = expand_weights(
    (mutate_integer, 4),
    (_mutate_along_step, 3),
    (_regenerate_argument, 4),
    (mutate_rank, 2),
    (mutate_shape, 1),
    (_mutate_dtype, 1),
    (_mutate_fill, 1),
    (_mutate_list_length, 1),
)
_REPAIR_MUTATIONS: tuple[Mutation, ...] = expand_weights(
    (mutate_integer, 4),
    (_regenerate_argument, 3),
    (mutate_rank, 2),
    (multiply_axis, 2),
    (mutate_shape, 3),
    (_mutate_dtype, 2),
    (_mutate_fill, 2),
    (_mutate_list_length, 1),
)
