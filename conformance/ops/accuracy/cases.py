"""What the cases of `ops.reference` and `ops.precision` share."""

from collections.abc import Iterator
from time import process_time
from typing import Self

import numpy as np
from msgspec.structs import replace

from opconform.conformance.ops.accuracy.evaluation import (
    DIFFERENTIABLE_DTYPES,
    UPSTREAM,
    Evaluation,
    Evaluator,
    InputValues,
    OutputKey,
    get_input_values,
    list_upstream_operands,
    remove_upstream,
)
from opconform.conformance.ops.accuracy.experiment import AccuracyExperiment, Mismatch
from opconform.conformance.ops.accuracy.tolerance import MIN_EPSILON, NOISE_FACTOR
from opconform.conformance.ops.buffers import build_inputs
from opconform.conformance.ops.contract import ExecutionConfig, OperatorBackend
from opconform.conformance.ops.experiments import get_double_values, get_inexact_operands
from opconform.fuzz.operators.calls import Call, Fill, Slot
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.rule import InapplicableError, UnexercisedError

ZEROS_PASS = "an output of zeros would pass"
NOT_RECURRING = "the difference does not recur with other values"
_RETRY_COUNT = 3
PROBE_RATIO = 8
"""The ratio of the sizes of consecutive probes, and of the call's size to the last probe's."""
_MAX_SECONDS = 0.16
_MAX_INTERPRETED_SECONDS = 0.4
_MIN_SECONDS = 1e-4


