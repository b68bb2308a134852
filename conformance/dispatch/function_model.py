"""The outcomes that each step of a function program may have, given those of the earlier steps."""

from functools import lru_cache
from typing import Any

from opconform.conformance.dispatch.checks import ACCEPTED, REFUSED
from opconform.fuzz.generators.dispatch.function_steps import (
    FunctionStep,
    RegistryFunction,
    decode_plain_value,
    is_portable_name,
)
from opconform.fuzz.generators.dispatch.functions import PORTABLE_VALUES
from opconform.reference_impl import DispatchDialect

# An outcome is the text that a report shows for it.
FOUND = "found"
NOT_FOUND = "not found"
CALL_FAILS = "the call fails"
RETURNS_PREFIX = "the call returns "
RAISES_PREFIX = "the call fails with the message "
_ACCEPTED_OR_REFUSED = (ACCEPTED, REFUSED)
_PORTABLE_VALUE_TEXTS = frozenset(map(repr, PORTABLE_VALUES))


def format_listing(names: list[str], dialect: DispatchDialect) -> str:
    return f"the names {sorted(map(str.lower, names) if dialect.names_ignore_case else names)}"


def format_return(value: Any, dialect: DispatchDialect) -> str:
    # `repr` distinguishes 1, 1.0 and True, and also 0.0 and -0.0.
    return f"{RETURNS_PREFIX}{value if dialect.numbers_keep_type else _unify_numbers(value)!r}"


@lru_cache(maxsize=64)  # a message may have thousands of characters
def _format_raised_message(message: str) -> str:
    return f"{RAISES_PREFIX}{message!r}"


def _unify_numbers(value: Any) -> Any:
    if isinstance(value, list):
        return [_unify_numbers(item) for item in value]
    is_integral = isinstance(value, bool) or (isinstance(value, float) and value.is_integer())
    return int(value) if is_integral else value


class RegistryModel:
    """The state that a correct registry has after the steps so far."""

    def __init__(self, dialect: DispatchDialect) -> None:
        self._dialect = dialect
        self._stacks: dict[tuple[str | None, str], list[RegistryFunction]] = {}
        self._held_functions: dict[str, RegistryFunction] = {}

    def get_stack(self, step: FunctionStep) -> list[RegistryFunction]:
        """Return the functions under the name of `step`. The last is the current one."""
        name = step.name.lower() if self._dialect.names_ignore_case else step.name
        return self._stacks.setdefault((step.namespace, name), [])

    def list_allowed_outcomes(
        self, step: FunctionStep, stack: list[RegistryFunction]
    ) -> tuple[str, ...]:
        """Return the allowed outcomes of `step`, or nothing if the step must be skipped."""
        action = step.action
        if action == "call":
            return self._list_call_outcomes(stack[-1], step) if stack else (CALL_FAILS,)
        if action == "register":
            if stack:
                return (REFUSED if self._dialect.duplicate_names == "reject" else ACCEPTED,)
            is_portable = is_portable_name(step.name) and is_portable_name(step.namespace or "a")
            return (ACCEPTED,) if is_portable else _ACCEPTED_OR_REFUSED
        if action == "find":
            return (FOUND if stack else NOT_FOUND,)
        if action == "remove":
            return (ACCEPTED,) if stack else _ACCEPTED_OR_REFUSED
        if action == "list":
            names = [
                name
                for (namespace, name), functions in self._stacks.items()
                if functions and namespace == step.namespace
            ]
            return (format_listing(names, self._dialect),)
        if action == "call_held":
            return self._list_handle_outcomes(step, stack)
        # Registries differ on overriding or holding a name that is not registered.
        return (ACCEPTED,) if stack else ()

    def apply_accepted_step(self, step: FunctionStep, stack: list[RegistryFunction]) -> None:
        if step.function is not None:
            if stack and step.action == "register" and self._dialect.duplicate_names == "ignore":
                return
            if not self._dialect.removal_restores_overridden:
                stack.clear()
            stack.append(step.function)
        elif step.action == "hold":
            self._held_functions[step.name] = stack[-1]
        elif stack:
            stack.pop()

    def _list_call_outcomes(
        self, function: RegistryFunction, step: FunctionStep
    ) -> tuple[str, ...]:
        if function.action == "return_label":
            return (f"{RETURNS_PREFIX}{function.label!r}",)
        if function.action == "raise_label":
            outcome = _format_raised_message(function.label)
            return (outcome,) if self._dialect.errors_keep_message else (outcome, CALL_FAILS)
        value = decode_plain_value(step.arguments[function.argument_index])
        outcome = format_return(value, self._dialect)
        return (outcome,) if repr(value) in _PORTABLE_VALUE_TEXTS else (outcome, CALL_FAILS)

    def _list_handle_outcomes(
        self, step: FunctionStep, stack: list[RegistryFunction]
    ) -> tuple[str, ...]:
        if (held_function := self._held_functions.get(step.name)) is None:
            return ()
        outcomes = self._list_call_outcomes(held_function, step)
        if self._dialect.handles_keep_function or stack[-1:] == [held_function]:
            return outcomes
        return (
            *outcomes,
            *(self._list_call_outcomes(stack[-1], step) if stack else ()),
            CALL_FAILS,
        )
