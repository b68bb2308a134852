"""The parameters of a callable, with types from its examples, annotations, defaults and code."""

import ast
import inspect
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from inspect import Parameter
from typing import Any

import torch
from msgspec.structs import replace

from opconform.adapters.torch.ops.callables.discovery import PlainCallable
from opconform.adapters.torch.ops.callables.usage import guess_kind_from_name, infer_kind_from_uses
from opconform.adapters.torch.ops.recording import UnsupportedValueError, convert_argument
from opconform.fuzz.operators.calls import Call, Constant, Operand, OperatorParameter, Value

OPAQUE_KIND = "object"
"""The kind of a parameter whose default no case can represent."""
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_KINDS_BY_ANNOTATION = {
    "Tensor": r"Tensor\b|\bParameter\b",
    "ScalarType": r"\bdtype\b",
    "Device": r"\bdevice\b",
    "str": r"\bstr\b|Literal\[['\"]",
    "float": r"\bfloat\b|SupportsFloat",
    "int": r"\b(int|SymInt|Size)\b|SupportsInt|Literal\[-?\d",
    "bool": r"\bbool\b",
}
_LIST_ANNOTATION = re.compile(r"\b(list|tuple|sequence)\[|\bSize\b", re.IGNORECASE)
_CONSTANT_KINDS = {
    "dtype": "ScalarType",
    "device": "Device",
    "layout": "Layout",
    "memory_format": "MemoryFormat",
}


def list_input_parameters(operator: PlainCallable) -> list[Parameter]:
    """Return the parameters of the body of `operator`, without `self` or `ctx`."""
    parameters = _read_parameters(operator.body)
    has_context = operator.kind == "module" or (
        operator.kind == "autograd"
        and operator.target.setup_context is torch.autograd.Function.setup_context
    )
    return _drop_first(parameters) if has_context else parameters


def list_constructor_parameters(operator: PlainCallable) -> dict[str, Parameter]:
    """Return the named parameters of a module's constructor, by their names in a call."""
    if operator.kind != "module":
        return {}
    input_names = {parameter.name for parameter in list_input_parameters(operator)}
    return {
        f"init_{parameter.name}" if parameter.name in input_names else parameter.name: parameter
        for parameter in _drop_first(_read_parameters(operator.target.__init__))
        if parameter.kind not in _VARIADIC
    }


def _drop_first(parameters: list[Parameter]) -> list[Parameter]:
    return parameters if parameters and parameters[0].kind in _VARIADIC else parameters[1:]


