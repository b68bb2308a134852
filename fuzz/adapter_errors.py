"""Attributing an exception in a rule's own code to the adapter's result that caused it."""

import inspect
from collections.abc import Callable
from traceback import walk_tb
from typing import Any

from opconform.reports.errors import UsageError

_MAX_QUOTED_CALLS = 3


def format_location(definition: Any) -> str:
    """Return " (FILE, line N)" for the function or class `definition`, or "" if it is unknown."""
    try:
        definition = inspect.unwrap(definition)
        return f" ({inspect.getfile(definition)}, line {inspect.getsourcelines(definition)[1]})"
    except (OSError, TypeError):
        return ""


def format_method(target: Any, name: str) -> str:
    """Return `name`, with the location of that method of `target` if it has one."""
    return f"{name}{format_location(getattr(target, name, None))}"


class _CallRecorder:
    """Delegates to a target, and records the calls of its methods."""

    def __init__(self, target: Any) -> None:
        self._target = target
        self.returned_calls: list[tuple[str, tuple[Any, ...], Any]] = []
        self.last_error: Exception | None = None

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._target, name)
        if not callable(method):
            return method

        def record_call(*arguments: Any) -> Any:
            try:
                result = method(*arguments)
            except Exception as error:
                self.last_error = error
                raise
            self.returned_calls.append((name, arguments, result))
            return result

        return record_call


def _has_adapter_frame(error: Exception) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
    return any(
        module.startswith("opconform.adapters.") or not module.startswith("opconform.")
        for module in modules
    )


def raise_if_caused_by_result(
    target: Any, error: Exception, repeat_action: Callable[[Any], object]
) -> None:
    """Raise `UsageError` if `error` came from our use of a third-party target's results.

    `repeat_action` takes a target, and repeats the work that raised `error`.
    """
    if not getattr(target, "is_third_party", False) or _has_adapter_frame(error):
        return
    if isinstance(error, UsageError):
        raise error
    recorder = _CallRecorder(target)
    try:
        repeat_action(recorder)
    except Exception as repeated_error:
        if repeated_error is recorder.last_error or not recorder.returned_calls:
            return
        latest_calls = {call[0]: call for call in recorder.returned_calls}
        descriptions = [
            f"{format_method(target, name)} returned {result!r:.120}"
            + (f" for {arguments!r:.120}" if arguments else "")
            for name, arguments, result in [*latest_calls.values()][-_MAX_QUOTED_CALLS:]
        ]
        raise UsageError(
            f"the rule cannot use the adapter's results ({type(error).__name__}: {error!s:.120}), "
            f"so compare them with their contract: {'; '.join(descriptions)}"
        ) from None
