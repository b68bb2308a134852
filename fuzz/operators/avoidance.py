"""The calls that a campaign leaves out, because similar ones keep crashing or hanging."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from opconform.fuzz.operators.calls import INEXACT_DTYPES, Atom, Call, Fill, Operand, Slot
from opconform.fuzz.operators.corpus import Corpus
from opconform.fuzz.operators.features import list_fine_features
from opconform.fuzz.operators.triggers import list_conditions
from opconform.fuzz.source import Source

_CAUTIOUS_PROBABILITY = 0.8
_ENLARGED_SIZE = 8
_MAX_ENLARGED_RANK = 5


class CrashAvoidance:
    def __init__(self, corpus: Corpus) -> None:
        self._corpus = corpus
        self._avoided_conditions: list[frozenset[str]] = []
        self._minimal_features: list[frozenset[str]] = []

    def is_avoided(self, call: Call) -> bool:
        if not self._avoided_conditions:
            return False
        return any(map(set(list_conditions(call)).issuperset, self._avoided_conditions))

    def add_minimal_call(self, call: Call) -> None:
        """Record the shrunk `call` of a crash or a hang, which shows the features that matter."""
        self._minimal_features.append(frozenset(list_fine_features(call)))

    def avoid_call(self, call: Call, triggers: Sequence[frozenset[str]]) -> None:
        """Avoid the calls that fail as `call` does, unless that includes every accepted one.

        `triggers` are the conditions of the known crashes and hangs.
        """
        conditions = set(list_conditions(call))
        accepted = [set(list_conditions(seed)) for seed in self._corpus.seeds]
        # A trigger is exact enough if no call that meets it has been accepted.
        exact_triggers = [
            trigger
            for trigger in triggers
            if not any(trigger <= accepted_conditions for accepted_conditions in accepted)
        ]
        candidates = (*exact_triggers, *self._minimal_features, frozenset(list_fine_features(call)))
        avoided = next(candidate for candidate in candidates if candidate <= conditions)
        # What every accepted call has, such as the only supported dtype, is not the cause.
        leaves_calls = any(not avoided <= accepted_conditions for accepted_conditions in accepted)
        if leaves_calls and not self.is_avoided(call):
            self._avoided_conditions.append(avoided)


def make_conservative_call(source: Source, call: Call) -> Call:
    """Give most arguments of `call` values for which even a kernel without checks is likely to run.

    Those are positive integers, and tensors whose elements are all valid as the first index.
    """
    atoms: dict[Slot, Atom] = {}
    for slot, atom in call.iterate_atoms():
        if type(atom) is int and atom < 1 and source.chance(_CAUTIOUS_PROBABILITY):
            atoms[slot] = 1
        elif isinstance(atom, Operand) and source.chance(_CAUTIOUS_PROBABILITY):
            high = 0.9 if atom.dtype in INEXACT_DTYPES else 0
            atoms[slot] = replace(atom, fill=Fill("uniform", 0, high, atom.fill.seed))
    return call.with_atoms(atoms)


def list_enlarged_calls(call: Call, slot: Slot) -> Iterator[Call]:
    """Yield `call` with more elements in `slot`, a tensor that it has accessed out of bounds."""
    operand = call.operands[slot]
    sizes = operand.sizes
    shapes = [(*sizes, _ENLARGED_SIZE)] if len(sizes) < _MAX_ENLARGED_RANK else []
    if sizes:
        shapes.append((*sizes[:-1], max(2 * sizes[-1], _ENLARGED_SIZE)))
        shapes.append((max(2 * sizes[0], _ENLARGED_SIZE), *sizes[1:]))
    for shape in dict.fromkeys(shapes):
        yield call.with_atoms({slot: replace(operand, sizes=shape)})
