"""`ops.padding`: NaN in an element that lengths, indices or a mask exclude changes no result."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import chain, islice, pairwise, zip_longest
from typing import ClassVar, NamedTuple

import numpy as np
from msgspec.structs import replace

from opconform.conformance.ops.contract import OperatorBackend
from opconform.conformance.ops.probes import (
    Probe,
    find_changed_elements,
    find_first_index,
    find_non_finite_elements,
    format_element_name,
    get_real_operands,
    has_ordinary_values,
)
from opconform.conformance.ops.rule import define_operator_rule
from opconform.conformance.ops.snapshot import CorpusSnapshot, is_cheap
from opconform.conformance.ops.unused_elements import (
    ElementProbe,
    get_integer_operands,
    has_defined_outputs,
    is_padding,
    list_integer_arguments,
)
from opconform.fuzz.operators.calls import INEXACT_DTYPES, Call, Fill, Operand, Slot, format_slot
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.operators.contents import get_uniform_samples, get_values
from opconform.fuzz.operators.corpus import has_no_empty_tensor
from opconform.fuzz.operators.examples import summarize_literals
from opconform.fuzz.operators.features import score_call
from opconform.fuzz.rule import InapplicableError, MismatchError

_FIRST_SAMPLE_COUNT = 4
_MAX_SAMPLE_COUNT = 8
_MAX_EXAMINED_LEAKS = 3
_CALLS_PER_TENSOR = 10
_MIN_TENSOR_COUNT = 12
_OFFSET_FILLS = ("sorted", "even")


class Leak(NamedTuple):
    """An element of padding, and an output that its NaN changes."""

    slot: Slot
    element_index: tuple[int, ...]
    output_name: str
    expected: str
    actual: str


class PaddingCase(OperatorCase, frozen=True):
    names: tuple[str, ...] = ()
    """The arguments in which padding is searched for, in this order."""
    seed: int = 0
    mask_names: tuple[str, ...] = ()
    """The arguments for which the user's examples pass integer or boolean tensors."""
    probes_invalid_calls: ClassVar[bool] = True

    def verify(self, backend: OperatorBackend) -> Iterator[str]:
        if leak := self.find_leak(backend):
            element = format_element_name(format_slot(leak.slot), leak.element_index)
            expected = f"{leak.expected}, as for every finite value of {element}"
            actual = f"{leak.actual} when that element is NaN"
            raise MismatchError(f"padding of {leak.slot[0]}", expected, actual)
        yield "ignored"

    def find_leak(self, backend: OperatorBackend) -> Leak | None:
        """Return a leak, or None if NaN has no effect. Raise an error if there is no padding."""
        probe, operands = Probe(backend, self.call), get_real_operands(self.call)
        if not has_defined_outputs(probe):
            raise InapplicableError("it rejects the call, or returns NaN for it")
        has_padding = False
        for slot in (slot for name in self.names for slot in operands if slot[0] == name):
            unused = self._find_unused_elements(probe, slot)
            if unused.flat_indices and not _describe_leak(unused):
                has_padding = True
                continue
            elements = [replace(unused, flat_indices=(index,)) for index in unused.flat_indices]
            leaks = ((element, leak) for element in elements if (leak := _describe_leak(element)))
            for element, leak in islice(leaks, _MAX_EXAMINED_LEAKS):
                if is_padding(element, leak.output_name, self.mask_names):
                    return leak
        if not has_padding:
            raise InapplicableError("no element of an input is padding")
        return None

    def _find_unused_elements(self, probe: Probe, slot: Slot) -> ElementProbe:
        """Test both ends and a few other elements, and more if any of those has no effect."""
        numel = self.call.operands[slot].numel
        order = get_uniform_samples(self.seed, numel - 1).argsort().tolist()

        def is_unused(index: int) -> bool:
            element = ElementProbe(probe, slot, (index,))
            return not element.has_effect(element.large_value)

        outcomes: dict[int, bool] = {}
        for index in [numel - 1, 0, *order][:_MAX_SAMPLE_COUNT]:
            if len(outcomes) >= _FIRST_SAMPLE_COUNT and not any(outcomes.values()):
                break
            outcomes[index] = is_unused(index)
        unused = [index for index in outcomes if outcomes[index]]
        # A partial block is loaded whole, so padding leaks most often right after used elements.
        pairs = pairwise(sorted(outcomes))
        boundaries = [
            bisect_left(range(high), True, low + 1, key=is_unused)
            for low, high in islice(
                (pair for pair in pairs if outcomes[pair[1]] > outcomes[pair[0]]), 2
            )
        ]
        return ElementProbe(probe, slot, tuple(dict.fromkeys(boundaries + unused)))


