"""The dispatch contract on top of `reference_impl`, used as the oracle and as a target."""

import inspect
import threading
from collections.abc import Callable, Sequence
from functools import cache
from types import ModuleType
from typing import Any

from opconform import reference_impl
from opconform.conformance.dispatch.contract import (
    Called,
    DispatchReason,
    Undo,
    convert_to_result_list,
)
from opconform.conformance.dispatch.legacy import build_legacy_functions
from opconform.conformance.errors import RefusedError
from opconform.fuzz.generators.dispatch.steps import Kernel, Value
from opconform.fuzz.generators.dispatch.values import decode_value, encode_value
from opconform.reference_impl import (
    DispatchDialect,
    KeySet,
    RegisteredOperator,
    Registrar,
    Tensor,
    Type,
)

_ANNOTATIONS: dict[str, Any] = {
    **{builtin.__name__: builtin for builtin in (int, float, complex, bool, str)},
    "Scalar": int | float | bool,
    "Any": Any,
}
_GENERICS: dict[str, Any] = {"List": list, "Tuple": tuple, "Dict": dict}


class _KernelObject:
    """A kernel of the form "functor": a callable object instead of a function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    # Without annotations, the dispatcher does not check the signature against the schema.
    def __call__(self, *arguments, **keywords):  # type: ignore[no-untyped-def]
        return self.function(*arguments, **keywords)


class _KernelLog(threading.local):
    """The names of the kernels that have run, separately for each thread."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.append, self.clear = self.names.append, self.names.clear