def _read_parameters(function: Any) -> list[Parameter]:
    with suppress(ValueError, TypeError):
        return [*inspect.signature(function).parameters.values()]
    variadic = [Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kw", Parameter.VAR_KEYWORD)]
    return _parse_docstring(function.__doc__ or "") or variadic


def _parse_docstring(docstring: str) -> list[Parameter]:
    """Read the signature that pybind11 and nanobind write, or that of the first overload."""
    for text in re.findall(r"^(?:\d+\. )?\w+\((.*)\) -> ", docstring, re.MULTILINE):
        with suppress(SyntaxError):
            match ast.parse(f"def function({text.replace('::', '.')}): ...").body:
                case [ast.FunctionDef(args=arguments)] if not arguments.vararg:
                    return _convert_arguments(arguments)
    return []


def _convert_arguments(arguments: ast.arguments) -> list[Parameter]:
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [*[None] * (len(positional) - len(arguments.defaults)), *arguments.defaults]
    return [
        Parameter(
            argument.arg,
            Parameter.POSITIONAL_OR_KEYWORD if argument in positional else Parameter.KEYWORD_ONLY,
            default=Parameter.empty if default is None else _evaluate_default(default),
            annotation=ast.unparse(argument.annotation) if argument.annotation else Parameter.empty,
        )
        for argument, default in zip(
            [*positional, *arguments.kwonlyargs], [*defaults, *arguments.kw_defaults], strict=True
        )
    ]


def _evaluate_default(node: ast.expr) -> Any:
    with suppress(ValueError):
        return ast.literal_eval(node)
    return node  # no case can represent it


def bind_arguments(
    parameters: Sequence[Parameter], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Name the arguments of a call. The items of `*args` are `args0`, `args1` and so on."""
    names = []
    for parameter in parameters:
        if parameter.kind is Parameter.VAR_POSITIONAL:
            names += [f"{parameter.name}{index}" for index in range(len(args))]
        elif parameter.kind is not Parameter.VAR_KEYWORD:
            names.append(parameter.name)
    return dict(zip(names, args, strict=False)) | dict(kwargs)


def infer_parameters(
    operator: PlainCallable, examples: Sequence[Call]
) -> tuple[list[OperatorParameter], list[str]]:
    """Return the parameters of `operator`, and the names of those whose kind is only a guess."""
    example_values: dict[str, list[Value]] = {}
    for call in examples:
        for name, value in call.arguments.items():
            example_values.setdefault(name, []).append(value)
    declared: list[tuple[Parameter, Any]] = []
    for parameter in list_input_parameters(operator):
        if parameter.kind is Parameter.VAR_POSITIONAL:
            names = [name for name in example_values if re.fullmatch(rf"{parameter.name}\d+", name)]
            names = names if examples else [f"{parameter.name}0"]
            declared += [(Parameter(name, Parameter.POSITIONAL_ONLY), None) for name in names]
        elif parameter.kind is not Parameter.VAR_KEYWORD:
            declared.append((parameter, operator.body))
    for name, parameter in list_constructor_parameters(operator).items():
        declared.append((parameter.replace(name=name, kind=Parameter.KEYWORD_ONLY), None))
    declared_names = {parameter.name for parameter, _ in declared}
    declared += [
        (Parameter(name, Parameter.KEYWORD_ONLY, default=...), None)
        for name in example_values
        if name not in declared_names
    ]
    parameters, guessed_names = [], []
    for parameter, function in declared:
        inferred = _infer_parameter(parameter, example_values.get(parameter.name, []))
        kind = inferred.kind or (function and infer_kind_from_uses(function, parameter.name))
        if not kind:
            kind = guess_kind_from_name(parameter.name)
            if kind == "Tensor" and not function and operator.kind == "module":
                kind = "int"
            guessed_names.append(parameter.name)
        parameters.append(replace(inferred, kind=kind))
    return parameters, guessed_names


def _infer_parameter(parameter: Parameter, values: list[Value]) -> OperatorParameter:
    """Describe `parameter`, whose examples are `values`. Its kind is empty if nothing shows it."""
    has_default = parameter.default is not Parameter.empty
    annotation = "" if parameter.annotation is Parameter.empty else str(parameter.annotation)
    default, is_opaque = None, False
    try:
        default = convert_argument(parameter.default) if has_default else None
    except UnsupportedValueError:
        is_opaque = True
    has_none_default = has_default and parameter.default is None
    kinds = (
        kind for kind, pattern in _KINDS_BY_ANNOTATION.items() if re.search(pattern, annotation)
    )
    kind, is_list = next(kinds, ""), bool(_LIST_ANNOTATION.search(annotation))
    samples = [value for value in values if value is not None]
    if default is not None and not kind:
        samples.append(default)
    if samples:
        is_list = isinstance(samples[0], tuple)
        atoms = samples[0] if isinstance(samples[0], tuple) else (samples[0],)
        observed = next((_classify_atom(atom) for atom in atoms if atom is not None), kind or "int")
        kind = kind if (kind, observed) == ("float", "int") else observed
    elif is_opaque or (
        not kind and annotation and not re.search(r"(Any|object)\b|None$", annotation)
    ):
        kind = OPAQUE_KIND if has_default else annotation.strip("<>'").rpartition(".")[2]
    return OperatorParameter(
        parameter.name,
        kind,
        is_optional=has_none_default
        or None in values
        or bool(re.search("Optional|None", annotation)),
        is_list=is_list,
        has_default=has_default,
        default=default,
        is_keyword_only=parameter.kind is Parameter.KEYWORD_ONLY,
    )


def _classify_atom(atom: Value) -> str:
    if isinstance(atom, Constant):
        return _CONSTANT_KINDS.get(atom.kind, atom.kind)
    return "Tensor" if isinstance(atom, Operand) else type(atom).__name__
