"""Generation of calls and of single arguments from a schema, without feedback."""

from collections.abc import Callable
from functools import partial
from math import prod

from msgspec import Struct

from opconform.fuzz.operators.calls import (
    Atom,
    Call,
    Constant,
    Fill,
    Operand,
    OperatorParameter,
    OperatorSchema,
    Slot,
    Value,
)
from opconform.fuzz.operators.dictionary import (
    COMMON_DTYPES,
    SUPPORTED_KINDS,
    Dictionary,
    expand_weights,
    generate_biased_index,
    generate_fill,
    infer_dtype_from_name,
    list_scalars,
)
from opconform.fuzz.operators.integers import is_dim_name
from opconform.fuzz.source import Source
from opconform.reference_impl.tensor.layout import Ints

# A call takes its sizes from one of these. If all sizes are equal, every equality constraint
# holds. If all are 1, so does every constraint on a product.
_SIZE_SETS = (
    (2, 3, 4, 5),
    (2,),
    (4,),
    (1,),
    (3,),
    (2, 4, 8),
    (8,),
    (1, 2),
    (2, 16),
    (2, 32),
    (1, 64),
)
_COMMON_RANKS = (2, 3, 4)
_RANKS = (2, 1, 3, 4, *_COMMON_RANKS, 5)
"""The ranks from 1 to 5, in which the common ones have twice the weight."""


class GenerationContext(Struct):
    """The parts of a call that its next argument is likely to be related to."""

    dictionary: Dictionary
    operands: list[Operand]
    shape: Ints
    dtype: str

    @classmethod
    def from_call(cls, call: Call, dictionary: Dictionary) -> "GenerationContext":
        operands = [*call.operands.values()]
        first_operand = operands[0] if operands else Operand("float32", (2, 3))
        return cls(dictionary, operands, first_operand.sizes, first_operand.dtype)

    @property
    def sizes(self) -> list[int]:
        sizes = [size for operand in self.operands for size in operand.sizes]
        return sizes or [*self.shape] or [2]


def generate_call(source: Source, operator: OperatorSchema, dictionary: Dictionary) -> Call:
    sizes: Ints = source.choice(_SIZE_SETS)
    if dictionary.integers and source.chance(0.2):
        sizes = (*sizes, abs(source.choice(dictionary.integers)) or 1)
    rank = source.choice(_RANKS)
    shape = tuple(source.choice(sizes) for _ in range(rank))
    dtype = generate_dtype(source, dictionary) if source.chance(0.3) else "float32"
    context = GenerationContext(dictionary, [], shape, dtype)
    optional_probability = source.choice((0.1, 0.5))
    generate_value = partial(generate_argument, source, context=context)
    return build_call(source, operator, optional_probability, generate_value)


def build_call(
    source: Source,
    operator: OperatorSchema,
    optional_probability: float,
    generate_value: Callable[[OperatorParameter], Value],
) -> Call:
    """Generate each required argument, and each other one with `optional_probability`."""
    arguments: dict[str, Value] = {}
    for parameter in operator.parameters:
        is_selected = parameter.kind in SUPPORTED_KINDS and source.chance(optional_probability)
        if parameter.has_default and not is_selected:
            continue
        if parameter.is_optional and not is_selected:
            arguments[parameter.name] = None
        else:
            arguments[parameter.name] = generate_value(parameter)
    return Call(operator.name, arguments)


def generate_uniform_call(source: Source, operator: OperatorSchema, dictionary: Dictionary) -> Call:
    """Generate a call whose tensors have one shape, and whose integers have no effect.

    Strides, group counts and divisors are 1, and paddings and dims are 0.
    """
    call = generate_call(source, operator, dictionary)
    shape = (source.choice((1, 1, 2)),) * source.choice((4, 2, 3, 1))
    is_all_float = source.chance(0.5)
    atoms: dict[Slot, Atom] = {}
    for slot, atom in call.iterate_atoms():
        if isinstance(atom, Operand):
            if is_all_float or not infer_dtype_from_name(slot[0]):
                atoms[slot] = Operand("float32", shape, Fill("uniform", 0.1, 1, atom.fill.seed))
            else:
                atoms[slot] = Operand(atom.dtype, shape, Fill("whole", 0, shape[0], atom.fill.seed))
        elif type(atom) is int:
            atoms[slot] = 0 if "pad" in slot[0] or is_dim_name(slot[0]) else 1
    return call.with_atoms(atoms)


def generate_dtype(source: Source, dictionary: Dictionary) -> str:
    if dictionary.dtypes and source.chance(0.6):
        return source.choice(dictionary.dtypes)
    return source.choice(COMMON_DTYPES)


