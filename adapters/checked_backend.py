"""Completes and validates a third-party operator backend."""

import re
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from functools import cached_property, partial
from typing import Any, get_args

import msgspec
import numpy as np
from msgspec.structs import replace

from opconform.adapters.checked import MIN_TYPO_SIMILARITY
from opconform.adapters.locations import locate_adapter_failure
from opconform.adapters.operator_selection import OperatorSelection, select_operators
from opconform.conformance.errors import AbortedError, RefusedError
from opconform.conformance.ops.contract import (
    BackwardResult,
    CallInputs,
    Differentiation,
    ExecutionConfig,
    ExecutionResult,
    Gradients,
    OutputValue,
    Rejection,
)
from opconform.fuzz.adapter_errors import format_location
from opconform.fuzz.operators.calls import Call, LayoutKind, OperatorSchema, format_slot
from opconform.fuzz.rule import UnexercisedError
from opconform.fuzz.workers.heartbeat import restart_timeout
from opconform.reports.errors import UsageError

_REQUIRED_METHODS = ("list_operators", "execute_call")
_OPTIONAL_METHODS: dict[str, Any] = {
    "execute_fake": ExecutionResult,
    "execute_with_backward": ExecutionResult,
    "inspect_autograd": Differentiation,
    "differentiate": Gradients,
    "inspect_backward": BackwardResult,
}
"""The return type of each method that stays absent if the adapter lacks it."""
_OPTIONAL_NAMES = (*_OPTIONAL_METHODS, "list_examples", "execute_calls", "supported_layouts")
_LAYOUT_KINDS = frozenset(get_args(LayoutKind))
_OPERATOR_NAME = re.compile(r"[\w.]+::[\w.]+")


class _ContractError(Exception):
    """A return value violates the contract. The message says how."""


