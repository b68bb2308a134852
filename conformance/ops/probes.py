"""Execution of one call on other values, for the rules that compare its outputs as numbers."""

from collections.abc import Iterable

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from opconform.conformance.ops.buffers import build_inputs, execute_cached, get_buffer
from opconform.conformance.ops.comparison import get_named_outputs, upcast_to_double
from opconform.conformance.ops.contract import ExecutionResult, OperatorBackend
from opconform.conformance.ops.execution import Execution, Values
from opconform.conformance.ops.experiments import cast_like
from opconform.fuzz.operators.calls import Atom, Call, Fill, Operand, Slot, format_slot
from opconform.fuzz.operators.contents import Array
from opconform.fuzz.operators.features import classify_atom
from opconform.fuzz.operators.limits import OperatorLimits
from opconform.reference_impl.tensor.dtypes import get_dtypes_of_kind

Outputs = dict[str, Array]
"""The values of each output, by its name in a failure."""
REAL_DTYPES = get_dtypes_of_kind("float", "float8")
_UPSTREAM_FILL = Fill("uniform", 0.5, 1.5, seed=7)
_MAX_ORDINARY_MAGNITUDE = 10
_GENERIC_SCALAR = 0.375


class Probe(Struct, frozen=True):
    backend: OperatorBackend
    call: Call
    gradient_slots: tuple[Slot, ...] = ()
    """If there are any, the outputs are their gradients instead of the results."""

    def run(self, values: Values | None = None) -> Outputs | None:
        """Return the outputs for `values` in place of the call's own, or None if rejected."""
        operands = self.call.operands
        cast = {slot: cast_like(operands[slot], array) for slot, array in (values or {}).items()}
        if self.gradient_slots:
            return self._differentiate(cast)
        backend, call = self.backend, self.call
        result = Execution(backend, call).run(cast) if cast else execute_cached(backend, call)
        if result.rejection:
            return None
        outputs = get_named_outputs(result).items()
        return {name: output.values for name, output in outputs if output.values is not None}

    def read_output(self, name: str, values: Values | None = None) -> Array | None:
        """Return the output `name` for `values` in double precision, if there is one."""
        output = (self.run(values) or {}).get(name)
        return None if output is None else upcast_to_double(output)

    def with_call(self, call: Call) -> "Probe":
        return replace(self, call=call)

    def _differentiate(self, values: Values) -> Outputs | None:
        backend, call = self.backend, self.call
        operands = list_upstream_operands(execute_cached(backend, call))
        upstream = {index: get_buffer(operand) for index, operand in operands.items()}
        inputs = build_inputs(call, values=values)
        gradients = backend.differentiate(call, inputs, self.gradient_slots, upstream)
        if gradients.rejection:
            return None
        return {
            format_gradient_name(slot): gradient
            for slot, gradient in gradients.by_slot.items()
            if gradient is not None
        }


def format_gradient_name(slot: Slot) -> str:
    return f"gradient of {format_slot(slot)}"


def list_upstream_operands(result: ExecutionResult) -> dict[int, Operand]:
    """Return a gradient for each floating-point tensor in `result.results`, by its index."""
    return {
        index: Operand(output.dtype, output.values.shape, _UPSTREAM_FILL)
        for index, output in enumerate(result.results)
        if output.kind == "Tensor" and output.dtype in REAL_DTYPES and output.values is not None
    }


def find_changed_elements(before: Array, after: Array | None) -> Array:
    """Return where `after` differs from `before`, which is everywhere if their shapes differ."""
    if after is None or after.shape != before.shape:
        return np.ones(before.shape, bool)
    left, right = upcast_to_double(before), upcast_to_double(after)
    return np.asarray((left != right) & ~(np.isnan(left) & np.isnan(right)))


def find_non_finite_elements(values: Array) -> Array:
    return np.asarray(~np.isfinite(upcast_to_double(values)))


def find_first_index(mask: Array) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(mask.argmax(), mask.shape)))


def format_element_name(name: str, index: tuple[int, ...]) -> str:
    return f"{name}{list(index)}" if index else name


def get_real_operands(call: Call) -> dict[Slot, Operand]:
    """Return the non-empty floating-point operands of `call`."""
    return {
        slot: operand
        for slot, operand in call.operands.items()
        if operand.dtype in REAL_DTYPES and operand.numel
    }


def has_ordinary_values(call: Call) -> bool:
    """Return whether `call` has a floating-point tensor, and all hold small random numbers."""
    operands = get_real_operands(call).values()
    is_finite = all("non-finite" not in classify_atom(atom) for _, atom in call.iterate_atoms())
    return bool(operands) and is_finite and all(_is_ordinary(operand.fill) for operand in operands)


def _is_ordinary(fill: Fill) -> bool:
    if fill.kind == "given":
        return True
    is_random = fill.kind in ("uniform", "sorted", "simplex") and fill.high - fill.low > 0.1
    is_small = max(-fill.low, fill.high) <= _MAX_ORDINARY_MAGNITUDE
    return is_random and is_small and fill.special_value is None


def list_number_arguments(backend: OperatorBackend, call: Call) -> dict[Slot, float]:
    """Return the arguments of `call` that may be fractions, including those left to a default."""
    parameters = backend.get_schema(call.operator).parameters
    numbers = {
        parameter.name: call.arguments.get(parameter.name, parameter.default)
        for parameter in parameters
        if parameter.kind in ("float", "Scalar")
    }
    return {
        slot: atom
        for slot, atom in Call(call.operator, numbers).iterate_atoms()
        if isinstance(atom, int | float)
    }


def replace_number_arguments(probe: Probe, slots: Iterable[Slot]) -> Probe:
    """Give each of `slots` a positive value with no special effect, if the operator accepts it."""
    operator = probe.backend.get_schema(probe.call.operator)
    for position, slot in enumerate(slots):
        name = slot[0]
        value = probe.call.arguments.get(name, operator.get_parameter(name).default)
        call = operator.order_arguments(probe.call.with_argument(name, value))
        edited = probe.with_call(call.with_atoms({slot: _GENERIC_SCALAR + position / 16}))
        if edited.run() is not None:
            probe = edited
    return probe


def replace_fills(call: Call, fills: dict[Slot, Fill], limits: OperatorLimits) -> Call | None:
    """Return `call` with `fills`, clamped to `limits`, or None if those exclude it."""
    operands = call.operands
    atoms: dict[Slot, Atom] = {
        slot: replace(operands[slot], fill=fill) for slot, fill in fills.items()
    }
    return limits.constrain_call(call.with_atoms(atoms))
