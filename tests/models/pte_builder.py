"""Builds an ExecuTorch program of one kernel call, without ExecuTorch's exporter.

Field numbers are those of `schema/program.fbs`.
"""

from math import prod
from typing import NamedTuple

import flatbuffers

# Every tensor has this many bytes of planned memory for each element.
ELEMENT_STRIDE = 16
NULL = 1
INT = 2
BOOL = 3
DOUBLE = 4
TENSOR = 5
STRING = 6
INT_LIST = 7
DOUBLE_LIST = 8
BOOL_LIST = 9
TENSOR_LIST = 10
OPTIONAL_TENSOR_LIST = 11
KERNEL_CALL = 1


class PteTensor(NamedTuple):
    dtype: int
    sizes: tuple[int, ...] = (2,)


class OptionalTensors(list):
    """An argument of type `Tensor?[]`."""


class PteBuilder:
    def __init__(self):
        self.builder = flatbuffers.Builder(1024)
        self.builder.ForceDefaults(True)
        self.values = []
        self.tensor_offsets = []
        self.memory_size = 0

    def build_program(self, operator, arguments, return_indices=(-1,)):
        """Serialize a call of `operator`, which returns the `arguments` at `return_indices`."""
        indices = [self.add_value(argument) for argument in arguments]
        returned = [indices[index] for index in return_indices]
        if len(returned) > 1:
            items = self.add_vector("Int32", returned)
            returned = [self.add_union(TENSOR_LIST, self.add_table({0: items}))]
        stack = self.add_vector("Int32", indices + returned)
        call = self.add_table({0: ("Int32", 0), 1: stack})
        instruction = self.add_table({0: ("Uint8", KERNEL_CALL), 1: call})
        chain = self.add_table({2: self.add_tables([instruction])})
        name, _, overload = operator.partition(".")
        texts = {0: self.builder.CreateString(name), 1: self.builder.CreateString(overload)}
        plan = {
            0: self.builder.CreateString("forward"),
            2: self.add_tables(self.values),
            3: self.add_vector("Int32", []),
            4: self.add_vector("Int32", []),
            5: self.add_tables([chain]),
            6: self.add_tables([self.add_table(texts)]),
            7: self.add_tables([]),
            8: self.add_vector("Int64", [0, self.memory_size]),
        }
        constants = self.add_table({1: self.add_vector("Uint64", [0])})
        program = self.add_table({1: self.add_tables([self.add_table(plan)]), 5: constants})
        self.builder.Finish(program, b"ET12")
        return bytes(self.builder.Output())

    def add_value(self, value):
        """Add `value` to the program's value table, and return its index."""
        match value:
            case None:
                tag, fields = NULL, {}
            case bool():
                tag, fields = BOOL, {0: ("Bool", value)}
            case int():
                tag, fields = INT, {0: ("Int64", value)}
            case float():
                tag, fields = DOUBLE, {0: ("Float64", value)}
            case str():
                tag, fields = STRING, {0: self.builder.CreateString(value)}
            case PteTensor():
                tag, fields = TENSOR, self.allocate_tensor(value)
            case OptionalTensors() | [PteTensor(), *_]:
                tag = OPTIONAL_TENSOR_LIST if isinstance(value, OptionalTensors) else TENSOR_LIST
                fields = {0: self.add_vector("Int32", [self.add_value(item) for item in value])}
            case [bool(), *_]:
                tag, fields = BOOL_LIST, {0: self.add_vector("Bool", value)}
            case _:
                indices = [self.add_value(item) for item in value]
                tag, fields = INT_LIST, {0: self.add_vector("Int64", indices)}
        return self.add_union(tag, self.add_table(fields))

    def allocate_tensor(self, tensor):
        allocation = self.add_table({0: ("Uint32", 1), 1: ("Uint32", self.memory_size)})
        self.tensor_offsets.append(self.memory_size)
        self.memory_size += ELEMENT_STRIDE * max(1, prod(tensor.sizes))
        return {
            0: ("Int8", tensor.dtype),
            2: self.add_vector("Int32", tensor.sizes),
            3: self.add_vector("Uint8", range(len(tensor.sizes))),
            6: allocation,
        }

    def add_union(self, tag, table):
        self.values.append(self.add_table({0: ("Uint8", tag), 1: table}))
        return len(self.values) - 1

    def add_table(self, fields):
        """Add a table. `fields` maps a field number to an offset, or to a scalar type and value."""
        self.builder.StartObject(max(fields, default=-1) + 1)
        for number, field in fields.items():
            kind, value = field if isinstance(field, tuple) else ("UOffsetTRelative", field)
            getattr(self.builder, f"Prepend{kind}Slot")(number, value, 0)
        return self.builder.EndObject()

    def add_tables(self, offsets):
        return self.add_vector("UOffsetTRelative", offsets)

    def add_vector(self, kind, items):
        width = getattr(flatbuffers.number_types, f"{kind.removesuffix('Relative')}Flags").bytewidth
        self.builder.StartVector(width, len(items), width)
        for item in reversed(items):
            getattr(self.builder, f"Prepend{kind}")(item)
        return self.builder.EndVector()
