"""The calls that one round of the input search has found, and ways to select among them."""

from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct

from opconform.conformance.ops.buffers import apply_layouts
from opconform.fuzz.cases import encode_json
from opconform.fuzz.operators.calls import Call, Layout, Operand, OperatorSchema, Slot
from opconform.fuzz.operators.corpus import has_no_empty_tensor
from opconform.fuzz.operators.examples import summarize_literals
from opconform.fuzz.operators.features import (
    compute_coverage_features,
    has_extreme_values,
    score_call,
)
from opconform.fuzz.operators.integers import estimate_cost
from opconform.fuzz.operators.layouts import list_alternative_layouts
from opconform.fuzz.operators.limits import OperatorLimits
from opconform.fuzz.operators.size_groups import SizeGroup, resize_group
from opconform.fuzz.source import Source

_MAX_CHEAP_ELEMENTS = 4096
_MIN_VARIED_CALLS = 120
_DENSE_LAYOUTS = ("permuted", "channels-last")


class CorpusSnapshot(Struct, kw_only=True):
    """The input from which a rule derives its cases."""

    operator: OperatorSchema
    limits: OperatorLimits
    source: Source
    accepted: Sequence[Call]
    edge_calls: Sequence[Call]
    """Further accepted calls, which only the rules with one cheap check for each call take."""
    examples: Sequence[Call]
    """The accepted calls that the user supplied."""
    rejected_by_runtime: Sequence[Call]
    """Calls that raised an error outside the kernel's own code."""
    rejected_by_assertion: Sequence[Call]
    invalid_mutants: Sequence[tuple[Call, Call]]
    """Calls that the specification rejected, each with the accepted call that it was made from."""
    aborted: Sequence[Call]
    """Calls that aborted the process, as a heap overflow does."""
    suspects: Sequence[Call]
    """Calls with a memory error that no constraint explains."""
    path_hashes: Mapping[bytes, int]
    """By the JSON of each accepted call, a hash of the instructions that its kernel ran."""
    resizing_calls: set[bytes]
    """The JSON of each accepted call that changes the sizes or strides of an argument."""
    covered_keys: set[object]
    """What earlier cases have covered. A rule adds its own keys, which last across rounds."""
    may_crash: bool
    """The operator has crashed, or has written out of bounds."""
    constrain_call: Callable[[Call], Call | None]
    """Edits a call to meet the settings and the known constraints, or returns None."""
    list_size_groups: Callable[[Call], list[SizeGroup]]

    def resize_call(self, call: Call, size: int) -> list[Call]:
        """Return `call` with one group of related sizes set to `size`, for each such group."""
        call = summarize_literals(call)
        resized = (resize_group(call, group, size) for group in self.list_size_groups(call))
        return [valid for edited in resized if (valid := self.constrain_call(edited))]

    def list_layouts(self, call: Call) -> list[tuple[Slot, Layout]]:
        """Return each layout that may be tested for each contiguous tensor of `call`."""
        operator = self.operator
        return [
            (slot, layout)
            for slot, operand in call.operands.items()
            if not operand.layout
            for layout in list_alternative_layouts(operand.sizes, operator.may_write(slot[0]))
            if layout.kind not in self.limits.skip_layouts
            and layout.kind not in operator.unsupported_layouts
            and (layout.kind == "offset" or not operator.needs_contiguous_inputs)
        ]

    def apply_layout_to_all(self, call: Call, layout: Layout) -> Call:
        """Give `layout` to each tensor of `call` that can have it, as some kernels require."""
        slots = [slot for slot, candidate in self.list_layouts(call) if candidate == layout]
        return apply_layouts(call, dict.fromkeys(slots, layout))

    def draw_layout_variant(self, call: Call, probability: float) -> Call:
        """Return `call` itself, or with `probability` a copy in another layout."""
        source = self.source
        if not (source.chance(probability) and (options := self.list_layouts(call))):
            return call
        # Results inherit the dense layouts, and kernels have separate code paths for them.
        dense_options = [option for option in options if option[1].kind in _DENSE_LAYOUTS]
        if dense_options and source.chance(0.5):
            options = dense_options
        slot, layout = source.choice(options)
        if source.chance(0.5):
            return self.apply_layout_to_all(call, layout)
        return apply_layouts(call, {slot: layout})

    def select_covering_calls(
        self, calls: Sequence[Call], min_count: int, max_count: int
    ) -> list[Call]:
        return select_covering_calls(calls, min_count, max_count, self.path_hashes)


def select_covering_calls(
    calls: Sequence[Call], min_count: int, max_count: int, path_hashes: Mapping[bytes, int]
) -> list[Call]:
    """Select up to `max_count` of `calls` greedily, to cover the branches of the kernel.

    After the first `min_count`, a call must add a mode, an optional argument or a path.
    """
    ranked_calls = sorted(
        list(filter(is_cheap, calls)) or calls,
        key=lambda call: (not has_no_empty_tensor(call), -score_call(call)),
    )
    candidates = [
        (call, list_modes(call) | {path_hashes.get(encode_json(call))}, _list_kinds(call))
        for call in ranked_calls
    ]
    selected: list[Call] = []
    covered: set[object] = set()
    while candidates and len(selected) < max_count:
        gains = [(len(modes - covered), len(kinds - covered)) for _, modes, kinds in candidates]
        # The highest-scoring call comes first, as sizes of 0 and 1 are never symbolic.
        index = gains.index(max(gains)) if selected else 0
        if len(selected) >= min_count and not gains[index][0]:
            break
        call, modes, kinds = candidates.pop(index)
        selected.append(call)
        covered |= modes | kinds
    return selected


def is_ordinary_call(call: Call) -> bool:
    """Return whether `call` is small, and has no empty tensor and no extreme value."""
    return is_cheap(call) and has_no_empty_tensor(call) and not has_extreme_values(call)


def is_cheap(call: Call) -> bool:
    """Return whether the tensors of `call` are small enough for a rule that runs it many times."""
    return estimate_cost(call)[0] <= _MAX_CHEAP_ELEMENTS


def list_modes(call: Call) -> set[object]:
    """Return what selects a branch in `call`: 16-bit precision, flags, strings and optionals."""
    modes: set[object] = {
        (name, atom if isinstance(atom, bool | str | None) else "given")
        for (name, _), atom in call.iterate_atoms()
    }
    first_operand = next(iter(call.operands.values()), None)
    if first_operand and first_operand.dtype in ("float16", "bfloat16"):
        modes.add(first_operand.dtype)
    return modes


def _list_kinds(call: Call) -> set[object]:
    """Return the ranks and dtypes of the tensors of `call`, and the signs of its numbers."""
    kinds: set[object] = set()
    for (name, _), atom in call.iterate_atoms():
        if isinstance(atom, Operand) and min(atom.sizes, default=2) > 1:
            kinds |= {(name, "rank", len(atom.sizes)), (name, atom.dtype)}
        elif isinstance(atom, int | float):
            kinds.add((name, "sign", get_sign(atom)))
    return kinds


def get_sign(number: float) -> int:
    if number > 0:
        return 1
    return -1 if number < 0 else 0


def select_varied_calls(calls: Sequence[Call]) -> list[Call]:
    """Return each of `calls` that adds a coverage feature, then others up to a minimum count."""
    covered: set[object] = set()
    varied: list[Call] = []
    redundant: list[Call] = []
    for call in calls:
        features = compute_coverage_features(call)
        if features <= covered:
            redundant.append(call)
        else:
            varied.append(call)
        covered |= features
    return varied + redundant[: max(_MIN_VARIED_CALLS - len(varied), 0)]