def generate_argument(
    source: Source, parameter: OperatorParameter, context: GenerationContext
) -> Value:
    """Generate a value for `parameter`, and add its tensors to `context`."""
    if not parameter.is_list:
        return _generate_atom(source, parameter, context)
    if parameter.kind == "int":
        return _generate_integer_list(source, parameter, context)
    rank = len(context.shape)
    length = parameter.length or source.choice((2, 1, 3, max(rank - 2, 1), rank))
    if parameter.kind == "Tensor" and context.operands and source.chance(0.5):
        # Lists of tensors are usually parallel, with equal shapes at equal indices.
        return tuple(
            _generate_operand(source, parameter.name, context, operand.sizes)
            for operand in context.operands[-length:]
        )
    items = []
    for _ in range(length):
        is_none = parameter.has_optional_items and source.chance(0.25)
        items.append(None if is_none else _generate_atom(source, parameter, context))
    return tuple(items)


def _generate_atom(
    source: Source, parameter: OperatorParameter, context: GenerationContext
) -> Atom:
    shape = context.shape
    if parameter.kind == "Tensor":
        if context.operands:
            shape = generate_related_shape(source, context)
        return _generate_operand(source, parameter.name, context, shape)
    if parameter.kind == "ScalarType" and not source.chance(0.6):
        return Constant("dtype", context.dtype)
    if context.operands and source.chance(0.3):
        shape = source.choice(context.operands).sizes
    options = list_scalars(parameter, shape, context.dictionary)
    if parameter.kind in ("int", "float", "Scalar"):
        return options[generate_biased_index(source, len(options))]
    return source.choice(options)


def _generate_operand(
    source: Source, name: str, context: GenerationContext, shape: Ints
) -> Operand:
    dtype = infer_dtype_from_name(name)
    if source.chance(0.12):
        dtype = source.choice(("float32", "int64", generate_dtype(source, context.dictionary)))
    elif dtype == "int64" and source.chance(0.3):
        dtype = "int32"
    dtype = dtype or context.dtype
    operand = Operand(dtype, shape, generate_fill(source, name, dtype, context.sizes))
    context.operands.append(operand)
    return operand


def generate_related_shape(source: Source, context: GenerationContext) -> Ints:
    """Generate a shape from that of an operand in `context`, usually the first or the last."""
    any_index = source.integer(0, len(context.operands) - 1)
    shape = context.operands[source.choice((0, -1, any_index))].sizes
    size = source.choice(context.sizes)
    split = source.integer(0, len(shape))
    if not source.chance(0.62):
        return shape
    vectors = expand_weights(
        (shape[-1:], 2), (shape[1:2], 1), (shape[:1], 1), ((size,), 2), ((size + 1,), 1)
    )
    slices = (shape[split:], shape[:split], shape[:-1])
    with_one_size_replaced = ((*shape[:-1], 1), (*shape[:-1], size), (size, *shape[1:]))
    matrices = ((*shape[-1:], size), (size, *shape[-1:]), (*shape[:1], size))
    others = (
        (*shape[:-2], *shape[-1:], size),  # the right operand of a batched matrix product
        (*shape, size),
        (size, *shape),
        shape[::-1],
        (),
        (1,),
        (prod(shape[:-1]),),
        (*shape[-2:-1], max(prod(shape[-1:]) // 2, 1)),  # a table of rotary angles
        (size,) * source.integer(1, 4),
    )
    return source.choice((*vectors, *slices, *with_one_size_replaced, *matrices, *others))


def _generate_integer_list(
    source: Source, parameter: OperatorParameter, context: GenerationContext
) -> tuple[Atom, ...]:
    """Generate a list of dims, one repeated integer, independent integers, or a shape."""
    shape = source.choice(context.operands).sizes if context.operands else context.shape
    rank = len(shape)
    length = parameter.length or source.choice((max(rank - 2, 1), 1, 2, rank, rank + 1, 4, 0))
    decile = source.integer(0, 9)
    if is_dim_name(parameter.name) and decile < 8:
        dims = source.shuffled(range(rank))[: source.choice((1, 2, rank))]
        return tuple([dim - rank if source.chance(0.3) else dim for dim in dims])
    options = list_scalars(parameter, shape, context.dictionary)
    is_shape_name = "size" in parameter.name or "shape" in parameter.name
    if decile < (2 if is_shape_name else 7):
        return (options[generate_biased_index(source, len(options))],) * length
    if decile == 9 or not shape:
        return tuple([options[generate_biased_index(source, len(options))] for _ in range(length)])
    if parameter.length:
        return (shape * length)[-length:]
    split = source.integer(0, rank - 1)
    section_size = source.integer(0, shape[0])
    slices = expand_weights((shape, 1), (shape[split:], 2), (shape[2:], 1), (shape[:1], 1))
    others = (
        shape[::-1],
        (*shape[:split], prod(shape[split:])),
        (*shape[:split], -1),
        (2, *shape),
        (section_size, shape[0] - section_size),
    )
    return source.choice((*slices, *others))
