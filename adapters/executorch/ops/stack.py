"""A call as the values on a kernel's stack, as an exported program would pass them."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

from msgspec import Struct

from opconform.adapters.executorch.ops.signatures import KernelSignature, is_out_parameter
from opconform.conformance.ops.contract import CallInputs, OutputPlan
from opconform.fuzz.operators.calls import Atom, Call, Constant, Operand, OperatorParameter, Slot
from opconform.reference_impl.tensor.dtypes import DTYPES
from opconform.reference_impl.tensor.layout import (
    CHANNELS_LAST,
    Ints,
    compute_dense_strides,
    get_default_order,
)

DTYPE_CODES = {name: code for code, name in enumerate(DTYPES)}
_CONSTANT_CODES = {
    "dtype": DTYPE_CODES,
    "memory_format": {"contiguous_format": 0, "preserve_format": 1},
    "layout": {"strided": 0},
}
_INTEGER_RANGE = range(-(2**63), 2**63)


class UnrepresentableError(Exception):
    """No ExecuTorch program can hold an argument of the call."""


class StackTensor(Struct, frozen=True):
    dtype: str
    sizes: Ints
    dim_order: Ints
    is_static: bool = False
    slot: Slot | None = None
    """The argument whose data it has. None for an out tensor that the backend allocates."""
    result_slot: tuple[int, int] = (0, -1)
    is_unused: bool = False
    """It stands for a result that PyTorch gives as None."""


StackAtom = bool | int | float | str | StackTensor | None


class StackList(Struct, frozen=True):
    kind: str
    """int, float, bool, Tensor or Tensor?"""
    items: list[StackAtom]


StackValue = StackAtom | StackList


def build_stack(
    signature: KernelSignature, call: Call, inputs: CallInputs, plans: Sequence[OutputPlan] | None
) -> list[StackValue]:
    """Return the arguments of the kernel. Its out tensors are `plans`, or else are in `call`."""
    stack: list[StackValue] = []
    out_index = 0
    for parameter in signature.stack:
        if plans is not None and is_out_parameter(parameter):
            tensors: list[StackAtom] = [
                StackTensor(plan.dtype, plan.sizes, plan.dim_order, plan.is_static, None, plan.slot)
                for plan in plans
                if plan.slot[0] == out_index
            ]
            if not (parameter.is_list or tensors):
                dtype = next((buffer.dtype for buffer in inputs.values()), "float32")
                tensors = [StackTensor(dtype, (0,), (0,), False, None, (out_index, -1), True)]
            stack.append(StackList("Tensor", tensors) if parameter.is_list else tensors[0])
            out_index += 1
            continue
        value = call.arguments.get(parameter.name, parameter.default)
        if isinstance(value, tuple):
            items = [
                _convert_atom(parameter, index, atom, inputs) for index, atom in enumerate(value)
            ]
            kind = "Tensor?" if parameter.has_optional_items else parameter.kind
            stack.append(StackList(kind, items))
        else:
            stack.append(_convert_atom(parameter, -1, value, inputs))
    return stack


def _convert_atom(
    parameter: OperatorParameter, index: int, atom: Atom, inputs: CallInputs
) -> StackAtom:
    if isinstance(atom, Operand):
        slot = parameter.name, index
        buffer = inputs[slot]
        dim_order = compute_dim_order(buffer.sizes, buffer.strides)
        return StackTensor(buffer.dtype, buffer.sizes, dim_order, slot=slot)
    if isinstance(atom, Constant):
        if atom.kind == "float":
            return float(atom.name)
        codes: Mapping[str, int] = _CONSTANT_CODES.get(atom.kind, {})
        if atom.name not in codes:
            raise UnrepresentableError(f"a program cannot hold {parameter.name}={atom.name}")
        return codes[atom.name]
    if type(atom) is int and atom not in _INTEGER_RANGE:
        raise UnrepresentableError(f"{parameter.name} does not fit in 64 bits")
    return float(atom) if parameter.kind == "float" and isinstance(atom, int) else atom


@lru_cache(maxsize=4096)
def compute_dim_order(sizes: Ints, strides: Ints) -> Ints:
    """Return the dim order that gives the dense `strides`, preferring the two named ones."""
    rank = len(sizes)
    for order in (get_default_order(rank), CHANNELS_LAST.get(rank)):
        if order is not None and compute_dense_strides(sizes, order) == strides:
            return order
    return tuple(sorted(range(rank), key=lambda dim: (-strides[dim], sizes[dim] == 1)))


def list_tensors(stack: Sequence[StackValue]) -> list[StackTensor]:
    atoms = (value.items if isinstance(value, StackList) else (value,) for value in stack)
    return [atom for items in atoms for atom in items if isinstance(atom, StackTensor)]
