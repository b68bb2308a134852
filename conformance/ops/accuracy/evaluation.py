"""Evaluation of a call, with its gradients, on values that do not depend on its dtypes."""

from collections.abc import Collection, Iterator, Mapping
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from opconform.conformance.ops.buffers import build_buffer, build_inputs
from opconform.conformance.ops.comparison import upcast_to_double
from opconform.conformance.ops.contract import (
    CallInputs,
    ExecutionConfig,
    ExecutionResult,
    OperatorBackend,
    OutputValue,
)
from opconform.conformance.ops.experiments import cast_like, get_double_values, get_inexact_operands
from opconform.fuzz.operators.calls import Atom, Call, Constant, Fill, Operand, Slot, format_slot
from opconform.fuzz.operators.contents import Array, cast_values
from opconform.fuzz.rule import UnexercisedError
from opconform.reference_impl.tensor.dtypes import get_dtypes_of_kind

HALF_DTYPES = ("bfloat16", "float16")
FLOAT_DTYPES = get_dtypes_of_kind("float")
FLOAT8_DTYPES = get_dtypes_of_kind("float8")
DIFFERENTIABLE_DTYPES = FLOAT_DTYPES | {"complex64", "complex128"}
UPSTREAM = "<upstream>"
"""The name in the slot of an upstream gradient, whose index is that of its result."""
InputValues = Mapping[Slot, Array]
"""In double precision: floating-point tensors and numbers, and upstream gradients."""


class OutputKey(NamedTuple):
    role: Literal["result", "argument", "gradient"]
    slot: Slot
    """For a result, its name and its index in a list."""

    def __str__(self) -> str:
        prefix = "gradient of " if self.role == "gradient" else ""
        return prefix + format_slot(self.slot)

    @property
    def aspect(self) -> str:
        """The `what` of a failure in this output."""
        return str(OutputKey(self.role, (self.slot[0], -1)))


Outputs = dict[OutputKey, OutputValue]


class Evaluation(Struct):
    execution: ExecutionResult
    outputs: Outputs = {}
    """Empty if the call was rejected."""
    differentiable_results: list[int] = []


class Evaluator(Struct, frozen=True):
    """One operator in one set of dtypes."""

    backend: OperatorBackend
    call: Call
    gradient_slots: tuple[Slot, ...] = ()
    poison: int = 0
    """The byte with which new memory is filled."""
    result_keys: tuple[OutputKey, ...] = ()
    """The keys of the first results, in order. A reference may nest its results differently."""

    def evaluate(self, values: InputValues) -> Evaluation:
        """Execute the call on `values`, and its backward if they include upstream gradients."""
        call, inputs = self._replace_numbers(values), self.build_inputs(values)
        config = ExecutionConfig(allocation_poison=self.poison)
        evaluation = Evaluation(self.backend.execute_call(call, inputs, config))
        execution = evaluation.execution
        if execution.rejection:
            return evaluation
        has_one_result = len(self.backend.get_schema(call.operator).results) == 1
        for index, result in enumerate(execution.results):
            name = "result" if has_one_result else f"result {result.slot[0]}"
            key = OutputKey("result", (name, result.slot[1]))
            if self.result_keys:
                extra_key = OutputKey("result", ("result", index))
                key = self.result_keys[index] if index < len(self.result_keys) else extra_key
            evaluation.outputs[key] = result
        for slot, argument in execution.written.items():
            evaluation.outputs[OutputKey("argument", slot)] = argument
        self.add_gradients(evaluation, values)
        return evaluation

    def add_gradients(self, evaluation: Evaluation, values: InputValues) -> None:
        """Add the gradients to `evaluation`. An error in a backward is left to `ops.gradient`."""
        results = evaluation.execution.results
        weights = {}
        for (name, index), array in values.items():
            if name == UPSTREAM:
                result = results[index] if index < len(results) else None
                if not (result and is_differentiable(result) and result.sizes == array.shape):
                    return
                operand = Operand(result.dtype, array.shape)
                weights[index] = build_buffer(operand, cast_values(array, result.dtype), None)
        if not (weights and self.gradient_slots):
            return
        call, inputs = self._replace_numbers(values), self.build_inputs(values)
        try:
            gradients = self.backend.differentiate(call, inputs, self.gradient_slots, weights)
        except UnexercisedError:
            return
        evaluation.differentiable_results = gradients.differentiable_results
        for slot, gradient in gradients.by_slot.items():
            if gradient is not None:
                evaluation.outputs[OutputKey("gradient", slot)] = OutputValue(
                    (0, -1), "Tensor", inputs[slot].dtype, gradient.shape, values=gradient
                )

    def build_inputs(self, values: InputValues) -> CallInputs:
        return build_inputs(self.call, values=self._cast_tensors(values))

    def round_inputs(self, values: InputValues) -> InputValues:
        """Return `values` as the tensors of the call hold them."""
        arrays = self._cast_tensors(values)
        return {**values, **{slot: upcast_to_double(array) for slot, array in arrays.items()}}

    def _cast_tensors(self, values: InputValues) -> dict[Slot, Array]:
        operands = self.call.operands.items()
        return {slot: cast_like(item, values[slot]) for slot, item in operands if slot in values}

    def _replace_numbers(self, values: InputValues) -> Call:
        slots = [slot for slot, atom in self.call.iterate_atoms() if isinstance(atom, float)]
        return self.call.with_atoms({slot: float(values[slot]) for slot in slots if slot in values})


