"""The corpus of calls that an operator accepts, grown from its feedback on candidate calls."""

import re
from bisect import insort
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from math import gcd

from msgspec.structs import replace

from opconform.fuzz.cases import encode_json
from opconform.fuzz.operators.calls import Call, OperatorSchema
from opconform.fuzz.operators.candidates import CallFeedback as CallFeedback
from opconform.fuzz.operators.candidates import Candidate as Candidate
from opconform.fuzz.operators.candidates import RejectedCandidate, RejectionSite, weight_sites
from opconform.fuzz.operators.coherent_calls import generate_coherent_call, has_segment_parameters
from opconform.fuzz.operators.declared_edges import list_declared_edges
from opconform.fuzz.operators.declared_search import (
    MAX_DECLARED_ELEMENTS,
    DeclaredSearch,
    has_declarations,
)
from opconform.fuzz.operators.dictionary import Dictionary
from opconform.fuzz.operators.directed_repair import DirectedRepair
from opconform.fuzz.operators.error_hints import ErrorHints, parse_error_hints
from opconform.fuzz.operators.examples import derive_first_batch
from opconform.fuzz.operators.examples import make_contiguous as make_contiguous
from opconform.fuzz.operators.features import (
    compute_coverage_features,
    has_extreme_values,
    score_call,
)
from opconform.fuzz.operators.generation import generate_call, generate_uniform_call
from opconform.fuzz.operators.integers import (
    SizeStep,
    estimate_cost,
    get_integers,
    replace_integers,
)
from opconform.fuzz.operators.mutator import Mutator
from opconform.fuzz.operators.shape_mutations import propagate_change
from opconform.fuzz.source import Source

MAX_ELEMENTS = 2**17
MAX_WORK = 2**22
MAX_EXAMPLE_ELEMENTS = 2**24
"""A larger example is run only at reduced sizes."""
_MAX_SMALL_ELEMENTS = 600
# Each such call runs twice, and a kernel for small devices is often quadratic.
_MAX_PLANNED_WORK = 2**12
# The budget grows in stages, so that a slow call is seen before one that looks like a hang.
_INITIAL_WORK = 2**16
_WORK_GROWTH_FACTOR = 8
# The first accepted call often has only sizes of 1. The search therefore tries to raise the best
# score for a few rounds before it lists edge cases.
_WARM_UP_ROUND_COUNT = 4
_SUFFICIENT_SCORE = 11.5
_TOP_SEED_COUNT = 6
_MAX_SEEDS = 400
_MAX_REJECTION_SITES = 400
_IDENTICAL_REJECTIONS_UNTIL_STALLED = 2000
_MAX_MODES = 10
_MAX_STEPS = 60
_MAX_SCALED_STEPS = 8
_NON_TENSOR_ARGUMENTS = ""
"""Stands for all non-tensor arguments in a set of argument names."""
_FILL_SEED = re.compile(rb',?"seed":\d+,?')


