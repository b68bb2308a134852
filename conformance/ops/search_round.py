"""The calls that one round of the input search has found."""

from collections.abc import Callable

from msgspec import Struct

from opconform.conformance.ops.contract import Rejection
from opconform.fuzz.engine.campaign import CaseResult
from opconform.fuzz.operators.calls import Call

_MAX_REJECTED_CALLS = 20


class SearchRound(Struct):
    """`CorpusSnapshot` describes the fields that have no description here."""

    accepted: list[Call] = []
    edge_calls: list[Call] = []
    slow_calls: list[Call] = []
    """Accepted calls that are checked only if there are too few others."""
    rejected_by_runtime: list[Call] = []
    rejected_by_assertion: list[Call] = []
    invalid_mutants: list[tuple[Call, Call]] = []
    aborted: list[Call] = []
    suspects: list[Call] = []
    postponed_crashes: list[CaseResult] = []
    """Crashes that came before enough valid calls were known to explain them."""
    path_hashes: dict[bytes, int] = {}
    resizing_calls: set[bytes] = set()
    counted_calls: list[Call] = []
    """The calls that the report counts as valid."""
    restart_count: int = 0

    def add_rejected_call(self, call: Call, parent: Call | None, rejection: Rejection) -> None:
        """Keep `call`, a mutation of the accepted `parent`, if a rule checks such rejections."""
        if rejection.stage != "kernel" and len(self.rejected_by_runtime) < _MAX_REJECTED_CALLS:
            self.rejected_by_runtime.append(call)
        if rejection.abort_site and len(self.rejected_by_assertion) < _MAX_REJECTED_CALLS:
            self.rejected_by_assertion.append(call)
        if rejection.is_from_specification and parent:
            self.invalid_mutants.append((call, parent))

    def remove_calls(self, predicate: Callable[[Call], bool]) -> int:
        """Remove the calls that meet `predicate`, and return how many of them were counted."""
        count = len(self.counted_calls)
        groups = self.accepted, self.slow_calls, self.suspects, self.aborted, self.counted_calls
        for group in groups:
            group[:] = [call for call in group if not predicate(call)]
        return count - len(self.counted_calls)
