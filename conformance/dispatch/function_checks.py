"""Runs a function program on a registry, and checks each step against `RegistryModel`."""

import re
from ast import literal_eval
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple

from msgspec import Struct

from opconform.conformance.dispatch.checks import ACCEPTED, REFUSED
from opconform.conformance.dispatch.function_contract import FunctionArguments, FunctionResult
from opconform.conformance.dispatch.function_model import (
    CALL_FAILS,
    FOUND,
    NOT_FOUND,
    RAISES_PREFIX,
    RETURNS_PREFIX,
    RegistryModel,
    format_listing,
    format_return,
)
from opconform.conformance.dispatch.programs import (
    CALL_RAN,
    CALL_REFUSED,
    REGISTRATION_REFUSED,
    get_dialect,
)
from opconform.conformance.errors import RefusedError
from opconform.fuzz.generators.dispatch.function_steps import (
    UNPREFIXED_NAMES,
    Action,
    FunctionProgram,
    FunctionStep,
    abbreviate_text,
    decode_plain_value,
)
from opconform.fuzz.rule import InapplicableError, MismatchError

# Coverage labels, in addition to those of dispatcher programs, `FOUND` and `NOT_FOUND`.
CALL_RAISED = "call raised"
NAMES_LISTED = "names listed"
_METHOD_BY_ACTION = {
    "register": "register_function",
    "override": "override_function",
    "remove": "remove_function",
    "find": "has_function",
    "list": "list_functions",
    "call": "call_function",
    "hold": "hold_function",
    "call_held": "call_held_function",
}
REJECTION_OUTCOMES = {"call": CALL_FAILS, "call_held": CALL_FAILS, "find": NOT_FOUND}
_MAX_DETAIL_LENGTH = 160
_program_numbers = count(1)


def create_unique_prefix() -> str:
    """Return a prefix of names that no other program in this process uses."""
    return f"oc{next(_program_numbers)}x"


def find_step_method(step: FunctionStep, target: Any) -> Any:
    """Return the method of `target` that runs `step`, or None if the step must be skipped."""
    method = getattr(target, _METHOD_BY_ACTION[step.action], None)
    if method or step.action != "override":
        return method
    return target.register_function if get_dialect(target).duplicate_names == "replace" else None


@lru_cache(maxsize=64)
def _read_message(outcome: str) -> str:
    """Return the message in an `outcome` that starts with `RAISES_PREFIX`."""
    return str(literal_eval(outcome.removeprefix(RAISES_PREFIX)))


class StepRecord(NamedTuple):
    step_number: int
    step: FunctionStep
    allowed: tuple[str, ...]
    actual: str
    detail: str
    """The registry's error message, if it gave one."""


class _ProgramRun:
    """One execution of a program. Its names get a prefix, since a registry may lack removal."""

    def __init__(self, check: "FunctionProgramCheck", target: Any) -> None:
        self._program, self._unchecked_actions = check.program, check.unchecked_actions
        self._target = target
        self._dialect = get_dialect(target)
        self._model = RegistryModel(self._dialect)
        self._prefix = create_unique_prefix()
        self._remove = getattr(target, "remove_function", None)
        self._reset = None if self._remove else getattr(target, "reset", None)
        self._unprefixed_names = UNPREFIXED_NAMES if self._remove or self._reset else ()
        self._registrations: list[FunctionStep] = []

    def run_steps(self) -> Iterator[tuple[int, FunctionStep, tuple[str, ...], str, str]]:
        """Yield the fields of a `StepRecord` for each step that the target can run."""
        model, target = self._model, self._target
        reserved_pattern = self._dialect.reserved_name_pattern
        has_skipped_name = has_run_query = False
        unremoved_names: set[tuple[str | None, str]] = set()
        for step_number, step in enumerate(self._program.function_steps, 1):
            action = step.action
            if reserved_pattern and action != "list" and re.search(reserved_pattern, step.name):
                has_skipped_name = True
                continue
            stack = model.get_stack(step)
            if not (method := find_step_method(step, target)):
                if stack and action == "remove":
                    unremoved_names.add((step.namespace, step.name))
                continue
            # After a skipped removal, a registration would be a duplicate that the case lacks.
            if action == "register" and stack and (step.namespace, step.name) in unremoved_names:
                continue
            if not (allowed := model.list_allowed_outcomes(step, stack)):
                continue
            try:
                actual, detail = self._call_method(method, step, allowed[0])
            except RefusedError as error:
                actual, detail = REJECTION_OUTCOMES.get(action, REFUSED), str(error)
            if actual is ACCEPTED:
                model.apply_accepted_step(step, stack)
            elif actual is not REFUSED:
                has_run_query = True
            if step.function is not None:
                self._registrations.append(step)
            if action in self._unchecked_actions:
                allowed = (actual,)
            yield step_number, step, allowed, actual, detail
        if has_skipped_name and not has_run_query:
            raise InapplicableError("the dialect reserves the name")

    def clean_up(self) -> None:
        if self._reset:
            self._reset()
        if not self._remove:
            return
        for step in reversed(self._registrations):
            stack = self._model.get_stack(step)
            # A rejected registration may have left state that an unprefixed name would meet again.
            if stack or step.name in UNPREFIXED_NAMES:
                del stack[-1:]
                name, namespace = self._qualify_name(step)
                with suppress(RefusedError):
                    self._remove(name, *namespace)

    def _qualify_name(self, step: FunctionStep) -> tuple[str, tuple[str, ...]]:
        """Return the name to pass for `step`, and its optional namespace argument."""
        if step.namespace is not None:
            return step.name, (self._prefix + step.namespace,)
        return step.name if step.name in self._unprefixed_names else self._prefix + step.name, ()

    def _call_method(self, method: Any, step: FunctionStep, expected: str) -> tuple[str, str]:
        """Return the outcome of `step`, and the error message of a failed call."""
        action = step.action
        name, namespace = self._qualify_name(step)
        if step.function is not None:
            method(name, step.function, *namespace)
        elif action == "call" or action == "call_held":
            result = method(name, FunctionArguments(step.arguments), *namespace)
            return self._format_result(result, expected), result.error or ""
        elif action == "find":
            return FOUND if method(name, *namespace) else NOT_FOUND, ""
        elif action == "list":
            names = method(*namespace)
            names = [*names] if namespace else self._select_own_names(names)
            return format_listing(names, self._dialect), ""
        else:
            method(name, *namespace)
        return ACCEPTED, ""

    def _format_result(self, result: FunctionResult, expected: str) -> str:
        if result.error is None:
            if type(result.value) is str:  # the common case
                return f"{RETURNS_PREFIX}{result.value!r}"
            return format_return(decode_plain_value(result.value), self._dialect)
        if expected.startswith(RAISES_PREFIX) and _read_message(expected) in result.error:
            return expected
        return CALL_FAILS

    def _select_own_names(self, names: list[str]) -> list[str]:
        """Return those of `names` that come from this program, without their prefix."""
        prefix, length = self._prefix, len(self._prefix)
        used_names = {step.name for step in self._program.function_steps if step.action != "list"}
        unprefixed_names = used_names.intersection(self._unprefixed_names)
        return [
            name if name in unprefixed_names else name[length:]
            for name in names
            if name[:length].lower() == prefix or name in unprefixed_names
        ]