def _describe_leak(element: ElementProbe) -> Leak | None:
    """Return the first output that NaN in `element` changes. Rejecting NaN is correct."""
    expected_outputs, actual_outputs = element.probe.run() or {}, element.run(np.nan) or {}
    for name, actual in actual_outputs.items():
        expected = expected_outputs.get(name)
        if expected is None or expected.shape != actual.shape:
            continue
        is_wrong = find_changed_elements(expected, actual)
        if expected.dtype.name in INEXACT_DTYPES:  # a path for NaN may round differently
            is_wrong &= find_non_finite_elements(actual)
        if is_wrong.any():
            sizes, index = (
                element.probe.call.operands[element.slot].sizes,
                find_first_index(is_wrong),
            )
            input_index = tuple(map(int, np.unravel_index(element.flat_indices[0], sizes)))
            output = format_element_name(name, index)
            values = (f"{output} = {array[index].item():.6g}" for array in (expected, actual))
            return Leak(element.slot, input_index, name, *values)
    return None


def derive_cases(snapshot: CorpusSnapshot) -> Iterator[PaddingCase]:
    mask_names = {
        name: None
        for example in snapshot.examples
        for (name, _), operand in example.operands.items()
        if operand.dtype not in INEXACT_DTYPES
    }
    tensor_count = max(len(snapshot.accepted) // _CALLS_PER_TENSOR, _MIN_TENSOR_COUNT)
    if snapshot.operator.is_interpreted:
        tensor_count //= 2
    calls = _select_calls(snapshot)
    variants = (variant for call in calls for variant in _list_padded_variants(snapshot, call))
    for call in filter(None, chain.from_iterable(zip_longest(calls, variants))):
        slots = [slot for slot in get_real_operands(call) if _allows_nan(snapshot, call, slot)]
        if names := snapshot.source.shuffled(list(dict.fromkeys(name for name, _ in slots))):
            seed = snapshot.source.integer(0, 999)
            yield PaddingCase(call, tuple(names), seed, tuple(mask_names))
        tensor_count -= len(slots)
        if tensor_count <= 0:
            return


def _list_padded_variants(snapshot: CorpusSnapshot, call: Call) -> Iterator[Call]:
    """Yield `call` with a smaller length or bound, or with a negative sentinel in one tensor."""
    sizes = {size for operand in get_real_operands(call).values() for size in operand.sizes}
    integers = {
        slot: operand
        for slot, operand in summarize_literals(call).operands.items()
        if operand.dtype in ("int32", "int64")
    }
    # The search prefers lengths of 1, which leave no two elements to mix with the padding.
    for size in sorted(size for size in sizes if size > 2)[:1]:
        uniform = (
            call.with_atoms({slot: replace(operand, fill=Fill("uniform", size - 1, size - 1))})
            for slot, operand in integers.items()
            if operand.fill.kind not in _OFFSET_FILLS
        )
        yield from filter(None, map(snapshot.constrain_call, uniform))
    for slot, length in list_integer_arguments(call).items():
        shorter = (
            call.with_atoms({slot: size - 1}) for size in sorted(sizes) if 2 < size <= length
        )
        yield from filter(None, map(snapshot.constrain_call, shorter))
    defaults = [parameter.default for parameter in snapshot.operator.parameters]
    sentinels = {-1, *(default for default in defaults if type(default) is int and default < 0)}
    for slot, operand in integers.items():
        fill = operand.fill
        fills = [replace(fill, high=fill.high - 1)] if fill.high - 1 > fill.low else []
        if fill.kind not in _OFFSET_FILLS:
            fills += [replace(fill, special_value=sentinel) for sentinel in sorted(sentinels)]
        edited = (call.with_atoms({slot: replace(operand, fill=fill)}) for fill in fills)
        yield from filter(None, map(snapshot.constrain_call, edited))


def _allows_nan(snapshot: CorpusSnapshot, call: Call, slot: Slot) -> bool:
    operand = call.operands[slot]
    with_nan = replace(operand, fill=replace(operand.fill, special_value="nan"))
    edited = call.with_atoms({slot: with_nan})
    return slot[0] not in snapshot.limits.ranges and bool(snapshot.limits.constrain_call(edited))


def _select_calls(snapshot: CorpusSnapshot) -> list[Call]:
    """Return a call for each set of integers, starting with those most likely to have padding."""
    candidates = [
        call
        for call in snapshot.accepted
        if has_ordinary_values(call) and has_no_empty_tensor(call) and is_cheap(call)
    ]
    calls: dict[object, Call] = {}
    for call in sorted(candidates, key=_score_padding, reverse=True):
        if key := (*get_integer_operands(call).values(), *list_integer_arguments(call).values()):
            calls.setdefault(key, call)
    return list(calls.values())


def _score_padding(call: Call) -> float:
    return score_call(call) + 2 * sum(map(_is_varied, get_integer_operands(call).values()))


def _is_varied(operand: Operand) -> bool:
    """Return whether `operand` has several values, which as offsets are not just 1 apart."""
    values = np.unique(get_values(operand))
    is_offsets = operand.fill.kind in _OFFSET_FILLS
    return bool(values.size > 1 and (not is_offsets or np.diff(values).min() > 1))


RULE = define_operator_rule(
    "padding",
    PaddingCase,
    derive_cases,
    statement="NaN in an element that lengths, indices or a mask exclude changes no result.",
    rests_on="`torch.empty`, which leaves any value in the unused part of a cache or a batch",
    no_case_reason="it takes no floating-point tensor with lengths, indices or a mask",
    applies_by_chance=True,
    report_order=21,
)
