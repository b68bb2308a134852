"""Candidate calls, and the checks of an operator that have rejected them."""

from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct

from opconform.fuzz.operators.calls import Call
from opconform.fuzz.operators.error_hints import ErrorHints
from opconform.fuzz.operators.integers import estimate_cost

FALLS_BACK = "the device does not take the call, which would fall back to the CPU"
"""The rejection of such a call. An operator that accepts no other call is unsupported."""
_MAX_CANDIDATES_PER_SITE = 6


class Candidate(Struct, frozen=True):
    call: Call
    parent: Call | None = None
    """The accepted call that `call` is a mutation of."""
    site_key: object = None
    """The key of the rejection site that `call` tries to pass."""
    requires_progress: bool = False
    """Discard the candidate if the same site rejects it."""
    is_probe: bool = False
    """The call is invalid on purpose, so that its error identifies an argument."""
    is_coherent: bool = False
    """The call is from `generate_coherent_call`, or a directed repair of one."""
    decisions: Mapping[tuple[str, str], Any] | None = None
    """Those from which `DeclaredCallBuilder` built `call`, if it did."""


class CallFeedback(Struct, frozen=True):
    """The outcome of one call, as far as the corpus needs it."""

    error_message: str | None = None
    """None if the call was accepted."""
    path_hash: int = 0
    """A hash of the instructions that a Python kernel ran."""
    instruction_count: int = 0
    constants: tuple[int | float | str, ...] = ()
    """The constants in the kernel's code."""
    is_expensive: bool = False
    """The call was slow, or its results were large."""


RejectedCandidate = tuple[Candidate, ErrorHints]


class RejectionSite(Struct):
    """One of the operator's input checks, and some recent candidates that it rejected."""

    instruction_count: int
    rejected: list[RejectedCandidate]
    hit_count: int = 0
    example_message: str = ""
    complexities: list[tuple[bool, int]] = []
    """Those of `rejected`."""

    def add_candidate(self, rejected: RejectedCandidate) -> None:
        if len(self.rejected) >= _MAX_CANDIDATES_PER_SITE:
            # A simple call can violate fewer constraints. On a tie, the oldest is evicted.
            index = self.complexities.index(max(self.complexities))
            del self.rejected[index], self.complexities[index]
        self.rejected.append(rejected)
        self.complexities.append(_estimate_complexity(rejected))


def weight_sites(sites: Iterable[RejectionSite]) -> list[RejectionSite]:
    """Return `sites`, each repeated in proportion to its chance of being the kernel's last check.

    That chance is high for a site that is rarely hit, or that is hit after many instructions.
    """
    rarest = sorted(sites, key=lambda site: site.hit_count)
    deepest = sorted(rarest, key=lambda site: -site.instruction_count)
    weighted = [*rarest[:2], *rarest[:5], *rarest[:12], *rarest[::4]]
    if deepest and deepest[0].instruction_count:
        weighted += deepest[:1] * len(weighted) + deepest[:3] * 2
    return weighted


def _estimate_complexity(rejected: RejectedCandidate) -> tuple[bool, int]:
    call = rejected[0].call
    if rejected[0].decisions:  # declared shapes hold at any size, but each option may be wrong
        return False, len(call.arguments) // 3
    operands = call.operands.values()
    has_special_value = any(operand.fill.special_value is not None for operand in operands)
    return has_special_value, estimate_cost(call)[0].bit_length() // 2
