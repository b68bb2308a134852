"""Validates a third-party adapter, so that its errors are not reported as runtime failures."""

import inspect
from collections.abc import Callable, Iterator, KeysView
from difflib import get_close_matches
from functools import partial, wraps
from typing import Any, NoReturn

import msgspec

from opconform.adapters.dlpack import get_dlpack_methods, write_dlpack_reproducer
from opconform.adapters.locations import locate_adapter_failure
from opconform.conformance.call_checks import convert_to_plain_data
from opconform.conformance.methods import (
    CAPABILITIES,
    ContractMethod,
    Dialects,
    get_contract_methods,
)
from opconform.conformance.tensor.dlpack.contract import DLPACK_METHODS
from opconform.fuzz.adapter_errors import format_location
from opconform.reports.errors import UsageError

_OPTIONAL_ATTRIBUTES = (
    "lacks",
    "raised_by_runtime",
    "repro",
    "warm_up",
    "name",
    "version",
    "variant",
    "is_thread_safe",
    "hold_operator",
    "detach_owner",
)
_DIALECTS = {field.name: field.type for field in msgspec.structs.fields(Dialects)}
_SETTINGS = (*_DIALECTS, *CAPABILITIES, "raised_by_runtime")
MIN_TYPO_SIMILARITY = 0.85
"""The similarity to a contract's name from which an unknown name counts as a typo."""


class CheckedAdapter:
    """An adapter whose methods raise `UsageError` when they violate their contract."""

    is_third_party = True

    def __init__(self, adapter: object) -> None:
        self.locate_failure = partial(locate_adapter_failure, adapter)
        methods = get_contract_methods()
        names = {name for name in dir(adapter) if not name.startswith("_")}
        for name in names & {*_OPTIONAL_ATTRIBUTES, *_SETTINGS}:
            setattr(self, name, getattr(adapter, name))
        for name, dialect_type in _DIALECTS.items():
            if not isinstance(dialect := getattr(self, name, None), dialect_type | None):
                actual = f"{type(dialect).__name__}{format_location(type(adapter))}"
                raise UsageError(f"{name} must be a {dialect_type.__name__}, not a {actual}")
        for name in names & methods.keys():
            if function := getattr(adapter, name):
                setattr(self, name, _wrap_method(function, methods[name]))
        if dlpack_methods := get_dlpack_methods(adapter):
            vars(self).update(dlpack_methods, repro=partial(_write_reproducer, adapter))
        contract_names = (*methods, *DLPACK_METHODS, *_SETTINGS)
        absent_names = [name for name in contract_names if name not in names]
        for name in sorted(names - {*contract_names, *_OPTIONAL_ATTRIBUTES}):
            self._check_for_typo(adapter, name, absent_names)

    def _check_for_typo(self, adapter: object, name: str, absent_names: list[str]) -> None:
        """Report the attribute `name` of `adapter` if it resembles one of `absent_names`."""
        for intended_name in get_close_matches(name, absent_names, 1, MIN_TYPO_SIMILARITY):
            value = inspect.getattr_static(adapter, name)
            value = getattr(value, "__func__", value)
            location = format_location(value if inspect.isfunction(value) else type(adapter))
            message = (
                f"no contract has {name}{location}: name it {intended_name}, or start it with _"
            )
            if intended_name in _SETTINGS:
                raise UsageError(message)
            if inspect.isfunction(value):
                setattr(self, intended_name, _make_raising_method(message))


def _write_reproducer(adapter: Any, checks: Any, what: str) -> Any:
    """Return a DLPack reproducer, or else the adapter's own if it writes one."""
    reproducer = write_dlpack_reproducer(checks, adapter)
    return reproducer or (adapter.repro(checks, what) if hasattr(adapter, "repro") else None)


def _make_raising_method(message: str) -> Callable[..., NoReturn]:
    def raise_usage_error(*_: object) -> NoReturn:
        raise UsageError(message)

    return raise_usage_error


def _wrap_method(function: Any, method: ContractMethod) -> Any:
    """Wrap `function` so that its signature and return values are checked against `method`."""
    if getattr(function, "__module__", "").startswith("opconform."):
        return function  # inherited from a built-in adapter
    if not callable(function):
        return _make_raising_method(f"{method.name} must be a method, not {function!r:.80}")

    @wraps(function)
    def call_and_validate(*arguments: Any) -> Any:
        try:
            value = function(*arguments)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:
                raise  # it came from inside the method, whose line is then named
            raise UsageError(
                f"{error}{format_location(function)}: the contract has {method}"
            ) from None
        try:
            return convert_return_value(value, method)
        except (TypeError, ValueError) as error:
            description = f"{method.name}{format_location(function)} returned {value!r:.120}"
            raise UsageError(f"{description}, which its contract does not allow: {error}") from None

    return call_and_validate


def convert_return_value(value: Any, method: ContractMethod) -> Any:
    """Convert `value` to the return type of `method`, or raise `TypeError` or `ValueError`."""
    if method.is_registration:
        if not callable(value):
            raise TypeError("Expected the function that undoes it")
        return value
    data = msgspec.to_builtins(value, enc_hook=_encode_numpy_value)
    return msgspec.convert(
        convert_to_plain_data(data) if type(data) is float else data, method.return_type
    )


def _encode_numpy_value(value: Any) -> Any:
    if isinstance(value, str):  # a subclass, which msgspec does not encode
        return "".join(value)
    if isinstance(value, Iterator | KeysView):
        return [*value]
    if not hasattr(value, "tolist"):
        raise TypeError(f"Expected plain data, got `{type(value).__name__}`")
    return value.tolist()
