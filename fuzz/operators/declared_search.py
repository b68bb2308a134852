"""The part of the input search that uses what a schema declares beyond its parameters' types."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from opconform.fuzz.operators.calls import Call, OperatorSchema
from opconform.fuzz.operators.candidates import FALLS_BACK, Candidate, RejectionSite
from opconform.fuzz.operators.declared_calls import Decisions, DeclaredCallBuilder
from opconform.fuzz.operators.declared_edges import list_degenerate_calls
from opconform.fuzz.operators.declared_repair import repair_decisions, vary_decisions
from opconform.fuzz.operators.declared_types import conform_call
from opconform.fuzz.operators.dictionary import Dictionary
from opconform.fuzz.source import Source

MAX_DECLARED_ELEMENTS = 2**13
"""A run has few calls for each of these operators, and spends them on attributes and dtypes."""
_MAX_REJECTIONS = 12_000
_MAX_FALLBACKS = 200
_MAX_MODES = 24
_MAX_ACCEPTED_COUNT = 200


def has_declarations(operator: OperatorSchema) -> bool:
    return any(item.dtypes or item.shapes or item.choices for item in operator.parameters)


class DeclaredSearch:
    def __init__(self, operator: OperatorSchema, dictionary: Dictionary) -> None:
        self._operator, self._dictionary = operator, dictionary
        self.rejection_count = 0
        self._accepted: list[Decisions] = []
        self._modes: set[tuple[str, object]] = set()

    def is_stalled(self, sites: Iterable[RejectionSite]) -> bool:
        """Return whether the search for a first accepted call should end."""
        fallback_count = sum(site.hit_count for site in sites if site.example_message == FALLS_BACK)
        return self.rejection_count >= _MAX_REJECTIONS or fallback_count >= _MAX_FALLBACKS

    def list_mode_edges(self, call: Call) -> list[Call]:
        """Return edge cases of the accepted `call` if it is the first with one of its options."""
        modes = {
            (name, value if isinstance(value, bool | str) else None)
            for name, value in call.arguments.items()
        }
        if modes <= self._modes or len(self._modes) >= _MAX_MODES:
            return []
        self._modes |= modes
        return [*list_degenerate_calls(call)]

    def record_acceptance(self, candidate: Candidate) -> None:
        if candidate.decisions and len(self._accepted) < _MAX_ACCEPTED_COUNT:
            self._accepted.append(candidate.decisions)

    def generate_candidate(self, source: Source, sites: Sequence[RejectionSite]) -> Candidate:
        """Vary an accepted call, repair one that a check in `sites` rejected, or start anew."""
        decisions: Decisions = {}
        site_key = None
        if self._accepted and source.chance(0.6):
            decisions = vary_decisions(source, source.choice(self._accepted))
        elif sites and source.chance(0.65):
            rejected, hints = source.choice(source.choice(sites).rejected)
            if rejected.decisions:
                decisions = repair_decisions(source, self._operator, rejected.decisions, hints)
                site_key = rejected.site_key
        builder = DeclaredCallBuilder(source, self._operator, self._dictionary, decisions)
        return Candidate(builder.build_call(), site_key=site_key, decisions=builder.decisions)

    def conform_candidate(self, candidate: Candidate) -> Candidate:
        call = conform_call(self._operator, candidate.call, candidate.parent)
        return replace(candidate, call=call)
