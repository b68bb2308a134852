"""Repairs that follow what an error message states, and the memory of earlier messages.

An operator with twenty checks accepts a call only if each repair keeps the earlier ones.
"""

from msgspec import Struct

from opconform.fuzz.operators.argument_properties import Property, get_property, set_property
from opconform.fuzz.operators.calls import Call, OperatorSchema
from opconform.fuzz.operators.conditions import parse_condition, satisfy_condition
from opconform.fuzz.operators.error_hints import parse_error_hints
from opconform.fuzz.operators.integers import get_integers, replace_integers
from opconform.fuzz.operators.stated_checks import Mismatch, StatedCheck, parse_stated_check
from opconform.fuzz.source import Source

_MAX_CONDITIONS = 64
_FALLBACK_DTYPES = ("float32", "int64", "int32", "uint8", "float64", "float16", "int8", "bool")
_MARKERS: dict[str, tuple[int | str, ...]] = {
    "dtype": ("int16", "int8", "uint8", "bool", "bfloat16", "complex64"),
    "rank": (4, 5, 6, 7),
    "numel": (11, 13, 17, 19, 23, 29),
}
"""Unusual values. A message that reports one identifies the tensor that has it."""


class _Expectation(Struct):
    """What the messages have said about one property of one argument."""

    expected: list[int | str] = []
    rejected: set[int | str] = set()

    def list_options(self) -> list[int | str]:
        """List the expected values. One that was also rejected depends on another argument."""
        return [value for value in self.expected if value not in self.rejected] or self.expected


class DirectedRepair:
    def __init__(self, operator: OperatorSchema) -> None:
        self._defaults = {
            parameter.name: parameter.default
            for parameter in operator.parameters
            if parameter.has_default and isinstance(parameter.default, int | float)
        }
        self._names = {parameter.name for parameter in operator.parameters}
        self._expectations: dict[Property, _Expectation] = {}
        self._conditions: list[str] = []
        self._named_sizes: dict[str, str] = {}
        """For each name in a stated shape, the first size that it stood for."""

    @property
    def known_ranks(self) -> dict[str, int]:
        return {
            target.name: int(options[0])
            for target, expectation in self._expectations.items()
            if target.attribute == "rank" and len(options := expectation.list_options()) == 1
        }

    def record_rejection(self, call: Call, message: str) -> None:
        """Remember the conditions in `message`, and its mismatch if only one tensor fits it."""
        check = parse_stated_check(message)
        if not self._names.isdisjoint(check.words):
            conditions = [*check.conditions]
            for name, size in check.named_sizes:
                if (first_size := self._named_sizes.setdefault(name, size)) != size:
                    conditions.append(f"{size} == {first_size}")
            new = [text for text in conditions if text not in self._conditions]
            self._conditions = [*self._conditions, *new][:_MAX_CONDITIONS]
        mismatch = check.mismatch
        if mismatch and len(suspects := _list_suspects(call, check, mismatch)) == 1:
            expectation = self._expectations.setdefault(suspects[0], _Expectation())
            # Two checks of a rank narrow it, unless they contradict each other.
            common = [value for value in expectation.expected if value in mismatch.expected]
            if common and mismatch.attribute == "rank":
                expectation.expected = common
            else:
                expectation.expected = [*dict.fromkeys([*expectation.expected, *mismatch.expected])]
            if mismatch.found is not None:
                expectation.rejected.add(mismatch.found)

    def apply_known_checks(self, source: Source, call: Call) -> Call:
        """Make `call` pass the recorded checks. One may be skipped, in case it was misread."""
        count = len(self._expectations) + len(self._conditions)
        skipped_index = source.integer(0, count) if count and source.chance(0.15) else -1
        for index, (target, expectation) in enumerate(self._expectations.items()):
            if index != skipped_index:
                call = _meet_expectation(source, call, target, expectation)
        for index, text in enumerate(self._conditions, len(self._expectations)):
            if index != skipped_index:
                call = self._satisfy_condition(source, call, text)
        return call

    def _satisfy_condition(self, source: Source, call: Call, text: str) -> Call:
        condition = parse_condition(text)
        if not condition:
            return call
        explicit = Call(call.operator, {**self._defaults, **call.arguments})
        changed = satisfy_condition(source, explicit, condition)
        return call if changed is explicit else changed

    def repair_call(self, source: Source, call: Call, message: str) -> Call:
        """Change what `message` objects to. Return `call` itself if that is not known."""
        check = parse_stated_check(message)
        repaired = call
        for text in check.conditions:
            repaired = self._satisfy_condition(source, repaired, text)
        if repaired == call and (mismatch := check.mismatch):
            suspects = _list_suspects(call, check, mismatch)
            options = mismatch.expected or _FALLBACK_DTYPES[: source.choice((2, 8))]
            value = source.choice(options)
            for target in _choose_subset(source, suspects):
                repaired = set_property(source, repaired, target, value)
        if repaired == call:
            repaired = _close_reported_gap(source, call, message)
        return call if repaired == call else repaired

    def mark_suspects(self, source: Source, call: Call, message: str) -> Call:
        """Give several tensors that `message` may be about distinct values, to learn which it is.

        Return `call` itself if the message is not ambiguous.
        """
        check = parse_stated_check(message)
        if not (mismatch := check.mismatch) or mismatch.found is None:
            return call
        suspects = _list_suspects(call, check, mismatch)
        if len(suspects) < 2:
            return call
        unknown = [target for target in suspects if target not in self._expectations]
        markers = source.shuffled(_MARKERS[mismatch.attribute])
        markers = markers[: source.integer(1, len(markers))]
        for target, marker in zip(source.shuffled(unknown), markers, strict=False):
            call = set_property(source, call, target, marker)
        return call