class ReferenceDispatch:
    has_private_use_keys = True
    is_thread_safe = True

    def __init__(
        self, implementation: ModuleType = reference_impl, dialect: DispatchDialect | None = None
    ) -> None:
        """Wrap `implementation`: the `reference_impl` package, or a modified copy of it."""
        self._implementation = implementation
        self.dispatch_dialect = dialect or DispatchDialect()
        self._registrar_class = implementation.Registrar
        self._kernel_log = _KernelLog()
        self._get_tensor = cache(implementation.Tensor)
        self._get_annotation = cache(self._build_annotation)
        self._get_parameter = cache(self._build_parameter)
        kernel_log: Any = self._kernel_log  # the functions only append to it
        self._legacy_functions = build_legacy_functions(
            implementation.Tensor, self._get_tensor, lambda tensor: tensor.key, kernel_log
        )
        self._dispatcher = implementation.Dispatcher(self.dispatch_dialect)

    def reset(self) -> None:
        self._dispatcher.close()
        self._dispatcher = self._implementation.Dispatcher(self.dispatch_dialect)

    def define(self, schema: str) -> Undo:
        # `define` and `register` are the most frequent steps. They inline `_run_registration`,
        # which would make them 10% slower.
        registrar: Registrar = self._registrar_class(self._dispatcher)
        try:
            return registrar.define(schema).release
        except self._implementation.RefusalError as error:
            raise RefusedError(error) from None

    def register(self, operator: str, key: str, kernel: Kernel) -> Undo:
        implementation: Any = self._build_function_kernel(operator, kernel)
        if kernel.action == "fallthrough":
            implementation = self._implementation.FALLTHROUGH
        elif kernel.form == "functor":
            implementation = _KernelObject(implementation)
        registrar: Registrar = self._registrar_class(self._dispatcher)
        try:
            return registrar.kernel(operator, implementation, key, with_keys=True).release
        except self._implementation.RefusalError as error:
            raise RefusedError(error) from None

    def register_boxed(self, operator: str, key: str, kernel: Kernel) -> Undo:
        return self._run_registration(
            self._registrar_class.kernel, operator, self._build_boxed_kernel(kernel), key
        )

    def register_typed(self, operator: str, key: str, kernel: Kernel) -> Undo:
        schema = reference_impl.parse_schema(kernel.signature or "")
        results = tuple([self._get_annotation(result.type) for result in schema.results])

        def run_typed_kernel() -> None:
            """Do nothing. Only the signature, which is set below, is used."""

        run_typed_kernel.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [self._get_parameter(argument.name, argument.type) for argument in schema.arguments],
            return_annotation=results[0] if len(results) == 1 else _GENERICS["Tuple"][results],
            __validate_parameters__=False,  # they all have the same kind and no default
        )
        return self._run_registration(self._registrar_class.kernel, operator, run_typed_kernel, key)

    def register_fallback(self, key: str, kernel: Kernel) -> Undo:
        is_fallthrough = kernel.action == "fallthrough"
        implementation = (
            self._implementation.FALLTHROUGH if is_fallthrough else self._build_boxed_kernel(kernel)
        )
        return self._run_registration(self._registrar_class.fallback, implementation, key)

    def register_legacy(self, links: Sequence[tuple[str, str]]) -> Undo:
        def register_links(registrar: Registrar) -> Registrar:
            for schema, function in links:
                registrar = registrar.op(schema, self._legacy_functions[function])
            return registrar

        return self._run_registration(register_links)

    def find(self, operator: str) -> bool:
        return self._dispatcher.find(operator) is not None

    def call(
        self, operator: str, arguments: Sequence[Value], keywords: Sequence[tuple[str, Value]]
    ) -> Called:
        positional_values = [decode_value(value, self._get_tensor) for value in arguments]
        keyword_values = (
            {name: decode_value(value, self._get_tensor) for name, value in keywords}
            if keywords
            else {}
        )
        self._kernel_log.clear()
        try:
            registered_operator = self._dispatcher[operator]
            return_value = registered_operator(*positional_values, **keyword_values)
        except self._implementation.CallError:
            return self._build_call_result(None)
        return self._build_call_result(
            convert_to_result_list(return_value, len(registered_operator.schema.results))
        )

    def hold_operator(self, operator: str) -> Callable[[Sequence[Value]], Called]:
        handle = self._dispatcher[operator]
        return lambda values: self._call_with_stack(
            operator, decode_value([*values], self._get_tensor), None, handle
        )

    def detach_owner(self, undo: Any) -> object:
        return undo.__self__.release_on_collection()

    def call_boxed(self, operator: str, stack: Sequence[Value]) -> Called:
        return self._call_with_stack(operator, decode_value([*stack], self._get_tensor), None)

    def call_with_keys(self, operator: str, keys: Sequence[str]) -> Called:
        return self._call_with_stack(
            operator, [], self._implementation.KeySet.of("BackendSelect", *keys)
        )

    def explain(self, operator: str, keys: Sequence[str]) -> list[DispatchReason]:
        table = self._dispatcher[operator].table(keys)
        reasons = [table[key].reason for key in keys]
        return [
            "none" if reason in ("fallback", "passes on", "missing") else reason
            for reason in reasons
        ]

    def _run_registration(self, register: Callable[..., Registrar], *arguments: Any) -> Undo:
        """Call `register` with a new registrar and `arguments`, and return its undo function."""
        try:
            return register(self._registrar_class(self._dispatcher), *arguments).release
        except self._implementation.RefusalError as error:
            raise RefusedError(error) from None

    def _call_with_stack(
        self, operator: str, stack: list[Any], keys: KeySet | None, handle: Any = None
    ) -> Called:
        self._kernel_log.clear()
        try:
            (handle or self._dispatcher[operator]).call_boxed(stack, keys)
        except self._implementation.CallError:
            return self._build_call_result(None)
        return self._build_call_result(stack)

    def _build_call_result(self, results: list[Any] | None) -> Called:
        if results is None:
            return Called(tuple(self._kernel_log.names), None)
        return Called(
            tuple(self._kernel_log.names),
            encode_value(results, _describe_tensor) if results else (),
        )

    def _build_function_kernel(self, operator: str, kernel: Kernel) -> Callable[..., Any]:
        # Without annotations, the dispatcher does not check the signature against the schema.
        def run_kernel(keys, /, *arguments, **keywords):  # type: ignore[no-untyped-def]
            self._kernel_log.append(kernel.name)
            if kernel.action == "redispatch":
                registered_operator = self._dispatcher[operator]
                return registered_operator.redispatch(keys.below_top(), *arguments, **keywords)
            if not kernel.returns:
                return None
            # The kernel returns its arguments at the indices in `kernel.returns`.
            schema = self._dispatcher[operator].schema
            keyword_values = [
                keywords[parameter.name] for parameter in schema.arguments[len(arguments) :]
            ]
            results = tuple(map([*arguments, *keyword_values].__getitem__, kernel.returns))
            return results[0] if len(results) == len(schema.results) == 1 else results

        return run_kernel

    def _build_boxed_kernel(self, kernel: Kernel) -> Any:
        def run_kernel(operator: RegisteredOperator, keys: KeySet, stack: list[Any]) -> None:
            self._kernel_log.append(kernel.name)
            if kernel.action == "redispatch":
                operator.call_boxed(stack, keys.below_top())
            else:
                stack[:] = [stack[index] for index in kernel.returns]

        return self._implementation.Boxed(run_kernel)

    def _build_parameter(self, name: str, type_: Type) -> inspect.Parameter:
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        return inspect.Parameter(name, kind, annotation=self._get_annotation(type_))

    def _build_annotation(self, type_: Type) -> Any:
        """Return the Python annotation that corresponds to the schema type `type_`."""
        parts = tuple(map(self._get_annotation, type_.parts))
        if type_.name == "Optional":
            return parts[0] | None
        if parts:
            return _GENERICS[type_.name][parts]
        return self._implementation.Tensor if type_.name == "Tensor" else _ANNOTATIONS[type_.name]


def _describe_tensor(tensor: Tensor) -> tuple[str, bool]:
    return tensor.key, tensor.autograd
