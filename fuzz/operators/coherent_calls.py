"""Generation of calls whose arguments all describe one batch of variable-length segments.

Independent arguments seldom agree if offsets must end at a size, lengths must sum to one, or an
integer must equal a total.
"""

from collections.abc import Mapping

import numpy as np
from msgspec import Struct

from opconform.fuzz.operators.calls import (
    Atom,
    Call,
    Fill,
    Operand,
    OperatorParameter,
    OperatorSchema,
    Value,
)
from opconform.fuzz.operators.contents import get_values
from opconform.fuzz.operators.dictionary import Dictionary
from opconform.fuzz.operators.generation import GenerationContext, build_call, generate_argument
from opconform.fuzz.operators.parameter_roles import (
    INTEGER_ROLES,
    SEGMENT_ROLES,
    Role,
    infer_role,
    split_words,
)
from opconform.fuzz.source import Source
from opconform.reference_impl.tensor.layout import Ints

_ENUMERATION_WORDS = frozenset({"mode", "dtype", "type", "policy", "dim", "axis", "padding"})
_WIDTH_WORDS = frozenset({"d", "width", "columns", "cols", "channels", "hidden"})
_BATCH_WORDS = frozenset({"b", "batch", "segments", "bags"})
_LENGTH_WORDS = frozenset({"l", "len", "length", "lengths", "seqlen"})
_ELEMENT_WORDS = frozenset({"sample", "indice", "index", "value", "element", "token"})


class _Batch(Struct, frozen=True):
    """The sizes and the conventions that all arguments of one call share."""

    lengths: Ints
    """The length of each segment."""
    offsets_fill: Fill
    width: int
    row_count: int
    """The number of rows of a table that indices select from."""
    list_length: int
    index_dtype: str
    data_rank: int
    has_flat_tables: bool
    """A vector of data holds a whole table, and not one element for each value."""
    has_one_group: bool
    """Offsets with a qualified name, such as `table_offsets`, describe a single group."""

    @property
    def value_count(self) -> int:
        return sum(self.lengths)

    @property
    def segment_count(self) -> int:
        return len(self.lengths)


def has_segment_parameters(operator: OperatorSchema) -> bool:
    """Return whether `operator` appears to take a tensor of offsets, lengths or a permutation."""
    return any(
        parameter.kind == "Tensor" and infer_role(parameter.name) in SEGMENT_ROLES
        for parameter in operator.parameters
    )


def generate_coherent_call(
    source: Source, operator: OperatorSchema, dictionary: Dictionary, ranks: Mapping[str, int]
) -> Call:
    """Generate a call of `operator`. `ranks` has the known ranks of its tensors, by name."""
    batch = _generate_batch(source, operator)
    context = GenerationContext(dictionary, [], (batch.value_count, batch.width), "float32")

    def generate_value(parameter: OperatorParameter) -> Value:
        if parameter.kind not in ("Tensor", "int"):
            return generate_argument(source, parameter, context)
        atom = _generate_atom(source, operator, parameter, batch, ranks.get(parameter.name))
        return (atom,) * (parameter.length or batch.list_length) if parameter.is_list else atom

    return build_call(source, operator, source.choice((0, 0, 0.3)), generate_value)


def _generate_batch(source: Source, operator: OperatorSchema) -> _Batch:
    segment_count = source.choice((2, 3, 4, 1))
    width, row_count = source.choice((4, 2, 8, 3)), source.choice((5, 4, 7))
    if source.chance(0.4):  # every size is equal, so a misread role does no harm
        offsets_fill, width, row_count = (
            Fill("even", 0, segment_count),
            segment_count,
            segment_count,
        )
    elif source.chance(0.5):
        offsets_fill = Fill("even", 0, source.integer(2, 3) * segment_count)
    else:
        offsets_fill = Fill("sorted", 0, source.integer(3, 9), source.integer(0, 99))
    offsets = get_values(Operand("int64", (segment_count + 1,), offsets_fill))
    names = [parameter.name for parameter in operator.parameters if parameter.kind == "Tensor"]
    has_nested_offsets = sum(infer_role(name) == "offsets" for name in names) > 1
    return _Batch(
        tuple(np.diff(offsets).tolist()),
        offsets_fill,
        width,
        row_count,
        list_length=source.choice((1, 1, 2)),
        index_dtype=source.choice(("int64", "int64", "int32")),
        data_rank=source.choice((1, 2, 1, 2, 3)),
        has_flat_tables=source.chance(0.7 if has_nested_offsets else 0.15),
        has_one_group=source.chance(0.7 if has_nested_offsets else 0.1),
    )