class AccuracyCase(OperatorCase, frozen=True):
    constants: tuple[str, ...] = ()
    """The arguments that the settings say have no gradient."""
    upstream: Fill = Fill(seed=500)
    """The values of the upstream gradients."""
    probes: tuple[Call, ...] = ()
    """The call at smaller sizes, in increasing order, whose cost predicts that of `call`."""

    def create_experiment(self, backend: OperatorBackend) -> AccuracyExperiment:
        """Run the forward passes of the operator and of the more precise computation."""
        raise NotImplementedError

    def list_keys(self, experiment: AccuracyExperiment) -> list[OutputKey]:
        """Return the outputs to compare."""
        return experiment.list_comparable_keys()

    def list_simpler_options(self) -> list[Self]:
        return [replace(self, probes=())] if self.probes else []

    def require_affordable(self, backend: OperatorBackend, *operators: str) -> None:
        """Skip the case if one of `operators` is slow for `probes`, as a quadratic one is."""
        is_interpreted = backend.get_schema(self.call.operator).is_interpreted
        max_seconds = _MAX_INTERPRETED_SECONDS if is_interpreted else _MAX_SECONDS
        for operator in operators:
            durations: list[float] = []
            for probe in self.probes:
                call = Call(operator, probe.arguments)
                durations.append(self._measure_seconds(backend, call))
                # A first call includes set-up.
                if len(durations) == 1 or _predict_seconds(durations) > max_seconds:
                    durations[-1] = self._measure_seconds(backend, call)
                if _predict_seconds(durations) > max_seconds:
                    raise InapplicableError("a call of this size is too expensive")

    def _measure_seconds(self, backend: OperatorBackend, call: Call) -> float:
        """Return the processor time of the forward and the backward pass of `call`."""
        start_time = process_time()
        evaluator = Evaluator(backend, call, self._list_gradient_slots(backend))
        evaluation = evaluator.evaluate({})
        evaluator.add_gradients(evaluation, self._build_upstream(evaluation))
        return process_time() - start_time

    def _build_upstream(self, evaluation: Evaluation) -> InputValues:
        operands = list_upstream_operands(evaluation.execution, self.upstream)
        return {(UPSTREAM, index): get_double_values(operand) for index, operand in operands}

    def run_kernel(
        self, backend: OperatorBackend, poison: int = 0
    ) -> tuple[Evaluator, InputValues, Evaluation]:
        """Run the forward pass of the operator. Return its evaluator, inputs and outputs."""
        kernel = Evaluator(backend, self.call, self._list_gradient_slots(backend), poison)
        values = get_input_values(self.call)
        actual = kernel.evaluate(values)
        if actual.execution.rejection:
            raise InapplicableError("it rejects the call")
        if any(result.is_too_large for result in actual.execution.results):
            raise InapplicableError("a result is too large to compare")
        return kernel, values, actual

    def _list_gradient_slots(self, backend: OperatorBackend) -> tuple[Slot, ...]:
        operator = backend.get_schema(self.call.operator)
        return tuple(
            slot
            for slot, operand in self.call.operands.items()
            if operand.dtype in DIFFERENTIABLE_DTYPES
            and slot[0] not in self.constants
            and not operator.get_parameter(slot[0]).is_written
            and hasattr(backend, "differentiate")
        )

    def add_gradients(self, experiment: AccuracyExperiment) -> None:
        """Run the backward passes of `experiment`, for the kernel's differentiable results."""
        actual, expected = experiment.actual, experiment.expected
        upstream = remove_upstream(
            self._build_upstream(actual), range(len(expected.execution.results))
        )
        values: InputValues = {**experiment.values, **upstream}
        experiment.kernel.add_gradients(actual, values)
        values = remove_upstream(values, actual.differentiable_results)
        experiment.precise.add_gradients(expected, values)
        if expected.differentiable_results == actual.differentiable_results:
            experiment.values = values
        else:
            expected.outputs = {
                key: output for key, output in expected.outputs.items() if key.role != "gradient"
            }

    def find_mismatch(self, experiment: AccuracyExperiment) -> Mismatch | None:
        """Compare the outputs of `experiment`, and then its gradients.

        Discard the case if it has mismatches, and none of them is evidence of a fault.
        """
        is_inconclusive = False
        for key in self._iterate_keys(experiment):
            if mismatch := experiment.find_mismatch(key):
                require_no_randomness(experiment)
                if mismatch.is_conclusive or self._is_recurring(experiment, mismatch):
                    return mismatch
                is_inconclusive = True
        if is_inconclusive:
            raise UnexercisedError(NOT_RECURRING)
        return None

    def _iterate_keys(self, experiment: AccuracyExperiment) -> Iterator[OutputKey]:
        yield from self.list_keys(experiment)
        self.add_gradients(experiment)
        yield from (key for key in self.list_keys(experiment) if key.role == "gradient")

    def _is_recurring(self, experiment: AccuracyExperiment, mismatch: Mismatch) -> bool:
        """Return whether the output of `mismatch` is wrong for most other values too."""
        call, key, epsilon = self.call, mismatch.key, experiment.get_epsilon()
        operands = get_inexact_operands(call)
        if epsilon > MIN_EPSILON and mismatch.error < NOISE_FACTOR * epsilon:
            # In saturation, an intermediate near 1 that is rounded has an error of this size.
            call = call.with_atoms(
                {
                    slot: replace(operand, fill=Fill(seed=operand.fill.seed))
                    for slot, operand in operands.items()
                    if max(-operand.fill.low, operand.fill.high) > Fill().high
                }
            )
        dtypes = {operand.dtype for operand in operands.values()}
        outcomes = []
        for step in range(1, _RETRY_COUNT + 1):
            case = replace(self, call=call.reseed_fills(step, dtypes))
            try:
                retry = case.create_experiment(experiment.kernel.backend)
            except UnexercisedError:
                continue
            if key.role == "gradient":
                case.add_gradients(retry)
            if key in case.list_keys(retry):
                outcomes.append(retry.find_mismatch(key) is not None)
            if 2 * outcomes.count(True) > _RETRY_COUNT:
                break
        return outcomes.count(True) >= outcomes.count(False)

    def verify(self, backend: OperatorBackend) -> Iterator[str]:
        with np.errstate(all="ignore"):
            experiment = self.check_accuracy(backend)
        yield "results"
        if any(key.role == "gradient" for key in self.list_keys(experiment)):
            yield "gradients"

    def check_accuracy(self, backend: OperatorBackend) -> AccuracyExperiment:
        """Raise the failure or the discard of this case, or else return its experiment."""
        raise NotImplementedError


def _predict_seconds(durations: list[float]) -> float:
    """Return how much longer than the first probe the one after `durations` will take."""
    if len(durations) < 2:
        return 0.0
    previous, last = (seconds - durations[0] for seconds in durations[-2:])
    growth = last / max(previous, durations[0] / PROBE_RATIO, _MIN_SECONDS)
    return last * max(growth, PROBE_RATIO)


def require_no_randomness(experiment: AccuracyExperiment) -> None:
    """Skip the case if either computation of `experiment` draws random numbers."""
    backend, config = experiment.kernel.backend, ExecutionConfig(detects_random=True)
    calls = {call.operator: call for call in (experiment.precise.call, experiment.kernel.call)}
    for call in calls.values():
        if backend.execute_call(call, build_inputs(call), config).used_random_generator:
            raise InapplicableError("it draws random numbers")