class CheckedBackend:
    """An `OperatorBackend` that raises `UsageError` when its adapter violates the contract.

    Such an error ends the rule in the status `error`, and is not a failure of the runtime.
    """

    def __init__(self, adapter: Any, selection: OperatorSelection) -> None:
        # This registers bfloat16 and the 8-bit floats with NumPy. It is slow, and a server without
        # a backend imports this module too.
        import ml_dtypes  # noqa: F401

        _check_attribute_names(adapter)
        self._adapter = adapter
        self._selection = selection
        self.locate_failure = partial(locate_adapter_failure, adapter)
        # The suffix keeps its baseline apart from that of `opconform run` on the same adapter.
        self.name = f"{getattr(adapter, 'name', '') or selection.runtime}.ops"
        self.version = getattr(adapter, "version", "")
        device_type = "" if selection.device == "cpu" else selection.device.partition(":")[0]
        self.variant = getattr(adapter, "variant", "") or device_type
        self.supported_layouts = _get_supported_layouts(adapter)
        for name in ("lacks", "repro"):
            if function := getattr(adapter, name, None):
                setattr(self, name, function)
        for name in _OPTIONAL_METHODS:
            if getattr(adapter, name, None):
                setattr(self, name, self._wrap_optional_method(name))

    @property
    def registered_operators(self) -> frozenset[str]:
        """The names of all of the adapter's operators, selected or not."""
        return frozenset(self._all_schemas)

    def warm_up(self) -> None:
        if warm_up := getattr(self._adapter, "warm_up", None):
            warm_up()

    def raised_by_runtime(self, error: Exception) -> bool:
        raised_by_runtime = getattr(self._adapter, "raised_by_runtime", lambda _: False)
        return isinstance(error, AbortedError) or bool(raised_by_runtime(error))

    def list_operators(self) -> list[OperatorSchema]:
        return [*self._selected_schemas.values()]

    def get_schema(self, operator: str) -> OperatorSchema:
        if operator not in self._selected_schemas:  # a stored case must not call any other
            raise UsageError(f"{operator} is not one of the operators that are being checked")
        return self._selected_schemas[operator]

    def list_examples(self) -> list[Call]:
        if not getattr(self._adapter, "list_examples", None):
            return []
        calls = self._call_method("list_examples", (), self._convert_examples)
        return [call for call in calls if call.operator in self._selected_schemas]

    def execute_call(
        self, call: Call, inputs: CallInputs, config: ExecutionConfig
    ) -> ExecutionResult:
        schema = self.get_schema(call.operator)
        try:
            result: ExecutionResult = self._call_method(
                "execute_call",
                (call, inputs, config),
                lambda value: _validate_result(value, schema, inputs),
            )
        except AbortedError:
            raise
        except (RefusedError, UnexercisedError) as error:
            is_not_implemented = isinstance(error, UnexercisedError)
            return ExecutionResult(Rejection(str(error), is_not_implemented=is_not_implemented))
        return result

    def execute_calls(self, calls: Sequence[tuple[Call, CallInputs]]) -> list[ExecutionResult]:
        if not getattr(self._adapter, "execute_calls", None):
            return [self.execute_call(call, inputs, ExecutionConfig()) for call, inputs in calls]
        schemas = [self.get_schema(call.operator) for call, _ in calls]

        def validate_results(value: Any) -> list[ExecutionResult]:
            if not isinstance(value, list) or len(value) != len(calls):
                raise _ContractError(f"expected a list of {len(calls)} results")
            return [*map(_validate_result, value, schemas, [inputs for _, inputs in calls])]

        results: list[ExecutionResult] = self._call_method(
            "execute_calls", (calls,), validate_results
        )
        return results

    @cached_property
    def _all_schemas(self) -> dict[str, OperatorSchema]:
        """Read on first use, so that a worker that needs no schema starts no wire server."""
        unsupported = _LAYOUT_KINDS - self.supported_layouts
        return {
            schema.name: replace(
                schema, unsupported_layouts=schema.unsupported_layouts | unsupported
            )
            for schema in self._call_method("list_operators", (), _convert_schemas)
        }

    @cached_property
    def _selected_schemas(self) -> dict[str, OperatorSchema]:
        names = select_operators([*self._all_schemas], self._selection)
        return {name: self._all_schemas[name] for name in names}

    def _convert_examples(self, value: Any) -> list[Call]:
        calls: list[Call] = _convert_plain_data(value, list[Call])
        for call in calls:
            if call.operator not in self._all_schemas:
                raise _ContractError(f"list_operators has no {call.operator}")
            parameters = self._all_schemas[call.operator].parameters
            if unknown := call.arguments.keys() - {parameter.name for parameter in parameters}:
                raise _ContractError(f"{call.operator} has no parameter {min(unknown)!r}")
        return calls

    def _wrap_optional_method(self, name: str) -> Callable[..., Any]:
        return_type = _OPTIONAL_METHODS[name]

        def validate_value(value: Any) -> Any:
            if return_type is Differentiation:
                return _convert_plain_data(value, Differentiation)
            _check_type(value, return_type)
            return value

        def call_method(call: Call, *arguments: Any) -> Any:
            self.get_schema(call.operator)
            return self._call_method(name, (call, *arguments), validate_value)

        return call_method

    def _call_method(
        self, name: str, arguments: Sequence[Any], validate: Callable[[Any], Any]
    ) -> Any:
        """Call the adapter's method `name`, and return `validate` of its return value."""
        function = getattr(self._adapter, name)
        restart_timeout()  # a case makes many calls, and the timeout applies to each
        try:
            value = function(*arguments)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:
                raise  # it was raised inside the method, and its traceback gives the line
            raise UsageError(
                f"{error}{format_location(function)}: see opconform.contracts.OperatorBackend"
            ) from None
        try:
            return validate(value)
        except _ContractError as error:
            raise UsageError(
                f"{name}{format_location(function)} returned a value that its contract does not "
                f"allow: {error}"
            ) from None