def _list_suspects(call: Call, check: StatedCheck, mismatch: Mismatch) -> list[Property]:
    """List the properties of `call` that `mismatch` may be about."""
    suspects = {}
    for name, index in call.operands:
        target = Property(name, mismatch.attribute)
        item = Call(call.operator, {name: call.operands[name, index]}) if index > 0 else call
        value = get_property(item, target)
        if value not in mismatch.expected and mismatch.found in (None, value):
            suspects[name] = target
    named = next((suspects[word] for word in check.words if word in suspects), None)
    return [named] if named else [*suspects.values()]


def _choose_subset(source: Source, suspects: list[Property]) -> list[Property]:
    if len(suspects) < 2 or source.chance(0.25):
        return suspects
    return source.shuffled(suspects)[: source.choice((1, 1, 2, len(suspects) // 2))]


def _meet_expectation(
    source: Source, call: Call, target: Property, expectation: _Expectation
) -> Call:
    value, rejected = get_property(call, target), expectation.rejected
    options = expectation.list_options()
    if value is None or value in options or not (options or value in rejected):
        return call
    if not options:
        options = [dtype for dtype in _FALLBACK_DTYPES if dtype not in rejected]
        del options[2:]
    return set_property(source, call, target, source.choice(options)) if options else call


def _close_reported_gap(source: Source, call: Call, message: str) -> Call:
    """Take two integers of `message`, as in "(3 vs. 4)", and move a size from one to the other.

    The size may differ by 1 from the reported integer, as the length of offsets does.
    """
    hints = parse_error_hints(message)
    if len(hints.integers) < 2:
        return call
    old, new = source.shuffled(hints.integers)[:2]
    reported = old + source.choice((0, 0, 1))
    positions = [position for position, value in get_integers(call).items() if value == reported]
    named = [position for position in positions if position[0][0] in hints.words]
    if not positions:
        return call
    position = source.choice(named if named and not source.chance(0.3) else positions)
    return replace_integers(call, {position: reported + new - old})
