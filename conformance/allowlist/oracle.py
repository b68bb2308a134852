"""The allowlist contract on top of `reference_impl`, used as the oracle and as a target."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from msgspec.structs import astuple

from opconform import reference_impl
from opconform.conformance.allowlist.contract import AllowlistDialect, CallStatus
from opconform.conformance.errors import RefusedError
from opconform.fuzz.generators.allowlist.list_files import KernelName
from opconform.reference_impl import Build


class ReferenceAllowlists:
    allowlist_dialect = AllowlistDialect()

    def __init__(self, implementation: ModuleType = reference_impl) -> None:
        """Wrap `implementation`: the `reference_impl` package, or a modified copy of it."""
        self._implementation = implementation

    def _convert_build(self, build: Build) -> Any:
        """Convert `build` to the implementation's class, which differs in a modified copy."""
        return self._implementation.Build(*astuple(build))

    def contains(self, allowlist: str, item: str) -> Any:
        return self._implementation.allowlist.contains(allowlist, item)

    def contains_schema(self, allowlist: str, schema: str) -> Any:
        return self._implementation.allowlist.contains_schema(allowlist, schema)

    def keeps_operator(self, build: Build, name: str) -> Any:
        return self._convert_build(build).keeps_operator(name)

    def keeps_schema(self, build: Build, schema: str) -> Any:
        return self._convert_build(build).keeps_schema(schema)

    def keeps_class(self, build: Build, name: str) -> Any:
        return self._convert_build(build).keeps_class(name)

    def keeps_key(self, build: Build, key: str) -> Any:
        return self._convert_build(build).keeps_key(key)

    def has_feature(self, build: Build, name: str) -> Any:
        return self._convert_build(build).has_feature(name)

    def require_feature(self, build: Build, name: str) -> Sequence[str]:
        trace: list[str] = []
        try:
            self._convert_build(build).require_feature(name, trace)
        except self._implementation.BuildError as error:
            raise RefusedError(error) from None
        return tuple(trace)

    def keeps_when_compiled(self, operators: str, name: str) -> Any:
        return self.keeps_operator(Build(operators), name)

    def call_in_build(
        self, build: Build, defined: Sequence[str], name: str
    ) -> tuple[CallStatus, str]:
        dispatcher = self._implementation.Dispatcher(build=self._convert_build(build))
        registrar = dispatcher.registrar()
        for operator in defined:
            kernel = self._implementation.Boxed(
                lambda _operator, _keys, stack, result=operator: stack.append(result)
            )
            registrar.define(f"{operator}() -> str").kernel(operator, kernel)
        if name not in dispatcher:
            return "not defined", ""
        try:
            return "ran", dispatcher[name]()
        except self._implementation.CallError:
            return "no kernel", ""

    def config_keeps(self, text: str, kernel: KernelName) -> Any:
        domain, operator, opset, input_type = kernel
        config = self._parse_list_file(self._implementation.parse_reduced_config, text)
        return config.keeps(domain, operator, opset, opset, input_type)

    def selection_keeps(self, text: str, name: str) -> Any:
        selection = self._parse_list_file(self._implementation.parse_selected_operators, text)
        return selection.keeps(name)

    def _parse_list_file(self, parse: Callable[[str], Any], text: str) -> Any:
        try:
            return parse(text)
        except self._implementation.RefusalError as error:
            raise RefusedError(error) from None