def _check_attribute_names(adapter: Any) -> None:
    """Raise `UsageError` if `adapter` lacks a required method, or misspells a name."""

    contract_names = (*_REQUIRED_METHODS, *_OPTIONAL_NAMES)
    absent_names = [name for name in contract_names if not hasattr(adapter, name)]
    for name in dir(adapter):
        if name.startswith("_") or name in contract_names:
            continue
        if matches := get_close_matches(name, absent_names, 1, MIN_TYPO_SIMILARITY):
            location = format_location(type(adapter))
            raise UsageError(
                f"no contract has {name}{location}: name it {matches[0]}, or start it with _"
            )
    for name in _REQUIRED_METHODS:
        if not callable(getattr(adapter, name, None)):
            raise UsageError(f"it is not an operator backend: it has no method {name}")


def _get_supported_layouts(adapter: Any) -> frozenset[LayoutKind]:
    layouts = getattr(adapter, "supported_layouts", _LAYOUT_KINDS)
    try:
        return msgspec.convert(layouts, frozenset[LayoutKind])
    except msgspec.ValidationError as error:
        kinds = ", ".join(sorted(_LAYOUT_KINDS))
        raise UsageError(f"supported_layouts must be a subset of {kinds}: {error}") from None


def _convert_plain_data(value: Any, expected_type: Any) -> Any:
    try:
        return msgspec.convert(msgspec.to_builtins(value), expected_type)
    except (TypeError, ValueError) as error:
        raise _ContractError(error) from None


def _check_type(value: Any, expected_type: type) -> None:
    if not isinstance(value, expected_type):
        raise _ContractError(f"expected {expected_type.__name__}, got {value!r:.120}")


def _convert_schemas(value: Any) -> list[OperatorSchema]:
    schemas: list[OperatorSchema] = _convert_plain_data(value, list[OperatorSchema])
    if not schemas:
        raise _ContractError("expected at least one operator")
    names = set()
    for schema in schemas:
        if not _OPERATOR_NAME.fullmatch(schema.name):
            raise _ContractError(f"expected a name such as 'mine::add', got {schema.name!r}")
        if schema.name in names:
            raise _ContractError(f"{schema.name} is listed twice")
        names.add(schema.name)
    return schemas


def _validate_result(result: Any, schema: OperatorSchema, inputs: CallInputs) -> Any:
    """Return `result` if it has everything that the rules compare. Omissions would pass them."""
    _check_type(result, ExecutionResult)
    if result.rejection is not None:
        _check_type(result.rejection, Rejection)
        return result
    _check_type(result.results, list)
    _check_type(result.images, dict)
    _check_type(result.written, dict)
    for output in (*result.results, *result.written.values()):
        _validate_output(output)
    indices = {output.slot[0] for output in result.results}
    list_indices = {index for index, declared in enumerate(schema.results) if declared.is_list}
    if indices | list_indices != set(range(len(schema.results))):
        raise _ContractError(
            f"{schema.name} declares {len(schema.results)} results, "
            f"but `results` has the indices {sorted(indices)}"
        )
    if unknown_slots := result.images.keys() - inputs.keys():
        raise _ContractError(f"`images` has the key {unknown_slots.pop()!r}, which `inputs` lacks")
    for slot, buffer in inputs.items():
        image = result.images.get(slot)
        if not isinstance(image, bytes) or len(image) != len(buffer.image):
            raise _ContractError(
                f"`images` needs {len(buffer.image)} bytes for {format_slot(slot)}"
            )
        if schema.get_parameter(slot[0]).is_written and slot not in result.written:
            raise _ContractError(f"`written` lacks {format_slot(slot)}, which is declared written")
    return result


def _validate_output(output: Any) -> None:
    _check_type(output, OutputValue)
    if not (isinstance(output.slot, tuple) and len(output.slot) == 2):
        raise _ContractError(f"expected a `slot` such as (0, -1), got {output.slot!r}")
    if output.values is None:
        return
    _check_type(output.values, np.ndarray)
    if output.values.shape != output.sizes:
        raise _ContractError(
            f"`values` has the shape {output.values.shape}, but `sizes` is {output.sizes!r}"
        )
