"""Checks that the overlapping steps of a program are linearizable."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, Protocol

from msgspec import Struct
from msgspec.structs import replace

from opconform.conformance.dispatch.checks import ACCEPTED, REFUSED, convert_to_method_call
from opconform.conformance.dispatch.contract import Called, Undo
from opconform.conformance.dispatch.function_checks import (
    REJECTION_OUTCOMES,
    create_unique_prefix,
    find_step_method,
)
from opconform.conformance.dispatch.function_contract import FunctionArguments
from opconform.conformance.dispatch.function_model import (
    CALL_FAILS,
    FOUND,
    NOT_FOUND,
    RegistryModel,
    format_return,
)
from opconform.conformance.dispatch.histories import (
    Explanation,
    History,
    Threads,
    describe_call,
    find_violation,
)
from opconform.conformance.dispatch.interleaving import collect_as_garbage
from opconform.conformance.dispatch.oracle import ReferenceDispatch
from opconform.conformance.dispatch.programs import get_dialect
from opconform.conformance.errors import RefusedError
from opconform.fuzz.generators.dispatch.concurrent_programs import CALL_ARGUMENTS
from opconform.fuzz.generators.dispatch.concurrent_steps import (
    CallHeldStep,
    CollectStep,
    ConcurrentProgram,
    HoldStep,
)
from opconform.fuzz.generators.dispatch.steps import (
    REGISTRATION_STEP_TYPES,
    FindStep,
    ReleaseStep,
    Value,
)
from opconform.fuzz.rule import InapplicableError, MismatchError
from opconform.reference_impl import DispatchDialect

DONE = "done"
"""The outcome of a step that has no result."""
ORDER_MATTERS = "the order matters"
"""The coverage label of a program whose sequential orders have different outcomes."""


class ThreadSafeTarget(Protocol):
    """The members that the `dispatch.concurrent-*` rules need. The wire protocol has none."""

    is_thread_safe: bool
    """Whether several threads may call the runtime and the adapter at once."""

    def hold_operator(self, operator: str) -> Callable[[Sequence[Value]], Called]:
        """Look up `operator`, and return a function that calls it without another lookup."""

    def detach_owner(self, undo: Undo) -> object:
        """Forget `undo`, and return an object whose garbage collection removes its registration."""


class _DispatcherRun:
    """One execution of a dispatcher's steps."""

    def __init__(self, program: ConcurrentProgram, target: Any) -> None:
        self._steps, self._target = program.steps, target
        self._undo_functions: dict[int, Undo] = {}
        self._owners: dict[int, list[object]] = {
            step.registration_number: [] for step in program.steps if type(step) is CollectStep
        }
        self._call_handle: Any = None

    def run_step(self, index: int) -> str:
        step: Any = self._steps[index]
        if type(step) is ReleaseStep:
            if undo := self._undo_functions.pop(step.registration_number, None):
                undo()
            return DONE
        if type(step) is CollectStep:
            collect_as_garbage(self._owners[step.registration_number])
            return DONE
        if type(step) is HoldStep:
            self._call_handle = self._target.hold_operator(step.operator)
            return DONE
        try:
            if type(step) is CallHeldStep:
                result = self._call_handle(CALL_ARGUMENTS)
            else:
                method, arguments = convert_to_method_call(step)
                result = getattr(self._target, method)(*arguments)
        except RefusedError:
            return REFUSED
        if type(step) is FindStep:
            return FOUND if result else NOT_FOUND
        if type(step) not in REGISTRATION_STEP_TYPES:
            return describe_call(result.kernels, result.results is None)
        if index + 1 in self._owners:
            self._owners[index + 1].append(self._target.detach_owner(result))
        else:
            self._undo_functions[index + 1] = result
        return ACCEPTED

    def clean_up(self) -> str:
        self._call_handle = None
        if reset := getattr(self._target, "reset", None):
            reset()
        else:
            for undo in reversed(self._undo_functions.values()):
                undo()
        self._undo_functions.clear()
        return DONE


class _FunctionRun:
    """One execution of a function registry's steps. A step whose method is missing is skipped."""

    def __init__(self, program: ConcurrentProgram, target: Any) -> None:
        self._steps, self._target = program.function_steps, target
        self._prefix = create_unique_prefix()

    def run_step(self, index: int) -> str:
        step = self._steps[index]
        action, name = step.action, self._prefix + step.name
        if not (method := find_step_method(step, self._target)):
            return DONE
        try:
            if action in ("call", "call_held"):
                result = method(name, FunctionArguments(()))
                if result.error is not None:
                    return CALL_FAILS
                return format_return(result.value, get_dialect(self._target))
            if action in ("find", "list"):
                is_found = method(name) if action == "find" else name in method()
                return FOUND if is_found else NOT_FOUND
            method(name, *([step.function] if step.function else []))
        except RefusedError:
            return REJECTION_OUTCOMES.get(action, REFUSED)
        return ACCEPTED

    def clean_up(self) -> str:
        if remove := getattr(self._target, "remove_function", None):
            for step in self._steps:
                with suppress(RefusedError):
                    if step.function:
                        remove(self._prefix + step.name)
        return DONE


def _create_steps(program: ConcurrentProgram, target: Any) -> list[Callable[[], str]]:
    run = (_DispatcherRun if program.steps else _FunctionRun)(program, target)
    step_count = len(program.steps or program.function_steps)
    return [*(partial(run.run_step, index) for index in range(step_count)), run.clean_up]


