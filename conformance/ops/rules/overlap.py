"""`ops.overlap`: an operator that supports in-place use does so for every shape."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice, permutations, product, zip_longest
from math import prod

import numpy as np
from msgspec.structs import replace

from opconform.conformance.ops.buffers import (
    ALL_ARGUMENTS,
    build_inputs,
    execute_cached,
    get_storage_owner,
    has_changed_elements,
)
from opconform.conformance.ops.comparison import find_difference
from opconform.conformance.ops.contract import ExecutionResult, OperatorBackend
from opconform.conformance.ops.differential import compare_executions
from opconform.conformance.ops.execution import Execution
from opconform.conformance.ops.experiments import cast_like, get_double_values
from opconform.conformance.ops.probes import (
    REAL_DTYPES,
    Probe,
    find_changed_elements,
    get_real_operands,
    has_ordinary_values,
)
from opconform.conformance.ops.rule import define_operator_rule
from opconform.conformance.ops.rules.survives import REJECTED
from opconform.conformance.ops.snapshot import CorpusSnapshot, is_cheap, list_modes
from opconform.fuzz.operators.calls import Atom, Call, OperatorSchema, Slot, format_slot
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.operators.contents import Array
from opconform.fuzz.operators.corpus import has_no_empty_tensor
from opconform.fuzz.operators.examples import summarize_literals
from opconform.fuzz.operators.features import SHARED_STORAGE
from opconform.fuzz.operators.integers import estimate_cost
from opconform.fuzz.operators.size_groups import SizeGroup, get_group_size, resize_group
from opconform.fuzz.rule import InapplicableError, MismatchError, UnexercisedError

Pair = tuple[Slot, Slot]
"""A written tensor, and a read-only one."""
# A row of one of these sizes straddles the blocks of a kernel.
_TESTED_SIZES = (192, 33, 320, 96, 8, 80, 256, 24, 515)
_OTHER_SIZES = (4, 7, 12, 16, 32, 48, 64, 128, 512, 1024)
_MAX_ELEMENTS = 2**16
_MIN_CORRECT_SIZES = 4
_MIN_CORRECT_FRACTION = 0.6
_RETRY_COUNT = 3
_CALLS_PER_CASE = 6
_MIN_CASE_COUNT = 16
_MAX_BASE_CALLS = 3


class OverlapCase(OperatorCase, frozen=True):
    resized_calls: tuple[Call, ...] = ()
    """The call at increasing sizes, which show whether the operator supports in-place use."""

    def verify(self, backend: OperatorBackend) -> Iterator[str]:
        call = self.call
        pairs = list_shared_pairs(backend.get_schema(call.operator), call)
        expected = _execute_separately(backend, call)
        if expected.rejection or not pairs:
            raise InapplicableError("it rejects the call with separate tensors")
        actual = execute_cached(backend, call)
        if actual.rejection or not find_difference(call, expected, actual):
            yield REJECTED if actual.rejection else SHARED_STORAGE
            return
        if not (evidence := self._find_evidence(backend, pairs)):
            raise InapplicableError("nothing shows that it supports in-place use")
        executions = Execution(backend, call, ALL_ARGUMENTS), Execution(backend, call)
        try:
            difference = compare_executions(executions, expected, actual)
        except UnexercisedError as error:
            raise InapplicableError(str(error)) from None
        if difference:
            aliases = " and ".join(" is ".join(map(format_slot, pair)) for pair in pairs)
            expectation = f"{difference.expected}, as with separate tensors ({evidence})"
            raise MismatchError(
                "result", expectation, f"{difference.actual} when {aliases}", difference.marks
            )
        yield SHARED_STORAGE

    def _find_evidence(self, backend: OperatorBackend, pairs: Sequence[Pair]) -> str | None:
        """Return why the operator should work in place, or None if it never promised to."""
        call, probe = self.call, Probe(backend, separate_tensors(self.call))
        if any(_is_read(probe, written_slot) for written_slot, _ in pairs):
            return None
        if all(_is_elementwise(probe, pair) for pair in pairs):
            return "the operator is elementwise"
        calls = [other for other in self.resized_calls if _has_same_options(call, other)]
        # A tiled kernel works in place by accident while one tile holds the whole tensor.
        larger_calls = [other for other in calls if _is_larger(other, call)]
        if not any(_works_in_place(backend, other) for other in larger_calls):
            return None
        outcomes = [_works_in_place(backend, other) for other in calls]
        # So does a matrix product at the sizes for which it copies its operands into panels.
        if not next(outcome for outcome in outcomes if outcome is not None):
            return None
        correct_count, count = outcomes.count(True), len(outcomes) - outcomes.count(None)
        aligned = [
            outcome
            for other, outcome in zip(calls, outcomes, strict=True)
            if _get_odd_factor(other) == min(map(_get_odd_factor, calls))
        ]
        is_majority = correct_count >= max(_MIN_CORRECT_SIZES, _MIN_CORRECT_FRACTION * count)
        if not is_majority and (False in aligned or aligned.count(True) < _MIN_CORRECT_SIZES):
            return None
        reseeded = (call.reseed_fills(step + 1, REAL_DTYPES) for step in range(_RETRY_COUNT))
        if any(_works_in_place(backend, other) for other in reseeded):
            return None
        return f"in-place use is correct for {correct_count} of {count} sizes"


def list_shared_pairs(operator: OperatorSchema, call: Call) -> list[Pair]:
    """Return the pairs of `call` that share a storage."""
    return [
        (slot, owner) if operator.may_write(slot[0]) else (owner, slot)
        for slot in call.operands
        if (owner := get_storage_owner(call, slot))
    ]


def separate_tensors(call: Call) -> Call:
    operands = call.operands.items()
    return call.with_atoms(
        {slot: replace(operand, storage_slot=None) for slot, operand in operands}
    )


def _execute_separately(backend: OperatorBackend, call: Call) -> ExecutionResult:
    return execute_cached(backend, separate_tensors(call))


def _works_in_place(backend: OperatorBackend, call: Call) -> bool | None:
    """Return whether sharing changes no output, or None if `call` is rejected or does nothing."""
    pairs = list_shared_pairs(backend.get_schema(call.operator), call)
    expected, inputs = _execute_separately(backend, call), build_inputs(call)
    if (
        expected.rejection
        or expected.resized
        or (actual := execute_cached(backend, call)).rejection
    ):
        return None
    if find_difference(call, expected, actual):
        return False
    images = expected.images
    return any(has_changed_elements(inputs[slot], images[slot]) for slot, _ in pairs) or None


def _has_same_options(call: Call, other: Call) -> bool:
    """Return whether the calls differ only in sizes and values, as shrinking may change more."""

    def list_options(candidate: Call) -> tuple[object, ...]:
        operands = candidate.operands.values()
        return list_modes(candidate), [
            (operand.dtype, len(operand.sizes), operand.storage_slot) for operand in operands
        ]

    return list_options(call) == list_options(other)


def _get_odd_factor(call: Call) -> int:
    """Return the odd part of the product of all sizes, which is least for powers of 2."""
    size_product = prod(operand.numel or 1 for operand in call.operands.values())
    return size_product // (size_product & -size_product)


def _is_larger(call: Call, other: Call) -> bool:
    """Return whether no size of `call` is below that of `other`."""
    pairs = zip(call.operands.values(), other.operands.values(), strict=True)
    return all(np.greater_equal(first.sizes, second.sizes).all() for first, second in pairs)


def _is_read(probe: Probe, slot: Slot) -> bool:
    """Return whether the written tensor in `slot` is an input too, as an accumulator is."""
    operand = probe.call.operands[slot]
    contents = cast_like(operand, get_double_values(operand) / 2 + 1)
    actual = probe.run({slot: contents}) or {}
    for name, expected in (probe.run() or {}).items():
        is_changed = find_changed_elements(expected, actual.get(name))
        if name in actual and contents.shape == is_changed.shape:  # some may stay unwritten
            is_changed &= find_changed_elements(contents, actual[name])
        if is_changed.any():
            return True
    return False


def _is_elementwise(probe: Probe, pair: Pair) -> bool:
    """Return whether an input element affects the outputs only at its own index."""
    (written_slot, read_slot), operands = pair, probe.call.operands
    inputs, expected = get_double_values(operands[read_slot]), probe.run() or {}
    if min(inputs.shape, default=1) < 2:  # a dim of size 1 hides a reduction
        return False

    def find_changes(slot: Slot, values: Array) -> dict[str, Array]:
        actual = probe.run({slot: values}) or {}
        masks = {name: find_changed_elements(expected[name], actual.get(name)) for name in expected}
        return {name: mask for name, mask in masks.items() if mask.any()}

    # Each pair of indices differs in some bit, so any dependence between them appears.
    flat_indices, has_effect = np.arange(inputs.size).reshape(inputs.shape), False
    for bit, parity in product(range((inputs.size - 1).bit_length()), range(2)):
        is_edited = (flat_indices >> bit) % 2 == parity
        changes = find_changes(read_slot, np.where(is_edited, 3 - inputs / 2, inputs))
        if any(mask.shape != inputs.shape or mask[~is_edited].any() for mask in changes.values()):
            return False
        has_effect |= format_slot(written_slot) in changes
    return has_effect


def derive_cases(snapshot: CorpusSnapshot) -> Iterator[OverlapCase]:
    operator = snapshot.operator
    is_skipped = SHARED_STORAGE in {*operator.unsupported_layouts, *snapshot.limits.skip_layouts}
    if is_skipped or operator.may_alias_or_mutate:
        return
    sweeps = [
        _derive_sweep(snapshot, call, pairs, group)
        for call in _select_base_calls(snapshot)
        for pairs in _list_pair_sets(operator, call)
        for group in _list_size_groups(snapshot, call) or [()]
    ]
    case_count = max(len(snapshot.accepted) // _CALLS_PER_CASE, _MIN_CASE_COUNT)
    cases = filter(None, chain.from_iterable(zip_longest(*sweeps)))
    yield from islice(cases, case_count // 4 if operator.is_interpreted else case_count)


def _list_size_groups(snapshot: CorpusSnapshot, call: Call) -> list[SizeGroup]:
    """List the groups of sizes, innermost first, and those that join a size with its half."""
    groups = snapshot.list_size_groups(call)[::-1]
    return groups + [
        whole + half
        for whole, half in permutations(groups, 2)
        if get_group_size(call, whole) == 2 * get_group_size(call, half)
    ]


def _select_base_calls(snapshot: CorpusSnapshot) -> list[Call]:
    """Select small calls with many pairs, and with distinct sizes that can be varied separately."""

    def rank_call(call: Call) -> tuple[int, ...]:
        operands = call.operands.values()
        sizes = [size for operand in operands for size in operand.sizes]
        distinct_count = min(len(set(sizes) - {1}), 3)
        pair_count = len(_list_pairs(snapshot.operator, call))
        return sizes.count(1), -pair_count, -distinct_count, estimate_cost(call)[0]

    candidates = [
        call
        for call in snapshot.accepted
        if _list_pairs(snapshot.operator, call)
        and has_ordinary_values(call)
        and has_no_empty_tensor(call)
        and is_cheap(call)
    ]
    by_modes: dict[frozenset[object], Call] = {}
    for call in sorted(candidates, key=rank_call):
        by_modes.setdefault(frozenset(list_modes(call)), summarize_literals(call))
    return list(by_modes.values())[:_MAX_BASE_CALLS]


def _list_pairs(operator: OperatorSchema, call: Call) -> list[Pair]:
    """List the pairs of equal dtype and sizes. Integers are left out, as they may be indices."""
    operands = get_real_operands(call)
    return [
        (written_slot, read_slot)
        for written_slot, written in operands.items()
        if operator.may_write(written_slot[0])
        for read_slot, read in operands.items()
        if not operator.may_write(read_slot[0])
        and (written.dtype, written.sizes) == (read.dtype, read.sizes)
    ]


def _list_pair_sets(operator: OperatorSchema, call: Call) -> list[tuple[Pair, ...]]:
    """List as many pairs as can be shared together, and then each pair by itself."""
    pairs = _list_pairs(operator, call)
    together: list[Pair] = []
    for pair in pairs:
        if set(pair).isdisjoint(chain(*together)):
            together.append(pair)
    return list(dict.fromkeys([tuple(together), *((pair,) for pair in pairs)]))


def _derive_sweep(
    snapshot: CorpusSnapshot, call: Call, pairs: Sequence[Pair], group: SizeGroup
) -> Iterator[OverlapCase]:
    """Yield `call` with `pairs` shared, at each tested size of `group`."""
    calls = {}
    for size in (*_TESTED_SIZES, *_OTHER_SIZES) if group else _TESTED_SIZES[:1]:
        resized = snapshot.constrain_call(resize_group(call, group, size))
        if not resized or estimate_cost(resized)[0] > _MAX_ELEMENTS:
            continue
        if set(pairs) <= set(_list_pairs(snapshot.operator, resized)):
            shared = _share_tensors(resized, pairs)
            if snapshot.limits.constrain_call(shared) == shared:
                calls[size] = shared
    resized_calls = tuple(calls[size] for size in sorted(calls))
    tested_calls = [calls[size] for size in _TESTED_SIZES if size in calls]
    for shared in (*tested_calls[:1], _share_tensors(call, pairs), *tested_calls[1:]):
        yield OverlapCase(shared, resized_calls)


def _share_tensors(call: Call, pairs: Sequence[Pair]) -> Call:
    """Return `call` with the read-only tensor of each of `pairs` given for the written one too."""
    operands = call.operands
    atoms: dict[Slot, Atom] = {}
    for pair in pairs:
        first, second = sorted(pair, key=list(operands).index)
        operand = operands[pair[1]]
        atoms |= {first: operand, second: replace(operand, storage_slot=first)}
    return call.with_atoms(atoms)


RULE = define_operator_rule(
    "overlap",
    OverlapCase,
    derive_cases,
    statement=(
        "If an input may also be the output, as for an elementwise operator or for most sizes, "
        "that gives the same result for every size, or a clean rejection."
    ),
    rests_on="the `out=` contract of PyTorch, which allows an output to be an input",
    no_case_reason="no written tensor has the dtype and the sizes of a read-only one",
    applies_by_chance=True,
    report_order=22,
)