class Corpus:
    def __init__(self, operator: OperatorSchema, examples: Sequence[Call] = ()) -> None:
        self.operator = operator
        self.mutator = Mutator(operator, Dictionary(), [])
        self.rejection_sites: dict[object, RejectionSite] = {}
        runnable = [call for call in examples if estimate_cost(call)[0] <= MAX_EXAMPLE_ELEMENTS]
        self.oversized_example_count = len(examples) - len(runnable)
        self._max_example_numel = max((estimate_cost(call)[0] for call in runnable), default=0)
        contiguous = [*map(make_contiguous, runnable)]
        self.examples = contiguous + runnable
        # The examples keep their layouts only if the first batch, without them, is rejected.
        self._example_batches = [derive_first_batch(examples, contiguous, MAX_ELEMENTS), runnable]
        self.pending_candidates: list[Candidate] = []
        """Edge cases of accepted calls, all of which are to be run."""
        self.seeds: list[Call] = []
        """The accepted calls to mutate, by descending score."""
        self._round_count = 0
        """The rounds of feedback since a call was first accepted."""
        self._unscaled_steps: list[SizeStep] = []
        self._covered_features: set[object] = set()
        self._enumerated_names: set[str] = set()
        """The arguments whose edge cases have been queued."""
        self._has_new_arguments = False
        self._modes: set[object] = set()
        self._rejected_mutations: deque[RejectedCandidate] = deque(maxlen=24)
        self._rejected_coherent_calls: deque[RejectedCandidate] = deque(maxlen=24)
        self._weighted_sites: list[RejectionSite] = []
        self._max_accepted_work = 0
        self._work_limit = _MAX_PLANNED_WORK if operator.has_planned_outputs else MAX_WORK
        self._directed_repair = DirectedRepair(operator)
        self._has_segments = has_segment_parameters(operator)
        self._has_varied_errors = False
        self.declared_search = (
            DeclaredSearch(operator, self.mutator.dictionary)
            if has_declarations(operator)
            else None
        )

    @property
    def is_stalled(self) -> bool:
        """Whether so many calls were rejected, or got one error, that more are unlikely to help."""
        if self.declared_search and not self.seeds:
            return self.declared_search.is_stalled(self.rejection_sites.values())
        if self.seeds or self._has_varied_errors or len(self.rejection_sites) != 1:
            return False
        (site,) = self.rejection_sites.values()
        return site.hit_count >= _IDENTICAL_REJECTIONS_UNTIL_STALLED

    def add_first_calls(self, calls: list[Call]) -> None:
        """Run `calls` in place of the reduced variants of the examples."""
        if self._example_batches:
            self._example_batches[0] = [*calls, *self.examples[: len(self.examples) // 2]]

    def take_examples(self) -> list[Call]:
        """Remove and return the next batch of examples, unless a call is already accepted."""
        return self._example_batches.pop(0) if self._example_batches and not self.seeds else []

    def generate_candidate(self, source: Source) -> Candidate:
        """Generate a candidate without changing the corpus, so that any `source` can be used."""
        if self.declared_search and source.chance(0.5 if self.seeds else 0.8):
            return self.declared_search.generate_candidate(source, self._weighted_sites)
        if self._has_segments and source.chance(0.15 if self.seeds else 0.25):
            return self._generate_coherent_candidate(source)
        if self._weighted_sites and not self.seeds and source.chance(0.6):
            return self._generate_directed_candidate(source)
        percentile = 5 * source.integer(0, 19)
        if self.seeds and percentile < 70:
            return self._mutate_seed(source)
        if self.seeds and self._rejected_mutations and percentile < 85:
            return self._repair_candidate(source, *source.choice(self._rejected_mutations))
        if self._weighted_sites and percentile < (95 if self.seeds else 80):
            site = source.choice(self._weighted_sites)
            return self._repair_candidate(source, *source.choice(site.rejected))
        return Candidate(generate_call(source, self.operator, self.mutator.dictionary))

    def _generate_coherent_candidate(self, source: Source) -> Candidate:
        repair, dictionary = self._directed_repair, self.mutator.dictionary
        call = generate_coherent_call(source, self.operator, dictionary, repair.known_ranks)
        return Candidate(repair.apply_known_checks(source, call), is_coherent=True)

    def _generate_directed_candidate(self, source: Source) -> Candidate:
        """Generate a candidate that passes the checks that error messages have stated so far."""
        repair = self._directed_repair
        if source.chance(0.1):
            return self._generate_coherent_candidate(source)
        if source.chance(0.2):
            generate = source.choice((generate_call, generate_uniform_call))
            call = generate(source, self.operator, self.mutator.dictionary)
            return Candidate(repair.apply_known_checks(source, call))
        if self._has_segments and self._rejected_coherent_calls and source.chance(0.6):
            rejected, hints = source.choice(self._rejected_coherent_calls)
        else:
            rejected, hints = source.choice(source.choice(self._weighted_sites).rejected)
        call = repair.apply_known_checks(source, rejected.call)
        if source.chance(0.4):
            marked = repair.mark_suspects(source, call, hints.message)
            if marked is not call:
                return Candidate(marked, is_probe=True)
        if call == rejected.call or source.chance(0.3):
            repaired = repair.repair_call(source, call, hints.message)
            if repaired is call or source.chance(0.2):
                for _ in source.repeat(3, 0.25, min_count=1):
                    repaired = self.mutator.repair_call(source, repaired, hints)
                repaired = repair.apply_known_checks(source, repaired)
            call = repaired
        return Candidate(call, None, rejected.site_key, is_coherent=rejected.is_coherent)

    def _mutate_seed(self, source: Source) -> Candidate:
        if self._round_count < _WARM_UP_ROUND_COUNT:
            parent = source.choice(self.seeds[:_TOP_SEED_COUNT])
            call = self.mutator.diversify_call(source, parent)
        else:
            seeds = self.seeds[:_TOP_SEED_COUNT] if source.chance(0.5) else self.seeds
            parent = source.choice(seeds)
            call = self.mutator.mutate_call(source, parent)
        if source.chance(0.25):
            call = self.mutator.mutate_call(source, call)
        return Candidate(call.reseed_fills(1) if source.chance(0.3) else call, parent)

    def _repair_candidate(
        self, source: Source, rejected: Candidate, hints: ErrorHints
    ) -> Candidate:
        call = rejected.call
        if not (self.seeds or self.operator.needs_contiguous_inputs) and source.chance(0.03):
            # No other mutation is added, so that a layout is kept only if it passes the check.
            call = self.mutator.mutate_layout(source, call, hints)
            return Candidate(call, None, rejected.site_key, requires_progress=True)
        if rejected.parent and source.chance(0.6):
            call = propagate_change(source, call, rejected.parent)
        if call is rejected.call:
            for _ in source.repeat(3, 0.25, min_count=1):
                call = self.mutator.repair_call(source, call, hints)
        return Candidate(call, rejected.parent, rejected.site_key)

    def is_within_budget(self, call: Call) -> bool:
        numel, work = estimate_cost(call)
        accepted_work = self._max_accepted_work
        if self.declared_search and numel > max(MAX_DECLARED_ELEMENTS, self._max_example_numel):
            return False
        if not self.seeds:
            return work <= max(self._work_limit, accepted_work) and numel <= MAX_ELEMENTS
        budget = min(self._work_limit, max(_INITIAL_WORK, _WORK_GROWTH_FACTOR * accepted_work))
        return work <= budget and numel <= max(MAX_ELEMENTS, accepted_work // 2)

    def reduce_budget(self, call: Call) -> None:
        """Limit later candidates to half the work of `call`."""
        _, work = estimate_cost(call)
        self._work_limit = max(min(self._work_limit, work // 2), _MAX_SMALL_ELEMENTS)

    def add_feedback(self, results: Iterable[tuple[Candidate, CallFeedback]]) -> None:
        """Update the corpus with the `results` of one round."""
        for candidate, feedback in results:
            self.mutator.dictionary.add_constants(feedback.constants)
            if feedback.error_message is None:
                self._record_acceptance(candidate, feedback)
            else:
                self._record_rejection(candidate, feedback, feedback.error_message)
        if self.seeds:
            ends_warm_up = self.declared_search or score_call(self.seeds[0]) >= _SUFFICIENT_SCORE
            self._round_count += _WARM_UP_ROUND_COUNT if ends_warm_up else 1
            if self._round_count >= _WARM_UP_ROUND_COUNT:
                self._queue_edge_cases()
        self._weighted_sites = weight_sites(self.rejection_sites.values())

    def _record_acceptance(self, candidate: Candidate, feedback: CallFeedback) -> None:
        call = candidate.call
        if feedback.is_expensive and self.seeds:
            self.reduce_budget(call)
            return
        if not has_no_empty_tensor(call):
            return  # an empty tensor passes most checks, so it says little about the constraints
        if self.declared_search:
            self.declared_search.record_acceptance(candidate)
        numel, work = estimate_cost(call)
        self._max_accepted_work = max(self._max_accepted_work, work)
        if candidate.parent:
            self._record_size_step(candidate.parent, call)
        if numel <= _MAX_SMALL_ELEMENTS and not has_extreme_values(call):
            if self.declared_search:
                self._queue_calls(self.declared_search.list_mode_edges(call), call)
            elif self._round_count >= _WARM_UP_ROUND_COUNT:
                self._record_mode(call, feedback.path_hash)
            features = compute_coverage_features(call) | {feedback.path_hash}
            is_best = not self.seeds or score_call(call) > score_call(self.seeds[0])
            if is_best or not features <= self._covered_features:
                self._covered_features |= features
                self._add_seed(call)
        elif all(2 * numel <= estimate_cost(seed)[0] for seed in self.seeds):
            self._add_seed(call)  # a large example may need several mutations to become small

    def _add_seed(self, call: Call) -> None:
        insort(self.seeds, call, key=lambda seed: -score_call(seed))
        del self.seeds[_MAX_SEEDS:]
        self._has_new_arguments |= not _get_argument_groups(call) <= self._enumerated_names

    def retain_calls(self, predicate: Callable[[Call], bool]) -> list[Call]:
        """Remove and return the seeds that do not meet `predicate`, which have proved invalid."""
        removed = [seed for seed in self.seeds if not predicate(seed)]
        if removed:
            self.seeds = [seed for seed in self.seeds if predicate(seed)]
            self._covered_features = set().union(*map(compute_coverage_features, self.seeds))
            self._enumerated_names, self._has_new_arguments = set(), True
        return removed

    def _queue_calls(self, calls: Iterable[Call], parent: Call) -> None:
        self.pending_candidates += [Candidate(call, parent) for call in calls]

    def _queue_edge_cases(self) -> None:
        if self._has_new_arguments:
            for seed in self.seeds:
                self._queue_argument_edge_cases(seed)
            self._has_new_arguments = False
        for step in self._unscaled_steps:
            applicable = (seed for seed in self.seeds if step.keys() <= get_integers(seed).keys())
            seed = next(applicable, self.seeds[0])
            self._queue_calls(self.mutator.list_scaled_calls(seed, step), seed)
        self._unscaled_steps = []

    def _queue_argument_edge_cases(self, seed: Call) -> None:
        """Queue the edge cases of each tensor that `seed` is the first to pass.

        Those of the non-tensor arguments are queued again, since they may matter only with it.
        """
        new_names = _get_argument_groups(seed) - self._enumerated_names
        if new_names:
            self._enumerated_names |= new_names
            names = [
                parameter.name
                for parameter in self.operator.parameters
                if parameter.name in new_names or parameter.kind != "Tensor"
            ]
            if self.declared_search:
                self._queue_calls(list_declared_edges(self.operator, seed, names), seed)
            else:
                self._queue_calls(self.mutator.list_edge_cases(seed, names), seed)

    def _record_mode(self, call: Call, path_hash: int) -> None:
        """Queue edge sizes for `call` if its code path, flags or strings are new."""
        options = [
            (slot, atom)
            for slot, atom in call.iterate_atoms()
            if isinstance(atom, bool | str) and atom
        ]
        mode = (path_hash, *options)
        if mode in self._modes or len(self._modes) >= _MAX_MODES:
            return
        self._modes.add(mode)
        for step in self.mutator.steps[:4]:
            self._queue_calls(self.mutator.list_scaled_calls(call, step, (1, 0, 37)), call)
        # Also set each size to 1 directly, since no step may be known for the ranks of `call`.
        sizes = {
            position: size for position, size in get_integers(call).items() if position[1] >= 0
        }
        for size in set(sizes.values()):
            changes = {position: 1 for position in sizes if sizes[position] == size}
            self.pending_candidates.append(Candidate(replace_integers(call, changes), call))

    def _record_size_step(self, parent: Call, call: Call) -> None:
        """Record which integers changed together between the accepted `parent` and `call`."""
        old, new = get_integers(parent), get_integers(call)
        if old.keys() != new.keys():
            return
        steps = self.mutator.steps
        deltas = {
            position: new[position] - old[position]
            for position in new
            if new[position] != old[position]
        }
        if not any(axis >= 0 for _, axis in deltas) or len(steps) >= _MAX_STEPS:
            return
        divisor = gcd(*deltas.values())
        if next(iter(deltas.values())) < 0:
            divisor = -divisor
        step = {position: delta // divisor for position, delta in deltas.items()}
        if step not in steps and min(step.values()) > 0:
            steps.append(step)
            if len(steps) <= _MAX_SCALED_STEPS:
                self._unscaled_steps.append(step)

    def _record_rejection(self, candidate: Candidate, feedback: CallFeedback, message: str) -> None:
        call, dictionary = candidate.call, self.mutator.dictionary
        if self.declared_search:
            self.declared_search.rejection_count += 1
        if self.rejection_sites and not has_no_empty_tensor(call):
            return  # an empty tensor may pass many checks, and be no nearer to a valid call
        hints = parse_error_hints(message)
        if not self.seeds or self._has_segments:
            self._directed_repair.record_rejection(call, hints.message)
        if candidate.is_probe:
            return
        template = hints.template
        for _, atom in call.iterate_atoms():
            if isinstance(atom, str) and atom:
                template = " ".join([word for word in template.split() if word != atom])
                if atom in hints.words:  # such a message often ends with the valid strings
                    dictionary.add_constants(hints.words[-8:])
        key = feedback.path_hash, template
        if key not in self.rejection_sites:
            if len(self.rejection_sites) >= _MAX_REJECTION_SITES:
                return
            self.rejection_sites[key] = RejectionSite(
                feedback.instruction_count, [], 0, hints.message
            )
            dictionary.add_constants(hints.dtypes)
        site = self.rejection_sites[key]
        site.hit_count += 1
        self._has_varied_errors |= hints.message != site.example_message
        rejected = replace(candidate, site_key=key, requires_progress=False), hints
        if candidate.is_coherent:
            self._rejected_coherent_calls.append(rejected)
        has_progressed = candidate.site_key != key
        # Some candidates are kept without progress, because a check may need several changes.
        is_sampled = site.hit_count % 4 == 0 and not candidate.requires_progress
        if not site.rejected or has_progressed or is_sampled:
            site.add_candidate(rejected)
        if candidate.parent and has_progressed:
            self._rejected_mutations.append(rejected)


def _get_argument_groups(call: Call) -> set[str]:
    return {_NON_TENSOR_ARGUMENTS, *(name for name, _ in call.operands)}


def has_no_empty_tensor(call: Call) -> bool:
    return all(operand.numel for operand in call.operands.values())


def compute_structure_key(call: Call) -> bytes:
    """Compute a key that is equal for calls that differ only in the seeds of their fills."""
    return _FILL_SEED.sub(b"", encode_json(call))