def is_differentiable(result: OutputValue) -> bool:
    return (
        result.kind == "Tensor"
        and result.dtype in DIFFERENTIABLE_DTYPES
        and result.values is not None
    )


def get_input_values(call: Call) -> dict[Slot, Array]:
    """Return the values of `call` that a kernel may round."""
    values = {
        slot: get_double_values(operand) for slot, operand in get_inexact_operands(call).items()
    }
    for slot, atom in call.iterate_atoms():
        # A number that every dtype represents, such as an exponent of 2, stays exact.
        if isinstance(atom, float) and cast_values(np.array(atom), "bfloat16").item() != atom:
            values[slot] = np.array(atom)
    return values


def list_upstream_operands(execution: ExecutionResult, fill: Fill) -> Iterator[tuple[int, Operand]]:
    """Yield an upstream gradient with `fill` for each differentiable result, with its index."""
    for index, result in enumerate(execution.results):
        if is_differentiable(result) and result.values is not None:
            result_fill = replace(fill, seed=fill.seed + index)
            yield index, Operand(result.dtype, result.values.shape, result_fill)


def remove_upstream(values: InputValues, kept_indices: Collection[int] = ()) -> InputValues:
    return {
        slot: array
        for slot, array in values.items()
        if slot[0] != UPSTREAM or slot[1] in kept_indices
    }


def convert_dtypes(call: Call, dtypes: Mapping[str, str], kept_names: Collection[str] = ()) -> Call:
    """Convert the tensors and dtype arguments of `call` as `dtypes` says, but for `kept_names`.

    An argument that names an 8-bit float selects a quantization, and is kept too.
    """
    atoms: dict[Slot, Atom] = {}
    for slot, atom in call.iterate_atoms():
        if isinstance(atom, Operand) and atom.dtype in dtypes and slot[0] not in kept_names:
            atoms[slot] = replace(atom, dtype=dtypes[atom.dtype])
        elif isinstance(atom, Constant) and atom.name in dtypes.keys() - FLOAT8_DTYPES:
            atoms[slot] = Constant("dtype", dtypes[atom.name])
    return call.with_atoms(atoms)


def read_values(outputs: Outputs, key: OutputKey, shape: tuple[int, ...]) -> Array | None:
    """Return the values of the output `key` in double precision, if they have `shape`."""
    output = outputs.get(key)
    if output is None or output.values is None or output.values.shape != shape:
        return None
    return upcast_to_double(output.values)
