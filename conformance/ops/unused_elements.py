"""Experiments on whether an element of an input is padding, which no result should depend on."""

from collections.abc import Collection, Iterator
from math import isclose

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from opconform.conformance.ops.buffers import execute_cached
from opconform.conformance.ops.comparison import compute_errors, upcast_to_double
from opconform.conformance.ops.experiments import get_double_values
from opconform.conformance.ops.probes import (
    Outputs,
    Probe,
    find_changed_elements,
    find_non_finite_elements,
    get_real_operands,
    list_number_arguments,
    replace_number_arguments,
)
from opconform.fuzz.operators.calls import INEXACT_DTYPES, Atom, Call, Fill, Operand, Slot
from opconform.fuzz.operators.contents import Array, get_values, make_literal_fill
from opconform.reference_impl.tensor.dtypes import DTYPES

_LARGE_VALUE = 1000.0
_SMALL_VALUES = (0.0, 0.75, -0.75)
# An element that is selected by value, as one expert in four is, is missed once in 1,000 times.
_TRIAL_COUNT = 24
_MAX_CONSTANT_COUNT = 3


class ElementProbe(Struct, frozen=True):
    """Runs a call with other values in some elements of the tensor in `slot`."""

    probe: Probe
    slot: Slot
    flat_indices: tuple[int, ...]

    @property
    def large_value(self) -> float:
        return min(_LARGE_VALUE, DTYPES[self.probe.call.operands[self.slot].dtype].max_value)

    def run(self, value: float) -> Outputs | None:
        """Return the outputs with `value` in the elements, or None if that is rejected."""
        values = get_double_values(self.probe.call.operands[self.slot])
        values.flat[list(self.flat_indices)] = value
        return self.probe.run({self.slot: values})

    def has_effect(self, *values: float) -> bool:
        """Return whether any of `values` changes an output, or is rejected."""
        expected = self.probe.run()
        return expected is None or any(_differ(expected, self.run(value)) for value in values)

    def with_call(self, call: Call) -> "ElementProbe":
        return replace(self, probe=self.probe.with_call(call))


def _differ(expected: Outputs, actual: Outputs | None) -> bool:
    return actual is None or any(
        find_changed_elements(output, actual.get(name)).any() for name, output in expected.items()
    )


def is_padding(element: ElementProbe, name: str, mask_names: Collection[str]) -> bool:
    """Return whether sizes, integers or masks exclude `element`, whose NaN reaches `name`.

    `mask_names` are the arguments that are known not to be weights.
    """
    large = element.large_value
    return (
        (_is_mixed_with_used_elements(element, name) or _is_zeroed(element, name))
        and not element.has_effect(large, -large, *_SMALL_VALUES)
        and _is_selected_by_integers(element)
        and not _has_zero_weight(element, mask_names)
        and _is_unused_for_other_values(element)
    )


def _is_mixed_with_used_elements(element: ElementProbe, name: str) -> bool:
    """Return whether NaN reaches a result that is computed from other elements of the tensor.

    Otherwise the element may be used, and cancel: a softmax of one element is always 1.
    """
    probe, slot = element.probe, element.slot
    expected, actual = probe.read_output(name), (element.run(np.nan) or {}).get(name)
    assert expected is not None
    inputs = get_double_values(probe.call.operands[slot])
    is_computed = find_changed_elements(expected, actual) & ~np.isin(expected, inputs)
    factors = np.linspace(0.5, 0.9, inputs.size).reshape(inputs.shape)
    scaled = probe.read_output(name, {slot: inputs * factors})
    if scaled is None or find_non_finite_elements(scaled).any():
        return False
    return bool((is_computed & find_changed_elements(expected, scaled)).any())


def _is_zeroed(element: ElementProbe, name: str) -> bool:
    """Return whether a result is the element times 0, and no argument supplies that 0.

    The sign of such a result follows the element's. That of `x - x` does not.
    """
    probe = element.probe
    if execute_cached(probe.backend, probe.call).used_random_generator or not all(
        get_values(operand).all() for operand in get_integer_operands(probe.call).values()
    ):
        return False
    signs = [
        np.signbit(upcast_to_double(outputs[name]).real)
        for outputs in (element.run(0.75), element.run(-0.75))
        if outputs
    ]
    return len(signs) == 2 and bool((signs[0] != signs[1]).any())


def get_integer_operands(call: Call) -> dict[Slot, Operand]:
    operands = call.operands.items()
    return {slot: operand for slot, operand in operands if operand.dtype not in INEXACT_DTYPES}


def list_integer_arguments(call: Call) -> dict[Slot, int]:
    """Return the positive integers of `call` that are not in a list, as a length would be."""
    atoms = call.iterate_atoms()
    return {slot: atom for slot, atom in atoms if slot[1] < 0 and type(atom) is int and atom > 0}


def _is_selected_by_integers(element: ElementProbe) -> bool:
    """Return whether an integer tensor or a length decides whether `element` is used.

    A weight of 0 that follows from the sizes alone, as in an interpolation, is arithmetic.
    """
    probe, call = element.probe, element.probe.call
    if any(_is_selected_by_tensor(element, slot) for slot in get_integer_operands(call)):
        return True
    for slot, length in list_integer_arguments(call).items():
        for size in {size for size in call.operands[element.slot].sizes if size > length}:
            longer = element.with_call(call.with_atoms({slot: size}))
            has_same_shapes = _list_shapes(longer.probe.run()) == _list_shapes(probe.run())
            if has_same_shapes and longer.has_effect(element.large_value):
                return True
    return False


