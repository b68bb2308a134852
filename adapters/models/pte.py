"""A reader of ExecuTorch programs. Field numbers are those of its `schema/program.fbs`."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import NamedTuple, TypeVar

from opconform.adapters.models.flatbuffer import CORRUPT_FILE_MESSAGE, FlatBuffer, FlatBufferTable
from opconform.adapters.models.model import ModelRequirements, UnreadableModelError
from opconform.reference_impl.oplists.model import (
    Argument,
    CallRequirement,
    NumberArgument,
    Runtime,
    TensorArgument,
)

_IDENTIFIER = b"ET12"

# Field numbers, named after the table and the field.
_PROGRAM_PLANS = 1
_PLAN_VALUES = 2
_PLAN_INPUTS = 3
_PLAN_CHAINS = 5
_PLAN_OPERATORS = 6
_PLAN_DELEGATES = 7
_CHAIN_INSTRUCTIONS = 2
_OPERATOR_NAME = 0
_OPERATOR_OVERLOAD = 1
_CALL_OPERATOR = 0
_CALL_ARGUMENTS = 1
_TENSOR_DTYPE = 0
_TENSOR_SIZES = 2
_TENSOR_DIM_ORDER = 3
_DELEGATE_ID = 0
_LIST_ITEMS = 0
_SCALAR_VALUE = 0
_UNION_TAG = 0
_UNION_VALUE = 1

# Union tags of instructions.
_KERNEL_CALL = 1
_INSTRUCTION_TAGS = range(1, 6)

# Union tags of values.
_INT = 2
_BOOL = 3
_DOUBLE = 4
_TENSOR = 5
_STRING = 6
_TENSOR_LISTS = (10, 11)

# The runtime registers these, and all of `executorch_prim::`, regardless of the operator list.
_PRIMITIVES = ("aten::_local_scalar_dense", "aten::sym_numel", "aten::sym_size.int")
_NAME = re.compile(r"[\w:.-]+")
Item = TypeVar("Item")


class InputLayout(NamedTuple):
    dtype_code: int
    sizes: tuple[int, ...]
    dim_order: tuple[int, ...]


def read_input_layouts(path: Path) -> list[InputLayout]:
    """Return the layout of each input of the first method, which must take only tensors."""
    with path.open("rb") as file, mmap(file.fileno(), 0, access=ACCESS_READ) as data:
        plan = next(FlatBuffer(data).root.read_tables(_PROGRAM_PLANS))
        values = list(plan.read_tables(_PLAN_VALUES))
        tensors = [
            _get_item(values, index).read_table(_UNION_VALUE)
            for index in plan.read_vector(_PLAN_INPUTS, "i")
        ]
        return [
            InputLayout(
                tensor.read_scalar(_TENSOR_DTYPE, "B"),
                tensor.read_vector(_TENSOR_SIZES, "i"),
                tensor.read_vector(_TENSOR_DIM_ORDER, "B"),
            )
            for tensor in tensors
        ]


def read_pte(path: Path) -> ModelRequirements:
    with path.open("rb") as file, mmap(file.fileno(), 0, access=ACCESS_READ) as data:
        if data[4:8] != _IDENTIFIER:
            raise UnreadableModelError(
                f"has format {data[4:8].decode()}, and only ET12 can be read"
            )
        if not (plans := list(FlatBuffer(data).root.read_tables(_PROGRAM_PLANS))):
            raise UnreadableModelError("contains no method")
        calls = {call for plan in plans for call in _read_calls(plan)}
        backends = {
            backend.read_string(_DELEGATE_ID)
            for plan in plans
            for backend in plan.read_tables(_PLAN_DELEGATES)
        }
    notes = [
        f"The backend {backend} must be linked too: no list selects it."
        for backend in sorted(backends)
    ]
    return ModelRequirements(Runtime.EXECUTORCH, calls, notes)


def _read_calls(plan: FlatBufferTable) -> Iterator[CallRequirement]:
    values = list(plan.read_tables(_PLAN_VALUES))
    names = [_read_operator_name(operator) for operator in plan.read_tables(_PLAN_OPERATORS)]

    @cache
    def read_argument(index: int) -> Argument:
        value = _get_item(values, index)
        tag = value.read_scalar(_UNION_TAG, "B")
        if tag == _TENSOR:
            return _read_tensor(value)
        if tag in _TENSOR_LISTS:
            indices = value.read_table(_UNION_VALUE).read_vector(_LIST_ITEMS, "i")
            items = (_get_item(values, item_index) for item_index in indices if item_index >= 0)
            return tuple(_read_tensor(item) for item in items if _is_tensor(item))
        if tag == _BOOL:
            return bool(value.read_table(_UNION_VALUE).read_scalar(_SCALAR_VALUE, "B"))
        if tag == _STRING:
            return value.read_table(_UNION_VALUE).read_string(_SCALAR_VALUE)
        return NumberArgument(is_float=tag == _DOUBLE) if tag in (_INT, _DOUBLE) else None

    for chain in plan.read_tables(_PLAN_CHAINS):
        for instruction in chain.read_tables(_CHAIN_INSTRUCTIONS):
            tag = instruction.read_scalar(_UNION_TAG, "B")
            if tag not in _INSTRUCTION_TAGS:
                raise UnreadableModelError(CORRUPT_FILE_MESSAGE)
            if tag == _KERNEL_CALL:
                call = instruction.read_table(_UNION_VALUE)
                name = _get_item(names, call.read_scalar(_CALL_OPERATOR, "i"))
                arguments = tuple(map(read_argument, call.read_vector(_CALL_ARGUMENTS, "i")))
                is_primitive = name.startswith("executorch_prim::") or name in _PRIMITIVES
                yield CallRequirement(name, arguments, always_built=is_primitive)


def _read_operator_name(operator: FlatBufferTable) -> str:
    base_name = operator.read_string(_OPERATOR_NAME)
    overload = operator.read_string(_OPERATOR_OVERLOAD)
    name = f"{base_name}.{overload}".removesuffix(".")
    if not _NAME.fullmatch(name):  # no operator list could contain it
        raise UnreadableModelError(f"{CORRUPT_FILE_MESSAGE}: it calls {name[:100]!r}")
    return name


def _read_tensor(value: FlatBufferTable) -> TensorArgument:
    tensor = value.read_table(_UNION_VALUE)
    return TensorArgument(
        tensor.read_scalar(_TENSOR_DTYPE, "B"), tensor.read_vector(_TENSOR_DIM_ORDER, "B")
    )


def _is_tensor(value: FlatBufferTable) -> bool:
    return value.read_scalar(_UNION_TAG, "B") == _TENSOR


def _get_item(items: Sequence[Item], index: int) -> Item:
    if not 0 <= index < len(items):
        raise UnreadableModelError(CORRUPT_FILE_MESSAGE)
    return items[index]
