"""Loading of the plain implementations that `--reference` names."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from torch.utils._pytree import tree_map

from opconform.adapters.operator_selection import is_file_name, split_source
from opconform.adapters.torch.ops import handles, tensors
from opconform.adapters.torch.ops.callables.binding import bind_reference
from opconform.adapters.torch.ops.callables.discovery import PlainCallable
from opconform.adapters.torch.ops.sources import Source, import_source
from opconform.fuzz.operators.calls import Call, OperatorParameter, OperatorSchema
from opconform.reports.errors import UsageError

_POSITIONAL_KINDS = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_ANY_SIGNATURE = inspect.signature(lambda *args, **kwargs: None)


class _Identity(torch.autograd.Function):  # type: ignore[misc]
    """Marks a result as having a backward of its own, which is what the backend differentiates."""

    @staticmethod
    def forward(context: Any, tensor: Any) -> Any:
        return tensor.clone()

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return gradient


class Reference:
    """Calls `function` with the arguments of `operator`, whose parameters may have other names."""

    def __init__(
        self,
        operator: OperatorSchema,
        function: Callable[..., Any],
        import_lines: Sequence[str],
        expression: str,
    ) -> None:
        self.import_lines, self.expression = import_lines, expression
        self._operator, self._function = operator, function
        try:
            self._signature = inspect.signature(function)
        except ValueError:  # a built-in function
            self._signature = _ANY_SIGNATURE
        parameters = self._signature.parameters.values()
        self._positional = [item for item in parameters if item.kind in _POSITIONAL_KINDS]
        kinds = {parameter.kind for parameter in parameters}
        self.output_names = [
            parameter.name
            for index, parameter in enumerate(operator.parameters)
            if parameter.is_written
            and not self._find_counterpart(index, parameter)
            and (parameter.is_keyword_only or inspect.Parameter.VAR_POSITIONAL not in kinds)
        ]
        """The written arguments that `function` does not take, and returns instead."""

    def _find_counterpart(
        self, index: int, parameter: OperatorParameter
    ) -> inspect.Parameter | None:
        """Return the parameter of the function that gets the operator's `parameter` at `index`."""
        by_name = self._signature.parameters.get(parameter.name)
        if index < len(self._positional) and not (by_name and parameter.is_keyword_only):
            return self._positional[index]
        return by_name

    def convert_arguments(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Convert the operator's `args` and `kwargs` to those of the function."""
        given = self.name_arguments(args, kwargs)
        new_args: list[Any] = []
        new_kwargs: dict[str, Any] = {}
        for index, parameter in enumerate(self._operator.parameters):
            name, counterpart = parameter.name, self._find_counterpart(index, parameter)
            is_required = counterpart and counterpart.default is inspect.Parameter.empty
            if name in self.output_names or not (name in given or is_required):
                continue
            value = given[name] if name in given else self._get_default(parameter)
            if counterpart:
                is_positional = self._positional[len(new_args) :][:1] == [counterpart]
            else:
                is_positional = index == len(new_args) and not parameter.is_keyword_only
            if is_positional:
                new_args.append(value)
            else:
                new_kwargs[counterpart.name if counterpart else name] = value
        return new_args, new_kwargs

    def name_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        names = [parameter.name for parameter in self._operator.parameters]
        return {**dict(zip(names, args, strict=False)), **kwargs}

    def _get_default(self, parameter: OperatorParameter) -> Any:
        call = Call(self._operator.name, {parameter.name: parameter.default})
        arguments = tensors.build_arguments(self._operator, call, tensors.make_converter({}, "cpu"))
        return self.name_arguments(*arguments)[parameter.name]

    def describe_binding_error(self) -> str:
        """Return why the function cannot take the operator's required arguments, if it cannot."""
        parameters = self._operator.parameters
        required = {parameter.name: None for parameter in parameters if not parameter.has_default}
        args, kwargs = self.convert_arguments((), required)
        try:
            self._signature.bind(*args, **kwargs)
        except TypeError as error:
            names = ", ".join(parameter.name for parameter in parameters)
            return f"{error}: {self._operator.name} takes ({names}), and it takes {self._signature}"
        return ""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        new_args, new_kwargs = self.convert_arguments(args, kwargs)
        returned = self._function(*new_args, **new_kwargs)
        if self.output_names:
            given = self.name_arguments(args, kwargs)
            values = returned if isinstance(returned, tuple | list) else [returned]
            for name, value in zip(self.output_names, values, strict=False):
                if isinstance(given.get(name), torch.Tensor):
                    given[name].resize_(value.shape).copy_(value)
            returned = tuple(map(given.get, self.output_names))
            returned = returned[0] if len(returned) == 1 else returned
        return tree_map(_mark_differentiable, returned)


def _mark_differentiable(value: Any) -> Any:
    return _Identity.apply(value) if getattr(value, "requires_grad", False) else value


def add_references(
    source: str, operators: list[OperatorSchema], callables: Mapping[str, PlainCallable]
) -> list[OperatorSchema]:
    """Return `operators` with their `reference` set, followed by the schemas of the references."""
    module = import_references(source)
    updated, references, binding_errors = [], [], []
    for operator in operators:
        if (function := find_reference(source, operator)) is not None:
            expression = f"{module.expression}.{get_reference_name(source, operator)}"
            function, expression = bind_reference(
                function, expression, callables.get(operator.name)
            )
            reference = Reference(operator, function, module.lines, expression)
            if error := reference.describe_binding_error():
                binding_errors.append(error)
            else:
                references.append(_register_reference(operator, reference))
                operator = replace(operator, reference=references[-1].name)
        updated.append(operator)
    if not references:
        names = [*dict.fromkeys(get_reference_name(source, operator) for operator in operators)]
        reason = (
            f"it defines no plain function named {' or '.join(names[:3])}"
            f"{' or like any other operator' if names[3:] else ''}; add :NAME to select one"
        )
        raise UsageError(f"--reference {source}: {binding_errors[0] if binding_errors else reason}")
    return updated + references


def _register_reference(operator: OperatorSchema, reference: Reference) -> OperatorSchema:
    name = f"reference of {operator.name}"
    handles.add_function(name, reference)
    parameters = operator.parameters
    if operator.is_registered:  # a plain callable's write to an aliased argument is not reported
        parameters = tuple(replace(parameter, aliases=None) for parameter in parameters)
    return OperatorSchema(
        name,
        parameters,
        operator.results,
        is_seeded=operator.is_seeded,
        is_registered=False,
    )


def get_reference_name(source: str, operator: OperatorSchema) -> str:
    """Return the NAME in `source`, or else the name of `operator` without namespace or overload."""
    name = re.sub(r"^.*:|\.\w*$" if operator.is_registered else r"^.*[:.]", "", operator.name)
    return split_source(source)[1] or {"ModelNew": "Model"}.get(name, name)  # as in KernelBench


def find_reference(source: str, operator: OperatorSchema) -> Any:
    """Return the object in `source` that is the reference of `operator`, or None."""
    name = get_reference_name(source, operator)
    reference = getattr(import_references(source).module, name, None)
    if split_source(source)[1] and not callable(reference):
        raise UsageError(f"--reference {source}: it defines no function named {name}")
    # A module may define or import the operator itself under that name.
    function = handles.get_function(operator.name)
    aliases = (
        function,
        getattr(function, "overloadpacket", None),
        getattr(function, "__self__", None),
        torch._library.custom_ops.OPDEFS.get(operator.name),
    )
    is_operator = any(reference is alias for alias in aliases)
    return reference if callable(reference) and not is_operator else None


@cache
def import_references(source: str) -> Source:
    """Import the module or the file of `source`, which has the form `MODULE_OR_FILE[:NAME]`."""
    location = split_source(source)[0]
    if is_file_name(location) and not Path(location).exists():
        raise UsageError(f"--reference {source}: there is no file {location}")
    try:
        return import_source(location, is_python=True)
    except Exception as error:
        raise UsageError(
            f"--reference {source}: importing it raises {type(error).__name__}: {error}"
        ) from None
