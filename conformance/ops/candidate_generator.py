"""The candidates of the input search: drawn from the corpus, and edited to meet what is known."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from opconform.conformance.ops.campaign import OperatorCampaign
from opconform.conformance.ops.rules.survives import SurvivalCase
from opconform.conformance.ops.snapshot import is_ordinary_call, select_covering_calls
from opconform.fuzz.engine.batches import AVOIDED
from opconform.fuzz.engine.statistics import RunStatistics
from opconform.fuzz.operators.avoidance import make_conservative_call
from opconform.fuzz.operators.calls import Call
from opconform.fuzz.operators.corpus import (
    MAX_EXAMPLE_ELEMENTS,
    Candidate,
    Corpus,
    compute_structure_key,
)
from opconform.fuzz.operators.edge_cases import list_edge_candidates, list_unit_calls
from opconform.fuzz.operators.integers import clamp_indices
from opconform.fuzz.operators.triggers import OUT_OF_RANGE
from opconform.fuzz.source import RandomSource, Source

GENERATION_SIZE = 48
_VARIANT_COUNT = 16
_EDGE_BASE_COUNT = 3
_UNIT_GENERATION = 4
_MAX_SEEN_KEYS = 200_000
_FAILURES_BEFORE_CAUTION = 5
_CAUTIOUS_PROBABILITY = 0.8


class CandidateGenerator:
    def __init__(
        self, campaign: OperatorCampaign, corpus: Corpus, saved_calls: Sequence[Call]
    ) -> None:
        """`saved_calls` come from an earlier run, and are the first candidates after examples."""
        self.failure_count = 0
        """The candidates that ended their process, or had a memory error before any was valid."""
        self.lost_device_count = 0
        self._campaign, self._corpus, self._saved_calls = campaign, corpus, saved_calls
        self._seen_keys: set[int] = set()
        self._generation_count = 0

    def generate_candidates(self, statistics: RunStatistics) -> Iterator[Candidate]:
        """Yield the next generation, and count in `statistics` the calls that are left out."""
        corpus, campaign = self._corpus, self._campaign
        self._generation_count += 1
        if self._generation_count == 1 and corpus.oversized_example_count:
            reason = f"an example has a tensor of over {MAX_EXAMPLE_ELEMENTS:,} elements"
            statistics.discarded[reason] += corpus.oversized_example_count
        if examples := corpus.take_examples():
            yield from map(Candidate, examples)
            return
        if len(self._seen_keys) > _MAX_SEEN_KEYS:
            self._seen_keys.clear()
        seed = f"{campaign.settings.seed} {corpus.operator.name} {self._generation_count}"
        source = RandomSource(seed.encode())
        needs_safe_indices = self._needs_safe_indices()
        only_fails = self.failure_count > _FAILURES_BEFORE_CAUTION and not corpus.seeds
        candidates = [*map(Candidate, self._saved_calls)] or self._draw_candidates(source, seed)
        self._saved_calls = ()
        if self._generation_count == _UNIT_GENERATION and corpus.operator.has_planned_outputs:
            candidates += map(Candidate, () if corpus.seeds else list_unit_calls(corpus.operator))
        if corpus.declared_search:
            candidates = [*map(corpus.declared_search.conform_candidate, candidates)]
        for candidate in candidates:
            edited = corpus.operator.order_arguments(candidate.call)
            if only_fails and source.chance(_CAUTIOUS_PROBABILITY):
                edited = make_conservative_call(source, edited)
            elif needs_safe_indices:
                edited = clamp_indices(edited)
            is_affordable = corpus.is_within_budget(edited)
            call = campaign.validator.constrain_call(edited, source) if is_affordable else None
            if not call or (key := hash(compute_structure_key(call))) in self._seen_keys:
                continue
            if corpus.is_within_budget(call):
                self._seen_keys.add(key)
                if campaign.is_avoided(SurvivalCase(call)):
                    statistics.discarded[AVOIDED] += 1
                else:
                    yield replace(candidate, call=call)

    def list_edge_candidates(self, accepted: Sequence[Call]) -> list[Candidate]:
        """Return the edge cases, not yet tried, of a few of `accepted` that cover its modes."""
        corpus, candidates = self._corpus, []
        ordinary_calls = [call for call in accepted if is_ordinary_call(call)]
        bases = select_covering_calls(ordinary_calls or accepted, 1, _EDGE_BASE_COUNT, {})
        for candidate in list_edge_candidates(corpus.mutator, bases):
            call = self._campaign.validator.constrain_call(
                corpus.operator.order_arguments(candidate.call)
            )
            key = hash(compute_structure_key(call)) if call else 0
            if call and key not in self._seen_keys and corpus.is_within_budget(call):
                self._seen_keys.add(key)
                candidates.append(replace(candidate, call=call))
        return candidates

    def _needs_safe_indices(self) -> bool:
        """Return whether an index that is out of range is what keeps ending the process."""
        if self.failure_count <= _FAILURES_BEFORE_CAUTION or not self._corpus.seeds:
            return False
        return self.lost_device_count > _FAILURES_BEFORE_CAUTION or any(
            feature.endswith(OUT_OF_RANGE)
            for signature in self._campaign.findings.known_signatures
            for feature in signature.features
        )

    def _draw_candidates(self, source: Source, seed: str) -> list[Candidate]:
        """Take a part of a generation from the corpus's queue, and generate the rest."""
        corpus = self._corpus
        valid_calls = self._campaign.validator.generate_calls(source, _VARIANT_COUNT)
        if valid_calls is not None:
            return [*map(Candidate, valid_calls)]
        max_queued_count = GENERATION_SIZE * (3 if corpus.declared_search else 2) // 4
        queued_count = min(len(corpus.pending_candidates), max_queued_count)
        queued = [source.take(corpus.pending_candidates) for _ in range(queued_count)]
        new_count = GENERATION_SIZE - queued_count
        if corpus.declared_search and self._generation_count == 1:
            new_count //= 4  # or these would fill a small run before any edge case is queued
        if self._campaign.settings.engine == "hypothesis":
            from opconform.fuzz.engine.hypothesis_driver import sample_cases

            return queued + sample_cases(corpus.generate_candidate, seed, new_count)
        return queued + [corpus.generate_candidate(source) for _ in range(new_count)]

    def mutate_calls(self, source: Source, calls: Sequence[Call], count: int) -> list[Call]:
        """Return up to `count` distinct calls, each one mutation from one of `calls`."""
        corpus, mutants = self._corpus, {}
        for _ in range(count if calls else 0):
            mutant = corpus.mutator.mutate_call(source, source.choice(calls))
            call = self._campaign.validator.constrain_call(corpus.operator.order_arguments(mutant))
            if call and corpus.is_within_budget(call):
                mutants[compute_structure_key(call)] = call
        return list(mutants.values())