class FunctionProgramCheck(Struct, frozen=True):
    """Checks each step of `program`. A step whose method the target lacks is skipped."""

    program: FunctionProgram
    unchecked_actions: tuple[Action, ...] = ()
    """Queries that run only for their side effects."""

    def verify(self, target: Any) -> set[str]:
        run = _ProgramRun(self, target)
        reached = set()
        try:
            for step_number, step, allowed, actual, detail in run.run_steps():
                if actual not in allowed:
                    raise _build_mismatch(StepRecord(step_number, step, allowed, actual, detail))
                if actual is not ACCEPTED and (label := _get_label(step, actual)):
                    reached.add(label)
        finally:
            run.clean_up()
        return reached

    def record_steps(self, target: Any) -> list[StepRecord]:
        """Run the program on `target`, and return its steps up to the first that fails."""
        run = _ProgramRun(self, target)
        records = []
        try:
            for record in map(StepRecord._make, run.run_steps()):
                records.append(record)
                if record.actual not in record.allowed:
                    break
        finally:
            run.clean_up()
        return records


def _get_label(step: FunctionStep, outcome: str) -> str | None:
    if outcome.startswith(RETURNS_PREFIX):
        return CALL_RAN
    if outcome is CALL_FAILS:
        return CALL_REFUSED
    if outcome is REFUSED:
        return REGISTRATION_REFUSED if step.action == "register" else None
    if step.action == "find":
        return outcome
    if step.action == "list":
        return None if outcome.endswith("[]") else NAMES_LISTED
    return CALL_RAISED


def _build_mismatch(record: StepRecord) -> MismatchError:
    actual = abbreviate_text(record.actual)
    if detail_lines := record.detail.strip().splitlines():
        actual += f" ({abbreviate_text(detail_lines[0])[:_MAX_DETAIL_LENGTH]})"
    expected = " or ".join(map(abbreviate_text, record.allowed))
    return MismatchError(
        _classify_mismatch(record), f"at step {record.step_number}: {expected}", actual
    )


def _classify_mismatch(record: StepRecord) -> str:
    """Return the `what` of the `MismatchError`. Baselines match on these strings."""
    action, expected = record.step.action, record.allowed[0]
    if action == "list":
        return "listing"
    if record.step.namespace is not None and action != "remove":
        return "namespace"  # one confusion of namespaces shows in steps of every kind
    if action == "find":
        return f"lookup {record.actual}"
    if action not in ("call", "call_held"):
        return f"{action} {record.actual}"
    if expected.startswith(RAISES_PREFIX):
        return "error message" if record.actual is CALL_FAILS else "error lost"
    if record.actual is CALL_FAILS:
        return "call refused"
    if expected is CALL_FAILS:
        return "call accepted"
    return "results" if record.step.arguments else "function"