def _generate_atom(
    source: Source,
    operator: OperatorSchema,
    parameter: OperatorParameter,
    batch: _Batch,
    rank: int | None,
) -> Atom:
    name = parameter.name
    if parameter.kind == "int":
        return _generate_integer(source, name, batch)
    role, seed = infer_role(name), source.integer(0, 99)
    if role == "offsets":
        return _generate_offsets(source, operator, name, batch)
    if role in INTEGER_ROLES:
        return _generate_integer_tensor(source, role, batch, seed)
    if role == "mask":
        return Operand("bool", (batch.value_count,), Fill("whole", 0, 2, seed))
    if role == "scalar":
        return Operand("float32", (1,), Fill("uniform", 0.1, 1, seed))
    return Operand("float32", _generate_data_shape(source, name, batch, rank), Fill(seed=seed))


def _generate_integer(source: Source, name: str, batch: _Batch) -> int:
    words = set(split_words(name))
    if size := _get_named_size(words, batch):
        return size
    if words & _ENUMERATION_WORDS:
        return source.choice((0, 0, 1))
    if words & _LENGTH_WORDS and "max" in words:
        return max(batch.lengths)
    if words & {"total", "sum"}:
        return batch.value_count
    return source.choice((1, 2, batch.value_count, batch.segment_count, batch.width))


def _get_named_size(words: set[str], batch: _Batch) -> int | None:
    if words & _WIDTH_WORDS:
        return batch.width
    return batch.segment_count if words & _BATCH_WORDS else None


def _generate_offsets(
    source: Source, operator: OperatorSchema, name: str, batch: _Batch
) -> Operand:
    qualifiers = {word for word in split_words(name) if infer_role(word) != "offsets"}
    if qualifiers and batch.has_one_group:
        if size := _get_named_size(qualifiers, batch):
            return Operand(batch.index_dtype, (2,), Fill("even", 0, size))
        is_start = any(
            parameter.kind == "Tensor"
            and infer_role(parameter.name) == "data"
            and qualifiers <= set(split_words(parameter.name))
            for parameter in operator.parameters
        )
        if is_start and batch.has_flat_tables:  # where the only table starts in that tensor
            return Operand(batch.index_dtype, (1,), Fill("uniform", 0, 0))
        end = source.choice((batch.row_count, batch.row_count, batch.segment_count * batch.width))
        return Operand(batch.index_dtype, (2,), Fill("even", 0, end))
    return Operand(batch.index_dtype, (batch.segment_count + 1,), batch.offsets_fill)


def _generate_integer_tensor(source: Source, role: Role, batch: _Batch, seed: int) -> Operand:
    size, lengths = batch.segment_count, batch.lengths
    if role == "lengths":
        is_constant = len(set(lengths)) == 1
        fill = (
            Fill("uniform", lengths[0], lengths[0])
            if is_constant
            else Fill("given", values=lengths)
        )
    elif role == "permutation":
        fill = Fill("distinct", 0, size, seed)
    elif role == "codes":
        size, fill = 1 if batch.has_one_group else size, Fill("uniform", 0, 0)
    else:
        bound = min(batch.row_count, batch.value_count, source.choice((size, batch.row_count)))
        size, fill = batch.value_count, Fill("whole", 0, bound, seed)
    return Operand(batch.index_dtype, (size,), fill)


def _generate_data_shape(source: Source, name: str, batch: _Batch, rank: int | None) -> Ints:
    role, value_count, width = infer_role(name), batch.value_count, batch.width
    padded = (batch.segment_count, max(batch.lengths), width)
    if role == "result":
        shapes = [(batch.segment_count, width), (value_count, width), padded]
        return source.choice([shape for shape in shapes if len(shape) == rank] or shapes)
    if role == "dense" and not rank and not source.chance(0.2):
        return padded
    if not _ELEMENT_WORDS.isdisjoint(split_words(name)[:-1]):  # as in `per_sample_weights`
        return (value_count,)
    rank = rank or (source.integer(1, 3) if source.chance(0.1) else batch.data_rank)
    if rank == 1:
        return (batch.row_count * width if batch.has_flat_tables else value_count,)
    if rank == 2:
        return (batch.segment_count, value_count) if source.chance(0.2) else (value_count, width)
    return padded