def _generate_orders(threads: Threads) -> Iterator[tuple[int, ...]]:
    """Yield each merge of `threads` that keeps the order within every thread."""
    if not any(threads):
        yield ()
    for index, thread in enumerate(threads):
        if thread:
            for rest in _generate_orders([*threads[:index], thread[1:], *threads[index + 1 :]]):
                yield thread[0], *rest


@cache
def _get_oracle(dialect: DispatchDialect) -> ReferenceDispatch:
    return ReferenceDispatch(dialect=dialect)


def _predict_dispatcher_outcomes(
    program: ConcurrentProgram, indices: Sequence[int], target: Any
) -> Iterator[dict[int, Sequence[str]]]:
    """Yield the allowed outcomes of each step, when the steps run in the order of `indices`."""
    outcomes = _run_on_reference(program, indices, target)
    held_indices = [index for index in indices if type(program.steps[index]) is CallHeldStep]
    if held_indices:  # a handle may keep its definition alive
        indices = [
            index for index in indices if program.classify_step(index)[0] != "release-definition"
        ]
        other_outcomes = _run_on_reference(program, indices, target)
        for index in held_indices:
            outcomes[index] = tuple(dict.fromkeys((*outcomes[index], *other_outcomes[index])))
    yield outcomes


def _run_on_reference(
    program: ConcurrentProgram, indices: Sequence[int], target: Any
) -> dict[int, Sequence[str]]:
    steps = [
        ReleaseStep(step.registration_number) if type(step) is CollectStep else step
        for step in program.steps
    ]
    run = _DispatcherRun(replace(program, steps=tuple(steps)), _get_oracle(get_dialect(target)))
    outcomes: dict[int, Sequence[str]] = {index: (run.run_step(index),) for index in indices}
    run.clean_up()
    return outcomes


def _predict_function_outcomes(
    program: ConcurrentProgram, indices: Sequence[int], target: Any
) -> Iterator[dict[int, Sequence[str]]]:
    """Yield the allowed outcomes for each way in which a registry may override an unused name."""
    for override_registers in (True, False):
        model = RegistryModel(get_dialect(target))
        outcomes: dict[int, Sequence[str]] = {}
        for index in indices:
            step = program.function_steps[index]
            if not find_step_method(step, target):
                outcomes[index] = (DONE,)
                continue
            step = replace(step, action="find") if step.action == "list" else step
            stack = model.get_stack(step)
            allowed: Sequence[str] = model.list_allowed_outcomes(step, stack)
            if not allowed:
                allowed = (ACCEPTED,) if override_registers else (REFUSED, ACCEPTED)
            if allowed[0] == ACCEPTED:
                model.apply_accepted_step(step, stack)
            outcomes[index] = allowed
        yield outcomes


class ConcurrentCheck(Struct, frozen=True):
    """Checks that each history of `program` has the outcomes of one of `explanations`."""

    program: ConcurrentProgram
    explanations: Sequence[Explanation]

    def verify(self, target: Any) -> list[str]:
        program = self.program
        is_parallel = program.schedule == "parallel"
        is_synchronized = get_dialect(target).calls_are_synchronized
        if is_parallel and not is_synchronized and program.has_call_during_change():
            raise InapplicableError("the dialect does not synchronize calls with changes")
        create_steps = partial(_create_steps, program, target)
        history = find_violation(create_steps, program.threads, program.schedule, self.explanations)
        if history:
            for error in history.errors:
                if isinstance(error, MemoryError):  # a crash, as it is under any other rule
                    raise error
            raise self._build_mismatch(history)
        predictions = {tuple(allowed) for _, allowed in self.explanations}
        return [ORDER_MATTERS] if len(predictions) > 1 else []

    def _build_mismatch(self, history: History) -> MismatchError:
        """Describe `history` by the steps whose outcomes depend on the order or are unexplained."""
        predictions = [
            *dict.fromkeys(
                tuple(allowed)
                for order, allowed in self.explanations
                if history.allows_order(order)
            )
        ]
        mismatches = min(map(history.list_mismatches, predictions), key=len)
        shown_indices = [
            index
            for index in range(len(history.outcomes))
            if index in mismatches or len({allowed[index] for allowed in predictions}) > 1
        ]
        last_index = len(history.outcomes) - 1

        def format_outcomes(allowed: Sequence[Sequence[str]]) -> str:
            return ", ".join(
                f"{'cleanup' if index == last_index else f'step {index + 1}'}: "
                f"{' or '.join(allowed[index])}"
                for index in shown_indices
            )

        what = "not linearizable"
        actual = format_outcomes([(outcome,) for outcome in history.outcomes])
        if history.location:
            actual += f" (interrupted at {history.location})"
        elif history.is_sequential:
            what, actual = "sequential outcome", f"{actual} (even without overlap)"
        expected = "; or ".join([*dict.fromkeys(map(format_outcomes, predictions))][:6])
        return MismatchError(what, expected, actual)


def build_concurrent_check(program: ConcurrentProgram, target: Any) -> ConcurrentCheck:
    """Predict the outcomes of every sequential order of `program`, in the dialect of `target`."""
    predict = _predict_dispatcher_outcomes if program.steps else _predict_function_outcomes
    step_count = len(program.steps or program.function_steps)
    start, stop = program.threads[0][0], program.threads[-1][-1] + 1
    explanations = [
        (order, [*(outcomes[index] for index in range(step_count)), (DONE,)])
        for order in _generate_orders(program.threads)
        for outcomes in predict(program, [*range(start), *order, *range(stop, step_count)], target)
    ]
    return ConcurrentCheck(program, explanations)
