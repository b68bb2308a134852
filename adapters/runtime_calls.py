"""Build adapter methods and reproducers from a `runtime_api` module.

Such a module defines `REJECTION_ERRORS`, and one function for each contract method that it
implements. A function that returns `NotImplemented` discards the case. If any function takes a
tensor, the module also defines `make_tensor`, which builds a CPU or Meta tensor from plain fields,
and `make_backend_tensor` for the other backends.
"""

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from types import ModuleType
from typing import Any, cast

from opconform.adapters.reproducer_source import build_python_reproducer, get_unannotated_source
from opconform.conformance.call_checks import (
    EqualResultsCheck,
    MethodCallCheck,
    RejectionKind,
    SupportsCallChecks,
    convert_to_plain_data,
)
from opconform.conformance.errors import RefusedError
from opconform.conformance.tensor.expectations import ViewCheck, normalize_view
from opconform.fuzz.rule import Check, UnexercisedError
from opconform.reference_impl import Tensor

# For each tensor factory, the fields of `Tensor` that it takes, in parameter order.
_FACTORY_FIELDS = {
    "make_tensor": ("sizes", "strides", "dtype", "offset", "key"),
    "make_backend_tensor": ("key", "sizes", "dtype", "nnz", "dense_dims"),
}
_FIELD_GETTERS = {factory: attrgetter(*fields) for factory, fields in _FACTORY_FIELDS.items()}
_DEFAULT_TENSOR = Tensor()


def _get_factory_name(tensor: Tensor) -> str:
    return "make_tensor" if tensor.key in ("CPU", "Meta") else "make_backend_tensor"


def make_adapter_method(module: ModuleType, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` of `module` as a method that converts tensors and translates errors."""

    def convert_tensor(tensor: Tensor) -> Any:
        factory_name = _get_factory_name(tensor)
        try:
            return getattr(module, factory_name)(*_FIELD_GETTERS[factory_name](tensor))
        except module.REJECTION_ERRORS as error:
            reason = f"the runtime cannot create the input tensor: {type(error).__name__}"
            raise UnexercisedError(reason) from None

    def call_runtime(self: object, *arguments: Any) -> Any:
        runtime_arguments = [
            convert_tensor(argument) if type(argument) is Tensor else argument
            for argument in arguments
        ]
        try:
            result = function(*runtime_arguments)
        except module.REJECTION_ERRORS as error:
            raise RefusedError(error) from None
        if result is NotImplemented:
            raise UnexercisedError("the runtime has no API for these arguments")
        return result

    return call_runtime


def write_reproducer(checks: Sequence[Check], target: Any, *modules: ModuleType) -> str:
    """Return a program that runs `checks` with the definitions that it copies from `modules`."""
    lines: list[str] = []
    for check in checks:
        if isinstance(check, SupportsCallChecks):
            for call_check in check.iter_call_checks(target):
                lines += write_assertion_lines(call_check)
        elif isinstance(check, EqualResultsCheck):
            lines += _write_call_lines("first", check.method, check.first_arguments)
            lines += _write_call_lines("second", check.method, check.second_arguments)
            lines.append("assert first == second, (first, second)")
        else:
            lines += cast(Any, check).build_reproducer_lines()
    return build_python_reproducer("\n".join(lines), *modules)


def write_assertion_lines(check: MethodCallCheck, *leading_arguments: str) -> Iterator[str]:
    """Yield the lines that make the call of `check` and assert that its result is allowed.

    `leading_arguments` are expressions that the function takes before the contract's arguments.
    """
    yield from _write_call_lines("actual", check.method, check.arguments, *leading_arguments)
    if isinstance(check, ViewCheck):
        yield get_unannotated_source(normalize_view)
        yield "actual = actual if actual == 'refused' else normalize_view(actual)"
    allowed = [str(value) if isinstance(value, RejectionKind) else value for value in check.allowed]
    yield f"assert actual in {allowed}, actual"


def _write_call_lines(
    variable: str, method: str, arguments: Sequence[Any], *leading_arguments: str
) -> Iterator[str]:
    """Yield the lines that assign the result of `method`, or 'refused', to `variable`."""
    expressions = list(leading_arguments)
    for index, argument in enumerate(arguments):
        if isinstance(argument, Tensor):
            expressions.append(f"tensor{index}")
            yield f"tensor{index} = {_format_tensor(argument)}"
        else:
            expressions.append(repr(convert_to_plain_data(argument)))
    yield f"try:\n    {variable} = {method}({', '.join(expressions)})"
    yield f"except REJECTION_ERRORS as error:\n    print(error)\n    {variable} = 'refused'"


def _format_tensor(tensor: Tensor) -> str:
    """Return the factory call that creates `tensor`, omitting fields with default values."""
    factory_name = _get_factory_name(tensor)
    keywords = [
        f"{field}={getattr(tensor, field)!r}"
        for field in _FACTORY_FIELDS[factory_name]
        if getattr(tensor, field) != getattr(_DEFAULT_TENSOR, field)
    ]
    return f"{factory_name}({', '.join(keywords)})"
