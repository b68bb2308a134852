"""The feedback-guided search for calls that an operator accepts, as the cases of `ops.survives`."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from math import inf
from time import perf_counter, time
from typing import Any

from msgspec.structs import replace

from opconform.conformance.ops.campaign import OperatorCampaign
from opconform.conformance.ops.candidate_generator import GENERATION_SIZE, CandidateGenerator
from opconform.conformance.ops.device_limits import find_device_limit, needs_missing_kernel
from opconform.conformance.ops.requests import ProbeCalls, ProbeResult
from opconform.conformance.ops.rules.survives import ACCEPTED, REJECTED, SurvivalCase
from opconform.conformance.ops.search_round import SearchRound
from opconform.conformance.ops.selection import MISUSES_MEMORY
from opconform.conformance.ops.validity import INVALID, Screening
from opconform.fuzz.cases import encode_json
from opconform.fuzz.engine.campaign import CaseResult, StopReason
from opconform.fuzz.engine.list_provider import ListProvider
from opconform.fuzz.engine.statistics import RunStatistics
from opconform.fuzz.operators.avoidance import list_enlarged_calls
from opconform.fuzz.operators.calls import Call, OperatorSchema, Slot
from opconform.fuzz.operators.corpus import (
    CallFeedback,
    Candidate,
    Corpus,
    has_no_empty_tensor,
)
from opconform.fuzz.operators.dictionary import SUPPORTED_KINDS
from opconform.fuzz.operators.integers import estimate_cost
from opconform.fuzz.outcomes import Discarded, Failed, Passed
from opconform.fuzz.workers.fork_server import TimeoutPolicy
from opconform.fuzz.workers.requests import WorkerRequest
from opconform.fuzz.workers.time_budget import DeadlineError
from opconform.fuzz.workers.worker import Worker
from opconform.reports.formatting import format_count

NON_EMPTY = "accepted with no empty tensor"
VALID = "valid"
"""The label of an accepted call with no empty tensor, no memory error and no other invalidity."""
WARM_TIMEOUT_MULTIPLIER = 10
# An operator that has not returned a result yet may be compiling itself.
_COLD_TIMEOUT_MULTIPLIER = 60
_MAX_CANDIDATES_UNTIL_ACCEPTED = 40_000
_MAX_CPU_SECONDS_UNTIL_ACCEPTED = 60
_CANDIDATES_PER_CALL = 25
_MIN_CANDIDATES = 1250
_MAX_HISTORY_LENGTH = 2000
_MAX_ABORTED_CALLS = 3
_MIN_CALLS_AT_ANY_COST = 3
_MAX_CHEAP_WORK = 4096
_SLOW_CALL_FACTOR = 10
_MAX_RESTARTS_PER_ROUND = 240
_MAX_POSTPONED_CRASHES = 16
_MAX_POSTPONED_CALLS = 100
_CALLS_PER_IDLE_CALL = 10
_MIN_SAMPLE_SIZE = 8
_UNSCREENED = "the time limit was reached"
_POSTPONED = "the call crashed before any constraint could be tested"


class InputSearch(ListProvider):
    """A case provider that generates calls from the corpus, and adds their outcomes to it."""

    def __init__(
        self, campaign: OperatorCampaign, corpus: Corpus, saved_calls: Sequence[Call]
    ) -> None:
        super().__init__(campaign, campaign.is_avoided)
        self.round = SearchRound()
        self.shortfall = ""
        """Why a round has ended with fewer calls than were requested."""
        self._campaign, self._corpus, self._validator = campaign, corpus, campaign.validator
        self.generator = CandidateGenerator(campaign, corpus, saved_calls)
        self._screenings: dict[int, Screening] = {}
        """By the index of each accepted candidate of the generation."""
        self._evidence_count = self._idle_call_count = 0
        self._has_suspect_seeds = False
        self._history: deque[SurvivalCase] = deque(maxlen=_MAX_HISTORY_LENGTH)
        self._candidates: list[Candidate] = []
        self._feedback: list[tuple[Candidate, CallFeedback]] = []
        self._has_accepted = self._is_generation_open = self._is_in_edge_cases = False
        # `run_round` sets these.
        self._worker: Worker
        self._call_count = self._candidate_budget = 0
        self._deadline = inf
        self._timeout_policy = TimeoutPolicy()
        self._cpu_seconds, self._min_cpu_seconds = 0.0, inf

    @property
    def is_exercised(self) -> bool:
        """Whether the operator has accepted a call with no empty tensor."""
        return bool(self._corpus.seeds)

    @property
    def accepted_examples(self) -> list[Call]:
        examples = {encode_json(call): call for call in self._corpus.examples}
        return [call for key, call in examples.items() if key in self.round.path_hashes]

    def run_round(self, worker: Worker, call_count: int, deadline: float) -> SearchRound:
        """Search until `call_count` new calls are accepted, or such calls prove too rare."""
        self.round, self._is_in_edge_cases, self._feedback = SearchRound(), False, []
        self._worker, self._timeout_policy = worker, worker.timeout_policy
        self._call_count, self._deadline = call_count, deadline
        is_supported = not _find_unsupported_reason(self._corpus.operator)
        self._candidate_budget = _MAX_CANDIDATES_UNTIL_ACCEPTED if is_supported else 0
        self._history.clear()
        self.set_cases([])
        stop_reason = self._campaign.run(worker, self)
        self._finish_generation()
        if self._has_accepted:
            self._set_timeout_multiplier(WARM_TIMEOUT_MULTIPLIER)
        self._explain_remaining_failures()
        # The duration of calls decides which are checked, and never how many.
        accepted = self.round.accepted
        accepted += self.round.slow_calls[: call_count - len(accepted)]
        if len(accepted) < call_count and not (
            self._campaign.settings.time_limit or self.shortfall
        ):
            cause = "the search found no others"
            if stop_reason is StopReason.TOO_MANY_CRASHES or self._has_reached_restart_limit:
                cause = "too many calls ended their process"
            share = f"{len(accepted):,} of {format_count(call_count, 'call')}"
            self.shortfall = f"only {share} were checked: {cause}"
        return self.round

    def _explain_remaining_failures(self) -> None:
        """Try again to explain the round's failures, now that more valid calls are known."""
        self._validator.learner.renew_attempts()
        with suppress(DeadlineError):
            for call in self.round.suspects:
                self._validator.explain_failure(self._worker, call)
        statistics = RunStatistics()
        for result in self.round.postponed_crashes:
            statistics.discarded[_POSTPONED] -= 1
            with self._campaign.keep_failure(self._worker, result.case, result.outcome):
                self._campaign.count_result(self._worker, statistics, result)
        self._findings.add_statistics(statistics)
        self._findings.statistics.discarded += Counter()  # this removes a count of 0
        self.remove_invalid_calls()

    def remove_invalid_calls(self) -> None:
        """Remove the calls that have proved invalid from the round and from the corpus."""
        validator, corpus, calls = self._validator, self._corpus, self.round
        if self._has_suspect_seeds and validator.learner.sample:
            corpus.retain_calls(lambda seed: seed not in calls.suspects)
            self._has_suspect_seeds = False
        if self._evidence_count == validator.evidence_count:
            return
        self._evidence_count = validator.evidence_count
        is_invalid = validator.is_known_invalid
        # Constraints are applied to candidates, so the former seeds may yield valid calls.
        corpus.pending_candidates += map(
            Candidate, corpus.retain_calls(lambda seed: not is_invalid(seed))
        )
        if count := calls.remove_calls(is_invalid):
            self._findings.add_statistics(RunStatistics(pass_counts={(VALID,): -count}))

    @property
    def _has_reached_restart_limit(self) -> bool:
        return self.round.restart_count > _MAX_RESTARTS_PER_ROUND

    def get_next_index(self) -> int | None:
        while (index := super().get_next_index()) is None:
            self._finish_generation()
            if self._is_in_edge_cases:
                return None
            if not self._is_round_complete():
                self._start_generation()
            elif self._corpus.operator.has_planned_outputs:
                self._start_edge_cases()
            else:
                return None
        return index

    def _is_round_complete(self) -> bool:
        is_slow = self._cpu_seconds > _MAX_CPU_SECONDS_UNTIL_ACCEPTED
        return (
            self._candidate_budget <= 0
            or len(self.round.accepted) >= self._call_count
            or time() >= self._deadline
            or self._has_reached_restart_limit
            or self._corpus.is_stalled
            or (not self.is_exercised and (is_slow or needs_missing_kernel(self._corpus)))
        )

    def _start_generation(self) -> None:
        start_time, statistics = perf_counter(), RunStatistics()
        self._candidates = list(self.generator.generate_candidates(statistics))
        self.set_cases([SurvivalCase(candidate.call) for candidate in self._candidates])
        self._is_generation_open = True
        statistics.seconds = perf_counter() - start_time
        self._findings.add_statistics(statistics)

    def _start_edge_cases(self) -> None:
        self._candidates = self.generator.list_edge_candidates(self.round.accepted)
        self.set_cases([SurvivalCase(candidate.call) for candidate in self._candidates])
        self._is_in_edge_cases = True

    def _finish_generation(self) -> None:
        """Give the corpus the feedback on the generation, and charge it to the budget."""
        if not self._is_generation_open:
            return
        start_time = perf_counter()
        self._corpus.add_feedback(self._feedback)
        self._feedback, self._is_generation_open = [], False
        self.remove_invalid_calls()
        if self.is_exercised:
            budget = max(_CANDIDATES_PER_CALL * self._call_count, _MIN_CANDIDATES)
            self._candidate_budget = min(self._candidate_budget, budget)
        self._candidate_budget -= GENERATION_SIZE
        self._findings.add_statistics(RunStatistics(seconds=perf_counter() - start_time))

    def _create_request(self, cases: list[SurvivalCase]) -> WorkerRequest[Any]:
        is_cold = not self._has_accepted
        self._set_timeout_multiplier(
            _COLD_TIMEOUT_MULTIPLIER if is_cold else WARM_TIMEOUT_MULTIPLIER
        )
        return ProbeCalls([case.call for case in cases], stops_when_accepted=is_cold)

    def _set_timeout_multiplier(self, multiplier: int) -> None:
        if not self._timeout_policy.has_hung:
            self._timeout_policy.multiplier = multiplier

    def read_reply(self, reply: Iterable[Any]) -> Iterator[CaseResult]:
        probes = list(reply)
        accepted = {
            index: probe
            for index, probe in zip(self._batch_indices, probes, strict=False)
            if isinstance(probe, ProbeResult) and probe.is_accepted
        }
        calls = [self._cases[index].call for index in accepted]
        screenings = [Screening(_UNSCREENED)] * len(calls)
        with suppress(DeadlineError):  # the failures in `reply` must still be counted
            screenings = self._validator.screen_calls(self._worker, calls)
            valid_calls = [
                call
                for call, probe, screening in zip(calls, accepted.values(), screenings, strict=True)
                if screening == Screening() and not probe.has_no_output
            ]
            self._validator.add_valid_calls(self._worker, valid_calls)
        self._screenings = dict(zip(accepted, screenings, strict=True))
        return super().read_reply(probes)

    def _add_rejection(self, index: int, message: str) -> None:
        """Steer the search away from the candidate at `index`, as a rejection would."""
        self._feedback.append((self._candidates[index], CallFeedback(message)))

    def _convert_reply(self, index: int, reply: ProbeResult | Failed) -> CaseResult | None:
        if isinstance(reply, Failed):
            return self._convert_crash(index, reply)
        case, feedback = self._cases[index], reply.feedback
        if reply.has_lost_device:
            self._count_restart()
            self.generator.lost_device_count += 1
        self._cpu_seconds += reply.cpu_seconds
        self._history.append(case)
        if reply.rejection:
            self.round.add_rejected_call(case.call, self._candidates[index].parent, reply.rejection)
            self._feedback.append((self._candidates[index], feedback))
            return CaseResult(case, reply.failure or Passed((REJECTED,)))
        self._has_accepted = True
        invalidity, is_suspect, accessed_slot, has_failed = self._screenings[index]
        if invalidity or self._validator.is_known_invalid(case.call):
            self._add_rejection(index, invalidity or INVALID)
            outcome = Discarded(INVALID) if has_failed else Passed((INVALID,))
            return None if invalidity == _UNSCREENED else CaseResult(case, outcome)
        if self._is_in_edge_cases:
            is_cheap = not (reply.has_large_result or reply.is_slow)
            if is_suspect or is_cheap:
                (self.round.suspects if is_suspect else self.round.edge_calls).append(case.call)
            return CaseResult(case, Passed((ACCEPTED,)))
        if is_suspect and self._set_aside_suspect(index, accessed_slot):
            return CaseResult(case, Passed((ACCEPTED,)))
        if reply.has_no_output and self._set_aside_idle_call(case.call, reply):
            return CaseResult(case, Passed((ACCEPTED,)))
        self._min_cpu_seconds = min(self._min_cpu_seconds, reply.cpu_seconds)
        is_slow = reply.is_slow and reply.cpu_seconds > _SLOW_CALL_FACTOR * self._min_cpu_seconds
        feedback = replace(feedback, is_expensive=is_slow or reply.has_large_result)
        self._has_suspect_seeds |= is_suspect
        self._feedback.append((self._candidates[index], feedback))
        if is_suspect:
            self.round.suspects.append(case.call)
        if not self._add_accepted_call(case.call, reply, is_slow):
            return None
        labels = [ACCEPTED]
        if has_no_empty_tensor(case.call):
            labels.append(NON_EMPTY)
            if not is_suspect:
                labels.append(VALID)
                self.round.counted_calls.append(case.call)
        return CaseResult(case, Passed(tuple(labels)))

    def _set_aside_idle_call(self, call: Call, probe: ProbeResult) -> bool:
        """Keep a `call` with only empty results out of the corpus, unless all calls are such.

        It passes most checks, as one with an empty tensor does. A few are still checked.
        """
        if not has_no_empty_tensor(call) or call in self._corpus.examples:
            return False
        self._idle_call_count += 1
        if self._idle_call_count > _MAX_POSTPONED_CALLS and not self._validator.learner.sample:
            return False
        if self._idle_call_count * _CALLS_PER_IDLE_CALL <= self._call_count:
            self._add_accepted_call(call, probe, is_slow=False)
        return True

    def _set_aside_suspect(self, index: int, accessed_slot: Slot | None) -> bool:
        """Leave a call with a memory error to `ops.memory`, unless all calls seem to have one."""
        suspects, call = self.round.suspects, self._cases[index].call
        has_clean_calls = bool(self._validator.learner.sample)
        has_searched = len(suspects) >= _MAX_POSTPONED_CALLS or self.is_exercised
        if call in self._corpus.examples or (has_searched and not has_clean_calls):
            return False
        if len(suspects) < max(self._call_count, _MAX_POSTPONED_CALLS):
            suspects.append(call)
        self._add_rejection(index, MISUSES_MEMORY)
        if not has_clean_calls:
            self.generator.failure_count += 1
        if accessed_slot and not has_clean_calls:
            self._corpus.pending_candidates += map(
                Candidate, list_enlarged_calls(call, accessed_slot)
            )
        return True

    def _add_accepted_call(self, call: Call, probe: ProbeResult, is_slow: bool) -> bool:
        """Add `call` to the round, and return False if the round already has enough."""
        accepted, is_example = self.round.accepted, call in self._corpus.examples
        if len(accepted) >= self._call_count and not is_example:
            return False
        self.round.path_hashes[encode_json(call)] = probe.feedback.path_hash
        if probe.has_resized_argument:
            self.round.resizing_calls.add(encode_json(call))
        is_expensive = probe.has_large_result or (
            is_slow and estimate_cost(call)[1] > _MAX_CHEAP_WORK
        )
        if not is_expensive or is_example or len(accepted) < _MIN_CALLS_AT_ANY_COST:
            accepted.append(call)
        elif not probe.has_large_result:
            self.round.slow_calls.append(call)
        return True

    def _convert_crash(self, index: int, failure: Failed) -> CaseResult:
        case, history = self._cases[index], list(self._history)
        if not failure.is_caught:
            self._count_restart()
            self._history.clear()
            if failure.is_abort and len(self.round.aborted) < _MAX_ABORTED_CALLS:
                self.round.aborted.append(case.call)
        self._add_rejection(index, failure.actual)
        result = CaseResult(case, failure, get_history=history.copy)
        # Once a crash is reported, calls like it are avoided, which an exercised search needs.
        is_early = len(self._validator.learner.sample) < _MIN_SAMPLE_SIZE and not (
            self.is_exercised and len(self.round.postponed_crashes) >= _MAX_POSTPONED_CRASHES
        )
        is_early &= not self._corpus.operator.has_planned_outputs
        if not is_early or failure.kind == "hang" or failure.exceeded_memory_limit:
            return result
        with suppress(DeadlineError):
            is_explained = self._validator.explain_failure(self._worker, case.call, failure)
            if is_explained and not self._campaign.failure_filter.takes_invalid_calls:
                return CaseResult(case, Discarded(INVALID))
        self.round.postponed_crashes.append(result)
        return CaseResult(case, Discarded(_POSTPONED))

    def _count_restart(self) -> None:
        self.generator.failure_count += 1
        self.round.restart_count += 1

    def find_backend_limit(self) -> str:
        """Return the message of a call that only this backend could not run."""
        return find_device_limit(self._corpus)

    def explain_no_accepted_call(self) -> str:
        """Return why the operator has accepted no call, and what the user can do."""
        if reason := _find_unsupported_reason(self._corpus.operator):
            return reason
        reached = self._findings.statistics.reached
        calls = format_count(reached[REJECTED] + reached[ACCEPTED], "call")
        exception = " but those with an empty tensor" if reached[ACCEPTED] else ""
        sites = sorted(self._corpus.rejection_sites.values(), key=lambda site: -site.hit_count)
        errors = [f"\n{site.hit_count:,} times: {site.example_message[:200]}" for site in sites[:3]]
        return (
            f"it accepted none of {calls}{exception}. Write one that it accepts in a Python file, "
            f"and add --examples FILE. Its most common errors:{''.join(errors)}"
        )


def _find_unsupported_reason(operator: OperatorSchema) -> str:
    """Return why no call of `operator` can be accepted, or an empty string."""
    for parameter in operator.parameters:
        is_required = not (parameter.is_optional or parameter.has_default)
        if is_required and parameter.kind not in SUPPORTED_KINDS:
            return (
                f"no value of type {parameter.kind} can be made for its argument {parameter.name}"
            )
    return operator.unsupported_reason