def _is_selected_by_tensor(element: ElementProbe, slot: Slot) -> bool:
    """Return whether one value throughout `slot` excludes `element`, and other values include it.

    No such value exists if the element cancels, as one does that is alone in its segment.
    """
    call = element.probe.call
    values = get_values(call.operands[slot]).astype(np.int64)
    constants = np.unique(values)
    constants = np.unique([*constants[:_MAX_CONSTANT_COUNT], constants[-1]])
    effects = [_measure_effect(element, slot, np.full_like(values, value)) for value in constants]
    accepted = [effect for effect in effects if effect is not None]
    if accepted and all(accepted):
        return False
    if call.operands[slot].dtype == "bool":
        return any(accepted) or bool(_measure_effect(element, slot, np.ones_like(values)))
    maximum = int(constants[-1])
    limits = {maximum + 1, *(size for size in call.operands[element.slot].sizes if size > maximum)}
    raised = (np.where(values == maximum, limit, values) for limit in sorted(limits))
    is_used = any(accepted) or any(_measure_effect(element, slot, edited) for edited in raised)
    return is_used and not _is_factor(element, slot)


def _is_factor(element: ElementProbe, slot: Slot) -> bool:
    """Return whether the effect of `element` is proportional to the integers in `slot`."""
    sizes = element.probe.call.operands[slot].sizes
    single = _measure_effect(element, slot, np.full(sizes, 1))
    double = _measure_effect(element, slot, np.full(sizes, 2)) if single else None
    return bool(single and double and isclose(double, 2 * single, rel_tol=0.05))


def _measure_effect(element: ElementProbe, slot: Slot, values: Array) -> float | None:
    """Return how far `element` moves the outputs with `values` in `slot`, or None if rejected."""
    call = element.probe.call
    operand = replace(call.operands[slot], fill=make_literal_fill(values))
    edited = element.with_call(call.with_atoms({slot: operand}))
    expected, actual = edited.probe.run(), edited.run(element.large_value)
    if not (expected and actual) or _list_shapes(expected) != _list_shapes(actual):
        return None
    return sum(float(compute_errors(expected[name], actual[name]).sum()) for name in expected)


def _list_shapes(outputs: Outputs | None) -> list[tuple[int, ...]]:
    return [output.shape for output in (outputs or {}).values()]


def _has_zero_weight(element: ElementProbe, mask_names: Collection[str]) -> bool:
    """Return whether an integer tensor with zeros is a weight, as it may also hold fractions."""
    call = element.probe.call
    dtype = call.operands[element.slot].dtype
    for slot, operand in get_integer_operands(call).items():
        values = get_double_values(operand)
        if slot[0] in mask_names or values.all():
            continue
        weights = Operand(dtype, operand.sizes, make_literal_fill(values))
        probe = element.probe.with_call(call.with_atoms({slot: weights}))
        first, second = (probe.run({slot: np.where(values, values, 2**-n)}) for n in (1, 2))
        if first and second and _differ(first, second):
            return True
    return False


def _is_unused_for_other_values(element: ElementProbe) -> bool:
    """Return whether `element` has no effect for any other floating-point values and weights."""
    probe = element.probe
    probe = replace_number_arguments(probe, list_number_arguments(probe.backend, probe.call))
    for trial in range(_TRIAL_COUNT):
        variants = map(element.with_call, _list_random_calls(probe.call, trial))
        variant = next(
            (variant for variant in variants if has_defined_outputs(variant.probe)), None
        )
        if not variant or variant.has_effect(element.large_value * (-1) ** trial):
            return False
    return True


def has_defined_outputs(probe: Probe) -> bool:
    """Return whether the call is accepted, and has an output but no NaN in any."""
    outputs = (probe.run() or {}).values()
    return bool(outputs) and not any(np.isnan(upcast_to_double(output)).any() for output in outputs)


def _list_random_calls(call: Call, trial: int) -> Iterator[Call]:
    """Yield `call` with other data: of both signs, positive, and in its own ranges."""
    weights: dict[Slot, Atom] = {}
    for slot, operand in get_integer_operands(call).items():
        values = get_values(operand)
        # A narrow integer tensor holds quantized data, unless it is a mask of bytes.
        is_mask = operand.dtype == "bool" or (operand.dtype == "uint8" and values.max() <= 1)
        if DTYPES[operand.dtype].itemsize < 4 and not is_mask:
            weights[slot] = replace(operand, fill=make_literal_fill(values ^ (trial % 4 * 0x11)))
    call = call.with_atoms(weights)
    operands = get_real_operands(call)
    for low, high in ((-2, 2), (0.1, 1)):
        yield call.with_atoms(
            {
                slot: replace(
                    operand, fill=Fill("uniform", low, high, _TRIAL_COUNT * index + trial)
                )
                for index, (slot, operand) in enumerate(operands.items())
            }
        )
    if all(operand.fill.kind != "given" for operand in operands.values()):
        yield call.reseed_fills(trial + 1, INEXACT_DTYPES)
